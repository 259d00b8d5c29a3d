"""Lowers HLO collectives to the library calls that the runtimes implement."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from thunkd.errors import InvalidModuleError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import create_unsupported_error, get_combiner_opcode
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    constant,
    empty,
    get_operands,
    pack_results,
    pack_tuple,
    stack,
)
from thunkd_server.compiler.passes.spmd.device_assignment import DeviceAssignment, DeviceGroups, infer_group_size
from thunkd_server.executable.collectives import DEVICE_ID_CALL_TARGET
from thunkd_server.hlo.accumulation import widen_sum
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape import Shape

# The reductions for which NCCL matches HLO semantics. Its floating-point minimum and maximum may not propagate NaN.
_NCCL_INTEGER_TYPES = (DType.S8, DType.U8, DType.S32, DType.U32, DType.S64, DType.U64)
_NCCL_NUMERIC_TYPES = (*_NCCL_INTEGER_TYPES, DType.F16, DType.BF16, DType.F32, DType.F64)
_NCCL_REDUCTION_TYPES = {
    "add": _NCCL_NUMERIC_TYPES,
    "multiply": _NCCL_NUMERIC_TYPES,
    "maximum": _NCCL_INTEGER_TYPES,
    "minimum": _NCCL_INTEGER_TYPES,
}


def build_device_id() -> HloOp:
    return build_op("library-call", shape=Shape(DType.U32), routine=DEVICE_ID_CALL_TARGET)


def select_by_device_id(values: Iterable[Any], dtype: DType) -> HloOp:
    """Returns the element of `values` at the index of the executing device."""
    return constant(np.array(list(values), dtype.numpy)).take(0, build_device_id())


def lower_collective(collective: Instruction, device_assignment: DeviceAssignment) -> Instruction:
    if collective.opcode == "replica-id":
        return (build_device_id() / device_assignment.partition_count).instruction
    if collective.opcode == "partition-id":
        return (build_device_id() % device_assignment.partition_count).instruction
    groups, operands = device_assignment.get_device_groups(collective), get_operands(collective)
    _check_group_sizes(collective, groups)
    # A sum over two devices is one addition, which rounds once in any type.
    if collective.called and max(map(len, groups)) > 2 and (widened := widen_sum(collective)):
        return widened
    if collective.opcode == "all-to-all" and collective.attrs["dimension"] is None and operands[0].shape.size:
        exchanged = _build_collective_call("all-to-all", stack(operands, 0), groups=groups)
        return pack_tuple(exchanged.take(0, rank) for rank in range(len(operands))).instruction
    shapes = [shape for _, shape in collective.shape.iter_leaves()]
    results = [
        _LOWERINGS[collective.opcode](collective, operand, groups).reshape(shape.dims) if shape.size else empty(shape)
        for operand, shape in zip(operands, shapes, strict=True)
    ]
    return pack_results(collective.shape, results).instruction


def _check_group_sizes(collective: Instruction, groups: DeviceGroups) -> None:
    sizes = {len(group) for group in groups}
    implied_size = infer_group_size(collective)
    if implied_size and sizes != {implied_size}:
        raise InvalidModuleError(
            f"{collective.format_description()}: its shapes are for groups of {implied_size}, not {min(sizes)}"
        )
    if collective.opcode == "all-to-all" and not implied_size:
        length = collective.operands[0].shape.dims[collective.attrs["dimension"]]
        if len(sizes) > 1 or length % min(sizes):
            raise InvalidModuleError(
                f"{collective.format_description()}: {length} does not split among groups of {max(sizes)}"
            )


def _build_collective_call(
    call_target: str, operand: HloOp, dims: Iterable[int] | None = None, **backend_config: Any
) -> HloOp:
    shape = operand.shape.with_dims(operand.dims if dims is None else dims)
    return build_op("library-call", operand, shape=shape, routine=call_target, settings=json.dumps(backend_config))


def _split_into_chunks(array: HloOp, dimension: int, chunk_count: int) -> HloOp:
    """Splits `dimension` into `chunk_count` chunks, indexed by a new leading dimension."""
    dims = array.dims
    reshaped = array.reshape((*dims[:dimension], chunk_count, dims[dimension] // chunk_count, *dims[dimension + 1 :]))
    return reshaped.move_dim(dimension, 0)


def _get_nccl_reduction(collective: Instruction, dtype: DType) -> str | None:
    opcode = get_combiner_opcode(collective.called[0])
    return opcode if dtype in _NCCL_REDUCTION_TYPES.get(opcode or "", ()) else None


def _reduce_chunks(collective: Instruction, chunks: HloOp) -> HloOp:
    """Reduces `chunks` locally over their leading dimension, for combiners that NCCL does not support."""
    combiner: Computation = collective.called[0]
    rank_chunks = [chunks.take(0, rank) for rank in range(chunks.dims[0])]
    return functools.reduce(lambda *pair: build_op("map", *pair, called=[combiner]), rank_chunks)


def _lower_all_reduce(collective: Instruction, operand: HloOp, groups: DeviceGroups) -> HloOp:
    if reduction := _get_nccl_reduction(collective, operand.dtype):
        return _build_collective_call("all-reduce", operand, groups=groups, reduction=reduction)
    if len(set(map(len, groups))) > 1:
        raise create_unsupported_error(collective, "this reduction is supported only over groups of one size")
    return _reduce_chunks(
        collective, _build_collective_call("all-gather", operand, (len(groups[0]), *operand.dims), groups=groups)
    )


def _lower_reduce_scatter(collective: Instruction, operand: HloOp, groups: DeviceGroups) -> HloOp:
    chunks = _split_into_chunks(operand, collective.attrs["dimension"], len(groups[0]))
    if reduction := _get_nccl_reduction(collective, operand.dtype):
        return _build_collective_call("reduce-scatter", chunks, chunks.dims[1:], groups=groups, reduction=reduction)
    return _reduce_chunks(collective, _build_collective_call("all-to-all", chunks, groups=groups))


def _lower_all_gather(collective: Instruction, operand: HloOp, groups: DeviceGroups) -> HloOp:
    chunks = _build_collective_call("all-gather", operand, (len(groups[0]), *operand.dims), groups=groups)
    return chunks.move_dim(0, collective.attrs["dimension"])


def _lower_all_to_all(collective: Instruction, operand: HloOp, groups: DeviceGroups) -> HloOp:
    dimension = collective.attrs["dimension"]
    return _build_collective_call(
        "all-to-all", _split_into_chunks(operand, dimension, len(groups[0])), groups=groups
    ).move_dim(0, dimension)


def _lower_collective_permute(collective: Instruction, operand: HloOp, pairs: DeviceGroups) -> HloOp:
    return _build_collective_call("collective-permute", operand, pairs=pairs)


def _lower_collective_broadcast(collective: Instruction, operand: HloOp, groups: DeviceGroups) -> HloOp:
    return _lower_collective_permute(
        collective, operand, [[group[0], device_id] for group in groups for device_id in group]
    )


_LOWERINGS = {
    "all-reduce": _lower_all_reduce,
    "reduce-scatter": _lower_reduce_scatter,
    "all-gather": _lower_all_gather,
    "all-to-all": _lower_all_to_all,
    "collective-permute": _lower_collective_permute,
    "collective-broadcast": _lower_collective_broadcast,
}
