"""Folds chains of reshape, transpose, broadcast, slice, reverse, pad and concatenate.

In the result a broadcast comes last in its chain, and only reshapes and broadcasts add dimensions of size one.
"""

from collections.abc import Iterator, Sequence

from thunkd_server.compiler.passes.hlo_query import is_same_splat
from thunkd_server.compiler.passes.op_builder import HloOp, clone_op, concatenate, full, get_operands, iota
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.attributes import Dims, PaddingDimension, SliceDimension
from thunkd_server.hlo.ir import Instruction

RULES = RuleSet()

# Every slice of a concatenate scans its operands, so without this limit the rule would take quadratic time.
_MAX_SEARCHED_OPERANDS = 64


def get_squeezed_dim_map(dims: Dims) -> dict[int, int]:
    """Maps each dimension whose size is not 1 to its index after a squeeze."""
    return {dim: index for index, dim in enumerate(dim for dim, size in enumerate(dims) if size != 1)}


def _iterate_reshape_groups(source_dims: Dims, result_dims: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the minimal groups of source and result dimensions with equal element counts, ignoring size 1."""
    sources, results = iter(get_squeezed_dim_map(source_dims)), iter(get_squeezed_dim_map(result_dims))
    for first_dim in sources:
        source_group, result_group = [first_dim], []
        source_size, result_size = source_dims[first_dim], 1
        while source_size != result_size:
            if source_size < result_size:
                source_group.append(next(sources))
                source_size *= source_dims[source_group[-1]]
            else:
                result_group.append(next(results))
                result_size *= result_dims[result_group[-1]]
        yield source_group, result_group


@RULES.register("iota")
def fold_unit_iota(instruction: Instruction) -> Instruction | None:
    shape = instruction.shape
    return full(0, shape.dtype, shape.dims).instruction if shape.dims[instruction.attrs["dimension"]] == 1 else None


@RULES.register("reshape")
def merge_reshapes(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.shape.dims == instruction.shape.dims:
        return operand
    return (
        HloOp(operand.operands[0]).reshape(instruction.shape.dims).instruction if operand.opcode == "reshape" else None
    )


@RULES.register("reshape")
def fold_reshape_of_broadcast(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.opcode != "broadcast":
        return None
    dims, broadcast_dims = instruction.shape.dims, set(operand.attrs["dimensions"])
    dimensions: list[int] = []
    for sources, results in _iterate_reshape_groups(operand.shape.dims, dims):
        if broadcast_dims.issuperset(sources):
            dimensions += results
        elif not broadcast_dims.isdisjoint(sources):
            return None
    return HloOp(operand.operands[0]).reshape(dims[dim] for dim in dimensions).broadcast(dims, dimensions).instruction


@RULES.register("reshape")
def fold_reshape_of_iota(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.opcode == "iota":
        for sources, results in _iterate_reshape_groups(operand.shape.dims, instruction.shape.dims):
            if sources == [operand.attrs["dimension"]] and len(results) == 1:
                return iota(operand.shape.dtype, instruction.shape.dims, results[0]).instruction
    return None


@RULES.register("broadcast")
def canonicalize_broadcast(instruction: Instruction) -> Instruction | None:
    operand, dims, dimensions = HloOp(instruction.operands[0]), instruction.shape.dims, instruction.attrs["dimensions"]
    if operand.instruction.opcode == "broadcast":
        inner = operand.instruction.attrs["dimensions"]
        return HloOp(operand.instruction.operands[0]).broadcast(dims, (dimensions[dim] for dim in inner)).instruction
    if operand.instruction.opcode == "iota":
        return iota(operand.dtype, dims, dimensions[operand.instruction.attrs["dimension"]]).instruction
    if 1 in operand.dims:
        return (
            operand.squeeze()
            .broadcast(dims, (dimensions[dim] for dim in get_squeezed_dim_map(operand.dims)))
            .instruction
        )
    if list(dimensions) != sorted(dimensions):
        permutation = sorted(range(operand.rank), key=dimensions.__getitem__)
        return operand.transpose(permutation).broadcast(dims, sorted(dimensions)).instruction
    is_splat = operand.instruction.opcode == "constant" and dims and not dimensions
    return operand.reshape(dims).instruction if operand.shape.size == instruction.shape.size and not is_splat else None


@RULES.register("transpose")
def canonicalize_transpose(instruction: Instruction) -> Instruction | None:
    (operand,), dims, permutation = instruction.operands, instruction.shape.dims, instruction.attrs["dimensions"]
    if list(permutation) == sorted(permutation):
        return operand
    if operand.opcode == "transpose":
        return HloOp(operand.operands[0]).transpose(operand.attrs["dimensions"][dim] for dim in permutation).instruction
    if operand.opcode == "broadcast":
        return (
            HloOp(operand.operands[0]).broadcast(dims, map(permutation.index, operand.attrs["dimensions"])).instruction
        )
    if operand.opcode == "iota":
        return iota(operand.shape.dtype, dims, permutation.index(operand.attrs["dimension"])).instruction
    if 1 in dims:
        dim_map = get_squeezed_dim_map(operand.shape.dims)
        return (
            HloOp(operand)
            .squeeze()
            .transpose(dim_map[dim] for dim in permutation if dim in dim_map)
            .reshape(dims)
            .instruction
        )
    return None


@RULES.register("reverse")
def canonicalize_reverse(instruction: Instruction) -> Instruction | None:
    (operand,), dims = instruction.operands, instruction.shape.dims
    reversed_dims = {dim for dim in instruction.attrs["dimensions"] if dims[dim] > 1}
    if operand.opcode == "reverse":
        return HloOp(operand.operands[0]).reverse(sorted(reversed_dims ^ set(operand.attrs["dimensions"]))).instruction
    if operand.opcode == "broadcast":
        broadcast_dims = operand.attrs["dimensions"]
        inner = HloOp(operand.operands[0]).reverse(
            index for index, dim in enumerate(broadcast_dims) if dim in reversed_dims
        )
        return inner.broadcast(dims, broadcast_dims).instruction
    if not reversed_dims or len(reversed_dims) < len(instruction.attrs["dimensions"]):
        return HloOp(operand).reverse(sorted(reversed_dims)).instruction
    return None


def _make_slice_dim(start: int, count: int, stride: int) -> SliceDimension:
    return SliceDimension(start, start + (count - 1) * stride + 1, stride if count > 1 else 1)


@RULES.register("slice")
def canonicalize_slice(instruction: Instruction) -> Instruction | None:
    (operand,), dims, slices = instruction.operands, instruction.shape.dims, instruction.attrs["slices"]
    if dims == operand.shape.dims:
        return operand
    normalized = tuple(
        _make_slice_dim(dim_slice.start, count, dim_slice.stride) for dim_slice, count in zip(slices, dims, strict=True)
    )
    if normalized != slices:
        return HloOp(operand).slice(normalized).instruction
    if operand.opcode == "slice":
        composed = (
            _make_slice_dim(inner.start + outer.start * inner.stride, count, outer.stride * inner.stride)
            for inner, outer, count in zip(operand.attrs["slices"], slices, dims, strict=True)
        )
        return HloOp(operand.operands[0]).slice(composed).instruction
    if operand.opcode == "broadcast":
        broadcast_dims = operand.attrs["dimensions"]
        return (
            HloOp(operand.operands[0])
            .slice(slices[dim] for dim in broadcast_dims)
            .broadcast(dims, broadcast_dims)
            .instruction
        )
    if operand.opcode == "iota" and operand.shape.dtype.is_integer:
        iota_slice = slices[operand.attrs["dimension"]]
        return (clone_op(operand, (), dims) * iota_slice.stride + iota_slice.start).instruction
    if 1 in operand.shape.dims:
        dim_map = get_squeezed_dim_map(operand.shape.dims)
        return HloOp(operand).squeeze().slice(slices[dim] for dim in dim_map).reshape(dims).instruction
    return None


@RULES.register("slice")
def fold_slice_of_concatenate(instruction: Instruction) -> Instruction | None:
    (operand,), slices = instruction.operands, list(instruction.attrs["slices"])
    if operand.opcode != "concatenate" or len(operand.operands) > _MAX_SEARCHED_OPERANDS:
        return None
    dim, offset = operand.attrs["dimension"], 0
    dim_slice = slices[dim]
    for segment in get_operands(operand):
        if offset <= dim_slice.start and dim_slice.limit <= offset + segment.dims[dim]:
            slices[dim] = SliceDimension(dim_slice.start - offset, dim_slice.limit - offset, dim_slice.stride)
            return segment.slice(slices).instruction
        offset += segment.dims[dim]
    return None


@RULES.register("slice")
def fold_slice_of_pad(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.opcode != "pad":
        return None
    inner, shifted = HloOp(operand.operands[0]), []
    for dim_slice, pad, size in zip(instruction.attrs["slices"], operand.attrs["padding"], inner.dims, strict=True):
        if pad.interior or dim_slice.start < pad.low or dim_slice.limit > pad.low + size:
            return None
        shifted.append(SliceDimension(dim_slice.start - pad.low, dim_slice.limit - pad.low, dim_slice.stride))
    return inner.slice(shifted).instruction


@RULES.register("pad")
def simplify_pad(instruction: Instruction) -> Instruction | None:
    operand, value = instruction.operands
    padding: Sequence[PaddingDimension] = instruction.attrs["padding"]
    if is_same_splat(operand, value):
        return HloOp(value).broadcast(instruction.shape.dims).instruction
    if all(pad.low <= 0 and pad.high <= 0 and not pad.interior for pad in padding):
        return HloOp(operand).slice_with_sizes((-pad.low for pad in padding), instruction.shape.dims).instruction
    return None


@RULES.register("concatenate")
def canonicalize_concatenate(instruction: Instruction) -> Instruction | None:
    operands, dims, dim = get_operands(instruction), instruction.shape.dims, instruction.attrs["dimension"]
    if len(operands) == 1:
        return operands[0].instruction
    if all(is_same_splat(operands[0].instruction, operand.instruction) for operand in operands):
        return HloOp(operands[0].instruction.operands[0]).broadcast(dims).instruction
    if 1 in dims:
        dim_map = get_squeezed_dim_map(dims)
        squeezed = [operand.reshape(operand.dims[other_dim] for other_dim in dim_map) for operand in operands]
        return concatenate(squeezed, dim_map[dim]).reshape(dims).instruction
    return None
