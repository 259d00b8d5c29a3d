"""A private server, as a child process that ends with this one."""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import Any

from thunkd.errors import InvalidArgumentError, UnavailableError, UnsupportedError, create_error

_STOP_TIMEOUT_SECONDS = 15


class ServerProcess:
    def __init__(self, settings: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise UnsupportedError("the server runs on Linux only; use thunkd.connect to reach one")
        try:
            request = json.dumps({"parent": os.getpid(), "settings": settings}, default=os.fspath)
        except TypeError as error:
            raise InvalidArgumentError(f"a setting has the wrong type: {error}") from error
        # With start_new_session, the terminal's SIGINT reaches only the caller, which then stops the server.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "thunkd_server.service.embedded", request],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.before_stop: list[Callable[[], None]] = []
        self.stop = weakref.finalize(self, _stop_process, self._process, self.before_stop)
        try:
            self.address = self._read_address()
        except BaseException:
            self.stop()
            raise

    def _read_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as output:
            line = output.readline()
        if not line:
            raise UnavailableError(f"the embedded server exited with status {self._process.wait()} as it started")
        response = json.loads(line)
        if "kind" in response:
            raise create_error(response["kind"], response["message"])
        return response["address"]


def _stop_process(process: subprocess.Popen[bytes], callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
    process.terminate()
    try:
        process.wait(_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
