"""The coordinator's sessions with the workers of its devices."""

import contextlib
import itertools
import json
import select
from collections.abc import Callable, Iterator, Sequence

from thunkd.errors import CancelledError, Error, LimitError, create_error
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.service.admission import POLL_SECONDS
from thunkd_server.service.session_channel import ControlMessage, FrameSender, PollEvent
from thunkd_server.service.worker_supervisor import WorkerProcess

EMPTY_CHUNK = memoryview(b"")


def poll_events(*events: PollEvent, timeout: float | None = None) -> list[int]:
    """Returns the descriptors that are ready or whose peer has closed. `timeout` is in seconds."""
    poll = select.poll()
    for event in events:
        poll.register(*event)
    return [descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)]


def send_frame(sender: FrameSender, message: bytes) -> None:
    while (frame := sender.reserve_frame(len(message))) is None:
        poll_events(sender.slot_freed)
    frame[:] = message
    _commit_frame(sender)


def _commit_frame(sender: FrameSender) -> None:
    while not sender.commit_frame():
        poll_events(sender.writable)


class WorkerSession:
    """A session with one worker. Its methods raise EOFError, and set `is_lost`, if the worker has exited."""

    def __init__(self, worker: WorkerProcess, client: str) -> None:
        self.worker = worker
        self.is_lost = False
        self.handles_to_release: list[int] = []  # sent with the next command
        self.error: Error | None = None  # the first error response since `send_requests`
        self._session_id, self._channel = worker.open_channel(client)
        self.readable = self._channel.receiver.readable
        self.sender = self._channel.sender
        self._command_ids = itertools.count(1)
        self._pending_ids: list[int] = []  # newest first
        self._unread_data = EMPTY_CHUNK

    @property
    def has_responded(self) -> bool:
        return not self._pending_ids

    def send_commands(self, *commands: pb.Command, chunk: memoryview = EMPTY_CHUNK) -> None:
        request = pb.SessionRequest(commands=commands)
        request.commands[0].release.extend(self.handles_to_release)
        message = wire.serialize_with_chunk(chunk, request)
        if len(message) > wire.MAX_MESSAGE_BYTES:
            self._pending_ids = []
            raise LimitError("the command for each device would take over 4 MiB")
        self.handles_to_release.clear()
        with self._detect_disconnect():
            send_frame(self._channel.sender, message)

    def send_requests(self, *commands: pb.Command) -> None:
        """Read every response before sending more: a worker that is blocked on a response reads no commands."""
        for command in commands:
            command.id, command.reply = next(self._command_ids), True
        self._pending_ids, self.error, self._unread_data = (
            [command.id for command in reversed(commands)],
            None,
            EMPTY_CHUNK,
        )
        self.send_commands(*commands)

    def send_control_message(self, fields: dict[str, object], descriptor: int | None) -> None:
        with self._detect_disconnect():
            self._channel.sender.stage_control_message(ControlMessage(json.dumps(fields).encode(), descriptor))
            _commit_frame(self._channel.sender)

    def receive_response(self) -> None:
        """Reads one response, if one is available."""
        with self._detect_disconnect():
            frame = self._channel.receiver.receive_frame()
        if isinstance(frame, memoryview):
            self._unread_data, response = wire.parse_with_chunk(bytes(frame), pb.SessionResponse)
            self._channel.receiver.release_frame()
            if response.HasField("error"):
                self.error = self.error or create_error(response.error.kind, response.error.message)
            if not response.more:
                self._pending_ids.pop()

    def read_into(self, destination: memoryview) -> None:
        """Fills `destination` with the next bytes of the responses' chunks."""
        while destination:
            while not self._unread_data and not self.error:
                poll_events(self.readable)
                self.receive_response()
            if self.error:
                raise self.error
            size = min(len(destination), len(self._unread_data))
            destination[:size] = self._unread_data[:size]
            destination, self._unread_data = destination[size:], self._unread_data[size:]

    def drain_responses(self) -> None:
        """Waits for the remaining responses, and discards their data."""
        while self._pending_ids:
            poll_events(self.readable)
            self.receive_response()

    def cancel_requests(self) -> None:
        if self._pending_ids:
            self.worker.send_message({"cancel": self._pending_ids[-1:], "session": self._session_id})

    def close(self) -> None:
        self.worker.send_message({"close": self._session_id})
        self._channel.shut_down()
        self._channel.close()

    @contextlib.contextmanager
    def _detect_disconnect(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            self.is_lost, self._pending_ids = True, []
            raise


def broadcast_control_message(
    sessions: Sequence[WorkerSession], fields: dict[str, object], descriptor: int | None
) -> None:
    """Reopens `descriptor` for each worker, since duplicated descriptors would share a file offset."""
    for session in sessions:
        if descriptor is None:
            session.send_control_message(fields, None)
        else:
            with open(f"/proc/self/fd/{descriptor}", "rb") as file:
                session.send_control_message(fields, file.fileno())


def wait_for_all_responses(sessions: Sequence[WorkerSession]) -> None:
    """Waits for every response, and raises the first error."""
    for session in sessions:
        session.drain_responses()
    for session in sessions:
        if session.error:
            raise session.error


def launch_on_all_devices(
    sessions: Sequence[WorkerSession], launches: Sequence[pb.Command], is_cancelled: Callable[[], bool]
) -> None:
    """Returns or raises only after every device has stopped.

    A failure or cancellation on one device cancels the others.
    """
    failure: Exception | None = None
    try:
        for session, launch in zip(sessions, launches, strict=True):
            session.send_requests(launch)
    except (EOFError, Error) as error:
        failure = error
    is_cancel_sent = False
    while running := [session for session in sessions if not session.has_responded]:
        if not is_cancel_sent and (failure or is_cancelled() or any(session.error for session in sessions)):
            is_cancel_sent = True
            for session in running:
                session.cancel_requests()
        ready_fds = poll_events(*(session.readable for session in running), timeout=POLL_SECONDS)
        for session in running:
            try:
                if session.readable[0] in ready_fds:
                    session.receive_response()
            except EOFError as error:
                failure = error
    # Prefer the root cause to the CancelledError of the devices that were cancelled because of it.
    errors = sorted(filter(None, (session.error for session in sessions)), key=lambda e: type(e) is CancelledError)
    if failure or errors:
        raise failure or errors[0]
