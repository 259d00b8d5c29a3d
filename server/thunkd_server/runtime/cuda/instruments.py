"""The autotuner's instruments on a GPU. Arrays are filled and compared there, since they may be gigabytes."""

import struct
from collections.abc import Callable

import numpy as np
from cuda.bindings import driver

from thunkd.errors import OutOfMemoryError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import Thunk
from thunkd_server.runtime.cuda.api import Handle, call_driver, get_device_attribute
from thunkd_server.runtime.cuda.command_executor import DeviceResources
from thunkd_server.runtime.cuda.commands import LaunchCommand
from thunkd_server.runtime.device import DeviceMemory
from thunkd_server.runtime.instruments import BufferComparison, Instruments

_MAX_FREE_MEMORY_FRACTION = 0.5  # of one allocation; the rest stays for the clients of the device's worker
_LAUNCH_DELAY_NANOSECONDS = 150_000
_COMPARE_THREADS = 256
_TOTALS = struct.Struct("<Qd")


def enqueue_delay(resources: DeviceResources, nanoseconds: int) -> None:
    """Events that follow then time the device's work, and not the host's enqueuing of it."""
    _launch_helper(resources, "delay", [nanoseconds])


def _launch_helper(
    resources: DeviceResources, name: str, arguments: list[int], blocks: int = 1, threads: int = 1
) -> None:
    function = resources.kernels.get_helper("instruments.ptx", name)
    LaunchCommand(Thunk(), (), (), function, arguments, blocks, threads).enqueue(resources.gpu, ())


class CudaInstruments(Instruments):
    def __init__(self, resources: DeviceResources) -> None:
        self._resources, self._gpu = resources, resources.gpu
        self._cache_flush = resources.memory.allocate(get_device_attribute(self._gpu.ordinal, "L2_CACHE_SIZE"))
        self._totals = resources.memory.allocate(_TOTALS.size)
        self._lookup_tables: dict[DType, DeviceMemory] = {}
        self._events = self._create_event(), self._create_event()

    def allocate(self, size: int) -> DeviceMemory:
        free_bytes, _ = call_driver(driver.cuMemGetInfo)
        if size > _MAX_FREE_MEMORY_FRACTION * free_bytes:
            raise OutOfMemoryError(f"{size:,} bytes are more than half of the GPU's {free_bytes:,} free bytes")
        return DeviceMemory(int(call_driver(driver.cuMemAlloc, size)), size)

    def free(self, memory: DeviceMemory) -> None:
        self._gpu.synchronize_stream()
        call_driver(driver.cuMemFree, memory.address)

    def fill(self, memory: DeviceMemory, pattern: np.ndarray) -> None:
        filled = min(pattern.nbytes, memory.size)
        self._resources.transfers.write(memory.address, pattern.view(np.uint8)[:filled].data)
        while count := min(filled, memory.size - filled):
            call_driver(driver.cuMemcpyDtoDAsync, memory.address + filled, memory.address, count, self._gpu.stream)
            filled += count

    def compare(self, actual: DeviceMemory, expected: DeviceMemory, dtype: DType, max_error: float) -> BufferComparison:
        table = self._get_lookup_table(dtype).address if dtype.itemsize <= 2 else 0
        error_bits = int(np.float64(max_error).view(np.uint64))
        blocks = min(actual.size // dtype.itemsize // _COMPARE_THREADS + 1, 4 * self._gpu.sm_count)
        call_driver(driver.cuMemsetD8Async, self._totals.address, 0, _TOTALS.size, self._gpu.stream)
        arguments = [actual.address, expected.address, actual.size, dtype.itemsize, table, error_bits]
        _launch_helper(self._resources, "compare", [*arguments, self._totals.address], blocks, _COMPARE_THREADS)
        totals = bytearray(_TOTALS.size)
        self._resources.transfers.read(self._totals.address, totals)
        return BufferComparison(*_TOTALS.unpack(totals))

    def time_launch(self, launch: Callable[[], object]) -> float:
        """The L2 cache starts cold, as it is for a model's weights."""
        (start, end), stream = self._events, self._gpu.stream
        call_driver(driver.cuMemsetD8Async, self._cache_flush.address, 0, self._cache_flush.size, stream)
        enqueue_delay(self._resources, _LAUNCH_DELAY_NANOSECONDS)
        call_driver(driver.cuEventRecord, start, stream)
        launch()
        call_driver(driver.cuEventRecord, end, stream)
        self._gpu.synchronize_stream()
        return call_driver(driver.cuEventElapsedTime, start, end) / 1000

    def _create_event(self) -> Handle:
        event = call_driver(driver.cuEventCreate, 0)
        self._gpu.cleanup.callback(driver.cuEventDestroy, event)
        return event

    def _get_lookup_table(self, dtype: DType) -> DeviceMemory:
        if dtype not in self._lookup_tables:
            with np.errstate(invalid="ignore"):
                values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype.numpy).astype(np.float64)
            self._lookup_tables[dtype] = self._resources.memory.allocate(values.nbytes)
            self.fill(self._lookup_tables[dtype], values)
        return self._lookup_tables[dtype]
