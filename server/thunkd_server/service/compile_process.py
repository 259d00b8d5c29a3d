"""A process that parses and compiles modules for the frontend. It is separate because LLVM aborts on errors.

For each module it responds with the fingerprint, then receives either a compile command or, on a cache hit, a drop
command.
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import pickle
import resource
import time
from collections import defaultdict
from pathlib import Path

from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.executable.executable import KernelBinary
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.fingerprint import compute_fingerprint
from thunkd_server.hlo.loader import load_module
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.processes import (
    ControlChannel,
    JsonMessage,
    create_shared_file,
    initialize_child,
    read_and_close,
)
from thunkd_server.service.settings import Settings

_NICENESS = 5  # device workers have CPU priority
_RECYCLE_RSS_BYTES = 1 << 30  # freed memory is not all returned to the OS
_MAX_KERNELS = 4096

_kernel_caches: dict[tuple[Target, CompileOptions], dict[str, KernelBinary]] = defaultdict(
    dict
)  # keyed by content hash


def _handle_request(frontend: ControlChannel, settings: Settings, request: JsonMessage) -> None:
    start = time.perf_counter()
    module = load_module(read_and_close(*request["descriptors"]), settings.get_module_limits())
    module_fingerprint = compute_fingerprint(module)
    frontend.send_message({"fingerprint": module_fingerprint, "stages": {"read": time.perf_counter() - start}})
    command = frontend.receive_message() or {}
    if "compile" not in command:
        return
    from thunkd_server.autotuning.run_task import TaskCompilation

    task: CompileTask = pickle.loads(read_and_close(*command["descriptors"]))
    if len(_kernel_caches[task.target, task.options]) > _MAX_KERNELS:
        _kernel_caches.clear()
    compilation = TaskCompilation(module, task, _kernel_caches[task.target, task.options])
    start = time.perf_counter()
    result = compilation.create_result(module_fingerprint)
    results_json = json.dumps({key: dataclasses.asdict(entry) for key, entry in result.new_results.items()})
    with create_shared_file(result.data) as data_file, create_shared_file(results_json.encode()) as results_file:
        response = {
            "stages": {**result.stage_seconds, "serialize": time.perf_counter() - start},
            "outcome_counts": result.outcome_counts,
            "should_recycle": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > _RECYCLE_RSS_BYTES,
        }
        frontend.send_message(response, [data_file.fileno(), results_file.fileno()])


def main() -> None:
    frontend, settings, _ = initialize_child()
    importlib.import_module("ml_dtypes")  # eagerly, so that no request waits for the import
    if not settings.no_compile:
        importlib.import_module("thunkd_server.autotuning.run_task")
    os.nice(_NICENESS)
    Path("/proc/self/oom_score_adj").write_text("1000")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the system's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (settings.max_compile_memory, settings.max_compile_memory))
    gc.freeze()
    gc.set_threshold(100_000)  # a compile allocates many long-lived objects and few cycles
    try:
        while request := frontend.receive_message():
            try:
                _handle_request(frontend, settings, request)
            except EOFError:
                raise
            except MemoryError:
                error = settings.create_limit_error("max_compile_memory", "the compile ran out of memory")
                frontend.send_message({"failed": to_error_fields(error), "should_recycle": True})
            except Exception as exception:
                frontend.send_message({"failed": to_error_fields(to_error(exception))})
    except EOFError:
        pass


if __name__ == "__main__":
    main()
