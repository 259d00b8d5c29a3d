"""A whole while loop as one kernel. A thread, a warp or a vector lane keeps its part of the state in registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from thunkd_server.compiler.codegen.builder import Value, Variable, and_conditions
from thunkd_server.compiler.codegen.cancellation import OPERATIONS_BETWEEN_POLLS
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter, select_register
from thunkd_server.compiler.codegen.emitters.loop import MaskedIndex
from thunkd_server.compiler.codegen.emitters.row_reduction import ThreadGroup
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, linearize_index
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.reduction_accumulator import ReductionAccumulator
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    get_host_vector_width,
    get_native_vector_width,
    get_vector_index,
)
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.compiler.fusion.while_loop_partitioning import LoopPartition, find_state_reads, partition_loop
from thunkd_server.hlo.ir import Instruction, get_post_order

_MAX_UNROLLED_OPERATIONS = 256


def plan_while_loop(context: FusionEmitterContext) -> FusionEmissionPlan:
    loop = next(instruction for instruction in context.instructions if instruction.opcode == "while")
    partition = partition_loop(loop)
    assert partition
    if context.on_gpu:
        group_size = WARP_SIZE if partition.width else 1
        # Small blocks spread few threads over more multiprocessors.
        underfills_gpu = partition.tile_count * group_size < context.block_size * context.target.gpu.sm_count
        thread_count = 2 * WARP_SIZE if underfills_gpu else context.block_size

        def emit_thread(kernel: KernelBuilder) -> None:
            part_index, mask = kernel.emit_bounds_check(
                kernel.block_id * (thread_count // group_size) + kernel.thread_id // group_size, partition.tile_count
            )
            with kernel.builder.emit_if(mask.uniform):
                _WhileLoopEmitter(kernel, loop, partition, part_index, ALL_TRUE_MASK).emit_body()

        return FusionEmissionPlan(
            [KernelSpec(ceil_div(partition.tile_count * group_size, thread_count), thread_count, emit_thread)],
            variant="while/warp" if partition.width else "while/thread",
        )

    # An iteration is one chain of dependent operations, so several vectors at once hide its latency.
    register_count = min(
        8
        if partition.flops_per_iteration < 32
        else 4
        if partition.flops_per_iteration < 256
        else 2
        if partition.flops_per_iteration < 1024
        else 1,
        max(1, partition.tile_count // (4 * get_native_vector_width(context.target))),
    )
    vector_width = (
        1
        if partition.width
        else get_host_vector_width(context.target, partition.tile_count, 1 << register_count.bit_length() - 1)
    )

    def emit_task(kernel: KernelBuilder) -> None:
        _WhileLoopEmitter(
            kernel, loop, partition, *get_vector_index(kernel, kernel.block_id, vector_width, partition.tile_count)
        ).emit_body()

    return FusionEmissionPlan([KernelSpec(ceil_div(partition.tile_count, vector_width), 1, emit_task)])


class _WhileLoopEmitter:
    def __init__(
        self, kernel: KernelBuilder, loop: Instruction, partition: LoopPartition, part_index: AffineExpr, mask: Mask
    ) -> None:
        self.kernel, self.builder, self.loop, self.partition = kernel, kernel.builder, loop, partition
        self.part_index, self.mask = part_index, mask
        self.elemental = ElementalIrEmitter(kernel)
        condition, body = loop.called
        self.initial, self.results = loop.operands[0].operands, body.root.operands
        self.reads = find_state_reads(condition) | find_state_reads(body)
        self.thread_group = ThreadGroup(
            kernel, [], partition.tile_count, WARP_SIZE if kernel.on_gpu else 1, always_unrolled=True
        )
        self.columns = list(self.thread_group.iterate_columns(partition.width)) if partition.width else []
        self.column_slot = 0  # which of `columns` is being computed
        self.output_indices = {
            read.attrs["index"]: index for index, read in enumerate(kernel.context.computation.get_outputs())
        }
        self.registers: dict[int, list[Variable]] = {}

    def _iterate_indices(self, value: Instruction, is_uniform: bool = False) -> Iterator[MaskedIndex]:
        """Yields the indices of the elements of `value` that this thread holds."""
        width = get_element_count(value) // self.partition.tile_count
        if is_uniform:
            yield from ((AffineExpr(linear_index), ALL_TRUE_MASK) for linear_index in range(get_element_count(value)))
        elif width > 1 and self.columns:
            for slot, (column, mask) in enumerate(self.columns):
                self.column_slot = slot
                yield self.part_index * width + column, mask
        else:
            yield from ((self.part_index * width + column, self.mask) for column in range(width))

    def _emit_elements(self, value: Instruction, is_uniform: bool = False) -> list[tuple[MaskedIndex, Value]]:
        return [
            (masked_index, self.elemental.emit_at(value, *masked_index))
            for masked_index in self._iterate_indices(value, is_uniform)
        ]

    def emit_body(self) -> None:
        partition = self.partition
        for index in (*partition.uniform, *partition.carried):
            elements = self._emit_elements(self.initial[index], index in partition.uniform)
            self.registers[index] = [
                self.builder.create_variable(value, linear_index.vector_width) for (linear_index, _), value in elements
            ]
        trip_count = self.loop.attrs["trip_count"]
        if trip_count is None:
            with self._emit_polling_loop() as label:
                self._bind_state([partition.condition])
                (((_, mask), predicate),) = self._emit_elements(
                    partition.condition, partition.condition not in partition.varying
                )
                self.builder.emit_break_unless((and_conditions(predicate, mask.condition) or predicate).any(), label)
                self._emit_iteration()
        else:
            # Unrolling lets a GPU issue the loads of several iterations together.
            max_unroll_factor = (
                min(8, _MAX_UNROLLED_OPERATIONS // max(partition.flops_per_iteration, 1)) if self.kernel.on_gpu else 1
            )
            unroll_factor = max(
                (count for count in range(1, max_unroll_factor + 1) if trip_count % count == 0), default=1
            )
            with self._emit_polling_loop(trip_count // unroll_factor):
                for _ in range(unroll_factor):
                    self._emit_iteration()
        for index, registers in self.registers.items():
            masked_indices = self._iterate_indices(self.initial[index], index in partition.uniform)
            for masked_index, register in zip(masked_indices, registers, strict=True):
                self._store_output(
                    index,
                    ZERO,
                    masked_index,
                    register.load(),
                    self.initial[index].shape.size,
                    index in partition.uniform,
                )

    @contextmanager
    def _emit_polling_loop(self, iteration_count: int | None = None) -> Iterator[str]:
        builder, poll_interval = (
            self.builder,
            1 << (OPERATIONS_BETWEEN_POLLS // max(self.partition.flops_per_iteration, 16)).bit_length(),
        )
        iteration = builder.create_variable(builder.constant("i64", 0))
        # Even with zero iterations, every loop-invariant address is in bounds, so loads may be hoisted.
        with builder.emit_loop(runs_at_least_once=True) as label:
            # At most this many iterations run after cancellation.
            builder.scope.trip_count = min(iteration_count or poll_interval, poll_interval)
            if iteration_count is not None:
                builder.emit_break_unless(builder.emit_compare("ult", iteration.load(), iteration_count), label)
            yield label
            iteration.store(iteration.load() + 1)
            if iteration_count is None or iteration_count > poll_interval:
                with builder.emit_if((iteration.load() & poll_interval - 1).equals(0)):
                    cancelled = self.kernel.emit_cancel_check()
                    if self.kernel.on_gpu and self.columns:  # the exit must be warp-uniform
                        cancelled = self.kernel.emit_warp_shuffle(cancelled, "idx", 0)
                    builder.emit_break_unless(~cancelled, label)

    def _emit_iteration(self) -> None:
        partition, elemental = self.partition, self.elemental
        updates = {index: self.results[index].operands for index in partition.stacked}
        self._bind_state(
            [
                *(self.results[index] for index in self.registers),
                *(operand for update in updates.values() for operand in update[1:]),
            ]
        )
        for index, (base, update, *starts) in updates.items():
            slice_offset = linearize_index(
                elemental.emit_slice_start(starts, base.shape.dims, update.shape.dims), base.shape.dims
            )
            is_uniform = update not in partition.varying and (
                partition.tile_count == 1 or update.shape.size % partition.tile_count > 0
            )
            for masked_index, value in self._emit_elements(update, is_uniform):
                self._store_output(index, slice_offset, masked_index, value, update.shape.size, is_uniform)
        next_state = {
            index: self._emit_elements(self.results[index], index in partition.uniform) for index in self.registers
        }
        for index, elements in next_state.items():
            for register, (_, value) in zip(self.registers[index], elements, strict=True):
                register.store(value)

    def _store_output(
        self, index: int, slice_offset: AffineExpr, masked_index: MaskedIndex, value: Value, size: int, is_uniform: bool
    ) -> None:
        """Of the threads that hold the same element, the first stores it."""
        linear_index, mask = masked_index
        if is_uniform:
            mask &= self.kernel.emit_bounds_check(self.kernel.block_id + self.kernel.thread_id, 1)[1].uniform
        elif self.columns and size == self.partition.tile_count:
            mask &= self.kernel.emit_bounds_check(self.kernel.thread_id % WARP_SIZE, 1)[1].uniform
        self.kernel.get_output(self.output_indices[index]).store(slice_offset + linear_index, value, mask)

    def _bind_state(self, roots: list[Instruction]) -> None:
        """Binds the state registers, and the reductions over them that `roots` need, in the elemental emitter."""
        self.elemental.clear_cache()
        current = {index: [register.load() for register in registers] for index, registers in self.registers.items()}
        for read, index in self.reads.items():
            self.elemental.bind(read, self._make_state_generator(index, current.get(index)))
        for reduce in get_post_order(roots) if self.columns else ():
            if reduce.opcode == "reduce" and reduce in self.partition.varying:
                accumulator = ReductionAccumulator(self.elemental, reduce, self.columns[0][0].vector_width)
                for masked_index in self._iterate_indices(reduce.operands[0]):
                    accumulator.accumulate_at(*masked_index)
                self.thread_group.combine_partials([accumulator])

    def _make_state_generator(self, index: int, values: list[Value] | None) -> Callable[[AffineExpr], Value]:
        def read_state(linear_index: AffineExpr) -> Value:
            if values is None:
                return self.elemental.emit_at(self.initial[index], linear_index)
            if self.columns and index in self.partition.carried:
                return values[self.column_slot if len(values) > 1 else 0]
            return select_register(values, linear_index)

        return read_state
