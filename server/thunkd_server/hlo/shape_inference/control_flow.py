"""Shape rules of constants, tuples, control flow, custom calls and random number generation."""

from thunkd_proto.dtypes import BY_NUMPY, DType
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape, ShapeIndex
from thunkd_server.hlo.shape_inference.checks import (
    ShapeRule,
    check_dimensions,
    check_parameters,
    check_shape,
    check_signature,
    get_declared_array_shape,
    get_declared_shape,
    get_operand_shapes,
    require,
)


def get_subshape(shape: Shape, index: ShapeIndex) -> Shape:
    for tuple_index in index:
        require(0 <= tuple_index < len(shape.elements), "{} has no element {}", shape, tuple_index)
        shape = shape.elements[tuple_index]
    return shape


def _infer_constant(instruction: Instruction) -> Shape:
    literal = instruction.attrs["literal"]
    return Shape(BY_NUMPY[literal.dtype] if literal.itemsize else DType.TOKEN, literal.shape)


def _infer_iota(instruction: Instruction) -> Shape:
    shape = get_declared_array_shape(instruction)
    check_dimensions("iota_dimension", [instruction.attrs["dimension"]], shape.rank)
    return shape


def _infer_add_dependency(instruction: Instruction) -> Shape:
    value, token = get_operand_shapes(instruction)
    check_shape("the second operand", token, Shape(DType.TOKEN))
    return value


def _infer_call(instruction: Instruction) -> Shape:
    check_parameters(instruction.called[0], get_operand_shapes(instruction))
    return instruction.called[0].root.shape


def _infer_while(instruction: Instruction) -> Shape:
    state = instruction.operands[0].shape
    condition, body = instruction.called
    check_signature(condition, [state], Shape(DType.PRED))
    check_signature(body, [state], state)
    return state


def _infer_conditional(instruction: Instruction) -> Shape:
    selector, *arguments = get_operand_shapes(instruction, min_count=2)
    branches = instruction.called
    require(len(branches) == len(arguments), "expected an operand for each of the {} branches", len(branches))
    if selector != Shape(DType.PRED) or len(branches) != 2:
        check_shape("the branch index", selector, Shape(DType.S32))
    for branch, argument in zip(branches, arguments, strict=True):
        check_signature(branch, [argument], branches[0].root.shape)
    return branches[0].root.shape


def _infer_custom_call(instruction: Instruction) -> Shape:
    shape, operands = get_declared_shape(instruction), get_operand_shapes(instruction)
    require(1 <= instruction.attrs["api_version"] <= 4, "unknown api_version {}", instruction.attrs["api_version"])
    aliasing = instruction.attrs["output_aliasing"]
    for output_index, operand_number, operand_index in aliasing:
        require(
            0 <= operand_number < len(operands), "an output aliases operand {}, which does not exist", operand_number
        )
        check_shape(
            "an aliased output",
            get_subshape(shape, output_index),
            get_subshape(operands[operand_number], operand_index),
        )
    distinct = len({alias[0] for alias in aliasing}) == len({alias[1:] for alias in aliasing}) == len(aliasing)
    require(distinct, "an output or operand is aliased twice")
    if (layouts := instruction.attrs["operand_layouts"]) is not None:
        require(len(layouts) == len(operands), "expected a layout for each of the {} operands", len(operands))
        for layout, operand in zip(layouts, operands, strict=True):
            require(sorted(layout) == list(range(operand.rank)), "{} is no layout of {}", list(layout), operand)
    return shape


def _infer_rng_bit_generator(instruction: Instruction) -> Shape:
    state, result, algorithm = (
        instruction.operands[0].shape,
        get_declared_shape(instruction),
        instruction.attrs["algorithm"],
    )
    require(algorithm in ("rng_default", "rng_three_fry", "rng_philox"), "unknown algorithm {!r}", algorithm)
    require(state.dims in ((2,), (3,)), "the state must be u64[2] or u64[3], got {}", state)
    require(len(result.elements) == 2, "the result must be a tuple of the state and the bits, got {}", result)
    bits = result.elements[1]
    require(bits.dtype.bits >= 8 and not bits.dtype.is_complex, "cannot generate bits of the shape {}", bits)
    return Shape.make_tuple([state, bits])


def _infer_rng(instruction: Instruction) -> Shape:
    shape, distribution = get_declared_array_shape(instruction), instruction.attrs["distribution"]
    require(distribution in ("rng_uniform", "rng_normal"), "unknown distribution {!r}", distribution)
    require(distribution == "rng_uniform" or shape.dtype.is_float, "a normal distribution needs a float type")
    for operand in instruction.operands:
        check_shape("each operand", operand.shape, Shape(shape.dtype))
    return shape


def _infer_view(instruction: Instruction) -> Shape:
    operand, shape = instruction.operands[0].shape, get_declared_array_shape(instruction)
    require(operand.nbytes == shape.nbytes, "{} and {} differ in size", operand, shape)
    return shape


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(("parameter", "library-call", "product"), get_declared_shape),
    **dict.fromkeys(("copy", "opt-barrier", "domain"), lambda instruction: instruction.operands[0].shape),
    **dict.fromkeys(("call", "fusion", "kernel"), _infer_call),
    "constant": _infer_constant,
    "iota": _infer_iota,
    "tuple": lambda instruction: Shape.make_tuple(get_operand_shapes(instruction)),
    "get-tuple-element": lambda instruction: get_subshape(instruction.operands[0].shape, (instruction.attrs["index"],)),
    "after-all": lambda instruction: Shape(DType.TOKEN),
    "add-dependency": _infer_add_dependency,
    "while": _infer_while,
    "conditional": _infer_conditional,
    "custom-call": _infer_custom_call,
    "rng-bit-generator": _infer_rng_bit_generator,
    "rng": _infer_rng,
    "view": _infer_view,
}
