"""The autotuning result for one site."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AutotuneResult:
    label: str
    config: dict[str, Any]  # the fastest, as Config.to_json gives it
    candidate_index: int  # its rank by the performance model
    seconds: float
    baseline_seconds: float  # of the model's first choice that passed its checks
    measured_at: float  # Unix time
