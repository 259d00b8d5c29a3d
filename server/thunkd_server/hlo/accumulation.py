"""Sums of floats narrower than f32 accumulate in f32 and round once. The compiler and the evaluator share this rule."""

from collections.abc import Collection
from dataclasses import replace

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape import Shape

ACCUMULATING_OPCODES = frozenset({"reduce", "reduce-window", "prefix-scan", "scan", "scatter", "select-and-scatter"})

_ADDING_OPCODES = frozenset({"add", "subtract", "fma"})
_BIT_EXACT_OPCODES = frozenset({"bitcast", "bitcast-convert", "custom-call", "rng-bit-generator", "stochastic-convert"})


def widen_sum(instruction: Instruction) -> Instruction | None:
    """Returns the same value computed with f32 accumulators, or None if `instruction` adds no narrow floats.

    The last called computation is the combiner.
    """
    dtypes = {leaf.dtype for _, leaf in instruction.shape.iter_leaves() if leaf.dtype.is_float and leaf.dtype.bits < 32}
    # Each element of a unique scatter is combined once, and a scan that is not associative is an ordinary loop.
    if not dtypes or instruction.attrs.get("unique_indices") or not instruction.attrs.get("is_associative", True):
        return None
    *selectors, combiner = instruction.called
    if not _adds_parameters(combiner):
        return None
    # The first operand of a select-and-scatter is only compared.
    compared, combined = instruction.operands[: len(selectors)], instruction.operands[len(selectors) :]
    widened = replace(
        instruction,
        shape=_widen_shape(instruction.shape, dtypes),
        operands=(*compared, *(_convert(operand, _widen_shape(operand.shape, dtypes)) for operand in combined)),
        called=(*selectors, _widen_computation(combiner, dtypes)),
    )
    return _convert(widened, instruction.shape)


def _adds_parameters(computation: Computation) -> bool:
    """Whether a result is a floating-point sum that involves several parameters. A sum in a predicate is not."""
    sources: dict[Instruction, frozenset[Instruction]] = {}
    sums: set[Instruction] = set()
    for instruction in computation.get_instructions():
        sources[instruction] = frozenset([instruction] if instruction.opcode == "parameter" else []).union(
            *(sources[operand] for operand in instruction.operands)
        )
        if not any(leaf.dtype.is_float for _, leaf in instruction.shape.iter_leaves()):
            continue
        is_addition = instruction.opcode in _ADDING_OPCODES or any(map(_contains_addition, instruction.called))
        if (is_addition and len(sources[instruction]) > 1) or not sums.isdisjoint(instruction.operands):
            sums.add(instruction)
    return computation.root in sums


def _contains_addition(computation: Computation) -> bool:
    return any(
        (instruction.opcode in _ADDING_OPCODES and instruction.shape.dtype.is_float)
        or any(map(_contains_addition, instruction.called))
        for instruction in computation.get_instructions()
    )


def _widen_shape(shape: Shape, dtypes: Collection[DType]) -> Shape:
    if shape.is_tuple:
        return Shape.make_tuple(_widen_shape(element, dtypes) for element in shape.elements)
    return shape.with_dtype(DType.F32) if shape.dtype in dtypes else shape


def _convert(value: Instruction, shape: Shape) -> Instruction:
    if value.shape == shape:
        return value
    if not shape.is_tuple:
        return create_instruction("convert", value, shape=shape)
    elements = (create_instruction("get-tuple-element", value, index=index) for index in range(len(shape.elements)))
    return create_instruction("tuple", *map(_convert, elements, shape.elements), shape=shape)


def _widen_computation(computation: Computation, dtypes: Collection[DType]) -> Computation:
    """Returns a copy in which f32 replaces each of `dtypes`."""
    copies: dict[Instruction, Instruction] = {}
    for instruction in computation.get_instructions():
        shape, operands = _widen_shape(instruction.shape, dtypes), [copies[operand] for operand in instruction.operands]
        if instruction.opcode in _BIT_EXACT_OPCODES:
            original_shapes = (operand.shape for operand in instruction.operands)
            copy = _convert(instruction.with_operands(map(_convert, operands, original_shapes)), shape)
        elif instruction.opcode == "constant":
            copy = create_instruction("constant", literal=instruction.attrs["literal"].astype(shape.dtype.numpy))
        else:
            called = tuple(_widen_computation(callee, dtypes) for callee in instruction.called)
            copy = replace(instruction, shape=shape, operands=tuple(operands), called=called)
        copies[instruction] = copy
    parameters = tuple(copies[parameter] for parameter in computation.parameters)
    return Computation(parameters, copies[computation.root], computation.name)
