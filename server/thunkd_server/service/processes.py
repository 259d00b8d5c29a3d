"""Child processes, which exit with the frontend, and their control channels: JSON messages with file descriptors."""

import ctypes
import dataclasses
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from thunkd_server.executable.target import Target
from thunkd_server.runtime.shared_memory import create_memfd
from thunkd_server.service import logs
from thunkd_server.service.settings import Settings

JsonMessage = dict[str, Any]

_MAX_MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 3
_PR_SET_PDEATHSIG = 1

# PR_SET_PDEATHSIG fires when the spawning *thread* exits, so one long-lived thread spawns every child.
_spawner = ThreadPoolExecutor(1, "spawner")


class ControlChannel:
    """Messages are sent atomically (SOCK_SEQPACKET), so any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send_message(self, message: JsonMessage, descriptors: Sequence[int] = ()) -> None:
        """Raises EOFError if the peer process has exited."""
        try:
            socket.send_fds(self._socket, [json.dumps(message).encode()], descriptors)
        except OSError as error:
            raise EOFError from error

    def receive_message(self, timeout: float | None = None) -> JsonMessage | None:
        """Returns None after `timeout` seconds.

        The caller owns the message's "descriptors". Raises EOFError if the peer has exited.
        """
        if not self._poll.poll(None if timeout is None else timeout * 1000):
            return None
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
        except ConnectionError as error:
            raise EOFError from error
        if not data:
            raise EOFError
        return {**json.loads(data), "descriptors": descriptors}

    def __del__(self) -> None:
        """Closes only here, since another thread may still be polling the descriptor."""
        self._socket.close()


class ChildProcess:
    def __init__(self, module: str, settings: Settings, *arguments: str) -> None:
        parent_socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.channel = ControlChannel(parent_socket)
        command = [sys.executable, "-P", "-m", module, str(os.getpid()), str(child_socket.fileno()), *arguments]
        with child_socket:
            self._process = _spawner.submit(
                subprocess.Popen,
                command,
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr.fileno(),
                start_new_session=True,  # only the frontend, which drains, gets process-group signals
            ).result()
        self.pid = self._process.pid
        self.channel.send_message(json.loads(json.dumps(dataclasses.asdict(settings), default=os.fspath)))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> str:
        """Returns a description of the exit status."""
        self._process.kill()
        status = self._process.wait()
        return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def initialize_child() -> tuple[ControlChannel, Settings, list[str]]:
    """Must be the first call in a child process. Returns its channel, the settings and its remaining arguments."""
    parent_pid, descriptor, *arguments = sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent_pid):
        sys.exit()
    # A service manager sends SIGTERM to every process of the service, and draining needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = ControlChannel(socket.socket(fileno=int(descriptor)))
    values = channel.receive_message() or {}
    del values["descriptors"]
    settings = Settings.from_dict(values)
    logs.configure_logging(settings.log_level)
    return channel, settings, arguments


def create_shared_file(data: bytes | memoryview = b"") -> Any:
    file = open(create_memfd("thunkd"), "w+b")  # noqa: SIM115
    file.write(data)
    file.flush()
    return file


def read_and_close(descriptor: int) -> bytes:
    """Reads and closes the descriptor of a `create_shared_file` file that was received from another process."""
    with open(descriptor, "rb", buffering=0) as file:
        file.seek(0)
        return file.readall()


def target_from_json(fields: JsonMessage) -> Target:
    return Target(**{**fields, "features": tuple(fields["features"])})
