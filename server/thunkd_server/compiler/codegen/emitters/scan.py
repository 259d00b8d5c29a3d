"""Inclusive prefix scans of [outer, length, columns] along the middle axis."""

import math
from collections.abc import Sequence

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.atomics import emit_acquire_wait, emit_fetch_increment, emit_release_increment
from thunkd_server.compiler.codegen.builder import Value, Variable
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.elementwise import emit_computation
from thunkd_server.compiler.codegen.emitters.loop import MaskedIndex
from thunkd_server.compiler.codegen.index import ZERO, AffineExpr, make_ramp, make_symbol
from thunkd_server.compiler.codegen.kernel import (
    WARP_SIZE,
    FusionEmissionPlan,
    FusionEmitterContext,
    KernelBuilder,
    KernelSpec,
    MemzeroStep,
)
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK, Mask
from thunkd_server.compiler.codegen.type_conversion import get_register_type
from thunkd_server.compiler.codegen.vectorization import (
    ceil_div,
    get_aligned_vector_index,
    get_elements_per_task,
    get_host_vector_width,
    get_vector_index,
)

_GPU_VECTOR_WIDTH = 4
_MAX_THREAD_SCAN_LENGTH = 16
_MAX_WARP_SCAN_LENGTH = 1024
_MAX_BLOCK_SCAN_LENGTH = 8192
_LOOKBACK_VECTORS_PER_THREAD = 4  # vectors for each thread


