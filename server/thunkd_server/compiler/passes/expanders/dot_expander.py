"""Expands the dots and convolutions that the emitters do not support: mixed-type ones, and ragged-dot."""

from collections.abc import Sequence
from dataclasses import replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import can_represent
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_binary_computation,
    build_op,
    get_index_type,
    get_operands,
    iota,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims
from thunkd_server.hlo.shape_inference.linear_algebra import get_group_size_dims

RULES = RuleSet()


def _get_compute_type(lhs: DType, rhs: DType, result_type: DType) -> DType:
    """Returns the multiply-accumulate type: `result_type`, unless converting to it would round the operands."""
    inexact = [dtype for dtype in (lhs, rhs) if dtype.is_float or dtype.is_complex]
    if all(
        can_represent(result_type.component, dtype.component) and dtype.bits <= result_type.bits for dtype in inexact
    ):
        if result_type is DType.PRED:
            return DType.S32
        if result_type.is_complex or not any(dtype.is_complex for dtype in inexact):
            return result_type
    is_double = any(dtype.component is DType.F64 for dtype in (lhs, rhs, result_type))
    if any(dtype.is_complex for dtype in (lhs, rhs, result_type)):
        return DType.C128 if is_double else DType.C64
    return DType.F64 if is_double else DType.F32


@RULES.register("dot", "convolution")
def expand_mixed_types(instruction: Instruction) -> Instruction | None:
    (lhs, rhs), result_type = get_operands(instruction), instruction.shape.dtype
    is_same_kind = (lhs.dtype.is_float and result_type.is_float) or (lhs.dtype.is_integer and result_type.is_integer)
    is_widening = is_same_kind and can_represent(result_type, lhs.dtype)
    if lhs.dtype is rhs.dtype and (is_widening or (result_type.is_complex and lhs.dtype is result_type)):
        return None
    compute_type = _get_compute_type(lhs.dtype, rhs.dtype, result_type)
    shape = instruction.shape.with_dtype(compute_type)
    product = build_op(
        instruction.opcode, lhs.astype(compute_type), rhs.astype(compute_type), shape=shape, **instruction.attrs
    )
    return product.astype(result_type).instruction


def _build_group_mask(
    group_sizes: HloOp, dims: Sequence[int], leading_dims: Sequence[int], ragged_dim: int, group_dim: int
) -> HloOp:
    """Returns a mask of shape `dims`: whether the index along `ragged_dim` is in the group indexed by `group_dim`."""
    group_sizes = group_sizes.astype(
        get_index_type(dims[ragged_dim]) if group_sizes.dtype.bits <= 32 else group_sizes.dtype
    )
    ends = build_op(
        "prefix-scan",
        group_sizes,
        called=[build_binary_computation("add", group_sizes.dtype)],
        dimension=group_sizes.rank - 1,
    )
    broadcast_dims = (*leading_dims, group_dim) if group_sizes.rank > 1 else (group_dim,)
    index = iota(group_sizes.dtype, dims, ragged_dim)
    return ((ends - group_sizes).broadcast(dims, broadcast_dims) <= index) & (
        index < ends.broadcast(dims, broadcast_dims)
    )


@RULES.register("ragged-dot")
def expand_ragged_dot(instruction: Instruction) -> Instruction | None:
    """Expands to one masked dense dot per group, which multiplies the FLOPs by the group count."""
    (lhs, rhs, group_sizes), attrs, shape = get_operands(instruction), instruction.attrs, instruction.shape
    dims, ragged_dim, group_count = attrs["dims"], attrs["ragged_dim"], group_sizes.dims[-1]
    leading_dims = get_group_size_dims(dims, ragged_dim, lhs.rank)
    if ragged_dim in dims.lhs_batch:
        return build_op("dot", lhs, rhs, shape=shape, dims=dims, precision=attrs["precision"]).instruction

    if ragged_dim in dims.lhs_contracting:
        lhs_to_rhs = dict(
            zip(dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting, strict=True)
        )
        masked = []
        lhs_dims = [*leading_dims, ragged_dim]
        for operand, (*prefix_dims, split_dim) in ((lhs, lhs_dims), (rhs, [lhs_to_rhs[dim] for dim in lhs_dims])):
            replicated = operand.broadcast((*operand.dims, group_count), range(operand.rank))
            masked.append(
                where(
                    _build_group_mask(group_sizes, replicated.dims, prefix_dims, split_dim, operand.rank), replicated, 0
                )
            )
        batched = replace(dims, lhs_batch=(lhs.rank, *dims.lhs_batch), rhs_batch=(rhs.rank, *dims.rhs_batch))
        return build_op("dot", *masked, shape=shape, dims=batched, precision=attrs["precision"]).instruction

    rhs_free = remove_dims(tuple(range(rhs.rank)), dims.rhs_batch + dims.rhs_contracting)
    group_dim = lhs.rank - len(dims.lhs_contracting) + rhs_free.index(attrs["group_dim"])
    dense_shape = shape.with_dims((*shape.dims[:group_dim], group_count, *shape.dims[group_dim:]))
    dense = build_op("dot", lhs, rhs, shape=dense_shape, dims=dims, precision=attrs["precision"])
    return (
        where(
            _build_group_mask(group_sizes, dense.dims, range(len(leading_dims)), len(leading_dims), group_dim), dense, 0
        )
        .sum([group_dim])
        .instruction
    )
