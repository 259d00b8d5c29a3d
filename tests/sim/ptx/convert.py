"""The forms of cvt."""

import ml_dtypes
import numpy as np

from tests.sim.ptx.instruction import PureOperation, make_bit_move_rule, opcode, split_halves
from tests.sim.ptx.rounding import (
    apply_rounding_mode,
    flush_subnormals,
    narrow_to_half,
    round_to_tf32,
    saturate,
    sum_to_odd,
    widen_half,
)
from tests.sim.ptx.types import DTYPES, F16, F32, F64, S16, S32, U8, U16, U32, make_bit_mask

_INTEGER = r"\.([su](?:8|16|32|64))"
_FLOAT = r"\.(f16|bf16|f32|f64)"
_INTEGER_ROUNDING = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_F8_DTYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def _to_float(value, type_name, ftz=None):
    if type_name in ("f16", "bf16"):
        return widen_half(value, type_name)
    return flush_subnormals(value) if ftz and type_name == "f32" else value


def _clamp_to_finite(value, max_value):
    return np.clip(value, -float(max_value), float(max_value))


def _to_half(value, format_name, mode, relu, finite):
    if relu:
        value = np.maximum(value, 0)
    if finite:
        value = _clamp_to_finite(value, ml_dtypes.finfo(F16 if format_name == "f16" else ml_dtypes.bfloat16).max)
    return narrow_to_half(value, format_name, mode)


@opcode("cvt", rf"(\.sat)?{_INTEGER}{_INTEGER}")
def _decode_integer_to_integer(_, sat, result_name, source_name):
    result, source = DTYPES[result_name], DTYPES[source_name]
    if not sat:
        return PureOperation(lambda a: a.astype(result), (result,), (source,), make_bit_move_rule(0))
    low, high = max(np.iinfo(result).min, np.iinfo(source).min), min(np.iinfo(result).max, np.iinfo(source).max)
    return PureOperation(lambda a: np.clip(a, low, high).astype(result), (result,), (source,))


@opcode("cvt", rf"\.(rni|rzi|rmi|rpi)(\.ftz)?(?:\.sat)?{_INTEGER}{_FLOAT}")
def _decode_float_to_integer(_, mode, ftz, result_name, source_name):
    result = DTYPES[result_name]
    limits = np.iinfo(result)
    # NaN gives zero, unless the source is f64 or the result has 64 bits: then only the top bit is set.
    top_bit = limits.min or limits.max // 2 + 1
    nan_result = result.type(top_bit if source_name == "f64" or result.itemsize == 8 else 0)

    def compute(a):
        integral = _INTEGER_ROUNDING[mode](_to_float(a, source_name, ftz))
        in_range = (integral >= float(limits.min)) & (integral < float(limits.max + 1))
        if np.count_nonzero(in_range) == in_range.size:
            return integral.astype(result)
        saturated = np.where(
            integral != integral, nan_result, np.where(integral > 0, result.type(limits.max), limits.min)
        )
        return np.where(in_range, integral.astype(result), saturated)

    return PureOperation(compute, (result,), (DTYPES[source_name],))


@opcode("cvt", rf"\.(rn|rz|rm|rp)(?:\.ftz)?{_FLOAT}{_INTEGER}")
def _decode_integer_to_float(_, mode, result_name, source_name):
    result = DTYPES[result_name]
    to_result = apply_rounding_mode(lambda a: a.astype(result), mode)

    def compute(a):
        if a.itemsize < 8:
            value = a.astype(F64)
        else:
            add = apply_rounding_mode(np.add, mode) if result is F64 else sum_to_odd
            value = add((a >> 32).astype(F64) * 2.0**32, (a & 0xFFFFFFFF).astype(F64))
        return to_result(value) if result.kind == "f" else narrow_to_half(value, result_name, mode)

    return PureOperation(compute, (result,), (DTYPES[source_name],))


@opcode("cvt", rf"(?:\.(r[nzmp]i?))?(\.ftz)?(\.sat)?(\.relu)?(\.satfinite)?{_FLOAT}{_FLOAT}")
def _decode_float_to_float(_, mode, ftz, sat, relu, finite, result_name, source_name):
    result = DTYPES[result_name]
    round_to_integer = _INTEGER_ROUNDING.get(mode)
    mode = None if round_to_integer else mode
    to_result = apply_rounding_mode(lambda a: a.astype(result, copy=False), mode)

    def compute(a):
        value = _to_float(a, source_name, ftz)
        if round_to_integer:
            value = round_to_integer(value)
        if sat:
            value = saturate(value)
        if result.kind != "f":
            return _to_half(value, result_name, mode, relu, finite)
        return _to_float(to_result(value), result_name, ftz)

    return PureOperation(compute, (result,), (DTYPES[source_name],))


def _taint_each_half(formula, values, taints):
    high, low = taints
    half = 4 * formula.results[0].itemsize
    mask = (make_bit_mask(high != 0, S32) << half) | (make_bit_mask(low != 0, S32) & (1 << half) - 1)
    return [mask.astype(S32 if half == 16 else S16)]


@opcode("cvt", r"\.(rn|rz)(\.relu)?(\.satfinite)?\.(f16|bf16)x2\.f32")
def _decode_to_half_pair(_, mode, relu, finite, format_name):
    def compute(high, low):
        high, low = (_to_half(value, format_name, mode, relu, finite).astype(U32) for value in (high, low))
        return high << 16 | low

    return PureOperation(compute, (U32,), (F32, F32), _taint_each_half)


@opcode("cvt", r"\.(rna|rn|rz)\.tf32\.f32")
def _decode_to_tf32(_, mode):
    return PureOperation(lambda a: round_to_tf32(a, mode), (F32,), (F32,))


@opcode("cvt", r"\.rn\.satfinite(\.relu)?\.(e4m3|e5m2)x2\.(f32|f16x2)")
def _decode_to_f8_pair(_, relu, format_name, source_name):
    dtype = _F8_DTYPES[format_name]

    def convert_value(value):
        value = _clamp_to_finite(np.maximum(value, 0) if relu else value, ml_dtypes.finfo(dtype).max)
        return np.where(value != value, 0x7F, value.astype(dtype).view(U8)).astype(U16)

    def convert_pair(high, low):
        return convert_value(high) << 8 | convert_value(low)

    if source_name == "f32":
        return PureOperation(convert_pair, (U16,), (F32, F32), _taint_each_half)
    return PureOperation(lambda a: convert_pair(*widen_half(split_halves(a), "f16").T[::-1]), (U16,), (U32,))


@opcode("cvt", r"\.rn\.f16x2\.(e4m3|e5m2)x2")
def _decode_from_f8_pair(_, format_name):
    def compute(a):
        return narrow_to_half(np.ascontiguousarray(a).view(_F8_DTYPES[format_name]).astype(F32), "f16").view(U32)

    def taint_each_byte(formula, values, taints):
        return [make_bit_mask(np.ascontiguousarray(taints[0]).view(U8) != 0, U16).view(S32)]

    return PureOperation(compute, (U32,), (U16,), taint_each_byte)
