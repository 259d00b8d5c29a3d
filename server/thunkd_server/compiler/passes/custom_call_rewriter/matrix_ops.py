"""HLO builder helpers for batches of matrices."""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, full, iota, where


def matrix_transpose(a: HloOp) -> HloOp:
    return a.move_dim(a.rank - 1, a.rank - 2)


def conjugate(a: HloOp) -> HloOp:
    return build_op("complex", build_op("real", a), -build_op("imag", a)) if a.dtype.is_complex else a


def adjoint(a: HloOp) -> HloOp:
    return conjugate(matrix_transpose(a))


def build_matrix_indices(dims: tuple[int, ...]) -> tuple[HloOp, HloOp]:
    """Returns the row index and the column index of each element."""
    return iota(DType.S32, dims, len(dims) - 2), iota(DType.S32, dims, len(dims) - 1)


def identity(dtype: DType, dims: tuple[int, ...]) -> HloOp:
    rows, columns = build_matrix_indices(dims)
    return where(rows.eq(columns), full(1, dtype), 0)


def broadcast_leading(values: HloOp, dims: tuple[int, ...]) -> HloOp:
    """Broadcasts per-matrix or per-row `values` over the trailing dimensions of `dims`."""
    return values.broadcast(dims, range(values.rank))


def broadcast_per_column(values: HloOp, dims: tuple[int, ...]) -> HloOp:
    return values.broadcast(dims, (*range(len(dims) - 2), len(dims) - 1))


def slice_from_origin(a: HloOp, dims: tuple[int, ...]) -> HloOp:
    return a.slice_with_sizes([0] * a.rank, dims)


def fill_invalid_with_nan(is_valid: HloOp, a: HloOp) -> HloOp:
    nan = float("nan")
    return where(broadcast_leading(is_valid, a.dims), a, complex(nan, nan) if a.dtype.is_complex else nan)
