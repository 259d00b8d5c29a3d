"""GPU operand tiles in shared memory, and the multi-stage `cp.async` pipeline that prefetches them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.operands import (
    GemmIndex,
    GemmOperand,
    OperandAccessAnalysis,
    orient_pair,
)
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray, Mask
from thunkd_server.compiler.codegen.vectorization import ceil_div, get_aligned_vector_index
from thunkd_server.compiler.fusion.attention.shared_memory import LINE_PADDING_BYTES, compute_tile_layout

VECTOR_BYTES = 16
_LOAD_UNROLL_FACTOR = 4

PendingSharedStore = tuple[IrArray, AffineExpr, Value, Mask]
"""A store to shared memory that is deferred until after the arithmetic, to hide its load's latency."""


@dataclass(frozen=True)
class SharedTile:
    """The pipeline stages of a tile. Its lines follow the operand's minor dimension, padded against bank conflicts."""

    buffer: IrArray
    outer: int
    k: int
    is_k_minor: bool
    pitch: int

    @staticmethod
    def allocate(
        kernel: KernelBuilder,
        dtype: DType,
        sizes: tuple[int, int],
        is_k_minor: bool,
        stage_count: int,
        padding: int = LINE_PADDING_BYTES,
    ) -> "SharedTile":
        pitch, element_count = compute_tile_layout(dtype, sizes, is_k_minor, stage_count, padding)
        return SharedTile(kernel.allocate_shared_memory(dtype, element_count), *sizes, is_k_minor, pitch)

    @property
    def line_count(self) -> int:
        return self.outer if self.is_k_minor else self.k

    @property
    def line_length(self) -> int:
        return self.k if self.is_k_minor else self.outer

    def get_index(self, stage: AffineExpr, outer: AffineExpr, k: AffineExpr) -> AffineExpr:
        line, offset = orient_pair(self.is_k_minor, outer, k)
        return (stage * self.line_count + line) * self.pitch + offset

    def transpose(self) -> "SharedTile":
        return replace(self, outer=self.k, k=self.outer, is_k_minor=not self.is_k_minor)


