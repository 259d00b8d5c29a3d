"""cuBLASLt as a backend: rewrites a dot to a GEMM (opcode `product`)."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.backends.gemm_sites import GemmSite, estimate_copy
from thunkd_server.compiler.backends.interface import Backend
from thunkd_server.compiler.fusion.configs import Config, CublasLtConfig
from thunkd_server.compiler.fusion.gemm.dot_strength_reduction import is_gemv
from thunkd_server.compiler.fusion.gemm.gemm_shape import DotOperand, can_use_tf32, get_dot_operands, get_gemm_shape
from thunkd_server.compiler.fusion.gemm.strided_view import iter_strided_views
from thunkd_server.compiler.passes.op_builder import HloOp, full
from thunkd_server.compiler.performance.gemm import describe_library_workload
from thunkd_server.compiler.performance.model import Estimate, add_estimates, estimate_time
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.loop_unrolling import POINTER_ALIGNMENT
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Instruction

F8_TYPES = (DType.F8E4M3FN, DType.F8E5M2)
_F8_RESULT_TYPES = (DType.BF16, DType.F16, DType.F32)
_MIN_F8_CAPABILITY = 89
_TYPES = {
    *((dtype, dtype) for dtype in (DType.BF16, DType.F16, DType.F32, DType.F64)),
    *((dtype, DType.F32) for dtype in (DType.BF16, DType.F16)),
    (DType.S8, DType.S32),
}
_ALGORITHM_COUNT = 6
_BASE_WORKSPACE_BYTES = 1 << 20
_MAX_WORKSPACE_BYTES = 16 << 20
_TILE_ELEMENTS = 128 * 128


class _GemmOperands(NamedTuple):
    factors: tuple[DotOperand, ...]
    scales: tuple[Instruction | None, ...] = (None, None)  # scalars that multiply f8 factors

    @property
    def is_8_bit(self) -> bool:
        return self.factors[0].value.shape.dtype.bits == 8


class _LibraryOperand(NamedTuple):
    array: Instruction
    strides: tuple[int, ...]  # batch, free and contracting
    is_copy: bool


class CublasLtBackend(Backend[GemmSite]):
    def list_configs(self, site: GemmSite) -> Sequence[Config]:
        if site.hero.opcode != "dot" or self._find_operands(site.hero) is None:
            return []
        configs = [CublasLtConfig(rank) for rank in range(_ALGORITHM_COUNT)]
        return configs + [CublasLtConfig(fuses_epilogue=False)] * _has_foldable_epilogue(site)

    def get_family(self, site: GemmSite, config: Config) -> KernelFamily:
        return KernelFamily.CUBLASLT

    def estimate_time(self, site: GemmSite, config: Config) -> Estimate:
        assert isinstance(config, CublasLtConfig)
        gpu, operands = self.target.gpu, self._find_operands(site.hero)
        assert operands
        folds_epilogue = config.fuses_epilogue and _has_foldable_epilogue(site)
        gemm = site.describe_gemm(operands.is_8_bit, folds_epilogue)
        if operands.is_8_bit:
            gemm = dataclasses.replace(gemm, core_type=operands.factors[0].value.shape.dtype)
        steps = [] if folds_epilogue else site.estimate_epilogue_kernel(gpu)
        is_aligned = True
        for operand in operands.factors:
            matrix = _find_matrix(operand, operands.is_8_bit)
            steps += (
                site.estimate_operand_kernel(operand.value, gpu) or [estimate_copy(operand.value, gpu)] * matrix.is_copy
            )
            is_aligned &= max(matrix.strides[1:]) * operand.value.shape.dtype.itemsize % POINTER_ALIGNMENT == 0
        workload = describe_library_workload(gemm, is_aligned)
        if is_gemv(site.hero):  # its kernels for these do not pad the vector to a tile
            workload = dataclasses.replace(workload, efficiency=1)
        return add_estimates([estimate_time(workload, gpu), *steps])

    def get_workspace_bytes(self, site: GemmSite, config: Config) -> int:
        """Reserves split-K partial sums if the result's tiles alone would leave most SMs idle."""
        gemm_shape = get_gemm_shape(site.hero)
        element_count = gemm_shape.batch * gemm_shape.m * gemm_shape.n
        split_k = min(self.target.gpu.sm_count * _TILE_ELEMENTS // element_count, gemm_shape.k // 1024)
        return min(_MAX_WORKSPACE_BYTES, _BASE_WORKSPACE_BYTES + (4 * element_count * split_k if split_k > 1 else 0))

    def lower(self, site: GemmSite, config: Config) -> Instruction:
        dot, operands = site.hero, self._find_operands(site.hero)
        assert operands
        gemm_shape = get_gemm_shape(dot)
        lhs, rhs = (_find_matrix(operand, operands.is_8_bit) for operand in operands.factors)
        batch_stride, column_stride, row_stride = rhs.strides
        scales = [convert_scale(scale) for scale in operands.scales] if any(operands.scales) else []
        return create_instruction(
            "product",
            lhs.array,
            rhs.array,
            *scales,
            shape=dot.shape,
            **vars(gemm_shape),
            lhs_strides=lhs.strides,
            rhs_strides=(batch_stride, row_stride, column_stride),
            result_strides=(gemm_shape.m * gemm_shape.n, gemm_shape.n, 1),
            has_scales=bool(scales),
            tf32=can_use_tf32(dot) and not operands.is_8_bit,
            config=config,
            workspace_bytes=self.get_workspace_bytes(site, config),
        )

    def _find_operands(self, dot: Instruction) -> _GemmOperands | None:
        """None if cuBLASLt cannot compute the dot."""
        gemm_shape, factors = get_gemm_shape(dot), get_dot_operands(dot)
        if max(gemm_shape.batch, gemm_shape.m, gemm_shape.n, gemm_shape.k) >= 2**31:
            return None
        fits_8_bit_kernels = gemm_shape.n % POINTER_ALIGNMENT == gemm_shape.k % POINTER_ALIGNMENT == 0
        if fits_8_bit_kernels and self.target.capability >= _MIN_F8_CAPABILITY and dot.shape.dtype in _F8_RESULT_TYPES:
            (lhs, lhs_scale), (rhs, rhs_scale) = map(_match_f8_operand, factors)
            types = {lhs.value.shape.dtype, rhs.value.shape.dtype}
            # The tensor cores add f8 products in fewer bits than f32 has, so the highest precision rules them out.
            if DType.F8E4M3FN in types and types <= set(F8_TYPES) and dot.attrs["precision"] == "default":
                return _GemmOperands((lhs, rhs), (lhs_scale, rhs_scale))
        operand_type = dot.operands[0].shape.dtype
        is_supported = (operand_type, dot.shape.dtype) in _TYPES and (operand_type.bits > 8 or fits_8_bit_kernels)
        return _GemmOperands(factors) if is_supported else None


def match_scaled_value(value: Instruction) -> tuple[Instruction, Instruction | None]:
    """Splits multiply(x, broadcast(scalar)) into (x, scalar). Returns (`value`, None) for anything else."""
    if value.opcode == "multiply":
        for array, scale in (value.operands, value.operands[::-1]):
            if scale.opcode == "broadcast" and not scale.operands[0].shape.dims:
                return array, scale.operands[0]
    return value, None


def convert_scale(scale: Instruction | None) -> Instruction:
    return (HloOp(scale).astype(DType.F32) if scale else full(1, DType.F32)).instruction


def _match_f8_operand(operand: DotOperand) -> tuple[DotOperand, Instruction | None]:
    """Looks through convert(x) and convert(x) * scale, with x in f8."""
    value, scale = match_scaled_value(operand.value)
    if (
        value.opcode == "convert"
        and value.operands[0].shape.dtype in F8_TYPES
        and value.shape.dtype in _F8_RESULT_TYPES
    ):
        return dataclasses.replace(operand, value=value.operands[0]), scale
    return operand, None


def _find_matrix(operand: DotOperand, needs_contiguous_k: bool) -> _LibraryOperand:
    """A view of `operand`, or a transposed copy if no view has strides that cuBLASLt takes."""
    groups = (operand.batch, operand.free, operand.contracting)
    for view in iter_strided_views(operand.value):
        group_subdimensions = [view.get_subdims(axes) for axes in groups]
        strides = tuple(subdimensions[0].stride if subdimensions else 0 for subdimensions in group_subdimensions)
        if needs_contiguous_k:
            is_usable = strides[2] == 1 and strides[0] % POINTER_ALIGNMENT == strides[1] % POINTER_ALIGNMENT == 0
        else:
            is_usable = 1 in strides[1:]
        if is_usable and all(len(subdimensions) <= 1 for subdimensions in group_subdimensions):
            return _LibraryOperand(view.array, strides, False)
    copy = HloOp(operand.value).transpose(axis for axes in groups for axis in axes)
    k = operand.get_size(operand.contracting)
    return _LibraryOperand(copy.instruction, (operand.get_size(operand.free) * k, k, 1), True)


def _has_foldable_epilogue(site: GemmSite) -> bool:
    """Whether cublaslt_epilogues.py can fold every opcode in the epilogue."""
    opcodes = {instruction.opcode for instruction in site.epilogue} - {"reshape", "broadcast", "constant"}
    dtype, operand_type = site.hero.shape.dtype, site.hero.operands[0].shape.dtype
    foldable = {"multiply" if operand_type in F8_TYPES else "add"} | ({"convert"} if operand_type.bits < 32 else set())
    return dtype.is_float and dtype.bits >= 32 and len(site.outputs) == 1 and bool(opcodes) and opcodes <= foldable
