"""Induction variable and trip count analysis of while loops."""

from dataclasses import dataclass
from typing import Any

from thunkd_server.compiler.passes.hlo_query import (
    evaluate_instructions,
    get_integer_limits,
    get_splat_value,
    is_elementwise,
)
from thunkd_server.compiler.passes.loops.while_loop import WhileLoop
from thunkd_server.compiler.passes.simplify.value_range import ValueRange
from thunkd_server.hlo.ir import Instruction, get_post_order

# The number of scalar operations that may be evaluated for a trip count that has no closed form.
_MAX_EVALUATED_OPERATIONS = 2000

_SWAPPED_DIRECTIONS = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}


@dataclass(frozen=True)
class InductionVariable:
    """A scalar integer that starts at a constant and steps by a constant."""

    start: int
    step: int

    def get_value_after(self, trip_count: int) -> int:
        """Returns the value after `trip_count` iterations, ignoring overflow."""
        return self.start + trip_count * self.step


def find_induction_variables(loop: WhileLoop) -> dict[Instruction, InductionVariable]:
    """Returns the induction variables of `loop`, first those that its condition depends on."""
    inductions = {}
    for variable in dict.fromkeys([*loop.find_dependencies([loop.condition]), *loop.next_values]):
        next_value, dtype = loop.next_values[variable], variable.shape.dtype
        if variable.shape.dims or not dtype.is_integer or next_value.opcode != "add":
            continue
        start, step = get_splat_value(loop.initial_values[variable]), get_splat_value(next_value.operands[1])
        if next_value.operands[0] is variable and start is not None and step:
            half_range = 1 << (dtype.bits - 1)
            inductions[variable] = InductionVariable(
                start, (step + half_range) % (2 * half_range) - half_range
            )  # an unsigned one may count down
    return inductions


def _match_loop_bound(
    condition: Instruction, inductions: dict[Instruction, InductionVariable]
) -> tuple[Instruction, str, Instruction] | None:
    """Returns (variable, direction, bound) if `condition` compares an induction variable, otherwise None."""
    if condition.opcode != "compare":
        return None
    (left, right), direction = condition.operands, condition.attrs["direction"]
    if left in inductions:
        return left, direction, right
    return (right, _SWAPPED_DIRECTIONS[direction], left) if right in inductions else None


def compute_trip_count(loop: WhileLoop) -> int | None:
    trip_count = _solve_trip_count(loop)
    return _evaluate_trip_count(loop) if trip_count is None else trip_count


def _solve_trip_count(loop: WhileLoop) -> int | None:
    inductions = find_induction_variables(loop)
    bound_match = _match_loop_bound(loop.condition, inductions)
    if bound_match is None or (bound := get_splat_value(bound_match[2])) is None:
        return None
    variable, direction, _ = bound_match
    induction = inductions[variable]
    distance, stride = (bound - induction.start) * (1 if induction.step > 0 else -1), abs(induction.step)
    ascending_direction = direction if induction.step > 0 else _SWAPPED_DIRECTIONS[direction]
    if ascending_direction == "LT":
        trip_count = max(0, -(-distance // stride))
    elif ascending_direction == "LE":
        trip_count = max(0, distance // stride + 1)
    elif ascending_direction == "NE" and distance >= 0 and distance % stride == 0:
        trip_count = distance // stride
    else:
        return None
    min_value, max_value = get_integer_limits(variable.shape.dtype)
    return trip_count if min_value <= induction.get_value_after(trip_count) <= max_value else None


def _evaluate_trip_count(loop: WhileLoop) -> int | None:
    """Evaluates the dependencies of the condition. Floats are excluded: FMA on a device may round differently."""
    variables = loop.find_dependencies([loop.condition])
    if any(loop.initial_values[variable].opcode != "constant" for variable in variables):
        return None
    instructions = get_post_order([loop.condition, *(loop.next_values[variable] for variable in variables)])
    if not all(map(_is_exact_scalar, instructions)):
        return None
    state: dict[Instruction, Any] = {variable: loop.initial_values[variable].attrs["literal"] for variable in variables}
    for trip_count in range(_MAX_EVALUATED_OPERATIONS // len(instructions) + 1):
        evaluate_instructions(state, instructions)
        if not state[loop.condition]:
            return trip_count
        state = {variable: state[loop.next_values[variable]] for variable in variables}
    return None


def _is_exact_scalar(instruction: Instruction) -> bool:
    is_scalar = not instruction.shape.dims and not instruction.shape.dtype.component.is_float
    return is_scalar and (instruction.opcode in ("parameter", "constant") or is_elementwise(instruction))


def get_induction_ranges(loop: WhileLoop, trip_count: int | None) -> dict[Instruction, ValueRange]:
    """Returns the range of each induction variable inside the body."""
    inductions = find_induction_variables(loop)
    if trip_count is not None:
        endpoints = {
            variable: (induction.start, induction.get_value_after(trip_count - 1))
            for variable, induction in inductions.items()
        }
        return {variable: (min(pair), max(pair)) for variable, pair in endpoints.items()}
    # An induction variable with step 1 and an LT condition cannot overflow, whatever the bound.
    conditions = loop.condition.operands if loop.condition.opcode == "and" else (loop.condition,)
    bounds = [bound_match for condition in conditions if (bound_match := _match_loop_bound(condition, inductions))]
    return {
        variable: (inductions[variable].start, get_integer_limits(variable.shape.dtype)[1] - 1)
        for variable, direction, _ in bounds
        if direction == "LT" and inductions[variable].step == 1
    }
