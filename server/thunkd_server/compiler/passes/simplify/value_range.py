"""Integer range analysis, and folding of the comparisons that it proves constant."""

import operator
from collections.abc import Callable, Mapping, Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import get_integer_limits
from thunkd_server.compiler.passes.op_builder import full
from thunkd_server.hlo.ir import Instruction

ValueRange = tuple[int, int]
"""The inclusive minimum and maximum of all elements."""

_RANGE_PRESERVING_OPCODES = frozenset(
    {"broadcast", "reshape", "transpose", "reverse", "slice", "dynamic-slice", "gather", "convert"}
)
# Each reaches its extrema at the endpoints of its operands' ranges.
_MONOTONIC_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
}


def find_range_rewrites(
    instructions: Sequence[Instruction], known_ranges: Mapping[Instruction, ValueRange]
) -> dict[Instruction, Instruction]:
    """Returns a replacement for each compare, maximum and minimum of `instructions` (a post order) that operand ranges
    determine.
    """
    ranges: dict[Instruction, ValueRange] = {}
    replacements = {}
    for instruction in instructions:
        if instruction.opcode in ("compare", "maximum", "minimum") and instruction.operands[0] in ranges:
            folded = _fold_comparison(instruction, *(ranges[operand] for operand in instruction.operands))
            if folded is not None:
                replacements[instruction] = folded
        if instruction.shape.dtype.is_integer:
            lowest, highest = limits = get_integer_limits(instruction.shape.dtype)
            bounds = known_ranges.get(instruction) or _infer_range(instruction, ranges)
            may_wrap = bounds is None or bounds[0] < lowest or bounds[1] > highest
            ranges[instruction] = limits if bounds is None or may_wrap else bounds
    return replacements


def _infer_range(instruction: Instruction, ranges: Mapping[Instruction, ValueRange]) -> ValueRange | None:
    """Returns the range of `instruction`, ignoring overflow."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode == "constant" and not instruction.shape.dims:
        value = instruction.attrs["literal"].item()
        return value, value
    if opcode == "iota":
        return 0, instruction.shape.dims[instruction.attrs["dimension"]] - 1
    if opcode in _RANGE_PRESERVING_OPCODES:
        return (0, 1) if operands[0].shape.dtype is DType.PRED else ranges.get(operands[0])
    if opcode in _MONOTONIC_OPERATORS:
        endpoint_values = [_MONOTONIC_OPERATORS[opcode](a, b) for a in ranges[operands[0]] for b in ranges[operands[1]]]
        return min(endpoint_values), max(endpoint_values)
    if opcode in ("select", "concatenate"):
        operand_ranges = [ranges[operand] for operand in operands[opcode == "select" :]]
        return min(low for low, _ in operand_ranges), max(high for _, high in operand_ranges)
    if opcode in ("divide", "remainder", "and"):
        (low, high), (right_low, right_high) = ranges[operands[0]], ranges[operands[1]]
        if opcode == "and":
            return (0, right_high) if right_low >= 0 else None
        if low >= 0 and right_low > 0:
            return (low // right_high, high // right_low) if opcode == "divide" else (0, min(high, right_high - 1))
    return None


def _fold_comparison(instruction: Instruction, left: ValueRange, right: ValueRange) -> Instruction | None:
    is_less, is_less_equal = left[1] < right[0], left[1] <= right[0]
    is_greater, is_greater_equal = left[0] > right[1], left[0] >= right[1]
    if instruction.opcode != "compare":
        selects_right = is_less_equal == (instruction.opcode == "maximum")
        return instruction.operands[selects_right] if is_less_equal or is_greater_equal else None
    is_always_true, is_always_false = {
        "LT": (is_less, is_greater_equal),
        "LE": (is_less_equal, is_greater),
        "GT": (is_greater, is_less_equal),
        "GE": (is_greater_equal, is_less),
        "EQ": (is_less_equal and is_greater_equal, is_less or is_greater),
        "NE": (is_less or is_greater, is_less_equal and is_greater_equal),
    }[instruction.attrs["direction"]]
    return (
        full(is_always_true, DType.PRED, instruction.shape.dims).instruction
        if is_always_true or is_always_false
        else None
    )
