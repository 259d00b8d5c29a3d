"""Flattens the tuples at computation boundaries, so that each array there has a single index."""

from collections.abc import Callable, Iterator, Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES
from thunkd_server.compiler.passes.op_builder import empty, get_tuple_element, make_tuple
from thunkd_server.compiler.passes.rewriter import Rewriter, RuleSet, substitute_operands
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation, InputOutputAlias, Instruction, Module
from thunkd_server.hlo.shape import Shape

LeafFilter = Callable[[Shape], bool]

RULES = RuleSet()


@RULES.register("get-tuple-element")
def fold_get_tuple_element(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    return operand.operands[instruction.attrs["index"]] if operand.opcode == "tuple" else None


def flatten_tuples(module: Module) -> bool:
    """Makes while and conditional pass flat tuples of non-empty arrays, and flattens the entry's signature."""
    changed = _flatten_entry(module)
    for computation in module.get_computations():
        control_flow = [
            instruction for instruction in computation.get_instructions() if instruction.opcode in CONTROL_FLOW_OPCODES
        ]
        if control_flow:
            changed |= Rewriter(RULES).run(computation, {old: _flatten_control_flow(old) for old in control_flow})
    return changed


def _is_array(shape: Shape) -> bool:
    return shape.dtype is not DType.TOKEN


def _has_bytes(shape: Shape) -> bool:
    return shape.nbytes > 0


def _iterate_leaves(value: Instruction, leaf_filter: LeafFilter) -> Iterator[Instruction]:
    if value.shape.is_tuple:
        for index in range(len(value.shape.elements)):
            yield from _iterate_leaves(
                value.operands[index] if value.opcode == "tuple" else get_tuple_element(value, index), leaf_filter
            )
    elif leaf_filter(value.shape):
        yield value


def _assemble_tuple(shape: Shape, leaves: Iterator[Instruction], leaf_filter: LeafFilter) -> Instruction:
    """The inverse of `_iterate_leaves`."""
    if shape.is_tuple:
        return make_tuple(_assemble_tuple(element, leaves, leaf_filter) for element in shape.elements)
    if leaf_filter(shape):
        return next(leaves)
    return empty(shape).instruction if _is_array(shape) else create_instruction("after-all")


def _unflatten_tuple(shape: Shape, flat: Instruction) -> Instruction:
    return _assemble_tuple(shape, _iterate_leaves(flat, _has_bytes), _has_bytes)


def _set_parameters(computation: Computation, parameters: Sequence[Instruction], values: Sequence[Instruction]) -> None:
    """Sets `computation.parameters`, and replaces the uses of the old parameters with `values`."""
    replacements = dict(zip(computation.parameters, values, strict=True))
    substitute_operands(computation.get_instructions(), replacements)
    computation.parameters, computation.root = tuple(parameters), replacements.get(computation.root, computation.root)


def _flatten_callee(callee: Computation, argument: Shape, *, flatten_root: bool = True) -> None:
    flat = parameter(0, argument)
    _set_parameters(callee, [flat], [_unflatten_tuple(callee.parameters[0].shape, flat)])
    if flatten_root:
        callee.root = make_tuple(_iterate_leaves(callee.root, _has_bytes))


def _flatten_control_flow(instruction: Instruction) -> Instruction:
    if instruction.opcode == "while":
        initial_state = make_tuple(_iterate_leaves(instruction.operands[0], _has_bytes))
        condition, body = instruction.called
        _flatten_callee(condition, initial_state.shape, flatten_root=False)
        _flatten_callee(body, initial_state.shape)
        flat = create_instruction("while", initial_state, called=instruction.called, shape=initial_state.shape)
    else:
        selector, *nested_arguments = instruction.operands
        arguments = [make_tuple(_iterate_leaves(argument, _has_bytes)) for argument in nested_arguments]
        for branch, argument in zip(instruction.called, arguments, strict=True):
            _flatten_callee(branch, argument.shape)
        shape = instruction.called[0].root.shape
        flat = create_instruction("conditional", selector, *arguments, called=instruction.called, shape=shape)
    flat.name, flat.metadata = instruction.name, instruction.metadata
    return _unflatten_tuple(instruction.shape, flat)


def _flatten_entry(module: Module) -> bool:
    entry = module.entry
    old_signature = Shape.make_tuple(old.shape for old in entry.parameters), entry.root.shape, entry.root.opcode
    inputs = [
        (old, shape_index, shape)
        for old in entry.parameters
        for shape_index, shape in old.shape.iter_leaves()
        if _is_array(shape)
    ]
    outputs = [shape_index for shape_index, shape in entry.root.shape.iter_leaves() if _is_array(shape)]

    input_indices = {
        (old.attrs["number"], shape_index): flat_index for flat_index, (old, shape_index, _) in enumerate(inputs)
    }
    output_indices = {shape_index: (flat_index,) for flat_index, shape_index in enumerate(outputs)}
    module.donations = tuple(
        InputOutputAlias(
            input_indices[key], (), None if old.output_index is None else output_indices.get(old.output_index)
        )
        for old in module.donations
        if (key := (old.parameter, old.parameter_index)) in input_indices
    )

    if any(old.shape.is_tuple or not _is_array(old.shape) for old in entry.parameters):
        parameters = [parameter(flat_index, shape) for flat_index, (_, _, shape) in enumerate(inputs)]
        for new, (old, shape_index, _) in zip(parameters, inputs, strict=True):
            new.name, new.metadata = "_".join([old.name, *map(str, shape_index)]), old.metadata
        leaves = iter(parameters)
        _set_parameters(entry, parameters, [_assemble_tuple(old.shape, leaves, _is_array) for old in entry.parameters])
    results = tuple(_iterate_leaves(entry.root, _is_array))
    if entry.root.opcode != "tuple" or results != entry.root.operands:
        entry.root = make_tuple(results)
    return old_signature != (Shape.make_tuple(new.shape for new in entry.parameters), entry.root.shape, "tuple")
