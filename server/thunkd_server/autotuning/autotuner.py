"""Chooses each site's candidate by measurement, where the performance model says that the choice could matter."""

import contextlib
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from thunkd.errors import Error, OutOfMemoryError, UnavailableError
from thunkd_server.autotuning.measurement import CandidateFailure, CandidateMeasurements, SiteProfiler, lock_device
from thunkd_server.autotuning.profiler_client import get_profiler
from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.compiler.backends.interface import BackendCandidate, Site
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.compile import compile_site
from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.executable.executable import Executable, KernelBinary
from thunkd_server.executable.serialization import serialize_executable

log = logging.getLogger(__name__)

_MIN_RUN_FRACTION = 0.01  # a site, or a gain, that is less of a run is not worth a compile
_MAX_MODEL_ERROR = 1.6  # a candidate is tried if it would win by being this many times faster than its estimate
_REACHABLE_FLOOR_FACTOR = 1.12  # no candidate comes closer to the floor
_TIMING_OVERHEAD_SECONDS = 3e-6  # that two events add to what lies between them
_SIGNIFICANT_TIME_RATIO = 0.97  # a smaller gain over the baseline is noise
_MAX_COMPILE_THREADS = 8

IsPromising = Callable[[BackendCandidate, float], bool]
"""Whether a candidate could beat the best time so far by enough to matter."""


