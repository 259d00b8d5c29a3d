"""Expands the collectives of a single-device program, where every replica group has one member."""

from thunkd_server.compiler.passes.hlo_query import create_unsupported_error
from thunkd_server.compiler.passes.op_builder import full, get_operands, pack_results
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import OPCODES

RULES = RuleSet()

COLLECTIVE_OPCODES = frozenset(name for name, opcode in OPCODES.items() if opcode.category == "collectives")


@RULES.register(*COLLECTIVE_OPCODES)
def expand_single_device_collective(instruction: Instruction) -> Instruction | None:
    if not instruction.operands:  # replica-id, partition-id
        return full(0, instruction.shape.dtype).instruction
    operands = get_operands(instruction)
    if instruction.attrs.get("source_target_pairs") == ():  # a device with no source receives zeros
        operands = [full(0, operand.dtype, operand.dims) for operand in operands]
    result = pack_results(instruction.shape, operands).instruction
    if result.shape != instruction.shape:
        raise create_unsupported_error(
            instruction, "its shapes are for several devices, and the module does not say how many"
        )
    return result
