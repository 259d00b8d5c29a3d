"""Loop fusions, which compute each element independently, and in-place dynamic-update-slice fusions."""

from collections.abc import Callable, Sequence

from thunkd_server.compiler.codegen.builder import interleave_vectors
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.index import AffineExpr, delinearize_index, linearize_index, make_ramp
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    emit_vector_loop,
    estimate_element_cost,
    get_elements_per_task,
    get_gpu_vector_width,
    get_host_vector_width,
    get_inner_extent,
    get_interleave_count,
    get_record_field_count,
)
from thunkd_server.compiler.fusion.configs import UnrollConfig
from thunkd_server.compiler.fusion.indexing_analysis import get_element_count
from thunkd_server.hlo.ir import Instruction

MaskedIndex = tuple[AffineExpr, Mask]
_MIN_VECTORIZED_ELEMENTS = 4096  # below this a GPU has idle threads
_MIN_UNROLLED_ELEMENTS = 2**17


def plan_elementwise_kernel(
    context: FusionEmitterContext,
    size: int,
    emit_elements: Callable[[KernelBuilder, Sequence[MaskedIndex]], None],
    contiguous_size: int = 0,
) -> KernelSpec:
    """Returns a kernel that calls `emit_elements` with linear indices that together cover range(`size`) once.

    No vector crosses a multiple of `contiguous_size`, unless that would make the vectors too narrow.
    """
    if context.on_gpu:
        vector_width = (
            get_gpu_vector_width(context.instructions, size, contiguous_size or size)
            if size >= _MIN_VECTORIZED_ELEMENTS
            else 1
        )
        # Several narrow loads in flight make up for a wide one.
        unroll_factor = (
            4 // vector_width
            if size >= _MIN_UNROLLED_ELEMENTS and vector_width < 4 and estimate_element_cost(context.instructions) < 50
            else 1
        )
        unroll_factor *= context.get_vector_count(1) if size >= _MIN_VECTORIZED_ELEMENTS else 1
        block_count = ceil_div(size // vector_width, unroll_factor * context.block_size)
        return KernelSpec(
            block_count,
            context.block_size,
            lambda kernel: _emit_gpu_thread(kernel, size, vector_width, unroll_factor, emit_elements),
        )
    field_count = 1 if contiguous_size else get_record_field_count(context, size)
    inner = get_inner_extent(
        context.instructions, size, contiguous_size if contiguous_size >= 4 else size // field_count, field_count
    )
    register_count = (
        context.get_vector_count(get_interleave_count(context.target, context.instructions, inner))
        if field_count == 1
        else 1
    )
    vector_width, task_size = (
        get_host_vector_width(context.target, inner, register_count),
        get_elements_per_task(context) // field_count,
    )
    row_count, rows_per_task = size // field_count // inner, max(1, task_size // inner)
    vector_count = ceil_div(inner, vector_width)
    vectors_per_task = ceil_div(vector_count, ceil_div(inner, task_size))
    chunk_count = ceil_div(vector_count, vectors_per_task)

    def emit_task(kernel: KernelBuilder) -> None:
        row_block, chunk = divmod(kernel.block_id, chunk_count)
        with kernel.emit_range_loop(row_count, row_block * rows_per_task, (row_block + 1) * rows_per_task) as row:
            for column, mask in emit_vector_loop(
                kernel, inner, vector_width, chunk * vectors_per_task, vectors_per_task
            ):
                emit_elements(
                    kernel, [((row * inner + column) * field_count + field, mask) for field in range(field_count)]
                )

    return KernelSpec(ceil_div(row_count, rows_per_task) * chunk_count, 1, emit_task)


def _emit_gpu_thread(
    kernel: KernelBuilder,
    size: int,
    vector_width: int,
    unroll_factor: int,
    emit_elements: Callable[[KernelBuilder, Sequence[MaskedIndex]], None],
) -> None:
    thread_count, vector_count = kernel.context.block_size, size // vector_width
    vector_indices = [
        (kernel.block_id * unroll_factor + unroll_index) * thread_count + kernel.thread_id
        for unroll_index in range(unroll_factor)
    ]
    (first, mask), *others = (kernel.emit_bounds_check(vector_index, vector_count) for vector_index in vector_indices)
    with kernel.builder.emit_if(mask.uniform):
        emit_elements(
            kernel,
            [
                (vector_index * vector_width + make_ramp(vector_width), mask)
                for vector_index, mask in ((first, ALL_TRUE_MASK), *others)
            ],
        )


def store_outputs(
    elemental: ElementalIrEmitter, outputs: Sequence[tuple[int, Instruction]], masked_indices: Sequence[MaskedIndex]
) -> None:
    """Computes every value before storing any, since an output may alias an operand."""
    values = [[elemental.emit_at(output, *masked_index) for _, output in outputs] for masked_index in masked_indices]
    if merged := _merge_record_fields(masked_indices):
        values_by_output = zip(*values, strict=True)
        masked_indices, values = (
            [merged],
            [
                [
                    interleave_vectors(
                        [field_value.splat(masked_indices[0][0].vector_width) for field_value in value_group]
                    )
                    for value_group in values_by_output
                ]
            ],
        )
    for (linear_index, mask), value_group in zip(masked_indices, values, strict=True):
        for (index, _), value in zip(outputs, value_group, strict=True):
            elemental.kernel.get_output(index).store(linear_index, value, mask)


def _merge_record_fields(masked_indices: Sequence[MaskedIndex]) -> MaskedIndex | None:
    """Returns one contiguous index if `masked_indices` are the successive fields of consecutive records, else None."""
    first, field_count = masked_indices[0][0], len(masked_indices)
    start, stride = first.match_ramp() or (first, 0)
    if not 1 < field_count == stride or masked_indices != [
        (first + field, ALL_TRUE_MASK) for field in range(field_count)
    ]:
        return None
    return start + make_ramp(first.vector_width * field_count), ALL_TRUE_MASK


def list_unroll_configs(context: FusionEmitterContext) -> list[UnrollConfig]:
    return [UnrollConfig(count) for count in ((2, 4) if context.on_gpu else (1, 2, 4))]


def plan_loop_fusion(context: FusionEmitterContext) -> FusionEmissionPlan:
    outputs = list(enumerate(context.computation.get_outputs()))
    size = get_element_count(outputs[0][1])
    spec = plan_elementwise_kernel(
        context, size, lambda kernel, masked_indices: store_outputs(ElementalIrEmitter(kernel), outputs, masked_indices)
    )
    return FusionEmissionPlan([spec], configs=list_unroll_configs(context))


def plan_in_place_update(context: FusionEmitterContext) -> FusionEmissionPlan:
    base, values, *starts = context.computation.root.operands
    dims, sizes = base.shape.dims, values.shape.dims

    def emit_elements(kernel: KernelBuilder, masked_indices: Sequence[MaskedIndex]) -> None:
        elemental = ElementalIrEmitter(kernel)
        slice_offset = linearize_index(elemental.emit_slice_start(starts, dims, sizes), dims)
        for (linear_index, mask), value in [
            (masked_index, elemental.emit_at(values, *masked_index)) for masked_index in masked_indices
        ]:
            kernel.get_output(0).store(
                slice_offset + linearize_index(delinearize_index(linear_index, sizes), dims), value, mask
            )

    contiguous_size = 1
    for extent, base_extent in zip(reversed(sizes), reversed(dims), strict=True):
        contiguous_size *= extent
        if extent != base_extent:
            break
    return FusionEmissionPlan([plan_elementwise_kernel(context, values.shape.size, emit_elements, contiguous_size)])
