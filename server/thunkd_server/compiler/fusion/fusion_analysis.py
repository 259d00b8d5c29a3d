"""Identifies hero instructions, which determine a fusion's emitter, and what may be fused with each."""

from thunkd_server.compiler.fusion.cost_model import get_reduction_size
from thunkd_server.compiler.fusion.fusion_kind import ROOT_ONLY_KINDS, FusionKind
from thunkd_server.compiler.fusion.gemm.gemm_shape import count_gemm_operand_evaluations
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.compiler.fusion.reduction_splitter import get_reduction_kind
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

_FUSIBLE_OPCODES = ROOT_ONLY_KINDS | {
    *ELEMENTWISE,
    *("bitcast-convert", "iota", "broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate"),
    *("dynamic-slice", "dynamic-update-slice", "gather", "reduce", "reduce-window", "dot", "convolution"),
}
_MAX_COPIED_UPDATE_ELEMENTS = 1024  # copying a smaller array is cheaper than a separate in-place kernel
_MAX_FUSED_CONCATENATE_OPERANDS = 8
_MAX_INLINED_DOT_K = 8
_MAX_INLINED_DOT_MACS = 4096
_MAX_INLINED_REDUCTION_SIZE = 16  # operand elements per result element


def is_fusible(instruction: Instruction) -> bool:
    return instruction.opcode in _FUSIBLE_OPCODES or (instruction.opcode == "constant" and not instruction.shape.dims)


def get_in_place_operands(instruction: Instruction) -> range:
    """Returns the indices of the operands whose buffers `instruction` updates in place."""
    if instruction.opcode == "scatter":
        return range(len(instruction.operands) // 2)
    if instruction.opcode == "dynamic-update-slice":
        # An update of most of the array is also out of place, so it can read the old array, as a stencil does.
        size = instruction.shape.size
        return range(size > _MAX_COPIED_UPDATE_ELEMENTS and 4 * instruction.operands[1].shape.size < 3 * size)
    return range(0)


def get_fusion_kind(instruction: Instruction) -> FusionKind | None:
    """Returns the kind of fusion that `instruction` requires, or None if any kernel can compute any of its elements."""
    if instruction.opcode in ROOT_ONLY_KINDS:
        return FusionKind(instruction.opcode)
    if instruction.opcode in ("dot", "convolution"):
        k = get_reduction_size(instruction)
        is_inlined = k <= _MAX_INLINED_DOT_K and get_element_count(instruction) * k <= _MAX_INLINED_DOT_MACS
        return None if is_inlined else FusionKind.GEMM
    if instruction.opcode == "dynamic-update-slice":
        return FusionKind.IN_PLACE_UPDATE if get_in_place_operands(instruction) else None
    return get_reduction_kind(instruction)


def is_non_duplicable(instruction: Instruction) -> bool:
    """Whether `instruction` must start its own fusion instead of being duplicated into its consumers."""
    if instruction.shape.is_tuple or get_fusion_kind(instruction):
        return True
    return (
        len(instruction.operands) > _MAX_FUSED_CONCATENATE_OPERANDS
        if instruction.opcode == "concatenate"
        else get_reduction_size(instruction) > _MAX_INLINED_REDUCTION_SIZE
    )


def count_operand_evaluations(instruction: Instruction, operand_index: int, element_count: float) -> float:
    """Returns how many elements of operand `operand_index` are evaluated for `element_count` result elements."""
    operand = instruction.operands[operand_index]
    if get_fusion_kind(instruction) == FusionKind.GEMM:
        return count_gemm_operand_evaluations(instruction, operand_index)
    if instruction.opcode in ("sort", "topk", "prefix-scan") or (operand_index and get_in_place_operands(instruction)):
        return get_element_count(operand)
    if instruction.opcode in ("concatenate", "pad") and operand.shape.dims:
        return element_count * min(1.0, get_element_count(operand) / get_element_count(instruction))
    return element_count * get_reduction_size(instruction)
