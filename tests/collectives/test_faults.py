"""Multi-device runs with concurrent clients, deadlines and killed workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import thunkd
from tests.collectives.modules import make_all_reduce_loop, make_replicated
from tests.service.servers import wait_until

INFINITE_TRIP_COUNT = 1e30  # subtracting 1 does not change it in f32
ONES = np.ones((2, 4), np.float32)


def make_trip_counts(*counts):
    return np.float32(counts)


def test_clients_on_overlapping_devices_never_deadlock(server, devices):
    a, b, c = devices(3).split(",")

    def run_client(names, value):
        with server.connect() as client:
            executable = client.compile(make_all_reduce_loop(len(names)), device=",".join(names))
            results = [executable.launch(make_trip_counts(*[value] * len(names)), timeout=60)[0] for _ in range(12)]
            return {result.numpy()[0] / len(names) for result in results}

    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(run_client, [(a, b), (b, a), (b, c), (c, a, b)], [1, 2, 3, 4])
        assert list(totals) == [{1}, {3}, {6}, {10}]


@pytest.mark.parametrize(
    "counts", [(INFINITE_TRIP_COUNT, INFINITE_TRIP_COUNT), (3, 1)], ids=["endless", "one device leaves early"]
)
def test_a_deadline_stops_the_run_on_every_device(server, client, devices, counts):
    executable, restarts = (
        client.compile(make_all_reduce_loop(2), device=devices(2)),
        server.get_metric("worker_restarts_total"),
    )
    buffer = executable.put(0, make_trip_counts(2, 2))
    (stopped,) = executable.launch(make_trip_counts(*counts), timeout=0.3)
    with pytest.raises(thunkd.DeadlineExceededError):
        stopped.wait()
    assert executable(buffer)[0].tolist() == [6, 6]
    assert server.get_metric("worker_restarts_total") == restarts


def test_a_client_that_cancels_or_disconnects_frees_the_devices(server, client, devices):
    executable = client.compile(make_all_reduce_loop(2), device=devices(2))
    (infinite_result,) = executable.launch(make_trip_counts(INFINITE_TRIP_COUNT, INFINITE_TRIP_COUNT))
    with pytest.raises(thunkd.DeadlineExceededError):
        infinite_result.wait(0.2)
    infinite_result.cancel()
    with pytest.raises(thunkd.CancelledError):
        infinite_result.wait()
    with server.connect() as other, pytest.raises(thunkd.DeadlineExceededError):
        other.compile(make_all_reduce_loop(2), device=devices(2)).launch(make_trip_counts(INFINITE_TRIP_COUNT, 1))[
            0
        ].wait(0.2)
    assert executable(make_trip_counts(1, 1), timeout=60)[0].tolist() == [2, 2]


def test_a_worker_that_dies_in_a_collective_stops_its_peer(server, client, devices):
    healthy_device, failing_device = devices(2).split(",")
    executable, worker = (
        client.compile(make_all_reduce_loop(2), device=devices(2)),
        server.get_worker_pid(healthy_device),
    )
    unrelated_buffer = client.put(ONES, device=healthy_device)
    executable(make_trip_counts(1, 1))
    (infinite_result,) = executable.launch(make_trip_counts(INFINITE_TRIP_COUNT, INFINITE_TRIP_COUNT))
    with pytest.raises(thunkd.DeadlineExceededError):
        infinite_result.wait(0.2)
    os.kill(server.get_worker_pid(failing_device), signal.SIGKILL)
    with pytest.raises(thunkd.DeviceLostError, match=f"{failing_device} was restarted"):
        infinite_result.wait()
    assert executable(make_trip_counts(2, 2))[0].tolist() == [6, 6]
    assert server.get_worker_pid(healthy_device) == worker
    np.testing.assert_array_equal(unrelated_buffer.numpy(), ONES)


@pytest.mark.parametrize("operand", ["x", "f32[4] abs(x)"], ids=["on a stream", "during a capture"])
def test_a_failure_on_one_gpu_is_reported_and_the_communicator_built_again(server, client, operand):
    body = f"x = f32[4] parameter(0)\nROOT y = f32[4] all-reduce({operand}), to_apply=add"
    executable = client.compile(make_replicated(body, 2), device="cuda:2,cuda:3")
    (retained_buffer,) = executable.launch(ONES)  # so that the next run has other addresses, and is captured anew
    retained_buffer.wait()
    server.simulator.reset_counters()
    server.simulator.fail_call("ncclAllReduce", 3, device=3)
    with pytest.raises(thunkd.ExecutionError, match="NCCL failed"):
        executable(ONES)
    np.testing.assert_array_equal(executable(ONES)[0], 2 * ONES)
    wait_until(lambda: server.simulator.counters().calls["ncclCommAbort"] == 2)
    assert server.simulator.counters().calls["ncclCommInitRankConfig"] == 2


def test_mismatched_collectives_on_host_devices_raise_an_error(client):
    branches = """
    sum { x = f32[4] parameter(0)  ROOT y = f32[4] all-reduce(x), to_apply=add }
    swap { x = f32[4] parameter(0)  ROOT y = f32[4] all-to-all(x), dimensions={0} }"""
    body = """x = f32[4] parameter(0)  first = pred[] compare(u32[] replica-id(), u32[] constant(0)), direction=EQ
    ROOT y = f32[4] conditional(first, x, x), true_computation=sum, false_computation=swap"""
    with pytest.raises(thunkd.ExecutionError, match="different collectives"):
        client.compile(make_replicated(body, 2, computations=branches), target="host")(ONES)
