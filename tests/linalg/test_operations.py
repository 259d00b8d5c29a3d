"""HLO's own cholesky, triangular-solve and fft against the evaluator, and what the libraries are asked to do."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import sim
from tests.linalg.programs import assert_matches_jax, lower_for_platform, random_matrices, random_positive_definite
from tests.support.run import (
    REAL_GPU,
    assert_executable_matches,
    assert_matches_evaluator,
    compile_hlo,
    get_thunks,
    run_executable,
)
from thunkd.errors import ExecutionError, InvalidModuleError, LimitError, UnsupportedError
from thunkd_proto.dtypes import BY_NAME


def format_module(parameters, *results):
    """Each result is a shape and an operation on the parameters a, b, c and d."""
    lines = [f"{'abcd'[index]} = {shape} parameter({index})" for index, shape in enumerate(parameters)]
    lines += [f"r{index} = {shape} {operation}" for index, (shape, operation) in enumerate(results)]
    shapes, names = ", ".join(shape for shape, _ in results), ", ".join(f"r{n}" for n in range(len(results)))
    return "HloModule m\nENTRY e {\n" + "\n".join(lines) + f"\nROOT t = ({shapes}) tuple({names})\n}}"


def format_shape(dtype, *dims):
    return f"{dtype}[{','.join(map(str, dims))}]"


@pytest.mark.parametrize(
    ("real", "batch", "lengths"),
    [
        ("f32", (), (8,)),
        ("f64", (2, 3), (11,)),
        ("f32", (2,), (5, 6)),
        ("f64", (), (4, 3, 2)),
        ("f32", (2,), (3, 1, 5)),
        ("f32", (), (4, 1)),
        ("f32", (3,), (1,)),
        ("f32", (0,), (4,)),
    ],
)
def test_each_kind_of_fft(real, batch, lengths, device):
    complex_type = {"f32": "c64", "f64": "c128"}[real]
    signal, spectrum = format_shape(real, *batch, *lengths), format_shape(complex_type, *batch, *lengths)
    half = format_shape(complex_type, *batch, *lengths[:-1], lengths[-1] // 2 + 1)
    cases = [(spectrum, "a", "FFT"), (spectrum, "a", "IFFT"), (half, "b", "RFFT"), (signal, "c", "IRFFT")]
    length = ",".join(map(str, lengths))
    results = [(shape, f"fft({x}), fft_type={kind}, fft_length={{{length}}}") for shape, x, kind in cases]
    # Random numbers are no spectrum of a real signal, and the last result shows that c survives.
    assert_matches_evaluator(
        format_module([spectrum, signal, half], *results, (half, "negate(c)")), device=device, reload=True
    )


@pytest.mark.parametrize(
    ("dtype", "batch", "n"), [("f64", (), 5), ("c64", (2, 3), 4), ("bf16", (2,), 5), ("f32", (2,), 3)]
)
def test_each_form_of_triangular_solve(dtype, batch, n, device):
    shapes = [(*batch, *dims) for dims in ((n, n), (n, 2), (2, n))]
    parameters = [format_shape(dtype, *dims) for dims in shapes]
    results = []
    booleans = ("true", "false")
    for left, lower, unit, transpose in itertools.product(*[booleans] * 3, ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")):
        options = f"left_side={left}, lower={lower}, unit_diagonal={unit}, transpose_a={transpose}"
        operand_index = 1 if left == "true" else 2
        results.append((parameters[operand_index], f"triangular-solve(a, {'abc'[operand_index]}), {options}"))
    kind = "c16" if dtype.startswith("c") else "f8"
    arrays = [random_matrices(*dims, dtype=kind) for dims in shapes]
    arrays[0] += 5 * np.eye(n)
    assert_matches_evaluator(
        format_module(parameters, *results), [array.astype(BY_NAME[dtype].numpy) for array in arrays], device
    )


@pytest.mark.parametrize(
    ("dtype", "batch", "n"),
    [("f32", (3,), 5), ("f32", (3,), 3), ("c64", (), 4), ("c128", (2,), 4), ("f16", (), 5), ("f32", (0,), 5)],
)
def test_cholesky_reads_one_triangle_and_clears_the_other(dtype, batch, n, device):
    a = random_positive_definite(*batch, n, n, dtype="c16" if dtype.startswith("c") else "f8")
    a[1:2] *= -1 if batch else 1
    ignored_triangle = np.triu(np.full((n, n), 77), 1)
    shape = format_shape(dtype, *batch, n, n)
    hlo = format_module([shape] * 2, (shape, "cholesky(a), lower=true"), (shape, "cholesky(b), lower=false"))
    assert_matches_evaluator(
        hlo,
        [x.astype(BY_NAME[dtype].numpy) for x in (a + ignored_triangle, a + ignored_triangle.T)],
        device,
        reload=True,
    )


def test_solves_inside_a_loop_work_on_slices(device):
    def chain(systems, x):
        def step(x, a):
            x = jax.scipy.linalg.solve_triangular(a, x) + jnp.fft.ifft(x).real
            return x, x

        return jax.lax.scan(step, x, systems)

    executable = assert_matches_jax(chain, random_positive_definite(5, 8, 8), random_matrices(8), device=device)
    assert get_thunks(executable, "dynamic_slice")


def test_a_loop_of_tiny_solves_calls_no_library(device):
    def filter_steps(covariance, noises):
        return jax.lax.scan(lambda p, noise: (noise + p @ jnp.linalg.solve(p + noise, noise), p), covariance, noises)

    executable = assert_matches_jax(
        filter_steps, random_positive_definite(2, 2), random_positive_definite(9, 2, 2), device=device
    )
    assert not get_thunks(executable, "library")


def format_custom_call(target, config="{}", operands="a", extra=""):
    api = "api_version=API_VERSION_TYPED_FFI"
    return f'custom-call({operands}), custom_call_target="{target}", {api}, backend_config={config}{extra}'


def test_xlas_own_names_for_qr_and_eigh(device):
    hlo = """HloModule m
    ENTRY e {
      a = f32[2,4,4] parameter(0)
      qr = (f32[2,4,4], f32[2,4]) custom-call(a), custom_call_target="Qr"
      r = f32[2,4,4] get-tuple-element(qr), index=0
      scales = f32[2,4] get-tuple-element(qr), index=1
      q = f32[2,4,4] custom-call(r, scales), custom_call_target="ProductOfElementaryHouseholderReflectors"
      upper = (f32[2,4,4], f32[2,4]) custom-call(a), custom_call_target="Eigh", backend_config="0,1,15,1e-05"
      values = f32[2,4] get-tuple-element(upper), index=1
      ROOT t = (f32[2,4,4], f32[2,4]) tuple(q, values)
    }"""
    a = random_matrices(2, 4, 4)
    assert_executable_matches(
        assert_matches_evaluator(hlo, [a], device), [a], [np.linalg.qr(a).Q, np.linalg.eigvalsh(a, "U")], device
    )


SQUARE, LOWER = "f32[4,4]", "{lower = true}"
GEHRD = "(f32[4,4], f32[3], s32[])"
TRSM = "{diag = 78 : ui8, side = 76 : ui8, trans_x = 78 : ui8, uplo = 85 : ui8}"


@pytest.mark.parametrize(
    ("parameters", "shape", "operation", "reason"),
    [
        (
            ["f32[4,3]"],
            "(f32[4,3], s32[])",
            format_custom_call("cusolver_potrf_ffi", LOWER),
            "operand of the shape f32.3,3",
        ),
        (["s32[4,4]"], "(s32[4,4], s32[])", format_custom_call("cusolver_potrf_ffi", LOWER), "expected f32, f64"),
        (["f32[4]"], "(f32[4], s32[])", format_custom_call("cusolver_potrf_ffi", LOWER), "expected f32, f64"),
        ([SQUARE], "(f32[4,4], s32[])", format_custom_call("lapack_spotrf_ffi", "{uplo = 88 : ui8}"), "uplo must be"),
        ([SQUARE], "(f32[4,4], s32[])", format_custom_call("lapack_spotrf_ffi", "{uplo = [1]}"), "uplo must be"),
        ([SQUARE], "(f32[4,4], s32[2], s32[])", format_custom_call("cusolver_getrf_ffi"), "result of the shape s32.4"),
        ([SQUARE], "(f32[4,4], s32[4])", format_custom_call("cusolver_getrf_ffi"), "expected 3 results"),
        ([SQUARE], SQUARE, format_custom_call("cusolver_orgqr_ffi"), "expected 2 operands"),
        (
            [SQUARE, "f32[9]"],
            SQUARE,
            format_custom_call("cusolver_orgqr_ffi", operands="a, b"),
            "operand of the shape f32.4",
        ),
        (
            [SQUARE, "f32[]"],
            SQUARE,
            format_custom_call("cusolver_orgqr_ffi", operands="a, b"),
            "operand of the shape f32.4",
        ),
        (
            ["f32[2,4]", "f32[2]"],
            "f32[2,4]",
            format_custom_call("cusolver_orgqr_ffi", operands="a, b"),
            "no more columns",
        ),
        (
            [SQUARE, "f32[3,2]"],
            "f32[3,2]",
            format_custom_call("lapack_strsm_ffi", TRSM, "a, b"),
            "operand of the shape f32.4,2",
        ),
        (
            [SQUARE, "f64[4,2]"],
            "f64[4,2]",
            format_custom_call("lapack_strsm_ffi", TRSM, "a, b"),
            "operand of the shape f32.4,2",
        ),
        (
            [SQUARE],
            GEHRD,
            format_custom_call("lapack_sgehrd_ffi", "{low = 1 : i32, high = 9 : i32}"),
            "within the matrix",
        ),
        (
            ["f32[3]", SQUARE],
            SQUARE,
            format_custom_call("cusparse_gtsv2_ffi", operands="a, a, a, b"),
            "operand of the shape f32.4",
        ),
        (
            [SQUARE],
            "(f32[4,4], s32[])",
            format_custom_call("cusolver_potrf_ffi", LOWER, extra=", operand_layout_constraints={f32[4,4]{1,0}}"),
            "column-major",
        ),
    ],
)
def test_a_custom_call_with_wrong_shapes_or_attributes_is_rejected(parameters, shape, operation, reason):
    with pytest.raises(InvalidModuleError, match=reason):
        compile_hlo(format_module(parameters, (shape, operation)))


def test_a_matrix_that_overflows_32_bit_indices_is_rejected():
    shape = "f32[50000,50000]"
    with pytest.raises(LimitError, match="32 bits"):
        compile_hlo(format_module([shape], (shape, "cholesky(a), lower=true")))


def test_an_unknown_call_target_is_rejected_by_name():
    with pytest.raises(UnsupportedError, match="lapack_sgelss_ffi"):
        compile_hlo(format_module([SQUARE], (SQUARE, format_custom_call("lapack_sgelss_ffi"))))


@pytest.fixture
def gpu():
    if REAL_GPU:
        pytest.skip("requires the simulator's counters and fault injection")
    simulator = sim.install()
    simulator.reset_counters()
    yield simulator
    simulator.recover()


def run_on_gpu(function, *arrays):
    run_executable(compile_hlo(lower_for_platform(function, arrays, "cuda"), "sim"), arrays, "sim")


def test_direct_solvers_share_one_graph_and_take_a_batch_in_one_call(gpu):
    def direct(a):
        return jnp.linalg.cholesky(a), jnp.linalg.inv(a), jnp.linalg.qr(a, mode="r"), jnp.fft.rfft(a)

    run_on_gpu(direct, random_positive_definite(20, 5, 5))
    assert (gpu.counters.graph_launches, gpu.counters.direct_launches) == (1, 0)
    assert gpu.counters.library_calls == 6  # the inverse is an LU and two solves


def test_iterative_solvers_are_never_captured(gpu):
    run_on_gpu(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)), random_positive_definite(20, 5, 5))
    assert gpu.counters.library_calls == 2
    assert not gpu.counters.calls["cuStreamBeginCapture"]


def test_an_oversized_library_workspace_is_allocated_until_unload(gpu, monkeypatch):
    a = random_positive_definite(5, 5)
    monkeypatch.setattr("tests.sim.libraries.cusolver.get_workspace_size", lambda call: 1 << 20)
    assert_matches_jax(jnp.linalg.cholesky, a, device="sim")
    assert gpu.counters.calls["cuMemAlloc"] == gpu.counters.calls["cuMemFree"] == 1


def test_a_library_that_fails_gives_a_typed_error(gpu):
    gpu.fail_call("cusolverDnSsyevd", 6)
    with pytest.raises(ExecutionError, match="cuSOLVER failed in ssyevd"):
        run_on_gpu(jnp.linalg.eigh, random_positive_definite(4, 4))
    gpu.fail_call("cufftXtMakePlanMany", 8)
    with pytest.raises(UnsupportedError, match="cuFFT refuses the RFFT"):
        run_on_gpu(jnp.fft.rfft, random_matrices(4, 4))
