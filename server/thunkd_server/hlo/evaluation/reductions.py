"""Reduce, reduce-window, scan and sort. Each applies its computation to entire arrays a logarithmic number of times.

Combiners are assumed to be associative, as HLO requires, but not commutative. The initial value is used once, and a
window's padding and dilation holes contribute nothing.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from thunkd_server.hlo.attributes import Dims, WindowDimension
from thunkd_server.hlo.evaluation.data_movement import scatter_combine
from thunkd_server.hlo.evaluation.values import (
    CallingEvaluationRule,
    ComputationCallable,
    EvaluationRule,
    convert,
    to_total_order_key,
    widen_array,
)
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

Array = np.ndarray


def _index_arrays(arrays: Sequence[Array], index: slice | Array) -> list[Array]:
    return [array[index] for array in arrays]


def _get_result_dims(instruction: Instruction) -> Dims:
    return next(instruction.shape.iter_leaves())[1].dims


def _evaluate_reduce(instruction: Instruction, callees: Sequence[ComputationCallable], *operands: Array) -> list[Array]:
    (combiner,), count = callees, len(operands) // 2
    reduced, dims, inits = sorted(instruction.attrs["dimensions"]), _get_result_dims(instruction), operands[count:]
    if not operands[0].size:
        return [np.broadcast_to(init, dims) for init in inits]
    rows = [np.moveaxis(array, reduced, range(len(reduced))).reshape(-1, *dims) for array in operands[:count]]
    while (length := len(rows[0])) > 1:
        pairs = combiner.map_elements(
            *_index_arrays(rows, slice(0, length - 1, 2)), *_index_arrays(rows, slice(1, length, 2))
        )
        rows = [np.concatenate([pair, row[length & ~1 :]]) for pair, row in zip(pairs, rows, strict=True)]
    return combiner.map_elements(*inits, *(row.reshape(dims) for row in rows))


def _get_window_ranges(dim: WindowDimension, size: int, output_size: int) -> tuple[Array, Array, int]:
    """Returns the start, count and stride of the operand elements that each window position covers along `dim`."""
    gcd = math.gcd(dim.window_dilation, dim.base_dilation)
    period, step = dim.base_dilation // gcd, dim.window_dilation // gcd
    origins = np.arange(output_size, dtype=object) * dim.stride - dim.low
    # The lowest tap that reads an element rather than a dilation hole, ignoring the operand's bounds.
    taps = -origins // gcd * pow(step, -1, period) % period
    starts = (origins + taps * dim.window_dilation) // dim.base_dilation
    skipped = np.maximum(-(starts // step), 0)
    counts = np.minimum((dim.size - 1 - taps) // period, (size - 1 - starts) // step) + 1 - skipped
    counts = np.where(origins % gcd == 0, np.maximum(counts, 0), 0).astype(np.int64)
    return np.where(counts > 0, starts + skipped * step, 0).astype(np.int64), counts, step


def _reduce_ranges(
    combiner: ComputationCallable, arrays: list[Array], starts: Array, counts: Array, step: int
) -> list[Array]:
    """Reduces strided ranges along axis 0, composing each from power-of-two blocks by the bits of its count."""
    results = _index_arrays(arrays, starts)
    cursors, remaining = starts + step, np.maximum(counts - 1, 0)
    blocks, distance = arrays, step
    while remaining.any():
        active = np.flatnonzero(remaining & 1)
        combined = combiner.map_elements(*_index_arrays(results, active), *_index_arrays(blocks, cursors[active]))
        for result, values in zip(results, combined, strict=True):
            result[active] = values
        cursors[active] += distance
        remaining >>= 1
        if remaining.any():
            blocks = combiner.map_elements(
                *_index_arrays(blocks, slice(-distance)), *_index_arrays(blocks, slice(distance, None))
            )
            distance *= 2
    return results


def _evaluate_reduce_window(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: Array
) -> list[Array]:
    (combiner,), count, dims = callees, len(operands) // 2, _get_result_dims(instruction)
    arrays, inits = list(operands[:count]), operands[count:]
    if not (arrays[0].size and all(dims)):
        return [np.broadcast_to(init, dims) for init in inits]
    covered = np.asarray(True)
    for axis, dim in reversed(list(enumerate(instruction.attrs["window"]))):
        starts, counts, step = _get_window_ranges(dim, arrays[0].shape[axis], dims[axis])
        partials = _reduce_ranges(combiner, [np.moveaxis(array, axis, 0) for array in arrays], starts, counts, step)
        arrays = [np.moveaxis(partial, 0, axis) for partial in partials]
        covered = np.logical_and.outer(counts > 0, covered)
    return [
        np.where(covered, total, init)
        for total, init in zip(combiner.map_elements(*inits, *arrays), inits, strict=True)
    ]


def _evaluate_select_and_scatter(
    instruction: Instruction, callees: Sequence[ComputationCallable], x: Array, source: Array, init: Array
) -> list[Array]:
    select, scatter = callees
    if not (x.size and source.size):
        return [np.broadcast_to(init, x.shape)]
    ranges = [
        _get_window_ranges(*args) for args in zip(instruction.attrs["window"], x.shape, source.shape, strict=True)
    ]
    elements, selected = x.ravel(), np.full(source.shape, -1)
    for taps in np.ndindex(*(counts.max() for _, counts, _ in ranges)):
        candidate, exists = np.asarray(0), np.asarray(True)
        for tap, size, (starts, counts, step) in zip(taps, x.shape, ranges, strict=True):
            candidate = np.add.outer(candidate * size, np.where(tap < counts, starts + tap * step, 0))
            exists = np.logical_and.outer(exists, tap < counts)
        (keep,) = select.map_elements(np.asarray(elements[selected]), np.asarray(elements[candidate]))
        selected = np.where(exists & ((selected < 0) | ~keep), candidate, selected)
    return scatter_combine(scatter, [np.broadcast_to(init, x.shape)], selected[selected >= 0], [source[selected >= 0]])


def _evaluate_prefix_scan(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: Array
) -> list[Array]:
    dimension, direction = instruction.attrs["dimension"], -1 if instruction.attrs["reverse"] else 1
    rows, distance = [np.moveaxis(array, dimension, 0)[::direction] for array in operands], 1
    while distance < len(rows[0]):
        combined = callees[0].map_elements(
            *_index_arrays(rows, slice(-distance)), *_index_arrays(rows, slice(distance, None))
        )
        rows = [np.concatenate([row[:distance], values]) for row, values in zip(rows, combined, strict=True)]
        distance *= 2
    return [np.moveaxis(row[::direction], 0, dimension) for row in rows]


def _iter_bitonic_stages(length: int) -> Iterator[tuple[Array, Array]]:
    """Yields the index pairs of each stage of a bitonic network. All comparators ascend, so any `length` works."""
    indices = np.arange(length)
    for stage in range((length - 1).bit_length()):
        for mask in [(2 << stage) - 1] + [1 << bit for bit in reversed(range(stage))]:
            partners = indices ^ mask
            low = np.flatnonzero((indices < partners) & (partners < length))
            yield low, partners[low]


def argsort(comparator: ComputationCallable, arrays: Sequence[Array], dimension: int) -> Array:
    """A stable argsort."""
    transposed = [np.moveaxis(array, dimension, -1) for array in arrays]
    if not transposed[0].size:
        return np.zeros(arrays[0].shape, np.int64)
    flat, length = [array.ravel() for array in transposed], transposed[0].shape[-1]
    order = np.arange(flat[0].size).reshape(-1, length)
    for low, high in _iter_bitonic_stages(length):
        first, second = order[:, low], order[:, high]
        pairs = [(array[first], array[second]) for array in flat]
        (in_order,) = comparator.map_elements(*(value for pair in pairs for value in pair))
        (inverted,) = comparator.map_elements(*(value for pair in pairs for value in pair[::-1]))
        swap = np.where(in_order == inverted, second < first, inverted)
        order[:, low], order[:, high] = np.where(swap, second, first), np.where(swap, first, second)
    return np.moveaxis(order.reshape(transposed[0].shape) % length, -1, dimension)


def _evaluate_sort(instruction: Instruction, callees: Sequence[ComputationCallable], *operands: Array) -> list[Array]:
    dimension = instruction.attrs["dimension"]
    order = argsort(callees[0], operands, dimension)
    return [np.take_along_axis(array, order, dimension) for array in operands]


def top_k(x: Array, k: int, largest: bool) -> list[Array]:
    key = to_total_order_key(x)
    order = np.argsort(~key if largest else key, kind="stable")[..., :k]
    return [np.take_along_axis(x, order, -1), order.astype(np.int32)]


def _evaluate_batch_norm(instruction: Instruction, *operands: Array) -> list[Array]:
    reduced_dims = remove_dims(tuple(range(operands[0].ndim)), [instruction.attrs["feature_index"]])
    count = math.prod(operands[0].shape[dim] for dim in reduced_dims)
    x, scale, *rest = (
        np.expand_dims(array, reduced_dims) if array.ndim == 1 else array for array in map(widen_array, operands)
    )

    def reduce_sum(values: Array) -> Array:
        return values.sum(reduced_dims, keepdims=True)

    if instruction.opcode == "batch-norm-training":
        rest += [mean := reduce_sum(x) / count, reduce_sum((x - mean) ** 2) / count]
    mean, variance = rest[:2] if instruction.opcode == "batch-norm-grad" else rest[1:]
    stddev = np.sqrt(variance + instruction.attrs["epsilon"])
    normalised = (x - mean) / stddev
    if instruction.opcode == "batch-norm-grad":
        gradient = rest[2]
        grad_scale, grad_offset = reduce_sum(gradient * normalised), reduce_sum(gradient)
        results = [
            scale / stddev * (gradient - (grad_offset + normalised * grad_scale) / count),
            grad_scale,
            grad_offset,
        ]
    else:
        results = [normalised * scale + rest[0], mean, variance]
    shapes = (leaf for _, leaf in instruction.shape.iter_leaves())
    return [convert(result, shape.dtype).reshape(shape.dims) for result, shape in zip(results, shapes, strict=False)]


RULES: dict[str, EvaluationRule] = {
    "topk": lambda instruction, x: top_k(x, instruction.attrs["k"], instruction.attrs["largest"]),
    "batch-norm-training": _evaluate_batch_norm,
    "batch-norm-inference": _evaluate_batch_norm,
    "batch-norm-grad": _evaluate_batch_norm,
}

CALLING_RULES: dict[str, CallingEvaluationRule] = {
    "reduce": _evaluate_reduce,
    "reduce-window": _evaluate_reduce_window,
    "select-and-scatter": _evaluate_select_and_scatter,
    "prefix-scan": _evaluate_prefix_scan,
    "sort": _evaluate_sort,
}
