"""Modules at the limits of the emitters.

The long chains would time out if compile time were exponential in their length.
"""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.codegen.variants import random_floats, random_integers
from tests.support.run import assert_matches_evaluator, get_thunks, parse_hlo, run_module
from tests.support.tracing import trace_hlo
from thunkd.errors import LimitError
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.target import Target

CHAIN_LENGTH = 40


def chain_transposes(x):
    for index in range(CHAIN_LENGTH * 2):
        x = x.reshape((6, 10, 14, 15)[index % 4], -1).T
    return x


def chain_dynamic_slices(x, start_index):
    for _ in range(CHAIN_LENGTH):
        x = lax.dynamic_slice(jnp.concatenate([x + 1, x - 2]), [start_index], [1])
    return x


def chain_updates_in_loop(x):
    def step(index, x):
        for _ in range(CHAIN_LENGTH):
            x = lax.dynamic_update_slice(x, lax.dynamic_slice(x, [index], [2]) + 1, [index + 1])
        return x

    return lax.fori_loop(0, 20, step, x)


def chain_gathers_in_loop(x):
    def step(_, x):
        for _ in range(CHAIN_LENGTH):
            x = x.at[x].get(mode="promise_in_bounds")
        return x

    return lax.fori_loop(0, 20, step, x)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (chain_transposes, [random_floats(210)]),
        (chain_dynamic_slices, [random_integers(9, 1), np.int32(1)]),
        (chain_updates_in_loop, [random_integers(99, 6)]),
        (chain_gathers_in_loop, [np.array([1, 2, 0, 3], np.int32)]),
    ],
)
def test_a_long_chain_compiles(function, arrays, device):
    assert_matches_evaluator(trace_hlo(function, *arrays), arrays, device)


def compile_for_target(target, function, *arrays):
    return compile_module(parse_hlo(trace_hlo(function, *arrays)), Target(target))


def sum_columns(*arrays):
    return lax.reduce(arrays, (0.0,) * len(arrays), lambda a, b: tuple(map(lax.add, a, b)), [0])


def test_a_reduce_of_many_arrays_fits_shared_memory():
    executable = compile_for_target("sm_86", sum_columns, *[random_floats(64, 4096)] * 32)
    assert (
        max(thunk.shared_bytes for thunk in get_thunks(executable, "kernel"))
        <= executable.target.gpu.shared_bytes_per_block
    )


def test_a_kernel_above_the_launch_argument_limit_is_rejected():
    with pytest.raises(LimitError, match="above the limit of 4,095"):
        compile_for_target("sm_90", lambda *arrays: lax.sort(arrays), *[random_integers(9, 8)] * 2048)


def test_the_assembler_may_not_round_a_sort_key_in_two_ways():
    """ptxas may contract a multiply and an add without a rounding modifier into an FMA. The simulator never does."""
    (code,) = compile_for_target(
        "sm_90", lambda x, y: jnp.argsort(x * x + y * y + y), *[random_floats(2, 3000)] * 2
    ).code[:1]
    assert "mul.rn.f32" in code.ptx
    assert not re.search(r"\b(mul|add)\.f32", code.ptx)


def test_a_grid_above_the_block_limit_is_rejected():
    """The scatter's updates are never materialized, so the module would fit in memory."""
    hlo = """HloModule m
    add { a = u8[] parameter(0)  b = u8[] parameter(1)  ROOT c = u8[] add(a, b) }
    ENTRY main {
      x = u8[40] parameter(0)
      at = u8[1000000000000] iota(), iota_dimension=0
      costly = u8[1000000000000] remainder(at, at)
      ROOT y = u8[40] scatter(x, at, costly), update_window_dims={}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, unique_indices=true, to_apply=add
    }"""
    with pytest.raises(LimitError, match="blocks"):
        compile_module(parse_hlo(hlo), Target("sm_90"))


@pytest.mark.parametrize("length", [50, 2500])
def test_an_inconsistent_comparator_still_gives_a_permutation(length, device):
    hlo = f"""HloModule m
    differs {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=NE }}
    ENTRY main {{
      x = f32[{length}] parameter(0)
      ROOT y = f32[{length}] sort(x), dimensions={{0}}, to_apply=differs
    }}"""
    values = random_floats(length)
    np.testing.assert_array_equal(np.sort(run_module(hlo, [values], device)[0]), np.sort(values))


@pytest.mark.parametrize("reverse", ["false", "true"])
def test_a_long_scan_keeps_the_order_of_its_operands(reverse, device):
    """It composes maps x -> a * x + b, which do not commute."""
    hlo = f"""HloModule m
    compose {{
      c = s8[2] parameter(0)  d = s64[2] parameter(1)  a = s8[2] parameter(2)  b = s64[2] parameter(3)
      slope = s8[2] multiply(a, c)
      shift = s64[2] add(s64[2] multiply(s64[2] convert(c), b), d)
      ROOT r = (s8[2], s64[2], s8[2], s64[2]) tuple(slope, shift, slope, shift)
    }}
    ENTRY main {{
      a = s8[2,12292] parameter(0)  b = s64[2,12292] parameter(1)
      c = s8[2] constant({{1, -1}})  d = s64[2] constant({{0, 5}})
      ROOT y = (s8[2,12292], s64[2,12292], s8[2], s64[2]) scan(a, b, c, d),
        dimensions={{1}}, num_carries=2, is_reverse={reverse}, is_associative=true, to_apply=compose
    }}"""
    arrays = [random_integers(2, 2, 12292, dtype=np.int8) * 2 - 1, random_integers(999, 2, 12292, dtype=np.int64)]
    labels = [thunk.label for thunk in get_thunks(assert_matches_evaluator(hlo, arrays, device), "kernel")]
    assert device == "host" or any(label.startswith("scan/chained") for label in labels)


def test_bytes_that_are_repeated_in_wide_vectors_compile():
    """Guards against an LLVM 22 hang with AVX-512."""

    def scramble(pixels):
        pixels = pixels.repeat(2, 1)
        for step in range(1, 9):
            pixels = (pixels + step) ^ (3 * step)
        return pixels

    pixels = random_integers(256, 64, 640, dtype=np.uint8)
    assert_matches_evaluator(trace_hlo(scramble, pixels), [pixels])


def test_a_nan_selected_over_a_sqrt_nan_keeps_its_sign(device):
    """The processor's default NaN is negative, so it would sort as the smallest value."""

    def find_top_index(x):
        roots = jnp.sqrt(x)
        return lax.top_k(jnp.where(jnp.isnan(roots), jnp.nan, roots), 1)[1]

    x = np.float32([[3, 3, 9, -9, -9], [6, -6, 9, 1, 2]])
    assert run_module(trace_hlo(find_top_index, x), [x], device)[0].tolist() == [[3], [1]]
