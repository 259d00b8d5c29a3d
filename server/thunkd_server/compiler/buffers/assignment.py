"""Buffer assignment: schedules fused HLO, and assigns a buffer slice to every value."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.buffers.alias_analysis import (
    HloValue,
    InstructionSequence,
    WorkspaceSizeFunction,
    build_entry_sequence,
)
from thunkd_server.compiler.buffers.copy_insertion import insert_copies, remove_elided_copies
from thunkd_server.compiler.buffers.heap_simulator import MAX_TIME, BufferInterval, ReusableAllocation, simulate_heap
from thunkd_server.compiler.buffers.hlo_buffer import BufferAliasSets, HloBuffer
from thunkd_server.compiler.buffers.scheduler import AliasPairs, schedule_sequence
from thunkd_server.executable.collectives import COLLECTIVE_CALL_TARGETS
from thunkd_server.executable.executable import Allocation, EntryBuffer
from thunkd_server.executable.thunks import ArrayType, BufferSlice
from thunkd_server.hlo.ir import Instruction, Module
from thunkd_server.hlo.shape import Shape

MAX_DONOR_CANDIDATES = 8
"""The number of donated arguments without an output alias that are tried for each result."""

UNSHARED_BYTES = 128 << 10
"""Buffer reuse serializes instructions. Small temporaries, up to this total, are excluded from reuse."""

UNSHARED_COLLECTIVE_BYTES = 256 << 20
"""The same budget for the buffers of collectives, which are slow and should overlap with kernels."""


@dataclass(frozen=True)
class BufferAssignment:
    entry: InstructionSequence
    slices: dict[HloValue, BufferSlice]
    allocations: tuple[Allocation, ...]
    arguments: tuple[EntryBuffer, ...]
    results: tuple[EntryBuffer, ...]


def assign_buffers(
    module: Module, workspace_sizes: WorkspaceSizeFunction, concurrent: bool = False
) -> BufferAssignment:
    """`concurrent` is whether the target runs independent instructions concurrently."""
    entry = build_entry_sequence(module.entry, workspace_sizes)
    alias_pairs = [(d.parameter, d.output_index[0]) for d in module.donations if d.output_index]
    schedule_sequence(
        entry, [(entry.parameters[parameter], entry.results[result]) for parameter, result in alias_pairs]
    )

    table = _AllocationTable()
    donated = {entry.parameters[donation.parameter] for donation in module.donations}
    parameter_shapes = [parameter.shape for parameter in module.entry.parameters]
    arguments = tuple(
        EntryBuffer(to_array_type(shape), table.allocate_argument(value, value in donated), value in donated)
        for value, shape in zip(entry.parameters, parameter_shapes, strict=True)
        if shape.dtype is not DType.TOKEN
    )
    table.allocate_constants(entry)

    insert_copies(entry, table.alias_sets)
    _reuse_donations(
        entry, [(entry.parameters[p], entry.results[r]) for p, r in alias_pairs], donated, table.alias_sets
    )
    _share_operand_buffers(entry, table.alias_sets)
    remove_elided_copies(entry, table.alias_sets)

    results = tuple(
        EntryBuffer(to_array_type(shape), table.allocate_result(value))
        for value, (_, shape) in zip(entry.results, module.entry.root.shape.iter_leaves(), strict=True)
        if shape.dtype is not DType.TOKEN
    )
    slices = table.assign_temporaries(entry, UNSHARED_BYTES if concurrent else 0)
    return BufferAssignment(entry, slices, tuple(table.allocations), arguments, results)


def to_array_type(shape: Shape) -> ArrayType:
    return ArrayType(shape.dtype, shape.dims)


def _reuse_donations(
    entry: InstructionSequence, alias_pairs: AliasPairs, donated: set[HloValue], alias_sets: BufferAliasSets
) -> None:
    """Assigns a donated argument's buffer to a result where that needs no copy. Other results get new buffers."""
    for parameter, result in alias_pairs:
        alias_sets.try_merge_buffers(parameter, result)
    result_buffers = {alias_sets[result] for result in entry.results}
    donors_by_size: dict[int, list[HloValue]] = defaultdict(list)
    for parameter in entry.parameters:
        if parameter in donated and alias_sets[parameter] not in result_buffers:
            donors_by_size[parameter.size].append(parameter)
    for result in entry.results:
        for parameter in donors_by_size[result.size][:MAX_DONOR_CANDIDATES]:
            if alias_sets.try_merge_buffers(parameter, result):
                donors_by_size[result.size].remove(parameter)
                break


