"""Precomputes a scalar's value for every iteration of its enclosing loops, if it depends only on induction variables.

Here an induction variable is any small state element with a constant initial value whose update depends only on
induction variables.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thunkd_server.compiler.passes.hlo_query import evaluate_instructions
from thunkd_server.hlo.ir import Computation, Instruction, get_post_order

MAX_EVALUATED_ELEMENTS = 4096
"""A scalar that depends on an array of more elements is not precomputed."""

_NON_EVALUABLE_OPCODES = frozenset({"parameter", "get-tuple-element", "product", "library-call"})


@dataclass(frozen=True)
class ControlFlowScope:
    """A while body or conditional branch, and the tuple that is its initial argument."""

    caller: Instruction
    computation: Computation
    arguments: Instruction

    @property
    def is_loop(self) -> bool:
        return self.caller.opcode == "while"


@dataclass(frozen=True)
class PrecomputedOffsets:
    loops: tuple[int, ...]  # nesting depths; the outermost loop is 0
    values: tuple[int, ...]  # row-major over their iterations


def precompute_offsets(
    scalar: Instruction, scopes: Sequence[ControlFlowScope], max_entries: int
) -> PrecomputedOffsets | None:
    """Returns None if `scalar` is not evaluable or takes over `max_entries` values.

    `scopes` enclose it, outermost first.
    """
    levels: list[_ScopeDependencies] = []
    roots = [scalar]
    for scope in reversed(scopes):
        level = _ScopeDependencies(scope, roots)
        if not level.is_evaluable:
            return None
        levels.insert(0, level)
        roots = list(level.initial_values.values())
    outer_instructions = get_post_order(roots)
    if not all(map(_can_evaluate, outer_instructions)) or math.prod(level.trip_count for level in levels) > max_entries:
        return None
    values: dict[Instruction, Any] = {}
    evaluate_instructions(values, outer_instructions)
    loops = [level for level in levels if level.scope.is_loop]
    return PrecomputedOffsets(
        tuple(depth for depth, level in enumerate(loops) if level.next_values),
        tuple(int(iteration[scalar]) for iteration in _evaluate_iterations(levels, values)),
    )


def _can_evaluate(instruction: Instruction) -> bool:
    return instruction.opcode not in _NON_EVALUABLE_OPCODES and instruction.shape.size <= MAX_EVALUATED_ELEMENTS


class _ScopeDependencies:
    """The instructions of `scope` that `roots` depend on."""

    def __init__(self, scope: ControlFlowScope, roots: list[Instruction]) -> None:
        self.scope = scope
        self.initial_values: dict[Instruction, Instruction] = {}  # per get-tuple-element of the parameter
        self.next_values: dict[Instruction, Instruction] = {}  # only for those that the loop changes
        self._visited: set[Instruction] = set()
        self.is_evaluable = self._collect_dependencies(roots)
        self.trip_count = 1
        if self.next_values:
            self.trip_count = scope.caller.attrs.get("trip_count") or 0
            self.is_evaluable &= self.trip_count > 0
        needed = get_post_order([*roots, *self.next_values.values()]) if self.is_evaluable else []
        self.instructions = [instruction for instruction in needed if instruction in self._visited]

    def _collect_dependencies(self, roots: list[Instruction]) -> bool:
        worklist = list(roots)
        while worklist:
            instruction = worklist.pop()
            if instruction in self._visited:
                continue
            self._visited.add(instruction)
            if (index := self._get_parameter_index(instruction)) is not None:
                self.initial_values[instruction] = self.scope.arguments.operands[index]
                next_value = self.scope.computation.root.operands[index] if self.scope.is_loop else instruction
                if self._get_parameter_index(next_value) != index:
                    self.next_values[instruction] = next_value
                    worklist.append(next_value)
            elif _can_evaluate(instruction):
                worklist.extend(instruction.operands)
            else:
                return False
        return True

    def _get_parameter_index(self, instruction: Instruction) -> int | None:
        reads_parameter = instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "parameter"
        return instruction.attrs["index"] if reads_parameter else None


def _evaluate_iterations(
    levels: Sequence[_ScopeDependencies], outer_values: dict[Instruction, Any]
) -> Iterator[dict[Instruction, Any]]:
    if not levels:
        yield outer_values
        return
    level = levels[0]
    state = {read: outer_values[initial] for read, initial in level.initial_values.items()}
    for _ in range(level.trip_count):
        values = dict(state)
        evaluate_instructions(values, level.instructions)
        yield from _evaluate_iterations(levels[1:], values)
        state.update((read, values[next_value]) for read, next_value in level.next_values.items())
