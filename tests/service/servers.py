"""A real `thunkd serve` process on loopback, with its log and its metrics."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import thunkd
from tests.sim.control import Remote

SERVE_COMMAND = [sys.executable, "-m", "thunkd_server.cli.main", "serve"]
TIMEOUT_SECONDS = 120

_self_test_results = {}  # by file name; reusing them saves each later server a few seconds
_proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    """Polls `condition` for up to `seconds`, and returns its first truthy value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def get_child_pids(pid):
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            children += map(int, listing.read_text().split())
        except (FileNotFoundError, ProcessLookupError):
            continue
    return children


class Server:
    """A server process with `gpus` simulated GPUs, which `simulator` controls.

    With `gpus` = 0 it serves only host:0.
    """

    def __init__(
        self,
        directory,
        *flags,
        gpus=0,
        gpu_bytes=1 << 30,
        environment=None,
        listen="127.0.0.1:0",
        reuses_self_test=True,
    ):
        self.directory = Path(directory)
        self.cache = self.directory / "cache"
        self.log_path = self.directory / f"log-{time.monotonic_ns()}"
        command = [
            *SERVE_COMMAND,
            "--listen",
            listen,
            "--metrics-listen",
            "127.0.0.1:0",
            "--cache-dir",
            self.cache,
            *flags,
        ]
        if gpus:
            self.simulator = Remote(self.directory / "simulator")
            environment = {**self.simulator.environment(devices=gpus, memory_bytes=gpu_bytes), **(environment or {})}
        else:
            command += ["--device", "host:0"]
        self.cache.mkdir(parents=True, exist_ok=True)
        for name, data in _self_test_results.items() if reuses_self_test else ():
            (self.cache / name).write_bytes(data)
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stderr=log, env={**os.environ, **(environment or {})}
            )
        try:
            wait_until(lambda: self.get_log_events("ready") or self.process.poll() is not None)
            assert self.get_log_events("ready"), self.log_path.read_text()
        except BaseException:
            self.process.kill()
            raise
        if reuses_self_test:
            _self_test_results.update((path.name, path.read_bytes()) for path in self.cache.glob("self-test-*"))
        (ready,) = self.get_log_events("ready")
        self.pid, self.address, self.metrics_address = ready["pid"], ready["address"], ready["metrics_address"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def send_signal(self, signal_number):
        if self.process.poll() is None:
            os.kill(self.pid, signal_number)

    def connect(self, **options):
        return thunkd.connect(self.address, **options)

    def open_channel(self):
        return grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])

    def get_log_events(self, message):
        lines = self.log_path.read_text().splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [entry for entry in entries if entry["message"] == message]

    def get_worker_pid(self, device="host:0"):
        return [event["process"] for event in self.get_log_events("device ready") if event["device"] == device][-1]

    def get_compiler_pids(self):
        return [
            event["process"] for event in self.get_log_events("compile process started") if is_running(event["process"])
        ]

    def get(self, path):
        try:
            with _proxyless_opener.open(f"http://{self.metrics_address}{path}", timeout=TIMEOUT_SECONDS) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, ""

    def is_ready(self):
        return self.get("/readyz")[0] == 200

    def is_healthy(self):
        with self.open_channel() as channel:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        return response.status == health_pb2.HealthCheckResponse.SERVING

    def get_metric_samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        """Returns the sum of the series of `thunkd_<name>` that have `labels`."""
        full_name = f"thunkd_{name}"
        return sum(
            s.value for s in self.get_metric_samples() if s.name == full_name and labels.items() <= s.labels.items()
        )
