"""Queries on HLO instructions that several passes share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.evaluator import evaluate_instruction
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

CONTROL_FLOW_OPCODES = frozenset({"while", "conditional"})
SCALAR_CALLER_OPCODES = frozenset({"reduce", "reduce-window", "select-and-scatter", "scatter", "sort", "prefix-scan"})


def get_splat_literal(instruction: Instruction) -> np.ndarray | None:
    """Returns the literal of a scalar constant or of a broadcast of one, otherwise None."""
    if instruction.opcode == "broadcast":
        instruction = instruction.operands[0]
    if instruction.opcode == "constant" and not instruction.shape.dims:
        return instruction.attrs["literal"]
    return None


def get_splat_value(instruction: Instruction) -> Any:
    """Like `get_splat_literal`, but returns a Python number."""
    literal = get_splat_literal(instruction)
    return None if literal is None else literal.item()


def is_same_splat(a: Instruction, b: Instruction) -> bool:
    first, second = get_splat_literal(a), get_splat_literal(b)
    return first is not None and second is not None and first.tobytes() == second.tobytes()


def get_integer_limits(dtype: DType) -> tuple[int, int]:
    if dtype.is_signed:
        return -(1 << (dtype.bits - 1)), (1 << (dtype.bits - 1)) - 1
    return 0, (1 << dtype.bits) - 1


def can_represent(wide: DType, narrow: DType) -> bool:
    """Whether converting from `narrow` to `wide` is lossless."""
    if narrow is wide or narrow is DType.PRED:
        return True
    if narrow.is_integer and wide.is_integer:
        (wide_low, wide_high), (low, high) = get_integer_limits(wide), get_integer_limits(narrow)
        return wide_low <= low and high <= wide_high
    if narrow.is_integer and wide.is_float:
        return narrow.bits <= wide.limits.nmant + 1
    return narrow.is_float and wide.is_float and narrow.bits < wide.bits


def is_elementwise(instruction: Instruction) -> bool:
    return instruction.opcode in ELEMENTWISE and instruction.shape.dims == instruction.operands[0].shape.dims


def is_scalar_computation(computation: Computation) -> bool:
    """Whether `computation` contains only elementwise operations on scalars, and optionally a root tuple."""
    for instruction in computation.get_instructions():
        if instruction is computation.root and instruction.opcode == "tuple":
            continue
        if instruction.shape.dims or instruction.shape.is_tuple:
            return False
        if instruction.opcode not in ELEMENTWISE and instruction.opcode not in ("parameter", "constant"):
            return False
    return True


def get_combiner_opcode(computation: Computation) -> str | None:
    """Returns the root's opcode if `computation` applies one operation to its two parameters, otherwise None."""
    root = computation.root
    is_simple = len(computation.parameters) == len(root.operands) == 2
    return root.opcode if is_simple and set(root.operands) == set(computation.parameters) else None


def is_idempotent(combiner: Computation, inits: Sequence[Instruction]) -> bool:
    """Whether `inits` are constants for which combiner(inits, inits) == inits, as for an identity element.

    A reduction may then apply `inits` any number of times, provided that it applies them at least once.
    """
    if any(init.opcode != "constant" for init in inits):
        return False
    literals = [init.attrs["literal"] for init in inits]
    values = dict(zip(combiner.parameters, literals * 2, strict=True))
    evaluate_instructions(values, combiner.get_instructions())
    return all(
        values[output].tobytes() == literal.tobytes()
        for output, literal in zip(combiner.get_outputs(), literals, strict=True)
    )


def evaluate_instructions(values: dict[Instruction, Any], instructions: Sequence[Instruction]) -> None:
    """Evaluates each of `instructions` (a post order) that is missing from `values`, and stores the result there."""
    for instruction in instructions:
        if instruction not in values:
            values[instruction] = evaluate_instruction(
                instruction, [values[operand] for operand in instruction.operands]
            )


def create_unsupported_error(instruction: Instruction, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{instruction.format_description()}: {reason}")
