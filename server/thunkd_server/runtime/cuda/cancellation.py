"""The cancel flag, and the tracking of results that a cancellation may have left incomplete."""

import threading
from collections.abc import Sequence

from thunkd.errors import CancelledError
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.device import DeviceMemory


class CancellationTracker:
    """An interrupted run leaves part of its results uninitialized, possibly with another client's data.

    Those results, and everything computed from them, can therefore only be freed. The device does not report where a
    loop stopped, so any run with a loop that was in flight while the flag was set counts as interrupted.
    """

    def __init__(self, gpu: CudaContext) -> None:
        self._flag = gpu.cancel_flag
        self._lock = threading.Lock()
        self.closed = False
        self._was_set = False  # at any time since the device was last idle
        self._loops_in_flight = False
        self._interrupted = False  # and `raise_if_interrupted` has not reported it yet
        self._maybe_incomplete: set[int] = set()  # addresses, as is the next
        self._incomplete: set[int] = set()

    def set_flag(self, value: bool) -> None:
        with self._lock:
            if not self.closed:
                self._was_set = value or (self._was_set and self._loops_in_flight)
                self._flag.value = value

    def close(self) -> None:
        """Cancels running work. The flag's memory is not accessed afterwards."""
        self.set_flag(True)
        with self._lock:
            self.closed = True

    def begin_launch(self, has_loops: bool) -> None:
        self._loops_in_flight |= has_loops

    def record_launch(
        self, arguments: Sequence[DeviceMemory], results: Sequence[DeviceMemory], has_loops: bool
    ) -> None:
        if has_loops or self._maybe_incomplete or self._incomplete:
            inputs = [memory.address for memory in arguments]
            outputs = [memory.address for memory in results if memory.size]
            if not self._incomplete.isdisjoint(inputs):
                self._incomplete.update(outputs)
            elif has_loops or not self._maybe_incomplete.isdisjoint(inputs):
                self._maybe_incomplete.update(outputs)

    def record_free(self, memory: DeviceMemory) -> None:
        self._maybe_incomplete.discard(memory.address)
        self._incomplete.discard(memory.address)

    def record_idle(self) -> None:
        """Records that all enqueued work has completed."""
        with self._lock:
            was_set, self._was_set = self._was_set, bool(self._flag.value)
        if was_set and self._loops_in_flight:
            self._interrupted = True
            self._incomplete |= self._maybe_incomplete
        self._maybe_incomplete.clear()
        self._loops_in_flight = False

    def raise_if_interrupted(self) -> None:
        interrupted, self._interrupted = self._interrupted, False
        if interrupted:
            raise CancelledError("the run was cancelled")

    def may_be_incomplete(self, memory: DeviceMemory) -> bool:
        return memory.address in self._maybe_incomplete

    def require_complete(self, memory: DeviceMemory) -> None:
        if memory.address in self._incomplete:
            raise CancelledError("the run that was to produce this array was cancelled")
