"""HLO from JAX functions, for programs that are clearer in Python than in HLO text."""

import jax
import numpy as np


def trace_hlo(function, *arrays, donate=(), platform="cuda"):
    traced = jax.jit(function, keep_unused=True, donate_argnums=donate).trace(*arrays)
    return traced.lower(lowering_platforms=(platform,)).compiler_ir("hlo").as_serialized_hlo_module_proto()


def make_integer_valued_array(*dims):
    """Returns float32 integers in [-2, 2], whose sums are exact in any order."""
    return np.random.default_rng(sum(dims)).integers(-2, 3, dims).astype(np.float32)
