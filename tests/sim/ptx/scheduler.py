"""Chooses which threads of a batch run next: those at the lowest basic block index, unless they wait or spin."""

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.ptx.blocks import EXIT
from tests.sim.ptx.types import PRED, U32

_MAX_IDLE_POLLS = 2000
_ALWAYS_DELAYED_SYNC_COUNT, _LATER_DELAY_RATE = 8, 1 / 16


def _add_threads(groups, block_index, threads):
    if block_index in groups:
        threads = np.concatenate((groups[block_index], threads))
        threads.sort(kind="stable")
    groups[block_index] = threads


class Scheduler:
    def __init__(self, batch):
        self.batch = batch
        self.blocks = batch.launch.program.blocks
        self.root = batch.root
        # Threads by the index of their current basic block.
        self.runnable = {0: batch.alive.nonzero()[0]}
        self.waiting = {}  # For other threads to reach a barrier or a warp instruction.
        self.spinning = {}  # Polling memory, and descheduled so that other threads can change it.
        self.last_poll_thread_counts = {}  # By the header of each polling loop.
        self.progressed = True
        self.sync_count = 0

    def run(self):
        while self.runnable or self._wake_threads():
            block_index = min(self.runnable)
            if block_index in self.waiting:
                _add_threads(self.runnable, block_index, self.waiting.pop(block_index))
            threads = self.runnable.pop(block_index)
            frame = self._get_frame(threads)
            ready = self.blocks[block_index].ready
            if ready is not None and frame.size != self.batch.alive_count:
                can_proceed = ready(frame)
                count = np.count_nonzero(can_proceed)
                if count < frame.size:
                    self.waiting[block_index] = threads[~can_proceed]
                    if not count:
                        continue
                    frame = self._get_frame(threads[can_proceed])
            self.progressed = True
            self._run_threads(frame, block_index)

    def _get_frame(self, threads):
        return self.root if len(threads) == self.root.size else self.root.subset(threads)

    def _wake_threads(self):
        if self.waiting and not self.spinning and not self.progressed:
            sites = "; ".join(f"`{self.blocks[block_index].instructions[0].source}`" for block_index in self.waiting)
            raise Fault(f"deadlock: threads wait at different barriers: {sites}", Result.LAUNCH_TIMEOUT)
        self.progressed = False
        self.runnable, self.waiting = self.waiting, {}
        for block_index, threads in self.spinning.items():
            _add_threads(self.runnable, block_index, threads)
        self.spinning = {}
        return bool(self.runnable)

    def _run_threads(self, frame, block_index):
        """Runs the threads of `frame` until they diverge, or other threads must run first."""
        blocks, batch, taint = self.blocks, self.batch, frame.taint
        has_all_threads = frame.size == batch.alive_count
        next_runnable = min(self.runnable, default=EXIT)
        can_delay = has_all_threads and batch.launch.kernel.cooperative and batch.block_count > 1
        visited = set()
        while True:
            block = blocks[block_index]
            if can_delay and block.ready is not None and (destinations := self._delay_random_block(frame, block_index)):
                break
            visited.add(block)
            try:
                for instruction in block.instructions:
                    if taint:
                        instruction.execute(frame)
                    else:
                        instruction.run(frame)
            except Fault as fault:
                raise Fault(f"{fault}, at `{instruction.source}`", fault.code) from None
            successor = block.successors[0] if len(block.successors) == 1 else self._resolve_branch(frame, block)
            if isinstance(successor, list):
                destinations = [(self.runnable, *pair) for pair in successor]
                break
            if (
                successor <= block_index
                and batch.polled
                and self._is_spinning(frame, successor)
                and not has_all_threads
            ):
                destinations = [(self.spinning, successor, frame.threads)]
                break
            if successor >= next_runnable or (not has_all_threads and blocks[successor].ready is not None):
                destinations = [(self.runnable, successor, frame.threads)]
                break
            block_index = successor
        if frame is not self.root and any(successor != EXIT for _, successor, _ in destinations):
            self.root.merge(frame, frame.threads, frozenset().union(*(block.exports for block in visited)))
        for groups, successor, threads in destinations:
            if successor == EXIT:
                batch.alive[threads] = False
                batch.alive_count -= len(threads)
            else:
                _add_threads(groups, successor, threads)

    def _delay_random_block(self, frame, block_index):
        """Randomly delays one thread block. Lockstep execution would hide a grid barrier that does not wait."""
        random = self.batch.launch.random
        self.sync_count += 1
        if self.sync_count > _ALWAYS_DELAYED_SYNC_COUNT and random.random() > _LATER_DELAY_RATE:
            return None
        is_delayed = frame.blocks == frame.blocks[random.integers(frame.size)]
        if is_delayed.all():
            return None
        return [
            (self.spinning, block_index, frame.threads[is_delayed]),
            (self.runnable, block_index, frame.threads[~is_delayed]),
        ]

    def _resolve_branch(self, frame, block):
        """Returns the next basic block's index, or a list of (index, threads) if the threads diverge."""
        if frame.taint:
            frame.require_written(block.guard or block.selector, "a branch")
        if block.guard:
            taken = frame.get(block.guard, PRED)
            count = np.count_nonzero(taken)
            if count == 0 or count == len(taken):
                return block.successors[1 if count else 0]
            return [(block.successors[0], frame.threads[~taken]), (block.successors[1], frame.threads[taken])]
        choices = frame.get_per_thread(block.selector, U32)
        if choices.max() >= len(block.successors):
            raise Fault("the index of brx.idx is out of range", Result.INVALID_PC)
        return [(block.successors[choice], frame.threads[choices == choice]) for choice in np.unique(choices)]

    def _is_spinning(self, frame, header):
        """Whether as many threads as last time start another iteration of the polling loop at `header`."""
        batch = self.batch
        batch.polled = False
        batch.idle_polls += 1
        if batch.idle_polls > _MAX_IDLE_POLLS:
            reason = "deadlock: threads poll memory that no running thread writes (blocks run at once only in a"
            raise Fault(f"{reason} cooperative launch), first {frame.describe(0)}", Result.LAUNCH_TIMEOUT)
        previous, self.last_poll_thread_counts[header] = self.last_poll_thread_counts.get(header), frame.size
        return previous == frame.size
