"""The last fusion step: outlines each fusion candidate into a `kernel` instruction."""

from collections.abc import Callable, Iterable, Sequence

from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind, get_in_place_operands
from thunkd_server.compiler.fusion.fusion_kind import IN_PLACE_KINDS, REDUCTION_KINDS, ROOT_ONLY_KINDS, FusionKind
from thunkd_server.compiler.fusion.indexing_analysis import find_identity_indexed, get_element_count
from thunkd_server.compiler.fusion.instruction_fusion import FusionCandidate
from thunkd_server.compiler.fusion.multi_output_fusion import FusionGraph
from thunkd_server.compiler.passes.op_builder import get_tuple_element, make_tuple
from thunkd_server.compiler.passes.rewriter import copy_instructions
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation, Instruction

AliasPairs = tuple[tuple[int, int], ...]


def create_fusion(
    instructions: Iterable[Instruction],
    inputs: Sequence[Instruction],
    outputs: Sequence[Instruction],
    kind: FusionKind,
    **pairs: AliasPairs,
) -> Instruction:
    """Creates a `kernel` that computes `outputs` from `inputs` through `instructions`, which are in post order."""
    parameters = tuple(parameter(index, value.shape) for index, value in enumerate(inputs))
    copies = dict(zip(inputs, parameters, strict=True))
    copy_instructions(instructions, copies)
    root = copies[outputs[0]] if len(outputs) == 1 else make_tuple(copies[output] for output in outputs)
    kernel = create_instruction(
        "kernel", *inputs, called=[Computation(parameters, root)], shape=root.shape, emitter=kind, **pairs
    )
    kernel.metadata = outputs[0].metadata
    return kernel


def get_fusion_results(kernel: Instruction) -> list[Instruction]:
    if not kernel.shape.is_tuple:
        return [kernel]
    return [get_tuple_element(kernel, index) for index in range(len(kernel.shape.elements))]


def outline_fusions(computation: Computation, graph: FusionGraph, fusions: list[FusionCandidate]) -> None:
    replacements: dict[Instruction, Instruction] = {}
    for fusion in fusions:
        if fusion.kind is None:
            (original,) = fusion.instructions
            clone = (
                original
                if not original.operands
                else original.with_operands(replacements[source] for source in original.operands)
            )
            replacements[original] = (
                create_instruction("view", *clone.operands, shape=clone.shape) if clone.opcode == "reshape" else clone
            )
            continue
        kernel, values = (
            _outline_horizontal_fusion(graph, fusion) if fusion.children else _outline_fusion(graph, fusion)
        )
        kernel.operands = tuple(replacements[operand] for operand in kernel.operands)
        results = get_fusion_results(kernel)
        replacements.update((value, results[output_index]) for value, output_index in values.items())
    computation.root = replacements[computation.root]


def _outline_fusion(graph: FusionGraph, fusion: FusionCandidate) -> tuple[Instruction, dict[Instruction, int]]:
    """Returns the kernel, whose operands are still the original values, and each materialized value's output index."""
    assert fusion.kind
    outputs = sorted(graph.get_outputs(fusion), key=graph.post_order_index.__getitem__)
    output_indices = {value: output_index for output_index, value in enumerate(outputs)}
    if fusion.kind in ROOT_ONLY_KINDS and outputs[0].opcode == "get-tuple-element":
        output_indices, outputs = {value: value.attrs["index"] for value in outputs}, [outputs[0].operands[0]]
    instructions, inputs = collect_fused_instructions(outputs, fusion.instructions.__contains__)
    hero = outputs[0]
    updated = get_in_place_operands(hero) if fusion.kind in IN_PLACE_KINDS else ()
    in_place = tuple((index, inputs.index(hero.operands[index])) for index in updated)
    may_share = (
        _find_shareable_buffers(instructions, inputs, outputs)
        if fusion.kind not in ROOT_ONLY_KINDS | IN_PLACE_KINDS
        else ()
    )
    return create_fusion(
        instructions, inputs, outputs, fusion.kind, in_place=in_place, may_share=may_share
    ), output_indices


def collect_fused_instructions(
    outputs: list[Instruction], is_fused: Callable[[Instruction], bool]
) -> tuple[list[Instruction], list[Instruction]]:
    """Returns the fused instructions and the inputs in a canonical order, so that identical fusions get equal keys."""
    instructions: list[Instruction] = []
    inputs: list[Instruction] = []
    seen: set[Instruction] = set()
    worklist = [(output, False) for output in reversed(outputs)]
    while worklist:
        instruction, is_post_visit = worklist.pop()
        if is_post_visit:
            instructions.append(instruction)
        elif instruction not in seen:
            seen.add(instruction)
            if is_fused(instruction):
                worklist += [(instruction, True), *((operand, False) for operand in reversed(instruction.operands))]
            else:
                inputs.append(instruction)
    return instructions, inputs


def _find_shareable_buffers(
    instructions: list[Instruction], inputs: list[Instruction], outputs: list[Instruction]
) -> AliasPairs:
    reductions = [instruction for instruction in instructions if get_fusion_kind(instruction) in REDUCTION_KINDS]
    identity_indexed = find_identity_indexed(instructions, outputs, reductions)
    return tuple(
        (output_index, index)
        for output_index, output in enumerate(outputs)
        for index, value in enumerate(inputs)
        if value in identity_indexed
        and get_element_count(value) == get_element_count(output)
        and value.shape.nbytes == output.shape.nbytes
    )


def _outline_horizontal_fusion(
    graph: FusionGraph, fusion: FusionCandidate
) -> tuple[Instruction, dict[Instruction, int]]:
    children = [_outline_fusion(graph, child) for child in fusion.children]
    user_counts: dict[Instruction, int] = {}
    for kernel, _ in children:
        for operand in kernel.operands:
            user_counts[operand] = user_counts.get(operand, 0) + 1
    operand_indices = {operand: index for index, operand in enumerate(user_counts)}
    instructions: list[Instruction] = []
    outputs: list[Instruction] = []
    output_indices: dict[Instruction, int] = {}
    pairs: dict[str, AliasPairs] = {"in_place": (), "may_share": ()}
    for kernel, values in children:
        for name in pairs:
            child_pairs = ((len(outputs) + output, kernel.operands[index]) for output, index in kernel.attrs[name])
            pairs[name] += tuple(
                (output, operand_indices[operand]) for output, operand in child_pairs if user_counts[operand] == 1
            )
        output_indices.update((value, len(outputs) + output_index) for value, output_index in values.items())
        results = get_fusion_results(kernel)
        instructions += [kernel, *results]
        outputs += results
    return create_fusion(instructions, list(user_counts), outputs, FusionKind.HORIZONTAL, **pairs), output_indices
