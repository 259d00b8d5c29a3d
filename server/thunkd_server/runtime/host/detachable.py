"""Runs of programs with long library calls. When one is cancelled inside such a call, the device stops waiting for it.

The abandoned run keeps its thread pool, whose cancel flag stays set, so it ends when the call returns.
"""

import ctypes
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from thunkd.errors import CancelledError, Error
from thunkd_server.executable.thunks import CustomCallThunk, Thunk
from thunkd_server.runtime.host import lapack
from thunkd_server.runtime.host.background import MIN_LAPACK_BYTES, BackgroundCall
from thunkd_server.runtime.host.thread_pool import ThreadPool

_MIN_FFT_BYTES = 16 << 20


def is_long_library_call(thunk: Thunk) -> bool:
    """Whether `thunk` always terminates but may exceed `cancel_grace`. A registered custom call may hang instead."""
    if not isinstance(thunk, CustomCallThunk):
        return False
    size = sum(array.buffer.size for array in (*thunk.operands, *thunk.results))
    if thunk.routine == "fft":
        return size >= _MIN_FFT_BYTES
    return thunk.routine in lapack.LAPACK_PARAMETERS and size >= MIN_LAPACK_BYTES


@dataclass(frozen=True)
class RunRequest:
    entry: int
    bases: Sequence[int]
    cancel_flag_index: int  # in `bases`
    local_bytes: int
    times: np.ndarray | None
    long_step_indices: Collection[int]


class _Run(BackgroundCall):
    def __init__(self, request: RunRequest, pool: ThreadPool) -> None:
        super().__init__(self._call_entry)
        self.pool = pool
        self.error: Error | None = None
        self._request = request
        self._bases = (ctypes.c_size_t * len(request.bases))(*request.bases)
        self._bases[request.cancel_flag_index] = pool.cancel_flag

    def is_stuck_in_library(self) -> bool:
        return self.pool.is_cancelled() and self.pool.get_step_index() in self._request.long_step_indices

    def _call_entry(self) -> None:
        if not self.pool.run(self._request.entry, ctypes.addressof(self._bases), self._request.times):
            self.error = self.error or CancelledError("the run was cancelled")


def fail_detachable_run(error: Error) -> bool:
    """Stops the detachable run that the calling thread executes. Returns False if it executes none."""
    run = threading.current_thread()
    if not isinstance(run, _Run):
        return False
    run.error = run.error or error
    run.pool.abort_run()
    return True


class DetachableRuns:
    """Any thread may call `set_cancelled`; the rest is for the device's thread."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._pool: ThreadPool | None = None
        self._is_cancelled = False
        self._lock = threading.Lock()
        self._abandoned: dict[_Run, Callable[[], None]] = {}

    def set_cancelled(self, is_cancelled: bool) -> None:
        with self._lock:
            self._is_cancelled = is_cancelled
            if self._pool:
                self._pool.set_cancelled(is_cancelled)

    def execute(self, request: RunRequest, pin_resources: Callable[[], Callable[[], None]]) -> Error | None:
        """Returns the run's failure. If it is abandoned, `pin_resources` returns the function that releases them."""
        self.reap_finished()
        with self._lock:
            pool = self._pool = self._pool or ThreadPool(self._thread_count)
            pool.set_cancelled(self._is_cancelled)
        pool.reserve_local_memory(request.local_bytes)
        run = _Run(request, pool)
        try:
            run.start_when_possible(pool.is_cancelled)
            if run.wait_for_completion(run.is_stuck_in_library):
                return run.error
            return CancelledError("the run was cancelled")
        except CancelledError as error:
            return error
        finally:
            if run.is_alive():
                with self._lock:
                    self._pool = None
                    pool.set_cancelled(True)
                self._abandoned[run] = pin_resources()

    def reap_finished(self) -> None:
        for run in [run for run in self._abandoned if not run.is_alive()]:
            run.pool.close()
            self._abandoned.pop(run)()

    def close(self) -> None:
        for run in self._abandoned:
            run.join()
        self.reap_finished()
        if self._pool:
            self._pool.close()
