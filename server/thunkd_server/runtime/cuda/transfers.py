"""Host-device copies, double-buffered through two pinned staging buffers."""

import ctypes

import numpy as np
from cuda.bindings import driver

from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext

BUFFER_BYTES = 4 << 20
_ALIGNMENT = 64


class _PinnedBuffer:
    def __init__(self, gpu: CudaContext) -> None:
        self.address = gpu.allocate_pinned(BUFFER_BYTES)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * BUFFER_BYTES).from_address(self.address))
        self.done_event = call_driver(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        gpu.cleanup.callback(driver.cuEventDestroy, self.done_event)


class TransferManager:
    def __init__(self, gpu: CudaContext) -> None:
        self._stream = gpu.stream
        self._current, self._other = _PinnedBuffer(gpu), _PinnedBuffer(gpu)
        self._used_bytes = 0

    def write(self, address: int, data: bytes | memoryview) -> None:
        """Small writes are packed into the current buffer, so they do not wait for work that is still running."""
        source = np.frombuffer(data, np.uint8)
        for start in range(0, source.size, BUFFER_BYTES):
            chunk = source[start : start + BUFFER_BYTES]
            if self._used_bytes + chunk.size > BUFFER_BYTES:
                self._swap_buffers()
                call_driver(driver.cuEventSynchronize, self._current.done_event)
            self._current.bytes[self._used_bytes : self._used_bytes + chunk.size] = chunk
            call_driver(
                driver.cuMemcpyHtoDAsync,
                address + start,
                self._current.address + self._used_bytes,
                chunk.size,
                self._stream,
            )
            self._used_bytes += chunk.size + -chunk.size % _ALIGNMENT

    def read(self, address: int, output: bytearray | memoryview) -> None:
        """The stream orders these copies after the writes that still read the buffers."""
        destination = np.frombuffer(output, np.uint8)
        chunks = [destination[start : start + BUFFER_BYTES] for start in range(0, destination.size, BUFFER_BYTES)]
        if chunks:
            self._enqueue_read(address, chunks[0].size)
        for next_index, chunk in enumerate(chunks, 1):
            in_flight = self._other
            if next_index < len(chunks):
                self._enqueue_read(address + next_index * BUFFER_BYTES, chunks[next_index].size)
            call_driver(driver.cuEventSynchronize, in_flight.done_event)
            chunk[:] = in_flight.bytes[: chunk.size]

    def _enqueue_read(self, address: int, size: int) -> None:
        call_driver(driver.cuMemcpyDtoHAsync, self._current.address, address, size, self._stream)
        self._swap_buffers()

    def _swap_buffers(self) -> None:
        call_driver(driver.cuEventRecord, self._current.done_event, self._stream)
        self._current, self._other, self._used_bytes = self._other, self._current, 0