class Autotuner(ConfigSelector):
    def __init__(self, task: CompileTask, known_kernels: MutableMapping[str, KernelBinary]) -> None:
        super().__init__(task.known_results)
        assert task.device
        self.new_results: dict[str, AutotuneResult] = {}  # complete ones, for the database
        self.outcome_counts: Counter[str] = Counter()
        self.seconds_spent = 0.0
        self._task, self._known_kernels = task, known_kernels
        self._device_name = task.device.name
        self._is_exhaustive = task.settings.threshold_seconds == 0
        self._is_available = True
        self._deadline = 0.0
        self._rejected_configs: dict[str, set[object]] = defaultdict(set)
        self._executables: dict[BackendCandidate, Future[Executable]] = {}

    @property
    def follows_model_only(self) -> bool:
        return False

    def select_candidates(self, sites: Sequence[Site], other_seconds: float = 0) -> list[BackendCandidate]:
        start = time.monotonic()
        self._deadline = start + self._task.settings.budget_seconds - self.seconds_spent
        run_seconds = other_seconds + sum(site.execution_count * site.candidates[0].estimate.seconds for site in sites)
        pending = self._rank_unmeasured_sites(sites, run_seconds)
        if pending and self._is_available:
            self._pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_COMPILE_THREADS), "candidate")
            try:
                self._tune_sites(pending, run_seconds)
            finally:
                self._pool.shutdown(cancel_futures=True)
                self._executables.clear()
                self.seconds_spent += time.monotonic() - start
        return [self.find_measured_candidate(site) or self._find_unrejected_candidate(site) for site in sites]

    def _find_unrejected_candidate(self, site: Site) -> BackendCandidate:
        rejected = self._rejected_configs.get(site.key, ()) if self._rejected_configs else ()
        return next((option for option in site.candidates if option.config not in rejected), site.candidates[0])

    def _rank_unmeasured_sites(self, sites: Sequence[Site], run_seconds: float) -> list[tuple[Site, float]]:
        """Returns one site per key above the time threshold, with the key's total execution count, slowest first."""
        equal_sites = defaultdict(list)
        for site in sites:
            if site.is_measurable and len(site.candidates) > 1 and not self.find_measured_candidate(site):
                equal_sites[site.key].append(site)
        counted = [(group[0], sum(site.execution_count for site in group)) for group in equal_sites.values()]
        min_seconds = (
            0 if self._is_exhaustive else max(self._task.settings.threshold_seconds, _MIN_RUN_FRACTION * run_seconds)
        )

        def get_total_seconds(entry: tuple[Site, float]) -> float:
            return entry[0].candidates[0].estimate.seconds * entry[1]

        return sorted(
            (counted_site for counted_site in counted if get_total_seconds(counted_site) >= min_seconds),
            key=get_total_seconds,
        )[::-1]

    def _tune_sites(self, pending: list[tuple[Site, float]], run_seconds: float) -> None:
        profiler = get_profiler(self._device_name)
        for index, (site, execution_count) in enumerate(pending):
            if time.monotonic() > self._deadline:
                return
            for upcoming, _ in pending[index : index + 3]:
                self._start_compile(upcoming, upcoming.candidates[0])
            try:
                wait_start = time.monotonic()
                with lock_device(self._device_name, self._task.settings.budget_seconds):
                    self._deadline += time.monotonic() - wait_start
                    self._tune_site(site, self._create_filter(execution_count, run_seconds))
            except OutOfMemoryError as error:
                log.info("%s is not tuned: %s", site.label, error)
            except UnavailableError as error:
                log.warning("going on without autotuning: %s", error)
                self._is_available = False
                return
            finally:
                with contextlib.suppress(Error):
                    profiler.release_buffers()

    def _create_filter(self, execution_count: float, run_seconds: float) -> IsPromising:
        def is_promising(candidate: BackendCandidate, best_seconds: float) -> bool:
            estimate = candidate.estimate
            optimistic_seconds = max(
                estimate.floor_seconds * _REACHABLE_FLOOR_FACTOR, estimate.seconds / _MAX_MODEL_ERROR
            )
            gain_seconds = (best_seconds - _TIMING_OVERHEAD_SECONDS - optimistic_seconds) * execution_count
            return self._is_exhaustive or gain_seconds > _MIN_RUN_FRACTION * run_seconds

        return is_promising

    def _tune_site(self, site: Site, is_promising: IsPromising) -> None:
        measured = self._measure_candidates(site, site.candidates, is_promising)
        mismatched = [option for option, failure in measured.failures.items() if failure.outcome == "mismatch"]
        if mismatched and len(measured.seconds) == 1:
            measured = self._resolve_mismatch(site, measured, mismatched)
        self.outcome_counts["timed"] += len(measured.seconds)
        for candidate, failure in measured.failures.items():
            self.outcome_counts[failure.outcome] += 1
            self._rejected_configs[site.key].add(candidate.config)
            level = logging.DEBUG if failure.outcome == "unsupported" else logging.WARNING
            log.log(
                level,
                "dropped the candidate %s of %s: %s %s",
                candidate.config,
                site.label,
                failure.outcome,
                failure.detail,
            )
        if not measured.seconds:
            return
        baseline = next(iter(measured.seconds))
        fastest = min(
            measured.seconds,
            key=lambda option: measured.seconds[option] * (_SIGNIFICANT_TIME_RATIO if option is baseline else 1),
        )
        timings = [
            f"{option.config} {seconds * 1e6:.1f} us (estimate {option.estimate.seconds * 1e6:.1f})"
            for option, seconds in measured.seconds.items()
        ]
        log.info("chose %s for %s: %s", fastest.config, site.label, "; ".join(timings))
        times = measured.seconds[fastest], measured.seconds[baseline], time.time()
        self.results[site.key] = AutotuneResult(
            site.label, fastest.config.to_json(), site.candidates.index(fastest), *times
        )
        if measured.is_complete:
            self.new_results[site.key] = self.results[site.key]

    def _resolve_mismatch(
        self, site: Site, first: CandidateMeasurements, mismatched: list[BackendCandidate]
    ) -> CandidateMeasurements:
        """No candidate matched the baseline. If two others match each other, the baseline is rejected instead."""
        untried = [option for option in site.candidates if option not in first.seconds and option not in first.failures]
        second = self._measure_candidates(site, [*mismatched, *untried[:1]], lambda candidate, best_seconds: True)
        if len(second.seconds) < 2:
            return first
        second.failures |= {option: failure for option, failure in first.failures.items() if option not in mismatched}
        second.failures |= dict.fromkeys(first.seconds, CandidateFailure("mismatch"))
        return second

    def _measure_candidates(
        self, site: Site, candidates: Sequence[BackendCandidate], is_promising: IsPromising
    ) -> CandidateMeasurements:
        profiler = SiteProfiler(get_profiler(self._device_name), site, self._task.settings, self._task.target.is_gpu)
        measured, tried_thunks = CandidateMeasurements(), set()
        for index, candidate in enumerate(candidates):
            if measured.seconds and not is_promising(candidate, measured.best_seconds):
                continue
            if index and time.monotonic() > self._deadline:
                measured.is_complete = False
                break
            if measured.seconds:
                for upcoming in candidates[index:]:
                    if is_promising(upcoming, measured.best_seconds):
                        self._start_compile(site, upcoming)
            try:
                executable = self._start_compile(site, candidate).result()
            except Error as error:
                measured.failures[candidate] = CandidateFailure("unsupported", str(error))
                continue
            if executable.thunks in tried_thunks:  # the config gives the same thunks as an earlier one
                continue
            tried_thunks.add(executable.thunks)
            result = profiler.measure_candidate(serialize_executable(executable), measured.best_seconds)
            if isinstance(result, CandidateFailure):
                measured.failures[candidate] = result
            else:
                measured.seconds[candidate] = result
        return measured

    def _start_compile(self, site: Site, candidate: BackendCandidate) -> Future[Executable]:
        if candidate not in self._executables:
            arguments = site, candidate.config, self._task.target, self._task.options, self._known_kernels
            self._executables[candidate] = self._pool.submit(compile_site, *arguments)
        return self._executables[candidate]
