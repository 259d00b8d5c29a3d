"""Online softmax: one pass finds a row's maximum while it accumulates terms that are relative to it."""

from thunkd_server.compiler.codegen.emitters.gemm.attention.spec import AttentionSpec, get_pass_instructions
from thunkd_server.compiler.passes.hlo_query import get_combiner_opcode
from thunkd_server.hlo.ir import Instruction


def find_online_maximum(spec: AttentionSpec) -> Instruction | None:
    """Returns the max reduction if the next pass only sums multiples of exp(x - max(x)), so a new maximum only
    rescales.
    """
    if len(spec.passes) != 2 or len(spec.passes[0].reduces) != 1:
        return None
    (maximum,), last_pass = spec.passes[0].reduces, spec.passes[1]
    combiner_opcodes = {get_combiner_opcode(reduce.called[0]) for reduce in last_pass.reduces}
    if get_combiner_opcode(maximum.called[0]) != "maximum" or not combiner_opcodes <= {"add"}:
        return None
    dependent, proportional = {maximum}, set[Instruction]()
    for value in get_pass_instructions(last_pass.terms):
        if value.opcode not in ("dot", "reduce") and not dependent.isdisjoint(value.operands):
            dependent.add(value)
            if _is_weight(value, maximum) or _is_proportional(value, dependent, proportional):
                proportional.add(value)
    return maximum if proportional.issuperset(last_pass.terms) else None


def _is_weight(value: Instruction, maximum: Instruction) -> bool:
    if value.opcode != "exponential" or value.operands[0].opcode != "subtract":
        return False
    scores, shift = value.operands[0].operands
    return scores is maximum.operands[0] and shift.opcode == "broadcast" and shift.operands[0] is maximum


def _is_proportional(value: Instruction, dependent: set[Instruction], proportional: set[Instruction]) -> bool:
    """Whether it is proportional to its one operand that depends on the maximum. A select is not: it hides NaN."""
    dependent_indices = [index for index, operand in enumerate(value.operands) if operand in dependent]
    if len(dependent_indices) > 1 or value.operands[dependent_indices[0]] not in proportional:
        return False
    match value.opcode:
        case "convert":
            return value.shape.dtype.is_float and value.shape.dtype.bits >= 16
        case "divide":
            return dependent_indices == [0]
    return value.opcode in ("multiply", "negate")
