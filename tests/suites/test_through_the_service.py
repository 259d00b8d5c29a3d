"""The 22 programs, the 8 models and the 27 operators on the simulated GPU, with autotuning on."""

import jax
import numpy as np
import pytest

from benchmarks import suites
from benchmarks.gpu_compare import get_relative_error
from tests.service.servers import Server

DROPPED_OUTCOMES = ("mismatch", "overrun", "fault", "timeout")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """At these sizes nothing reaches the default threshold, and the simulator's timings make the choices arbitrary."""
    flags = "--autotune-threshold", "0", "--autotune-budget", "1.5", "--cancel-grace", "60"
    with Server(tmp_path_factory.mktemp("suites"), *flags, gpus=1) as server:
        yield server


@pytest.mark.parametrize("name", suites.SUITE_OF_PROGRAM)
def test_results_match_xla(server, name):
    function, inputs = suites.build_program(name, "tiny")
    generator = np.random.default_rng(0)
    arrays = jax.tree.map(lambda spec: spec.draw(generator), inputs)
    leaves = jax.tree.leaves(arrays)
    with server.connect() as client:
        results = client.compile(suites.lower_to_hlo(suites.trace_program(function, inputs)))(*leaves)
    has_narrow_inputs = any(array.dtype.name == "bfloat16" for array in leaves)  # an f32 loss inherits their error
    for actual, expected in zip(results, map(np.asarray, jax.tree.leaves(jax.jit(function)(*arrays))), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        float_tolerance = 5e-2 if expected.dtype.itemsize < 4 else 3e-3 if has_narrow_inputs else 1e-4
        assert get_relative_error(actual, expected) <= (0 if expected.dtype.kind in "biu" else float_tolerance)
    dropped = [line for line in server.log_path.read_text().splitlines() if "dropped the candidate" in line]
    server.log_path.write_text("")  # so that one program's failure is not also the next one's
    assert not dropped


def test_candidates_were_timed(server):
    with server.connect() as client:
        client.compile(suites.lower_to_hlo(suites.trace_program(*suites.build_program("matmul_bf16", "tiny"))))
    assert server.get_metric("autotune_candidates_total", outcome="timed") > 0
    assert not any(server.get_metric("autotune_candidates_total", outcome=outcome) for outcome in DROPPED_OUTCOMES)
