"""Runs a case on a device and compares it bitwise with the evaluator, ignoring only the sign and payload of a NaN."""

import dataclasses

import numpy as np
from cachetools import LRUCache

from tests.support.run import VerifyingObserver, download_array, get_device, parse_hlo, upload_array
from thunkd_proto.dtypes import BY_NUMPY
from thunkd_server.compiler.compile import DEFAULT_OPTIONS, compile_module
from thunkd_server.executable.target import Target
from thunkd_server.hlo.evaluator import evaluate_module

OLDER_CPUS = {
    "sse2": ("x86-64", ("sse", "sse2")),
    "avx2": ("haswell", ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse", "sse2", "sse4.1", "sse4.2")),
}
OLDEST_GPU = "sm_80"  # its PTX runs on any later one
_kernel_cache = LRUCache(2000)


def _get_machine_device(machine):
    return get_device("sim" if machine in ("sim", OLDEST_GPU) else "host")


def get_machine_target(machine):
    """`machine` is "sim", OLDEST_GPU, "host", or a key of OLDER_CPUS. Returns None if this CPU lacks its features."""
    if machine == OLDEST_GPU:
        return Target(machine)
    target = _get_machine_device(machine).target
    if machine not in OLDER_CPUS:
        return target
    cpu, features = OLDER_CPUS[machine]
    return dataclasses.replace(target, cpu=cpu, features=features) if set(features) <= set(target.features) else None


def assert_identical(actual, expected, label):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    dtype = BY_NUMPY[expected.dtype].component
    actual, expected = (np.ascontiguousarray(array).reshape(-1).view(dtype.numpy) for array in (actual, expected))
    is_equal = (
        actual.view(f"u{dtype.itemsize}") == expected.view(f"u{dtype.itemsize}")
        if dtype.bits != 4
        else actual == expected
    )
    if dtype.is_float:
        with np.errstate(invalid="ignore"):
            is_equal |= np.isnan(actual) & np.isnan(expected)
    mismatches = np.flatnonzero(~is_equal)
    shown = mismatches[:6]
    assert not mismatches.size, (
        f"{label}: {mismatches.size} of {is_equal.size} differ at {shown}: {actual[shown]} != {expected[shown]}"
    )


def run_and_check_arguments(executable, arrays, device):
    """Returns the results, and asserts that every argument that was not donated is unchanged."""
    program = device.load(dataclasses.replace(executable, target=device.target))
    arguments = [upload_array(device, array) for array in arrays]
    not_donated = [entry for entry in zip(arguments, executable.arguments, arrays, strict=True) if not entry[1].donated]
    results = []
    try:
        results = program.launch(arguments)
        device.synchronize()
        for memory, entry_buffer, array in not_donated:
            assert_identical(download_array(device, memory, entry_buffer.type), array, "an argument was overwritten")
        return [
            download_array(device, memory, entry_buffer.type)
            for memory, entry_buffer in zip(results, executable.results, strict=True)
        ]
    finally:
        for memory in (*results, *(memory for memory, _, _ in not_donated)):
            device.free(memory)
        program.unload()


def check_case(case, machine, options=DEFAULT_OPTIONS):
    """Returns the executable."""
    module = parse_hlo(case.hlo)
    expected = evaluate_module(module, case.arrays)
    executable = compile_module(module, get_machine_target(machine), options, VerifyingObserver(), _kernel_cache)
    for index, (actual, expected_array) in enumerate(
        zip(run_and_check_arguments(executable, case.arrays, _get_machine_device(machine)), expected, strict=True)
    ):
        assert_identical(actual, expected_array, f"result {index}")
    return executable
