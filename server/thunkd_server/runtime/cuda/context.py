"""One GPU's CUDA context and streams, and the state that its loaded executables share."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

from thunkd_server.runtime.clique import Clique
from thunkd_server.runtime.cuda.api import DriverError, Handle, call_driver, get_device_attribute


def _is_mps_enabled(device: Handle) -> bool:
    try:
        return bool(get_device_attribute(device, "MPS_ENABLED"))
    except DriverError:
        return False  # a driver that lacks the attribute has no conditional nodes either


class CudaContext:
    """All work is enqueued on `stream`. `capture_stream` is used only to capture custom calls into graphs."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.cleanup = ExitStack()
        self._resources: dict[Callable[..., Any], Any] = {}
        device = call_driver(driver.cuDeviceGet, ordinal)
        self.sm_count = get_device_attribute(device, "MULTIPROCESSOR_COUNT")
        self.uses_mps = _is_mps_enabled(device)
        self.context = call_driver(driver.cuDevicePrimaryCtxRetain, device)
        self.cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        self.make_current()
        self.stream = self.create_stream()
        self.capture_stream = self.create_stream()
        self.clique: Clique | None = None

        # Loops on the device poll this word of host memory, so that setting it needs no call that could block.
        flag = self.allocate_pinned(4, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        self.cancel_flag = ctypes.c_uint32.from_address(flag)
        self.cancel_flag.value = 0
        self.cancel_flag_address = int(call_driver(driver.cuMemHostGetDevicePointer, flag, 0))

    def make_current(self) -> None:
        call_driver(driver.cuCtxSetCurrent, self.context)

    def synchronize_stream(self) -> None:
        call_driver(driver.cuStreamSynchronize, self.stream)

    def allocate_pinned(self, size: int, flags: int = 0) -> int:
        """Returns the address of page-locked host memory, which is freed when the device closes."""
        address = call_driver(driver.cuMemHostAlloc, size, flags)
        self.cleanup.callback(driver.cuMemFreeHost, address)
        return int(address)

    def get_resource[Resource](self, create: Callable[["CudaContext"], Resource]) -> Resource:
        """Returns the cached result of `create` on this GPU, such as a library handle.

        `create` may add to `cleanup`.
        """
        if create not in self._resources:
            self._resources[create] = create(self)
        return self._resources[create]

    def create_stream(self) -> Handle:
        stream = call_driver(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.cleanup.callback(driver.cuStreamDestroy, stream)
        return stream
