"""Bitonic sorting networks on a GPU, for short rows, for comparators without a key, and for top-k selection.

Every compare-exchange puts the smaller item first, so rows need no padding: the first step of a merge pairs mirrored
indices, and later steps pair indices a power of two apart.
"""

from collections.abc import Callable
from functools import partial

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.emitters.sorting.sort_keys import SortDescription, SortRow
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import IrArray
from thunkd_server.compiler.codegen.vectorization import ceil_div, next_power_of_two

SORT_TILE_SIZE = 2048
MAX_SELECTION_K = 512


def _emit_compare_exchange(
    row: SortRow, items: IrArray, start: AffineExpr, count: Value, pair: Value, distance: Value, mirrored: Value
) -> None:
    """Compares and exchanges pair `pair` of a step, among the `count` items from `start` on."""
    low_bits = pair & distance - 1
    low = (pair - low_bits) * 2 + low_bits
    high = low ^ mirrored.select(distance * 2 - 1, distance)
    with row.builder.emit_if(row.builder.emit_compare("ult", high, count)):
        indices = [
            start + make_symbol(index, min(items.size, next_power_of_two(row.description.length)))
            for index in (low, high)
        ]
        first, second = map(items.load, indices)
        with row.builder.emit_if(row.is_before(second, first)):
            items.store(indices[0], second)
            items.store(indices[1], first)


