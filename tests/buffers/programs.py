"""Builds HLO whose fusions have operands, results and aliasing but no semantics."""

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Computation, InputOutputAlias, Instruction, Module
from thunkd_server.hlo.shape import Shape

SIZE_BYTES = 1024


def make_byte_shape(size=SIZE_BYTES):
    return Shape(DType.U8, (size,))


def constant(size=SIZE_BYTES):
    return Instruction("constant", make_byte_shape(size), attrs={"literal": np.zeros(size, np.uint8)})


def make_tuple(elements):
    return Instruction("tuple", Shape.make_tuple(element.shape for element in elements), tuple(elements))


def unpack_tuple(tuple_instruction):
    shapes = enumerate(tuple_instruction.shape.elements)
    return [Instruction("get-tuple-element", shape, (tuple_instruction,), {"index": index}) for index, shape in shapes]


def bitcast(operand):
    return Instruction("view", operand.shape, (operand,))


def make_fusion(operands, sizes, in_place=(), may_share=(), workspace=0):
    """Returns the outputs of a new fusion, one for each of `sizes`."""
    attrs = {"in_place": in_place, "may_share": may_share, "workspace": workspace}
    fused = Computation((), constant(1))
    return unpack_tuple(
        Instruction("kernel", Shape.make_tuple(map(make_byte_shape, sizes)), tuple(operands), attrs, (fused,))
    )


def make_opaque_fusion(*operands, size=SIZE_BYTES):
    """Any output element may depend on any input element."""
    return make_fusion(operands, [size])[0]


def make_elementwise_fusion(*operands):
    return make_fusion(operands, [operands[0].shape.size], may_share=[(0, i) for i in range(len(operands))])[0]


def make_in_place_update(target, *others):
    return make_fusion([target, *others], [target.shape.size], in_place=[(0, 0)])[0]


def _build_computation(operand, build):
    parameter = Instruction("parameter", operand.shape, attrs={"number": 0})
    root = build(*unpack_tuple(parameter))
    return Computation((parameter,), root if isinstance(root, Instruction) else make_tuple(root))


def while_loop(state, body, condition=lambda *state: make_opaque_fusion(state[0], size=1), trip_count=None):
    operand = make_tuple(state)
    called = (_build_computation(operand, condition), _build_computation(operand, body))
    return unpack_tuple(Instruction("while", operand.shape, (operand,), {"trip_count": trip_count}, called))


def conditional(selector, *branches):
    """Each of `branches` is a pair: its arguments, and a function that builds its results from them."""
    operands = [make_tuple(arguments) for arguments, _ in branches]
    called = tuple(_build_computation(operand, build) for operand, (_, build) in zip(operands, branches, strict=True))
    return unpack_tuple(Instruction("conditional", called[0].root.shape, (selector, *operands), called=called))


def build_module(build, sizes, donations=None):
    """`donations` maps a parameter to its result, or to None."""
    parameters = tuple(
        Instruction("parameter", make_byte_shape(size), attrs={"number": n}) for n, size in enumerate(sizes)
    )
    donated = [InputOutputAlias(p, (), None if r is None else (r,)) for p, r in (donations or {}).items()]
    return Module(Computation(parameters, make_tuple(build(*parameters))), donations=tuple(donated))


def get_workspace_sizes(instruction):
    size = 8 if instruction.opcode == "while" else instruction.attrs["workspace"]
    return [size] if size else []
