"""The Session stream. Commands pass admission control and are forwarded to the worker without being re-serialized."""

import functools
import threading
import time
from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError

from thunkd.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, LimitError
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.service import metrics
from thunkd_server.service.admission import RequestContext, read_next
from thunkd_server.service.error_conversion import to_error
from thunkd_server.service.read_ahead import ReadAhead
from thunkd_server.service.rpc_handlers import RpcContext
from thunkd_server.service.sessions import ServerSession, SessionManager, check_message_size, get_response_error
from thunkd_server.service.stream_compiles import StreamCompiles

_RPC_BY_COMMAND_KIND = {"put": "Put", "fetch": "Fetch", "wait": "Wait", "launch": "Launch"}
_EXPIRED_CONTEXT = RequestContext("", timeout=0)  # it waits for one poll interval
_COMMAND_OVERHEAD_BYTES = 2048  # upper bound on the frontend's memory per message or command, excluding payload
_UNREAD_SECONDS = 1.0  # after which a response that gRPC has not sent counts as unread


def serve_stream(sessions: SessionManager, messages: Iterator[bytes], rpc: RpcContext) -> Iterator[bytes]:
    first_request = _parse_request(read_next(messages, rpc.request_context, sessions.settings) or b"")[1]
    if not first_request.HasField("open"):
        raise InvalidArgumentError("a session's first message must have `open`")
    session = sessions.open_session(first_request.open.device, rpc.identity, rpc.request_context)
    try:
        if rpc.context.add_callback(session.close):
            stream = _SessionStream(sessions, session)
            threading.Thread(target=stream.read_requests, args=(messages,), name="session", daemon=True).start()
            opened = pb.OpenSessionResponse(device=session.device.info, cancel_key=session.cancel_key)
            yield pb.SessionResponse(opened=opened).SerializeToString()
            yield from stream.stream_responses()
    except CancelledError:
        pass  # the client has finished
    finally:
        session.close()


def _parse_request(message: bytes) -> tuple[memoryview, pb.SessionRequest]:
    try:
        return wire.parse_with_chunk(message, pb.SessionRequest)
    except DecodeError:
        raise InvalidArgumentError("a message of the session is not a SessionRequest") from None


class _SessionStream:
    def __init__(self, sessions: SessionManager, session: ServerSession) -> None:
        self._session = session
        self._pending_rpcs: dict[int, tuple[str, float]] = {}
        self._compiles = StreamCompiles(sessions, session, lambda command_id: self._pending_rpcs.pop(command_id, None))
        self._read_ahead = ReadAhead(self._fail)
        self._sending_since: float | None = None
        session.on_maintenance = self._maintain

    def stream_responses(self) -> Iterator[bytes]:
        session = self._session
        while True:
            data, response = session.receive_response()
            # Before the yield: gRPC does not resume this generator if the client closes on receiving the response.
            if not response.more and (pending := self._pending_rpcs.pop(response.id, None)):
                metrics.record_response(
                    *pending, f"{session.id}-{response.id}", session.client, get_response_error(response)
                )
            self._sending_since = time.monotonic()
            yield data
            self._sending_since = None

    def read_requests(self, messages: Iterator[bytes]) -> None:
        try:
            for message in messages:
                self._handle_request(message)
                del message  # or an idle session would keep its last chunk
                self._session.wait_for_response_capacity()
            self._read_ahead.wait_until_empty()
            self._session.half_close()
        except grpc.RpcError:
            self._session.close()
        except Exception as exception:
            self._fail(exception)
        finally:
            self._compiles.discard_uploads()

    def _fail(self, exception: Exception) -> None:
        if not self._session.error:  # otherwise closing would drop responses in flight
            self._session.close(to_error(exception))

    def _maintain(self) -> None:
        self._compiles.expire_uploads()
        if (since := self._sending_since) and time.monotonic() - since > _UNREAD_SECONDS:
            self._session.release_all_queue_slots()  # they wait for the client, so must not fill the queue

    def _handle_request(self, message: bytes) -> None:
        chunk, request = _parse_request(message)
        if commands := request.commands:
            check_message_size(message, len(commands))
            if self._admit_commands(request):
                request.ClearField("chunk")
                message = wire.serialize_with_chunk(chunk, request)
            self._session.track_commands(commands)
        if request.cancel:
            self._session.cancel_commands(list(request.cancel))
        if not self._read_ahead.actions:
            try:
                self._forward(message, chunk, request, _EXPIRED_CONTEXT)
                return
            except DeadlineExceededError:
                pass
        size = 2 * len(message) - len(chunk) + _COMMAND_OVERHEAD_BYTES * (1 + len(commands))
        self._read_ahead.submit(functools.partial(self._forward, message, chunk, request, None), size)

    def _forward(
        self, message: bytes, chunk: memoryview, request: pb.SessionRequest, context: RequestContext | None
    ) -> None:
        """Has no effect if `context` times out."""
        if commands := request.commands:
            self._session.send_request(message, len(commands), context)
        if request.HasField("compile"):
            if not request.compile.continues:
                self._pending_rpcs[request.compile.id] = "Compile", time.monotonic()
            self._compiles.add_chunk(request.compile, chunk)
        if request.cancel:
            self._compiles.cancel(request.cancel)

    def _admit_commands(self, request: pb.SessionRequest) -> bool:
        """Updates the request metrics, and rejects and removes runs that exceed the queue limits.

        Returns whether `request` was modified.
        """
        launch_count, is_modified = 0, False
        for command in request.commands:
            rpc = _RPC_BY_COMMAND_KIND.get(command.WhichOneof("kind"))
            if rpc == "Launch" and not command.reply:
                launch_count += 1
            elif rpc:
                rpc = "Execute" if rpc == "Launch" else rpc
                metrics.requests[rpc].inc()
                if command.reply:
                    self._pending_rpcs[command.id] = rpc, time.monotonic()
                try:
                    if rpc == "Execute":
                        self._session.acquire_queue_slot(command.id)
                except LimitError as error:
                    self._session.reject_command(command.id, error)
                    command.ClearField("launch")
                    command.reply, is_modified = False, True
        if launch_count:
            metrics.requests["Launch"].inc(launch_count)
        return is_modified
