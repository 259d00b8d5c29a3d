"""How the CUDA runtime issues collectives. Each GPU is driven by a thread of this process."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nccl.bindings import nccl

from tests.collectives.modules import make_replicated
from tests.support.run import assert_close, compile_hlo, download_array, get_device, upload_array
from thunkd.errors import CancelledError
from thunkd.sharding import REPLICATED, ProgramSharding
from thunkd_server.executable.stats import compute_stats
from thunkd_server.hlo.loader import load_module
from thunkd_server.runtime.clique import Clique, create_clique_memory
from thunkd_server.runtime.devices import open_device

INDEPENDENT_COLLECTIVES = """x = f32[8] parameter(0)  y = f32[8] parameter(1)
a = f32[8] all-reduce(x), to_apply=add  g = f32[16] all-gather(y), dimensions={0}  s = f32[8] sine(y)
ROOT r = (f32[8], f32[16], f32[8]) tuple(a, g, s)"""


def run_on_clique(
    executable, arguments_by_device, runs=1, before_last_run=lambda: None, after_last_launch=lambda: None
):
    """Runs `executable` `runs` times with one thread per device. Returns each device's results of the last run."""
    size = len(arguments_by_device)
    memory = create_clique_memory(size)

    def run_rank(rank):
        device, clique = open_device(f"cuda:{rank}"), Clique(memory, rank, size)
        try:
            device.set_clique(clique)
            program = device.load(executable)
            arguments = [upload_array(device, array) for array in arguments_by_device[rank]]
            for run in range(runs):
                device.synchronize()
                clique.all_gather_bytes(range(size), b"idle", b"")
                if rank == 0 and run == runs - 1:
                    before_last_run()
                clique.all_gather_bytes(range(size), b"go", b"")
                results = program.launch(arguments)
                clique.all_gather_bytes(range(size), b"launched", b"")
                if rank == 0 and run == runs - 1:
                    after_last_launch()
                clique.all_gather_bytes(range(size), b"wait", b"")
                device.synchronize()
                arrays = [
                    download_array(device, *pair)
                    for pair in zip(results, (p.type for p in executable.results), strict=True)
                ]
                for result in results:
                    device.free(result)
            return arrays
        except BaseException:
            clique.abort()
            raise
        finally:
            clique.close()
            device.close()

    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run_rank, range(size)))
    finally:
        os.close(memory)


@pytest.fixture
def gpus(simulator):
    with simulator.configured(devices=4):
        yield simulator


@pytest.mark.parametrize(("name", "graphs"), [("loop/4", 1), ("long-loop/2", 4)])
def test_the_reduce_scatter_loop_never_waits_or_copies(gpus, cases, name, graphs):
    case, launched = cases[name], []
    executable, count = compile_hlo(case["module"], "sim"), case["devices"]
    shards = [[shard] for shard in np.split(case["arguments"][0], count)]

    def record_state():
        launched.append(dataclasses.replace(gpus.counters))

    results = run_on_clique(
        executable, shards, runs=2, before_last_run=gpus.reset_counters, after_last_launch=record_state
    )
    assert_close([np.concatenate([result for (result,) in results])], case["expected"])
    assert (launched[0].host_waits, launched[0].instantiations, launched[0].node_updates) == (0, 0, 0)
    assert 0 < launched[0].graph_launches <= graphs * count
    assert gpus.counters.copies == 0
    assert gpus.counters.launches == count * compute_stats(executable).launches


def test_in_a_graph_collectives_are_ordered_and_overlap_with_kernels(gpus):
    nodes = {}

    def record_state():
        for node in gpus.last_launched_graph.nodes:
            nodes[node.work.graphs[0].nodes[-1].name if node.work.graphs else "kernel"] = node

    run_on_clique(
        compile_hlo(make_replicated(INDEPENDENT_COLLECTIVES, 2), "sim"),
        [[np.ones((1, 8), np.float32)] * 2] * 2,
        after_last_launch=record_state,
    )
    first, second, kernel = nodes["ncclAllReduce"], nodes["ncclAllGather"], nodes["kernel"]
    assert first.depends_on(second) or second.depends_on(first)
    assert not any(kernel.depends_on(other) or other.depends_on(kernel) for other in (first, second))


