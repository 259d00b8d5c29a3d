"""Host GEMM packing: copies blocks of an operand into the layout that the microkernel reads fastest."""

import itertools
import operator
from dataclasses import dataclass, replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.index_range import IndexRange
from thunkd_server.compiler.codegen.emitters.gemm.operands import GemmOperand, OperandAccessAnalysis, orient_pair
from thunkd_server.compiler.codegen.emitters.transpose import transpose_vectors
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray
from thunkd_server.compiler.codegen.vectorization import ceil_div, next_power_of_two

_CACHE_LINE_BYTES = 64
_ALIASING_BYTES = 512  # strides that are a multiple of this cause cache set conflicts
_MAX_UNPACKED_K = 32
_MIN_PREFETCHED_BYTES = 256 << 10


@dataclass(frozen=True)
class StridedMatrix:
    """A matrix in memory."""

    buffer: IrArray
    origin: AffineExpr
    outer_stride: int
    k_stride: int

    def get_index(self, outer: AffineExpr, k: AffineExpr) -> AffineExpr:
        return self.origin + outer * self.outer_stride + k * self.k_stride

    def shift_origin(self, outer: AffineExpr, k: AffineExpr) -> "StridedMatrix":
        return replace(self, origin=self.get_index(outer, k))


def allocate_local_matrix(
    kernel: KernelBuilder, dtype: DType, line_count: int, length: int, vector_width: int
) -> StridedMatrix:
    """Allocates `line_count` lines of `length` elements, each padded to a multiple of `vector_width`."""
    pitch = ceil_div(length, vector_width) * vector_width
    if pitch * dtype.itemsize % _ALIASING_BYTES == 0:
        pitch += _CACHE_LINE_BYTES // dtype.itemsize
    return StridedMatrix(kernel.allocate_shared_memory(dtype, line_count * pitch), ZERO, pitch, 1)


def can_read_scalars_in_place(strides: tuple[int, int] | None, dtype: DType, k: int) -> bool:
    return strides is not None and (strides[1] * dtype.itemsize <= _CACHE_LINE_BYTES or k <= _MAX_UNPACKED_K)


