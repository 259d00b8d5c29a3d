"""For each emitter variant, programs that select it on a GPU, sized to span several tiles and end in a partial one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs import layer_norm

BF16, F16 = jnp.bfloat16, np.float16


def random_floats(*dims, dtype=np.float32):
    return np.random.default_rng(sum(dims)).standard_normal(dims).astype(dtype)


def random_integers(upper_bound, *dims, dtype=np.int32):
    return np.random.default_rng(sum(dims)).integers(0, upper_bound, dims).astype(dtype)


def add_rows(x, indices, rows):
    """If `x` has three dimensions, the elements of a row are not contiguous."""
    return x.at[indices].add(rows) if x.ndim == 2 else x.at[indices, :8, indices].add(rows)


def compute_layer_norm_gradient(x, gain, cotangent):
    return jax.vjp(layer_norm, x, gain, gain)[1](cotangent)


def count_collatz_steps(start):
    def step(state):
        value, steps = state
        return jnp.where(value % 2 == 0, value // 2, 3 * value + 1), steps + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]


def run_power_iteration(x):
    return lax.scan(lambda v, _: (v * v / jnp.sum(v * v, -1, keepdims=True), v.max(-1)), x, length=7)


def run_diffusion(u):
    return lax.fori_loop(0, 67, lambda _, u: u.at[1:-1].set((u[:-2] + u[2:]) / 2), u)


def sort_by_two_keys(a, b):
    return lax.sort((a, b, lax.broadcasted_iota(np.int32, a.shape, 1)), num_keys=2)


CASES = {
    "loop": [
        lambda: (
            lambda x, b: jax.nn.gelu(x + b),
            random_floats(67, 136, dtype=jnp.bfloat16),
            random_floats(136, dtype=jnp.bfloat16),
        ),
        lambda: (lambda x: jnp.pad(x, ((1, 2), (3, 1)))[::-1] * 2, random_floats(379, 353)),
    ],
    "update": [
        lambda: (
            lambda x, v, i: lax.dynamic_update_slice(x, v + 1, (i, i)),
            random_floats(90, 200),
            random_floats(60, 72),
            np.int32(77),
        )
    ],
    "transpose": [
        lambda: (lambda x, y: x + y.T, random_floats(138, 70), random_floats(70, 138)),
        lambda: (lambda x: (jnp.tanh(x).transpose(0, 3, 1, 2), x.transpose(0, 3, 1, 2)), random_floats(2, 7, 9, 45)),
    ],
    "group": [
        lambda: (
            lambda *xs: [x * x.sum() for x in xs],
            random_floats(700),
            random_floats(701),
            random_floats(9, 40),
            random_floats(40, 9),
        )
    ],
    "row/warp": [
        lambda: (lambda x: (jax.nn.log_softmax(x), x.argmax(-1)), random_floats(37, 27)),
        lambda: (layer_norm, random_floats(4301, 136), random_floats(136), random_floats(136)),
    ],
    "row/block": [
        lambda: (jax.nn.softmax, random_floats(3, 8191)),
        lambda: (lambda x: x - x.max(-1, keepdims=True), random_floats(2, 9001)),
        lambda: (jnp.sum, random_integers(9, 140009)),
    ],
    "column": [
        lambda: (lambda x: (x.var(0), x.argmin(0)), random_floats(301, 76)),
        lambda: (lambda x: x.sum((0, 2)), random_integers(9, 11, 70, 13)),
        lambda: (lambda x: x.max(0), random_floats(5003, 3)),
        lambda: (lambda x: x.sum(1), random_integers(2, 150, 19, 264, dtype=np.int16)),
    ],
    "row-and-column": [
        lambda: (compute_layer_norm_gradient, random_floats(4288, 300), random_floats(300), random_floats(4288, 300))
    ],
    "scatter/atomic": [
        lambda: (
            lambda x, at, v: x.at[at].add(v),
            random_floats(50, 21),
            random_integers(60, 300),
            random_floats(300, 21),
        ),
        lambda: (add_rows, random_floats(50, 36), random_integers(60, 300), random_floats(300, 36).clip(0)),
        lambda: (add_rows, random_floats(50, 22), random_integers(60, 300), random_floats(300, 22)),
        lambda: (add_rows, random_floats(9, 11, 20), random_integers(12, 300), random_floats(300, 8)),
        lambda: (
            add_rows,
            random_integers(4, 50, 40, dtype=BF16),
            random_integers(60, 300),
            random_integers(4, 300, 40, dtype=BF16),
        ),
        lambda: (
            add_rows,
            random_integers(4, 50, 21, dtype=F16),
            random_integers(60, 300),
            random_integers(4, 300, 21, dtype=F16),
        ),
        lambda: (
            lambda x, at, v: x.at[at].max(v),
            random_floats(9, dtype=np.float16),
            random_integers(9, 99),
            random_floats(99, dtype=np.float16),
        ),
    ],
    "scatter/unique": [
        lambda: (
            lambda x, at: x.at[at].mul(3, unique_indices=True),
            random_floats(500, 3),
            np.arange(0, 500, 2, np.int32),
        ),
        lambda: (
            lambda x, at: x.at[at].mul(3, unique_indices=True),
            random_floats(500, 28),
            np.arange(0, 600, 2, np.int32),
        ),
    ],
    "scatter/ordered": [
        lambda: (lambda x, at: x.at[at].add(1), random_integers(9, 20, 11, dtype=np.int8), random_integers(25, 90))
    ],
    "scan/thread": [lambda: (lambda x: lax.cummax(x, 0, reverse=True), random_floats(70, 301))],
    "scan/warp": [lambda: (lambda x: lax.cumsum(x, 1, reverse=True), random_integers(9, 11, 301))],
    "scan/block": [
        lambda: (lambda x: lax.cumsum(x, 1), random_floats(3, 2501)),
        lambda: (lambda x: lax.cumsum(x, 1, reverse=True), random_integers(9, 3, 2504)),
    ],
    "scan/chained": [
        lambda: (lambda x: lax.cumsum(x, 1), random_floats(3, 12292)),
        lambda: (lambda x: lax.cumsum(x, reverse=True), random_integers(99, 259 * 4096 + 8, dtype=np.int16)),
        lambda: (lambda x: (lax.cumsum(x), lax.cummax(x, reverse=True)), random_integers(9999, 70001)),
    ],
    "sort/tile": [
        lambda: (lambda x: jnp.argsort(x, descending=True), random_integers(9, 37, 21)),
        lambda: (lambda x: lax.top_k(x, 5), random_floats(3, 700)),
    ],
    "sort/bitonic": [lambda: (sort_by_two_keys, random_integers(5, 2, 4500), random_integers(50, 2, 4500))],
    "sort/radix": [lambda: (lambda x: (jnp.sort(x), jnp.argsort(x)), random_floats(3, 2501).round(1))],
    "sort/shared-radix": [lambda: (jnp.argsort, random_integers(3000, 33001, dtype=np.uint16))],
    "topk/select": [
        lambda: (lambda x: lax.top_k(x, 40), np.stack([np.sort(random_floats(3001)), random_floats(3001).round(1)]))
    ],
    "while/thread": [
        lambda: (jax.vmap(count_collatz_steps), random_integers(30, 150) + 1),
        lambda: (lambda xs: lax.scan(lambda c, x: (c / 2 + x[:, ::-1], c), xs[0], xs), random_floats(12, 70, 3)),
    ],
    "while/warp": [lambda: (run_power_iteration, np.abs(random_floats(5, 45)) / 99 + 1)],
    "while/cooperative": [lambda: (run_diffusion, random_floats(40, 33))],
}
