"""Runs third-party servers on loopback for tests."""

import contextlib
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
LOOPBACK = "127.0.0.1"
THUNKD_COMMAND = [sys.executable, "-m", "thunkd_server.cli.main"]

# Below the ephemeral port range, so no connection takes a port before its server does.
_ports = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))


def find_free_port():
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port
    raise RuntimeError("no free port")


def find_program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on the PATH; `make test-deploy` installs it")


def run_program(name, *arguments, check=True, **options):
    process = subprocess.run(
        [find_program(name), *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


def wait_until(condition, description, seconds=120):
    """Polls `condition` for up to `seconds`, and returns its first truthy value. An OSError is retried."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.1)
    pytest.fail(f"timed out waiting for {description}")


def fetch_url(url, *, headers=None, ca=None):
    handlers = [urllib.request.ProxyHandler({})]
    if ca:
        handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca)))
    with urllib.request.build_opener(*handlers).open(
        urllib.request.Request(url, headers=headers or {}), timeout=10
    ) as response:
        return response.read()


@contextlib.contextmanager
def run_daemon(directory, name, *arguments, ready):
    """Starts the program `name` and yields its process once `ready()` is true.

    `directory` is its HOME and holds its log.
    """
    log = directory / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [find_program(name), *map(str, arguments)],
            cwd=directory,
            env={"HOME": str(directory), "PATH": os.environ["PATH"]},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_started():
        assert process.poll() is None, f"{name} exited:\n{log.read_text()[-3000:]}"
        return ready()

    try:
        wait_until(is_started, f"{name}; see {log}")
        assert_listens_on_loopback_only([process.pid])
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_listens_on_loopback_only(pids):
    sockets = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    loopback = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                assert fields[1].partition(":")[0] in loopback, f"a test server listens on {fields[1]}"
