"""The frontend process: it creates the components, serves until it is signalled to stop, and drains."""

import contextlib
import functools
import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from thunkd.errors import Error, UnavailableError
from thunkd_proto import wire
from thunkd_server.service import logs
from thunkd_server.service.auth import Authenticator
from thunkd_server.service.compile_pool import CompilePool
from thunkd_server.service.executable_resolver import ExecutableResolver
from thunkd_server.service.listening import bind_address
from thunkd_server.service.metrics_server import start_metrics_server
from thunkd_server.service.rpc_handlers import create_service_handler
from thunkd_server.service.sessions import SessionManager
from thunkd_server.service.settings import Settings
from thunkd_server.service.stream import serve_stream
from thunkd_server.service.unary_handlers import UnaryHandlers
from thunkd_server.service.worker_supervisor import WorkerProcess, WorkerSupervisor, spawn_workers

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_DRAIN_POLL_SECONDS = 0.01
_SPARE_RPC_THREADS = 64  # beyond the admitted calls, so that threads remain to reject the excess
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # Keepalive pings detect half-open connections.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class Server:
    def __init__(self, settings: Settings, is_shared: bool) -> None:
        self._settings = settings
        self._is_shared = is_shared
        self._devices: list[WorkerSupervisor] = []
        self._is_serving = False
        self._health = health.HealthServicer()
        self._health_lock = threading.Lock()

    def is_ready(self) -> bool:
        return self._is_serving and all(device.is_ready for device in self._devices)

    def serve_while(self, is_active: Callable[[], bool]) -> None:
        while is_active():
            time.sleep(_POLL_SECONDS)
            self._sessions.maintain()
            self._unary_handlers.expire_sessions()

    def start(self, first_worker: WorkerProcess, pool: CompilePool, cleanup: contextlib.ExitStack) -> str:
        """Returns the bound address once the server is ready."""
        settings = self._settings
        authenticator = Authenticator(settings)
        metrics_address = settings.metrics_listen and start_metrics_server(settings.metrics_listen, self.is_ready)
        resolver = cleanup.enter_context(contextlib.closing(ExecutableResolver(settings, pool)))
        self._devices = spawn_workers(settings, first_worker)
        for device in self._devices:
            cleanup.callback(device.stop)
        for device in self._devices:
            device.read_device_info()
            device.load_profile()
        resolver.open_bundles([(device.target, device.profile) for device in self._devices])
        for device in self._devices:
            device.start(resolver.read_preloads, self._publish_health)
        if not self._devices[0].target.is_gpu:
            log.info("no GPU is served, so programs run on the host's CPU")

        self._sessions = SessionManager(settings, self._devices, resolver, self._is_shared)
        self._unary_handlers = UnaryHandlers(self._sessions)
        server = self._create_grpc_server(authenticator)
        address = bind_address(server, settings.listen, authenticator.credentials)
        if not (address.startswith("unix:") or settings.insecure):  # --insecure means that the server is behind a proxy
            self._unary_handlers.trusted_port = int(address.rpartition(":")[2])
        self._is_serving = True
        self._publish_health()
        server.start()
        cleanup.callback(self._stop_grpc_server, server)
        gc.freeze()
        wire.raise_malloc_trim_threshold()
        devices = [device.name for device in self._devices]
        log.info(
            "ready", extra=logs.create_log_fields(address=address, metrics_address=metrics_address, devices=devices)
        )
        return address

    def _create_grpc_server(self, authenticator: Authenticator) -> grpc.Server:
        settings, handlers = self._settings, self._unary_handlers
        methods = {
            "ListDevices": handlers.list_devices,
            "OpenSession": handlers.open_session,
            "CloseSession": handlers.close_session,
            "Compile": handlers.compile_module,
            "CompileChunks": handlers.compile_chunks,
            "Put": handlers.put_buffer,
            "Fetch": handlers.fetch_buffer,
            "Execute": handlers.run_executable,
            "Release": handlers.release_handles,
            "Cancel": handlers.cancel,
            "Session": functools.partial(serve_stream, self._sessions),
        }
        max_queued = settings.max_queued_compiles + settings.max_queued_requests * len(self._devices)
        max_rpcs = settings.max_sessions + max_queued + _SPARE_RPC_THREADS
        server = grpc.server(
            ThreadPoolExecutor(max_rpcs, "call"),
            [create_service_handler(authenticator, methods)],  # type: ignore[arg-type]
            options=_GRPC_OPTIONS,
            maximum_concurrent_rpcs=max_rpcs,
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([wire.SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        return server

    def _publish_health(self) -> None:
        with self._health_lock:
            status = health_pb2.HealthCheckResponse
            for service in ("", wire.SERVICE_NAME):
                self._health.set(service, status.SERVING if self.is_ready() else status.NOT_SERVING)

    def drain_sessions(self) -> None:
        self._is_serving, self._sessions.is_draining = False, True
        self._publish_health()
        log.info("draining", extra=logs.create_log_fields(sessions=len(self._sessions.list_sessions())))
        deadline = time.monotonic() + self._settings.drain_timeout
        while self._sessions.list_sessions() and time.monotonic() < deadline:
            for session in self._sessions.list_sessions():
                if session.is_idle:
                    session.half_close(_create_shutdown_error())
            self._unary_handlers.expire_sessions()
            self._sessions.maintain()
            time.sleep(_DRAIN_POLL_SECONDS)

    def _stop_grpc_server(self, server: grpc.Server) -> None:
        self._sessions.is_draining = True
        for session in self._sessions.list_sessions():
            session.close(_create_shutdown_error())
        server.stop(grace=min(self._settings.drain_timeout, 1)).wait()
        log.info("stopped")


def _create_shutdown_error() -> Error:
    return UnavailableError("the server is stopping")
