import contextlib
import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import Server, is_running, wait_until
from thunkd_server.service.settings import Settings

X = np.arange(4, dtype=np.float32)


@contextlib.contextmanager
def suspend_compilers(server):
    """Stops the compile processes with SIGSTOP, to simulate compiles that hang."""
    processes = server.get_compiler_pids()
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    try:
        yield processes
    finally:
        for process in filter(is_running, processes):
            os.kill(process, signal.SIGCONT)


def test_the_key_is_the_fingerprint_the_target_and_the_options(client):
    scale = modules.get_unique_scale()
    assert client.compile(modules.make_affine(scale)).stats.cache == "miss"
    assert client.compile(modules.make_affine(scale)).stats.cache == "memory"
    assert client.compile(modules.make_affine(scale, name="renamed")).stats.cache == "memory"
    assert client.compile(modules.make_affine(scale), deterministic=True).stats.cache == "miss"
    assert client.compile(modules.make_affine(scale), target="sm_90").stats.cache == "miss"
    assert client.compile(modules.make_affine(modules.get_unique_scale())).stats.cache == "miss"


def test_any_target_compiles_and_only_the_devices_runs(client):
    executable = client.compile(modules.make_identity("f32[4]", "f32[4]"), target="sm_90")
    assert (executable.target, executable.stats.launches) == ("sm_90", 2)
    for action in (lambda: executable(X, X), lambda: executable.launch(X, X)[1].wait()):
        with pytest.raises(thunkd.UnsupportedError, match="built for sm_90"):
            action()
    with pytest.raises(thunkd.InvalidArgumentError, match="sm_80"):
        client.compile(modules.make_affine(), target="sm_1")
    with pytest.raises(thunkd.NotFoundError, match="has host:0"):
        client.compile(modules.make_affine(), device="cuda:7")


def test_concurrent_requests_compile_once(server):
    scale, before = modules.get_unique_scale(), server.get_metric("compile_stage_seconds_count", stage="codegen")

    def compile_and_run(index):
        with server.connect() as client:
            executable = client.compile(modules.make_affine(scale, name=f"m{index % 3}"))
            assert executable(X, X)[0].tolist() == ((scale + 1) * X).tolist()
            return executable.stats.cache

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(compile_and_run, range(8))) == ["memory"] * 7 + ["miss"]
    assert server.get_metric("compile_stage_seconds_count", stage="codegen") == before + 1


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (b"", thunkd.InvalidModuleError, ""),
        (bytes(range(256)), thunkd.InvalidModuleError, ""),
        (
            modules.make_affine().replace("m = f32[4]", "culprit = f32[5]").replace("(m,", "(culprit,"),
            thunkd.InvalidModuleError,
            "culprit",
        ),
        (modules.make_affine().replace("multiply", "frobnicate"), thunkd.Error, "frobnicate"),
        (modules.make_affine(donate=True).replace("{}: (0,", "{}: (7,"), thunkd.InvalidModuleError, ""),
        (b"THUNKDEX" + bytes(100), thunkd.InvalidModuleError, ""),
    ],
    ids=["empty", "noise", "shape", "opcode", "alias", "executable"],
)
def test_a_bad_module_is_rejected_and_buffers_are_preserved(client, module, error, message):
    buffer = client.put(X)
    with pytest.raises(error, match=message or None):
        client.compile(module)
    assert client.compile(modules.make_affine(2))(buffer, buffer)[0].tolist() == (3 * X).tolist()


def test_a_compiler_that_aborts_fails_that_request_alone(server, client):
    buffer, before = client.put(X), server.get_metric("worker_restarts_total", worker="compiler")
    module = modules.make_affine(modules.get_unique_scale())
    with ThreadPoolExecutor() as pool, suspend_compilers(server) as processes:
        compile_future = pool.submit(client.compile, module)
        wait_until(lambda: server.get_metric("compiles_running"))
        for process in processes:
            os.kill(process, signal.SIGABRT)
    with pytest.raises(thunkd.InternalError, match="SIGABRT"):
        compile_future.result()
    wait_until(lambda: not any(map(is_running, processes)))
    assert client.compile(module).stats.cache == "miss"
    assert buffer.numpy().tolist() == X.tolist()
    assert server.get_metric("worker_restarts_total", worker="compiler") > before


def test_a_compile_that_hangs_delays_no_run_and_is_killed_at_its_deadline(server, client):
    executable = client.compile(modules.make_affine(2))
    with ThreadPoolExecutor() as pool, suspend_compilers(server) as processes:
        compile_future = pool.submit(client.compile, modules.make_affine(modules.get_unique_scale()), timeout=2)
        wait_until(lambda: server.get_metric("compiles_running"))
        assert executable(X, X)[0].tolist() == (3 * X).tolist()
        assert client.compile(modules.make_affine(2)).stats.cache == "memory"
        assert not compile_future.done()
        with pytest.raises(thunkd.DeadlineExceededError):
            compile_future.result()
        wait_until(lambda: sum(map(is_running, processes)) == len(processes) - 1)


