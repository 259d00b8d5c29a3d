"""Shape rules of data movement operations."""

from collections.abc import Sequence

from thunkd_server.hlo.attributes import Dims, GatherScatterDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import (
    ShapeRule,
    check_combiner,
    check_dimensions,
    check_extents,
    check_length_equals_rank,
    check_same_dims,
    check_shape,
    get_declared_array_shape,
    get_dilated_size,
    get_operand_shapes,
    make_maybe_tuple,
    remove_dims,
    replace_dim,
    require,
)


def _infer_reshape(instruction: Instruction) -> Shape:
    operand, result = instruction.operands[0].shape, get_declared_array_shape(instruction)
    require(operand.size == result.size, "{} and {} have different numbers of elements", operand, result)
    return Shape(operand.dtype, result.dims)


def _infer_bitcast(instruction: Instruction) -> Shape:
    operand, result = instruction.operands[0].shape, get_declared_array_shape(instruction)
    same_bits = operand.size * operand.dtype.bits == result.size * result.dtype.bits
    require(same_bits and operand.nbytes == result.nbytes, "{} and {} differ in size", operand, result)
    return result


def _infer_broadcast(instruction: Instruction) -> Shape:
    operand, result = instruction.operands[0].shape, get_declared_array_shape(instruction)
    if (dimensions := instruction.attrs["dimensions"]) or operand.dims:
        check_length_equals_rank("an entry of dimensions", dimensions, operand)
        check_dimensions("dimensions", dimensions, result.rank)
        mapped = tuple(result.dims[dimension] for dimension in dimensions)
        require(mapped == operand.dims, "dimensions {} of {} must have the sizes of {}", dimensions, result, operand)
    return result if result.dtype is operand.dtype else result.with_dtype(operand.dtype)


def _infer_transpose(instruction: Instruction) -> Shape:
    operand, dimensions = instruction.operands[0].shape, instruction.attrs["dimensions"]
    check_length_equals_rank("an entry of dimensions", dimensions, operand)
    check_dimensions("dimensions", dimensions, operand.rank)
    return operand.with_dims(operand.dims[dimension] for dimension in dimensions)


def _infer_reverse(instruction: Instruction) -> Shape:
    operand = instruction.operands[0].shape
    check_dimensions("dimensions", instruction.attrs["dimensions"], operand.rank)
    return operand.with_dims(operand.dims)


