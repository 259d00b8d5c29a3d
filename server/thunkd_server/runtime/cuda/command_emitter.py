"""Converts an executable's thunks to commands at load time."""

import dataclasses
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from thunkd.errors import UnsupportedError
from thunkd_server.executable import loop_unrolling
from thunkd_server.executable.collectives import get_collective_name
from thunkd_server.executable.executable import ALIGNMENT, Executable
from thunkd_server.executable.thunks import (
    BufferSlice,
    CommandBufferThunk,
    ConditionalThunk,
    CopyThunk,
    CustomCallThunk,
    DynamicOffset,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    KernelThunk,
    MemsetThunk,
    SequenceThunk,
    Thunk,
    WhileThunk,
)
from thunkd_server.runtime.cuda import custom_calls, dynamic_slices
from thunkd_server.runtime.cuda.async_collectives import CollectiveCommand
from thunkd_server.runtime.cuda.commands import (
    CaseCommand,
    Command,
    CustomCallCommand,
    ForCommand,
    LaunchCommand,
    MemcpyCommand,
    MemsetCommand,
    WhileCommand,
)
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler
from thunkd_server.runtime.cuda.dynamic_slices import DynamicAddress
from thunkd_server.runtime.cuda.kernels import KernelCache


@dataclass(frozen=True)
class _ThunkScope:
    """The loops and dynamic slices that enclose a thunk."""

    trip_counts: tuple[int, ...] = ()  # of the loops, outermost first
    iterations: Mapping[int, int] = field(default_factory=dict)  # by depth, for the fully unrolled loops
    dynamic_slices: Mapping[int, BufferSlice] = field(default_factory=dict)  # the resolved slice, by allocation

    def resolve_slice(self, buffer_slice: BufferSlice) -> BufferSlice:
        if dynamic_slice := self.dynamic_slices.get(buffer_slice.allocation):
            return BufferSlice(dynamic_slice.allocation, dynamic_slice.offset + buffer_slice.offset, buffer_slice.size)
        return buffer_slice

    def resolve_slices(self, slices: tuple[BufferSlice, ...]) -> tuple[BufferSlice, ...]:
        return tuple(map(self.resolve_slice, slices)) if self.dynamic_slices else slices

    def add_dynamic_slices(self, new_slices: Mapping[int, BufferSlice]) -> "_ThunkScope":
        return dataclasses.replace(self, dynamic_slices={**self.dynamic_slices, **new_slices})

    def get_static_offset(self, offset: DynamicOffset) -> int:
        linear_index = 0
        for depth in offset.loops:
            linear_index = linear_index * self.trip_counts[depth] + self.iterations[depth]
        return min(max(offset.values[linear_index], 0), offset.limit) * offset.byte_stride


