"""Measures one program on the service and on XLA, on the same GPU. `make gpu-check` runs it for each program.

    python -m benchmarks.gpu_compare PROGRAM --output FIELDS.jsonl --lock FILE

Fields are appended as they are measured, so that a crash keeps the earlier ones. Several of these processes can prepare
their inputs at once. A file lock serializes their GPU use, including both compilers' autotuning.
"""

import argparse
import contextlib
import dataclasses
import fcntl
import json
import shutil
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import thunkd
from benchmarks import operator_programs, programs, suites
from thunkd_server.cache.settings import get_default_directory

RUN_TIMEOUT_SECONDS = 60
LOCK_TIMEOUT_SECONDS = 150  # a process that holds the lock for longer is ended by SIGALRM
MAX_COMPARED_ELEMENTS = 1_000_003
MAX_PROFILE_ROWS = 25


@contextlib.contextmanager
def lock_device(lock_path, mode=fcntl.LOCK_EX):
    with lock_path.open("w") as lock_file:
        fcntl.flock(lock_file, mode)
        signal.alarm(LOCK_TIMEOUT_SECONDS)
        yield
        signal.alarm(0)


def time_calls(launch, wait):
    """Returns the median milliseconds per call over batches of back-to-back calls."""

    def time_batch(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            outputs = launch()
        wait(outputs)
        return (time.perf_counter() - start) / call_count

    if (first_seconds := time_batch(1)) > 2:
        return first_seconds * 1e3
    time_batch(2)
    call_count = max(1, min(40, int(0.02 / time_batch(1))))
    time_batch(call_count)
    return statistics.median(time_batch(call_count) for _ in range(3 if first_seconds > 0.05 else 7)) * 1e3


def get_relative_error(actual, expected):
    dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    step = expected.size // MAX_COMPARED_ELEMENTS + 1
    actual, expected = (array.reshape(-1)[::step].astype(dtype) for array in (actual, expected))
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))


def get_tolerance(result):
    """Returns compare.py's relative error bound for `result`, assuming that both compilers may use TF32."""
    if result.dtype.kind in "biu":
        return 0
    return 5e-2 if result.dtype.itemsize < 4 else 3e-3


def compare_results(actual, expected):
    """Returns the largest relative error, and the indices of the results that exceed their tolerance."""
    errors, mismatches = [], []
    for index, (buffer, array) in enumerate(zip(actual, expected, strict=True)):
        result, reference = buffer.numpy(), np.asarray(array)
        if (result.shape, result.dtype) != (reference.shape, reference.dtype):
            raise ValueError(f"result {index} is {result.dtype}{result.shape}, not {reference.dtype}{reference.shape}")
        errors.append(get_relative_error(result, reference))
        if not errors[-1] <= get_tolerance(reference):
            mismatches.append(index)
    return max(errors), mismatches


def profile_thunks(hlo, arrays, device, cache_directory, lock_path):
    """Returns the slowest thunks, as dictionaries. The autotune database gives the configs that the server chose."""
    from thunkd_server.cli.compilation import create_request, open_compilation_cache
    from thunkd_server.executable.target import CompileOptions
    from thunkd_server.hlo.loader import load_module
    from thunkd_server.tools.compilation_trace import CompilationTrace
    from thunkd_server.tools.roofline import compute_roofline
    from thunkd_server.tools.runners import LocalRunner

    runner = LocalRunner(device, RUN_TIMEOUT_SECONDS)
    with contextlib.closing(runner), open_compilation_cache(cache_directory) as cache:
        request = dataclasses.replace(create_request(cache, runner.target, CompileOptions(), True), may_measure=False)
        compilation = CompilationTrace(load_module(hlo), cache.create_task(request))
        runner.load_executable(compilation.executable)
        with lock_device(lock_path):
            thunk_times = runner.profile_thunks(arrays)
    estimates = {id(row.thunk): row for row in compute_roofline(compilation)} if runner.on_gpu else {}
    rows = defaultdict(lambda: {"calls": 0, "ms": 0.0, "estimated_ms": 0.0})
    for entry in thunk_times:
        origin = compilation.get_origin(entry.thunk)
        shapes = (
            f" {' '.join(str(operand.shape) for operand in origin.operands[:3])} -> {origin.shape}" if origin else ""
        )
        row = rows[f"{entry.thunk.label}{shapes}"[:190]]
        row["calls"] += entry.calls
        row["ms"] += entry.seconds * 1e3
        if estimate := estimates.get(id(entry.thunk)):
            row["estimated_ms"] += estimate.executions * estimate.estimated_seconds * 1e3
    return sorted(({"thunk": label, **row} for label, row in rows.items()), key=lambda row: -row["ms"])


