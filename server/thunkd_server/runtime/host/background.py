"""Runs a call that cannot be interrupted on its own thread, so that the device's thread can stop waiting for it."""

import threading
from collections.abc import Callable

from thunkd.errors import CancelledError

MAX_BACKGROUND_CALLS = 4
"""Bounds the cores and memory that abandoned calls use."""

MIN_LAPACK_BYTES = 1 << 20
"""A LAPACK call on smaller operands ends within seconds, and a thread would only add latency."""

_POLL_SECONDS = 0.05
_slots = threading.Semaphore(MAX_BACKGROUND_CALLS)


class BackgroundCall(threading.Thread):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(name="library-call")
        self._function = function
        self._exception: Exception | None = None

    def start_when_possible(self, is_cancelled: Callable[[], bool]) -> None:
        """Waits while MAX_BACKGROUND_CALLS are running. Raises CancelledError if `is_cancelled` holds first."""
        while not _slots.acquire(timeout=_POLL_SECONDS):
            if is_cancelled():
                raise CancelledError("the run was cancelled")
        try:
            self.start()
        except RuntimeError:
            _slots.release()
            raise

    def wait_for_completion(self, should_abandon: Callable[[], bool]) -> bool:
        """Returns False if `should_abandon` holds first. The call then continues."""
        self.join(_POLL_SECONDS)
        while self.is_alive():
            if should_abandon():
                return False
            self.join(_POLL_SECONDS)
        if self._exception:
            raise self._exception
        return True

    def run(self) -> None:
        try:
            self._function()
        except Exception as exception:
            self._exception = exception
        finally:
            _slots.release()
