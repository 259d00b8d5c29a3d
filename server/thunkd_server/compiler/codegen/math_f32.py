"""The common f32 elementary functions as straight-line vector code, accurate to a few ULP.

Each f32 polynomial is a least-squares fit at Chebyshev nodes, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

from thunkd_server.compiler.codegen.builder import Operand, Value

_EXP = (0.5, 0.166665167, 0.0416662693, 0.00836909842, 0.00139461213)
_EXPM1 = (0.5, 0.166666701, 0.0416666754, 0.00833274983, 0.00138880557, 0.00020078932, 2.50730627e-05)
_LOG = (
    -0.499999881,
    0.333333254,
    -0.25001511,
    0.200020269,
    -0.166105494,
    0.14181453,
    -0.132319912,
    0.12903814,
    -0.0764614195,
)
_TANH = (-0.333333284, 0.133327827, -0.0538524948, 0.0210036356, -0.00610494195)
_SINE = (-0.166666538, 0.0083321156, -0.000195079236)
_COSINE = (-0.5, 0.0416666493, -0.00138874911, 2.44512466e-05)
_ERF = (0.128379166, -0.37612626, 0.112835974, -0.0268543288, 0.00518931216, -0.000801885501, 7.88249745e-05)
_LOG_ERFC = (-1.84960556, -2.6389668, -0.84311825, -0.0415009893, 0.0098912837, -0.00182635535, 0.000185597615)

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB  # times 2^224
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2 = (0.693145751953125, 1.42860682e-06)
_LOG2_E = (1.44269502162933349609375, 1.92596303e-08)
_HALF_PI = (1.57079637050628662109375, -4.37113882867379e-08, -1.71512451e-15)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.builder.emit_intrinsic("fmuladd", a, b, c)


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def clamp(x: Value, low: float, high: float, on_gpu: bool) -> Value:
    """Clamps `x` to [`low`, `high`], propagating NaN."""
    if on_gpu:
        return x.builder.emit_intrinsic("minimum", x.builder.emit_intrinsic("maximum", x, low), high)
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def fabs(x: Value) -> Value:
    return x.builder.emit_intrinsic("fabs", x)


def copysign(value: Value, sign: Value) -> Value:
    return sign.builder.emit_intrinsic("copysign", value, sign)


def emit_slow_path(result: Value, is_valid: Value, slow_path: Callable[[], Value]) -> Value:
    """Returns `result` in lanes where `is_valid`, else `slow_path()`, which runs only if a lane needs it."""
    merged = result.builder.create_variable(result)
    with result.builder.emit_if((~is_valid).any()):
        merged.store(is_valid.select(result, slow_path()))
    return merged.load()


def _reduce_exp_argument(x: Value) -> tuple[Value, Value]:
    """Range reduction: e^x = 2^n * (1 + r). Returns a float with n in its low bits, and r."""
    shifted = fma(x, _LOG2_E[0], _ROUNDING_BIAS)
    rounded = shifted - _ROUNDING_BIAS
    reduced = fma(rounded, -_LN2[1], fma(rounded, -_LN2[0], x))
    return shifted, fma(evaluate_polynomial(reduced, _EXP), reduced * reduced, reduced)


def _emit_power_of_two(shifted: Value) -> Value:
    return ((shifted.bitcast("i32") << 23) + 0x3F800000).bitcast("float")


def exp(x: Value, on_gpu: bool) -> Value:
    x = clamp(x, -104.5, 89.0, on_gpu)
    if on_gpu:
        power = x * _LOG2_E[0]
        rounding_error = fma(x, _LOG2_E[1], fma(x, _LOG2_E[0], -power))
        return x.builder.call_per_lane("llvm.nvvm.ex2.approx.f32", power) * fma(rounding_error, math.log(2), 1.0)
    shifted, expm1_reduced = _reduce_exp_argument(x)
    fraction = expm1_reduced + 1.0
    # Two factors, so that results near overflow and subnormal ones are right.
    exponent = shifted.bitcast("i32") << 23
    half = (shifted.bitcast("i32") >> 1) << 23
    first, second = ((part + 0x3F800000).bitcast("float") for part in (half, exponent - half))
    # Some processors are slow to underflow, and masked scores would do so all the time.
    return fraction * first * (x < -104.0).select(0.0, second)


def expm1(x: Value, on_gpu: bool) -> Value:
    near_zero = copysign(fma(evaluate_polynomial(x, _EXPM1), x * x, x), x)
    return (fabs(x) < 0.7).select(near_zero, exp(x, on_gpu) - 1.0)


def _emit_normal_log(x: Value, extra_exponent: Value | None = None) -> Value:
    bits = x.bitcast("i32")
    scale = (bits - 0x3F3504F3) & 0xFF800000  # scales the mantissa into [sqrt(1/2), sqrt(2))
    reduced = (bits - scale).bitcast("float") - 1.0
    exponent = x.builder.emit_binary("ashr", scale, 23).cast("sitofp", "float")
    exponent = exponent + extra_exponent if extra_exponent else exponent
    small = fma(evaluate_polynomial(reduced, _LOG), reduced * reduced, exponent * _LN2[1]) + reduced
    return fma(exponent, _LN2[0], small)


def _emit_general_log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    extra_exponent = subnormal.select(x.builder.constant("float", -23), 0.0)
    result = _emit_normal_log(subnormal.select(x * 2.0**23, x), extra_exponent)
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def log(x: Value, on_gpu: bool) -> Value:
    if on_gpu:
        return _emit_general_log(x)
    return emit_slow_path(_emit_normal_log(x), (x >= 2.0**-126) & (x < math.inf), lambda: _emit_general_log(x))


def log1p(x: Value, on_gpu: bool) -> Value:
    return correct_log_of_sum(x, log(x + 1.0, on_gpu))


def correct_log_of_sum(x: Value, log_of_sum: Value) -> Value:
    """Returns log1p(x), in f32 or f64, by adding the rounding error of 1 + x to `log_of_sum`, which is log(1 + x)."""
    total, limit = x + 1.0, 2.0**24 if x.element_type == "float" else 2.0**53
    corrected = log_of_sum + (x - (total - 1.0)) / total
    return total.equals(1.0).select(x, ((total > 0.0) & (total < limit)).select(corrected, log_of_sum))


def tanh(x: Value, on_gpu: bool) -> Value:
    abs_x = fabs(x)
    if not on_gpu:
        shifted, expm1_reduced = _reduce_exp_argument((abs_x > 10.0).select(10.0, abs_x) * 2.0)
        scale = _emit_power_of_two(shifted)
        exp_term = fma(scale, expm1_reduced, scale - 1.0)  # e^2x - 1, with no cancellation
        return copysign(exp_term / (exp_term + 2.0), x)
    square = abs_x * abs_x
    near_zero = fma(evaluate_polynomial(square, _TANH) * square, abs_x, abs_x)
    exp_term = x.builder.call_per_lane("llvm.nvvm.ex2.approx.ftz.f32", abs_x * (2 * _LOG2_E[0]))
    large_result = fma(x.builder.call_per_lane("llvm.nvvm.rcp.approx.ftz.f", exp_term + 1.0), -2.0, 1.0)
    return copysign((abs_x < 0.625).select(near_zero, large_result), x)


def erf(x: Value, on_gpu: bool) -> Value:
    abs_x = (fabs(x) > 4.0).select(4.0, fabs(x))
    near_zero = fma(evaluate_polynomial(abs_x * abs_x, _ERF), abs_x, abs_x)
    log_erfc = evaluate_polynomial(abs_x - 1.0, _LOG_ERFC)
    if on_gpu:
        large_result = 1.0 - exp(log_erfc, on_gpu)
    else:
        shifted, expm1_reduced = _reduce_exp_argument(log_erfc)
        large_result = fma(_emit_power_of_two(shifted), -1.0 - expm1_reduced, 1.0)
    return copysign((abs_x < 1.0).select(near_zero, large_result), x)


def _reduce_large_angle(abs_x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiplies the mantissa by the 96 bits of 2/pi that matter at its exponent."""
    builder, bits = abs_x.builder, abs_x.bitcast("i32")
    shift = 254 - (bits >> 23)
    table = [_TWO_OVER_PI >> (26 + 32 * word) & 0xFFFFFFFF for word in range(7)]
    words = []
    for word in range(4):
        selected = builder.constant("i32", table[word])
        for skipped in range(1, 4):
            selected = (shift >= 32 * skipped).select(table[word + skipped], selected)
        words.append(selected)
    mantissa = (bits & 0x7FFFFF | 0x800000).cast("zext", "i64")
    low, middle, high = (
        builder.emit_intrinsic("fshr", words[word + 1], words[word], shift).cast("zext", "i64") * mantissa
        for word in range(3)
    )
    phase = (low >> 32) + middle + (high << 32)  # in units of pi/2, times 2^62
    quadrant = (phase + 2**61) >> 62
    angle = (phase - (quadrant << 62)).cast("sitofp", "double") * (math.pi / 2**63)
    return quadrant.cast("trunc", "i32"), angle.cast("fptrunc", "float")


