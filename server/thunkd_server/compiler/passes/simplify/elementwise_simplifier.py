"""Algebraic identities for elementwise operations, and sinking of broadcasts past them."""

import math
from typing import Any

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import (
    can_represent,
    get_combiner_opcode,
    get_integer_limits,
    get_splat_value,
)
from thunkd_server.compiler.passes.op_builder import HloOp, clone_op, full, get_operands
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

RULES = RuleSet()

_COMMUTATIVE_OPCODES = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_SHIFT_OPCODES = ("shift-left", "shift-right-arithmetic", "shift-right-logical")


@RULES.register(*ELEMENTWISE)
def drop_unit_dims(instruction: Instruction) -> Instruction | None:
    """Removes dimensions of size 1, which make equivalent shapes compare unequal."""
    dims = instruction.shape.dims
    if 1 not in dims:
        return None
    operands = [operand.squeeze() for operand in get_operands(instruction)]
    return clone_op(instruction, operands, operands[0].dims).reshape(dims).instruction


@RULES.register(*_COMMUTATIVE_OPCODES)
def move_constant_to_rhs(instruction: Instruction) -> Instruction | None:
    left, right = instruction.operands
    if get_splat_value(left) is not None and get_splat_value(right) is None:
        return instruction.with_operands((right, left))
    return None


def _is_right_identity(opcode: str, value: Any, dtype: DType) -> bool:
    if opcode in ("multiply", "divide", "power"):
        return value == 1
    if dtype.is_float:
        # The additive identity is -0, since -0 + +0 is +0.
        identity = {"add": -0.0, "subtract": 0.0, "maximum": -math.inf, "minimum": math.inf}[opcode]
        return value == identity and math.copysign(1, value) == math.copysign(1, identity)
    min_value, max_value = get_integer_limits(dtype)
    all_ones = -1 if dtype.is_signed else max_value
    return value == {"maximum": min_value, "minimum": max_value, "and": all_ones}.get(opcode, 0)


@RULES.register(*_COMMUTATIVE_OPCODES, *_SHIFT_OPCODES, "subtract", "divide", "power")
def fold_identity_operand(instruction: Instruction) -> Instruction | None:
    left, right = instruction.operands
    value = get_splat_value(right)
    if value is not None and _is_right_identity(instruction.opcode, value, instruction.shape.dtype):
        return left
    return None


@RULES.register("multiply", "and", "or")
def fold_absorbing_operand(instruction: Instruction) -> Instruction | None:
    dtype, right = instruction.shape.dtype, instruction.operands[1]
    value = get_splat_value(right)
    if value is None or dtype.is_float:  # zero times NaN is not zero
        return None
    is_absorbing = _is_right_identity("and", value, dtype) if instruction.opcode == "or" else value == 0
    return right if is_absorbing else None


@RULES.register("and", "or", "maximum", "minimum")
def fold_equal_operands(instruction: Instruction) -> Instruction | None:
    left, right = instruction.operands
    return left if left is right else None


@RULES.register("add")
def fold_zero_addend(instruction: Instruction) -> Instruction | None:
    """Adding +0 changes only -0, and a sum that already includes +0 cannot be -0."""
    total, zero = instruction.operands
    if total.opcode == "add" or (total.opcode == "reduce" and get_combiner_opcode(total.called[0]) == "add"):
        return total if _is_positive_zero(zero) and _is_positive_zero(total.operands[1]) else None
    return None


def _is_positive_zero(instruction: Instruction) -> bool:
    value = get_splat_value(instruction)
    return value == 0 and math.copysign(1, value) > 0


@RULES.register("subtract")
def rewrite_subtract_as_add(instruction: Instruction) -> Instruction | None:
    left, right = instruction.operands
    if instruction.shape.dtype.is_integer and (value := get_splat_value(right)) is not None:
        return (HloOp(left) + -value).instruction
    return None


@RULES.register("add")
def reassociate_integer_constants(instruction: Instruction) -> Instruction | None:
    inner, outer_constant = instruction.operands
    if not instruction.shape.dtype.is_integer or (value := get_splat_value(outer_constant)) is None:
        return None
    if inner.opcode == "add" and (addend := get_splat_value(inner.operands[1])) is not None:
        return (HloOp(inner.operands[0]) + (addend + value)).instruction
    if inner.opcode == "subtract" and (minuend := get_splat_value(inner.operands[0])) is not None:
        return ((minuend + value) - HloOp(inner.operands[1])).instruction
    return None