def test_two_servers_share_a_directory_and_tolerate_corrupt_entries(server, client):
    intact_scale, corrupt_scale = modules.get_unique_scale(), modules.get_unique_scale()
    client.compile(modules.make_affine(corrupt_scale))
    for entry in filter(Path.is_file, server.cache.rglob("*")):
        os.truncate(entry, entry.stat().st_size // 2)
    client.compile(modules.make_affine(intact_scale))
    with Server(server.directory, "--compile-processes", 1) as second, second.connect() as other:
        for scale, tier in ((intact_scale, "disk"), (corrupt_scale, "miss")):
            executable = other.compile(modules.make_affine(scale))
            assert executable.stats.cache == tier
            assert executable(X, X)[0].tolist() == ((scale + 1) * X).tolist()
        assert second.get_metric("compile_stage_seconds_count", stage="read") == 1  # the hit needed no parse
        assert second.get_metric("cache_events_total", event="damaged")


def test_the_frontend_loads_neither_llvm_nor_cuda(server, client):
    client.compile(modules.make_affine(modules.get_unique_scale()), target="sm_90")
    libraries = Path(f"/proc/{server.pid}/maps").read_text().lower()
    assert "grpc" in libraries
    assert not [name for name in ("llvm", "libcuda", "nvjitlink") if name in libraries]


def test_a_hit_shows_nothing_of_the_first_clients_text(server, client):
    scale = modules.get_unique_scale()
    secret = modules.make_affine(scale, name="confidential").replace(
        "add(m, y)", 'add(m, y), metadata={op_name="confidential" source_file="confidential.py" source_line=3}'
    )
    for target in ("host", "sm_90"):
        client.compile(secret, target=target)
        with server.connect() as other:
            assert other.compile(modules.make_affine(scale), target=target).stats.cache == "memory"
    for entry in server.cache.rglob("*"):
        assert "confidential" not in entry.name
        assert not entry.is_file() or b"confidential" not in entry.read_bytes()


def test_client_text_is_escaped_in_logs_and_absent_from_labels(server, client):
    injection_text = 'evil"}\n{"message": "forged'
    with pytest.raises(thunkd.NotFoundError):
        client.prebuilt(injection_text)
    with pytest.raises(thunkd.NotFoundError):
        client.put(X, device=injection_text)
    with pytest.raises(thunkd.InvalidArgumentError):
        client.compile(modules.make_affine(), target=injection_text * 1000)
    logged = wait_until(
        lambda: [event for event in server.get_log_events("request failed") if "evil" in event["detail"]]
    )
    assert all(event["request_id"] for event in logged)
    assert not server.get_log_events("forged")
    assert all(json.loads(line) for line in server.log_path.read_text().splitlines())
    assert "evil" not in server.get("/metrics")[1]


def test_metrics_follow_the_work(server, client):
    series = [
        ("requests_total", {"rpc": "Execute"}),
        ("requests_total", {"rpc": "Launch"}),
        ("request_seconds_count", {"rpc": "Compile"}),
        ("request_errors_total", {"rpc": "Compile", "error": "InvalidModuleError"}),
        ("compile_stage_seconds_sum", {"stage": "passes"}),
        ("cache_hits_total", {"tier": "memory"}),
        ("cache_misses_total", {}),
        ("device_busy_seconds_total", {"device": "host:0"}),
    ]
    before = [server.get_metric(name, **labels) for name, labels in series]
    module = modules.make_affine(modules.get_unique_scale())
    client.compile(module)(X, X)
    client.compile(module).launch(X, X)[0].wait()
    with pytest.raises(thunkd.InvalidModuleError):
        client.compile("HloModule broken")
    for (name, labels), initial_value in zip(series, before, strict=True):
        wait_until(lambda: server.get_metric(name, **labels) > initial_value)  # noqa: B023
    buffer = client.put(np.zeros(1 << 22, np.uint8))
    wait_until(
        lambda: (
            buffer.nbytes
            <= server.get_metric("device_memory_bytes")
            < server.get_metric("device_memory_capacity_bytes")
        )
    )


def test_a_compiler_that_runs_out_of_memory_fails_that_request_alone(server, client):
    buffer, processes = client.put(X), server.get_compiler_pids()
    client.compile(modules.make_affine(modules.get_unique_scale()))
    for process in processes:
        wait_until(lambda: resource.prlimit(process, resource.RLIMIT_DATA)[0] == Settings.max_compile_memory)  # noqa: B023
        resource.prlimit(process, resource.RLIMIT_DATA, (1, Settings.max_compile_memory))
    with pytest.raises(thunkd.LimitError, match="max_compile_memory"):
        client.compile(modules.make_affine() + " " * 50_000_000)
    for process in filter(is_running, processes):
        resource.prlimit(process, resource.RLIMIT_DATA, (Settings.max_compile_memory,) * 2)
    assert client.compile(modules.make_affine(modules.get_unique_scale())).stats.cache == "miss"
    assert buffer.numpy().tolist() == X.tolist()