def get_thread_vector(
    kernel: KernelBuilder, line_count: int, length: int, vector_width: int, iteration: AffineExpr
) -> tuple[AffineExpr, AffineExpr, Mask]:
    """Returns the line, offset and mask of this thread's vector in `iteration` of a block-stride loop over a matrix."""
    slot, mask = kernel.emit_bounds_check(
        iteration * kernel.context.block_size + kernel.thread_id, line_count * length // vector_width
    )
    line, index = divmod(slot, length // vector_width)
    return line, index * vector_width, mask


def emit_unrolled_loop(kernel: KernelBuilder, vector_count: int, max_unroll_factor: int) -> Iterator[list[AffineExpr]]:
    """Emits a block-stride loop over `vector_count` vectors, and yields the iterations of its unrolled body."""
    iteration_count = ceil_div(vector_count, kernel.context.block_size)
    unroll_factor = max(count for count in range(1, max_unroll_factor + 1) if iteration_count % count == 0)
    with kernel.emit_range_loop(iteration_count // unroll_factor) as group:
        yield [group * unroll_factor + iteration for iteration in range(unroll_factor)]


class TileLoader:
    """Loads tiles of an operand with all threads of the block. Out-of-bounds elements are zero."""

    def __init__(self, kernel: KernelBuilder, operand: GemmOperand, batch: AffineExpr, dtype: DType) -> None:
        self.kernel, self.operand, self.batch, self.dtype = kernel, operand, batch, dtype
        self.is_asynchronous = True  # until a fetch needs registers
        analysis = OperandAccessAnalysis(kernel.context, operand)
        self.is_k_minor = analysis.is_k_minor
        dimension = operand.get_dimension(self.is_k_minor)
        self.vector_width = math.gcd(VECTOR_BYTES // dtype.itemsize, dimension.extent)
        while self.vector_width > 1 and not analysis.is_contiguous(dimension.extent, self.vector_width):
            self.vector_width //= 2

    def get_vector_index(self, outer: AffineExpr, k: AffineExpr, mask: Mask) -> tuple[GemmIndex, Mask]:
        """Returns the index and mask of the vector that starts at (`outer`, `k`)."""
        major, minor = orient_pair(self.is_k_minor, outer, k)
        major, major_mask = self.kernel.emit_bounds_check(major, self.operand.get_dimension(not self.is_k_minor).extent)
        minor, minor_mask = get_aligned_vector_index(
            self.kernel, minor, self.vector_width, self.operand.get_dimension(self.is_k_minor).extent
        )
        gemm_index = (self.batch, *orient_pair(self.is_k_minor, major, minor))
        return gemm_index, mask & major_mask.uniform & minor_mask.uniform

    def fetch_tile(
        self, tile: SharedTile, stage: AffineExpr, outer: AffineExpr, k: AffineExpr, step_mask: Mask
    ) -> list[PendingSharedStore]:
        """Starts loading the tile at (`outer`, `k`) into `stage`. Returns the stores that are still pending."""
        vector_count = tile.line_count * tile.line_length // self.vector_width
        is_fully_unrolled = vector_count <= 2 * _LOAD_UNROLL_FACTOR * self.kernel.context.block_size
        pending_stores: list[PendingSharedStore] = []
        for iterations in emit_unrolled_loop(self.kernel, vector_count, _LOAD_UNROLL_FACTOR * (1 + is_fully_unrolled)):
            elemental = ElementalIrEmitter(self.kernel)
            for iteration in iterations:
                line, offset, in_tile = get_thread_vector(
                    self.kernel, tile.line_count, tile.line_length, self.vector_width, iteration
                )
                tile_index = orient_pair(self.is_k_minor, line, offset)
                gemm_index, mask = self.get_vector_index(
                    outer + tile_index[0], k + tile_index[1], step_mask & in_tile.uniform
                )
                linear_index = tile.get_index(stage, *tile_index)
                if not self._try_copy_async(elemental, gemm_index, mask, tile.buffer, linear_index, in_tile):
                    self.is_asynchronous = False
                    value = self.operand.emit_read(elemental, gemm_index, mask, self.dtype)
                    pending_stores.append((tile.buffer, linear_index + make_ramp(self.vector_width), value, in_tile))
            if not is_fully_unrolled:
                flush_pending_stores(pending_stores)
                pending_stores = []
        return pending_stores

    def _try_copy_async(
        self,
        elemental: ElementalIrEmitter,
        gemm_index: GemmIndex,
        mask: Mask,
        tile: IrArray,
        linear_index: AffineExpr,
        in_tile: Mask,
    ) -> bool:
        """Copies a vector with `cp.async` if it is contiguous and aligned in memory. Returns whether it did."""
        size, builder = self.vector_width * self.dtype.itemsize, self.kernel.builder
        location = (
            self.operand.value.shape.dtype is self.dtype
            and size >= 4
            and self.operand.find_in_memory(elemental, gemm_index, mask)
        )
        if not location:
            return False
        buffer, source, mask = location
        start, stride = source.match_ramp() or (source, 0)
        if mask.per_lane or (self.vector_width > 1 and stride != 1) or buffer.get_alignment(start) % size:
            return False
        address, name = (
            buffer.emit_address(start),
            f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global.{size}",
        )
        arguments = str(address)
        if mask.uniform:  # a copy of no bytes fills its target with zeros
            name += ".s"
            arguments += f", {mask.uniform.select(builder.constant('i32', size), 0)}"
        with builder.emit_if(in_tile.uniform):
            builder.emit_line(f"call void @llvm.nvvm.{name}({tile.emit_address(linear_index)}, {arguments})")
        return True


def flush_pending_stores(pending_stores: Sequence[PendingSharedStore]) -> None:
    for buffer, linear_index, value, mask in pending_stores:
        buffer.store(linear_index, value, mask)


FetchCallback = Callable[[AffineExpr, AffineExpr, Mask], list[PendingSharedStore]]
"""Takes (stage, step, step_mask) and starts loading the step's tiles into the stage."""


@contextmanager
def emit_pipelined_loop(
    kernel: KernelBuilder, stage_count: int, step_count: AffineExpr, fetch: FetchCallback
) -> Iterator[tuple[AffineExpr, AffineExpr]]:
    """Emits a software-pipelined loop, and yields each step and the stage that holds its tiles.

    Afterwards all stages are free.
    """
    builder = kernel.builder

    def start_fetch(step: AffineExpr) -> list[PendingSharedStore]:
        step_mask = ALL_TRUE_MASK if step.high < step_count.low else Mask(step.emit(builder) < step_count.emit(builder))
        pending_stores = fetch(step % stage_count, step, step_mask)
        builder.emit_line("call void @llvm.nvvm.cp.async.commit.group()")
        return pending_stores

    with kernel.emit_range_loop(max(stage_count - 1, 1)) as step:
        flush_pending_stores(start_fetch(step))
    with kernel.emit_range_loop(step_count.high, ZERO, step_count if step_count.terms else None) as step:
        builder.emit_line(f"call void @llvm.nvvm.cp.async.wait.group(i32 {max(stage_count - 2, 0)})")
        kernel.emit_barrier()
        pending_stores = start_fetch(step + (stage_count - 1)) if stage_count > 1 else []
        yield step, step % stage_count
        flush_pending_stores(pending_stores)
    builder.emit_line("call void @llvm.nvvm.cp.async.wait.group(i32 0)")
    kernel.emit_barrier()


@contextmanager
def scope_shared_memory(kernel: KernelBuilder) -> Iterator[Callable[[], None]]:
    """Yields a function that releases the shared memory allocated in this scope for reuse."""
    start = peak = kernel.shared_bytes

    def release() -> None:
        nonlocal peak
        peak, kernel.shared_bytes = max(peak, kernel.shared_bytes), start

    yield release
    kernel.shared_bytes = max(peak, kernel.shared_bytes)
