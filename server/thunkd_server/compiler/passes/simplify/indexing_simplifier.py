"""Rewrites dynamic slices, gathers and scatters into cheaper operations where their indices allow."""

import math
from collections.abc import Sequence
from dataclasses import replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import get_integer_limits, get_splat_value
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    clone_op,
    full,
    get_index_type,
    get_operands,
    iota,
    map_scalar_computation,
    maximum,
    minimum,
    pack_results,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims, replace_dim

RULES = RuleSet()


def _clamp_start(start: HloOp, max_start: int) -> HloOp:
    return minimum(maximum(start, 0), min(max_start, get_integer_limits(start.dtype)[1]))


@RULES.register("dynamic-slice")
def rewrite_as_static_slice(instruction: Instruction) -> Instruction | None:
    operand, *starts = get_operands(instruction)
    sizes, offsets = instruction.shape.dims, []
    for start, size, dim_size in zip(starts, sizes, operand.dims, strict=True):
        value = 0 if size == dim_size else get_splat_value(start.instruction)
        if value is None:
            return None
        offsets.append(min(max(value, 0), dim_size - size))
    return operand.slice_with_sizes(offsets, sizes).instruction


@RULES.register("dynamic-slice")
def fold_slice_of_broadcast_or_iota(instruction: Instruction) -> Instruction | None:
    operand, *starts = get_operands(instruction)
    source, sizes = operand.instruction, instruction.shape.dims
    if source.opcode == "broadcast":
        broadcast_dims = source.attrs["dimensions"]
        inner_sizes = tuple(sizes[dim] for dim in broadcast_dims)
        inner = build_op(
            "dynamic-slice", HloOp(source.operands[0]), *(starts[dim] for dim in broadcast_dims), sizes=inner_sizes
        )
        return inner.broadcast(sizes, broadcast_dims).instruction
    if source.opcode == "iota" and operand.dtype.is_integer:
        dim = source.attrs["dimension"]
        offset = _clamp_start(starts[dim], operand.dims[dim] - sizes[dim]).astype(operand.dtype)
        return (clone_op(source, (), sizes) + offset).instruction
    return None


@RULES.register("dynamic-slice")
def fold_slice_of_update(instruction: Instruction) -> Instruction | None:
    operand, *starts = instruction.operands
    if operand.opcode != "dynamic-update-slice":
        return None
    _, update, *update_starts = operand.operands
    return update if starts == update_starts and update.shape == instruction.shape else None


@RULES.register("dynamic-update-slice")
def fold_full_update(instruction: Instruction) -> Instruction | None:
    update = instruction.operands[1]
    return update if update.shape.dims == instruction.shape.dims else None


@RULES.register("dynamic-slice", "dynamic-update-slice")
def clamp_constant_starts(instruction: Instruction) -> Instruction | None:
    """Clamps constant start indices, and sets the start to 0 in each dimension that the slice covers fully."""
    array_count = len(instruction.operands) - instruction.shape.rank
    arrays, starts = instruction.operands[:array_count], list(instruction.operands[array_count:])
    sizes = instruction.shape.dims if instruction.opcode == "dynamic-slice" else arrays[1].shape.dims
    for dim, (start, size, dim_size) in enumerate(zip(starts, sizes, arrays[0].shape.dims, strict=True)):
        value = get_splat_value(start)
        if (value is None and size == dim_size) or (value is not None and not 0 <= value <= dim_size - size):
            starts[dim] = full(min(max(value or 0, 0), dim_size - size), start.shape.dtype).instruction
    operands = (*arrays, *starts)
    return None if operands == instruction.operands else instruction.with_operands(operands)


def _split_index_vector(indices: HloOp, indexing: GatherScatterDimensionNumbers) -> list[HloOp]:
    if indexing.index_vector_dim == indices.rank:
        return [indices]
    return [indices.take(indexing.index_vector_dim, component) for component in range(len(indexing.index_map))]


def _get_single_window_start(indices: HloOp, indexing: GatherScatterDimensionNumbers, rank: int) -> list[HloOp] | None:
    """Returns the start index in each operand dimension if `indices` selects a single window, otherwise None."""
    if any(size != 1 for size in remove_dims(indices.dims, [indexing.index_vector_dim])):
        return None
    indices_by_dim = dict(zip(indexing.index_map, _split_index_vector(indices, indexing), strict=True))
    return [indices_by_dim[dim].reshape(()) if dim in indices_by_dim else full(0, indices.dtype) for dim in range(rank)]


def _get_update_window_sizes(indexing: GatherScatterDimensionNumbers, updates: HloOp, rank: int) -> tuple[int, ...]:
    """The size, in each dimension of the operand, of one window of a scatter."""
    window_dims = remove_dims(tuple(range(rank)), indexing.collapsed_dims + indexing.operand_batching_dims)
    sizes = {dim: updates.dims[update_dim] for dim, update_dim in zip(window_dims, indexing.window_dims, strict=True)}
    return tuple(sizes.get(dim, 1) for dim in range(rank))


