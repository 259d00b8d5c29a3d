"""Data race detection: two accesses to one location, at least one a write, with no happens-before order.

Each access records a stamp (time, thread, flags) on the cells that it touches. A later access by another thread is
ordered if a barrier of their warp or block lies between them, or if the first thread has released the access (a fence,
then an atomic or volatile write) and the second has acquired since (an atomic or volatile read, then a fence). The
address of the flag that was written and read is not tracked.
"""

import itertools
from functools import cached_property

import numpy as np

from tests.sim.errors import Fault

STRONG = 1  # Atomic, volatile, relaxed, acquire or release: two such accesses never race.
READ_ONLY = 2  # On a read: ld.global.nc.
CONCURRENT_WRITE = 2  # On a write: several threads stored the same value at once.
_THREAD_SHIFT, _TIME_SHIFT = 2, 30
MAX_THREADS = 1 << (_TIME_SHIFT - _THREAD_SHIFT)
_MAX_DEFERRED_CELLS = 1 << 21

# One clock for all launches, so that old stamps need no clearing.
next_timestamp = itertools.count(1).__next__


def _get_thread_id(stamps):
    return (stamps >> _THREAD_SHIFT) & (MAX_THREADS - 1)


class FenceState:
    """What the threads of a batch have fenced, published and acquired, at one scope."""

    def __init__(self, batch, published):
        self.batch = batch
        self.published = published  # For each thread of the launch: its accesses before this time.
        self.fenced = np.zeros(batch.size, np.int64)
        self.polled = np.zeros(batch.size, np.int64)
        self.acquired = np.zeros(batch.size, np.int64)

    def release(self, frame):
        """A fence covers the thread's own accesses, and those that a barrier has ordered before it."""
        order = self.batch.order
        for groups, times in ((frame.blocks, order.block_barrier_times), (frame.warps, order.warp_barrier_times)):
            covered = np.zeros_like(times)
            covered[groups] = times[groups]
            by_group = self.fenced.reshape(len(times), -1)
            np.maximum(by_group, covered[:, None], out=by_group)
        self.fenced[frame.threads] = next_timestamp()

    def acquire(self, frame):
        self.acquired[frame.threads] = np.maximum(self.acquired[frame.threads], self.polled[frame.threads])

    def publish(self, frame):
        batch = self.batch
        blocks = np.zeros(batch.block_count, bool)
        blocks[frame.blocks] = True
        batch_published = self.published[batch.first_thread : batch.first_thread + batch.size]
        np.copyto(batch_published, self.fenced, where=blocks.repeat(batch.launch.block_stride))

    def share(self, frame, groups, group_count):
        latest = self.acquired.reshape(group_count, -1).max(axis=1)
        self.acquired[frame.threads] = latest[groups]


