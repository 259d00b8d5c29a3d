"""Locking that a KeyboardInterrupt cannot leave half done."""

import threading
from collections.abc import Callable


def call_with_lock[T](lock: "threading.RLock", function: Callable[[], T]) -> T:
    """Replaces `with lock:`, which CPython 3.14 can interrupt after the acquire and before the protected block."""
    try:
        lock.acquire()
        return function()
    finally:
        try:  # noqa: SIM105  A call of contextlib.suppress could itself be interrupted.
            lock.release()
        except RuntimeError:
            pass  # interrupted before the acquire
