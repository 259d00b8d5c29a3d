"""The operands of a GEMM as matrices, whatever instructions compute them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import Condition, ElementalIrEmitter
from thunkd_server.compiler.codegen.index import (
    AffineExpr,
    Index,
    delinearize_index,
    make_masked_ramp,
    make_ramp,
    make_symbol,
)
from thunkd_server.compiler.codegen.kernel import FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, IrArray, Mask
from thunkd_server.compiler.codegen.type_conversion import convert, emit_literal
from thunkd_server.compiler.fusion.gemm.gemm_shape import DotOperand
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.ir import Instruction

GemmIndex = tuple[AffineExpr, AffineExpr, AffineExpr]
"""(batch, outer, k). k is the contracting index; outer is a row (lhs) or a column (rhs) of the result."""


@dataclass(frozen=True)
class CollapsedDimension:
    """One dimension of a matrix: several array dimensions collapsed in row-major order."""

    dims: Dims

    @property
    def extent(self) -> int:
        return math.prod(self.dims)

    @property
    def minor_extent(self) -> int:
        """The size of the most minor dimension that is larger than 1."""
        return next((size for size in reversed(self.dims) if size > 1), 1)

    def delinearize_index(self, linear_index: AffineExpr) -> Index:
        return delinearize_index(linear_index, self.dims)


@dataclass(frozen=True)
class GemmOperand:
    value: Instruction
    batch_size: int
    outer: CollapsedDimension
    k: CollapsedDimension
    map_index: Callable[[ElementalIrEmitter, GemmIndex, list[Condition]], Index]
    """Maps a GemmIndex to an index of `value`, and appends the conditions that it is not padding."""

    def get_dimension(self, is_k_minor: bool) -> CollapsedDimension:
        return self.k if is_k_minor else self.outer

    def transpose(self) -> "GemmOperand":
        def map_index(elemental: ElementalIrEmitter, gemm_index: GemmIndex, conditions: list[Condition]) -> Index:
            return self.map_index(elemental, (gemm_index[0], gemm_index[2], gemm_index[1]), conditions)

        return replace(self, outer=self.k, k=self.outer, map_index=map_index)

    def emit_read(self, elemental: ElementalIrEmitter, gemm_index: GemmIndex, mask: Mask, dtype: DType) -> Value:
        """Emits the element at `gemm_index` as `dtype`: zero in the padding and where `mask` is off."""
        conditions: list[Condition] = [
            value_or_index for value_or_index in (mask.uniform, mask.per_lane) if value_or_index
        ]
        index, operand_type = self.map_index(elemental, gemm_index, conditions), self.value.shape.dtype
        value = elemental.emit_element_or_default(
            self.value, index, conditions, emit_literal(elemental.builder, operand_type, 0)
        )
        return convert(value, operand_type, dtype, elemental.on_gpu).splat(
            max(value_or_index.vector_width for value_or_index in gemm_index)
        )

    def find_in_memory(
        self, elemental: ElementalIrEmitter, gemm_index: GemmIndex, mask: Mask
    ) -> tuple[IrArray, AffineExpr, Mask] | None:
        """Returns the array, linear index and validity mask of `gemm_index`, or None if the operand is computed."""
        conditions: list[Condition] = []
        index = self.map_index(elemental, gemm_index, conditions)
        for condition in conditions:
            if condition is not True:
                mask &= condition or elemental.builder.constant("i1", 0)
        with elemental.use_mask(mask):
            location = elemental.find_in_memory(self.value, index)
        return location and (*location, mask)


def make_gemm_operand(dot_operand: DotOperand) -> GemmOperand:
    groups = (dot_operand.batch, dot_operand.free, dot_operand.contracting)
    batch, outer, k = dimensions = [CollapsedDimension(dot_operand.get_sizes(axes)) for axes in groups]

    def map_index(_: ElementalIrEmitter, gemm_index: GemmIndex, __: list[Condition]) -> Index:
        indices = (
            dimension.delinearize_index(component) for dimension, component in zip(dimensions, gemm_index, strict=True)
        )
        return sort_by_axis(
            [axis for axes in groups for axis in axes], [component for index in indices for component in index]
        )

    return GemmOperand(dot_operand.value, batch.extent, outer, k, map_index)


def sort_by_axis(axes: Sequence[int], coordinates: Sequence[AffineExpr]) -> Index:
    return tuple(coordinates[axes.index(axis)] for axis in range(len(axes)))


def orient_pair[T](is_k_minor: bool, major: T, minor: T) -> tuple[T, T]:
    """Converts (major, minor) to (outer, k). It is its own inverse."""
    return (major, minor) if is_k_minor else (minor, major)


class OperandAccessAnalysis:
    """Finds an operand's contiguous dimension by emitting trial reads into a discarded kernel."""

    def __init__(self, context: FusionEmitterContext, operand: GemmOperand) -> None:
        self.operand = operand
        self._kernel = KernelBuilder(context, KernelSpec(1, 1, lambda _: None), frozenset())
        self._strided_size = 0
        self.elemental = ElementalIrEmitter(self._kernel)
        self._tracing_emitter = ElementalIrEmitter(self._kernel)
        for parameter in context.computation.parameters:
            self._trace_loads(parameter)
        k_cost, outer_cost = (
            self._estimate_read_cost(is_k_minor, operand.get_dimension(is_k_minor).minor_extent, 2)
            for is_k_minor in (True, False)
        )
        self.is_k_minor = k_cost <= outer_cost
        self._min_cost = min(k_cost, outer_cost)

    def _trace_loads(self, parameter: Instruction) -> None:
        def trace_load(linear_index: AffineExpr) -> Value:
            ramp = linear_index.match_ramp()
            self._strided_size += parameter.shape.size * (ramp is None or abs(ramp[1]) > 1)
            return self._kernel.get_operand(parameter.attrs["number"]).load(linear_index)

        self._tracing_emitter.bind(parameter, trace_load)

    def make_trial_symbol(self, name: str, extent: int) -> AffineExpr:
        return make_symbol(self._kernel.builder.get_named_value("%" + name, "i32"), extent)

    def _estimate_read_cost(self, is_k_minor: bool, contiguous_size: int, vector_width: int) -> float:
        """Returns the total size of the parameters that a vector within `contiguous_size` elements reads
        non-contiguously.
        """
        operand, extent = self.operand, self.operand.get_dimension(is_k_minor).extent
        if extent == 1:
            return float("inf")
        minor = self.make_trial_symbol("run", extent // contiguous_size) * contiguous_size
        if contiguous_size % vector_width:
            minor += make_masked_ramp(
                self._kernel.builder.get_named_value("%start", "i32"), vector_width, contiguous_size
            )
        else:
            minor += self.make_trial_symbol("vector", contiguous_size // vector_width) * vector_width + make_ramp(
                vector_width
            )
        major = self.make_trial_symbol("across", operand.get_dimension(not is_k_minor).extent)
        gemm_index = (self.make_trial_symbol("batch", operand.batch_size), *orient_pair(is_k_minor, major, minor))
        self._strided_size = 0
        self._tracing_emitter.clear_cache()
        operand.emit_read(self._tracing_emitter, gemm_index, ALL_TRUE_MASK, operand.value.shape.dtype)
        return self._strided_size

    def is_contiguous(self, contiguous_size: int, vector_width: int) -> bool:
        """Whether vectors of `vector_width` within `contiguous_size` elements of the minor dimension have the minimum
        read cost.
        """
        return self._estimate_read_cost(self.is_k_minor, contiguous_size, vector_width) <= self._min_cost

    def get_strides(self, dtype: DType) -> tuple[int, int] | None:
        """Returns the outer and k strides, or None unless the operand is a strided array of `dtype` in memory."""
        operand = self.operand
        if operand.value.shape.dtype is not dtype:
            return None
        batch = self.make_trial_symbol("batch", operand.batch_size)
        symbols = (
            self.make_trial_symbol("outer", operand.outer.extent),
            self.make_trial_symbol("depth", operand.k.extent),
        )
        origin, location = (
            operand.find_in_memory(self.elemental, (batch, *coordinates), ALL_TRUE_MASK)
            for coordinates in ((AffineExpr(), AffineExpr()), symbols)
        )
        if origin is None or location is None or location[2] != ALL_TRUE_MASK:
            return None
        offset = location[1] - origin[1]
        outer_stride, k_stride = (sum(offset.terms.get(atom, 0) for atom in symbol.terms) for symbol in symbols)
        return (outer_stride, k_stride) if offset == symbols[0] * outer_stride + symbols[1] * k_stride else None