class HappensBefore:
    """When the threads of a batch last synchronised."""

    def __init__(self, batch):
        self.batch = batch
        self.block_barrier_times = np.zeros(batch.block_count, np.int64)
        self.warp_barrier_times = np.zeros(batch.size // 32, np.int64)
        self.warp_collective_times = np.zeros(batch.size // 32, np.int64)  # A shuffle or vote completes earlier loads.
        launch = batch.launch
        self.fence_states = {scope: FenceState(batch, published) for scope, published in launch.published.items()}

    def record_block_barrier(self, frame):
        self.block_barrier_times[slice(None) if frame.size == self.batch.size else frame.blocks] = next_timestamp()
        for fence_state in self.fence_states.values():
            fence_state.share(frame, frame.blocks, len(self.block_barrier_times))
        if self.batch.block_count == self.batch.launch.block_count:
            self.batch.launch.settle(self._get_synchronized_time())

    def _get_synchronized_time(self):
        """Returns a time such that every earlier access of the launch happens before all future accesses."""
        if self.batch.block_count == 1:
            return int(self.block_barrier_times[0])
        if (fence_state := self.fence_states.get("gpu")) is None:
            return 0
        return int(min(fence_state.published.min(), fence_state.acquired[self.batch.alive].min()))

    def record_warp_barrier(self, frame):
        self.warp_barrier_times[frame.warps] = next_timestamp()
        for fence_state in self.fence_states.values():
            fence_state.share(frame, frame.warps, len(self.warp_barrier_times))

    def record_warp_collective(self, frame):
        self.warp_collective_times[slice(None) if frame.size == self.batch.size else frame.warps] = next_timestamp()

    def record_strong_read(self, frame):
        for fence_state in self.fence_states.values():
            fence_state.polled[frame.threads] = next_timestamp()

    def record_strong_write(self, frame):
        for fence_state in self.fence_states.values():
            fence_state.publish(frame)

    def find_unordered(self, stamps, thread_ids, flags, earlier_is_write):
        """Returns which of the earlier accesses `stamps` race with the current accesses of threads `thread_ids`."""
        other_ids, times = _get_thread_id(stamps), stamps >> _TIME_SHIFT
        threads = thread_ids - self.batch.first_thread
        stride = self.batch.launch.block_stride
        same_block = other_ids // stride == thread_ids // stride
        ordered = same_block & (times < self.block_barrier_times[threads // stride])
        if flags & STRONG:
            ordered |= (stamps & STRONG) != 0
        for scope, fence_state in self.fence_states.items():
            received = times < fence_state.published[other_ids]
            if not flags & STRONG:
                received &= times < fence_state.acquired[threads]
            ordered |= received & same_block if scope == "cta" else received
        if np.count_nonzero(ordered) == len(ordered):
            return ~ordered
        in_warp = times < self.warp_barrier_times[threads >> 5]
        in_warp |= (
            (stamps & CONCURRENT_WRITE) != 0 if earlier_is_write else times < self.warp_collective_times[threads >> 5]
        )
        return ~(ordered | (in_warp & (other_ids >> 5 == thread_ids >> 5)))


class OffsetRange:
    """The smallest range of offsets that contains all the ranges added."""

    __slots__ = ("end", "start")

    def __init__(self):
        self.start, self.end = 1 << 62, 0

    def add(self, start, end):
        if start < self.start:
            self.start = start
        if end > self.end:
            self.end = end

    def intersects(self, start, end):
        return start < self.end and self.start < end


class RaceDetector:
    """The accesses of one launch to one region, in cells as large as the kernel's narrowest store."""

    def __init__(self, region, cell_bytes, space):
        self.region = region
        self.cell_bytes = cell_bytes
        self.shift = cell_bytes.bit_length() - 1
        self.space = space
        self.forget()

    def forget(self):
        """Discards the history: all past accesses happen before all future ones."""
        self.floor = self.min_racing_stamp = next_timestamp() << _TIME_SHIFT
        self.written, self.read_range = OffsetRange(), OffsetRange()
        self.has_read_only = False
        self._clear_deferred()

    def settle(self, time):
        """Accesses before `time` can no longer race. Those of ld.global.nc count until the kernel ends."""
        if time << _TIME_SHIFT <= self.min_racing_stamp:
            return
        self.min_racing_stamp = time << _TIME_SHIFT
        if not self.has_read_only:
            deferred = [read for read in self.deferred_reads if read[-1] >= self.min_racing_stamp]
            self._clear_deferred()
            for read in deferred:
                self._defer_read(*read)

    def _clear_deferred(self):
        self.deferred_reads, self.deferred_range, self.deferred_cell_count = [], OffsetRange(), 0

    def _defer_read(self, access, thread_ids, stamp):
        """Queues a read. It is stamped only when a write intersects `deferred_range`, or the queue is full."""
        self.deferred_reads.append((access, thread_ids, stamp))
        self.deferred_range.add(access.start, access.end)
        self.deferred_cell_count += len(thread_ids) + 64

    @cached_property
    def tables(self):
        """The last write of each cell, its last read, and its last read by some other thread."""
        if self.shift not in self.region.stamps:
            self.region.stamps[self.shift] = np.zeros((3, self.region.extent >> self.shift), np.int64)
        return tuple(self.region.stamps[self.shift])

    def _get_cells(self, offsets, width, thread_ids):
        cells = offsets >> self.shift
        if len(cells) != len(thread_ids):
            cells = cells.repeat(len(thread_ids))
        count = width >> self.shift
        if count <= 1:
            return cells, thread_ids
        return (np.arange(count)[:, None] + cells).ravel(), np.tile(thread_ids, count)

    def read(self, frame, access, flags):
        if self.written.intersects(access.start, access.end):
            cells, thread_ids = self._get_cells(access.offsets, access.width, frame.numbers)
            writes = self.tables[0][cells]
            if flags & READ_ONLY and writes.max() >= self.floor:
                raise Fault("ld.global.nc reads memory that the same kernel writes")
            self._check_race(frame, cells, thread_ids, writes, flags, "reads", "wrote")
        self.has_read_only |= bool(flags & READ_ONLY)
        self._defer_read(access, frame.numbers, next_timestamp() << _TIME_SHIFT | flags)
        if self.deferred_cell_count > _MAX_DEFERRED_CELLS:
            self._stamp_reads()

    def _stamp_reads(self):
        _, last, other = self.tables
        for access, thread_ids, stamp in self.deferred_reads:
            cells, thread_ids = self._get_cells(access.offsets, access.width, thread_ids)
            stamps = thread_ids << _THREAD_SHIFT | stamp
            previous = last[cells]
            last[cells] = stamps
            displaced = (previous >= self.floor) & (
                (_get_thread_id(previous) != thread_ids) | (previous & READ_ONLY != 0)
            )
            other[cells[displaced]] = previous[displaced]
            # Of several threads that read one cell at once, the last and the first are kept.
            overwritten = (last[cells] != stamps).nonzero()[0][::-1]
            other[cells[overwritten]] = stamps[overwritten]
        self.read_range.add(self.deferred_range.start, self.deferred_range.end)
        self._clear_deferred()

    def write(self, frame, access, flags, get_changed_mask=None):
        """Returns whether threads wrote the same cell. `get_changed_mask()` returns which threads store a new value."""
        writes, last, other = self.tables
        cells, thread_ids = self._get_cells(access.offsets, access.width, frame.numbers)
        if self.deferred_range.intersects(access.start, access.end):
            self._stamp_reads()
        if self.read_range.intersects(access.start, access.end):
            for reads in (last[cells], other[cells]):
                if self.has_read_only and np.count_nonzero(reads[reads >= self.floor] & READ_ONLY):
                    raise Fault("the kernel writes memory that it has read with ld.global.nc")
                self._check_race(frame, cells, thread_ids, reads, flags, "writes", "read")
        if self.written.intersects(access.start, access.end):
            self._check_race(frame, cells, thread_ids, writes[cells], flags, "writes", "wrote", get_changed_mask)
        self.written.add(access.start, access.end)
        stamps = thread_ids << _THREAD_SHIFT | (next_timestamp() << _TIME_SHIFT | flags)
        writes[cells] = stamps
        if flags & STRONG:
            return False
        overwritten = writes[cells] != stamps
        if not np.count_nonzero(overwritten):
            return False
        writes[cells[overwritten]] |= CONCURRENT_WRITE
        return True

    def _check_race(self, frame, cells, thread_ids, stamps, flags, current_verb, earlier_verb, get_changed_mask=None):
        recent = stamps >= self.min_racing_stamp
        if not np.count_nonzero(recent):
            return
        (candidates,) = (recent & (_get_thread_id(stamps) != thread_ids)).nonzero()
        if not len(candidates):
            return
        racing = candidates[
            frame.batch.order.find_unordered(stamps[candidates], thread_ids[candidates], flags, earlier_verb == "wrote")
        ]
        if len(racing) and get_changed_mask is not None:
            racing = racing[get_changed_mask()[racing % frame.size]]
        if len(racing):
            first, describe = racing[0], frame.batch.launch.describe
            offset = int(cells[first]) << self.shift
            if self.space == "shared":
                offset %= frame.batch.launch.shared_stride
            raise Fault(
                f"race in {self.space} memory: {describe(thread_ids[first])} {current_verb} offset {offset}, which "
                f"{describe(_get_thread_id(stamps[first]))} {earlier_verb} with no barrier or fence between"
            )
