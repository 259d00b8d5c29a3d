"""What a server does at start with a kernel family that fails, a library that is absent, or a driver that is old."""

import subprocess
import sys

import numpy as np
import pytest

import thunkd
from tests.gemm.programs import convolution, einsum
from tests.service.servers import SERVE_COMMAND, Server
from tests.sim import Remote
from tests.support.run import assert_close, make_random_arguments, parse_hlo
from thunkd_server.autotuning.self_test import compile_probe, read_probe
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.evaluator import evaluate_module

SM_90 = Target("sm_90")
LARGE_GEMM = einsum("mk,kn->mn", "bfloat16", m=4096, n=4096, k=4096)
SORT = """HloModule sort
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
ENTRY main { x = f32[9] parameter(0)  ROOT y = f32[9] sort(x), dimensions={0}, to_apply=less }"""
FAMILIES_WITHOUT_FALLBACK = {"loop", "update", "row", "column", "scatter", "sort", "topk", "prefix-scan"}


@pytest.mark.parametrize("family", KernelFamily)
def test_each_family_has_a_probe_that_uses_it(family):
    assert family in compile_probe(family, SM_90).kernel_families


@pytest.mark.parametrize("family", KernelFamily)
def test_a_disabled_family_is_replaced_or_named(family):
    options = CompileOptions(disabled_families=(family.value,))
    if family in FAMILIES_WITHOUT_FALLBACK:
        with pytest.raises(thunkd.UnsupportedError, match=f"needs {family} kernels"):
            compile_module(read_probe(family), SM_90, options)
    else:
        assert family not in compile_module(read_probe(family), SM_90, options).kernel_families


def start_and_expect_failure(tmp_path, *flags, **simulator_settings):
    command = [*SERVE_COMMAND, "--listen", "127.0.0.1:0", "--cache-dir", tmp_path / "cache", *flags]
    environment = Remote(tmp_path / "simulator").environment(**simulator_settings)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode
    return process.stderr


def test_failed_families_are_cached_disabled_and_rejected_in_bundles(tmp_path):
    simulator = Remote(tmp_path / "simulator")
    simulator.corrupt_result("cublasLtMatmul")
    simulator.fault_kernel(compile_probe(KernelFamily.SORT, SM_90).code[0].name)
    for is_first_start in (True, False):
        with Server(tmp_path, gpus=1, reuses_self_test=False) as server, server.connect() as client:
            assert bool(server.get_log_events("running the self-test on cuda:0")) is is_first_start
            samples = (
                sample for sample in server.get_metric_samples() if sample.name == "thunkd_disabled_kernel_families"
            )
            assert {sample.labels["family"] for sample in samples} == {"cublaslt", "sort"}
            assert "product" not in client.compile(LARGE_GEMM, autotune=False).stats.thunks
            with pytest.raises(thunkd.UnsupportedError, match="needs sort kernels"):
                client.compile(SORT)
        simulator.clear_injections()

    (tmp_path / "gemm.pb").write_bytes(LARGE_GEMM)
    bundle = tmp_path / "gemm.bundle"
    prebuild = ["prebuild", str(tmp_path / "gemm.pb"), "-t", "sm_90", "-o", str(bundle), "--cache-dir", str(tmp_path)]
    subprocess.run([sys.executable, "-m", "thunkd_server.cli.main", *prebuild], check=True, capture_output=True)
    message = start_and_expect_failure(tmp_path, "--bundle", bundle)
    assert "needs cublaslt kernels, which cuda:0 cannot use: they failed the self-test" in message
    assert "--disable-family cublaslt" in message


def test_without_the_libraries_modules_still_compile_and_run(tmp_path):
    environment = Remote(tmp_path / "simulator").environment(missing_libraries=["cublaslt", "cudnn"])
    with Server(tmp_path, gpus=1, environment=environment) as server, server.connect() as client:
        if not server.get_metric("disabled_kernel_families"):
            pytest.skip("NVIDIA's own libraries are installed")
        for module in (LARGE_GEMM, convolution((64, 56, 56, 128), (3, 3, 128, 128))):
            assert client.compile(module, autotune=False).stats.thunks.keys().isdisjoint({"product", "library"})
        module = einsum("mk,kn->mn", m=70, n=40, k=4200)
        arrays = [np.round(array) for array in make_random_arguments(parse_hlo(module))]
        assert_close(client.compile(module)(*arrays), evaluate_module(parse_hlo(module), arrays))


def test_an_old_driver_is_rejected_at_startup_with_the_minimum_release(tmp_path):
    message = start_and_expect_failure(tmp_path, driver_version=12080)
    assert "supports CUDA 12.8, which is too old: thunkd needs release 580 or later" in message
