"""Compilation targets. A target is a static description, so compiling needs no device."""

from dataclasses import dataclass

from thunkd.errors import InvalidArgumentError


@dataclass(frozen=True)
class DeviceDescription:
    """A typical device of one compute capability, for the cost model and shared-memory tile sizes."""

    sm_count: int
    shared_bytes_per_block: int
    bytes_per_second: float  # memcpy bandwidth, counting reads and writes
    l2_bytes_per_second: float
    threads_per_sm: int
    alu_operations_per_second: float  # f32 multiply-adds
    f64_operations_per_second: float
    tensor_macs_per_second: float  # 16-bit multiply-adds, as cuBLASLt reaches them
    mma_sync_efficiency: float  # the fraction of that rate that the GEMM emitter reaches
    launch_seconds: float = 2e-6  # from the end of one graph node to the end of an empty kernel after it
    grid_barrier_seconds: float = 1.3e-6
    while_iteration_seconds: float = 4e-6  # overhead of a CUDA graph WHILE node
    memory_latency_seconds: float = 0.5e-6
    operation_latency_seconds: float = 2e-9


# docs/performance.md says which of these figures are measured.
DEVICE_DESCRIPTIONS = {
    "sm_80": DeviceDescription(108, 163 << 10, 1.7e12, 4.0e12, 2048, 9.7e12, 4.9e12, 135e12, 0.75),
    "sm_86": DeviceDescription(82, 99 << 10, 0.8e12, 2.0e12, 1536, 17e12, 0.27e12, 34e12, 0.85),
    "sm_89": DeviceDescription(128, 99 << 10, 0.9e12, 4.5e12, 1536, 41e12, 0.64e12, 80e12, 0.85),
    "sm_90": DeviceDescription(132, 227 << 10, 3.0e12, 5.5e12, 2048, 30e12, 15e12, 399e12, 0.45),
    "sm_100": DeviceDescription(148, 227 << 10, 7.0e12, 10e12, 2048, 36e12, 18e12, 800e12, 0.25),
    "sm_120": DeviceDescription(170, 99 << 10, 1.6e12, 6.0e12, 1536, 52e12, 0.8e12, 105e12, 0.85),
}


@dataclass(frozen=True)
class Target:
    name: str  # "host", or a key of DEVICE_DESCRIPTIONS
    triple: str = ""  # triple, cpu and features use LLVM's names, and apply only to the host
    cpu: str = ""
    features: tuple[str, ...] = ()  # the enabled ones, sorted

    def __post_init__(self) -> None:
        if self.name != "host" and self.name not in DEVICE_DESCRIPTIONS:
            raise InvalidArgumentError(
                f"unknown target {self.name!r}; the targets are host, {', '.join(DEVICE_DESCRIPTIONS)}"
            )

    @property
    def is_gpu(self) -> bool:
        return self.name != "host"

    @property
    def gpu(self) -> DeviceDescription:
        return DEVICE_DESCRIPTIONS[self.name]

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_"))


@dataclass(frozen=True)
class CompileOptions:
    deterministic: bool = False  # floating-point scatter-add is bitwise reproducible
    max_folded_bytes: int = 1 << 20  # the largest array that constant folding may make
    custom_calls: str = "{}"  # the registered custom calls, from custom_calls.encode_registrations
    disabled_families: tuple[str, ...] = ()  # KernelFamily values, sorted
