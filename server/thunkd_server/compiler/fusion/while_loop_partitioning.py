"""Partitions a while loop's state into independent tiles, each small enough for the registers of a thread or a warp."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.fusion.cost_model import estimate_flops_per_element, get_reduction_size
from thunkd_server.compiler.fusion.fusion_analysis import is_fusible
from thunkd_server.compiler.fusion.fusion_kind import ROOT_ONLY_KINDS
from thunkd_server.compiler.fusion.indexing_analysis import (
    IDENTITY_INDEXING_OPCODES,
    get_element_count,
    get_preserved_tile_count,
    propagate_tile_stride,
)
from thunkd_server.compiler.fusion.strided_layout import skip_reshapes
from thunkd_server.hlo.fingerprint import get_computation_key
from thunkd_server.hlo.ir import Computation, Instruction, build_user_map, get_post_order

_MAX_THREAD_ELEMENTS = 32  # per array, in a tile that one thread holds
_MAX_THREAD_FLOPS = 4096  # per iteration, fully unrolled
_MAX_WARP_ELEMENTS = 512
_MAX_WARP_FLOPS = 2048  # for each element that a thread holds
_MAX_DUPLICATED_FLOPS = 32768
_FIRST_INDEX_OPERAND = {"gather": 1, "dynamic-slice": 1, "dynamic-update-slice": 2}
_MAX_LITERAL_ELEMENTS = 128  # of a constant that is embedded in the kernel
_MAX_SERIAL_REDUCTION_SIZE = 64  # elements that a single thread reduces


@dataclass(frozen=True)
class LoopPartition:
    """Classifies a loop's state elements by tuple index. An element in none of the lists is loop-invariant."""

    tile_count: int
    width: int  # of a tile that a warp, or on the host a row of vectors, holds; 0 if one thread holds it
    uniform: list[int]  # small arrays that every tile computes identically
    carried: list[int]
    stacked: list[int]  # written a slice at a time, and never read
    varying: set[Instruction]  # what depends on carried state
    condition: Instruction  # for a vmapped loop, one predicate per tile
    flops_per_iteration: int  # per thread


def find_state_reads(computation: Computation) -> dict[Instruction, int]:
    """Maps each get-tuple-element of the loop state to its tuple index."""
    reads = (value for value in computation.get_instructions() if value.opcode == "get-tuple-element")
    return {read: read.attrs["index"] for read in reads if read.operands[0] is computation.parameters[0]}


def partition_loop(loop: Instruction) -> LoopPartition | None:
    condition, body = loop.called
    order = [
        value
        for value in (*body.get_instructions(), *condition.get_instructions())
        if value.opcode not in ("parameter", "tuple")
    ]
    reads = find_state_reads(body) | find_state_reads(condition)
    if not all(value in reads or _can_run_in_thread(value) for value in order):
        return None
    results = body.root.operands
    modified = [index for index, result in enumerate(results) if reads.get(result) != index]
    users = build_user_map(body.get_instructions())
    stacked = [index for index in modified if _is_stacked(index, results[index], reads, users, body.root)]
    overwritten = [index for index in modified if index not in stacked]
    written = [*(results[index] for index in overwritten), *(results[index].operands[1] for index in stacked)]
    tile_counts = {
        tile_count for value in written for tile_count in itertools.accumulate(value.shape.dims, operator.mul)
    }
    partitions = (
        _try_partition(tile_count, loop, order, reads, overwritten, stacked)
        for tile_count in sorted(tile_counts | {1}, reverse=True)
    )
    return next(filter(None, partitions), None)


def _can_run_in_thread(instruction: Instruction) -> bool:
    if instruction.opcode == "constant":
        return instruction.shape.size <= _MAX_LITERAL_ELEMENTS
    return is_fusible(instruction) and instruction.opcode not in ROOT_ONLY_KINDS


