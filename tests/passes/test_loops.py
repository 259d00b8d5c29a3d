import numpy as np
import pytest

from tests.passes.helpers import (
    count_opcodes,
    get_only_instruction,
    list_opcodes,
    optimize_and_verify,
    optimize_module,
    parse_entry,
)


def format_loop(variables, setup, condition, body, result):
    """`variables` maps each name to its shape; `setup` defines NAME, and `body` defines NAME_next."""
    state = f"({', '.join(variables.values())})"

    def format_unpacking(source, suffix=""):
        lines = [
            f"{name}{suffix} = {shape} get-tuple-element({source}), index={index}"
            for index, (name, shape) in enumerate(variables.items())
        ]
        return "\n".join(lines)

    next_names = ", ".join(f"{name}_next" if f"{name}_next =" in body else name for name in variables)
    computations = f"""test {{ state = {state} parameter(0)\n{format_unpacking("state")}\n{condition} }}
    body {{ state = {state} parameter(0)\n{format_unpacking("state")}\n{body}
    ROOT next = {state} tuple({next_names}) }}"""
    entry = f"""{setup} start = {state} tuple({", ".join(variables)})
    loop = {state} while(start), condition=test, body=body\n{format_unpacking("loop", "_last")}
    ROOT result = {result}"""
    return entry, computations


def format_counted_loop(dtype, start, step, direction, bound, opcode="add"):
    return format_loop(
        {"i": f"{dtype}[]", "x": "f32[]"},
        f"i = {dtype}[] constant({start}) x = f32[] parameter(0)",
        f"n = {dtype}[] constant({bound}) ROOT c = pred[] compare(i, n), direction={direction}",
        f"""k = {dtype}[] constant({step}) i_next = {dtype}[] {opcode}(i, k) one = f32[] constant(1)
        x_next = f32[] add(x, one)""",
        f"({dtype}[], f32[]) tuple(i_last, x_last)",
    )


@pytest.mark.parametrize(
    ("form", "trips"),
    [
        (("s32", 0, 1, "LT", 7), 7),
        (("s32", 0, 3, "LT", 7), 3),
        (("s32", 1, 3, "LE", 7), 3),
        (("s32", 9, -2, "GT", 0), 5),
        (("s32", 9, 3, "GE", 0, "subtract"), 4),
        (("u32", 9, 3, "NE", 0, "subtract"), 3),
        (("s8", 100, 20, "GT", 0), 2),  # ends by wrapping
        (("s8", 0, 100, "LT", 120), 14),  # wraps before it passes the bound
        (("s32", 1, 3, "LT", 100, "multiply"), 5),
        (("u32", 1000, 1, "NE", 0, "shift-right-logical"), 10),
    ],
)
def test_trip_counts(form, trips):
    assert (
        get_only_instruction(optimize_and_verify(*format_counted_loop(*form)).entry, "while").attrs["trip_count"]
        == trips
    )


@pytest.mark.parametrize("form", [("u8", 0, 1, "LE", 255), ("s32", 1, 2, "NE", 8), ("s8", 0, 2, "LT", 127)])
def test_a_loop_that_never_ends_has_no_trip_count(form):
    assert (
        get_only_instruction(optimize_module(parse_entry(*format_counted_loop(*form))).entry, "while").attrs[
            "trip_count"
        ]
        is None
    )


def test_a_long_loop_is_counted_by_formula():
    while_op = get_only_instruction(
        optimize_module(parse_entry(*format_counted_loop("s64", 0, 2, "LT", 2**40))).entry, "while"
    )
    assert while_op.attrs == {"trip_count": 2**39, "counter": 0, "config": None}


@pytest.mark.parametrize(("form", "remaining"), [(("s32", 9, 1, "LE", 4), []), (("s32", 0, 3, "LT", 2), ["add"])])
def test_loops_of_zero_or_one_iteration_are_removed(form, remaining):
    assert list_opcodes(optimize_and_verify(*format_counted_loop(*form)).entry) == remaining


FOUR_ITERATIONS = "n = s32[] constant(4) ROOT c = pred[] compare(i, n), direction=LT"
STEP = "one = s32[] constant(1) i_next = s32[] add(i, one)\n"
ZERO = "i = s32[] constant(0)\n"


def test_dead_state_and_duplicate_induction_variables_are_removed():
    module = optimize_and_verify(
        *format_loop(
            {"i": "s32[]", "j": "s32[]", "dead": "f32[3]", "x": "f32[]"},
            ZERO + "j = s32[] constant(0) dead = f32[3] parameter(0) x = f32[] parameter(1)",
            FOUR_ITERATIONS,
            STEP
            + "j_next = s32[] add(one, j) dead_next = f32[3] sine(dead) f = f32[] convert(j) x_next = f32[] add(x, f)",
            "(s32[], f32[]) tuple(j_last, x_last)",
        )
    )
    assert str(get_only_instruction(module.entry, "while").shape) == "(s32[], f32[])"


