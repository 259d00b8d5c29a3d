import jax
import numpy as np
import pytest

from tests.regressions.cases import CASES
from tests.support.run import parse_hlo, run_module
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target


def lower_case_to_hlo(case):
    lowered = jax.jit(case.function, keep_unused=True).trace(*case.inputs).lower(lowering_platforms=("cuda",))
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


@pytest.mark.parametrize("name", CASES)
def test_results_match_expected(device, name):
    case = CASES[name]
    for actual, expected in zip(run_module(lower_case_to_hlo(case), case.inputs, device), case.expected, strict=True):
        np.testing.assert_array_equal(np.asarray(actual, np.float64), np.asarray(expected, np.float64), strict=True)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.budget])
def test_stats_are_within_budget(name):
    actual_stats = compute_stats(compile_module(parse_hlo(lower_case_to_hlo(CASES[name])), Target("sm_90")))
    for field_name, limit in CASES[name].budget.items():
        assert getattr(actual_stats, field_name) <= limit, field_name
