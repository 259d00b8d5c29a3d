"""Compiles and runs HLO in this process, on the host or the simulated GPU, and compares it with the evaluator."""

import functools
import os

import ml_dtypes
import numpy as np

from thunkd_proto.dtypes import BY_NUMPY, DType
from thunkd_server.compiler.compile import DEFAULT_OPTIONS, CompilationObserver, compile_module
from thunkd_server.executable.serialization import deserialize_executable, serialize_executable
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.ir import Module
from thunkd_server.hlo.loader import load_module
from thunkd_server.runtime.devices import open_device

REAL_GPU = os.environ.get("THUNKD_TEST_REAL_GPU") == "1"

TOLERANCE_IN_EPSILONS = 64
"""Allows for reordered sums and for elementary function error. Types under 32 bits use its square root."""

_kernels_by_target = {}


class VerifyingObserver(CompilationObserver):
    verify_each_pass = True


@functools.cache
def get_device(name):
    """The process's one Device for "host" or "sim"."""
    if name == "host":
        return open_device("host:0")
    if not REAL_GPU:
        from tests import sim

        sim.install()
    return open_device("cuda:0")


def parse_hlo(hlo):
    return load_module(hlo.encode() if isinstance(hlo, str) else hlo)


def compile_hlo(hlo, device="host", options=DEFAULT_OPTIONS, selector=None):
    """`hlo` is text, bytes, or a Module, which is consumed."""
    target = get_device(device).target
    return compile_module(
        hlo if isinstance(hlo, Module) else parse_hlo(hlo),
        target,
        options,
        VerifyingObserver(),
        _kernels_by_target.setdefault(target, {}),
        selector,
    )


def upload_array(device, array):
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    memory = device.allocate(data.size)
    device.write(memory, 0, data.data)
    return memory


def download_array(device, memory, array_type):
    data = np.empty(memory.size, np.uint8)
    device.read(memory, 0, data.data)
    return data.view(array_type.dtype.numpy).reshape(array_type.dims)


def run_executable(executable, arrays, device="host", runs=1):
    """Returns the results of each run. No buffer is freed until the end, so each run uses different addresses."""
    opened_device = get_device(device)
    loaded_executable = opened_device.load(executable)
    live_buffers, all_results = [], []
    try:
        for _ in range(runs):
            argument_pairs = zip(executable.arguments, arrays, strict=True)
            arguments = [
                upload_array(opened_device, np.asarray(array, entry_buffer.type.dtype.numpy))
                for entry_buffer, array in argument_pairs
            ]
            results = loaded_executable.launch(arguments)
            live_buffers += results + [
                a for a, entry_buffer in zip(arguments, executable.arguments, strict=True) if not entry_buffer.donated
            ]
            opened_device.synchronize()
            all_results.append(
                [download_array(opened_device, r, p.type) for r, p in zip(results, executable.results, strict=True)]
            )
    finally:
        for memory in live_buffers:
            opened_device.free(memory)
        loaded_executable.unload()
    return all_results


def run_module(hlo, arrays, device="host", options=DEFAULT_OPTIONS):
    return run_executable(compile_hlo(hlo, device, options), arrays, device)[0]


def make_random_array(shape, rng):
    if shape.dtype.is_complex:
        values = rng.standard_normal(shape.dims) + 1j * rng.standard_normal(shape.dims)
    elif shape.dtype.is_float:
        values = rng.standard_normal(shape.dims)
    else:
        values = rng.integers(-8 if shape.dtype.is_signed else 0, 2 if shape.dtype is DType.PRED else 8, shape.dims)
    return np.asarray(values).astype(shape.dtype.numpy)


def make_random_arguments(module, seed=0):
    rng = np.random.default_rng(seed)
    leaves = [leaf for parameter in module.entry.parameters for _, leaf in parameter.shape.iter_leaves()]
    return [make_random_array(leaf, rng) for leaf in leaves if leaf.dtype is not DType.TOKEN]


def assert_close(actual, expected, tolerance=None):
    """Integers must be equal. For floats, `tolerance` is relative to the largest finite magnitude in the array."""
    assert len(actual) == len(expected)
    for index, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        assert (actual_array.dtype, actual_array.shape) == (expected_array.dtype, expected_array.shape), (
            f"result {index}"
        )
        dtype = BY_NUMPY[expected_array.dtype]
        if not (dtype.is_float or dtype.is_complex):
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=f"result {index}")
            continue
        epsilons = TOLERANCE_IN_EPSILONS if dtype.bits >= 32 else TOLERANCE_IN_EPSILONS**0.5
        relative_tolerance = (
            epsilons * float(ml_dtypes.finfo(expected_array.dtype).eps) if tolerance is None else tolerance
        )
        wide_dtype = np.complex128 if dtype.is_complex else np.float64
        actual_array, expected_array = actual_array.astype(wide_dtype), expected_array.astype(wide_dtype)
        scale = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0)
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=0, atol=relative_tolerance * scale, err_msg=f"result {index}"
        )


def assert_matches_evaluator(
    hlo, arrays=None, device="host", *, tolerance=None, options=DEFAULT_OPTIONS, reload=False, selector=None
):
    """Asserts that a run on `device` matches the evaluator, and returns the executable.

    With `reload`, it is also serialized, deserialized and run twice, the second time at different addresses.
    """
    module = parse_hlo(hlo)
    arrays = make_random_arguments(module) if arrays is None else [np.asarray(array) for array in arrays]
    expected = evaluate_module(module, arrays)
    executable = compile_hlo(hlo, device, options, selector)
    assert_executable_matches(executable, arrays, expected, device, tolerance=tolerance, reload=reload)
    return executable


def assert_executable_matches(executable, arrays, expected, device="host", *, tolerance=None, reload=False):
    runs = run_executable(executable, arrays, device)
    if reload:
        runs += run_executable(deserialize_executable(serialize_executable(executable)), arrays, device, runs=2)
    for results in runs:
        assert_close(results, expected, tolerance)


def get_thunks(executable, kind):
    return [thunk for thunk in executable.thunks.walk() if thunk.kind == kind]
