"""Builds calls to LAPACK routines and to their GPU equivalents.

Operands and results are row-major, as in HLO. The transposes between two consecutive calls cancel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from thunkd.errors import LimitError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.custom_call_rewriter import linalg_expander, matrix_ops, small_matrix_expander
from thunkd_server.compiler.passes.custom_call_rewriter.matrix_ops import (
    adjoint,
    broadcast_leading,
    matrix_transpose,
    slice_from_origin,
)
from thunkd_server.compiler.passes.expanders.math_ops import is_finite
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, full, where
from thunkd_server.executable.executable import ALIGNMENT
from thunkd_server.executable.solver_call import LAPACK_TYPES, SolverCall
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import require

_MAX_LIBRARY_INDEX = 2**31 - 1  # the libraries use 32-bit indices
_NOT_FINITE_INFO = -4  # LAPACK's info for a matrix that holds NaN

_MAX_SERIAL_DIMENSION = 64  # above this LAPACK is multithreaded
_MAX_BLOCKS = 16
_MACS_PER_BLOCK = 50_000  # multiply-adds
_CALL_OVERHEAD_MACS = 500

_MAX_JACOBI_DIMENSION = 1024
_MAX_HOUSEHOLDER_LOOP_ELEMENTS = 128 * 128
_MIN_CUSPARSE_ROWS_PER_SYSTEM = 256

# The workspace that a GPU library gets, in copies of the call's arrays for one matrix, and a fixed part.
_GPU_WORKSPACE_COPIES = {"syevd": 4, "gesvd": 4, "gesvdj": 4, "gtsv": 4, "getrf": 1, "geqrf": 1, "orgqr": 1, "ormqr": 1}
_GPU_WORKSPACE_BYTES = 1 << 20
_POINTER_TABLE_BYTES = 16  # for each matrix of a batch


def _get_blocked_work_size(width: int) -> int:
    """Returns a work array length that suffices for any blocked LAPACK algorithm on `width` columns."""
    return 200 * width + (65 * 64 if width > 32 else 0)


class SolverCallBuilder:
    """Builds solver calls for matrices with the dtype and batch dimensions of `matrix`.

    Each method validates its operand shapes.
    """

    def __init__(self, matrix: HloOp, on_gpu: bool) -> None:
        require(matrix.rank >= 2 and matrix.dtype in LAPACK_TYPES, "expected f32, f64, c64 or c128 matrices")
        self.dtype, self.batch = matrix.dtype, matrix.dims[:-2]
        self.on_gpu = on_gpu
        self._info_shape = self._make_shape(dtype=DType.S32)

    def cholesky(self, a: HloOp, lower: bool) -> list[HloOp]:
        """Returns the factor, whose other triangle is undefined, and info."""
        arguments = {"uplo": "L" if lower else "U", "n": self._get_square_size(a)}
        if small_matrix_expander.is_small_matrix(a):
            return small_matrix_expander.cholesky(a, lower)
        return self._build_call("potrf", arguments, {"a": a}, {"info": self._info_shape})

    def lu(self, a: HloOp) -> list[HloOp]:
        """Returns the factors, 1-based pivots, and info."""
        if small_matrix_expander.is_small_matrix(a):
            return small_matrix_expander.lu(a)
        m, n = a.dims[-2:]
        pivots = self._make_shape(min(m, n), dtype=DType.S32)
        return self._build_call("getrf", {"m": m, "n": n}, {"a": a}, {"ipiv": pivots, "info": self._info_shape})

    def qr(self, a: HloOp) -> list[HloOp]:
        """Returns R with the Householder reflectors below its diagonal, and their scalar factors (tau)."""
        m, n = a.dims[-2:]
        output_shapes = {"tau": self._make_shape(min(m, n)), "info": self._info_shape}
        return self._build_call("geqrf", {"m": m, "n": n}, {"a": a}, output_shapes, work=_get_blocked_work_size(n))[:2]

    def pivoted_qr(self, a: HloOp, fixed_columns: HloOp) -> list[HloOp]:
        """Like `qr`, with the column permutation as the second result."""
        m, n = a.dims[-2:]
        self._check_shape(fixed_columns, n, dtype=DType.S32)
        in_place_operands, output_shapes = (
            {"a": a, "jpvt": fixed_columns},
            {"tau": self._make_shape(min(m, n)), "info": self._info_shape},
        )
        return self._build_call(
            "geqp3", {"m": m, "n": n}, in_place_operands, output_shapes, work=_get_blocked_work_size(n), rwork=2 * n
        )[:3]

    def build_orthogonal_factor(self, a: HloOp, taus: HloOp) -> HloOp:
        m, n = a.dims[-2:]
        k = self._count_reflectors(a, taus)
        require(n <= m, "expected no more columns than rows, got {}", a.shape)
        # cuSOLVER has no batched form of this.
        if not k or (self.on_gpu and math.prod(self.batch) > k and m * n <= _MAX_HOUSEHOLDER_LOOP_ELEMENTS):
            return linalg_expander.apply_reflectors(a, taus, matrix_ops.identity(a.dtype, a.dims))
        arguments = {"m": m, "n": n, "k": k}
        return self._build_call(
            "orgqr", arguments, {"a": a}, {"info": self._info_shape}, {"tau": taus}, work=_get_blocked_work_size(n)
        )[0]

    def apply_orthogonal_factor(self, a: HloOp, taus: HloOp, c: HloOp, left: bool, transpose: bool) -> HloOp:
        k = self._count_reflectors(a, taus)
        m, n = self._get_rhs_dims(c, a.dims[-2], left)
        if not k:
            return c
        trans = ("C" if self.dtype.is_complex else "T") if transpose else "N"
        arguments = {"side": "L" if left else "R", "trans": trans, "m": m, "n": n, "k": k, "lda": a.dims[-2]}
        in_place_operands = {"c": c, "a": a}  # LAPACK temporarily modifies the reflectors
        work = _get_blocked_work_size(n if left else m)
        return self._build_call(
            "ormqr", arguments, in_place_operands, {"info": self._info_shape}, {"tau": taus}, work=work
        )[0]

    def triangular_solve(self, a: HloOp, b: HloOp, left: bool, lower: bool, trans: str, unit_diagonal: bool) -> HloOp:
        """Solves the transposed system, which is what a column-major library sees in row-major arrays."""
        n, m = self._get_rhs_dims(b, self._get_square_size(a), left)
        if small_matrix_expander.is_small_matrix(a):
            return small_matrix_expander.triangular_solve(a, b, left, lower, trans != "N", unit_diagonal)
        flags = {"side": "R" if left else "L", "uplo": "U" if lower else "L", "diag": "U" if unit_diagonal else "N"}
        arguments = {**flags, "trans": trans, "m": m, "n": n, "lda": a.dims[-1]}
        return matrix_transpose(
            self._build_call("trsm", arguments, {"b": matrix_transpose(b)}, {}, {"a": matrix_transpose(a)})[0]
        )

    def tridiagonal_solve(
        self, b: HloOp, subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, perturb: bool
    ) -> list[HloOp]:
        """Returns the solution and info.

        The first element of `subdiagonal` and the last of `superdiagonal` are ignored.
        """
        n, column_count = b.dims[-2:]
        for diagonal in (subdiagonal, main_diagonal, superdiagonal):
            self._check_shape(diagonal, n)
        # One thread per system is faster on a GPU, unless there are few systems with many rows.
        is_long = n >= _MIN_CUSPARSE_ROWS_PER_SYSTEM * math.prod(self.batch)
        if b.shape.size and (perturb or (self.on_gpu and not is_long)):
            return linalg_expander.tridiagonal_solve(subdiagonal, main_diagonal, superdiagonal, b, perturb)
        arguments = {"n": n, "nrhs": column_count}
        if self.on_gpu and b.shape.size:
            row = matrix_ops.build_matrix_indices((*main_diagonal.dims, 1))[0].reshape(main_diagonal.dims)
            diagonals = {
                "dl": where(row > 0, subdiagonal, 0),
                "d": main_diagonal,
                "du": where(row < n - 1, superdiagonal, 0),
            }
            return [*self._build_call("gtsv", arguments, {"b": b}, {}, diagonals), full(0, DType.S32, self.batch)]
        in_place_operands = {
            "b": b,
            "dl": subdiagonal.slice_dim(main_diagonal.rank - 1, min(n, 1), n),
            "d": main_diagonal,
            "du": superdiagonal,
        }
        x, *_, info = self._build_call("gtsv", arguments, in_place_operands, {"info": self._info_shape})
        return [x, info]

    def eigh(self, a: HloOp, lower: bool, compute_vectors: bool) -> list[HloOp]:
        """Returns the eigenvectors, the eigenvalues and info."""
        n = self._get_square_size(a)
        arguments = {"jobz": "V" if compute_vectors else "N", "uplo": "L" if lower else "U", "n": n}
        output_shapes = {"w": self._make_shape(n, dtype=self.dtype.component), "info": self._info_shape}
        work = (2 * n * n if compute_vectors else 0) + _get_blocked_work_size(n)
        return self._build_call("syevd", arguments, {"a": a}, output_shapes, work=work, rwork=work, iwork=3 + 5 * n)

    def tridiagonalize(self, a: HloOp, lower: bool) -> list[HloOp]:
        """Returns the reflectors, the diagonal, the off-diagonal, tau and info."""
        n, real = self._get_square_size(a), self.dtype.component
        output_shapes = {
            "d": self._make_shape(n, dtype=real),
            "e": self._make_shape(max(n - 1, 0), dtype=real),
            "tau": self._make_shape(max(n - 1, 0)),
            "info": self._info_shape,
        }
        return self._build_call(
            "sytrd", {"uplo": "L" if lower else "U", "n": n}, {"a": a}, output_shapes, work=_get_blocked_work_size(n)
        )

    def hessenberg(self, a: HloOp, low: int, high: int) -> list[HloOp]:
        n = self._get_square_size(a)
        require(1 <= low <= max(n, 1) and min(low, n) <= high <= n, "low and high must lie within the matrix")
        output_shapes = {"tau": self._make_shape(max(n - 1, 0)), "info": self._info_shape}
        return self._build_call(
            "gehrd", {"n": n, "ilo": low, "ihi": high}, {"a": a}, output_shapes, work=_get_blocked_work_size(n)
        )

    def svd(self, a: HloOp, job: str, use_qr: bool) -> list[HloOp]:
        """Returns S, U, the adjoint of V, and info. `job` is A for full factors, S for thin ones, or N for none."""
        m, n = a.dims[-2:]
        k, max_dimension = min(m, n), max(m, n)
        use_jacobi = self.on_gpu and not use_qr and max_dimension <= _MAX_JACOBI_DIMENSION
        if self.on_gpu and not use_jacobi and m < n:  # cuSOLVER's gesvd takes no wide matrix
            s, u, vt, info = self.svd(matrix_transpose(a), job, use_qr)
            return [s, matrix_transpose(vt), matrix_transpose(u), info]
        u_dims, vt_dims = {"A": ((m, m), (n, n)), "S": ((m, k), (k, n)), "N": ((1, 1), (1, 1))}[job]
        a, is_valid = self._mask_non_finite(a)
        values = {"s": self._make_shape(k, dtype=self.dtype.component)}
        if use_jacobi:
            # Its batched form, for small matrices, computes only full factors.
            economy = job != "A" and max_dimension > 32
            factors = {"u": self._make_shape(m, k if economy else m), "v": self._make_shape(n, k if economy else n)}
            arguments = {"jobz": "N" if job == "N" else "V", "econ": int(economy), "m": m, "n": n}
            _, s, u, v, info = self._build_call(
                "gesvdj", arguments, {"a": a}, {**values, **factors, "info": self._info_shape}
            )
            if job != "N":
                u, v = slice_from_origin(u, self.batch + u_dims), slice_from_origin(v, self.batch + vt_dims[::-1])
            return [s, u, adjoint(v), where(is_valid, info, _NOT_FINITE_INFO)]
        square_elements = 0 if job == "N" else k * k
        _, s, u, vt, info = self._build_call(
            "gesvd" if use_qr or self.on_gpu else "gesdd",
            {"job": job, "m": m, "n": n, "ldu": u_dims[0], "ldvt": vt_dims[0]},
            {"a": a},
            {**values, "u": self._make_shape(*u_dims), "vt": self._make_shape(*vt_dims), "info": self._info_shape},
            work=4 * square_elements + _get_blocked_work_size(k) + max_dimension * (32 if job == "A" else 1),
            rwork=7 * k + max(5 * square_elements, 2 * square_elements + 2 * m * n if square_elements else 0),
            iwork=8 * k,
        )
        return [s, u, vt, where(is_valid, info, _NOT_FINITE_INFO)]

    def eig(self, a: HloOp, left: bool, right: bool) -> list[HloOp]:
        """Returns the eigenvalues (wr and wi for a real matrix), the left and right eigenvectors in LAPACK's packed
        form, and info.
        """
        n = self._get_square_size(a)
        a, is_valid = self._mask_non_finite(a)
        arguments = {"jobvl": "V" if left else "N", "jobvr": "V" if right else "N", "n": n}
        output_shapes = {
            **self._get_eigenvalue_shapes(n),
            "vl": self._make_shape(n, n),
            "vr": self._make_shape(n, n),
            "info": self._info_shape,
        }
        _, *values, vl, vr, info = self._build_call(
            "geev", arguments, {"a": a}, output_shapes, work=_get_blocked_work_size(n), rwork=2 * n
        )
        zeros = full(0, a.dtype, a.dims)
        return [*values, vl if left else zeros, vr if right else zeros, where(is_valid, info, _NOT_FINITE_INFO)]

    def schur(self, a: HloOp, compute_vectors: bool) -> list[HloOp]:
        """Returns the Schur form, the Schur vectors, the eigenvalues as in `eig`, sdim (always 0), and info."""
        n = self._get_square_size(a)
        a, is_valid = self._mask_non_finite(a)
        arguments = {"jobvs": "V" if compute_vectors else "N", "sort": "N", "n": n}
        output_shapes = {
            "vs": self._make_shape(n, n),
            **self._get_eigenvalue_shapes(n),
            "sdim": self._info_shape,
            "info": self._info_shape,
        }
        form, vs, *rest, info = self._build_call(
            "gees", arguments, {"a": a}, output_shapes, work=_get_blocked_work_size(n), rwork=n
        )
        return [
            form,
            vs if compute_vectors else full(0, a.dtype, a.dims),
            *rest,
            where(is_valid, info, _NOT_FINITE_INFO),
        ]

    def _get_eigenvalue_shapes(self, n: int) -> dict[str, Shape]:
        return dict.fromkeys(["w"] if self.dtype.is_complex else ["wr", "wi"], self._make_shape(n))

    def _mask_non_finite(self, a: HloOp) -> tuple[HloOp, HloOp]:
        """Zeroes each matrix of `a` with a non-finite element, on which an iterative solver might not terminate.

        Also returns the mask of finite matrices.
        """
        finite = is_finite(build_op("real", a)) & is_finite(build_op("imag", a)) if a.dtype.is_complex else is_finite(a)
        is_valid = finite.reduce("and", True, (a.rank - 2, a.rank - 1))
        return where(broadcast_leading(is_valid, a.dims), a, 0), is_valid

    def _make_shape(self, *dims: int, dtype: DType | None = None) -> Shape:
        return Shape(dtype or self.dtype, self.batch + dims)

    def _check_shape(self, array: HloOp, *dims: int, dtype: DType | None = None) -> None:
        expected = self._make_shape(*dims, dtype=dtype)
        require(array.shape == expected, "expected an operand of the shape {}, got {}", expected, array.shape)

    def _get_square_size(self, a: HloOp) -> int:
        self._check_shape(a, a.dims[-1], a.dims[-1])
        return a.dims[-1]

    def _count_reflectors(self, a: HloOp, taus: HloOp) -> int:
        count = min(*taus.dims[-1:], *a.dims[-2:])
        self._check_shape(taus, count)
        return count

    def _get_rhs_dims(self, b: HloOp, size: int, left: bool) -> tuple[int, int]:
        """Validates and returns the dimensions of `b`, to which a matrix of order `size` is applied from the left or
        the right.
        """
        require(b.rank >= 2, "expected matrices, got {}", b.shape)
        dims = (size, b.dims[-1]) if left else (b.dims[-2], size)
        self._check_shape(b, *dims)
        return dims

    def _build_call(
        self,
        routine: str,
        arguments: Mapping[str, Any],
        in_place_operands: Mapping[str, HloOp],
        output_shapes: Mapping[str, Shape],
        input_operands: Mapping[str, HloOp] | None = None,
        **work_elements: int,
    ) -> list[HloOp]:
        """Returns the updated `in_place_operands`, followed by the arrays of `output_shapes`."""
        all_operands = {**in_place_operands, **(input_operands or {})}
        shapes = [*(array.shape for array in in_place_operands.values()), *output_shapes.values()]
        if not shapes[0].size:
            return [
                *in_place_operands.values(),
                *(full(0, shape.dtype, shape.dims) for shape in output_shapes.values()),
            ]
        batch_size = math.prod(self.batch)
        sizes = [
            batch_size,
            *work_elements.values(),
            *(x.size // batch_size for x in [*shapes, *(a.shape for a in all_operands.values())]),
        ]
        if max(sizes) > _MAX_LIBRARY_INDEX:
            raise LimitError(f"{routine} cannot take {shapes[0]}: its library counts elements in 32 bits")

        operands = [self._to_library_layout(array) for array in all_operands.values()]
        results = [self._to_library_layout(full(0, shape.dtype, shape.dims)).shape for shape in shapes]
        buffer_indices = {name: index for index, name in enumerate(all_operands)}
        buffer_indices |= {
            name: index for index, name in enumerate([*in_place_operands, *output_shapes], len(operands))
        }
        lengths = {f"l{name}": elements for name, elements in work_elements.items()}
        call = SolverCall(
            batch_size,
            self._count_blocks(shapes[0]),
            {**arguments, **lengths},
            buffer_indices,
            self._get_work_bytes(work_elements),
        )
        outputs = build_op(
            "library-call",
            *operands,
            shape=Shape.make_tuple(results),
            routine=routine,
            settings=call.to_json(),
            workspace_bytes=self._get_gpu_workspace_bytes(routine, results)
            if self.on_gpu
            else call.blocks * call.block_bytes,
            in_place=tuple((index, index) for index in range(len(in_place_operands))),
        )
        return [
            self._from_library_layout(array, shape) for array, shape in zip(outputs.unpack_tuple(), shapes, strict=True)
        ]

    def _to_library_layout(self, array: HloOp) -> HloOp:
        """Transposes matrices to column-major.

        A zero-sized `array` becomes a placeholder that the routine does not access.
        """
        if not array.shape.size:
            return full(0, array.dtype, self.batch)
        return matrix_transpose(array) if array.rank == len(self.batch) + 2 else array

    def _from_library_layout(self, array: HloOp, shape: Shape) -> HloOp:
        return self._to_library_layout(array) if shape.size else full(0, shape.dtype, shape.dims)

    def _get_work_bytes(self, elements: Mapping[str, int]) -> dict[str, int]:
        real_size = self.dtype.component.itemsize if self.dtype.is_complex else 0
        itemsizes = {"work": self.dtype.itemsize, "rwork": real_size, "iwork": 4}
        return {name: _align_size(count * itemsizes[name]) for name, count in elements.items()}

    def _count_blocks(self, shape: Shape) -> int:
        batch_size, max_dimension = math.prod(self.batch), max(shape.dims[-2:])
        if self.on_gpu or max_dimension > _MAX_SERIAL_DIMENSION:
            return 1
        mac_count = shape.size * max_dimension + batch_size * _CALL_OVERHEAD_MACS
        return max(min(batch_size, _MAX_BLOCKS, mac_count // _MACS_PER_BLOCK), 1)

    def _get_gpu_workspace_bytes(self, routine: str, results: Sequence[Shape]) -> int:
        batch_size = math.prod(self.batch)
        copy_bytes = _GPU_WORKSPACE_COPIES.get(routine, 0) * sum(shape.nbytes for shape in results) // batch_size
        return _align_size(_GPU_WORKSPACE_BYTES + copy_bytes + batch_size * _POINTER_TABLE_BYTES)


def _align_size(size: int) -> int:
    return size + -size % ALIGNMENT
