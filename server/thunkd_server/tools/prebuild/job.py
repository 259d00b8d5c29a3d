"""The job that compiles one module for one target, in a local process or on a Ray node."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Protocol

from thunkd.errors import Error, InternalError
from thunkd_server.cache.compile_task import CompileResult, CompileTask
from thunkd_server.executable.executable import KernelBinary


@dataclass(frozen=True)
class BuildJob:
    module: bytes
    task: CompileTask


class BuildExecutor(Protocol):
    """Runs build jobs. `concurrency` threads call `build_module` at once."""

    concurrency: int

    def build_module(self, job: BuildJob) -> CompileResult: ...

    def close(self) -> None:
        """Stops any build in progress."""


def run_job(job: BuildJob, known_kernels: MutableMapping[str, KernelBinary]) -> CompileResult:
    """`known_kernels` is shared by the bundle's jobs for this target: a kernel found there is not compiled again."""
    from thunkd_server.autotuning.run_task import run_compile_task
    from thunkd_server.hlo.loader import load_module

    try:
        return run_compile_task(load_module(job.module), job.task, known_kernels)
    except Error:
        raise
    except Exception as error:
        raise InternalError(f"the compiler failed: {error!r}") from error
