"""JAX's linear algebra, lowered for the CPU and for CUDA, on both devices and in the evaluator."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax.lax import linalg as lax

from tests.linalg.programs import (
    assert_matches_jax,
    get_tolerance,
    lower_for_platform,
    random_matrices,
    random_positive_definite,
    run_with_jax,
)
from tests.support.run import assert_close, compile_hlo, parse_hlo, run_executable
from thunkd_server.hlo.evaluator import evaluate_module


def eigh(a, **options):
    """Eigenvectors are defined only up to a phase, so this returns phase-invariant functions of them."""
    values, vectors = jnp.linalg.eigh(a, **options)
    return values, vectors[..., :1] @ vectors[..., :1].conj().mT, jnp.abs(vectors)


def svd(a, **options):
    u, s, vh = lax.svd(a, **options)
    k = s.shape[-1]
    return s, u[..., :k] @ vh[..., :k, :], u.conj().mT @ u, vh @ vh.conj().mT


def schur(a):
    """As for `eigh`, each vector's phase is unspecified."""
    form, vectors = lax.schur(a)
    return jnp.diagonal(form), jnp.abs(form), jnp.abs(vectors), vectors @ form @ vectors.conj().mT


def compute_singular_values(a, **options):
    return lax.svd(a, compute_uv=False, **options)


def apply_q(a, c):
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return lax.ormqr(reflectors.mT, scales, c, transpose=True), lax.ormqr(reflectors.mT, scales, c.mT, left=False)


def tridiagonal_solve(diagonals, b, **options):
    subdiagonal, diagonal, superdiagonal = diagonals
    return lax.tridiagonal_solve(
        subdiagonal.at[..., 0].set(0), diagonal, superdiagonal.at[..., -1].set(0), b, **options
    )


def with_gradient(function):
    def total(*arrays):
        return sum(jnp.sum(jnp.sin(jnp.real(leaf))) for leaf in jax.tree.leaves(function(*arrays)))

    return lambda *arrays: (function(*arrays), jax.grad(total, range(len(arrays)))(*arrays))


def bind_options(function, **options):
    return functools.partial(function, **options)


QR_ALGORITHM = lax.SvdAlgorithm.QR
CASES = {
    "solve": (with_gradient(jnp.linalg.solve), random_positive_definite(5, 5)[::-1], random_matrices(5, 2)),
    "inv": (with_gradient(jnp.linalg.inv), random_positive_definite(3, 5, 5, dtype="f8")[:, ::-1]),
    "det": (with_gradient(jnp.linalg.det), random_matrices(4, 4)),
    "lu": (with_gradient(jsl.lu), random_matrices(5, 3)),
    "expm": (with_gradient(bind_options(jsl.expm, max_squarings=2)), random_matrices(3, 3)),
    "cholesky": (with_gradient(jnp.linalg.cholesky), random_positive_definite(2, 3, 5, 5)),
    "qr": (with_gradient(jnp.linalg.qr), random_matrices(5, 3)),
    "eigh": (with_gradient(eigh), random_positive_definite(2, 4, 4)),
    "svd": (with_gradient(bind_options(svd, full_matrices=False)), random_matrices(2, 5, 3)),
    "lstsq": (
        with_gradient(lambda a, b: jnp.linalg.lstsq(a, b)[0]),
        random_matrices(6, 3, dtype="f8"),
        random_matrices(6, dtype="f8"),
    ),
    "tiny solve": (jnp.linalg.solve, random_matrices(7, 4, 4, dtype="f8"), random_matrices(7, 4, 2, dtype="f8")),
    "tiny lu": (lambda a: (lax.lu(a), lax.lu(a.mT), lax.lu(a.at[..., 0].set(0))), random_matrices(5, 3, 2)),
    "tiny cholesky": (jnp.linalg.cholesky, random_positive_definite(3, 4, 4)),
    "complex lu": (lax.lu, random_matrices(2, 3, 3, dtype="c8")),
    "complex cholesky": (jnp.linalg.cholesky, random_positive_definite(4, 4, dtype="c16")),
    "many small qr": (bind_options(jnp.linalg.qr, mode="complete"), random_matrices(6, 4, 3, dtype="c8")),
    "few wide qr": (jnp.linalg.qr, random_matrices(2, 3, 5, dtype="c8")),
    "pivoted qr": (bind_options(jsl.qr, pivoting=True), random_matrices(2, 4, 3, dtype="c8")),
    "apply q": (apply_q, random_matrices(4, 3, dtype="c8"), random_matrices(4, 5, dtype="c8")),
    "upper eigh": (bind_options(eigh, UPLO="U", symmetrize_input=False), random_matrices(5, 5, dtype="c8")),
    "whole svd": (svd, random_matrices(3, 5, dtype="c8")),
    "thin svd": (bind_options(svd, full_matrices=False), random_matrices(33, 34)),
    "wide svd by qr": (
        bind_options(svd, full_matrices=False, algorithm=QR_ALGORITHM),
        random_matrices(3, 5, dtype="c8"),
    ),
    "singular values": (
        lambda a: [compute_singular_values(a), compute_singular_values(a.T, algorithm=QR_ALGORITHM)],
        random_matrices(5, 3),
    ),
    "real eig": (lax.eig, random_matrices(2, 5, 5)),
    "complex eig": (jnp.linalg.eig, random_matrices(4, 4, dtype="c16")),
    "tridiagonalize": (lax.tridiagonal, random_positive_definite(2, 4, 4, dtype="c8")),
    "short tridiagonal systems": (tridiagonal_solve, random_matrices(3, 2, 6), random_matrices(2, 6, 3)),
    "long tridiagonal system": (
        tridiagonal_solve,
        random_matrices(3, 300) + np.float32([[0], [8], [0]]),
        random_matrices(300, 2),
    ),
    "perturbed": (
        bind_options(tridiagonal_solve, perturb_singular=True),
        random_matrices(3, 4, dtype="c8"),
        random_matrices(4, 1, dtype="c8"),
    ),
    "cholesky update": (lax.cholesky_update, np.linalg.cholesky(random_positive_definite(4, 4)).T, random_matrices(4)),
    "symmetric product": (
        bind_options(lax.symmetric_product, alpha=2.0, beta=3.0),
        random_matrices(4, 3),
        random_positive_definite(4, 4),
    ),
}
CPU_ONLY_CASES = {
    "real schur": (lax.schur, random_matrices(2, 4, 4)),
    "complex schur": (schur, random_matrices(3, 3, dtype="c8")),
    "hessenberg": (lax.hessenberg, random_matrices(2, 4, 4)),
    "hessenberg of one element": (lax.hessenberg, random_matrices(1, 1)),
}


