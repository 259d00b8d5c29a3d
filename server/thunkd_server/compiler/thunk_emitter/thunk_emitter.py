"""Emits thunks for scheduled instructions whose values have assigned buffer slices."""

from collections.abc import Callable, Iterable, Sequence

from thunkd_server.compiler.buffers.alias_analysis import HloValue, InstructionSequence, ScheduledInstruction
from thunkd_server.compiler.buffers.assignment import BufferAssignment
from thunkd_server.compiler.codegen.kernel_compiler import KernelCompiler
from thunkd_server.compiler.thunk_emitter.calls import create_call_thunk
from thunkd_server.compiler.thunk_emitter.memset_matcher import MAX_SCALAR_BYTES, get_memset_pattern, match_memset
from thunkd_server.compiler.thunk_emitter.persistent import PersistentLoopEmitter, get_output_operand_aliases
from thunkd_server.executable.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    MemsetThunk,
    SequenceThunk,
    Thunk,
    WhileThunk,
)
from thunkd_server.hlo.ir import Instruction

ThunkListener = Callable[[Instruction, Sequence[Thunk]], None]


class ThunkEmitter:
    def __init__(self, assignment: BufferAssignment, kernel_compiler: KernelCompiler, listener: ThunkListener) -> None:
        self.allocations = list(assignment.allocations)
        self._slices = assignment.slices
        self._kernel_compiler = kernel_compiler
        self._listener = listener

    def emit_sequence(self, sequence: InstructionSequence) -> SequenceThunk:
        return SequenceThunk(tuple(thunk for step in sequence.steps for thunk in self._emit_step(step)))

    def get_slices(self, values: Iterable[HloValue]) -> list[BufferSlice]:
        return [self._slices[value] for value in values]

    def _emit_step(self, step: ScheduledInstruction) -> list[Thunk]:
        instruction = step.instruction
        inputs, outputs = self.get_slices(step.inputs), self.get_slices(step.outputs)
        if instruction is None:
            return [self._emit_copy(inputs[0], outputs[0])]
        thunks: list[Thunk]
        match instruction.opcode:
            case "while":
                return self._emit_while(step)
            case "conditional":
                return [
                    ConditionalThunk(
                        inputs[0], tuple(map(self.emit_sequence, step.called_sequences)), label="conditional"
                    )
                ]
            case "product" | "library-call":
                thunks = [
                    create_call_thunk(instruction, inputs, outputs, self._slices[step.workspaces[0]], self.allocations)
                ]
            case _:
                thunks = self._emit_fusion(instruction, step, inputs, outputs)
        self._listener(instruction, thunks)
        return thunks

    def _emit_copy(self, source: BufferSlice, destination: BufferSlice) -> Thunk:
        """Emits a copy, or a memset if `source` is a small constant, such as the initial value of a loop counter."""
        data = self.allocations[source.allocation].data
        if data and 0 < source.size <= MAX_SCALAR_BYTES:
            pattern = get_memset_pattern(bytes(data[source.offset : source.offset + source.size]), source.size)
            if pattern is not None:
                return MemsetThunk(destination, pattern, label="constant")
        return CopyThunk(source, destination, label="copy")

    def _emit_fusion(
        self, fusion: Instruction, step: ScheduledInstruction, inputs: list[BufferSlice], outputs: list[BufferSlice]
    ) -> list[Thunk]:
        if (pattern := match_memset(fusion)) is not None:
            return [MemsetThunk(outputs[0], pattern, label="broadcast")]
        aliases = get_output_operand_aliases(step, self._slices)
        return self._kernel_compiler.compile_fusion(fusion, aliases).create_thunks(
            inputs, outputs, self.get_slices(step.workspaces)
        )

    def _emit_while(self, step: ScheduledInstruction) -> list[Thunk]:
        if persistent := PersistentLoopEmitter(self._slices, self._kernel_compiler).emit_thunks(step):
            assert step.instruction
            self._listener(step.instruction, persistent)
            return persistent
        condition, body = step.called_sequences
        predicate = self._slices[condition.results[0]] if step.trip_count is None else None
        return [
            WhileThunk(
                self.emit_sequence(condition), predicate, self.emit_sequence(body), step.trip_count, label="while"
            )
        ]
