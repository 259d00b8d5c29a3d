import threading

import numpy as np
import pytest

from tests.runtime import copy_handler
from tests.runtime.builder import get_subslice, make_counted_loop, make_kernel, make_sequence
from thunkd.errors import CancelledError
from thunkd_server.executable.thunks import ConditionalThunk, CopyThunk, MemsetThunk, WhileThunk
from thunkd_server.runtime.cuda import command_executor, graph_cache


def make_while_less(build, counter, limit, *body):
    predicate, one = build.add_temp(1), build.add_constant([1])
    condition = make_sequence(make_kernel("less", counter, limit, predicate))
    return WhileThunk(condition, predicate, make_sequence(*body, make_kernel("add", counter, one, counter)))


def make_nested_control_flow(build, make_copy=CopyThunk):
    """Returns thunks that nest every kind of control flow. `get_nested_result` computes their expected result."""
    limit, case, out = build.add_argument([3]), build.add_argument([1]), build.add_output(1)
    counter, is_first, copy = build.add_temp(4), build.add_temp(1), build.add_temp(4)
    one, two = build.add_constant([1]), build.add_constant([2])
    increment, double = make_kernel("add", out, one, out), make_kernel("multiply", out, two, out)
    branches = (make_sequence(), make_sequence(make_counted_loop(260, increment)), make_sequence(double))
    body = [
        make_kernel("less", counter, one, is_first),
        ConditionalThunk(is_first, (make_sequence(ConditionalThunk(case, branches)), make_sequence(double))),
        make_copy(out, copy),
        make_kernel("add", copy, one, out),
    ]
    return [MemsetThunk(out, 5), MemsetThunk(counter), make_while_less(build, counter, limit, *body)]


def get_nested_result(limit, case):
    value = 5
    for step in range(limit):
        value = ({0: value, 1: value + 260}.get(case, 2 * value) if step == 0 else 2 * value) + 1
    return value


def run_nested(loaded, limit, case):
    return loaded.run([np.int32([limit]), np.int32([case])])[0].item()


def test_copies_and_memsets(build, load, graph):
    x, out = build.add_argument([1, 2]), build.add_output(6)
    loaded = load(
        MemsetThunk(out, 0x01020304),
        CopyThunk(x, get_subslice(out, 4, 8)),
        MemsetThunk(get_subslice(out, 13, 3), 0x7F7F7F7F),
        MemsetThunk(get_subslice(out, 20, 4)),
        CopyThunk(get_subslice(x, 0, 0), get_subslice(out, 0, 0)),
        graph=graph,
    )
    for _ in range(2):
        assert loaded.run()[0].tolist() == [0x01020304, 1, 2, 0x7F7F7F04, 0x01020304, 0]


def test_nested_control_flow(build, load, graph):
    loaded = load(*make_nested_control_flow(build), graph=graph)
    for limit, case in [(3, 1), (0, 1), (2, 0), (1, 2), (1, 3), (1, -1)]:
        assert run_nested(loaded, limit, case) == get_nested_result(limit, case)


@pytest.mark.parametrize(("outer", "inner"), [(0, 5), (1, 1), (3, 4), (1, 257), (2, 290), (130, 2)])
def test_counted_loops(build, load, graph, outer, inner):
    out, one = build.add_output(1), build.add_constant([1])
    loaded = load(
        MemsetThunk(out),
        make_counted_loop(outer, make_counted_loop(inner, make_kernel("add", out, one, out))),
        graph=graph,
    )
    assert loaded.run()[0] == outer * inner


def test_a_warm_run_is_one_launch_and_no_wait(gpu, build, load, calls, monkeypatch):
    copy_handler.register_handler(monkeypatch)
    loaded = load(*make_nested_control_flow(build, copy_handler.make_copy_call))
    arguments = loaded.arguments([np.int32([2]), np.int32([0])])
    gpu.free(*loaded.program.launch(arguments))
    calls.clear()
    results = loaded.program.launch(arguments)
    assert calls == {"cuCtxSetCurrent": 1, "cuGraphLaunch": 1}
    assert loaded.fetch(results)[0] == get_nested_result(2, 0)


def test_new_addresses_update_only_their_nodes(gpu, build, load, calls):
    x, y, first, second = build.add_argument([1]), build.add_argument([2]), build.add_output(1), build.add_output(1)
    loaded = load(
        make_kernel("add", x, x, first), make_kernel("add", y, y, second), make_kernel("add", first, second, second)
    )
    arguments, (other,) = loaded.arguments(), loaded.arguments([np.int32([20])])
    for result in loaded.program.launch(arguments):
        gpu.free(result)
    calls.clear()
    results = loaded.program.launch([arguments[0], other])
    assert calls == {"cuCtxSetCurrent": 1, "cuGraphExecKernelNodeSetParams": 1, "cuGraphLaunch": 1}
    assert [result.item() for result in loaded.fetch(results)] == [2, 42]


def test_new_addresses_never_rebuild(build, load, calls, monkeypatch):
    copy_handler.register_handler(monkeypatch)
    loaded = load(*make_nested_control_flow(build, copy_handler.make_copy_call))
    for limit in range(6):
        assert run_nested(loaded, limit, 2) == get_nested_result(limit, 2)
    assert calls["cuGraphInstantiate"] == 1


def test_alternating_addresses_stop_needing_graph_updates(gpu, build, load, calls):
    x, out = build.add_argument([1]), build.add_output(1)
    loaded = load(CopyThunk(x, out), make_kernel("add", out, out, out))
    state = loaded.arguments()
    for step in range(20):
        if step == 12:
            calls.clear()
        previous, state = state, loaded.program.launch(state)
        gpu.free(*previous)
    assert calls == {"cuCtxSetCurrent": 8, "cuGraphLaunch": 8}
    assert loaded.fetch(state)[0] == 2**20


