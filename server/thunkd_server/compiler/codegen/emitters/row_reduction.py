"""Row reductions, fused with their producers and consumers: softmax and layer norm are one kernel.

A thread group owns a row. It makes one pass over the row for each level of reductions and one for the outputs. A short
row stays in registers between passes; on the host, expensive values are cached in thread-local memory.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.loop import MaskedIndex, store_outputs
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray, Mask
from thunkd_server.compiler.codegen.reduction_accumulator import ReductionAccumulator
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    emit_vector_loop,
    estimate_element_cost,
    get_elements_per_task,
    get_gpu_vector_width,
    get_host_vector_width,
    get_inner_extent,
    get_interleave_count,
    get_native_vector_width,
    get_vector_index,
    next_power_of_two,
)
from thunkd_server.compiler.fusion.configs import UnrollConfig
from thunkd_server.compiler.fusion.cost_model import estimate_flops_per_element
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.indexing_analysis import (
    IDENTITY_INDEXING_OPCODES,
    find_identity_indexed,
    get_element_count,
)
from thunkd_server.compiler.fusion.reduction_splitter import get_reduced_length, get_reduction_kind
from thunkd_server.hlo.ir import Instruction

_MAX_REGISTER_ELEMENTS = 32  # of one array in one thread
_MAX_UNROLLED_OPERATIONS = 2048
_MAX_CACHED_BYTES = 512 << 10
_MIN_CACHED_OPERATIONS = 12


@dataclass
class ThreadGroup:
    """The threads that share a row."""

    kernel: KernelBuilder
    instructions: Sequence[Instruction]
    row_count: int
    thread_count: int
    always_unrolled: bool = False

    def get_vector_width(self, width: int) -> int:
        if self.kernel.on_gpu:
            return (
                get_gpu_vector_width(self.instructions, self.row_count * width, width)
                if width > self.thread_count
                else 1
            )
        target, inner = self.kernel.context.target, self._get_inner_extent(width)
        # Two registers hide the latency of adding to the running total.
        register_count = (
            max(2, get_interleave_count(target, self.instructions, inner))
            if inner >= 8 * get_native_vector_width(target)
            else 1
        )
        return get_host_vector_width(target, inner, self.kernel.context.get_vector_count(register_count))

    def _get_inner_extent(self, width: int) -> int:
        return get_inner_extent(self.instructions, self.row_count * width, width)

    def iterate_columns(self, width: int) -> Iterator[MaskedIndex]:
        """Yields the column indices of range(`width`) that this thread handles, each with its mask."""
        kernel, vector_width = self.kernel, self.get_vector_width(width)
        if kernel.on_gpu:
            yield from self._iterate_gpu_columns(width, vector_width)
        elif self.always_unrolled:
            yield from (
                get_vector_index(kernel, AffineExpr(step), vector_width, width)
                for step in range(ceil_div(width, vector_width))
            )
        else:
            inner = self._get_inner_extent(width)
            with kernel.emit_range_loop(width // inner) as outer:
                yield from (
                    (outer * inner + column, mask) for column, mask in emit_vector_loop(kernel, inner, vector_width)
                )

    def _iterate_gpu_columns(self, width: int, vector_width: int) -> Iterator[MaskedIndex]:
        kernel, total_vectors = self.kernel, width // vector_width
        thread_index, full_iterations = kernel.thread_id % self.thread_count, total_vectors // self.thread_count
        element_count = ceil_div(total_vectors, self.thread_count) * vector_width
        fits_registers = (
            element_count <= _MAX_REGISTER_ELEMENTS
            and element_count * estimate_element_cost(self.instructions) <= _MAX_UNROLLED_OPERATIONS
        )
        loop_iterations = 0 if fits_registers or self.always_unrolled else full_iterations
        if loop_iterations:
            with kernel.emit_range_loop(loop_iterations) as step:
                yield (step * self.thread_count + thread_index) * vector_width + make_ramp(vector_width), ALL_TRUE_MASK
        for iteration in range(loop_iterations, ceil_div(total_vectors, self.thread_count)):
            vector, mask = kernel.emit_bounds_check(thread_index + iteration * self.thread_count, total_vectors)
            yield vector * vector_width + make_ramp(vector_width), mask

    def combine_partials(self, accumulators: Sequence[ReductionAccumulator]) -> None:
        """Combines the group's partial results, and binds them in every thread."""
        kernel, warp_count = self.kernel, self.thread_count // WARP_SIZE
        warp, lane_id = divmod(kernel.thread_id, WARP_SIZE)
        for accumulator in accumulators:
            accumulator.load_partials()
            accumulator.reduce_vector()
            accumulator.reduce_warp(1, self.thread_count)
            if warp_count > 1:
                accumulator.store_to_shared(warp, warp.high + 1, kernel.emit_bounds_check(lane_id, 1)[1])
        if warp_count > 1:
            kernel.emit_barrier()
        for accumulator in accumulators:
            if warp_count > 1:
                accumulator.reduce_from_shared(
                    [warp // warp_count * warp_count + other_warp for other_warp in range(warp_count)]
                )
            accumulator.bind_result()


def group_reductions_by_level(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    """The row reductions, grouped so that each needs only those of earlier groups."""
    levels: list[list[Instruction]] = []
    depth: dict[Instruction, int] = {}
    for instruction in instructions:
        depth[instruction] = max((depth.get(operand, 0) for operand in instruction.operands), default=0)
        if get_reduction_kind(instruction) == FusionKind.ROW_REDUCTION:
            if depth[instruction] == len(levels):
                levels.append([])
            levels[depth[instruction]].append(instruction)
            depth[instruction] += 1
    return levels


def plan_row_reduction(context: FusionEmitterContext) -> FusionEmissionPlan:
    levels = group_reductions_by_level(context.instructions)
    row_count = get_element_count(levels[0][0])
    width = max(get_reduced_length(reduce) for level in levels for reduce in level)
    if context.on_gpu:
        total_vectors = width // get_gpu_vector_width(context.instructions, row_count * width, width)
        saturates_gpu = row_count * total_vectors >= 1024 * context.target.gpu.sm_count
        vector_count = context.get_vector_count(4 if saturates_gpu else 1)
        thread_count = min(
            context.block_size, next_power_of_two(max(total_vectors // vector_count, min(total_vectors, 8)))
        )
        rows_per_block = context.block_size // thread_count
    else:
        thread_count, rows_per_block = 1, max(1, get_elements_per_task(context) // width)

    def emit_body(kernel: KernelBuilder) -> None:
        thread_group, first = (
            ThreadGroup(kernel, context.instructions, row_count, thread_count),
            kernel.block_id * rows_per_block,
        )
        if kernel.on_gpu:
            RowReductionEmitter(
                thread_group,
                ElementalIrEmitter(kernel),
                *kernel.emit_bounds_check(first + kernel.thread_id // thread_count, row_count),
            ).emit_row(levels)
            return
        with kernel.emit_range_loop(row_count, first, first + rows_per_block) as row_index:
            RowReductionEmitter(thread_group, ElementalIrEmitter(kernel), row_index, ALL_TRUE_MASK).emit_row(levels)

    variant = "row/block" if thread_count > WARP_SIZE else "row/warp" if context.on_gpu else ""
    configs = [UnrollConfig(count) for count in ((1, 2, 4, 8) if context.on_gpu else (1, 2, 4))]
    return FusionEmissionPlan(
        [KernelSpec(ceil_div(row_count, rows_per_block), context.block_size, emit_body)],
        variant=variant,
        configs=configs,
    )


class RowReductionEmitter:
    def __init__(
        self, thread_group: ThreadGroup, elemental: ElementalIrEmitter, row: AffineExpr, in_range: Mask
    ) -> None:
        self.thread_group, self.kernel, self.row, self.in_range = thread_group, thread_group.kernel, row, in_range
        self.elemental = elemental
        self.elemental.mask = in_range

    def iterate_indices(self, width: int) -> Iterator[MaskedIndex]:
        for column, mask in self.thread_group.iterate_columns(width):
            yield self.row * width + column, mask & self.in_range.uniform

    def emit_row(self, levels: list[list[Instruction]]) -> None:
        self.reduce_rows(levels)
        self.store_row_outputs(list(enumerate(self.kernel.context.computation.get_outputs())))

    def reduce_rows(self, levels: list[list[Instruction]]) -> None:
        outputs = self.kernel.context.computation.get_outputs()
        for index, level in enumerate(levels):
            later_roots = [
                *(array for later_level in levels[index + 1 :] for reduce in later_level for array in reduce.operands),
                *outputs,
            ]
            accumulators: list[ReductionAccumulator] = []
            for width in dict.fromkeys(map(get_reduced_length, level)):
                accumulators += self._emit_reduction_pass(
                    width, [reduce for reduce in level if get_reduced_length(reduce) == width], later_roots
                )
            self.thread_group.combine_partials(accumulators)

    def store_row_outputs(self, outputs: Sequence[tuple[int, Instruction]]) -> None:
        for size in dict.fromkeys(get_element_count(output) for _, output in outputs):
            for masked_index in self.iterate_indices(size // self.thread_group.row_count):
                store_outputs(
                    self.elemental, [entry for entry in outputs if get_element_count(entry[1]) == size], [masked_index]
                )

    def _emit_reduction_pass(
        self, width: int, reduces: list[Instruction], later_roots: list[Instruction]
    ) -> list[ReductionAccumulator]:
        vector_width = self.thread_group.get_vector_width(width)
        accumulators = [ReductionAccumulator(self.elemental, reduce, vector_width) for reduce in reduces]
        values_to_cache = [] if self.kernel.on_gpu else self._select_cached_values(reduces, later_roots, width)
        cached = {
            value: self.kernel.allocate_shared_memory(value.shape.dtype, width + vector_width)
            for value in values_to_cache
        }
        start = self.row * width
        for linear_index, mask in self.iterate_indices(width):
            for accumulator in accumulators:
                accumulator.accumulate_at(linear_index, mask)
            for value, buffer in cached.items():  # the next vector overwrites a partial vector's excess lanes
                buffer.store(linear_index - start, self.elemental.emit_at(value, linear_index, mask))
        for value, buffer in cached.items():
            self._bind_cached_value(value, buffer, start)
        return accumulators

    def _bind_cached_value(self, value: Instruction, buffer: IrArray, start: AffineExpr) -> None:
        self.elemental.bind(value, lambda linear_index: buffer.load(linear_index - start, self.elemental.mask))

    def _select_cached_values(
        self, reduces: list[Instruction], later_roots: list[Instruction], width: int
    ) -> list[Instruction]:
        """Returns the expensive values that this pass computes and `later_roots` read again at the same indices."""
        instructions = self.thread_group.instructions
        computed = {array for reduce in reduces for array in reduce.operands if array.shape.dims}
        for instruction in reversed(instructions):
            if (
                instruction in computed
                and instruction.opcode in IDENTITY_INDEXING_OPCODES
                and not self.elemental.is_bound(instruction)
            ):
                computed.update(instruction.operands)
        cost: Counter[Instruction] = Counter()  # per element, including transitive operands
        for instruction in instructions:
            if not (
                instruction.shape.is_tuple or self.elemental.is_bound(instruction) or instruction.opcode == "broadcast"
            ):
                cost[instruction] = min(
                    _MIN_CACHED_OPERATIONS,
                    estimate_flops_per_element(instruction) + sum(cost[operand] for operand in instruction.operands),
                )
        expensive = {instruction for instruction in computed if cost[instruction] == _MIN_CACHED_OPERATIONS}
        required, cached = set(later_roots), []
        body = [instruction for instruction in instructions if instruction.opcode != "tuple"]
        in_place = find_identity_indexed(
            body, self.kernel.context.computation.get_outputs(), filter(get_reduction_kind, instructions)
        )
        for instruction in reversed(instructions):
            if instruction in required and instruction in expensive and instruction in in_place:
                cached.append(instruction)
            elif instruction in required and instruction.opcode in IDENTITY_INDEXING_OPCODES:
                required.update(instruction.operands)
        return cached[: _MAX_CACHED_BYTES // (8 * width)]
