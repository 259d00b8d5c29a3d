"""Results of collectives, through a server."""

import numpy as np
import pytest

import thunkd
from tests.collectives.modules import make_all_reduce, make_replicated
from tests.support.run import assert_close

PROGRAMS = "each/1 each/2 each/4 groups/4 rows/4 transposed/4 types/2 control/2 layouts/4 loop/4 long-loop/2 pmap/4"


@pytest.mark.parametrize("name", [*PROGRAMS.split(), "training/2", "without-shardy/4"])
def test_results_equal_those_of_jax(client, devices, cases, name):
    case = cases[name]
    executable = client.compile(case["module"], device=devices(case["devices"]))
    assert_close(executable(*case["arguments"]), case["expected"])


@pytest.mark.parametrize("name", ["argument", "constraint", "outside", "between", "partly"])
def test_automatic_partitioning_is_rejected_by_name(client, cases, name):
    with pytest.raises(thunkd.UnsupportedError, match=r"instruction '.+automatic partitioning"):
        client.compile(cases[name]["module"])


def test_start_and_done_forms(client, devices):
    body = """x = f32[2] parameter(0)
    a0 = f32[2] all-reduce-start(x), to_apply=add
    g0 = (f32[2], f32[4]) all-gather-start(x), dimensions={0}
    p0 = (f32[2], f32[2], u32[], u32[]) collective-permute-start(x), source_target_pairs={{0,1},{1,0}}
    s0 = ((f32[2]), f32[1]) reduce-scatter-start(x), dimensions={0}, to_apply=add
    t0 = ((f32[2]), f32[2]) all-to-all-start(x), dimensions={0}
    a = f32[2] all-reduce-done(a0)  g = f32[4] all-gather-done(g0)  p = f32[2] collective-permute-done(p0)
    s = f32[1] reduce-scatter-done(s0)  t = f32[2] all-to-all-done(t0)
    ROOT r = (f32[2], f32[4], f32[2], f32[1], f32[2]) tuple(a, g, p, s, t)"""
    results = client.compile(make_replicated(body, 2), device=devices(2))(np.float32([[1, 2], [10, 20]]))
    expected = [[[11, 22]] * 2, [[1, 2, 10, 20]] * 2, [[10, 20], [1, 2]], [[11], [22]], [[1, 10], [2, 20]]]
    assert [result.tolist() for result in results] == expected


def test_groups_of_replicas_and_of_partitions(client, devices):
    body = """x = f32[1] parameter(0)  replica = u32[] replica-id()  partition = u32[] partition-id()
    replicas = f32[1] all-reduce(x), replica_groups={{0,1}}, to_apply=add
    both = f32[1] all-reduce(x), channel_id=1, replica_groups={{0},{1}}, to_apply=add
    listed = f32[1] all-reduce(x), channel_id=2, replica_groups={{3},{0,1,2}}, use_global_device_ids=true, to_apply=add
    partitions = f32[1] collective-permute(x), channel_id=3, source_target_pairs={{0,1},{1,0}}
    first = f32[1] collective-broadcast(x), replica_groups={{1,0}}
    pair = (f32[1], f32[1]) all-to-all(x, f32[1] negate(x)), replica_groups={{0,1}}
    ROOT r = (u32[], u32[], f32[1], f32[1], f32[1], f32[1], f32[1], (f32[1], f32[1]))
        tuple(replica, partition, replicas, both, listed, partitions, first, pair)"""
    results = client.compile(make_replicated(body, 2, 2), device=devices(4))(np.float32([[1], [2], [4], [8]]))
    assert [result.ravel().tolist() for result in results] == [
        [0, 0, 1, 1],
        [0, 1, 0, 1],
        [5, 10, 5, 10],
        [3, 3, 12, 12],
        [7, 7, 7, 8],
        [2, 1, 8, 4],
        [4, 8, 4, 8],
        [1, 2, -1, -2],
        [4, 8, -4, -8],
    ]


def test_a_maximum_keeps_nan(client, devices):
    module = make_replicated("x = f32[3] parameter(0)\nROOT y = f32[3] all-reduce(x), to_apply=max", 2)
    (result,) = client.compile(module, device=devices(2))(np.float32([[np.nan, 1, 2], [0, np.nan, 3]]))
    np.testing.assert_array_equal(result, [[np.nan, np.nan, 3]] * 2)


def test_arrays_larger_than_a_chunk_and_the_staging_buffer(client, devices):
    size = 1_300_002
    body = f"""x = f32[{size}] parameter(0)  a = f32[{size}] all-reduce(x), to_apply=add
    t = f32[{size}] all-to-all(x), dimensions={{0}}  ROOT r = (f32[{size}], f32[{size}]) tuple(a, t)"""
    x = np.arange(2 * size, dtype=np.float32).reshape(2, size)
    summed, exchanged = client.compile(make_replicated(body, 2), device=devices(2))(x)
    np.testing.assert_array_equal(summed, [x.sum(0)] * 2)
    np.testing.assert_array_equal(exchanged, x.reshape(2, 2, -1).swapaxes(0, 1).reshape(2, size))


def test_runs_whose_addresses_change_on_one_device_only(client, devices):
    """Every GPU must then capture again, or NCCL ranks would launch graphs from different captures."""
    body = "x = f32[4] parameter(0)\nROOT y = f32[4] all-reduce(f32[4] negate(x)), to_apply=add"
    executable = client.compile(make_replicated(body, 2), device=devices(2))
    retained_buffers = []
    for iteration in range(12):
        if iteration % 3 == 0:
            retained_buffers.append(client.put(np.zeros(4, np.float32), device=devices(2).split(",")[iteration % 2]))
        (result,) = executable(np.full((2, 4), iteration, np.float32))
        np.testing.assert_array_equal(result, np.full((2, 4), -2 * iteration))


def test_a_donated_array_is_consumed(client, devices):
    executable = client.compile(make_all_reduce(2, header=", input_output_alias={ {}: (0, {}) }"), device=devices(2))
    first = executable.put(0, np.ones((2, 4), np.float32))
    (second,) = executable.launch(first)
    np.testing.assert_array_equal(executable(second)[0], np.full((2, 4), 4))
    with pytest.raises(thunkd.InvalidArgumentError, match="donated"):
        first.numpy()
