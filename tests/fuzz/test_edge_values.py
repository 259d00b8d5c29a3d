"""Every exact elementwise operation and conversion on every pair of edge values, which random modules rarely cover."""

import numpy as np
import pytest

from tests.fuzz.compare import check_case
from tests.fuzz.data import ALL_TYPES, make_edge_values
from tests.fuzz.generator import build_case
from tests.fuzz.steps.elementwise import BOUND_PRESERVING_OPCODES, EXACT_OPCODES
from thunkd_server.compiler.passes.op_builder import HloOp, build_op
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape

REAL_TYPES = [dtype for dtype in ALL_TYPES if not dtype.is_complex]


@pytest.mark.parametrize("dtype", REAL_TYPES, ids=str)
def test_edge_values_agree_with_the_evaluator(device, dtype):
    grids = np.meshgrid(make_edge_values(dtype), make_edge_values(dtype))
    arguments = {parameter(index, Shape(dtype, (grid.size,))): grid.ravel() for index, grid in enumerate(grids)}
    x, y = map(HloOp, arguments)
    opcodes = [
        OPCODES[name] for name in sorted({*EXACT_OPCODES, *BOUND_PRESERVING_OPCODES, "add", "subtract", "multiply"})
    ]
    results = [build_op(opcode.name, *(x, y, x)[: opcode.arity]) for opcode in opcodes if dtype in opcode.types]
    results += [x < y, x >= y, x.ne(y), *map(x.astype, REAL_TYPES)]
    check_case(build_case([result.instruction for result in results], arguments), device)
