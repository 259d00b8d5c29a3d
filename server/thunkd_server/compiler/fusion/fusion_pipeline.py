"""Runs the fusion steps on a computation, and explains their decisions."""

from collections.abc import Callable, Iterator

from thunkd_server.compiler.fusion.cost_model import FusionCostModel
from thunkd_server.compiler.fusion.horizontal_fusion import fuse_horizontally
from thunkd_server.compiler.fusion.instruction_fusion import InstructionFusion
from thunkd_server.compiler.fusion.multi_output_fusion import FusionGraph
from thunkd_server.compiler.fusion.outlining import outline_fusions
from thunkd_server.compiler.passes.pass_pipeline import Pass
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.ir import Computation, Module

FUSION_PASS_NAME = "fuse"


def iter_non_fusion_computations(computation: Computation) -> Iterator[Computation]:
    """Yields `computation` and the computations of its while loops and conditionals, callees first."""
    for instruction in computation.get_instructions():
        if instruction.opcode in ("while", "conditional"):
            for callee in instruction.called:
                yield from iter_non_fusion_computations(callee)
    yield computation


def create_computation_pass(name: str, run: Callable[[Computation], bool]) -> Pass:
    return Pass(name, lambda module: sum(map(run, list(iter_non_fusion_computations(module.entry)))) > 0)


def _build_fusion_graph(
    computation: Computation, target: Target, options: CompileOptions
) -> tuple[InstructionFusion, FusionGraph]:
    instruction_fusion = InstructionFusion(computation, FusionCostModel.from_target(target))
    graph = FusionGraph(instruction_fusion, options.disabled_families)
    graph.merge_fusions()
    return instruction_fusion, graph


def fuse_computation(computation: Computation, target: Target, options: CompileOptions) -> bool:
    instruction_fusion, graph = _build_fusion_graph(computation, target, options)
    fusions = graph.remove_dead_fusions()
    # On the host a launch is a function call.
    if target.is_gpu and KernelFamily.GROUP not in options.disabled_families:
        fusions = fuse_horizontally(graph, fusions, instruction_fusion.cost_model)
    outline_fusions(computation, graph, fusions)
    return any(fusion.kind for fusion in fusions)


def explain_fusion(module: Module, target: Target, options: CompileOptions, first: str, second: str) -> str:
    """Explains why the instructions named `first` and `second` are or are not in the same kernel.

    `module` must be the input of the pass FUSION_PASS_NAME.
    """
    seen = set()
    for computation in iter_non_fusion_computations(module.entry):
        by_name = {instruction.name: instruction for instruction in computation.get_instructions()}
        seen |= by_name.keys() & {first, second}
        if first not in by_name or second not in by_name:
            continue
        instruction_fusion, graph = _build_fusion_graph(computation, target, options)
        earlier, later = sorted((by_name[first], by_name[second]), key=instruction_fusion.post_order_index.__getitem__)
        producers = [fusion for fusion in graph.remove_dead_fusions() if earlier in fusion.instructions]
        consumers = [fusion for fusion in graph.remove_dead_fusions() if later in fusion.instructions]
        if set(producers) & set(consumers):
            return f"{first} and {second} are in one kernel"
        for value in (value for consumer in consumers for value in consumer.inputs if graph.owner[value] in producers):
            reasons = filter(
                None, (instruction_fusion.materialization_reasons.get(value), graph.rejection_reasons.get(value))
            )
            return f"{value.name or value.opcode} is stored between them: {', and '.join(reasons)}"
        return f"the kernel of {later.name} reads nothing that the kernel of {earlier.name} writes"
    if missing := {first, second} - seen:
        return f"no instruction is named {' or '.join(sorted(missing))} when fusion starts: an earlier pass replaced it"
    return "they are in different computations"
