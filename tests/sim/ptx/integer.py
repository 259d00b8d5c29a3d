"""Integer arithmetic, logic, bit fields and moves."""

import numpy as np

from tests.sim.ptx.instruction import (
    PureOperation,
    get_builder,
    make_bit_move_rule,
    make_packed,
    make_uniform,
    opcode,
    split_operand,
)
from tests.sim.ptx.types import BITS, DTYPES, INTEGER, PRED, S32, S64, SIGNED, U32, U64, UNSIGNED, get_mask_dtype

CARRY = "%carry"


def _get_wide_dtype(dtype):
    return (SIGNED if dtype.kind == "i" else UNSIGNED)[2 * dtype.itemsize]


def _get_signless_dtype(type_name):
    """One type for operations that do not depend on the sign, which saves reinterpreting."""
    return get_mask_dtype(DTYPES[type_name])


def _multiply_high(a, b):
    if a.itemsize < 8:
        return (np.multiply(a, b, dtype=_get_wide_dtype(a.dtype)) >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(U64), b.view(U64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + ((x_low * y_high + (middle & 0xFFFFFFFF)) >> 32)
    if a.dtype.kind == "u":
        return high
    return high.view(S64) - ((a >> 63) & b) - ((b >> 63) & a)


def _divide(a, b):
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _remainder(a, b):
    return np.where(b == 0, ~b, np.fmod(a, b))


@opcode("add sub", rf"\.({INTEGER})")
def _decode_add_sub(mnemonic, type_name):
    return make_uniform(np.add if mnemonic == "add" else np.subtract, _get_signless_dtype(type_name), 2)


@opcode("min max div rem", rf"\.({INTEGER})")
def _decode_signed_binary(mnemonic, type_name):
    compute = {"min": np.minimum, "max": np.maximum, "div": _divide, "rem": _remainder}[mnemonic]
    return make_uniform(compute, DTYPES[type_name], 2)


@opcode("min max", r"\.relu\.(s32|s16(?=x2))(x2)?")
def _decode_min_max_relu(mnemonic, type_name, packed):
    plain = get_builder(f"{mnemonic}.{type_name}")
    formula = make_uniform(lambda a, b: np.maximum(plain.compute(a, b), 0), DTYPES[type_name], 2)
    return make_packed(formula) if packed else formula


@opcode("add min max", r"\.([su]16)x2")
def _decode_packed_binary(mnemonic, type_name):
    return make_packed(get_builder(f"{mnemonic}.{type_name}"))


@opcode("neg abs", r"\.(s16|s32|s64)")
def _decode_neg_abs(mnemonic, type_name):
    return make_uniform(np.negative if mnemonic == "neg" else np.abs, DTYPES[type_name], 1)


@opcode("mul mad", rf"\.(lo|hi|wide)\.({INTEGER})")
def _decode_mul_mad(mnemonic, mode, type_name):
    dtype = result = DTYPES[type_name]
    if mode == "lo":
        dtype = result = _get_signless_dtype(type_name)
        product = np.multiply
    elif mode == "hi":
        product = _multiply_high
    else:
        result = _get_wide_dtype(dtype)

        def product(a, b):
            return a.astype(result) * b.astype(result)

    if mnemonic == "mul":
        return PureOperation(product, (result,), (dtype, dtype))
    return PureOperation(lambda a, b, c: product(a, b) + c, (result,), (dtype, dtype, result))


@opcode("mul24", r"\.lo\.([su]32)")
def _decode_mul24(_, type_name):
    return make_uniform(lambda a, b: (a << 8 >> 8) * (b << 8 >> 8), DTYPES[type_name], 2)


@opcode("sad", rf"\.({INTEGER})")
def _decode_sad(_, type_name):
    return make_uniform(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, DTYPES[type_name], 3)


@opcode("dp4a", r"\.([su])32\.([su])32")
def _decode_dp4a(_, *signs):
    def dot(a, b, c):
        a, b = (np.ascontiguousarray(x).view(DTYPES[f"{sign}8"]) for x, sign in zip((a, b), signs, strict=True))
        return (a.reshape(-1, 4).astype(S32) * b.reshape(-1, 4)).sum(axis=1, dtype=S32) + c

    return make_uniform(dot, S32, 3)


@opcode("add sub addc subc mad madc", r"(?:\.(lo|hi))?(\.cc)?\.([su](?:32|64))")
def _decode_with_carry(mnemonic, mode, sets_carry, type_name):
    dtype = DTYPES[type_name]
    unsigned = UNSIGNED[dtype.itemsize]
    takes_carry = mnemonic.endswith("c")

    def compute(*operands):
        *operands, carry = operands
        if mode:
            operands = [(np.multiply if mode == "lo" else _multiply_high)(*operands[:2]), operands[2]]
        a, b = (operand.view(unsigned) for operand in operands)
        if mnemonic.startswith("sub"):
            total, overflow = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            total = a + b + carry
            overflow = (total < a) | ((total == a) & carry)
        return (total, overflow) if sets_carry else total

    formula = PureOperation(compute, (dtype, PRED) if sets_carry else (dtype,), (dtype,) * (3 if mode else 2) + (PRED,))
    carry_out, carry_in = [CARRY] if sets_carry else [], CARRY if takes_carry else "0"
    return lambda names, texts: formula(names, [texts[0], *carry_out, *texts[1:], carry_in])


def _propagate_and_taint(formula, values, taints):
    (a, b), (a_taint, b_taint) = values, taints
    return [(a_taint & b_taint) | (a_taint & b) | (b_taint & a)]


def _propagate_or_taint(formula, values, taints):
    return _propagate_and_taint(formula, [~value for value in values], taints)


def _propagate_bitwise_taint(formula, values, taints):
    return [taints[0] | taints[-1]]


@opcode("and or xor not", rf"\.(pred|{BITS})")
def _decode_logic(mnemonic, type_name):
    compute, arity, rule = {
        "and": (np.bitwise_and, 2, _propagate_and_taint),
        "or": (np.bitwise_or, 2, _propagate_or_taint),
        "xor": (np.bitwise_xor, 2, _propagate_bitwise_taint),
        "not": (np.invert, 1, _propagate_bitwise_taint),
    }[mnemonic]
    return make_uniform(compute, DTYPES[type_name], arity, rule)


@opcode("lop3", r"\.b32")
def _decode_lop3(_):
    def compute(a, b, c, table):
        result = np.zeros(1, S32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
        return result

    return make_uniform(compute, S32, 4, lambda formula, values, taints: [taints[0] | taints[1] | taints[2]])


@opcode("shl shr", r"\.([bsu])(16|32|64)")
def _decode_shift(mnemonic, kind, bits):
    dtype = DTYPES[("s" if mnemonic == "shl" or kind == "s" else "u") + bits]
    shift = np.left_shift if mnemonic == "shl" else np.right_shift  # NumPy, like PTX, clamps the count.
    if bits == "16":
        return PureOperation(
            lambda a, n: shift(a, np.minimum(n, 16).astype(dtype)), (dtype,), (dtype, U32), make_bit_move_rule(0)
        )
    return PureOperation(shift, (dtype,), (dtype, dtype if bits == "32" else U32), make_bit_move_rule(0))


def _join_words(low, high):
    return low.astype(U64) | high.astype(U64) << 32


@opcode("shf", r"\.([lr])\.(wrap|clamp)\.b32")
def _decode_shf(_, direction, mode):
    def compute(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_join_words(low, high) >> (32 - count if direction == "l" else count)).astype(U32)

    return make_uniform(compute, U32, 3, make_bit_move_rule(0, 1))


@opcode("prmt", r"\.b32")
def _decode_prmt(_):
    def compute(a, b, selectors):
        source, result = _join_words(a, b), np.uint32(0)
        for index in range(4):
            selector = selectors >> 4 * index
            byte = (source >> 8 * (selector & 7)).astype(U32) & 0xFF
            if np.count_nonzero(selector & 8):
                byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * index
        return result

    return make_uniform(compute, U32, 3, make_bit_move_rule(0, 1))


def _make_low_mask(length, unsigned):
    return ~(~np.zeros(1, unsigned) << length.astype(unsigned))


@opcode("bfe", r"\.([su](?:32|64))")
def _decode_bfe(_, type_name):
    dtype = DTYPES[type_name]

    def compute(a, start, length):
        start, length = (start & 0xFF).astype(dtype), (length & 0xFF).astype(dtype)
        unused_bits = 8 * dtype.itemsize - np.minimum(length, 8 * dtype.itemsize)
        return a >> start << unused_bits >> unused_bits

    return PureOperation(compute, (dtype,), (dtype, U32, U32), make_bit_move_rule(0))


@opcode("bfi", r"\.b(32|64)")
def _decode_bfi(_, bits):
    dtype = DTYPES[f"u{bits}"]

    def compute(field, base, start, length):
        mask = _make_low_mask(length & 0xFF, dtype) << (start & 0xFF)
        return (base & ~mask) | (field << (start & 0xFF) & mask)

    return PureOperation(compute, (dtype,), (dtype, dtype, U32, U32), make_bit_move_rule(0, 1))


@opcode("bmsk", r"\.(wrap|clamp)\.b32")
def _decode_bmsk(_, mode):
    limit = 31 if mode == "wrap" else 0xFFFFFFFF
    return make_uniform(lambda start, length: _make_low_mask(length & limit, U32) << (start & limit), U32, 2)


@opcode("szext", r"\.(wrap|clamp)\.([su]32)")
def _decode_szext(_, mode, type_name):
    dtype = DTYPES[type_name]

    def compute(a, length):
        unused_bits = (32 - (length & 31 if mode == "wrap" else np.minimum(length, 32))).astype(dtype)
        return a << unused_bits >> unused_bits

    return PureOperation(compute, (dtype,), (dtype, U32), make_bit_move_rule(0))


def _get_bit_length(a):
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return np.bitwise_count(a).astype(S32)


@opcode("popc clz", r"\.b(32|64)")
def _decode_popc_clz(mnemonic, bits):
    def compute(a):
        return np.bitwise_count(a).astype(S32) if mnemonic == "popc" else int(bits) - _get_bit_length(a)

    return PureOperation(compute, (S32,), (DTYPES[f"u{bits}"],))


@opcode("bfind", r"(\.shiftamt)?\.([su](?:32|64))")
def _decode_bfind(_, as_shift, type_name):
    dtype = DTYPES[type_name]

    def compute(a):
        index = _get_bit_length(np.where(a < 0, ~a, a)) - 1
        return np.where(index < 0, index, 8 * dtype.itemsize - 1 - index) if as_shift else index

    return PureOperation(compute, (S32,), (dtype,))


@opcode("brev", r"\.b(32|64)")
def _decode_brev(_, bits):
    def compute(a):
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype)

    return make_uniform(compute, DTYPES[f"u{bits}"], 1, make_bit_move_rule(0))


@opcode("selp", rf"\.({INTEGER}|{BITS}|f32|f64)")
def _decode_selp(_, type_name):
    dtype = DTYPES[type_name]
    return PureOperation(
        lambda a, b, predicate: np.where(predicate, a, b), (dtype,), (dtype, dtype, PRED), make_bit_move_rule(0, 1)
    )


def _make_pack(size, count):
    packed_dtype, element_dtype = UNSIGNED[size], UNSIGNED[size // count]

    def pack(*values):
        result = values[0].astype(packed_dtype)
        for index in range(1, count):
            result = result | values[index].astype(packed_dtype) << 8 * element_dtype.itemsize * index
        return result

    return PureOperation(pack, (packed_dtype,), (element_dtype,) * count, make_bit_move_rule(*range(count)))


def _make_unpack(size, count):
    packed_dtype, element_dtype = UNSIGNED[size], UNSIGNED[size // count]

    def unpack(value):
        return tuple(np.ascontiguousarray(value).view(element_dtype).reshape(-1, count).T)

    return PureOperation(unpack, (element_dtype,) * count, (packed_dtype,), make_bit_move_rule(0))


@opcode("mov", rf"\.(pred|{INTEGER}|{BITS}|f32|f64)")
def _decode_mov(_, type_name):
    dtype = DTYPES[type_name]
    scalar_move = make_uniform(lambda a: a, dtype, 1, make_bit_move_rule(0))

    def build(names, texts):
        if texts[0][0] != "{" and texts[1][0] != "{":
            return scalar_move(names, texts)
        results, operands = split_operand(texts[0]), split_operand(texts[1])
        if len(results) > 1:
            return _make_unpack(dtype.itemsize, len(results))(names, results + operands)
        return _make_pack(dtype.itemsize, len(operands))(names, results + operands)

    return build
