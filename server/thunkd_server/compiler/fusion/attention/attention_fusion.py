"""Plans a kernel for each dot that consumes attention scores, and replaces the matched instructions with them."""

import contextlib
import graphlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from thunkd_server.compiler.fusion.attention.canonicalizer import AttentionCanonicalizer, PatternMismatchError
from thunkd_server.compiler.fusion.attention.matcher import MAX_HEAD_DIM, AttentionMatch, find_attention_matches
from thunkd_server.compiler.fusion.attention.shared_memory import (
    COLUMN_STAGES,
    GPU_COLUMNS,
    GPU_ROWS,
    compute_max_tile_bytes,
)
from thunkd_server.compiler.fusion.cost_model import estimate_flops_per_element
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_tensor_core_type
from thunkd_server.compiler.fusion.outlining import collect_fused_instructions, create_fusion, get_fusion_results
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Computation, Instruction, build_user_map
from thunkd_server.hlo.opcodes import ELEMENTWISE

_MIN_SEQUENCE_LENGTH = 16
_MAX_SCORE_DOTS = 2
_MAX_ACCUMULATOR_WIDTH = 128  # consumers share a kernel while all their accumulators fit in registers
_MAX_MASK_INSTRUCTIONS = 24
_ZERO_COST_OPCODES = ("broadcast", "iota", "reshape", "transpose", "slice", "reverse", "dynamic-slice")

UserMap = dict[Instruction, list[Instruction]]


@dataclass(eq=False)
class _AttentionKernelPlan:
    canonicalizer: AttentionCanonicalizer
    results: dict[Instruction, Instruction] = field(default_factory=dict)
    """Maps each value of the computation that the kernel can produce to the fused instruction that computes it."""
    inputs: dict[Instruction, None] = field(default_factory=dict)

    def is_fused(self, value: Instruction) -> bool:
        return value not in self.inputs


def fuse_attention(computation: Computation, target: Target) -> bool:
    order = computation.get_instructions()
    if not {"dot", "exponential"} <= {instruction.opcode for instruction in order}:
        return False
    users = build_user_map(order)
    plans: dict[AttentionMatch, list[_AttentionKernelPlan]] = {}
    for match in find_attention_matches(order, users):
        with contextlib.suppress(PatternMismatchError):
            match_plans = _plan_kernels(match, users)
            if all(_is_supported(plan.canonicalizer, target) for plan in match_plans):
                plans[match] = match_plans
    while plans:
        owners = {value: plan for kernels in plans.values() for plan in reversed(kernels) for value in plan.results}
        live, failed = _find_live_values(computation, plans, owners)
        if not failed:
            return replace_instructions(computation, _create_fusions(plans, owners, live))
        plans = {match: match_plans for match, match_plans in plans.items() if match not in failed}
    return False


def _plan_kernels(match: AttentionMatch, users: UserMap) -> list[_AttentionKernelPlan]:
    """Plans the kernels of `match`. Each reduction is assigned to the first kernel whose rows it reduces."""
    plans: list[_AttentionKernelPlan] = []
    assigned: set[Instruction] = set()
    for dot, operand_index in match.consumers:
        plan = _AttentionKernelPlan(AttentionCanonicalizer(match, assigned))
        result = plan.canonicalizer.add_consumer(dot, operand_index)
        if shared_plan := next(
            (other for other in plans if _can_share_kernel(other.canonicalizer, plan.canonicalizer)), None
        ):
            plan, result = shared_plan, shared_plan.canonicalizer.add_consumer(dot, operand_index)
        else:
            plans.append(plan)
        last, fused_value = _fuse_layout_ops(dot, operand_index, result, users)
        plan.results[last] = fused_value
        for reduce in (reduce for reduce in match.reduces if reduce not in assigned):
            plan.canonicalizer.try_add_reduction(reduce)
        plan.results |= {value: array.instruction for value, array in plan.canonicalizer.statistics.items()}
    return plans


def _can_share_kernel(first: AttentionCanonicalizer, second: AttentionCanonicalizer) -> bool:
    score_dots = first.score_dots | second.score_dots
    share_scores = not first.score_dots.keys().isdisjoint(second.score_dots) and len(score_dots) <= _MAX_SCORE_DOTS
    has_reduce = any(value.opcode == "reduce" for value in (*first.statistics, *second.statistics))
    width = sum(consumer.shape.dims[2] for consumer in (*first.consumers, *second.consumers))
    return share_scores and not has_reduce and width <= _MAX_ACCUMULATOR_WIDTH


