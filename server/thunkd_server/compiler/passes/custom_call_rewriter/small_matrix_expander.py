"""Fully unrolled solvers for small real matrices.

The result is elementwise arithmetic, which is parallel over the batch, fuses with its producers and users, and allows
an enclosing loop to be one kernel.
"""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter.matrix_ops import broadcast_leading, matrix_transpose
from thunkd_server.compiler.passes.expanders.math_ops import sqrt
from thunkd_server.compiler.passes.op_builder import HloOp, full, stack, where

MAX_SMALL_MATRIX_DIMENSION = 4

MatrixRows = list[list[HloOp]]
"""Each element is an array over the batch."""


def is_small_matrix(a: HloOp) -> bool:
    return a.dtype.is_float and a.shape.size > 0 and max(a.dims[-2:]) <= MAX_SMALL_MATRIX_DIMENSION


def _split_elements(a: HloOp) -> MatrixRows:
    dim = a.rank - 2
    return [[a.take(dim, row).take(dim, column) for column in range(a.dims[-1])] for row in range(a.dims[-2])]


def _assemble_matrix(rows: MatrixRows) -> HloOp:
    batch = rows[0][0].dims
    return stack([element for row in rows for element in row], len(batch)).reshape((*batch, len(rows), len(rows[0])))


def _compute_info(failures: list[HloOp]) -> HloOp:
    """Returns LAPACK's info: the 1-based index of the first step that failed, or 0."""
    info = full(0, DType.S32, failures[0].dims)
    for step, has_failed in reversed(list(enumerate(failures, 1))):
        info = where(has_failed, step, info)
    return info


def cholesky(a: HloOp, lower: bool) -> list[HloOp]:
    rows, failures = _split_elements(a if lower else matrix_transpose(a)), []
    for step, pivot_row in enumerate(rows):
        failures.append(~(pivot_row[step] > 0))
        pivot_row[step] = sqrt(pivot_row[step])
        for index, row in enumerate(rows[step + 1 :], step + 1):
            row[step] /= pivot_row[step]
            for column in range(step + 1, index + 1):
                row[column] -= row[step] * rows[column][step]
    factor = _assemble_matrix(rows)
    return [factor if lower else matrix_transpose(factor), _compute_info(failures)]


def lu(a: HloOp) -> list[HloOp]:
    rows, pivots, failures = _split_elements(a), [], []
    for step in range(min(a.dims[-2:])):
        pivot_row, pivot_index = rows[step], full(step + 1, DType.S32, a.dims[:-2])
        for index in range(step + 1, len(rows)):
            is_larger = abs(rows[index][step]) > abs(pivot_row[step])
            pivot_row, pivot_index = (
                _select_row(is_larger, rows[index], pivot_row),
                where(is_larger, index + 1, pivot_index),
            )
        pivots.append(pivot_index)
        failures.append(pivot_row[step].eq(0))
        for index in range(step + 1, len(rows)):
            row = rows[index] = _select_row(pivot_index.eq(index + 1), rows[step], rows[index])
            row[step] /= where(failures[-1], 1, pivot_row[step])
            for column in range(step + 1, len(row)):
                row[column] -= row[step] * pivot_row[column]
        rows[step] = pivot_row
    return [_assemble_matrix(rows), stack(pivots, a.rank - 2), _compute_info(failures)]


def _select_row(condition: HloOp, if_true: list[HloOp], if_false: list[HloOp]) -> list[HloOp]:
    return [
        where(condition, true_value, false_value) for true_value, false_value in zip(if_true, if_false, strict=True)
    ]


def triangular_solve(a: HloOp, b: HloOp, left: bool, lower: bool, transposed: bool, unit_diagonal: bool) -> HloOp:
    if transposed == left:  # a solve from the right is the transposed one from the left
        a, lower = matrix_transpose(a), not lower
    rows, dim = _split_elements(a), b.rank - (2 if left else 1)
    solved: dict[int, HloOp] = {}
    for index in range(len(rows))[:: 1 if lower else -1]:
        x = b.take(dim, index)
        for column, solved_value in solved.items():
            x -= broadcast_leading(rows[index][column], x.dims) * solved_value
        solved[index] = x if unit_diagonal else x / broadcast_leading(rows[index][index], x.dims)
    return stack([solved[index] for index in range(len(rows))], dim)
