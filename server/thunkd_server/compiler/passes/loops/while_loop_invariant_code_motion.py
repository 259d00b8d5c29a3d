"""Loop-invariant code motion, and sinking of values that are cheaper to rematerialize in a loop than to store."""

from collections.abc import Callable

from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES, is_elementwise
from thunkd_server.compiler.passes.loops.while_loop import WhileLoop, clone_with_values
from thunkd_server.hlo.ir import Instruction

_MAX_SUNK_INSTRUCTIONS = 12
_MAX_SUNK_CONSTANT_BYTES = 1024

# These have no cost when fused into their users.
_ZERO_COST_OPCODES = frozenset(
    {"parameter", "constant", "iota", "broadcast", "reshape", "slice", "dynamic-slice", "tuple"}
)
# These fuse into their users, so they are hoisted only if their result is no larger than their inputs.
_DATA_MOVEMENT_OPCODES = frozenset({"transpose", "reverse", "concatenate", "pad", "gather"})
# A result of these that fits in cache is faster to load than to recompute.
_EXPENSIVE_OPCODES = frozenset({"atan2", "cosine", "erf", "exponential", "log", "power", "sine", "tan", "tanh"})
_MAX_HOISTED_TABLE_BYTES = 1 << 20
_CHEAP_OPCODES = frozenset(
    {"iota", "broadcast", "reshape", "convert", "compare", "select", "add", "multiply", "and", "or", "not"}
)


def _is_rematerializable(value: Instruction) -> bool:
    """Whether a few cheap operations compute `value` from iotas and small constants, as for a mask."""
    worklist = [value]
    for _ in range(_MAX_SUNK_INSTRUCTIONS):
        instruction = worklist.pop()
        is_small_constant = instruction.opcode == "constant" and instruction.shape.nbytes <= _MAX_SUNK_CONSTANT_BYTES
        if not is_small_constant and instruction.opcode not in _CHEAP_OPCODES:
            return False
        worklist += instruction.operands
        if not worklist:
            return True
    return False


def sink_value(value: Instruction, capture_value: Callable[[Instruction], Instruction]) -> Instruction:
    """Returns the equivalent of the outer `value` inside a loop or branch.

    `capture_value` returns the variable for an outer value that must be materialized.
    """
    if _is_rematerializable(value):
        return clone_with_values([value], {})[0]
    if value.opcode == "broadcast":
        return value.with_operands([capture_value(value.operands[0])])
    return capture_value(value)


def _can_hoist(instruction: Instruction, is_always_executed: bool) -> bool:
    if instruction.opcode in CONTROL_FLOW_OPCODES:
        return is_always_executed  # speculated control flow might not terminate
    return instruction.opcode not in ("opt-barrier", "custom-call")


def hoist_invariants(loop: WhileLoop, is_always_executed: bool) -> None:
    # For each invariant value, the size of the largest array that must be read to compute it.
    bytes_read = {variable: variable.shape.nbytes for variable in loop.next_values if loop.is_invariant(variable)}
    hoisted = []
    for instruction in loop.get_instructions():
        if instruction.opcode == "parameter" or not _can_hoist(instruction, is_always_executed):
            continue
        if not all(operand in bytes_read for operand in instruction.operands):
            continue
        size_bytes, opcode = instruction.shape.nbytes, instruction.opcode
        operand_bytes = [bytes_read[operand] for operand in instruction.operands]
        should_materialize = opcode in _EXPENSIVE_OPCODES and size_bytes <= _MAX_HOISTED_TABLE_BYTES
        is_fusible = (opcode in _DATA_MOVEMENT_OPCODES or is_elementwise(instruction)) and not should_materialize
        if opcode in _ZERO_COST_OPCODES or (
            is_fusible and size_bytes > (sum(operand_bytes) if opcode == "concatenate" else max(operand_bytes))
        ):
            bytes_read[instruction] = (
                size_bytes if opcode == "constant" else min(size_bytes, max(operand_bytes, default=0))
            )
        else:
            bytes_read[instruction] = size_bytes
            if not instruction.shape.is_tuple:
                hoisted.append(instruction)
    outer_values = clone_with_values(hoisted, loop.initial_values)
    loop.substitute_values(
        {inner_value: loop.add_invariant(value) for inner_value, value in zip(hoisted, outer_values, strict=True)}
    )
