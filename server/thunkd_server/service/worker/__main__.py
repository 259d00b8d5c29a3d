"""The worker's entry point. Its argument is the device name; with none it uses the first device discovered.

The main thread drives the device. A control thread receives the frontend's messages and checks deadlines, so that it
can cancel a run.
"""

import dataclasses
import gc
import os
import threading
import time
from typing import NoReturn

from thunkd.errors import DeviceLostError
from thunkd_server.runtime.devices import discover_devices, find_software_stack, open_device
from thunkd_server.runtime.ffi.manifest import read_manifests
from thunkd_server.runtime.ffi.registration import register_custom_calls
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.processes import ControlChannel, initialize_child, read_and_close
from thunkd_server.service.session_channel import SessionChannel
from thunkd_server.service.worker.executable_cache import ExecutableEntry
from thunkd_server.service.worker.scheduler import SessionScheduler
from thunkd_server.service.worker.session_executor import SessionState

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.2


def _exit_with_error(frontend: ControlChannel, exception: BaseException) -> NoReturn:
    try:
        if not isinstance(exception, EOFError):
            frontend.send_message({"failed": to_error_fields(to_error(exception))})
    finally:
        os._exit(1)  # an orderly exit would wait for the device


def _preload_executables(frontend: ControlChannel, scheduler: SessionScheduler) -> None:
    while (message := frontend.receive_message()) and "preload" in message:
        entry = ExecutableEntry(message["preload"], read_and_close(*message["descriptors"]))
        scheduler.executable_cache.add_reference(entry)
        scheduler.executable_cache.warm_up(entry)


def _run_control_loop(frontend: ControlChannel, scheduler: SessionScheduler) -> None:
    last_heartbeat, reported_memory_use = 0.0, None
    try:
        while True:
            if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS or scheduler.memory_stats != reported_memory_use:
                last_heartbeat, reported_memory_use = time.monotonic(), scheduler.memory_stats
                report = {"busy_seconds": scheduler.busy_seconds, **dataclasses.asdict(reported_memory_use)}
                frontend.send_message({**report, "overdue_run": scheduler.execution_queue.describe_overdue_run()})
            match frontend.receive_message(_POLL_SECONDS):
                case {"open": session_id, "client": client, "descriptors": descriptors}:
                    scheduler.open_session(
                        session_id, SessionState(SessionChannel(descriptors, is_frontend=False), client, session_id)
                    )
                case {"close": session_id}:
                    scheduler.close_session(session_id)
                case {"cancel": command_ids, "session": session_id}:
                    scheduler.cancel_commands(session_id, command_ids)
            if reason := scheduler.execution_queue.check_cancellation():
                raise DeviceLostError(reason)
    except Exception as exception:
        _exit_with_error(frontend, exception)


def main() -> None:
    frontend, settings, device_names = initialize_child()
    try:
        device_names = device_names or [spec.name for spec in discover_devices()]
        frontend.send_message({"names": device_names})
        device = open_device(device_names[0], settings.host_devices)
        register_custom_calls(read_manifests(settings.custom_calls), device.target)
        software_stack = dataclasses.asdict(find_software_stack(device.target))
        frontend.send_message(
            {"description": device.description, "target": dataclasses.asdict(device.target), "stack": software_stack}
        )
        scheduler = SessionScheduler(device, settings)
        _preload_executables(frontend, scheduler)
        scheduler.measure_memory()
        gc.freeze()
        threading.Thread(target=_run_control_loop, args=(frontend, scheduler), daemon=True).start()
        scheduler.run_event_loop()
    except Exception as exception:
        _exit_with_error(frontend, exception)


if __name__ == "__main__":
    main()
