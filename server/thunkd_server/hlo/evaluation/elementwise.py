"""Elementwise operations. Floats are computed in f64 and rounded once, so they are as accurate as the type allows."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.evaluation.values import (
    EvaluationRule,
    convert,
    round_to_odd,
    to_bits,
    to_total_order_key,
    widen_array,
)
from thunkd_server.hlo.ir import Instruction

Array = np.ndarray


def _make_widening_rule(function: Callable[..., Array]) -> EvaluationRule:
    return lambda instruction, *operands: convert(function(*map(widen_array, operands)), instruction.shape.dtype)


def _make_native_f32_rule(function: Callable[..., Array]) -> EvaluationRule:
    """For the operations that NumPy already rounds correctly in f32."""
    widening_rule = _make_widening_rule(function)
    return lambda instruction, *operands: (
        function(*operands) if instruction.shape.dtype is DType.F32 else widening_rule(instruction, *operands)
    )


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.complex128)
    result.real, result.imag = real, imaginary
    return result


def _maximum(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _minimum(a: Array, b: Array) -> Array:
    return -_maximum(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


def _divide(a: Array, b: Array) -> Array:
    """Integer division truncates. As in XLA, x / 0 has all bits set, and INT_MIN / -1 is INT_MIN."""
    if a.dtype.kind in "fc":
        return a / b
    divisor = np.where(b == 0, 1, b)
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, divisor)) // divisor)


def _remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "fc":
        return np.power(base, exponent)
    negative_power = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, negative_power, np.power(base, np.maximum(exponent, 0)))


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, x / np.abs(x) if x.dtype.kind == "c" else np.sign(x))


def _round_half_away(x: Array) -> Array:
    integral = np.trunc(x)
    return np.where(np.abs(x - integral) >= 0.5, integral + np.sign(x), integral)


def _atan2(y: Array, x: Array) -> Array:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex log1p forms 1 + x, which loses a small x.
    near_zero = _complex(np.log1p(x.real * (2 + x.real) + x.imag * x.imag) / 2, np.arctan2(x.imag, 1 + x.real))
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _evaluate_fma(instruction: Instruction, a: Array, b: Array, c: Array) -> Array:
    if instruction.shape.dtype is DType.F64:
        return np.vectorize(_compute_exact_fma, otypes=[np.float64])(a, b, c)
    product, addend = widen_array(a) * widen_array(b), widen_array(c)  # the product is exact
    total = product + addend
    from_addend = total - product
    error = (product - (total - from_addend)) + (addend - from_addend)
    return convert(round_to_odd(total, error), instruction.shape.dtype)


def _compute_exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


_DIRECTIONS = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def _evaluate_compare(instruction: Instruction, a: Array, b: Array) -> Array:
    key = to_total_order_key if instruction.attrs["total_order"] else widen_array
    return _DIRECTIONS[instruction.attrs["direction"]](key(a), key(b))


def _make_bitwise_rule(function: Callable[..., Array]) -> EvaluationRule:
    """`function` takes the width of the type, then each operand's bits as u64."""

    def rule(instruction: Instruction, *operands: Array) -> Array:
        dtype = instruction.shape.dtype
        return convert(function(dtype.bits, *(to_bits(operand).astype(np.uint64) for operand in operands)), dtype)

    return rule


def _shift_right_arithmetic(width: int, value: Array, amount: Array) -> Array:
    signed = (value << (64 - width)).astype(np.int64) >> (64 - width)
    return signed >> np.minimum(amount, width - 1).astype(np.int64)


