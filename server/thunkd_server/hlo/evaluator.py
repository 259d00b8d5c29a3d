"""Evaluates HLO with NumPy, for constant folding and as the reference in tests. It never serves a request."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from thunkd.errors import InvalidArgumentError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.accumulation import ACCUMULATING_OPCODES, widen_sum
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.evaluation import (
    control_flow,
    custom_calls,
    data_movement,
    elementwise,
    linear_algebra,
    reductions,
    rng_bit_generator,
)
from thunkd_server.hlo.evaluation.values import CallingEvaluationRule, EvaluationRule, LiteralValue, to_tuple
from thunkd_server.hlo.ir import Computation, Instruction, Module
from thunkd_server.hlo.opcodes import ELEMENTWISE
from thunkd_server.hlo.shape import TOKEN_VALUE, Shape

RULES: dict[str, EvaluationRule] = {
    **elementwise.RULES,
    **control_flow.RULES,
    **data_movement.RULES,
    **reductions.RULES,
    **linear_algebra.RULES,
    **rng_bit_generator.RULES,
}
CALLING_RULES: dict[str, CallingEvaluationRule] = {
    **control_flow.CALLING_RULES,
    **data_movement.CALLING_RULES,
    **reductions.CALLING_RULES,
    **custom_calls.CALLING_RULES,
}

# A scalar computation made of these opcodes can be applied directly to arrays, by NumPy broadcasting.
_VECTORIZABLE_OPCODES = ELEMENTWISE | {"parameter", "constant", "tuple", "get-tuple-element", "copy", "call", "fusion"}


def evaluate_module(module: Module, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Evaluates `module` on `arrays`. Arguments and results are flattened tuple leaves, without tokens."""
    shapes = Shape.make_tuple(entry_parameter.shape for entry_parameter in module.entry.parameters)
    expected = [leaf for _, leaf in shapes.iter_leaves() if leaf.dtype is not DType.TOKEN]
    arguments = [np.asarray(array) for array in arrays]
    if [(array.dtype, array.shape) for array in arguments] != [(leaf.dtype.numpy, leaf.dims) for leaf in expected]:
        raise InvalidArgumentError(f"the arguments must be {Shape.make_tuple(expected)}")
    with np.errstate(all="ignore"):
        result = _ComputationEvaluator(module.entry, {})(*_unflatten_value(shapes, iter(arguments)))
    return [np.array(leaf, order="C") for leaf in _flatten_value(result) if leaf.itemsize]


def evaluate_instruction(instruction: Instruction, operand_values: Sequence[LiteralValue]) -> LiteralValue:
    """A value is an array, or a Python tuple of values. The result may be a read-only view of an operand."""
    with np.errstate(all="ignore"):
        return _apply_rule(
            instruction, [_ComputationEvaluator(callee, {}) for callee in instruction.called], operand_values
        )


def _unflatten_value(shape: Shape, leaves: Iterator[np.ndarray]) -> LiteralValue:
    if shape.is_tuple:
        return tuple(_unflatten_value(element, leaves) for element in shape.elements)
    return TOKEN_VALUE if shape.dtype is DType.TOKEN else next(leaves)


def _flatten_value(value: LiteralValue) -> list[np.ndarray]:
    return [leaf for element in value for leaf in _flatten_value(element)] if isinstance(value, tuple) else [value]


def _apply_rule(
    instruction: Instruction, callees: Sequence["_ComputationEvaluator"], operands: Sequence[LiteralValue]
) -> LiteralValue:
    if instruction.opcode in ACCUMULATING_OPCODES:
        parameters = tuple(parameter(number, operand.shape) for number, operand in enumerate(instruction.operands))
        if widened := widen_sum(instruction.with_operands(parameters)):
            return _ComputationEvaluator(Computation(parameters, widened), {})(*operands)
    if instruction.opcode in RULES:
        result = RULES[instruction.opcode](instruction, *operands)
    else:
        result = CALLING_RULES[instruction.opcode](instruction, callees, *operands)
    if not instruction.shape.is_tuple:
        return np.asarray(result[0] if isinstance(result, list) else result)
    return tuple(element if isinstance(element, tuple) else np.asarray(element) for element in result)


class _ComputationEvaluator:
    """A computation whose post order is computed once, for repeated evaluation."""

    def __init__(self, computation: Computation, cache: dict[Computation, "_ComputationEvaluator"]) -> None:
        cache[computation] = self
        self.computation = computation
        instructions = computation.get_instructions()
        self._steps = [
            (instruction, [cache.get(callee) or _ComputationEvaluator(callee, cache) for callee in instruction.called])
            for instruction in instructions[len(computation.parameters) :]
        ]
        self._use_counts = dict(Counter(operand for instruction in instructions for operand in instruction.operands))
        self._is_vectorizable: bool = all(
            instruction.opcode in _VECTORIZABLE_OPCODES and not instruction.shape.dims for instruction in instructions
        ) and all(callee._is_vectorizable for _, callees in self._steps for callee in callees)

    def __call__(self, *arguments: LiteralValue) -> LiteralValue:
        values = dict(zip(self.computation.parameters, arguments, strict=True))
        use_counts = self._use_counts.copy()
        for instruction, callees in self._steps:
            values[instruction] = _apply_rule(
                instruction, callees, [values[operand] for operand in instruction.operands]
            )
            for operand in instruction.operands:
                use_counts[operand] -= 1
                if not use_counts[operand]:
                    del values[operand]
        return values[self.computation.root]

    def map_elements(self, *arguments: np.ndarray) -> list[np.ndarray]:
        dims = np.broadcast_shapes(*(argument.shape for argument in arguments))
        if self._is_vectorizable:
            results = to_tuple(self(*arguments))
            return [result if result.shape == dims else np.broadcast_to(result, dims) for result in results]
        outputs = [np.empty(dims, leaf.dtype.numpy) for _, leaf in self.computation.root.shape.iter_leaves()]
        broadcasted = np.broadcast_arrays(*arguments)
        for index in np.ndindex(dims):
            scalars = to_tuple(self(*(np.asarray(argument[index]) for argument in broadcasted)))
            for output, scalar in zip(outputs, scalars, strict=True):
                output[index] = scalar
        return outputs
