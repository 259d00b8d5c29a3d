"""Calls, tuples, tokens, layouts and unsupported operations."""

from collections import Counter

import numpy as np
import pytest

from tests.passes.helpers import (
    ADD,
    count_opcodes,
    get_only_instruction,
    list_opcodes,
    optimize_and_evaluate,
    optimize_and_verify,
    optimize_module,
    parse_entry,
)
from thunkd.errors import UnsupportedError
from thunkd_server.compiler.passes.call_graph import flatten_call_graph
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.ir import InputOutputAlias
from thunkd_server.hlo.verifier import verify_module

SHARED_LOOP = """
test { x = s32[] parameter(0) n = s32[] constant(100) ROOT c = pred[] compare(x, n), direction=LT }
body { x = s32[] parameter(0) y = s32[] multiply(x, x) two = s32[] constant(2) ROOT z = s32[] add(y, two) }
inner { x = s32[] parameter(0) ROOT w = s32[] while(x), condition=test, body=body }
outer { x = s32[] parameter(0) a = s32[] call(x), to_apply=inner n = s32[] negate(a)
  ROOT b = s32[] call(n), to_apply=inner }
"""
TWO_CALLERS = """x = s32[] parameter(0) p = pred[] parameter(1) a = s32[] call(x), to_apply=outer
ROOT b = s32[] conditional(p, a, x), true_computation=outer, false_computation=outer"""


def test_flattening_clones_transitively_until_each_computation_has_one_call_site():
    module, arrays = parse_entry(TWO_CALLERS, SHARED_LOOP), [np.array(3, np.int32), np.array(True)]
    expected = evaluate_module(module, arrays)
    assert flatten_call_graph(module)
    verify_module(module)
    sites = Counter(
        callee
        for c in module.get_computations()
        for instruction in c.get_instructions()
        for callee in instruction.called
    )
    assert set(sites.values()) == {1}
    assert Counter(callee.name for callee in sites) == {"outer": 3, "inner": 6, "test": 6, "body": 6}
    assert evaluate_module(module, arrays) == expected
    assert not flatten_call_graph(module)


def test_a_reducer_that_is_also_called_is_preserved():
    module = optimize_and_verify(
        """x = f32[4] parameter(0) y = f32[] parameter(1) z = f32[] constant(0) c = f32[] call(y, y), to_apply=add
        r = f32[] reduce(x, z), dimensions={0}, to_apply=add ROOT f = f32[] fusion(c, r), kind=kLoop, calls=add""",
        ADD,
    )
    assert list_opcodes(module.entry) == ["add", "reduce", "add"]


def test_loops_and_branches_over_bare_arrays_get_tuples():
    module = optimize_and_verify(TWO_CALLERS, SHARED_LOOP)
    assert count_opcodes(module)["while"] == 6
    loops = [loop for c in module.get_computations() for loop in c.get_instructions() if loop.opcode == "while"]
    assert all(loop.operands[0].opcode == loop.called[1].root.opcode == "tuple" for loop in loops)


def test_nested_entry_tuples_are_flattened_with_their_donations():
    module = parse_entry(
        """p = (f32[2], (token[], s32[3])) parameter(0) q = f32[2] parameter(1)
        inner = (token[], s32[3]) get-tuple-element(p), index=1 a = f32[2] get-tuple-element(p), index=0
        s = f32[2] add(a, q) ROOT r = ((token[], s32[3]), f32[2]) tuple(inner, s)""",
        header=", input_output_alias={ {0,1}: (0, {1,1}), {1}: (1, {}) }",
    )
    optimize_module(module)
    assert [str(parameter.shape) for parameter in module.entry.parameters] == ["f32[2]", "s32[3]", "f32[2]"]
    assert str(module.entry.root.shape) == "(s32[3], f32[2])"
    assert set(module.donations) == {InputOutputAlias(1, (), (0,)), InputOutputAlias(2, (), (1,))}


def test_tokens_and_empty_arrays_leave_a_nested_loop_state():
    state = "(token[], (f32[0], s32[]))"
    read = f"""s = {state} parameter(0) t = token[] get-tuple-element(s), index=0
    u = (f32[0], s32[]) get-tuple-element(s), index=1 e = f32[0] get-tuple-element(u), index=0
    i = s32[] get-tuple-element(u), index=1 n = s32[] constant(9)"""
    module = optimize_and_verify(
        f"""i = s32[] parameter(0) e = f32[0] parameter(1) t = token[] after-all() u = (f32[0], s32[]) tuple(e, i)
        s = {state} tuple(t, u) ROOT w = {state} while(s), condition=test, body=body""",
        f"""test {{ {read} ROOT c = pred[] compare(i, n), direction=LT }}
        body {{ {read} j = s32[] add(i, n) k = s32[] add-dependency(j, t) f = f32[0] sine(e)
        v = (f32[0], s32[]) tuple(f, k) a = token[] after-all(t) ROOT r = {state} tuple(a, v) }}""",
    )
    assert str(get_only_instruction(module.entry, "while").shape) == "(s32[])"


def test_an_optimization_barrier_prevents_cse():
    module = optimize_and_verify("""x = f32[3] parameter(0) t = (f32[3]) tuple(x) b = (f32[3]) opt-barrier(t)
        y = f32[3] get-tuple-element(b), index=0 p = f32[3] sine(x) q = f32[3] sine(y) ROOT r = f32[3] add(p, q)""")
    assert list_opcodes(module.entry) == ["sine", "sine", "add"]


def test_bitcasts_follow_layouts_even_across_a_call():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    flat, twice_cast = optimize_and_evaluate(
        """x = s32[2,3]{1,0} parameter(0) c = s32[2,3]{0,1} copy(x) f = s32[6] fusion(c), kind=kLoop, calls=flatten
        b = s32[3,2]{0,1} bitcast(x) g = u32[2,3]{0,1} bitcast(b) ROOT r = (s32[6], u32[2,3]) tuple(f, g)""",
        "flatten { p = s32[2,3]{0,1} parameter(0) ROOT b = s32[6] bitcast(p) }",
        [x],
    )
    assert flat.tolist() == x.T.ravel().tolist()
    assert twice_cast.tolist() == x.reshape(3, 2).T.tolist()


def test_collectives_over_one_device_are_removed():
    module = optimize_and_verify(
        """x = f32[4] parameter(0) a = f32[4] all-reduce(x), replica_groups={{0}}, to_apply=add
        g = f32[4] all-gather(a), replica_groups={}, dimensions={0} i = u32[] replica-id()
        p = f32[4] collective-permute(g), source_target_pairs={{0,0}} ROOT r = (f32[4], u32[]) tuple(p, i)""",
        ADD,
    )
    assert list_opcodes(module.entry) == []


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ('f32[4] custom-call(x), custom_call_target="mine"', "mine"),
        ('token[] custom-call(x), custom_call_target="log", custom_call_has_side_effect=true', "log"),
        ("f32[4] negate(x), sharding={devices=[2]0,1}", "automatic partitioning"),
    ],
)
def test_errors_name_the_cause_and_the_source_line(instruction, message):
    text = f'x = f32[4] parameter(0) ROOT y = {instruction}, metadata={{source_file="model.py" source_line=12}}'
    with pytest.raises(UnsupportedError, match=message) as error_info:
        optimize_module(parse_entry(text, ADD))
    assert "model.py:12" in str(error_info.value)
