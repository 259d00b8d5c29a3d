"""Runs a while loop of small, dependent kernels as one persistent (cooperative) kernel."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.buffers.alias_analysis import HloValue, InstructionSequence, ScheduledInstruction
from thunkd_server.compiler.codegen.device_functions import ArgumentOffset, DeviceFunction
from thunkd_server.compiler.codegen.kernel import BLOCK_THREADS, MemzeroStep
from thunkd_server.compiler.codegen.kernel_compiler import KernelCompiler
from thunkd_server.compiler.codegen.persistent import PersistentKernelBuilder
from thunkd_server.compiler.fusion.configs import WhileForm
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.outlining import create_fusion
from thunkd_server.compiler.fusion.pre_fusion_rewrites import create_copy
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.thunks import BufferSlice, KernelThunk, MemsetThunk, Thunk, has_overlap
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

_MAX_ALLOCATIONS = 500
_MAX_STEPS = 1024
_LABEL = "while/cooperative"


@dataclass
class _BarrierInterval:
    """Calls that run between two barriers."""

    calls: list[tuple[DeviceFunction, list[BufferSlice]]] = field(default_factory=list)
    reads: list[BufferSlice] = field(default_factory=list)
    writes: list[BufferSlice] = field(default_factory=list)

    def conflicts_with(self, other: "_BarrierInterval") -> bool:
        return has_overlap(self.writes, other.reads + other.writes) or has_overlap(self.reads, other.writes)


@dataclass
class _PersistentLoop:
    trip_count: int | None
    condition: list["_BarrierInterval | _PersistentLoop"]
    predicate: BufferSlice | None
    body: list["_BarrierInterval | _PersistentLoop"]

    def iterate_intervals(self) -> Iterator[_BarrierInterval]:
        for item in (*self.condition, *self.body):
            yield from item.iterate_intervals() if isinstance(item, _PersistentLoop) else [item]


class _NeedsOwnLaunchError(Exception):
    """A step needs a launch of its own."""


def _can_run_in_block(function: DeviceFunction) -> bool:
    """A function with fewer than BLOCK_THREADS threads leaves the others idle, so it must not use a block barrier."""
    return function.thread_count == BLOCK_THREADS or (
        function.thread_count < BLOCK_THREADS and not function.shared_bytes
    )


def _make_copy_fusion(size: int) -> Instruction:
    dtype = DType.U32 if size % 4 == 0 else DType.U8
    source = parameter(0, Shape(dtype, (size // dtype.itemsize,)))
    copy = create_copy(source)
    return create_fusion([copy], [source], [copy], FusionKind.LOOP)


def get_output_operand_aliases(
    step: ScheduledInstruction, slices: Mapping[HloValue, BufferSlice]
) -> frozenset[tuple[int, int]]:
    """Returns the (output, operand) index pairs of `step` that were assigned the same slice."""
    pairs = (*step.in_place, *step.may_share)
    return frozenset(pair for pair in pairs if slices[step.outputs[pair[0]]] == slices[step.inputs[pair[1]]])


class PersistentLoopEmitter:
    def __init__(self, slices: Mapping[HloValue, BufferSlice], kernel_compiler: KernelCompiler) -> None:
        self._slices, self._kernel_compiler = slices, kernel_compiler

    def emit_thunks(self, step: ScheduledInstruction) -> list[Thunk] | None:
        """None if the loop's config asks for a graph, or if one of its steps needs a launch of its own."""
        config = step.instruction.attrs["config"] if step.instruction else None
        if config is None or config.form is not WhileForm.COOPERATIVE or not _has_only_kernels(step):
            return None
        try:
            loop = self._build_loop(step)
        except _NeedsOwnLaunchError:
            return None
        return self._emit_kernel(loop, self._slices[step.workspaces[0]], config.max_blocks_per_sm)

    def _build_loop(self, step: ScheduledInstruction) -> _PersistentLoop:
        condition, body = step.called_sequences
        predicate = self._slices[condition.results[0]] if step.trip_count is None else None
        return _PersistentLoop(
            step.trip_count, self._schedule_intervals(condition), predicate, self._schedule_intervals(body)
        )

    def _schedule_intervals(self, sequence: InstructionSequence) -> list[_BarrierInterval | _PersistentLoop]:
        """Puts each launch in the first barrier interval after the last one that it conflicts with."""
        items: list[_BarrierInterval | _PersistentLoop] = []
        for step in sequence.steps:
            if step.opcode == "while":
                items.append(self._build_loop(step))
                continue
            for launch in self._iterate_launches(step):
                earliest = None
                for item in reversed(items):
                    if isinstance(item, _PersistentLoop) or item.conflicts_with(launch):
                        break
                    earliest = item
                if earliest is None:
                    items.append(launch)
                else:
                    earliest.calls += launch.calls
                    earliest.reads += launch.reads
                    earliest.writes += launch.writes
        return items

    def _iterate_launches(self, step: ScheduledInstruction) -> Iterator[_BarrierInterval]:
        values = {"operand": step.inputs, "output": step.outputs, "workspace": step.workspaces}
        instruction = step.instruction or _make_copy_fusion(step.outputs[0].size)
        for calls in self._kernel_compiler.emit_persistent_steps(
            instruction, get_output_operand_aliases(step, self._slices)
        ):
            if isinstance(calls, MemzeroStep) or not all(_can_run_in_block(function) for function, _ in calls):
                raise _NeedsOwnLaunchError
            launch = _BarrierInterval()
            for function, arguments in calls:
                slices = [self._slices[values[kind][index]] for kind, index in arguments]
                launch.calls.append((function, slices))
                for argument, buffer in zip(function.arguments, slices, strict=True):
                    (launch.writes if argument in function.written_arguments else launch.reads).append(buffer)
            yield launch

    def _emit_kernel(self, loop: _PersistentLoop, control: BufferSlice, max_blocks_per_sm: int) -> list[Thunk] | None:
        intervals = list(loop.iterate_intervals())
        max_block_count = max(sum(function.block_count for function, _ in interval.calls) for interval in intervals)
        block_count = min(max_block_count, max_blocks_per_sm * self._kernel_compiler.target.gpu.sm_count)
        is_single_block = (
            all(function.block_count == 1 for interval in intervals for function, _ in interval.calls)
            and max_block_count <= 2
        )
        writes = [buffer for interval in intervals for buffer in interval.writes] + [control] * (not is_single_block)
        bounding_slices = _get_bounding_slices(
            [*writes, *(buffer for interval in intervals for buffer in interval.reads), *_iterate_predicates(loop)]
        )
        if len(bounding_slices) > _MAX_ALLOCATIONS:
            return None
        written = {buffer.allocation for buffer in writes}
        inputs, outputs = (
            tuple(argument for argument in bounding_slices.values() if (argument.allocation in written) == is_written)
            for is_written in (False, True)
        )
        argument_indices = {bounds.allocation: index for index, bounds in enumerate(inputs + outputs)}

        def get_argument_offset(buffer: BufferSlice) -> ArgumentOffset:
            return ArgumentOffset(
                argument_indices[buffer.allocation], buffer.offset - bounding_slices[buffer.allocation].offset
            )

        entry = PersistentKernelBuilder(len(bounding_slices), None if is_single_block else get_argument_offset(control))

        def emit_items(items: list[_BarrierInterval | _PersistentLoop]) -> None:
            intervals: list[list[tuple[DeviceFunction, list[ArgumentOffset]]]] = []
            for item in items:
                if isinstance(item, _BarrierInterval):
                    intervals.append(
                        [(function, list(map(get_argument_offset, slices))) for function, slices in item.calls]
                    )
                    continue
                entry.emit_intervals(intervals)
                intervals = []
                with entry.emit_while(item.trip_count) as label:
                    emit_items(item.condition)
                    if item.predicate:
                        predicate = entry.load_predicate(get_argument_offset(item.predicate))
                        if item is not loop or not _is_unchanged_until_barrier(item.predicate, item.body):
                            entry.emit_grid_barrier()  # all blocks must read it before it is overwritten
                        entry.builder.emit_break_unless(predicate, label)
                    emit_items(item.body)
            entry.emit_intervals(intervals)

        emit_items([loop])
        self._kernel_compiler.families.add(KernelFamily.COOPERATIVE)
        name = self._kernel_compiler.add_entry(entry, BLOCK_THREADS)
        launch_dimensions = (1 if is_single_block else block_count, BLOCK_THREADS, entry.shared_bytes)
        kernel = KernelThunk(
            name, inputs, outputs, *launch_dimensions, cooperative=not is_single_block, cancellable=True, label=_LABEL
        )
        return [kernel] if is_single_block else [MemsetThunk(control, label=_LABEL), kernel]


