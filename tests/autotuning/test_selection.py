"""What is tuned under the default settings, and what stops it."""

import time

import pytest

from tests import sim
from tests.autotuning.modules import create_gemm
from tests.gemm.programs import einsum
from tests.support.run import parse_hlo
from thunkd.errors import OutOfMemoryError
from thunkd_server.autotuning import measurement
from thunkd_server.autotuning.profiler_client import get_profiler
from thunkd_server.autotuning.run_task import run_compile_task
from thunkd_server.cache.compile_task import AutotuneSettings, CompileTask, DeviceProfile
from thunkd_server.executable.serialization import deserialize_executable
from thunkd_server.executable.target import CompileOptions, Target

LARGE_GEMM = einsum("mk,kn->mn", "bfloat16", m=4096, n=4096, k=4096)


def compile_with_device(module, **settings):
    task = CompileTask(
        Target("sm_90"), CompileOptions(), {}, DeviceProfile("cuda:0", "GPU"), AutotuneSettings(**settings)
    )
    return run_compile_task(parse_hlo(module), task)


@pytest.fixture
def report_seconds(monkeypatch):
    """Makes every candidate pass in the given time, or raise the given error, without running it."""

    def patch_profiler(seconds_or_error):
        def measure_candidate(profiler, data, best_seconds):
            if isinstance(seconds_or_error, Exception):
                raise seconds_or_error
            return seconds_or_error

        monkeypatch.setattr(measurement.SiteProfiler, "measure_candidate", measure_candidate)

    return patch_profiler


def test_a_site_below_the_threshold_is_not_run(report_seconds):
    report_seconds(AssertionError("a candidate was run"))
    assert not compile_with_device(create_gemm()[0]).outcome_counts


def test_a_baseline_at_its_lower_bound_ends_the_search(report_seconds):
    report_seconds(4096**3 / Target("sm_90").gpu.tensor_macs_per_second)
    result = compile_with_device(LARGE_GEMM)
    assert (result.outcome_counts, len(result.new_results)) == ({"timed": 1}, 1)


def test_a_baseline_far_above_its_estimate_times_every_backend(report_seconds):
    report_seconds(1.0)
    assert compile_with_device(LARGE_GEMM).outcome_counts == {"timed": 10}


def test_a_search_that_exceeds_the_budget_is_not_recorded(report_seconds):
    report_seconds(1.0)
    result = compile_with_device(LARGE_GEMM, budget_seconds=1e-9)
    assert not result.new_results
    assert deserialize_executable(result.data).kernel_families == ("cublaslt",)


def test_candidates_that_time_out_use_up_the_budget(monkeypatch):
    def time_out(profiler, data, best_seconds):
        time.sleep(1)
        return measurement.CandidateFailure("timeout")

    monkeypatch.setattr(measurement.SiteProfiler, "measure_candidate", time_out)
    assert compile_with_device(LARGE_GEMM, budget_seconds=0.9).outcome_counts == {"timed": 0, "timeout": 1}


def test_a_site_that_does_not_fit_the_device_is_left_to_the_model(report_seconds):
    report_seconds(OutOfMemoryError("no room"))
    result = compile_with_device(LARGE_GEMM)
    assert (result.new_results, deserialize_executable(result.data).kernel_families) == ({}, ("cublaslt",))


def test_the_module_compiles_if_no_process_can_open_the_device(monkeypatch, caplog):
    for name, value in sim.make_environment(devices=0).items():
        monkeypatch.setenv(name, value)
    get_profiler("cuda:0").stop_process()
    result = compile_with_device(LARGE_GEMM)
    assert (result.new_results, deserialize_executable(result.data).kernel_families) == ({}, ("cublaslt",))
    assert "going on without autotuning" in caplog.text
