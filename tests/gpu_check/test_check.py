import json
import subprocess
import sys
import time
import zipfile

from tests.gpu_check import check, payload
from tests.gpu_check.report import format_report
from tests.gpu_check.rows import FIELDS_FILE, GRACE_SECONDS, ROOT, Task, TaskRunner, read_rows


def create_payload(tmp_path):
    """Creates an archive with one pytest plugin, which prints a marker when it is loaded."""
    site = tmp_path / "contents" / "site"
    (site / "carried-1.0.dist-info").mkdir(parents=True)
    (site / "carried.py").write_text("def pytest_terminal_summary():\n    print('the payload was loaded')\n")
    (site / "carried-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: carried\nVersion: 1.0\n")
    (site / "carried-1.0.dist-info/entry_points.txt").write_text("[pytest11]\ncarried = carried\n")
    payload.write_archive(site.parent, tmp_path / "payload.tar.xz")
    return tmp_path / "payload.tar.xz"


def test_the_check_on_the_simulator(tmp_path):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "sanitizing with $1"\nshift 3\nexec "$@"\n')
    sanitizer.chmod(0o755)
    flags = f"--sanitizer {sanitizer} --tests test_copies_and_memsets --sanitized-paths tests/runtime --size tiny"
    flags += " --only racecheck programs/softmax"
    settings = {"PYTHON": sys.executable, "PAYLOAD": create_payload(tmp_path), "OUTPUT": tmp_path, "CHECK_FLAGS": flags}
    make = ["make", "-f", "tests/gpu_check/gpu-check.mk", "gpu-check"]
    make += [f"GPU_{name}={value}" for name, value in settings.items()]

    process = subprocess.run(["tests/sim/run", *make], cwd=ROOT, capture_output=True, text=True)
    rows = read_rows(tmp_path / "results.jsonl")
    assert process.returncode == 0, json.dumps(rows, indent=1)
    assert list(rows) == ["machine", "racecheck", "programs/softmax"]
    assert rows["machine"]["log"].endswith("disabled kernel families: none")
    for expected_text in ("sanitizing with --tool=racecheck", "the payload was loaded", "2 passed"):
        assert expected_text in rows["racecheck"]["log"]
    softmax = rows["programs/softmax"]
    assert min(softmax[key] for key in ("xla_ms", "thunkd_ms", "xla_compile_s", "thunkd_compile_s")) > 0
    assert softmax["profile"][0]["thunk"].startswith("row/")
    assert "| programs | run | 1 |" in (tmp_path / "report.md").read_text()


def test_the_check_fits_nine_minutes():
    assert check.parse_arguments(["--payload", "unused", "--output", "unused"]).deadline + GRACE_SECONDS < 9 * 60


def test_a_crash_or_hang_fails_one_task_and_a_second_run_retries_it(tmp_path):
    marker, results_path = tmp_path / "repaired", tmp_path / "results.jsonl"
    tasks = [
        Task("hangs", ["sh", "-c", f"echo begun; test -e {marker} || sleep 60"], 1),
        Task("absent", ["no-such-program"], 10),
        Task("suite/crashes", ["sh", "-c", f"echo '{{\"xla_ms\": 2}}' >> {FIELDS_FILE}; echo 'a | b'; exit 1"], 10),
        Task("passes", ["true"], 10),
        Task("late", ["true"], 10, min_seconds=1000),
    ]
    runner = TaskRunner(results_path, None, time.monotonic() + 100)
    runner.run_missing(tasks, 2)
    rows = read_rows(results_path)
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == {"hangs": "timeout", "absent": "failed", "suite/crashes": "failed", "passes": "passed"}
    assert (rows["hangs"]["log"], rows["suite/crashes"]["xla_ms"]) == ("begun", 2)
    report = format_report(rows, [task.name for task in tasks])
    assert "| a \\| b |" in report and "| late | missing |" in report

    marker.touch()
    runner.run_missing(tasks, 2)
    assert read_rows(results_path)["hangs"]["status"] == "passed"
    assert results_path.read_text().count('"passes"') == 1


def test_only_what_the_machine_lacks_and_the_check_imports_is_packed():
    requirements = " ".join(payload.list_requirements())
    assert "llvmlite" in requirements and "grpcio-reflection==" in requirements
    assert not any(word in requirements for word in ("numpy", "obstore", "sys_platform"))


def test_the_corpora_keep_their_members(tmp_path):
    with zipfile.ZipFile(tmp_path / "cases.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("case/module.hlo", "HloModule m")
    payload.copy_corpora(tmp_path, tmp_path / "copy")
    with zipfile.ZipFile(tmp_path / "copy" / "cases.zip") as archive:
        assert archive.read("case/module.hlo") == b"HloModule m"
