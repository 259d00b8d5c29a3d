"""Row reductions and the first stage of column reductions in one GPU pass, as in a normalization's gradient.

A block handles one chunk of rows. Each thread reads the same columns in every row, so it accumulates them in registers.
"""

from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.row_reduction import (
    RowReductionEmitter,
    ThreadGroup,
    group_reductions_by_level,
)
from thunkd_server.compiler.codegen.index import make_ramp
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK
from thunkd_server.compiler.codegen.reduction_accumulator import ReductionAccumulator
from thunkd_server.compiler.codegen.vectorization import ceil_div, next_power_of_two
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.reduction_splitter import get_reduction_kind

_BLOCK_SIZE = 512
_ELEMENTS_PER_THREAD = 8


def plan_row_column_reduction(context: FusionEmitterContext) -> FusionEmissionPlan:
    reduces = [
        instruction
        for instruction in context.instructions
        if get_reduction_kind(instruction) == FusionKind.COLUMN_REDUCTION
    ]
    chunk_count, length, width = reduces[0].operands[0].shape.dims
    thread_count = min(_BLOCK_SIZE, max(WARP_SIZE, next_power_of_two(width // _ELEMENTS_PER_THREAD)))
    group_count = _BLOCK_SIZE // thread_count
    outputs = list(enumerate(context.computation.get_outputs()))

    def emit_thread(kernel: KernelBuilder) -> None:
        thread_group = ThreadGroup(
            kernel, context.instructions, chunk_count * length, thread_count, always_unrolled=True
        )
        elemental, group_index, columns = (
            ElementalIrEmitter(kernel),
            kernel.thread_id // thread_count,
            list(thread_group.iterate_columns(width)),
        )
        sums = {
            reduce: [ReductionAccumulator(elemental, reduce, column.vector_width) for column, _ in columns]
            for reduce in reduces
        }
        with kernel.emit_range_loop(ceil_div(length, group_count)) as step:
            row, in_range = kernel.emit_bounds_check(step * group_count + group_index, length)
            row_emitter = RowReductionEmitter(thread_group, elemental, kernel.block_id * length + row, in_range)
            row_emitter.reduce_rows(group_reductions_by_level(context.instructions))
            for slot, masked_index in enumerate(row_emitter.iterate_indices(width)):
                for accumulators in sums.values():
                    accumulators[slot].accumulate_at(*masked_index)
            row_emitter.store_row_outputs([(index, output) for index, output in outputs if output not in sums])
            if thread_count > WARP_SIZE:
                kernel.emit_barrier()  # the next row reuses the shared memory
        elemental.mask = ALL_TRUE_MASK
        for index, reduce in outputs:
            for accumulator, (column, mask) in zip(sums.get(reduce, ()), columns, strict=False):
                _combine_thread_groups(kernel, accumulator, group_count, column.vector_width)
                is_first_group = kernel.emit_bounds_check(group_index, 1)[1].uniform
                kernel.get_output(index).store(
                    kernel.block_id * width + column, accumulator.values[0], mask & is_first_group
                )

    return FusionEmissionPlan([KernelSpec(chunk_count, _BLOCK_SIZE, emit_thread)])


def _combine_thread_groups(
    kernel: KernelBuilder, accumulator: ReductionAccumulator, group_count: int, vector_width: int
) -> None:
    accumulator.load_partials()
    if group_count > 1:
        thread_count = _BLOCK_SIZE // group_count
        accumulator.store_to_shared(
            kernel.thread_id * vector_width + make_ramp(vector_width), _BLOCK_SIZE * vector_width, ALL_TRUE_MASK
        )
        kernel.emit_barrier()
        accumulator.reduce_from_shared(
            [
                (kernel.thread_id % thread_count + group_index * thread_count) * vector_width + make_ramp(vector_width)
                for group_index in range(group_count)
            ]
        )
    accumulator.bind_result()
