"""The register representation of each element type, and conversion between types.

Floats narrower than f32 are held as their bits, and a complex number as one integer with the real part in the low bits.
A 4-bit integer is extended to a byte.
"""

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import IRBuilder, Value, get_bit_width

_NATIVE_FLOATS = {DType.F32: "float", DType.F64: "double"}


def get_storage_type(dtype: DType) -> str:
    return _NATIVE_FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


def get_register_type(dtype: DType) -> str:
    return "i1" if dtype is DType.PRED else get_storage_type(dtype)


def is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def from_storage(value: Value, dtype: DType) -> Value:
    return value.not_equals(0) if dtype is DType.PRED else wrap_int4(value, dtype)


def to_storage(value: Value, dtype: DType) -> Value:
    if dtype is DType.PRED:
        return value.cast("zext", "i8")
    return value & 15 if dtype is DType.S4 else value


def wrap_int4(value: Value, dtype: DType) -> Value:
    """Brings a 4-bit result back into its range."""
    if dtype.bits != 4:
        return value
    return value.builder.emit_binary("ashr", value << 4, 4) if dtype.is_signed else value & 15


def emit_literal(builder: IRBuilder, dtype: DType, value: object) -> Value:
    array = np.asarray(value).astype(dtype.numpy).reshape(())
    if dtype in _NATIVE_FLOATS and not np.isnan(array):
        return builder.constant(_NATIVE_FLOATS[dtype], float(array))
    if dtype.is_integer or dtype is DType.PRED:
        return builder.constant(get_register_type(dtype), int(array))
    bits = builder.constant(f"i{8 * dtype.itemsize}", int.from_bytes(array.tobytes(), "little"))
    return bits.bitcast(get_register_type(dtype))


def widen_float(value: Value, dtype: DType, on_gpu: bool) -> Value:
    """A narrow float as the f32 of the same value; any other type unchanged."""
    match dtype:
        case DType.BF16 if on_gpu:
            return value.bitcast("bfloat").cast("fpext", "float")
        case DType.BF16:
            return (value.cast("zext", "i32") << 16).bitcast("float")
        case DType.F16:
            return value.bitcast("half").cast("fpext", "float")
        case DType.F8E5M2:
            return widen_float(value.cast("zext", "i16") << 8, DType.F16, on_gpu)
        case DType.F8E4M3FN:
            # Its exponent and mantissa, placed in an f16, are 256 times too small.
            bits = value.cast("zext", "i16")
            scaled = widen_float((bits & 0x80) << 8 | (bits & 0x7F) << 7, DType.F16, on_gpu) * 256
            return (bits & 0x7F).equals(0x7F).select(float("nan"), scaled)
    return value


def narrow_float(value: Value, dtype: DType, on_gpu: bool) -> Value:
    """An f32 rounded to a narrow float; for any other type the value unchanged."""
    match dtype:
        case DType.BF16 if on_gpu:
            return _to_bf16_in_pairs(value)
        case DType.BF16:  # by hand, since the CPU's own conversion flushes subnormals
            bits = value.bitcast("i32")
            rounded = bits + 0x7FFF + (bits >> 16 & 1)
            return (value.not_equals(value).select(bits | 0x400000, rounded) >> 16).cast("trunc", "i16")
        case DType.F16:
            return value.cast("fptrunc", "half").bitcast("i16")
        case DType.F8E5M2:
            return _to_f8(value, dtype, overflow=0x7C, nan=0x7E)
        case DType.F8E4M3FN:
            return _to_f8(value, dtype, overflow=0x7F, nan=0x7F)
    return value


def _to_bf16_in_pairs(value: Value) -> Value:
    """The instruction that converts two numbers has four times the throughput of the one that converts one."""
    builder, halves = value.builder, []
    for lane in range(0, value.vector_width, 2):
        low, high = value.extract_lane(lane), value.extract_lane(min(lane + 1, value.vector_width - 1))
        pair = builder.emit_pure(f"call <2 x bfloat> @llvm.nvvm.ff2bf16x2.rn({high}, {low})", "bfloat", 2, low, high)
        halves += [pair.bitcast("i16").extract_lane(half) for half in (0, 1)]
    return builder.build_vector(halves[: value.vector_width])


