"""GEMM on the host. A task computes a block of the result in thread-local memory, then runs the epilogue on it."""

from dataclasses import dataclass, replace

from thunkd_server.compiler.codegen.elemental import REINDEXING_OPCODES
from thunkd_server.compiler.codegen.emitters.gemm.index_range import IndexRange
from thunkd_server.compiler.codegen.emitters.gemm.int8_microkernel import multiply_add_pairs, pair_int8_operands
from thunkd_server.compiler.codegen.emitters.gemm.microkernel import MacroKernel, RegisterTile, multiply_add
from thunkd_server.compiler.codegen.emitters.gemm.operands import GemmOperand, OperandAccessAnalysis
from thunkd_server.compiler.codegen.emitters.gemm.packing import (
    PanelPacker,
    allocate_local_matrix,
    can_read_scalars_in_place,
)
from thunkd_server.compiler.codegen.emitters.gemm.problem import Epilogue, GemmProblem
from thunkd_server.compiler.codegen.index import delinearize_index
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.vectorization import ceil_div, estimate_element_cost, next_power_of_two
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape
from thunkd_server.hlo.ir import get_post_order

_MAX_ROWS, _MAX_COLUMNS = 288, 256  # the accumulators and both packed operands fit the L2 cache
_TASK_MACS = 2**18  # multiply-adds: a few microseconds
_MIN_TASK_COUNT, _TARGET_TASK_COUNT = 4, 32
_MAX_EXTRA_OVERHEAD = 0.06
# Costs per element, in multiply-adds of the microkernel.
_READ_COST, _COPY_COST, _SPILL_COST = 1, 5, 48


@dataclass(frozen=True)
class _CacheBlocking:
    """The block of the GEMM that one task computes."""

    shape: GemmShape
    block_m: int
    block_n: int
    block_k: int

    @property
    def block_counts(self) -> tuple[int, int, int]:
        """The number of blocks along k, n and m."""
        shape = self.shape
        return ceil_div(shape.k, self.block_k), ceil_div(shape.n, self.block_n), ceil_div(shape.m, self.block_m)

    @property
    def task_count(self) -> int:
        return self.shape.batch * self.block_counts[0] * self.block_counts[1] * self.block_counts[2]

    @property
    def mac_count(self) -> int:
        return self.block_m * self.block_n * self.block_k


def _get_block_size(extent: int, block_count: int, alignment: int) -> int:
    return ceil_div(extent, block_count * alignment) * alignment


def _estimate_packing_cost(operand: GemmOperand, parameter_cost: int) -> int:
    value = operand.value
    while value.opcode in REINDEXING_OPCODES:
        value = value.operands[0]
    return (
        parameter_cost
        if value.opcode == "parameter"
        else _COPY_COST + 2 * estimate_element_cost(get_post_order([value]))
    )


def _choose_blocking(context: FusionEmitterContext, problem: GemmProblem, tile: RegisterTile) -> _CacheBlocking:
    """Starts from the largest blocks that fit the cache, and halves whichever dimension duplicates the least work."""
    shape = problem.shape
    is_read_in_place = can_read_scalars_in_place(
        OperandAccessAnalysis(context, problem.lhs).get_strides(problem.dtype), problem.dtype, shape.k
    )
    lhs_cost = _estimate_packing_cost(problem.lhs, _READ_COST if is_read_in_place else 2 * _COPY_COST)
    rhs_cost = _estimate_packing_cost(problem.rhs, _COPY_COST)

    def estimate_overhead(blocking: _CacheBlocking) -> float:
        split_k, column_blocks, row_blocks = blocking.block_counts
        repeated = lhs_cost * (column_blocks - 1) / shape.n + rhs_cost * (row_blocks - 1) / shape.m
        return repeated + _SPILL_COST * split_k * (split_k > 1) / shape.k

    block_m = _get_block_size(shape.m, ceil_div(shape.m, _MAX_ROWS), tile.row_count)
    block_n = _get_block_size(
        shape.n, ceil_div(shape.n, _MAX_COLUMNS * (1 if lhs_cost == _READ_COST else 2)), tile.width
    )
    best = _CacheBlocking(shape, block_m, block_n, shape.k)
    max_overhead = estimate_overhead(best) + _MAX_EXTRA_OVERHEAD
    while best.task_count < _TARGET_TASK_COUNT and best.mac_count >= 2 * _TASK_MACS:
        split_k, column_blocks, row_blocks = best.block_counts
        candidates = (
            replace(best, block_n=_get_block_size(shape.n, 2 * column_blocks, tile.width)),
            replace(best, block_m=_get_block_size(shape.m, 2 * row_blocks, tile.row_count)),
            replace(best, block_k=_get_block_size(shape.k, 2 * split_k, 64)),
        )
        finer = min(
            (candidate for candidate in candidates if candidate.task_count > best.task_count),
            key=estimate_overhead,
            default=None,
        )
        if finer is None or (best.task_count >= _MIN_TASK_COUNT and estimate_overhead(finer) > max_overhead):
            break
        best = finer
    return best


def plan_host_gemm(context: FusionEmitterContext, problem: GemmProblem) -> FusionEmissionPlan:
    paired = pair_int8_operands(problem)
    problem, accumulate = (paired, multiply_add_pairs) if paired else (problem, multiply_add)
    shape, dtype = problem.shape, problem.dtype
    tile = RegisterTile.choose_for_shape(context.target, dtype, shape.m, shape.n)
    blocking = _choose_blocking(context, problem, tile)
    epilogue, contiguous_size = Epilogue(context, problem, blocking.block_counts[0]), problem.get_contiguous_columns()
    batch_per_task = max(1, _TASK_MACS // blocking.mac_count)
    counts = (ceil_div(shape.batch, batch_per_task), *blocking.block_counts)

    def emit_task(kernel: KernelBuilder) -> None:
        group, split_index, column_block, row_block = delinearize_index(kernel.block_id, counts)
        rows = IndexRange.from_extent(kernel, shape.m).get_block(row_block, blocking.block_m)
        columns = IndexRange.from_extent(kernel, shape.n).get_block(column_block, blocking.block_n)
        k_range = IndexRange.from_extent(kernel, shape.k).get_block(split_index, blocking.block_k)
        block = allocate_local_matrix(kernel, dtype, rows.max_length, blocking.block_n, tile.vector_width)
        with kernel.emit_range_loop(shape.batch, group * batch_per_task, (group + 1) * batch_per_task) as batch:
            lhs, rhs = (
                PanelPacker(kernel, operand, batch, dtype, tile.vector_width) for operand in (problem.lhs, problem.rhs)
            )
            macro_kernel = MacroKernel(tile, shape.m, rows, columns, block, accumulate)
            macro_kernel.emit_block(k_range, lambda k_block: lhs.pack_lhs(rows, k_block), rhs)
            with rows.iterate_offsets() as row:
                for offsets, mask in columns.iterate_vectors(
                    min(tile.vector_width, next_power_of_two(contiguous_size)),
                    contiguous_size * (contiguous_size < shape.n),
                ):
                    linear_index = problem.to_linear_index(batch, rows.start + row, columns.start + offsets)
                    epilogue.store_results(
                        kernel,
                        split_index,
                        [((linear_index, mask), block.buffer.load(block.get_index(row, offsets), mask))],
                    )

    return epilogue.create_plan(KernelSpec(blocking.task_count // shape.batch * counts[0], 1, emit_task), "matrix")
