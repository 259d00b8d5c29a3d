"""Dynamic-slice fusion: GEMMs and library calls read and write slices of larger arrays in place, without copies.

The larger array becomes the call's operand or result, and the attribute `windows` describes the slice. Arrays that are
written, and the scalar start indices, are appended to the callee's operands.
"""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

from thunkd_server.compiler.fusion.precomputed_offsets import ControlFlowScope, PrecomputedOffsets, precompute_offsets
from thunkd_server.compiler.fusion.strided_layout import (
    StridedAccess,
    StridedDimension,
    compose_access_with_slice,
    skip_reshapes,
)
from thunkd_server.executable.loop_unrolling import MAX_FULLY_UNROLLED_THUNKS, POINTER_ALIGNMENT
from thunkd_server.executable.target import Target
from thunkd_server.hlo.ir import Computation, Instruction, Module, get_post_order
from thunkd_server.hlo.shape import Shape

LIBRARY_CALL_OPCODES = frozenset({"product", "library-call"})

MATERIALIZED_OPCODES = LIBRARY_CALL_OPCODES | {
    "parameter",
    "constant",
    "get-tuple-element",
    "dynamic-update-slice",
    "scatter",
    "sort",
}
"""These are always fully materialized. For any other producer, a kernel computes only the slice."""