def _emit_shifted_sin(x: Value, quarter_turns: int) -> Value:
    """sin(|x| + quarter_turns * pi/2)."""
    builder, abs_x = x.builder, fabs(x)
    shifted = fma(abs_x, 2 / math.pi, _ROUNDING_BIAS)
    reduced = abs_x
    for part in _HALF_PI:
        reduced = builder.emit_intrinsic("fma", shifted - _ROUNDING_BIAS, -part, reduced)
    quadrants, angles = builder.create_variable(shifted.bitcast("i32")), builder.create_variable(reduced)
    is_large = (abs_x > 2.0**16) & (abs_x < math.inf)
    with builder.emit_if(is_large.any()):
        for variable, exact in zip((quadrants, angles), _reduce_large_angle(abs_x), strict=True):
            variable.store(is_large.select(exact, variable.load()))
    quadrant, angle = quadrants.load() + quarter_turns, angles.load()
    square = angle * angle
    sine = fma(evaluate_polynomial(square, _SINE) * square, angle, angle)
    cosine = fma(evaluate_polynomial(square, _COSINE), square, 1.0)
    return ((quadrant & 1).equals(0).select(sine, cosine).bitcast("i32") ^ (quadrant & 2) << 30).bitcast("float")


def sin(x: Value, on_gpu: bool) -> Value:
    return (_emit_shifted_sin(x, 0).bitcast("i32") ^ x.bitcast("i32") & 0x80000000).bitcast("float")


def cos(x: Value, on_gpu: bool) -> Value:
    return _emit_shifted_sin(x, 1)


def rsqrt(x: Value, on_gpu: bool) -> Value:
    return (
        x.builder.call_per_lane("llvm.nvvm.rsqrt.approx.f", x) if on_gpu else 1.0 / x.builder.emit_intrinsic("sqrt", x)
    )


FUNCTIONS: dict[str, Callable[[Value, bool], Value]] = {
    "cosine": cos,
    "erf": erf,
    "exponential": exp,
    "exponential-minus-one": expm1,
    "log": log,
    "log-plus-one": log1p,
    "rsqrt": rsqrt,
    "sine": sin,
    "tanh": tanh,
}
