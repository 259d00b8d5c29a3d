"""Small programs of the kinds that tensor compilers miscompile, each with its expected results.

A case's `budget` gives upper bounds for fields of the executable's stats when it is compiled for sm_90.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclass(frozen=True)
class RegressionCase:
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    expected: list[Any]
    budget: dict[str, int] = field(default_factory=dict)


def f32(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)


def i32(values: Any) -> np.ndarray:
    return np.asarray(values, np.int32)


def make_integer_valued_array(*shape: int) -> np.ndarray:
    """Returns small integer values, so that every summation order is exact."""
    return f32(np.random.default_rng(sum(shape)).integers(-2, 3, shape))


def shift_down(x):
    y = x + 1
    return lax.dynamic_update_slice(y, y[:3], (1, 0)).reshape(1, 4)


def swap_each_step(a, b, steps):
    return lax.fori_loop(0, steps, lambda _, pair: (pair[1], pair[0] + pair[1]), (a, b))


def call_loop_twice(x):
    double = jax.jit(lambda v: lax.fori_loop(0, 2, lambda _, u: 2 * u + 1, v))
    first = double(x)
    return first, double(first), x


def multiply_strided_rows(out, stack, w):
    def step(i, out):
        product = lax.dynamic_index_in_dim(stack, 2 * i + 1, keepdims=False) @ w
        return lax.dynamic_update_index_in_dim(out, product, 3 - i, 0)

    return lax.fori_loop(0, 4, step, out)


def slice_one_concatenation(a, b, c, d):
    joined = jnp.concatenate([a * b, c + d])
    return joined[:1024], joined[1024:], joined[2047:]


def slice_two_concatenations(a, b, c, d):
    return jnp.concatenate([a * b, c + d])[:1024], jnp.concatenate([c - d, a + b])[1000:]


STACK, W = make_integer_valued_array(6, 1024, 512), make_integer_valued_array(512, 512)
A, B, C, D = (np.float16(make_integer_valued_array(n + k)[:n]) for k, n in enumerate((1024, 1024, 1023, 1023)))
SLICE_BYTES = STACK[0].nbytes

CASES = {
    # Buffers that are written in place.
    "update_overlaps_its_source": RegressionCase(shift_down, (i32([[4], [5], [6], [7]]),), [[[5, 5, 6, 7]]]),
    "loop_state_swaps": RegressionCase(swap_each_step, (i32([0, 2]), i32([1, 1]), i32(6)), [[8, 18], [13, 29]]),
    "one_computation_two_callers": RegressionCase(call_loop_twice, (i32([1, 2]),), [[7, 11], [31, 47], [1, 2]]),
    # Offsets.
    "start_is_clamped_after_a_roll": RegressionCase(
        lambda x, by, at: lax.dynamic_slice(jnp.roll(x, by), (at,), (3,)),
        (i32(range(7)), i32(2), i32(40)),
        [[2, 3, 4]],
    ),
    "unsigned_start_above_127": RegressionCase(
        lambda x, at: lax.dynamic_slice(x, (at,), (1,)), (i32(range(220)), np.uint8(150)), [[150]]
    ),
    "scatter_skips_what_is_out_of_range": RegressionCase(
        lambda x, at, v: x.at[at].add(v, mode="drop"),
        (i32([0, 0, 0]), i32([0, 3, 0, 2, 900]), i32([1, 2, 4, 8, 16])),
        [[5, 0, 8]],
    ),
    "negative_padding_under_a_window": RegressionCase(
        lambda x: lax.reduce_window(lax.pad(x, i32(0), [(-1, 0, 0)]), i32(0), lax.add, (2,), (1,), [(1, 0)]),
        (i32([500, -7]),),
        [[-7]],
    ),
    # Trip counts.
    "step_overshoots_the_bound": RegressionCase(
        lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 3, s[1] + 1), (0, x)), (i32(0),), [3, 1]
    ),
    "loop_that_never_runs": RegressionCase(
        lambda x: lax.while_loop(lambda s: s[0] <= 4, lambda s: (s[0] + 1, s[1] + 1), (9, x)), (i32(0),), [9, 0]
    ),
    # Numerics.
    "maximum_of_negative_zeros": RegressionCase(lambda x: 1 / x.max(), (f32([-0.0] * 9001),), [-np.inf]),
    "maximum_keeps_nan": RegressionCase(jnp.max, (f32([3, np.nan, 12, -1]),), [np.nan]),
    "log_of_exp_overflows": RegressionCase(lambda x: jnp.log(jnp.exp(x)), (f32(95),), [np.inf]),
    "zero_times_nan": RegressionCase(lambda x: 2 + 0 * x, (f32(np.nan),), [np.nan]),
    "narrowing_convert_rounds": RegressionCase(
        lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), (f32(2.71828),), [2.71875]
    ),
    "int8_wraps": RegressionCase(lambda x: (jnp.abs(x) < 0, x * x < 0), (np.int8([-128, 13]),), [[1, 0], [0, 1]]),
    "integer_division_never_traps": RegressionCase(
        lambda a, b: (lax.div(a, b), lax.rem(a, b)),
        (i32([7, -(2**31)]), i32([0, -1])),
        [[-1, -(2**31)], [7, 0]],
    ),
    "shift_past_the_width": RegressionCase(
        lambda x, n: (x << n, x >> n), (i32([-5, 5]), i32([32, 40])), [[0, 0], [-1, 0]]
    ),
    "empty_arrays": RegressionCase(
        lambda x: (x.sum(1), x.T @ x), (np.zeros((2, 0), np.float32),), [[0, 0], np.zeros((0, 0))]
    ),
    # Slices that must cost no copy.
    "product_of_a_slice": RegressionCase(
        lambda stack, w, at: lax.dynamic_index_in_dim(stack, at, keepdims=False) @ w,
        (STACK, W, i32(77)),
        [STACK[5] @ W],
        {"temp_bytes": SLICE_BYTES - 1},
    ),
    "offsets_follow_the_loop_counter": RegressionCase(
        multiply_strided_rows,
        (np.zeros((4, 1024, 512), np.float32), STACK, W),
        [STACK[[5, 5, 3, 1]] @ W],
        {"temp_bytes": SLICE_BYTES - 1},
    ),
    "slices_share_one_kernel": RegressionCase(
        slice_one_concatenation, (A, B, C, D), [A * B, C + D, np.zeros(0)], {"launches": 1, "temp_bytes": 0}
    ),
    "slices_of_two_inputs_share_one_kernel": RegressionCase(
        slice_two_concatenations,
        (A, B, C, D),
        [A * B, np.concatenate([C - D, A + B])[1000:]],
        {"launches": 1, "temp_bytes": 0},
    ),
}