def trace_warm_up(program_text, size):
    """Traces a program that makes thunkd and XLA start their autotuners and load the libraries that `program_text`
    needs.
    """
    matrix_size = 1536 if size == "gpu" else 16

    def warm_up(x, image, kernel):
        results = [jnp.tanh(x)[:, :, None] * x[0, :16]]
        if "dot_general" in program_text:
            results.append(x @ x.T)
        if "convolution" in program_text:
            results.append(operator_programs.convolve(image, kernel))
        return results

    shapes = (matrix_size, matrix_size), (matrix_size // 16, 24, 24, 48), (3, 3, 48, 48)
    return suites.trace_program(warm_up, [programs.Input(shape, jnp.bfloat16) for shape in shapes])


def measure_program(options, cache_directory, emit):
    function, inputs = suites.build_program(options.program, options.size)
    generator = np.random.default_rng(0)
    arrays = jax.tree.map(lambda spec: spec.draw(generator), inputs)
    leaves, traced = jax.tree.leaves(arrays), suites.trace_program(function, inputs)
    hlo, lowered = suites.lower_to_hlo(traced), traced.lower()
    compile_mode = fcntl.LOCK_SH if options.overlap_compiles else fcntl.LOCK_EX
    for path in get_default_directory().glob("self-test-*.json"):  # all else in the cache starts cold
        shutil.copy(path, cache_directory)
    threshold = {} if options.size == "gpu" else {"autotune_threshold": 0, "autotune_budget": 2}
    with thunkd.embedded(cache_dir=cache_directory, log_level="info", **threshold) as client:
        device = client.devices()[0].name
        warm_up = trace_warm_up(lowered.as_text(), options.size)
        client.compile(suites.lower_to_hlo(warm_up))
        warm_up.lower().compile()
        buffers, device_arrays = [client.put(array) for array in leaves], jax.device_put(arrays)
        with lock_device(options.lock, compile_mode):
            start = time.perf_counter()
            executable = client.compile(hlo)
            emit(thunkd_compile_s=time.perf_counter() - start, thunkd_temp_bytes=executable.stats.temp_bytes)
            start = time.perf_counter()
            compiled = lowered.compile()
            emit(xla_compile_s=time.perf_counter() - start)
            emit(xla_temp_bytes=compiled.memory_analysis().temp_size_in_bytes)
            cudnn_baseline = getattr(function, "peer", None) and jax.jit(function.peer).lower(*device_arrays).compile()
        with lock_device(options.lock):
            expected = jax.block_until_ready(compiled(*device_arrays))
            emit(xla_ms=time_calls(lambda: compiled(*device_arrays), jax.block_until_ready))
            if cudnn_baseline:
                jax.block_until_ready(cudnn_baseline(*device_arrays))
                emit(cudnn_ms=time_calls(lambda: cudnn_baseline(*device_arrays), jax.block_until_ready))
            actual = executable.launch(*buffers, timeout=RUN_TIMEOUT_SECONDS)
            actual[0].wait()
            emit(thunkd_ms=time_calls(lambda: executable.launch(*buffers), lambda outputs: outputs[0].wait()))
        error, mismatches = compare_results(actual, jax.tree.leaves(expected))
        emit(error=error)
    if not options.no_profile:
        emit(profile=profile_thunks(hlo, leaves, device, cache_directory, options.lock)[:MAX_PROFILE_ROWS])
    if mismatches:
        raise SystemExit(f"results {mismatches[:20]} differ from XLA's; the largest relative error is {error:.2g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", choices=suites.SUITE_OF_PROGRAM, metavar="PROGRAM")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--lock", type=Path, required=True)
    parser.add_argument("--size", default="gpu", choices=programs.SIZES)
    parser.add_argument("--overlap-compiles", action="store_true", help="faster, but both autotuners then see noise")
    parser.add_argument("--no-profile", action="store_true")
    options = parser.parse_args()
    with options.output.open("a") as output, tempfile.TemporaryDirectory() as cache_directory:
        measure_program(options, Path(cache_directory), lambda **row: print(json.dumps(row), file=output, flush=True))


if __name__ == "__main__":
    main()
