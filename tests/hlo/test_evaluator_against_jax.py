"""The evaluator is the reference for everything else, so it is checked against XLA, an operation at a time."""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from tests.hlo.modules import lower_to_proto
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.loader import load_module

INTEGERS = [np.int8, np.uint8, np.int32, np.uint64, np.int64, ml_dtypes.int4, ml_dtypes.uint4]
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.fixture(autouse=True)
def _64_bit_types():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def assert_matches_jax(function, *arguments, tolerance=0.0, platform="cpu"):
    actual = evaluate_module(load_module(lower_to_proto(function, *arguments, platform=platform)), arguments)
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*arguments))]
    for index, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        assert (actual_array.dtype, actual_array.shape) == (expected_array.dtype, expected_array.shape)
        if not jnp.issubdtype(expected_array.dtype, jnp.inexact):
            np.testing.assert_array_equal(actual_array, expected_array, err_msg=f"output {index}")
            continue
        actual_array, expected_array = actual_array.astype(np.complex128), expected_array.astype(np.complex128)
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=tolerance, atol=tolerance, err_msg=f"output {index}"
        )
        zeros = (expected_array == 0) & (tolerance == 0)
        np.testing.assert_array_equal(
            np.signbit(actual_array.real[zeros]), np.signbit(expected_array.real[zeros]), f"output {index}"
        )


def make_edge_values(dtype):
    """Subnormals are left out, since XLA's CPU backend flushes them."""
    if dtype in INTEGERS:
        info = ml_dtypes.iinfo(dtype)
        values = [info.min, info.max, 0, 1, 2, 3, info.bits - 1, info.bits, -1, -2, -7]
        return np.array([value for value in values if info.min <= value <= info.max], dtype)
    return np.array([0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, 7, -100, 300, np.inf, -np.inf, np.nan]).astype(
        dtype
    )


def make_edge_value_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(make_edge_values(dtype), make_edge_values(dtype))]


def make_integer_valued_array(*dims, dtype=np.float32):
    """Returns small integer values, so that every summation order is exact."""
    return np.random.default_rng(sum(dims)).integers(-4, 5, dims).astype(dtype)


def random_normal(*dims, dtype=np.float32):
    real, imaginary = np.random.default_rng(sum(dims)).standard_normal((2, *dims))
    return (real + 1j * imaginary if np.issubdtype(dtype, np.complexfloating) else real).astype(dtype)


def apply_all(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.lt, lax.ge, lax.bitwise_and, lax.bitwise_xor]
    unary = [lax.neg, lax.bitwise_not, lax.sign]
    if ml_dtypes.iinfo(dtype).bits > 4:  # XLA computes the others in 8 bits
        binary += [lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        unary += [lax.clz, lax.population_count]
    assert_matches_jax(lambda a, b: apply_all(*binary)(a, b) + apply_all(*unary)(a), *make_edge_value_pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_arithmetic(dtype):
    binary = apply_all(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.eq, lax.ne, lax.le)
    unary = apply_all(lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, lax.sqrt)
    assert_matches_jax(
        lambda a, b: [binary(a, b), unary(a), lax.clamp(a, b, jnp.ones_like(a))], *make_edge_value_pairs(dtype)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14), (np.float16, 1e-3)])
