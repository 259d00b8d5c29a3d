"""Each operation is a generator-based coroutine that yields futures.

`run_blocking` blocks on them, and `aio` awaits them.
"""

import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from thunkd.errors import DeadlineExceededError, Error, InternalError, InvalidArgumentError, OutOfMemoryError


class Future:
    """A result that another thread sets once. Several times cheaper than concurrent.futures.Future."""

    __slots__ = ("_done_lock", "done", "error", "on_done", "value")

    def __init__(self) -> None:
        self.done = False
        self.value: Any = None
        self.error: Error | None = None
        self.on_done: Callable[[], object] | None = None
        self._done_lock = threading.Lock()
        self._done_lock.acquire()

    def complete(self, value: Any = None, error: Error | None = None) -> None:
        self.value, self.error, self.done = value, error, True
        self._done_lock.release()
        if self.on_done:
            self.on_done()

    def wait(self, timeout: float | None) -> bool:
        return self._done_lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))


type ClientCoroutine[T] = Generator[Future, None, T]


def await_result(future: Future) -> ClientCoroutine[Any]:
    yield future
    if future.error:
        # A copy, since a traceback on the original would tie the caller's frames, and their buffers, into a cycle.
        raise type(future.error)(*future.error.args)
    return future.value


def sleep(seconds: float) -> ClientCoroutine[None]:
    future = Future()
    timer = threading.Timer(seconds, future.complete)
    timer.daemon = True
    timer.start()
    yield future


def run_in_thread[T](function: Callable[[], T]) -> ClientCoroutine[T]:
    """Calls a function that blocks."""
    future = Future()

    def call_function() -> None:
        try:
            future.complete(function())
        except Error as error:
            future.complete(error=type(error)(*error.args))  # without the traceback, which would form a cycle
        except Exception as error:
            future.complete(error=InternalError(f"{type(error).__name__}: {error}"))

    threading.Thread(target=call_function, daemon=True).start()
    return (yield from await_result(future))


def convert_memory_error(error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(f"the client process has too little memory. {error}".strip())


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise InvalidArgumentError(f"a timeout must be above zero, not {timeout}")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        check_timeout(timeout)
        self._timeout = timeout
        self._end_time = None if timeout is None else time.monotonic() + timeout

    def get_remaining_seconds(self) -> float | None:
        return None if self._end_time is None else max(self._end_time - time.monotonic(), 0)

    def create_timeout_error(self) -> DeadlineExceededError:
        return DeadlineExceededError(f"not finished within the timeout of {self._timeout:g} s")


def run_blocking[T](coroutine: ClientCoroutine[T], timeout: float | None = None) -> T:
    """Closing the generator, on a timeout or an interrupt, is what cancels its work on the server."""
    deadline = Deadline(timeout)
    try:
        while next(coroutine).wait(deadline.get_remaining_seconds()):
            pass
        raise deadline.create_timeout_error()
    except StopIteration as stop:
        return stop.value
    except MemoryError as error:
        raise convert_memory_error(error) from None
    finally:
        coroutine.close()
