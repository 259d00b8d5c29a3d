"""Floating-point arithmetic, and comparisons of every type."""

import numpy as np

from tests.sim.ptx import rounding
from tests.sim.ptx.instruction import (
    PureOperation,
    any_tainted,
    get_builder,
    make_packed,
    make_uniform,
    make_unknown_instruction_fault,
    opcode,
    split_halves,
    split_operand,
)
from tests.sim.ptx.rounding import apply_rounding_mode, flush_subnormals, narrow_to_half, saturate, widen_half
from tests.sim.ptx.types import BITS, DTYPES, F16, F32, F64, INTEGER, PRED, U16, U32, U64

_MODE = r"(?:\.(rn|rz|rm|rp))"
_HALF = r"\.(f16|bf16)(x2)?"
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_APPROXIMATE = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _apply_modifiers(compute, ftz=None, sat=None):
    if not ftz and not sat:
        return compute

    def modified(*operands):
        result = flush_subnormals(compute(*map(flush_subnormals, operands))) if ftz else compute(*operands)
        return saturate(result) if sat else result

    return modified


@opcode("add sub mul", rf"{_MODE}?(\.ftz)?(\.sat)?\.(f32|f64)")
@opcode("div", rf"{_MODE}(\.ftz)?()\.(f32|f64)")
def _decode_arithmetic(mnemonic, mode, ftz, sat, type_name):
    return make_uniform(
        _apply_modifiers(apply_rounding_mode(_ARITHMETIC[mnemonic], mode), ftz, sat), DTYPES[type_name], 2
    )


@opcode("fma mad", rf"{_MODE}(\.ftz)?(\.sat)?\.(f32|f64)")
def _decode_fma(_, mode, ftz, sat, type_name):
    if mode == "rn":
        compute = rounding.fma_f32 if type_name == "f32" else rounding.fma_f64
    else:
        compute = apply_rounding_mode(
            rounding.fma_f32_directed if type_name == "f32" else rounding.fma_f64_by_element, mode
        )
    return make_uniform(_apply_modifiers(compute, ftz, sat), DTYPES[type_name], 3)


@opcode("rcp sqrt", rf"{_MODE}(\.ftz)?\.(f32|f64)")
def _decode_exact_unary(mnemonic, mode, ftz, type_name):
    return make_uniform(_apply_modifiers(apply_rounding_mode(_APPROXIMATE[mnemonic], mode), ftz), DTYPES[type_name], 1)


@opcode("div", r"\.(approx|full)(\.ftz)?\.f32")
def _decode_approximate_div(_, kind, ftz):
    def compute(a, b):
        quotient = (a * (1 / b).astype(F64)).astype(F32)
        # The hardware scales a subnormal divisor first, and only div.full scales a huge one.
        large_divisor_result = a * (0 / b) if kind == "approx" else a / b
        return np.where(np.abs(b) > 2.0**126, large_divisor_result, np.where(np.abs(b) < 2.0**-126, a / b, quotient))

    return make_uniform(_apply_modifiers(compute, ftz), F32, 2)


@opcode("rcp sqrt rsqrt ex2 lg2 sin cos", r"\.approx(\.ftz)?\.f32")
def _decode_approximate_f32(mnemonic, ftz):
    exact = _APPROXIMATE[mnemonic]
    return make_uniform(_apply_modifiers(lambda a: exact(a.astype(F64)).astype(F32), ftz), F32, 1)


@opcode("tanh", r"\.approx\.f32")
def _decode_approximate_tanh(_):
    """Truncates the result to about the accuracy that the hardware guarantees."""
    return make_uniform(
        lambda a: np.where(np.abs(a) < 2.0**-126, a, (np.tanh(a).view(U32) & 0xFFFFF800).view(F32)), F32, 1
    )


@opcode("rcp rsqrt", r"\.approx(\.ftz)?\.f64")
def _decode_approximate_f64(mnemonic, ftz):
    exact = _APPROXIMATE[mnemonic]

    def keep_upper_word(value):
        return (flush_subnormals(value).view(U64) & 0xFFFFFFFF00000000).view(F64)

    return make_uniform((lambda a: keep_upper_word(exact(keep_upper_word(a)))) if ftz else exact, F64, 1)