def test_float_functions(dtype, tolerance):
    unary = apply_all(
        lax.exp, lax.expm1, lax.log, lax.log1p, lax.rsqrt, lax.cbrt, lax.sin, lax.cos, lax.tan, lax.tanh, lax.erf
    )
    assert_matches_jax(
        lambda a, b: [unary(a), lax.pow(a, b), lax.atan2(a, b)], *make_edge_value_pairs(dtype), tolerance=tolerance
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex64, 1e-5), (np.complex128, 1e-13)])
def test_complex_functions(dtype, tolerance):
    unary = apply_all(lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.sin, lax.tanh, lax.abs, lax.sign)
    binary = apply_all(lax.mul, lax.div, lax.pow, lax.eq, lax.atan2, lax.max)
    assert_matches_jax(lambda a, b: [unary(a), binary(a, b)], *random_normal(2, 40, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_convert(dtype):
    assert_matches_jax(
        lambda x: [lax.convert_element_type(x, target) for target in [*INTEGERS, *FLOATS, bool]],
        make_edge_values(dtype),
    )


def test_bitcast_convert():
    targets = [np.float32, np.uint8, np.int16, ml_dtypes.uint4, np.uint64]
    bits = np.random.default_rng(0).integers(2**23, 2**30, (3, 2)).astype(np.uint32)
    assert_matches_jax(lambda x: [lax.bitcast_convert_type(x, target) for target in targets], bits)
    assert_matches_jax(
        lambda x: lax.bitcast_convert_type(x, np.uint16), make_integer_valued_array(3, 4, dtype=ml_dtypes.int4)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_reduce_precision(dtype):
    values = np.concatenate(
        [make_edge_values(dtype), (random_normal(60) * 4.0 ** make_integer_valued_array(60)).astype(dtype)]
    )
    assert_matches_jax(
        lambda x: [lax.reduce_precision(x, *bits) for bits in [(5, 2), (3, 0), (2, 30), (1, 1), (11, 52)]], values
    )


def test_data_movement():
    def move(x, start):
        return [
            lax.pad(x, np.float32(9), [(-1, 2, 1), (1, -2, 0), (-3, -1, 2)]),
            lax.slice(x, (0, 1, 0), (3, 4, 5), (2, 1, 3)),
            lax.rev(x, (0, 2)).transpose(2, 0, 1).reshape(5, 12),
            lax.broadcast_in_dim(x[0], (4, 2, 5), (0, 2)),
            lax.dynamic_slice(x, (start, 1, start), (2, 2, 2)),
            lax.dynamic_update_slice(x, -x[:2, :1], (start, start, start)),
            jnp.concatenate([x, lax.broadcasted_iota(np.float32, x.shape, 1)], 1),
        ]

    assert_matches_jax(move, make_integer_valued_array(3, 4, 5), np.int64(77))


def test_gather_and_scatter():
    def index(x, rows, columns):
        windows = jax.vmap(lambda row, column: lax.dynamic_slice(x, (row, column, 0), (2, 1, 3)))(rows, columns)
        batched = jax.vmap(lambda plane, indexer: (plane[indexer], plane.at[indexer].add(plane[0])), (1, 0))(
            x, columns.reshape(4, 2)
        )
        gathered = x.at[rows, :, columns].get(mode="clip")
        indexer = x.at[rows, :, columns]
        return [
            windows,
            batched,
            gathered,
            indexer.add(gathered),
            indexer.subtract(gathered),
            indexer.max(-gathered),
            indexer.multiply(gathered),
        ]

    assert_matches_jax(
        index,
        make_integer_valued_array(3, 4, 5),
        np.array([0, 2, 2, 2, 9, -1, 1, -7]),
        np.array([1, 3, 3, 3, 0, 4, 5, 1]),
    )


def test_reductions():
    def reduce(x):
        return [x.sum((0, 2)), x.max(1), x.argmax(2), x.argmin(), (x > 0).all(0), x[:0].prod(0), jnp.cumsum(x, 1)]

    assert_matches_jax(reduce, make_integer_valued_array(3, 7, 5) + np.float32(0.5))


WINDOWS = [
    ((2, 3), (1, 2), ((0, 0), (0, 0)), (1, 1), (1, 1)),
    ((3, 2), (2, 1), ((2, 1), (-1, 3)), (2, 1), (1, 3)),
    ((4, 5), (3, 1), ((5, 5), (1, 0)), (2, 3), (4, 2)),
    ((7, 1), (1, 4), ((6, 0), (0, 0)), (1, 2), (1, 1)),
]


@pytest.mark.parametrize("window", WINDOWS)
def test_reduce_window(window):
    def pool(x):
        return [lax.reduce_window(x, np.int32(init), op, *window) for init, op in [(0, lax.add), (-(2**31), lax.max)]]

    assert_matches_jax(pool, make_integer_valued_array(7, 9, dtype=np.int32))


def test_select_and_scatter():
    def pooled(x):
        return (lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 1), "SAME") ** 2).sum()

    assert_matches_jax(jax.grad(pooled), np.abs(make_integer_valued_array(7, 6)) + 1)


def test_sorting():
    def order(x, y):
        return [jnp.argsort(x, axis=0), lax.sort((y, x), num_keys=2), lax.top_k(y, 5), lax.top_k(x, 9)]

    assert_matches_jax(
        order, np.resize(make_edge_values(np.float32), (3, 23)), make_integer_valued_array(3, 23, dtype=np.int8)
    )


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.complex64])
def test_dot(dtype):
    def compute_dots(a, b):
        return [jnp.einsum("bik,kjb->bij", a, b), jnp.einsum("bik,kjb->ij", a, b), a[..., :0] @ b[:0, :, 0]]

    assert_matches_jax(
        compute_dots,
        make_integer_valued_array(2, 3, 4, dtype=dtype),
        make_integer_valued_array(4, 5, 2, dtype=dtype),
        tolerance=1e-9,
    )


