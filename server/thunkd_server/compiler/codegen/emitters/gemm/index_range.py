"""Index ranges that a host task iterates over, whose bounds may be known only at run time."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from thunkd_server.compiler.codegen.index import (
    ZERO,
    AffineExpr,
    get_index_type,
    make_masked_ramp,
    make_ramp,
    make_symbol,
)
from thunkd_server.compiler.codegen.kernel import KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.vectorization import ceil_div, emit_vector_loop, get_vector_index

_MAX_UNROLLED_VECTORS = 24


@dataclass(frozen=True)
class IndexRange:
    kernel: KernelBuilder
    start: AffineExpr
    length: AffineExpr

    @staticmethod
    def from_extent(kernel: KernelBuilder, extent: int) -> "IndexRange":
        return IndexRange(kernel, ZERO, AffineExpr(extent))

    @property
    def max_length(self) -> int:
        return self.length.high

    def get_block(self, index: AffineExpr, size: int) -> "IndexRange":
        """Returns block `index` of the consecutive blocks of `size`. The last may be shorter."""
        offset, builder = index * size, self.kernel.builder
        if size >= self.max_length:
            return self
        if self.length.alignment % size == 0:
            return IndexRange(self.kernel, self.start + offset, AffineExpr(size))
        alignment = math.gcd(size, self.length.alignment)
        aligned_count = builder.emit_intrinsic(
            "smin", ((self.length - offset) // alignment).emit(builder), size // alignment
        )
        return IndexRange(
            self.kernel, self.start + offset, make_symbol(aligned_count, size // alignment + 1) * alignment
        )

    @contextmanager
    def iterate_blocks(self, size: int) -> Iterator["IndexRange"]:
        with self._iterate_block_indices(size) as index:
            yield self.get_block(index, size)

    @contextmanager
    def iterate_offsets(self) -> Iterator[AffineExpr]:
        with self._iterate_block_indices(1) as offset:
            yield offset

    @contextmanager
    def _iterate_block_indices(self, size: int) -> Iterator[AffineExpr]:
        stop = (self.length + (size - 1)) // size if self.length.terms else None
        with self.kernel.emit_range_loop(ceil_div(self.max_length, size), ZERO, stop) as index:
            yield index

    def iterate_vectors(self, vector_width: int, contiguous_size: int = 0) -> Iterator[tuple[AffineExpr, Mask]]:
        """Emits a vectorized loop over the offsets from `start`.

        No vector crosses a multiple of a nonzero `contiguous_size`.
        """
        builder = self.kernel.builder
        if contiguous_size and self.start.alignment % contiguous_size == 0 == self.length.alignment % contiguous_size:
            with self._iterate_block_indices(contiguous_size) as index:
                yield from (
                    (index * contiguous_size + offsets, mask)
                    for offsets, mask in emit_vector_loop(self.kernel, contiguous_size, vector_width)
                )
            return
        if contiguous_size and (contiguous_size % vector_width or self.start.alignment % vector_width):
            yield from self._iterate_unaligned_vectors(vector_width, contiguous_size)
            return
        with self._iterate_block_indices(vector_width) as index:
            offsets = index * vector_width + make_ramp(vector_width)
            if self.length.alignment % vector_width == 0:
                yield offsets, ALL_TRUE_MASK
            else:
                in_bounds = offsets.emit(builder, "i32") < self.length.emit(builder, "i32")
                yield (
                    make_masked_ramp((index * vector_width).emit(builder), vector_width, self.max_length),
                    Mask(per_lane=in_bounds),
                )

    def iterate_unrolled_vectors(self, vector_width: int, contiguous_size: int) -> Iterator[tuple[AffineExpr, Mask]]:
        """As `iterate_vectors`, but fully unrolled if the range is static and short, so that its divisions
        constant-fold.
        """
        is_static = (
            contiguous_size and self.start == ZERO and not self.length.terms and self.max_length % contiguous_size == 0
        )
        if (
            not is_static
            or self.max_length // contiguous_size * ceil_div(contiguous_size, vector_width) > _MAX_UNROLLED_VECTORS
        ):
            yield from self.iterate_vectors(vector_width, contiguous_size)
            return
        for first, step in itertools.product(
            range(0, self.max_length, contiguous_size), range(ceil_div(contiguous_size, vector_width))
        ):
            offsets, mask = get_vector_index(self.kernel, AffineExpr(step), vector_width, contiguous_size)
            yield offsets + first, mask

    def _iterate_unaligned_vectors(self, vector_width: int, contiguous_size: int) -> Iterator[tuple[AffineExpr, Mask]]:
        kernel, builder, stop = self.kernel, self.kernel.builder, self.start + self.length
        index_type = get_index_type(0, stop.high + contiguous_size + vector_width)
        with kernel.emit_range_loop(
            ceil_div(stop.high, contiguous_size),
            self.start // contiguous_size,
            (stop + (contiguous_size - 1)) // contiguous_size,
        ) as index:
            low = builder.emit_intrinsic("smax", (self.start - index * contiguous_size).emit(builder, index_type), 0)
            high = builder.emit_intrinsic(
                "smin", (stop - index * contiguous_size).emit(builder, index_type), contiguous_size
            )
            with builder.emit_for(low, high, vector_width) as first:
                offsets = make_masked_ramp(first, vector_width, contiguous_size)
                yield (
                    index * contiguous_size + offsets - self.start,
                    Mask(per_lane=offsets.emit(builder, index_type) < high),
                )
