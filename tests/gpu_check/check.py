"""Checks and times thunkd on this machine's GPU in under nine minutes, with no network.

The correctness steps run concurrently, then the benchmarks. Each appends a row to OUTPUT/results.jsonl, and a second
run with the same directory reruns the tasks that have not passed.
"""

import argparse
import fnmatch
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tests.gpu_check.report import format_report
from tests.gpu_check.rows import FIELDS_FILE, ROOT, Task, TaskRunner, read_rows

DEADLINE_SECONDS = 530
CORRECTNESS_TIMEOUT_SECONDS = 150
BENCHMARK_TIMEOUT_SECONDS = 400  # most of it may pass waiting for the device lock
MIN_BENCHMARK_SECONDS = 15
CORPUS_SHARD_COUNT = 2
FUZZ_SHARD_COUNT = 2


def plan_correctness_tasks(options, corpora_directory):
    python = sys.executable
    pytest = [python, "-m", "pytest", "-p", "tests.gpu_check.only_device_tests", "-p", "no:cacheprovider"]
    pytest += ["-q", "--tb=short", "--continue-on-collection-errors", "-k", options.tests]
    separate_test_paths = ["tests/runtime", "tests/collectives", "tests/service"]
    no_gpu_tests = [
        "tests/cache",
        "tests/deploy",
        "tests/examples",
        "tests/gpu_check",
        "tests/packaging",
        "tests/suites",
    ]
    kernel_tests = [*(f"--ignore={path}" for path in separate_test_paths + no_gpu_tests), *options.device_tests]

    def make_sanitizer_command(tool):
        # The runtime provokes some errors on purpose, such as running out of memory.
        command = [options.sanitizer, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1"]
        return [*command, *pytest, f"--sample={options.sanitized_tests}", *options.sanitized_paths]

    commands = {
        "device-tests": [*pytest, "-n", str(options.workers), *kernel_tests],
        "runtime": [*pytest, "tests/runtime"],
        "collectives": [*pytest, "tests/collectives"],
        "service": [*pytest, "tests/service"],
        "memcheck": make_sanitizer_command("memcheck"),
        "racecheck": make_sanitizer_command("racecheck"),
    }
    for shard in range(CORPUS_SHARD_COUNT):
        for corpus in ("stablehlo", "xla"):
            arguments = [corpus, str(corpora_directory), f"--shard={shard}/{CORPUS_SHARD_COUNT * options.thinning}"]
            commands[f"{corpus}-corpus-{shard}"] = [python, "-m", "tests.gpu_check.corpora", *arguments]
    for shard in range(FUZZ_SHARD_COUNT):
        seeds = [str(options.random_modules), f"--first={shard * options.random_modules}", "--brief"]
        commands[f"random-modules-{shard}"] = [python, "-m", "tests.fuzz", "sim", *seeds]
    return [Task(name, command, options.step_timeout) for name, command in commands.items()]


def plan_benchmark_tasks(options, environment, lock_path):
    script = "from benchmarks.suites import *; print(*(f'{s}/{p}' for p, s in SUITE_OF_PROGRAM.items()))"
    names = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True).split()
    command = [sys.executable, "-m", "benchmarks.gpu_compare", "--output", FIELDS_FILE, "--lock", str(lock_path)]
    command += ["--size", options.size, *options.benchmark_flag]
    timeouts = (BENCHMARK_TIMEOUT_SECONDS, MIN_BENCHMARK_SECONDS)
    return [Task(name, [*command, name.partition("/")[2]], *timeouts) for name in names]


