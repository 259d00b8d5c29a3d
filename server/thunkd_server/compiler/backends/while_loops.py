"""The forms of a while loop as a backend: one kernel, a cooperative kernel, or a graph."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.backends.gemm_sites import GemmSite
from thunkd_server.compiler.backends.interface import Backend, Site
from thunkd_server.compiler.codegen.kernel import WARP_SIZE
from thunkd_server.compiler.codegen.persistent import CONTROL_BYTES
from thunkd_server.compiler.fusion.configs import Config, WhileConfig, WhileForm
from thunkd_server.compiler.fusion.fusion_analysis import is_fusible, is_non_duplicable
from thunkd_server.compiler.fusion.while_loop_fusion import find_single_kernel_partition, forward_tuple_elements
from thunkd_server.compiler.fusion.while_loop_partitioning import LoopPartition, find_state_reads
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    full,
    get_tuple_element,
    make_tuple,
    pack_tuple,
    trace_computation,
)
from thunkd_server.compiler.passes.rewriter import inline_computation
from thunkd_server.compiler.performance.hlo_costs import (
    count_kernel_bytes,
    count_operations,
    count_read_bytes,
    count_written_bytes,
    get_trip_count,
)
from thunkd_server.compiler.performance.model import Estimate, InstructionClass, Workload, add_estimates, estimate_time
from thunkd_server.executable.families import LIBRARY_FAMILIES, KernelFamily
from thunkd_server.executable.loop_unrolling import THUNKS_PER_ITERATION
from thunkd_server.executable.target import CompileOptions, DeviceDescription, Target
from thunkd_server.hlo.ir import Computation, Instruction, Module

_MAX_SAMPLE_TRIP_COUNT = 32
_COOPERATIVE_BLOCKS_PER_SM = (2, 1, 4)
_COOPERATIVE_EFFICIENCY = 0.85  # every step runs with the registers and the shared memory of the largest
_FAMILIES = {
    WhileForm.SINGLE_KERNEL: KernelFamily.WHILE,
    WhileForm.COOPERATIVE: KernelFamily.COOPERATIVE,
    WhileForm.GRAPH: KernelFamily.LOOP,
}


@dataclass(eq=False, kw_only=True)
class WhileSite(Site):
    """Its estimates and measurements cover `sample_trip_count` iterations."""

    sample_trip_count: int
    single_kernel_form: LoopPartition | None
    sample_factor: float = 1
    is_measurable: bool = True

    def extract_module(self, config: Config) -> Module:
        module = super().extract_module(config)
        loop = next(instruction for instruction in module.entry.get_instructions() if instruction.opcode == "while")
        if loop.attrs["trip_count"] is None:
            _bound_loop(loop, self.sample_trip_count)
        else:
            loop.attrs = {**loop.attrs, "trip_count": self.sample_trip_count}
        return module


def _bound_loop(loop: Instruction, trip_count: int) -> None:
    """Makes a data-dependent loop run `trip_count` times for any input, and still evaluate its condition."""
    (condition, body), state = loop.called, loop.operands[0].operands

    def split_state(current: HloOp) -> tuple[Instruction, HloOp]:
        *elements, counter = current.unpack_tuple()
        return pack_tuple(elements).instruction, counter

    def build_condition(current: HloOp) -> HloOp:
        original_state, counter = split_state(current)
        return counter * 2 + HloOp(inline_computation(condition, [original_state])).astype(DType.S32) < 2 * trip_count

    def build_body(current: HloOp) -> HloOp:
        original_state, counter = split_state(current)
        return pack_tuple([*map(HloOp, inline_computation(body, [original_state]).operands), counter + 1])

    loop.operands = (make_tuple([*state, full(0, DType.S32).instruction]),)
    loop.shape = loop.operands[0].shape
    loop.called = trace_computation(build_condition, [loop.shape]), trace_computation(build_body, [loop.shape])
    for computation in loop.called:
        forward_tuple_elements(computation)


def _walk_body(loop: Instruction) -> Iterator[Instruction]:
    for computation in loop.called:
        for instruction in computation.get_instructions():
            yield instruction
            if instruction.opcode in ("while", "conditional"):
                yield from _walk_body(instruction)


def find_while_sites(computation: Computation, execution_count: float) -> Iterator[WhileSite]:
    for loop in computation.get_instructions():
        if loop.opcode != "while":
            continue
        body, (state,) = loop.called[1], loop.operands
        reads = find_state_reads(body)
        variant_indices = [index for index, result in enumerate(body.root.operands) if reads.get(result) != index]
        outputs = [get_tuple_element(loop, index) for index in variant_indices or [0]]
        constants = (value for value in state.operands if value.opcode == "constant" and not value.shape.dims)
        trip_count = max(get_trip_count(loop), 1)
        sample_trip_count = min(trip_count, _MAX_SAMPLE_TRIP_COUNT)
        yield WhileSite(
            loop,
            {loop, state, *outputs, *constants},
            outputs,
            execution_count * trip_count / sample_trip_count,
            sample_trip_count=sample_trip_count,
            sample_factor=trip_count / sample_trip_count,
            single_kernel_form=find_single_kernel_partition(loop),
            is_measurable=all(map(_is_safe_on_random_inputs, _walk_body(loop))),
        )


def _is_safe_on_random_inputs(instruction: Instruction) -> bool:
    """An inner loop might not terminate, and a custom call might be a collective or a registered handler."""
    if instruction.opcode == "while":
        return get_trip_count(instruction) <= _MAX_SAMPLE_TRIP_COUNT
    return instruction.opcode != "library-call"


class WhileBackend(Backend[WhileSite]):
    def __init__(
        self, target: Target, options: CompileOptions, list_gemm_sites: Callable[[Computation], Sequence[GemmSite]]
    ) -> None:
        super().__init__(target, options)
        self._list_gemm_sites = functools.cache(list_gemm_sites)

    def list_configs(self, site: WhileSite) -> Sequence[Config]:
        configs = [WhileConfig(WhileForm.SINGLE_KERNEL)] if site.single_kernel_form else []
        if not any(instruction.opcode in ("library-call", "conditional") for instruction in _walk_body(site.hero)):
            configs += [WhileConfig(WhileForm.COOPERATIVE, count) for count in _COOPERATIVE_BLOCKS_PER_SM]
        return [*configs, WhileConfig(WhileForm.GRAPH)]

    def get_family(self, site: WhileSite, config: Config) -> KernelFamily:
        assert isinstance(config, WhileConfig)
        return _FAMILIES[config.form]

    def get_workspace_bytes(self, site: WhileSite, config: Config) -> int:
        return CONTROL_BYTES

    def estimate_time(self, site: WhileSite, config: Config) -> Estimate:
        assert isinstance(config, WhileConfig)
        gpu = self.target.gpu
        if config.form is WhileForm.SINGLE_KERNEL:
            assert site.single_kernel_form
            return estimate_time(
                describe_single_kernel(site.single_kernel_form, site.hero, site.sample_trip_count), gpu
            )
        return self._estimate_iteration(site.hero, config.form is WhileForm.COOPERATIVE).scale(site.sample_trip_count)

    def _estimate_iteration(self, loop: Instruction, is_cooperative: bool) -> Estimate:
        gpu, steps = self.target.gpu, []
        for computation in loop.called[loop.attrs["trip_count"] is not None :]:
            sites = {site.hero: site for site in self._list_gemm_sites(computation)}
            for site in sites.values():
                usable = (item for item in site.candidates if not is_cooperative or item.family not in LIBRARY_FAMILIES)
                steps.append(next(usable, site.candidates[0]).estimate)
            steps += _estimate_other_steps(computation, sites.keys(), gpu)
        if is_cooperative:
            barrier = Estimate(0, gpu.grid_barrier_seconds, "barriers")
            steps = [_subtract_launch_overhead(step, gpu) for step in steps] + [barrier] * len(steps)
        else:
            is_counted = loop.attrs["trip_count"] is not None
            iteration_fraction = min(1.0, len(steps) / THUNKS_PER_ITERATION) if is_counted else 1
            steps.append(Estimate(0, iteration_fraction * gpu.while_iteration_seconds, "launch"))
        for inner in (item for item in loop.called[1].get_instructions() if item.opcode == "while"):
            steps.append(self._estimate_iteration(inner, is_cooperative).scale(get_trip_count(inner)))
        return add_estimates(steps)


def estimate_cooperative_loop(loop: Instruction, gpu: DeviceDescription) -> Estimate:
    """Estimates `loop` after fusion, counting each of its kernels as a step with a barrier."""
    steps = []
    for instruction in (nested for computation in loop.called for nested in computation.get_instructions()):
        if instruction.opcode == "while":
            steps.append(estimate_cooperative_loop(instruction, gpu))
        elif instruction.opcode == "kernel":
            costs = count_kernel_bytes(instruction), count_operations([instruction])
            steps.append(estimate_time(Workload(*costs, _COOPERATIVE_EFFICIENCY, launch_count=0, barrier_count=1), gpu))
    return add_estimates(steps).scale(get_trip_count(loop))


def describe_single_kernel(form: LoopPartition, loop: Instruction, trip_count: int) -> Workload:
    body = loop.called[1]
    streamed = [
        instruction
        for instruction in body.get_instructions()
        if instruction.opcode in ("dynamic-slice", "dynamic-update-slice")
    ]
    threads = form.tile_count * (WARP_SIZE if form.width else 1)
    return Workload(
        trip_count * sum(map(count_written_bytes, streamed)),
        operations={InstructionClass.ALU: trip_count * form.flops_per_iteration * threads},
        dependent_operations=trip_count * form.flops_per_iteration,
    )


def _subtract_launch_overhead(step: Estimate, gpu: DeviceDescription) -> Estimate:
    return Estimate(step.floor_seconds, (step.seconds - gpu.launch_seconds) / _COOPERATIVE_EFFICIENCY, step.limiter)


def _estimate_other_steps(
    computation: Computation, gemms: Collection[Instruction], gpu: DeviceDescription
) -> list[Estimate]:
    """Fusion has not run yet, so this assumes a kernel per reduction or similar op, and one for the remainder."""
    instructions = [
        nested for nested in computation.get_instructions() if nested not in gemms and nested.opcode != "while"
    ]
    steps, elementwise = [], []
    for instruction in instructions:
        if instruction.opcode == "kernel":
            steps.append(Workload(count_kernel_bytes(instruction), count_operations([instruction])))
        elif instruction.opcode == "library-call" or (is_fusible(instruction) and is_non_duplicable(instruction)):
            read_bytes = count_read_bytes([instruction], instruction.operands)
            steps.append(Workload(read_bytes + count_written_bytes(instruction), count_operations([instruction])))
        elif is_fusible(instruction):
            elementwise.append(instruction)
    if outputs := [output for output in computation.get_outputs() if output in elementwise]:
        memory_bytes = count_read_bytes(elementwise, find_state_reads(computation)) + sum(
            map(count_written_bytes, outputs)
        )
        steps.append(Workload(memory_bytes, count_operations(elementwise)))
    return [estimate_time(step, gpu) for step in steps]
