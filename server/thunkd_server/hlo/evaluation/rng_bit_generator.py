"""Random number generation. Threefry and Philox follow Salmon et al. (2011), with XLA's output layout."""

import math

import numpy as np

from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.evaluation.values import EvaluationRule, convert, widen_array
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import replace_dim

Array = np.ndarray

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _split_u64(words: Array) -> tuple[Array, Array]:
    return words.astype(np.uint32), (words >> 32).astype(np.uint32)


def threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> list[Array]:
    keys = (key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = (x1 << rotation | x1 >> (32 - rotation)) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + group
    return [x0, x1]


def _generate_threefry_bits(state: Array, dims: Dims, is_64_bit: bool) -> tuple[Array, Array]:
    """A counter makes one 64-bit element, or two narrower ones that are neighbours along one dimension."""
    dims = dims or (1,)
    axis = next((axis for axis, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    counter_dims = dims if is_64_bit else replace_dim(dims, axis, (dims[axis] + 1) // 2)
    count = math.prod(counter_dims)
    counters = state[1] + np.arange(count, dtype=np.uint64).reshape(counter_dims)
    words = threefry(*_split_u64(state[0]), *_split_u64(counters))
    if is_64_bit:
        bits = np.stack(words, -1).view(np.uint64)
    else:
        paired = np.stack(words, axis + 1).reshape(replace_dim(dims, axis, 2 * counter_dims[axis]))
        bits = paired.take(range(dims[axis]), axis)
    new_state = state.copy()
    new_state[1] += count
    return new_state, bits


def _generate_philox_bits(state: Array, dims: Dims, is_64_bit: bool) -> tuple[Array, Array]:
    """A 128-bit counter makes four words. A state of two elements uses the key as the counter's upper half."""
    size = math.prod(dims)
    count = -(-size // (2 if is_64_bit else 4))
    low = state[1] + np.arange(count + 1, dtype=np.uint64)
    high = state[2 % len(state)] + (low < state[1])
    key0, key1 = _split_u64(state[0])
    x0, x1, x2, x3 = *_split_u64(low), *_split_u64(high)
    for _ in range(10):
        low0, high0 = _split_u64(x0.astype(np.uint64) * _PHILOX_MULTIPLIERS[0])
        low2, high2 = _split_u64(x2.astype(np.uint64) * _PHILOX_MULTIPLIERS[1])
        x0, x1, x2, x3 = high2 ^ x1 ^ key0, low2, high0 ^ x3 ^ key1, low0
        key0, key1 = key0 + _PHILOX_KEY_STEPS[0], key1 + _PHILOX_KEY_STEPS[1]
    bits = np.stack([x0, x1, x2, x3], -1).ravel().view(np.uint64 if is_64_bit else np.uint32)
    return np.array([state[0], low[-1], high[-1]])[: len(state)], bits[:size]


def _evaluate_rng_bit_generator(instruction: Instruction, state: Array) -> list[Array]:
    shape = instruction.shape.elements[1]
    generate = _generate_threefry_bits if instruction.attrs["algorithm"] == "rng_three_fry" else _generate_philox_bits
    new_state, bits = generate(state, shape.dims, shape.dtype.bits == 64)
    return [new_state, bits.astype(f"u{shape.dtype.itemsize}").view(shape.dtype.numpy).reshape(shape.dims)]


def _evaluate_rng(instruction: Instruction, first: Array, second: Array) -> Array:
    """HLO specifies only the distribution, not the values."""
    shape, generator = instruction.shape, np.random.default_rng(0)
    if instruction.attrs["distribution"] == "rng_normal":
        return convert(widen_array(first) + widen_array(second) * generator.standard_normal(shape.dims), shape.dtype)
    if shape.dtype.is_float:
        values = convert(
            widen_array(first) + (widen_array(second) - widen_array(first)) * generator.random(shape.dims), shape.dtype
        )
        return np.where(values < second, values, first)  # rounding must not reach the upper bound
    offsets = generator.integers(max(int(second) - int(first), 1), size=shape.dims, dtype=np.uint64)
    return convert(widen_array(first).astype(np.uint64) + offsets, shape.dtype)


RULES: dict[str, EvaluationRule] = {"rng-bit-generator": _evaluate_rng_bit_generator, "rng": _evaluate_rng}
