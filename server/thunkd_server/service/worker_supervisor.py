"""Starts each device's worker process from the frontend, and restarts it when it exits or hangs."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from thunkd.errors import DeviceLostError, Error, UnavailableError, create_error
from thunkd_proto import service_pb2 as pb
from thunkd_server.autotuning.device_profile import load_device_profile
from thunkd_server.executable.target import Target
from thunkd_server.runtime.device import DeviceSpec, SoftwareStack
from thunkd_server.service import metrics
from thunkd_server.service.admission import POLL_SECONDS, Quota, RequestContext
from thunkd_server.service.logs import create_log_fields
from thunkd_server.service.processes import ChildProcess, JsonMessage, create_shared_file, target_from_json
from thunkd_server.service.session_channel import SessionChannel
from thunkd_server.service.settings import Settings

log = logging.getLogger(__name__)

PreloadSource = Callable[[Target], Iterable[tuple[str, bytes]]]

HOST_DEVICE_NAME = "host:0"
_START_TIMEOUT_SECONDS = 300
_RESTART_TIMEOUT_SECONDS = 30  # how long a new session waits for a worker that is restarting
_HEARTBEAT_TIMEOUT_FACTOR = 3  # a worker with no heartbeat for this many times cancel_grace has hung
_MAX_BACKOFF_SECONDS = 30


class WorkerProcess:
    """One instance of a device's worker process. A restart creates a new one."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._process = ChildProcess("thunkd_server.service.worker", settings, *filter(None, [name]))
        self.pid = self._process.pid
        self._session_ids = itertools.count(1)
        self._exit_error: Error | None = None
        self.exit_event = threading.Event()
        self.overdue_run: JsonMessage | None = None  # as last reported

    def receive_message(self, timeout: float = _START_TIMEOUT_SECONDS) -> JsonMessage:
        """Raises the worker's error if it has failed, or DeviceLostError if it exits or `timeout` expires."""
        try:
            message = self._process.channel.receive_message(timeout)
        except EOFError:
            raise DeviceLostError(f"its worker {self._process.kill()}") from None
        if message is None:
            raise DeviceLostError(f"its worker did not answer for {timeout:g} s")
        if "failed" in message:
            raise create_error(**message["failed"])
        return message

    def send_message(self, message: JsonMessage, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(EOFError):  # `receive_message` reports the exit
            self._process.channel.send_message(message, descriptors)

    def open_channel(self, client: str) -> tuple[int, SessionChannel]:
        session_id, (channel, descriptors) = next(self._session_ids), SessionChannel.create()
        self.send_message({"open": session_id, "client": client}, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return session_id, channel

    def terminate(self, exit_error: Error) -> None:
        self._exit_error = self._exit_error or exit_error
        self.exit_event.set()
        self._process.kill()

    def get_exit_error(self) -> Error:
        """Returns the error that explains why a session channel to this worker closed."""
        self.exit_event.wait(_RESTART_TIMEOUT_SECONDS)
        return self._exit_error or DeviceLostError("the device's worker ended the session")


class WorkerSupervisor:
    device_count = 1  # a DeviceGroup has more

    def __init__(self, settings: Settings, name: str, worker: WorkerProcess) -> None:
        self.name = name
        self.queue_quota = Quota(settings, "max_queued_requests", f"calls waiting for {name}")
        self._settings = settings
        self._worker = worker
        self._ready = threading.Event()
        self._stopping = threading.Event()
        metrics.worker_restarts.labels(name)
        metrics.device_ready.labels(name).set_function(self._ready.is_set)

    @property
    def is_ready(self) -> bool:
        return self._ready.is_set()

    def read_device_info(self) -> None:
        """Waits until the worker has opened the device."""
        while "target" not in (message := self._worker.receive_message()):
            pass
        self.target = target_from_json(message["target"])
        self.info = pb.Device(name=self.name, description=message["description"], target=self.target.name)
        self._software_stack = SoftwareStack(**message["stack"])

    def load_profile(self) -> None:
        """Runs the self-test, unless its result is cached."""
        spec = DeviceSpec(self.name, self.info.description, self.target)
        self.profile = load_device_profile(spec, self._software_stack, self._settings.get_cache_settings().directory)
        for family in self.profile.disabled_families:
            metrics.disabled_families.labels(self.name, family).set(1)

    def start(self, read_preloads: PreloadSource, on_change: Callable[[], None]) -> None:
        self._preload_executables(read_preloads)
        threading.Thread(
            target=self._supervise_worker, args=(read_preloads, on_change), name=self.name, daemon=True
        ).start()

    def wait_for_worker(self, context: RequestContext) -> WorkerProcess:
        deadline = time.monotonic() + _RESTART_TIMEOUT_SECONDS
        while not self._ready.wait(POLL_SECONDS):
            context.check_active()
            if time.monotonic() > deadline or self._stopping.is_set():
                raise UnavailableError(f"{self.name} is down: its worker does not start")
        return self._worker

    def stop(self) -> None:
        self._stopping.set()
        self._worker.terminate(UnavailableError("the server has stopped"))

    def _preload_executables(self, read_preloads: PreloadSource) -> None:
        for key, data in read_preloads(self.target):
            with create_shared_file(data) as file:
                self._worker.send_message({"preload": key}, [file.fileno()])
        self._worker.send_message({"serve": True})
        self._record_heartbeat(self._worker.receive_message(), 0)
        self._ready.set()
        log_fields = create_log_fields(device=self.name, description=self.info.description, process=self._worker.pid)
        log.info("device ready", extra=log_fields)

    def _record_heartbeat(self, heartbeat: JsonMessage, previous_busy_seconds: float) -> float:
        self._worker.overdue_run = heartbeat["overdue_run"]
        metrics.device_memory_bytes.labels(self.name).set(heartbeat["in_use"])
        metrics.device_capacity_bytes.labels(self.name).set(heartbeat["capacity"])
        metrics.device_busy_seconds.labels(self.name).inc(max(heartbeat["busy_seconds"] - previous_busy_seconds, 0))
        return max(heartbeat["busy_seconds"], previous_busy_seconds)

    def _supervise_worker(self, read_preloads: PreloadSource, on_change: Callable[[], None]) -> None:
        backoff_seconds = 0.0
        while True:
            try:
                if not self.is_ready:
                    self._worker = WorkerProcess(self._settings, self.name)
                    self.read_device_info()
                    self._preload_executables(read_preloads)
                    on_change()
                busy_seconds = backoff_seconds = 0.0
                while True:
                    busy_seconds = self._record_heartbeat(
                        self._worker.receive_message(_HEARTBEAT_TIMEOUT_FACTOR * max(self._settings.cancel_grace, 5)),
                        busy_seconds,
                    )
            except (Error, OSError) as error:
                self._ready.clear()
                metrics.device_memory_bytes.labels(self.name).set(0)
                on_change()
                if not self._stopping.is_set():
                    metrics.worker_restarts.labels(self.name).inc()
                    log.error("device lost", extra=create_log_fields(device=self.name, detail=str(error)))
                self._worker.terminate(DeviceLostError(f"{self.name} was restarted, and its buffers lost: {error}"))
            if self._stopping.wait(backoff_seconds):
                return
            backoff_seconds = min(2 * backoff_seconds + 0.5, _MAX_BACKOFF_SECONDS)


def spawn_workers(settings: Settings, first_worker: WorkerProcess) -> list[WorkerSupervisor]:
    """Returns supervisors for the GPUs, then the host.

    `first_worker` was started for `settings.device[0]`, or for device discovery.
    """
    discovered_names = first_worker.receive_message()["names"]
    host_names = [f"host:{index}" for index in range(settings.host_devices)]
    names = list(dict.fromkeys([*(settings.device or discovered_names), *host_names]))
    return [
        WorkerSupervisor(settings, name, first_worker if name == discovered_names[0] else WorkerProcess(settings, name))
        for name in names
    ]
