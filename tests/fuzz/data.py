"""Types, sizes and input data that exercise the emitters' edge cases."""

import math

import ml_dtypes
import numpy as np

from thunkd_proto.dtypes import DType

ALL_TYPES = [dtype for dtype in DType if dtype.bits]
INDEX_TYPES = [DType.S32] * 6 + [DType.S8, DType.U8, DType.S16, DType.U16, DType.U32, DType.S64, DType.U64]
MAX_SMALL_VALUE = 3
"""The largest magnitude in data that is meant for sums and products."""

_SIZE_WEIGHTS = {
    24: 22,
    400: 30,
    3000: 26,
    12_000: 13,
    50_000: 6,
    300_000: 2.8,
    4_500_000: 0.2,
}  # element count -> sampling weight


def random_type(random):
    return random.choice([DType.F32, DType.F32, DType.S32]) if random.random() < 0.45 else random.choice(ALL_TYPES)


def random_size(random, max_size):
    sizes = [size for size in _SIZE_WEIGHTS if size <= max_size]
    return random.choices(sizes, [_SIZE_WEIGHTS[size] for size in sizes])[0]


def random_extent(random, low, high):
    """Returns a size up to `high`: often a power of two, a multiple of one, or one more or less than those."""
    extent = round(math.exp(random.uniform(math.log(low), math.log(high))))
    if random.random() < 0.7:
        unit = 1 << max(0, extent.bit_length() - random.choice([1, 1, 2, 3]))
        extent = extent // unit * unit + random.choice([0, 0, 0, 1, -1])
    return min(max(extent, 1), high)


def random_dims(random, size):
    """Dimensions whose product is not far below `size`."""
    dims = []
    for _ in range(random.choice([0, 1, 1, 1, 1, 2, 2, 3])):
        remaining_size = size // math.prod(dims)
        dims.append(random_extent(random, 1, max(1, round(remaining_size**0.6))))
    remaining_size = size // math.prod(dims)
    dims.append(random_extent(random, max(1, remaining_size // 4), remaining_size))
    random.shuffle(dims)
    return tuple(dims)


def get_max_exact_integer(dtype):
    """Every integer up to the result is exactly representable in `dtype`."""
    return 2 ** (ml_dtypes.finfo(dtype.numpy).nmant + 1)


def make_edge_values(dtype):
    if dtype is DType.PRED:
        return np.array([False, True])
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        low, high = int(limits.min), int(limits.max)
        values = [0, 1, 2, low, low + 1, high, high - 1, high // 2 + 1, dtype.bits, dtype.bits - 1, -1, -2]
        values += [2**32 + 1, 2**24 + 2**16 + 1, -(2**24 + 2**16 + 1), 2**60 + 2**52 + 1]  # exposes double rounding
        return np.array([value % 2**64 for value in values], np.uint64).astype(dtype.numpy)
    limits = ml_dtypes.finfo(dtype.numpy)
    values = [0, 1, 0.5, 2.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 2**31, 2**63, 255.5]
    magnitudes = np.array([float(value) for value in values])
    with np.errstate(over="ignore"):
        return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy)


def make_small_integer_array(generator, dtype, dims, with_specials=False):
    """Returns integer values up to MAX_SMALL_VALUE in magnitude.

    `with_specials` adds -0, infinities and NaN, which also keep a sum independent of its order.
    """
    if dtype.is_complex:
        real, imaginary = generator.integers(-MAX_SMALL_VALUE, MAX_SMALL_VALUE + 1, (2, *dims))
        return np.asarray(real + 1j * imaginary, dtype.numpy)
    if dtype is DType.PRED:
        return np.asarray(generator.random(dims) < generator.choice([0.5, 0.5, 0.02, 0.98]))
    values = np.asarray(
        generator.integers(0 if dtype.is_unsigned else -MAX_SMALL_VALUE, MAX_SMALL_VALUE + 1, dims), np.float32
    )
    if with_specials and dtype.is_float:
        values[(values == 0) & (generator.random(dims) < 0.7)] = -0.0
        specials = generator.choice([np.nan, np.inf, -np.inf, -0.0], 3)
        values.flat[generator.integers(0, values.size, 3)] = specials
    return values.astype(dtype.numpy)


def make_full_range_array(generator, dtype, dims):
    """Returns values from the full range of `dtype`, including its edge values."""
    if dtype.is_complex:
        return make_full_range_array(generator, dtype.component, (*dims, 2)).view(dtype.numpy).reshape(dims)
    if dtype.is_float:
        values = np.asarray(generator.standard_normal(dims) * generator.choice([1, 30])).astype(dtype.numpy)
    else:
        values = np.asarray(generator.integers(0, 2**64, dims, np.uint64)).astype(dtype.numpy)
    edges = make_edge_values(dtype)
    is_edge_value = generator.random(dims) < generator.choice([0, 0.02, 0.4])
    return np.where(is_edge_value, edges[generator.integers(0, len(edges), dims)], values)
