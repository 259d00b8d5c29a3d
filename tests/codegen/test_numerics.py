"""The accuracy that docs/architecture.md states, and exact conversions, on both targets."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from tests.support.run import assert_matches_evaluator, parse_hlo, run_module
from thunkd_proto.dtypes import BY_NAME
from thunkd_server.hlo.evaluator import evaluate_module

SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 1e-45, -1e-40, 88.72, 88.73, -103.9, 65536.1, 3.4e38]
FUNCTIONS = {
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "log": np.log,
    "log-plus-one": np.log1p,
    "tanh": np.tanh,
    "erf": scipy.special.erf,
    "logistic": scipy.special.expit,
    "sine": np.sin,
    "cosine": np.cos,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run_unary_op(opcode, array, source_type, result_type, device):
    hlo = f"ENTRY e {{ x = {source_type}[{array.size}] parameter(0) ROOT y = {result_type}[{array.size}] {opcode}(x) }}"
    return run_module(hlo, [array], device)[0]


def assert_within_ulps(actual, exact, max_ulps):
    rounded = exact.astype(actual.dtype)
    is_finite_nonzero = np.isfinite(rounded) & (exact != 0)
    np.testing.assert_array_equal(actual[~is_finite_nonzero], rounded[~is_finite_nonzero])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(actual[is_finite_nonzero] - exact[is_finite_nonzero]) / np.spacing(
        np.abs(rounded[is_finite_nonzero])
    )
    assert errors.max() <= max_ulps


@pytest.mark.parametrize("opcode", FUNCTIONS)
def test_f32_functions_are_within_four_ulps(opcode, device):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    x = np.concatenate([any_bits, *(rng.uniform(-s, s, 10000) for s in (1, 5, 110, 7e4)), SPECIAL_VALUES]).astype(
        np.float32
    )
    assert_within_ulps(run_unary_op(opcode, x, "f32", "f32", device), FUNCTIONS[opcode](x.astype(np.float64)), 4)


@pytest.mark.parametrize("opcode", ["exponential", "log", "tanh", "sine", "cosine"])
def test_f64_functions_are_within_four_ulps(opcode, device):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**64, 4000, np.uint64).view(np.float64)
    x = np.concatenate(
        [any_bits, *(rng.uniform(-s, s, 3000) for s in (1, 25, 750, 2e6)), np.arange(999) * np.pi, SPECIAL_VALUES]
    )
    assert_within_ulps(run_unary_op(opcode, x, "f64", "f64", device), FUNCTIONS[opcode](x.astype(np.longdouble)), 4)


@pytest.mark.parametrize(
    ("opcode", "function", "name"),
    [("power", np.power, "f32"), *(("atan2", np.arctan2, name) for name in ("f32", "f64"))],
)
def test_functions_of_two_operands_are_within_four_ulps(opcode, function, name, device):
    values = np.concatenate([np.random.default_rng(0).standard_normal(150) * 9, [2, -3, 3e-45], SPECIAL_VALUES])
    x, y = (grid.ravel().astype(BY_NAME[name].numpy) for grid in np.meshgrid(values, values))
    shape = f"{name}[{x.size}]"
    hlo = f"ENTRY e {{ x = {shape} parameter(0) y = {shape} parameter(1) ROOT z = {shape} {opcode}(x, y) }}"
    assert_within_ulps(run_module(hlo, [x, y], device)[0], function(x.astype(np.longdouble), y), 4)


def test_f64_log1p_is_within_two_ulps(device):
    x = np.concatenate(
        [np.linspace(-1, 3, 20001), np.geomspace(1e-20, 1e20, 999), -np.geomspace(1e-20, 1, 999), SPECIAL_VALUES]
    )
    assert_within_ulps(run_unary_op("log-plus-one", x, "f64", "f64", device), np.log1p(x.astype(np.longdouble)), 2)


@pytest.mark.parametrize("target", ["cpu_lgamma_ffi", "cu_digamma_ffi"])
def test_gamma_functions_are_as_accurate_as_stated(target, device):
    rng = np.random.default_rng(0)
    near_roots = [root + rng.uniform(-1e-4, 1e-4, 99) for root in (1, 1.46163214, 2)]
    samples = [*(rng.uniform(-s, s, 2000) for s in (1, 12, 1e4)), 10 ** rng.uniform(-36, 36, 999)]
    for name in ("f32", "f64"):
        x = np.concatenate([*near_roots, *samples, np.arange(-20, 20, 0.5), SPECIAL_VALUES]).astype(BY_NAME[name].numpy)
        shape = f"{name}[{x.size}]"
        hlo = f'ENTRY e {{ x = {shape} parameter(0) ROOT y = {shape} custom-call(x), custom_call_target="{target}" }}'
        (actual,), (exact,) = run_module(hlo, [x], device), evaluate_module(parse_hlo(hlo), [x])
        if name == "f32":
            assert_within_ulps(actual, exact.astype(np.float64), 1)
        else:
            np.testing.assert_allclose(actual, exact, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("name", ["bf16", "f16", "f8e4m3fn", "f8e5m2"])
def test_narrow_floats_convert_exactly(name, device):
    dtype = BY_NAME[name]
    all_values = np.arange(2**dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.numpy)
    wide = all_values.astype(np.float32)
    np.testing.assert_array_equal(run_unary_op("convert", all_values, name, "f32", device), wide)
    ordered = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), SPECIAL_VALUES]).astype(
        np.float32
    )
    actual = run_unary_op("convert", x, "f32", name, device)
    np.testing.assert_array_equal(actual.astype(np.float32), x.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize("name", ["s4", "s8", "u8", "s16", "s32", "u32"])
@pytest.mark.parametrize("opcode", ["divide", "remainder"])
def test_integer_division_is_exact(opcode, name, device):
    limits, rng = ml_dtypes.iinfo(BY_NAME[name].numpy), np.random.default_rng(0)
    edge_values = [limits.min, limits.min + 1, -1, 0, 1, 2, 3, limits.max // 3, limits.max - 1, limits.max]
    values = np.concatenate([edge_values, rng.integers(limits.min, limits.max, 60) >> rng.integers(0, limits.bits, 60)])
    arrays = [grid.ravel().astype(BY_NAME[name].numpy) for grid in np.meshgrid(values, values)]
    shape = f"{name}[{arrays[0].size}]"
    hlo = f"ENTRY e {{ x = {shape} parameter(0) y = {shape} parameter(1) ROOT z = {shape} {opcode}(x, y) }}"
    assert_matches_evaluator(hlo, arrays, device)


def test_f64_rounds_once_to_a_narrow_float(device):
    just_above_a_tie = np.array([1 + 2.0**-8 + 2.0**-40])
    assert run_unary_op("convert", just_above_a_tie, "f64", "bf16", device)[0] == 1 + 2.0**-7


@pytest.mark.parametrize("name", ["s4", "u4", "s8", "u16", "s32", "u32", "s64", "u64"])
def test_floats_saturate_to_integers(name, device):
    limits = ml_dtypes.iinfo(BY_NAME[name].numpy)
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -0.9], np.float32)
    expected = [0, limits.max, limits.min, limits.max, limits.min, 2, 0]
    assert [int(value) for value in run_unary_op("convert", x, "f32", name, device)] == expected
