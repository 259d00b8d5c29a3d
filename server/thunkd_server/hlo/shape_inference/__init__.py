"""Shape inference. The verifier and the builder use the same rules, so the two cannot drift.

A rule checks an instruction's operands, attributes and called computations, and returns the shape that it must have.
Where the operands leave part of the result open, such as a reshape's dimensions, it reads the declared shape.
"""

from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference import (
    collectives,
    control_flow,
    data_movement,
    elementwise,
    linear_algebra,
    reductions,
)
from thunkd_server.hlo.shape_inference.checks import ShapeRule

RULES: dict[str, ShapeRule] = {
    **elementwise.RULES,
    **control_flow.RULES,
    **data_movement.RULES,
    **reductions.RULES,
    **linear_algebra.RULES,
    **collectives.RULES,
}


def infer_shape(instruction: Instruction) -> Shape:
    return RULES[instruction.opcode](instruction)
