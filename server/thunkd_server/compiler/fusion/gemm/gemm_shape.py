"""The shape of a dot or convolution as a batched GEMM."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

MIN_TF32_MACS = 2**24
"""Multiply-adds. A smaller GEMM gains nothing from TF32, so it keeps full f32 precision."""

_TILE_SIZE = 128


@dataclass(frozen=True)
class GemmShape:
    """`batch` multiplications of an m by k matrix and a k by n matrix."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def multiply_adds(self) -> int:
        return self.batch * self.m * self.n * self.k


@dataclass(frozen=True)
class DotOperand:
    """An operand of a dot, with its batch, free and contracting dimensions."""

    value: Instruction
    batch: Dims
    free: Dims
    contracting: Dims

    def get_sizes(self, axes: Iterable[int]) -> Dims:
        return tuple(self.value.shape.dims[axis] for axis in axes)

    def get_size(self, axes: Iterable[int]) -> int:
        return math.prod(self.get_sizes(axes))


def get_dot_operands(dot: Instruction) -> tuple[DotOperand, DotOperand]:
    def create_operand(value: Instruction, batch: Dims, contracting: Dims) -> DotOperand:
        return DotOperand(value, batch, remove_dims(tuple(range(value.shape.rank)), batch + contracting), contracting)

    (lhs, rhs), dims = dot.operands, dot.attrs["dims"]
    # Contracting pairs may be in any order; strides can describe only the operands' physical order.
    pairs = sorted(zip(dims.lhs_contracting, dims.rhs_contracting, strict=True))
    left, right = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    return create_operand(lhs, dims.lhs_batch, left), create_operand(rhs, dims.rhs_batch, right)


def get_gemm_shape(gemm: Instruction) -> GemmShape:
    """A convolution is an implicit GEMM: a batch per group, a row per output position, a column per output feature."""
    if gemm.opcode == "dot":
        lhs, rhs = get_dot_operands(gemm)
        return GemmShape(
            lhs.get_size(lhs.batch), lhs.get_size(lhs.free), rhs.get_size(rhs.free), lhs.get_size(lhs.contracting)
        )
    groups = gemm.attrs["feature_groups"] * gemm.attrs["batch_groups"]
    features = gemm.shape.dims[gemm.attrs["dims"].output_feature]
    return GemmShape(groups, gemm.shape.size // features, features // groups, gemm.operands[1].shape.size // features)


def count_gemm_operand_evaluations(gemm: Instruction, operand_index: int) -> int:
    """A kernel evaluates each element once for each tap that reads it and each tile of the other operand."""
    shape, size = get_gemm_shape(gemm), gemm.operands[operand_index].shape.size
    free_size, other_free_size = (shape.n, shape.m) if operand_index else (shape.m, shape.n)
    return max(size, shape.batch * free_size * shape.k * math.ceil(other_free_size / _TILE_SIZE))


def can_use_tf32(gemm: Instruction) -> bool:
    is_f32 = gemm.operands[0].shape.dtype is gemm.shape.dtype is DType.F32
    return is_f32 and gemm.attrs["precision"] == "default" and get_gemm_shape(gemm).multiply_adds >= MIN_TF32_MACS


def get_tensor_core_type(gemm: Instruction) -> DType | None:
    """The type in which the tensor cores can take the operands, where F32 stands for TF32."""
    source = gemm.operands[0].shape.dtype
    if source.is_float and source.bits < 32 and get_accumulator_type(gemm) is DType.F32:
        return DType.BF16 if source is DType.BF16 else DType.F16
    if source.is_integer and source.bits <= 8 and get_accumulator_type(gemm).bits == 32:
        return DType.S8 if source.is_signed else DType.U8
    return DType.F32 if can_use_tf32(gemm) else None


def get_accumulator_type(gemm: Instruction) -> DType:
    """Returns the type in which `gemm` multiplies and accumulates."""
    source, result = gemm.operands[0].shape.dtype, gemm.shape.dtype
    if not result.is_float:
        return result if result.bits >= 32 else DType.S32
    return DType.F64 if DType.F64 in (source, result) else DType.F32
