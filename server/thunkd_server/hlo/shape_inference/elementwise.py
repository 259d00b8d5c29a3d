"""Shape rules of the elementwise operations."""

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import (
    ShapeRule,
    check_same_dims,
    check_shape,
    get_declared_array_shape,
    get_operand_shapes,
    require,
)

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def _infer_same_shape(instruction: Instruction) -> Shape:
    shape = instruction.operands[0].shape
    for operand in instruction.operands:
        if operand.shape is not shape:
            require(operand.shape == shape, "operands must have one shape, got {} and {}", shape, operand.shape)
    return shape if shape.layout is None else Shape(shape.dtype, shape.dims)


def _infer_complex_component(instruction: Instruction) -> Shape:
    shape = _infer_same_shape(instruction)
    return shape.with_dtype(shape.dtype.component) if shape.dtype.is_complex else shape


def _infer_predicate(instruction: Instruction) -> Shape:
    return _infer_same_shape(instruction).with_dtype(DType.PRED)


def _infer_compare(instruction: Instruction) -> Shape:
    direction = instruction.attrs["direction"]
    require(direction in DIRECTIONS, "direction must be one of {}, got {!r}", DIRECTIONS, direction)
    if instruction.operands[0].shape.dtype.is_complex:
        require(direction in ("EQ", "NE"), "complex numbers have no order, so direction must be EQ or NE")
    return _infer_predicate(instruction)


def _infer_complex(instruction: Instruction) -> Shape:
    shape = _infer_same_shape(instruction)
    return shape.with_dtype(DType.C64 if shape.dtype is DType.F32 else DType.C128)


def _infer_select(instruction: Instruction) -> Shape:
    condition, on_true, on_false = get_operand_shapes(instruction)
    check_shape("the last operand", on_false, on_true)
    check_shape("the condition", condition, on_true.with_dtype(DType.PRED))
    return Shape(on_true.dtype, on_true.dims)


def _infer_convert(instruction: Instruction) -> Shape:
    return instruction.operands[0].shape.with_dtype(get_declared_array_shape(instruction).dtype)


def _infer_stochastic_convert(instruction: Instruction) -> Shape:
    value, random = get_operand_shapes(instruction)
    check_same_dims([value, random])
    matched = value.dtype.is_float and random.dtype.is_unsigned and value.dtype.bits == random.dtype.bits
    require(matched, "expected floats and unsigned integers of equal width, got {} and {}", value, random)
    result = _infer_convert(instruction)
    require(result.dtype.is_signed, "the result must be of a signed integer type, got {}", result)
    return result


def _infer_bitcast_convert(instruction: Instruction) -> Shape:
    operand, dtype = instruction.operands[0].shape, get_declared_array_shape(instruction).dtype
    if dtype is not operand.dtype:
        require(DType.PRED not in (dtype, operand.dtype), "pred has no defined bits to reinterpret")
        require(dtype.is_complex == operand.dtype.is_complex, "cannot reinterpret {} as {}", operand.dtype, dtype)
    if operand.dtype.bits == dtype.bits:
        return operand.with_dtype(dtype)
    if operand.dtype.bits > dtype.bits:
        return Shape(dtype, (*operand.dims, operand.dtype.bits // dtype.bits))
    ratio = dtype.bits // operand.dtype.bits
    require(operand.dims[-1:] == (ratio,), "the last dimension of {} must be {} to make {}", operand, ratio, dtype)
    return Shape(dtype, operand.dims[:-1])


def _infer_reduce_precision(instruction: Instruction) -> Shape:
    require(instruction.attrs["exponent_bits"] >= 1, "exponent_bits must be at least 1")
    require(instruction.attrs["mantissa_bits"] >= 0, "mantissa_bits must not be negative")
    return _infer_same_shape(instruction)


RULES: dict[str, ShapeRule] = dict.fromkeys(ELEMENTWISE, _infer_same_shape) | {
    "abs": _infer_complex_component,
    "real": _infer_complex_component,
    "imag": _infer_complex_component,
    "is-finite": _infer_predicate,
    "compare": _infer_compare,
    "complex": _infer_complex,
    "select": _infer_select,
    "convert": _infer_convert,
    "stochastic-convert": _infer_stochastic_convert,
    "bitcast-convert": _infer_bitcast_convert,
    "reduce-precision": _infer_reduce_precision,
}
