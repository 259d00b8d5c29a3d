"""Admission control: request deadlines, cancellation and queue quotas."""

import contextlib
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from weakref import WeakValueDictionary

from thunkd.errors import CancelledError, DeadlineExceededError
from thunkd_server.service.settings import Settings

POLL_SECONDS = 0.05
"""How soon a waiting request notices that it has been cancelled."""


class RequestContext:
    """The id, deadline and cancellation state of a request."""

    def __init__(
        self,
        request_id: str,
        timeout: float | None,
        timeout_name: str = "timeout",
        is_active: Callable[[], bool] = lambda: True,
    ) -> None:
        self.request_id = request_id
        self.timeout = timeout
        self.is_cancelled = False
        self._timeout_name = timeout_name
        self._is_active = is_active
        self._start_time = time.monotonic()

    def check_active(self) -> None:
        if self.timeout is not None and time.monotonic() - self._start_time > self.timeout:
            raise DeadlineExceededError(f"not finished within the {self._timeout_name} of {self.timeout:g} s")
        if self.is_cancelled or not self._is_active():
            raise CancelledError("the request was cancelled")

    def cap_timeout(self, settings: Settings, limit_name: str) -> "RequestContext":
        """Caps this request's timeout at the setting `limit_name`, and returns self."""
        if self.timeout is None or self.timeout > getattr(settings, limit_name):
            self.timeout, self._timeout_name = getattr(settings, limit_name), limit_name
        return self

    @contextlib.contextmanager
    def hold_lock(self, lock: threading.Lock) -> Iterator[None]:
        while not lock.acquire(timeout=POLL_SECONDS):
            self.check_active()
        try:
            yield
        finally:
            lock.release()


def read_next[T](messages: Iterator[T], context: RequestContext, settings: Settings) -> T | None:
    """The next message of a request stream, or None at its end. Waits within `context` and `session_idle_timeout`.

    gRPC's own read has no timeout, so it runs on a thread, which ends when the call does.
    """
    results: queue.SimpleQueue[T | Exception | None] = queue.SimpleQueue()

    def read_message() -> None:
        try:
            results.put(next(messages, None))
        except Exception as exception:
            results.put(exception)

    threading.Thread(target=read_message, name="read", daemon=True).start()
    idle_context = RequestContext(context.request_id, None).cap_timeout(settings, "session_idle_timeout")
    while True:
        try:
            result = results.get(timeout=POLL_SECONDS)
        except queue.Empty:
            context.check_active()
            idle_context.check_active()
            continue
        if isinstance(result, Exception):
            raise result
        return result


class Quota:
    """Enforces the setting `limit_name` in total, and `limit_name`_per_client for each client."""

    def __init__(self, settings: Settings, limit_name: str, description: str, has_total_limit: bool = True) -> None:
        self.used_count = 0
        self._settings = settings
        self._limit_name = limit_name
        self._description = description
        self._max_total: float = getattr(settings, limit_name) if has_total_limit else math.inf
        self._max_per_client: int = getattr(settings, f"{limit_name}_per_client")
        self._counts_by_client: Counter[str] = Counter()
        self._lock = threading.Lock()

    def acquire_slot(self, client: str) -> None:
        with self._lock:
            if self.used_count >= self._max_total:
                raise self._settings.create_limit_error(
                    self._limit_name, f"the server has too many {self._description}"
                )
            if self._counts_by_client[client] >= self._max_per_client:
                raise self._settings.create_limit_error(
                    f"{self._limit_name}_per_client", f"this client has too many {self._description}"
                )
            self.used_count += 1
            self._counts_by_client[client] += 1

    def release_slot(self, client: str) -> None:
        with self._lock:
            self.used_count -= 1
            self._counts_by_client[client] -= 1
            if not self._counts_by_client[client]:
                self._counts_by_client.pop(client)


class SingleFlight:
    """A keyed lock that deduplicates concurrent work on one key.

    The next request finds the result in the cache. It inherits neither the previous request's deadline nor its error,
    which would quote another client's module.
    """

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def lock_key(self, key: Hashable, context: RequestContext) -> contextlib.AbstractContextManager[None]:
        with self._lock:
            return context.hold_lock(self._locks.setdefault(key, threading.Lock()))