@pytest.mark.parametrize(("groups", "window"), list(zip([(1, 1), (2, 1), (1, 2), (4, 1)], WINDOWS, strict=True)))
def test_convolution(groups, window):
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, *window[1:], ("NHCW", "HOWI", "CWNH"), *groups)

    height, width = window[0]
    assert_matches_jax(
        convolve,
        make_integer_valued_array(2, 7, 4, 9),
        make_integer_valued_array(height, 8, width, 4 // groups[0]),
        tolerance=1e-9,
    )


def test_fft():
    def transforms(x):
        return [jnp.fft.fftn(x), jnp.fft.ifft(x), jnp.fft.rfft2(x.real), jnp.fft.irfft2(x), jnp.fft.irfft(x, 9)]

    assert_matches_jax(transforms, random_normal(3, 4, 5, dtype=np.complex64), tolerance=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_triangular_solve(platform):
    def solve(a, b):
        names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
        settings = list(itertools.product([False, True], repeat=5))[::3]
        return [lax.linalg.triangular_solve(a, b, **dict(zip(names, flags, strict=True))) for flags in settings]

    assert_matches_jax(solve, *random_normal(2, 2, 3, 3, dtype=np.complex128), tolerance=1e-9, platform=platform)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_solvers(dtype, platform):
    def factor(a):
        positive = a @ a.conj().mT
        values, vectors = jnp.linalg.eigh(positive)
        results = [jnp.linalg.cholesky(positive), lax.linalg.lu(a), jnp.linalg.qr(a.mT), values, jnp.abs(vectors)]
        for matrix, algorithm in itertools.product([a, a.mT], [None, lax.linalg.SvdAlgorithm.QR]):
            u, s, vh = lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)
            results += [s, u @ vh]
        return [results, jnp.linalg.svd(a, compute_uv=False)]

    assert_matches_jax(factor, random_normal(2, 3, 4, dtype=dtype), tolerance=1e-4, platform=platform)


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_random_bits(algorithm):
    def draw(key):
        kinds = [((), np.uint32), ((3, 5), np.uint32), ((3, 4, 2), np.uint8), ((5,), np.uint64), ((7, 3), np.uint16)]
        return [lax.rng_bit_generator(key, dims, dtype, algorithm) for dims, dtype in kinds]

    assert_matches_jax(draw, np.array([0x0123456789ABCDEF, 2**64 - 3], np.uint64))


def test_what_newer_releases_of_jax_lower_to_opcodes_of_their_own():
    def newer(x, experts, sizes):
        return [
            jnp.cumsum(x, 1),
            lax.cumsum(x, 0, reverse=True),
            jnp.exp2(x),
            jnp.log2(x),
            lax.ragged_dot(x, experts, sizes),
        ]

    assert_matches_jax(
        newer,
        make_integer_valued_array(6, 3),
        make_integer_valued_array(2, 3, 4),
        np.int32([1, 4]),
        tolerance=1e-6,
        platform="cuda",
    )


def test_control_flow():
    def steps(x, branch):
        total, history = lax.scan(lambda carry, row: (carry + row, carry), x[0], x)
        return history, lax.switch(branch, [lax.neg, lax.abs], total), lax.cond(branch > 0, lax.sign, lax.neg, x)

    assert_matches_jax(steps, make_integer_valued_array(5, 3), np.int32(7))
