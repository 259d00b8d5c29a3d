"""Column reductions from [outer, length, columns] to [outer, columns], with side outputs of either size."""

from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.loop import store_outputs
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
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
    estimate_element_cost,
    get_elements_per_task,
    get_gpu_vector_width,
    get_host_vector_width,
    get_inner_extent,
    get_interleave_count,
    get_vector_index,
    next_power_of_two,
)
from thunkd_server.compiler.fusion.configs import ColumnReductionConfig, UnrollConfig
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.compiler.fusion.reduction_splitter import get_reduction_kind, split_reduce_operands

_SECTOR_BYTES = 32
_MAX_SHARED_BYTES = 96 << 10  # available on every supported GPU


class _ColumnReductionEmitter:
    """One vector of columns in one thread."""

    def __init__(self, kernel: KernelBuilder, outer: AffineExpr, column: AffineExpr, mask: Mask) -> None:
        self.elemental, self.outer, self.column, self.mask = ElementalIrEmitter(kernel), outer, column, mask
        reduces = list(filter(get_reduction_kind, kernel.context.instructions))
        self.input_shape = reduces[0].operands[0].shape
        self.accumulators = [ReductionAccumulator(self.elemental, reduce, column.vector_width) for reduce in reduces]
        self.outputs = list(enumerate(kernel.context.computation.get_outputs()))

    def accumulate_row(self, row: AffineExpr) -> None:
        _, length, column_count = self.input_shape.dims
        masked_index = ((self.outer * length + row) * column_count + self.column, self.mask)
        for accumulator in self.accumulators:
            accumulator.accumulate_at(*masked_index)
        store_outputs(
            self.elemental,
            [output for output in self.outputs if get_element_count(output[1]) == self.input_shape.size],
            [masked_index],
        )

    def store_results(self) -> None:
        for accumulator in self.accumulators:
            accumulator.bind_result()
        masked_index = (self.outer * self.input_shape.dims[2] + self.column, self.mask)
        store_outputs(
            self.elemental,
            [output for output in self.outputs if get_element_count(output[1]) != self.input_shape.size],
            [masked_index],
        )


def plan_column_reduction(context: FusionEmitterContext) -> FusionEmissionPlan:
    dims = next(filter(get_reduction_kind, context.instructions)).operands[0].shape.dims
    if context.on_gpu:
        return FusionEmissionPlan(
            [_plan_gpu_kernel(context, *dims)], configs=[ColumnReductionConfig(count) for count in (4, 16, 0)]
        )
    return FusionEmissionPlan([_plan_host_kernel(context, *dims)], configs=[UnrollConfig(count) for count in (2, 4, 8)])


