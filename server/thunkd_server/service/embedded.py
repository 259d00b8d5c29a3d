"""The server of `thunkd.embedded`. Only its user can connect, and it exits with its parent process."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from typing import Any

from thunkd.errors import Error, InvalidArgumentError
from thunkd_server.service.bootstrap import run_server
from thunkd_server.service.error_conversion import to_error_fields
from thunkd_server.service.settings import Settings

_MAX_SOCKET_DIRECTORY_BYTES = 70  # a socket's path has at most 107 bytes
# The limits protect other clients' time and memory, and an embedded server has only one client.
_DEFAULT_SETTINGS = {
    "log_level": "error",
    "drain_timeout": 1,  # with 0, gRPC aborts connections that are still closing, and the client logs a GOAWAY error
    "run_timeout": 3600,
    "max_run_timeout": 10**9,
    "max_memory_per_client": 1 << 60,
    "max_queued_requests_per_client": Settings.max_queued_requests,
}


def _send_to_parent(response: dict[str, str]) -> None:
    print(json.dumps(response), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _serve_parent(request: dict[str, Any], directory: str) -> None:
    try:
        settings = Settings.from_dict(
            {**_DEFAULT_SETTINGS, **request["settings"], "listen": f"unix:{directory}/socket"}
        )
        run_server(
            settings,
            is_shared=False,
            on_ready=lambda address: _send_to_parent({"address": address}),
            is_active=lambda: os.getppid() == request["parent"],
        )
    finally:
        # The parent sends SIGTERM after a reported failure, which must not interrupt the cleanup.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, signal.SIG_IGN)


def main() -> None:
    request = json.loads(sys.argv[1])
    parent_directory = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_DIRECTORY_BYTES else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="thunkd-", dir=parent_directory) as directory,  # of mode 0700
        contextlib.suppress(BrokenPipeError, KeyboardInterrupt),
    ):
        try:
            _serve_parent(request, directory)
        except (Error, OSError) as error:
            _send_to_parent(to_error_fields(error if isinstance(error, Error) else InvalidArgumentError(str(error))))
    os._exit(0)  # skip interpreter finalization, since the client waits for the exit


if __name__ == "__main__":
    main()
