"""Pooled host memory. A block that is used again has its pages already, so a warm run takes no page faults."""

import ctypes
import functools
import mmap
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from thunkd.errors import OutOfMemoryError
from thunkd_server.executable.executable import ALIGNMENT
from thunkd_server.runtime.device import DeviceMemory
from thunkd_server.runtime.host import libc

HUGE_PAGE_BYTES = 2 << 20

MAX_CACHED_FRACTION = 0.25
"""The fraction of the capacity that may be cached in freed blocks."""

_CACHE_COLOR_BYTES = 5 * ALIGNMENT
"""Blocks on huge pages start at varying offsets, or equal positions in all of them would compete for a cache set."""

_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1)).cast("B")  # a view cannot start at 0


def view_memory(address: int, size: int) -> memoryview:
    return _ADDRESS_SPACE[address - 1 : address - 1 + size]


@functools.lru_cache(1024)
def _get_size_class(size: int) -> int:
    """Rounds up by at most a sixteenth, so that similar sizes share blocks."""
    granularity = max(ALIGNMENT, 1 << size.bit_length() >> 5)
    return size + -size % granularity or ALIGNMENT


@dataclass(frozen=True, slots=True)
class _HostBlock:
    start: int  # the address that aligned_alloc returned
    size: int


class HostMemoryPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.in_use = 0
        self._cached_bytes = 0
        self._max_cached_bytes = int(capacity * MAX_CACHED_FRACTION)
        self._blocks: dict[int, _HostBlock] = {}
        self._cached: dict[int, None] = {}  # addresses, least recently used first
        self._cached_by_size: dict[int, dict[int, None]] = defaultdict(dict)
        self._pin_counts: Counter[int] = Counter()  # by address
        self._deferred_frees: dict[int, DeviceMemory] = {}

    def allocate(self, size: int) -> DeviceMemory:
        block_size = _get_size_class(size)
        if cached := self._cached_by_size.get(block_size):
            address, _ = cached.popitem()
            del self._cached[address]
            self._cached_bytes -= block_size
        else:
            address = self._allocate_block(block_size)
        self.in_use += block_size
        return DeviceMemory(address, size)

    def free(self, memory: DeviceMemory) -> None:
        if self._pin_counts and memory.address in self._pin_counts:
            self._deferred_frees[memory.address] = memory
            return
        size = self._blocks[memory.address].size
        self.in_use -= size
        self._cached_bytes += size
        self._cached[memory.address] = self._cached_by_size[size][memory.address] = None
        if self._cached_bytes > self._max_cached_bytes:
            self._trim_cache(self._max_cached_bytes)

    def pin(self, addresses: Collection[int]) -> None:
        """Defers `free` of these blocks until `unpin`."""
        self._pin_counts.update(addresses)

    def unpin(self, addresses: Collection[int]) -> None:
        self._pin_counts -= Counter(addresses)
        for address in self._deferred_frees.keys() - self._pin_counts.keys():
            self.free(self._deferred_frees.pop(address))

    def close(self) -> None:
        while self._blocks:
            libc.free(self._blocks.popitem()[1].start)
        self._cached.clear()
        self._cached_by_size.clear()
        self.in_use = self._cached_bytes = 0

    def _allocate_block(self, size: int) -> int:
        if self.in_use + size > self.capacity:
            raise self._create_oom_error(size)
        self._trim_cache(self.capacity - self.in_use - size)
        uses_huge_pages = size >= HUGE_PAGE_BYTES
        offset = len(self._blocks) % 16 * _CACHE_COLOR_BYTES if uses_huge_pages else 0
        start = libc.aligned_alloc(HUGE_PAGE_BYTES if uses_huge_pages else ALIGNMENT, offset + size)
        if not start:
            raise self._create_oom_error(size)
        if uses_huge_pages:
            libc.madvise(start, offset + size, mmap.MADV_HUGEPAGE)
        self._blocks[start + offset] = _HostBlock(start, size)
        return start + offset

    def _trim_cache(self, max_cached_bytes: int) -> None:
        while self._cached_bytes > max_cached_bytes:
            address = next(iter(self._cached))
            block = self._blocks.pop(address)
            del self._cached[address], self._cached_by_size[block.size][address]
            self._cached_bytes -= block.size
            libc.free(block.start)

    def _create_oom_error(self, size: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"cannot allocate {size:,} bytes on the host: {self.in_use:,} of {self.capacity:,} are in use"
        )
