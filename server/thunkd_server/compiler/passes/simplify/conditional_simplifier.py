"""Simplifies conditionals, and removes those that need no control flow."""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import get_splat_value
from thunkd_server.compiler.passes.op_builder import HloOp, pack_tuple, where
from thunkd_server.compiler.passes.rewriter import RuleSet, inline_computation
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Instruction

RULES = RuleSet()
SCALAR_RULES = RuleSet()
"""For scalar computations (reducers, comparators), which cannot contain control flow."""


@RULES.register("conditional")
def inline_constant_branch(instruction: Instruction) -> Instruction | None:
    selector, *arguments = instruction.operands
    value = 0 if len(arguments) == 1 else get_splat_value(selector)
    if value is None:
        return None
    index = int(not value) if selector.shape.dtype is DType.PRED else value
    if not 0 <= index < len(arguments):
        index = len(arguments) - 1
    return inline_computation(instruction.called[index], [arguments[index]])


@RULES.register("conditional")
def fold_predicate_branch_index(instruction: Instruction) -> Instruction | None:
    selector, *arguments = instruction.operands
    if len(arguments) != 2 or selector.opcode != "convert" or selector.operands[0].shape.dtype is not DType.PRED:
        return None
    called = reversed(instruction.called)
    return create_instruction(
        "conditional", selector.operands[0], *reversed(arguments), called=called, shape=instruction.shape
    )


@SCALAR_RULES.register("conditional")
def rewrite_conditional_as_select(instruction: Instruction) -> Instruction | None:
    selector = HloOp(instruction.operands[0])
    pairs = zip(instruction.called, instruction.operands[1:], strict=True)
    *branches, results = [HloOp(inline_computation(branch, [argument])).unpack_tuple() for branch, argument in pairs]
    for index, branch in enumerate(branches):
        is_taken = selector if selector.dtype is DType.PRED else selector.eq(index)
        results = [
            where(is_taken, taken_value, other_value) for taken_value, other_value in zip(branch, results, strict=True)
        ]
    return pack_tuple(results).instruction
