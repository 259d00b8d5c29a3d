"""Selects vector widths, and emits the vectorized loops of host tasks."""

import math
from collections.abc import Iterator, Sequence

from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_masked_ramp, make_ramp
from thunkd_server.compiler.codegen.kernel import FusionEmitterContext, KernelBuilder
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.fusion.cost_model import estimate_flops_per_element, get_reduction_size
from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind
from thunkd_server.compiler.fusion.fusion_kind import REDUCTION_KINDS
from thunkd_server.compiler.fusion.indexing_analysis import (
    find_identity_indexed,
    get_contiguous_length,
    get_dims,
    get_element_count,
)
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Instruction

_TASK_OPERATIONS = 2**18  # a few microseconds: well above the cost of handing a task to another thread
_MIN_INTERLEAVED_OPERATIONS = 16  # out-of-order execution overlaps shorter dependency chains
_COMPUTE_BOUND_OPERATIONS = 200  # per element; above this, wider vectors only increase code size
_MIN_DEINTERLEAVED_ELEMENTS = 1024  # elements
_ROW_FIELD_LIMIT, _MAX_MATRIX_FIELDS, _CONCATENATE_FIELD_LIMIT = 8, 16, 32
_MAX_RECORD_OPERATIONS = 2048


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def get_native_vector_width(target: Target) -> int:
    """The f32 elements in one of the CPU's vector registers."""
    return 16 if "avx512f" in target.features else 8 if "avx" in target.features else 4


def estimate_element_cost(instructions: Sequence[Instruction]) -> int:
    return sum(
        estimate_flops_per_element(instruction)
        * (1 if get_fusion_kind(instruction) in REDUCTION_KINDS else get_reduction_size(instruction))
        for instruction in instructions
    )


