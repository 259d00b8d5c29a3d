"""The seed from which a run's `rng` instructions draw."""

import secrets
from collections.abc import Sequence

from cuda.bindings import driver

from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler


class RandomSeedHandler(CustomCallHandler):
    """Not capturable: a graph would replay the same seed."""

    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self._size = thunk.results[0].buffer.size

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        for offset in range(0, self._size, 4):  # unlike a copy, a memset needs no host memory to outlive the call
            call_driver(driver.cuMemsetD32Async, results[0] + offset, secrets.randbits(32), 1, stream)
