"""Host sort. A task sorts whole rows: by radix sort if the comparator has a key, else by merge sort."""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.emitters.sorting.sort_keys import SortDescription, SortRow
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_ramp, make_symbol
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import IrArray
from thunkd_server.compiler.codegen.vectorization import ceil_div, emit_vector_loop, get_host_vector_width

_MIN_RADIX_SORT_LENGTH = 96
_ELEMENTS_PER_TASK = 2048
_MAX_LOCAL_BYTES = 8 << 20


def plan_host_sort(context: FusionEmitterContext, sort: SortDescription) -> FusionEmissionPlan:
    length, vector_width = sort.length, get_host_vector_width(context.target, sort.length)
    uses_selection = sort.key_bits <= 32 and 16 * sort.output_length <= length
    capacity = 2 * sort.output_length + 2 * vector_width if uses_selection else length
    row_bytes = 2 * capacity * sort.dtype.itemsize
    rows_per_task = max(1, _ELEMENTS_PER_TASK // length)

    def emit_task(kernel: KernelBuilder) -> None:
        first = kernel.block_id * rows_per_task
        with kernel.emit_range_loop(sort.row_count, first, first + rows_per_task) as row_index:
            row = SortRow(kernel, sort, row_index)
            if row_bytes <= _MAX_LOCAL_BYTES:
                sorter = _HostRowSorter(row, kernel.allocate_shared_memory(sort.dtype, 2 * capacity), ZERO, capacity)
            else:
                sorter = _HostRowSorter(
                    row,
                    kernel.get_workspace(0, sort.dtype, 2 * capacity * sort.row_count),
                    row_index * (2 * capacity),
                    capacity,
                )
            half = sorter.select_top_k(vector_width) if uses_selection else sorter.sort_row(vector_width)
            with kernel.emit_range_loop(sort.output_length) as rank:
                row.store_result(rank, sorter.load_item(half, rank))

    workspace_sizes = [row_bytes * sort.row_count] if row_bytes > _MAX_LOCAL_BYTES else []
    return FusionEmissionPlan([KernelSpec(ceil_div(sort.row_count, rows_per_task), 1, emit_task)], workspace_sizes)


class _HostRowSorter:
    """Sorts in a double buffer. Each sorting method returns the index of the half that holds the sorted items."""

    def __init__(self, row: SortRow, buffer: IrArray, start: AffineExpr, capacity: int) -> None:
        self.row, self.kernel, self.builder, self.description = row, row.kernel, row.builder, row.description
        self.buffer, self.start, self.capacity = buffer, start, capacity

    def _get_buffer_index(self, half: AffineExpr, index: AffineExpr | Value) -> AffineExpr:
        return (
            self.start
            + half * self.capacity
            + (index if isinstance(index, AffineExpr) else make_symbol(index, self.capacity))
        )

    def load_item(self, half: AffineExpr, index: AffineExpr | Value) -> Value:
        return self.buffer.load(self._get_buffer_index(half, index))

    def store_item(self, half: AffineExpr, index: AffineExpr | Value, item: Value) -> None:
        self.buffer.store(self._get_buffer_index(half, index), item)

    def sort_row(self, vector_width: int) -> AffineExpr:
        length = self.description.length
        for column, mask in emit_vector_loop(
            self.kernel, length, vector_width if self.description.key_bits <= 32 else 1
        ):
            self.buffer.store(self._get_buffer_index(ZERO, column), self.row.emit_item(column, mask), mask)
        if self.description.key and length >= _MIN_RADIX_SORT_LENGTH:
            return self._emit_radix_sort()
        return self._emit_merge_sort(self.builder.constant("i64", length))

    def _emit_radix_sort(self) -> AffineExpr:
        kernel, builder, digit_count = self.kernel, self.builder, self.description.key_bits // 8
        counts = kernel.allocate_shared_memory(DType.S32, 256 * digit_count)
        with kernel.emit_range_loop(16 * digit_count) as step:
            counts.store(step * 16 + make_ramp(16), builder.constant("i32", 0))

        def increment_bucket(item: Value, digit: int) -> Value:
            bucket = self.row.extract_digit(item, digit) + 256 * digit
            count = counts.load(bucket)
            counts.store(bucket, count + 1)
            return count

        with kernel.emit_range_loop(self.capacity) as index:
            item = self.load_item(ZERO, index)
            for digit in range(digit_count):
                increment_bucket(item, digit)
        totals = [builder.create_variable(builder.constant("i32", 0)) for _ in range(digit_count)]
        with kernel.emit_range_loop(256) as bucket:
            for digit, total in enumerate(totals):
                count = counts.load(bucket + 256 * digit)
                counts.store(bucket + 256 * digit, total.load())
                total.store(total.load() + count)
        for digit in range(digit_count):
            with kernel.emit_range_loop(self.capacity) as index:
                item = self.load_item(AffineExpr(digit % 2), index)
                self.store_item(AffineExpr(1 - digit % 2), increment_bucket(item, digit), item)
        return AffineExpr(digit_count % 2)

    def _emit_merge_sort(self, count: Value) -> AffineExpr:
        """Sorts the first `count` items of half 0. Any comparator, however inconsistent, leaves a permutation."""
        builder, zero = self.builder, self.builder.constant("i64", 0)
        width_variable, half_variable = builder.create_variable(zero + 1), builder.create_variable(zero)
        with builder.emit_loop() as pass_loop:
            width, half = width_variable.load(), half_variable.load()
            builder.emit_break_unless(width < count, pass_loop)
            source, destination = make_symbol(half, 2), make_symbol(half ^ 1, 2)
            with builder.emit_for(zero, count, width * 2) as start:
                middle, end = (builder.emit_intrinsic("smin", start + width * run_count, count) for run_count in (1, 2))
                left_cursor, right_cursor = builder.create_variable(start), builder.create_variable(middle)
                with builder.emit_for(start, end) as index:
                    left, right = left_cursor.load(), right_cursor.load()
                    first, second = (
                        self.load_item(source, builder.emit_intrinsic("smin", cursor, end - 1))
                        for cursor in (left, right)
                    )
                    takes_left = (left < middle) & ((right >= end) | self.row.is_before(first, second))
                    self.store_item(destination, index, takes_left.select(first, second))
                    left_cursor.store(left + takes_left.cast("zext", "i64"))
                    right_cursor.store(right + (~takes_left).cast("zext", "i64"))
                    builder.scope.trip_count = self.capacity  # summed over the sorted runs of one merge pass
                    self.kernel.emit_cancel_poll(index, zero, 1)
            width_variable.store(width * 2)
            half_variable.store(half ^ 1)
        return make_symbol(half_variable.load(), 2)

    def select_top_k(self, vector_width: int) -> AffineExpr:
        """Buffers the items that precede the current k-th item, and sorts and truncates the buffer when it is full."""
        kernel, builder, k, length = self.kernel, self.builder, self.description.output_length, self.description.length
        count, threshold = (
            builder.create_variable(builder.constant("i64", 0)),
            builder.create_variable(builder.constant("i64", -1)),
        )
        for column, mask in emit_vector_loop(kernel, length, vector_width):
            items = self.row.emit_item(column, mask)
            is_candidate = (mask & builder.emit_compare("ult", items, threshold.load())).condition
            assert is_candidate
            with builder.emit_if(is_candidate.any()):
                end = self.buffer.emit_address(self._get_buffer_index(ZERO, count.load()), is_write=True)
                builder.emit_line(f"call void @llvm.masked.compressstore({items}, {end}, {is_candidate})")
                count.store(
                    count.load()
                    + builder.emit_intrinsic("ctpop", is_candidate.bitcast(f"i{vector_width}")).resize(
                        "i64", signed=False
                    )
                )
                with builder.emit_if(count.load() > self.capacity - vector_width):
                    half = self._emit_merge_sort(count.load())
                    with kernel.emit_range_loop(k) as rank:
                        self.store_item(ZERO, rank, self.load_item(half, rank))
                    count.store(builder.constant("i64", k))
                    threshold.store(self.load_item(ZERO, AffineExpr(k - 1)))
        return self._emit_merge_sort(count.load())
