"""Modules with one autotuning site each. Their sizes all differ, so none hits another's database entry."""

import itertools

import numpy as np

_row_counts = itertools.count(24, 8)


def create_gemm():
    """Returns the module, its arguments and its result."""
    row_count = next(_row_counts)
    module = f"""HloModule gemm
ENTRY main {{
  x = f32[{row_count},32] parameter(0)
  w = f32[32,16] parameter(1)
  ROOT y = f32[{row_count},16] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}"""
    generator = np.random.default_rng(row_count)
    x, w = (generator.integers(-4, 5, shape).astype(np.float32) for shape in ((row_count, 32), (32, 16)))
    return module, (x, w), x @ w