def _plan_gpu_kernel(context: FusionEmitterContext, outer: int, length: int, column_count: int) -> KernelSpec:
    """A block has `width` threads along the columns; its remaining threads stride over the rows."""
    vector_width = get_gpu_vector_width(context.instructions, outer * length * column_count, column_count)
    reduced = [
        array
        for reduce in filter(get_reduction_kind, context.instructions)
        for array in split_reduce_operands(reduce)[0]
    ]
    if (
        context.block_size * (vector_width + 1) * sum(array.shape.dtype.itemsize for array in reduced)
        > _MAX_SHARED_BYTES
    ):
        vector_width = 1
    config = context.get_config(ColumnReductionConfig) or ColumnReductionConfig(1)
    vector_count, min_block_count = column_count // vector_width, context.target.gpu.sm_count * config.min_blocks_per_sm
    width = min(
        next_power_of_two(vector_count),
        context.block_size // vector_width,
        max(WARP_SIZE, context.block_size // next_power_of_two(length // 8)),
    )
    while (
        width * vector_width * 2 > _SECTOR_BYTES
        and outer * ceil_div(vector_count, width) < min_block_count
        and width * length > context.block_size
    ):
        width //= 2
    tile_count, row_stride = ceil_div(vector_count, width), context.block_size // width
    tile_width = width * vector_width  # the block's columns
    warps_per_column = context.block_size // max(tile_width, WARP_SIZE)  # each holds a partial result

    def emit_thread(kernel: KernelBuilder) -> None:
        (outer_index, tile), (first_row, thread_column) = (
            divmod(kernel.block_id, tile_count),
            divmod(kernel.thread_id, width),
        )
        vector, mask = kernel.emit_bounds_check(tile * width + thread_column, vector_count)
        emitter = _ColumnReductionEmitter(
            kernel, outer_index, vector * vector_width + make_ramp(vector_width), ALL_TRUE_MASK
        )
        with kernel.builder.emit_if(mask.uniform), kernel.emit_range_loop(length, first_row, step=row_stride) as row:
            emitter.accumulate_row(row)
        for accumulator in emitter.accumulators:
            accumulator.load_partials()
        if vector_width > 1:  # transposes through shared memory, so that each thread has one column
            for accumulator in emitter.accumulators:
                accumulator.store_to_shared(
                    kernel.thread_id * vector_width + make_ramp(vector_width),
                    context.block_size * vector_width,
                    ALL_TRUE_MASK,
                )
            kernel.emit_barrier()
            for accumulator in emitter.accumulators:
                accumulator.reduce_from_shared(
                    [kernel.thread_id + part * context.block_size for part in range(vector_width)]
                )
        warp_group, group_offset = divmod(kernel.thread_id, max(tile_width, WARP_SIZE))
        for accumulator in emitter.accumulators:
            accumulator.reduce_warp(tile_width, WARP_SIZE)
            tile_column, in_tile = kernel.emit_bounds_check(group_offset, tile_width)
            accumulator.store_to_shared(warp_group * tile_width + tile_column, warps_per_column * tile_width, in_tile)
        kernel.emit_barrier()
        tile_column, in_tile = kernel.emit_bounds_check(kernel.thread_id, tile_width)
        emitter.column, in_bounds = kernel.emit_bounds_check(tile * tile_width + tile_column, column_count)
        with kernel.builder.emit_if((in_tile & in_bounds.uniform).uniform):
            for accumulator in emitter.accumulators:
                accumulator.reduce_from_shared(
                    [tile_column + other_group * tile_width for other_group in range(warps_per_column)]
                )
            emitter.store_results()

    return KernelSpec(outer * tile_count, context.block_size, emit_thread)


def _plan_host_kernel(context: FusionEmitterContext, outer: int, length: int, column_count: int) -> KernelSpec:
    inner = get_inner_extent(context.instructions, outer * length * column_count, column_count)
    cost = estimate_element_cost(context.instructions)
    # A plain sum, such as a vector-matrix product, is memory-bound, and longer contiguous reads are faster.
    register_count = (
        8
        if cost <= 8 and inner % 128 == 0
        else 4
        if cost < 24
        else get_interleave_count(context.target, context.instructions, inner)
    )
    vector_width = get_host_vector_width(context.target, inner, context.get_vector_count(register_count))
    vector_count = ceil_div(inner, vector_width)
    tile_count = outer * (column_count // inner) * vector_count
    tiles_per_task = max(1, get_elements_per_task(context) // (length * vector_width))

    def emit_task(kernel: KernelBuilder) -> None:
        first = kernel.block_id * tiles_per_task
        with kernel.emit_range_loop(tile_count, first, first + tiles_per_task) as tile:
            segment_index, step = divmod(tile, vector_count)
            outer_index, segment = divmod(segment_index, column_count // inner)
            column_index, mask = get_vector_index(kernel, step, vector_width, inner)
            emitter = _ColumnReductionEmitter(kernel, outer_index, segment * inner + column_index, mask)
            with kernel.emit_range_loop(length) as row:
                emitter.accumulate_row(row)
            for accumulator in emitter.accumulators:
                accumulator.load_partials()
            emitter.store_results()

    return KernelSpec(ceil_div(tile_count, tiles_per_task), 1, emit_task)
