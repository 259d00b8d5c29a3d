"""Complex functions in real arithmetic. They avoid needless overflow, and follow C99 at infinities and branch cuts."""

import math
from collections.abc import Callable
from typing import NamedTuple

from thunkd_server.compiler.passes.expanders.math_ops import (
    asinh,
    atan2,
    cos,
    cosh,
    exp,
    expm1,
    get_epsilon,
    is_finite,
    is_infinite,
    log,
    log1p,
    sin,
    sinh,
    sqrt,
)
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    OpOrScalar,
    build_elementwise,
    build_op,
    copysign,
    full,
    maximum,
    minimum,
    where,
)

_LN2 = (math.log(2), 2.3190468138462996e-17)  # its f64 value, and the remainder


class ComplexPair(NamedTuple):
    re: HloOp
    im: HloOp

    def scale_by(self, factor: OpOrScalar) -> "ComplexPair":
        return ComplexPair(self.re * factor, self.im * factor)

    def add_real(self, amount: float) -> "ComplexPair":
        return ComplexPair(self.re + amount, self.im)

    def multiply_by_i(self) -> "ComplexPair":
        return ComplexPair(-self.im, self.re)

    def divide_by_i(self) -> "ComplexPair":
        return ComplexPair(self.im, -self.re)

    def is_zero(self) -> HloOp:
        return self.re.eq(0) & self.im.eq(0)

    def is_finite(self) -> HloOp:
        return is_finite(self.re) & is_finite(self.im)

    def is_infinite(self) -> HloOp:
        return is_infinite(self.re) | is_infinite(self.im)

    def get_max_abs(self) -> HloOp:
        return maximum(abs(self.re), abs(self.im))

    def get_min_abs(self) -> HloOp:
        return minimum(abs(self.re), abs(self.im))

    def full_like(self, value: float) -> "ComplexPair":
        return ComplexPair(full(value, self.re.dtype, self.re.dims), full(0, self.re.dtype, self.re.dims))


def _select(condition: HloOp, on_true: ComplexPair, on_false: ComplexPair) -> ComplexPair:
    return ComplexPair(where(condition, on_true.re, on_false.re), where(condition, on_true.im, on_false.im))


def _multiply_no_nan(large: HloOp, factor: HloOp) -> HloOp:
    """Returns `large` * `factor`, but zero where `factor` is zero, even if `large` is infinite or NaN."""
    return where(factor.eq(0), where(large < 0, -factor, factor), large * factor)


def add(z: ComplexPair, w: ComplexPair) -> ComplexPair:
    return ComplexPair(z.re + w.re, z.im + w.im)


def subtract(z: ComplexPair, w: ComplexPair) -> ComplexPair:
    return ComplexPair(z.re - w.re, z.im - w.im)


def negate(z: ComplexPair) -> ComplexPair:
    return ComplexPair(-z.re, -z.im)