def test_without_graphs_collectives_have_a_stream_of_their_own(gpus):
    queues = []

    def record_state():
        for stream in gpus.device(1).streams:
            queues.append([task for task in stream.tasks if task.action and not task.always])

    gpus.fail_call("cuGraphCreate", 801, times=2)
    x = np.ones((1, 8), np.float32)
    results = run_on_clique(
        compile_hlo(make_replicated(INDEPENDENT_COLLECTIVES, 2), "sim"), [[x, x]] * 2, after_last_launch=record_state
    )
    assert_close(results[1], [2 * x, np.ones((1, 16), np.float32), np.sin(x)])
    (kernel,), collectives = sorted(filter(None, queues), key=len)
    assert len(collectives) == 2
    assert all(task.stream is kernel.stream and not task.prerequisites[1:] for task in kernel.prerequisites)


@pytest.mark.parametrize("device", ["sim"])
def test_every_call_of_nccl_on_one_gpu(device):
    """The compiler drops collectives among one device, so this is what exercises NCCL on a machine with one GPU."""
    single_rank_config = {"groups": [[0]], "reduction": "add", "pairs": [[0, 0]]}
    lines, value = ["x = f32[64] parameter(0)"], "x"
    for index, call_target in enumerate(
        ["all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"]
    ):
        settings = json.dumps(json.dumps(single_rank_config))
        lines.append(f'v{index} = f32[64] library-call({value}), routine="{call_target}", settings={settings}')
        value = f"v{index}"
    get_device(device)
    executable = compile_hlo(load_module(make_replicated("\n".join(lines), 1).encode(), internal=True), device)
    x = np.arange(64, dtype=np.float32)
    results = run_on_clique(
        dataclasses.replace(executable, spread=ProgramSharding(1, (REPLICATED,), (REPLICATED,))), [[x]], runs=2
    )
    np.testing.assert_array_equal(results, [[x]])


def run_independent_collectives():
    x = np.ones((1, 8), np.float32)
    return run_on_clique(compile_hlo(make_replicated(INDEPENDENT_COLLECTIVES, 2), "sim"), [[x, x]] * 2)


def test_aborting_communicators_creates_no_context(gpus):
    retain_count = gpus.device(0).retain_count
    gpus.reset_counters()
    run_independent_collectives()
    assert gpus.counters.calls["ncclCommAbort"]
    assert gpus.device(0).retain_count == retain_count


def test_a_cancel_stops_nccl_before_the_capture_ends(gpus, monkeypatch):
    cliques, get_async_error, initialize_clique = [], nccl.comm_get_async_error, Clique.__init__

    def record_clique(clique, *arguments):
        initialize_clique(clique, *arguments)
        cliques.append(clique)

    def abort_during_capture(communicator):
        status = get_async_error(communicator)
        if status == nccl.Result.InProgress and gpus.counters.calls["ncclGroupEnd"] and gpus.captures:
            for clique in cliques:
                clique.abort()
        return status

    monkeypatch.setattr(Clique, "__init__", record_clique)
    monkeypatch.setattr(nccl, "comm_get_async_error", abort_during_capture)
    gpus.reset_counters()
    communicator_count = gpus.live_objects("Communicator")
    for ordinal in range(2):
        gpus.hang_kernel("ncclGroupEnd", device=ordinal)
    with pytest.raises(CancelledError):
        run_independent_collectives()
    assert [gpus.device(ordinal).fault for ordinal in range(2)] == [None, None]
    assert gpus.counters.calls["ncclCommRevoke"]
    assert gpus.live_objects("Communicator") == communicator_count


@pytest.mark.parametrize("interface", [None, "eth1"])
def test_nccl_listens_on_loopback_unless_the_operator_names_an_interface(gpus, monkeypatch, interface):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    monkeypatch.setattr(os, "environ", environment | ({"NCCL_SOCKET_IFNAME": interface} if interface else {}))
    observed, get_version = set(), nccl.get_version

    def record_environment():
        observed.add((os.environ.get("NCCL_SOCKET_IFNAME"), os.environ.get("NCCL_RAS_ENABLE")))
        return get_version()

    monkeypatch.setattr(nccl, "get_version", record_environment)  # the first call into the library
    run_independent_collectives()
    assert observed == {(interface or "lo", "0")}
