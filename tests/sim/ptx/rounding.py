"""Correctly rounded arithmetic that NumPy lacks: directed rounding, fused multiply-add and narrow formats."""

import ctypes
import platform

import ml_dtypes
import numpy as np

from tests.sim.ptx.types import F16, F32, F64, S32, S64, U16, U32

_libm = ctypes.PyDLL("libm.so.6")
_libm.fma.restype = ctypes.c_double
_libm.fma.argtypes = [ctypes.c_double] * 3
_FENV_MODES = {
    "x86_64": {"rm": 0x400, "rp": 0x800, "rz": 0xC00},
    "aarch64": {"rp": 0x400000, "rm": 0x800000, "rz": 0xC00000},
}[platform.machine()]
_MAX_SCALAR_FMA_ELEMENTS = 32


def apply_rounding_mode(compute, mode):
    """`compute`, with this thread's floating-point unit set to the PTX rounding `mode`."""
    if mode in (None, "rn"):
        return compute
    setting = _FENV_MODES[mode]

    def directed(*operands):
        _libm.fesetround(setting)
        try:
            return compute(*operands)
        finally:
            _libm.fesetround(0)

    return directed


def _two_sum(a, b):
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _round_to_odd(value, error):
    """Rounds `value + error` to the neighbour with an odd last bit, from which a second rounding is safe."""
    bits = value.view(S64 if value.dtype == F64 else S32)
    inexact = np.abs(error) > 0
    return ((bits - (inexact & (np.signbit(error) != np.signbit(value)))) | inexact).view(value.dtype)


def sum_to_odd(a, b):
    return _round_to_odd(*_two_sum(a, b))


def fma_f32(a, b, c):
    product = np.multiply(a, b, dtype=F64)
    total = product + c
    # Rounding twice can only go wrong where the first result is a tie for the second.
    if np.count_nonzero(total.view(S64) & 0x0FFFFFFF) != total.size:
        total = sum_to_odd(product, c.astype(F64))
    return total.astype(F32)


def fma_f32_directed(a, b, c):
    """With a directed rounding mode, double rounding gives the correctly rounded result."""
    return (np.multiply(a, b, dtype=F64) + c).astype(F32)


def fma_f64_by_element(a, b, c):
    columns = [operand.tolist() for operand in np.broadcast_arrays(a, b, c)]
    return np.array(list(map(_libm.fma, *columns)), F64)


def _split_significand(a):
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def fma_f64(a, b, c):
    """Boldo and Melquiond's emulation, with libm for the elements near the ends of the range."""
    if max(a.size, b.size, c.size) <= _MAX_SCALAR_FMA_ELEMENTS:
        return fma_f64_by_element(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split_significand(a), _split_significand(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _two_sum(c, product)
    result = np.where((a == 0) | (b == 0), total, total + sum_to_odd(total_error, product_error))
    unsafe = ~np.isfinite(result) | ((np.abs(product) < 2.0**-900) & (a != 0) & (b != 0))
    if np.count_nonzero(unsafe):
        result[unsafe] = fma_f64_by_element(*(np.broadcast_to(x, result.shape)[unsafe] for x in (a, b, c)))
    return result


def widen_half(bits, format_name):
    """f16 or bf16 bits as float32."""
    return bits.view(F16).astype(F32) if format_name == "f16" else (bits.astype(U32) << 16).view(F32)


def narrow_to_half(value, format_name, mode="rn"):
    """The f16 or bf16 bits for float32 or float64 values."""
    if value.dtype == F64:
        f32_value = value.astype(F32)
        value = _round_to_odd(f32_value, value - f32_value)
    bits = value.astype(F16 if format_name == "f16" else ml_dtypes.bfloat16).view(U16)
    if mode not in (None, "rn"):
        magnitude, nearest = np.abs(value), np.abs(widen_half(bits, format_name))
        away = {"rz": np.zeros(1, bool), "rp": value > 0, "rm": value < 0}[mode]
        bits = bits + (away & (nearest < magnitude)) - (~away & (nearest > magnitude))
    return np.where(value != value, np.uint16(0x7FFF), bits)


def flush_subnormals(value):
    """Subnormals become zeros of the same sign."""
    is_subnormal = np.abs(value) < np.finfo(value.dtype).smallest_normal
    return np.where(is_subnormal, value * 0, value) if np.count_nonzero(is_subnormal) else value


def saturate(value):
    return np.where(value > 0, np.minimum(value, 1), 0)


def round_to_tf32(value, mode):
    """float32 values with ten bits of fraction: "rna" rounds ties away from zero, "rn" to even, "rz" truncates."""
    bits = value.view(U32)
    increment = 0 if mode == "rz" else 0x1000 if mode == "rna" else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isfinite(value), ((bits + increment) & 0xFFFFE000).view(F32), value)
