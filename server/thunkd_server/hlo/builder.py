"""Instruction constructors."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.opcodes import OPCODES, REQUIRED
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference import infer_shape
from thunkd_server.hlo.shape_inference.checks import UNDECLARED


def create_instruction(
    opcode: str, *operands: Instruction, called: Iterable[Computation] = (), shape: Shape | None = None, **attrs: Any
) -> Instruction:
    """Creates an instruction, with defaults for omitted `attrs`.

    `shape` is inferred if None, and otherwise not checked.
    """
    defaults = OPCODES[opcode].attrs
    if defaults or attrs:
        attrs = {**defaults, **attrs}
        if len(attrs) != len(defaults) or any(value is REQUIRED for value in attrs.values()):
            raise TypeError(f"{opcode} takes the attributes {list(defaults)}")
    instruction = Instruction(opcode, shape or UNDECLARED, operands, attrs, tuple(called))
    if shape is None:
        instruction.shape = infer_shape(instruction)
    return instruction


def parameter(number: int, shape: Shape) -> Instruction:
    return create_instruction("parameter", shape=shape, number=number)


def constant(value: npt.ArrayLike, dtype: DType | None = None) -> Instruction:
    return create_instruction("constant", literal=np.asarray(value, dtype and dtype.numpy))
