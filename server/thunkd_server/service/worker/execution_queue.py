"""Launches runs on the device, and cancels them at their deadline.

A device's cancel flag stops every loop on it. So the runs in flight always belong to one session, and a run that is
likely to be cancelled is the only one in flight.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from thunkd.errors import CancelledError, DeadlineExceededError, DeviceLostError, Error
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.settings import Settings

# Runs are queued ahead of the device only while they are short, since another client may have to wait for them all.
_MAX_IN_FLIGHT = 64
_MAX_QUEUED_SECONDS = 0.05
_OVERDUE_SECONDS = 0.25  # after a cancel, until the caller of a blocking library call is given its error


class InFlightSession(Protocol):
    session_id: int
    max_in_flight: int  # how many of its runs may be in flight

    def is_cancelled(self, command_id: int) -> bool: ...

    def get_done_count(self) -> int: ...


class ExecutionQueue:
    """Only `check_cancellation` and `describe_overdue_run` may be called outside the device's thread."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device = device
        self._settings = settings
        self.owner: InFlightSession | None = None  # of the runs in flight
        self._failure_callbacks: list[Callable[[Error], None]] = []
        self._first_launch_time = 0.0
        self._lock = threading.Lock()
        self._command_id = 0  # with `_timeout` and `_deadline`, of the latest run
        self._timeout = 0.0
        self._deadline = 0.0
        self._cancel_error: Error | None = None
        self._cancel_time = 0.0
        self._failure: Error | None = None
        self._result_handles = range(0)  # of the latest run
        self._has_blocking_call = False  # in any run in flight
        self._is_overdue = False  # the latest run's caller has received `_cancel_error`, so that run must fail
        self._finished_count = 0  # of the runs in flight, those that ended before `_cancel_error` was set

    def prepare_launch(self, is_exclusive: bool) -> None:
        """Call before looking up a run's arguments. An error that is reported after this call may have freed them."""
        if is_exclusive:
            self.synchronize()
        self._failure = None

    def launch_executable(
        self,
        owner: InFlightSession,
        command_id: int,
        timeout: float,
        loaded: LoadedExecutable,
        arguments: Sequence[DeviceMemory],
        on_failure: Callable[[Error], None],
        result_handles: range = range(0),
        has_blocking_call: bool = False,
    ) -> list[DeviceMemory]:
        """`on_failure` is called with an asynchronous error, which only `synchronize` detects."""
        if self._failure:
            raise to_error(self._failure)
        now = time.monotonic()
        with self._lock:
            is_cancelling = self._cancel_error is not None
            if not is_cancelling:
                if self.owner is None:
                    self.owner, self._first_launch_time, self._has_blocking_call = owner, now, False
                self._command_id, self._timeout, self._deadline = command_id, timeout, now + timeout
                self._result_handles = result_handles
                self._has_blocking_call |= has_blocking_call
        if is_cancelling:
            self.synchronize()
            return self.launch_executable(
                owner, command_id, timeout, loaded, arguments, on_failure, result_handles, has_blocking_call
            )
        try:
            results = loaded.launch(arguments)
        except DeviceLostError:
            raise
        except Exception as exception:
            error = self._convert_error(exception)
            self._failure_callbacks.append(lambda _: None)  # so that the last callback is always the latest run's
            self.synchronize()
            raise error from None
        self._failure_callbacks.append(on_failure)
        return results

    @property
    def is_full(self) -> bool:
        return self.owner is not None and len(self._failure_callbacks) >= self.owner.max_in_flight

    def synchronize(self) -> None:
        """Waits for the runs in flight."""
        owner, callbacks = self.owner, self._failure_callbacks
        if owner is None:
            return
        error, first_failed_index = None, 0
        try:
            self._device.synchronize()
        except DeviceLostError:
            raise
        except Exception as exception:
            error = self._convert_error(exception)
            if isinstance(exception, CancelledError) and self._cancel_error:
                first_failed_index = min(self._finished_count, len(callbacks) - 1)
        with self._lock:
            if self._cancel_error:
                self._device.resume()
                if self._is_overdue and not error:
                    error, first_failed_index = to_error(self._cancel_error), len(callbacks) - 1
            self.owner, self._cancel_error, self._failure_callbacks, self._is_overdue = None, None, [], False
        seconds_per_run = (time.monotonic() - self._first_launch_time) / max(len(callbacks), 1)
        owner.max_in_flight = max(
            1, min(2 * owner.max_in_flight, _MAX_IN_FLIGHT, int(_MAX_QUEUED_SECONDS / (seconds_per_run + 1e-9)))
        )
        if error:
            self._failure = error
            for callback in callbacks[first_failed_index:]:
                callback(error)

    def check_cancellation(self) -> str | None:
        """Polled by the control thread. Returns an error message if only exiting the process can stop the device."""
        now = time.monotonic()
        with self._lock:
            if self.owner is None:
                return None
            if self._cancel_error:
                return self._check_for_hang(now - self._cancel_time)
            if self.owner.is_cancelled(self._command_id):
                self._cancel_error = CancelledError("the run was cancelled")
            elif now > self._deadline:
                limit_names = ("run_timeout", "max_run_timeout")
                name = next((name for name in limit_names if getattr(self._settings, name) == self._timeout), "timeout")
                self._cancel_error = DeadlineExceededError(f"the run was stopped at its {name} of {self._timeout:g} s")
            else:
                return None
            self._cancel_time = now
            # A host run has ended when its launch returns.
            self._finished_count = 0 if self._device.target.is_gpu else len(self._failure_callbacks)
            self._device.cancel()
        return None

    def describe_overdue_run(self) -> dict[str, Any] | None:
        """Describes a cancelled run that is still inside a library call, so that the frontend can send its error."""
        with self._lock:
            if not (self._is_overdue and self.owner and self._cancel_error):
                return None
            return {
                "session_id": self.owner.session_id,
                "done_count": self.owner.get_done_count(),
                "command_id": self._command_id,
                "result_handles": (self._result_handles.start, self._result_handles.stop),
                "error": to_error_fields(self._cancel_error),
            }

    def _check_for_hang(self, seconds_since_cancel: float) -> str | None:
        limit = "cancel_grace"
        if self._has_blocking_call:
            self._is_overdue = seconds_since_cancel > _OVERDUE_SECONDS
            limit = max(limit, "max_run_timeout", key=lambda name: getattr(self._settings, name))
        seconds = getattr(self._settings, limit)
        if seconds_since_cancel <= seconds:
            return None
        return f"a kernel or library call went on for over {limit} ({seconds:g} s)"

    def _convert_error(self, exception: Exception) -> Error:
        return to_error(
            self._cancel_error if isinstance(exception, CancelledError) and self._cancel_error else exception
        )
