"""Alias analysis: represents fused HLO as steps (ScheduledInstruction) that read and write values.

Tuples, bitcasts and loop-invariant state only alias existing values, so none of them is a step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from thunkd_server.hlo.ir import Computation, Instruction

IndexPairs = Sequence[tuple[int, int]]
"""Pairs of (output index, input index)."""

WorkspaceSizeFunction = Callable[[Instruction], Sequence[int]]

MAX_REMATERIALIZED_INSTRUCTIONS = 4


@dataclass(eq=False, slots=True, repr=False)
class HloValue:
    """An array that is written once (an SSA value)."""

    size: int
    producer: "ScheduledInstruction | None" = None
    constant: Instruction | None = None
    alias_of: "HloValue | None" = None  # for a parameter that aliases a value of the enclosing sequence
    start: int = 0  # the time of the write
    end: int = 0  # the time of the last read
    overwritable_inputs: tuple["HloValue", ...] = ()  # producer inputs it may overwrite at their last use

    def resolve_alias(self) -> "HloValue":
        return self.alias_of.resolve_alias() if self.alias_of else self


@dataclass(eq=False, slots=True, repr=False)
class ScheduledInstruction:
    """A fusion, GEMM, library call, while or conditional; a copy if `instruction` is None.

    A while's `inputs` are its entire state and its `outputs` are the non-invariant elements, paired by `in_place`. A
    conditional's `inputs` are the selector, then each branch's arguments.
    """

    instruction: Instruction | None
    inputs: list[HloValue]
    outputs: list[HloValue] = field(default_factory=list)
    workspaces: list[HloValue] = field(default_factory=list)
    in_place: IndexPairs = ()
    may_share: IndexPairs = ()
    called_sequences: tuple["InstructionSequence", ...] = ()  # condition and body, or the branches
    trip_count: int | None = None  # if set, the condition is empty

    @property
    def opcode(self) -> str:
        return self.instruction.opcode if self.instruction else "copy"

    def add_output(self, size: int) -> HloValue:
        self.outputs.append(HloValue(size, self))
        return self.outputs[-1]


@dataclass(eq=False, slots=True, repr=False)
class InstructionSequence:
    """One sequential computation. The scheduler derives `steps` from `results`."""

    parameters: list[HloValue]
    results: list[HloValue]
    steps: list[ScheduledInstruction] = field(default_factory=list)

    def walk(self) -> Iterator[ScheduledInstruction]:
        for step in self.steps:
            yield step
            for sequence in step.called_sequences:
                yield from sequence.walk()


def build_entry_sequence(entry: Computation, workspace_sizes: WorkspaceSizeFunction) -> InstructionSequence:
    return _SequenceBuilder(workspace_sizes).build_sequence(entry, _create_parameter_values(entry))


def find_in_place_source(value: HloValue) -> HloValue:
    """Follows the chain of in-place updates that produced `value` back to its first value."""
    while step := value.producer:
        updated = [step.inputs[operand] for output, operand in step.in_place if step.outputs[output] is value]
        if not updated:
            break
        value = updated[0]
    return value


def _create_parameter_values(computation: Computation) -> list[HloValue]:
    return [HloValue(leaf.nbytes) for parameter in computation.parameters for _, leaf in parameter.shape.iter_leaves()]


class _SequenceBuilder:
    def __init__(self, workspace_sizes: WorkspaceSizeFunction) -> None:
        self._get_workspace_sizes = workspace_sizes
        self._constants: dict[Instruction, HloValue] = {}

    def build_sequence(self, computation: Computation, parameters: list[HloValue]) -> InstructionSequence:
        return InstructionSequence(
            parameters, [_rematerialize_if_cheap(value) for value in self._build_results(computation, parameters)]
        )

    def _build_results(self, computation: Computation, parameters: list[HloValue]) -> list[HloValue]:
        unbound = iter(parameters)
        values = {p: [next(unbound) for _ in p.shape.iter_leaves()] for p in computation.parameters}
        for instruction in computation.get_instructions():
            if instruction.opcode == "get-tuple-element":
                values[instruction] = [values[instruction.operands[0]][instruction.attrs["index"]]]
            elif instruction.opcode != "parameter":
                inputs = [value for operand in instruction.operands for value in values[operand]]
                values[instruction] = self._build_values(instruction, inputs)
        return values[computation.root]

    def _build_values(self, instruction: Instruction, inputs: list[HloValue]) -> list[HloValue]:
        match instruction.opcode:
            case "tuple" | "view":
                return inputs
            case "constant":
                return [
                    self._constants.setdefault(instruction, HloValue(instruction.shape.nbytes, constant=instruction))
                ]
            case "while":
                return self._build_while(instruction, inputs)
            case "conditional":
                branches = tuple(
                    self.build_sequence(branch, _create_parameter_values(branch)) for branch in instruction.called
                )
                step = ScheduledInstruction(instruction, inputs, called_sequences=branches)
            case _:
                step = self._build_compute_step(instruction, inputs)
        return [step.add_output(leaf.nbytes) for _, leaf in instruction.shape.iter_leaves()]

    def _build_compute_step(self, instruction: Instruction, inputs: list[HloValue]) -> ScheduledInstruction:
        attrs = instruction.attrs
        step = ScheduledInstruction(
            instruction, inputs, in_place=attrs.get("in_place", ()), may_share=attrs.get("may_share", ())
        )
        if attrs.get("has_addend"):
            step.may_share = ((0, 2),)
        step.workspaces = [HloValue(size) for size in self._get_workspace_sizes(instruction)]
        for _, operand in step.in_place:
            inputs[operand] = _rematerialize_if_cheap(inputs[operand])
        return step

    def _build_while(self, instruction: Instruction, state: list[HloValue]) -> list[HloValue]:
        condition, body = instruction.called
        parameters = _create_parameter_values(body)
        trip_count = instruction.attrs.get("trip_count")
        single_body = self.build_sequence(body, parameters)
        if trip_count is None:
            return self._build_loop_step(
                instruction, state, self.build_sequence(condition, parameters), single_body, None
            )
        empty_condition = InstructionSequence(parameters, [])
        if trip_count < 2 or not _needs_double_buffering(single_body) or not _can_unroll(body):
            return self._build_loop_step(instruction, state, empty_condition, single_body, trip_count)
        # Double buffering: unrolled by 2, the state alternates between two buffers with no copy.
        unrolled_body = InstructionSequence(parameters, self.build_sequence(body, single_body.results).results)
        state = self._build_loop_step(instruction, state, empty_condition, unrolled_body, trip_count // 2)
        return self._build_results(body, state) if trip_count % 2 else state

    def _build_loop_step(
        self,
        instruction: Instruction,
        state: list[HloValue],
        condition: InstructionSequence,
        body: InstructionSequence,
        trip_count: int | None,
    ) -> list[HloValue]:
        """Creates the step of a while loop, and returns its final state."""
        carried_indices = [
            index for index, parameter in enumerate(body.parameters) if body.results[index] is not parameter
        ]
        step = ScheduledInstruction(instruction, list(state), called_sequences=(condition, body), trip_count=trip_count)
        step.in_place = tuple(enumerate(carried_indices))
        step.workspaces = [HloValue(size) for size in self._get_workspace_sizes(instruction)]
        final_state = list(state)
        for index in carried_indices:
            step.inputs[index] = _rematerialize_if_cheap(state[index])
            final_state[index] = step.add_output(state[index].size)
        return final_state


def _needs_double_buffering(body: InstructionSequence) -> bool:
    """Whether `body` permutes state elements, or computes one in a step that cannot overwrite its old value, as in a
    stencil.
    """
    parameters = set(body.parameters)
    for parameter, result in zip(body.parameters, body.results, strict=True):
        source = find_in_place_source(result)
        if source in parameters and source is not parameter:
            return True
        step = source.producer
        if step and parameter in step.inputs:
            pair = step.outputs.index(source), step.inputs.index(parameter)
            if pair not in step.may_share:
                return True
    return False


def _can_unroll(body: Computation) -> bool:
    """Nested loops would double in size at each level, and dynamic-slice offsets are precomputed per iteration."""
    return not any(i.opcode in ("while", "conditional") or i.attrs.get("windows") for i in body.get_instructions())


def _rematerialize_if_cheap(value: HloValue) -> HloValue:
    """For a user that needs an exclusive buffer: recomputes a cheap `value` with no inputs, such as zeros, instead of
    copying it.
    """
    step = value.producer
    if step is None or step.instruction is None or step.opcode != "kernel":
        return value
    if step.inputs or step.workspaces or len(step.outputs) > 1:
        return value
    if len(step.instruction.called[0].get_instructions()) > MAX_REMATERIALIZED_INSTRUCTIONS:
        return value
    return ScheduledInstruction(step.instruction, []).add_output(value.size)
