"""Attention whose softmax sum is written in bf16 still forms one kernel, and accumulates that sum in f32."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.gemm.programs import trace_with_shapes
from tests.support.run import compile_hlo, get_thunks, run_executable

ROW_COUNT, COLUMN_COUNT, DEPTH = 384, 1536, 16


def attend(query, key, value):
    scores = query @ key.T
    weights = jnp.exp(scores - scores.max(1, keepdims=True))
    total = lax.reduce(weights, np.zeros((), jnp.bfloat16), lax.add, (1,))
    return (weights @ value) / total[:, None]


def test_equal_scores_average_the_values(device):
    shapes = [(ROW_COUNT, DEPTH), (COLUMN_COUNT, DEPTH), (COLUMN_COUNT, DEPTH)]
    executable = compile_hlo(trace_with_shapes(attend, "bfloat16", *shapes), device)
    assert any(thunk.label.startswith("attention") for thunk in get_thunks(executable, "kernel"))
    arrays = [np.full(shape, value, jnp.bfloat16) for shape, value in zip(shapes, (0, 1, 2), strict=True)]
    ((result,),) = run_executable(executable, arrays, device)
    np.testing.assert_array_equal(result.astype(np.float64), 2)