@opcode("neg abs", r"(\.ftz)?\.(f32|f64)")
def _decode_neg_abs(mnemonic, ftz, type_name):
    return make_uniform(_apply_modifiers(np.negative if mnemonic == "neg" else np.abs, ftz), DTYPES[type_name], 1)


@opcode("copysign", r"\.(f32|f64)")
def _decode_copysign(_, type_name):
    return make_uniform(lambda sign, magnitude: np.copysign(magnitude, sign), DTYPES[type_name], 2)


def make_min_max(mnemonic, keeps_nan):
    """PTX's min or max, for which -0 is less than +0."""
    ignore_nan, propagate_nan = (np.fmin, np.minimum) if mnemonic == "min" else (np.fmax, np.maximum)
    choose = propagate_nan if keeps_nan else ignore_nan

    def compute(a, b):
        result = choose(a, b)
        if np.count_nonzero(result) == result.size:
            return result
        return np.where(a == b, np.where(np.signbit(a) == (mnemonic == "min"), a, b), result)

    return compute


@opcode("min max", r"(\.ftz)?(\.NaN)?\.(f32|f64)")
def _decode_min_max(mnemonic, ftz, keeps_nan, type_name):
    binary = _apply_modifiers(make_min_max(mnemonic, keeps_nan), ftz)
    forms = {
        3: make_uniform(binary, DTYPES[type_name], 2),
        4: make_uniform(lambda a, b, c: binary(binary(a, b), c), F32, 3),
    }
    return lambda names, texts: forms[len(texts)](names, texts)


@opcode("testp", r"\.(finite|infinite|number|notanumber|normal|subnormal)\.(f32|f64)")
def _decode_testp(_, kind, type_name):
    tests = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & (flush_subnormals(a) == a),
        "subnormal": lambda a: (a != 0) & (flush_subnormals(a) == 0),
    }
    return PureOperation(tests[kind], (PRED,), (DTYPES[type_name],))


@opcode("add sub mul fma", r"((?:\.r[nzmp])?(?:\.ftz)?\.f32)x2")
def _decode_f32x2(mnemonic, modifiers):
    return make_packed(get_builder(mnemonic + modifiers))


@opcode("add sub fma", r"((?:\.r[nzmp])?(?:\.sat)?\.f32)\.(f16|bf16)")
def _decode_mixed_precision(mnemonic, modifiers, format_name):
    """All operands but the last are narrow."""
    f32_operation = get_builder(mnemonic + modifiers)

    def compute(*operands):
        return f32_operation.compute(*(widen_half(bits, format_name) for bits in operands[:-1]), operands[-1])

    return PureOperation(compute, (F32,), (U16,) * (len(f32_operation.operands) - 1) + (F32,))


def _make_half_bit_operation(compute_bits, arity, packed):
    formula = make_uniform(compute_bits, U16, arity)
    return make_packed(formula) if packed else formula


def _make_half_operation(compute, arity, format_name, packed, ftz=None):
    """`compute` on float32 values, rounded to f16 or bf16."""

    def flush_bits(bits):
        exponent = 0x7C00 if format_name == "f16" else 0x7F80
        return np.where(bits & exponent, bits, bits & 0x8000) if ftz else bits

    def compute_bits(*operands):
        return flush_bits(
            narrow_to_half(compute(*(widen_half(flush_bits(bits), format_name) for bits in operands)), format_name)
        )

    return _make_half_bit_operation(compute_bits, arity, packed)


@opcode("add sub mul", rf"(?:\.rn)?(\.ftz)?(\.sat)?{_HALF}")
def _decode_half_arithmetic(mnemonic, ftz, sat, format_name, packed):
    return _make_half_operation(_apply_modifiers(_ARITHMETIC[mnemonic], sat=sat), 2, format_name, packed, ftz)