def _share_operand_buffers(entry: InstructionSequence, alias_sets: BufferAliasSets) -> None:
    for step in entry.walk():
        if step.instruction:
            for output in step.outputs:
                for operand in output.overwritable_inputs:
                    alias_sets.try_merge_buffers(operand, output)


def _get_literal_bytes(constant: Instruction) -> memoryview:
    if not constant.shape.nbytes:
        return memoryview(b"")
    return np.ascontiguousarray(constant.attrs["literal"]).reshape(-1).view(np.uint8).data


class _AllocationTable:
    """Builds the list of allocations of one executable."""

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self.alias_sets = BufferAliasSets()

    def _add_allocation(self, buffer: HloBuffer, allocation: Allocation) -> int:
        buffer.allocation = len(self.allocations)
        self.allocations.append(allocation)
        return buffer.allocation

    def allocate_argument(self, value: HloValue, is_donated: bool) -> int:
        self.alias_sets[value].is_writable = is_donated
        return self._add_allocation(self.alias_sets[value], Allocation("argument", value.size))

    def allocate_result(self, value: HloValue) -> int:
        buffer = self.alias_sets[value]
        if buffer.allocation is not None:
            return buffer.allocation
        return self._add_allocation(buffer, Allocation("output", value.size))

    def allocate_constants(self, entry: InstructionSequence) -> None:
        sequences = [entry, *(sequence for step in entry.walk() for sequence in step.called_sequences)]
        used_values = [value for step in entry.walk() for value in step.inputs]
        used_values += [value for sequence in sequences for value in sequence.results]
        for value in dict.fromkeys(used_values):
            if value.constant:
                self.alias_sets[value].is_writable = False
                self._add_allocation(
                    self.alias_sets[value], Allocation("constant", value.size, _get_literal_bytes(value.constant))
                )

    def _isolate_collective_buffers(
        self, entry: InstructionSequence, temporaries: dict[HloBuffer, BufferInterval]
    ) -> None:
        remaining_bytes = UNSHARED_COLLECTIVE_BYTES
        for step in entry.walk():
            if step.instruction and step.instruction.attrs.get("routine") in COLLECTIVE_CALL_TARGETS:
                for buffer in (self.alias_sets[value] for value in (*step.inputs, *step.outputs)):
                    if buffer in temporaries and buffer.size <= remaining_bytes:
                        temporaries[buffer] = BufferInterval(buffer.size, (0, MAX_TIME))
                        remaining_bytes -= buffer.size

    def assign_temporaries(self, entry: InstructionSequence, unshared_bytes: int) -> dict[HloValue, BufferSlice]:
        """Returns the slice of every value, temporary or not."""
        defined_values = [value for step in entry.walk() for value in (*step.outputs, *step.workspaces)]
        buffers = dict.fromkeys([*self.alias_sets.values(), *(self.alias_sets[value] for value in defined_values)])
        slices: dict[HloBuffer, BufferSlice] = {}
        reusable_allocations = []
        temporaries: dict[HloBuffer, BufferInterval] = {}
        for buffer in buffers:
            if buffer.allocation is not None:
                slices[buffer] = BufferSlice(buffer.allocation, 0, buffer.size)
                if buffer.is_writable:
                    live_ranges = [(value.start, value.end) for value in buffer.values]
                    reusable_allocations.append(ReusableAllocation(buffer.allocation, buffer.size, live_ranges))
            elif buffer.size:
                temporaries[buffer] = BufferInterval(buffer.size, (buffer.values[0].start, buffer.values[-1].end))
            else:
                slices[buffer] = BufferSlice(len(self.allocations), 0, 0)

        if unshared_bytes:
            self._isolate_collective_buffers(entry, temporaries)
        heap_result = simulate_heap(
            list(temporaries.values()), reusable_allocations, len(self.allocations), unshared_bytes
        )
        self.allocations.append(Allocation("scratch", heap_result.temp_bytes))
        for buffer, (allocation, offset) in zip(temporaries, heap_result.locations, strict=True):
            slices[buffer] = BufferSlice(allocation, offset, buffer.size)
        return {value: slices[buffer] for value, buffer in self.alias_sets.items()}
