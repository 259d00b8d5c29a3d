import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cache.samples import DEFAULT_OPTIONS, SM_90, write_key_pair
from tests.cli.modules import make_difference, make_two_stages
from tests.service.servers import wait_until
from thunkd.errors import InternalError
from thunkd_server.cache import bundle, keys
from thunkd_server.cache.bundle import Bundle
from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.cli import prebuild as command
from thunkd_server.compiler.codegen import llvm_backend
from thunkd_server.tools.prebuild import bundle_builder
from thunkd_server.tools.prebuild.job import BuildJob, run_job
from thunkd_server.tools.prebuild.local_executor import LocalBuildExecutor


class InProcessExecutor:
    """A BuildExecutor that compiles in this process, for tests that do not need subprocesses."""

    concurrency = 1

    def __init__(self):
        self.kernels = {}

    def build_module(self, job):
        return run_job(job, self.kernels.setdefault(job.task.target, {}))

    def close(self):
        pass


@pytest.fixture
def prebuild(thunkd, write):
    write("models/a.hlo", make_two_stages("tanh"))
    write("models/nested/b.hlo", make_two_stages("sine"))
    return lambda *flags, **expected: thunkd("prebuild", "models", "-t", "sm_90", "--json", *flags, **expected)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(command, "_create_executor", lambda *choices: InProcessExecutor())


def get_status_counts(result):
    return tuple(result.json[status] for status in ("compiled", "reused", "failed"))


def read_bundle_entries(path):
    with contextlib.closing(Bundle(Path(path))) as opened:
        return {(*entry.names, entry.target.name) for entry in opened.entries}


def test_the_same_input_gives_the_same_bytes_however_it_is_built(prebuild, monkeypatch):
    result = prebuild("-t", "x86-64", "-o", "first", "--jobs", 2)
    assert get_status_counts(result) == (4, 0, 0)
    assert "[4/4] compiled models/" in result.err
    assert read_bundle_entries("first") == {
        (name, target) for name in ("a", "nested/b") for target in ("sm_90", "host")
    }
    assert not multiprocessing.active_children()
    monkeypatch.setattr(command, "_create_executor", lambda *choices: InProcessExecutor())
    assert get_status_counts(prebuild("-t", "x86-64", "-o", "cached")) == (0, 4, 0)
    assert get_status_counts(prebuild("-t", "x86-64", "-o", "anew", "--cache-dir", "other")) == (4, 0, 0)
    assert Path("first").read_bytes() == Path("cached").read_bytes() == Path("anew").read_bytes()


def test_a_shared_kernel_is_compiled_and_stored_once(prebuild, in_process, monkeypatch):
    compiled, compile_code = [], llvm_backend.compile_kernel
    monkeypatch.setattr(
        llvm_backend, "compile_kernel", lambda name, *rest: compiled.append(name) or compile_code(name, *rest)
    )
    report = prebuild("-o", "b").json
    assert len(compiled) == len(set(compiled)) == report["kernels"] < report["kernel_uses"]


def test_the_previous_bundle_is_reused_unless_stale_or_untrusted(prebuild, in_process, write, tmp_path, monkeypatch):
    def rebuild(*flags):
        shutil.rmtree(".cache", ignore_errors=True)
        return get_status_counts(prebuild("-o", "b", *flags))

    rebuild()
    write("models/a.hlo", make_difference())
    assert rebuild() == (1, 1, 0)
    _, private_key, _ = write_key_pair(tmp_path)
    assert rebuild("--sign", private_key) == (2, 0, 0)
    assert rebuild("--sign", private_key) == (0, 2, 0)
    monkeypatch.setattr(bundle_builder, "get_compiler_version", lambda: "next")
    assert rebuild() == (2, 0, 0)


def test_each_failure_is_reported_and_the_previous_bundle_is_kept(prebuild, in_process, write):
    prebuild("-o", "b")
    previous_bytes = Path("b").read_bytes()
    write("models/empty.pb", "")
    write("models/wrong.hlo", make_difference().replace("result = f32[2]", "result = f32[3]"))
    write("models/a.txt", make_difference())
    write("models/new.hlo", make_difference("s32"))
    result = prebuild("-o", "b", code=1)
    assert get_status_counts(result) == (1, 2, 3)
    assert all(f"error: models/{name} for sm_90: " in result.err for name in ("empty.pb", "wrong.hlo", "a.txt"))
    assert "has the same name 'a'" in result.err
    assert Path("b").read_bytes() == previous_bytes
    prebuild("-o", "b", "--keep-going", code=1)
    assert read_bundle_entries("b") == {("a", "sm_90"), ("nested/b", "sm_90"), ("new", "sm_90")}
    assert sorted(os.listdir()) == [".cache", "b", "models"]


