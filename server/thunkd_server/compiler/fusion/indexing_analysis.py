"""Indexing analysis: which operand elements each result element of an instruction reads.

Split a row-major array into n equal contiguous tiles. An instruction *preserves n tiles* of an operand if tile i of its
result reads only tile i of that operand. One thread, warp or block can then compute a tile independently.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers, PaddingDimension, WindowDimension
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE
from thunkd_server.hlo.shape_inference.checks import remove_dims

IDENTITY_INDEXING_OPCODES = frozenset({*ELEMENTWISE, "bitcast-convert", "reshape", "get-tuple-element"})
"""Element i of the result reads element i of each operand."""


def get_dims(instruction: Instruction) -> tuple[int, ...]:
    """The dimensions of an array, or of the equally shaped arrays of a tuple."""
    shape = instruction.shape
    return shape.elements[0].dims if shape.is_tuple else shape.dims


def get_element_count(instruction: Instruction) -> int:
    return math.prod(get_dims(instruction))


def _get_axis_map(instruction: Instruction, operand_index: int) -> dict[int, int]:
    """Maps each axis of operand `operand_index` whose coordinate equals that of a result axis to that result axis."""
    dims, operand_dims, attrs = get_dims(instruction), get_dims(instruction.operands[operand_index]), instruction.attrs
    axes = range(len(operand_dims))
    pairs: Iterable[tuple[int, int]] = ()
    match instruction.opcode if operand_dims else "":
        case "broadcast":
            pairs = enumerate(attrs["dimensions"])
        case "transpose":
            pairs = zip(attrs["dimensions"], axes, strict=True)
        case "reverse":
            pairs = ((axis, axis) for axis in axes if axis not in attrs["dimensions"])
        case "slice" | "concatenate" | "dynamic-slice" | "dynamic-update-slice":
            pairs = ((axis, axis) for axis in axes)
        case "pad":
            pairs = ((axis, axis) for axis in axes if attrs["padding"][axis] == PaddingDimension(0, 0))
        case "reduce-window":
            pairs = ((axis, axis) for axis in axes if attrs["window"][axis] == WindowDimension(1))
        case "reduce":
            pairs = zip(remove_dims(axes, attrs["dimensions"]), range(len(dims)), strict=True)
        case "dot":
            dimension_numbers = attrs["dims"]
            batch, contracting = (
                (dimension_numbers.rhs_batch, dimension_numbers.rhs_contracting)
                if operand_index
                else (dimension_numbers.lhs_batch, dimension_numbers.lhs_contracting)
            )
            free = remove_dims(axes, (*batch, *contracting))
            first_free = len(dims) - len(free) if operand_index else len(batch)
            pairs = (*zip(batch, itertools.count()), *zip(free, itertools.count(first_free)))
        case "gather":
            pairs = _get_gather_axis_pairs(
                attrs["indexing"], len(operand_dims), len(dims), is_indices_operand=bool(operand_index)
            )
    return {axis: result for axis, result in pairs if operand_dims[axis] == dims[result]}


def _get_gather_axis_pairs(
    indexing: GatherScatterDimensionNumbers, rank: int, result_rank: int, is_indices_operand: bool
) -> list[tuple[int, int]]:
    batch, vector_dim = remove_dims(range(result_rank), indexing.window_dims), indexing.index_vector_dim
    if is_indices_operand:
        return list(zip(remove_dims(range(rank), (vector_dim,)), batch, strict=True))
    paired = zip(indexing.operand_batching_dims, indexing.indices_batching_dims, strict=True)
    window_dims = remove_dims(range(rank), (*indexing.collapsed_dims, *indexing.operand_batching_dims))
    return [
        *((axis, batch[indices_dim - (indices_dim > vector_dim)]) for axis, indices_dim in paired),
        *zip(window_dims, indexing.window_dims, strict=True),
    ]


def _get_pass_through_mask(instruction: Instruction, operand_index: int) -> list[bool]:
    mapped_axes = _get_axis_map(instruction, operand_index).values()
    return [axis in mapped_axes for axis in range(len(get_dims(instruction)))]


def _get_non_degenerate_axes(dims: Sequence[int]) -> list[int]:
    return [axis for axis, extent in enumerate(dims) if extent > 1]


def get_preserved_tile_count(instruction: Instruction, operand_index: int) -> int:
    """Returns the largest tile count that `instruction` preserves of operand `operand_index`.

    Every divisor is preserved too.
    """
    if instruction.opcode in IDENTITY_INDEXING_OPCODES:
        return get_element_count(instruction)
    dims, axis_map, tile_count = get_dims(instruction), _get_axis_map(instruction, operand_index), 1
    for axis, result in zip(
        _get_non_degenerate_axes(get_dims(instruction.operands[operand_index])),
        _get_non_degenerate_axes(dims),
        strict=False,
    ):
        if axis_map.get(axis) != result:
            break
        tile_count *= dims[result]
    return tile_count


def propagate_tile_stride(instruction: Instruction, operand_index: int, tile_count: int, stride: int) -> int | None:
    """Propagates a strided tiling from operand `operand_index` to the result.

    Operand element i is in tile i // `stride` % `tile_count`. Returns the stride of the same tiling of the result, or
    None if `instruction` mixes tiles.
    """
    if instruction.opcode in IDENTITY_INDEXING_OPCODES:
        return stride
    dims, operand_dims = get_dims(instruction), get_dims(instruction.operands[operand_index])
    axis_map, strides = (
        _get_axis_map(instruction, operand_index),
        [math.prod(operand_dims[axis + 1 :]) for axis in range(len(operand_dims))],
    )
    spanned = [
        axis
        for axis in _get_non_degenerate_axes(operand_dims)
        if strides[axis] < stride * tile_count and strides[axis] * operand_dims[axis] > stride
    ]
    if not spanned or any(axis not in axis_map for axis in spanned):
        return None
    first, last = spanned[0], spanned[-1]
    result_stride = math.prod(dims[axis_map[last] + 1 :])
    is_aligned = stride % strides[last] == 0 and strides[first] * operand_dims[first] % (stride * tile_count) == 0
    is_contiguous = all(
        math.prod(dims[axis_map[axis] + 1 :]) * strides[last] == strides[axis] * result_stride for axis in spanned
    )
    return stride // strides[last] * result_stride if is_aligned and is_contiguous else None


def get_contiguous_length(instruction: Instruction) -> int:
    """Returns how many consecutive result elements read the operands with one linear index pattern."""
    dims, attrs, opcode = get_dims(instruction), instruction.attrs, instruction.opcode
    if opcode in IDENTITY_INDEXING_OPCODES or opcode in ("parameter", "constant") or not dims:
        return math.prod(dims)
    # Adjacent axes with equal labels collapse into one.
    labels: Sequence[object]
    if opcode == "broadcast":
        labels = _get_pass_through_mask(instruction, 0)
    elif opcode == "iota":
        labels = [axis == attrs["dimension"] for axis in range(len(dims))]
    elif opcode == "transpose":
        labels = [source - axis for axis, source in enumerate(attrs["dimensions"])]
    elif opcode in ("slice", "concatenate", "dynamic-slice", "dynamic-update-slice", "pad", "reverse", "reduce-window"):
        pass_through = _get_pass_through_mask(instruction, opcode == "dynamic-update-slice")
        labels = list(itertools.accumulate(not is_unchanged for is_unchanged in pass_through))
    else:
        labels = range(len(dims))
    minor_axes = [(label, extent) for label, extent in zip(labels, dims, strict=True) if extent > 1][::-1]
    return math.prod(extent for _, extent in itertools.takewhile(lambda axis: axis[0] == minor_axes[0][0], minor_axes))


def find_identity_indexed(
    order: Sequence[Instruction], roots: Iterable[Instruction], reductions: Iterable[Instruction] = ()
) -> set[Instruction]:
    """Returns the instructions of `order`, a post order, that are read only with identity indexing.

    Their element i is read only for element i of one of `roots`, or of an operand of one of `reductions`.
    """
    reduction_set = set(reductions)
    identity_indexed, reindexed = set(roots), set[Instruction]()
    for instruction in reversed(order):
        if instruction in reduction_set:
            for operand in instruction.operands:  # every thread reads an initial value
                (identity_indexed if operand.shape.dims else reindexed).add(operand)
        elif instruction.opcode in IDENTITY_INDEXING_OPCODES and instruction not in reindexed:
            identity_indexed.update(instruction.operands)
        else:
            reindexed.update(instruction.operands)
    return identity_indexed - reindexed


def compute_preserved_tile_counts(order: Sequence[Instruction], roots: Iterable[Instruction]) -> dict[Instruction, int]:
    """Maps each instruction of `order`, a post order, to the largest tile count preserved on every path to `roots`."""
    tile_counts = {root: get_element_count(root) for root in roots}
    for instruction in reversed(order):
        for operand_index, operand in enumerate(instruction.operands):
            count = math.gcd(tile_counts.get(instruction, 0), get_preserved_tile_count(instruction, operand_index))
            tile_counts[operand] = math.gcd(tile_counts.get(operand, 0), count)
    return tile_counts
