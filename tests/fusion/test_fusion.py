"""Which instructions are fused into one kernel, and that the fused kernels match the evaluator."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.run import assert_matches_evaluator, compile_hlo, get_device, get_thunks, parse_hlo, run_executable
from tests.support.tracing import make_integer_valued_array, trace_hlo
from thunkd_server.compiler.fusion.fusion_pipeline import explain_fusion
from thunkd_server.compiler.passes.optimization_pipeline import build_optimization_pipeline
from thunkd_server.compiler.passes.pass_pipeline import run_pipeline
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import CompileOptions


def compile_and_verify(function, *arrays, device, donate=()):
    return assert_matches_evaluator(trace_hlo(function, *arrays, donate=donate), arrays, device)


def test_an_expensive_value_with_two_users_is_one_multi_output_fusion(device):
    executable = compile_and_verify(
        lambda x: (jnp.tanh(x) + 1, jnp.tanh(x).sum(-1)), make_integer_valued_array(40, 300), device=device
    )
    (kernel,) = get_thunks(executable, "kernel")
    assert len(kernel.outputs) == 2 and compute_stats(executable).temp_bytes == 0


def test_an_expensive_value_is_not_recomputed_under_a_broadcast():
    arrays = make_integer_valued_array(4096, 1024), make_integer_valued_array(1024)
    labels = [
        thunk.label for thunk in get_thunks(compile_hlo(trace_hlo(lambda x, y: x * jnp.sin(y), *arrays)), "kernel")
    ]
    assert labels == ["loop: sine", "loop: multiply"]


def test_a_scatter_into_zeros_still_fuses_its_updates(device):
    def gradient(x, rows, indices):
        return jnp.zeros_like(x).at[indices].add(jnp.maximum(x, 0)[indices] * rows)

    arrays = make_integer_valued_array(20, 64), make_integer_valued_array(900, 64), np.arange(900, dtype=np.int32) % 20
    assert compute_stats(compile_and_verify(gradient, *arrays, device=device)).temp_bytes < arrays[1].nbytes


@pytest.mark.parametrize(("side", "is_stored"), [(256, True), (16384, False)])
def test_code_is_duplicated_only_to_avoid_a_large_temporary(side, is_stored):
    def sum_polynomial(x):
        terms = differences = x[:, None] - x
        for coefficient in range(2, 18):
            terms = terms * differences + coefficient
        return (terms * terms[::-1]).sum(1)

    executable = compile_hlo(trace_hlo(sum_polynomial, make_integer_valued_array(side)), "sim")
    assert (compute_stats(executable).temp_bytes >= 4 * side * side) == is_stored


def test_a_chain_of_stencils_does_not_grow_exponentially(device):
    def smooth(x):
        for _ in range(30):
            x = (x[:-2] + x[1:-1] + x[2:]) / 4
        return x

    executable = compile_and_verify(smooth, make_integer_valued_array(500), device=device)
    assert sum(len(code.binary) for code in executable.code) < 30 * 20000


def test_equal_kernels_are_compiled_once(device):
    def repeat_scans(x):
        return lax.cummax(lax.cummax(x, 1) * x, 1) * x, lax.cummax(lax.cummax(x * x, 1) * x, 1)

    kernels = get_thunks(compile_and_verify(repeat_scans, make_integer_valued_array(24, 40), device=device), "kernel")
    assert len({kernel.kernel for kernel in kernels}) < len(kernels)


def test_independent_updates_share_a_launch():
    arrays = [make_integer_valued_array(5 + index % 3, 70) for index in range(20)]
    assert compute_stats(compile_and_verify(lambda *xs: [x * 3 for x in xs], *arrays, device="sim")).launches == 1


@pytest.mark.parametrize("shift", [0, 3])
def test_a_donated_array_is_updated_in_place(shift, device):
    def update(x, start):
        return lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (start + shift if shift else start,), (500,)) * 2, (start,)
        )

    executable = compile_and_verify(update, make_integer_valued_array(9000), np.int32(40), device=device, donate=(0,))
    assert not get_thunks(executable, "copy")
    assert len(get_thunks(executable, "kernel")) == (2 if shift else 1)


def test_a_reduce_applies_its_initial_value_once(device):
    x = make_integer_valued_array(3, 150000)
    (total,) = run_executable(
        compile_hlo(trace_hlo(lambda x: lax.reduce(x, 7.0, lambda a, b: a + b, (1,)), x), device), [x], device
    )[0]
    np.testing.assert_array_equal(total, x.sum(1) + 7)


def test_deterministic_scatter_adds_in_order(device):
    rng = np.random.default_rng(0)
    table, indices, values = (
        np.zeros((5, 9), np.float32),
        rng.integers(0, 5, 400, np.int32),
        rng.standard_normal((400, 9), np.float32),
    )
    executable = compile_hlo(
        trace_hlo(lambda x, i, v: x.at[i].add(v), table, indices, values), device, CompileOptions(deterministic=True)
    )
    ((actual,),) = run_executable(executable, [table, indices, values], device)
    np.add.at(table, indices, values)
    np.testing.assert_array_equal(actual, table)


def test_scatter_add_keeps_subnormals(device):
    arrays = np.zeros(2, np.float32), np.zeros(50, np.int32), np.full(50, 1e-44, np.float32)
    ((actual,),) = run_executable(
        compile_hlo(trace_hlo(lambda x, i, v: x.at[i].add(v), *arrays), device), arrays, device
    )
    assert actual[0] == arrays[2].sum() > 0


def test_fusion_explains_its_decisions():
    module = parse_hlo("""
        add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
        ENTRY e {
          x = f32[64,64] parameter(0)
          zero = f32[] constant(0)
          grown = f32[64,64] exponential(x)
          sums = f32[64] reduce(grown, zero), dimensions={1}, to_apply=add
          spread = f32[64,64] broadcast(sums), dimensions={1}
          ROOT ratio = f32[64,64] divide(x, spread)
        }""")
    target = get_device("host").target
    run_pipeline(build_optimization_pipeline(target, CompileOptions()), [module])
    assert explain_fusion(module, target, CompileOptions(), "grown", "sums") == "grown and sums are in one kernel"
    assert "a row would need values of another row" in explain_fusion(module, target, CompileOptions(), "sums", "ratio")
