"""Runs the commands of the check, each in a process group of its own, and appends one JSON row for each."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 2
MAX_LOG_CHARACTERS = 40_000
FIELDS_FILE = "{fields}"
"""Placeholder in a command for a file to which it may append JSON objects, whose fields are merged into its row."""


@dataclass(frozen=True)
class Task:
    name: str
    command: list[str]
    timeout_seconds: float
    min_seconds: float = 0  # it is not started with less time than this before the deadline


def read_rows(results_path):
    """Returns the last row for each task name in `results_path`."""
    lines = results_path.read_text().splitlines() if results_path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def run_command(command, timeout_seconds, environment):
    """Returns the status and the output."""
    if not shutil.which(command[0]):
        return "failed", f"{command[0]} was not found"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            status = "failed" if process.wait(timeout_seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timeout"
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports what it has
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read().strip()
    if len(output) > MAX_LOG_CHARACTERS:
        output = f"{output[: MAX_LOG_CHARACTERS // 2]}\n[...]\n{output[-MAX_LOG_CHARACTERS // 2 :]}"
    return status, output


class TaskRunner:
    def __init__(self, results_path, environment, deadline):
        self._results_path, self._environment, self._deadline = results_path, environment, deadline
        self._lock = threading.Lock()

    def run_missing(self, tasks, job_count):
        """Runs the tasks that have no passed row yet, `job_count` at a time."""
        passed = {name for name, row in read_rows(self._results_path).items() if row["status"] == "passed"}
        with ThreadPoolExecutor(job_count) as pool:
            list(pool.map(self.run_task, [task for task in tasks if task.name not in passed]))

    def run_task(self, task):
        start = time.monotonic()
        if self._deadline - start <= task.min_seconds:
            return
        with tempfile.NamedTemporaryFile("r") as fields_file:
            command = [argument.replace(FIELDS_FILE, fields_file.name) for argument in task.command]
            status, output = run_command(command, min(task.timeout_seconds, self._deadline - start), self._environment)
            fields = {key: value for line in fields_file if line[-1] == "\n" for key, value in json.loads(line).items()}
        row = {"name": task.name, "status": status, "seconds": round(time.monotonic() - start, 1), **fields}
        with self._lock, self._results_path.open("a") as results:
            print(json.dumps(row | {"log": output}), file=results)
        print(f"{task.name}: {status}", flush=True)
