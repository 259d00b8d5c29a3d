"""LSD radix sort on a GPU, eight bits per pass. Each warp scatters its segment of a row in order, so the sort is
stable.

With many rows, one block sorts a row in a single launch. With few, blocks share a row: they store their histograms in
one launch and scatter their items in the next.
"""

from collections.abc import Callable, Iterator
from functools import partial

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.emitters.sorting.sort_keys import SortDescription, SortRow
from thunkd_server.compiler.codegen.index import AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import IrArray, Mask
from thunkd_server.compiler.codegen.vectorization import ceil_div

_BUCKET_COUNT = 256
_BLOCK_SIZE = 1024
_WARP_COUNT = _BLOCK_SIZE // WARP_SIZE
_WARP_BARRIER = "call void @llvm.nvvm.bar.warp.sync(i32 -1)"
_MIN_ITEMS_PER_BLOCK = 8192  # when blocks share a row


class _RadixSortBlock:
    def __init__(self, kernel: KernelBuilder, sort: SortDescription, blocks_per_row: int) -> None:
        self.kernel, self.builder, self.description, self.blocks_per_row = kernel, kernel.builder, sort, blocks_per_row
        row_index, self.block_in_row = divmod(kernel.block_id, blocks_per_row)
        self.row = SortRow(kernel, sort, row_index)
        self.warp, self.lane_id = divmod(kernel.thread_id, WARP_SIZE)
        self.slots = kernel.allocate_shared_memory(
            DType.S32, _WARP_COUNT * _BUCKET_COUNT
        )  # by warp and bucket: count, then offset
        self.totals = kernel.allocate_shared_memory(DType.S32, _BUCKET_COUNT // WARP_SIZE)
        self.bucket, self.has_bucket = kernel.emit_bounds_check(kernel.thread_id, _BUCKET_COUNT)

    def _get_item_buffer(self, digit: int) -> IrArray:
        return self.kernel.get_workspace(
            digit % 2, self.description.dtype, self.description.row_count * self.description.length
        )

    def _locate_histogram(self, block_in_row: AffineExpr) -> tuple[IrArray, AffineExpr]:
        counts = self.kernel.get_workspace(
            2, DType.S32, self.description.row_count * self.blocks_per_row * _BUCKET_COUNT
        )
        return counts, (self.row.row_index * self.blocks_per_row + block_in_row) * _BUCKET_COUNT + self.bucket

    def _iterate_items(self, digit: int) -> Iterator[tuple[Value, AffineExpr, Mask]]:
        """Yields the warp's segment, 32 items at a time, each with its histogram slot and mask."""
        length = self.description.length
        step_count = ceil_div(length, self.blocks_per_row * _BLOCK_SIZE)
        with self.kernel.emit_range_loop(step_count) as step:
            column, mask = self.kernel.emit_bounds_check(
                ((self.block_in_row * _WARP_COUNT + self.warp) * step_count + step) * WARP_SIZE + self.lane_id, length
            )
            item = (
                self._get_item_buffer(digit - 1).load(self.row.row_index * length + column, mask)
                if digit
                else self.row.emit_item(column, mask)
            )
            yield item, self.warp * _BUCKET_COUNT + self.row.extract_digit(item, digit), mask

    def emit_histogram(self, digit: int) -> Value:
        """Leaves in each slot the bucket's count over earlier warps; returns the total of this thread's bucket."""
        kernel, builder = self.kernel, self.builder
        for start in range(0, _WARP_COUNT * _BUCKET_COUNT, _BLOCK_SIZE):
            self.slots.store(kernel.thread_id + start, builder.constant("i32", 0))
        kernel.emit_barrier()
        for _, slot, mask in self._iterate_items(digit):
            with builder.emit_if(mask.uniform):
                kernel.emit_atomic_increment(self.slots, slot)
        kernel.emit_barrier()
        total = builder.create_variable(builder.constant("i32", 0))
        with builder.emit_if(self.has_bucket.uniform), kernel.emit_range_loop(_WARP_COUNT) as warp:
            count = self.slots.load(warp * _BUCKET_COUNT + self.bucket)
            self.slots.store(warp * _BUCKET_COUNT + self.bucket, total.load())
            total.store(total.load() + count)
        return total.load()

    def store_histogram(self, digit: int) -> None:
        counts, linear_index = self._locate_histogram(self.block_in_row)
        counts.store(linear_index, self.emit_histogram(digit), self.has_bucket)

    def _emit_bucket_offsets(self, total: Value) -> None:
        kernel, builder = self.kernel, self.builder
        preceding_count = builder.create_variable(builder.constant("i32", 0))
        if self.blocks_per_row > 1:
            totals = builder.create_variable(preceding_count.load())
            with builder.emit_if(self.has_bucket.uniform), kernel.emit_range_loop(self.blocks_per_row) as block_in_row:
                counts, linear_index = self._locate_histogram(block_in_row)
                count = counts.load(linear_index)
                totals.store(totals.load() + count)
                preceding_count.store(
                    preceding_count.load()
                    + (block_in_row.emit(builder) < self.block_in_row.emit(builder)).select(count, 0)
                )
            total = totals.load()
        prefix_sum, lane_id = total, self.lane_id.emit(builder)
        for distance in (1, 2, 4, 8, 16):
            prefix_sum += (lane_id >= distance).select(kernel.emit_warp_shuffle(prefix_sum, "up", distance), 0)
        self.totals.store(self.bucket // WARP_SIZE, prefix_sum, self.has_bucket & lane_id.equals(WARP_SIZE - 1))
        kernel.emit_barrier()
        with builder.emit_if(self.has_bucket.uniform):
            first = prefix_sum - total + preceding_count.load()
            for other_warp in range(_BUCKET_COUNT // WARP_SIZE - 1):
                first += (self.warp.emit(builder) > other_warp).select(self.totals.load(AffineExpr(other_warp)), 0)
            with kernel.emit_range_loop(_WARP_COUNT) as warp:
                slot = warp * _BUCKET_COUNT + self.bucket
                self.slots.store(slot, self.slots.load(slot) + first)
        kernel.emit_barrier()

    def scatter_items(self, digit: int) -> None:
        builder, length = self.builder, self.description.length
        self._emit_bucket_offsets(self.emit_histogram(digit))
        lower_lanes = builder.emit_binary("shl", 1, self.lane_id.emit(builder)) - 1
        for item, slot, mask in self._iterate_items(digit):
            match_value = mask.uniform.select(slot.emit(builder), -1) if mask.uniform else slot.emit(builder)
            peers = builder.emit_with_side_effect(
                f"call i32 @llvm.nvvm.match.any.sync.i32(i32 -1, {match_value})", "i32"
            )
            first, peer_rank = self.slots.load(slot, mask), builder.emit_intrinsic("ctpop", peers & lower_lanes)
            builder.emit_line(_WARP_BARRIER)
            self.slots.store(slot, first + builder.emit_intrinsic("ctpop", peers), mask & peer_rank.equals(0))
            builder.emit_line(_WARP_BARRIER)
            rank = make_symbol(first + peer_rank, length)
            with builder.emit_if(mask.uniform):
                if digit == self.description.key_bits // 8 - 1:
                    self.row.store_result(rank, item)
                else:
                    self._get_item_buffer(digit).store(self.row.row_index * length + rank, item)
        self.kernel.emit_barrier()


def plan_radix_sort(context: FusionEmitterContext, sort: SortDescription) -> FusionEmissionPlan:
    digits = range(sort.key_bits // 8)
    blocks_per_row = min(sort.length // _MIN_ITEMS_PER_BLOCK, context.target.gpu.sm_count // sort.row_count)
    item_bytes = sort.row_count * sort.length * sort.dtype.itemsize
    workspace_sizes = [item_bytes * (len(digits) > 1), item_bytes * (len(digits) > 2)]
    if blocks_per_row < 4:

        def sort_row(kernel: KernelBuilder) -> None:
            block = _RadixSortBlock(kernel, sort, 1)
            for digit in digits:
                block.scatter_items(digit)

        return FusionEmissionPlan(
            [KernelSpec(sort.row_count, _BLOCK_SIZE, sort_row)], workspace_sizes, variant="sort/radix"
        )

    def emit_pass(kernel: KernelBuilder, action: Callable[[_RadixSortBlock, int], None], digit: int) -> None:
        action(_RadixSortBlock(kernel, sort, blocks_per_row), digit)

    bodies = [
        partial(emit_pass, action=action, digit=digit)
        for digit in digits
        for action in (_RadixSortBlock.store_histogram, _RadixSortBlock.scatter_items)
    ]
    specs = [KernelSpec(sort.row_count * blocks_per_row, _BLOCK_SIZE, body) for body in bodies]
    return FusionEmissionPlan(
        specs, [*workspace_sizes, 4 * sort.row_count * blocks_per_row * _BUCKET_COUNT], variant="sort/shared-radix"
    )