def test_a_compiler_that_dies_fails_one_module():
    job = BuildJob(make_difference().encode(), CompileTask(SM_90, DEFAULT_OPTIONS))
    with contextlib.closing(LocalBuildExecutor(1)) as executor, ThreadPoolExecutor(1) as thread:
        build_future = thread.submit(executor.build_module, job)
        (worker,) = wait_until(
            lambda: [child for child in multiprocessing.active_children() if "Manager" not in child.name]
        )
        os.kill(worker.pid, signal.SIGKILL)
        with pytest.raises(InternalError, match="process died"):
            build_future.result()
        assert executor.build_module(job).data


def test_an_xla_dump_directory(thunkd, in_process):
    script = "import jax, numpy; jax.jit(lambda x: x * numpy.arange(20.))(1.)"
    environment = {**os.environ, "XLA_FLAGS": "--xla_dump_to=dump --xla_dump_hlo_as_proto", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    (module,) = thunkd("prebuild", "dump", "-t", "sm_90", "-o", "b", "--json").json["modules"]
    assert "lambda" in module["names"][0]


def test_compile_fills_the_cache_and_writes_a_bundle(thunkd, write):
    write("m.hlo", make_difference())
    first, second = (thunkd("compile", "m.hlo", "--target", "sm_90", "--json").json for _ in range(2))
    assert (first["cache"], second["cache"], second["launches"], second["results"]) == ("miss", "disk", 1, ["f32[2]"])
    assert "compiled in" in thunkd("compile", "m.hlo", "--target", "sm_90", "--no-cache", "--output", "b").out
    assert read_bundle_entries("b") == {("m", "sm_90")}


@pytest.fixture
def cached(thunkd, write):
    """A cache of three executables, and their files from the least recently used."""
    write("m.hlo", make_difference())
    for flags in (["-t", "sm_80"], ["-t", "sm_90"], ["-t", "sm_90", "--deterministic"]):
        thunkd("compile", "m.hlo", *flags)
    return sorted(Path(".cache/thunkd/v1").glob("*-*"), key=os.path.getmtime)


def list_cache_entries(thunkd, *arguments):
    return [(row["target"], row["deterministic"]) for row in thunkd("cache", "list", "--json", *arguments).json]


def test_cache_list_verify_and_prune(thunkd, cached):
    assert list_cache_entries(thunkd) == [("sm_80", False), ("sm_90", False), ("sm_90", True)]
    assert "3 executables checked, 0 damaged" in thunkd("cache", "verify").out
    cached[0].write_bytes(cached[0].read_bytes()[:-1])
    assert thunkd("cache", "verify", "--json", code=1).json["damaged"] == [cached[0].name]
    assert "damaged" in thunkd("cache", "list").out
    os.utime(cached[1], (0, 0))
    assert thunkd("cache", "prune", "--unused-days", 30, "--json").json["removed"] == 2
    assert list_cache_entries(thunkd) == [("sm_90", True)]
    thunkd("cache", "prune", "--max-size", 0)
    assert list_cache_entries(thunkd) == []


def test_prune_removes_another_compilers_work_only_when_asked(thunkd, cached, monkeypatch):
    monkeypatch.setattr(keys, "get_compiler_version", lambda: "0" * 64)
    thunkd("compile", "m.hlo", "-t", "sm_86")
    assert thunkd("cache", "prune", "--json").json["removed"] == 0
    assert thunkd("cache", "prune", "--stale", "--json").json["removed"] == 3
    assert list_cache_entries(thunkd) == [("sm_86", False)]


def test_export_and_import(thunkd, cached, tmp_path, monkeypatch):
    _, private_key, public_key = write_key_pair(tmp_path)
    thunkd("cache", "export", "b", "--target", "sm_90", "--sign", private_key)
    assert sorted(list_cache_entries(thunkd, "b")) == [("sm_90", False), ("sm_90", True)]
    assert "the signature is good" in thunkd("cache", "verify", "b", "--key", public_key).out
    thunkd("cache", "import", "b", "--key", public_key, "--cache-dir", "other")
    monkeypatch.setattr(command, "_create_executor", lambda *choices: InProcessExecutor())
    flags = ["-t", "sm_90", "--deterministic", "--cache-dir", "other", "--json"]
    assert get_status_counts(thunkd("prebuild", "m.hlo", "-o", "again", *flags)) == (0, 1, 0)

    Path("damaged").write_bytes(Path("b").read_bytes().replace(b".entry", b".ENTRY"))
    assert "2 damaged" in thunkd("cache", "verify", "damaged", code=1).out
    monkeypatch.setattr(bundle, "get_compiler_version", lambda: "earlier")
    thunkd("cache", "export", "old")
    assert "another version of the compiler" in thunkd("cache", "import", "old", code=2).err
