"""Device memory, from a stream-ordered pool."""

import heapq
from collections.abc import Callable

from cuda.bindings import driver

from thunkd.errors import OutOfMemoryError
from thunkd_server.runtime.cuda.api import call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.device import DeviceMemory, MemoryStats

_MAX_CACHED_BLOCKS = 4096
_EMPTY = DeviceMemory(0, 0)


class CudaMemoryPool:
    """A caching allocator with one free list per size. It reuses the lowest address first, so repeated runs get the
    same addresses.

    A freed block can be reused immediately, because all work on it is ordered by one stream.
    """

    def __init__(self, gpu: CudaContext, evict_graphs: Callable[[], None]) -> None:
        self._gpu = gpu
        self._evict_graphs = evict_graphs
        self._free_lists: dict[int, list[int]] = {}
        self._cached_block_count = 0
        self._cached_bytes = 0
        self._in_use: dict[int, int] = {}
        self._in_use_bytes = 0
        _, self._capacity = call_driver(driver.cuMemGetInfo)

        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        self._pool = call_driver(driver.cuMemPoolCreate, properties)
        gpu.cleanup.callback(self._close)
        # By default the pool returns its free memory to the system at every synchronization.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call_driver(driver.cuMemPoolSetAttribute, self._pool, threshold, driver.cuuint64_t(2**64 - 1))

    def allocate(self, size: int) -> DeviceMemory:
        if not size:
            return _EMPTY
        if cached := self._free_lists.get(size):
            address = heapq.heappop(cached)
            self._cached_block_count -= 1
            self._cached_bytes -= size
        else:
            address = self._allocate_block(size)
        self._in_use[address] = size
        self._in_use_bytes += size
        return DeviceMemory(address, size)

    def free(self, memory: DeviceMemory) -> None:
        if memory.size:
            self._in_use_bytes -= self._in_use.pop(memory.address)
            heapq.heappush(self._free_lists.setdefault(memory.size, []), memory.address)
            self._cached_block_count += 1
            self._cached_bytes += memory.size

    def get_stats(self) -> MemoryStats:
        return MemoryStats(self._in_use_bytes, self._capacity)

    def release_cached(self) -> None:
        """Returns the cached blocks to the driver's pool, where they can serve other sizes."""
        cached, self._free_lists, self._cached_block_count, self._cached_bytes = self._free_lists, {}, 0, 0
        for addresses in cached.values():
            for address in addresses:
                call_driver(driver.cuMemFreeAsync, address, self._gpu.stream)

    def retry_on_oom[Result](self, action: Callable[[], Result]) -> Result:
        """Calls `action`. On OutOfMemoryError, releases the cached blocks and graphs and retries once."""
        try:
            return action()
        except OutOfMemoryError:
            self.release_cached()
            self._gpu.synchronize_stream()
            self._evict_graphs()
            call_driver(driver.cuMemPoolTrimTo, self._pool, 0)
        return action()

    def _allocate_block(self, size: int) -> int:
        if size > self._capacity:
            raise self._create_oom_error(size)
        if self._cached_block_count > _MAX_CACHED_BLOCKS or self._cached_bytes > self._capacity // 4:
            self.release_cached()
        try:
            return int(
                self.retry_on_oom(
                    lambda: call_driver(driver.cuMemAllocFromPoolAsync, size, self._pool, self._gpu.stream)
                )
            )
        except OutOfMemoryError as error:
            raise self._create_oom_error(size) from error

    def _create_oom_error(self, size: int) -> OutOfMemoryError:
        free_bytes, _ = call_driver(driver.cuMemGetInfo)
        return OutOfMemoryError(
            f"cuda:{self._gpu.ordinal} cannot allocate {size:,} bytes: {free_bytes:,} of its {self._capacity:,} bytes "
            f"are free, and thunkd holds {self._in_use_bytes:,}"
        )

    def _close(self) -> None:
        for addresses in (self._in_use, *self._free_lists.values()):
            for address in addresses:
                driver.cuMemFreeAsync(address, self._gpu.stream)
        driver.cuStreamSynchronize(self._gpu.stream)
        driver.cuMemPoolDestroy(self._pool)
