"""Arrays with a short minor dimension (points, pixels, small matrices), which host kernels deinterleave."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.codegen.variants import random_floats, random_integers
from tests.support.run import assert_matches_evaluator
from tests.support.tracing import trace_hlo

ROW_COUNT = 1003
CASES = {
    "cross": (jnp.cross, random_floats(ROW_COUNT, 3), random_floats(ROW_COUNT, 3)[::-1].copy()),
    "unit vectors": (lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), random_floats(ROW_COUNT, 3)),
    "two results": (
        lambda x, s: (x * s[:, None], x[:, ::-1] > s[:, None]),
        random_floats(ROW_COUNT, 7),
        random_floats(ROW_COUNT),
    ),
    "pixels": (
        lambda x, m: x.transpose(1, 2, 0) - m,
        random_integers(255, 3, 37, 41, dtype=np.uint8),
        np.uint8([1, 2, 3]),
    ),
    "stack of rolls": (
        lambda x: jnp.stack([jnp.roll(x[..., i], i, (0, 1)) for i in range(9)], -1),
        random_floats(21, 35, 9),
    ),
    "complex stack": (lambda x: jnp.stack([x, 1j * x, -x], -1), random_floats(ROW_COUNT, dtype=np.complex64)),
    "matrices": (lambda a: a @ a.mT + a, random_floats(ROW_COUNT, 3, 3)),
    "last field": (lambda x: x[:, 2] + x[:, 1], random_floats(1024, 3)),
    "outer": (jnp.outer, random_floats(64), random_floats(50)),
}


@pytest.mark.parametrize("name", CASES)
def test_short_rows_agree_with_the_evaluator(name, device):
    function, *arrays = CASES[name]
    assert_matches_evaluator(trace_hlo(function, *arrays), arrays, device)


def test_a_scatter_of_columns_adds_each_update(device):
    arrays = random_integers(9, 301, 50), random_integers(60, 400), random_integers(9, 301, 400)
    assert_matches_evaluator(
        trace_hlo(lambda x, indices, columns: x.at[:, indices].add(columns), *arrays), arrays, device
    )
