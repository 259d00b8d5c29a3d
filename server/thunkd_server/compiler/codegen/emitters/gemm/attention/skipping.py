"""Skips the fully masked tiles at both ends of a row, but only where the result stays bitwise identical.

A masked score is a constant, but its weight is zero only if the row has a far larger score, and a zero weight times an
infinite value is NaN. So a block first computes the live tiles, then checks that the others would have added nothing,
and in the rare case that they would, retries with all tiles.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.attention.masks import MaskAnalysis, get_lower_bound
from thunkd_server.compiler.codegen.emitters.gemm.attention.spec import (
    AttentionSpec,
    bind_dot_result,
    get_gemm_operands,
)
from thunkd_server.compiler.codegen.emitters.gemm.operands import GemmOperand, orient_pair
from thunkd_server.compiler.codegen.emitters.gemm.tiles import TileLoader, emit_unrolled_loop, get_thread_vector
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_symbol
from thunkd_server.compiler.codegen.kernel import KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.type_conversion import convert, emit_literal, widen_float
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    emit_vector_loop,
    get_native_vector_width,
    next_power_of_two,
)
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_accumulator_type
from thunkd_server.compiler.passes.hlo_query import get_combiner_opcode
from thunkd_server.hlo.ir import Instruction

_MAX_SCORE = 2.0**20
_MAX_VALUE = 2.0**100  # stays finite when it is rounded to TF32
_MIN_TILE_COUNT = 2


@dataclass(frozen=True)
class TileRange:
    """Consecutive tiles of columns."""

    first: AffineExpr
    count: AffineExpr


class MaskedTileSkipper:
    """Skips masked tiles of `width` columns for the `height` rows from `first_row` on."""

    def __init__(
        self,
        kernel: KernelBuilder,
        spec: AttentionSpec,
        batch: AffineExpr,
        first_row: AffineExpr,
        height: int,
        width: int,
    ) -> None:
        self.kernel, self.builder, self.spec = kernel, kernel.builder, spec
        self.batch, self.first_row, self.height, self.width = batch, first_row, height, width
        self.tile_count = ceil_div(spec.column_count, width)
        self._row, self._column = (
            self._make_symbol("row", spec.row_count),
            self._make_symbol("column", spec.column_count),
        )
        analysis = MaskAnalysis(ElementalIrEmitter(kernel), batch, self._row, self._column)
        self._dependencies = {
            sink: analysis.get_dependencies(sink.operands[0]) for sink in (*spec.reduces, *spec.consumers)
        }
        self._mask_conditions = analysis.mask_conditions
        is_provable = all(
            dependencies.is_monotonic and not (dependencies.depends_on_row and dependencies.depends_on_column)
            for dependencies in self._dependencies.values()
        )
        column_dependent_reduces = [sink for sink in spec.reduces if self._dependencies[sink].depends_on_column]
        self.is_active = (
            bool(analysis.mask_conditions)
            and is_provable
            and not column_dependent_reduces
            and self.tile_count >= _MIN_TILE_COUNT
        )
        self._score_dots = [
            score_dot
            for score_dot in spec.score_dots
            if any(score_dot in dependencies.score_dots for dependencies in self._dependencies.values())
        ]
        self._is_exact = self.builder.declare_variable("i1", 1)
        self._live_tiles = TileRange(ZERO, AffineExpr(self.tile_count))

    def _make_symbol(self, name: str, extent: int) -> AffineExpr:
        """Returns a symbol in range(`extent`) for analysis only: it must not be emitted."""
        return make_symbol(self.builder.get_named_value("%any_" + name, "i32"), extent)

    def _is_live(self, tile: AffineExpr) -> Value:
        row_offset, column_offset = self._make_symbol("down", self.height), self._make_symbol("across", self.width)
        substitutions = dict.fromkeys(self._row.terms, self.first_row + row_offset) | dict.fromkeys(
            self._column.terms, tile * self.width + column_offset
        )
        bounds = (
            get_lower_bound(condition, substitutions, row_offset + column_offset) for condition in self._mask_conditions
        )
        return functools.reduce(Value.__and__, (bound.emit(self.builder) < 0 for bound in bounds))

    @contextmanager
    def emit_retry_loop(self) -> Iterator[TileRange]:
        """Runs its body on the live tiles, and again on all if need be. The body calls `check_row` for each row."""
        if not self.is_active:
            yield self._live_tiles
            return
        builder = self.builder
        first, count = map(builder.create_variable, self._find_live_tiles())
        with builder.emit_loop() as loop:
            self._live_tiles = TileRange(
                make_symbol(first.load(), self.tile_count), make_symbol(count.load(), self.tile_count + 1)
            )
            self._is_exact.store(builder.constant("i1", 1))
            yield self._live_tiles
            builder.emit_break_unless(self._live_tiles.count.emit(builder) < self.tile_count, loop)
            self._check_dead_tiles()
            builder.emit_break_unless(self._emit_block_any(~self._is_exact.load()), loop)
            first.store(builder.constant("i32", 0))
            count.store(builder.constant("i32", self.tile_count))

    def _find_live_tiles(self) -> tuple[Value, Value]:
        """Returns the first live tile and the tile count, which is at least 1."""
        builder = self.builder
        first, last = (
            builder.create_variable(builder.constant("i32", initial)) for initial in (self.tile_count - 1, 0)
        )
        with self.kernel.emit_range_loop(self.tile_count) as tile:
            is_live, tile_index = self._is_live(tile), tile.emit(builder, "i32")
            first.store(is_live.select(builder.emit_intrinsic("smin", first.load(), tile_index), first.load()))
            last.store(is_live.select(tile_index, last.load()))
        return first.load(), builder.emit_intrinsic("smax", last.load() - first.load() + 1, 1)

    def _emit_block_any(self, condition: Value) -> Value:
        if not self.kernel.on_gpu:
            return condition
        return self.builder.emit_with_side_effect(
            f"call i1 @llvm.nvvm.barrier.cta.red.or.aligned.all(i32 0, {condition})", "i1"
        )

    def _require_condition(self, condition: Value) -> None:
        self._is_exact.store(self._is_exact.load() & ~(~condition).any())

    def check_row(self, row_emitter: ElementalIrEmitter, row: AffineExpr) -> None:
        """Checks that skipped tiles add nothing to `row`. `row_emitter` has the row's reductions bound."""
        if self.is_active:
            elemental = ElementalIrEmitter(self.kernel)
            for reduce in self.spec.reduces:
                elemental.bind_results(reduce, [row_emitter.emit_element(reduce, (self.batch, row))])
            skips_first_tile = self._live_tiles.first.emit(self.builder, "i32") > 0
            dead_column = make_symbol(
                skips_first_tile.select(self.builder.constant("i32", 0), self.spec.column_count - 1),
                self.spec.column_count,
            )
            self._check_terms(elemental, row, dead_column, ALL_TRUE_MASK, depends_on_column=False)

    def _check_terms(
        self, elemental: ElementalIrEmitter, row: AffineExpr, column: AffineExpr, mask: Mask, depends_on_column: bool
    ) -> None:
        """A term is monotonic in each score dot, so it is enough to check their extreme values."""
        on_gpu, linear_index = self.kernel.on_gpu, self.spec.get_linear_index(self.batch, row, column)
        for sign_bits in range(2 ** len(self._score_dots)):
            for score_dot in self.spec.score_dots:
                sign = (
                    (-1) ** (sign_bits >> self._score_dots.index(score_dot) & 1) if score_dot in self._score_dots else 0
                )
                bind_dot_result(
                    elemental,
                    score_dot,
                    emit_literal(self.builder, get_accumulator_type(score_dot), sign * _get_max_score(score_dot)),
                )
            elemental.clear_cache()
            for sink in (
                sink
                for sink, dependencies in self._dependencies.items()
                if dependencies.depends_on_column == depends_on_column
            ):
                dtype = sink.operands[0].shape.dtype
                term = _to_comparable_float(elemental.emit_at(sink.operands[0], linear_index, mask), dtype, on_gpu)
                if sink.opcode == "reduce" and get_combiner_opcode(sink.called[0]) == "maximum":
                    is_negligible = term <= _to_comparable_float(
                        elemental.emit_element(sink, (self.batch, row)), dtype, on_gpu
                    )
                else:
                    is_negligible = term.equals(0)
                self._require_condition(is_negligible | ~mask.condition if mask.condition else is_negligible)

    def _check_dead_tiles(self) -> None:
        kernel, spec, live_tiles = self.kernel, self.spec, self._live_tiles
        limits = {
            consumer.operands[1]: (get_gemm_operands(consumer)[1].transpose(), _MAX_VALUE)
            for consumer in spec.consumers
        }
        for score_dot in self._score_dots:
            row_operand, column_operand = get_gemm_operands(score_dot)
            limit = math.sqrt(_get_max_score(score_dot) / row_operand.k.extent / 2)
            self._check_magnitudes(row_operand, self.first_row, self.height, limit)
            limits[column_operand.value] = (column_operand, limit)
        with kernel.emit_range_loop(self.tile_count, ZERO, live_tiles.count * -1 + self.tile_count) as index:
            step, first = index.emit(self.builder, "i32"), live_tiles.first.emit(self.builder, "i32")
            tile = (step < first).select(step, step + live_tiles.count.emit(self.builder, "i32"))
            first_column = make_symbol(tile, self.tile_count) * self.width
            for operand, limit in limits.values():
                self._check_magnitudes(operand, first_column, self.width, limit)
            if any(dependencies.depends_on_column for dependencies in self._dependencies.values()):
                for column, mask in self._iterate_columns(first_column):
                    elemental = ElementalIrEmitter(kernel)
                    self._check_terms(elemental, self.first_row, column, mask, depends_on_column=True)

    def _iterate_columns(self, first_column: AffineExpr) -> Iterator[tuple[AffineExpr, Mask]]:
        if self.kernel.on_gpu:
            yield self.kernel.emit_bounds_check(
                first_column + self.kernel.thread_id % self.width, self.spec.column_count
            )
            return
        vector_width = get_native_vector_width(self.kernel.context.target)
        yield from emit_vector_loop(
            self.kernel, self.spec.column_count, vector_width, first_column // vector_width, self.width // vector_width
        )

    def _check_magnitudes(self, operand: GemmOperand, start: AffineExpr, line_count: int, limit: float) -> None:
        """Requires that no element of the `line_count` lines from `start` is NaN or exceeds `limit` in magnitude."""
        dtype = operand.value.shape.dtype
        limit = min(limit, float(dtype.limits.max))
        for value in self._iterate_elements(operand, start, line_count):
            self._require_condition(
                self.builder.emit_intrinsic("fabs", widen_float(value, dtype, self.kernel.on_gpu)) <= limit
            )

    def _iterate_elements(self, operand: GemmOperand, start: AffineExpr, line_count: int) -> Iterator[Value]:
        kernel, dtype, k = self.kernel, operand.value.shape.dtype, operand.k.extent
        if not kernel.on_gpu:
            vector_width = min(get_native_vector_width(kernel.context.target), next_power_of_two(k))
            with kernel.emit_range_loop(operand.outer.extent, start, start + line_count) as line:
                for k_indices, mask in emit_vector_loop(kernel, k, vector_width):
                    yield operand.emit_read(ElementalIrEmitter(kernel), (self.batch, line, k_indices), mask, dtype)
            return
        loader = TileLoader(kernel, operand, self.batch, dtype)
        sizes = orient_pair(loader.is_k_minor, line_count, k)
        for iterations in emit_unrolled_loop(kernel, line_count * k // loader.vector_width, 4):
            for iteration in iterations:
                line, offset, in_tile = get_thread_vector(kernel, *sizes, loader.vector_width, iteration)
                outer, k_index = orient_pair(loader.is_k_minor, line, offset)
                yield operand.emit_read(
                    ElementalIrEmitter(kernel), *loader.get_vector_index(start + outer, k_index, in_tile), dtype
                )


def _get_max_score(score_dot: Instruction) -> float:
    return min(_MAX_SCORE, float(score_dot.shape.dtype.limits.max))


def _to_comparable_float(value: Value, dtype: DType, on_gpu: bool) -> Value:
    return widen_float(value, dtype, on_gpu) if dtype.is_float else convert(value, dtype, DType.F64, on_gpu)