def _try_partition(
    tile_count: int,
    loop: Instruction,
    order: list[Instruction],
    reads: dict[Instruction, int],
    rewritten: list[int],
    stacked: list[int],
) -> LoopPartition | None:
    condition, body = loop.called
    results = body.root.operands
    uniform = [index for index in rewritten if results[index].shape.size == 1 or results[index].shape.size % tile_count]
    while True:
        carried = [index for index in rewritten if index not in uniform]
        varying = _find_dependents(order, (read for read, index in reads.items() if index in carried))
        if varying.isdisjoint(results[index] for index in uniform):
            break
        uniform = [index for index in uniform if results[index] not in varying]

    predicate = condition.root
    if tile_count > 1 and predicate in varying and not uniform and not stacked:
        predicate = _find_per_tile_condition(condition, body, carried) or predicate
    updates = [results[index].operands[1] for index in stacked]
    starts = [start for index in stacked for start in results[index].operands[2:]]
    tiled = [results[index] for index in carried]
    tiled += [
        value
        for value in (*updates, *starts, predicate)
        if value in varying or (value.shape.size % tile_count == 0 and tile_count > 1)
    ]
    replicated = [*(results[index] for index in uniform), *(value for value in updates if value not in tiled)]
    if any(value.shape.size % tile_count for value in tiled) or any(
        value.shape.size > _MAX_THREAD_ELEMENTS for value in replicated
    ):
        return None
    if predicate in varying and predicate.shape.size != tile_count:
        return None
    live = [value for value in get_post_order([*tiled, *replicated, *starts, predicate]) if value.opcode != "parameter"]
    tile_values = [value for value in live if value in varying]
    strides = _compute_tile_strides(tile_values, reads, tile_count)
    if strides is None or any(strides[value] * tile_count != value.shape.size for value in tiled if value in varying):
        return None
    if _has_excessive_duplication(live, varying, tile_count):
        return None
    layout = _try_warp_layout(live, tile_values + tiled, strides, tile_count) or _try_thread_layout(
        live, tile_values + tiled, tile_count
    )
    return layout and LoopPartition(tile_count, layout[0], uniform, carried, stacked, varying, predicate, layout[1])


def _compute_tile_strides(
    varying: list[Instruction], reads: dict[Instruction, int], tile_count: int
) -> dict[Instruction, int] | None:
    """Returns each value's tile stride with the state tiled along its leading axes, or None if one mixes tiles."""
    strides: dict[Instruction, int] = {}
    for value in varying:
        if value in reads or tile_count == 1:
            strides[value] = get_element_count(value) // tile_count
            continue
        sources = (
            (operand_index, strides[operand])
            for operand_index, operand in enumerate(value.operands)
            if operand in strides
        )
        stride, *others = {
            propagate_tile_stride(value, operand_index, tile_count, stride) for operand_index, stride in sources
        }
        if stride is None or others:
            return None
        strides[value] = stride
    return strides


def _find_dependents(order: Sequence[Instruction], sources: Iterable[Instruction]) -> set[Instruction]:
    dependents = set(sources)
    for instruction in order:
        if not dependents.isdisjoint(instruction.operands):
            dependents.add(instruction)
    return dependents


def _is_stacked(
    index: int,
    result: Instruction,
    reads: dict[Instruction, int],
    users: dict[Instruction, list[Instruction]],
    root: Instruction,
) -> bool:
    """Whether each iteration only overwrites one contiguous slice, so an element always maps to the same thread."""
    if result.opcode != "dynamic-update-slice" or users[result] != [root] or root.operands.count(result) > 1:
        return False
    base, update = result.operands[:2]
    if (
        [read for read, read_index in reads.items() if read_index == index] != [base]
        or users[base] != [result]
        or update is base
    ):
        return False
    leading = next((axis for axis, extent in enumerate(update.shape.dims) if extent > 1), update.shape.rank)
    return update.shape.dims[leading:] == base.shape.dims[leading:]


def _find_per_tile_condition(condition: Computation, body: Computation, carried: list[int]) -> Instruction | None:
    """Matches a vmapped loop, which runs while any element's predicate holds and keeps the others' state by a select.

    Returns the per-element predicate, or None.
    """
    any_reduce = condition.root
    if (
        any_reduce.opcode != "reduce"
        or any_reduce.called[0].root.opcode != "or"
        or any_reduce.operands[1].attrs.get("literal", True)
    ):
        return None
    per_tile = skip_reshapes(any_reduce.operands[0])
    expected_key, reads = get_computation_key(Computation(condition.parameters, per_tile)), find_state_reads(body)
    for index in carried:
        result = body.root.operands[index]
        if result.opcode != "select" or reads.get(result.operands[2]) != index:
            return None
        predicate = skip_reshapes(result.operands[0])
        if predicate.opcode == "broadcast" and get_preserved_tile_count(predicate, 0) == per_tile.shape.size:
            predicate = skip_reshapes(predicate.operands[0])
        if get_computation_key(Computation(body.parameters, predicate)) != expected_key:
            return None
    return per_tile