MAX_PRECOMPUTED_OFFSETS = {"product": MAX_FULLY_UNROLLED_THUNKS // 2, "library-call": 4096}
"""Precomputed offsets apply only where the runtime unrolls the loops, as it always does for a library call."""


@dataclass(frozen=True)
class FusedDynamicOffset:
    """Adds clamp(the scalar at index `operand`, 0, `limit`) * `byte_stride` to the address of a slice."""

    operand: int
    limit: int
    byte_stride: int
    table: PrecomputedOffsets | None


@dataclass(frozen=True)
class FusedSlice:
    position: int  # of an operand, or of a result if `written`
    written: bool
    shape: Shape  # as the callee sees it
    offset: int  # in bytes, as is the size
    size: int
    dynamic_offsets: tuple[FusedDynamicOffset, ...]


def fuse_dynamic_slices(module: Module, target: Target) -> bool:
    """Must run before GEMM epilogue fusion: a GEMM with a fused slice takes neither a bias nor an addend."""
    return _visit_computation(module.entry, (), target)


def get_callee_operand_count(call: Instruction) -> int:
    """Returns the number of operands that the callee takes, excluding those appended for fused slices."""
    return len(call.operands) - sum(
        fused_slice.written + len(fused_slice.dynamic_offsets) for fused_slice in call.attrs.get("windows", ())
    )


def _visit_computation(computation: Computation, scopes: tuple[ControlFlowScope, ...], target: Target) -> bool:
    instructions = computation.get_instructions()
    changed = False
    for caller in instructions:
        if caller.opcode == "while":
            inner_scopes = [ControlFlowScope(caller, caller.called[1], caller.operands[0])]
        elif caller.opcode == "conditional":
            inner_scopes = [
                ControlFlowScope(caller, *pair) for pair in zip(caller.called, caller.operands[1:], strict=True)
            ]
        else:
            continue
        for scope in inner_scopes:
            changed |= _visit_computation(scope.computation, (*scopes, scope), target)
    if any(instruction.opcode in LIBRARY_CALL_OPCODES for instruction in instructions):
        changed |= _DynamicSliceFuser(scopes, target).fuse_slices(computation, instructions)
    return changed


def _get_matrix_dims(gemm: Instruction, side: str) -> tuple[StridedDimension, ...]:
    counts = {"lhs": ("batch", "m", "k"), "rhs": ("batch", "k", "n"), "result": ("batch", "m", "n")}[side]
    strides = gemm.attrs[f"{side}_strides"]
    return tuple(StridedDimension(gemm.attrs[count], stride) for count, stride in zip(counts, strides, strict=True))


class _DynamicSliceFuser:
    """Fuses slices into the calls of one computation, mutating its instructions."""

    def __init__(self, scopes: tuple[ControlFlowScope, ...], target: Target) -> None:
        self._scopes = scopes
        self._target = target
        self._offset_cache: dict[tuple[Instruction, str], PrecomputedOffsets | None] = {}
        self._changed = False

    def fuse_slices(self, computation: Computation, instructions: list[Instruction]) -> bool:
        use_counts: Counter[object] = Counter(
            operand for instruction in instructions for operand in instruction.operands
        )
        use_counts.update((i.operands[0], i.attrs["index"]) for i in instructions if i.opcode == "get-tuple-element")
        for instruction in instructions:
            if instruction.opcode == "dynamic-update-slice":
                self._fuse_result_update(instruction, use_counts)

        # Reading an array after its in-place update would force a copy of the full array, not just the slice.
        updated: set[Instruction] = set()
        for instruction in computation.get_instructions():
            if instruction.opcode in ("dynamic-update-slice", "scatter"):
                updated.add(skip_reshapes(instruction.operands[0]))
            elif instruction.opcode in LIBRARY_CALL_OPCODES:
                in_place = instruction.attrs.get("in_place", ())
                updated.update(skip_reshapes(instruction.operands[operand]) for _, operand in in_place)
                readable = range(2 if instruction.opcode == "product" else get_callee_operand_count(instruction))
                for position in sorted(set(readable) - {operand for _, operand in in_place}):
                    self._fuse_operand_slice(instruction, position, updated)
        return self._changed

    def _fuse_operand_slice(self, call: Instruction, operand_index: int, updated: set[Instruction]) -> None:
        operand = call.operands[operand_index]
        side = ("lhs", "rhs")[operand_index] if call.opcode == "product" else ""
        dims = _get_matrix_dims(call, side) if side else (StridedDimension(operand.shape.size, 1),)
        original = StridedAccess(skip_reshapes(operand), call.attrs.get(f"{side}_offset", 0), dims)
        best = None
        access: StridedAccess | None = original
        while access and access.array.opcode in ("slice", "dynamic-slice"):
            access = compose_access_with_slice(access, access.array)
            is_materialized = access and access.array.opcode in MATERIALIZED_OPCODES and access.array not in updated
            if access and is_materialized and self._is_supported_access(call, access, original):
                best = access
        if best is None:
            return
        self._changed = True
        call.operands = (*call.operands[:operand_index], best.array, *call.operands[operand_index + 1 :])
        if side:
            offset = 0 if best.dynamic_dims else best.offset
            call.attrs = {**call.attrs, f"{side}_strides": best.strides, f"{side}_offset": offset}
        if best.dynamic_dims or not side:
            self._add_fused_slice(call, operand_index, operand.shape, best, written=False)

    def _fuse_result_update(self, update: Instruction, use_counts: Counter[object]) -> None:
        result = update.operands[1]
        while result.opcode == "reshape" and use_counts[result] == 1:
            result = result.operands[0]
        is_tuple_element = result.opcode == "get-tuple-element"
        call, result_index = (result.operands[0], result.attrs["index"]) if is_tuple_element else (result, 0)
        if call.opcode not in LIBRARY_CALL_OPCODES or use_counts[result] > 1 or use_counts[call, result_index] > 1:
            return
        if any(output == result_index for output, _ in call.attrs.get("in_place", ())):
            return
        dims = (
            _get_matrix_dims(call, "result") if call.opcode == "product" else (StridedDimension(result.shape.size, 1),)
        )
        original = StridedAccess(result, 0, dims)
        access = compose_access_with_slice(original, update)
        if access is None or not self._is_supported_access(call, access, original):
            return
        if access.array in map(skip_reshapes, call.operands):
            return
        if is_tuple_element and call in get_post_order((update.operands[0], *update.operands[2:])):
            return

        self._changed = True
        call.attrs = {**call.attrs, "in_place": (*call.attrs.get("in_place", ()), (result_index, len(call.operands)))}
        call.operands = (*call.operands, update.operands[0])
        if call.opcode == "product":
            call.attrs = {**call.attrs, "result_strides": access.strides}
        self._add_fused_slice(call, result_index, result.shape, access, written=True)
        if is_tuple_element:
            elements = call.shape.elements
            call.shape = Shape.make_tuple((*elements[:result_index], update.shape, *elements[result_index + 1 :]))
        source = result if is_tuple_element else call
        update.opcode, update.operands, update.attrs = source.opcode, source.operands, source.attrs

    def _is_supported_access(self, call: Instruction, access: StridedAccess, original: StridedAccess) -> bool:
        """Whether the callee can work on `access` as well as it could on a copy."""
        if any(dim.index and dim.index.shape.dtype.bits < 8 for dim in access.dynamic_dims):
            return False
        offsets = [access.offset, *(dim.stride for dim in access.dynamic_dims)]
        if call.opcode == "product":
            offsets += [new for new, old in zip(access.strides, original.strides, strict=True) if new != old]
            pairs = zip(access.strides[1:], original.strides[1:], strict=True)
            if (1, 1) not in pairs:
                return False
        elif access.strides != (1,):
            return False
        if math.gcd(*offsets) * access.array.shape.dtype.itemsize % POINTER_ALIGNMENT:
            return False
        needs_host_address = self._target.is_gpu and call.opcode == "library-call"
        return not needs_host_address or all(self._get_precomputed_offsets(call, dim) for dim in access.dynamic_dims)

    def _get_precomputed_offsets(self, call: Instruction, dim: StridedDimension) -> PrecomputedOffsets | None:
        if dim.index is None or not self._target.is_gpu:
            return None
        key = dim.index, call.opcode
        if key not in self._offset_cache:
            self._offset_cache[key] = precompute_offsets(dim.index, self._scopes, MAX_PRECOMPUTED_OFFSETS[call.opcode])
        if (table := self._offset_cache[key]) is None:
            return None
        return dataclasses.replace(table, values=tuple(min(max(v, 0), dim.count - 1) for v in table.values))

    def _add_fused_slice(
        self, call: Instruction, position: int, shape: Shape, access: StridedAccess, *, written: bool
    ) -> None:
        itemsize = shape.dtype.itemsize
        dynamic_offsets = tuple(
            FusedDynamicOffset(
                len(call.operands) + index,
                dim.count - 1,
                dim.stride * itemsize,
                self._get_precomputed_offsets(call, dim),
            )
            for index, dim in enumerate(access.dynamic_dims)
        )
        call.operands = (*call.operands, *(dim.index for dim in access.dynamic_dims if dim.index))
        fused_slice = FusedSlice(
            position, written, shape, access.offset * itemsize, access.span * itemsize, dynamic_offsets
        )
        call.attrs = {**call.attrs, "windows": (*call.attrs.get("windows", ()), fused_slice)}
