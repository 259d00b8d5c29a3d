"""Copy insertion and live range analysis.

First a copy is inserted wherever a value must be in a specific buffer: before an in-place update, at a loop's entry and
back edge, at a branch's exit, and for each result. Then each copy is elided if its source and destination can share a
buffer.

Logical time covers a loop's condition, its body, and a conditional's branches once each. An outer value that a loop
reads is live until the loop ends, so every live range is a single interval.
"""

from collections import Counter
from collections.abc import Sequence

from thunkd_server.compiler.buffers.alias_analysis import HloValue, InstructionSequence, ScheduledInstruction
from thunkd_server.compiler.buffers.hlo_buffer import BufferAliasSets


def insert_copies(entry: InstructionSequence, alias_sets: BufferAliasSets) -> None:
    """Computes the live range of every value of the scheduled `entry`, merges the buffers that must alias, and
    coalesces copies.
    """
    builder = _LiveRangeBuilder()
    builder.visit_entry(entry)
    for value_a, value_b in builder.must_alias:
        alias_sets.merge_buffers(value_a, value_b)
    # Coalesce the most expensive copies first: by loop depth, then by size.
    for _, copy in sorted(builder.copies, key=lambda item: (-item[0], -item[1].inputs[0].size)):
        alias_sets.try_merge_buffers(copy.inputs[0], copy.outputs[0])


def remove_elided_copies(sequence: InstructionSequence, alias_sets: BufferAliasSets) -> None:
    def is_elided(step: ScheduledInstruction) -> bool:
        if step.instruction:
            return False
        return step.inputs[0].size == 0 or alias_sets[step.inputs[0]] is alias_sets[step.outputs[0]]

    sequence.steps = [step for step in sequence.steps if not is_elided(step)]
    for step in sequence.steps:
        for called_sequence in step.called_sequences:
            remove_elided_copies(called_sequence, alias_sets)


class _LiveRangeBuilder:
    def __init__(self) -> None:
        self.must_alias: list[tuple[HloValue, HloValue]] = []  # these must share a buffer
        self.copies: list[tuple[int, ScheduledInstruction]] = []  # (loop depth, copy)
        self._time = 0
        self._loop_depth = 0

    def visit_entry(self, sequence: InstructionSequence) -> None:
        self._visit_sequence(sequence, start_time=0)
        sequence.results = [self._insert_copy(value, sequence) for value in sequence.results]
        self._advance_time(reads=sequence.results)

    def _advance_time(self, reads: Sequence[HloValue] = (), writes: Sequence[HloValue] = ()) -> None:
        self._time += 1
        for value in reads:
            value.end = self._time
        for value in writes:
            value.start = value.end = self._time

    def _insert_copy(self, source: HloValue, sequence: InstructionSequence) -> HloValue:
        step = ScheduledInstruction(None, [source])
        destination = step.add_output(source.size)
        destination.overwritable_inputs = (source,)
        self._advance_time(step.inputs, step.outputs)
        self.copies.append((self._loop_depth, step))
        sequence.steps.append(step)
        return destination

    def _visit_sequence(self, sequence: InstructionSequence, start_time: int) -> None:
        """Values defined at `start_time` or later are local to `sequence`: they have no uses after it."""
        steps, sequence.steps = sequence.steps, []
        sequence.results = [value.resolve_alias() for value in sequence.results]
        last_user: dict[HloValue, ScheduledInstruction | None] = {}
        for step in steps:
            step.inputs = [value.resolve_alias() for value in step.inputs]
            last_user.update(dict.fromkeys(step.inputs, step))
        last_user.update(dict.fromkeys(sequence.results))

        for step in steps:
            for output, operand in step.in_place:
                step.inputs[operand] = self._insert_copy(step.inputs[operand], sequence)
                self.must_alias.append((step.inputs[operand], step.outputs[output]))
            if step.opcode == "while":
                self._visit_while(step)
            elif step.opcode == "conditional":
                last_used_inputs = {
                    value for value in step.inputs if last_user[value] is step and value.start >= start_time
                }
                self._visit_conditional(step, last_used_inputs)
            else:
                self._visit_compute_step(step)
            sequence.steps.append(step)

    def _visit_compute_step(self, step: ScheduledInstruction) -> None:
        self._advance_time(step.inputs, [*step.outputs, *step.workspaces])
        # An input that is passed twice may be read at indices other than the one being written.
        use_counts = Counter(step.inputs)
        for output, operand in step.may_share:
            if use_counts[step.inputs[operand]] == 1:
                step.outputs[output].overwritable_inputs += (step.inputs[operand],)

    def _visit_while(self, step: ScheduledInstruction) -> None:
        condition, body = step.called_sequences
        carried = {index: body.parameters[index] for _, index in step.in_place}
        invariant = []
        for index, parameter in enumerate(body.parameters):
            if index in carried:
                self.must_alias.append((step.inputs[index], parameter))
            else:
                parameter.alias_of = step.inputs[index]
                invariant.append(step.inputs[index])

        state = list(carried.values())
        self._advance_time(step.inputs, [*state, *step.workspaces])
        start = self._time
        self._loop_depth += 1
        self._visit_sequence(condition, start_time=start + 1)
        self._advance_time(reads=[*condition.results, *state])
        self._visit_sequence(body, start_time=start)
        self._copy_loop_state(body, carried)
        self._loop_depth -= 1
        self._advance_time([*invariant, *step.workspaces], step.outputs)

    def _copy_loop_state(self, body: InstructionSequence, carried: dict[int, HloValue]) -> None:
        """Copies the next state into the state's buffers. Elements that are only permuted go through a temporary."""
        index_of = {parameter: index for index, parameter in carried.items()}
        sources = {index: index_of[body.results[index]] for index in carried if body.results[index] in index_of}
        order = _order_parallel_copies(list(carried), sources)
        for index in order:
            if index in sources:
                body.results[index] = self._insert_copy(body.results[index], body)
        for index in order:
            body.results[index] = self._insert_copy(body.results[index], body)
            self.must_alias.append((carried[index], body.results[index]))
        self._advance_time(reads=body.results)

    def _visit_conditional(self, step: ScheduledInstruction, last_used_inputs: set[HloValue]) -> None:
        """Gives each branch its own value for each of `last_used_inputs`, so that it can update it in place."""
        self._advance_time(reads=step.inputs)
        arguments = iter(step.inputs[1:])
        for branch in step.called_sequences:
            branch_values: dict[HloValue, HloValue] = {}
            for parameter in branch.parameters:
                argument = next(arguments)
                if argument in last_used_inputs:
                    parameter.alias_of = branch_values.setdefault(argument, HloValue(argument.size))
                else:
                    parameter.alias_of = argument
            self.must_alias.extend(branch_values.items())
            self._advance_time(writes=list(branch_values.values()))
            self._visit_sequence(branch, start_time=self._time)
            branch.results = [self._insert_copy(value, branch) for value in branch.results]
            self.must_alias.extend(zip(branch.results, step.outputs, strict=True))
            self._advance_time(reads=branch.results)
        self._advance_time(reads=[value for value in step.inputs[1:] if value not in last_used_inputs])
        self._advance_time(writes=step.outputs)


def _order_parallel_copies(indices: list[int], sources: dict[int, int]) -> list[int]:
    """Orders the state `indices` so that each precedes its entry in `sources`, except in a cycle."""
    visited: set[int] = set()
    chains = []
    for first_index in indices:
        chain = []
        index: int | None = first_index
        while index is not None and index not in visited:
            visited.add(index)
            chain.append(index)
            index = sources.get(index)
        chains.append(chain)
    return [index for chain in reversed(chains) for index in chain]