def _sort_tile(
    row: SortRow, tile: IrArray, start: AffineExpr, count: Value, size: int, group_size: int, only_merge: bool = False
) -> None:
    """Sorts `count` of `size` items in shared memory with `group_size` threads, or finishes a cross-tile merge."""
    kernel, builder = row.kernel, row.builder
    kernel.emit_barrier()
    with (
        builder.emit_for(
            builder.constant("i32", size.bit_length() - 2 if only_merge else 0), size.bit_length() - 1
        ) as stage,
        builder.emit_for(builder.constant("i32", 0), stage + 1) as step,
    ):
        distance = builder.emit_binary("shl", 1, stage - step)
        mirrored = step.equals(-1 if only_merge else 0)
        with builder.emit_for((kernel.thread_id % group_size).emit(builder), size // 2, group_size) as pair:
            _emit_compare_exchange(row, tile, start, count, pair, distance, mirrored)
        kernel.emit_barrier()


def plan_bitonic_sort(context: FusionEmitterContext, sort: SortDescription) -> FusionEmissionPlan:
    length, item_count = sort.length, sort.row_count * sort.length
    size = min(SORT_TILE_SIZE, next_power_of_two(length))
    group_size = max(1, min(context.block_size, size // 2))
    tile_count, group_count = ceil_div(length, size), context.block_size // group_size

    def emit_tile_sort(kernel: KernelBuilder, is_first: bool, is_last: bool) -> None:
        builder, tile = kernel.builder, kernel.allocate_shared_memory(sort.dtype, group_count * size)
        group_index, thread_index = divmod(kernel.thread_id, group_size)
        index, in_bounds = kernel.emit_bounds_check(
            kernel.block_id * group_count + group_index, sort.row_count * tile_count
        )
        row, offset, start = SortRow(kernel, sort, index // tile_count), index % tile_count * size, group_index * size
        count = builder.emit_intrinsic("smin", length - offset.emit(builder, "i32"), size)
        count = in_bounds.uniform.select(count, 0) if in_bounds.uniform else count

        def for_each_item(visit: Callable[[AffineExpr, AffineExpr], None]) -> None:
            with builder.emit_for(thread_index.emit(builder), count, group_size) as item_index:
                visit(
                    start + make_symbol(item_index, size), make_symbol(offset.emit(builder, "i32") + item_index, length)
                )

        def load_item(slot: AffineExpr, column: AffineExpr) -> None:
            tile.store(
                slot,
                row.emit_item(column)
                if is_first
                else kernel.get_workspace(0, sort.dtype, item_count).load(row.row_index * length + column),
            )

        def store_item(slot: AffineExpr, column: AffineExpr) -> None:
            if is_last:
                row.store_result(column, tile.load(slot))
            else:
                kernel.get_workspace(0, sort.dtype, item_count).store(row.row_index * length + column, tile.load(slot))

        for_each_item(load_item)
        _sort_tile(row, tile, start, count, size, group_size, only_merge=not is_first)
        for_each_item(store_item)

    blocks_per_row = next_power_of_two(length) // 2 // context.block_size

    def emit_global_merge(kernel: KernelBuilder, distance: int, mirrored: bool) -> None:
        index, block = divmod(kernel.block_id, blocks_per_row)
        constant, pair = (
            kernel.builder.constant,
            (block * context.block_size + kernel.thread_id).emit(kernel.builder, "i32"),
        )
        row, items = SortRow(kernel, sort, index), kernel.get_workspace(0, sort.dtype, item_count)
        _emit_compare_exchange(
            row,
            items,
            index * length,
            constant("i32", length),
            pair,
            constant("i32", distance),
            constant("i1", mirrored),
        )

    def plan_tile_kernel(is_first: bool, is_last: bool) -> KernelSpec:
        return KernelSpec(
            ceil_div(sort.row_count * tile_count, group_count),
            context.block_size,
            partial(emit_tile_sort, is_first=is_first, is_last=is_last),
        )

    steps, run_length = [plan_tile_kernel(True, tile_count == 1)], size
    while run_length < length:
        for distance in (run_length >> shift for shift in range((run_length // size).bit_length())):
            body = partial(emit_global_merge, distance=distance, mirrored=distance == run_length)
            steps.append(KernelSpec(sort.row_count * blocks_per_row, context.block_size, body))
        run_length *= 2
        steps.append(plan_tile_kernel(False, run_length >= length))
    if tile_count == 1:
        return FusionEmissionPlan(steps, variant="sort/tile")
    return FusionEmissionPlan(steps, [item_count * sort.dtype.itemsize], variant="sort/bitonic")


def plan_top_k_selection(context: FusionEmitterContext, sort: SortDescription) -> FusionEmissionPlan:
    """A block reads its row once, buffers the items that precede the current k-th item, and sorts when the buffer
    fills.
    """
    batch_size = 2 * context.block_size
    size = 2 * batch_size
    batch_count = ceil_div(sort.length, batch_size)

    def emit_thread(kernel: KernelBuilder) -> None:
        builder, row = kernel.builder, SortRow(kernel, sort, kernel.block_id)
        tile, counter = kernel.allocate_shared_memory(sort.dtype, size), kernel.allocate_shared_memory(DType.S32, 1)
        first_thread = kernel.emit_bounds_check(kernel.thread_id, 1)[1]
        threshold = builder.create_variable(builder.constant(f"i{sort.dtype.bits}", -1))
        counter.store(ZERO, builder.constant("i32", 0), first_thread)
        kernel.emit_barrier()
        with kernel.emit_range_loop(batch_count) as batch_index:
            masked_indices = [
                kernel.emit_bounds_check(batch_index * batch_size + kernel.thread_id + extra, sort.length)
                for extra in (0, context.block_size)
            ]
            for item, mask in [(row.emit_item(*masked_index), masked_index[1]) for masked_index in masked_indices]:
                with builder.emit_if((mask & builder.emit_compare("ult", item, threshold.load())).uniform):
                    tile.store(make_symbol(kernel.emit_atomic_increment(counter, ZERO), size), item)
            kernel.emit_barrier()
            count = counter.load(ZERO)
            kernel.emit_barrier()
            with builder.emit_if((count > size - batch_size) | batch_index.emit(builder).equals(batch_count - 1)):
                _sort_tile(row, tile, ZERO, count, size, context.block_size)
                threshold.store(tile.load(AffineExpr(sort.output_length - 1)))
                counter.store(ZERO, builder.constant("i32", sort.output_length), first_thread)
                kernel.emit_barrier()
        with kernel.emit_range_loop(sort.output_length, kernel.thread_id, step=context.block_size) as rank:
            row.store_result(rank, tile.load(rank))

    return FusionEmissionPlan([KernelSpec(sort.row_count, context.block_size, emit_thread)], variant="topk/select")
