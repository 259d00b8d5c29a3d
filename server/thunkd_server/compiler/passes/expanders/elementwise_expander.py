"""Expands the real elementwise operations that the emitters do not implement."""

import functools
import math
import operator
from collections.abc import Callable

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.math_ops import atan2, exp, expm1, get_epsilon, is_nan, log, log1p, sqrt
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_elementwise,
    build_op,
    copysign,
    full,
    get_operands,
    get_unsigned_type,
    iota,
    maximum,
    minimum,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction

RULES = RuleSet()

# Above this, exp(-x) is negligible relative to exp(x) in every dtype.
_HYPERBOLIC_EXP_THRESHOLD = 20


def _asin(x: HloOp) -> HloOp:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def _acos(x: HloOp) -> HloOp:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _asinh(x: HloOp) -> HloOp:
    magnitude = abs(x)
    direct = log1p(magnitude + magnitude * magnitude / (1 + sqrt(1 + magnitude * magnitude)))
    return copysign(where(magnitude > 1 / get_epsilon(x), log(magnitude) + math.log(2), direct), x)


def _acosh(x: HloOp) -> HloOp:
    direct = log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1))
    return where(x > 1 / get_epsilon(x), log(x) + math.log(2), direct)


def _atanh(x: HloOp) -> HloOp:
    return (log1p(x) - log1p(-x)) * 0.5


