import itertools

import numpy as np
import pytest

from tests.passes.helpers import (
    SPECIAL_VALUES,
    assert_same,
    count_opcodes,
    format_binary_computation,
    optimize_and_evaluate,
    optimize_and_verify,
)
from thunkd_proto.dtypes import BY_NAME
from thunkd_server.compiler.passes.hlo_query import get_integer_limits


def format_op(opcode, *shapes, result=None, attributes=""):
    parameters = "\n".join(f"x{index} = {shape} parameter({index})" for index, shape in enumerate(shapes))
    operands = ", ".join(f"x{index}" for index in range(len(shapes)))
    return f"{parameters}\nROOT r = {result or shapes[0]} {opcode}({operands}){attributes}"


def cast_array(values, name):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(BY_NAME[name].numpy)


def make_integer_edge_pairs(name):
    lowest, highest = get_integer_limits(BY_NAME[name])
    values = {lowest, lowest + 1, highest, highest - 1, highest // 3, 0, 1, 2, 3, 7, max(lowest, -1), max(lowest, -2)}
    pairs = np.array(list(itertools.product(values, repeat=2)), np.int64 if lowest else np.uint64)
    return [cast_array(column, name) for column in pairs.T]


@pytest.mark.parametrize(("dtype", "rtol"), [("bf16", 8e-3), ("f32", 1e-6), ("f64", 2e-15)])
@pytest.mark.parametrize("opcode", ["asin", "acos", "asinh", "acosh", "atanh", "sinh", "cosh", "exp2", "log2"])
def test_real_functions(opcode, dtype, rtol):
    magnitudes = np.array([0, 1e-30, 1e-4, 0.3, 0.999, 1, 1.001, 3, 19, 21, 89, 710, 1e7, 1e25, 3e38, np.inf, np.nan])
    x = cast_array(np.concatenate([magnitudes, -magnitudes]), dtype)
    optimize_and_verify(format_op(opcode, f"{dtype}[{x.size}]"), arrays=[x], rtol=rtol)


def test_log2_is_exact_at_powers_of_two():
    exponents = np.arange(-149, 128, dtype=np.float32)
    assert_same(
        optimize_and_evaluate(format_op("log2", f"f32[{exponents.size}]"), arrays=[np.exp2(exponents)])[0], exponents
    )


@pytest.mark.parametrize("dtype", ["s4", "u8", "s16", "s32", "u32", "s64", "u64"])
@pytest.mark.parametrize("opcode", ["power", "mulhi"])
def test_integer_operations(opcode, dtype):
    a, b = make_integer_edge_pairs(dtype)
    assert opcode not in count_opcodes(
        optimize_and_verify(format_op(opcode, *[f"{dtype}[{a.size}]"] * 2), arrays=[a, b])
    )


def test_clamp_keeps_nan_and_prefers_the_upper_bound():
    optimize_and_verify(
        format_op("clamp", *["f32[512]"] * 3), arrays=[grid.ravel() for grid in np.meshgrid(*[SPECIAL_VALUES] * 3)]
    )


@pytest.mark.parametrize("dtype", ["f8e4m3fn", "f8e5m2", "bf16", "f16", "f32", "f64"])
@pytest.mark.parametrize(("exponent", "mantissa"), [(5, 10), (8, 7), (4, 0), (2, 1), (11, 52)])
def test_reduce_precision(dtype, exponent, mantissa):
    f16_samples = np.arange(0, 2**16, 7, dtype=np.uint16).view(np.float16)
    x = cast_array(np.concatenate([SPECIAL_VALUES, f16_samples]), dtype)
    attributes = f", exponent_bits={exponent}, mantissa_bits={mantissa}"
    optimize_and_verify(format_op("reduce-precision", f"{dtype}[{x.size}]", attributes=attributes), arrays=[x])


def test_stochastic_convert():
    x = np.float32([0.25, 0.25, -1.75, -1.75, 3, 127.5, -1e9, np.nan])
    random = np.uint32([2**30 - 1, 2**30, 0, 2**32 - 1, 0, 0, 0, 0])
    (result,) = optimize_and_evaluate(
        format_op("stochastic-convert", "f32[8]", "u32[8]", result="s8[8]"), arrays=[x, random]
    )
    assert result.tolist() == [1, 0, -2, -1, 3, 127, -128, 0]


@pytest.mark.parametrize(
    ("wide", "narrow"), [("f64[3]", "s16[3,4]"), ("s8[3]", "u4[3,2]"), ("u32[]", "u8[4]"), ("c128[3]", "c64[3,2]")]
)
def test_bitcast_between_widths(wide, narrow):
    optimize_and_verify(format_op("bitcast-convert", wide, result=narrow))
    optimize_and_verify(format_op("bitcast-convert", narrow, result=wide))


def make_complex_grid(parts):
    parts = np.concatenate([parts, np.negative(parts)])
    return np.array([complex(re, im) for re, im in itertools.product(parts, repeat=2)])


NUMPY_FUNCTIONS = {
    "abs": np.abs, "exponential": np.exp, "log": np.log, "sqrt": np.sqrt, "sine": np.sin, "cosine": np.cos,
    "tan": np.tan, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asin": np.arcsin, "acos": np.arccos,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
}  # fmt: skip


@pytest.mark.parametrize("opcode", NUMPY_FUNCTIONS)
def test_complex_functions_follow_c99_through_overflow_cuts_and_infinities(opcode):
    z = cast_array(make_complex_grid([0, 1e-25, 1e-3, 0.7, 1, 1.2, 13, 89, 1e25, 3e38, np.inf]), "c64")
    (actual,) = optimize_and_evaluate(
        format_op(opcode, f"c64[{z.size}]", result=f"f32[{z.size}]" if opcode == "abs" else None), arrays=[z]
    )
    with np.errstate(all="ignore"):
        expected = NUMPY_FUNCTIONS[opcode](z.astype(np.complex128)).astype(actual.dtype)
    unspecified_sign = ~np.isfinite(z) & np.isnan(expected)
    for part in (np.real, np.imag):
        actual_part, expected_part = (
            np.where(unspecified_sign, np.abs(part(array)), part(array)) for array in (actual, expected)
        )
        np.testing.assert_allclose(actual_part, expected_part, rtol=4e-6, atol=1e-37)


@pytest.mark.parametrize(
    "opcode", ["exponential-minus-one", "log-plus-one", "logistic", "rsqrt", "cbrt", "sign", "negate", "exp2", "log2"]
)
def test_other_complex_functions(opcode):
    z = make_complex_grid([1e-3, 0.3, 0.9, 2.5])
    optimize_and_verify(format_op(opcode, f"c128[{z.size}]"), arrays=[z], rtol=1e-12)


def test_complex_expm1_and_log1p_keep_their_digits_near_zero():
    z = np.complex64([1e-10 + 2e-10j])
    for opcode in ("exponential-minus-one", "log-plus-one"):
        np.testing.assert_allclose(optimize_and_evaluate(format_op(opcode, "c64[1]"), arrays=[z])[0], z, rtol=1e-6)


@pytest.mark.parametrize("opcode", ["add", "subtract", "multiply", "divide", "power", "atan2", "maximum", "minimum"])
def test_complex_arithmetic(opcode):
    z, w = (grid.ravel() for grid in np.meshgrid(make_complex_grid([0.3, 2.5]), make_complex_grid([0.4, 2]) + 0.1))
    optimize_and_verify(format_op(opcode, *[f"c128[{z.size}]"] * 2), arrays=[z, w], rtol=1e-13)


def test_complex_division_at_the_extremes():
    z = np.complex64([3e38 + 3e38j, 1e-30 + 1e-30j, 1 + 1j, 1 - 1j, complex(np.inf, 1)])
    w = np.complex64([3e38 + 3e38j, 1e-30j, complex(np.inf, np.inf), 0, 1 + 1j])
    expected = np.complex64([1, 1 - 1j, 0, complex(np.inf, -np.inf), complex(np.inf, -np.inf)])
    assert_same(optimize_and_evaluate(format_op("divide", "c64[5]", "c64[5]"), arrays=[z, w])[0], expected)


@pytest.mark.parametrize(("source", "result"), [("c64", "c128"), ("c128", "s8"), ("c64", "pred"), ("bf16", "c64")])
def test_complex_convert(source, result):
    optimize_and_verify(format_op("convert", f"{source}[40]", result=f"{result}[40]"))


@pytest.mark.parametrize("opcode", ["add", "multiply"])
def test_complex_scatter_becomes_real(opcode):
    module = optimize_and_verify(
        """x = c64[5] parameter(0) i = s32[7,1] parameter(1) u = c64[7] parameter(2)
        ROOT r = c64[5] scatter(x, i, u), update_window_dims={}, inserted_window_dims={0},
          scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=combine""",
        format_binary_computation("combine", opcode, "c64"),
    )
    scatters = [instruction for instruction in module.entry.get_instructions() if instruction.opcode == "scatter"]
    assert scatters
    assert not any(operand.shape.dtype.is_complex for scatter in scatters for operand in scatter.operands)


@pytest.mark.parametrize(
    "types",
    ["c64 c64 c64", "c64 f32 c128", "c128 c128 c64", "bf16 f32 f32", "f32 f32 bf16", "s8 u8 s32", "s32 s32 s8",
     "s32 f16 f16", "f8e4m3fn f8e5m2 bf16", "f32 f32 s32", "pred pred pred", "bf16 bf16 f16"],
)  # fmt: skip
def test_dots_come_to_have_operands_of_one_real_type(types):
    lhs, rhs, result = types.split()
    attributes = ", lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    module = optimize_and_verify(
        format_op("dot", f"{lhs}[3,4]", f"{rhs}[4,2]", result=f"{result}[3,2]", attributes=attributes)
    )
    dots = [instruction for instruction in module.entry.get_instructions() if instruction.opcode == "dot"]
    assert dots
    for dot in dots:
        (dtype,) = {operand.shape.dtype for operand in dot.operands}
        assert (dtype.is_float or dtype.is_integer) and dtype.bits <= dot.shape.dtype.bits
