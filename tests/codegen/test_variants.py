import numpy as np
import pytest

from tests.codegen.variants import CASES
from tests.support.run import assert_executable_matches, assert_matches_evaluator, get_thunks, parse_hlo
from tests.support.selectors import compile_each_candidate
from tests.support.tracing import trace_hlo
from thunkd_server.hlo.evaluator import evaluate_module


@pytest.mark.parametrize(("variant", "number"), [(name, n) for name, cases in CASES.items() for n in range(len(cases))])
def test_each_variant_agrees_with_the_evaluator(variant, number, device):
    function, *arrays = CASES[variant][number]()
    executable = assert_matches_evaluator(trace_hlo(function, *arrays), arrays, device)
    if device != "host":
        assert variant in {thunk.label.split(":")[0] for thunk in get_thunks(executable, "kernel")}


ARRAYS_BY_VARIANT = {
    "loop": (lambda x: x * 2 + 1, (96, 128)),
    "transpose": (lambda x: x.T + 1, (300, 280)),
    "row": (lambda x: x - x.max(1, keepdims=True), (12, 1024)),
    "column": (lambda x: x.sum(1), (40, 200, 256)),
}


@pytest.mark.parametrize("variant", ARRAYS_BY_VARIANT)
def test_each_candidate_is_another_kernel_and_agrees_with_the_evaluator(variant, device):
    function, shape = ARRAYS_BY_VARIANT[variant]
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    hlo = trace_hlo(function, array)
    executables = compile_each_candidate(hlo, device)
    assert len(executables) >= (2 if variant == "transpose" else 3)
    for executable in executables:
        assert_executable_matches(executable, [array], evaluate_module(parse_hlo(hlo), [array]), device)