def _to_f8(value: Value, dtype: DType, overflow: int, nan: int) -> Value:
    builder, limits = value.builder, dtype.limits
    dropped_bits = 23 - limits.nmant
    magnitude = builder.emit_intrinsic("fabs", value)
    bits = magnitude.bitcast("i32")
    rounded = (bits + ((1 << dropped_bits - 1) - 1) + (bits >> dropped_bits & 1)) >> dropped_bits
    normal = builder.emit_intrinsic("umin", rounded - ((126 + limits.minexp) << limits.nmant), overflow)
    # Adding 2^23 leaves the count of smallest subnormals, rounded to even, in the low bits.
    subnormal = (magnitude * (1 / float(limits.smallest_subnormal)) + 2.0**23).bitcast("i32") & 0xFF
    code = value.not_equals(value).select(nan, (magnitude < float(limits.tiny)).select(subnormal, normal))
    return (code | value.bitcast("i32") >> 24 & 0x80).cast("trunc", "i8")


def _round_to_odd(value: Value) -> Value:
    """Rounds an f64 to f32 with round-to-odd, which avoids double rounding errors in a further narrowing."""
    builder = value.builder
    nearest = value.cast("fptrunc", "float")
    widened = nearest.cast("fpext", "double")
    is_rounded_up = builder.emit_intrinsic("fabs", widened) > builder.emit_intrinsic("fabs", value)
    truncated = nearest.bitcast("i32") - is_rounded_up.cast("zext", "i32")
    return (truncated | builder.emit_compare("one", widened, value).cast("zext", "i32")).bitcast("float")


def _round_integer_to_odd(value: Value, signed: bool) -> Value:
    """As `_round_to_odd`, for an integer of 32 or 64 bits."""
    bits, builder = get_bit_width(value.element_type), value.builder
    mantissa_bits, wide_type = (24, "float") if bits == 32 else (53, "double")
    dropped_mask = (1 << bits - mantissa_bits) - 1
    magnitude = (value < 0).select(-value, value) if signed else value
    odd = (value | (value & dropped_mask) + dropped_mask) & ~dropped_mask
    exact = (
        builder.emit_compare("ult", magnitude, 1 << mantissa_bits)
        .select(value, odd)
        .cast("sitofp" if signed else "uitofp", wide_type)
    )
    return exact if bits == 32 else _round_to_odd(exact)


def _to_integer(value: Value, dtype: DType) -> Value:
    """Truncates and saturates; NaN gives zero."""
    builder, limits = value.builder, dtype.limits
    wide_type = "i64" if dtype.bits == 64 else "i32"
    converted = value.cast("fptosi" if dtype.is_signed or dtype.bits < 32 else "fptoui", wide_type)
    converted = (value >= float(limits.max)).select(int(limits.max), converted)
    converted = (value <= float(limits.min)).select(int(limits.min), converted)
    return value.not_equals(value).select(builder.constant(wide_type, 0), converted).resize(get_register_type(dtype))


def convert(value: Value, source: DType, target: DType, on_gpu: bool) -> Value:
    if source is target:
        return value
    value = widen_float(value, source, on_gpu)
    if target is DType.PRED:
        return value.not_equals(0)
    if target.is_integer:
        if source.is_float:
            return _to_integer(value, target)
        return wrap_int4(value.resize(get_register_type(target), source.is_signed), target)
    wide_type = "double" if target is DType.F64 else "float"
    if source.is_integer and source.bits >= 32 and target is DType.BF16:  # the others overflow before an f32 rounds
        value = _round_integer_to_odd(value, source.is_signed)
    elif not source.is_float:
        if get_bit_width(value.element_type) < 32:
            value = value.resize("i32", source.is_signed)
        value = value.cast("sitofp" if source.is_signed or source.bits < 32 else "uitofp", wide_type)
    elif source is DType.F64 and is_narrow_float(target):
        value = _round_to_odd(value)
    else:
        value = value.cast("fpext" if target is DType.F64 else "fptrunc", wide_type)
    return narrow_float(value, target, on_gpu)
