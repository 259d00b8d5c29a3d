"""Linear algebra as batched HLO loops, for cases where that is faster than a library or no library routine exists."""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter.matrix_ops import (
    broadcast_leading,
    broadcast_per_column,
    build_matrix_indices,
    conjugate,
)
from thunkd_server.compiler.passes.expanders.math_ops import get_epsilon, sqrt
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, fori_loop, full, maximum, where
from thunkd_server.hlo.attributes import PaddingDimension


def apply_reflectors(reflectors: HloOp, taus: HloOp, c: HloOp) -> HloOp:
    """Multiplies `c` from the left by the product of the Householder reflectors that QR leaves."""
    reflector_count, dims = taus.dims[-1], c.dims
    row_dim, column_dim = c.rank - 2, c.rank - 1

    def build_body(iteration: HloOp, c: HloOp, reflectors: HloOp, taus: HloOp) -> list[HloOp]:
        index = (reflector_count - 1) - iteration
        rows, _ = build_matrix_indices(dims)
        reflector = broadcast_leading(reflectors.take(column_dim, index), dims)
        v = where(rows > index, reflector, where(rows.eq(index), full(1, c.dtype), 0))
        projections = broadcast_per_column((conjugate(v) * c).sum([row_dim]), dims)
        return [c - broadcast_leading(taus.take(row_dim, index), dims) * v * projections, reflectors, taus]

    return fori_loop(reflector_count, build_body, [c, reflectors, taus])[0] if reflector_count and c.shape.size else c


def cholesky_update(r: HloOp, z: HloOp) -> HloOp:
    """The upper factor of r'r + zz', by a Givens rotation for each row."""

    def build_body(index: HloOp, r: HloOp, z: HloOp) -> list[HloOp]:
        row = r.take(0, index)
        x, y = row.take(0, index), z.take(0, index)
        scale = maximum(abs(x), abs(y))
        x, y, is_identity = x / scale, y / scale, y.eq(0)
        norm = sqrt(x * x + y * y)
        cosine, sine = where(is_identity, 1, x / norm), where(is_identity, 0, y / norm)
        return [r.put(0, index, cosine * row + sine * z), cosine * z - sine * row]

    return fori_loop(z.dims[0], build_body, [r, z])[0] if z.dims[0] else r


def shift_elements(array: HloOp, dim: int, offset: int) -> HloOp:
    """Returns result[i] = `array`[i + `offset`] along `dim`, with zeros where that is out of bounds."""
    return array.pad(
        0,
        [
            PaddingDimension(-offset, offset) if other_dim == dim else PaddingDimension(0, 0)
            for other_dim in range(array.rank)
        ],
    )


def tridiagonal_solve(
    subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, b: HloOp, perturb: bool
) -> list[HloOp]:
    """Gaussian elimination with partial pivoting. Returns the solution, and info: nonzero for a singular matrix.

    With `perturb`, pivots below epsilon times the upper factor's largest element are raised to that magnitude.
    """
    row_dim, n = b.rank - 2, b.dims[-2]
    rows, _ = build_matrix_indices(b.dims)
    # Every column gets its own copy of the matrix, so that the columns are solved independently.
    subdiagonal, main_diagonal, superdiagonal = (
        broadcast_leading(diagonal, b.dims) for diagonal in (subdiagonal, main_diagonal, superdiagonal)
    )
    system = [
        array.move_dim(row_dim, 0) for array in (subdiagonal, main_diagonal, where(rows < n - 1, superdiagonal, 0), b)
    ]
    pivots, first_upper, second_upper, y = _eliminate_forward(*system)
    if perturb:
        max_magnitude = maximum(maximum(abs(pivots), abs(first_upper)), abs(second_upper)).reduce("maximum", 0, [0])
        min_pivot = (where(max_magnitude > 0, max_magnitude, 1) * get_epsilon(max_magnitude)).broadcast(
            y.dims, range(1, y.rank)
        )
        pivot_sign = where(pivots.eq(0), 1, build_op("sign", pivots))
        pivots = where(abs(pivots) < min_pivot, pivot_sign * min_pivot.astype(y.dtype), pivots)
    is_singular = pivots.eq(0).reduce("or", False, (0, y.rank - 1))
    return [
        _substitute_backward(pivots, first_upper, second_upper, y).move_dim(0, row_dim),
        is_singular.astype(DType.S32),
    ]


def _eliminate_forward(subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, b: HloOp) -> list[HloOp]:
    """Returns the three diagonals of the upper factor, and the transformed right-hand side."""

    def build_body(index: HloOp, *state: HloOp) -> list[HloOp]:
        (leading, adjacent, rhs), factor, remaining_rows = state[:3], state[3:7], state[7:]
        current_row = [leading, adjacent, full(0, b.dtype, leading.dims), rhs]
        next_row = [array.take(0, index) for array in remaining_rows]
        should_swap = abs(next_row[0]) > abs(leading)
        pivot = [where(should_swap, new, old) for old, new in zip(current_row, next_row, strict=True)]
        other_row = [where(should_swap, old, new) for old, new in zip(current_row, next_row, strict=True)]
        ratio = where(pivot[0].eq(0), 0, other_row[0] / pivot[0])
        reduced = [value - ratio * pivot_value for value, pivot_value in zip(other_row[1:], pivot[1:], strict=True)]
        updated_factor = [array.put(0, index, value) for array, value in zip(factor, pivot, strict=True)]
        return [*reduced, *updated_factor, *remaining_rows]

    first_row = [array.take(0, 0) for array in (main_diagonal, superdiagonal, b)]
    remaining_rows = [shift_elements(array, 0, 1) for array in (subdiagonal, main_diagonal, superdiagonal, b)]
    return fori_loop(b.dims[0], build_body, [*first_row, *[full(0, b.dtype, b.dims)] * 4, *remaining_rows])[3:7]


def _substitute_backward(pivots: HloOp, first_upper: HloOp, second_upper: HloOp, y: HloOp) -> HloOp:
    n = y.dims[0]

    def build_body(
        iteration: HloOp, x: HloOp, previous_x: HloOp, second_previous_x: HloOp, *system: HloOp
    ) -> list[HloOp]:
        index = (n - 1) - iteration
        pivot, first_upper, second_upper, y = (array.take(0, index) for array in system)
        value = (y - first_upper * previous_x - second_upper * second_previous_x) / pivot
        return [x.put(0, index, value), value, previous_x, *system]

    zero = full(0, y.dtype, y.dims[1:])
    return fori_loop(n, build_body, [full(0, y.dtype, y.dims), zero, zero, pivots, first_upper, second_upper, y])[0]
