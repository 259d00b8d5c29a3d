"""Runs JAX functions on thunkd, lowered for either platform."""

import jax
import numpy as np

from tests.support.run import assert_close, compile_hlo, run_executable
from tests.support.tracing import trace_hlo


def random_matrices(*dims, dtype="f4"):
    rng = np.random.default_rng(sum(dims))
    values = rng.standard_normal(dims) + 1j * rng.standard_normal(dims)
    return (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)


def random_positive_definite(*dims, dtype="f4"):
    a = random_matrices(*dims, dtype=dtype)
    return a @ a.conj().mT + dims[-1] * np.eye(dims[-1], dtype=dtype)


def lower_for_platform(function, arrays, platform):
    with jax.enable_x64(any(np.finfo(array.dtype).bits == 64 for array in arrays)):
        return trace_hlo(function, *arrays, platform=platform)


def run_with_jax(function, arrays):
    with jax.enable_x64(any(np.finfo(array.dtype).bits == 64 for array in arrays)):
        unoptimized = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
        return [np.asarray(leaf) for leaf in jax.tree.leaves(unoptimized(*arrays))]


def get_tolerance(arrays):
    return 1000 * np.finfo(arrays[0].dtype).eps


def assert_matches_jax(function, *arrays, device, platform="cuda"):
    executable = compile_hlo(lower_for_platform(function, arrays, platform), device)
    (results,) = run_executable(executable, arrays, device)
    assert_close(results, run_with_jax(function, arrays), get_tolerance(arrays))
    return executable