@RULES.register("divide")
def rewrite_divide_as_multiply(instruction: Instruction) -> Instruction | None:
    dividend, divisor = instruction.operands
    dtype, value = instruction.shape.dtype, get_splat_value(divisor)
    if value is None or not dtype.is_float:
        return None
    mantissa, exponent = math.frexp(value)
    has_exact_reciprocal = abs(mantissa) == 0.5 and abs(exponent - 1) <= -dtype.limits.minexp
    return (HloOp(dividend) * (1 / value)).instruction if has_exact_reciprocal else None


@RULES.register("power")
def expand_constant_power(instruction: Instruction) -> Instruction | None:
    base, exponent = HloOp(instruction.operands[0]), get_splat_value(instruction.operands[1])
    if exponent == 0:
        return full(1, base.dtype, base.dims).instruction
    if exponent == 2:
        return (base * base).instruction
    return (1 / base).instruction if exponent == -1 else None


@RULES.register("negate", "not")
def fold_involution(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    return operand.operands[0] if operand.opcode == instruction.opcode else None


@RULES.register("select")
def simplify_select(instruction: Instruction) -> Instruction | None:
    condition, on_true, on_false = instruction.operands
    if on_true is on_false:
        return on_true
    if condition.opcode == "not":
        return instruction.with_operands((condition.operands[0], on_false, on_true))
    value = get_splat_value(condition)
    return None if value is None else (on_true if value else on_false)


@RULES.register("compare")
def fold_predicate_round_trip(instruction: Instruction) -> Instruction | None:
    """Folds convert(pred) != 0, which JAX emits to turn a branch index back into a predicate."""
    value, zero = instruction.operands
    if value.opcode != "convert" or value.operands[0].shape.dtype is not DType.PRED or instruction.attrs["total_order"]:
        return None
    return value.operands[0] if instruction.attrs["direction"] == "NE" and get_splat_value(zero) == 0 else None


@RULES.register("convert")
def merge_lossless_converts(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    result_type, intermediate_type = instruction.shape.dtype, operand.shape.dtype
    if result_type is intermediate_type:
        return operand
    if operand.opcode != "convert":
        return None
    source = HloOp(operand.operands[0])
    # From an integer a narrower integer wraps, whereas from a float it saturates.
    changes_overflow = source.dtype.is_integer and intermediate_type.is_float and result_type.is_integer
    return (
        source.astype(result_type).instruction
        if can_represent(intermediate_type, source.dtype) and not changes_overflow
        else None
    )


@RULES.register("bitcast-convert")
def merge_bitcasts(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.opcode == "bitcast-convert":
        return HloOp(operand.operands[0]).bitcast(instruction.shape.dtype).instruction
    return None


@RULES.register("real", "imag")
def fold_real_or_imag_of_complex(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    return operand.operands[instruction.opcode == "imag"] if operand.opcode == "complex" else None


@RULES.register("complex")
def fold_complex_of_real_and_imag(instruction: Instruction) -> Instruction | None:
    real, imag = instruction.operands
    has_same_source = (real.opcode, imag.opcode) == ("real", "imag") and real.operands == imag.operands
    return real.operands[0] if has_same_source else None


@RULES.register(*ELEMENTWISE)
def sink_broadcast(instruction: Instruction) -> Instruction | None:
    broadcast_dims: set[int] = set()
    for operand in instruction.operands:
        if operand.opcode != "broadcast":
            return None
        broadcast_dims.update(operand.attrs["dimensions"])
    dims = instruction.shape.dims
    if len(broadcast_dims) == len(dims):
        return None
    kept_dims = sorted(broadcast_dims)
    inner_dims = [dims[dim] for dim in kept_dims]
    operands = [
        HloOp(operand.operands[0]).broadcast(inner_dims, map(kept_dims.index, operand.attrs["dimensions"]))
        for operand in instruction.operands
    ]
    return clone_op(instruction, operands, inner_dims).broadcast(dims, kept_dims).instruction
