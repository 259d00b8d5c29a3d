"""The fastest correct candidate is selected, and a faulty candidate affects no client's buffers or worker."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.autotuning.modules import create_gemm
from tests.gemm.programs import convolution
from tests.support.run import assert_close, make_random_arguments, parse_hlo
from tests.support.tracing import trace_hlo
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import CublasLtConfig, CudnnConfig
from thunkd_server.executable.target import Target
from thunkd_server.hlo.evaluator import evaluate_module

X = np.arange(4, dtype=np.float32)


def inject_ranking(server, *patterns):
    """The first pattern is the fastest, and everything else is slower than all of them."""
    for index, pattern in enumerate([*patterns, "*"]):
        server.simulator.add_time(pattern, 100 * 10**index)


def compile_and_check_gemm(client):
    module, arrays, expected = create_gemm()
    executable = client.compile(module)
    np.testing.assert_array_equal(executable(*arrays)[0], expected)
    return executable


def count_outcomes(server):
    samples = (sample for sample in server.get_metric_samples() if sample.name == "thunkd_autotune_candidates_total")
    return {sample.labels["outcome"]: sample.value for sample in samples}


def test_the_fastest_library_algorithm_wins(server, client, read_newest_result):
    inject_ranking(server, "cublasLtMatmul/1")
    assert "product" in compile_and_check_gemm(client).stats.thunks
    assert read_newest_result("dot")["config"] == CublasLtConfig(1).to_json()


def test_the_emitter_wins_where_it_is_faster(server, client, read_newest_result):
    inject_ranking(server, "kernel_*")
    assert "product" not in compile_and_check_gemm(client).stats.thunks
    assert read_newest_result("dot")["config"]["type"] == "GemmTilingConfig"


@pytest.mark.parametrize(
    ("injection", "outcome"),
    [
        ("corrupt_result", "mismatch"),
        ("overrun_result", "overrun"),
        ("fault_kernel", "fault"),
        ("hang_kernel", "timeout"),
    ],
)
def test_a_bad_candidate_is_dropped_and_the_next_fastest_wins(server, client, read_newest_result, injection, outcome):
    buffer, worker, before = client.put(X), server.get_worker_pid("cuda:0"), count_outcomes(server)
    getattr(server.simulator, injection)("cublasLtMatmul/1")
    inject_ranking(server, "cublasLtMatmul/1", "cublasLtMatmul/2")
    compile_and_check_gemm(client)

    assert read_newest_result("dot")["config"] == CublasLtConfig(2).to_json()
    assert {name for name, count in count_outcomes(server).items() if count > before[name]} == {"timed", outcome}
    assert "CublasLt(1, True) of dot f32" in server.log_path.read_text().rpartition("dropped the candidate")[2]
    assert (buffer.numpy().tolist(), server.get_worker_pid("cuda:0")) == (X.tolist(), worker)


def test_a_wrong_baseline_is_rejected_by_majority_vote(server, client, read_newest_result):
    module, arrays, expected = create_gemm()
    (baseline_kernel,) = compile_module(parse_hlo(module), Target("sm_90")).code
    server.simulator.corrupt_result(baseline_kernel.name)
    inject_ranking(server, baseline_kernel.name, "cublasLtMatmul/1")
    before = count_outcomes(server)
    np.testing.assert_array_equal(client.compile(module)(*arrays)[0], expected)
    assert read_newest_result("dot")["config"] == CublasLtConfig(1).to_json()
    assert count_outcomes(server)["mismatch"] == before["mismatch"] + 1


def test_the_fastest_cudnn_engine_wins(server, client, read_newest_result):
    server.simulator.add_time("cudnnBackendExecute/fallback", -1000)
    module = convolution((2, 6, 6, 8), (3, 3, 8, 8))
    arrays = make_random_arguments(parse_hlo(module))
    assert_close(client.compile(module)(*arrays), evaluate_module(parse_hlo(module), arrays))
    assert read_newest_result("convolution")["config"] == CudnnConfig(3).to_json()


def test_an_epilogue_is_left_unfused_where_that_is_faster(server, client, read_newest_result):
    arrays = np.ones((24, 40), np.float32), np.ones((40, 16), np.float32)
    module = trace_hlo(lambda x, w: jnp.abs(x @ w), *arrays)
    server.simulator.add_time("kernel_*", -100)  # a negative time makes more kernels the faster
    executable = client.compile(module)
    assert (executable(*arrays)[0] == 40).all()
    assert (executable.stats.launches, read_newest_result("dot")["config"]["fuses_epilogue"]) == (2, False)


@pytest.mark.parametrize(("seconds_per_kernel", "form"), [(100, "cooperative"), (-100, "graph")])
@pytest.mark.parametrize("is_counted", [True, False])
def test_each_form_of_a_loop_can_win(server, client, read_newest_result, seconds_per_kernel, form, is_counted):
    def step(x):
        return jnp.roll(x, 100) + 1

    def repeat(x):
        return (
            lax.fori_loop(0, 6, lambda _, x: step(x), x) if is_counted else lax.while_loop(lambda x: x[0] < 6, step, x)
        )

    x = np.zeros(700 + (form == "graph"), np.int32)
    server.simulator.add_time("kernel_*", seconds_per_kernel)  # a negative time makes more kernels the faster
    np.testing.assert_array_equal(client.compile(jax.jit(repeat).lower(x))(x)[0], x + 6)
    assert read_newest_result("while")["config"]["form"] == form


@pytest.mark.parametrize("options", [{"autotune": False}, {"deterministic": True}], ids=str)
def test_no_choice_is_made_by_timing_when_asked(server, client, options):
    module, arrays, expected = create_gemm()
    inject_ranking(server, "cublasLtMatmul/1")
    assert "product" in client.compile(module).stats.thunks
    before = count_outcomes(server)
    executable = client.compile(module, **options)
    np.testing.assert_array_equal(executable(*arrays)[0], expected)
    assert (executable.stats.cache, "product" in executable.stats.thunks) == ("miss", False)
    assert count_outcomes(server) == before


def test_a_site_is_measured_once_for_all_modules(server, client):
    module, _, _ = create_gemm()
    inject_ranking(server, "cublasLtMatmul/1")
    client.compile(module)
    before = count_outcomes(server)
    other = client.compile(module.replace("ROOT y", "unused = f32[] parameter(2)\n  ROOT y"))
    assert (other.stats.cache, "product" in other.stats.thunks) == ("miss", True)
    assert count_outcomes(server) == before
