"""Fusion step 3, horizontal fusion: independent small kernels share a launch, each with its own range of blocks."""

from thunkd_server.compiler.fusion.cost_model import FusionCostModel
from thunkd_server.compiler.fusion.fusion_kind import SINGLE_LAUNCH_KINDS, FusionKind
from thunkd_server.compiler.fusion.instruction_fusion import FusionCandidate
from thunkd_server.compiler.fusion.multi_output_fusion import FusionGraph
from thunkd_server.hlo.ir import Instruction

_MAX_ARGUMENTS = 1200  # every launch copies their addresses
_MAX_DISTINCT_KERNELS = 12  # bounds the code in one kernel


def fuse_horizontally(
    graph: FusionGraph, fusions: list[FusionCandidate], cost_model: FusionCostModel
) -> list[FusionCandidate]:
    """Returns `fusions` in topological order, with each batch replaced by one fusion that has it as `children`."""
    depth: dict[FusionCandidate, int] = {}
    for fusion in fusions:
        producer_depth = max((depth[producer] for producer in graph.get_producers(fusion)), default=0)
        depth[fusion] = producer_depth + (fusion.kind is not None or bool(next(iter(fusion.instructions)).called))
    root_only = _find_root_only_producers(graph, fusions)
    last_level = max(depth.values()) + 1
    order: dict[FusionCandidate, tuple[int, int]] = {}
    batches: dict[int, list[FusionCandidate]] = {}
    for fusion in fusions:
        level = last_level if fusion in root_only and _can_defer(graph, fusion, cost_model) else depth[fusion]
        if fusion.kind is None:  # after the kernels of its depth, and so after any horizontal fusion of them
            order[fusion] = (max([level, *(order[producer][0] for producer in graph.get_producers(fusion))]), 1)
            continue
        order[fusion] = (level, 0)
        if fusion.kind in SINGLE_LAUNCH_KINDS and (level == last_level or _is_small(graph, fusion, cost_model)):
            batches.setdefault(level, []).append(fusion)
    fused = []
    for level, candidates in batches.items():
        for children in _split_into_batches(graph, candidates):
            if len(children) > 1:
                fused.append(FusionCandidate(FusionKind.HORIZONTAL, {}, [], children[0].position, children=children))
                order[fused[-1]] = (level, 0)
                for child in children:
                    del order[child]
    return sorted(order, key=lambda fusion: (order[fusion], fusion.position))


def _find_root_only_producers(graph: FusionGraph, fusions: list[FusionCandidate]) -> set[FusionCandidate]:
    root_only: set[FusionCandidate] = set()
    for fusion in reversed(fusions):
        forwards_to_root = (
            user in root_only and user.kind is None and user.materialized[0].opcode in ("tuple", "reshape")
            for user in graph.get_consumers(fusion)
        )
        if all(forwards_to_root):
            root_only.add(fusion)
    return root_only


def _is_small(graph: FusionGraph, fusion: FusionCandidate, cost_model: FusionCostModel) -> bool:
    """Whether the outputs of `fusion` are small enough that running it early barely increases live memory."""
    return sum(value.shape.nbytes for value in graph.get_outputs(fusion)) <= cost_model.launch_overhead_bytes / 16


def _can_defer(graph: FusionGraph, fusion: FusionCandidate, cost_model: FusionCostModel) -> bool:
    """Whether running `fusion` last keeps no more temporary memory live than the size of its outputs."""
    if fusion.kind not in SINGLE_LAUNCH_KINDS:
        return False
    temporaries = (value for value in fusion.inputs if value.opcode != "parameter" and not _is_parameter_element(value))
    output_bytes = sum(value.shape.nbytes for value in graph.get_outputs(fusion))
    return sum(value.shape.nbytes for value in temporaries) <= output_bytes + cost_model.launch_overhead_bytes / 16


def _is_parameter_element(value: Instruction) -> bool:
    return value.opcode == "get-tuple-element" and value.operands[0].opcode == "parameter"


def _split_into_batches(graph: FusionGraph, candidates: list[FusionCandidate]) -> list[list[FusionCandidate]]:
    """Splits `candidates` into batches in which no fusion reads an array that another updates in place."""
    batches: list[list[FusionCandidate]] = []
    argument_count, signatures = 0, set[object]()
    read, overwritten = set[Instruction](), set[Instruction]()
    for fusion in candidates:
        outputs = graph.get_outputs(fusion)
        signature = (fusion.kind, len(fusion.instructions), tuple(value.shape for value in outputs))
        added_count = len(fusion.inputs.keys() - read) + len(outputs)
        updated = {outputs[0].operands[0]} if fusion.kind == FusionKind.IN_PLACE_UPDATE else set()
        has_hazard = not (overwritten.isdisjoint(fusion.inputs) and read.isdisjoint(updated))
        if (
            not batches
            or has_hazard
            or argument_count + added_count > _MAX_ARGUMENTS
            or (len(signatures) == _MAX_DISTINCT_KERNELS and signature not in signatures)
        ):
            batches.append([])
            argument_count, signatures, read, overwritten = 0, set(), set(), set()
        batches[-1].append(fusion)
        argument_count += added_count
        signatures.add(signature)
        read.update(fusion.inputs)
        overwritten |= updated
    return batches
