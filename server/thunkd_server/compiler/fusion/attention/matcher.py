"""Finds the attention score matrices of a computation: the values derived elementwise from the dots that feed a
softmax.
"""

from dataclasses import dataclass, field

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_gemm_shape
from thunkd_server.compiler.passes.hlo_query import get_combiner_opcode, get_splat_value
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

MAX_HEAD_DIM = 256
"""Bounds the contracting size of a score dot and the width of a consumer dot's result."""

_MAX_MATCHED_INSTRUCTIONS = 200
_ONE_TO_ONE_OPCODES = frozenset({*ELEMENTWISE, "reshape", "transpose"})


@dataclass(eq=False)
class AttentionMatch:
    scores: set[Instruction] = field(default_factory=set)
    reduces: list[Instruction] = field(default_factory=list)
    statistics: set[Instruction] = field(default_factory=set)
    """The reduces, which are sums and maxima of scores, and the values derived elementwise from them."""
    consumers: list[tuple[Instruction, int]] = field(default_factory=list)
    """The dots that read scores, each with the index of that operand."""
    normalised: dict[Instruction, Instruction] = field(default_factory=dict)
    """For each division by a softmax's sum, the multiplication by its reciprocal."""
    reciprocals: dict[Instruction, Instruction] = field(default_factory=dict)


def find_attention_matches(
    order: list[Instruction], users: dict[Instruction, list[Instruction]]
) -> list[AttentionMatch]:
    derived: set[Instruction] = set()
    for instruction in order:
        if _is_score_dot(instruction) or (
            instruction.opcode in _ONE_TO_ONE_OPCODES and not derived.isdisjoint(instruction.operands)
        ):
            derived.add(instruction)
    matches, seen = [], set[Instruction]()
    for instruction in order:
        if instruction.opcode == "exponential" and instruction in derived and instruction not in seen:
            scores = _find_connected_scores(instruction, derived, users)
            seen |= scores
            if len(scores) <= _MAX_MATCHED_INSTRUCTIONS and (match := _create_match(scores, users)):
                matches.append(match)
    index_of = {instruction: index_of for index_of, instruction in enumerate(order)}
    for match in matches:
        match.reduces.sort(key=index_of.__getitem__)
        match.consumers.sort(key=lambda consumer: index_of[consumer[0]])
    return matches


def _is_score_dot(instruction: Instruction) -> bool:
    if instruction.opcode != "dot" or not instruction.shape.dtype.is_float:
        return False
    gemm_shape = get_gemm_shape(instruction)
    return gemm_shape.k <= MAX_HEAD_DIM and min(gemm_shape.m, gemm_shape.n) > 1


def _find_connected_scores(
    start: Instruction, derived: set[Instruction], users: dict[Instruction, list[Instruction]]
) -> set[Instruction]:
    visited, worklist = {start}, [start]
    while worklist:
        value = worklist.pop()
        sources = () if value.opcode == "dot" else value.operands
        for other in (*sources, *(user for user in users[value] if user.opcode != "dot")):
            if other in derived and other not in visited:
                visited.add(other)
                worklist.append(other)
    return visited


def _create_match(scores: set[Instruction], users: dict[Instruction, list[Instruction]]) -> AttentionMatch | None:
    """Returns None if `scores` has a user other than a dot, a sum or a maximum, which forces materialization."""
    match = AttentionMatch(scores)
    for user in {user for value in scores for user in users[value] if user not in scores or user.opcode == "dot"}:
        indices = [index for index, operand in enumerate(user.operands) if operand in scores]
        if user.opcode == "dot" and len(indices) == 1 and user not in scores:
            match.consumers.append((user, indices[0]))
        elif user.opcode == "reduce" and get_combiner_opcode(user.called[0]) in ("add", "maximum"):
            match.reduces.append(user)
        else:
            return None
    if not match.consumers or not match.reduces:
        return None
    match.statistics.update(worklist := list(match.reduces))
    while worklist and len(match.statistics) <= _MAX_MATCHED_INSTRUCTIONS:
        next_users = [user for user in users[worklist.pop()] if user.opcode in _ONE_TO_ONE_OPCODES]
        worklist += [user for user in next_users if user not in match.statistics]
        match.statistics.update(next_users)
    for value in [value for value in scores if value.opcode == "divide"]:
        _replace_divide_with_reciprocal(match, value)
    return match


def _skip_value_preserving_ops(value: Instruction) -> Instruction:
    """Skips converts, reshapes, broadcasts, and a maximum with -inf."""
    while value.opcode in ("convert", "reshape", "broadcast") or (
        value.opcode == "maximum" and get_splat_value(value.operands[1]) == -float("inf")
    ):
        value = value.operands[0]
    return value


def _is_softmax_sum(value: Instruction) -> bool:
    """Whether it adds up exp(x - max(x)), and so is at least one."""
    if value.opcode != "reduce" or get_combiner_opcode(value.called[0]) != "add":
        return False
    exponential = _skip_value_preserving_ops(value.operands[0])
    if exponential.opcode != "exponential" or exponential.operands[0].opcode != "subtract":
        return False
    scores, shift = exponential.operands[0].operands
    maximum = _skip_value_preserving_ops(shift)
    if maximum.opcode != "reduce" or get_combiner_opcode(maximum.called[0]) != "maximum":
        return False
    is_same_reduction = maximum.operands[0] is scores and maximum.attrs["dimensions"] == value.attrs["dimensions"]
    return is_same_reduction and get_splat_value(maximum.operands[1]) == -float("inf")


def _replace_divide_with_reciprocal(match: AttentionMatch, division: Instruction) -> None:
    numerator, broadcast = division.operands
    if broadcast.opcode != "broadcast" or broadcast.operands[0] not in match.statistics:
        return
    denominator, dtype = broadcast.operands[0], DType.F64 if division.shape.dtype is DType.F64 else DType.F32
    if not _is_softmax_sum(_skip_value_preserving_ops(denominator)):
        return
    if denominator not in match.reciprocals:
        reciprocal = 1.0 / HloOp(denominator).astype(dtype)
        match.reciprocals[denominator] = reciprocal.instruction
        match.statistics.update((reciprocal.instruction, reciprocal.instruction.operands[1]))
    scale = HloOp(match.reciprocals[denominator]).broadcast(broadcast.shape.dims, broadcast.attrs["dimensions"])
    product = HloOp(numerator).astype(dtype) * scale
    match.normalised[division] = product.astype(division.shape.dtype).instruction
    match.scores.update((product.instruction, match.normalised[division]))
    if numerator in match.scores:
        match.scores.add(product.instruction.operands[0])
