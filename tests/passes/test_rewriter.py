import pytest

from tests.passes.helpers import list_opcodes, parse_entry
from thunkd.errors import InternalError
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.compiler.passes.pass_pipeline import Pass, run_pipeline
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import OpMetadata

NEGATE = "x = f32[3] parameter(0) ROOT y = f32[3] negate(x)"


def test_what_a_rule_builds_is_rewritten_too_and_inherits_the_metadata():
    entry = parse_entry(NEGATE).entry
    entry.root.metadata = source = OpMetadata("neg", "model.py", 7)
    rules = RuleSet({"negate": [lambda old: create_instruction("abs", create_instruction("sine", *old.operands))]})
    rules += RuleSet({"sine": [lambda old: create_instruction("cosine", *old.operands)]})
    assert apply_rules(entry, rules)
    assert list_opcodes(entry) == ["cosine", "abs"]
    assert [instruction.metadata for instruction in entry.get_instructions()[1:]] == [source, source]
    assert not apply_rules(entry, rules)


def test_a_chain_far_deeper_than_the_stack():
    entry = parse_entry(NEGATE).entry
    for _ in range(20_000):
        entry.root = (-HloOp(entry.root)).instruction
    assert apply_rules(entry, RuleSet({"negate": [lambda old: old.operands[0]]}))
    assert entry.root is entry.parameters[0]


@pytest.mark.parametrize(
    "rule", [lambda old: old.with_operands(old.operands), lambda old: create_instruction("abs", old)]
)
def test_rules_that_never_end_are_reported(rule):
    with pytest.raises(InternalError):
        apply_rules(parse_entry(NEGATE).entry, RuleSet({"negate": [rule]}))


def test_each_pass_runs_over_the_whole_group_before_the_next():
    modules, events = [parse_entry(NEGATE), parse_entry(NEGATE)], []
    passes = [Pass("first", lambda module: module is modules[1]), Pass("second", lambda module: False)]
    assert run_pipeline(
        passes, modules, observer=lambda name, m, changed: events.append((name, modules.index(m), changed))
    )
    assert events == [("first", 0, False), ("first", 1, True), ("second", 0, False), ("second", 1, False)]


def test_a_pass_that_breaks_the_module_is_named():
    def shrink(module):
        module.entry.root.shape = module.entry.root.shape.with_dims([2])
        return True

    with pytest.raises(InternalError, match="the pass shrink"):
        run_pipeline([Pass("shrink", shrink)], [parse_entry(NEGATE)], verify_each=True)