def _count_leading_zeros(width: int, value: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return width - np.bitwise_count(value)


def _evaluate_mulhi(instruction: Instruction, a: Array, b: Array) -> Array:
    dtype = instruction.shape.dtype
    high = widen_array(a).astype(object) * widen_array(b).astype(object) >> dtype.bits
    return convert(np.asarray(high, np.int64 if dtype.is_signed else np.uint64), dtype)


def _evaluate_bitcast_convert(instruction: Instruction, x: Array) -> Array:
    source, target = instruction.operands[0].shape.dtype, instruction.shape.dtype
    if source.bits == target.bits:
        return x.view(target.numpy)
    # Narrow elements fill a wide one from its least significant end.
    data: Array = np.ascontiguousarray(x).ravel().view(np.uint8)
    if source.bits == 4:
        data = data[::2] & 0xF | data[1::2] << 4
    if target.bits == 4:
        data = np.stack([data & 0xF, data >> 4], axis=-1).ravel()
    return data.view(target.numpy).reshape(instruction.shape.dims)


def _evaluate_reduce_precision(instruction: Instruction, x: Array) -> Array:
    dtype = instruction.shape.dtype
    info = dtype.limits
    exponent_bits, dropped_bits = instruction.attrs["exponent_bits"], info.nmant - instruction.attrs["mantissa_bits"]
    bits = to_bits(x).astype(np.uint64)
    if dropped_bits > 0:
        bits = (bits + (bits >> dropped_bits & 1) + (1 << dropped_bits - 1) - 1) >> dropped_bits << dropped_bits
    value = widen_array(np.asarray(bits).astype(f"u{dtype.itemsize}").view(dtype.numpy))
    if exponent_bits < info.nexp:
        bias = (1 << exponent_bits - 1) - 1
        value = np.where(np.abs(value) >= 2.0 ** (bias + 1), np.copysign(np.inf, value), value)
        value = np.where(np.abs(value) < 2.0 ** (1 - bias), np.copysign(0.0, value), value)
    return np.where(np.isnan(x), x, convert(value, dtype))


def _evaluate_stochastic_convert(instruction: Instruction, x: Array, random: Array) -> Array:
    fraction, integral = np.modf(np.abs(widen_array(x)))
    rounds_up = random < convert(np.ldexp(fraction, 8 * random.itemsize), instruction.operands[1].shape.dtype)
    return convert(np.copysign(integral + rounds_up, widen_array(x)), instruction.shape.dtype)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "negate": np.negative,
    "sign": _sign,
    "ceil": np.ceil,
    "floor": np.floor,
    "round-nearest-afz": _round_half_away,
    "round-nearest-even": np.rint,
    "is-finite": np.isfinite,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),  # SciPy's would cost every compile its import
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "exp2": np.exp2,
    "log": np.log,
    "log-plus-one": _log1p,
    "log2": np.log2,
    "logistic": lambda x: np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "atan2": _atan2,
    "real": np.real,
    "imag": np.imag,
    "complex": _complex,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "remainder": _remainder,
    "power": _power,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
}

RULES: dict[str, EvaluationRule] = {
    opcode: _make_widening_rule(function) for opcode, function in _FUNCTIONS.items()
} | {
    "add": _make_native_f32_rule(np.add),
    "subtract": _make_native_f32_rule(np.subtract),
    "multiply": _make_native_f32_rule(np.multiply),
    "divide": _make_native_f32_rule(_divide),
    "maximum": _make_native_f32_rule(_maximum),
    "minimum": _make_native_f32_rule(_minimum),
    "fma": _evaluate_fma,
    "mulhi": _evaluate_mulhi,
    "compare": _evaluate_compare,
    "select": lambda instruction, condition, on_true, on_false: np.where(condition, on_true, on_false),
    # NumPy, like XLA, gives 0 for a shift past the width.
    "shift-left": _make_bitwise_rule(lambda width, value, amount: value << amount),
    "shift-right-logical": _make_bitwise_rule(lambda width, value, amount: value >> amount),
    "shift-right-arithmetic": _make_bitwise_rule(_shift_right_arithmetic),
    "popcnt": _make_bitwise_rule(lambda width, value: np.bitwise_count(value)),
    "count-leading-zeros": _make_bitwise_rule(_count_leading_zeros),
    "convert": lambda instruction, x: convert(x, instruction.shape.dtype),
    "bitcast-convert": _evaluate_bitcast_convert,
    "reduce-precision": _evaluate_reduce_precision,
    "stochastic-convert": _evaluate_stochastic_convert,
}
