"""Constant folding. It never creates a constant larger than its input constants."""

import numpy as np

from thunkd_server.compiler.passes.hlo_query import evaluate_instructions
from thunkd_server.compiler.passes.op_builder import constant
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction, get_post_order
from thunkd_server.hlo.opcodes import ELEMENTWISE

_FOLDABLE_OPCODES = ELEMENTWISE | {
    "reshape",
    "transpose",
    "reverse",
    "slice",
    "concatenate",
    "dynamic-slice",
    "reduce",
    "dot",
}
_SPLAT_CHUNK_ELEMENTS = 1 << 16
_FOLD_BUDGET_FACTOR = 64
_MAX_SCALAR_BYTES = 16  # scalars are always folded, since indices and trip counts depend on it


def build_folding_rules(max_bytes: int) -> RuleSet:
    """`max_bytes` is the size of the largest operand or result that is folded."""
    constant_folder = _ConstantFolder(max(max_bytes, _MAX_SCALAR_BYTES))
    return RuleSet(
        {
            "constant": [rewrite_splat_as_broadcast],
            **{opcode: [constant_folder.fold_instruction] for opcode in _FOLDABLE_OPCODES},
        }
    )


def rewrite_splat_as_broadcast(instruction: Instruction) -> Instruction | None:
    literal = instruction.attrs["literal"]
    if literal.ndim == 0 or literal.size == 0:
        return None
    first = literal.flat[:1]
    pattern = first.tobytes()  # bytes, because NaN equals itself here and the two zeros differ
    if literal.flat[literal.size - 1 :].tobytes() != pattern:
        return None
    for start in range(0, literal.size, _SPLAT_CHUNK_ELEMENTS):
        chunk = literal.flat[start : start + _SPLAT_CHUNK_ELEMENTS]
        if chunk.tobytes() != pattern * chunk.size:
            return None
    return constant(first.reshape(())).broadcast(literal.shape).instruction


def _count_literal_elements(instruction: Instruction) -> int | None:
    """Returns the number of literal elements behind `instruction`, or None if it is not constant."""
    if instruction.opcode == "broadcast":
        instruction = instruction.operands[0]
    if instruction.opcode == "constant":
        return instruction.shape.size
    return 0 if instruction.opcode == "iota" else None


class _ConstantFolder:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        # The rewriter retains every intermediate literal of a chain of folds, so their total size is limited too.
        self._remaining_bytes = max_bytes * _FOLD_BUDGET_FACTOR

    def fold_instruction(self, instruction: Instruction) -> Instruction | None:
        literal_element_count, bytes_read = 0, 0
        for operand in instruction.operands:
            element_count = _count_literal_elements(operand)
            if element_count is None or operand.shape.nbytes > self._max_bytes:
                return None
            literal_element_count += element_count
            bytes_read += operand.shape.nbytes if operand.shape.dims else 0
        shape = instruction.shape
        if (
            shape.is_tuple
            or shape.size > max(literal_element_count, 1)
            or shape.nbytes > self._max_bytes
            or bytes_read > self._remaining_bytes
        ):
            return None
        self._remaining_bytes -= bytes_read
        values: dict[Instruction, np.ndarray] = {}
        evaluate_instructions(values, get_post_order([instruction]))
        return constant(np.array(values[instruction], order="C")).instruction