@functools.cache
def compute_expected(name):
    function, *arrays = (CASES | CPU_ONLY_CASES)[name]
    return run_with_jax(function, arrays)


@functools.cache
def lower_case_to_hlo(name, platform):
    function, *arrays = (CASES | CPU_ONLY_CASES)[name]
    return lower_for_platform(function, arrays, platform), arrays


parametrize_cases = pytest.mark.parametrize(
    ("name", "platform"), [(name, "cuda") for name in CASES] + [(name, "cpu") for name in CASES | CPU_ONLY_CASES]
)


@parametrize_cases
def test_results_match_jax(name, platform, device):
    hlo, arrays = lower_case_to_hlo(name, platform)
    (results,) = run_executable(compile_hlo(hlo, device), arrays, device)
    assert_close(results, compute_expected(name), get_tolerance(arrays))


@parametrize_cases
def test_the_evaluator_matches_jax(name, platform):
    hlo, arrays = lower_case_to_hlo(name, platform)
    assert_close(evaluate_module(parse_hlo(hlo), arrays), compute_expected(name), get_tolerance(arrays))


@pytest.mark.parametrize("side", [3, 5])
def test_only_the_matrices_that_fail_give_nan(device, side):
    a = random_positive_definite(3, side, side)
    a[1] *= -1
    b = random_matrices(3, 4, 3)
    b[2, 1, 1] = np.nan
    assert_matches_jax(lambda a, b: (jnp.linalg.cholesky(a), compute_singular_values(b)), a, b, device=device)


def test_an_infinite_element_gives_nan_and_ends(device):
    a = random_matrices(30, 30)
    a[0, 0] = np.inf
    hlo = lower_for_platform(lambda a: (*jnp.linalg.svd(a), jnp.linalg.eigvals(a), lax.schur(a)[0]), [a], "cpu")
    (results,) = run_executable(compile_hlo(hlo, device), [a], device)
    assert all(np.isnan(result).all() for result in results)


def test_singular_tridiagonal_systems(device):
    diagonals, b = np.zeros((3, 4), "f4"), random_matrices(4, 1)
    diagonals[1] = 1, 0, 2, 3
    assert_matches_jax(tridiagonal_solve, diagonals, b, device=device, platform="cpu")
    hlo = lower_for_platform(bind_options(tridiagonal_solve, perturb_singular=True), [diagonals, b], "cuda")
    ((x,),) = run_executable(compile_hlo(hlo, device), [diagonals, b], device)
    np.testing.assert_allclose(x[:, 0], b[:, 0] / [1, 3 * np.finfo("f4").eps, 2, 3], rtol=1e-6)


def test_a_batch_that_the_host_splits_among_threads():
    def run_decompositions(a):
        return jnp.linalg.inv(a), jnp.linalg.qr(a), jnp.linalg.eigvalsh(a), compute_singular_values(a)

    assert_matches_jax(run_decompositions, random_positive_definite(1001, 5, 5), device="host")


@pytest.mark.parametrize(("dims", "dtype"), [((150, 70), "f8"), ((70, 150), "c16"), ((100, 100), "f8")])
def test_work_arrays_suffice_for_the_blocked_algorithms(dims, dtype):
    def run_decompositions(a):
        square = a[:40, :40]
        factors = svd(a), svd(a, full_matrices=False), compute_singular_values(a), svd(a, algorithm=QR_ALGORITHM)
        return factors, jnp.linalg.qr(a), eigh(square), jnp.linalg.eigvals(square).sum()

    assert_matches_jax(run_decompositions, random_matrices(*dims, dtype=dtype), device="host", platform="cpu")
