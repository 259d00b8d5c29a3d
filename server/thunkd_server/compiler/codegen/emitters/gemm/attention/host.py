"""Attention on the host. A task keeps the scores of a few rows in its cache, and makes each pass over them there."""

import math

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.attention.skipping import MaskedTileSkipper, TileRange
from thunkd_server.compiler.codegen.emitters.gemm.attention.spec import (
    AttentionSpec,
    KeyPass,
    bind_dot_result,
    get_gemm_operands,
    get_pass_instructions,
)
from thunkd_server.compiler.codegen.emitters.gemm.index_range import IndexRange
from thunkd_server.compiler.codegen.emitters.gemm.microkernel import MacroKernel, RegisterTile
from thunkd_server.compiler.codegen.emitters.gemm.packing import PanelPacker, StridedMatrix, allocate_local_matrix
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.reduction_accumulator import ReductionAccumulator
from thunkd_server.compiler.codegen.type_conversion import convert
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    emit_vector_loop,
    get_native_vector_width,
    get_vector_index,
)
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_accumulator_type
from thunkd_server.hlo.ir import Instruction

_BLOCK_ROWS = 48  # most register tiles divide it
_KEY_TILE_SIZE = 64
_MAX_CACHED_SCORES = 1 << 17


def plan_host_attention(context: FusionEmitterContext, spec: AttentionSpec) -> FusionEmissionPlan:
    preferred_rows = (
        2 * _BLOCK_ROWS if 512 <= spec.column_count <= _MAX_CACHED_SCORES // (2 * _BLOCK_ROWS) else _BLOCK_ROWS
    )
    preferred_rows = spec.row_count if 2 * spec.row_count < 3 * preferred_rows else preferred_rows
    tiles = {
        dot: RegisterTile.choose_for_shape(context.target, get_accumulator_type(dot), preferred_rows, dot.shape.dims[2])
        for dot in (*spec.score_dots, *spec.consumers)
    }
    alignment = math.lcm(*(tile.row_count for tile in tiles.values()))
    height = ceil_div(preferred_rows, alignment) * alignment
    block_count = spec.batch_size * ceil_div(spec.row_count, height)
    return FusionEmissionPlan(
        [KernelSpec(block_count, 1, lambda kernel: _HostAttentionEmitter(kernel, spec, tiles, height).emit_body())],
        variant="attention",
    )


