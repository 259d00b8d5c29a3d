"""The host GEMM macro-kernel and its register-blocked microkernel, as in BLIS."""

from collections.abc import Callable
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.emitters.gemm.index_range import IndexRange
from thunkd_server.compiler.codegen.emitters.gemm.packing import PanelPacker, StridedMatrix
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_ramp, make_symbol
from thunkd_server.compiler.codegen.type_conversion import emit_literal
from thunkd_server.compiler.codegen.vectorization import ceil_div, get_native_vector_width, next_power_of_two
from thunkd_server.executable.target import Target

_MIN_INDEPENDENT_FMAS = 10  # independent multiply-adds that keep two units busy
_MAX_ROWS = 12  # more lines than this at one stride overflow a set of the first-level cache
_PANEL_BYTES = 64 << 10
_MAX_K_BLOCK, _K_BLOCK_ALIGNMENT = 512, 16
_MAX_UNPACKED_ROW_TILES = 4


@dataclass(frozen=True)
class RegisterTile:
    row_count: int
    vector_count: int
    vector_width: int

    @property
    def width(self) -> int:
        return self.vector_count * self.vector_width

    @staticmethod
    def choose_for_shape(target: Target, dtype: DType, m: int, n: int) -> "RegisterTile":
        register_count = 32 if "avx512f" in target.features or "neon" in target.features else 16
        vector_width = min(max(get_native_vector_width(target) * 4 // dtype.itemsize, 2), next_power_of_two(n))

        def estimate_issue_slots(row_count: int, vector_count: int) -> float:
            """For one step along k. Loads overlap the arithmetic, but are not quite free."""
            return (
                max(row_count * vector_count, row_count + vector_count, _MIN_INDEPENDENT_FMAS)
                + (row_count + 2 * vector_count) / 8
                if row_count
                else 0
            )

        def estimate_cost(tile: RegisterTile) -> float:
            full_tile_count, remainder = divmod(m, tile.row_count)
            return ceil_div(n, tile.width) * (
                full_tile_count * estimate_issue_slots(tile.row_count, tile.vector_count)
                + estimate_issue_slots(remainder, tile.vector_count)
            )

        tiles = (
            RegisterTile(row_count, vector_count, vector_width)
            for vector_count in (4, 3, 2, 1)
            for row_count in range(min(m, _MAX_ROWS), 0, -1)
            if (row_count + 1) * vector_count + 2 <= register_count
        )
        return min(tiles, key=estimate_cost)


def multiply_add(a: Value, b: Value, accumulator: Value) -> Value:
    return a.builder.emit_intrinsic("fmuladd", a, b, accumulator) if accumulator.is_float else a * b + accumulator


@dataclass(frozen=True)
class _GemmPanel:
    """The microkernel's inputs for one tile of columns and one block of k."""

    lhs: StridedMatrix
    rhs: StridedMatrix
    result: StridedMatrix
    k_range: IndexRange
    has_partial_sums: Value | None  # true after the first block of k
    prefetch_source: StridedMatrix | None  # where the next panel will come from


@dataclass(frozen=True)
class MacroKernel:
    """Computes a block of a GEMM into the row-major `result`.

    `rows` starts at a multiple of the tile's row count, in a matrix of `m` rows.
    """

    tile: RegisterTile
    m: int
    rows: IndexRange
    columns: IndexRange
    result: StridedMatrix
    accumulate: Callable[[Value, Value, Value], Value] = multiply_add

    def emit_block(
        self, k_range: IndexRange, get_lhs_block: Callable[[IndexRange], StridedMatrix], rhs: PanelPacker
    ) -> None:
        """`get_lhs_block` returns all the rows for a block of `k_range`."""
        tile, k_block_size = self.tile, self._choose_k_block_size(k_range, rhs.operand.k.minor_extent)
        is_k_blocked = k_block_size < k_range.max_length
        is_reused = self.rows.max_length > _MAX_UNPACKED_ROW_TILES * tile.row_count
        with k_range.iterate_blocks(k_block_size) as k_block:
            lhs_panel = get_lhs_block(k_block)
            has_partial_sums = (
                (k_block.start - k_range.start).emit(k_range.kernel.builder).not_equals(0) if is_k_blocked else None
            )
            with self.columns.iterate_blocks(tile.width) as columns:
                rhs_panel = rhs.pack_rhs(columns, k_block, tile.width, is_reused)
                prefetch_source = rhs.get_prefetch_source(columns, k_block, tile.width)
                advances_along_k = is_k_blocked and self.columns.max_length <= tile.width
                prefetch_source = prefetch_source and prefetch_source.shift_origin(
                    *map(AffineExpr, (0, k_block_size) if advances_along_k else (tile.width, 0))
                )
                result = self.result.shift_origin(ZERO, columns.start - self.columns.start)
                self._emit_row_tiles(
                    _GemmPanel(lhs_panel, rhs_panel, result, k_block, has_partial_sums, prefetch_source)
                )

    def _choose_k_block_size(self, k_range: IndexRange, contiguous_size: int) -> int:
        max_size = min(_PANEL_BYTES // (self.tile.width * self.result.buffer.dtype.itemsize), _MAX_K_BLOCK)
        alignment = contiguous_size if contiguous_size <= max_size else _K_BLOCK_ALIGNMENT
        return ceil_div(k_range.max_length, alignment * ceil_div(k_range.max_length, max_size)) * alignment

    def _emit_row_tiles(self, panel: _GemmPanel) -> None:
        kernel, height, length = self.rows.kernel, self.tile.row_count, self.rows.length
        full_tile_count = length // height
        with kernel.emit_range_loop(
            full_tile_count.high, ZERO, full_tile_count if full_tile_count.terms else None
        ) as row_tile:
            self._emit_microkernel(
                panel, row_tile * height, height, self._make_prefetcher(panel.prefetch_source, row_tile)
            )
        if remainder := self.m % height:
            with kernel.builder.emit_if((length - full_tile_count * height).emit(kernel.builder).not_equals(0)):
                self._emit_microkernel(panel, full_tile_count * height, remainder, None)

    def _make_prefetcher(
        self, prefetch_source: StridedMatrix | None, row_tile: AffineExpr
    ) -> Callable[[AffineExpr], None] | None:
        """At each k, the first row tiles prefetch vectors of the next panel.

        The others use stride 0, which is harmless.
        """
        if prefetch_source is None:
            return None
        builder, tile = self.rows.kernel.builder, self.tile
        count = ceil_div(tile.vector_count, row_tile.high + 1)
        is_prefetching = (row_tile * count).emit(builder, "i32") < tile.vector_count
        stride = is_prefetching.select(builder.constant("i64", prefetch_source.k_stride), 0)

        def emit_prefetch(k_index: AffineExpr) -> None:
            offset = make_symbol(k_index.emit(builder, "i64") * stride, 2**62)
            for index in range(count):
                address = prefetch_source.buffer.emit_address(
                    prefetch_source.get_index((row_tile * count + index) * tile.vector_width, ZERO) + offset
                )
                builder.emit_line(f"call void @llvm.prefetch({address}, i32 0, i32 2, i32 1)")

        return emit_prefetch

    def _emit_microkernel(
        self, panel: _GemmPanel, first_row: AffineExpr, height: int, prefetch: Callable[[AffineExpr], None] | None
    ) -> None:
        builder, vector_width, result = self.rows.kernel.builder, self.tile.vector_width, panel.result
        columns = [make_ramp(vector_width) + vector * vector_width for vector in range(self.tile.vector_count)]
        zero = emit_literal(builder, result.buffer.dtype, 0)
        accumulators = [[builder.create_variable(zero, vector_width) for _ in columns] for _ in range(height)]
        indexed_accumulators = [
            (result.get_index(first_row + row, column), accumulator)
            for row, row_accumulators in enumerate(accumulators)
            for column, accumulator in zip(columns, row_accumulators, strict=True)
        ]
        if panel.has_partial_sums:
            with builder.emit_if(panel.has_partial_sums):
                for linear_index, accumulator in indexed_accumulators:
                    accumulator.store(result.buffer.load(linear_index))
        with panel.k_range.iterate_offsets() as k_index:
            if prefetch:
                prefetch(k_index)
            vectors = [panel.rhs.buffer.load(panel.rhs.get_index(column, k_index)) for column in columns]
            for row, row_accumulators in enumerate(accumulators):
                scalar = panel.lhs.buffer.load(panel.lhs.get_index(first_row + row, k_index))
                for vector, accumulator in zip(vectors, row_accumulators, strict=True):
                    accumulator.store(self.accumulate(scalar, vector, accumulator.load()))
        for linear_index, accumulator in indexed_accumulators:
            result.buffer.store(linear_index, accumulator.load())
