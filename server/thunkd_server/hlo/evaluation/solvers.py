"""The LAPACK and cuSOLVER calls that JAX makes, one matrix at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_server.hlo.evaluation.linear_algebra import triangular_solve
from thunkd_server.hlo.shape import Shape

Array = np.ndarray
SolverConfig = dict[str, Any]

_VECTOR_OPERAND_SOLVERS = ("lu_pivots_to_permutation", "gtsv", "gtsv2", "tridiagonal_solve_perturbed")


def evaluate_solver(name: str, config: SolverConfig, shape: Shape, operands: Sequence[Array]) -> list[Array]:
    """Runs solver `name` on each batch element.

    Each result is the leading slice of the solver's output, or zeros where that output is None.
    """
    results = [np.zeros(leaf.dims, leaf.dtype.numpy) for _, leaf in shape.iter_leaves()]
    batch = operands[0].shape[: -1 if name in _VECTOR_OPERAND_SOLVERS else -2]
    if name == "lu_pivots_to_permutation":
        config = {"size": shape.dims[-1]}
    for index in np.ndindex(batch):
        matrices = [operand[index] if operand.ndim else operand for operand in operands]
        for result, value in zip(results, SOLVERS[name](config, *matrices), strict=False):
            if value is not None and result.size:
                result[index] = np.asarray(value)[tuple(map(slice, result.shape[len(batch) :]))]
    return results


def _get_lapack_function(name: str, matrix: Array) -> Callable[..., Any]:
    from scipy.linalg import get_lapack_funcs  # lazy, since the import takes longer than most compiles

    return get_lapack_funcs(name, (matrix,))


def _is_lower(config: SolverConfig) -> bool:
    return bool(config.get("lower", config.get("uplo") == ord("L")))


def _potrf(config: SolverConfig, a: Array) -> Any:
    return _get_lapack_function("potrf", a)(a, lower=_is_lower(config), clean=False)


def _getrf(config: SolverConfig, a: Array) -> Any:
    factors, pivots, info = _get_lapack_function("getrf", a)(a)
    return factors, pivots + 1, info


def _convert_pivots_to_permutation(config: SolverConfig, pivots: Array) -> Any:
    rows = np.arange(config["size"])
    for row, other in enumerate(pivots[: len(rows)]):
        if 0 <= other < len(rows):
            rows[[row, other]] = rows[[other, row]]
    return (rows,)


def _eigh(config: SolverConfig, a: Array) -> Any:
    values, vectors, info = _get_lapack_function("heevd" if a.dtype.kind == "c" else "syevd", a)(
        a, lower=_is_lower(config)
    )
    return vectors, values, info


def _svd(config: SolverConfig, a: Array) -> Any:
    if not np.isfinite(a).all():
        return None, None, None, None, -4
    u, s, vh, info = _get_lapack_function("gesdd", a)(a)
    if config.get("mode") == ord("N") or not config.get("compute_uv", True):
        return None, s, None, None, info
    # With `transposed`, cuSOLVER receives the transpose, so U and V^H are swapped.
    return (None, s, vh, u, info) if config.get("transposed") else (None, s, u, vh, info)


def _gesvdj(config: SolverConfig, a: Array) -> Any:
    _, s, u, vh, info = _svd(config, a)
    return None, s, u, vh if vh is None else vh.conj().T, info


def _trsm(config: SolverConfig, a: Array, b: Array, alpha: Array | int = 1) -> Any:
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[chr(config["trans_x"])]
    left_side, unit_diagonal = config["side"] == ord("L"), config["diag"] == ord("U")
    return (triangular_solve(a, alpha * b, left_side, _is_lower(config), unit_diagonal, transpose),)


def _ormqr(config: SolverConfig, a: Array, tau: Array, c: Array) -> Any:
    square = np.zeros((len(a), len(a)), a.dtype)
    square[:, : len(tau)] = a[:, : len(tau)]
    q = _get_lapack_function("orgqr", a)(square, tau)[0]
    q = q.conj().T if config["transpose"] else q
    return (q @ c if config["left"] else c @ q,)


def _geqp3(config: SolverConfig, a: Array, fixed_columns: Array) -> Any:
    if fixed_columns.any():
        raise UnsupportedError("the evaluator does not support fixed columns (nonzero jpvt) in geqp3")
    return _get_lapack_function("geqp3", a)(a)[:3]


def _sytrd(config: SolverConfig, a: Array) -> Any:
    return _get_lapack_function("hetrd" if a.dtype.kind == "c" else "sytrd", a)(a, lower=_is_lower(config))


def _gehrd(config: SolverConfig, a: Array) -> Any:
    return _get_lapack_function("gehrd", a)(a, config["low"] - 1, config["high"] - 1)


def _gees(config: SolverConfig, a: Array) -> Any:
    schur_form, _, *values, vectors, _, info = _get_lapack_function("gees", a)(lambda *_: None, a)
    return schur_form, vectors if config["mode"] == ord("V") else None, *values, 0, info


def _geev(config: SolverConfig, a: Array) -> Any:
    """cuSOLVER's geev: eigenvectors are packed as in LAPACK, and a real matrix's eigenvalues are one complex array."""
    *values, left, right, info = _get_lapack_function("geev", a)(a)
    eigenvalues = values[0] + 1j * values[1] if values[1:] else values[0]
    return None, eigenvalues, left if config["left"] else None, right if config["right"] else None, info


def _eig(config: SolverConfig, a: Array) -> Any:
    from scipy.linalg import eig

    values, left, right = eig(a, left=True)
    requested = (config.get(side, config.get(f"compute_{side}") == ord("V")) for side in ("left", "right"))
    vectors = (matrix if is_requested else None for matrix, is_requested in zip((left, right), requested, strict=True))
    return *([values] if a.dtype.kind == "c" else [values.real, values.imag]), *vectors, 0


def _gtsv(config: SolverConfig, lower: Array, diagonal: Array, upper: Array, b: Array) -> Any:
    _, _, x, info = _get_lapack_function("gesv", b)(
        np.diag(lower[1:], -1) + np.diag(diagonal) + np.diag(upper[:-1], 1), b
    )
    return None, None, None, x, info


def _cholesky_update(config: SolverConfig, r: Array, z: Array) -> Any:
    return np.linalg.cholesky(r.T @ r + np.outer(z, z), upper=True), None


def _syrk(config: SolverConfig, a: Array, c: Array, alpha: Array, beta: Array) -> Any:
    return (alpha * (a.T @ a if config["transpose"] else a @ a.T) + beta * c,)


SOLVERS: dict[str, Callable[..., Any]] = {
    "potrf": _potrf,
    "getrf": _getrf,
    "lu_pivots_to_permutation": _convert_pivots_to_permutation,
    **dict.fromkeys(("geqrf", "Qr"), lambda config, a: _get_lapack_function("geqrf", a)(a)[:2]),
    "Eigh": lambda config, a: _eigh(config, a)[:2],
    **dict.fromkeys(
        ("orgqr", "ungqr", "ProductOfElementaryHouseholderReflectors"),
        lambda config, a, scales: _get_lapack_function("orgqr", a)(a, scales)[:1],
    ),
    **dict.fromkeys(("syevd", "heevd"), _eigh),
    **dict.fromkeys(("gesdd", "gesvd"), _svd),
    **dict.fromkeys(("gesvdj", "gesvdp"), _gesvdj),
    "trsm": _trsm,
    **dict.fromkeys(("ormqr", "unmqr"), _ormqr),
    "geqp3": _geqp3,
    **dict.fromkeys(("sytrd", "hetrd"), _sytrd),
    "gehrd": _gehrd,
    "gees": _gees,
    "geev": lambda config, a: (_geev if "left" in config else _eig)(config, a),
    **dict.fromkeys(("eig_real", "eig_comp"), _eig),
    "gtsv": _gtsv,
    **dict.fromkeys(("gtsv2", "tridiagonal_solve_perturbed"), lambda *arguments: _gtsv(*arguments)[3:4]),
    "cholesky_update": _cholesky_update,
    "syrk": _syrk,
}
