"""The compiles of one Session stream: their modules arrive in chunks, and each then runs on its own thread."""

import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from thunkd.errors import Error, InvalidArgumentError, NotFoundError
from thunkd_proto import service_pb2 as pb
from thunkd_server.service import metrics
from thunkd_server.service.admission import RequestContext
from thunkd_server.service.error_conversion import to_error
from thunkd_server.service.executable_resolver import ModuleUpload, check_module_size
from thunkd_server.service.sessions import ServerSession, SessionManager

MODULE_REQUIRED_MESSAGE = "the server does not have this module; send it"


class _PartialUpload(NamedTuple):
    command: pb.CompileCommand
    upload: ModuleUpload
    context: RequestContext


class StreamCompiles:
    """`discard_metrics` takes the id of a request whose response is not to be recorded."""

    def __init__(
        self, sessions: SessionManager, session: ServerSession, discard_metrics: Callable[[int], object]
    ) -> None:
        self._sessions = sessions
        self._session = session
        self._discard_metrics = discard_metrics
        self._lock = threading.Lock()
        self._uploads: dict[int, _PartialUpload] = {}
        self._contexts: dict[int, RequestContext] = {}

    def add_chunk(self, command: pb.CompileCommand, chunk: memoryview) -> None:
        if not command.continues and command.id in self._session.active_calls:
            raise InvalidArgumentError(f"two compiles have the id {command.id}")
        with self._lock:
            try:
                if not command.continues:
                    self._begin_request(command)
                if command.id in self._uploads:
                    self._extend_upload(command.id, chunk)
            except Error as error:
                self._reject_compile(command.id, error)

    def cancel(self, command_ids: Iterable[int]) -> None:
        with self._lock:
            for command_id in command_ids:
                if command_id in self._uploads:
                    self._discard_upload(command_id)
                    self._discard_metrics(command_id)
                if context := self._contexts.get(command_id):
                    context.is_cancelled = True

    def expire_uploads(self) -> None:
        """A compile's timeout includes the time that its module takes to arrive."""
        with self._lock:
            for command_id, partial in list(self._uploads.items()):
                try:
                    partial.context.check_active()
                except Error as error:
                    self._reject_compile(command_id, error)

    def discard_uploads(self) -> None:
        with self._lock:
            for command_id in list(self._uploads):
                self._discard_upload(command_id)

    def _begin_request(self, command: pb.CompileCommand) -> None:
        session, settings = self._session, self._sessions.settings
        session.check_open()
        check_module_size(settings, command.module_size)
        timeout = command.timeout if command.timeout > 0 else None
        context = RequestContext(f"{session.id}-{command.id}", timeout, is_active=lambda: not session.error)
        context.cap_timeout(settings, "compile_timeout")
        if command.source.WhichOneof("kind") in ("digest", "name"):
            self._start_compile(command, None, context)
        else:
            upload = ModuleUpload(settings)
            try:
                self._sessions.uploads.acquire_slot(session.client)
            except Error:
                upload.close()
                raise
            self._uploads[command.id] = _PartialUpload(command, upload, context)
            session.active_calls.add(command.id)

    def _extend_upload(self, command_id: int, chunk: memoryview) -> None:
        settings, (command, upload, context) = self._sessions.settings, self._uploads[command_id]
        upload.append_chunk(chunk)
        if sum(partial.upload.size for partial in self._uploads.values()) > settings.max_module_bytes:
            raise settings.create_limit_error("max_module_bytes", "this session is sending too many modules at once")
        if upload.size >= command.module_size:
            self._start_compile(command, upload, context)
            del self._uploads[command_id]
            self._sessions.uploads.release_slot(self._session.client)

    def _reject_compile(self, command_id: int, error: Error) -> None:
        metrics.requests["Compile"].inc()
        self._discard_upload(command_id)
        self._session.reject_command(command_id, to_error(error))

    def _discard_upload(self, command_id: int) -> None:
        if partial := self._uploads.pop(command_id, None):
            partial.upload.close()
            self._session.active_calls.discard(command_id)
            self._sessions.uploads.release_slot(self._session.client)

    def _start_compile(self, command: pb.CompileCommand, upload: ModuleUpload | None, context: RequestContext) -> None:
        self._sessions.compile_quota.acquire_slot(self._session.client)
        self._session.active_calls.add(command.id)
        self._contexts[command.id] = context
        threading.Thread(target=self._compile, args=(command, upload, context), name="compile", daemon=True).start()

    def _compile(self, command: pb.CompileCommand, upload: ModuleUpload | None, context: RequestContext) -> None:
        session, info, error = self._session, None, None
        try:
            info = session.compile_module(command.source, upload, command.executable, context)
        except Exception as exception:
            error = to_error(exception)
        with self._lock:  # before the response, after which the client may send another compile
            if upload:
                upload.close()
            del self._contexts[command.id]
            session.active_calls.discard(command.id)
            self._sessions.compile_quota.release_slot(session.client)
        if not info and not error:
            self._discard_metrics(command.id)  # the first half of a request, not a failed one
            session.reject_command(command.id, NotFoundError(MODULE_REQUIRED_MESSAGE))
            return
        metrics.requests["Compile"].inc()
        if not error:
            session.enqueue_response(pb.SessionResponse(id=command.id, compiled=info))
        elif not session.error:  # or else the end of the stream gives the reason
            session.reject_command(command.id, error)
