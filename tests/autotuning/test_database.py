"""The autotune database, and tuning as a part of the cache key."""

import contextlib
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.autotuning.modules import create_gemm
from tests.support.run import parse_hlo
from thunkd_server.autotuning.run_task import run_compile_task
from thunkd_server.cache import autotune_database
from thunkd_server.cache.autotune_database import AutotuneDatabase
from thunkd_server.cache.compilation_cache import CompilationCache, CompileRequest
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.cache.settings import CacheSettings
from thunkd_server.cache.tiered_cache import TieredCache
from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.executable.target import CompileOptions, Target

SM_90 = Target("sm_90")
H100, H200 = "NVIDIA H100; cublaslt 130100", "NVIDIA H200; cublaslt 130100"


def create_result(measured_at):
    return AutotuneResult("dot", {"type": "CublasLtConfig", "algorithm_rank": measured_at}, 1, 1e-5, 2e-5, measured_at)


def open_database(directory):
    return AutotuneDatabase(TieredCache(CacheSettings(directory)))


def test_results_are_keyed_by_target_model_and_library_version(tmp_path):
    open_database(tmp_path).add_results(SM_90, H100, {"site": create_result(1)})
    open_database(tmp_path).add_results(SM_90, H200, {"site": create_result(2)})
    database = open_database(tmp_path)
    assert database.get_results(SM_90, H100) == database.get_results(SM_90, "H100") == {"site": create_result(1)}
    assert database.get_results(SM_90) == {"site": create_result(2)}
    assert database.get_results(SM_90, "NVIDIA H100; cublaslt 130200") == database.get_results(Target("sm_80")) == {}


def test_writers_that_share_a_directory_lose_nothing(tmp_path):
    def add_result(index):
        open_database(tmp_path).add_results(SM_90, H100, {str(index): create_result(index)})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_result, range(32)))
    assert len(open_database(tmp_path).get_results(SM_90)) == 32


def test_the_oldest_results_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune_database, "MAX_RESULTS", 2)
    open_database(tmp_path).add_results(SM_90, H100, {str(time): create_result(time) for time in (3, 1, 2)})
    assert open_database(tmp_path).get_results(SM_90).keys() == {"2", "3"}


def test_a_file_from_another_compiler_is_stale(tmp_path):
    open_database(tmp_path).add_results(SM_90, H100, {"site": create_result(1)})
    path = tmp_path / "autotune-sm_90.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compiler_version": "other"}))
    assert open_database(tmp_path).get_results(SM_90) == {}


@pytest.mark.parametrize("text", ["", "[1]", '{"kernel": 2}', "\xff", "[" * 100_000], ids=lambda text: text[:12])
def test_a_corrupt_file_means_untuned_and_is_replaced(tmp_path, text, caplog):
    (tmp_path / "autotune-sm_90.json").write_text(text)
    database = open_database(tmp_path)
    assert database.get_results(SM_90) == {}
    assert "ignoring a corrupt autotune database" in caplog.text
    database.add_results(SM_90, H100, {"site": create_result(1)})
    assert open_database(tmp_path).get_results(SM_90).keys() == {"site"}


def test_a_time_that_is_not_finite_is_corrupt(tmp_path):
    open_database(tmp_path).add_results(SM_90, H100, {"site": create_result(float("nan"))})
    assert open_database(tmp_path).get_results(SM_90) == {}


def test_servers_share_results_through_the_remote_cache(tmp_path):
    (tmp_path / "store").mkdir()

    @contextlib.contextmanager
    def open_shared_database(name):
        settings = CacheSettings(tmp_path / name, remote_url=(tmp_path / "store").as_uri(), remote_secret=b"s" * 32)
        with contextlib.closing(TieredCache(settings)) as cache:
            yield AutotuneDatabase(cache)

    for index, name in enumerate(("first", "second")):
        with open_shared_database(name) as database:
            database.add_results(SM_90, H100, {name: create_result(index)})
    with open_shared_database("third") as database:
        database.download_results(SM_90)
        assert database.get_results(SM_90).keys() == {"first", "second"}


def test_an_executable_is_found_only_by_requests_that_are_tuned_alike(tmp_path):
    cache, module = CompilationCache(TieredCache(CacheSettings(tmp_path))), create_gemm()[0]
    without_device = CompileRequest(SM_90, CompileOptions())
    with_device = dataclasses.replace(without_device, device=DeviceProfile("cuda:0", H100))

    def compile_and_store(request):
        return cache.compile_and_store(request, lambda task: run_compile_task(parse_hlo(module), task)).fingerprint

    fingerprint = compile_and_store(without_device)
    assert cache.find_executable(fingerprint, without_device)
    assert cache.find_executable(fingerprint, dataclasses.replace(with_device, autotune=False))
    assert not cache.find_executable(fingerprint, with_device)
    assert cache.find_executable(fingerprint, with_device, accepts_untuned=True)

    compile_and_store(with_device)
    assert cache.find_executable(fingerprint, with_device)
    assert not cache.find_executable(
        fingerprint, dataclasses.replace(with_device, device=DeviceProfile("cuda:0", H200))
    )

    cache.database.add_results(SM_90, H100, {"site": create_result(1)})
    assert not cache.find_executable(fingerprint, without_device)
    assert cache.find_executable(fingerprint, with_device)
