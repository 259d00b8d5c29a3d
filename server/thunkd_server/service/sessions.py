"""A session in the frontend: it forwards commands to the device's worker and responses to the client, and starts
compiles.
"""

import contextlib
import functools
import json
import os
import secrets
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from thunkd.errors import CancelledError, Error, InvalidArgumentError, NotFoundError, UnavailableError, create_error
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.executable.target import Target
from thunkd_server.service import metrics, session_channel
from thunkd_server.service.admission import POLL_SECONDS, Quota, RequestContext
from thunkd_server.service.digests import SentDigests
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.executable_resolver import ExecutableResolver, ModuleUpload, ResolveRequest
from thunkd_server.service.multi_device.device_group import DeviceGroup, MultiDeviceWorker
from thunkd_server.service.multi_device.gang_scheduling import DeviceLock
from thunkd_server.service.pending_commands import (
    PendingCommands,
    find_dependent_replies,
    find_dropped_launches,
)
from thunkd_server.service.processes import JsonMessage, create_shared_file
from thunkd_server.service.session_channel import ControlMessage, PollEvent
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker_supervisor import HOST_DEVICE_NAME, WorkerSupervisor

_MAX_COMMANDS = 4096  # in one message, and as many ids to cancel
_CANCEL_BATCH_SIZE = 1024
_MAX_UNSENT_RESPONSES = 1024  # created by the frontend; the channel bounds the worker's
_DRAIN_IDLE_SECONDS = 1.0  # while draining, for a session that still holds buffers


