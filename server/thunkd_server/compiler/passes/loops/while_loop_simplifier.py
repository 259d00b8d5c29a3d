"""Simplifies each while loop and conditional, given its operands and the elements of its result that are used."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.algebraic_simplifier import AlgebraicSimplifier
from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES, is_elementwise, is_same_splat
from thunkd_server.compiler.passes.loops.while_loop import (
    WhileLoop,
    clone_with_values,
    create_variable,
    pack_computation,
    unpack_computation,
)
from thunkd_server.compiler.passes.loops.while_loop_analysis import (
    InductionVariable,
    compute_trip_count,
    find_induction_variables,
    get_induction_ranges,
)
from thunkd_server.compiler.passes.loops.while_loop_invariant_code_motion import hoist_invariants, sink_value
from thunkd_server.compiler.passes.op_builder import full, get_tuple_element, make_tuple
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.compiler.passes.simplify.value_range import ValueRange
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Computation, Instruction, Module, get_post_order
from thunkd_server.hlo.shape import Shape

# Sinking a constant can make another variable invariant. This bounds the iteration towards that fixed point.
_MAX_INVARIANT_ITERATIONS = 3

_MAX_UNROLLED_TRIPS = 5
_MAX_UNROLLED_INSTRUCTIONS = 200
_UNROLLABLE_MOVEMENT_OPCODES = frozenset(
    {"parameter", "constant", "iota", "broadcast", "reshape", "slice", "dynamic-slice", "concatenate"}
)

LiveResults = dict[int, Instruction]
"""Maps each used result index to a loop variable (meaning its final value) or to a value outside the loop."""


def optimize_control_flow(module: Module, max_folded_bytes: int) -> bool:
    if not any(instruction.opcode in CONTROL_FLOW_OPCODES for instruction in module.entry.get_instructions()):
        return False
    return _ControlFlowSimplifier(AlgebraicSimplifier(max_folded_bytes)).run(module.entry)


class _ControlFlowSimplifier:
    def __init__(self, simplifier: AlgebraicSimplifier) -> None:
        self._simplifier = simplifier
        self._rules = simplifier.rules + RuleSet(
            {"while": [self._simplify_while], "conditional": [self._simplify_conditional]}
        )
        self._optimized_callees: set[Computation] = set()
        self._used_indices: dict[Instruction, set[int]] = defaultdict(set)

    def run(self, computation: Computation, ranges: Mapping[Instruction, ValueRange] | None = None) -> bool:
        for instruction in computation.get_instructions():
            if instruction.opcode == "get-tuple-element":
                self._used_indices[instruction.operands[0]].add(instruction.attrs["index"])
        return self._simplifier.run(computation, self._rules, ranges)

    def _optimize_roots(
        self,
        roots: Sequence[Instruction],
        ranges: Mapping[Instruction, ValueRange] | None = None,
        *,
        recursive: bool = True,
    ) -> tuple[Instruction, ...]:
        computation = Computation((), make_tuple(roots))
        if recursive:
            self.run(computation, ranges)
        else:
            self._simplifier.run(computation)
        return computation.root.operands

    def _optimize_loop_computations(
        self, loop: WhileLoop, ranges: Mapping[Instruction, ValueRange], *, recursive: bool
    ) -> None:
        (loop.condition,) = self._optimize_roots([loop.condition], recursive=recursive)
        next_values = self._optimize_roots(list(loop.next_values.values()), ranges, recursive=recursive)
        loop.next_values = dict(zip(loop.next_values, next_values, strict=True))

    def _get_used_indices(self, instruction: Instruction) -> list[int]:
        return sorted(self._used_indices.get(instruction) or range(len(instruction.shape.elements)))

    def _simplify_while(self, instruction: Instruction) -> Instruction | None:
        if instruction.called[0] in self._optimized_callees:
            return None
        loop = WhileLoop(instruction)
        variables = list(loop.next_values)
        results = {index: variables[index] for index in self._get_used_indices(instruction)}
        self._simplify_invariants(loop, results)

        trip_count = compute_trip_count(loop)
        if trip_count is not None:
            inductions = find_induction_variables(loop)
            for index, variable in results.items():
                if induction := inductions.get(variable):
                    results[index] = full(induction.get_value_after(trip_count), variable.shape.dtype).instruction
        _merge_induction_variables(loop, results)
        loop.remove_dead_variables(results.values())
        if trip_count is not None and _should_unroll(loop, trip_count):
            return _build_result_tuple(instruction.shape, results, _unroll_loop(loop, trip_count))

        self._optimize_loop_computations(loop, get_induction_ranges(loop, trip_count), recursive=True)
        self._simplify_invariants(loop, results)
        loop.remove_dead_variables(results.values())
        hoist_invariants(loop, is_always_executed=trip_count is not None)
        loop.remove_dead_variables(results.values())

        new_while = loop.build_instruction(trip_count, next(iter(find_induction_variables(loop)), None))
        self._optimized_callees.add(new_while.called[0])
        final_values = {
            variable: get_tuple_element(new_while, index) for index, variable in enumerate(loop.next_values)
        }
        return _build_result_tuple(instruction.shape, results, final_values)

    def _simplify_invariants(self, loop: WhileLoop, results: LiveResults) -> None:
        """Replaces each invariant in `results` with its initial value, and sinks or deduplicates it inside `loop`."""
        for _ in range(_MAX_INVARIANT_ITERATIONS):
            invariants = {
                variable: initial_value
                for variable, initial_value in loop.initial_values.items()
                if loop.is_invariant(variable) or is_same_splat(initial_value, loop.next_values[variable])
            }
            results.update({index: invariants.get(result, result) for index, result in results.items()})
            add_invariant = cache(loop.add_invariant)
            inner_values = {
                variable: sink_value(initial_value, add_invariant) for variable, initial_value in invariants.items()
            }
            for variable in invariants:
                del loop.initial_values[variable], loop.next_values[variable]
            loop.substitute_values(inner_values)
            if all(value.opcode == "parameter" for value in inner_values.values()):
                return
            self._optimize_loop_computations(loop, {}, recursive=False)

    def _simplify_conditional(self, instruction: Instruction) -> Instruction | None:
        if instruction.called[0] in self._optimized_callees:
            return None
        selector, *arguments = instruction.operands
        used_indices = self._get_used_indices(instruction)
        captured_values: dict[Instruction, Instruction] = {}

        @cache
        def capture_value(value: Instruction) -> Instruction:
            variable = create_variable(value.shape)
            captured_values[variable] = value
            return variable

        outputs = []
        for branch, argument in zip(instruction.called, arguments, strict=True):
            root = unpack_computation(branch, [sink_value(value, capture_value) for value in argument.operands])
            outputs.append(
                dict(
                    zip(
                        used_indices,
                        self._optimize_roots([root.operands[index] for index in used_indices]),
                        strict=True,
                    )
                )
            )
        results = {
            index: captured_values[first_output]
            for index, first_output in outputs[0].items()
            if first_output in captured_values
            and all(other_outputs[index] is first_output for other_outputs in outputs)
        }
        computed_indices = [index for index in used_indices if index not in results]

        branches, arguments = [], []
        for branch, output in zip(instruction.called, outputs, strict=True):
            root = make_tuple(output[index] for index in computed_indices)
            variables = [value for value in get_post_order([root]) if value in captured_values]
            branches.append(pack_computation(root, variables, branch.name))
            arguments.append(make_tuple(captured_values[variable] for variable in variables))
        self._optimized_callees.update(branches)
        new_conditional = create_instruction(
            "conditional", selector, *arguments, called=branches, shape=branches[0].root.shape
        )
        new_conditional.name = instruction.name
        results.update(
            (index, get_tuple_element(new_conditional, new_index)) for new_index, index in enumerate(computed_indices)
        )
        return _build_result_tuple(instruction.shape, results, {})


def _build_result_tuple(
    shape: Shape, results: LiveResults, final_values: Mapping[Instruction, Instruction]
) -> Instruction:
    """Fills unused elements with zeros, which become dead once get-tuple-element is folded."""
    return make_tuple(
        final_values.get(results[index], results[index])
        if index in results
        else full(0, element.dtype, element.dims).instruction
        for index, element in enumerate(shape.elements)
    )


def _merge_induction_variables(loop: WhileLoop, results: LiveResults) -> None:
    canonical: dict[tuple[DType, InductionVariable], Instruction] = {}
    inductions = find_induction_variables(loop).items()
    replacements = {
        variable: canonical.setdefault((variable.shape.dtype, induction), variable)
        for variable, induction in inductions
    }
    if len(canonical) < len(replacements):
        loop.substitute_values(replacements)
        results.update({index: replacements.get(result, result) for index, result in results.items()})


def _should_unroll(loop: WhileLoop, trip_count: int) -> bool:
    """Unrolls a `trip_count` above 1 only for short integer loops, such as hash rounds, which then fuse into their
    users.
    """
    if trip_count <= 1:
        return True
    instructions = loop.get_instructions()
    if trip_count > _MAX_UNROLLED_TRIPS or len(instructions) > _MAX_UNROLLED_INSTRUCTIONS:
        return False
    return all(
        (instruction.opcode in _UNROLLABLE_MOVEMENT_OPCODES or is_elementwise(instruction))
        and (instruction.shape.dtype.is_integer or instruction.shape.dtype is DType.PRED)
        for instruction in instructions
    )


def _unroll_loop(loop: WhileLoop, trip_count: int) -> dict[Instruction, Instruction]:
    values = loop.initial_values
    for _ in range(trip_count):
        values = dict(zip(loop.next_values, clone_with_values(list(loop.next_values.values()), values), strict=True))
    return values
