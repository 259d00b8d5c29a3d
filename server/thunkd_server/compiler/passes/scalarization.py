"""Rewrites a comparator or reducer that builds small arrays into operations on scalars, one for each element."""

import functools
import math
from dataclasses import replace

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import create_unsupported_error, is_elementwise
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    clone_op,
    constant,
    full,
    maximum,
    minimum,
    pack_tuple,
    where,
)
from thunkd_server.compiler.passes.rewriter import inline_computation
from thunkd_server.hlo.evaluator import evaluate_instruction
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

MAX_SCALAR_OPERATIONS = 4096

_STATIC_DATA_MOVEMENT_OPCODES = frozenset(
    {"broadcast", "reshape", "transpose", "slice", "reverse", "pad", "concatenate"}
)

Elements = np.ndarray
"""An object array with a scalar `HloOp` for each element."""


def scalarize(computation: Computation, caller: Instruction) -> Computation:
    """`computation` is simplified, and takes and returns scalars. Errors name `caller`."""
    values: dict[Instruction, list[Elements]] = {}  # one entry for an array, and one for each element of a tuple
    operation_count = 0
    for instruction in computation.get_instructions():
        operation_count += _count_operations(instruction)
        if operation_count > MAX_SCALAR_OPERATIONS:
            raise create_unsupported_error(
                caller, f"the arrays in {computation.name!r} exceed {MAX_SCALAR_OPERATIONS} elements"
            )
        if instruction.opcode == "get-tuple-element":
            values[instruction] = [values[instruction.operands[0]][instruction.attrs["index"]]]
            continue
        results = _expand(instruction, [elements for operand in instruction.operands for elements in values[operand]])
        if results is None:
            raise create_unsupported_error(caller, f"{instruction.opcode} is not supported in {computation.name!r}")
        values[instruction] = results
    outputs = [elements.item() for elements in values[computation.root]]
    root = pack_tuple(outputs) if computation.root.shape.is_tuple else outputs[0]
    return Computation(computation.parameters, root.instruction, computation.name)


def _count_operations(instruction: Instruction) -> int:
    size = sum(leaf.size for _, leaf in instruction.shape.iter_leaves())
    if instruction.opcode in ("dot", "dynamic-slice", "dynamic-update-slice"):
        return size * instruction.operands[instruction.opcode != "dynamic-slice"].shape.size
    return size if size > 1 else 0


def _build_elements(scalars: list[HloOp], dims: tuple[int, ...]) -> Elements:
    return np.fromiter(scalars, object, len(scalars)).reshape(dims)


def _expand(instruction: Instruction, operands: list[Elements]) -> list[Elements] | None:
    opcode, dims = instruction.opcode, instruction.shape.dims
    if opcode == "tuple":
        return operands
    if opcode == "reduce":
        return _expand_reduce(instruction, operands)
    if opcode == "parameter":
        scalars = [HloOp(instruction)]
    elif opcode in ("constant", "iota"):
        scalars = [constant(np.asarray(value)) for value in evaluate_instruction(instruction, []).flat]
    elif is_elementwise(instruction):
        scalars = [
            clone_op(instruction, inputs, ()) for inputs in zip(*(operand.flat for operand in operands), strict=True)
        ]
    elif opcode in _STATIC_DATA_MOVEMENT_OPCODES:
        scalars = _expand_data_movement(instruction, operands)
    elif opcode == "dynamic-slice":
        scalars = _expand_dynamic_slice(operands[0], operands[1:], dims)
    elif opcode == "dynamic-update-slice":
        scalars = _expand_dynamic_update(operands[0], operands[1], operands[2:])
    elif opcode == "dot":
        scalars = _expand_dot(instruction, *operands)
    else:
        return None
    return [_build_elements(scalars, dims)]


def _expand_data_movement(instruction: Instruction, operands: list[Elements]) -> list[HloOp]:
    """Evaluates `instruction` on element indices to find the source of each result element."""
    sources: list[HloOp] = []
    indices = []
    for operand in operands:
        indices.append(np.arange(len(sources), len(sources) + operand.size, dtype=np.int32).reshape(operand.shape))
        sources.extend(operand.flat)
    moved = evaluate_instruction(replace(instruction, shape=instruction.shape.with_dtype(DType.S32)), indices)
    return [sources[index] for index in moved.flat]


