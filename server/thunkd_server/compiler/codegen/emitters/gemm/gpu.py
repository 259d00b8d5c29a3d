"""GEMM on a GPU.

A block multiplies tiles in a software pipeline, then stages its accumulators in shared memory, so that the epilogue is
emitted once and its accesses are vectorized.
"""

import dataclasses
import math
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.emitters.gemm import tensor_cores
from thunkd_server.compiler.codegen.emitters.gemm.problem import Epilogue, GemmProblem
from thunkd_server.compiler.codegen.emitters.gemm.tiles import (
    VECTOR_BYTES,
    PendingSharedStore,
    SharedTile,
    TileLoader,
    emit_pipelined_loop,
    emit_unrolled_loop,
    get_thread_vector,
    scope_shared_memory,
)
from thunkd_server.compiler.codegen.emitters.gemm.warps import SimtMma, TensorCoreMma
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, delinearize_index, make_ramp
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import Mask
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    estimate_element_cost,
    get_aligned_vector_index,
    next_power_of_two,
)
from thunkd_server.compiler.fusion.configs import GemmTilingConfig
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape, get_tensor_core_type
from thunkd_server.compiler.performance.gemm import GemmDescription, rank_tilings
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions

_MAX_TILE_ELEMENTS = 128 * 128
_MAX_STAGES = 3
_STAGE_BYTES = 32 << 10  # without padding; two blocks then share a multiprocessor
_EXPENSIVE_EPILOGUE_OPERATIONS = 24


@dataclass(frozen=True)
class _GemmGrid:
    shape: GemmShape
    tile_rows: int
    tile_columns: int
    split_k: int

    @property
    def grid_dims(self) -> tuple[int, int, int, int]:
        shape = self.shape
        return self.split_k, shape.batch, ceil_div(shape.m, self.tile_rows), ceil_div(shape.n, self.tile_columns)

    @property
    def block_count(self) -> int:
        return math.prod(self.grid_dims)


def get_matrix_family(core_type: DType | None) -> KernelFamily:
    return KernelFamily(f"matrix-{tensor_cores.MMA_TYPE_NAMES[core_type] if core_type else 'fma'}")


def drop_disabled_tensor_cores(gemm: GemmDescription, options: CompileOptions) -> GemmDescription:
    is_disabled = get_matrix_family(gemm.core_type) in options.disabled_families
    return dataclasses.replace(gemm, core_type=None) if is_disabled else gemm


def plan_gpu_gemm(context: FusionEmitterContext, problem: GemmProblem) -> FusionEmissionPlan:
    instruction, config = problem.instruction, problem.instruction.attrs["config"]
    if not isinstance(config, GemmTilingConfig):
        memory_bytes = sum(value.shape.nbytes for value in (instruction, *instruction.operands))
        gemm = GemmDescription(problem.shape, problem.dtype, get_tensor_core_type(instruction), memory_bytes)
        config = rank_tilings(drop_disabled_tensor_cores(gemm, context.options), context.target.gpu)[0]
    core_type = get_tensor_core_type(instruction) if config.uses_tensor_cores else None
    # A phase of a dilated convolution inherits the original's config, and may be too small for TF32 or its split-K.
    if config.uses_tensor_cores and core_type is None:
        config = dataclasses.replace(config, tile_rows=min(config.tile_rows, 64))
    grid = _GemmGrid(problem.shape, config.tile_rows, config.tile_columns, min(config.split_k, problem.shape.k))
    epilogue, family = Epilogue(context, problem, grid.split_k), get_matrix_family(core_type)
    spec = KernelSpec(
        grid.block_count,
        context.block_size,
        lambda kernel: _GemmBlockEmitter(kernel, epilogue, grid, core_type).emit_body(),
    )
    return dataclasses.replace(epilogue.create_plan(spec, family.value), family=family)


