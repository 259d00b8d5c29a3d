"""Data movement operations, and scatter."""

import math
from collections.abc import Sequence

import numpy as np

from thunkd_server.hlo.attributes import Dims, GatherScatterDimensionNumbers
from thunkd_server.hlo.evaluation.values import CallingEvaluationRule, ComputationCallable, EvaluationRule, widen_array
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

Array = np.ndarray


def _evaluate_broadcast(instruction: Instruction, x: Array) -> Array:
    dims, dimensions = instruction.shape.dims, instruction.attrs["dimensions"]
    expanded_dims = [size if dim in dimensions else 1 for dim, size in enumerate(dims)]
    return np.broadcast_to(x.transpose(np.argsort(dimensions).tolist()).reshape(expanded_dims), dims)


def _evaluate_bitcast(instruction: Instruction, x: Array) -> Array:
    elements = instruction.operands[0].shape.to_physical(x)
    return instruction.shape.from_physical(elements.view(instruction.shape.dtype.numpy))


def _evaluate_slice(instruction: Instruction, x: Array) -> Array:
    return x[tuple(slice(dim.start, dim.limit, dim.stride) for dim in instruction.attrs["slices"])]


def _evaluate_pad(instruction: Instruction, x: Array, value: Array) -> Array:
    result = np.full(instruction.shape.dims, value)
    if x.size:
        sources, targets = [], []
        for dim, size, limit in zip(instruction.attrs["padding"], x.shape, result.shape, strict=True):
            indices = dim.low + np.arange(size) * (dim.interior + 1)
            sources.append(np.flatnonzero((indices >= 0) & (indices < limit)))
            targets.append(indices[sources[-1]])
        result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


def _get_clamped_slices(starts: Sequence[Array], sizes: Dims, dims: Dims) -> tuple[slice, ...]:
    clamped = (min(max(int(start), 0), limit - size) for start, size, limit in zip(starts, sizes, dims, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes, strict=True))


def _evaluate_dynamic_update_slice(instruction: Instruction, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_get_clamped_slices(starts, update.shape, x.shape)] = update
    return result


def _get_operand_indices(
    indexing: GatherScatterDimensionNumbers, indices: Array, operand_dims: Dims, dims: Dims
) -> tuple[Array, Array]:
    """Maps each element of a gather's result or a scatter's updates (of dimensions `dims`) to the operand.

    Returns its linear index after clamping the window, and whether the window was in bounds before clamping.
    """
    vector_dim = indexing.index_vector_dim
    indices = widen_array(indices) if vector_dim < indices.ndim else widen_array(indices)[..., None]
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, np.iinfo(np.int64).max)
    vectors = np.moveaxis(indices.astype(np.int64), vector_dim, 0)
    grid, batch_dims = np.indices(dims, sparse=True), remove_dims(tuple(range(len(dims))), indexing.window_dims)
    slice_dims = remove_dims(tuple(range(len(operand_dims))), indexing.collapsed_dims + indexing.operand_batching_dims)
    strides = [math.prod(operand_dims[dim + 1 :]) for dim in range(len(operand_dims))]

    linear_indices, in_bounds, sizes = np.zeros(dims, np.int64), np.full(dims, all(operand_dims)), {}
    for operand_dim, window_dim in zip(slice_dims, indexing.window_dims, strict=True):
        linear_indices += grid[window_dim] * strides[operand_dim]
        sizes[operand_dim] = dims[window_dim]
    for operand_dim, indices_dim in zip(indexing.operand_batching_dims, indexing.indices_batching_dims, strict=True):
        linear_indices += grid[batch_dims[indices_dim - (indices_dim > vector_dim)]] * strides[operand_dim]
    for operand_dim, component in zip(indexing.index_map, vectors, strict=True):
        start = np.expand_dims(component, indexing.window_dims)
        clamped = np.clip(start, 0, operand_dims[operand_dim] - sizes.get(operand_dim, 1))
        linear_indices += clamped * strides[operand_dim]
        in_bounds &= clamped == start
    return linear_indices, in_bounds


def _evaluate_gather(instruction: Instruction, x: Array, indices: Array) -> Array:
    linear_indices, _ = _get_operand_indices(instruction.attrs["indexing"], indices, x.shape, instruction.shape.dims)
    return x.ravel()[linear_indices]


def _evaluate_scatter(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: Array
) -> list[Array]:
    count = len(operands) // 2
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    linear_indices, in_bounds = _get_operand_indices(
        instruction.attrs["indexing"], indices, arrays[0].shape, updates[0].shape
    )
    return scatter_combine(callees[0], arrays, linear_indices[in_bounds], [update[in_bounds] for update in updates])


def scatter_combine(
    combiner: ComputationCallable, arrays: Sequence[Array], linear_indices: Array, updates: Sequence[Array]
) -> list[Array]:
    """Combines `updates` into `arrays` at `linear_indices`, in order. Each iteration applies one update per index."""
    results = [array.flatten() for array in arrays]
    root = combiner.computation.root
    if root.opcode == "add" and set(root.operands) == set(combiner.computation.parameters):
        np.add.at(results[0], linear_indices, updates[0])
    else:
        order = np.argsort(linear_indices, kind="stable")
        _, cursors, counts = np.unique(linear_indices[order], return_index=True, return_counts=True)
        ends = cursors + counts
        while cursors.size:
            selected = order[cursors]
            targets = linear_indices[selected]
            combined = combiner.map_elements(
                *(result[targets] for result in results), *(update[selected] for update in updates)
            )
            for result, values in zip(results, combined, strict=True):
                result[targets] = values
            unfinished = cursors + 1 < ends
            cursors, ends = cursors[unfinished] + 1, ends[unfinished]
    return [result.reshape(arrays[0].shape) for result in results]


RULES: dict[str, EvaluationRule] = {
    "reshape": lambda instruction, x: x.reshape(instruction.shape.dims),
    "view": lambda instruction, x: x.ravel().view(instruction.shape.dtype.numpy).reshape(instruction.shape.dims),
    "bitcast": _evaluate_bitcast,
    "broadcast": _evaluate_broadcast,
    "transpose": lambda instruction, x: x.transpose(instruction.attrs["dimensions"]),
    "reverse": lambda instruction, x: np.flip(x, instruction.attrs["dimensions"]),
    "slice": _evaluate_slice,
    "pad": _evaluate_pad,
    "concatenate": lambda instruction, *arrays: np.concatenate(arrays, instruction.attrs["dimension"]),
    "dynamic-slice": lambda instruction, x, *starts: x[_get_clamped_slices(starts, instruction.shape.dims, x.shape)],
    "dynamic-update-slice": _evaluate_dynamic_update_slice,
    "gather": _evaluate_gather,
}

CALLING_RULES: dict[str, CallingEvaluationRule] = {"scatter": _evaluate_scatter}
