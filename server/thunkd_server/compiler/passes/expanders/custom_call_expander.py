"""The custom calls that need no library."""

from collections.abc import Callable
from functools import partial

from thunkd.errors import InvalidModuleError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.expanders.gamma import digamma, log_gamma
from thunkd_server.compiler.passes.expanders.rng_bit_generator import threefry
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    fori_loop,
    full,
    get_operands,
    iota,
    pack_results,
    pack_tuple,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo import backend_config
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import require

RULES = RuleSet()

_ANNOTATION_TARGETS = (
    "Sharding",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "LayoutConstraint",
    "annotate_device_placement",
    "MoveToHost",
    "MoveToDevice",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
    "xla.sdy.PropagationBarrier",
)


def _expand_annotation(call: Instruction) -> HloOp:
    require(call.operands, "expected an operand")
    operands = get_operands(call)
    return operands[0] if operands[0].shape == call.shape else pack_results(call.shape, operands)


def _expand_allocate_buffer(call: Instruction) -> HloOp:
    """Returns zeros, so that no data from an earlier execution leaks."""
    shapes = call.shape.elements or (call.shape,)
    require(all(shape.dtype.bits for shape in shapes), "the results must be arrays")
    return pack_results(call.shape, [full(0, shape.dtype, shape.dims) for shape in shapes])


def _expand_top_k(call: Instruction) -> HloOp:
    require(len(call.operands) == 1 and len(call.shape.elements) == 2, "expected one operand and two results")
    require(call.shape.elements[0].dims, "the results must not be scalars")
    return build_op("topk", HloOp(call.operands[0]), k=call.shape.elements[0].dims[-1])


def _expand_approx_top_k(call: Instruction) -> HloOp:
    """Computes the exact top-k, which meets any recall target."""
    arrays = get_operands(call)[: len(call.operands) // 2]
    require(arrays and len(call.called) == 1, "expected operands, their initial values and a comparator")
    require(len(call.shape.elements or [call.shape]) == len(arrays), "expected a result for each operand")
    dim = backend_config.parse_config(call.attrs["backend_config"]).get("reduction_dim", -1)
    result = next(call.shape.iter_leaves())[1]
    is_dimension = isinstance(dim, int) and 0 <= dim < min(result.rank, arrays[0].rank)
    require(is_dimension, "reduction_dim must be a dimension, got {}", dim)
    sorted_arrays = build_op("sort", *arrays, called=call.called, dimension=dim).unpack_tuple()
    return pack_results(call.shape, [array.slice_dim(dim, 0, result.dims[dim]) for array in sorted_arrays])


def _expand_pivots_to_permutation(call: Instruction) -> HloOp:
    """Traces each output index backwards through the swaps, so that all indices are computed in parallel."""
    require(len(call.operands) == 1 and call.operands[0].shape.dtype is DType.S32, "expected one s32 operand")
    pivots, dims = HloOp(call.operands[0]), next(call.shape.iter_leaves())[1].dims
    require(dims and pivots.dims and dims[:-1] == pivots.dims[:-1], "the pivots and the result must share a batch")
    last_dim, swap_count = pivots.rank - 1, min(pivots.dims[-1], dims[-1])

    def undo_swap(iteration: HloOp, index: HloOp, pivots: HloOp) -> list[HloOp]:
        row = (swap_count - 1) - iteration
        pivot_row = pivots.take(last_dim, row).broadcast(dims, range(last_dim))
        pivot_row = where((pivot_row >= 0) & (pivot_row < dims[-1]), pivot_row, row)
        return [where(index.eq(row), pivot_row, where(index.eq(pivot_row), row, index)), pivots]

    identity = iota(DType.S32, dims, last_dim)
    return pack_results(
        call.shape, [fori_loop(swap_count, undo_swap, [identity, pivots])[0] if swap_count else identity]
    )


def _expand_threefry(call: Instruction) -> HloOp:
    words = get_operands(call)
    is_uniform = all(word.shape == Shape(DType.U32, words[0].dims) for word in words)
    require(len(words) == 4 and is_uniform, "expected four u32 operands of one shape")
    return pack_tuple(threefry(words[:2], words[2:]))


def _expand_float_function(function: Callable[[HloOp], HloOp], call: Instruction) -> HloOp:
    require(len(call.operands) == 1 and call.operands[0].shape.dtype.is_float, "expected one floating-point operand")
    return function(HloOp(call.operands[0]))


CUSTOM_CALL_EXPANDERS: dict[str, Callable[[Instruction], HloOp]] = {
    **dict.fromkeys(_ANNOTATION_TARGETS, _expand_annotation),
    "AllocateBuffer": _expand_allocate_buffer,
    "TopK": _expand_top_k,
    "ApproxTopK": _expand_approx_top_k,
    "cu_lu_pivots_to_permutation": _expand_pivots_to_permutation,
    "cu_threefry2x32_ffi": _expand_threefry,
    **dict.fromkeys(("cpu_lgamma_ffi", "cu_lgamma_ffi"), partial(_expand_float_function, log_gamma)),
    **dict.fromkeys(("cpu_digamma_ffi", "cu_digamma_ffi"), partial(_expand_float_function, digamma)),
}


@RULES.register("custom-call")
def expand_custom_call(call: Instruction) -> Instruction | None:
    """The verifier does not check a custom call's shapes, so they are checked here."""
    expand = CUSTOM_CALL_EXPANDERS.get(call.attrs["target"])
    if expand is None:
        return None
    try:
        require(
            all(operand.shape.dtype.bits for operand in call.operands) or expand is _expand_annotation,
            "expected arrays",
        )
        result = expand(call).instruction
        require(result.shape == call.shape, "on one device the result is {}, not {}", result.shape, call.shape)
    except InvalidModuleError as error:
        raise InvalidModuleError(f"{call.format_description()}: {call.attrs['target']}: {error}") from None
    return result
