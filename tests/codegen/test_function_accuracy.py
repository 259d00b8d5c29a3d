"""Every elementary function, real and complex, is as accurate as docs/architecture.md states.

The reference is extended precision. The ulp of a complex result is that of its larger part.
"""

import itertools
import math

import numpy as np
import pytest

from tests.support.run import run_module
from thunkd_proto.dtypes import BY_NAME

MAX_ULPS = 4
DOCUMENTED_EXCEPTIONS = {("tan", "c128"): 6, ("tanh", "c128"): 6}
SAMPLE_COUNT = 1500  # for each distribution

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is no wider than f64"),
]


def compute_log1p(z):
    """NumPy's complex log1p forms 1 + z, which loses a small z."""
    if not np.iscomplexobj(z):
        return np.log1p(z)
    near_zero = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2 + 1j * np.arctan2(z.imag, 1 + z.real)
    return np.where(abs(z) < 0.5, near_zero, np.log(1 + z))


def compute_logistic(z):
    if not np.iscomplexobj(z):
        return 1 / (1 + np.exp(-z))
    return np.where(abs(z.real) < 1, np.exp(z / 2) / (2 * np.cosh(z / 2)), 1 / (1 + np.exp(-z)))


def compute_exp2(z):
    """NaN, which is not compared, where extended precision cannot resolve a complex result's phase."""
    if not np.iscomplexobj(z):
        return np.exp2(z)
    return np.where(abs(z.imag) < 100, np.exp2(z.real) * np.exp(1j * z.imag * np.log(np.longdouble(2))), np.nan)


REFERENCES = {
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "exp2": compute_exp2,
    "log": np.log,
    "log-plus-one": compute_log1p,
    "log2": np.log2,
    "logistic": compute_logistic,
    "sqrt": np.sqrt,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "cbrt": lambda z: np.cbrt(abs(z)) * np.exp(1j * np.angle(z) / 3) if np.iscomplexobj(z) else np.cbrt(z),
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "sign": lambda z: z / abs(z),
    "abs": np.abs,
}


def sample_reals(rng, dtype):
    limits = np.finfo(dtype)
    signs = rng.choice([-1.0, 1.0], (3, SAMPLE_COUNT))
    distributions = [
        *(rng.uniform(-scale, scale, SAMPLE_COUNT) for scale in (0.5, 2, 25, 1.05 * math.log(limits.max))),
        signs[0] * 2 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, SAMPLE_COUNT),
        signs[1] * 2 ** rng.uniform(-30, 30, SAMPLE_COUNT),
        signs[2] * (1 + rng.uniform(-1, 1, SAMPLE_COUNT) * 2 ** rng.uniform(-limits.nmant, 0, SAMPLE_COUNT)),
    ]
    return np.concatenate(distributions).astype(dtype)


def sample_arguments(name, seed=0):
    rng, dtype = np.random.default_rng(seed), BY_NAME[name]
    real, imaginary = (sample_reals(rng, dtype.component.numpy) for _ in range(2))
    if not dtype.is_complex:
        return real
    # Parts of one scale, then parts of unrelated scales.
    parts = np.stack([np.tile(real, 2), np.concatenate([imaginary, rng.permutation(imaginary)])], axis=1)
    return parts.view(dtype.numpy).ravel()


def measure_ulps(opcode, name, arrays, compute_reference, device):
    """Returns the error at each argument whose exact result is finite in the result's type, and those arguments."""
    shape, result_name = f"[{arrays[0].size}]", BY_NAME[name].component if opcode == "abs" else name
    operands = ", ".join(f"{name}{shape} parameter({number})" for number in range(len(arrays)))
    (actual,) = run_module(f"ENTRY e {{ ROOT y = {result_name}{shape} {opcode}({operands}) }}", arrays, device)
    exact = compute_reference(*(array.astype(np.promote_types(array.dtype, np.longdouble)) for array in arrays))
    rounded = exact.astype(actual.dtype)
    is_finite = np.isfinite(rounded)
    if not BY_NAME[name].is_complex:
        np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    difference = np.maximum(abs(actual.real - exact.real), abs(actual.imag - exact.imag))
    errors = difference / np.spacing(np.maximum(abs(rounded.real), abs(rounded.imag)))
    return np.nan_to_num(errors[is_finite], nan=np.inf), np.stack(arrays, axis=1)[is_finite]


def assert_accurate(errors, arguments, max_ulps=MAX_ULPS):
    assert errors.size > SAMPLE_COUNT
    assert errors.max() <= max_ulps, f"{errors.max():.3g} ulp at {arguments[errors.argmax()]}"


@pytest.mark.parametrize("name", ["f32", "f64", "c64", "c128"])
@pytest.mark.parametrize("opcode", REFERENCES)
def test_unary_function(opcode, name, device):
    errors, arguments = measure_ulps(opcode, name, [sample_arguments(name)], REFERENCES[opcode], device)
    assert_accurate(errors, arguments, DOCUMENTED_EXCEPTIONS.get((opcode, name), MAX_ULPS))


@pytest.mark.parametrize(
    ("opcode", "name"),
    [*itertools.product(["divide"], ["c64", "c128"]), *itertools.product(["power", "atan2"], ["f32", "f64"])],
)
def test_binary_function(opcode, name, device):
    arrays = [sample_arguments(name, seed) for seed in range(2)]
    compute_reference = {"divide": np.divide, "power": np.power, "atan2": np.arctan2}[opcode]
    assert_accurate(*measure_ulps(opcode, name, arrays, compute_reference, device))


@pytest.mark.parametrize("name", ["c64", "c128"])
def test_complex_power_is_as_accurate_as_its_exponent_in_f64(name, device):
    base, exponent = (sample_arguments(name, seed) for seed in range(2))
    is_resolved = abs(exponent * np.log(base.astype(np.clongdouble))) < 2**24
    errors, arguments = measure_ulps("power", name, [base[is_resolved], exponent[is_resolved]], np.power, device)
    if name == "c128":
        errors /= 1 + abs(arguments[:, 1] * np.log(arguments[:, 0].astype(np.clongdouble)))
    assert_accurate(errors, arguments)


def test_erf(device):
    """The C library's erf is within one ulp."""
    x = sample_arguments("f64")
    errors, arguments = measure_ulps("erf", "f64", [x], np.vectorize(math.erf), device)
    assert_accurate(errors + 1, arguments)
