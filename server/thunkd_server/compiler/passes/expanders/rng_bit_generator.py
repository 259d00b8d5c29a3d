"""The Threefry and Philox generators (Salmon et al., 2011), laid out so that every bit equals XLA's."""

import math
from collections.abc import Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.elementwise_expander import multiply_wide
from thunkd_server.compiler.passes.op_builder import HloOp, full, get_unsigned_type, iota, pack_tuple, stack, where
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import replace_dim

RULES = RuleSet()

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def threefry(key: Sequence[HloOp], counter: Sequence[HloOp]) -> list[HloOp]:
    """Threefry-2x32 with 20 rounds, on pairs of u32."""
    keys = [key[0], key[1], key[0] ^ key[1] ^ _THREEFRY_PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return [a, b]


def _philox(key: Sequence[HloOp], counter: Sequence[HloOp]) -> list[HloOp]:
    """Philox-4x32 with 10 rounds."""
    a, b, c, d = counter
    multiplier_a, multiplier_c = (full(multiplier, DType.U32) for multiplier in _PHILOX_MULTIPLIERS)
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = multiply_wide(a, multiplier_a), multiply_wide(c, multiplier_c)
        a, b, c, d = c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return [a, b, c, d]


def split_words(x: HloOp) -> list[HloOp]:
    return [x.astype(DType.U32), (x >> 32).astype(DType.U32)]


def join_words(low: HloOp, high: HloOp) -> HloOp:
    return low.astype(DType.U64) | (high.astype(DType.U64) << 32)


def _interleave_arrays(arrays: Sequence[HloOp], dim: int, length: int) -> HloOp:
    """Interleaves `arrays` along `dim`, and returns the first `length` elements."""
    dims = arrays[0].dims
    return stack(arrays, dim + 1).reshape(replace_dim(dims, dim, dims[dim] * len(arrays))).slice_dim(dim, 0, length)


def generate_threefry_bits(key: HloOp, counter: HloOp, dims: tuple[int, ...], is_64_bit: bool) -> tuple[HloOp, HloOp]:
    """Returns random bits (u64 if `is_64_bit`, otherwise u32) and the next counter."""

    def generate_blocks(block_dims: tuple[int, ...]) -> tuple[list[HloOp], HloOp]:
        block_count = math.prod(block_dims)
        counters = (iota(DType.U64, [block_count], 0) + counter).reshape(block_dims)
        return threefry(split_words(key), split_words(counters)), counter + block_count

    if is_64_bit or not dims:
        words, next_counter = generate_blocks(dims)
        return join_words(*words) if is_64_bit else words[0], next_counter
    # Each block fills two adjacent elements along the first even dimension, or else along the longest.
    dim = next((dim for dim, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    words, next_counter = generate_blocks(replace_dim(dims, dim, (dims[dim] + 1) // 2))
    return _interleave_arrays(words, dim, dims[dim]), next_counter


def _generate_philox_bits(key: HloOp, low: HloOp, high: HloOp, size: int, is_64_bit: bool) -> tuple[HloOp, list[HloOp]]:
    def advance_counter(increment: HloOp) -> list[HloOp]:
        total = increment + low
        return [total, where(total < low, high + 1, high)]

    block_count = -(-size // (2 if is_64_bit else 4))
    counters = advance_counter(iota(DType.U64, [block_count], 0))
    words = _philox(split_words(key), [*split_words(counters[0]), *split_words(counters[1])])
    arrays = [join_words(*words[:2]), join_words(*words[2:])] if is_64_bit else words
    return _interleave_arrays(arrays, 0, size), advance_counter(full(block_count, DType.U64))


@RULES.register("rng-bit-generator")
def expand_rng_bit_generator(instruction: Instruction) -> Instruction | None:
    state, shape = HloOp(instruction.operands[0]), instruction.shape.elements[1]
    key, low, *rest = (state.take(0, index) for index in range(state.dims[0]))
    is_64_bit = shape.dtype.bits == 64
    if instruction.attrs["algorithm"] == "rng_three_fry":
        bits, low = generate_threefry_bits(key, low, shape.dims, is_64_bit)
        counter = [low, *rest]
    else:  # with only two words of state, the key also serves as the counter's high word
        bits, counter = _generate_philox_bits(key, low, rest[0] if rest else key, shape.size, is_64_bit)
    values = bits.reshape(shape.dims).astype(get_unsigned_type(shape.dtype.bits)).bitcast(shape.dtype)
    return pack_tuple([stack([key, *counter][: state.dims[0]], 0), values]).instruction
