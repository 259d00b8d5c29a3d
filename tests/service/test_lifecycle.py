"""Server startup from a bundle, graceful shutdown, crashes and restarts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

import thunkd
from tests.service import modules
from tests.service.servers import SERVE_COMMAND, Server, get_child_pids, is_running, wait_until

X = np.arange(4, dtype=np.float32)
TABLE_LENGTH = 4096


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    (directory / "double.hlo").write_text(modules.make_affine(2, name="double"))
    (directory / "loop.hlo").write_text(modules.LOOP)
    values = ", ".join(map(str, range(TABLE_LENGTH)))
    (directory / "table.hlo").write_text(f"""HloModule table
ENTRY main {{
  x = s32[{TABLE_LENGTH}] parameter(0)
  ROOT y = s32[{TABLE_LENGTH}] add(x, s32[{TABLE_LENGTH}] constant({{{values}}}))
}}""")
    prebuild = [sys.executable, "-m", "thunkd_server.cli.main", "prebuild", "double.hlo", "loop.hlo", "table.hlo"]
    options = ["--target", "host", "--target", "sm_90", "--output", "models.bundle"]
    environment = {**os.environ, "XDG_CACHE_HOME": str(directory)}
    subprocess.run([*prebuild, *options], cwd=directory, env=environment, check=True, capture_output=True)
    return directory / "models.bundle"


def start_server(directory, bundle, **options):
    return Server(directory, "--bundle", bundle, "--no-compile", **options)


def test_a_bundle_serves_by_module_and_by_name_with_no_compiler(bundle, tmp_path):
    with start_server(tmp_path, bundle, gpus=1, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.simulator.counters().kernels  # it has been warmed
        with server.connect() as client:
            for device in ("cuda:0", "host:0"):
                executables = [
                    client.prebuilt("double", device=device),
                    client.compile(modules.make_affine(2, name="double"), device=device),
                    client.compile(modules.make_affine(2, name="respelled"), device=device),
                ]
                assert [executable.stats.cache for executable in executables] == ["disk"] * 3
                assert [executable(X, X)[0].tolist() for executable in executables] == [(3 * X).tolist()] * 3
            with pytest.raises(thunkd.NotFoundError, match="--no-compile"):
                client.compile(modules.make_affine(5))
            with pytest.raises(thunkd.NotFoundError, match="'triple'"):
                client.prebuilt("triple")
            os.kill(server.get_worker_pid("host:0"), signal.SIGKILL)
            wait_until(lambda: server.get_metric("worker_restarts_total") and server.is_ready())
            assert executables[0](X, X)[0].tolist() == (3 * X).tolist()
        imports = server.log_path.read_text()
    assert "thunkd_server.hlo.loader" in imports
    assert not [name for name in ("compiler", "passes", "codegen") if f"thunkd_server.{name}" in imports]


def test_the_memory_gauge_counts_a_bundles_constants_before_any_request(bundle, tmp_path):
    with start_server(tmp_path, bundle) as server:
        assert server.get_metric("device_memory_bytes", device="host:0") >= 4 * TABLE_LENGTH


def test_a_worker_restarts_after_its_bundle_was_overwritten(bundle, tmp_path):
    served_path = shutil.copy(bundle, tmp_path / "served.bundle")
    with start_server(tmp_path, served_path) as server, server.connect() as client:
        served_path.write_bytes(b"overwritten in place")
        os.kill(server.get_worker_pid(), signal.SIGKILL)
        wait_until(lambda: server.get_metric("worker_restarts_total") and server.is_ready(), 30)
        assert client.prebuilt("double")(X, X)[0].tolist() == (3 * X).tolist()


def test_a_unix_socket_is_taken_over_only_from_a_dead_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unix")
    address = f"unix:{directory}/socket"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{directory}/socket")
    with Server(directory, "--no-compile", listen=address) as first, first.connect() as client:
        flags = ["--listen", f"unix://{directory}/socket", "--device", "host:0", "--cache-dir", first.cache]
        process = subprocess.run([*SERVE_COMMAND, *flags, "--no-compile"], capture_output=True, text=True, timeout=60)
        assert process.returncode
        assert "another server is listening" in process.stderr
        assert client.put(X).numpy().tolist() == X.tolist()


def test_an_unsigned_bundle_is_rejected_by_a_server_with_a_key(bundle, tmp_path):
    public = Ed25519PrivateKey.generate().public_key()
    (tmp_path / "key.pem").write_bytes(public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    flags = ["--listen", "127.0.0.1:0", "--device", "host:0", "--no-compile", "--cache-size", "0", "--bundle", bundle]
    process = subprocess.run(
        [*SERVE_COMMAND, *flags, "--bundle-key", tmp_path / "key.pem"], capture_output=True, text=True
    )
    assert process.returncode
    assert "sign" in process.stderr
    assert "Traceback" not in process.stderr


def test_sigterm_drains_and_a_client_reconnects_after_the_restart(bundle, tmp_path):
    with (
        start_server(tmp_path, bundle) as first,
        first.connect(reconnect_seconds=120) as client,
        ThreadPoolExecutor() as pool,
    ):
        by_name, by_module = client.prebuilt("double"), client.compile(modules.make_affine(2))
        buffer, worker = client.put(X), first.get_worker_pid()
        os.kill(worker, signal.SIGSTOP)
        in_flight = pool.submit(by_name, buffer, buffer)
        wait_until(lambda: first.get_metric("queue_depth", queue="host:0"))
        first.send_signal(signal.SIGTERM)
        wait_until(lambda: not first.is_ready())
        assert not first.is_healthy()
        with first.connect() as late_client, pytest.raises(thunkd.UnavailableError, match="stopping"):
            late_client.put(X)
        os.kill(worker, signal.SIGCONT)
        assert in_flight.result()[0].tolist() == (3 * X).tolist()
        assert first.process.wait() == 0
        assert not is_running(worker)

        pending = pool.submit(by_name, X, X)
        with pytest.raises(thunkd.DeviceLostError, match=r"lost.*stopping"):
            by_name(buffer, X)
        with start_server(tmp_path, bundle, listen=first.address):
            assert pending.result()[0].tolist() == (3 * X).tolist()
            assert by_module(X, X)[0].tolist() == (3 * X).tolist()


def test_a_killed_server_leaves_nothing_and_a_run_on_buffers_is_not_repeated(bundle, tmp_path):
    initial_shm_files = set(os.listdir("/dev/shm"))
    with Server(tmp_path, "--bundle", bundle) as server, server.connect() as client, ThreadPoolExecutor() as pool:
        children = get_child_pids(server.pid)
        assert len(children) >= 3
        running = pool.submit(client.prebuilt("loop"), client.put(np.uint32(1)), -1)
        wait_until(lambda: server.get_metric("queue_depth", queue="host:0"))
        server.send_signal(signal.SIGKILL)
        with pytest.raises(thunkd.UnavailableError):
            running.result()
    wait_until(lambda: not any(map(is_running, children)))
    assert set(os.listdir("/dev/shm")) <= initial_shm_files
