"""Canonicalizes reduce, reduce-window and sort."""

from thunkd_server.compiler.passes.hlo_query import is_idempotent
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, get_operands, map_scalar_computation, pack_results
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.compiler.passes.simplify.data_movement import get_squeezed_dim_map
from thunkd_server.hlo.attributes import WindowDimension
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

RULES = RuleSet()


def _split_operands(instruction: Instruction) -> tuple[list[HloOp], list[HloOp]]:
    operands = get_operands(instruction)
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


def _combine_with_inits(instruction: Instruction) -> list[HloOp]:
    arrays, inits = _split_operands(instruction)
    broadcast_inits = [init.broadcast(arrays[0].dims) for init in inits]
    return map_scalar_computation(instruction.called[0], [*broadcast_inits, *arrays]).unpack_tuple()


@RULES.register("reduce")
def canonicalize_reduce(instruction: Instruction) -> Instruction | None:
    """Ensures that the reduced dimensions are ascending and non-empty, and that no dimension has size 1."""
    dimensions = instruction.attrs["dimensions"]
    if not dimensions:
        return pack_results(instruction.shape, _combine_with_inits(instruction)).instruction
    dims = instruction.operands[0].shape.dims
    if 1 not in dims and list(dimensions) == sorted(dimensions):
        return None
    arrays, inits = _split_operands(instruction)
    reduced_dims = tuple(squeezed_dim for dim, squeezed_dim in get_squeezed_dim_map(dims).items() if dim in dimensions)
    squeezed = [array.squeeze() for array in arrays]
    results = build_op("reduce", *squeezed, *inits, called=instruction.called, dimensions=reduced_dims).unpack_tuple()
    return pack_results(
        instruction.shape, [result.reshape(remove_dims(dims, dimensions)) for result in results]
    ).instruction


@RULES.register("reduce")
def fold_reduce_of_transpose(instruction: Instruction) -> Instruction | None:
    operand, *other_operands = get_operands(instruction)
    if operand.instruction.opcode != "transpose" or len(other_operands) > 1:
        return None
    permutation, dimensions = operand.instruction.attrs["dimensions"], instruction.attrs["dimensions"]
    kept_dims, reduced_dims = remove_dims(permutation, dimensions), tuple(permutation[dim] for dim in dimensions)
    result = build_op(
        "reduce",
        HloOp(operand.instruction.operands[0]),
        *other_operands,
        called=instruction.called,
        dimensions=reduced_dims,
    )
    return result.transpose(map(sorted(kept_dims).index, kept_dims)).instruction


def merge_nested_reduces(instruction: Instruction) -> Instruction | None:
    """Merges a reduce of a reduce. The outer reduce must be the inner one's only user."""
    inner, *inits = instruction.operands
    if inner.opcode != "reduce" or inner.called != instruction.called or list(inner.operands[1:]) != inits:
        return None
    if not is_idempotent(instruction.called[0], inits):
        return None
    kept_dims = remove_dims(tuple(range(inner.operands[0].shape.rank)), inner.attrs["dimensions"])
    dimensions = (*inner.attrs["dimensions"], *(kept_dims[dim] for dim in instruction.attrs["dimensions"]))
    return build_op("reduce", *get_operands(inner), called=inner.called, dimensions=dimensions).instruction


@RULES.register("reduce-window")
def fold_unit_window(instruction: Instruction) -> Instruction | None:
    if all(dim == WindowDimension(1) for dim in instruction.attrs["window"]):
        return pack_results(instruction.shape, _combine_with_inits(instruction)).instruction
    return None


@RULES.register("reduce-window")
def rewrite_window_as_scan(instruction: Instruction) -> Instruction | None:
    """JAX lowers a cumulative sum to a reduce-window as long as the array, which would take quadratic time."""
    nontrivial_dims = [
        (dim, window) for dim, window in enumerate(instruction.attrs["window"]) if window != WindowDimension(1)
    ]
    if len(nontrivial_dims) != 1:
        return None
    ((dim, window),) = nontrivial_dims
    length = instruction.operands[0].shape.dims[dim]
    forward, backward = WindowDimension(length, low=length - 1), WindowDimension(length, high=length - 1)
    inits = instruction.operands[len(instruction.operands) // 2 :]
    if window not in (forward, backward) or not is_idempotent(instruction.called[0], inits):
        return None
    arrays = _combine_with_inits(instruction)
    return build_op(
        "prefix-scan", *arrays, called=instruction.called, dimension=dim, reverse=window == backward
    ).instruction


@RULES.register("sort")
def canonicalize_sort(instruction: Instruction) -> Instruction | None:
    arrays, dim = get_operands(instruction), instruction.attrs["dimension"]
    last_dim = arrays[0].rank - 1
    if arrays[0].dims[dim] == 1:
        return pack_results(instruction.shape, arrays).instruction
    if dim == last_dim:
        return None
    transposed = [array.move_dim(dim, last_dim) for array in arrays]
    results = build_op(
        "sort", *transposed, called=instruction.called, dimension=last_dim, is_stable=instruction.attrs["is_stable"]
    )
    return pack_results(
        instruction.shape, [result.move_dim(last_dim, dim) for result in results.unpack_tuple()]
    ).instruction