def test_invariant_work_is_hoisted_but_broadcasts_and_masks_sink():
    module = optimize_and_verify(
        *format_loop(
            {"i": "s32[]", "x": "f32[3,3]", "w": "bf16[3,3]", "spread": "f32[3,3]", "mask": "pred[3,3]"},
            ZERO
            + """x = f32[3,3] parameter(0) w = bf16[3,3] parameter(1) b = f32[3] parameter(2)
            spread = f32[3,3] broadcast(b), dimensions={1} row = s32[3,3] iota(), iota_dimension=0
            column = s32[3,3] iota(), iota_dimension=1 mask = pred[3,3] compare(row, column), direction=GE""",
            FOUR_ITERATIONS,
            STEP
            + """a = bf16[3,3] abs(w) wide = f32[3,3] convert(a) y = f32[3,3] multiply(x, wide)
            minus = f32[3,3] negate(spread) x_next = f32[3,3] select(mask, y, minus)""",
            "(f32[3,3], bf16[3,3]) tuple(x_last, w_last)",
        )
    )
    while_op = get_only_instruction(module.entry, "while")
    assert sorted(list_opcodes(module.entry)) == ["abs", "negate", "while"]
    assert sorted(map(str, while_op.shape.elements)) == ["bf16[3,3]", "f32[3,3]", "f32[3]", "s32[]"]
    assert module.entry.root.operands[1] is module.entry.parameters[1]
    for index in (2, 3):
        passed_through = while_op.called[1].root.operands[index]
        assert (passed_through.opcode, passed_through.attrs["index"]) == ("get-tuple-element", index)


@pytest.mark.parametrize(("start", "selects"), [(0, 0), (-2, 1)])
def test_index_normalization_is_removed_for_a_nonnegative_counter(start, selects):
    module = optimize_and_verify(
        *format_loop(
            {"i": "s32[]", "n": "s32[]", "x": "f32[1]", "table": "f32[4]"},
            f"i = s32[] constant({start}) n = s32[] parameter(0) x = f32[1] parameter(1) table = f32[4] parameter(2)",
            "ROOT c = pred[] compare(i, n), direction=LT",
            STEP
            + """zero = s32[] constant(0) four = s32[] constant(4) below = pred[] compare(i, zero), direction=LT
            wrapped = s32[] add(i, four) at = s32[] select(below, wrapped, i)
            row = f32[1] dynamic-slice(table, at), dynamic_slice_sizes={1} x_next = f32[1] add(x, row)""",
            "f32[1] copy(x_last)",
        ),
        arrays=[np.int32(3), np.float32([1]), np.float32([1, 10, 100, 1000])],
    )
    assert count_opcodes(module)["select"] == selects
    assert get_only_instruction(module.entry, "while").attrs == {"trip_count": None, "counter": 0, "config": None}


def test_a_short_loop_of_integer_arithmetic_is_unrolled():
    module = optimize_and_verify(
        *format_loop(
            {"i": "s32[]", "a": "u32[5]", "b": "u32[5]"},
            ZERO + "a = u32[5] parameter(0) b = u32[5] parameter(1)",
            FOUR_ITERATIONS,
            STEP + "a_next = u32[5] copy(b) b_next = u32[5] add(a, b)",
            "u32[5] copy(b_last)",
        )
    )
    assert list_opcodes(module.entry) == ["add"] * 4


BRANCHES = """
first { t = (f32[3], f32[3]) parameter(0) a = f32[3] get-tuple-element(t), index=0
  b = f32[3] get-tuple-element(t), index=1
  n = f32[3] negate(a) s = f32[3] sine(b) ROOT r = (f32[3], f32[3], f32[3]) tuple(n, s, b) }
second { t = (f32[3], f32[3]) parameter(0) a = f32[3] get-tuple-element(t), index=0
  b = f32[3] get-tuple-element(t), index=1
  n = f32[3] abs(a) ROOT r = (f32[3], f32[3], f32[3]) tuple(n, a, b) }
"""


def format_conditional(selector):
    return f"""x = f32[3] parameter(0) y = f32[3] parameter(1) {selector} t = (f32[3], f32[3]) tuple(x, y)
    c = (f32[3], f32[3], f32[3]) conditional(i, t, t), branch_computations={{first, second}}
    p = f32[3] get-tuple-element(c), index=0 q = f32[3] get-tuple-element(c), index=2
    ROOT r = (f32[3], f32[3]) tuple(p, q)"""


@pytest.mark.parametrize(("index", "remaining"), [(0, "negate"), (1, "abs"), (7, "abs"), (-1, "abs")])
def test_a_constant_index_picks_its_branch(index, remaining):
    assert list_opcodes(optimize_and_verify(format_conditional(f"i = s32[] constant({index})"), BRANCHES).entry) == [
        remaining
    ]


@pytest.mark.parametrize("flag", [False, True])
def test_unused_and_pass_through_branch_outputs_are_removed(flag):
    arrays = [np.float32([1, -2, 3]), np.float32([4, 5, 6]), flag]
    module = optimize_and_verify(
        format_conditional("flag = pred[] parameter(2) i = s32[] convert(flag)"), BRANCHES, arrays
    )
    conditional = get_only_instruction(module.entry, "conditional")
    assert [str(value.shape) for value in (conditional, *conditional.operands)] == [
        "(f32[3])",
        "pred[]",
        "(f32[3])",
        "(f32[3])",
    ]