def test_a_failed_graph_update_rebuilds(build, load, refuse):
    x, out = build.add_argument([4]), build.add_output(1)
    loaded = load(CopyThunk(x, out), make_kernel("add", out, out, out))
    refuse("cuGraphExecMemcpyNodeSetParams", "INVALID_VALUE")
    assert [loaded.run([np.int32([value])])[0].item() for value in (1, 2, 3)] == [2, 4, 6]


def test_independent_thunks_have_no_path_between_them(build, load, calls):
    x, scratch, out = build.add_argument([3]), build.add_temp(8), build.add_output(1)
    left, right = get_subslice(scratch, 0, 4), get_subslice(scratch, 4, 4)
    loaded = load(
        make_kernel("add", x, x, left),
        make_kernel("multiply", x, x, right),
        make_kernel("add", left, x, left),
        make_kernel("add", right, right, right),
        make_kernel("add", left, right, out),
        make_kernel("add", out, left, out),
    )
    assert loaded.run()[0] == 36
    added = [(arguments[1], returned[1]) for name, arguments, returned in calls.log if name == "cuGraphAddKernelNode"]
    node_indices = {int(node): index for index, (_, node) in enumerate(added)}
    assert [sorted(node_indices[int(node)] for node in dependencies) for dependencies, _ in added] == [
        [],
        [],
        [0],
        [1],
        [2, 3],
        [4],
    ]


def test_live_nodes_are_bounded(build, load, calls, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_LIVE_NODES", 10)
    out, one = build.add_output(1), build.add_constant([1])
    programs = [
        load(MemsetThunk(out, start), make_counted_loop(3, make_kernel("add", out, one, out))) for start in range(4)
    ]
    for _ in range(2):
        for start, loaded in enumerate(programs):
            assert loaded.run()[0] == start + 3
            assert calls["cuGraphInstantiate"] - calls["cuGraphExecDestroy"] <= 2


def test_a_huge_program_is_several_graphs(build, load, calls, monkeypatch):
    monkeypatch.setattr(command_executor, "MAX_NODES_PER_GRAPH", 8)
    out, one = build.add_output(1), build.add_constant([1])
    assert load(MemsetThunk(out), make_counted_loop(20, make_kernel("add", out, one, out))).run()[0] == 20
    assert calls["cuGraphLaunch"] == 3


@pytest.mark.parametrize("behavior", ["undeclared", "waits", "allocates"])
def test_a_call_that_cannot_be_captured_runs_on_the_stream(build, load, calls, monkeypatch, behavior):
    copy_handler.register_handler(monkeypatch, behavior)
    loaded = load(*make_nested_control_flow(build, copy_handler.make_copy_call))
    assert run_nested(loaded, 2, 2) == get_nested_result(2, 2)
    calls.clear()
    assert run_nested(loaded, 3, 0) == get_nested_result(3, 0)
    assert (calls["cuMemcpyDtoDAsync"], calls["cuStreamBeginCapture"]) == (3, 0)
    assert calls["cuGraphLaunch"] > 0  # the thunks around the call still run in graphs


def test_a_call_that_records_nothing(build, load, calls, monkeypatch):
    copy_handler.register_handler(monkeypatch, "idle")
    x, out = build.add_argument([4]), build.add_output(1)
    loaded = load(CopyThunk(x, out), copy_handler.make_copy_call(x, out))
    assert loaded.run()[0] == loaded.run()[0] == 4
    assert calls["cuGraphLaunch"] == 2


def test_a_graph_that_fails_to_instantiate_runs_on_the_stream(build, load, refuse, caplog):
    refuse("cuGraphInstantiate", "NOT_SUPPORTED")
    loaded = load(*make_nested_control_flow(build))
    assert run_nested(loaded, 2, 2) == run_nested(loaded, 2, 2) == get_nested_result(2, 2)
    assert len(caplog.records) == 1


@pytest.mark.parametrize("counted", [True, False])
def test_cancel_stops_a_loop_and_preserves_other_arrays(gpu, build, load, graph, counted):
    x, out, one = build.add_argument([7]), build.add_output(1), build.add_constant([1])
    step = make_kernel("add", out, one, out)
    infinite_loop = (
        make_counted_loop(10**12, step)
        if counted
        else WhileThunk(make_sequence(), get_subslice(one, 0, 1), make_sequence(step))
    )
    long_running, short_running = load(MemsetThunk(out), infinite_loop, graph=graph), load(CopyThunk(x, out))
    arguments = long_running.arguments()
    threading.Timer(0.05, gpu.cancel).start()
    unfinished = long_running.program.launch(arguments)
    derived, unrelated = short_running.program.launch(unfinished), short_running.program.launch(arguments)
    with pytest.raises(CancelledError):
        gpu.synchronize()
    gpu.resume()
    for results in (unfinished, derived):
        with pytest.raises(CancelledError):
            short_running.fetch(results)
        gpu.free(*results)
    assert short_running.fetch(unrelated)[0] == 7
    assert load(MemsetThunk(out), make_counted_loop(300, step), graph=graph).run()[0] == 300


def test_cancel_calls_no_cuda_and_does_not_affect_runs_without_loops(gpu, build, load, calls):
    loaded = load(CopyThunk(build.add_argument([7]), build.add_output(1)))
    calls.clear()
    gpu.cancel()
    assert not calls
    assert loaded.run()[0] == 7
