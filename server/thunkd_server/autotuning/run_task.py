"""Carries out a CompileTask, in whichever process holds the module."""

from collections import defaultdict
from collections.abc import MutableMapping

from thunkd_server.autotuning.autotuner import Autotuner
from thunkd_server.cache.compile_task import CompileResult, CompileTask
from thunkd_server.compiler.backends.selector import ConfigSelector
from thunkd_server.compiler.compile import CompilationObserver, compile_module
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.serialization import serialize_executable
from thunkd_server.hlo.fingerprint import compute_fingerprint
from thunkd_server.hlo.ir import Module


class TaskCompilation(CompilationObserver):
    """Compiles the module, which it consumes."""

    def __init__(
        self, module: Module, task: CompileTask, known_kernels: MutableMapping[str, KernelBinary] | None = None
    ) -> None:
        known_kernels = {} if known_kernels is None else known_kernels
        self.stage_seconds: dict[str, float] = defaultdict(float)
        tuner = Autotuner(task, known_kernels) if task.device else None
        selector = tuner or ConfigSelector(task.known_results)
        self.executable = compile_module(module, task.target, task.options, self, known_kernels, selector)
        self.new_results = tuner.new_results if tuner else {}
        self._outcome_counts = dict(tuner.outcome_counts) if tuner else {}
        if tuner and tuner.seconds_spent:
            self.stage_seconds["fusion"] -= tuner.seconds_spent
            self.stage_seconds["autotuning"] = tuner.seconds_spent

    def after_stage(self, name: str, seconds: float) -> None:
        self.stage_seconds[name] += seconds

    def create_result(self, module_fingerprint: str) -> CompileResult:
        tuning_results = self.new_results, self._outcome_counts
        return CompileResult(
            module_fingerprint, serialize_executable(self.executable), *tuning_results, dict(self.stage_seconds)
        )


def run_compile_task(
    module: Module, task: CompileTask, known_kernels: MutableMapping[str, KernelBinary] | None = None
) -> CompileResult:
    module_fingerprint = compute_fingerprint(module)
    return TaskCompilation(module, task, known_kernels).create_result(module_fingerprint)
