import json
import subprocess
import sys

from thunkd_server.autotuning import self_test
from thunkd_server.executable.families import KernelFamily
from thunkd_server.hlo import comparison
from thunkd_server.runtime.devices import discover_devices
from thunkd_server.tools import diagnostics


def test_on_a_gpu_it_names_the_driver_and_runs_every_smoke_test(tmp_path, pytestconfig):
    simulator = pytestconfig.rootpath / "tests" / "sim" / "run"
    command = [simulator, sys.executable, "-m", "thunkd_server.cli.main", "doctor", "--json", "--cache-dir", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    findings = {finding["subject"]: finding for finding in json.loads(process.stdout)["findings"]}
    assert findings["CUDA driver"]["detail"].startswith("CUDA 13.")
    assert {findings[f"cuda:0 {family}"]["status"] for family in KernelFamily} == {"ok"}


def test_it_says_how_to_get_what_is_missing(thunkd, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    output = thunkd("doctor", code=1).out
    assert "failed  LLVM" in output
    assert "install thunkd again" in output


def test_it_reports_a_wrong_result_and_an_unusable_cache(thunkd, write, monkeypatch):
    monkeypatch.setattr(self_test, "KernelFamily", [KernelFamily.LOOP])
    monkeypatch.setattr(diagnostics, "discover_devices", lambda: discover_devices()[-1:])
    monkeypatch.setattr(comparison, "evaluate_module", lambda module, arrays: arrays)
    report = thunkd("doctor", "--json", "--cache-dir", write("file", ""), code=1).json
    failed = [finding["subject"] for finding in report["findings"] if finding["status"] == "failed"]
    assert [subject.split()[-1] for subject in failed] == ["cache", "loop"]
