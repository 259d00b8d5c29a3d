"""Conversion of an input to its argument's element type. It may round a float, and changes no other value."""

import numpy as np

from thunkd.errors import InvalidArgumentError
from thunkd_proto.dtypes import BY_NUMPY, DType

# Maps each type that NumPy lacks to a NumPy type that represents all of its values.
WIDER_TYPES = {
    DType.S4: DType.S8,
    DType.U4: DType.U8,
    DType.F8E4M3FN: DType.F32,
    DType.F8E5M2: DType.F32,
    DType.BF16: DType.F32,
}


def cast_array(array: np.ndarray, dtype: DType, *, allow_rounding: bool) -> np.ndarray:
    """Raises InvalidArgumentError, with the index and the value, for the first element that `dtype` cannot hold."""
    source = _widen_array(array)
    with np.errstate(all="ignore"):
        if source.dtype.kind == "c" and not dtype.is_complex:
            _reject_elements(source, source.imag != 0, f"has an imaginary part, which {dtype} would drop")
            source = source.real
        if not (dtype.is_float or dtype.is_complex):
            low, high = (0, 1) if dtype is DType.PRED else (int(dtype.limits.min), int(dtype.limits.max))
            is_valid = _is_integer_in_range(source, low, high)
            _reject_elements(source, ~is_valid, f"is not an integer from {low} to {high}, as {dtype} requires")
            return source.astype(WIDER_TYPES.get(dtype, dtype).numpy).astype(dtype.numpy, copy=False)
        result = source.astype(dtype.numpy)
        converted = _widen_array(result)
        if source.dtype.kind in "iu":
            limits = np.iinfo(source.dtype)
            is_exact = _is_integer_in_range(converted.real, limits.min, limits.max)
            is_exact &= converted.real.astype(source.dtype) == source
            _reject_elements(source, ~is_exact, f"has no exact value in {dtype}")
            return result
        for get_component in (np.real, np.imag) if source.dtype.kind == "c" else (np.real,):
            before, after = get_component(source), get_component(converted)
            overflows = (np.isfinite(before) != np.isfinite(after)) | (np.isnan(before) != np.isnan(after))
            _reject_elements(source, overflows, f"is outside the range of {dtype}")
            _reject_elements(source, (before != 0) & (after == 0), f"underflows to 0 in {dtype}")
            if not allow_rounding:
                is_rounded = (before != after) & ~np.isnan(before)
                _reject_elements(source, is_rounded, f"has no exact value in {dtype}; --cast rounds it")
    return result


def _widen_array(array: np.ndarray) -> np.ndarray:
    dtype = BY_NUMPY[array.dtype]
    return array.astype(np.uint8 if dtype is DType.PRED else WIDER_TYPES.get(dtype, dtype).numpy, copy=False)


def _is_integer_in_range(values: np.ndarray, low: int, high: int) -> np.ndarray:
    if values.dtype.kind != "f":
        return (values >= low) & (values <= high)
    values = values.astype(np.float64, copy=False)
    # `high + 1` is a power of two, and so exact as a float, which `high` may not be.
    return (values == np.trunc(values)) & (values >= float(low)) & (values < float(high + 1))


def _reject_elements(values: np.ndarray, is_rejected: np.ndarray, reason: str) -> None:
    if is_rejected.any():
        index = np.unravel_index(np.argmax(is_rejected), values.shape)
        raise InvalidArgumentError(f"the value {values[index]} at index {list(map(int, index))} {reason}")
