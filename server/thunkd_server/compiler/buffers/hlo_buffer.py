"""Sets of values with disjoint live ranges that share one buffer."""

import bisect
from dataclasses import dataclass
from operator import attrgetter

from thunkd_server.compiler.buffers.alias_analysis import HloValue

_START_TIME_KEY = attrgetter("start")


@dataclass(eq=False, slots=True)
class HloBuffer:
    values: list[HloValue]  # sorted by start time
    allocation: int | None = None  # the index of its dedicated allocation; None for a temporary
    is_writable: bool = True

    @property
    def size(self) -> int:
        return self.values[0].size

    def can_hold(self, value: HloValue) -> bool:
        index = bisect.bisect(self.values, value.start, key=_START_TIME_KEY)
        if index > 0 and not _can_follow(self.values[index - 1], value):
            return False
        return index == len(self.values) or _can_follow(value, self.values[index])


def _can_follow(earlier: HloValue, later: HloValue) -> bool:
    return earlier.end < later.start or (earlier.end == later.start and earlier in later.overwritable_inputs)


class BufferAliasSets(dict[HloValue, HloBuffer]):
    """Maps each value to its buffer. Initially every value has its own."""

    def __missing__(self, value: HloValue) -> HloBuffer:
        self[value] = HloBuffer([value])
        return self[value]

    def merge_buffers(self, value_a: HloValue, value_b: HloValue) -> None:
        smaller, larger = self._order_by_value_count(value_a, value_b)
        if smaller is larger:
            return
        if larger.allocation is None:
            larger.allocation, larger.is_writable = smaller.allocation, smaller.is_writable
        for value in smaller.values:
            bisect.insort(larger.values, value, key=_START_TIME_KEY)
            self[value] = larger

    def try_merge_buffers(self, value_a: HloValue, value_b: HloValue) -> bool:
        """Merges the buffers of `value_a` and `value_b` unless that would overwrite a live value.

        Returns whether they now share a buffer.
        """
        smaller, larger = self._order_by_value_count(value_a, value_b)
        if smaller is larger:
            return True
        if smaller.size != larger.size or not (smaller.is_writable and larger.is_writable):
            return False
        if smaller.allocation is not None and larger.allocation is not None:
            return False
        if not all(larger.can_hold(value) for value in smaller.values):
            return False
        self.merge_buffers(value_a, value_b)
        return True

    def _order_by_value_count(self, value_a: HloValue, value_b: HloValue) -> tuple[HloBuffer, HloBuffer]:
        first, second = self[value_a], self[value_b]
        return (first, second) if len(first.values) < len(second.values) else (second, first)
