"""The argument and result types of evaluation rules, and conversions between element types."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from thunkd_proto.dtypes import BY_NUMPY, DType
from thunkd_server.hlo.ir import Computation

LiteralValue = Any
"""An array, or a tuple of values."""

EvaluationRule = Callable[..., LiteralValue]
"""Takes the instruction, then its operands. A variadic operation may return a list, even of one array."""

CallingEvaluationRule = Callable[..., LiteralValue]
"""Takes the instruction, a ComputationCallable for each called computation, then the operands."""


class ComputationCallable(Protocol):
    computation: Computation

    def __call__(self, *arguments: LiteralValue) -> LiteralValue: ...

    def map_elements(self, *arguments: np.ndarray) -> list[np.ndarray]:
        """Apply a computation of scalars to each element of arrays that broadcast together."""


def to_tuple(value: LiteralValue) -> tuple[LiteralValue, ...]:
    return value if isinstance(value, tuple) else (value,)


def to_bits(array: np.ndarray) -> np.ndarray:
    """The bit pattern of each real element, as an unsigned integer."""
    bits = array.view(f"u{array.itemsize}")
    return bits & 0xF if BY_NUMPY[array.dtype].bits == 4 else bits


def widen_array(array: np.ndarray) -> np.ndarray:
    """The same values in a type that NumPy computes with natively: f64, c128, or an integer of 8 bits or more."""
    dtype = BY_NUMPY[array.dtype]
    if dtype.bits == 4:
        return array.astype(np.int8 if dtype.is_signed else np.uint8)
    if dtype.is_float or dtype.is_complex:
        return array.astype(np.float64 if dtype.is_float else np.complex128, copy=False)
    return array


def convert(array: np.ndarray, target: DType) -> np.ndarray:
    """Floats round once, to nearest even; they saturate into integers, and NaN gives 0; integers wrap."""
    array = np.asarray(array)
    if array.dtype == target.numpy:
        return array
    array = widen_array(array)
    if target is DType.PRED:
        return np.asarray(array != 0)
    if not target.is_complex:
        array = array.real
    if target.is_integer and array.dtype.kind == "f":
        array = _convert_saturating(array, target)
    if target.bits == 4:
        return np.asarray(array.astype(np.uint8) & 0xF).view(target.numpy)
    if target.is_float and target.bits < 32:
        # ml_dtypes rounds through f32. Rounding to odd on that first step makes the two steps round as one.
        if array.dtype.kind in "iu" and array.itemsize == 8:
            low = array & 0x7FF  # both parts are exact as f64
            nearest, high = array.astype(np.float64), (array - low).astype(np.float64)
            array = round_to_odd(nearest, high - nearest + low)
        array = array.astype(np.float64, copy=False)
        rounded = array.astype(np.float32)
        array = round_to_odd(rounded, array - rounded)
    return array.astype(target.numpy)


def round_to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Of the two floats around `rounded + error`, the one whose last bit is set."""
    needs_adjustment = (error != 0) & np.isfinite(error) & (to_bits(np.asarray(rounded)) & 1 == 0)
    return np.where(needs_adjustment, np.nextafter(rounded, np.copysign(np.inf, error).astype(rounded.dtype)), rounded)


def _convert_saturating(array: np.ndarray, target: DType) -> np.ndarray:
    bounds, wide_type = target.limits, np.int64 if target.is_signed else np.uint64
    overflows = array >= float(bounds.max)
    clamped = np.where(overflows | np.isnan(array), 0, np.maximum(array, float(bounds.min))).astype(wide_type)
    return np.where(overflows, wide_type(bounds.max), clamped)


def to_total_order_key(array: np.ndarray) -> np.ndarray:
    """Integers that order as -NaN < -inf < -0 < +0 < inf < NaN does."""
    if not BY_NUMPY[array.dtype].is_float:
        return widen_array(array)
    signed = array.view(f"i{array.itemsize}")
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)
