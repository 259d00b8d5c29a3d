"""The parent's side of a profiler process."""

import functools
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from thunkd.errors import DeadlineExceededError, DeviceLostError, Error, InternalError, UnavailableError

LOAD_TIMEOUT_SECONDS = 120
"""For calls that may load one of NVIDIA's libraries from a cold disk."""


class ProfilerClient:
    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._process: subprocess.Popen[bytes] | None = None

    def reset(self) -> None:
        """Ensures a running process with no buffers. Raises UnavailableError if none can open the device."""
        for _ in range(2):  # the first may find a process that has just timed out
            if self._process is None:
                self._start_process()
            try:
                return self.call("reset")
            except Error as error:
                self.stop_process()
                reason = error
        raise UnavailableError(f"no second process can use {self._device_name}: {reason}")

    def call(self, method_name: str, *arguments: Any, timeout: float = LOAD_TIMEOUT_SECONDS) -> Any:
        """After DeviceLostError or DeadlineExceededError the process has exited, and `reset` starts another."""
        try:
            self._connection.send((method_name, arguments))
            has_response = self._connection.poll(timeout)
            response = self._connection.recv() if has_response else DeadlineExceededError(f"no result in {timeout:g} s")
        except (EOFError, OSError):
            response = DeviceLostError("the profiler process died")
        except BaseException:
            self.stop_process()
            raise
        if isinstance(response, DeviceLostError | DeadlineExceededError | InternalError):
            self.stop_process()
        if isinstance(response, Error):
            raise response
        return response

    def release_buffers(self) -> None:
        if self._process:
            self.call("reset")

    def stop_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None

    def _start_process(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        self._connection = Connection(parent_socket.detach())
        arguments = [self._device_name, str(os.getpid()), str(child_socket.fileno())]
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "thunkd_server.autotuning.profiler_process", *arguments],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
            )


@functools.cache
def get_profiler(device_name: str) -> ProfilerClient:
    """One for each device, since a process takes a second or two to start."""
    return ProfilerClient(device_name)
