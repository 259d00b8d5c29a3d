"""Each thunk's roofline bound, estimated time and bottleneck under the performance model, with any measured time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from thunkd.errors import InvalidArgumentError
from thunkd_server.compiler.backends.while_loops import describe_single_kernel, estimate_cooperative_loop
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.fusion.while_loop_partitioning import partition_loop
from thunkd_server.compiler.performance.calls import estimate_call
from thunkd_server.compiler.performance.hlo_costs import (
    ASSUMED_TRIP_COUNT,
    count_kernel_bytes,
    count_operations,
    get_trip_count,
)
from thunkd_server.compiler.performance.model import Estimate, InstructionClass, Workload, estimate_time
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.thunks import KernelThunk, Thunk, WhileThunk
from thunkd_server.hlo.ir import Instruction
from thunkd_server.runtime.device import ThunkProfile
from thunkd_server.tools.compilation_trace import CompilationTrace


@dataclass(frozen=True)
class RooflineRow:
    """Times are for one execution."""

    thunk: Thunk
    executions: int  # in one run
    floor_seconds: float
    estimated_seconds: float
    limiter: str
    measured_seconds: float | None


def compute_roofline(compilation: CompilationTrace, profile: Sequence[ThunkProfile] = ()) -> list[RooflineRow]:
    """A time in `profile` is preferred to one that the autotuner recorded."""
    executable = compilation.executable
    if not executable.target.is_gpu:
        raise InvalidArgumentError("the performance model is of GPUs; name one, as in --target sm_90")
    binaries = {item.name: item for item in executable.code}
    profiled_seconds = {id(item.thunk): item.seconds for item in profile}
    rows = []
    for thunk, executions in _walk_leaves(executable.thunks, 1):
        origin = compilation.get_origin(thunk)
        siblings = compilation.get_thunks(origin) if origin else [thunk]
        estimate = _estimate_thunk(thunk, origin, siblings, binaries, compilation)
        measured_seconds: float | None
        if id(thunk) in profiled_seconds:
            measured_seconds = profiled_seconds[id(thunk)] / max(executions, 1)
        else:
            measured_seconds = (
                compilation.get_tuned_seconds(origin) if origin and thunk is _find_main_thunk(siblings) else None
            )
        rows.append(
            RooflineRow(thunk, executions, estimate.floor_seconds, estimate.seconds, estimate.limiter, measured_seconds)
        )
    return rows


def _walk_leaves(thunk: Thunk, execution_count: int) -> Iterator[tuple[Thunk, int]]:
    if isinstance(thunk, WhileThunk):
        execution_count *= ASSUMED_TRIP_COUNT if thunk.trip_count is None else thunk.trip_count
    if not thunk.get_children() and (thunk.get_read_slices() or thunk.get_write_slices()):
        yield thunk, execution_count
    for child in thunk.get_children():
        yield from _walk_leaves(child, execution_count)


def _find_main_thunk(thunks: Sequence[Thunk]) -> Thunk:
    """Of the thunks that one instruction became, the one that is charged with its arithmetic."""
    return next((thunk for thunk in thunks if isinstance(thunk, KernelThunk)), thunks[0])


def _estimate_thunk(
    thunk: Thunk,
    origin: Instruction | None,
    siblings: Sequence[Thunk],
    binaries: dict[str, KernelBinary],
    compilation: CompilationTrace,
) -> Estimate:
    gpu = compilation.executable.target.gpu
    memory_bytes = sum(buffer_slice.size for buffer_slice in (*thunk.get_read_slices(), *thunk.get_write_slices()))
    if origin and origin.opcode in ("product", "library-call"):
        return estimate_call(origin, gpu)
    if origin is None or not isinstance(thunk, KernelThunk):
        return estimate_time(Workload(memory_bytes), gpu)
    if origin.opcode == "while":
        return estimate_cooperative_loop(origin, gpu)
    if origin.attrs["emitter"] == FusionKind.WHILE_LOOP:
        loop = next(instruction for instruction in origin.called[0].get_instructions() if instruction.opcode == "while")
        partition = partition_loop(loop)
        assert partition
        return estimate_time(describe_single_kernel(partition, loop, get_trip_count(loop)), gpu)
    operations = count_operations([origin]) if thunk is _find_main_thunk(siblings) else {}
    workload = Workload(
        count_kernel_bytes(origin) if len(siblings) == 1 else memory_bytes,
        operations,
        efficiency=gpu.mma_sync_efficiency if InstructionClass.TENSOR in operations else 1,
        blocks=thunk.blocks,
        threads=thunk.threads,
        shared_bytes=thunk.shared_bytes,
        registers=binaries[thunk.kernel].registers,
        is_pipelined=origin.attrs["emitter"] in (FusionKind.GEMM, FusionKind.ATTENTION),
    )
    return estimate_time(workload, gpu)