class _GemmBlockEmitter:
    def __init__(self, kernel: KernelBuilder, epilogue: Epilogue, grid: _GemmGrid, core_type: DType | None) -> None:
        self.kernel, self.epilogue, self.problem, self.grid = kernel, epilogue, epilogue.problem, grid
        self.on_tensor_cores, self.dtype = core_type is not None, core_type or epilogue.problem.dtype
        self.split_index, self.batch, row_block, column_block = delinearize_index(kernel.block_id, grid.grid_dims)
        self.tile_origin = (row_block * grid.tile_rows, column_block * grid.tile_columns)

    def emit_body(self) -> None:
        kernel, grid = self.kernel, self.grid
        with scope_shared_memory(kernel) as release:
            mma = self._emit_main_loop()
            release()
            sizes = (grid.tile_rows, grid.tile_columns)
            result_tile = SharedTile.allocate(kernel, self.problem.dtype, sizes, True, 1, 2 * VECTOR_BYTES)
        for row, columns, value in mma.iterate_results():
            result_tile.buffer.store(result_tile.get_index(ZERO, row, columns), value)
        kernel.emit_barrier()
        self._emit_epilogue(result_tile)

    def _choose_tile_k(self) -> int:
        grid, itemsize = self.grid, self.dtype.itemsize
        budget = _STAGE_BYTES if self.on_tensor_cores else _STAGE_BYTES // 2
        if self.kernel.context.target.gpu.shared_bytes_per_block < 4 * _STAGE_BYTES:
            budget = _STAGE_BYTES // 2
        max_line_bytes = next_power_of_two(budget // (grid.tile_rows + grid.tile_columns) + 1) // 2
        return max(min(max_line_bytes // itemsize, 256 // itemsize, next_power_of_two(grid.shape.k)), 32 // itemsize)

    def _emit_main_loop(self) -> TensorCoreMma | SimtMma:
        kernel, grid, tile_k = self.kernel, self.grid, self._choose_tile_k()
        step_count = ceil_div(grid.shape.k, tile_k * grid.split_k)
        stage_count = min(_MAX_STAGES, step_count)
        loaders = [
            TileLoader(kernel, operand, self.batch, self.dtype) for operand in (self.problem.lhs, self.problem.rhs)
        ]
        tiles = []
        for loader, outer in zip(loaders, (grid.tile_rows, grid.tile_columns), strict=True):
            # Single words are read from four lines at once, eight from each.
            reads_words = self.on_tensor_cores and self.dtype is DType.F32 and not loader.is_k_minor
            padding = VECTOR_BYTES * (1 + reads_words)
            tiles.append(
                SharedTile.allocate(kernel, self.dtype, (outer, tile_k), loader.is_k_minor, stage_count, padding)
            )

        def fetch_tiles(stage: AffineExpr, step: AffineExpr, step_mask: Mask) -> list[PendingSharedStore]:
            k_start, operand_tiles = (
                (self.split_index * step_count + step) * tile_k,
                zip(loaders, tiles, self.tile_origin, strict=True),
            )
            return [
                pending_store
                for loader, tile, outer in operand_tiles
                for pending_store in loader.fetch_tile(tile, stage, outer, k_start, step_mask)
            ]

        mma = (TensorCoreMma if self.on_tensor_cores else SimtMma)(kernel, *tiles)
        with emit_pipelined_loop(kernel, stage_count, AffineExpr(step_count), fetch_tiles) as (_, stage):
            mma.accumulate_stage(stage)
        has_low_register_use = self.on_tensor_cores and all(loader.is_asynchronous for loader in loaders)
        kernel.min_blocks_per_sm = (
            2 if has_low_register_use and grid.tile_rows * grid.tile_columns == _MAX_TILE_ELEMENTS else 1
        )
        return mma

    def _emit_epilogue(self, result_tile: SharedTile) -> None:
        kernel, problem, shape = self.kernel, self.problem, self.grid.shape
        itemsize = max(2, min(output.shape.dtype.itemsize for output in kernel.context.computation.get_outputs()))
        vector_width = math.gcd(VECTOR_BYTES // itemsize, problem.get_contiguous_columns())
        is_expensive = (
            estimate_element_cost(kernel.context.instructions) * vector_width > 4 * _EXPENSIVE_EPILOGUE_OPERATIONS
        )
        for iterations in emit_unrolled_loop(
            kernel, result_tile.outer * result_tile.k // vector_width, 1 if is_expensive else 4
        ):
            results = []
            for iteration in iterations:
                line, offset, in_tile = get_thread_vector(
                    kernel, result_tile.outer, result_tile.k, vector_width, iteration
                )
                row, row_mask = kernel.emit_bounds_check(self.tile_origin[0] + line, shape.m)
                columns, column_mask = get_aligned_vector_index(
                    kernel, self.tile_origin[1] + offset, vector_width, shape.n
                )
                masked_index = (
                    problem.to_linear_index(self.batch, row, columns),
                    in_tile & row_mask.uniform & column_mask.uniform,
                )
                results.append(
                    (
                        masked_index,
                        result_tile.buffer.load(
                            result_tile.get_index(ZERO, line, offset + make_ramp(vector_width)), in_tile
                        ),
                    )
                )
            self.epilogue.store_results(kernel, self.split_index, results)