def _list_windows(
    dims: tuple[int, ...], sizes: tuple[int, ...], starts: list[Elements]
) -> list[tuple[HloOp, tuple[slice, ...]]]:
    """Returns each possible window, with the condition that the clamped `starts` select it."""
    limits = [extent - size for extent, size in zip(dims, sizes, strict=True)]
    wide_starts = (start.item().astype(DType.S64 if start.item().dtype.is_signed else DType.U64) for start in starts)
    clamped = [minimum(maximum(start, 0), limit) for start, limit in zip(wide_starts, limits, strict=True)]
    windows = []
    for corner in np.ndindex(*(limit + 1 for limit in limits)):
        is_selected = functools.reduce(HloOp.__and__, map(HloOp.eq, clamped, corner), full(True, DType.PRED))
        windows.append((is_selected, tuple(slice(low, low + size) for low, size in zip(corner, sizes, strict=True))))
    return windows


def _expand_dynamic_slice(operand: Elements, starts: list[Elements], sizes: tuple[int, ...]) -> list[HloOp]:
    (_, first), *other_windows = _list_windows(operand.shape, sizes, starts)
    scalars = list(operand[first].flat)
    for is_selected, window in other_windows:
        scalars = [where(is_selected, new, old) for new, old in zip(operand[window].flat, scalars, strict=True)]
    return scalars


def _expand_dynamic_update(operand: Elements, update: Elements, starts: list[Elements]) -> list[HloOp]:
    result = operand.copy()
    for is_selected, window in _list_windows(operand.shape, update.shape, starts):
        scalars = [where(is_selected, new, old) for new, old in zip(update.flat, result[window].flat, strict=True)]
        result[window] = _build_elements(scalars, update.shape)
    return list(result.flat)


def _expand_reduce(reduce: Instruction, operands: list[Elements]) -> list[Elements]:
    count, reduced = len(operands) // 2, reduce.attrs["dimensions"]
    kept_dims = remove_dims(tuple(range(operands[0].ndim)), reduced)
    dims = tuple(operands[0].shape[axis] for axis in kept_dims)
    matrices = [operand.transpose((*kept_dims, *reduced)).reshape(math.prod(dims), -1) for operand in operands[:count]]
    results = []
    for rows in zip(*matrices, strict=True):
        accumulators = [initial.item() for initial in operands[count:]]
        for items in zip(*rows, strict=True):
            accumulators = HloOp(
                inline_computation(reduce.called[0], [scalar.instruction for scalar in (*accumulators, *items)])
            ).unpack_tuple()
        results.append(accumulators)
    return [_build_elements(list(scalars), dims) for scalars in zip(*results, strict=True)]


def _expand_dot(dot: Instruction, lhs: Elements, rhs: Elements) -> list[HloOp]:
    dims, dtype = dot.attrs["dims"], dot.shape.dtype
    sum_dtype = DType.F32 if dtype.is_float and dtype.bits < 32 else dtype

    def arrange_rows(operand: Elements, batch: tuple[int, ...], contracting: tuple[int, ...]) -> Elements:
        free = remove_dims(tuple(range(operand.ndim)), batch + contracting)
        sizes = (math.prod(operand.shape[axis] for axis in axes) for axes in (batch, free, contracting))
        return operand.transpose((*batch, *free, *contracting)).reshape(tuple(sizes))

    def sum_products(row: Elements, column: Elements) -> HloOp:
        terms = (a.astype(sum_dtype) * b.astype(sum_dtype) for a, b in zip(row, column, strict=True))
        return sum(terms, full(0, sum_dtype)).astype(dtype)

    lhs = arrange_rows(lhs, dims.lhs_batch, dims.lhs_contracting)
    rhs = arrange_rows(rhs, dims.rhs_batch, dims.rhs_contracting)
    return [sum_products(a, b) for rows, columns in zip(lhs, rhs, strict=True) for a in rows for b in columns]
