"""Maps each fusion kind to its emitter."""

from collections.abc import Callable

from thunkd_server.compiler.codegen.emitters import (
    column_reduction,
    loop,
    row_reduction,
    scan,
    scatter,
    transpose,
    while_loop,
)
from thunkd_server.compiler.codegen.emitters.gemm.dispatch import plan_attention, plan_gemm
from thunkd_server.compiler.codegen.emitters.row_column_reduction import plan_row_column_reduction
from thunkd_server.compiler.codegen.emitters.sorting.dispatch import plan_sort
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.executable.families import KernelFamily
from thunkd_server.hlo.ir import Instruction

EMITTERS: dict[FusionKind, Callable[[FusionEmitterContext], FusionEmissionPlan]] = {
    FusionKind.LOOP: lambda context: transpose.plan_tiled_transpose(context) or loop.plan_loop_fusion(context),
    FusionKind.IN_PLACE_UPDATE: loop.plan_in_place_update,
    FusionKind.ROW_REDUCTION: row_reduction.plan_row_reduction,
    FusionKind.COLUMN_REDUCTION: column_reduction.plan_column_reduction,
    FusionKind.ROW_COLUMN_REDUCTION: plan_row_column_reduction,
    FusionKind.WHILE_LOOP: while_loop.plan_while_loop,
    FusionKind.SCATTER: scatter.plan_scatter,
    FusionKind.SORT: plan_sort,
    FusionKind.TOP_K: plan_sort,
    FusionKind.PREFIX_SCAN: scan.plan_prefix_scan,
    FusionKind.GEMM: plan_gemm,
    FusionKind.ATTENTION: plan_attention,
    # The nested fusions of a horizontal fusion supply its steps.
    FusionKind.HORIZONTAL: lambda context: FusionEmissionPlan((), configs=loop.list_unroll_configs(context)),
}


def plan_kernel(context: FusionEmitterContext) -> FusionEmissionPlan:
    return EMITTERS[context.instruction.attrs["emitter"]](context)


def get_kernel_family(kernel: Instruction, plan: FusionEmissionPlan) -> KernelFamily:
    return plan.family or KernelFamily(kernel.attrs["emitter"])
