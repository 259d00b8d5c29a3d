"""Attention on the tensor cores.

Each warp owns 16 rows, whose scores stay in registers: the accumulators of one `mma` have the layout of the left
operand of the next.
"""

import math
from collections.abc import Iterator, Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm import tensor_cores
from thunkd_server.compiler.codegen.emitters.gemm.attention.online_softmax import find_online_maximum
from thunkd_server.compiler.codegen.emitters.gemm.attention.skipping import MaskedTileSkipper, TileRange
from thunkd_server.compiler.codegen.emitters.gemm.attention.spec import (
    AttentionSpec,
    KeyPass,
    bind_dot_result,
    get_gemm_operands,
    get_pass_instructions,
)
from thunkd_server.compiler.codegen.emitters.gemm.operands import GemmOperand
from thunkd_server.compiler.codegen.emitters.gemm.tensor_cores import (
    MMA_M,
    MMA_N,
    AccumulatorFragments,
    FragmentLoader,
    get_accumulator_pair,
)
from thunkd_server.compiler.codegen.emitters.gemm.tiles import (
    PendingSharedStore,
    SharedTile,
    TileLoader,
    emit_pipelined_loop,
    flush_pending_stores,
)
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
)
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.reduction_accumulator import ReductionAccumulator
from thunkd_server.compiler.codegen.type_conversion import convert, emit_literal
from thunkd_server.compiler.codegen.vectorization import ceil_div, get_aligned_vector_index, get_vector_index
from thunkd_server.compiler.fusion.attention.shared_memory import COLUMN_STAGES, GPU_COLUMNS, GPU_ROWS, pad_k
from thunkd_server.compiler.fusion.configs import AttentionConfig
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_tensor_core_type
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

_QUAD_SIZE = 4  # the lanes that share a row
_MAX_NARROW_HEAD_BYTES = 128  # up to this, with one score dot, twice the columns fit the registers

ScoreFragments = dict[Instruction, list[list[Value]]]
"""For each score dot, its accumulators for each eight columns of a tile."""


def _get_core_type(dot: Instruction) -> DType:
    dtype = get_tensor_core_type(dot)
    assert dtype
    return dtype


def plan_gpu_attention(context: FusionEmitterContext, spec: AttentionSpec) -> FusionEmissionPlan:
    block_count = spec.batch_size * ceil_div(spec.row_count, GPU_ROWS)
    name = tensor_cores.MMA_TYPE_NAMES[_get_core_type((spec.consumers or spec.score_dots)[0])]
    kind = "online" if find_online_maximum(spec) else "sweeps" if spec.reduces else "recomputed"
    configs = _list_configs(spec)
    config = context.config if context.config in configs else configs[0]
    assert isinstance(config, AttentionConfig)
    kernel_spec = KernelSpec(
        block_count, context.block_size, lambda kernel: _AttentionBlockEmitter(kernel, spec, config).emit_body()
    )
    return FusionEmissionPlan([kernel_spec], variant=f"attention-{name}-{kind}", configs=configs[1:])


def _get_column_operands(spec: AttentionSpec) -> dict[Instruction, GemmOperand]:
    column_operands = {score_dot: get_gemm_operands(score_dot)[1] for score_dot in spec.score_dots}
    return column_operands | {consumer: get_gemm_operands(consumer)[1].transpose() for consumer in spec.consumers}


def _list_configs(spec: AttentionSpec) -> list[AttentionConfig]:
    """The default first."""
    operands = _get_column_operands(spec)
    max_head_bytes = max(operand.k.extent * _get_core_type(dot).itemsize for dot, operand in operands.items())
    is_narrow = (
        len(spec.score_dots) == 1 and max_head_bytes <= _MAX_NARROW_HEAD_BYTES and spec.column_count > GPU_COLUMNS
    )
    has_low_register_use = is_narrow and find_online_maximum(spec) is not None and spec.column_count % 2 == 0
    tile_sizes = (2 * GPU_COLUMNS, GPU_COLUMNS) if is_narrow else (GPU_COLUMNS,)
    return [
        AttentionConfig(size, min_blocks_per_sm)
        for min_blocks_per_sm in ((2, 1) if has_low_register_use else (1,))
        for size in tile_sizes
    ]


def _fast_exp(x: Value) -> Value:
    """Its error grows with -x, as the weight shrinks; a weight is about to be rounded to 11 bits or fewer anyway."""
    # Squaring is the cheapest way to the subnormal results that the instruction would flush.
    root = x.builder.call_per_lane("llvm.nvvm.ex2.approx.ftz.f32", x * (math.log2(math.e) / 2))
    return root * root


