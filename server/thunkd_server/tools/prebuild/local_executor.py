"""Building on this machine's cores."""

import multiprocessing
import multiprocessing.connection
import os
import queue
import signal
import threading
from collections.abc import MutableMapping
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing.managers import SyncManager

from thunkd.errors import InternalError
from thunkd_server.cache.compile_task import CompileResult
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.target import Target
from thunkd_server.tools.prebuild.job import BuildJob, run_job

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")


class LocalBuildExecutor:
    """Uses `concurrency` single-process pools, so that an LLVM abort is attributed to the module that caused it.

    Processes start lazily.
    """

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self._idle_pools: queue.LifoQueue[ProcessPoolExecutor | None] = queue.LifoQueue()
        for _ in range(concurrency):
            self._idle_pools.put(None)
        self._lock = threading.Lock()
        self._manager: SyncManager | None = None
        self._kernel_caches: dict[Target, MutableMapping[str, KernelBinary]] = {}
        self._parent_pipe, self._parent_pipe_writer = _SPAWN_CONTEXT.Pipe(duplex=False)

    def build_module(self, job: BuildJob) -> CompileResult:
        pool = self._idle_pools.get() or ProcessPoolExecutor(1, _SPAWN_CONTEXT, _exit_with_parent, (self._parent_pipe,))
        try:
            result = pool.submit(run_job, job, self._get_kernel_cache(job.task.target)).result()
        except BrokenProcessPool:
            self._idle_pools.put(None)
            raise InternalError("the compiler's process died: it aborted, or ran out of memory") from None
        except BaseException:
            self._idle_pools.put(pool)
            raise
        self._idle_pools.put(pool)
        return result

    def close(self) -> None:
        while not self._idle_pools.empty():
            if pool := self._idle_pools.get():
                pool.shutdown()
        if self._manager:
            self._manager.shutdown()
        self._parent_pipe_writer.close()

    def _get_kernel_cache(self, target: Target) -> MutableMapping[str, KernelBinary]:
        with self._lock:
            if self._manager is None:
                self._manager = SyncManager(ctx=_SPAWN_CONTEXT)
                self._manager.start(_exit_with_parent, (self._parent_pipe,))
            if target not in self._kernel_caches:
                self._kernel_caches[target] = self._manager.dict()
            return self._kernel_caches[target]


def _exit_with_parent(parent_pipe: multiprocessing.connection.Connection) -> None:
    """Exits this process when the executor closes or the parent dies. Ignores SIGINT, which the parent handles."""

    def exit_on_eof() -> None:
        parent_pipe.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_on_eof, daemon=True).start()