def _has_excessive_duplication(live: list[Instruction], varying: set[Instruction], tile_count: int) -> bool:
    """Nothing is materialized within an iteration, so a dynamically indexed read duplicates all the value's producers.

    A path is a chain of such reads. On path 0 the indices are static, and each element is computed once.
    """
    paths: dict[Instruction, set[int]] = {}
    path_ids: dict[tuple[int, Instruction, int], int] = {}
    duplicated_flops = 0
    for value in reversed(live):
        value_paths = paths.get(value, {0}) if get_element_count(value) > 1 else {0}
        width = min(max(get_element_count(value) // tile_count, 1), _MAX_THREAD_ELEMENTS)
        duplicated_flops += (
            len(value_paths - {0}) * max(estimate_flops_per_element(value), 1) * get_reduction_size(value) * width
        )
        if duplicated_flops > _MAX_DUPLICATED_FLOPS:
            return True
        copies = range(min(get_reduction_size(value), _MAX_SERIAL_REDUCTION_SIZE))
        for operand_index, operand in enumerate(value.operands):
            is_static = not _is_dynamically_indexed(value, operand_index) and (value in varying or tile_count == 1)
            operand_paths = paths.setdefault(operand, set())
            for path in value_paths:
                if value.opcode in IDENTITY_INDEXING_OPCODES or (is_static and not path):
                    operand_paths.add(path)
                else:
                    steps = ((path, value, operand_index * len(copies) + copy) for copy in copies)
                    operand_paths.update(path_ids.setdefault(step, len(path_ids) + 1) for step in steps)
    return False


def _is_dynamically_indexed(user: Instruction, operand_index: int) -> bool:
    first = _FIRST_INDEX_OPERAND.get(user.opcode, 0)
    return operand_index < first and any(index.opcode != "constant" for index in user.operands[first:])


def _try_warp_layout(
    live: list[Instruction], tile_values: list[Instruction], strides: dict[Instruction, int], tile_count: int
) -> tuple[int, int] | None:
    """Returns (width, flops) if the threads of a tile communicate only in reductions over the entire tile."""
    width = max((get_element_count(value) // tile_count for value in tile_values), default=1)
    if not 8 < width <= _MAX_WARP_ELEMENTS or any(
        get_element_count(value) not in (tile_count, tile_count * width) for value in tile_values
    ):
        return None
    if any(stride * tile_count != get_element_count(value) for value, stride in strides.items()):
        return None
    for value in live:
        if value not in strides or value.opcode == "get-tuple-element":
            is_supported = get_reduction_size(value) <= _MAX_SERIAL_REDUCTION_SIZE
        elif value.opcode == "reduce":
            is_supported = get_element_count(value) == tile_count and get_reduction_size(value) == width
        else:
            is_supported = value.opcode in IDENTITY_INDEXING_OPCODES or (
                value.opcode == "broadcast" and get_element_count(value.operands[0]) == tile_count
            )
        if not is_supported:
            return None
    flops = sum(map(estimate_flops_per_element, live))
    return (width, flops * -(-width // 32)) if flops <= _MAX_WARP_FLOPS else None


def _try_thread_layout(
    live: list[Instruction], tile_values: list[Instruction], tile_count: int
) -> tuple[int, int] | None:
    width = max((get_element_count(value) // tile_count for value in tile_values), default=1)
    if width > _MAX_THREAD_ELEMENTS or any(get_reduction_size(value) > _MAX_SERIAL_REDUCTION_SIZE for value in live):
        return None
    flops = sum(
        estimate_flops_per_element(value)
        * get_reduction_size(value)
        * max(1, min(width, get_element_count(value) // tile_count))
        for value in live
    )
    return (0, flops) if flops <= _MAX_THREAD_FLOPS else None
