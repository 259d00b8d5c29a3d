"""Assigns offsets to temporaries (XLA's GlobalDecreasingSizeBestFitHeap): in decreasing size, each takes the smallest
gap that is free for its whole live range.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thunkd_server.executable.executable import ALIGNMENT

BATCH_SIZE = 8192
"""Temporaries are packed this many at a time, each batch at higher offsets, to bound the search per temporary."""

MAX_TIME = 1 << 62

TimeInterval = tuple[int, int]
"""Inclusive start and end times."""


@dataclass(frozen=True)
class BufferInterval:
    size: int
    live_range: TimeInterval


@dataclass(frozen=True)
class ReusableAllocation:
    """An argument or result allocation that can hold temporaries outside its `live_ranges`."""

    allocation: int
    size: int
    live_ranges: Sequence[TimeInterval]


@dataclass(frozen=True)
class HeapResult:
    locations: list[tuple[int, int]]  # the allocation and offset of each temporary
    temp_bytes: int


def simulate_heap(
    temporaries: Sequence[BufferInterval],
    reusable_allocations: Sequence[ReusableAllocation],
    temp_allocation: int,
    unshared_bytes: int,
) -> HeapResult:
    """`temp_allocation` is the index of the allocation that grows to hold what fits in none of `reusable_allocations`.

    The smallest temporaries, up to `unshared_bytes` in total, are excluded from memory reuse.
    """
    temporaries = list(temporaries)
    order = sorted(range(len(temporaries)), key=lambda index: _get_priority(temporaries[index]))
    for index in reversed(order):
        unshared_bytes -= _align_offset(temporaries[index].size)
        if unshared_bytes < 0:
            break
        temporaries[index] = BufferInterval(temporaries[index].size, (0, MAX_TIME))

    locations = [(temp_allocation, 0)] * len(order)
    temp_bytes = 0
    for batch_start in range(0, len(order), BATCH_SIZE):
        batch = order[batch_start : batch_start + BATCH_SIZE]
        heap = _BestFitHeap(reusable_allocations if batch_start == 0 else (), len(batch))
        base_offset = _align_offset(temp_bytes)
        for index in batch:
            reusable, offset = heap.allocate_buffer(temporaries[index])
            if reusable:
                locations[index] = (reusable.allocation, offset)
            else:
                locations[index] = (temp_allocation, base_offset + offset)
                temp_bytes = max(temp_bytes, base_offset + offset + temporaries[index].size)
    return HeapResult(locations, temp_bytes)


def _get_priority(temporary: BufferInterval) -> tuple[int, int]:
    start, end = temporary.live_range
    return -temporary.size, start - end


def _align_offset(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


class _BestFitHeap:
    """One address space: each reusable allocation followed by a sentinel block, then the temp allocation.

    Blocks are sorted by address.
    """

    def __init__(self, reusable_allocations: Sequence[ReusableAllocation], temporary_count: int) -> None:
        self._reusable_allocations = reusable_allocations
        self._bases = [0]
        blocks = [(0, 0, 0, MAX_TIME)]
        for reusable in reusable_allocations:
            base = self._bases[-1]
            end = base + reusable.size
            self._bases.append(_align_offset(end + 1))
            blocks.extend((base, _align_offset(end), *interval) for interval in reusable.live_ranges)
            blocks.append((end, self._bases[-1], 0, MAX_TIME))
        self._block_count = len(blocks)
        # The rows are each block's lowest address, aligned end address, first time and last time.
        self._blocks = np.zeros((4, len(blocks) + temporary_count), np.int64)
        self._blocks[:, : len(blocks)] = np.transpose(blocks)

    def allocate_buffer(self, temporary: BufferInterval) -> tuple[ReusableAllocation | None, int]:
        start, end = temporary.live_range
        low_addresses, high_addresses, starts, ends = self._blocks[:, : self._block_count]
        live = ((starts <= end) & (ends >= start)).nonzero()[0]
        gap_starts = np.maximum.accumulate(high_addresses[live])
        gap_sizes = low_addresses[live[1:]] - gap_starts[:-1]
        fitting = (gap_sizes >= temporary.size).nonzero()[0]
        address = int(gap_starts[fitting[gap_sizes[fitting].argmin()]] if len(fitting) else gap_starts[-1])

        block_index = low_addresses.searchsorted(address, side="right")
        self._blocks[:, block_index + 1 : self._block_count + 1] = self._blocks[:, block_index : self._block_count]
        self._blocks[:, block_index] = (address, _align_offset(address + temporary.size), start, end)
        self._block_count += 1

        allocation_index = bisect.bisect(self._bases, address) - 1
        return (
            self._reusable_allocations[allocation_index] if allocation_index < len(self._reusable_allocations) else None
        ), address - self._bases[allocation_index]
