"""A pool of pre-started compile processes, scheduled fairly among clients."""

import contextlib
import json
import logging
import os
import pickle
import threading
from collections import Counter
from collections.abc import Iterator
from typing import IO

from thunkd.errors import InternalError, UnavailableError, create_error
from thunkd_server.cache.compile_task import CompileResult, CompileTask
from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.service import metrics
from thunkd_server.service.admission import POLL_SECONDS, RequestContext
from thunkd_server.service.logs import create_log_fields
from thunkd_server.service.processes import ChildProcess, JsonMessage, create_shared_file, read_and_close
from thunkd_server.service.settings import Settings

log = logging.getLogger(__name__)


class CompileProcessLease:
    """Exclusive use of a compile process. The module is parsed first, since its fingerprint may give a cache hit."""

    def __init__(self, process: ChildProcess, context: RequestContext) -> None:
        self._process = process
        self._context = context
        self.awaits_command = False
        self.is_reusable = True

    def read_module(self, module: IO[bytes]) -> str:
        self._fingerprint = self._send_request({"read": True}, module.fileno())["fingerprint"]
        self.awaits_command = True
        return self._fingerprint

    def run_task(self, task: CompileTask) -> CompileResult:
        self.awaits_command = False
        with create_shared_file(pickle.dumps(task)) as task_file:
            response = self._send_request({"compile": True}, task_file.fileno())
        data, results_json = map(read_and_close, response["descriptors"])
        for outcome, count in response["outcome_counts"].items():
            metrics.autotune_candidates.labels(outcome).inc(count)
        results = {key: AutotuneResult(**fields) for key, fields in json.loads(results_json).items()}
        return CompileResult(self._fingerprint, data, results)

    def _send_request(self, message: JsonMessage, *descriptors: int) -> JsonMessage:
        self.is_reusable = False  # cancellation kills a process that has a request outstanding
        try:
            self._process.channel.send_message(message, descriptors)
            while (response := self._process.channel.receive_message(POLL_SECONDS)) is None:
                self._context.check_active()
        except EOFError:
            metrics.worker_restarts.labels("compiler").inc()
            exit_description = self._process.kill()
            log.warning(
                "a compile process died",
                extra=create_log_fields(request_id=self._context.request_id, ending=exit_description),
            )
            raise InternalError(f"the process that was compiling this module {exit_description}") from None
        self.is_reusable = not response.get("should_recycle")
        if "failed" in response:
            raise create_error(**response["failed"])
        for stage, seconds in response["stages"].items():
            metrics.compile_stage_seconds.labels(stage).observe(seconds)
        return response


class CompilePool:
    def __init__(self, settings: Settings, is_shared: bool) -> None:
        self._settings = settings
        self._max_processes = settings.compile_processes or min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
        self._condition = threading.Condition()
        self._busy_processes: set[ChildProcess] = set()
        self._running_counts: Counter[str] = Counter()
        self._waiters: list[tuple[str, RequestContext]] = []
        self._is_closed = False
        # One client of a shared server never takes the last process.
        self._max_per_client = max(self._max_processes - is_shared, 1)
        initial_count = 0 if settings.no_compile else self._max_processes if is_shared else 1
        self._idle_processes = [self._spawn_process() for _ in range(initial_count)]  # LIFO
        metrics.worker_restarts.labels("compiler")
        metrics.compiles_running.set_function(lambda: len(self._busy_processes))

    @contextlib.contextmanager
    def lease_process(self, client: str, context: RequestContext) -> Iterator[CompileProcessLease]:
        process = self._acquire_process(client, context)
        lease = CompileProcessLease(process, context)
        try:
            yield lease
        finally:
            if lease.awaits_command:
                with contextlib.suppress(EOFError):
                    process.channel.send_message({"drop": True})
            if not lease.is_reusable:
                process.kill()
            with self._condition:
                self._busy_processes.remove(process)
                self._running_counts -= Counter([client])
                if lease.is_reusable:
                    self._idle_processes.append(process)
                elif not self._is_closed:
                    self._idle_processes.insert(0, self._spawn_process())
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            for process in (*self._idle_processes, *self._busy_processes):
                process.kill()

    def _spawn_process(self) -> ChildProcess:
        process = ChildProcess("thunkd_server.service.compile_process", self._settings)
        log.info("compile process started", extra=create_log_fields(process=process.pid))
        return process

    def _acquire_process(self, client: str, context: RequestContext) -> ChildProcess:
        with self._condition:
            self._waiters.append((client, context))
            try:
                while not self._is_next(client, context):
                    self._condition.wait(POLL_SECONDS)
                    context.check_active()
            finally:
                self._waiters.remove((client, context))
                self._condition.notify_all()
            if self._is_closed:
                raise UnavailableError("the server is stopping")
            process = self._pop_idle_process() or self._spawn_process()
            self._busy_processes.add(process)
            self._running_counts[client] += 1
            return process

    def _is_next(self, client: str, context: RequestContext) -> bool:
        if len(self._busy_processes) >= self._max_processes or self._running_counts[client] >= self._max_per_client:
            return False
        return min(self._waiters, key=lambda waiter: self._running_counts[waiter[0]])[1] is context

    def _pop_idle_process(self) -> ChildProcess | None:
        while self._idle_processes:
            process = self._idle_processes.pop()
            if process.is_alive:
                return process
            metrics.worker_restarts.labels("compiler").inc()
        return None