def _half_exp(x: HloOp) -> HloOp:
    """Returns exp(`x`) / 2 without overflowing where only exp(`x`) would."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def _sinh(x: HloOp) -> HloOp:
    magnitude = abs(x)
    expm1_value = expm1(magnitude)
    return copysign(
        where(
            magnitude > _HYPERBOLIC_EXP_THRESHOLD,
            _half_exp(magnitude),
            (expm1_value + expm1_value / (expm1_value + 1)) * 0.5,
        ),
        x,
    )


def _cosh(x: HloOp) -> HloOp:
    magnitude = abs(x)
    return where(
        magnitude > _HYPERBOLIC_EXP_THRESHOLD, _half_exp(magnitude), (exp(magnitude) + 1 / exp(magnitude)) * 0.5
    )


def _exp2(x: HloOp) -> HloOp:
    return build_elementwise("power", 2, x)  # exact at integers, unlike exp(x log 2)


def _log2(x: HloOp) -> HloOp:
    estimate = log(x) / math.log(2)
    rounded = build_op("round-nearest-even", estimate)
    return where(_exp2(rounded).eq(x), rounded, estimate)


_REAL_FUNCTIONS: dict[str, Callable[[HloOp], HloOp]] = {
    "asin": _asin,
    "acos": _acos,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "exp2": _exp2,
    "log2": _log2,
}


def upcast_to_f32(x: HloOp) -> HloOp:
    """Upcasts `x` to f32 if it has fewer than 32 bits, so that a narrow result is rounded only once."""
    return x if x.dtype.bits >= 32 else x.astype(DType.F32)


@RULES.register(*_REAL_FUNCTIONS)
def expand_real_function(instruction: Instruction) -> Instruction | None:
    return (
        _REAL_FUNCTIONS[instruction.opcode](upcast_to_f32(HloOp(instruction.operands[0])))
        .astype(instruction.shape.dtype)
        .instruction
    )


@RULES.register("real", "imag")
def expand_real_or_imag(instruction: Instruction) -> Instruction | None:
    operand = HloOp(instruction.operands[0])
    if operand.dtype.is_complex:
        return None
    return operand.instruction if instruction.opcode == "real" else full(0, operand.dtype, operand.dims).instruction


@RULES.register("clamp")
def expand_clamp(instruction: Instruction) -> Instruction | None:
    low, x, high = get_operands(instruction)
    return minimum(maximum(x, low), high).instruction


@RULES.register("add", "multiply", "maximum", "minimum")
def expand_predicate_arithmetic(instruction: Instruction) -> Instruction | None:
    if instruction.shape.dtype is not DType.PRED:
        return None
    a, b = get_operands(instruction)
    return (a | b if instruction.opcode in ("add", "maximum") else a & b).instruction


@RULES.register("power")
def expand_integer_power(instruction: Instruction) -> Instruction | None:
    if not instruction.shape.dtype.is_integer:
        return None
    base, exponent = get_operands(instruction)
    result, square = full(1, base.dtype, base.dims), base
    for bit in range(base.dtype.bits):
        result = where((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    if base.dtype.is_signed:  # a negative exponent gives a fraction, except for the bases 1 and -1
        result = where((exponent < 0) & abs(base).ne(1), 0, result)
    return result.instruction


def multiply_wide(a: HloOp, b: HloOp) -> tuple[HloOp, HloOp]:
    """Returns the high and low halves of the full product of the unsigned integers `a` and `b`."""
    bits = a.dtype.bits
    if bits < 64:
        wide = get_unsigned_type(2 * bits)
        product = a.astype(wide) * b.astype(wide)
        return (product >> bits).astype(a.dtype), product.astype(a.dtype)
    mask = 2**32 - 1
    a_low, a_high, b_low, b_high = a & mask, a >> 32, b & mask, b >> 32
    first_middle = a_high * b_low + (a_low * b_low >> 32)
    second_middle = a_low * b_high + (first_middle & mask)
    return a_high * b_high + (first_middle >> 32) + (second_middle >> 32), a * b


@RULES.register("mulhi")
def expand_mulhi(instruction: Instruction) -> Instruction | None:
    a, b = get_operands(instruction)
    unsigned = get_unsigned_type(a.dtype.bits)
    high = multiply_wide(a.bitcast(unsigned), b.bitcast(unsigned))[0].bitcast(a.dtype)
    return (high - where(a < 0, b, 0) - where(b < 0, a, 0) if a.dtype.is_signed else high).instruction


@RULES.register("reduce-precision")
def expand_reduce_precision(instruction: Instruction) -> Instruction | None:
    x = HloOp(instruction.operands[0])
    float_info = x.dtype.limits
    bits = x.bitcast(get_unsigned_type(x.dtype.bits))
    if (dropped_bits := float_info.nmant - instruction.attrs["mantissa_bits"]) > 0:
        tie_to_even = (bits >> dropped_bits) & 1
        bits = (bits + tie_to_even + ((1 << (dropped_bits - 1)) - 1)) & -(1 << dropped_bits)
    if instruction.attrs["exponent_bits"] < float_info.nexp:
        bias, reduced_bias = 2 ** (float_info.nexp - 1) - 1, 2 ** (instruction.attrs["exponent_bits"] - 1) - 1
        sign, infinity = bits & (1 << (x.dtype.bits - 1)), full(math.inf, x.dtype).bitcast(bits.dtype)
        exponent = (bits >> float_info.nmant) & (2**float_info.nexp - 1)
        bits = where(
            exponent > bias + reduced_bias, sign | infinity, where(exponent <= bias - reduced_bias, sign, bits)
        )
    return where(is_nan(x), x, bits.bitcast(x.dtype)).instruction


@RULES.register("stochastic-convert")
def expand_stochastic_convert(instruction: Instruction) -> Instruction | None:
    """Rounds away from zero with a probability equal to the fractional part."""
    x, random = get_operands(instruction)
    x = upcast_to_f32(x)
    integer_part = build_op("floor", abs(x))
    threshold = ((abs(x) - integer_part) * 2.0**random.dtype.bits).astype(random.dtype)
    return (
        copysign(where(random < threshold, integer_part + 1, integer_part), x)
        .astype(instruction.shape.dtype)
        .instruction
    )


@RULES.register("bitcast-convert")
def expand_width_changing_bitcast(instruction: Instruction) -> Instruction | None:
    """The narrow values lie along a last dimension, least significant first."""
    x, result_shape = HloOp(instruction.operands[0]), instruction.shape
    if x.dtype is result_shape.dtype:
        return x.instruction
    if x.dtype.bits == result_shape.dtype.bits:
        return None
    bits, unsigned = x.bitcast(get_unsigned_type(x.dtype.bits)), get_unsigned_type(result_shape.dtype.bits)
    if x.dtype.bits > unsigned.bits:
        shifts = iota(bits.dtype, result_shape.dims, x.rank) * unsigned.bits
        return (
            (bits.broadcast(result_shape.dims, range(x.rank)) >> shifts)
            .astype(unsigned)
            .bitcast(result_shape.dtype)
            .instruction
        )
    shifted_words = [
        bits.take(x.rank - 1, index).astype(unsigned) << (index * x.dtype.bits) for index in range(x.dims[-1])
    ]
    return functools.reduce(operator.or_, shifted_words).bitcast(result_shape.dtype).instruction
