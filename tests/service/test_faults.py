"""Fault injection on a server with two simulated GPUs and default settings."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import Server, wait_until

X = np.arange(4, dtype=np.float32)
MEBIBYTE = 1 << 20
GPU_BYTES = 64 * MEBIBYTE
both_targets = pytest.mark.parametrize("device_name", ["cuda:0", "host:0"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gpus"), gpus=2, gpu_bytes=GPU_BYTES) as server:
        yield server


@pytest.fixture
def other_client(server):
    """Another client's buffers, by device name. Those that the test leaves in the dict must be intact afterwards."""
    with server.connect() as client:
        buffers = {device.name: client.put(X, device=device.name) for device in client.devices()}
        yield buffers
        assert all(buffer.numpy().tolist() == X.tolist() for buffer in buffers.values())


def test_every_device_is_served_and_a_client_picks_one(client):
    devices = client.devices()
    assert [(d.name, d.target) for d in devices] == [("cuda:0", "sm_90"), ("cuda:1", "sm_90"), ("host:0", "host")]
    assert client.put(X).device == "cuda:0"
    for device in devices:
        executable = client.compile(modules.make_affine(2), device=device.name)
        (result,) = executable.launch(client.put(X, device=device.name), X)
        assert (result.device, result.numpy().tolist()) == (device.name, (3 * X).tolist())
    assert client.compile(modules.make_affine(2))(client.put(X, device="cuda:0"), X)[0].tolist() == (3 * X).tolist()
    assert client.compile(modules.make_affine(2), target="host").launch(X, X)[0].device == "host:0"
    with pytest.raises(thunkd.InvalidArgumentError, match="argument 0 is a buffer of cuda:1"):
        client.compile(modules.make_affine(2))(client.put(X, device="cuda:1"), X)


def test_a_buffer_of_another_client_is_rejected(client, other_client):
    with pytest.raises(thunkd.InvalidArgumentError, match="another client"):
        client.compile(modules.make_affine(2))(other_client["cuda:0"], X)


def test_a_cuda_fault_invalidates_only_that_devices_buffers(server, client, other_client):
    executable, retained_buffer = client.compile(modules.make_affine(2)), client.put(X)
    other_executable = client.compile(modules.make_affine(2), device="cuda:1")
    restarts = server.get_metric("worker_restarts_total", worker="cuda:0")
    server.simulator.fault_kernel(device=0)
    with pytest.raises(thunkd.DeviceLostError, match="ILLEGAL_ADDRESS"):
        executable(X, X)
    assert not server.is_ready()
    assert not server.is_healthy()
    assert other_executable(X, X)[0].tolist() == (3 * X).tolist()

    assert executable(X, X)[0].tolist() == (3 * X).tolist()
    wait_until(server.is_healthy)
    assert server.is_ready()
    for action in (retained_buffer.numpy, lambda: executable(retained_buffer, X), other_client.pop("cuda:0").numpy):
        with pytest.raises(thunkd.DeviceLostError, match="lost"):
            action()
    assert server.get_metric("worker_restarts_total", worker="cuda:0") == restarts + 1


def test_a_killed_worker_fails_the_work_in_flight(server, client, other_client):
    loop = client.compile(modules.LOOP, device="host:0")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(loop, 1, -1)
        wait_until(lambda: server.get_metric("queue_depth", queue="host:0"))
        os.kill(server.get_worker_pid("host:0"), signal.SIGKILL)
        with pytest.raises(thunkd.DeviceLostError, match="SIGKILL"):
            running.result()
    del other_client["host:0"]
    assert loop(1, 5)[0] == modules.get_loop_result(1, 5)


@both_targets
@pytest.mark.parametrize(
    ("module", "arguments"), [(modules.LOOP, (1, -1)), (modules.COUNTED_LOOP, (1,))], ids=["endless", "counted"]
)
def test_deadlines_and_cancellation_stop_a_loop(server, client, other_client, device_name, module, arguments):
    loop, worker = client.compile(module, device=device_name), server.get_worker_pid(device_name)
    with pytest.raises(thunkd.DeadlineExceededError):
        loop(*arguments, timeout=0.3)
    with pytest.raises(thunkd.DeadlineExceededError, match=r"timeout of 0\.2 s"):
        loop.launch(*arguments, timeout=0.2)[0].wait()
    (result,) = loop.launch(*arguments)
    with pytest.raises(thunkd.DeadlineExceededError):
        result.wait(timeout=0.2)
    result.cancel()
    with pytest.raises(thunkd.CancelledError, match="cancelled"):
        result.numpy()
    assert client.compile(modules.LOOP, device=device_name)(1, 5)[0] == modules.get_loop_result(1, 5)
    assert server.get_worker_pid(device_name) == worker


