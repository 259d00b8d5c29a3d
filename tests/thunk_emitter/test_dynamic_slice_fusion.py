"""Dynamic-slice fusion for GEMMs and custom calls. Every case also runs after a serialization round trip, and at other
addresses.

Each optimization barrier in these programs is rewritten to a custom call that copies its operands to its results. On a
GPU every dot becomes a cuBLASLt GEMM, regardless of size.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda.bindings import driver
from jax import lax

from tests.support.run import assert_executable_matches, compile_hlo, get_thunks, parse_hlo
from tests.support.tracing import make_integer_valued_array, trace_hlo
from thunkd_server.compiler.backends import pipeline
from thunkd_server.compiler.backends.selector import PreferringSelector
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import WhileConfig, WhileForm
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.runtime.cuda import custom_calls as cuda_library
from thunkd_server.runtime.host import custom_calls as host_library

STACK, WEIGHTS, ZEROS = (
    make_integer_valued_array(6, 8, 16),
    make_integer_valued_array(16, 16),
    np.zeros((6, 8, 16), np.float32),
)
copy_custom_call = lax.optimization_barrier


def copy_on_host(operands, results, settings):
    for operand, result in zip(operands, results, strict=True):
        result[...] = operand


class GpuCopyHandler(cuda_library.CustomCallHandler):
    capturable = fills_results = True

    def __init__(self, gpu, thunk):
        self._sizes = [array.buffer.size for array in thunk.results]

    def enqueue(self, stream, operands, results, workspace):
        for operand, result, size in zip(operands, results, self._sizes, strict=True):
            assert driver.cuMemcpyDtoDAsync(result, operand, size, stream) == (driver.CUresult.CUDA_SUCCESS,)


def _exercises_dynamic_slices(candidate):
    return candidate.family == "cublaslt" or candidate.config == WhileConfig(WhileForm.GRAPH)


@pytest.fixture(autouse=True)
def _routines(monkeypatch):
    monkeypatch.setitem(host_library.BUILTIN_CALLS, "copy", copy_on_host)
    monkeypatch.setitem(cuda_library.CUSTOM_CALL_REGISTRY, "copy", GpuCopyHandler)
    monkeypatch.setattr(pipeline, "ConfigSelector", lambda: PreferringSelector(_exercises_dynamic_slices))


def rewrite_to_custom_call(barrier):
    (operand,) = barrier.operands
    operands = operand.operands if operand.opcode == "tuple" else (operand,)
    return create_instruction("library-call", *operands, shape=barrier.shape, routine="copy")


def check_calls(function, *arrays, device):
    module = parse_hlo(trace_hlo(function, *arrays))
    expected = evaluate_module(module, [np.asarray(array) for array in arrays])
    for computation in module.get_computations():
        apply_rules(computation, RuleSet({"opt-barrier": [rewrite_to_custom_call]}))
    executable = compile_hlo(module, device)
    assert_executable_matches(executable, arrays, expected, device, tolerance=0, reload=True)
    return executable


def list_dynamic_slices(executable):
    return [sliced for thunk in get_thunks(executable, "dynamic_slice") for sliced in thunk.windows]


def has_only_scalar_kernels(executable):
    """Returns whether no kernel writes an array. Kernels may still compute scalar offsets."""
    return all(output.size <= 8 for kernel in get_thunks(executable, "kernel") for output in kernel.outputs)


def get_row(stack, index):
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def set_row(stack, value, index):
    return lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)


@pytest.fixture(params=[("host", "routine"), ("sim", "routine"), ("sim", "product")], ids="-".join)
def callee(request):
    return request.param


@pytest.fixture
def device(callee):
    return callee[0]


@pytest.fixture
def call(callee):
    """A function of an 8 x 16 array and the weights."""
    return jnp.matmul if callee[1] == "product" else lambda x, weights: copy_custom_call(x)


def test_static_slices_are_plain_offsets(call, device):
    def program(stack, out, weights):
        return call(stack[2], weights), set_row(out, call(get_row(stack, 99), weights), 4)

    executable = check_calls(program, STACK, ZEROS, WEIGHTS, device=device)
    assert has_only_scalar_kernels(executable)
    assert not list_dynamic_slices(executable)


@pytest.mark.parametrize("at", [np.int32(3), np.int32(77), np.int32(-5), np.uint8(200), np.int8(-3)], ids=repr)
def test_offsets_from_the_device_are_clamped(call, callee, device, at):
    def program(stack, out, weights, at):
        return set_row(out, call(get_row(stack, at), weights), at // 2)

    executable = check_calls(program, STACK, ZEROS, WEIGHTS, at, device=device)
    needs_host_address = callee == ("sim", "routine")
    assert len(list_dynamic_slices(executable)) == (0 if needs_host_address else 2)
    assert has_only_scalar_kernels(executable) != needs_host_address


def loop_with_affine_offsets(step, out):
    return lax.fori_loop(0, 5, lambda i, out: step(out, 2 * i - 1, 4 - i), out)


def loop_with_nonlinear_offsets(step, out):
    return lax.fori_loop(0, 5, lambda i, out: step(out, i * i % 7, jnp.array([3, 0, 5, 1, 2])[i]), out)


def loop_with_geometric_counter(step, out):
    def body(state):
        i, out = state
        return 2 * i + 1, step(out, i, i % 6)

    return lax.while_loop(lambda state: state[0] < 20, body, (0, out))[1]


def loop_with_inner_loop(step, out):
    def outer(i, out):
        return lax.fori_loop(0, 3, lambda j, out: step(out, i + j, 3 * i + j), out)

    return lax.fori_loop(0, 2, outer, out)


def loop_with_conditional(step, out):
    def body(i, out):
        return lax.cond(i != 2, lambda out: step(out, i + 1, i), lambda out: out, out)

    return lax.fori_loop(0, 4, body, out)


@pytest.mark.parametrize(
    "loop",
    [
        loop_with_affine_offsets,
        loop_with_nonlinear_offsets,
        loop_with_geometric_counter,
        loop_with_inner_loop,
        loop_with_conditional,
    ],
)
def test_offsets_follow_loop_counters(call, device, loop):
    def program(stack, out, weights):
        return loop(lambda out, source, target: set_row(out, call(get_row(stack, source), weights), target), out)

    executable = check_calls(program, STACK, ZEROS, WEIGHTS, device=device)
    assert len(list_dynamic_slices(executable)) == 2
    assert has_only_scalar_kernels(executable)
    assert [copy.source.size for copy in get_thunks(executable, "copy") if copy.source.size > 8] == [ZEROS.nbytes]
    if device == "sim":
        assert all(offset.values for sliced in list_dynamic_slices(executable) for offset in sliced.offsets)


def test_a_loop_too_long_for_precomputed_offsets(call, device):
    def program(stack, out, weights, trip_count):
        return lax.fori_loop(0, trip_count, lambda i, out: set_row(out, call(get_row(stack, i), weights), 5 - i), out)

    check_calls(program, STACK, ZEROS, WEIGHTS, np.int32(4), device=device)


def test_a_result_goes_into_the_array_that_it_was_read_from(call, device):
    def program(stack, weights):
        return lax.fori_loop(0, 3, lambda i, stack: set_row(stack, call(get_row(stack, i), weights), i + 1), stack)

    executable = check_calls(program, STACK, WEIGHTS, device=device)
    assert [sliced.written for sliced in list_dynamic_slices(executable)] == [True]
    assert sum(copy.source.size == STACK.nbytes for copy in get_thunks(executable, "copy")) == 1


def test_a_result_with_another_user_is_stored_by_a_kernel(call, device):
    def program(stack, weights):
        result = call(stack[1], weights)
        return set_row(stack, result, 0), result

    check_calls(program, STACK, WEIGHTS, device=device)


def test_slices_that_are_not_contiguous(call, callee, device):
    def program(wide, out, weights, start):
        columns = lax.dynamic_slice(wide, (start, 16), (8, 16), allow_negative_indices=False)
        every_other_row = lax.slice(wide, (1, 32), (17, 48), (2, 1))
        out = lax.dynamic_update_slice(out, call(columns, weights), (start, 4), allow_negative_indices=False)
        return out, call(every_other_row, weights)

    arrays = make_integer_valued_array(20, 48), make_integer_valued_array(12, 32), WEIGHTS, np.int32(3)
    assert has_only_scalar_kernels(check_calls(program, *arrays, device=device)) == (callee[1] == "product")


def test_slices_that_no_stride_or_alignment_fits_are_copied(call, device):
    def program(wide, weights, start):
        unaligned = lax.dynamic_slice(wide.ravel(), (start,), (128,)).reshape(8, 16)
        every_other_column = lax.slice(wide, (0, 0), (8, 32), (1, 2))
        return [call(x, weights) for x in (unaligned, every_other_column, wide[:16, :8].reshape(8, 16))]

    assert not list_dynamic_slices(
        check_calls(program, make_integer_valued_array(20, 48), WEIGHTS, np.int32(3), device=device)
    )


@pytest.mark.parametrize("callee", [("sim", "product")], ids=["sim"])
def test_both_dot_operands_are_slices_of_one_buffer(device):
    def program(stacks, unused, i, j):
        return get_row(get_row(stacks, i), j) @ get_row(stacks, j)[1], get_row(stacks, i)[:2] @ get_row(stacks, j)[1:]

    executable = check_calls(
        program, make_integer_valued_array(4, 3, 16, 16), ZEROS, np.int32(3), np.int32(1), device=device
    )
    assert len(list_dynamic_slices(executable)) == 4
    assert has_only_scalar_kernels(executable)


@pytest.mark.parametrize("callee", [("host", "routine"), ("sim", "routine")], ids=["host", "sim"])
def test_a_custom_call_with_several_operands_and_results_in_tuples(device):
    def program(first, second, stack, weights):
        def body(i, state):
            operands = weights, get_row(stack, i), 2 * weights, get_row(stack, 5 - i), stack[0]
            same, a, _unused, b, c = copy_custom_call(operands)
            return set_row(state[0], b, i), set_row(state[1], a, i + 2), state[2] + same[:8] + c

        return lax.fori_loop(0, 3, body, (first, second, weights[:8]))

    executable = check_calls(program, ZEROS, STACK + 1, STACK, WEIGHTS, device=device)
    assert sorted(sliced.written for sliced in list_dynamic_slices(executable)) == [False, False, True, True]


@pytest.mark.parametrize("callee", [("host", "routine"), ("sim", "routine")], ids=["host", "sim"])
def test_two_results_go_into_one_array(device):
    def program(out, stack):
        a, b = copy_custom_call((stack[1], stack[2]))
        return set_row(set_row(out, a, 0), b, 3)

    check_calls(program, ZEROS, STACK, device=device)


@pytest.mark.parametrize("trips", [1, 4, 1000])
def test_a_large_gemm_of_a_slice_needs_no_temporary_for_the_slice(monkeypatch, trips):
    def program(stack, out, weights, first):
        return lax.fori_loop(0, trips, lambda i, out: set_row(out, get_row(stack, 2 * i + first) @ weights, 3 - i), out)

    monkeypatch.undo()
    stack, weights = (jax.ShapeDtypeStruct(dims, np.float32) for dims in ((6, 2048, 1024), (1024, 1024)))
    executable = compile_module(parse_hlo(trace_hlo(program, stack, stack, weights, np.int32(0))), Target("sm_90"))
    assert get_thunks(executable, "product")
    assert compute_stats(executable).temp_bytes < 2048 * 1024 * 4
