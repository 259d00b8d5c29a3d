"""Building on a Ray cluster, which does the scheduling and runs a job again if its node dies."""

import contextlib
import logging
import sys
from collections import defaultdict

from thunkd.errors import Error, InternalError, InvalidArgumentError, UnsupportedError
from thunkd_server.cache.compile_task import CompileResult
from thunkd_server.cache.keys import get_compiler_version
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.target import Target
from thunkd_server.tools.prebuild.job import BuildJob, run_job

try:
    import ray
except ModuleNotFoundError:
    raise UnsupportedError('--ray needs Ray: install thunkd with its extra, as in `pip install ".[ray]"`') from None

_MAX_RETRIES = 3
_MAX_CONCURRENCY = 512

# Ray keeps a worker process for many jobs, and those share their kernels.
_worker_kernel_caches: dict[Target, dict[str, KernelBinary]] = defaultdict(dict)


class RayBuildExecutor:
    def __init__(self, address: str) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                # Ray logs events such as node failures to stdout, which is reserved for the result.
                cleanup.enter_context(contextlib.redirect_stdout(sys.stderr))
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
                cleanup.callback(ray.shutdown)
                self._cleanup = cleanup.pop_all()
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InvalidArgumentError(f"cannot reach a Ray cluster at {address}: {error}") from None
        # More jobs than cores, so that no core waits and an autoscaler sees demand.
        self.concurrency = min(2 * int(ray.cluster_resources().get("CPU", 0)) + 2, _MAX_CONCURRENCY)
        self._task = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES)(_run_on_node)

    def build_module(self, job: BuildJob) -> CompileResult:
        try:
            result = ray.get(self._task.remote(job, get_compiler_version()))
        except ray.exceptions.RayError as error:
            raise InternalError(f"the Ray task failed: {error}") from None
        if isinstance(result, Error):
            raise result
        return result

    def close(self) -> None:
        self._cleanup.close()


def _run_on_node(job: BuildJob, expected_version: str) -> CompileResult | Error:
    """Returns its error, since Ray would wrap a raised one in a traceback."""
    if get_compiler_version() != expected_version:
        return UnsupportedError("a Ray node has another build of thunkd than this machine; install the same on all")
    try:
        return run_job(job, _worker_kernel_caches[job.task.target])
    except Error as error:
        return error