def multiply(z: ComplexPair, w: ComplexPair) -> ComplexPair:
    return ComplexPair(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _project_infinity(z: ComplexPair) -> ComplexPair:
    """Maps each infinite component of `z` to 1 and each other component to 0, keeping the signs."""
    return ComplexPair(*(copysign(is_infinite(component).astype(component.dtype), component) for component in z))


def divide(z: ComplexPair, w: ComplexPair) -> ComplexPair:
    """Smith's method, which never squares the divisor."""
    is_imag_larger = abs(w.re) < abs(w.im)
    dividend, divisor = _select(is_imag_larger, z.divide_by_i(), z), _select(is_imag_larger, w.divide_by_i(), w)
    limits, upscale = z.re.dtype.limits, get_epsilon(z.re) ** -2
    larger, smaller = maximum(z.get_max_abs(), w.get_max_abs()), minimum(z.get_max_abs(), w.get_max_abs())
    # Scaling avoids overflow in the sums, and keeps the digits of products that would be subnormal.
    is_tiny = (smaller < float(limits.tiny) / get_epsilon(z.re)) & (larger < float(limits.max) / 4 / upscale)
    scale = where(larger > float(limits.max) / 2, 0.5, where(is_tiny, upscale, z.full_like(1).re))
    dividend, divisor = dividend.scale_by(scale), divisor.scale_by(scale)
    ratio = divisor.im / divisor.re
    denominator = divisor.re + divisor.im * ratio
    quotient = ComplexPair(
        (dividend.re + dividend.im * ratio) / denominator, (dividend.im - dividend.re * ratio) / denominator
    )

    infinite_quotient = multiply(_project_infinity(z), ComplexPair(w.re, -w.im)).scale_by(math.inf)
    zero_quotient = multiply(z, _project_infinity(ComplexPair(w.re, -w.im)))
    quotient = _select(z.is_infinite() & w.is_finite(), infinite_quotient, quotient)
    quotient = _select(
        z.is_finite() & w.is_infinite(), ComplexPair(*(copysign(0, component) for component in zero_quotient)), quotient
    )
    return _select(w.is_zero(), z.scale_by(copysign(math.inf, w.re)), quotient)


def _compute_squared_ratio(z: ComplexPair) -> HloOp:
    """Returns (min(|re|, |im|) / max(|re|, |im|)) ** 2."""
    large, small = z.get_max_abs(), z.get_min_abs()
    ratio = where(large.eq(small), 1, small / large)
    return ratio * ratio


def modulus(z: ComplexPair) -> HloOp:
    return where(z.is_infinite(), math.inf, z.get_max_abs() * sqrt(1 + _compute_squared_ratio(z)))


def _log_modulus(z: ComplexPair) -> HloOp:
    large, small = z.get_max_abs(), z.get_min_abs()
    near_one = log1p((large - 1) * (large + 1) + small * small) * 0.5
    general = where(z.is_infinite(), math.inf, log(large) + log1p(_compute_squared_ratio(z)) * 0.5)
    return where((large > 0.5) & (large < 2), near_one, general)


def _choose_safe_scale(z: ComplexPair) -> HloOp:
    """Returns a power of two such that z times its cube has a modulus that neither overflows nor is subnormal."""
    magnitude, upscale = z.get_max_abs(), 1 / get_epsilon(z.re)
    return where(
        magnitude > upscale,
        0.5,
        where(magnitude < float(magnitude.dtype.limits.tiny) * upscale, upscale, z.full_like(1).re),
    )


def sign(z: ComplexPair) -> ComplexPair:
    z = z.scale_by(_choose_safe_scale(z))
    magnitude = modulus(z)
    return _select(z.is_zero(), z, ComplexPair(z.re / magnitude, z.im / magnitude))


def _exp(z: ComplexPair) -> ComplexPair:
    magnitude, root = exp(z.re), exp(z.re * 0.5)
    re, im = (
        where(is_infinite(magnitude), root * component * root, magnitude * component)
        for component in (cos(z.im), sin(z.im))
    )
    result = ComplexPair(re, where(z.im.eq(0), z.im, im))
    at_infinity = ComplexPair(magnitude, where(magnitude.eq(0), magnitude, math.nan))
    return _select(is_infinite(z.re) & ~is_finite(z.im), at_infinity, result)


def _expm1(z: ComplexPair) -> ComplexPair:
    direct, half_sine = _exp(z), sin(z.im * 0.5)
    near_zero = expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine
    return ComplexPair(where(abs(z.re) < 1, near_zero, direct.re - 1), direct.im)


def _log(z: ComplexPair) -> ComplexPair:
    return ComplexPair(_log_modulus(z), atan2(z.im, z.re))


def _log1p(z: ComplexPair) -> ComplexPair:
    direct = _log(z.add_real(1))
    near_zero = log1p(z.re * (2 + z.re) + z.im * z.im) * 0.5
    return ComplexPair(where(z.get_max_abs() < 0.5, near_zero, direct.re), direct.im)


def _sqrt(z: ComplexPair) -> ComplexPair:
    # Scaling by a square keeps the sum below from overflowing, and from losing the digits of subnormal parts.
    magnitude, upscale = z.get_max_abs(), 1 / get_epsilon(z.re)
    one = full(1, magnitude.dtype, magnitude.dims)
    scale = where(magnitude > 1, 0.5, where(magnitude < get_epsilon(magnitude), upscale, one))
    scaled = z.scale_by(scale * scale)
    major = sqrt((abs(scaled.re) + modulus(scaled)) * 0.5) / scale
    minor = where(z.is_zero(), 0, abs(z.im) / (2 * major))
    re, im = _select(z.re < 0, ComplexPair(minor, major), ComplexPair(major, minor))
    return _select(is_infinite(z.im), ComplexPair(abs(z.im), z.im), ComplexPair(re, copysign(im, z.im)))


def _reciprocal(z: ComplexPair) -> ComplexPair:
    return divide(z.full_like(1), z)


def _cbrt(z: ComplexPair) -> ComplexPair:
    scale = _choose_safe_scale(z)
    scaled = z.scale_by(scale * scale * scale)
    magnitude, angle = build_op("cbrt", modulus(scaled)), atan2(z.im, z.re) / 3
    root = ComplexPair(magnitude * cos(angle), _multiply_no_nan(magnitude, sin(angle)))
    # One step of Newton's method removes the error of the angle.
    step = subtract(divide(scaled, multiply(root, root)), root).scale_by(1 / 3)
    refined = ComplexPair(root.re + step.re, copysign(root.im + step.im, z.im))
    return _select(step.is_finite(), refined, root).scale_by(1 / scale)


def _exp2(z: ComplexPair) -> ComplexPair:
    """The rounding error of z * log(2) grows with z, so it is computed exactly and applied as a second factor."""
    product = z.scale_by(_LN2[0])
    error = ComplexPair(
        *(build_elementwise("fma", x, _LN2[0], -rounded) + x * _LN2[1] for x, rounded in zip(z, product, strict=True))
    )
    estimate = _exp(product)
    correction = multiply(estimate, _expm1(error))
    corrected = ComplexPair(estimate.re + correction.re, where(z.im.eq(0), z.im, estimate.im + correction.im))
    return _select(correction.is_finite(), corrected, estimate)


def _logistic(z: ComplexPair) -> ComplexPair:
    is_negative = z.re < 0
    exponent = _select(is_negative, z, negate(z))
    decay, half_cosine = _exp(exponent), cos(z.im * 0.5)
    # 1 + decay cancels near the poles, and this form of its real part does not.
    near_pole = expm1(exponent.re) * cos(z.im) + 2 * half_cosine * half_cosine
    denominator = ComplexPair(where(decay.re < -0.3, near_pole, decay.re + 1), decay.im)
    return divide(_select(is_negative, decay, z.full_like(1)), denominator)


def _power(z: ComplexPair, w: ComplexPair) -> ComplexPair:
    logarithm = _log(z)
    re = _multiply_no_nan(logarithm.re, w.re) - logarithm.im * w.im
    result = _exp(ComplexPair(re, _multiply_no_nan(logarithm.re, w.im) + _multiply_no_nan(w.re, logarithm.im)))
    result = _select(z.is_zero() & (w.re > 0), z.full_like(0), result)
    return _select(w.is_zero() | z.add_real(-1).is_zero(), z.full_like(1), result)


def _scale_hyperbolic(function: Callable[[HloOp], HloOp], x: HloOp, factor: HloOp) -> HloOp:
    """Returns `function`(`x`) * `factor` for sinh or cosh, avoiding intermediate overflow."""
    value, root = function(x), exp(abs(x) * 0.5)
    rescaled = _multiply_no_nan(root, _multiply_no_nan(copysign(root * 0.5, value), factor))
    return where(
        value.eq(0) & ~is_finite(factor), value, where(is_infinite(value), rescaled, _multiply_no_nan(value, factor))
    )


def _compute_hyperbolic(
    z: ComplexPair, function: Callable[[HloOp], HloOp], derivative: Callable[[HloOp], HloOp]
) -> ComplexPair:
    re = where(is_infinite(z.re) & ~is_finite(z.im), math.inf, _scale_hyperbolic(function, z.re, cos(z.im)))
    return ComplexPair(re, _scale_hyperbolic(derivative, z.re, sin(z.im)))


def _sinh(z: ComplexPair) -> ComplexPair:
    return _compute_hyperbolic(z, sinh, cosh)


def _cosh(z: ComplexPair) -> ComplexPair:
    return _compute_hyperbolic(z, cosh, sinh)


def _tanh(z: ComplexPair) -> ComplexPair:
    """In terms of exp(-2|x|), which cannot overflow."""
    decay, complement, cosine = exp(-2 * abs(z.re)), -expm1(-2 * abs(z.re)), cos(z.im)
    can_double = abs(z.im) < 1 / get_epsilon(z.im)
    double_sine, double_cosine = where(can_double, sin(2 * z.im), 2 * sin(z.im) * cosine), cos(2 * z.im)
    # Squaring doubles the cosine's error, so the double angle is used wherever it does not cancel.
    twice_squared_cosine = where(can_double & (double_cosine > -0.75), 1 + double_cosine, 2 * cosine * cosine)
    cross_term = 2 * decay * twice_squared_cosine
    denominator = build_elementwise("fma", complement, complement, cross_term)
    near_one = 1 - (cross_term - 2 * decay * complement) / denominator
    magnitude = where(decay < 0.25, near_one, build_elementwise("fma", complement, decay, complement) / denominator)
    finite = ComplexPair(copysign(magnitude, z.re), 2 * decay * double_sine / denominator)
    re, im = _select(is_infinite(z.re), ComplexPair(copysign(1, z.re), copysign(0, z.im)), finite)
    return ComplexPair(where(z.re.eq(0), z.re, re), where(z.im.eq(0), z.im, im))


def _compute_asin_components(z: ComplexPair) -> tuple[HloOp, HloOp, HloOp]:
    """The real parts of asin and of acos, and the imaginary part of asin, from Kahan's products of square roots."""
    sqrt_minus, sqrt_plus = _sqrt(negate(z).add_real(1)), _sqrt(z.add_real(1))
    is_large = (z.get_max_abs() > 1 / get_epsilon(z.re)) | z.is_infinite()
    asin_re = atan2(z.re, where(is_large, abs(z.im), sqrt_minus.re * sqrt_plus.re - sqrt_minus.im * sqrt_plus.im))
    acos_re = where(is_large, atan2(abs(z.im), z.re), 2 * atan2(sqrt_minus.re, sqrt_plus.re))
    asymptotic_im = copysign(_log_modulus(z) + math.log(2), z.im)
    return (
        asin_re,
        acos_re,
        where(is_large, asymptotic_im, asinh(sqrt_minus.re * sqrt_plus.im - sqrt_minus.im * sqrt_plus.re)),
    )


def _asin(z: ComplexPair) -> ComplexPair:
    re, _, im = _compute_asin_components(z)
    return ComplexPair(re, im)


def _acos(z: ComplexPair) -> ComplexPair:
    _, re, im = _compute_asin_components(z)
    return ComplexPair(re, -im)


def _acosh(z: ComplexPair) -> ComplexPair:
    angle = _acos(z)
    return ComplexPair(abs(angle.im), copysign(angle.re, z.im))


def _atanh(z: ComplexPair) -> ComplexPair:
    x, y = abs(z.re), z.im
    distance = modulus(ComplexPair(1 - x, y))
    away_from_pole = log1p(4 * x / ((1 - x) * (1 - x) + y * y)) * 0.25
    re = where(distance < 0.5, (_log_modulus(ComplexPair(1 + x, y)) - log(distance)) * 0.5, away_from_pole)
    im = where(x.eq(1), copysign(atan2(2, -abs(y)), y), atan2(2 * y, (1 - x) * (1 + x) - y * y)) * 0.5
    asymptotic = ComplexPair(_reciprocal(z).re, copysign(math.pi / 2, y))
    direct = ComplexPair(copysign(re, z.re), where(y.eq(0) & x.eq(1), y, im))
    return _select(z.get_max_abs() > 1 / get_epsilon(x), asymptotic, direct)


def _atan2(y: ComplexPair, x: ComplexPair) -> ComplexPair:
    return _log(divide(add(x, y.multiply_by_i()), _sqrt(add(multiply(x, x), multiply(y, y))))).divide_by_i()


def _is_lexicographically_less(z: ComplexPair, w: ComplexPair) -> HloOp:
    return (z.re < w.re) | (z.re.eq(w.re) & (z.im < w.im))


COMPLEX_FUNCTIONS: dict[str, Callable[..., ComplexPair]] = {
    "add": add,
    "subtract": subtract,
    "negate": negate,
    "multiply": multiply,
    "divide": divide,
    "sign": sign,
    "maximum": lambda z, w: _select(_is_lexicographically_less(z, w), w, z),
    "minimum": lambda z, w: _select(_is_lexicographically_less(w, z), w, z),
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "exp2": _exp2,
    "log": _log,
    "log-plus-one": _log1p,
    "log2": lambda z: _log(z).scale_by(1 / math.log(2)),
    "logistic": _logistic,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "cbrt": _cbrt,
    "power": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sine": lambda z: _sinh(z.multiply_by_i()).divide_by_i(),
    "cosine": lambda z: _cosh(z.multiply_by_i()),
    "tan": lambda z: _tanh(z.multiply_by_i()).divide_by_i(),
    "asin": _asin,
    "acos": _acos,
    "asinh": lambda z: _asin(z.divide_by_i()).multiply_by_i(),
    "acosh": _acosh,
    "atanh": _atanh,
    "atan2": _atan2,
}
