"""Single instructions, against exact rational arithmetic and the edge cases that the PTX manual specifies."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.harness import Buffer, build_kernel, run_kernel, upload_array

BF16 = ml_dtypes.bfloat16
NAN, INF = np.nan, np.inf


def run_instruction(opcode, result_type, *operands):
    """Runs one instruction, with a thread for each element."""
    names, result = "abcd"[: len(operands)], Buffer(len(operands[0]), result_type)
    body = ""
    for name, size in zip(f"{names}z", [*(x.itemsize for x in operands), result.dtype.itemsize], strict=True):
        body += f".reg .b{8 * size} %v{name}; mad.wide.u32 %p{name}, %i, {size}, %{name};\n"
        if name == "z":
            body += f"{opcode} %vz, {', '.join(f'%v{n}' for n in names)}; st.global.b{8 * size} [%pz], %vz;"
        else:
            body += f"ld.global.b{8 * size} %v{name}, [%p{name}];\n"
    run_kernel(build_kernel(body, [*names, "z"]), 1, len(operands[0]), *map(upload_array, operands), result)
    return result.get()


def round_exactly(value, dtype, mode):
    limits = ml_dtypes.finfo(dtype)
    if value == 0:
        return 0.0
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(value)
    ulp = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    steps = value / ulp
    down, up = steps.__floor__(), steps.__ceil__()
    rounded = ulp * {"rn": round(steps), "rm": down, "rp": up, "rz": down if value > 0 else up}[mode]
    return float(rounded)


def make_rounding_cases(dtype):
    """Sums that cancel, that lie next to a tie, and that are subnormal."""
    random, limits = np.random.default_rng(1), ml_dtypes.finfo(dtype)
    a, b, c = random.normal(size=(3, 400)).astype(dtype).astype(np.float64)
    c[:100] = -a[:100] * b[:100]
    bits = limits.nmant + 1
    a[100:200] = 1 + 2.0 ** -(bits // 2) * (2 * random.integers(0, 2, 100) + 1)
    b[100:200] = 1 + 2.0 ** -(bits - bits // 2)
    c[100:200] *= 2.0 ** max(-4 * bits, limits.minexp - 6)
    a[200:300] *= 2.0**limits.minexp
    c[200:300] *= 2.0**limits.minexp / 8
    return [x.astype(dtype) for x in (a, b, c)]


EXACT_OPERATIONS = {
    "fma": lambda a, b, c: a * b + c,
    "add": lambda a, c: a + c,
    "mul": lambda a, b: a * b,
    "div": Fraction,
}
TYPES = {"f16": np.float16, "bf16": BF16, "f32": np.float32, "f64": np.float64}
ROUNDING_CASES = [
    (name, mode, wide) for name in EXACT_OPERATIONS for mode in ("rn", "rz", "rm", "rp") for wide in ("f32", "f64")
]
ROUNDING_CASES += [(name, "rn", half) for name in ("fma", "add", "mul") for half in ("f16", "bf16")]


@pytest.mark.parametrize(("name", "mode", "type_name"), ROUNDING_CASES)
def test_arithmetic_rounds_once(name, mode, type_name):
    dtype = TYPES[type_name]
    a, b, c = make_rounding_cases(dtype)
    operands = (a, b, c) if name == "fma" else (a, c) if name == "add" else (a, b)
    exact = [EXACT_OPERATIONS[name](*(Fraction(float(x)) for x in row)) for row in zip(*operands, strict=True)]
    actual = run_instruction(f"{name}.{mode}.{type_name}", dtype, *operands)
    assert_array_equal(actual.astype(np.float64), [round_exactly(value, dtype, mode) for value in exact])


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("target", "source"),
    [("f32", "f64"), ("bf16", "f64"), ("f16", "f64"), ("f32", "s64"), ("f64", "u64"), ("bf16", "s64")],
)
def test_conversions_round_once(mode, target, source):
    random, bits = np.random.default_rng(2), ml_dtypes.finfo(TYPES[target]).nmant + 1
    ties = (2 * random.integers(2 ** (bits - 1), 2**bits, 300) + 1) << (52 - bits if source == "f64" else 62 - bits)
    values = (ties + random.integers(-1, 2, 300)) * random.choice([-1, 1], 300)
    values[0] = 0
    values = values * 2.0**-50 if source == "f64" else values.astype({"s64": np.int64, "u64": np.uint64}[source])
    actual = run_instruction(f"cvt.{mode}.{target}.{source}", TYPES[target], values).astype(np.float64)
    assert_array_equal(actual, [round_exactly(Fraction(value), TYPES[target], mode) for value in values.tolist()])
    assert not np.signbit(actual[0])


def f32(*values):
    return np.array(values, np.float32)


def u32(*values):
    return np.array(values, np.uint32)


def s32(*values):
    return np.array(values, np.int32)


EDGE_CASES = [
    ("min.f32", f32(-0.0, -0.0, 1), f32(0, -0.0, NAN), f32(-0.0, 0, 1)),
    ("max.f32", f32(0, 0, 1), f32(0, -0.0, 1), f32(-0.0, 0, NAN)),
    ("max.NaN.f32", f32(NAN, 2), f32(NAN, 1), f32(1, 2)),
    ("add.ftz.f32", f32(0, 1), f32(1e-40, 1), f32(1e-40, 1e-40)),
    ("add.sat.f32", f32(0, 1, 0), f32(NAN, 3, -2), f32(0, 0, 0)),
    ("copysign.f32", f32(-2), f32(-1), f32(2)),
    ("cvt.rzi.s32.f32", s32(0, 2**31 - 1, -(2**31), -1), f32(NAN, 3e9, -INF, -1.9)),
    ("cvt.rzi.u32.f32", u32(0, 2**32 - 1, 3_000_000_000), f32(-5, INF, 3e9)),
    ("cvt.rzi.u64.f32", np.array([2**64 - 1, 2**63, 0], np.uint64), f32(INF, 2.0**63, -1)),
    ("cvt.sat.u8.s32", u32(0, 255, 7), s32(-3, 300, 7)),
    ("cvt.s32.s8", s32(-1, 1), u32(0x1FF, 0x101)),
    ("cvt.rna.tf32.f32", u32(0x3F802000, 0x3F800000), u32(0x3F801000, 0x3F800FFF)),
    ("cvt.rn.bf16x2.f32", u32(0x3F80C000), f32(1), f32(-2)),
    ("cvt.rn.satfinite.e4m3x2.f32", np.array([0x7E7F], np.uint16), f32(1e9), f32(NAN)),
    ("cvt.rz.f16.f32", np.array([65504, -INF], np.float16), f32(1e9, -INF)),
    ("shl.b32", u32(0, 0, 2), u32(1, 1, 1), u32(32, 2**32 - 1, 1)),
    ("shr.s32", s32(-1, 0), s32(-8, 8), u32(2**31, 40)),
    ("shr.u16", np.array([0, 0x4000], np.uint16), np.array([0x8000] * 2, np.uint16), u32(65536, 1)),
    ("bfe.s32", s32(-1, 0, 7, -1), u32(0xF0, 0xFF, 0x70, 2**31), u32(4, 0, 4, 40), u32(4, 0, 4, 3)),
    ("bfe.u32", u32(0xB, 1), u32(0xABC, 2**31), u32(4, 31), u32(4, 9)),
    ("bfi.b32", u32(0xA5C), u32(0xF5), u32(0xABC), u32(4), u32(4)),
    ("prmt.b32", u32(0xFF0044F1), u32(0x000000F1), u32(0x44), u32(0x8940)),
    ("shf.r.clamp.b32", u32(2, 0x80000000), u32(1, 1), u32(2, 1), u32(99, 1)),
    ("bfind.s32", s32(-1, 2, 4), s32(-1, -8, 16)),
    ("div.s32", s32(-2, -(2**31)), s32(-7, -(2**31)), s32(3, -1)),
    ("rem.s32", s32(-1, 0), s32(-7, -(2**31)), s32(3, -1)),
    ("min.relu.s32", s32(0, 4, 2), s32(-3, 9, 2), s32(4, 4, 4)),
    ("min.relu.s16x2", u32(0x00000004), u32(0xFFFF0009), u32(0x00040004)),
    ("fma.rn.f32x2", f32(7, -1).view(np.uint64), *(f32(*pair).view(np.uint64) for pair in ((2, 1), (3, 1), (1, -2)))),
    ("add.rn.f32.bf16", f32(2.5), np.array([2], BF16), f32(0.5)),
    ("set.ltu.u32.f32", u32(2**32 - 1, 0), f32(NAN, 2), f32(1, 1)),
]


@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case[0])
def test_edge_cases(case):
    opcode, expected, *operands = case
    actual = run_instruction(opcode, expected.dtype, *operands)
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def test_lookup_table_logic_and_indexed_branch():
    values, result = np.arange(64, dtype=np.int32), Buffer(64, np.int32)
    body = """
        ld.global.b32 %r1, [%pa]; rem.u32 %r2, %r1, 3;
        cases: .branchtargets zero, one, done;
        brx.idx %r2, cases;
        zero: lop3.b32 %r1, %r1, 12, 65, 0xEA; bra done;
        one: neg.s32 %r1, %r1;
        done: st.global.b32 [%pb], %r1;"""
    run_kernel(build_kernel(body), 1, 64, upload_array(values), result)
    assert_array_equal(result.get(), np.choose(values % 3, [values & 12 | 65, -values, values]))


def test_only_the_global_float_atomic_flushes_subnormals():
    result = upload_array(f32(0, 0))
    body = """
        st.shared.b32 [cell], 0; red.shared.add.f32 [cell], 0f00000001; red.global.add.f32 [%a], 0f00000001;
        ld.shared.b32 %r1, [cell]; st.global.b32 [%a+4], %r1;"""
    run_kernel(build_kernel(body, "a", ".shared .align 4 .b8 cell[4];"), 1, 1, result)
    assert_array_equal(result.get().view(np.int32), [0, 1])


def test_compare_and_swap_loop_on_halves():
    result = upload_array(np.zeros(2, np.int16))
    body = """
        and.b32 %r1, %t, 1; mad.wide.u32 %d1, %r1, 2, %a; mov.b16 %h1, 0;
        again: add.s16 %h2, %h1, 3; atom.global.cas.b16 %h3, [%d1], %h1, %h2;
        setp.ne.b16 %p1, %h3, %h1; mov.b16 %h1, %h3; @%p1 bra again;"""
    run_kernel(build_kernel(body, "a"), 1, 51, result)
    assert_array_equal(result.get(), [78, 75])


def test_atomic_addition_of_pairs():
    result = upload_array(np.zeros(2, np.float16))
    run_kernel(build_kernel("mov.b32 %r1, 0x40003C00; atom.global.add.noftz.f16x2 %r2, [%a], %r1;", "a"), 1, 5, result)
    assert_array_equal(result.get(), [5, 10])


def test_atomic_addition_of_a_vector():
    result = upload_array(f32(0, 1, 2, 3))
    run_kernel(build_kernel("red.global.add.v2.f32 [%a+8], {0f3F800000, 0f40000000};", "a"), 1, 5, result)
    assert_array_equal(result.get(), [0, 1, 7, 13])


def test_stored_and_moved_tiles_match_loaded_ones():
    """The Triton matmul test validates ldmatrix; this checks stmatrix and movmatrix against it."""
    tile, result = np.arange(64, dtype=np.int16).reshape(8, 8), Buffer((2, 8, 8), np.int16)
    body = """
        ld.global.b32 %r1, [%pa]; mov.u32 %r2, tile; mad.lo.u32 %r2, %t, 16, %r2;
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r2], {%r1}; bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r3}, [%r2]; st.global.b32 [%pb], %r3;
        movmatrix.sync.aligned.m8n8.trans.b16 %r4, %r1; st.global.b32 [%pb+128], %r4;"""
    run_kernel(build_kernel(body, declarations=".shared .align 16 .b8 tile[128];"), 1, 32, upload_array(tile), result)
    assert_array_equal(result.get(), [tile.T, tile.T])
