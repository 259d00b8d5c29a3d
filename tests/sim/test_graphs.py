"""The driver's rules for graphs, conditional nodes, updates and capture."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.harness import (
    Buffer,
    CudaError,
    KernelArguments,
    assert_cuda_error,
    build_kernel,
    capture_graph,
    cuda,
    driver,
    launch_kernel,
    simulator,
    upload_array,
)
from tests.sim.memory import view_host_bytes

IF, WHILE, SWITCH = (driver.CUgraphConditionalNodeType(kind) for kind in range(3))
GLOBAL, THREAD_LOCAL, RELAXED = (driver.CUstreamCaptureMode(mode) for mode in range(3))
SET_CONDITIONAL = ".extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);"


def make_kernel_params(function, *values):
    params = driver.CUDA_KERNEL_NODE_PARAMS()
    params.func = function
    params.gridDimX = params.gridDimY = params.gridDimZ = params.blockDimX = params.blockDimY = params.blockDimZ = 1
    arguments = KernelArguments(values)
    params.kernelParams = arguments.address
    return params, arguments


def add_kernel(graph, dependencies, function, *values):
    params, _alive = make_kernel_params(function, *values)
    return cuda.GraphAddKernelNode(graph, dependencies, len(dependencies), params)


def build_append_kernel():
    """Appends the digit `b` to the number at `a`."""
    return build_kernel(
        "ld.global.b32 %r1, [%a]; cvt.u32.u64 %r2, %b; mad.lo.s32 %r1, %r1, 10, %r2; st.global.b32 [%a], %r1;"
    )


def add_append_node(graph, dependencies, accumulator, digit):
    return add_kernel(graph, dependencies, build_append_kernel(), accumulator, np.uint64(digit))


def add_set_conditional(graph, dependencies, handle, source, compute=""):
    body = f"""ld.global.b32 %r1, [%b]; {compute}
        {{ .param .b64 h; .param .b32 v; st.param.b64 [h], %a; st.param.b32 [v], %r1;
           call.uni cudaGraphSetConditional, (h, v); }}"""
    return add_kernel(
        graph, dependencies, build_kernel(body, declarations=SET_CONDITIONAL), np.uint64(int(handle)), source
    )


def create_handle(graph, default=None):
    return cuda.GraphConditionalHandleCreate(graph, cuda.CtxGetCurrent(), default or 0, default is not None)


def add_conditional(graph, dependencies, handle, kind, size=1):
    params = driver.CUgraphNodeParams()
    params.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    conditional = params.conditional
    conditional.handle, conditional.type, conditional.size, conditional.ctx = handle, kind, size, cuda.CtxGetCurrent()
    cuda.GraphAddNode(graph, dependencies, None, len(dependencies), params)
    return [driver.CUgraph(int(conditional.phGraph_out[index])) for index in range(size)]


@pytest.fixture
def graph():
    return cuda.GraphCreate(0)


@pytest.fixture
def number():
    return upload_array(np.zeros(1, np.int32))


def run_graph(executable, accumulator):
    cuda.MemsetD32(accumulator.address, 0, 1)
    cuda.GraphLaunch(executable, 0)
    return int(accumulator.get()[0])


def test_nodes_run_in_any_order_that_the_edges_allow(graph, number):
    first = add_append_node(graph, [], number, 1)
    add_append_node(
        graph, [add_append_node(graph, [first], number, 2), add_append_node(graph, [first], number, 3)], number, 4
    )
    initial_node_count = simulator.live_nodes
    executable = cuda.GraphInstantiate(graph, 0)
    assert {run_graph(executable, number) for _ in range(30)} == {1234, 1324}
    one, two, three, four = simulator.last_launched_graph.nodes
    assert four.depends_on(one) and not two.depends_on(three) and not three.depends_on(two)
    counters = simulator.counters
    assert (counters.graph_launches, counters.kernels, counters.instantiations, counters.host_waits) == (30, 120, 1, 30)
    assert simulator.live_nodes == initial_node_count + 4
    cuda.GraphExecDestroy(executable)
    assert simulator.live_nodes == initial_node_count


@pytest.mark.parametrize(
    ("kind", "size", "value", "expected"),
    [(IF, 1, 5, 1), (IF, 1, 0, 0), (IF, 2, 0, 2), (SWITCH, 3, 2, 3), (SWITCH, 3, 3, 0)],
)
def test_branches(graph, number, kind, size, value, expected):
    handle = create_handle(graph)
    setter = add_set_conditional(graph, [], handle, upload_array(np.int32(value)))
    for index, body in enumerate(add_conditional(graph, [setter], handle, kind, size)):
        add_append_node(body, [], number, index + 1)
    assert run_graph(cuda.GraphInstantiate(graph, 0), number) == expected


def add_loop(graph, accumulator, limit):
    handle = create_handle(graph, default=1)
    (body,) = add_conditional(graph, [], handle, WHILE)
    step = add_append_node(body, [], accumulator, 7)
    add_set_conditional(body, [step], handle, accumulator, f"set.lt.u32.u32 %r1, %r1, {limit};")
    return step


def test_a_default_is_assigned_once_for_each_launch_not_for_each_entry(graph, number):
    outer = create_handle(graph, default=1)
    (body,) = add_conditional(graph, [], outer, WHILE)
    add_loop(body, number, 100)
    loop_counter = upload_array(np.int32(4))
    add_set_conditional(
        body, [], outer, loop_counter, "sub.s32 %r1, %r1, 1; and.b32 %r1, %r1, 1; st.global.b32 [%b], %r1;"
    )
    executable = cuda.GraphInstantiate(graph, 0)
    assert [run_graph(executable, number) for _ in range(2)] == [777, 777]


def test_an_endless_loop_sees_a_flag_that_another_thread_sets(graph):
    address = int(cuda.MemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP))
    keep_going = view_host_bytes(address, 4).view(np.int32)
    keep_going[0] = 1
    handle = create_handle(graph, default=1)
    add_set_conditional(*add_conditional(graph, [], handle, WHILE), [], handle, np.uint64(address))

    def cancel():
        while simulator.counters.kernels < 20:
            time.sleep(0.001)
        keep_going[0] = 0

    threading.Thread(target=cancel, daemon=True).start()
    cuda.GraphLaunch(cuda.GraphInstantiate(graph, 0), 0)
    cuda.CtxSynchronize()
    assert simulator.counters.kernels >= 20


def test_a_handle_without_a_default_is_uninitialized(graph, number):
    add_append_node(*add_conditional(graph, [], create_handle(graph), IF), [], number, 1)
    with pytest.raises(CudaError, match="no kernel has set"):
        run_graph(cuda.GraphInstantiate(graph, 0), number)


def test_a_handle_needs_exactly_one_node(graph):
    handle = create_handle(graph, 0)
    with assert_cuda_error(1):
        cuda.GraphInstantiate(graph, 0)
    add_conditional(graph, [], handle, IF)
    with assert_cuda_error(1):
        add_conditional(graph, [], handle, IF)


def test_a_graph_with_a_conditional_cannot_be_copied(graph, number):
    add_loop(graph, number, 100)
    cuda.GraphInstantiate(graph, 0)
    with assert_cuda_error(801):
        cuda.GraphInstantiate(graph, 0)
    with assert_cuda_error(801):
        cuda.GraphClone(graph)
    with assert_cuda_error(801):
        cuda.GraphAddChildGraphNode(cuda.GraphCreate(0), [], 0, graph)


def test_older_drivers_have_fewer_conditionals(graph):
    with simulator.configured(driver_version=12020), assert_cuda_error(801):
        create_handle(graph)
    with simulator.configured(driver_version=12040):
        handle = create_handle(graph, 0)
        for kind in (IF, SWITCH):
            with assert_cuda_error(801):
                add_conditional(graph, [], handle, kind, 2)
        add_conditional(graph, [], handle, IF)
        with pytest.raises(CudaError, match="an empty body"):
            cuda.GraphInstantiate(graph, 0)


def test_forbidden_nodes_in_a_conditional_body(stream, number):
    pageable = np.zeros(1, np.int32)
    for reason, enqueue in {
        "alloc node": lambda: cuda.MemAllocAsync(16, stream),
        "pinned memory": lambda: cuda.MemcpyHtoDAsync(number.address, pageable.ctypes.data, 4, stream),
    }.items():
        graph = cuda.GraphCreate(0)
        (body,) = add_conditional(graph, [], create_handle(graph, 1), IF)
        cuda.StreamBeginCaptureToGraph(stream, body, None, None, 0, THREAD_LOCAL)
        enqueue()
        cuda.StreamEndCapture(stream)
        with pytest.raises(CudaError, match=reason):
            cuda.GraphInstantiate(graph, 0)


def test_an_empty_child_crashes_instantiation(graph):
    cuda.GraphAddChildGraphNode(graph, [], 0, cuda.GraphCreate(0))
    with pytest.raises(CudaError, match="crash"):
        cuda.GraphInstantiate(graph, 0)


def test_an_update_reaches_bodies_and_only_later_launches(graph, number):
    step = add_loop(graph, number, 0)
    executable = cuda.GraphInstantiate(graph, 0)
    cuda.GraphLaunch(executable, 0)
    params, _alive = make_kernel_params(build_append_kernel(), number, np.uint64(2))
    cuda.GraphExecKernelNodeSetParams(executable, step, params)
    cuda.GraphLaunch(executable, 0)
    assert (number.get(), simulator.counters.node_updates) == (72, 1)
    cuda.GraphDestroy(graph)
    with assert_cuda_error(1):
        cuda.GraphExecKernelNodeSetParams(executable, step, params)


def test_updates_need_the_same_topology(graph, stream, number):
    function = build_append_kernel()

    def capture_digits(*values):
        return capture_graph(
            stream, lambda: [launch_kernel(function, 1, 1, number, np.uint64(v), stream=stream) for v in values]
        )

    child = cuda.GraphAddChildGraphNode(graph, [], 0, capture_digits(1, 2))
    executable = cuda.GraphInstantiate(graph, 0)
    cuda.GraphExecChildGraphNodeSetParams(executable, child, capture_digits(3, 4))
    with assert_cuda_error(1):
        cuda.GraphExecChildGraphNodeSetParams(executable, child, capture_digits(5))
    assert run_graph(executable, number) == 34

    executable = cuda.GraphInstantiate(capture_digits(1, 2), 0)
    cuda.GraphExecUpdate(executable, capture_digits(5, 6))
    with assert_cuda_error(910):
        cuda.GraphExecUpdate(executable, capture_digits(7))
    assert run_graph(executable, number) == 56


def test_an_update_keeps_the_kind_of_memory(stream, number):
    other, host = Buffer(1, np.int32), cuda.MemHostAlloc(4, 0)
    executable = cuda.GraphInstantiate(
        capture_graph(stream, lambda: cuda.MemcpyAsync(other.address, number.address, 4, stream)), 0
    )
    with assert_cuda_error(910):
        cuda.GraphExecUpdate(
            executable, capture_graph(stream, lambda: cuda.MemcpyAsync(int(host), number.address, 4, stream))
        )


INVALIDATING_CALLS = {
    "wait": lambda stream: driver.cuStreamSynchronize(stream),
    "query": lambda stream: driver.cuStreamQuery(stream),
    "device wait": lambda stream: driver.cuCtxSynchronize(),
    "allocation": lambda stream: driver.cuMemAlloc(16),
    "legacy stream": lambda stream: driver.cuStreamSynchronize(0),
}


@pytest.mark.parametrize("name", INVALIDATING_CALLS)
def test_calls_that_invalidate_a_capture(name):
    stream = cuda.StreamCreate(0)
    with assert_cuda_error(901):
        capture_graph(stream, lambda: INVALIDATING_CALLS[name](stream))
    cuda.StreamDestroy(stream)


def test_a_relaxed_capture_allows_allocation(stream):
    graph = capture_graph(stream, lambda: cuda.MemsetD8Async(cuda.MemAlloc(16), 0, 16, stream), RELAXED)
    assert cuda.GraphGetNodes(graph)[1] == 1
    assert simulator.counters.direct_launches == 0


@pytest.mark.parametrize("joins", [True, False])
def test_a_forked_capture_must_be_joined(stream, number, joins):
    side_stream, event = cuda.StreamCreate(1), cuda.EventCreate(0)

    def fork():
        cuda.EventRecord(event, stream)
        cuda.StreamWaitEvent(side_stream, event, 0)
        cuda.MemsetD32Async(number.address, 9, 1, side_stream)
        cuda.EventRecord(event, side_stream)
        if joins:
            cuda.StreamWaitEvent(stream, event, 0)

    if joins:
        assert_array_equal(run_graph(cuda.GraphInstantiate(capture_graph(stream, fork), 0), number), 9)
    else:
        with assert_cuda_error(904):
            capture_graph(stream, fork)
