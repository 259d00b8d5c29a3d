"""Host implementation of the autotuner's buffer fill, comparison and timing operations."""

import ctypes
import time
from collections.abc import Callable

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.runtime.device import Device, DeviceMemory
from thunkd_server.runtime.instruments import BufferComparison, Instruments


def _view_bytes(memory: DeviceMemory) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * memory.size).from_address(memory.address), np.uint8)


class HostInstruments(Instruments):
    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, size: int) -> DeviceMemory:
        return self._device.allocate(size)

    def free(self, memory: DeviceMemory) -> None:
        self._device.free(memory)

    def fill(self, memory: DeviceMemory, pattern: np.ndarray) -> None:
        source = pattern.view(np.uint8)
        _view_bytes(memory)[:] = np.tile(source, -(-memory.size // source.size))[: memory.size]

    def compare(self, actual: DeviceMemory, expected: DeviceMemory, dtype: DType, max_error: float) -> BufferComparison:
        with np.errstate(invalid="ignore"):
            left, right = (_view_bytes(memory).view(dtype.numpy).astype(np.float64) for memory in (actual, expected))
        matches = np.isclose(left, right, rtol=0, atol=max_error, equal_nan=True)
        return BufferComparison(
            int(np.count_nonzero(~matches)), float(np.abs(right[np.isfinite(right)]).max(initial=0))
        )

    def time_launch(self, launch: Callable[[], object]) -> float:
        start = time.perf_counter()
        launch()
        self._device.synchronize()
        return time.perf_counter() - start
