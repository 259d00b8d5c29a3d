import numpy as np
import pytest

from tests.passes.helpers import (
    ADD,
    SPECIAL_VALUES,
    count_opcodes,
    format_binary_computation,
    get_only_instruction,
    list_opcodes,
    optimize_and_verify,
)

X = "x = f32[4,6] parameter(0)\n"
ZERO = "zero = f32[] constant(0)\n"

# Each case: the entry computation, and the opcodes expected after simplification.
CASES = {
    "common subexpressions": (
        """x = f32[4,6] parameter(0)
        a = f32[4,6] sine(x)
        b = f32[4,6] sine(x)
        ROOT r = f32[4,6] add(a, b)""",
        "sine add",
    ),
    "reshapes": (
        """x = f32[4,6] parameter(0)
        a = f32[24] reshape(x)
        b = f32[2,12] reshape(a)
        ROOT r = f32[4,6] reshape(b)""",
        "",
    ),
    "transposes": (
        """x = f32[4,6] parameter(0)
        a = f32[6,4] transpose(x), dimensions={1,0}
        ROOT r = f32[4,6] transpose(a), dimensions={1,0}""",
        "",
    ),
    "transpose of unit dims": (
        """x = f32[4,1,6] parameter(0)
        ROOT r = f32[1,4,6] transpose(x), dimensions={1,0,2}""",
        "reshape",
    ),
    "broadcast of unit dims": (
        """x = f32[4,6] parameter(0)
        ROOT r = f32[4,1,6] broadcast(x), dimensions={0,2}""",
        "reshape",
    ),
    "broadcast out of order": (
        """x = f32[4,6] parameter(0)
        ROOT r = f32[6,2,4] broadcast(x), dimensions={2,0}""",
        "transpose broadcast",
    ),
    "reshape of broadcast": (
        """x = f32[4,6] parameter(0)
        a = f32[4,10,6] broadcast(x), dimensions={0,2}
        ROOT r = f32[2,2,5,2,1,6] reshape(a)""",
        "reshape broadcast",
    ),
    "reshape that mixes": (
        """x = f32[4,6] parameter(0)
        a = f32[4,6,2] broadcast(x), dimensions={0,1}
        ROOT r = f32[4,12] reshape(a)""",
        "broadcast reshape",
    ),
    "slices": (
        """x = f32[4,6] parameter(0)
        a = f32[3,3] slice(x), slice={[1:4],[0:6:2]}
        ROOT r = f32[2,2] slice(a), slice={[0:3:2],[1:3]}""",
        "slice",
    ),
    "slice of concatenate": (
        """x = f32[4,6] parameter(0)
        y = f32[4,6] sine(x)
        c = f32[8,6] concatenate(y, x), dimensions={0}
        ROOT r = f32[2,6] slice(c), slice={[5:8:2],[0:6]}""",
        "slice",
    ),
    "slice of pad": (
        """x = f32[4,6] parameter(0)
        zero = f32[] constant(0)
        p = f32[6,6] pad(x, zero), padding=1_1x-1_1
        ROOT r = f32[4,5] slice(p), slice={[1:5],[0:5]}""",
        "slice",
    ),
    "slice of iota": (
        """i = s32[9] iota(), iota_dimension=0
        ROOT r = s32[3] slice(i), slice={[2:9:3]}""",
        "iota broadcast multiply broadcast add",
    ),
    "reverses": (
        """x = f32[4,6] parameter(0)
        a = f32[4,6] reverse(x), dimensions={0,1}
        ROOT r = f32[4,6] reverse(a), dimensions={1}""",
        "reverse",
    ),
    "work before broadcast": (
        """x = f32[4,6] parameter(0)
        a = f32[4,5,6] broadcast(x), dimensions={0,2}
        ROOT r = f32[4,5,6] sine(a)""",
        "sine broadcast",
    ),
    "kept dims": (
        """x = f32[4] parameter(0)
        a = f32[4,1] reshape(x)
        b = f32[4,1] sine(a)
        ROOT r = f32[4] reshape(b)""",
        "sine",
    ),
    "splat constant": (
        """ROOT r = f32[3] constant({2, 2, 2})""",
        "broadcast",
    ),
    "zeros of both signs": (
        """ROOT r = f32[3] constant({0, -0, 0})""",
        "",
    ),
    "folding": (
        """a = s32[3] constant({1, 2, 3})
        i = s32[3] iota(), iota_dimension=0
        ROOT r = s32[3] multiply(a, i)""",
        "",
    ),
    "iotas stay": (
        """i = s32[9] iota(), iota_dimension=0
        ROOT r = s32[9] multiply(i, i)""",
        "iota multiply",
    ),
    "clamped constant start": (
        """x = f32[4,6] parameter(0)
        i = s32[] constant(9)
        j = s32[] parameter(1)
        ROOT r = f32[2,6] dynamic-slice(x, i, j), dynamic_slice_sizes={2,6}""",
        "slice",
    ),
    "dynamic slice of iota": (
        """i = u8[] parameter(0)
        a = s32[300] iota(), iota_dimension=0
        ROOT r = s32[1] dynamic-slice(a, i), dynamic_slice_sizes={1}""",
        "convert reshape",
    ),
    "parts of complex": (
        """x = f32[4,6] parameter(0)
        y = f32[4,6] sine(x)
        c = c64[4,6] complex(y, x)
        ROOT r = f32[4,6] imag(c)""",
        "",
    ),
    "widening convert": (
        """x = bf16[3] parameter(0)
        a = f32[3] convert(x)
        ROOT r = bf16[3] convert(a)""",
        "",
    ),
    "narrowing convert": (
        """x = f32[4,6] parameter(0)
        a = bf16[4,6] convert(x)
        ROOT r = f32[4,6] convert(a)""",
        "convert convert",
    ),
    "saturating convert": (
        """x = s8[9] parameter(0)
        a = f32[9] convert(x)
        ROOT r = u8[9] convert(a)""",
        "convert convert",
    ),
    "reduce of reduce": (
        """x = f32[4,6] parameter(0)
        zero = f32[] constant(0)
        a = f32[6] reduce(x, zero), dimensions={0}, to_apply=add
        ROOT r = f32[] reduce(a, zero), dimensions={0}, to_apply=add""",
        "reduce",
    ),
    "reduce of a reduce that is read": (
        """x = f32[4,6] parameter(0)
        zero = f32[] constant(0)
        a = f32[6] reduce(x, zero), dimensions={0}, to_apply=add
        b = f32[] reduce(a, zero), dimensions={0}, to_apply=add
        ROOT r = (f32[6], f32[]) tuple(a, b)""",
        "reduce reduce",
    ),
    "reduce of a unit dim": (
        """x = f32[4,6] parameter(0)
        zero = f32[] constant(0)
        a = f32[6] reduce(x, zero), dimensions={0}, to_apply=add
        b = f32[1,6] reshape(a)
        ROOT r = f32[6] reduce(b, zero), dimensions={0}, to_apply=add""",
        "reduce",
    ),
    "reduce of transpose": (
        """x = f32[2,3,4] parameter(0)
        zero = f32[] constant(0)
        t = f32[4,2,3] transpose(x), dimensions={2,0,1}
        ROOT r = f32[4,3] reduce(t, zero), dimensions={1}, to_apply=add""",
        "reduce transpose",
    ),
    "cumulative sum": (
        """x = f32[4,6] parameter(0)
        zero = f32[] constant(0)
        ROOT r = f32[4,6] reduce-window(x, zero), window={size=4x1 pad=0_3x0_0}, to_apply=add""",
        "broadcast add prefix-scan",
    ),
    "window with no identity": (
        """x = f32[4,6] parameter(0)
        one = f32[] constant(1)
        ROOT r = f32[4,6] reduce-window(x, one), window={size=1x6 pad=0_0x5_0}, to_apply=add""",
        "reduce-window",
    ),
    "transposes around a dot": (
        """x = f32[4,6] parameter(0)
        y = f32[4,5] parameter(1)
        t = f32[6,4] transpose(x), dimensions={1,0}
        d = f32[6,5] dot(t, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        ROOT r = f32[5,6] transpose(d), dimensions={1,0}""",
        "dot",
    ),
    "outer product": (
        """x = s8[3,1,2] parameter(0)
        y = s8[2,1,4] parameter(1)
        ROOT r = s32[2,3,4] dot(x, y), lhs_batch_dims={2}, rhs_batch_dims={0}, lhs_contracting_dims={1},
          rhs_contracting_dims={1}""",
        "reshape convert transpose broadcast reshape convert broadcast multiply",
    ),
    "widened dot": (
        """x = bf16[3,3] parameter(0)
        a = f32[3,3] convert(x)
        ROOT r = f32[3,3] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        "dot",
    ),
    "reversed kernel": (
        """x = f32[1,7,2] parameter(0)
        w = f32[3,2,2] parameter(1)
        v = f32[3,2,2] reverse(w), dimensions={0}
        ROOT r = f32[1,3,2] convolution(x, v), window={size=3 stride=2 pad=1_0}, dim_labels=b0f_0io->b0f""",
        "convolution",
    ),
    "gather of one window": (
        """x = f32[4,6] parameter(0)
        i = s32[1] parameter(1)
        ROOT r = f32[6] gather(x, i), offset_dims={0}, collapsed_slice_dims={0}, start_index_map={0},
          index_vector_dim=0, slice_sizes={1,6}""",
        "reshape dynamic-slice reshape",
    ),
    "scatter of one window": (
        """x = f32[4,6] parameter(0)
        u = f32[2,3] parameter(1)
        i = s32[2] constant({1, 2})
        ROOT r = f32[4,6] scatter(x, i, u), update_window_dims={0,1}, inserted_window_dims={},
          scatter_dims_to_operand_dims={0,1}, index_vector_dim=0, to_apply=add""",
        "slice add dynamic-update-slice",
    ),
    "scatter out of range": (
        """x = f32[4] parameter(0)
        u = f32[2] parameter(1)
        i = s32[1] constant({3})
        ROOT r = f32[4] scatter(x, i, u), update_window_dims={0}, inserted_window_dims={},
          scatter_dims_to_operand_dims={0}, index_vector_dim=0, to_apply=add""",
        "slice dynamic-update-slice",
    ),
    "empty arrays": (
        """x = f32[2,0] parameter(0)
        zero = f32[] constant(0)
        a = f32[2] reduce(x, zero), dimensions={1}, to_apply=add
        d = f32[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        s = f32[2,0] sine(x)
        p = f32[2,1] pad(s, zero), padding=0_0x1_0
        c = f32[2,3] concatenate(d, s, p), dimensions={1}
        ROOT r = (f32[2], f32[2,3], f32[2,0]) tuple(a, c, s)""",
        "broadcast broadcast",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    entry, remaining = CASES[name]
    assert list_opcodes(optimize_and_verify(entry, ADD).entry) == remaining.split()


@pytest.mark.parametrize(
    ("opcode", "value", "remaining"),
    [
        ("add", "0", ["add"]),
        ("add", "-0", []),
        ("subtract", "0", []),
        ("subtract", "-0", ["subtract"]),
        ("multiply", "0", ["multiply"]),
        ("multiply", "1", []),
        ("divide", "8", ["multiply"]),
        ("divide", "3", ["divide"]),
        ("divide", "1.4e-45", ["divide"]),
        ("maximum", "-inf", []),
        ("minimum", "-inf", ["minimum"]),
        ("power", "2", ["multiply"]),
        ("power", "0.5", ["power"]),
    ],
)
def test_float_algebra_is_exact_at_special_values(opcode, value, remaining):
    module = optimize_and_verify(
        f"""x = f32[8] parameter(0) c = f32[] constant({value}) b = f32[8] broadcast(c), dimensions={{}}
        ROOT r = f32[8] {opcode}(x, b)""",
        arrays=[SPECIAL_VALUES],
    )
    assert [opcode for opcode in list_opcodes(module.entry) if opcode != "broadcast"] == remaining


def test_folding_stops_at_the_limit():
    entry = "a = s64[3] constant({1, 2, 3}) ROOT r = s64[3] negate(a)"
    assert list_opcodes(optimize_and_verify(entry, max_folded_bytes=24).entry) == []
    assert list_opcodes(optimize_and_verify(entry, max_folded_bytes=23).entry) == ["negate"]


def test_equal_reducers_do_not_hide_a_common_subexpression():
    module = optimize_and_verify(
        X
        + ZERO
        + """a = f32[6] reduce(x, zero), dimensions={0}, to_apply=add
        b = f32[6] reduce(x, zero), dimensions={0}, to_apply=plus ROOT r = f32[6] multiply(a, b)""",
        ADD + format_binary_computation("plus", "add"),
    )
    assert list_opcodes(module.entry) == ["reduce", "multiply"]


def test_a_sum_of_negative_zeros_is_positive():
    optimize_and_verify(
        "x = f32[1,3] parameter(0)\n"
        + ZERO
        + """a = f32[3] reduce(x, zero), dimensions={0}, to_apply=add
        b = f32[1,3] reduce-window(x, zero), window={size=1x3 pad=0_0x2_0}, to_apply=add
        ROOT r = (f32[3], f32[1,3]) tuple(a, b)""",
        ADD,
        [np.full((1, 3), -0.0, np.float32)],
    )


@pytest.mark.parametrize(("dtype", "decided"), [("s32", True), ("s8", False)])
def test_ranges_decide_comparisons_unless_values_wrap(dtype, decided):
    module = optimize_and_verify(f"""i = {dtype}[100] iota(), iota_dimension=0 twice = {dtype}[100] add(i, i)
    z = {dtype}[] constant(0)
        zeros = {dtype}[100] broadcast(z), dimensions={{}} ROOT r = pred[100] compare(twice, zeros), direction=LT""")
    assert ("compare" not in count_opcodes(module)) == decided


@pytest.mark.parametrize("dtype", ["s8", "u32", "s64"])
def test_a_scatter_of_one_label_in_each_row_is_a_select(dtype):
    module = optimize_and_verify(
        ZERO
        + f"""i = {dtype}[9,1,1] parameter(0) u = f32[9,1] parameter(1) x = f32[9,3] broadcast(zero), dimensions={{}}
        ROOT r = f32[9,3] scatter(x, i, u), update_window_dims={{}}, inserted_window_dims={{1}},
          scatter_dims_to_operand_dims={{1}}, input_batching_dims={{0}}, scatter_indices_batching_dims={{0}},
          index_vector_dim=2, to_apply=add""",
        ADD,
    )
    assert "scatter" not in count_opcodes(module)


def test_indices_with_no_components():
    optimize_and_verify(
        X
        + """i = s32[3,0] constant({{}, {}, {}})
        g = f32[3,2] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={}, index_vector_dim=1,
          slice_sizes={1,2}
        ROOT r = f32[4,6] scatter(x, i, g), update_window_dims={1}, inserted_window_dims={0},
          scatter_dims_to_operand_dims={}, index_vector_dim=1, to_apply=add""",
        ADD,
    )


def test_a_sort_moves_to_the_last_dimension_and_keeps_its_iota_and_stability():
    module = optimize_and_verify(
        X
        + """i = s32[4,6] iota(), iota_dimension=0
        ROOT r = (f32[4,6], s32[4,6]) sort(x, i), dimensions={0}, is_stable=true, to_apply=less""",
        """less { a = f32[] parameter(0) b = f32[] parameter(1) i = s32[] parameter(2) j = s32[] parameter(3)
        ROOT c = pred[] compare(a, b), direction=LT }""",
    )
    sort = get_only_instruction(module.entry, "sort")
    assert (sort.attrs["dimension"], sort.attrs["is_stable"], sort.operands[1].opcode) == (1, True, "iota")


@pytest.mark.parametrize(
    ("order", "stable", "limit", "becomes"),
    [
        ("GT", "false", 3, "topk"),
        ("LT, type=TOTALORDER", "true", 3, "topk"),
        ("GT", "true", 3, "sort"),
        ("GT", "false", 19, "sort"),
    ],
)
def test_a_leading_slice_of_a_sort_becomes_a_top_k(order, stable, limit, becomes):
    module = optimize_and_verify(
        f"""x = f32[2,20] parameter(0) i = u32[2,20] iota(), iota_dimension=1
        s = (f32[2,20], u32[2,20]) sort(x, i), dimensions={{1}}, is_stable={stable}, to_apply=before
        v = f32[2,20] get-tuple-element(s), index=0 p = u32[2,20] get-tuple-element(s), index=1
        a = f32[2,{limit}] slice(v), slice={{[0:2],[0:{limit}]}} b = u32[1,1] slice(p), slice={{[1:2],[1:2]}}
        ROOT r = (f32[2,{limit}], u32[1,1]) tuple(a, b)""",
        f"""before {{ a = f32[] parameter(0) b = f32[] parameter(1) i = u32[] parameter(2) j = u32[] parameter(3)
        ROOT c = pred[] compare(a, b), direction={order} }}""",
    )
    assert {"sort", "topk"} & set(count_opcodes(module)) == {becomes}