def _split_scatter_operands(scatter: Instruction) -> tuple[list[HloOp], HloOp, list[HloOp]]:
    operands, array_count = get_operands(scatter), len(scatter.operands) // 2
    return operands[:array_count], operands[array_count], operands[array_count + 1 :]


def _combine_where(condition: HloOp, scatter: Instruction, old: Sequence[HloOp], new: Sequence[HloOp]) -> list[HloOp]:
    combined = map_scalar_computation(scatter.called[0], [*old, *new]).unpack_tuple()
    return [where(condition, new_value, old_value) for new_value, old_value in zip(combined, old, strict=True)]


@RULES.register("gather")
def rewrite_gather_as_dynamic_slice(instruction: Instruction) -> Instruction | None:
    operand, indices = get_operands(instruction)
    starts = _get_single_window_start(indices, instruction.attrs["indexing"], operand.rank)
    if starts is None:
        return None
    return (
        build_op("dynamic-slice", operand, *starts, sizes=instruction.attrs["sizes"])
        .reshape(instruction.shape.dims)
        .instruction
    )


@RULES.register("scatter")
def rewrite_scatter_as_update(instruction: Instruction) -> Instruction | None:
    arrays, indices, updates = _split_scatter_operands(instruction)
    indexing, dims = instruction.attrs["indexing"], arrays[0].dims
    starts = _get_single_window_start(indices, indexing, len(dims))
    if starts is None:
        return None
    sizes = _get_update_window_sizes(indexing, updates[0], len(dims))
    is_in_bounds = full(True, DType.PRED)
    for start, size, dim_size in zip(starts, sizes, dims, strict=True):
        is_in_bounds &= start.eq(_clamp_start(start, dim_size - size))
    old_windows = [build_op("dynamic-slice", array, *starts, sizes=sizes) for array in arrays]
    windows = _combine_where(is_in_bounds, instruction, old_windows, [update.reshape(sizes) for update in updates])
    results = [
        build_op("dynamic-update-slice", array, window, *starts) for array, window in zip(arrays, windows, strict=True)
    ]
    return pack_results(instruction.shape, results).instruction


@RULES.register("scatter")
def rewrite_one_hot_scatter(instruction: Instruction) -> Instruction | None:
    """Rewrites a scatter of one element per batch row into a broadcast as a select, which can be fused.

    The gradient of a label lookup has this form.
    """
    arrays, indices, updates = _split_scatter_operands(instruction)
    indexing, dims = instruction.attrs["indexing"], arrays[0].dims
    batching_dims = indexing.operand_batching_dims
    batch_sizes = [dims[dim] for dim in batching_dims]
    is_sorted = all(list(batch) == sorted(batch) for batch in (batching_dims, indexing.indices_batching_dims))
    if not batching_dims or not is_sorted or any(array.instruction.opcode != "broadcast" for array in arrays):
        return None
    if updates[0].shape.size != math.prod(batch_sizes):
        return None
    indices_by_dim = dict(zip(indexing.index_map, _split_index_vector(indices, indexing), strict=True))
    dtype = indices.dtype if indices.dtype.bits == 64 else get_index_type(max(*dims, 2**indices.dtype.bits // 2 - 1))
    is_updated = full(True, DType.PRED)
    for dim in remove_dims(tuple(range(len(dims))), batching_dims):
        index = (
            indices_by_dim[dim].astype(dtype).reshape(batch_sizes).broadcast(dims, batching_dims)
            if dim in indices_by_dim
            else 0
        )
        is_updated &= iota(dtype, dims, dim).eq(index)
    broadcast_updates = [update.reshape(batch_sizes).broadcast(dims, batching_dims) for update in updates]
    return pack_results(
        instruction.shape, _combine_where(is_updated, instruction, arrays, broadcast_updates)
    ).instruction


@RULES.register("gather", "scatter")
def expand_empty_index_vector(instruction: Instruction) -> Instruction | None:
    """Replaces zero-length index vectors with zeros that index a new trailing dimension of size 1."""
    indexing = instruction.attrs["indexing"]
    if indexing.index_map:
        return None
    operands, array_count = get_operands(instruction), len(instruction.operands) // 2
    arrays, indices, updates = operands[:array_count], operands[array_count], operands[array_count + 1 :]
    dims, new_dim = arrays[0].dims, arrays[0].rank
    zeros = full(0, DType.S32, replace_dim(indices.dims, indexing.index_vector_dim, 1))
    attrs = dict(instruction.attrs)
    attrs["indexing"] = replace(indexing, index_map=(new_dim,), collapsed_dims=(*indexing.collapsed_dims, new_dim))
    expanded = [array.reshape((*dims, 1)) for array in arrays]
    if instruction.opcode == "gather":
        attrs["sizes"] += (1,)
        return build_op("gather", *expanded, zeros, **attrs).instruction
    results = build_op("scatter", *expanded, zeros, *updates, called=instruction.called, **attrs).unpack_tuple()
    return pack_results(instruction.shape, [result.reshape(dims) for result in results]).instruction