@opcode("fma", rf"\.rn(\.ftz)?(\.sat)?(\.relu)?{_HALF}")
def _decode_half_fma(_, ftz, sat, relu, format_name, packed):
    def compute(a, b, c):
        total = rounding.sum_to_odd(np.multiply(a, b, dtype=F64), c.astype(F64))
        return np.maximum(total, 0) if relu else total

    return _make_half_operation(_apply_modifiers(compute, sat=sat), 3, format_name, packed, ftz)


@opcode("min max", rf"(\.ftz)?(\.NaN)?{_HALF}")
def _decode_half_min_max(mnemonic, ftz, keeps_nan, format_name, packed):
    return _make_half_operation(make_min_max(mnemonic, keeps_nan), 2, format_name, packed, ftz)


@opcode("ex2 tanh", rf"\.approx(\.ftz)?{_HALF}")
def _decode_half_approximate(mnemonic, ftz, format_name, packed):
    return _make_half_operation(_APPROXIMATE[mnemonic], 1, format_name, packed, ftz)


@opcode("neg abs", _HALF)
def _decode_half_neg_abs(mnemonic, format_name, packed):
    return _make_half_bit_operation((lambda a: a ^ 0x8000) if mnemonic == "neg" else (lambda a: a & 0x7FFF), 1, packed)


_ORDERED = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}
_FLOAT_TESTS = {
    **{name: _ORDERED[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINERS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _make_comparison(test, ftz, type_name):
    tests = _FLOAT_TESTS if "f" in type_name else _ORDERED
    if test not in tests:
        raise make_unknown_instruction_fault(f"comparison {test} of {type_name}")
    compare = tests[test]
    if type_name in ("f16", "bf16"):
        return lambda a, b: compare(widen_half(a, type_name), widen_half(b, type_name))
    return (lambda a, b: compare(flush_subnormals(a), flush_subnormals(b))) if ftz else compare


@opcode("setp", rf"\.(\w+?)(?:\.(and|or|xor))?(\.ftz(?=\.f32))?\.({INTEGER}|{BITS}|f32|f64|f16|bf16)")
def _decode_setp(_, test, combiner, ftz, type_name):
    compare, dtype = _make_comparison(test, ftz, type_name), DTYPES[type_name]
    simple_form = PureOperation(compare, (PRED,), (dtype, dtype))

    def build(names, texts):
        if combiner is None and "|" not in texts[0]:
            return simple_form(names, texts)
        results = split_operand(texts[0])
        predicate_text = texts[3] if combiner else "1"
        combine, negated = _COMBINERS[combiner or "and"], predicate_text[0] == "!"

        def compute(a, b, c):
            comparison = compare(a, b)
            first = combine(comparison, c ^ negated)
            return (first, combine(~comparison, c ^ negated)) if len(results) == 2 else first

        formula = PureOperation(compute, (PRED,) * len(results), (dtype, dtype, PRED))
        return formula(names, [*results, *texts[1:3], predicate_text.lstrip("!")])

    return build


@opcode("setp", r"\.(\w+)\.(f16|bf16)x2")
def _decode_packed_setp(_, test, format_name):
    compare = _make_comparison(test, None, format_name)

    def taint_each_half(formula, values, taints):
        return list(any_tainted(map(split_halves, taints)).T)

    formula = PureOperation(
        lambda a, b: tuple(compare(split_halves(a), split_halves(b)).T), (PRED, PRED), (U32, U32), taint_each_half
    )
    return lambda names, texts: formula(names, [*split_operand(texts[0]), *texts[1:]])


@opcode("set", rf"\.(\w+?)(\.ftz(?=\.\w+\.f32))?\.(u32|s32|f32|f16|bf16)\.({INTEGER}|{BITS}|f32|f64|f16|bf16)")
def _decode_set(_, test, ftz, result_name, type_name):
    compare, result = _make_comparison(test, ftz, type_name), DTYPES[result_name]
    ones = {"f32": np.float32(1), "f16": np.ones(1, F16).view(U16), "bf16": np.uint16(0x3F80)}
    true = ones.get(result_name, np.int32(-1))
    return PureOperation(lambda a, b: compare(a, b) * true, (result,), (DTYPES[type_name],) * 2)
