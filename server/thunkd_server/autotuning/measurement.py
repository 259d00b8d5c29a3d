"""Checks and times the candidates of one site."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from thunkd.errors import DeadlineExceededError, Error, OutOfMemoryError, UnavailableError, UnsupportedError
from thunkd_server.autotuning.profiler_client import ProfilerClient
from thunkd_server.cache.compile_task import AutotuneSettings
from thunkd_server.compiler.backends.interface import BackendCandidate, Site
from thunkd_server.hlo.comparison import get_default_tolerance
from thunkd_server.hlo.ir import Instruction

_DATA_MOVEMENT = ("parameter", "constant", "tuple", "get-tuple-element", "reshape", "transpose", "broadcast", "slice")
# After one of these, a last-bit difference in a sum can change an element by any amount.
_DISCONTINUOUS = ("compare", "sign", "floor", "ceil", "round-nearest-afz", "round-nearest-even", "remainder")
_MAX_OUTLIER_FRACTION = 1e-4
_LOOP_TOLERANCE_FACTOR = 4
_LOCK_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class CandidateFailure:
    outcome: str  # one of CANDIDATE_OUTCOMES
    detail: str = ""


@dataclass
class CandidateMeasurements:
    """Candidates that were compared with one baseline."""

    seconds: dict[BackendCandidate, float] = field(default_factory=dict)  # of those that passed, the baseline first
    failures: dict[BackendCandidate, CandidateFailure] = field(default_factory=dict)
    is_complete: bool = True  # the time budget did not expire

    @property
    def best_seconds(self) -> float:
        return min(self.seconds.values(), default=math.inf)


def _is_discontinuous(instruction: Instruction) -> bool:
    if instruction.opcode not in (*_DISCONTINUOUS, "convert") or not instruction.operands[0].shape.dtype.is_float:
        return False
    return instruction.opcode != "convert" or not instruction.shape.dtype.is_float


class SiteProfiler:
    """Holds one site's inputs and its baseline's results in the profiler process."""

    def __init__(self, profiler: ProfilerClient, site: Site, settings: AutotuneSettings, on_gpu: bool) -> None:
        self._profiler, self._settings = profiler, settings
        self._is_recurrent = site.hero.opcode == "while"
        module = site.extract_module(site.candidates[0].config)
        instructions = [
            instruction for computation in module.get_computations() for instruction in computation.get_instructions()
        ]
        computed = [instruction for instruction in instructions if instruction.opcode not in _DATA_MOVEMENT]
        self._tolerance = get_default_tolerance(computed, on_gpu) * (
            _LOOP_TOLERANCE_FACTOR if self._is_recurrent else 1
        )
        self._max_outlier_fraction = _MAX_OUTLIER_FRACTION * any(map(_is_discontinuous, computed))
        self._baseline: bytes | None = None
        self._needs_reset = True

    def measure_candidate(self, data: bytes, best_seconds: float) -> float | CandidateFailure:
        """The first candidate that passes becomes the baseline. Raises OutOfMemoryError or UnavailableError."""
        if self._needs_reset:
            self._profiler.reset()
            if self._baseline and isinstance(failure := self._run_candidate(self._baseline), CandidateFailure):
                raise UnavailableError(f"the baseline failed when it was run again: {failure.outcome}")
            self._needs_reset = False
        result = self._run_candidate(data, best_seconds)
        if isinstance(result, CandidateFailure):
            self._needs_reset = result.outcome != "unsupported"  # it may have overwritten the inputs
            return result
        self._baseline = self._baseline or data
        return result

    def _run_candidate(self, data: bytes, best_seconds: float | None = None) -> float | CandidateFailure:
        """Without `best_seconds` it is not timed, and passing gives 0."""
        profiler, timeout = self._profiler, self._settings.hang_timeout_seconds
        try:
            profiler.call("load_candidate", data, self._is_recurrent)
            if outcome := profiler.call(
                "check_candidate", self._tolerance, self._max_outlier_fraction, timeout=timeout
            ):
                return CandidateFailure(outcome)
            if best_seconds is None:
                return 0
            return profiler.call("time_candidate", self._settings.sample_count, best_seconds, timeout=2 * timeout)
        except OutOfMemoryError:
            raise
        except UnsupportedError as error:
            return CandidateFailure("unsupported", str(error))
        except DeadlineExceededError as error:
            return CandidateFailure("timeout", str(error))
        except Error as error:
            return CandidateFailure("fault", str(error))


@contextlib.contextmanager
def lock_device(device_name: str, timeout: float) -> Iterator[None]:
    """Keeps the compile processes of one server from timing at once. After `timeout` it goes on without the lock."""
    deadline = time.monotonic() + timeout
    with socket.socket(socket.AF_UNIX) as lock:  # an abstract address is released when its process dies
        while time.monotonic() < deadline:
            try:
                lock.bind(f"\0thunkd-autotune-{os.getppid()}-{device_name}")
                break
            except OSError:
                time.sleep(_LOCK_POLL_SECONDS)
        yield
