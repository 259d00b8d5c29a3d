"""Runs the optimization pipeline on HLO text, and checks with the evaluator that the results are unchanged."""

from collections import Counter

import numpy as np

from thunkd_server.compiler.passes.optimization_pipeline import build_optimization_pipeline
from thunkd_server.compiler.passes.pass_pipeline import run_pipeline
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.loader import load_module

STRUCTURAL_OPCODES = ("parameter", "constant", "tuple", "get-tuple-element")
SPECIAL_VALUES = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -1.5])


def format_binary_computation(name, opcode, dtype="f32"):
    return f"{name} {{ a = {dtype}[] parameter(0) b = {dtype}[] parameter(1) ROOT c = {dtype}[] {opcode}(a, b) }}\n"


ADD = format_binary_computation("add", "add")


def parse_entry(entry, computations="", header=""):
    return load_module(f"HloModule m{header}\n{computations}\nENTRY main {{\n{entry}\n}}".encode())


def optimize_module(module, **options):
    run_pipeline(build_optimization_pipeline(Target("sm_90"), CompileOptions(**options)), [module], verify_each=True)
    return module


def make_integer_valued_arguments(module):
    """Returns arguments with small integer values, so that every summation order is exact."""
    rng = np.random.default_rng(0)
    shapes = [
        leaf for parameter in module.entry.parameters for _, leaf in parameter.shape.iter_leaves() if leaf.dtype.bits
    ]
    arrays = []
    for shape in shapes:
        real, imaginary = rng.integers(-4, 5, (2, *shape.dims))
        values = real + 1j * imaginary if shape.dtype.is_complex else real
        arrays.append(np.asarray(values).astype(shape.dtype.numpy))
    return arrays


def assert_same(actual, expected, rtol=0.0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if rtol:
        np.testing.assert_allclose(actual.astype(np.complex128), expected.astype(np.complex128), rtol, rtol * 1e-30)
    elif "float" in actual.dtype.name:
        with np.errstate(invalid="ignore"):  # signalling NaN
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
    else:
        np.testing.assert_array_equal(actual, expected)


def optimize_and_verify(entry, computations="", arrays=None, rtol=0.0, **options):
    """Returns the optimized module, after asserting that it evaluates to the same results as the original."""
    module = parse_entry(entry, computations)
    arrays = make_integer_valued_arguments(module) if arrays is None else [np.asarray(array) for array in arrays]
    expected = evaluate_module(module, arrays)
    for actual_array, expected_array in zip(
        evaluate_module(optimize_module(module, **options), arrays), expected, strict=True
    ):
        assert_same(actual_array, expected_array, rtol)
    return module


def optimize_and_evaluate(entry, computations="", arrays=()):
    return evaluate_module(optimize_module(parse_entry(entry, computations)), [np.asarray(array) for array in arrays])


def list_opcodes(computation):
    """Returns the opcodes of `computation` in order, without STRUCTURAL_OPCODES."""
    return [
        instruction.opcode
        for instruction in computation.get_instructions()
        if instruction.opcode not in STRUCTURAL_OPCODES
    ]


def count_opcodes(module):
    return Counter(opcode for computation in module.get_computations() for opcode in list_opcodes(computation))


def get_only_instruction(computation, opcode):
    (matching,) = [instruction for instruction in computation.get_instructions() if instruction.opcode == opcode]
    return matching
