"""Two servers behind traefik, with one remote cache."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thunkd
from tests.deploy.daemons import DEPLOY_DIRECTORY, LOOPBACK, fetch_url, find_free_port, run_daemon, wait_until
from tests.service import modules
from tests.service.servers import Server

ONES = np.ones(4, np.float32)
MAX_CALLS = 20_000


class ServerPool:
    def __init__(self, directory, s3, cleanup):
        self._directory, self._s3, self._cleanup = directory, s3, cleanup
        (directory / "secret").write_text("s" * 32)
        self._addresses = [f"{LOOPBACK}:{find_free_port()}" for _ in range(2)]
        self.servers = [self.start(index) for index in range(2)]
        self.address, self._api = (f"{LOOPBACK}:{find_free_port()}" for _ in range(2))
        routes = (DEPLOY_DIRECTORY / "traefik" / "routes.yml").read_text()
        for placeholder, address in zip(("server-1:7070", "server-2:7070"), self._addresses, strict=True):
            routes = routes.replace(placeholder, address)
        (directory / "routes.yml").write_text(routes)
        config = (DEPLOY_DIRECTORY / "traefik" / "traefik.yml").read_text().replace("127.0.0.1:7000", self.address)
        api = f"entryPoints:\n  traefik:\n    address: {self._api}\n"
        (directory / "traefik.yml").write_text(config.replace("entryPoints:\n", api) + "api: {insecure: true}\n")
        cleanup.enter_context(
            run_daemon(directory, "traefik", "--configFile=traefik.yml", ready=self.are_all_servers_up)
        )

    def start(self, index):
        """Starts server `index` with an empty disk cache, like a new pod."""
        directory = self._directory / f"server-{find_free_port()}"
        directory.mkdir()
        flags = ["--remote-cache", "s3://thunkd/fleet", "--remote-cache-secret-file", self._directory / "secret"]
        flags += ["--remote-cache-timeout", 60, "--compile-processes", 1]
        server = Server(directory, *flags, listen=self._addresses[index], environment=self._s3.environment)
        return self._cleanup.enter_context(server)

    def are_all_servers_up(self):
        service = json.loads(fetch_url(f"http://{self._api}/api/http/services/thunkd@file"))
        return list(service.get("serverStatus", {}).values()) == ["UP", "UP"]

    def connect(self):
        return thunkd.connect(self.address, reconnect_seconds=60)

    def get_metrics(self, metric, **labels):
        return [server.get_metric(metric, **labels) for server in self.servers]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, s3):
    with contextlib.ExitStack() as cleanup:
        yield ServerPool(tmp_path_factory.mktemp("fleet"), s3, cleanup)


def test_a_module_compiles_once_for_all_servers(fleet, s3):
    tiers = []
    for _ in range(4):
        with fleet.connect() as client:
            executable = client.compile(modules.make_affine())
            assert executable(ONES, ONES)[0].tolist() == [3] * 4
            tiers.append(executable.stats.cache)
        wait_until(lambda: s3.keys("fleet"), "the upload")
    assert sorted(tiers) == ["memory", "memory", "miss", "remote"]
    assert sorted(fleet.get_metrics("cache_misses_total")) == [0, 1]


def test_a_session_stays_with_its_server(fleet):
    size = 1 << 20  # large enough to be sent in chunks
    before = fleet.get_metrics("requests_total", rpc="Launch")
    with fleet.connect() as client:
        step = client.compile(modules.make_affine(scale=1, size=size))
        total, ones = client.put(np.zeros(size, np.float32)), client.put(np.ones(size, np.float32))
        for _ in range(20):
            client.devices()  # a separate RPC, which the proxy may route to either server
            (total,) = step.launch(total, ones)
        assert (total.numpy() == 20).all()
    assert sorted(np.subtract(fleet.get_metrics("requests_total", rpc="Launch"), before)) == [0, 20]
    assert all(fleet.get_metrics("requests_total", rpc="ListDevices"))


def test_clients_without_buffers_tolerate_a_rolling_restart(fleet):
    calls, done = [0] * 4, threading.Event()

    def call_until_done(index):
        with fleet.connect() as client:
            executable = client.compile(modules.make_affine())
            while not done.wait(0.01) and calls[index] < MAX_CALLS:
                (result,) = executable(ONES * calls[index], ONES, timeout=60)
                assert result.tolist() == [2 * calls[index] + 1] * 4
                calls[index] += 1

    def wait_for_progress():
        target_count = max(calls) + 5
        wait_until(lambda: min(calls) >= target_count or any(client.done() for client in clients), "the clients")

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(call_until_done, index) for index in range(4)]
        try:
            for index in range(2):
                wait_for_progress()
                fleet.servers[index].send_signal(signal.SIGTERM)
                assert fleet.servers[index].process.wait(60) == 0
                wait_until(lambda: not fleet.are_all_servers_up(), "the proxy to notice")
                fleet.servers[index] = fleet.start(index)
                wait_until(fleet.are_all_servers_up, "the proxy to take the new server")
            wait_for_progress()
        finally:
            done.set()
    for client in clients:
        client.result()
    assert sum(fleet.get_metrics("cache_misses_total")) == 0
    assert sum(fleet.get_metrics("cache_hits_total", tier="remote")) > 0


def test_a_client_that_waits_for_a_run_learns_that_its_server_died(fleet):
    with fleet.connect() as client:
        (result,) = client.compile(modules.LOOP).launch(np.uint32(1), np.int64(-1))
        busy = wait_until(lambda: [server for server in fleet.servers if server.get_metric("queue_depth")], "the run")
        threading.Timer(0.5, busy[0].send_signal, [signal.SIGKILL]).start()
        with pytest.raises((thunkd.UnavailableError, thunkd.DeviceLostError)):
            result.wait(timeout=60)
