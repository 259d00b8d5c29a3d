"""Verifies a buffer assignment by symbolic execution.

A symbol is a hash of how an array was computed. The module is evaluated on symbols directly, and again in schedule
order on a memory in which a write invalidates every range that it overlaps. The results differ if a live value is
overwritten.
"""

from thunkd_server.executable.executable import ALIGNMENT


def check_assignment(module, assignment, seeds=range(4)):
    """Each of `seeds` selects different trip counts and branches."""
    for seed in seeds:
        arguments = [hash((seed, "argument", index)) for index in range(len(module.entry.parameters))]
        memory = _SymbolicMemory(assignment, seed)
        for entry_buffer, symbol in zip(assignment.arguments, arguments, strict=True):
            memory.cells[entry_buffer.allocation] = {(0, assignment.allocations[entry_buffer.allocation].size): symbol}
        memory.run(assignment.entry)
        results = [memory.read(value) for value in assignment.entry.results]
        assert results == _evaluate_computation(module.entry, arguments, seed)
    allocations = [assignment.slices[value].allocation for value in assignment.entry.results]
    assert allocations == [entry_buffer.allocation for entry_buffer in assignment.results]
    assert len(set(allocations)) == len(allocations)


def _compute_output_symbols(instruction, inputs):
    return [hash((instruction, index, *inputs)) for index, _ in instruction.shape.iter_leaves()]


def _should_continue(predicate, iteration, seed):
    return iteration < 3 and hash((predicate, iteration, seed)) % 4 > 0


def _evaluate_computation(computation, arguments, seed):
    remaining_arguments = iter(arguments)
    values = {p: [next(remaining_arguments) for _ in p.shape.iter_leaves()] for p in computation.parameters}
    for instruction in computation.get_instructions():
        inputs = [symbol for operand in instruction.operands for symbol in values[operand]]
        match instruction.opcode:
            case "parameter":
                pass
            case "tuple" | "view":
                values[instruction] = inputs
            case "get-tuple-element":
                values[instruction] = [inputs[instruction.attrs["index"]]]
            case "while":
                values[instruction] = _evaluate_loop(instruction, inputs, seed)
            case "conditional":
                branch_index = hash((inputs[0], seed)) % len(instruction.called)
                values[instruction] = _evaluate_computation(
                    instruction.called[branch_index], values[instruction.operands[1 + branch_index]], seed
                )
            case _:
                values[instruction] = _compute_output_symbols(instruction, inputs)
    return values[computation.root]


def _evaluate_loop(loop, state, seed):
    condition, body = loop.called
    count, iteration = loop.attrs.get("trip_count"), 0
    while (
        iteration < count
        if count is not None
        else _should_continue(_evaluate_computation(condition, state, seed)[0], iteration, seed)
    ):
        state = _evaluate_computation(body, state, seed)
        iteration += 1
    return state


def _slices_overlap(first, second):
    return first.allocation == second.allocation and max(first.offset, second.offset) < min(
        first.offset + first.size, second.offset + second.size
    )


class _SymbolicMemory:
    def __init__(self, assignment, seed):
        self.cells = {index: {} for index in range(len(assignment.allocations))}
        self._slices = assignment.slices
        self._allocations = assignment.allocations
        self._seed = seed
        self._writable_allocations = {
            entry_buffer.allocation for entry_buffer in assignment.arguments if entry_buffer.donated
        }
        self._writable_allocations |= {
            n for n, a in enumerate(assignment.allocations) if a.kind in ("output", "scratch")
        }
        for value, buffer_slice in assignment.slices.items():
            if value.constant:
                self.cells[buffer_slice.allocation][0, buffer_slice.size] = _compute_output_symbols(value.constant, [])[
                    0
                ]

    def read(self, value):
        buffer_slice = self._slices[value]
        return self.cells[buffer_slice.allocation][buffer_slice.offset, buffer_slice.offset + buffer_slice.size]

    def _write(self, value, symbol):
        buffer_slice = self._slices[value]
        end = buffer_slice.offset + buffer_slice.size
        assert buffer_slice.allocation in self._writable_allocations
        assert buffer_slice.offset % ALIGNMENT == 0
        assert end <= self._allocations[buffer_slice.allocation].size
        cells = self.cells[buffer_slice.allocation]
        for low, high in [(low, high) for low, high in cells if low < end and buffer_slice.offset < high]:
            del cells[low, high]
        cells[buffer_slice.offset, end] = symbol

    def run(self, sequence):
        for step in sequence.steps:
            if step.opcode == "while":
                for value in step.workspaces:
                    self._write(value, step)
                self._run_loop(step)
                assert all(self.read(value) is step for value in step.workspaces)
            elif step.opcode == "conditional":
                self.run(
                    step.called_sequences[hash((self.read(step.inputs[0]), self._seed)) % len(step.called_sequences)]
                )
            else:
                self._check_overlaps(step)
                inputs = [self.read(value) for value in step.inputs]
                outputs = _compute_output_symbols(step.instruction, inputs) if step.instruction else inputs
                for value in step.workspaces:
                    self._write(value, None)
                for value, symbol in zip(step.outputs, outputs, strict=True):
                    self._write(value, symbol)

    def _run_loop(self, step):
        condition, body = step.called_sequences
        iteration = 0
        while True:
            self.run(condition)
            if step.trip_count is None:
                if not _should_continue(self.read(condition.results[0]), iteration, self._seed):
                    return
            elif iteration == step.trip_count:
                return
            self.run(body)
            iteration += 1

    def _check_overlaps(self, step):
        """Asserts that each output and workspace of `step` overlaps only an input that it may alias."""
        inputs = [self._slices[value] for value in step.inputs]
        written = [self._slices[value] for value in (*step.outputs, *step.workspaces)]
        assert all(written[output] == inputs[operand] for output, operand in step.in_place)
        for output, buffer_slice in enumerate(written):
            assert not any(_slices_overlap(buffer_slice, other) for other in written[:output])
            for operand, other in enumerate(inputs):
                if _slices_overlap(buffer_slice, other):
                    assert buffer_slice == other
                    assert (output, operand) in (*step.in_place, *step.may_share)