class _QuadAccumulator(ReductionAccumulator):
    def rescale_partials(self, factor: Value) -> None:
        (partial,), dtype = self._partials, self.reduce.shape.dtype
        partial.store(convert(convert(partial.load(), dtype, DType.F32, True) * factor, DType.F32, dtype, True))

    def combine_partials(self) -> None:
        self.load_partials()
        self.reduce_vector()
        self.reduce_warp(1, _QUAD_SIZE)
        self.bind_result()


class _QueryRow:
    """One of a thread's two rows."""

    def __init__(
        self, kernel: KernelBuilder, spec: AttentionSpec, batch: AffineExpr, half: int, row: AffineExpr
    ) -> None:
        self.kernel, self.spec, self.batch, self.half = kernel, spec, batch, half
        self.elemental = ElementalIrEmitter(kernel)
        self.in_bounds = kernel.emit_bounds_check(row, spec.row_count)[1]
        # A row past the end repeats the last one, and only its stores are masked.
        last = kernel.builder.emit_intrinsic("smin", row.emit(kernel.builder), spec.row_count - 1)
        self.row = make_symbol(last, spec.row_count) if self.in_bounds.uniform else row

    def iterate_column_pairs(
        self, first_column: AffineExpr, count: int, extent: int
    ) -> Iterator[tuple[AffineExpr, Mask]]:
        """Yields this thread's two adjacent columns in each eight of `count` columns."""
        kernel = self.kernel
        for first in (first_column + start + kernel.thread_id % _QUAD_SIZE * 2 for start in range(0, count, MMA_N)):
            yield (
                get_vector_index(kernel, first // 2, 2, extent)
                if extent % 2
                else get_aligned_vector_index(kernel, first, 2, extent)
            )

    def iterate_score_indices(
        self, scores: ScoreFragments, first_column: AffineExpr, width: int, terms: Sequence[Instruction]
    ) -> Iterator[tuple[AffineExpr, Mask]]:
        """Yields each linear index of a tile, after binding the scores so that `terms` can be evaluated there."""
        instructions = get_pass_instructions(terms)
        for index, (column, mask) in enumerate(self.iterate_column_pairs(first_column, width, self.spec.column_count)):
            linear_index = self.spec.get_linear_index(self.batch, self.row, column)
            for instruction in instructions:
                if instruction in scores:
                    bind_dot_result(
                        self.elemental, instruction, get_accumulator_pair(scores[instruction][index], self.half)
                    )
                elif instruction.opcode == "exponential" and instruction.shape == Shape(DType.F32, self.spec.dims):
                    exponent = self.elemental.emit_at(instruction.operands[0], linear_index, mask)
                    self.elemental.bind_results(instruction, [_fast_exp(exponent)])
            yield linear_index, mask


class _RunningMaximum:
    def __init__(self, row: _QueryRow, maximum: Instruction) -> None:
        self.row, self.maximum, self.dtype = row, maximum, maximum.shape.dtype
        self._value = row.kernel.builder.create_variable(row.kernel.builder.constant("float", -math.inf))

    def _clamp_to_finite(self, maximum: Value) -> Value:
        """While a row has seen only minus infinity, its weights must come out as zero, not NaN."""
        return maximum.builder.emit_intrinsic("maximum", maximum, float(self.dtype.limits.min))

    def _bind_maximum(self, value: Value) -> None:
        self.row.elemental.bind_results(self.maximum, [convert(value, DType.F32, self.dtype, True)])

    def update_with_tile(self, masked_indices: Iterator[tuple[AffineExpr, Mask]]) -> Value:
        """Updates the maximum with a tile, and returns the factor that rescales the earlier accumulators."""
        tile_maximum = _QuadAccumulator(self.row.elemental, self.maximum, 2)
        for masked_index in masked_indices:
            tile_maximum.accumulate_at(*masked_index)
        tile_maximum.combine_partials()
        old_maximum = self._value.load()
        new_maximum = old_maximum.builder.emit_intrinsic(
            "maximum", old_maximum, convert(tile_maximum.values[0], self.dtype, DType.F32, True)
        )
        self._value.store(new_maximum)
        self._bind_maximum(self._clamp_to_finite(new_maximum))
        return _fast_exp(old_maximum - self._clamp_to_finite(new_maximum))

    def bind_final_maximum(self) -> Value:
        """Binds the maximum and returns a final factor: 1, or NaN if the true maximum makes every weight NaN."""
        maximum = self._value.load()
        self._bind_maximum(maximum)
        return maximum - maximum + 1.0


class _AttentionBlockEmitter:
    def __init__(self, kernel: KernelBuilder, spec: AttentionSpec, config: AttentionConfig) -> None:
        self.kernel, self.spec = kernel, spec
        row_block_count = ceil_div(spec.row_count, GPU_ROWS)
        self.batch, row_block = divmod(kernel.block_id, row_block_count)
        self.first_row = (
            row_block * -1 + (row_block_count - 1)
        ) * GPU_ROWS  # under a causal mask the last rows take longest
        self.warp_first_row = kernel.thread_id // WARP_SIZE * MMA_M
        first = self.first_row + self.warp_first_row + kernel.thread_id % WARP_SIZE // _QUAD_SIZE
        self.rows = [_QueryRow(kernel, spec, self.batch, half, first + 8 * half) for half in (0, 1)]
        column_operands = _get_column_operands(spec)
        self.key_tile_size, kernel.min_blocks_per_sm = config.key_tile_size, config.min_blocks_per_sm
        self._tiles: dict[tuple[Instruction, DType, int], tuple[TileLoader, SharedTile]] = {}
        self.column_tiles = {
            dot: self._get_tile(dot, operand, self.key_tile_size, COLUMN_STAGES)
            for dot, operand in column_operands.items()
        }
        self.row_tiles = {
            score_dot: self._get_tile(score_dot, get_gemm_operands(score_dot)[0], GPU_ROWS, 1)
            for score_dot in spec.score_dots
        }
        self.skipper = MaskedTileSkipper(kernel, spec, self.batch, self.first_row, GPU_ROWS, self.key_tile_size)

    def _get_tile(
        self, dot: Instruction, operand: GemmOperand, line_count: int, stage_count: int
    ) -> tuple[TileLoader, SharedTile]:
        """Dots that read one operand share its tile."""
        dtype = _get_core_type(dot)
        if (key := (operand.value, dtype, stage_count)) not in self._tiles:
            loader, sizes = (
                TileLoader(self.kernel, operand, self.batch, dtype),
                (line_count, pad_k(operand.k.extent)),
            )
            self._tiles[key] = loader, SharedTile.allocate(self.kernel, dtype, sizes, loader.is_k_minor, stage_count)
        return self._tiles[key]

    def emit_body(self) -> None:
        spec = self.spec
        for loader, tile in dict.fromkeys(self.row_tiles.values()):
            flush_pending_stores(loader.fetch_tile(tile, ZERO, self.first_row, ZERO, ALL_TRUE_MASK))
        maximum = find_online_maximum(spec)
        with self.skipper.emit_retry_loop() as live_tiles:
            accumulators: dict[Instruction, AccumulatorFragments] = {}
            for key_pass in spec.passes[1:] if maximum else spec.passes:
                accumulators = self._emit_key_pass(key_pass, live_tiles, maximum)
            for row in self.rows:
                row.elemental.clear_cache()
                self._store_outputs(row, accumulators)
                self.skipper.check_row(row.elemental, row.row)

    def _emit_key_pass(
        self, key_pass: KeyPass, live_tiles: TileRange, maximum: Instruction | None
    ) -> dict[Instruction, AccumulatorFragments]:
        kernel = self.kernel
        score_dots = [
            score_dot for score_dot in self.spec.score_dots if score_dot in get_pass_instructions(key_pass.terms)
        ]
        accumulators = {
            dot: AccumulatorFragments(kernel.builder, pad_k(dot.shape.dims[2])) for dot in key_pass.consumers
        }
        reductions = [[_QuadAccumulator(row.elemental, reduce, 2) for reduce in key_pass.reduces] for row in self.rows]
        maxima = [_RunningMaximum(row, maximum) for row in self.rows] if maximum else []

        def get_first_column(step: AffineExpr) -> AffineExpr:
            return kernel.emit_bounds_check(live_tiles.first + step, self.skipper.tile_count)[0] * self.key_tile_size

        def fetch_tiles(stage: AffineExpr, step: AffineExpr, step_mask: Mask) -> list[PendingSharedStore]:
            tiles = dict.fromkeys(self.column_tiles[dot] for dot in (*score_dots, *key_pass.consumers))
            return [
                entry
                for loader, tile in tiles
                for entry in loader.fetch_tile(tile, stage, get_first_column(step), ZERO, step_mask)
            ]

        def rescale_accumulators(factors: Sequence[Value]) -> None:
            for row_reductions, factor in zip(reductions, factors, strict=True):
                for reduction in row_reductions:
                    reduction.rescale_partials(factor)
            for fragments in accumulators.values():
                fragments.store(
                    [
                        [entry * factors[index // 2] for index, entry in enumerate(fragment)]
                        for fragment in fragments.load()
                    ]
                )

        with emit_pipelined_loop(kernel, COLUMN_STAGES, live_tiles.count, fetch_tiles) as (step, stage):
            first_column = get_first_column(step)
            scores = {score_dot: self._emit_scores(score_dot, stage) for score_dot in score_dots}
            if maximum:
                rescale_accumulators(
                    [
                        entry.update_with_tile(
                            entry.row.iterate_score_indices(
                                scores, first_column, self.key_tile_size, maximum.operands[:1]
                            )
                        )
                        for entry in maxima
                    ]
                )
            weights = [
                self._emit_weights(row, key_pass, scores, first_column, row_reductions)
                for row, row_reductions in zip(self.rows, reductions, strict=True)
            ]
            for dot, fragments in accumulators.items():
                self._emit_consumer_dot(dot, fragments, stage, [entry[dot] for entry in weights])
        if maximum:
            rescale_accumulators([entry.bind_final_maximum() for entry in maxima])
        for reduction in (reduction for row_reductions in reductions for reduction in row_reductions):
            reduction.combine_partials()
        return accumulators

    def _emit_scores(self, score_dot: Instruction, stage: AffineExpr) -> list[list[Value]]:
        lhs = FragmentLoader(self.kernel, self.row_tiles[score_dot][1], ZERO)
        rhs = FragmentLoader(self.kernel, self.column_tiles[score_dot][1], stage)
        accumulators = [[self.kernel.builder.constant("float", 0)] * 4] * (self.key_tile_size // MMA_N)
        for k in map(AffineExpr, range(0, lhs.tile.k, tensor_cores.get_mma_k(lhs.dtype))):
            accumulators = tensor_cores.emit_mma_row(accumulators, lhs.load_lhs(self.warp_first_row, k), rhs, ZERO, k)
        return accumulators

    def _emit_weights(
        self,
        row: _QueryRow,
        key_pass: KeyPass,
        scores: ScoreFragments,
        first_column: AffineExpr,
        reductions: Sequence[_QuadAccumulator],
    ) -> dict[Instruction, list[Value]]:
        """Accumulates a tile into the row's `reductions`, and returns each consumer's pairs of weights."""
        weights: dict[Instruction, list[Value]] = {dot: [] for dot in key_pass.consumers}
        for linear_index, mask in row.iterate_score_indices(scores, first_column, self.key_tile_size, key_pass.terms):
            for reduction in reductions:
                reduction.accumulate_at(linear_index, mask)
            for dot, pairs in weights.items():
                term, dtype = dot.operands[0], _get_core_type(dot)
                pair = convert(row.elemental.emit_at(term, linear_index, mask), term.shape.dtype, dtype, True).splat(2)
                pairs.append(
                    mask.condition.select(pair, emit_literal(pair.builder, dtype, 0)) if mask.condition else pair
                )
        return weights

    def _emit_consumer_dot(
        self, dot: Instruction, fragments: AccumulatorFragments, stage: AffineExpr, weights: Sequence[list[Value]]
    ) -> None:
        rhs, accumulators = (
            FragmentLoader(self.kernel, self.column_tiles[dot][1].transpose(), stage, paired=True),
            fragments.load(),
        )
        for k in range(0, self.key_tile_size, tensor_cores.get_mma_k(rhs.dtype)):
            index = k // MMA_N
            if rhs.dtype is DType.F32:
                lhs = [
                    tensor_cores.to_tf32(self.kernel, row[index].extract_lane(lane))
                    for lane in (0, 1)
                    for row in weights
                ]
            else:
                lhs = [row[pair_index].bitcast("i32") for pair_index in (index, index + 1) for row in weights]
            accumulators = tensor_cores.emit_mma_row(accumulators, lhs, rhs, ZERO, AffineExpr(k))
        fragments.store(accumulators)

    def _store_outputs(self, row: _QueryRow, accumulators: dict[Instruction, AccumulatorFragments]) -> None:
        is_quad_leader = self.kernel.emit_bounds_check(self.kernel.thread_id % _QUAD_SIZE, 1)[1]
        for output in self.spec.get_outputs(None):
            output.store(row.elemental, (self.batch, row.row), row.in_bounds & is_quad_leader.uniform)
        with self.kernel.builder.emit_if(row.in_bounds.uniform):
            for dot, fragments in accumulators.items():
                width, outputs = dot.shape.dims[2], self.spec.get_outputs(dot)
                for (column, mask), fragment in zip(
                    row.iterate_column_pairs(ZERO, width, width), fragments.load(), strict=False
                ):
                    bind_dot_result(row.elemental, dot, get_accumulator_pair(fragment, row.half))
                    for output in outputs:
                        output.store(row.elemental, (self.batch, row.row, column), mask)