class ServerSession:
    def __init__(
        self, sessions: "SessionManager", device: WorkerSupervisor | DeviceGroup, identity: str, context: RequestContext
    ) -> None:
        self.id = secrets.token_hex(6)
        self.identity = identity
        self.client = identity or self.id
        self.device = device
        self.cancel_key = secrets.token_urlsafe(24)
        self.sent_digests = SentDigests() if sessions.is_shared and not identity else None
        self.on_maintenance: Callable[[], None] | None = None
        self.error: Error | None = None  # why it has ended
        self.last_used = time.monotonic()
        self.active_calls: set[object] = set()  # unary calls and compiles, not stream commands
        self._sessions = sessions
        self._settings = sessions.settings
        self._worker = device.wait_for_worker(context)
        self._worker_session_id, self._channel = self._worker.open_channel(self.client)
        self._commands_sent = 0
        self._admitted_ids: set[int] = set()  # runs that count against the device's queue
        self._pending = PendingCommands(self._channel)
        self._last_stall_state: tuple[int, int] | None = None
        self._early_responses: dict[int, bool] = {}  # by id: whether one of its two responses has been forwarded
        self._lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._receive_lock = threading.Lock()
        self._is_closed = False
        self._local_responses: deque[bytes] = deque()
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._wakeup_fd, select.POLLIN)
        self._poll.register(*self._channel.receiver.readable)

    @property
    def backlog(self) -> int:
        return self._commands_sent - self._channel.counters[session_channel.COMMANDS_DONE]

    @property
    def is_idle(self) -> bool:
        """Whether the client appears to be between calls."""
        idle_timeout = _DRAIN_IDLE_SECONDS if self.read_counter(session_channel.BUFFER_COUNT) else 0
        return not self.backlog and not self.active_calls and time.monotonic() - self.last_used >= idle_timeout

    @property
    def is_lost(self) -> bool:
        return self._worker.exit_event.is_set()

    def read_counter(self, counter: int) -> int:
        return self._channel.counters[counter]

    @contextlib.contextmanager
    def track_call(self) -> Iterator[None]:
        call = object()
        self.active_calls.add(call)
        try:
            yield
        finally:
            self.last_used = time.monotonic()
            self.active_calls.discard(call)

    def acquire_queue_slot(self, command_id: int) -> None:
        """Takes a slot in the device's queue for the synchronous run `command_id`, until its final response."""
        with self._lock:
            self.check_open()
            if command_id not in self._admitted_ids:
                self.device.queue_quota.acquire_slot(self.client)
                self._admitted_ids.add(command_id)

    def send_request(self, message: bytes, command_count: int, context: RequestContext | None = None) -> None:
        """Forwards a serialized SessionRequest.

        Blocks while the channel is full, which applies backpressure to the client.
        """
        check_message_size(message, command_count)
        sender = self._channel.sender
        while not self._send_lock.acquire(timeout=POLL_SECONDS if context else -1):
            if context:
                context.check_active()
        try:
            self.check_open()
            while (frame := sender.reserve_frame(len(message))) is None:
                _wait_for_event(sender.slot_freed, context)
            frame[:] = message
            while not sender.commit_frame():
                _wait_for_event(sender.writable, context)
            self._commands_sent += command_count
        except EOFError:
            raise self._get_exit_error() from None
        finally:
            self._send_lock.release()

    def track_commands(self, commands: Sequence[pb.Command]) -> None:
        """Call with every command passed to `send_request`, in the same order."""
        self._pending.add(commands)

    def wait_for_response_capacity(self) -> None:
        """Blocks while the client leaves too many frontend responses unread."""
        while len(self._local_responses) > _MAX_UNSENT_RESPONSES and not self._is_closed:
            time.sleep(POLL_SECONDS)

    def maintain(self) -> None:
        """The periodic work, which never waits for the client or the worker."""
        if on_maintenance := self.on_maintenance:
            on_maintenance()
        if self._channel.sender.last_slot_time and self._send_lock.acquire(blocking=False):
            try:
                if not self._is_closed:
                    self._channel.sender.trim_idle_ring()
            finally:
                self._send_lock.release()
        done_count, overdue_run = self.read_counter(session_channel.COMMANDS_DONE), self._worker.overdue_run
        if self._pending.is_stalled(done_count):
            self._cancel_dropped_launches(done_count)
        if overdue_run and (overdue_run["session_id"], overdue_run["done_count"]) == (
            self._worker_session_id,
            done_count,
        ):
            self._reject_overdue_run(overdue_run, done_count)

    def _cancel_dropped_launches(self, done_count: int) -> None:
        """Cancels the launches whose results were released unread, if the worker's current command is one."""
        state = done_count, self._pending.added_count
        if state != self._last_stall_state:
            self._last_stall_state = state
            commands = self._pending.list_unfinished(done_count)
            dropped_ids = find_dropped_launches(commands, self._pending.executables)
            if dropped_ids and dropped_ids[0] == commands[0].id:
                self.cancel_commands(dropped_ids[:_CANCEL_BATCH_SIZE])  # a worker remembers a bounded number of ids

    def _reject_overdue_run(self, run: JsonMessage, done_count: int) -> None:
        """Sends the errors now. The worker is inside a library call, and sends duplicates when that returns."""
        commands, results = self._pending.list_unfinished(done_count), range(*run["result_handles"])
        for command_id in find_dependent_replies(commands, self._pending.executables, run["command_id"], results):
            if command_id not in self._early_responses:
                self._early_responses[command_id] = False
                self.reject_command(command_id, create_error(**run["error"]))

    def cancel_commands(self, command_ids: list[int]) -> None:
        for start in range(0, min(len(command_ids), _MAX_COMMANDS), _CANCEL_BATCH_SIZE):
            self._worker.send_message(
                {"cancel": command_ids[start : start + _CANCEL_BATCH_SIZE], "session": self._worker_session_id}
            )

    def enqueue_response(self, response: pb.SessionResponse) -> None:
        """Merges a response that the frontend generated into the worker's responses."""
        with self._lock:
            if not self._is_closed:
                self._local_responses.append(response.SerializeToString())
                os.eventfd_write(self._wakeup_fd, 1)

    def reject_command(self, command_id: int, error: Error) -> None:
        self.enqueue_response(pb.SessionResponse(id=command_id, error=pb.Error(**to_error_fields(error))))

    def receive_response(self, context: RequestContext | None = None) -> tuple[bytes, pb.SessionResponse]:
        """Returns the next response, both serialized and parsed without its chunk.

        Raises the session's error when it ends.
        """
        while True:
            with self._receive_lock:
                data = self._receive_message(context)
            response = wire.parse_with_chunk(data, pb.SessionResponse)[1]
            if not (self._early_responses and self._is_duplicate_response(response.id)):
                break
        if not response.more:
            self.release_queue_slot(response.id)
        return data, response

    def _is_duplicate_response(self, command_id: int) -> bool:
        if self._early_responses.get(command_id) is False:
            self._early_responses[command_id] = True
            return False
        return self._early_responses.pop(command_id, False)

    def release_all_queue_slots(self) -> None:
        for command_id in list(self._admitted_ids):
            self.release_queue_slot(command_id)

    def release_queue_slot(self, command_id: int) -> None:
        self.last_used = time.monotonic()
        with self._lock:
            if command_id in self._admitted_ids:
                self._admitted_ids.remove(command_id)
                self.device.queue_quota.release_slot(self.client)

    def compile_module(
        self, source: pb.Source, upload: ModuleUpload | None, handle: int, context: RequestContext
    ) -> pb.ExecutableInfo | None:
        """Registers the executable with the worker under `handle`.

        Returns None if the client must upload the module.
        """
        handle_count = self.read_counter(session_channel.BUFFER_COUNT) + self.read_counter(
            session_channel.EXECUTABLE_COUNT
        )
        if handle_count >= self._settings.max_handles_per_client:
            raise self._settings.create_limit_error(
                "max_handles_per_client", f"this client holds {handle_count} handles"
            )
        target = self._resolve_target(source.target)
        context.cap_timeout(self._settings, "compile_timeout")
        profile = self._sessions.find_device_profile(target, self.device.name.partition(",")[0])
        request = ResolveRequest(
            source, upload, target, profile, self.identity, self.client, context, self.sent_digests
        )
        resolved = self._sessions.resolver.resolve_executable(request)
        if resolved is None:
            return None
        context.check_active()
        self._pending.add_executable(handle, resolved.info)
        if isinstance(self._worker, MultiDeviceWorker):
            self._worker.coordinator.executable_infos[handle] = resolved.info
        if resolved.info.device_count != self.device.device_count:
            required_count, name = resolved.info.device_count, self.device.name
            rejection = f"the executable needs a session on {required_count} of the devices, and this one is on {name}"
            self._send_control_message({"handle": handle, "rejection": rejection}, None)
        elif target.is_gpu != self.device.target.is_gpu or (resolved.data is None and target != self.device.target):
            rejection = f"the executable was built for {target.name}, which {self.device.name} cannot run"
            self._send_control_message({"handle": handle, "rejection": rejection}, None)
        elif resolved.data is None:
            self._send_control_message({"handle": handle, "key": resolved.key}, None)
        else:
            with create_shared_file(resolved.data) as file:
                self._send_control_message({"handle": handle, "key": resolved.key}, file.fileno())
        return resolved.info

    def half_close(self, error: Error | None = None) -> None:
        """Accepts no more commands. Those already sent still get responses."""
        with self._lock:
            if not self.error:
                self.error = error or CancelledError("the session was closed")
                self._channel.sender.half_close()

    def close(self, error: Error | None = None) -> None:
        """Cancels the session's work and releases all its handles."""
        if not self._sessions.remove_session(self):
            return
        with self._lock:
            error = error or (self._worker.get_exit_error() if self.is_lost else None)
            self.error = self.error or to_error(error or CancelledError("the session was closed"))
            self._is_closed = True
        self._worker.send_message({"close": self._worker_session_id})
        self._channel.shut_down()
        with self._send_lock, self._receive_lock:
            self._channel.close()
            os.close(self._wakeup_fd)
        self.release_all_queue_slots()
        self.on_maintenance = None  # it refers back to this session

    def check_open(self) -> None:
        if self.error:
            raise to_error(self.error)

    def _receive_message(self, context: RequestContext | None) -> bytes:
        receiver = self._channel.receiver
        while not self._local_responses:
            if self._is_closed:
                raise self._get_exit_error()
            if (self._wakeup_fd, select.POLLIN) in self._poll.poll(POLL_SECONDS * 1000 if context else None):
                os.eventfd_read(self._wakeup_fd)
                continue
            try:
                frame = receiver.receive_frame()
            except EOFError:
                raise self._get_exit_error() from None
            if isinstance(frame, memoryview):
                data = bytes(frame)
                receiver.release_frame()
                return data
            if context:
                context.check_active()
        return self._local_responses.popleft()

    def _resolve_target(self, name: str) -> Target:
        if name in ("", self.device.target.name):
            return self.device.target
        return self._sessions.get_device(HOST_DEVICE_NAME).target if name == "host" else Target(name)

    def _send_control_message(self, fields: dict[str, object], descriptor: int | None) -> None:
        sender = self._channel.sender
        with self._send_lock:
            self.check_open()
            sender.stage_control_message(ControlMessage(json.dumps(fields).encode(), descriptor))
            try:
                while not sender.commit_frame():
                    _wait_for_event(sender.writable, None)
            except EOFError:
                raise self._get_exit_error() from None

    def _get_exit_error(self) -> Error:
        self.error = self.error or self._worker.get_exit_error()
        return to_error(self.error)


