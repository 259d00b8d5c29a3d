"""Microbenchmarks of single features at two sizes, thunkd's service against in-process XLA: python features.py [REGEX]

These programs are held out from the compiler's initial tuning. Ratios are XLA's time divided by thunkd's.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import compare
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from programs import Input

import thunkd

jax.config.update("jax_enable_x64", True)

Feature = tuple[Callable[..., Any], tuple[Input, ...]]


def create_features(n: int) -> dict[str, Feature]:
    """Returns the benchmarks by name. Their arrays have about `n` * `n` elements."""
    square, vector, rows = Input((n, n + 1)), Input((n * n,)), Input((n * n // 3, 3))
    indices, matrix_size = Input((n * n // 4,), np.int32, n * n), min(n, 384)
    matrix, image = Input((matrix_size, matrix_size)), Input((4, n // 8, n // 8, 16))
    dtypes = (np.int8, np.int64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, np.float64, np.complex64)
    functions = (jnp.exp, jnp.log, jnp.sin, jnp.tanh, jnp.arctan, lax.erf)
    return {
        **{f"axpy {np.dtype(t)}": (lambda x, y: 3 * x + y, (Input(square.shape, t, 9),) * 2) for t in dtypes},
        **{
            f"{f.__name__} {np.dtype(t)}": (lambda x, f=f: f(abs(x) + 1), (Input(square.shape, t),))
            for f in functions
            for t in (np.float32, np.float64)
        },
        "power": (lambda x, y: abs(x) ** y, (square, square)),
        "log gamma": (lambda x: lax.lgamma(abs(x)), (square,)),
        "integer divide": (lambda x: x // 7 + x % 11, (Input(square.shape, np.int32, 10**6),)),
        "random normal": (lambda key: jax.random.normal(key, (n, n), np.float32), (Input((2,), np.uint32, 99),)),
        "sum of all": (jnp.sum, (vector,)),
        "sum of columns": (lambda x: x.sum(0), (square,)),
        "sum of 3 columns": (lambda x: x.sum(0), (rows,)),
        "norm of rows of 3": (lambda x: x / jnp.sqrt((x * x).sum(1, keepdims=True)), (rows,)),
        "cross product": (jnp.cross, (rows, rows)),
        "softmax over 10": (jax.nn.softmax, (Input((n * n // 10, 10)),)),
        "argmax": (lambda x: x.argmax(1), (square,)),
        "pairwise distances": (lambda x: ((x[:, None] - x) ** 2).sum(-1), (Input((n, 3)),)),
        "transpose": (jnp.transpose, (square,)),
        "channels first": (lambda x: x.transpose(2, 0, 1), (Input((n, n // 3, 3)),)),
        "strided slice": (lambda x: x[::2, ::2] + 1, (square,)),
        "interleave": (lambda x, y: jnp.stack([x, y], -1), (vector, vector)),
        "roll": (lambda x: jnp.roll(x, 5, 1) + x, (square,)),
        "gather": (lambda x, index: x[index], (vector, indices)),
        "scatter add": (lambda x, index: x.at[index].add(1), (vector, indices)),
        "scatter add columns": (lambda x, index: x.at[:, index].add(1), (square, Input((n // 2,), np.int32, n))),
        "cumsum": (jnp.cumsum, (Input(vector.shape, np.int32, 9),)),
        "sort": (jnp.sort, (vector,)),
        "sort rows of 16": (jnp.sort, (Input((n * n // 16, 16)),)),
        "top 50": (lambda x: lax.top_k(x, 50), (Input((4, n * n // 4)),)),
        "max pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"), (image,)),
        "depthwise convolution": (
            lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 16),
            (image, Input((3, 3, 1, 16))),
        ),
        "convolve": (jnp.convolve, (vector, Input((33,)))),
        "matmul": (lambda a: a @ a.T, (square,)),
        "matmul float64": (lambda a: a @ a, (Input(matrix.shape, np.float64),)),
        "matmul int8": (lambda a: jnp.dot(a, a, preferred_element_type=np.int32), (Input((n, n), np.int8, 99),)),
        "batched 4x4 matmul": (lambda a: a @ a, (Input((n * n // 16, 4, 4)),)),
        "matrix-vector": (jnp.dot, (square, Input((n + 1,)))),
        "fft": (jnp.fft.rfft, (Input((n, n)),)),
        "cholesky": (
            lambda a: jnp.linalg.cholesky(a @ a.T + matrix_size * jnp.eye(matrix_size, dtype=a.dtype)),
            (matrix,),
        ),
        "solve": (lambda a: jnp.linalg.solve(a + matrix_size * jnp.eye(matrix_size, dtype=a.dtype), a), (matrix,)),
        "eigvalsh": (jnp.linalg.eigvalsh, (matrix,)),
    }


def measure_feature(client: Any, function: Callable[..., Any], inputs: tuple[Input, ...]) -> tuple[float, float, float]:
    """Returns XLA's seconds per run, thunkd's seconds per run, and the ratio of their compile times."""
    rng = np.random.default_rng(0)
    arrays = [spec.draw(rng) for spec in inputs]
    xla_arrays, buffers = jax.device_put(arrays), [client.put(array) for array in arrays]
    lowered = jax.jit(function).lower(*xla_arrays)
    hlo = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    start = time.perf_counter()
    baseline = lowered.compile()
    xla_end = time.perf_counter()
    executable = client.compile(hlo)
    compile_ratio = (xla_end - start) / (time.perf_counter() - xla_end)
    for actual, expected in zip(executable(*buffers), jax.tree.leaves(baseline(*xla_arrays)), strict=True):
        reference, is_low_precision = np.asarray(expected).astype(np.complex128), expected.dtype.itemsize < 4
        if np.linalg.norm(actual.astype(np.complex128) - reference) > (
            5e-2 if is_low_precision else 3e-3
        ) * np.linalg.norm(reference):
            raise ValueError("the results differ")
    xla_seconds, thunkd_seconds = compare.measure_seconds_per_call(
        (lambda: baseline(*xla_arrays), jax.block_until_ready),
        (lambda: executable.launch(*buffers), lambda outputs: outputs[0].wait()),
    )
    return xla_seconds, thunkd_seconds, compile_ratio


def main() -> None:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    with thunkd.embedded() as client:
        for label, n in (("small", 48), ("large", 1500)):
            ratios = {}
            for name, feature in create_features(n).items():
                if re.search(pattern, f"{label} {name}"):
                    xla_seconds, thunkd_seconds, compile_ratio = measure_feature(client, *feature)
                    ratios[name] = xla_seconds / thunkd_seconds
                    summary = f"xla_ms {xla_seconds * 1e3:.3g}  thunkd_ms {thunkd_seconds * 1e3:.3g}"
                    summary += f"  run_ratio {ratios[name]:.2f}"
                    print(f"{label} {name:24} {summary}  compile_ratio {compile_ratio:.2f}", flush=True)
            if ratios:
                worst = min(ratios, key=ratios.__getitem__)
                mean = statistics.geometric_mean(ratios.values())
                print(f"{label}: run_ratio {mean:.2f} (worst {ratios[worst]:.2f}, {worst})")


if __name__ == "__main__":
    main()
