"""The RPCs other than the Session stream. Each maps to a few session commands, with handles allocated by the server."""

import contextlib
import copy
import itertools
import secrets
import threading
import time
from collections.abc import Iterable, Iterator

from thunkd.arrays import ArrayType
from thunkd.errors import Error, InvalidArgumentError, LimitError, NotFoundError
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.service.admission import RequestContext, read_next
from thunkd_server.service.digests import ConnectionDigests
from thunkd_server.service.executable_resolver import ModuleUpload
from thunkd_server.service.rpc_handlers import RpcContext
from thunkd_server.service.sessions import ServerSession, SessionManager, get_response_error
from thunkd_server.service.settings import Settings
from thunkd_server.service.stream_compiles import MODULE_REQUIRED_MESSAGE

_FRAMING_BYTES = 32  # more than protobuf adds to each array of a response


class _UnarySession:
    """Sends commands for one call at a time."""

    def __init__(self, sessions: SessionManager, session: ServerSession) -> None:
        self.session = session
        self.result_types: dict[int, list[pb.ArrayType]] = {}  # by executable handle
        self._sessions = sessions
        self._next_id = 1
        self._id_lock = threading.Lock()
        self._call_lock = threading.Lock()
        self._handles_to_release: list[int] = []  # the handles of calls that failed

    def allocate_ids(self, count: int) -> range:
        with self._id_lock:
            self._next_id += count
            return range(self._next_id - count, self._next_id)

    @contextlib.contextmanager
    def lock_session(self, context: RequestContext, new_handles: Iterable[int] = ()) -> Iterator[None]:
        command_id = self.allocate_ids(1).start
        self.session.acquire_queue_slot(command_id)
        try:
            with context.hold_lock(self._call_lock):
                try:
                    yield
                except BaseException:
                    self.discard_handles(new_handles)
                    raise
        finally:
            self.session.release_queue_slot(command_id)

    def discard_handles(self, handles: Iterable[int]) -> None:
        """Releases `handles` now if the channel is not full, or else with the next command."""
        self._handles_to_release.extend(handles)
        if self._handles_to_release:
            with contextlib.suppress(Error):
                self.send_command(pb.Command(), RequestContext("", timeout=0))

    def send_command(self, command: pb.Command, context: RequestContext, chunk: bytes = b"") -> None:
        released_handles = self._handles_to_release[:]
        command.release.extend(released_handles)
        self.session.send_request(wire.serialize_with_chunk(chunk, pb.SessionRequest(commands=[command])), 1, context)
        self.session.track_commands([command])
        del self._handles_to_release[: len(released_handles)]

    def stream_responses(self, command: pb.Command, context: RequestContext) -> Iterator[pb.SessionResponse]:
        command.id, command.reply = self.allocate_ids(1).start, True
        self.send_command(command, context)
        is_complete = False
        try:
            while not is_complete:
                data, response = self.session.receive_response(context)
                if response.id != command.id:
                    continue  # a response to a cancelled call
                is_complete = not response.more
                if error := get_response_error(response):
                    raise error
                yield pb.SessionResponse.FromString(data)
        finally:
            if not is_complete:
                self.session.cancel_commands([command.id])

    def request_bytes(self, command: pb.Command, context: RequestContext) -> bytes:
        return b"".join(response.chunk for response in self.stream_responses(command, context))

    def compile_module(
        self, source: pb.Source, remaining_chunks: Iterable[bytes], context: RequestContext
    ) -> pb.CompileResponse:
        upload, handle = None, self.allocate_ids(1).start
        with contextlib.ExitStack() as cleanup:
            if source.HasField("module"):
                upload = cleanup.enter_context(contextlib.closing(ModuleUpload(self._sessions.settings)))
                self._sessions.uploads.acquire_slot(self.session.client)
                try:
                    for chunk in itertools.chain([source.module], remaining_chunks):
                        upload.append_chunk(chunk)
                finally:
                    self._sessions.uploads.release_slot(self.session.client)
            self._sessions.compile_quota.acquire_slot(self.session.client)
            cleanup.callback(self._sessions.compile_quota.release_slot, self.session.client)
            info = self.session.compile_module(source, upload, handle, context)
        if info is None:
            raise NotFoundError(MODULE_REQUIRED_MESSAGE)
        self.result_types[handle] = list(info.results)
        return pb.CompileResponse(executable=handle, info=info)

    def run_executable(
        self, request: pb.ExecuteRequest, executable: int, context: RequestContext
    ) -> pb.ExecuteResponse:
        types = self.result_types.get(executable)
        if types is None:
            raise NotFoundError(f"this session has no executable {executable}")
        handles = self.allocate_ids(len(types) if request.keep_results else 0)
        sizes = [ArrayType.from_proto(result).nbytes for result in types]
        size = sum(sizes) + sum(result.ByteSize() + _FRAMING_BYTES for result in types)
        if not request.keep_results and size > wire.MAX_MESSAGE_BYTES:
            raise LimitError(f"the results take {sum(sizes)} bytes, too many for one message; set keep_results")
        launch = pb.LaunchCommand(
            executable=executable,
            arguments=[value.buffer for value in request.arguments],
            arrays=[value.array for value in request.arguments if not value.buffer],
            first_result=handles.start if handles else 0,
            timeout=context.timeout or 0,
        )
        with self.lock_session(context, handles):
            data = self.request_bytes(pb.Command(launch=launch), context)
        if request.keep_results:
            return pb.ExecuteResponse(results=[pb.Value(buffer=handle) for handle in handles])
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        arrays = [
            pb.Array(type=array_type, data=data[start:end])
            for array_type, (start, end) in zip(types, bounds, strict=True)
        ]
        return pb.ExecuteResponse(results=[pb.Value(array=array) for array in arrays])