def check_message_size(message: bytes, command_count: int) -> None:
    if command_count > _MAX_COMMANDS or len(message) > wire.MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"a message holds at most {_MAX_COMMANDS} commands and 4 MiB")


def get_response_error(response: pb.SessionResponse) -> Error | None:
    return create_error(response.error.kind, response.error.message) if response.HasField("error") else None


def _wait_for_event(event: PollEvent, context: RequestContext | None) -> None:
    poll = select.poll()
    poll.register(*event)
    while not poll.poll(POLL_SECONDS * 1000 if context else None):
        if context:
            context.check_active()


class SessionManager:
    """All open sessions, and what they share."""

    def __init__(
        self, settings: Settings, devices: list[WorkerSupervisor], resolver: ExecutableResolver, is_shared: bool
    ) -> None:
        self.settings = settings
        self.is_shared = is_shared
        self.devices = devices
        self.resolver = resolver
        self.compile_quota = Quota(settings, "max_queued_compiles", "compiles waiting")
        # A client sets the pace of its own uploads, so they must not use up what other clients need.
        self.uploads = Quota(settings, "max_queued_compiles", "modules being sent", has_total_limit=False)
        self.is_draining = False
        self._session_quota = Quota(settings, "max_sessions", "sessions")
        self._open_sessions: dict[ServerSession, str] = {}
        self._by_cancel_key: dict[str, ServerSession] = {}
        self._device_locks = {device: DeviceLock(lock_order) for lock_order, device in enumerate(devices)}
        metrics.sessions.set_function(lambda: len(self._open_sessions))
        metrics.queue_depth.labels("compile").set_function(lambda: self.compile_quota.used_count)
        for device in devices:
            metrics.queue_depth.labels(device.name).set_function(functools.partial(self._get_backlog, device))
        for kind, counter in (
            ("buffer", session_channel.BUFFER_COUNT),
            ("executable", session_channel.EXECUTABLE_COUNT),
        ):
            metrics.handles.labels(kind).set_function(functools.partial(self._sum_counter, counter))

    def list_sessions(self) -> list[ServerSession]:
        return list(self._open_sessions)

    def maintain(self) -> None:
        for session in self.list_sessions():
            session.maintain()

    def find_by_cancel_key(self, cancel_key: str, identity: str) -> ServerSession:
        session = self._by_cancel_key.get(cancel_key)
        if session is None or session.identity != identity:
            raise NotFoundError("no session has this cancel_key: it has ended, or another server has it")
        return session

    def get_device(self, name: str) -> WorkerSupervisor:
        for device in self.devices:
            if name in ("", device.name):
                return device
        names = ", ".join(device.name for device in self.devices)
        raise NotFoundError(f"there is no device {name!r}; this server has {names}")

    def find_device_profile(self, target: Target, preferred_name: str) -> DeviceProfile | None:
        """Returns the profile of a device that runs `target`, preferably `preferred_name`, or None."""
        matching = [device for device in self.devices if device.target == target]
        return min(matching, key=lambda device: device.name != preferred_name).profile if matching else None

    def open_session(self, device: str, identity: str, context: RequestContext) -> ServerSession:
        if self.is_draining:
            raise UnavailableError("the server is stopping")
        quota_key = identity or context.request_id
        self._session_quota.acquire_slot(quota_key)
        try:
            session = ServerSession(
                self, self._create_device_group(device) if "," in device else self.get_device(device), identity, context
            )
        except BaseException:
            self._session_quota.release_slot(quota_key)
            raise
        self._by_cancel_key[session.cancel_key] = session
        self._open_sessions[session] = quota_key
        return session

    def remove_session(self, session: ServerSession) -> bool:
        quota_key = self._open_sessions.pop(session, None)
        if quota_key is not None:
            self._session_quota.release_slot(quota_key)
            del self._by_cancel_key[session.cancel_key]
        return quota_key is not None

    def _create_device_group(self, names: str) -> DeviceGroup:
        devices = [self.get_device(name) for name in names.split(",")]
        return DeviceGroup(self.settings, devices, [self._device_locks[device] for device in devices])

    def _get_backlog(self, device: WorkerSupervisor) -> int:
        return sum(max(session.backlog, 0) for session in self.list_sessions() if session.device is device)

    def _sum_counter(self, counter: int) -> int:
        return sum(session.read_counter(counter) for session in self.list_sessions())
