"""A roofline model, extended by occupancy, waves, launches and barriers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from thunkd_server.executable.target import DeviceDescription

_REGISTERS_PER_SM = 65536
_MAX_BLOCKS_PER_SM = 16
_SATURATING_THREADS_PER_SM = 512  # fewer have too few loads in flight to fill the memory system
_UNOVERLAPPED_FRACTION = 0.1  # of the second largest bound, which overlaps the largest imperfectly
_MAX_SM_L2_FACTOR = 2  # one SM's peak L2 bandwidth, relative to an even share


class InstructionClass(StrEnum):
    ALU = "alu"
    F64 = "f64"
    SPECIAL = "special function"
    TENSOR = "tensor core"  # counted in 16-bit multiply-adds


@dataclass(frozen=True)
class Workload:
    memory_bytes: float = 0  # each input read once, and each output written once
    operations: Mapping[InstructionClass, float] = field(default_factory=dict)
    efficiency: float = 1  # the share of the peak rate that this code reaches, padding included
    l2_bytes: float = 0  # including repeated reads
    blocks: int = 0  # 0 where a library or the copy engine fills the device by itself
    threads: int = 256
    shared_bytes: int = 0
    registers: int = 32
    is_pipelined: bool = False  # asynchronous copies keep loads in flight without many threads
    dependent_loads: float = 1  # the length of one block's load dependency chain
    dependent_operations: float = 0
    launch_count: float = 1
    barrier_count: float = 0  # grid-wide barriers


@dataclass(frozen=True)
class Estimate:
    floor_seconds: float  # the roofline lower bound
    seconds: float
    limiter: str

    def scale(self, factor: float) -> "Estimate":
        return Estimate(self.floor_seconds * factor, self.seconds * factor, self.limiter)


def add_estimates(estimates: Iterable[Estimate]) -> Estimate:
    """Sums the estimates of sequential steps. The longest step determines `limiter`."""
    steps = list(estimates)
    limiter = max(steps, key=lambda step: step.seconds).limiter if steps else "launch"
    return Estimate(sum(step.floor_seconds for step in steps), sum(step.seconds for step in steps), limiter)


def get_peak_rate(instruction_class: InstructionClass, gpu: DeviceDescription) -> float:
    match instruction_class:
        case InstructionClass.ALU:
            return gpu.alu_operations_per_second
        case InstructionClass.F64:
            return gpu.f64_operations_per_second
        case InstructionClass.SPECIAL:
            return gpu.alu_operations_per_second / 8
    return gpu.tensor_macs_per_second


def count_resident_blocks(workload: Workload, gpu: DeviceDescription) -> int:
    """The occupancy: how many blocks one multiprocessor runs at once."""
    by_threads = gpu.threads_per_sm // workload.threads
    by_registers = _REGISTERS_PER_SM // (max(workload.registers, 1) * workload.threads)
    by_shared_memory = gpu.shared_bytes_per_block // max(workload.shared_bytes, 1)
    return max(1, min(by_threads, by_registers, by_shared_memory, _MAX_BLOCKS_PER_SM))


def estimate_time(workload: Workload, gpu: DeviceDescription) -> Estimate:
    memory_floor = workload.memory_bytes / gpu.bytes_per_second
    compute_floors = {name: count / get_peak_rate(name, gpu) for name, count in workload.operations.items()}
    imbalance = waves = bandwidth_fraction = 1.0
    if blocks := workload.blocks:
        resident_blocks = count_resident_blocks(workload, gpu)
        imbalance = math.ceil(blocks / gpu.sm_count) * gpu.sm_count / blocks
        waves = math.ceil(blocks / (resident_blocks * gpu.sm_count))
        if not workload.is_pipelined:
            threads_per_sm = min(resident_blocks, blocks / gpu.sm_count) * workload.threads
            bandwidth_fraction = min(1.0, threads_per_sm / _SATURATING_THREADS_PER_SM)
    l2_seconds = max(workload.l2_bytes, workload.memory_bytes) / gpu.l2_bytes_per_second
    chain_seconds = workload.dependent_loads * gpu.memory_latency_seconds
    chain_seconds += workload.dependent_operations * gpu.operation_latency_seconds
    bounds = {
        "memory" if bandwidth_fraction == 1 else "occupancy": memory_floor / bandwidth_fraction,
        "L2 cache": l2_seconds * max(1.0, imbalance / _MAX_SM_L2_FACTOR),
        "latency": waves * chain_seconds,
        **{name.value: seconds * imbalance / workload.efficiency for name, seconds in compute_floors.items()},
    }
    overheads = {
        "launch": workload.launch_count * gpu.launch_seconds,
        "barriers": workload.barrier_count * gpu.grid_barrier_seconds,
    }
    terms = bounds | overheads
    floor_seconds = max([memory_floor, *compute_floors.values()])
    *_, second_bound, first_bound = sorted(bounds.values())
    seconds = first_bound + _UNOVERLAPPED_FRACTION * second_bound + sum(overheads.values())
    return Estimate(floor_seconds, seconds, max(terms, key=terms.__getitem__))