class CommandEmitter:
    """Loop counters, pointer arrays and staging buffers share one extra allocation of `private_bytes`."""

    def __init__(self, gpu: CudaContext, kernels: KernelCache, executable: Executable, cleanup: ExitStack) -> None:
        self.private_bytes = 0
        self.polls_cancel_flag = False
        self.collectives: list[CustomCallHandler] = []
        self._gpu = gpu
        self._kernels = kernels
        self._allocations = executable.allocations
        self._cleanup = cleanup
        self._private_slices: dict[Hashable, BufferSlice] = {}
        self._handlers: dict[Hashable, CustomCallHandler] = {}
        self._loaded_kernels = {}
        for code in executable.code:
            self._loaded_kernels[code.name] = kernels.acquire(code)
            cleanup.callback(kernels.release, code)

    def emit_commands(self, thunk: Thunk) -> list[Command]:
        return self._emit_thunk(thunk, _ThunkScope())

    def _emit_thunk(self, thunk: Thunk, scope: _ThunkScope) -> list[Command]:
        match thunk:
            case KernelThunk():
                return [self._emit_kernel(thunk, scope)] if thunk.blocks else []
            case SequenceThunk() | CommandBufferThunk():
                return [command for child in thunk.get_children() for command in self._emit_thunk(child, scope)]
            case CopyThunk():
                source, destination = scope.resolve_slice(thunk.source), scope.resolve_slice(thunk.destination)
                return [MemcpyCommand(thunk, source, destination)] if source.size and source != destination else []
            case MemsetThunk():
                destination = scope.resolve_slice(thunk.destination)
                return [MemsetCommand(thunk, destination, thunk.pattern)] if destination.size else []
            case GemmThunk():
                return self._emit_gemm(thunk, scope, {})
            case CustomCallThunk():
                return self._emit_custom_call(thunk, scope)
            case ConditionalThunk():
                branches = [self._emit_thunk(branch, scope) for branch in thunk.branches]
                return [CaseCommand(scope.resolve_slice(thunk.selector), branches, thunk)]
            case WhileThunk():
                return self._emit_while(thunk, scope)
            case DynamicSliceThunk():
                return self._emit_dynamic_slice(thunk, scope)
        raise UnsupportedError(f"a GPU cannot run a {thunk.kind} thunk")

    def _reserve_private(self, thunk: Thunk, tag: Hashable, size: int) -> BufferSlice:
        """Reserves `size` bytes of the private allocation, shared by the unrolled copies of `thunk`."""
        key = (id(thunk), tag)
        if key not in self._private_slices:
            self._private_slices[key] = BufferSlice(len(self._allocations), self.private_bytes, size)
            self.private_bytes += size + -size % ALIGNMENT
        return self._private_slices[key]

    def _emit_kernel(self, thunk: KernelThunk, scope: _ThunkScope) -> LaunchCommand:
        kernel = self._loaded_kernels[thunk.kernel]
        kernel.set_max_shared_memory(thunk.shared_bytes)
        blocks = thunk.blocks
        if thunk.cooperative:
            blocks = min(blocks, kernel.get_max_resident_blocks(thunk.threads, thunk.shared_bytes))
        inputs, outputs = scope.resolve_slices(thunk.inputs), scope.resolve_slices(thunk.outputs)
        arguments: list[BufferSlice | int] = [*inputs, *outputs]
        if thunk.cancellable:
            self.polls_cancel_flag = True
            arguments.append(self._gpu.cancel_flag_address)
        launch_config = (blocks, thunk.threads, thunk.shared_bytes, thunk.cooperative)
        return LaunchCommand(thunk, inputs, outputs, kernel.function, arguments, *launch_config)

    def _emit_while(self, loop: WhileThunk, scope: _ThunkScope) -> list[Command]:
        depth = len(scope.trip_counts)
        body_scope = dataclasses.replace(scope, trip_counts=(*scope.trip_counts, loop.trip_count or 0))
        if loop.predicate:
            self.polls_cancel_flag = True
            condition = self._emit_thunk(loop.condition, body_scope)
            body = self._emit_thunk(loop.body, body_scope) + condition
            return [*condition, WhileCommand(scope.resolve_slice(loop.predicate), [body], loop)]
        plan = loop_unrolling.plan_unrolling(loop, depth)
        if plan.iteration_count:
            self.polls_cancel_flag = True
            body = self._emit_thunk(loop.body, body_scope)
            counter = self._reserve_private(loop, "counter", 8)
            return [
                ForCommand(counter, [body * plan.unroll_factor], loop, plan.iteration_count),
                *body * plan.remainder,
            ]
        if not plan.chunk_size:
            return self._emit_unrolled(loop, body_scope, range(plan.remainder))
        self.polls_cancel_flag = True
        counter, iteration_range = self._reserve_private(loop, "counter", 8), range(plan.remainder)
        chunks = (iteration_range[start : start + plan.chunk_size] for start in iteration_range[:: plan.chunk_size])
        return [
            ForCommand(counter, [self._emit_unrolled(loop, body_scope, chunk)], loop, iteration_count=1)
            for chunk in chunks
        ]

    def _emit_unrolled(self, loop: WhileThunk, body_scope: _ThunkScope, iteration_range: range) -> list[Command]:
        commands = []
        for iteration in iteration_range:
            iterations = {**body_scope.iterations, len(body_scope.trip_counts) - 1: iteration}
            commands += self._emit_thunk(loop.body, dataclasses.replace(body_scope, iterations=iterations))
        return commands

    def _cache_handler(self, key: Hashable, handler: CustomCallHandler) -> None:
        self._handlers[key] = handler
        self._cleanup.callback(handler.close)

    def _emit_custom_call(self, thunk: CustomCallThunk, scope: _ThunkScope) -> list[Command]:
        if id(thunk) not in self._handlers:
            self._cache_handler(id(thunk), custom_calls.create_handler(self._gpu, thunk))
            if get_collective_name(thunk):
                self.collectives.append(self._handlers[id(thunk)])
        handler = self._handlers[id(thunk)]
        operands, writes = scope.resolve_slices(thunk.get_read_slices()), scope.resolve_slices(thunk.get_write_slices())
        needs_zeroing = () if handler.fills_results else writes
        memsets = [
            MemsetCommand(thunk, buffer_slice)
            for buffer_slice in needs_zeroing
            if buffer_slice.size and buffer_slice not in operands
        ]
        command_class = CollectiveCommand if get_collective_name(thunk) else CustomCallCommand
        return [*memsets, command_class(thunk, operands, writes, handler, operands, writes[:-1], writes[-1])]

    def _emit_gemm(
        self, thunk: GemmThunk, scope: _ThunkScope, runtime_slices: Mapping[int, DynamicAddress]
    ) -> list[Command]:
        """`runtime_slices` holds the slices with device-computed offsets; if there are any, pointer arrays are used."""
        addresses = []
        for matrix in (thunk.lhs, thunk.rhs, thunk.addend or thunk.result, thunk.result):
            batch_stride = matrix.batch_stride * matrix.dtype.itemsize if thunk.batch > 1 else 0
            if dynamic_slice := runtime_slices.get(matrix.buffer.allocation):
                span, start = dynamic_slice.span, matrix.buffer.offset
                addresses.append(
                    DynamicAddress(
                        BufferSlice(span.allocation, span.offset + start, span.size - start),
                        dynamic_slice.offsets,
                        batch_stride,
                    )
                )
            else:
                addresses.append(DynamicAddress(scope.resolve_slice(matrix.buffer), batch_stride=batch_stride))
        vectors = [
            DynamicAddress(scope.resolve_slice(buffer_slice))
            for buffer_slice in (thunk.bias, *thunk.scales)
            if buffer_slice
        ]
        handler = self._get_matmul_plan(
            thunk, tuple(address.alignment for address in addresses + vectors), bool(runtime_slices)
        )

        lhs, rhs, addend, result, *vector_spans = (address.span for address in addresses + vectors)
        reads, workspace = (lhs, rhs, addend, *vector_spans), scope.resolve_slice(thunk.workspace)
        if not runtime_slices:
            return [CustomCallCommand(thunk, reads, (result, workspace), handler, reads, [result], workspace)]
        pointer_arrays = [self._reserve_private(thunk, index, 8 * thunk.batch) for index in range(len(addresses))]
        # Without an addend, C has to be D itself.
        operands = [pointer_arrays[0], pointer_arrays[1], pointer_arrays[2 if thunk.addend else 3]]
        return [
            dynamic_slices.create_pointer_array_launch(self._kernels, thunk, pointer_arrays, addresses),
            CustomCallCommand(
                thunk, (*reads, *pointer_arrays), (result, workspace), handler, operands, pointer_arrays[3:], workspace
            ),
        ]

    def _get_matmul_plan(
        self, thunk: GemmThunk, alignments: tuple[int, ...], pointer_arrays: bool
    ) -> CustomCallHandler:
        try:
            from thunkd_server.runtime.cuda.cublaslt import MatmulPlan, OperandAlignment
        except ImportError as error:
            raise custom_calls.create_missing_library_error("nvmath-python", error) from error
        if pointer_arrays and min(alignments) < loop_unrolling.POINTER_ALIGNMENT:
            raise UnsupportedError("the matrices are not aligned for pointer arrays")
        key = (id(thunk), alignments, pointer_arrays)
        if key not in self._handlers:
            self._cache_handler(key, MatmulPlan(self._gpu, thunk, OperandAlignment(alignments, pointer_arrays)))
        return self._handlers[key]

    def _emit_dynamic_slice(self, thunk: DynamicSliceThunk, scope: _ThunkScope) -> list[Command]:
        static_slices, runtime_slices = {}, {}
        for dynamic_slice in thunk.windows:
            base = scope.resolve_slice(dynamic_slice.base)
            size = self._allocations[dynamic_slice.allocation].size
            if not size or loop_unrolling.has_static_offset(dynamic_slice, scope.iterations):
                start = sum(map(scope.get_static_offset, dynamic_slice.offsets)) if size else 0
                static_slices[dynamic_slice.allocation] = BufferSlice(base.allocation, base.offset + start, size)
            else:
                offsets = (offset for offset in dynamic_slice.offsets if offset.limit)
                resolved = (dataclasses.replace(offset, index=scope.resolve_slice(offset.index)) for offset in offsets)
                runtime_slices[dynamic_slice.allocation] = DynamicAddress(base, tuple(resolved))
        scope = scope.add_dynamic_slices(static_slices)
        if runtime_slices and (gemm := loop_unrolling.find_pointer_array_gemm(thunk)):
            try:
                return self._emit_gemm(gemm, scope, runtime_slices)
            except UnsupportedError:
                pass  # cuBLASLt takes pointer arrays for fewer types and shapes than plain addresses
        staged = [
            (dynamic_slice, runtime_slices[dynamic_slice.allocation])
            for dynamic_slice in thunk.windows
            if dynamic_slice.allocation in runtime_slices
        ]
        return self._emit_staged_slices(thunk, scope, staged)

    def _emit_staged_slices(
        self, thunk: DynamicSliceThunk, scope: _ThunkScope, staged: list[tuple[DynamicSlice, DynamicAddress]]
    ) -> list[Command]:
        """A written slice is copied to staging too, since the body may read it or write only part of it."""
        prologue: list[Command] = []
        epilogue: list[Command] = []
        staging_slices = {}
        for dynamic_slice, address in staged:
            pointer_array = self._reserve_private(thunk, ("table", dynamic_slice.allocation), 8)
            staging = self._reserve_private(
                thunk, dynamic_slice.allocation, self._allocations[dynamic_slice.allocation].size
            )
            staging_slices[dynamic_slice.allocation] = staging
            prologue.append(
                dynamic_slices.create_pointer_array_launch(self._kernels, thunk, [pointer_array], [address])
            )
            prologue.append(
                dynamic_slices.create_slice_copy_launch(
                    self._kernels, thunk, pointer_array, address, staging, write_back=False
                )
            )
            if dynamic_slice.written:
                epilogue.append(
                    dynamic_slices.create_slice_copy_launch(
                        self._kernels, thunk, pointer_array, address, staging, write_back=True
                    )
                )
        return prologue + self._emit_thunk(thunk.body, scope.add_dynamic_slices(staging_slices)) + epilogue
