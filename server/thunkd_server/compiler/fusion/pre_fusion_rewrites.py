"""Canonicalizing rewrites that fusion relies on."""

import itertools
import math
from functools import partial

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.fusion_analysis import get_in_place_operands
from thunkd_server.compiler.fusion.strided_layout import skip_reshapes
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    full,
    iota,
    map_scalar_computation,
    pack_results,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.executable.target import Target
from thunkd_server.hlo.attributes import PaddingDimension
from thunkd_server.hlo.builder import create_instruction
from thunkd_server.hlo.ir import Computation, Instruction, build_user_map

_MAX_CONCATENATE_OPERANDS = 32

_rules = RuleSet()


def run_pre_fusion_rewrites(computation: Computation, target: Target) -> bool:
    changed = apply_rules(computation, _rules + RuleSet({"prefix-scan": [partial(_split_long_scan, target=target)]}))
    return _duplicate_updated_broadcasts(computation) or changed


def _duplicate_updated_broadcasts(computation: Computation) -> bool:
    """Clones a shared broadcast for each in-place update of it, so that its other users do not force a copy."""
    instructions = computation.get_instructions()
    users, changed = build_user_map(instructions), False
    for update in instructions:
        operands = list(update.operands)
        for index in get_in_place_operands(update):
            if operands[index].opcode == "broadcast" and len(users[operands[index]]) > 1:
                operands[index], changed = operands[index].with_operands(operands[index].operands), True
        update.operands = tuple(operands)
    return changed


def create_copy(value: Instruction) -> Instruction:
    """Returns a copy of `value` (an identity convert) that is assigned a separate buffer."""
    return create_instruction("convert", value, shape=value.shape)


@_rules.register("concatenate")
def _split_wide_concatenate(concatenate: Instruction) -> Instruction | None:
    """Bounds kernel size. The inner concatenates are often identical, and then compile once."""
    operands, axis = concatenate.operands, concatenate.attrs["dimension"]
    if len(operands) <= _MAX_CONCATENATE_OPERANDS:
        return None
    batches = itertools.batched(operands, _MAX_CONCATENATE_OPERANDS)
    return create_instruction(
        "concatenate", *(create_instruction("concatenate", *batch, dimension=axis) for batch in batches), dimension=axis
    )


def _split_long_scan(scan: Instruction, target: Target) -> Instruction | None:
    """Splits a few long scans into chunks, scans each, and combines it with the prefix of the preceding chunks.

    The GPU emitter scans the minor dimension in a single pass, so on a GPU this applies only to column scans.
    """
    dims, axis = scan.operands[0].shape.dims, scan.attrs["dimension"]
    outer, length, columns = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
    chunk_size = 8192 if columns == 1 else 256
    if (target.is_gpu and columns == 1) or length < 8 * chunk_size or outer * columns >= (64 if columns == 1 else 8192):
        return None
    reverse, chunk_count = scan.attrs["reverse"], -(-length // chunk_size)
    pad_size = chunk_count * chunk_size - length
    padding = [
        PaddingDimension(0, 0),
        PaddingDimension(pad_size, 0) if reverse else PaddingDimension(0, pad_size),
        PaddingDimension(0, 0),
    ]
    lines = (HloOp(operand).reshape((outer, length, columns)) for operand in scan.operands)
    chunked = [line.pad(0, padding).reshape((outer, chunk_count, chunk_size, columns)) for line in lines]

    def scan_arrays(arrays: list[HloOp], dimension: int) -> list[HloOp]:
        return build_op("prefix-scan", *arrays, called=scan.called, dimension=dimension, reverse=reverse).unpack_tuple()

    local, last = scan_arrays(chunked, 2), 0 if reverse else chunk_size - 1
    totals = scan_arrays(
        [array.slice_dim(2, last, last + 1).reshape((outer, chunk_count, columns)) for array in local], 1
    )
    shift = [
        PaddingDimension(0, 0),
        PaddingDimension(-1, 1) if reverse else PaddingDimension(1, -1),
        PaddingDimension(0, 0),
    ]
    prefixes = [total.pad(0, shift).broadcast(local[0].dims, (0, 1, 3)) for total in totals]
    is_first = build_op(
        "compare",
        iota(DType.S32, local[0].dims, 1),
        full(chunk_count - 1 if reverse else 0, DType.S32, local[0].dims),
        direction="EQ",
    )
    results = []
    for local_scan, combined in zip(
        local, map_scalar_computation(scan.called[0], [*prefixes, *local]).unpack_tuple(), strict=True
    ):
        line = where(is_first, local_scan, combined).reshape((outer, chunk_count * chunk_size, columns))
        results.append(line.slice_dim(1, padding[1].low, padding[1].low + length).reshape(dims))
    return pack_results(scan.shape, results).instruction


@_rules.register("scatter", "dynamic-update-slice")
def _copy_aliased_operands(update: Instruction) -> Instruction | None:
    """Copies an operand that is updated in place if it aliases another operand, directly or through a reshape."""
    operands = list(update.operands)
    for index in get_in_place_operands(update):
        if sum(skip_reshapes(operand) is skip_reshapes(operands[index]) for operand in operands) > 1:
            operands[index] = create_copy(operands[index])
    return update.with_operands(operands) if operands != list(update.operands) else None