class _ScanEmitter:
    def __init__(self, kernel: KernelBuilder, length: int, vector_width: int) -> None:
        self.kernel, self.builder, self.elemental = kernel, kernel.builder, ElementalIrEmitter(kernel)
        self.root, self.length = kernel.context.computation.root, length
        element_types = [get_register_type(operand.shape.dtype) for operand in self.root.operands]
        self.carry: list[Variable] = [
            self.builder.create_variable(self.builder.constant(element_type, 0), vector_width)
            for element_type in element_types
        ]

    def get_scan_coordinate(self, step: AffineExpr) -> AffineExpr:
        return step * -1 + (self.length - 1) if self.root.attrs["reverse"] else step

    def load_operands(self, masked_index: MaskedIndex) -> list[Value]:
        return [
            self.elemental.emit_at(operand, *masked_index).splat(masked_index[0].vector_width)
            for operand in self.root.operands
        ]

    def store_results(self, masked_index: MaskedIndex, values: Sequence[Value]) -> None:
        for index, value in enumerate(values):
            self.kernel.get_output(index).store(masked_index[0], value, masked_index[1])

    def apply_combiner(self, prefix: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        return emit_computation(self.root.called[0], [*prefix, *values], self.kernel.on_gpu)

    def add_prefix(self, prefix: Sequence[Value], values: Sequence[Value], has_prefix: Value) -> list[Value]:
        """Combines `prefix` with `values` where `has_prefix`, so the scan needs no identity element."""
        return [
            has_prefix.select(new, old) for new, old in zip(self.apply_combiner(prefix, values), values, strict=True)
        ]

    def add_carry(self, values: Sequence[Value], step: AffineExpr) -> list[Value]:
        return self.add_prefix([carry.load() for carry in self.carry], values, step.emit(self.builder) > 0)

    def set_carry(self, values: Sequence[Value]) -> None:
        for carry, value in zip(self.carry, values, strict=True):
            carry.store(value)

    def scan_columns(self, outer_index: AffineExpr, column: AffineExpr, column_count: int, mask: Mask) -> None:
        with self.kernel.emit_range_loop(self.length) as step:
            masked_index = (outer_index * self.length + self.get_scan_coordinate(step)) * column_count + column, mask
            values = self.add_carry(self.load_operands(masked_index), step)
            self.set_carry(values)
            self.store_results(masked_index, values)

    def scan_row(self, row: AffineExpr, thread_count: int, vector_width: int) -> None:
        """Scans `row` one tile at a time with a group of `thread_count` threads."""
        with self.kernel.emit_range_loop(ceil_div(self.length, thread_count * vector_width)) as tile:
            ((masked_index, values),), totals = self.scan_tile(row, tile, thread_count, vector_width, 1)
            self.store_results(masked_index, self.add_carry(values, tile))
            self.set_carry(self.add_carry(totals, tile))

    def scan_tile(
        self, row: AffineExpr, tile: AffineExpr, thread_count: int, vector_width: int, vectors_per_thread: int
    ) -> tuple[list[tuple[MaskedIndex, list[Value]]], list[Value]]:
        """Scans one tile within each vector, then the warp, then the block. Returns its values and its totals."""
        kernel, width = self.kernel, min(thread_count, WARP_SIZE)
        warp, lane_id = divmod(kernel.thread_id % thread_count, width)
        masked_indices = []
        for index in range(vectors_per_thread):
            vector = (tile * thread_count + warp * width) * vectors_per_thread + index * width + lane_id
            if kernel.on_gpu and self.length % vector_width == 0:
                steps, mask = get_aligned_vector_index(kernel, vector * vector_width, vector_width, self.length)
            else:
                steps, mask = get_vector_index(kernel, vector, vector_width, self.length)
            masked_indices.append((row * self.length + self.get_scan_coordinate(steps), mask))
        scanned: list[list[Value]] = []
        totals: list[Value] = []
        for loaded in [self.load_operands(masked_index) for masked_index in masked_indices]:
            values = self._scan_vector(loaded, vector_width)
            vector_totals = [value.extract_lane(vector_width - 1) for value in values]
            if thread_count > 1:
                values, vector_totals = self.scan_warp(values, vector_totals)
            scanned.append(self.apply_combiner(totals, values) if totals else values)
            totals = self.apply_combiner(totals, vector_totals) if totals else vector_totals
        if thread_count > WARP_SIZE:
            scanned, totals = self.scan_block(scanned, totals)
        return list(zip(masked_indices, scanned, strict=True)), totals

    def _scan_vector(self, values: list[Value], vector_width: int) -> list[Value]:
        lane_indices = make_ramp(vector_width).emit(self.builder)
        for distance in (1 << power for power in range(vector_width.bit_length() - 1)):
            shifted = [value.shuffle([max(0, lane - distance) for lane in range(vector_width)]) for value in values]
            values = self.add_prefix(shifted, values, lane_indices >= distance)
        return values

    def scan_warp(self, values: list[Value], totals: list[Value]) -> tuple[list[Value], list[Value]]:
        shuffle, lane_id = self.kernel.emit_warp_shuffle, (self.kernel.thread_id % WARP_SIZE).emit(self.builder)
        for distance in (1, 2, 4, 8, 16):
            totals = self.add_prefix([shuffle(total, "up", distance) for total in totals], totals, lane_id >= distance)
        values = self.add_prefix([shuffle(total, "up", 1) for total in totals], values, lane_id > 0)
        return values, [shuffle(total, "idx", WARP_SIZE - 1) for total in totals]

    def scan_block(self, vectors: list[list[Value]], totals: list[Value]) -> tuple[list[list[Value]], list[Value]]:
        kernel, warp_count = self.kernel, self.kernel.context.block_size // WARP_SIZE
        warp, lane_id = divmod(kernel.thread_id, WARP_SIZE)
        slots = [kernel.allocate_shared_memory(operand.shape.dtype, warp_count) for operand in self.root.operands]
        for slot, total in zip(slots, totals, strict=True):
            slot.store(warp, total, kernel.emit_bounds_check(lane_id, 1)[1])
        kernel.emit_barrier()
        prefix = totals = [slot.load(ZERO) for slot in slots]
        for other_warp in range(1, warp_count):
            is_current_warp = warp.emit(self.builder).equals(other_warp)
            prefix = [is_current_warp.select(total, old) for total, old in zip(totals, prefix, strict=True)]
            totals = self.apply_combiner(totals, [slot.load(AffineExpr(other_warp)) for slot in slots])
        kernel.emit_barrier()
        return [self.add_prefix(prefix, values, warp.emit(self.builder) > 0) for values in vectors], totals


class _DecoupledLookbackScan:
    """Single-pass scan of long rows with decoupled look-back: each block scans a tile and reads earlier tiles' totals.

    Every `block_size`th tile, an anchor, publishes its inclusive prefix; the others publish their aggregate. A tile
    always combines the last anchor with all aggregates since, whichever blocks have finished, so results are
    deterministic.
    """

    def __init__(self, kernel: KernelBuilder, row_count: int, length: int, tiles_per_row: int) -> None:
        self.kernel, self.builder, self.scan = kernel, kernel.builder, _ScanEmitter(kernel, length, 1)
        self.dtypes = [operand.shape.dtype for operand in self.scan.root.operands]
        self.slot_count, self.tiles_per_row = row_count * tiles_per_row, tiles_per_row
        # One workspace, or LLVM could move accesses to the totals past those to the flags.
        size = _get_record_bytes(kernel.context) * (self.slot_count + 1)
        self.flags, *self.totals = (
            kernel.get_workspace(0, dtype, size // dtype.itemsize) for dtype in (DType.U32, *self.dtypes)
        )
        self.is_first_thread = kernel.thread_id.emit(self.builder).equals(0)

    def emit_body(self) -> None:
        thread_count, slot = self.kernel.context.block_size, self._acquire_slot()
        row, tile = divmod(slot, self.tiles_per_row)
        scanned, totals = self.scan.scan_tile(row, tile, thread_count, _GPU_VECTOR_WIDTH, _LOOKBACK_VECTORS_PER_THREAD)
        is_anchor, has_prefix = (tile % thread_count).emit(self.builder).equals(0), tile.emit(self.builder) > 0
        self._publish_totals(slot, totals, ~is_anchor)
        prefix = self._emit_lookback(
            slot, has_prefix.select(((tile + (thread_count - 1)) % thread_count + 1).emit(self.builder), 0)
        )
        self._publish_totals(slot, self.scan.add_prefix(prefix, totals, has_prefix), is_anchor)
        for masked_index, values in scanned:
            self.scan.store_results(masked_index, self.scan.add_prefix(prefix, values, has_prefix))

    def _get_field_index(self, slot: AffineExpr, index: int) -> AffineExpr:
        """A slot holds a flag and then the totals. The flag after the last slot counts the blocks that have begun."""
        buffers = (self.flags, *self.totals)
        return (slot * len(buffers) + index) * (_get_field_bytes(self.kernel.context) // buffers[index].dtype.itemsize)

    def _acquire_slot(self) -> AffineExpr:
        """Assigns tiles in the order in which blocks start, so no block waits for one that cannot be scheduled."""
        shared = self.kernel.allocate_shared_memory(DType.U32, 1)
        with self.builder.emit_if(self.is_first_thread):
            shared.store(
                ZERO,
                emit_fetch_increment(
                    self.flags.emit_address(self._get_field_index(AffineExpr(self.slot_count), 0), is_write=True)
                ),
            )
        self.kernel.emit_barrier()
        return make_symbol(shared.load(ZERO), self.slot_count)

    def _publish_totals(self, slot: AffineExpr, totals: Sequence[Value], condition: Value) -> None:
        with self.builder.emit_if(self.is_first_thread & condition):
            for index, (buffer, total) in enumerate(zip(self.totals, totals, strict=True), 1):
                buffer.store(self._get_field_index(slot, index), total)
            emit_release_increment(self.flags.emit_address(self._get_field_index(slot, 0)))

    def _emit_lookback(self, slot: AffineExpr, distance: Value) -> list[Value]:
        """Combines the totals of the `distance` slots before `slot`, with one thread for each."""
        kernel, thread_id = self.kernel, self.kernel.thread_id.emit(self.builder)
        predecessor, has_predecessor = (
            make_symbol(slot.emit(self.builder) - distance + thread_id, self.slot_count),
            thread_id < distance,
        )
        with self.builder.emit_if(has_predecessor):
            emit_acquire_wait(self.flags.emit_address(self._get_field_index(predecessor, 0)), 1)
        totals = [
            buffer.load(self._get_field_index(predecessor, index), Mask(has_predecessor))
            for index, buffer in enumerate(self.totals, 1)
        ]
        values, totals = self.scan.scan_warp(totals, totals)
        (values,), _ = self.scan.scan_block([values], totals)
        results = [kernel.allocate_shared_memory(dtype, 1) for dtype in self.dtypes]
        for result, value in zip(results, values, strict=True):
            result.store(ZERO, value, Mask(thread_id.equals(self.builder.emit_intrinsic("smax", distance - 1, 0))))
        kernel.emit_barrier()
        return [result.load(ZERO) for result in results]


def plan_prefix_scan(context: FusionEmitterContext) -> FusionEmissionPlan:
    root = context.computation.root
    dims, axis = root.operands[0].shape.dims, root.attrs["dimension"]
    outer, length, column_count = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
    if not context.on_gpu:
        return FusionEmissionPlan([_plan_host_kernel(context, outer, length, column_count)])
    if column_count == 1 and length > _MAX_BLOCK_SCAN_LENGTH and outer < context.target.gpu.sm_count:
        return _plan_lookback_scan(context, outer, length)
    is_sequential = column_count > 1 or length <= _MAX_THREAD_SCAN_LENGTH
    group_size = 1 if is_sequential else WARP_SIZE if length <= _MAX_WARP_SCAN_LENGTH else context.block_size

    def emit_thread(kernel: KernelBuilder) -> None:
        scan_index, mask = kernel.emit_bounds_check(
            (kernel.block_id * context.block_size + kernel.thread_id) // group_size, outer * column_count
        )
        with kernel.builder.emit_if(mask.uniform):
            if is_sequential:
                _ScanEmitter(kernel, length, 1).scan_columns(
                    *divmod(scan_index, column_count), column_count, ALL_TRUE_MASK
                )
            else:
                _ScanEmitter(kernel, length, 1).scan_row(scan_index, group_size, _GPU_VECTOR_WIDTH)

    variant = "scan/thread" if is_sequential else "scan/warp" if group_size == WARP_SIZE else "scan/block"
    return FusionEmissionPlan(
        [KernelSpec(ceil_div(outer * column_count * group_size, context.block_size), context.block_size, emit_thread)],
        variant=variant,
    )


def _plan_lookback_scan(context: FusionEmitterContext, row_count: int, length: int) -> FusionEmissionPlan:
    tiles_per_row = ceil_div(length, context.block_size * _GPU_VECTOR_WIDTH * _LOOKBACK_VECTORS_PER_THREAD)
    spec = KernelSpec(
        row_count * tiles_per_row,
        context.block_size,
        lambda kernel: _DecoupledLookbackScan(kernel, row_count, length, tiles_per_row).emit_body(),
    )
    return FusionEmissionPlan(
        [MemzeroStep(0), spec], [(spec.block_count + 1) * _get_record_bytes(context)], "scan/chained"
    )


def _get_record_bytes(context: FusionEmitterContext) -> int:
    return _get_field_bytes(context) * (1 + len(context.computation.root.operands))


def _get_field_bytes(context: FusionEmitterContext) -> int:
    return max(DType.U32.itemsize, *(operand.shape.dtype.itemsize for operand in context.computation.root.operands))


def _plan_host_kernel(context: FusionEmitterContext, outer: int, length: int, column_count: int) -> KernelSpec:
    vector_width = (
        get_host_vector_width(context.target, column_count, 4)
        if column_count > 1
        else get_host_vector_width(context.target, length)
    )
    vector_count = ceil_div(column_count, vector_width)
    scans_per_task = max(1, get_elements_per_task(context) // (length * min(vector_width, column_count)))

    def emit_task(kernel: KernelBuilder) -> None:
        first = kernel.block_id * scans_per_task
        with kernel.emit_range_loop(outer * vector_count, first, first + scans_per_task) as scan_index:
            if column_count == 1:
                _ScanEmitter(kernel, length, 1).scan_row(scan_index, 1, vector_width)
                return
            outer_index, vector_index = divmod(scan_index, vector_count)
            column, mask = get_vector_index(kernel, vector_index, vector_width, column_count)
            _ScanEmitter(kernel, length, vector_width).scan_columns(outer_index, column, column_count, mask)

    return KernelSpec(ceil_div(outer * vector_count, scans_per_task), 1, emit_task)
