"""The input and output of a compile. They are sent between processes, so this module imports no compiler code."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.executable.target import CompileOptions, Target


@dataclass(frozen=True)
class DeviceProfile:
    """A device of this machine, as the compiler sees it."""

    name: str
    identity: str  # its model and its libraries' versions
    disabled_families: Mapping[str, str] = field(default_factory=dict)  # the reason for each


@dataclass(frozen=True)
class AutotuneSettings:
    budget_seconds: float = 20  # for one module
    threshold_seconds: float = 10e-6  # a site that takes less of a run is not tuned; 0 times every candidate
    hang_timeout_seconds: float = 10
    sample_count: int = 5


@dataclass(frozen=True)
class CompileTask:
    target: Target
    options: CompileOptions
    known_results: Mapping[str, AutotuneResult] = field(default_factory=dict)  # by site key
    device: DeviceProfile | None = None  # on which to measure the other sites
    settings: AutotuneSettings = AutotuneSettings()


@dataclass(frozen=True)
class CompileResult:
    fingerprint: str
    data: bytes | memoryview  # the serialized executable
    new_results: Mapping[str, AutotuneResult] = field(default_factory=dict)
    outcome_counts: Mapping[str, int] = field(default_factory=dict)  # of the candidates that were tried
    stage_seconds: Mapping[str, float] = field(default_factory=dict)


CANDIDATE_OUTCOMES = ("timed", "unsupported", "mismatch", "overrun", "fault", "timeout")
