"""Split-K for long dot products without operand reuse, as in the weight gradient of a depthwise convolution."""

import math

from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.microkernel import multiply_add
from thunkd_server.compiler.codegen.emitters.gemm.problem import Epilogue, GemmProblem
from thunkd_server.compiler.codegen.index import AffineExpr, make_ramp
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.memory import ALL_TRUE_MASK
from thunkd_server.compiler.codegen.type_conversion import emit_literal
from thunkd_server.compiler.codegen.vectorization import ceil_div, get_native_vector_width

_MIN_SPLIT_LENGTH = 256
_HOST_PARTIAL_SUM_COUNT = 2**14


def plan_split_k_reduction(context: FusionEmitterContext, problem: GemmProblem) -> FusionEmissionPlan | None:
    """Returns None unless the outputs are so few and k is so large that split-K is faster."""
    shape, k = problem.instruction.shape, problem.shape.k
    partial_sum_count = 1024 * context.target.gpu.sm_count if context.on_gpu else _HOST_PARTIAL_SUM_COUNT
    split_k = min(partial_sum_count // shape.size, k // _MIN_SPLIT_LENGTH, math.isqrt(k))
    if split_k < 2:
        return None
    split_length = ceil_div(k, split_k)
    epilogue = Epilogue(context, problem, ceil_div(k, split_length))
    vector_width = 1 if context.on_gpu else math.gcd(shape.dims[-1], get_native_vector_width(context.target))

    def emit_partial_sum(kernel: KernelBuilder, split_index: AffineExpr, linear_index: AffineExpr) -> None:
        batch, row, column = problem.to_coordinates(linear_index)
        accumulator = kernel.builder.create_variable(emit_literal(kernel.builder, problem.dtype, 0), vector_width)
        with kernel.emit_range_loop(k, split_index * split_length, (split_index + 1) * split_length) as k_index:
            elemental = ElementalIrEmitter(kernel)
            lhs = problem.lhs.emit_read(elemental, (batch, row, k_index), ALL_TRUE_MASK, problem.dtype)
            rhs = problem.rhs.emit_read(elemental, (batch, column, k_index), ALL_TRUE_MASK, problem.dtype)
            accumulator.store(multiply_add(lhs, rhs, accumulator.load()))
        epilogue.store_results(kernel, split_index, [((linear_index, ALL_TRUE_MASK), accumulator.load())])

    def emit_thread(kernel: KernelBuilder) -> None:
        slot, mask = kernel.emit_bounds_check(
            kernel.block_id * context.block_size + kernel.thread_id, epilogue.split_k * shape.size
        )
        with kernel.builder.emit_if(mask.uniform):
            emit_partial_sum(kernel, *divmod(slot, shape.size))

    def emit_task(kernel: KernelBuilder) -> None:
        with kernel.emit_range_loop(shape.size // vector_width) as vector:
            emit_partial_sum(kernel, kernel.block_id, vector * vector_width + make_ramp(vector_width))

    block_count = ceil_div(epilogue.split_k * shape.size, context.block_size) if context.on_gpu else epilogue.split_k
    return epilogue.create_plan(
        KernelSpec(block_count, context.block_size, emit_thread if context.on_gpu else emit_task), "matrix-direct"
    )
