"""Vectorized host code for the most used f64 functions, and for f32 pow and atan2.

Arguments outside the range of these formulas fall back to scalar libm calls.
"""

import math
from collections.abc import Callable

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.math_f32 import clamp, copysign, emit_slow_path, evaluate_polynomial, fabs, fma

_ROUNDING_BIAS = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_ONE_BITS = 1023 << 52
_LN2 = (0.6931471803691238, 1.9082149292705877e-10)
_HALF_PI = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_EXP = [1 / math.factorial(power) for power in range(2, 14)]
_ATANH = [2 / power for power in range(3, 23, 2)]
_SINE = [(-1) ** term / math.factorial(2 * term + 1) for term in range(1, 9)]
_COSINE = [(-1) ** term / math.factorial(2 * term) for term in range(1, 9)]
_ATAN = [(-1) ** term / (2 * term + 1) for term in range(1, 20)]


def _emit_libm_fallback(result: Value, is_valid: Value, function: str, *operands: Value) -> Value:
    return emit_slow_path(result, is_valid, lambda: result.builder.call_per_lane(function, *operands))


def _reduce_exp_argument(x: Value) -> tuple[Value, Value]:
    """Range reduction: e^x = 2^n * (1 + r). Returns an integer with n in its low bits, and r."""
    shifted = fma(x, 1 / math.log(2), _ROUNDING_BIAS)
    rounded = shifted - _ROUNDING_BIAS
    reduced = fma(rounded, -_LN2[1], fma(rounded, -_LN2[0], x))
    return shifted.bitcast("i64"), fma(evaluate_polynomial(reduced, _EXP), reduced * reduced, reduced)


def _emit_power_of_two(exponent: Value) -> Value:
    return ((exponent << 52) + _ONE_BITS).bitcast("double")


def exp(x: Value) -> Value:
    exponent, expm1_reduced = _reduce_exp_argument(clamp(x, -746.0, 710.0, on_gpu=False))
    return (expm1_reduced + 1.0) * _emit_power_of_two(exponent >> 1) * _emit_power_of_two(exponent - (exponent >> 1))


def tanh(x: Value) -> Value:
    abs_x = fabs(x)
    exponent, expm1_reduced = _reduce_exp_argument((abs_x > 20.0).select(20.0, abs_x) * 2.0)
    expm1_2x = fma(_emit_power_of_two(exponent), expm1_reduced, _emit_power_of_two(exponent) - 1.0)
    return copysign(expm1_2x / (expm1_2x + 2.0), x)


def _emit_normal_log(x: Value) -> Value:
    bits = x.bitcast("i64")
    scale = (bits - 0x3FE6A09E667F3BCD) & -(1 << 52)  # scales the mantissa into [sqrt(1/2), sqrt(2))
    reduced = (bits - scale).bitcast("double") - 1.0
    exponent = x.builder.emit_binary("ashr", scale, 52).resize("i32").cast("sitofp", "double")
    ratio = reduced / (reduced + 2.0)  # log1p(reduced) = 2 atanh(ratio); 2 ratio = reduced - ratio * reduced
    square = ratio * ratio
    correction = fma(ratio, fma(evaluate_polynomial(square, _ATANH), square, -reduced), exponent * _LN2[1])
    return fma(exponent, _LN2[0], reduced + correction)


def log(x: Value) -> Value:
    return _emit_libm_fallback(_emit_normal_log(x), (x >= 2.0**-1022) & (x < math.inf), "log", x)


def _emit_shifted_sin(x: Value, quarter_turns: int) -> Value:
    """sin(|x| + quarter_turns * pi/2)."""
    angle = fabs(x)
    shifted = fma(angle, 2 / math.pi, _ROUNDING_BIAS)
    for part in _HALF_PI:
        angle = x.builder.emit_intrinsic("fma", shifted - _ROUNDING_BIAS, -part, angle)
    quadrant, square = shifted.bitcast("i64") + quarter_turns, angle * angle
    sine, cosine = (
        fma(evaluate_polynomial(square, _SINE) * square, angle, angle),
        fma(evaluate_polynomial(square, _COSINE), square, 1.0),
    )
    return ((quadrant & 1).equals(0).select(sine, cosine).bitcast("i64") ^ (quadrant & 2) << 62).bitcast("double")


def sin(x: Value) -> Value:
    result = (_emit_shifted_sin(x, 0).bitcast("i64") ^ x.bitcast("i64") & 1 << 63).bitcast("double")
    return _emit_libm_fallback(result, fabs(x) < 2.0**20, "sin", x)


def cos(x: Value) -> Value:
    return _emit_libm_fallback(_emit_shifted_sin(x, 1), fabs(x) < 2.0**20, "cos", x)


def powf(x: Value, y: Value) -> Value:
    base, exponent = (operand.cast("fpext", "double") for operand in (x, y))
    result = exp(exponent * _emit_normal_log(base)).cast("fptrunc", "float")
    return _emit_libm_fallback(result, (x > 0.0) & (x < math.inf) & (fabs(y) < math.inf), "powf", x, y)


def atan2(y: Value, x: Value) -> Value:
    coefficients, function = (_ATAN, "atan2") if x.element_type == "double" else (_ATAN[:8], "atan2f")
    abs_y, abs_x = fabs(y), fabs(x)
    is_swapped = abs_y > abs_x
    low, high = is_swapped.select(abs_x, abs_y), is_swapped.select(abs_y, abs_x)
    is_above_pi_8 = low > high * math.tan(math.pi / 8)  # then reduced by pi/4
    ratio = is_above_pi_8.select(low - high, low) / is_above_pi_8.select(low + high, high)
    square = ratio * ratio
    angle = fma(evaluate_polynomial(square, coefficients) * square, ratio, ratio)
    angle = is_above_pi_8.select(angle + math.pi / 4, angle)
    angle = is_swapped.select(math.pi / 2 - angle, angle)
    result = copysign((x < 0.0).select(math.pi - angle, angle), y)
    return _emit_libm_fallback(result, (abs_y + abs_x > 2.0**-100) & (abs_y + abs_x < math.inf), function, y, x)


FUNCTIONS: dict[tuple[str, str], Callable[..., Value]] = {
    ("cosine", "double"): cos,
    ("exponential", "double"): exp,
    ("log", "double"): log,
    ("sine", "double"): sin,
    ("tanh", "double"): tanh,
    ("atan2", "double"): atan2,
    ("atan2", "float"): atan2,
    ("power", "float"): powf,
}
