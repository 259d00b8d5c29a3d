"""The linear algebra custom calls that front ends lower to. Those for the CPU and for CUDA run on either target."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from thunkd_server.compiler.passes.custom_call_rewriter import linalg_expander
from thunkd_server.compiler.passes.custom_call_rewriter.matrix_ops import (
    adjoint,
    broadcast_per_column,
    fill_invalid_with_nan,
    matrix_transpose,
)
from thunkd_server.compiler.passes.custom_call_rewriter.solvers import SolverCallBuilder
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, full, get_operands, pack_results, where
from thunkd_server.executable.solver_call import LAPACK_TYPES, get_lapack_name
from thunkd_server.hlo import backend_config
from thunkd_server.hlo.attributes import DotDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import require

SolverResults = Sequence[HloOp | None]
"""None marks a result that JAX declares but whose value is unspecified."""


class _SolverCustomCall(SolverCallBuilder):
    """A SolverCallBuilder with typed accessors for the `backend_config` of one custom call."""

    def __init__(self, matrix: HloOp, on_gpu: bool, config: dict[str, Any]) -> None:
        super().__init__(matrix, on_gpu)
        self.backend_config = config

    def get_char(self, name: str, choices: str) -> str:
        code = self.backend_config.get(name)
        require(type(code) is int and code in map(ord, choices), "{} must be the code of one of {}", name, choices)
        return chr(self.backend_config[name])

    def get_flag(self, name: str) -> bool:
        """Reads the flag `name`, which is a boolean in CUDA targets and the character V or N in LAPACK targets."""
        value = self.backend_config.get(name)
        return value if isinstance(value, bool) else self.get_char(name, "VN") == "V"

    def get_integer(self, name: str) -> int:
        require(type(self.backend_config.get(name)) is int, "{} must be an integer", name)
        return self.backend_config[name]

    @property
    def lower(self) -> bool:
        return self.get_flag("lower") if "lower" in self.backend_config else self.get_char("uplo", "LU") == "L"


def _expand_eigh(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    return call.eigh(a, call.lower, compute_vectors="mode" not in call.backend_config or call.get_flag("mode"))


def _expand_xla_eigh(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    vectors, values, info = call.eigh(a, call.lower, compute_vectors=True)
    return fill_invalid_with_nan(info.eq(0), vectors), fill_invalid_with_nan(info.eq(0), values)


def _expand_svd(call: _SolverCustomCall, a: HloOp, use_qr: bool) -> SolverResults:
    if "mode" in call.backend_config:
        job = call.get_char("mode", "ASN")
    else:
        job = ("A" if call.get_flag("full_matrices") else "S") if call.get_flag("compute_uv") else "N"
    s, u, vt, info = call.svd(a, job, use_qr)
    if job == "N":
        return None, s, None, None, info
    return (None, s, vt, u, info) if call.backend_config.get("transposed") else (None, s, u, vt, info)


def _expand_svd_returning_v(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    _, s, u, vt, info = _expand_svd(call, a, use_qr=False)
    return None, s, u, None if vt is None else adjoint(vt), info


def _expand_trsm(call: _SolverCustomCall, a: HloOp, b: HloOp) -> SolverResults:
    left, unit_diagonal = call.get_char("side", "LR") == "L", call.get_char("diag", "UN") == "U"
    return [call.triangular_solve(a, b, left, call.lower, call.get_char("trans_x", "NTC"), unit_diagonal)]


def _expand_ormqr(call: _SolverCustomCall, a: HloOp, taus: HloOp, c: HloOp) -> SolverResults:
    return [call.apply_orthogonal_factor(a, taus, c, call.get_flag("left"), call.get_flag("transpose"))]


def _unpack_eigenvectors(vectors: HloOp, imaginary_values: HloOp) -> HloOp:
    """LAPACK gives a conjugate pair of vectors as their real part, and in the next column their imaginary part."""
    signs, last_dim = broadcast_per_column(imaginary_values, vectors.dims), vectors.rank - 1
    real = where(signs < 0, linalg_expander.shift_elements(vectors, last_dim, -1), vectors)
    return build_op(
        "complex",
        real,
        where(signs > 0, linalg_expander.shift_elements(vectors, last_dim, 1), where(signs < 0, -vectors, 0)),
    )


def _expand_eig(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    prefix = "compute_" if "compute_left" in call.backend_config else ""
    *values, left, right, info = call.eig(a, call.get_flag(f"{prefix}left"), call.get_flag(f"{prefix}right"))
    if not a.dtype.is_complex:
        left, right = _unpack_eigenvectors(left, values[1]), _unpack_eigenvectors(right, values[1])
    return *values, left, right, info


def _expand_packed_eig(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    *values, left, right, info = call.eig(a, call.get_flag("left"), call.get_flag("right"))
    return None, values[0] if a.dtype.is_complex else build_op("complex", *values), left, right, info


def _expand_schur(call: _SolverCustomCall, a: HloOp) -> SolverResults:
    call.get_char("sort", "N")
    return call.schur(a, call.get_flag("mode"))


def _expand_gtsv(
    call: _SolverCustomCall, subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, b: HloOp
) -> SolverResults:
    return None, None, None, *call.tridiagonal_solve(b, subdiagonal, main_diagonal, superdiagonal, perturb=False)


def _expand_gtsv2(
    call: _SolverCustomCall, subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, b: HloOp
) -> SolverResults:
    return call.tridiagonal_solve(b, subdiagonal, main_diagonal, superdiagonal, perturb=False)[:1]


def _expand_perturbed_gtsv(
    call: _SolverCustomCall, subdiagonal: HloOp, main_diagonal: HloOp, superdiagonal: HloOp, b: HloOp
) -> SolverResults:
    return call.tridiagonal_solve(b, subdiagonal, main_diagonal, superdiagonal, perturb=True)[:1]


def _expand_cholesky_update(call: _SolverCustomCall, r: HloOp, z: HloOp) -> SolverResults:
    is_valid = r.dtype.is_float and z.dtype is r.dtype and z.rank == 1 and r.dims == z.dims * 2
    require(is_valid, "expected a real square matrix and a vector of its size")
    return linalg_expander.cholesky_update(r, z), None


def _expand_syrk(call: _SolverCustomCall, a: HloOp, c: HloOp, alpha: HloOp, beta: HloOp) -> SolverResults:
    a = matrix_transpose(a) if call.get_flag("transpose") else a
    batch, last = tuple(range(a.rank - 2)), (a.rank - 1,)
    product = build_op("dot", a, a, dims=DotDimensionNumbers(last, last, batch, batch), precision="highest")
    is_valid = c.shape == product.shape and alpha.shape == beta.shape == c.shape.with_dims(())
    require(is_valid, "expected an addend of the shape {}, and two scalars", product.shape)
    return [alpha * product + where(beta.eq(0), 0, beta * c)]


_COMMON_EXPANDERS: dict[str, Callable[..., SolverResults]] = {
    "potrf": lambda call, a: call.cholesky(a, call.lower),
    "getrf": lambda call, a: call.lu(a),
    "geqrf": lambda call, a: call.qr(a),
    "orgqr": lambda call, a, taus: [call.build_orthogonal_factor(a, taus)],
    "ormqr": _expand_ormqr,
    "syevd": _expand_eigh,
    "sytrd": lambda call, a: call.tridiagonalize(a, call.lower),
    "gesvd": lambda call, a: _expand_svd(call, a, use_qr=True),
}
_LAPACK_EXPANDERS: dict[str, Callable[..., SolverResults]] = {
    **_COMMON_EXPANDERS,
    "geqp3": lambda call, a, fixed_columns: call.pivoted_qr(a, fixed_columns),
    "gesdd": lambda call, a: _expand_svd(call, a, use_qr=False),
    "geev": _expand_eig,
    "gees": _expand_schur,
    "gehrd": lambda call, a: call.hessenberg(a, call.get_integer("low"), call.get_integer("high")),
    "trsm": _expand_trsm,
    "gtsv": _expand_gtsv,
}
_CUSOLVER_EXPANDERS: dict[str, Callable[..., SolverResults]] = {
    **_COMMON_EXPANDERS,
    "gesvdj": _expand_svd_returning_v,
    "gesvdp": _expand_svd_returning_v,
    "geev": _expand_packed_eig,
    "syrk": _expand_syrk,
}

SOLVER_TARGETS: dict[str, Callable[..., SolverResults]] = {
    **{
        f"lapack_{get_lapack_name(name, dtype)}_ffi": build
        for name, build in _LAPACK_EXPANDERS.items()
        for dtype in LAPACK_TYPES
    },
    **{f"cusolver_{name}_ffi": build for name, build in _CUSOLVER_EXPANDERS.items()},
    "cuhybrid_geqp3": _LAPACK_EXPANDERS["geqp3"],
    "cuhybrid_eig_real": _expand_eig,
    "cuhybrid_eig_comp": _expand_eig,
    "cusparse_gtsv2_ffi": _expand_gtsv2,
    "tridiagonal_solve_perturbed_ffi": _expand_perturbed_gtsv,
    "cu_tridiagonal_solve_perturbed": _expand_perturbed_gtsv,
    "cu_cholesky_update_ffi": _expand_cholesky_update,
    # TensorFlow and PyTorch/XLA use XLA's own names.
    "Qr": _COMMON_EXPANDERS["geqrf"],
    "ProductOfElementaryHouseholderReflectors": _COMMON_EXPANDERS["orgqr"],
    "Eigh": _expand_xla_eigh,
}

_ROW_MAJOR_EXPANDERS = (_expand_syrk, _expand_cholesky_update)


def expand_solver_call(instruction: Instruction, on_gpu: bool) -> HloOp:
    """The verifier does not check a custom call's shapes, so the results are built from the operands and compared with
    the declared shapes.
    """
    expander, operands = SOLVER_TARGETS[instruction.attrs["target"]], get_operands(instruction)
    arity = len(inspect.signature(expander).parameters) - 1
    require(len(operands) == arity, "expected {} operands, got {}", arity, len(operands))
    matrix_index = 3 if expander in (_expand_gtsv, _expand_gtsv2, _expand_perturbed_gtsv) else 0
    matrix = operands[matrix_index]
    call = _SolverCustomCall(matrix, on_gpu, backend_config.parse_solver_config(instruction.attrs))
    if layouts := instruction.attrs["operand_layouts"]:
        is_row_major = expander in _ROW_MAJOR_EXPANDERS or bool(call.backend_config.get("transposed"))
        is_expected_layout = (
            layouts[matrix_index][0] == matrix.rank - (1 if is_row_major else 2) or 1 in matrix.dims[-2:]
        )
        require(is_expected_layout, "the matrices must be {}-major", "row" if is_row_major else "column")

    results = expander(call, *operands)
    declared_shapes = instruction.shape.elements if instruction.shape.is_tuple else (instruction.shape,)
    require(len(results) == len(declared_shapes), "expected {} results, got {}", len(results), len(declared_shapes))
    arrays = []
    for result, shape in zip(results, declared_shapes, strict=True):
        require(shape.dtype.bits, "the results must be arrays")
        arrays.append(full(0, shape.dtype, shape.dims) if result is None else result)
        require(arrays[-1].shape == shape, "expected a result of the shape {}, got {}", arrays[-1].shape, shape)
    return pack_results(instruction.shape, arrays)