def _infer_slice(instruction: Instruction) -> Shape:
    operand, slices = instruction.operands[0].shape, instruction.attrs["slices"]
    check_length_equals_rank("a range", slices, operand)
    for dim, size in zip(slices, operand.dims, strict=True):
        in_bounds = 0 <= dim.start <= dim.limit <= size and dim.stride > 0
        require(in_bounds, "[{0.start}:{0.limit}:{0.stride}] is no range of a dimension of size {1}", dim, size)
    return operand.with_dims(-((dim.start - dim.limit) // dim.stride) for dim in slices)


def _infer_pad(instruction: Instruction) -> Shape:
    operand, value = get_operand_shapes(instruction)
    padding = instruction.attrs["padding"]
    check_shape("the padding value", value, Shape(operand.dtype))
    check_length_equals_rank("padding", padding, operand)
    for dim, size in zip(padding, operand.dims, strict=True):
        require(dim.interior >= 0, "interior padding must not be negative")
        check_extents(dim.low, dim.high, dim.interior * (size + 1))
    dims = [
        dim.low + get_dilated_size(size, dim.interior + 1) + dim.high
        for dim, size in zip(padding, operand.dims, strict=True)
    ]
    require(min(dims, default=0) >= 0, "negative padding removes more than {} holds", operand)
    return operand.with_dims(dims)


def _infer_concatenate(instruction: Instruction) -> Shape:
    operands, dimension = get_operand_shapes(instruction, min_count=1), instruction.attrs["dimension"]
    first = operands[0]
    check_dimensions("dimensions", [dimension], first.rank)
    other_dims = replace_dim(first.dims, dimension, 0)
    for operand in operands:
        matches = operand.dtype is first.dtype and operand.rank == first.rank
        matches = matches and replace_dim(operand.dims, dimension, 0) == other_dims
        require(matches, "{} and {} cannot be joined along dimension {}", first, operand, dimension)
    return first.with_dims(replace_dim(first.dims, dimension, sum(operand.dims[dimension] for operand in operands)))


def _check_slice_sizes(sizes: Dims, operand: Shape) -> None:
    check_length_equals_rank("a slice size", sizes, operand)
    in_bounds = all(0 <= size <= limit for size, limit in zip(sizes, operand.dims, strict=True))
    require(in_bounds, "a slice of sizes {} does not fit in {}", list(sizes), operand)


def _check_start_indices(starts: Sequence[Shape], operand: Shape) -> None:
    check_length_equals_rank("a start index", starts, operand)
    for start in starts:
        require(start.dtype.is_integer and not start.dims, "a start index must be a scalar integer, got {}", start)


def _infer_dynamic_slice(instruction: Instruction) -> Shape:
    operand, *starts = get_operand_shapes(instruction, min_count=1)
    _check_start_indices(starts, operand)
    _check_slice_sizes(instruction.attrs["sizes"], operand)
    return operand.with_dims(instruction.attrs["sizes"])


def _infer_dynamic_update_slice(instruction: Instruction) -> Shape:
    operand, update, *starts = get_operand_shapes(instruction, min_count=2)
    _check_start_indices(starts, operand)
    check_shape("the update", update, update.with_dtype(operand.dtype))
    _check_slice_sizes(update.dims, operand)
    return operand.with_dims(operand.dims)


def _check_dimension_numbers(indexing: GatherScatterDimensionNumbers, operand: Shape, indices: Shape) -> Dims:
    """Check what a gather and a scatter have in common, and return the batch dimensions of the indices."""
    require(indices.dtype.is_integer, "the indices must be integers, got {}", indices)
    vector_dim = indexing.index_vector_dim
    require(0 <= vector_dim <= indices.rank, "index_vector_dim {} is out of range for {}", vector_dim, indices)
    length = indices.dims[vector_dim] if vector_dim < indices.rank else 1
    require(len(indexing.index_map) == length, "the index map must have {} entries, one for each index", length)

    operand_batching, indices_batching = indexing.operand_batching_dims, indexing.indices_batching_dims
    check_dimensions("the index map and batching dimensions", indexing.index_map + operand_batching, operand.rank)
    check_dimensions("collapsed and batching dimensions", indexing.collapsed_dims + operand_batching, operand.rank)
    check_dimensions("the batching dimensions of the indices", indices_batching, indices.rank)
    require(vector_dim not in indices_batching, "index_vector_dim cannot be a batching dimension")
    matched = [operand.dims[dim] for dim in operand_batching] == [indices.dims[dim] for dim in indices_batching]
    require(matched, "the batching dimensions of {} and {} must have equal sizes", operand, indices)

    batch = remove_dims(indices.dims, [vector_dim])
    window_rank = operand.rank - len(indexing.collapsed_dims) - len(operand_batching)
    require(len(indexing.window_dims) == window_rank, "expected {} window (offset) dimensions", window_rank)
    check_dimensions("window (offset) dimensions", indexing.window_dims, len(batch) + window_rank)
    require(list(indexing.window_dims) == sorted(indexing.window_dims), "window (offset) dimensions must ascend")
    return batch


def _infer_gather(instruction: Instruction) -> Shape:
    operand, indices = get_operand_shapes(instruction)
    indexing, sizes = instruction.attrs["indexing"], instruction.attrs["sizes"]
    dims = list(_check_dimension_numbers(indexing, operand, indices))
    _check_slice_sizes(sizes, operand)
    collapsed = indexing.collapsed_dims + indexing.operand_batching_dims
    for index, size in zip(indexing.window_dims, remove_dims(sizes, collapsed), strict=True):
        dims.insert(index, size)
    # A slice of size 0 holds no element to read, so it can only be collapsed into an empty result.
    allowed = (0, 1) if 0 in dims else (1,)
    require(all(sizes[dim] in allowed for dim in collapsed), "collapsed and batching dimensions must have slice size 1")
    return operand.with_dims(dims)


def _infer_scatter(instruction: Instruction) -> Shape:
    shapes, indexing = get_operand_shapes(instruction, min_count=3), instruction.attrs["indexing"]
    require(len(shapes) % 2, "expected n operands, the indices and n updates")
    count = len(shapes) // 2
    operands, indices, updates = shapes[:count], shapes[count], shapes[count + 1 :]
    check_same_dims(operands)
    for operand, update in zip(operands, updates, strict=True):
        check_shape("an update", update, updates[0].with_dtype(operand.dtype))
    batch, update = _check_dimension_numbers(indexing, operands[0], indices), updates[0]
    matched = update.rank == len(batch) + len(indexing.window_dims)
    matched = matched and remove_dims(update.dims, indexing.window_dims) == batch
    require(matched, "apart from its window dimensions, {} must have the sizes {}", update, list(batch))
    limits = remove_dims(operands[0].dims, indexing.collapsed_dims + indexing.operand_batching_dims)
    in_bounds = all(update.dims[dim] <= limit for dim, limit in zip(indexing.window_dims, limits, strict=True))
    require(in_bounds, "the windows of {} do not fit in {}", update, operands[0])
    check_combiner(instruction.called[0], operands)
    return make_maybe_tuple([operand.with_dims(operand.dims) for operand in operands])


RULES: dict[str, ShapeRule] = {
    "reshape": _infer_reshape,
    "bitcast": _infer_bitcast,
    "broadcast": _infer_broadcast,
    "transpose": _infer_transpose,
    "reverse": _infer_reverse,
    "slice": _infer_slice,
    "pad": _infer_pad,
    "concatenate": _infer_concatenate,
    "dynamic-slice": _infer_dynamic_slice,
    "dynamic-update-slice": _infer_dynamic_update_slice,
    "gather": _infer_gather,
    "scatter": _infer_scatter,
}