class _HostAttentionEmitter:
    def __init__(
        self, kernel: KernelBuilder, spec: AttentionSpec, tiles: dict[Instruction, RegisterTile], height: int
    ) -> None:
        self.kernel, self.spec, self.tiles = kernel, spec, tiles
        self.batch, row_block = divmod(kernel.block_id, ceil_div(spec.row_count, height))
        self.rows = IndexRange.from_extent(kernel, spec.row_count).get_block(row_block, height)
        self.vector_width = 2 * get_native_vector_width(
            kernel.context.target
        )  # two registers hide the latency of the running totals
        self.skipper = MaskedTileSkipper(
            kernel, spec, self.batch, self.rows.start, self.rows.max_length, _KEY_TILE_SIZE
        )
        self.dot_results = {
            dot: self._allocate_matrix(dot, dot.shape.dims[2] + tile.width - 1) for dot, tile in tiles.items()
        }
        self.statistics = {
            reduce: kernel.allocate_shared_memory(reduce.shape.dtype, self.rows.max_length) for reduce in spec.reduces
        }
        # Weights are written in the last pass, so they can overwrite the scores.
        reusable_dots = list(spec.score_dots)
        self.weights: dict[Instruction, StridedMatrix] = {}
        for consumer in spec.consumers:
            can_reuse = reusable_dots and get_accumulator_type(reusable_dots[-1]) is get_accumulator_type(consumer)
            self.weights[consumer] = (
                self.dot_results[reusable_dots.pop()]
                if can_reuse
                else self._allocate_matrix(consumer, spec.column_count)
            )

    def _allocate_matrix(self, dot: Instruction, length: int) -> StridedMatrix:
        return allocate_local_matrix(
            self.kernel, get_accumulator_type(dot), self.rows.max_length, length, self.vector_width
        )

    def emit_body(self) -> None:
        spec = self.spec
        with self.skipper.emit_retry_loop() as live_tiles:
            columns = self._get_live_columns(live_tiles)
            for score_dot in spec.score_dots:
                self._compute_scores(score_dot, columns)
            with self.rows.iterate_offsets() as offset:
                elemental, row = ElementalIrEmitter(self.kernel), self._get_row_index(offset)
                for key_pass in spec.passes:
                    self._emit_key_pass(elemental, key_pass, offset, live_tiles)
                for reduce, buffer in self.statistics.items():
                    buffer.store(offset, elemental.emit_element(reduce, (self.batch, row)))
                for output in spec.get_outputs(None):
                    output.store(elemental, (self.batch, row), ALL_TRUE_MASK)
                self.skipper.check_row(elemental, row)
            for consumer in spec.consumers:
                self._emit_consumer_dot(consumer, columns)

    def _get_live_columns(self, live_tiles: TileRange) -> IndexRange:
        if not live_tiles.count.terms:
            return IndexRange.from_extent(self.kernel, self.spec.column_count)
        builder, alignment = self.kernel.builder, math.gcd(self.spec.column_count, _KEY_TILE_SIZE)
        start, aligned_count = live_tiles.first * _KEY_TILE_SIZE, self.spec.column_count // alignment
        remaining = (start // alignment * -1 + aligned_count).emit(builder)
        length = builder.emit_intrinsic(
            "smin", remaining, (live_tiles.count * (_KEY_TILE_SIZE // alignment)).emit(builder)
        )
        return IndexRange(self.kernel, start, make_symbol(length, aligned_count + 1) * alignment)

    def _get_row_index(self, offset: AffineExpr) -> AffineExpr:
        return self.kernel.emit_bounds_check(self.rows.start + offset, self.spec.row_count)[0]

    def _create_packers(self, dot: Instruction) -> list[PanelPacker]:
        return [
            PanelPacker(self.kernel, operand, self.batch, get_accumulator_type(dot), self.tiles[dot].vector_width)
            for operand in get_gemm_operands(dot)
        ]

    def _compute_scores(self, score_dot: Instruction, columns: IndexRange) -> None:
        lhs, rhs = self._create_packers(score_dot)
        result = self.dot_results[score_dot].shift_origin(ZERO, columns.start)
        macro_kernel = MacroKernel(self.tiles[score_dot], self.spec.row_count, self.rows, columns, result)
        macro_kernel.emit_block(
            IndexRange.from_extent(self.kernel, lhs.operand.k.extent),
            lambda k_block: lhs.pack_lhs(self.rows, k_block),
            rhs,
        )

    def _emit_key_pass(
        self, elemental: ElementalIrEmitter, key_pass: KeyPass, offset: AffineExpr, live_tiles: TileRange
    ) -> None:
        kernel, spec, vectors_per_tile = self.kernel, self.spec, _KEY_TILE_SIZE // self.vector_width
        accumulators = [ReductionAccumulator(elemental, reduce, self.vector_width) for reduce in key_pass.reduces]
        instructions, row = get_pass_instructions(key_pass.terms), self._get_row_index(offset)
        vector_count = ceil_div(spec.column_count, self.vector_width)
        with kernel.emit_range_loop(
            vector_count, live_tiles.first * vectors_per_tile, (live_tiles.first + live_tiles.count) * vectors_per_tile
        ) as step:
            column, mask = get_vector_index(kernel, step, self.vector_width, spec.column_count)
            for score_dot in (score_dot for score_dot in spec.score_dots if score_dot in instructions):
                bind_dot_result(elemental, score_dot, self._load_dot_result(score_dot, offset, column, mask))
            linear_index = spec.get_linear_index(self.batch, row, column)
            for accumulator in accumulators:
                accumulator.accumulate_at(linear_index, mask)
            weights = [elemental.emit_at(consumer.operands[0], linear_index, mask) for consumer in key_pass.consumers]
            for consumer, value in zip(key_pass.consumers, weights, strict=True):
                matrix, source_type = self.weights[consumer], consumer.operands[0].shape.dtype
                matrix.buffer.store(
                    matrix.get_index(offset, column), convert(value, source_type, get_accumulator_type(consumer), False)
                )
        for accumulator in accumulators:
            accumulator.load_partials()
            accumulator.reduce_vector()
            accumulator.bind_result()

    def _load_dot_result(self, dot: Instruction, offset: AffineExpr, column: AffineExpr, mask: Mask) -> Value:
        return self.dot_results[dot].buffer.load(self.dot_results[dot].get_index(offset, column), mask)

    def _emit_consumer_dot(self, consumer: Instruction, columns: IndexRange) -> None:
        kernel, width, weights = self.kernel, consumer.shape.dims[2], self.weights[consumer]
        rhs = self._create_packers(consumer)[1]
        macro_kernel = MacroKernel(
            self.tiles[consumer],
            self.spec.row_count,
            self.rows,
            IndexRange.from_extent(kernel, width),
            self.dot_results[consumer],
        )
        macro_kernel.emit_block(columns, lambda k_block: weights.shift_origin(ZERO, k_block.start), rhs)
        with self.rows.iterate_offsets() as offset:
            elemental = ElementalIrEmitter(kernel)
            for reduce, buffer in self.statistics.items():
                elemental.bind_results(reduce, [buffer.load(offset)])
            for column, mask in emit_vector_loop(kernel, width, self.tiles[consumer].vector_width):
                bind_dot_result(elemental, consumer, self._load_dot_result(consumer, offset, column, mask))
                for output in self.spec.get_outputs(consumer):
                    output.store(elemental, (self.batch, self._get_row_index(offset), column), mask)
