"""Rules for unrolling loops and resolving dynamic slices on a GPU, shared by the CUDA runtime and `compute_stats`."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from thunkd_server.executable.thunks import (
    CustomCallThunk,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    SequenceThunk,
    Thunk,
    WhileThunk,
)

MAX_FULLY_UNROLLED_THUNKS = 256
"""A counted loop that runs no more thunks than this is fully unrolled."""

THUNKS_PER_ITERATION = 32
"""A longer loop is partially unrolled up to this many thunks, since each iteration costs an extra launch."""

POINTER_ALIGNMENT = 16
"""cuBLASLt may fault on a less aligned address in a pointer array."""


@dataclass(frozen=True)
class UnrollPlan:
    """A counted loop as `iteration_count` iterations of `unroll_factor` bodies, then `remainder` unrolled bodies."""

    iteration_count: int
    unroll_factor: int
    remainder: int
    chunk_size: int = 0  # if set, the remainder polls the cancel flag once per this many bodies


def plan_unrolling(loop: WhileThunk, depth: int) -> UnrollPlan:
    """`depth` is the number of loops that enclose `loop`."""
    trip_count = loop.trip_count or 0
    body_size = max(_count_unrolled_thunks(loop.body), 1)
    if trip_count <= 1 or trip_count * body_size <= MAX_FULLY_UNROLLED_THUNKS:
        return UnrollPlan(0, 0, trip_count)
    if _has_sliced_custom_call(loop, depth):
        return UnrollPlan(0, 0, trip_count, chunk_size=max(MAX_FULLY_UNROLLED_THUNKS // body_size, 1))
    unroll_factor = max(THUNKS_PER_ITERATION // body_size, 1)
    return UnrollPlan(trip_count // unroll_factor, unroll_factor, trip_count % unroll_factor)


def _count_unrolled_thunks(thunk: Thunk) -> int:
    child_count = sum(map(_count_unrolled_thunks, thunk.get_children()))
    if isinstance(thunk, WhileThunk) and thunk.trip_count is not None:
        return max(child_count, 1) * thunk.trip_count
    return child_count if isinstance(thunk, SequenceThunk) else child_count + 1


def _has_sliced_custom_call(loop: WhileThunk, depth: int) -> bool:
    """A custom call takes its addresses from the host, so only an unrolled loop can pass it a slice without a copy."""
    for thunk in loop.walk():
        if isinstance(thunk, DynamicSliceThunk) and any(isinstance(inner, CustomCallThunk) for inner in thunk.walk()):
            precomputed = (
                dynamic_slice
                for dynamic_slice in thunk.windows
                if all(offset.values for offset in dynamic_slice.offsets)
            )
            if any(depth in offset.loops for dynamic_slice in precomputed for offset in dynamic_slice.offsets):
                return True
    return False


def has_static_offset(dynamic_slice: DynamicSlice, unrolled_depths: Collection[int]) -> bool:
    """Whether the offset is known at load time, given the depths of the fully unrolled loops."""
    return all(
        offset.values and all(depth in unrolled_depths for depth in offset.loops) for offset in dynamic_slice.offsets
    )


def find_pointer_array_gemm(thunk: DynamicSliceThunk) -> GemmThunk | None:
    """Returns the body if it is one GEMM that can use cuBLASLt's pointer-array mode. Otherwise slices are copied."""
    gemm = thunk.body.thunks[0] if len(thunk.body.thunks) == 1 else None
    if not isinstance(gemm, GemmThunk) or gemm.bias or gemm.lhs.dtype.bits == 8:
        return None
    byte_offsets = [dynamic_slice.base.offset for dynamic_slice in thunk.windows]
    byte_offsets += [
        offset.byte_stride for dynamic_slice in thunk.windows for offset in dynamic_slice.offsets if offset.limit
    ]
    for matrix in filter(None, (gemm.lhs, gemm.rhs, gemm.result, gemm.addend)):
        byte_offsets += [matrix.buffer.offset, matrix.batch_stride * matrix.dtype.itemsize if gemm.batch > 1 else 0]
    return gemm if math.gcd(*byte_offsets) % POINTER_ALIGNMENT == 0 else None