@both_targets
def test_a_killed_clients_run_stops_and_its_handles_are_freed(server, client, device_name):
    wait_until(lambda: server.get_metric("handles") == 0)
    script = f"""
import thunkd
from tests.service.modules import LOOP
client = thunkd.connect({server.address!r})
held = client.put(1, device={device_name!r})
client.compile(LOOP, device={device_name!r})(1, -1)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as client_process:
        wait_until(lambda: server.get_metric("handles") == 2 and server.get_metric("queue_depth", queue=device_name))
        client_process.kill()
    wait_until(lambda: server.get_metric("handles") == 0)
    assert client.put(X, device=device_name, timeout=60).numpy().tolist() == X.tolist()


def test_only_a_kernel_that_exceeds_cancel_grace_causes_a_restart(server, client, other_client):
    executable, worker = client.compile(modules.make_affine(2)), server.get_worker_pid("cuda:0")
    server.simulator.hang_kernel(seconds=0.6, device=0)
    with pytest.raises(thunkd.DeadlineExceededError):
        executable(X, X, timeout=0.2)
    assert executable(X, X)[0].tolist() == (3 * X).tolist()
    assert server.get_worker_pid("cuda:0") == worker

    server.simulator.hang_kernel(device=0)
    with pytest.raises(thunkd.DeviceLostError, match="cancel_grace"):
        executable.launch(X, X, timeout=0.2)[0].wait()
    del other_client["cuda:0"]
    assert executable(X, X)[0].tolist() == (3 * X).tolist()


def test_a_failed_launch_propagates_its_error(client, other_client):
    loop, double = client.compile(modules.LOOP), client.compile(modules.make_identity("u32[]", "u32[]"))
    (failed,) = loop.launch(1, -1, timeout=0.1)
    dependent = double.launch(double.launch(failed, 2)[1], 3)
    independent = double.launch(4, 5)
    for buffer in dependent:
        with pytest.raises(thunkd.DeadlineExceededError):
            buffer.numpy()
    assert [buffer.numpy() for buffer in independent] == [4, 5]


def test_out_of_memory_is_typed_and_gives_the_sizes(server, client, other_client):
    with pytest.raises(thunkd.OutOfMemoryError, match=f"{100 * MEBIBYTE} bytes.*{GPU_BYTES}"):
        client.compile(modules.make_fill(25 * MEBIBYTE))(1)
    array_40_mib = np.zeros(40 * MEBIBYTE, np.uint8)
    with server.connect() as other:
        retained_buffer = other.put(array_40_mib)
        with pytest.raises(thunkd.OutOfMemoryError, match=r"41,?943,?040"):
            client.put(array_40_mib)
        with pytest.raises(thunkd.LimitError, match="max_memory_per_client"):
            other.put(array_40_mib[: 20 * MEBIBYTE])
        del retained_buffer


def test_idle_executables_are_evicted_before_memory_runs_out(client):
    def compile_table(value):
        array = np.arange(value, value + 3 * MEBIBYTE, dtype=np.int32)
        return client.compile(jax.jit(lambda i: jnp.asarray(array)[i]).lower(0))

    tables = [compile_table(value) for value in range(3)]
    assert [executable(5)[0] for executable in tables] == [5, 6, 7]
    client.put(np.zeros(45 * MEBIBYTE, np.uint8)).release()
    assert [executable(5)[0] for executable in tables] == [5, 6, 7]


OUT_OF_BOUNDS_MODULE = """HloModule wild
replace {
  old = f32[] parameter(0)
  ROOT new = f32[] parameter(1)
}
ENTRY main {
  x = f32[4] parameter(0)
  i = s32[] parameter(1)
  is = s32[1,1] reshape(i)
  c = f32[1] constant({9})
  sliced = f32[1] dynamic-slice(x, i), dynamic_slice_sizes={1}
  updated = f32[4] dynamic-update-slice(x, c, i)
  gathered = f32[1] gather(x, is), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1,
    slice_sizes={1}, indices_are_sorted=true
  scattered = f32[4] scatter(x, is, c), update_window_dims={}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, indices_are_sorted=true, unique_indices=true, to_apply=replace
  ROOT r = (f32[1], f32[4], f32[1], f32[4]) tuple(sliced, updated, gathered, scattered)
}"""


@both_targets
def test_out_of_bounds_indices_stay_inside_their_buffers(client, other_client, device_name):
    executable = client.compile(OUT_OF_BOUNDS_MODULE, device=device_name)
    assert [r.tolist() for r in executable(X, 2**31 - 1)] == [[3], [0, 1, 2, 9], [3], [0, 1, 2, 3]]
    assert [r.tolist() for r in executable(X, -(2**31))] == [[0], [9, 1, 2, 3], [0], [0, 1, 2, 3]]


@both_targets
def test_no_result_exposes_another_clients_freed_memory(server, client, device_name):
    padding = """HloModule padding
ENTRY main {
  x = u8[3] parameter(0)
  zero = u8[] constant(0)
  ROOT r = u8[1001] pad(x, zero), padding=499_499
}"""
    executable = client.compile(padding, device=device_name)
    with server.connect() as other:
        stale_buffers = [other.put(np.full(size, 0xAB, np.uint8), device=device_name) for size in (3, 1001, 1001, 1024)]
    wait_until(lambda: server.get_metric("handles", kind="buffer") == 0)
    assert len(stale_buffers) == 4
    assert not executable(np.zeros(3, np.uint8))[0].any()
