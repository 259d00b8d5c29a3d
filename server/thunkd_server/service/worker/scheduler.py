"""Fair-share scheduling of sessions on a device: the client that has used the least device time runs next."""

import os
import select
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from thunkd_server.runtime.device import Device
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.clique_cache import CliqueCache
from thunkd_server.service.worker.executable_cache import ExecutableCache
from thunkd_server.service.worker.execution_queue import ExecutionQueue
from thunkd_server.service.worker.handle_table import ClientUsage, HandleTable
from thunkd_server.service.worker.session_executor import SessionCoroutine, SessionExecutor, SessionState

_TIME_SLICE_SECONDS = 0.002
_LINGER_SECONDS = 0.001  # for more commands, before blocking on the runs in flight
_MEMORY_STATS_INTERVAL_SECONDS = 0.02
_MAINTENANCE_SECONDS = 0.5


@dataclass(eq=False)
class _RunQueueEntry:
    state: SessionState
    usage: ClientUsage
    handles: HandleTable
    coroutine: SessionCoroutine
    last_scheduled: float = 0.0
    is_between_commands: bool = False

    def get_priority(self) -> tuple[float, float]:
        return self.usage.device_seconds, self.last_scheduled

    def get_descriptors(self) -> tuple[int, int]:
        return self.state.channel.receiver.readable[0], self.state.channel.sender.writable[0]


class SessionScheduler:
    """`run_event_loop` runs on the device thread.

    The control thread may open and close sessions, cancel commands and read the statistics.
    """

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device = device
        self._settings = settings
        self.execution_queue = ExecutionQueue(device, settings)
        self.executable_cache = ExecutableCache(device, self.execution_queue.synchronize)
        self._cliques = CliqueCache(device)
        self.memory_stats = device.get_memory_stats()
        self._busy_seconds = 0.0
        self._busy_since: float | None = None
        self._memory_stats_time = 0.0
        self._maintenance_time = 0.0
        self._sessions: dict[int, SessionState] = {}
        self._pending_sessions: dict[int, SessionState] = {}
        self._entries: dict[int, _RunQueueEntry] = {}  # by descriptor
        self._runnable: set[_RunQueueEntry] = set()
        self._last_entry: _RunQueueEntry | None = None
        self._usages: dict[str, ClientUsage] = defaultdict(ClientUsage)
        self._virtual_time = 0.0  # the device_seconds of the client that was scheduled last
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._poll = select.epoll()
        self._poll.register(self._wakeup_fd, select.EPOLLIN)

    @property
    def busy_seconds(self) -> float:
        seconds, since = self._busy_seconds, self._busy_since
        return seconds + (time.monotonic() - since if since else 0)

    def open_session(self, session_id: int, state: SessionState) -> None:
        self._sessions[session_id] = self._pending_sessions[session_id] = state
        os.eventfd_write(self._wakeup_fd, 1)

    def cancel_commands(self, session_id: int, command_ids: list[int]) -> None:
        if state := self._sessions.get(session_id):
            state.cancel_commands(command_ids)

    def close_session(self, session_id: int) -> None:
        """The frontend has shut the channel down, which wakes the session if it is blocked."""
        if pending := self._pending_sessions.pop(session_id, None):
            pending.channel.close()
        if state := self._sessions.pop(session_id, None):
            state.is_closed = True

    def run_event_loop(self) -> None:
        """Returns only by raising DeviceLostError."""
        is_stale = False
        while True:
            idle_timeout = (
                _LINGER_SECONDS
                if self.execution_queue.owner
                else _MEMORY_STATS_INTERVAL_SECONDS
                if is_stale
                else _MAINTENANCE_SECONDS
            )
            for descriptor, _ in self._poll.poll(0 if self._runnable else idle_timeout):
                if descriptor == self._wakeup_fd:
                    self._register_pending_sessions()
                else:
                    self._mark_runnable(self._entries[descriptor])
            entry = min(self._runnable, key=_RunQueueEntry.get_priority, default=None)
            if self.execution_queue.owner and self._last_entry and entry is not self._last_entry:
                is_stale = True  # a run that fails frees its results
                self._run_with_accounting(self._last_entry, self._synchronize)
            elif entry:
                self._last_entry, self._virtual_time, is_stale = entry, entry.usage.device_seconds, True
                self._run_with_accounting(entry, self._run_time_slice)
            now = time.monotonic()
            if now - self._memory_stats_time >= _MEMORY_STATS_INTERVAL_SECONDS:
                self._memory_stats_time, is_stale = now, False
                self.measure_memory()
                if now - self._maintenance_time >= _MAINTENANCE_SECONDS:
                    self._maintenance_time = now
                    self._trim_idle_rings()

    def measure_memory(self) -> None:
        """For the device's thread."""
        self.memory_stats = self._device.get_memory_stats()

    def _trim_idle_rings(self) -> None:
        for entry in self._entries.values():
            if entry.is_between_commands:
                entry.state.channel.sender.trim_idle_ring()

    def _register_pending_sessions(self) -> None:
        os.eventfd_read(self._wakeup_fd)
        for session_id in list(self._pending_sessions):
            if state := self._pending_sessions.pop(session_id, None):
                usage = self._usages[state.client]
                usage.session_count += 1
                handles = HandleTable(
                    self._device, self.memory_stats.capacity, self.executable_cache, usage, self._settings
                )
                executor = SessionExecutor(
                    state,
                    handles,
                    self._device,
                    self.executable_cache,
                    self.execution_queue,
                    self._cliques,
                    self._settings,
                )
                entry = _RunQueueEntry(state, usage, handles, executor.serve_commands())
                for descriptor in entry.get_descriptors():
                    self._entries[descriptor] = entry
                    self._poll.register(descriptor, select.EPOLLONESHOT)
                self._mark_runnable(entry)

    def _mark_runnable(self, entry: _RunQueueEntry) -> None:
        # Time spent idle earns no credit.
        entry.usage.device_seconds = max(entry.usage.device_seconds, self._virtual_time)
        self._runnable.add(entry)

    def _run_with_accounting(self, entry: _RunQueueEntry, action: Callable[[_RunQueueEntry], None]) -> None:
        self._busy_since = entry.last_scheduled = start = time.monotonic()
        action(entry)
        seconds = time.monotonic() - start
        self._busy_since = None
        self._busy_seconds += seconds
        entry.usage.device_seconds += seconds

    def _synchronize(self, _: _RunQueueEntry) -> None:
        self.execution_queue.synchronize()

    def _run_time_slice(self, entry: _RunQueueEntry) -> None:
        deadline = entry.last_scheduled + _TIME_SLICE_SECONDS
        entry.is_between_commands = False
        try:
            while not entry.state.is_closed:
                if event := next(entry.coroutine):
                    self._runnable.remove(entry)
                    entry.is_between_commands = event is entry.state.channel.receiver.readable
                    self._poll.modify(event[0], event[1] | select.EPOLLONESHOT)
                    return
                if time.monotonic() > deadline:
                    return
        except EOFError:
            pass
        self._remove_entry(entry)

    def _remove_entry(self, entry: _RunQueueEntry) -> None:
        self.execution_queue.synchronize()
        entry.coroutine.close()
        entry.handles.release_all()
        self._runnable.remove(entry)
        self._last_entry = None
        for descriptor in entry.get_descriptors():
            self._poll.unregister(descriptor)
            del self._entries[descriptor]
        entry.state.channel.close()
        entry.usage.session_count -= 1
        if not entry.usage.session_count:
            del self._usages[entry.state.client]
