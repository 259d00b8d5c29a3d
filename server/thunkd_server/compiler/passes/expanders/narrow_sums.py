"""Gives every sum of narrow floats an f32 accumulator, so that no emitter has to."""

import math

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    get_operands,
    iota,
    trace_scalar_computation,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.accumulation import widen_sum
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

BEFORE_EXPANSION = RuleSet({"scan": [widen_sum], "select-and-scatter": [widen_sum]})
"""These opcodes expand to separate additions, which no later rule would recognise as one sum."""

AFTER_SIMPLIFICATION = RuleSet({opcode: [widen_sum] for opcode in ("reduce", "reduce-window", "prefix-scan")})
"""Applied last, since the inserted converts would stop simplification rules from matching the operands."""

_MIN_SPARSITY = 8  # operand elements per updated element


@AFTER_SIMPLIFICATION.register("scatter")
def widen_scatter(scatter: Instruction) -> Instruction | None:
    widened = widen_sum(scatter)
    if widened is None or scatter.shape.is_tuple:
        return widened
    return _accumulate_updated_windows(scatter, widened.operands[0]) or widened


def _accumulate_updated_windows(scatter: Instruction, wide_scatter: Instruction) -> Instruction | None:
    """Widens only the windows that a sparse scatter updates, so that it stays in place and never reads the rest.

    Updates with equal indices accumulate in the row of the first of them; each then stores that row's total.
    """
    operand, indices, updates = get_operands(scatter)
    indexing: GatherScatterDimensionNumbers = scatter.attrs["indexing"]
    batch_axes = remove_dims(tuple(range(updates.rank)), indexing.window_dims)
    update_count = math.prod(updates.dims[axis] for axis in batch_axes)
    window_sizes = [updates.dims[axis] for axis in indexing.window_dims]
    if indexing.operand_batching_dims or not indexing.index_map:
        return None
    if max(updates.shape.size * _MIN_SPARSITY, update_count**2 * len(indexing.index_map)) > operand.shape.size:
        return None
    remaining_sizes = iter(window_sizes)
    sizes = tuple(1 if axis in indexing.collapsed_dims else next(remaining_sizes) for axis in range(operand.rank))
    if any(1 < sizes[axis] < operand.dims[axis] for axis in indexing.index_map):  # distinct windows may overlap
        return None

    if indexing.index_vector_dim < indices.rank:
        indices = indices.move_dim(indexing.index_vector_dim, indices.rank - 1)
    indices = indices.reshape((update_count, len(indexing.index_map)))
    updates = updates.transpose((*batch_axes, *indexing.window_dims)).reshape((update_count, *window_sizes))
    window_axes = tuple(range(1, updates.rank))
    by_index = GatherScatterDimensionNumbers(window_axes, indexing.collapsed_dims, indexing.index_map, 1)
    by_row = GatherScatterDimensionNumbers(window_axes, (0,), (0,), 1)

    first_rows = _find_first_occurrences(indices)
    current = build_op("gather", operand, indices, indexing=by_index, sizes=sizes).astype(DType.F32)
    totals = build_op(
        "scatter", current, first_rows, updates.astype(DType.F32), called=wide_scatter.called, indexing=by_row
    )
    rounded = build_op("gather", totals, first_rows, indexing=by_row, sizes=(1, *window_sizes)).astype(operand.dtype)
    overwrite = trace_scalar_computation(lambda _, update: update, [operand.dtype] * 2, "overwrite")
    return build_op("scatter", operand, indices, rounded, called=[overwrite], indexing=by_index).instruction


def _find_first_occurrences(rows: HloOp) -> HloOp:
    """Returns, for each row of a matrix, the index of the first row that equals it."""
    row_count, width = rows.dims
    dims = (row_count, row_count, width)
    is_equal = rows.broadcast(dims, (0, 2)).eq(rows.broadcast(dims, (1, 2))).reduce("and", True, [2])
    return where(is_equal, iota(DType.S32, is_equal.dims, 1), row_count).reduce("minimum", row_count, [1])