class PanelPacker:
    """Returns blocks of one matrix of an operand's batch: in place if that is as fast, otherwise as packed copies."""

    def __init__(
        self, kernel: KernelBuilder, operand: GemmOperand, batch: AffineExpr, dtype: DType, vector_width: int
    ) -> None:
        self.kernel, self.operand, self.batch, self.dtype, self.vector_width = (
            kernel,
            operand,
            batch,
            dtype,
            vector_width,
        )
        self._analysis = OperandAccessAnalysis(kernel.context, operand)
        self._strides = self._analysis.get_strides(dtype)

    def pack_lhs(self, rows: IndexRange, k_range: IndexRange) -> StridedMatrix:
        """Returns a block of the operand whose elements are broadcast one by one, which may have any layout."""
        if can_read_scalars_in_place(self._strides, self.dtype, k_range.max_length):
            return self._view_in_place(rows, k_range)
        return self._copy_block(rows, k_range)

    def pack_rhs(self, columns: IndexRange, k_range: IndexRange, width: int, is_reused: bool) -> StridedMatrix:
        """Returns a panel of the operand that is read as vectors: `width` consecutive columns at each k."""
        vector_width, strides = self.vector_width, self._strides or (0, 0)
        if strides[0] == 1 and columns.length == AffineExpr(width) and (strides[1] <= 2 * width or not is_reused):
            return self._view_in_place(columns, k_range)
        if not self._analysis.is_k_minor:
            return self._copy_block(columns, k_range, width)
        is_aligned = columns.length.alignment % vector_width == 0 == k_range.length.alignment % vector_width
        source = (
            self._view_in_place(columns, k_range)
            if strides[1] == 1 and is_aligned
            else self._copy_block(columns, k_range, width)
        )
        return self._transpose_block(source, columns, k_range, width)

    def get_prefetch_source(self, columns: IndexRange, k_range: IndexRange, width: int) -> StridedMatrix | None:
        """Returns the block in place if its stride is too large for the hardware prefetcher, else None."""
        is_large = self.operand.value.shape.nbytes >= _MIN_PREFETCHED_BYTES
        if is_large and self._strides and self._strides[0] == 1 and self._strides[1] > 2 * width:
            return self._view_in_place(columns, k_range)
        return None

    def _view_in_place(self, outer: IndexRange, k_range: IndexRange) -> StridedMatrix:
        location = self.operand.find_in_memory(ElementalIrEmitter(self.kernel), (self.batch, ZERO, ZERO), ALL_TRUE_MASK)
        assert location and self._strides
        return StridedMatrix(location[0], location[1], *self._strides).shift_origin(outer.start, k_range.start)

    def _copy_block(self, outer: IndexRange, k_range: IndexRange, width: int = 0) -> StridedMatrix:
        """Copies a block, keeping the operand's minor dimension."""
        is_k_minor, sizes = self._analysis.is_k_minor, (width or outer.max_length, k_range.max_length)
        major, minor = (outer, k_range) if is_k_minor else (k_range, outer)
        copy = allocate_local_matrix(
            self.kernel, self.dtype, *(sizes if is_k_minor else sizes[::-1]), self.vector_width
        )
        vector_width, contiguous_size = self._choose_vector_shape(minor.max_length)
        with major.iterate_offsets() as line:
            for offsets, mask in minor.iterate_unrolled_vectors(vector_width, contiguous_size):
                gemm_index = (self.batch, *orient_pair(is_k_minor, major.start + line, minor.start + offsets))
                value = self.operand.emit_read(ElementalIrEmitter(self.kernel), gemm_index, mask, self.dtype)
                copy.buffer.store(copy.get_index(line, offsets), value, mask)
        return copy if is_k_minor else replace(copy, outer_stride=1, k_stride=copy.outer_stride)

    def _choose_vector_shape(self, length: int) -> tuple[int, int]:
        """Returns the widest vector that is read contiguously, and the contiguous size that it must not cross (0 for
        none).
        """
        dimension = self.operand.get_dimension(self._analysis.is_k_minor)
        max_width = min(self.vector_width, next_power_of_two(length))
        contiguous_sizes = sorted(
            set(itertools.accumulate(reversed(dimension.dims), operator.mul)) - {1, dimension.extent}
        )
        # The smallest size that fills a vector has the simplest addresses; else the largest wastes the fewest lanes.
        contiguous_sizes = [contiguous_size for contiguous_size in contiguous_sizes if contiguous_size >= max_width] + [
            contiguous_size for contiguous_size in reversed(contiguous_sizes) if contiguous_size < max_width
        ]
        shapes = [
            (min(max_width, next_power_of_two(contiguous_size)), contiguous_size)
            for contiguous_size in contiguous_sizes
        ]
        shapes.insert(int(bool(contiguous_sizes) and contiguous_sizes[0] % max_width == 0), (max_width, 0))
        shapes += [(vector_width, 0) for vector_width in (8, 4) if vector_width < max_width]
        contiguous = (shape for shape in shapes if self._analysis.is_contiguous(shape[1] or dimension.extent, shape[0]))
        return next(contiguous, (max_width, 0))

    def _transpose_block(
        self, source: StridedMatrix, columns: IndexRange, k_range: IndexRange, width: int
    ) -> StridedMatrix:
        vector_width = self.vector_width
        panel = allocate_local_matrix(
            self.kernel, self.dtype, ceil_div(k_range.max_length, vector_width) * vector_width, width, vector_width
        )
        with columns.iterate_blocks(vector_width) as column_block, k_range.iterate_blocks(vector_width) as k_block:
            column, k_offset = column_block.start - columns.start, k_block.start - k_range.start
            lines = [
                source.buffer.load(source.get_index(column + line, k_offset + make_ramp(vector_width)))
                for line in range(vector_width)
            ]
            for line, value in enumerate(transpose_vectors(lines)):
                panel.buffer.store(panel.get_index(k_offset + line, column + make_ramp(vector_width)), value)
        return replace(panel, outer_stride=1, k_stride=panel.outer_stride)
