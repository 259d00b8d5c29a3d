"""In-place scatter. An update window that is out of bounds is dropped entirely.

On a GPU each vector of updates has a thread, and conflicting updates use atomics. On the host, and where atomics do not
apply, each worker owns a partition of the destination and applies the updates in order.
"""

import math
from collections.abc import Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.atomics import can_combine_atomically, emit_atomic_update, has_vector_atomic_add
from thunkd_server.compiler.codegen.builder import Value, and_conditions
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.elementwise import emit_computation
from thunkd_server.compiler.codegen.emitters.loop import MaskedIndex, plan_elementwise_kernel
from thunkd_server.compiler.codegen.index import (
    ZERO,
    AffineExpr,
    Index,
    delinearize_index,
    get_index_type,
    linearize_index,
    make_symbol,
)
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    emit_vector_loop,
    estimate_element_cost,
    get_elements_per_task,
    get_host_vector_width,
    get_interleave_count,
)

_MAX_ORDERED_GPU_THREADS = 2**15
_MAX_HOST_PARTITIONS = 4  # each reads all the indices
_MIN_PARTITIONED_WINDOW_OPERATIONS = 256  # below this the mispredicted partition check dominates


class _ScatterEmitter:
    def __init__(self, context: FusionEmitterContext) -> None:
        self.context, root = context, context.computation.root
        count = len(root.operands) // 2
        self.shape, self.indices, self.updates = (
            root.operands[0].shape,
            root.operands[count],
            root.operands[count + 1 :],
        )
        self.indexing, self.combiner, self.has_unique_indices = (
            root.attrs["indexing"],
            root.called[0],
            root.attrs["unique_indices"],
        )
        self.dims = self.updates[0].shape.dims
        self.window = [self.dims[axis] for axis in self.indexing.window_dims]
        self.batch = [extent for axis, extent in enumerate(self.dims) if axis not in self.indexing.window_dims]
        skipped, window_sizes = (*self.indexing.collapsed_dims, *self.indexing.operand_batching_dims), iter(self.window)
        self.slice_sizes = [1 if axis in skipped else next(window_sizes) for axis in range(self.shape.rank)]
        # Otherwise two windows are identical or disjoint.
        self.may_overlap = any(1 < self.slice_sizes[axis] < self.shape.dims[axis] for axis in self.indexing.index_map)

    def emit_destination(self, elemental: ElementalIrEmitter, index: Index) -> tuple[AffineExpr, Value | None]:
        """Returns the linear index that the update at `index` writes, and whether its window is in bounds."""
        offsets, starts = elemental.split_gather_index(self.indexing, self.indices, self.shape.rank, index)
        in_bounds = None
        for axis, start in starts.items():
            limit, dtype = self.shape.dims[axis] - self.slice_sizes[axis], self.indices.shape.dtype
            index_type = get_index_type(0, limit)
            extended_start = start.resize("i64" if dtype.bits == 64 else index_type, dtype.is_signed)
            in_bounds = and_conditions(in_bounds, elemental.builder.emit_compare("ule", extended_start, limit))
            offsets[axis] += make_symbol(extended_start.resize(index_type), limit + 1)
        return linearize_index(offsets, self.shape.dims), in_bounds

    def apply_update(
        self, elemental: ElementalIrEmitter, index: Index, linear_index: AffineExpr, mask: Mask, atomically: bool
    ) -> None:
        kernel = elemental.kernel
        outputs = [kernel.get_output(output_index) for output_index in range(len(self.updates))]
        with elemental.use_mask(mask):
            values = [elemental.emit_element(update, index) for update in self.updates]
        if atomically:
            emit_atomic_update(outputs[0], linear_index, values[0], self.combiner, self.context.target)
            return
        current = [output.load(linear_index, mask) for output in outputs]
        for output, result in zip(
            outputs, emit_computation(self.combiner, current + values, kernel.on_gpu), strict=True
        ):
            output.store(linear_index, result, mask)

    def emit_parallel_updates(self, kernel: KernelBuilder, masked_indices: Sequence[MaskedIndex]) -> None:
        elemental = ElementalIrEmitter(kernel)
        for linear_index, mask in masked_indices:
            with kernel.builder.emit_if(mask.uniform):
                index = delinearize_index(linear_index, self.dims)
                destination, in_bounds = self.emit_destination(elemental, index)
                with kernel.builder.emit_if(in_bounds):
                    self.apply_update(
                        elemental, index, destination, ALL_TRUE_MASK, atomically=not self.has_unique_indices
                    )

    def _get_update_index(self, batch: Index, window: Index) -> Index:
        batch_coordinates, window_coordinates = iter(batch), iter(window)
        return tuple(
            next(window_coordinates if axis in self.indexing.window_dims else batch_coordinates)
            for axis in range(len(self.dims))
        )

    def emit_ordered_updates(
        self, kernel: KernelBuilder, partition: AffineExpr, partition_count: int, element: AffineExpr | None
    ) -> None:
        """Applies, in order, the updates in `partition`: one `element` of each window, or all if it is None."""
        elemental, builder, size = ElementalIrEmitter(kernel), kernel.builder, math.prod(self.window)
        with kernel.emit_range_loop(math.prod(self.batch)) as batch_index:
            batch = delinearize_index(batch_index, self.batch)
            window_start, in_bounds = self.emit_destination(
                elemental, self._get_update_index(batch, delinearize_index(ZERO, self.window))
            )
            if partition_count > 1:
                in_bounds = and_conditions(
                    in_bounds,
                    (window_start // ceil_div(self.shape.size, partition_count))
                    .emit(builder, "i32")
                    .equals(partition.emit(builder)),
                )

            def apply_at(linear_index: AffineExpr, mask: Mask = ALL_TRUE_MASK) -> None:
                index = self._get_update_index(batch, delinearize_index(linear_index, self.window))
                self.apply_update(elemental, index, self.emit_destination(elemental, index)[0], mask, atomically=False)

            with builder.emit_if(in_bounds):
                if element is not None:
                    apply_at(element)
                    return
                inner = next((extent for extent in reversed(self.window) if extent > 1), 1)
                target = self.context.target
                vector_width = (
                    1
                    if kernel.on_gpu
                    else get_host_vector_width(
                        target, inner, get_interleave_count(target, self.context.instructions, inner)
                    )
                )
                with kernel.emit_range_loop(size // inner) as outer:
                    for column, mask in emit_vector_loop(kernel, inner, vector_width):
                        apply_at(outer * inner + column, mask)


def _plan_host_kernel(context: FusionEmitterContext, emitter: _ScatterEmitter) -> KernelSpec:
    size, window_size = math.prod(emitter.dims), math.prod(emitter.window)
    task_count = 1 if emitter.may_overlap else ceil_div(size, get_elements_per_task(context))
    if (
        task_count > 1 and window_size > 1 and emitter.slice_sizes[-1] < emitter.shape.dims[-1]
    ):  # as in x.at[:, columns]: row by row
        chunk_size = ceil_div(window_size, task_count)

        def emit_task(kernel: KernelBuilder) -> None:
            with kernel.emit_range_loop(
                window_size, kernel.block_id * chunk_size, (kernel.block_id + 1) * chunk_size
            ) as element:
                emitter.emit_ordered_updates(kernel, ZERO, 1, element)

        return KernelSpec(ceil_div(window_size, chunk_size), 1, emit_task)
    should_partition = window_size * estimate_element_cost(context.instructions) >= _MIN_PARTITIONED_WINDOW_OPERATIONS
    partition_count = min(_MAX_HOST_PARTITIONS, task_count) if should_partition else 1
    return KernelSpec(
        partition_count, 1, lambda kernel: emitter.emit_ordered_updates(kernel, kernel.block_id, partition_count, None)
    )


def plan_scatter(context: FusionEmitterContext) -> FusionEmissionPlan:
    emitter = _ScatterEmitter(context)
    size, window_size, dtype = math.prod(emitter.dims), math.prod(emitter.window), emitter.shape.dtype
    if not context.on_gpu:
        return FusionEmissionPlan([_plan_host_kernel(context, emitter)])
    commutes = dtype.is_integer or dtype is DType.PRED or not context.options.deterministic
    if emitter.has_unique_indices or (
        len(emitter.updates) == 1 and commutes and can_combine_atomically(dtype, emitter.combiner)
    ):
        ends_in_window = len(emitter.dims) - 1 in emitter.indexing.window_dims
        is_vectorized = ends_in_window and (
            emitter.has_unique_indices or has_vector_atomic_add(dtype, emitter.combiner, context.target)
        )
        spec = plan_elementwise_kernel(
            context, size, emitter.emit_parallel_updates, emitter.dims[-1] if is_vectorized else 1
        )
        return FusionEmissionPlan([spec], variant="scatter/unique" if emitter.has_unique_indices else "scatter/atomic")
    threads_per_partition = 1 if emitter.may_overlap else window_size
    partition_count = (
        1
        if emitter.may_overlap
        else max(1, min(_MAX_ORDERED_GPU_THREADS // window_size, math.prod(emitter.batch) // 8))
    )

    def emit_thread(kernel: KernelBuilder) -> None:
        global_thread_id, mask = kernel.emit_bounds_check(
            kernel.block_id * context.block_size + kernel.thread_id, partition_count * threads_per_partition
        )
        partition, element = divmod(global_thread_id, threads_per_partition)
        with kernel.builder.emit_if(mask.uniform):
            emitter.emit_ordered_updates(kernel, partition, partition_count, None if emitter.may_overlap else element)

    return FusionEmissionPlan(
        [
            KernelSpec(
                ceil_div(partition_count * threads_per_partition, context.block_size), context.block_size, emit_thread
            )
        ],
        variant="scatter/ordered",
    )