def _is_supported(canonicalizer: AttentionCanonicalizer, target: Target) -> bool:
    score_dots, consumers = list(canonicalizer.score_dots.values()), canonicalizer.consumers
    batch, rows, columns = consumers[0].operands[0].shape.dims
    # The kernel is parallelized only over rows, so there must be enough of them.
    is_large_enough = min(rows, columns) >= _MIN_SEQUENCE_LENGTH and 4 * batch * rows >= columns
    are_heads_supported = all(dot.shape.dims[2] <= MAX_HEAD_DIM and dot.shape.dtype.is_float for dot in consumers)
    if not is_large_enough or not are_heads_supported or not 0 < len(score_dots) <= _MAX_SCORE_DOTS:
        return False
    if not target.is_gpu:
        return True
    tile_bytes = {}
    for dot in (*score_dots, *consumers):
        if (dtype := get_tensor_core_type(dot)) is None or dtype.is_integer:
            return False
        depth = dot.operands[1].shape.dims[2]
        tile_bytes[dot.operands[1], dtype, "columns"] = compute_max_tile_bytes(dtype, GPU_COLUMNS, depth, COLUMN_STAGES)
        if dot in score_dots:
            tile_bytes[dot.operands[0], dtype, "rows"] = compute_max_tile_bytes(dtype, GPU_ROWS, depth, 1)
    return sum(tile_bytes.values()) <= target.gpu.shared_bytes_per_block


def _fuse_layout_ops(
    dot: Instruction, operand_index: int, result: HloOp, users: UserMap
) -> tuple[Instruction, Instruction]:
    """Fuses the converts, reshapes and transposes that follow `dot`. Returns the last one and its fused equivalent."""
    chain = [dot]
    while len(users[chain[-1]]) == 1 and users[chain[-1]][0].opcode in ("convert", "reshape", "transpose"):
        chain.append(users[chain[-1]][0])
    for step in chain[1:]:
        result = result.astype(step.shape.dtype)
    result = result.transpose((0, 2, 1) if operand_index else (0, 1, 2)).reshape(dot.shape.dims)
    for step in chain[1:]:
        if step.opcode == "transpose":
            result = result.transpose(step.attrs["dimensions"])
        result = result.reshape(step.shape.dims)
    return chain[-1], result.instruction


def _is_cheap_to_recompute(value: Instruction) -> bool:
    """Whether a few cheap operations compute `value` from broadcasts and iotas, as for most attention masks."""
    worklist, budget = [value], _MAX_MASK_INSTRUCTIONS
    while worklist and budget:
        value, budget = worklist.pop(), budget - 1
        if value.opcode in ("reshape", "transpose") or (
            value.opcode in ELEMENTWISE and estimate_flops_per_element(value) == 1
        ):
            worklist += value.operands
        elif value.opcode not in ("broadcast", "iota"):
            return False
    return not worklist


def _find_inputs(
    plan: _AttentionKernelPlan, is_kernel_result: Callable[[Instruction], bool]
) -> dict[Instruction, None]:
    inputs: dict[Instruction, None] = {}
    worklist, seen = list(reversed(plan.canonicalizer.external_values)), set()
    while worklist:
        if (value := worklist.pop()) in seen:
            continue
        seen.add(value)
        is_free = value.opcode in _ZERO_COST_OPCODES or (value.opcode == "constant" and not value.shape.dims)
        if (is_free or _is_cheap_to_recompute(value)) and not is_kernel_result(value):
            worklist += reversed(value.operands)
        else:
            inputs[value] = None
    return inputs


def _find_live_values(
    computation: Computation,
    plans: dict[AttentionMatch, list[_AttentionKernelPlan]],
    owners: dict[Instruction, _AttentionKernelPlan],
) -> tuple[set[Instruction], set[AttentionMatch]]:
    """Returns the values that are live once the kernels are substituted, and the matches to discard.

    A match is discarded if its scores are still live, or if its kernels are on a dependency cycle.
    """
    for plan in (plan for match_plans in plans.values() for plan in match_plans):
        plan.inputs = _find_inputs(plan, owners.__contains__)
    dependencies: dict[Instruction, Iterable[Instruction]] = {}
    worklist = [computation.root]
    while worklist:
        if (value := worklist.pop()) not in dependencies:
            dependencies[value] = owners[value].inputs if value in owners else value.operands
            worklist += dependencies[value]
    live = set(dependencies)
    failed = {match for match in plans if not live.isdisjoint(match.scores)}
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        failed |= {owners[value].canonicalizer.match for value in error.args[1] if value in owners}
    return live, failed


def _create_fusions(
    plans: dict[AttentionMatch, list[_AttentionKernelPlan]],
    owners: dict[Instruction, _AttentionKernelPlan],
    live: set[Instruction],
) -> dict[Instruction, Instruction]:
    replacements: dict[Instruction, Instruction] = {}
    for plan in (plan for match_plans in plans.values() for plan in match_plans):
        results = {
            value: fused_value for value, fused_value in plan.results.items() if value in live and owners[value] is plan
        }
        if results:
            outputs = list(results.values())
            instructions, inputs = collect_fused_instructions(outputs, plan.is_fused)
            replacements.update(
                zip(
                    results,
                    get_fusion_results(create_fusion(instructions, inputs, outputs, FusionKind.ATTENTION)),
                    strict=True,
                )
            )
    return replacements
