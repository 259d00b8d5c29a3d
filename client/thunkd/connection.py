"""A client's connection to a server, which outlives its sessions."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from thunkd.arrays import to_array
from thunkd.buffer import BaseBuffer, upload_array
from thunkd.channel import Endpoint
from thunkd.coroutines import ClientCoroutine, run_in_thread, sleep
from thunkd.embedded_server import ServerProcess
from thunkd.errors import (
    InvalidArgumentError,
    UnavailableError,
    UnsupportedError,
)
from thunkd.locking import call_with_lock
from thunkd.session import ClientSession, PendingResponse
from thunkd.sharding import Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire

_FORK_MESSAGE = (
    "this client was created before os.fork(), and works only in the parent process; "
    'create one in the child, preferably under the multiprocessing start method "spawn"'
)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    target: str


class Connection:
    """A channel, and a session for each device in use. A session that is lost is replaced when next needed."""

    def __init__(self, endpoint: Endpoint, reconnect_seconds: float, server: ServerProcess | None = None) -> None:
        self.endpoint = endpoint
        self.server = server
        self._reconnect_seconds = reconnect_seconds
        self._channel = endpoint.open_channel()
        self._sessions: dict[str, ClientSession] = {}
        self._default_device = ""
        self._lock = threading.RLock()
        self._closed = False
        self._is_inherited = False
        _connections.add(self)
        if server:
            server.before_stop.append(functools.partial(_close_sessions, self._sessions))
        wire.raise_malloc_trim_threshold()

    def close(self) -> None:
        if self._is_inherited:
            return  # the sessions and an embedded server are the parent's
        self._closed = True
        call_with_lock(self._lock, lambda: _close_sessions(self._sessions))
        self._channel.close()
        if self.server:
            self.server.stop()

    def disable_after_fork(self) -> None:
        """The threads that served the sessions do not exist in a child, and its sockets are shared with the parent."""
        self._is_inherited = True
        for session in self._sessions.values():
            session.error = UnsupportedError(_FORK_MESSAGE)
        if self.server:
            self.server.stop.detach()

    def get_session(self, device: str) -> ClientCoroutine[ClientSession]:
        """The open session for a device; "" is the default one."""
        self._check_open()
        if device and not self._default_device:
            yield from self.get_session("")  # or one device might get two sessions, under its two names
        if device == self._default_device:
            device = ""
        session = self._sessions.get(device)
        if session is None or session.error:
            # On a thread that no signal interrupts, since gRPC takes internal locks.
            session = yield from run_in_thread(lambda: self._create_session(device))
        yield from session.wait_until_open()
        if not device and session.device:
            self._default_device = session.device.name
        return session

    def _create_session(self, device: str) -> ClientSession:
        with self._lock:
            self._check_open()
            session = self._sessions.get(device)
            if session is None or session.error:
                session = self._sessions[device] = ClientSession(self._channel, self.endpoint, device, self)
            return session

    def retry_while_unavailable[T](self, attempt: Callable[[], ClientCoroutine[T]]) -> ClientCoroutine[T]:
        """Retries `attempt`, which must be idempotent, with exponential backoff while the server is unavailable."""
        deadline, backoff_seconds = None, 0.01
        while True:
            try:
                return (yield from attempt())
            except UnavailableError:
                deadline = deadline or time.monotonic() + self._reconnect_seconds
                if self._closed or not self._default_device or time.monotonic() >= deadline:
                    raise
            yield from sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, 0.5)

    def list_devices(self) -> ClientCoroutine[list[Device]]:
        self._check_open()
        return self.retry_while_unavailable(lambda: run_in_thread(self._call_list_devices))

    def _call_list_devices(self) -> list[Device]:
        with self._lock:
            self._check_open()
            method = self._channel.unary_unary(f"/{wire.SERVICE_NAME}/ListDevices")
            call = method.future(b"", metadata=self.endpoint.metadata)
        try:
            response = pb.ListDevicesResponse.FromString(call.result())
        except grpc.RpcError as rpc_error:
            raise self.endpoint.convert_rpc_error(rpc_error) from None
        return [Device(device.name, device.description, device.target) for device in response.devices]

    def put_array[BufferT: BaseBuffer](
        self, value: Any, device: str | None, sharding: Sharding, buffer_class: type[BufferT]
    ) -> ClientCoroutine[BufferT]:
        array = to_array(value)
        if sharding.tiles and "," not in (device or ""):
            raise InvalidArgumentError('to split an array, name several devices, as in device="cuda:0,cuda:1"')

        def try_put() -> ClientCoroutine[BufferT]:
            session = yield from self.get_session(device or "")
            buffer = yield from upload_array(session, array, buffer_class, awaits_allocation=True, sharding=sharding)
            yield from buffer._send_request("wait", PendingResponse())
            return buffer

        return (yield from self.retry_while_unavailable(try_put))

    def _check_open(self) -> None:
        if self._is_inherited:
            raise UnsupportedError(_FORK_MESSAGE)
        if self._closed:
            raise UnavailableError("the client was closed")


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_sessions(sessions: dict[str, ClientSession]) -> None:
    for session in list(sessions.values()):
        session.close(UnavailableError("the client was closed"))


def _disable_inherited_connections() -> None:
    for connection in _connections:
        connection.disable_after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_disable_inherited_connections)
