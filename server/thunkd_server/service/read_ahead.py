"""Holds a stream's messages while its worker is busy, so that the cancels and releases behind them are still read."""

import threading
from collections import deque
from collections.abc import Callable

MAX_BYTES_PER_SESSION = 64 << 20
MAX_BYTES_PER_SERVER = 256 << 20

_changed = threading.Condition()


class ReadAhead:
    """A queue of actions, each of which forwards one message. A thread runs them in order while there are any."""

    _server_bytes = 0

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.actions: deque[tuple[Callable[[], None], int]] = deque()  # the first is in progress
        self._on_failure = on_failure
        self._session_bytes = 0

    def submit(self, action: Callable[[], None], size: int) -> None:
        """Queues `action`, then blocks until there is capacity for another message."""
        with _changed:
            self.actions.append((action, size))
            self._add_bytes(size)
            if len(self.actions) == 1:
                threading.Thread(target=self._run_actions, name="read-ahead", daemon=True).start()
            _changed.wait_for(self._has_capacity)

    def wait_until_empty(self) -> None:
        with _changed:
            _changed.wait_for(lambda: not self.actions)

    def _has_capacity(self) -> bool:
        is_within_limits = self._session_bytes < MAX_BYTES_PER_SESSION and self._server_bytes < MAX_BYTES_PER_SERVER
        return is_within_limits or not self.actions

    def _add_bytes(self, size: int) -> None:
        self._session_bytes += size
        ReadAhead._server_bytes += size

    def _run_actions(self) -> None:
        has_more = True
        while has_more:
            try:
                self.actions[0][0]()
            except Exception as exception:
                self._on_failure(exception)  # it ends the session, so the remaining actions fail at once
            with _changed:
                self._add_bytes(-self.actions.popleft()[1])
                has_more = bool(self.actions)
                _changed.notify_all()
