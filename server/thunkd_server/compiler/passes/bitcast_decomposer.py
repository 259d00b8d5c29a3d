"""Decomposes `bitcast`, whose semantics depend on layouts, into layout-independent operations."""

from thunkd_server.compiler.passes.op_builder import HloOp, reinterpret_bits
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.hlo.ir import Instruction, Module
from thunkd_server.hlo.shape import Shape


def expand_bitcasts(module: Module) -> bool:
    """Also drops the layouts. Must run before any pass that replaces an operand, which would lose its layout."""
    changed = False
    for computation in module.get_computations():
        instructions = computation.get_instructions()
        bitcasts = [instruction for instruction in instructions if instruction.opcode == "bitcast"]
        changed |= replace_instructions(computation, {bitcast: _decompose_bitcast(bitcast) for bitcast in bitcasts})
        for instruction in instructions:
            if instruction.shape.layout is not None and instruction.opcode != "custom-call":
                instruction.shape, changed = Shape(instruction.shape.dtype, instruction.shape.dims), True
    return changed


def _get_major_to_minor(shape: Shape) -> list[int]:
    return list(range(shape.rank) if shape.layout is None else reversed(shape.layout))


def _decompose_bitcast(bitcast: Instruction) -> Instruction:
    operand, result_shape = HloOp(bitcast.operands[0]), bitcast.shape
    physical = operand.transpose(_get_major_to_minor(operand.shape))
    order = _get_major_to_minor(result_shape)
    physical = reinterpret_bits(physical, result_shape.with_dims(result_shape.dims[dim] for dim in order))
    return physical.transpose(order.index(dim) for dim in range(result_shape.rank)).instruction
