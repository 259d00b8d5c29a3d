"""The one sequence of looking up, compiling and storing an executable. The server and the commands all use it."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from thunkd.errors import CorruptExecutableError
from thunkd_server.cache.autotune_database import AutotuneDatabase
from thunkd_server.cache.compile_task import AutotuneSettings, CompileResult, CompileTask, DeviceProfile
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.keys import TuningSource, compute_cache_key
from thunkd_server.cache.tiered_cache import TieredCache
from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.executable.serialization import read_summary
from thunkd_server.executable.target import CompileOptions, Target


@dataclass(frozen=True)
class CompileRequest:
    target: Target
    options: CompileOptions
    autotune: bool = True
    device: DeviceProfile | None = None  # a local device that runs `target`, if any
    may_measure: bool = True
    gpu_model: str = ""  # without a device: use only the results from GPUs whose name contains this

    @property
    def uses_autotune_results(self) -> bool:
        return self.autotune and not self.options.deterministic

    @property
    def runs_autotuner(self) -> bool:
        """The host is tuned only on request: its compile time matters more than its kernels' parameters."""
        return self.uses_autotune_results and self.may_measure and self.device is not None and self.target.is_gpu

    @property
    def effective_options(self) -> CompileOptions:
        disabled = {*self.options.disabled_families, *(self.device.disabled_families if self.device else ())}
        return dataclasses.replace(self.options, disabled_families=tuple(sorted(disabled)))


@dataclass(frozen=True)
class CachedExecutable:
    key: str
    fingerprint: str
    data: BytesLike
    tier: str  # "miss" if it has just been compiled
    compile_result: CompileResult | None = None


class CompilationCache:
    def __init__(self, cache: TieredCache, settings: AutotuneSettings = AutotuneSettings()) -> None:  # noqa: B008
        self.cache, self.database = cache, AutotuneDatabase(cache)
        self._settings = settings

    def find_executable(
        self, fingerprint: str, request: CompileRequest, accepts_untuned: bool = False
    ) -> CachedExecutable | None:
        """`accepts_untuned` is for a caller that cannot compile, and so prefers any executable to none."""
        target, options = request.target, request.effective_options
        primary_key = self._get_key(
            fingerprint, request, {} if request.runs_autotuner else self._get_known_results(request)
        )
        fallback_keys = [
            compute_cache_key(fingerprint, target, CompileOptions(options.deterministic), TuningSource.IMPORTED)
        ]
        if accepts_untuned:
            fallback_keys += [
                compute_cache_key(fingerprint, target, key_options) for key_options in (options, request.options)
            ]
        for key in dict.fromkeys([primary_key, *fallback_keys]):
            if hit := (self.cache.get if key == primary_key else self.cache.get_local)(key):
                try:
                    if set(options.disabled_families).isdisjoint(read_summary(hit.data).kernel_families):
                        return CachedExecutable(key, fingerprint, hit.data, hit.tier)
                except CorruptExecutableError:
                    self.cache.discard(key)
        return None

    def create_task(self, request: CompileRequest) -> CompileTask:
        if request.uses_autotune_results:
            self.database.download_results(request.target)
        device = request.device if request.runs_autotuner else None
        results = self._get_known_results(request)
        return CompileTask(request.target, request.effective_options, results, device, self._settings)

    def compile_and_store(
        self, request: CompileRequest, run_task: Callable[[CompileTask], CompileResult], task: CompileTask | None = None
    ) -> CachedExecutable:
        task = task or self.create_task(request)
        result, applied_results = run_task(task), task.known_results
        if result.new_results:
            self.record_results(task, result.new_results)
            applied_results = self._get_known_results(request)
        key = self._get_key(result.fingerprint, request, applied_results)
        self.cache.put(key, result.data)
        return CachedExecutable(key, result.fingerprint, result.data, "miss", result)

    def record_results(self, task: CompileTask, results: Mapping[str, AutotuneResult]) -> None:
        if task.device and results:
            self.database.add_results(task.target, task.device.identity, results)

    def _get_known_results(self, request: CompileRequest) -> dict[str, AutotuneResult]:
        if not request.uses_autotune_results:
            return {}
        identity_substring = request.device.identity if request.device and request.target.is_gpu else request.gpu_model
        return self.database.get_results(request.target, identity_substring)

    def _get_key(self, fingerprint: str, request: CompileRequest, results: Mapping[str, AutotuneResult]) -> str:
        key_fields = fingerprint, request.target, request.effective_options
        if request.device and request.runs_autotuner:
            return compute_cache_key(*key_fields, TuningSource.DEVICE, request.device.identity)
        if not results:
            return compute_cache_key(*key_fields)
        configs = json.dumps({key: result.config for key, result in results.items()}, sort_keys=True)
        return compute_cache_key(*key_fields, TuningSource.DATABASE, hashlib.sha256(configs.encode()).hexdigest())
