"""Fuses a while loop whose state partitions into independent tiles into a single kernel."""

import math

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.configs import WhileConfig, WhileForm
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.outlining import create_fusion, get_fusion_results
from thunkd_server.compiler.fusion.pre_fusion_rewrites import create_copy
from thunkd_server.compiler.fusion.strided_layout import skip_reshapes
from thunkd_server.compiler.fusion.while_loop_partitioning import LoopPartition, partition_loop
from thunkd_server.compiler.passes.algebraic_simplifier import AlgebraicSimplifier
from thunkd_server.compiler.passes.hlo_query import CONTROL_FLOW_OPCODES
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, full, get_tuple_element, make_tuple, where
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules, clone_computation, inline_computation
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions
from thunkd_server.hlo.ir import Computation, Instruction, get_post_order

_MAX_UNROLLED_TRIP_COUNT = 16
_MAX_FLATTENED_INSTRUCTIONS = 4096
_MAX_FOLDED_BYTES = 4096


def fuse_independent_loops(computation: Computation, options: CompileOptions) -> bool:
    """Visits outer loops first, since a fused loop may absorb its nested loops."""
    if KernelFamily.WHILE in options.disabled_families:
        return False
    changed = apply_rules(computation, RuleSet({"while": [_fuse_loop], "get-tuple-element": [_forward_tuple_element]}))
    inner = [
        callee
        for inst in computation.get_instructions()
        if inst.opcode in CONTROL_FLOW_OPCODES
        for callee in inst.called
    ]
    return sum((fuse_independent_loops(callee, options) for callee in inner), changed) > 0


def find_single_kernel_partition(loop: Instruction) -> LoopPartition | None:
    """None if the loop cannot be one kernel."""
    flattened = _flatten_control_flow(loop)
    return partition_loop(flattened) if flattened else None


def forward_tuple_elements(computation: Computation) -> None:
    apply_rules(computation, RuleSet({"get-tuple-element": [_forward_tuple_element]}))


def _forward_tuple_element(read: Instruction) -> Instruction | None:
    return read.operands[0].operands[read.attrs["index"]] if read.operands[0].opcode == "tuple" else None


def _fuse_loop(loop: Instruction) -> Instruction | None:
    if loop.attrs["config"] not in (None, WhileConfig(WhileForm.SINGLE_KERNEL)):
        return None
    flattened = _flatten_control_flow(loop)
    return flattened and _create_loop_fusion(flattened)


def _flatten_control_flow(loop: Instruction) -> Instruction | None:
    """Returns `loop` with its body's conditionals if-converted to selects, and short inner loops fully unrolled."""
    condition, body = loop.called
    count = _count_flattened_instructions(body)
    if count > _MAX_FLATTENED_INSTRUCTIONS:
        return None
    if not any(inst.opcode in CONTROL_FLOW_OPCODES for inst in body.get_instructions()):
        return loop
    flattened, simplifier = loop.with_operands(loop.operands), AlgebraicSimplifier(_MAX_FOLDED_BYTES)
    flattened.called = (condition, clone_computation(body))
    simplifier.run(
        flattened.called[1],
        simplifier.rules + RuleSet({"while": [_unroll_loop], "conditional": [_convert_conditional_to_select]}),
    )
    return flattened


def _count_flattened_instructions(computation: Computation) -> float:
    count = 0.0
    for inst in computation.get_instructions():
        if inst.opcode == "while":
            trip_count = inst.attrs["trip_count"]
            count += (
                trip_count * _count_flattened_instructions(inst.called[1])
                if trip_count and trip_count <= _MAX_UNROLLED_TRIP_COUNT
                else math.inf
            )
        else:
            count += sum(map(_count_flattened_instructions, inst.called)) if inst.opcode == "conditional" else 1
    return count


def _unroll_loop(loop: Instruction) -> Instruction:
    (state,) = loop.operands
    for _ in range(loop.attrs["trip_count"]):
        state = inline_computation(loop.called[1], [state])
    return state


def _convert_conditional_to_select(conditional: Instruction) -> Instruction:
    selector, *arguments = conditional.operands
    *others, last = (
        HloOp(inline_computation(branch, [argument])).unpack_tuple()
        for branch, argument in zip(conditional.called, arguments, strict=True)
    )
    for branch_index, values in enumerate(others):
        is_taken = HloOp(selector)
        if is_taken.dtype is not DType.PRED:
            is_taken = build_op("compare", is_taken, full(branch_index, is_taken.dtype), direction="EQ")
        last = [where(is_taken.broadcast(value.dims), value, other) for value, other in zip(values, last, strict=True)]
    return make_tuple(value.instruction for value in last)


def _create_loop_fusion(loop: Instruction) -> Instruction | None:
    partition = partition_loop(loop)
    if partition is None or not (modified := [*partition.uniform, *partition.carried, *partition.stacked]):
        return None
    state = list(loop.operands[0].operands)
    for index in partition.stacked:
        if sum(skip_reshapes(value) is skip_reshapes(state[index]) for value in state) > 1:
            state[index] = create_copy(state[index])
    updated = [state[index] for index in partition.stacked]
    fused = get_post_order(value for value in state if value not in updated and _is_splat_constant(value))
    inputs = [value for value in dict.fromkeys(state) if value in updated or value not in fused]
    inner = loop.with_operands([make_tuple(state)])
    outputs = [get_tuple_element(inner, index) for index in modified]
    in_place = tuple((modified.index(index), inputs.index(state[index])) for index in partition.stacked)
    fusion = create_fusion(
        [*fused, inner.operands[0], inner, *outputs], inputs, outputs, FusionKind.WHILE_LOOP, in_place=in_place
    )
    final = dict(zip(modified, get_fusion_results(fusion), strict=True))
    return make_tuple(final.get(index, value) for index, value in enumerate(state))


def _is_splat_constant(value: Instruction) -> bool:
    source = value.operands[0] if value.opcode == "broadcast" else value
    return source.opcode == "constant" and not source.shape.dims
