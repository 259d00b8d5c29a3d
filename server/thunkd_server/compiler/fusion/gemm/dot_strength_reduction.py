"""Dots that are better computed as a multiply and a reduce."""

from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind
from thunkd_server.compiler.fusion.gemm.gemm_shape import (
    DotOperand,
    get_accumulator_type,
    get_dot_operands,
    get_gemm_shape,
)
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Computation, Instruction

_MAX_UNROLLED_K = 4  # a tile of the tensor cores would be mostly padding
_MIN_LIBRARY_GEMV_MACS = 2**20  # a smaller one takes less than a launch, so only fusing it can gain anything


def is_gemv(instruction: Instruction) -> bool:
    return instruction.opcode == "dot" and 1 in (get_gemm_shape(instruction).m, get_gemm_shape(instruction).n)


def expand_small_dots(computation: Computation, target: Target) -> bool:
    """Expands the dots that are too small to need backend selection."""

    def expand_dot(dot: Instruction) -> Instruction | None:
        gemm_shape = get_gemm_shape(dot)
        if is_gemv(dot):
            has_backend_choice = (
                target.is_gpu and gemm_shape.multiply_adds >= _MIN_LIBRARY_GEMV_MACS and get_fusion_kind(dot)
            )
            return None if has_backend_choice else expand_gemv(dot)
        has_small_k = gemm_shape.k <= _MAX_UNROLLED_K and (
            target.is_gpu or min(gemm_shape.m, gemm_shape.n) <= _MAX_UNROLLED_K
        )
        return _expand_dot_to_multiply_reduce(dot) if has_small_k and get_fusion_kind(dot) else None

    return apply_rules(computation, RuleSet({"dot": [expand_dot]}))


def _expand_dot_to_multiply_reduce(dot: Instruction) -> Instruction:
    """Rewrites `dot`, whose contracting size is small, as a multiply and a reduce that any fusion can compute."""
    (lhs, rhs), dtype, rank = get_dot_operands(dot), get_accumulator_type(dot), dot.shape.rank
    k = lhs.get_size(lhs.contracting)

    def broadcast_operand(operand: DotOperand, first_free: int) -> HloOp:
        kept_dims = operand.batch + operand.free
        matrix = (
            HloOp(operand.value).transpose(kept_dims + operand.contracting).reshape((*operand.get_sizes(kept_dims), k))
        )
        axes = (*range(len(operand.batch)), *range(first_free, first_free + len(operand.free)), rank)
        return matrix.astype(dtype).broadcast((*dot.shape.dims, k), axes)

    products = broadcast_operand(lhs, len(lhs.batch)) * broadcast_operand(rhs, rank - len(rhs.free))
    return products.sum([rank]).astype(dot.shape.dtype).instruction


def expand_gemv(dot: Instruction) -> Instruction:
    """Rewrites a matrix-vector `dot` as a multiply in the matrix's layout, followed by a reduce."""
    matrix, vector = sorted(get_dot_operands(dot), key=lambda operand: -operand.get_size(operand.free))
    dtype = get_accumulator_type(dot)
    paired = dict(zip(matrix.batch + matrix.contracting, vector.batch + vector.contracting, strict=True))
    axes = sorted(paired)
    order = (*(paired[axis] for axis in axes), *vector.free)
    aligned = HloOp(vector.value).transpose(order).reshape(matrix.get_sizes(axes))
    products = HloOp(matrix.value).astype(dtype) * aligned.astype(dtype).broadcast(matrix.value.shape.dims, axes)
    sums = products.sum(sorted(matrix.contracting)) if matrix.contracting else products
    kept_dims = sorted(matrix.batch + matrix.free)
    ordered = sums.astype(dot.shape.dtype).transpose(kept_dims.index(axis) for axis in matrix.batch + matrix.free)
    return ordered.reshape(dot.shape.dims).instruction
