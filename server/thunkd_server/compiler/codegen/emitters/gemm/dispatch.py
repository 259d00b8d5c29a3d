"""Picks the kind of kernel for a dot, a convolution or attention."""

import dataclasses

from thunkd_server.compiler.codegen.emitters import loop
from thunkd_server.compiler.codegen.emitters.gemm.attention.gpu import plan_gpu_attention
from thunkd_server.compiler.codegen.emitters.gemm.attention.host import plan_host_attention
from thunkd_server.compiler.codegen.emitters.gemm.attention.spec import AttentionSpec
from thunkd_server.compiler.codegen.emitters.gemm.gpu import plan_gpu_gemm
from thunkd_server.compiler.codegen.emitters.gemm.host import plan_host_gemm
from thunkd_server.compiler.codegen.emitters.gemm.problem import make_gemm_problem
from thunkd_server.compiler.codegen.emitters.gemm.split_k_reduction import plan_split_k_reduction
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext
from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape, get_gemm_shape
from thunkd_server.executable.families import KernelFamily
from thunkd_server.hlo.ir import Instruction


def plan_attention(context: FusionEmitterContext) -> FusionEmissionPlan:
    return (plan_gpu_attention if context.on_gpu else plan_host_attention)(context, AttentionSpec(context))


def _is_depthwise(gemm: Instruction, gemm_shape: GemmShape) -> bool:
    if gemm.opcode != "convolution" or min(gemm_shape.m, gemm_shape.n) > 2:
        return False
    return gemm_shape.batch > 1 or gemm.operands[1].shape.dims[gemm.attrs["dims"].kernel_input_feature] == 1


def has_direct_kernel(gemm: Instruction, on_gpu: bool = True) -> bool:
    """Whether `gemm` has too little operand reuse for tiling, so that each output element is computed independently."""
    gemm_shape = get_gemm_shape(gemm)
    return _is_depthwise(gemm, gemm_shape) or gemm_shape.m * gemm_shape.n < (64 if on_gpu else 8)


def plan_gemm(context: FusionEmitterContext) -> FusionEmissionPlan:
    (gemm,) = (instruction for instruction in context.instructions if get_fusion_kind(instruction) == FusionKind.GEMM)
    problem = make_gemm_problem(gemm)
    if has_direct_kernel(gemm, context.on_gpu):
        plan = plan_split_k_reduction(context, problem) or loop.plan_loop_fusion(context)
    else:
        plan = plan_gpu_gemm(context, problem) if context.on_gpu else plan_host_gemm(context, problem)
    return dataclasses.replace(plan, family=plan.family or KernelFamily.MATRIX_FMA)
