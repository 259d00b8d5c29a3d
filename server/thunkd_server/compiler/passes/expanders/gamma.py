"""The log-gamma function and its derivative (digamma), computed in f64.

Below `_STIRLING_THRESHOLD` both use the Taylor series around 2 and the recurrence gamma(x + 1) = x gamma(x); from there
on, Stirling's series; and below -1/2, the reflection formula.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.math_ops import cos, is_infinite, log, sin
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, where

_STIRLING_THRESHOLD = 9.5
_TAYLOR_TERM_COUNT = 28  # each is under a quarter of the one before
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...


@functools.cache
def _get_digamma_coefficients() -> list[float]:
    from scipy.special import zetac  # lazy import: it takes longer than most compilations

    return [1 - np.euler_gamma, *((-1) ** k * float(zetac(k)) for k in range(2, _TAYLOR_TERM_COUNT + 1))]


def _evaluate_polynomial(x: HloOp, coefficients: Sequence[float]) -> HloOp:
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _subtract_nearest_integer(x: HloOp) -> HloOp:
    return x - build_op("round-nearest-even", x)


def _compute_recurrence(x: HloOp) -> tuple[HloOp, HloOp, HloOp]:
    """Returns the mask `x` < 2 + fraction, the product of the recurrence factors in between, and its derivative."""
    fraction = _subtract_nearest_integer(x)
    is_below, is_near_zero = x < fraction + 2, x.eq(fraction)
    product = where(is_near_zero, x * (x + 1), where(is_below, x, 1))
    derivative = where(is_near_zero, x * 2 + 1, is_below.astype(x.dtype))
    for step in range(2, math.floor(_STIRLING_THRESHOLD)):
        factor = fraction + step
        is_included = factor < x - 0.5
        product, derivative = (
            where(is_included, product * factor, product),
            where(is_included, derivative * factor + product, derivative),
        )
    return is_below, product, derivative


def log_gamma(operand: HloOp) -> HloOp:
    x = operand.astype(DType.F64)
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    is_below, product, _ = _compute_recurrence(y)
    logarithm, fraction = log(where(y < _STIRLING_THRESHOLD, abs(product), y)), _subtract_nearest_integer(y)
    taylor = fraction * _evaluate_polynomial(
        fraction, [term / k for k, term in enumerate(_get_digamma_coefficients(), 1)]
    )
    series = (
        _evaluate_polynomial(
            1 / (y * y), [term / (2 * k * (2 * k - 1)) for k, term in enumerate(_BERNOULLI_NUMBERS, 1)]
        )
        / y
    )
    stirling = (y - 0.5) * (logarithm - 1) + (series + (math.log(math.tau) - 1) / 2)
    direct = where(y < _STIRLING_THRESHOLD, taylor + where(is_below, -logarithm, logarithm), stirling)
    reflected = -log(abs(sin(fraction * math.pi)) * (y / math.pi)) - direct
    is_pole = is_reflected & fraction.eq(0)
    return where(is_infinite(x) | is_pole, math.inf, where(is_reflected, reflected, direct)).astype(operand.dtype)


def digamma(operand: HloOp) -> HloOp:
    x = operand.astype(DType.F64)
    is_reflected = x < -0.5
    y = where(is_reflected, -x, x)
    (is_below, product, derivative), fraction, inverse = _compute_recurrence(y), _subtract_nearest_integer(y), 1 / y
    taylor = (
        _evaluate_polynomial(fraction, _get_digamma_coefficients()) + where(is_below, -derivative, derivative) / product
    )
    square = inverse * inverse
    series = square * _evaluate_polynomial(square, [term / (2 * k) for k, term in enumerate(_BERNOULLI_NUMBERS, 1)])
    direct = where(y < _STIRLING_THRESHOLD, taylor, log(y) - (inverse * 0.5 + series))
    angle = fraction * math.pi
    reflected = where(fraction.eq(0), math.nan, direct + inverse + cos(angle) / sin(angle) * math.pi)
    return where(is_reflected, reflected, direct).astype(operand.dtype)
