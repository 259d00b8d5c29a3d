"""How the threads of a block multiply two shared-memory tiles: on the tensor cores, or with SIMT multiply-adds."""

from collections.abc import Iterator

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.emitters.gemm import tensor_cores
from thunkd_server.compiler.codegen.emitters.gemm.microkernel import multiply_add
from thunkd_server.compiler.codegen.emitters.gemm.tensor_cores import MMA_M, MMA_N, AccumulatorFragments, FragmentLoader
from thunkd_server.compiler.codegen.emitters.gemm.tiles import VECTOR_BYTES, SharedTile
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import WARP_SIZE, KernelBuilder
from thunkd_server.compiler.codegen.type_conversion import emit_literal

_THREADS_PER_DIMENSION = 16  # threads along each side of a tile


class TensorCoreMma:
    def __init__(self, kernel: KernelBuilder, lhs: SharedTile, rhs: SharedTile) -> None:
        self.kernel, self.lhs, self.rhs = kernel, lhs, rhs
        warp_count = kernel.context.block_size // WARP_SIZE
        candidates = [
            warps_m
            for warps_m in (1, 2, 4, 8)
            if lhs.outer >= MMA_M * warps_m and rhs.outer >= MMA_M * warp_count // warps_m
        ]
        warps_m = min(candidates, key=lambda warps_m: lhs.outer // warps_m + rhs.outer * warps_m // warp_count)
        height, width = lhs.outer // warps_m, rhs.outer * warps_m // warp_count
        warp_n, warp_m = divmod(kernel.thread_id // WARP_SIZE, warps_m)
        self._column = warp_n * width
        element_type = "i32" if lhs.buffer.dtype.is_integer else "float"
        self._rows = [
            (warp_m * height + row, AccumulatorFragments(kernel.builder, width, element_type))
            for row in range(0, height, MMA_M)
        ]
        self._width = width

    def accumulate_stage(self, stage: AffineExpr) -> None:
        lhs, rhs = (FragmentLoader(self.kernel, tile, stage) for tile in (self.lhs, self.rhs))
        for k in map(AffineExpr, range(0, self.lhs.k, tensor_cores.get_mma_k(lhs.dtype))):
            columns = [
                fragment
                for column_offset in range(0, self._width, 2 * MMA_N)
                for fragment in rhs.load_rhs(self._column + column_offset, k)
            ]
            for row, fragments in self._rows:
                fragment, pairs = lhs.load_lhs(row, k), zip(columns, fragments.load(), strict=True)
                fragments.store(
                    [tensor_cores.emit_mma(lhs.dtype, fragment, column, accumulators) for column, accumulators in pairs]
                )

    def iterate_results(self) -> Iterator[tuple[AffineExpr, AffineExpr, Value]]:
        """This thread's results, each with its row and its columns in the tile."""
        group, thread_in_group = divmod(self.kernel.thread_id % WARP_SIZE, 4)
        for row, fragments in self._rows:
            for index, accumulators in enumerate(fragments.load()):
                columns = self._column + index * MMA_N + thread_in_group * 2 + make_ramp(2)
                yield from (
                    (row + group + 8 * half, columns, tensor_cores.get_accumulator_pair(accumulators, half))
                    for half in (0, 1)
                )


class _SimtOperandLoader:
    """The rows or the columns that one thread has, chosen so that it reads vectors without bank conflicts."""

    def __init__(self, tile: SharedTile, thread_index: AffineExpr) -> None:
        self.tile, self.line_count = tile, tile.outer // _THREADS_PER_DIMENSION
        self.k_step = VECTOR_BYTES // tile.buffer.dtype.itemsize
        self.vector_width = 1 if tile.is_k_minor else min(self.k_step, self.line_count)
        self.lines = [
            (thread_index + index // self.vector_width * _THREADS_PER_DIMENSION) * self.vector_width
            + index % self.vector_width
            for index in range(self.line_count)
        ]

    def load_values(self, stage: AffineExpr, k: AffineExpr) -> list[list[Value]]:
        """Returns the values indexed by k step, then by line."""
        tile, steps = self.tile, range(self.k_step)
        if tile.is_k_minor:
            vectors = [tile.buffer.load(tile.get_index(stage, line, k + make_ramp(self.k_step))) for line in self.lines]
            return [[vector.extract_lane(step) for vector in vectors] for step in steps]
        starts, lane_range = self.lines[:: self.vector_width], range(self.vector_width)
        vectors_by_k = (
            [
                tile.buffer.load(tile.get_index(stage, start + make_ramp(self.vector_width), k + step))
                for start in starts
            ]
            for step in steps
        )
        return [[vector.extract_lane(lane) for vector in vectors for lane in lane_range] for vectors in vectors_by_k]


class SimtMma:
    def __init__(self, kernel: KernelBuilder, lhs: SharedTile, rhs: SharedTile) -> None:
        self.kernel = kernel
        self._lhs, self._rhs = (
            _SimtOperandLoader(lhs, kernel.thread_id // _THREADS_PER_DIMENSION),
            _SimtOperandLoader(rhs, kernel.thread_id % _THREADS_PER_DIMENSION),
        )
        zero = emit_literal(kernel.builder, lhs.buffer.dtype, 0)
        self._accumulators = [[kernel.builder.create_variable(zero) for _ in self._rhs.lines] for _ in self._lhs.lines]

    def accumulate_stage(self, stage: AffineExpr) -> None:
        with self.kernel.emit_range_loop(self._lhs.tile.k // self._lhs.k_step) as index:
            k = index * self._lhs.k_step
            for rows, columns in zip(self._lhs.load_values(stage, k), self._rhs.load_values(stage, k), strict=True):
                for row, accumulators in zip(rows, self._accumulators, strict=True):
                    for column, accumulator in zip(columns, accumulators, strict=True):
                        accumulator.store(multiply_add(row, column, accumulator.load()))

    def iterate_results(self) -> Iterator[tuple[AffineExpr, AffineExpr, Value]]:
        for row, accumulators in zip(self._lhs.lines, self._accumulators, strict=True):
            yield from (
                (row, column, accumulator.load())
                for column, accumulator in zip(self._rhs.lines, accumulators, strict=True)
            )
