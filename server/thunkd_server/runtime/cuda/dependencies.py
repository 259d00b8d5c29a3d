"""Computes graph dependencies (XLA's ExecutionGraph) from the byte ranges that each step reads and writes."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from thunkd_server.executable.thunks import BufferSlice

# A set of steps is an int, with one bit for each step.


class _AccessHistory:
    """One allocation as consecutive ranges, each with its last writer and its readers since."""

    def __init__(self) -> None:
        self._starts = [0]
        self._writers = [0]
        self._readers = [0]

    def record_read(self, buffer_slice: BufferSlice, step_bit: int) -> int:
        conflicts = 0
        for index in range(
            self._split_range(buffer_slice.offset), self._split_range(buffer_slice.offset + buffer_slice.size)
        ):
            conflicts |= self._writers[index]
            self._readers[index] |= step_bit
        return conflicts

    def record_write(self, buffer_slice: BufferSlice, step_bit: int) -> int:
        first, end = self._split_range(buffer_slice.offset), self._split_range(buffer_slice.offset + buffer_slice.size)
        conflicts = 0
        for steps in self._writers[first:end] + self._readers[first:end]:
            conflicts |= steps
        self._starts[first:end], self._writers[first:end], self._readers[first:end] = (
            [buffer_slice.offset],
            [step_bit],
            [0],
        )
        return conflicts

    def _split_range(self, offset: int) -> int:
        """Returns the index of the range that starts at `offset`, splitting a range if necessary."""
        index = bisect_right(self._starts, offset) - 1
        if self._starts[index] == offset:
            return index
        self._starts.insert(index + 1, offset)
        self._writers.insert(index + 1, self._writers[index])
        self._readers.insert(index + 1, self._readers[index])
        return index + 1


class DependencyTracker:
    def __init__(self) -> None:
        self._histories: defaultdict[int, _AccessHistory] = defaultdict(_AccessHistory)
        self._ancestors: list[int] = []  # for each step: itself and all that precede it

    def add_step(self, reads: Iterable[BufferSlice], writes: Iterable[BufferSlice]) -> list[int]:
        """Adds a step, and returns the indices of its direct dependencies, after transitive reduction."""
        step_bit = 1 << len(self._ancestors)
        conflicts = 0
        for buffer_slice in reads:
            if buffer_slice.size:
                conflicts |= self._histories[buffer_slice.allocation].record_read(buffer_slice, step_bit)
        for buffer_slice in writes:
            if buffer_slice.size:
                conflicts |= self._histories[buffer_slice.allocation].record_write(buffer_slice, step_bit)

        edges, ancestors = [], step_bit
        while conflicts := conflicts & ~ancestors:
            latest = conflicts.bit_length() - 1
            edges.append(latest)
            ancestors |= self._ancestors[latest]
        self._ancestors.append(ancestors)
        return edges
