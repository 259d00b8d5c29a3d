"""Folds transposes, reversals, unit dimensions and upcasts of the operands into a dot or a convolution."""

from dataclasses import replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import HloOp, clone_op, get_operands
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.compiler.passes.simplify.data_movement import get_squeezed_dim_map
from thunkd_server.hlo.attributes import Dims, DotDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

RULES = RuleSet()

# Operand and result types for which the product of two operands is exact in the result's type.
_EXACT_WIDENING_TYPES = {(DType.BF16, DType.F32), (DType.F16, DType.F32), (DType.S8, DType.S32)}


def _get_free_dims(operand: HloOp, contracting: Dims, batch: Dims) -> Dims:
    return remove_dims(tuple(range(operand.rank)), contracting + batch)


def _renumber_dims(dims: DotDimensionNumbers, lhs: dict[int, int], rhs: dict[int, int]) -> DotDimensionNumbers:
    """Remaps `dims` through `lhs` and `rhs`, dropping the dimensions that they do not contain."""
    dim_lists = (dims.lhs_contracting, lhs), (dims.rhs_contracting, rhs), (dims.lhs_batch, lhs), (dims.rhs_batch, rhs)
    return DotDimensionNumbers(
        *(tuple(dim_map[dim] for dim in dim_list if dim in dim_map) for dim_list, dim_map in dim_lists)
    )


@RULES.register("dot")
def drop_unit_dims(instruction: Instruction) -> Instruction | None:
    lhs, rhs = get_operands(instruction)
    if 1 not in lhs.dims and 1 not in rhs.dims:
        return None
    dims = _renumber_dims(instruction.attrs["dims"], get_squeezed_dim_map(lhs.dims), get_squeezed_dim_map(rhs.dims))
    result_dims = (size for size in instruction.shape.dims if size != 1)
    return (
        clone_op(instruction, [lhs.squeeze(), rhs.squeeze()], result_dims, dims=dims)
        .reshape(instruction.shape.dims)
        .instruction
    )


@RULES.register("dot")
def expand_outer_product(instruction: Instruction) -> Instruction | None:
    dims, shape = instruction.attrs["dims"], instruction.shape
    if dims.lhs_contracting:
        return None
    factors, offset = [], len(dims.lhs_batch)
    for operand, batch in zip(get_operands(instruction), (dims.lhs_batch, dims.rhs_batch), strict=True):
        free = _get_free_dims(operand, (), batch)
        dim_map = {dim: index for index, dim in enumerate(batch)} | {d: offset + i for i, d in enumerate(free)}
        factors.append(operand.astype(shape.dtype).broadcast(shape.dims, map(dim_map.__getitem__, sorted(dim_map))))
        offset += len(free)
    return (factors[0] * factors[1]).instruction


def _strip_transpose(operand: HloOp, contracting: Dims, batch: Dims) -> tuple[HloOp, dict[int, int]]:
    """Returns a transposed `operand`'s input, unless that would reorder the dot's result, and the dimension map."""
    if operand.instruction.opcode == "transpose":
        permutation = operand.instruction.attrs["dimensions"]
        free = remove_dims(permutation, contracting + batch)
        if list(free) == sorted(free):
            return HloOp(operand.instruction.operands[0]), dict(enumerate(permutation))
    return operand, {dim: dim for dim in range(operand.rank)}


@RULES.register("dot")
def fold_transposes_into_dot(instruction: Instruction) -> Instruction | None:
    (lhs, rhs), dims = get_operands(instruction), instruction.attrs["dims"]
    lhs, lhs_dim_map = _strip_transpose(lhs, dims.lhs_contracting, dims.lhs_batch)
    rhs, rhs_dim_map = _strip_transpose(rhs, dims.rhs_contracting, dims.rhs_batch)
    if (lhs.instruction, rhs.instruction) == instruction.operands:
        return None
    return clone_op(
        instruction, [lhs, rhs], instruction.shape.dims, dims=_renumber_dims(dims, lhs_dim_map, rhs_dim_map)
    ).instruction


def fold_transpose_of_dot(instruction: Instruction) -> Instruction | None:
    """Swaps a dot's operands instead of transposing its result. The transpose must be the dot's only user."""
    (dot,) = instruction.operands
    if dot.opcode != "dot":
        return None
    (lhs, rhs), dims = get_operands(dot), dot.attrs["dims"]
    batch_rank, rhs_start = len(dims.lhs_batch), lhs.rank - len(dims.lhs_contracting)
    if instruction.attrs["dimensions"] != (
        *range(batch_rank),
        *range(rhs_start, dot.shape.rank),
        *range(batch_rank, rhs_start),
    ):
        return None
    swapped_dims = DotDimensionNumbers(dims.rhs_contracting, dims.lhs_contracting, dims.rhs_batch, dims.lhs_batch)
    return clone_op(dot, [rhs, lhs], instruction.shape.dims, dims=swapped_dims).instruction


@RULES.register("dot", "convolution")
def fold_operand_upcasts(instruction: Instruction) -> Instruction | None:
    if any(operand.opcode != "convert" for operand in instruction.operands):
        return None
    lhs, rhs = (operand.operands[0] for operand in instruction.operands)
    result_type = instruction.shape.dtype
    is_widening = lhs.shape.dtype is rhs.shape.dtype and (lhs.shape.dtype, result_type) in _EXACT_WIDENING_TYPES
    return (
        instruction.with_operands((lhs, rhs))
        if is_widening and instruction.operands[0].shape.dtype is result_type
        else None
    )


@RULES.register("convolution")
def fold_kernel_reversal(instruction: Instruction) -> Instruction | None:
    image, kernel = get_operands(instruction)
    spatial = instruction.attrs["dims"].kernel_spatial
    if kernel.instruction.opcode != "reverse" or not set(
        reversed_dims := kernel.instruction.attrs["dimensions"]
    ) <= set(spatial):
        return None
    window = tuple(
        replace(dim, reverse=dim.reverse != (kernel_dim in reversed_dims))
        for dim, kernel_dim in zip(instruction.attrs["window"], spatial, strict=True)
    )
    return clone_op(
        instruction, [image, HloOp(kernel.instruction.operands[0])], instruction.shape.dims, window=window
    ).instruction
