"""The bytes and the operations of HLO instructions."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.cost_model import estimate_flops_per_element, get_reduction_size
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_accumulator_type, get_gemm_shape, get_tensor_core_type
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.compiler.performance.model import InstructionClass
from thunkd_server.hlo.ir import Instruction

ASSUMED_TRIP_COUNT = 100
"""For a loop whose trip count depends on data."""

_ZERO_COST_OPCODES = ("parameter", "tuple", "get-tuple-element", "view")
_MIN_SPECIAL_FUNCTION_OPERATIONS = 8  # an instruction that costs this much uses the special function unit once
_SLICING_OPCODES = ("dynamic-slice", "gather", "slice")

OperationCounts = Counter[InstructionClass]


def get_trip_count(loop: Instruction) -> int:
    return ASSUMED_TRIP_COUNT if loop.attrs["trip_count"] is None else loop.attrs["trip_count"]


def count_gemm_operations(multiply_adds: int, accumulator_type: DType, core_type: DType | None) -> OperationCounts:
    """`core_type` is the type in which the tensor cores take the operands, if they are used."""
    if core_type:
        return Counter({InstructionClass.TENSOR: multiply_adds * core_type.bits // 16})
    return Counter({InstructionClass.F64 if accumulator_type is DType.F64 else InstructionClass.ALU: multiply_adds})


def count_operations(instructions: Sequence[Instruction]) -> OperationCounts:
    counts: OperationCounts = Counter()
    used_fractions = _find_used_fractions(instructions)
    for instruction in instructions:
        if instruction.opcode in ("dot", "convolution"):
            multiply_adds = get_gemm_shape(instruction).multiply_adds
            counts += count_gemm_operations(
                multiply_adds, get_accumulator_type(instruction), get_tensor_core_type(instruction)
            )
        elif instruction.opcode in ("kernel", "while"):
            trip_count = get_trip_count(instruction) if instruction.opcode == "while" else 1
            inner = count_operations(instruction.called[-1].get_instructions())
            counts.update({name: count * trip_count for name, count in inner.items()})
        elif instruction.opcode not in _ZERO_COST_OPCODES and (cost := estimate_flops_per_element(instruction)):
            element_count = round(_count_evaluations(instruction) * used_fractions[instruction])
            is_double = instruction.shape.dtype is DType.F64
            counts[InstructionClass.F64 if is_double else InstructionClass.ALU] += cost * element_count
            if cost >= _MIN_SPECIAL_FUNCTION_OPERATIONS and instruction.shape.dtype.is_float and not is_double:
                counts[InstructionClass.SPECIAL] += element_count
    return counts


def _count_evaluations(instruction: Instruction) -> int:
    match instruction.opcode:
        case "dynamic-update-slice":
            return instruction.operands[1].shape.size
        case "scatter":
            return instruction.operands[-1].shape.size
        case "sort" | "topk":
            size = instruction.operands[0].shape.size
            return size * math.ceil(math.log2(size + 1))
    return get_element_count(instruction) * get_reduction_size(instruction)


def _find_used_fractions(instructions: Sequence[Instruction]) -> dict[Instruction, float]:
    """Returns each instruction's and operand's utilization: a kernel computes only what a slice or a gather selects."""
    fractions: dict[Instruction, float] = {}
    for instruction in reversed(instructions):
        fraction = fractions.setdefault(instruction, 1)
        for index, operand in enumerate(instruction.operands):
            read_fraction = 1.0
            if index == 0 and instruction.opcode in _SLICING_OPCODES:
                read_fraction = instruction.shape.size / max(operand.shape.size, 1)
            elif index == 0 and instruction.opcode in ("dynamic-update-slice", "scatter") and not operand.operands:
                read_fraction = 0  # updated in place
            fractions[operand] = min(1, fractions.get(operand, 0) + fraction * read_fraction)
    return fractions


def count_read_bytes(instructions: Sequence[Instruction], inputs: Iterable[Instruction]) -> int:
    """`instructions` are in execution order."""
    used_fractions = _find_used_fractions(instructions)
    return round(sum(value.shape.nbytes * used_fractions.get(value, 0) for value in inputs))


def count_written_bytes(output: Instruction) -> int:
    if output.opcode in ("dynamic-update-slice", "scatter"):
        update = output.operands[1 if output.opcode == "dynamic-update-slice" else -1]
        return min(update.shape.nbytes, output.shape.nbytes)
    return sum(leaf.nbytes for _, leaf in output.shape.iter_leaves())


def count_kernel_bytes(kernel: Instruction) -> int:
    computation = kernel.called[0]
    instructions = computation.get_instructions()
    if kernel.attrs["emitter"] == FusionKind.HORIZONTAL:
        return sum(count_kernel_bytes(fusion) for fusion in instructions if fusion.opcode == "kernel")
    return count_read_bytes(instructions, computation.parameters) + sum(
        map(count_written_bytes, computation.get_outputs())
    )