def create_environment(work_directory):
    search_path = [str(work_directory / "site"), *(str(ROOT / name) for name in ("proto", "client", "server", "."))]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*search_path, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "THUNKD_TEST_REAL_GPU": "1",
        "XDG_CACHE_HOME": str(work_directory / "cache"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    toolkits = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for toolkit in (*toolkits, *sorted(Path("/usr/local").glob("cuda*"))):
        if (toolkit / "nvvm" / "libdevice").is_dir():
            environment.setdefault("CUDA_HOME", str(toolkit))
    return environment


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--payload", type=Path, required=True, help="the archive from `make gpu-payload`")
    parser.add_argument("--output", type=Path, required=True, help="a directory for results.jsonl and report.md")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="of row names, such as 'models/*'")
    parser.add_argument("--skip", nargs="+", default=[], metavar="GLOB")
    parser.add_argument("--deadline", type=float, default=DEADLINE_SECONDS, help="in seconds, for the whole check")
    parser.add_argument("--step-timeout", type=float, default=CORRECTNESS_TIMEOUT_SECONDS, help="in seconds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="correctness steps at a time")
    parser.add_argument("--benchmark-jobs", type=int, default=max(os.cpu_count() // 3, 1))
    parser.add_argument("--benchmark-flag", action="append", default=[], help="for benchmarks/gpu_compare.py")
    parser.add_argument("--size", default="gpu", help="of the timed programs")
    parser.add_argument("--workers", type=int, default=os.cpu_count() * 3 // 8, help="of pytest, for device-tests")
    parser.add_argument("--tests", default="", help="a pytest -k expression")
    parser.add_argument("--device-tests", nargs="+", default=["tests"], metavar="PATH")
    parser.add_argument("--thinning", type=int, default=1, help="run one in this many of the corpora's modules")
    parser.add_argument("--random-modules", type=int, default=150, help="in each shard")
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--sanitized-tests", type=int, default=60, help="for each tool")
    parser.add_argument("--sanitized-paths", nargs="+", default=["tests/codegen", "tests/gemm", "tests/thunk_emitter"])
    return parser.parse_args(arguments)


def select_tasks(tasks, options):
    def matches_any(task, patterns):
        return any(fnmatch.fnmatchcase(task.name, pattern) for pattern in patterns)

    return [task for task in tasks if matches_any(task, options.only) and not matches_any(task, options.skip)]


def run_check(options, work_directory, results_path):
    """Returns the names of the rows that a complete check has."""
    deadline = time.monotonic() + options.deadline
    with tarfile.open(options.payload) as payload:
        payload.extractall(work_directory, filter="data")
    environment = create_environment(work_directory)
    runner = TaskRunner(results_path, environment, deadline)
    runner.run_task(Task("machine", [sys.executable, "-m", "tests.gpu_check.machine"], 90))
    if read_rows(results_path)["machine"]["status"] != "passed":
        return ["machine"]
    correctness_tasks = select_tasks(plan_correctness_tasks(options, work_directory / "conformance"), options)
    # JAX is only the reference here, and each of its processes would hold a CUDA context.
    TaskRunner(results_path, environment | {"JAX_PLATFORMS": "cpu"}, deadline).run_missing(
        correctness_tasks, options.jobs
    )
    constants = [sys.executable, "-m", "benchmarks.device_constants", "--output", FIELDS_FILE, "--size", options.size]
    constants_tasks = select_tasks([Task("constants", constants, options.step_timeout)], options)
    runner.run_missing(constants_tasks, 1)
    benchmark_tasks = select_tasks(plan_benchmark_tasks(options, environment, work_directory / "lock"), options)
    runner.run_missing(benchmark_tasks, options.benchmark_jobs)
    return ["machine", *(task.name for task in (*correctness_tasks, *constants_tasks, *benchmark_tasks))]


def main():
    options = parse_arguments()
    options.output.mkdir(parents=True, exist_ok=True)
    results_path = options.output / "results.jsonl"
    with tempfile.TemporaryDirectory() as work_directory:
        expected_names = run_check(options, Path(work_directory), results_path)
    rows = read_rows(results_path)
    report = format_report(rows, expected_names)
    (options.output / "report.md").write_text(report)
    print(f"\n{report}\nThe rows, with logs and profiles, are in {results_path}")
    sys.exit(any(name not in rows or rows[name]["status"] != "passed" for name in expected_names))


if __name__ == "__main__":
    main()
