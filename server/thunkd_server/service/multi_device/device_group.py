"""Adapts a list of devices to the single-device `WorkerSupervisor` and `WorkerProcess` interfaces."""

import threading
from collections.abc import Sequence

from thunkd.errors import DeviceLostError, Error, InvalidArgumentError
from thunkd_proto import service_pb2 as pb
from thunkd_server.service.admission import RequestContext
from thunkd_server.service.error_conversion import to_error
from thunkd_server.service.multi_device.coordinator import MultiDeviceCoordinator
from thunkd_server.service.multi_device.gang_scheduling import DeviceLock
from thunkd_server.service.multi_device.worker_session import WorkerSession
from thunkd_server.service.processes import JsonMessage
from thunkd_server.service.session_channel import SessionChannel
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.session_executor import SessionState
from thunkd_server.service.worker_supervisor import WorkerProcess, WorkerSupervisor


class DeviceGroup:
    def __init__(
        self, settings: Settings, devices: Sequence[WorkerSupervisor], device_locks: Sequence[DeviceLock]
    ) -> None:
        self.name = ",".join(device.name for device in devices)
        if len(set(devices)) < len(devices) or len({device.target for device in devices}) > 1:
            raise InvalidArgumentError(f"the devices of a session must all differ, and be of one target: {self.name}")
        self.device_count = len(devices)
        self.target, self.queue_quota = devices[0].target, devices[0].queue_quota
        description = f"{len(devices)} of {devices[0].info.description}"
        self.info = pb.Device(name=self.name, description=description, target=self.target.name)
        self._settings = settings
        self._devices = devices
        self._device_locks = device_locks

    def wait_for_worker(self, context: RequestContext) -> "MultiDeviceWorker":
        return MultiDeviceWorker(
            self._settings, [device.wait_for_worker(context) for device in self._devices], self._device_locks
        )


class MultiDeviceWorker:
    """Serves one session on a dedicated thread. It exits when any of its workers exits."""

    def __init__(
        self, settings: Settings, workers: Sequence[WorkerProcess], device_locks: Sequence[DeviceLock]
    ) -> None:
        self.exit_event = threading.Event()
        self.overdue_run: JsonMessage | None = None
        self._settings = settings
        self._workers = workers
        self._device_locks = device_locks
        self._exit_error: Error = DeviceLostError("the session has ended")

    def open_channel(self, client: str) -> tuple[int, SessionChannel]:
        channel, descriptors = SessionChannel.create()
        self._state = state = SessionState(SessionChannel(descriptors, is_frontend=False), client)
        self._sessions = [WorkerSession(worker, client) for worker in self._workers]
        self.coordinator = MultiDeviceCoordinator(
            state.channel, self._sessions, self._device_locks, self._settings, state.is_cancelled
        )
        threading.Thread(target=self._run_coordinator, name="coordinator", daemon=True).start()
        return 0, channel

    def send_message(self, message: JsonMessage) -> None:
        if "close" in message:
            self._state.is_closed = True
        else:
            self._state.cancel_commands(message["cancel"])

    def get_exit_error(self) -> Error:
        return self._exit_error

    def _run_coordinator(self) -> None:
        exit_error = None
        try:
            self.coordinator.serve_commands()
        except EOFError:
            exit_error = next((session.worker.get_exit_error() for session in self._sessions if session.is_lost), None)
        except Exception as exception:
            exit_error = to_error(exception)
        if exit_error:
            self._exit_error = exit_error
            self.exit_event.set()
        for session in self._sessions:
            session.close()
        self._state.channel.shut_down()
        self._state.channel.close()