def _read_messages[T](requests: Iterator[T], context: RequestContext, settings: Settings) -> Iterator[T]:
    while (request := read_next(requests, context, settings)) is not None:
        yield request


def _read_first_request[T](requests: Iterator[T]) -> T:
    for request in requests:
        return request
    raise InvalidArgumentError("the stream had no message")


class UnaryHandlers:
    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._unary_sessions: dict[str, _UnarySession] = {}  # by the session's secret
        self._connections = ConnectionDigests()
        self.trusted_port: int | None = None  # the TCP port, if each connection to it is one caller's

    def expire_sessions(self) -> None:
        """Closes idle sessions.

        A lost session stays registered until its idle timeout, so that its client gets the error.
        """
        idle_cutoff = time.monotonic() - self._sessions.settings.session_idle_timeout
        for secret, unary in list(self._unary_sessions.items()):
            session = unary.session
            if session.is_lost or (session.error and not session.active_calls):
                session.close()
            if not session.active_calls and session.last_used < idle_cutoff:
                self._unary_sessions.pop(secret, None)
                session.close()

    def list_devices(self, request: pb.ListDevicesRequest, rpc: RpcContext) -> pb.ListDevicesResponse:
        return pb.ListDevicesResponse(devices=[device.info for device in self._sessions.devices])

    def open_session(self, request: pb.OpenSessionRequest, rpc: RpcContext) -> pb.OpenSessionResponse:
        session, secret = (
            self._sessions.open_session(request.device, rpc.identity, rpc.request_context),
            secrets.token_urlsafe(24),
        )
        self._unary_sessions[secret] = _UnarySession(self._sessions, session)
        idle_seconds = self._sessions.settings.session_idle_timeout
        return pb.OpenSessionResponse(session=secret, device=session.device.info, idle_seconds=idle_seconds)

    def close_session(self, request: pb.CloseSessionRequest, rpc: RpcContext) -> pb.CloseSessionResponse:
        self._find_session(request.session, rpc).session.close()
        self._unary_sessions.pop(request.session, None)
        return pb.CloseSessionResponse()

    def compile_module(self, request: pb.CompileRequest, rpc: RpcContext) -> pb.CompileResponse:
        with self._use_session(request.session, rpc) as unary:
            return unary.compile_module(request.source, (), rpc.request_context)

    def compile_chunks(self, requests: Iterator[pb.CompileRequest], rpc: RpcContext) -> pb.CompileResponse:
        settings = self._sessions.settings
        requests = _read_messages(requests, rpc.request_context.cap_timeout(settings, "compile_timeout"), settings)
        first_request = _read_first_request(requests)
        with self._use_session(first_request.session, rpc) as unary:
            return unary.compile_module(
                first_request.source, (request.source.module for request in requests), rpc.request_context
            )

    def put_buffer(self, requests: Iterator[pb.PutRequest], rpc: RpcContext) -> pb.PutResponse:
        requests = _read_messages(requests, rpc.request_context, self._sessions.settings)
        first_request = _read_first_request(requests)
        with self._use_session(first_request.session, rpc) as unary:
            (handle,) = unary.allocate_ids(1)
            with unary.lock_session(rpc.request_context, [handle]):
                put = pb.PutCommand(
                    buffer=handle, array=pb.Array(type=first_request.array.type), sharding=first_request.sharding
                )
                unary.request_bytes(pb.Command(put=put), rpc.request_context)
                for request in itertools.chain([first_request], requests):
                    data = request.array.data
                    for start in range(0, len(data), wire.CHUNK_BYTES):
                        unary.send_command(
                            pb.Command(write=handle), rpc.request_context, data[start : start + wire.CHUNK_BYTES]
                        )
                unary.request_bytes(pb.Command(wait=handle), rpc.request_context)
        return pb.PutResponse(buffer=handle)

    def fetch_buffer(self, request: pb.FetchRequest, rpc: RpcContext) -> Iterator[pb.FetchResponse]:
        with self._use_session(request.session, rpc) as unary, unary.lock_session(rpc.request_context):
            shard_index = request.part if request.HasField("part") else None
            for response in unary.stream_responses(
                pb.Command(fetch=request.buffer, part=shard_index), rpc.request_context
            ):
                array_type = response.type if response.HasField("type") else None
                yield pb.FetchResponse(array=pb.Array(type=array_type, data=response.chunk))

    def run_executable(self, request: pb.ExecuteRequest, rpc: RpcContext) -> pb.ExecuteResponse:
        with (
            self._use_session(request.session, rpc)
            if request.session
            else self._open_temporary_session(request, rpc) as unary
        ):
            if not request.HasField("source"):
                return unary.run_executable(request, request.executable, rpc.request_context)
            executable = unary.compile_module(request.source, (), copy.copy(rpc.request_context)).executable
            try:
                return unary.run_executable(request, executable, rpc.request_context)
            finally:
                del unary.result_types[executable]
                unary.discard_handles([executable])

    def release_handles(self, request: pb.ReleaseRequest, rpc: RpcContext) -> pb.ReleaseResponse:
        with self._use_session(request.session, rpc) as unary, unary.lock_session(rpc.request_context):
            for handle in request.handles:
                unary.result_types.pop(handle, None)
            unary.request_bytes(pb.Command(release=request.handles), rpc.request_context)
        return pb.ReleaseResponse()

    def cancel(self, request: pb.CancelRequest, rpc: RpcContext) -> pb.CancelResponse:
        self._sessions.find_by_cancel_key(request.cancel_key, rpc.identity).cancel_commands(list(request.commands))
        return pb.CancelResponse()

    def _find_session(self, secret: str, rpc: RpcContext) -> _UnarySession:
        unary = self._unary_sessions.get(secret)
        if unary is None or unary.session.identity != rpc.identity:
            raise NotFoundError("there is no such session: it was closed, it expired, or another server has it")
        return unary

    @contextlib.contextmanager
    def _use_session(self, secret: str, rpc: RpcContext) -> Iterator[_UnarySession]:
        unary = self._find_session(secret, rpc)
        with unary.session.track_call():
            unary.session.check_open()
            yield unary

    @contextlib.contextmanager
    def _open_temporary_session(self, request: pb.ExecuteRequest, rpc: RpcContext) -> Iterator[_UnarySession]:
        if request.keep_results or not request.HasField("source"):
            raise InvalidArgumentError("with no session, Execute needs `source` and cannot keep its results")
        with (
            contextlib.closing(self._sessions.open_session("", rpc.identity, rpc.request_context)) as session,
            session.track_call(),
        ):
            if session.sent_digests is not None and self.trusted_port and not request.source.HasField("name"):
                session.sent_digests = self._connections.find_digests(rpc.context, self.trusted_port)
            yield _UnarySession(self._sessions, session)