def _is_unchanged_until_barrier(buffer: BufferSlice, items: list[_BarrierInterval | _PersistentLoop]) -> bool:
    return bool(items) and isinstance(items[0], _BarrierInterval) and not has_overlap([buffer], items[0].writes)


def _has_only_kernels(loop: ScheduledInstruction) -> bool:
    steps = [step for sequence in loop.called_sequences for step in sequence.walk()]
    return 0 < len(steps) <= _MAX_STEPS and all(step.opcode in ("kernel", "copy", "while") for step in steps)


def _iterate_predicates(loop: _PersistentLoop) -> Iterator[BufferSlice]:
    if loop.predicate:
        yield loop.predicate
    for item in (*loop.condition, *loop.body):
        if isinstance(item, _PersistentLoop):
            yield from _iterate_predicates(item)


def _get_bounding_slices(buffers: Iterable[BufferSlice]) -> dict[int, BufferSlice]:
    """For each allocation, the smallest slice that holds all its buffers."""
    bounding_slices: dict[int, BufferSlice] = {}
    for buffer in buffers:
        bounds = bounding_slices.get(buffer.allocation, buffer)
        start = min(bounds.offset, buffer.offset)
        bounding_slices[buffer.allocation] = BufferSlice(
            buffer.allocation, start, max(bounds.offset + bounds.size, buffer.offset + buffer.size) - start
        )
    return bounding_slices
