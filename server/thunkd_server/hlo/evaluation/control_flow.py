"""Constants, tuples, control flow, and single-device collectives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.evaluation.values import (
    CallingEvaluationRule,
    ComputationCallable,
    EvaluationRule,
    LiteralValue,
    convert,
    to_tuple,
)
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import TOKEN_VALUE


def _evaluate_iota(instruction: Instruction) -> np.ndarray:
    dims, dimension = instruction.shape.dims, instruction.attrs["dimension"]
    counts = convert(np.arange(dims[dimension] if all(dims) else 1), instruction.shape.dtype)
    return np.broadcast_to(counts.reshape(-1, *[1] * (len(dims) - dimension - 1)), dims)


def _evaluate_while(
    instruction: Instruction, callees: Sequence[ComputationCallable], state: LiteralValue
) -> LiteralValue:
    condition, body = callees
    while condition(state):
        state = body(state)
    return state


def _evaluate_conditional(
    instruction: Instruction, branches: Sequence[ComputationCallable], selector: np.ndarray, *inputs: LiteralValue
) -> LiteralValue:
    index = int(not selector) if selector.dtype == DType.PRED.numpy else int(selector)
    branch_index = index if 0 <= index < len(branches) else -1
    return branches[branch_index](inputs[branch_index])


def _evaluate_scan(
    instruction: Instruction, callees: Sequence[ComputationCallable], *operands: np.ndarray
) -> list[np.ndarray]:
    dimension, num_carries = instruction.attrs["dimension"], instruction.attrs["num_carries"]
    inputs, carries = operands[: len(operands) - num_carries], operands[len(operands) - num_carries :]
    shapes = [leaf for _, leaf in instruction.shape.iter_leaves()]
    outputs = [np.empty(shape.dims, shape.dtype.numpy) for shape in shapes[: len(shapes) - num_carries]]
    for step in range(inputs[0].shape[dimension])[:: -1 if instruction.attrs["reverse"] else 1]:
        index: tuple[Any, ...] = (*[slice(None)] * dimension, step, ...)
        results = to_tuple(callees[0](*(array[index] for array in inputs), *carries))
        for output, result in zip(outputs, results, strict=False):
            output[index] = result
        carries = results[len(outputs) :]
    return [*outputs, *carries]


def _evaluate_collective(instruction: Instruction, *operands: np.ndarray) -> list[np.ndarray]:
    """Evaluates a collective on a single device, where it returns its operands."""
    groups = instruction.attrs.get("replica_groups") or instruction.attrs.get("source_target_pairs", ())
    shapes_match = [operand.shape for operand in instruction.operands] == [
        leaf for _, leaf in instruction.shape.iter_leaves()
    ]
    if any(map(any, groups)) or not shapes_match:
        raise UnsupportedError(f"{instruction.format_description()}: the evaluator supports only one device")
    if instruction.opcode == "collective-permute" and not groups:
        return [np.zeros_like(operand) for operand in operands]
    return list(operands)


RULES: dict[str, EvaluationRule] = {
    "constant": lambda instruction: instruction.attrs["literal"],
    "iota": _evaluate_iota,
    "tuple": lambda instruction, *elements: elements,
    "get-tuple-element": lambda instruction, elements: elements[instruction.attrs["index"]],
    **dict.fromkeys(("copy", "opt-barrier", "domain", "add-dependency"), lambda instruction, value, *_: value),
    "after-all": lambda instruction, *tokens: TOKEN_VALUE,
    **dict.fromkeys(("replica-id", "partition-id"), lambda instruction: np.uint32(0)),
    **dict.fromkeys(("all-reduce", "all-gather", "reduce-scatter", "all-to-all"), _evaluate_collective),
    **dict.fromkeys(("collective-broadcast", "collective-permute"), _evaluate_collective),
}

CALLING_RULES: dict[str, CallingEvaluationRule] = {
    **dict.fromkeys(("call", "fusion", "kernel"), lambda instruction, callees, *operands: callees[0](*operands)),
    "map": lambda instruction, callees, *operands: callees[0].map_elements(*operands),
    "while": _evaluate_while,
    "conditional": _evaluate_conditional,
    "scan": _evaluate_scan,
}