def get_elements_per_task(context: FusionEmitterContext) -> int:
    return max(64, _TASK_OPERATIONS // max(estimate_element_cost(context.instructions), 8))


def get_gpu_vector_width(instructions: Sequence[Instruction], size: int, width: int) -> int:
    """Returns the vector width for 128-bit accesses to arrays of `size` elements, as far as `width` and the access
    patterns allow.
    """
    arrays = [
        instruction
        for instruction in instructions
        if 2 * get_element_count(instruction) > size and not instruction.shape.is_tuple
    ]
    itemsizes = [
        instruction.shape.dtype.itemsize for instruction in arrays if instruction.opcode in ("parameter", "convert")
    ]
    min_itemsize = min((itemsize for itemsize in itemsizes if itemsize > 1), default=2 if itemsizes else 4)
    vector_width = 16 // min_itemsize
    if estimate_element_cost(instructions) > _COMPUTE_BOUND_OPERATIONS:
        vector_width = min(vector_width, 2)
    contiguous_sizes = (
        get_contiguous_length(instruction) for instruction in arrays if instruction.opcode not in ("broadcast", "iota")
    )
    # A vector that straddled a padding or update boundary would need a branch for each lane.
    boundaries = [instruction.attrs["padding"][-1].low for instruction in arrays if instruction.opcode == "pad"]
    boundaries += [
        1
        for instruction in arrays
        if instruction.opcode == "dynamic-update-slice"
        and instruction.shape.dims[-1:] != instruction.operands[1].shape.dims[-1:]
    ]
    return math.gcd(vector_width, width, *contiguous_sizes, *boundaries)


def get_record_field_count(context: FusionEmitterContext, size: int) -> int:
    """Returns the length of short rows that vectorize badly, such as points, pixels or tiny matrices, or else 1.

    A host loop then deinterleaves them: one vector for each field, with one row in each lane.
    """
    instructions = [instruction for instruction in context.instructions if instruction.opcode != "tuple"]
    lengths = [1]
    for instruction in (
        find_identity_indexed(instructions, context.computation.get_outputs())
        if size >= _MIN_DEINTERLEAVED_ELEMENTS
        else ()
    ):
        if get_element_count(instruction) != size:
            continue
        contiguous_size, matrix_size = get_contiguous_length(instruction), math.prod(get_dims(instruction)[-2:])
        if instruction.opcode in ("transpose", "reduce") and contiguous_size < matrix_size <= _MAX_MATRIX_FIELDS:
            lengths.append(matrix_size)
        elif contiguous_size < (
            _CONCATENATE_FIELD_LIMIT
            if instruction.opcode == "concatenate" and len(instruction.operands) > 2
            else _ROW_FIELD_LIMIT
        ):
            lengths.append(contiguous_size)
    field_count = max(length for length in lengths if length == 1 or length != next_power_of_two(length))
    return field_count if field_count * estimate_element_cost(instructions) <= _MAX_RECORD_OPERATIONS else 1


def get_inner_extent(instructions: Sequence[Instruction], size: int, width: int, field_count: int = 1) -> int:
    """Returns a divisor of `width`: how many consecutive elements of arrays of `size` a host loop can vectorize over.

    If `field_count` > 1 it counts records.
    """
    contiguous_sizes = set()
    for instruction in instructions:
        if instruction.opcode != "tuple":
            contiguous_size = (
                max(get_contiguous_length(instruction) // field_count, 1)
                if get_element_count(instruction) == size
                else get_contiguous_length(instruction)
            )
            contiguous_sizes.add((get_element_count(instruction) in (size, size // field_count), contiguous_size))
    for is_iterated, contiguous_size in sorted(
        contiguous_sizes, reverse=True
    ):  # other arrays may divide width by chance
        if width % contiguous_size == 0 and contiguous_size >= (4 if is_iterated else 16):
            width = contiguous_size
    return width


def get_host_vector_width(target: Target, extent: int, register_count: int = 1) -> int:
    return min(register_count * get_native_vector_width(target), next_power_of_two(extent))


def get_interleave_count(target: Target, instructions: Sequence[Instruction], extent: int) -> int:
    """Returns the vector registers per iteration: interleaving hides the latency of a long dependency chain."""
    cost, vector_width = estimate_element_cost(instructions), get_native_vector_width(target)
    candidates = (
        (4, 2)
        if _MIN_INTERLEAVED_OPERATIONS <= cost < _COMPUTE_BOUND_OPERATIONS // 2
        else (2,)
        if _MIN_INTERLEAVED_OPERATIONS <= cost < _COMPUTE_BOUND_OPERATIONS
        else ()
    )
    return next(
        (count for count in candidates if extent % (count * vector_width) == 0 or extent >= 8 * count * vector_width), 1
    )


def get_vector_index(
    kernel: KernelBuilder, vector_index: AffineExpr, vector_width: int, extent: int
) -> tuple[AffineExpr, Mask]:
    """Returns the indices of vector `vector_index` of range(`extent`), and the mask of its in-bounds lanes."""
    linear_indices = vector_index * vector_width + make_ramp(vector_width)
    if linear_indices.high < extent:
        return linear_indices, ALL_TRUE_MASK
    in_bounds = linear_indices.emit(kernel.builder) < extent
    return make_masked_ramp((vector_index * vector_width).emit(kernel.builder), vector_width, extent), Mask(
        per_lane=in_bounds
    )


def get_aligned_vector_index(
    kernel: KernelBuilder, first: AffineExpr, vector_width: int, extent: int
) -> tuple[AffineExpr, Mask]:
    """Returns the indices from `first` on, and their uniform bounds mask.

    `first` and `extent` are multiples of `vector_width`.
    """
    vector_index, mask = kernel.emit_bounds_check(first // vector_width, extent // vector_width)
    return vector_index * vector_width + make_ramp(vector_width), mask


def emit_vector_loop(
    kernel: KernelBuilder, extent: int, vector_width: int, first: AffineExpr = ZERO, count: int = 0
) -> Iterator[tuple[AffineExpr, Mask]]:
    """Emits a vectorized loop over range(`extent`), or over `count` vectors from vector `first` on."""
    full_vector_count, vector_count = extent // vector_width, ceil_div(extent, vector_width)
    peels_tail = 4 <= full_vector_count < vector_count  # then only the last vector needs a mask
    with kernel.emit_range_loop(
        full_vector_count if peels_tail else vector_count, first, first + count if count else None
    ) as vector_index:
        yield get_vector_index(kernel, vector_index, vector_width, extent)
    if peels_tail:
        is_last = (
            (first + count).emit(kernel.builder) > full_vector_count
            if count and first.low + count <= full_vector_count
            else None
        )
        with kernel.builder.emit_if(is_last):
            yield get_vector_index(kernel, AffineExpr(full_vector_count), vector_width, extent)
