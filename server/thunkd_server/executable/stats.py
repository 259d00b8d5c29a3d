"""Static launch and memory statistics of one run of an executable."""

from collections import Counter
from dataclasses import dataclass

from thunkd_server.executable import loop_unrolling
from thunkd_server.executable.collectives import get_collective_name
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.thunks import (
    CommandBufferThunk,
    ConditionalThunk,
    DynamicSliceThunk,
    SequenceThunk,
    Thunk,
    WhileThunk,
)

_MAX_LAUNCH_COUNT = 2**63 - 1  # nested loops can exceed any integer that a message holds


@dataclass(frozen=True)
class ExecutableStats:
    launches: int
    temp_bytes: int  # scratch, library workspace included
    thunks: dict[str, int]  # by kind; collectives by their own names


def compute_stats(executable: Executable) -> ExecutableStats:
    """`launches` counts kernels, library calls, copies and memsets.

    A loop's body counts `trip_count` times, or once if the trip count depends on data; a conditional counts as the
    branch with the most launches. On a GPU the helper kernels that evaluate conditions and compute slice addresses
    count too.
    """
    return ExecutableStats(
        launches=min(_count_launches(executable.thunks, executable.target.is_gpu, 0, frozenset()), _MAX_LAUNCH_COUNT),
        temp_bytes=sum(allocation.size for allocation in executable.allocations if allocation.kind == "scratch"),
        thunks=dict(Counter(get_collective_name(thunk) or thunk.kind for thunk in executable.thunks.walk())),
    )


def _count_launches(thunk: Thunk, on_gpu: bool, depth: int, unrolled_depths: frozenset[int]) -> int:
    if isinstance(thunk, WhileThunk):
        return _count_loop_launches(thunk, on_gpu, depth, unrolled_depths)
    child_counts = [_count_launches(child, on_gpu, depth, unrolled_depths) for child in thunk.get_children()]
    match thunk:
        case SequenceThunk() | CommandBufferThunk():
            return sum(child_counts)
        case ConditionalThunk():
            return max(child_counts) + on_gpu
        case DynamicSliceThunk():
            return sum(child_counts) + (_count_slice_launches(thunk, unrolled_depths) if on_gpu else 0)
    return 1


def _count_loop_launches(loop: WhileThunk, on_gpu: bool, depth: int, unrolled_depths: frozenset[int]) -> int:
    on_device = on_gpu and not any(map(get_collective_name, loop.walk()))  # a loop with a collective is host-driven
    if loop.trip_count is None:
        return (
            sum(_count_launches(child, on_gpu, depth + 1, unrolled_depths) for child in loop.get_children()) + on_device
        )
    plan = loop_unrolling.plan_unrolling(loop, depth) if on_gpu else loop_unrolling.UnrollPlan(0, 0, loop.trip_count)
    if plan.iteration_count:
        return (
            loop.trip_count * _count_launches(loop.body, on_gpu, depth + 1, unrolled_depths)
            + (plan.iteration_count + 1) * on_device
        )
    poll_count = 2 * len(range(0, plan.remainder, plan.chunk_size)) if plan.chunk_size and on_device else 0
    return loop.trip_count * _count_launches(loop.body, on_gpu, depth + 1, unrolled_depths | {depth}) + poll_count


def _count_slice_launches(thunk: DynamicSliceThunk, unrolled_depths: frozenset[int]) -> int:
    runtime_slices = [
        dynamic_slice
        for dynamic_slice in thunk.windows
        if not loop_unrolling.has_static_offset(dynamic_slice, unrolled_depths)
    ]
    if runtime_slices and loop_unrolling.find_pointer_array_gemm(thunk):
        return 1
    return sum(2 + dynamic_slice.written for dynamic_slice in runtime_slices)  # address, copy in, copy back if written
