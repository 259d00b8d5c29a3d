"""LAPACK routines with no GPU implementation. As in JAX, the matrices are copied to the host and back."""

from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver

from thunkd.errors import CancelledError
from thunkd_server.executable.solver_call import SolverCall
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler
from thunkd_server.runtime.host.background import MIN_LAPACK_BYTES, BackgroundCall
from thunkd_server.runtime.host.lapack import LapackCall


class HostFallback(CustomCallHandler):
    """These routines update all of their operands in place, so the leading results alias the operands."""

    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self._cancel_flag = gpu.cancel_flag
        self._lapack = LapackCall(thunk)
        self._sizes = [array.buffer.size for array in thunk.results]
        self._work_bytes = SolverCall.from_thunk(thunk).block_bytes

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        buffers = [np.zeros(size, np.uint8) for size in (*self._sizes, self._work_bytes)]
        host_addresses = [buffer.ctypes.data for buffer in buffers]
        for host_address, operand, size in zip(host_addresses, operands, self._sizes, strict=False):
            call_driver(driver.cuMemcpyDtoHAsync, host_address, operand, size, stream)
        call_driver(driver.cuStreamSynchronize, stream)
        self._call_lapack([*buffers[: len(operands)], *buffers])
        for result, host_address, size in zip(results, host_addresses, self._sizes, strict=False):
            call_driver(driver.cuMemcpyHtoDAsync, result, host_address, size, stream)
        call_driver(driver.cuStreamSynchronize, stream)

    def _call_lapack(self, buffers: Sequence[np.ndarray]) -> None:
        """A cancelled call is abandoned: it touches only `buffers`, which its thread keeps alive."""

        def run_lapack() -> None:
            self._lapack.run([buffer.ctypes.data for buffer in buffers])

        def is_cancelled() -> bool:
            return bool(self._cancel_flag.value)

        if sum(self._sizes) < MIN_LAPACK_BYTES:
            run_lapack()
            return
        background_call = BackgroundCall(run_lapack)
        background_call.start_when_possible(is_cancelled)
        if not background_call.wait_for_completion(is_cancelled):
            raise CancelledError("the run was cancelled")
