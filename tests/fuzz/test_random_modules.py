"""The short run. `make fuzz` is the long one."""

import pkgutil

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies

from tests.fuzz.compare import assert_identical
from tests.fuzz.generator import generate_case
from tests.fuzz.seeds import Trial
from tests.fuzz.shrink import shrink_case
from tests.fuzz.thresholds import OVERRIDES

EXAMPLE_COUNTS = {"host": 300, "sim": 80}


def test_random_modules_agree_with_the_evaluator(device):
    # Adjacent seeds give unrelated modules, so shrink the module rather than the seed.
    @settings(
        max_examples=EXAMPLE_COUNTS[device], derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(strategies.integers(0, 2**32))
    def check_seed(seed):
        trial = Trial(seed, device)
        assert not trial.run_and_get_error(), trial.format_failure_report()

    check_seed()


@pytest.mark.parametrize("name", [name for change in OVERRIDES for name in change])
def test_each_overridden_threshold_exists(name):
    assert pkgutil.resolve_name(f"thunkd_server.compiler.{name}") is not None


def test_a_seed_gives_one_module():
    assert generate_case(7, 400).hlo == generate_case(7, 400).hlo != generate_case(8, 400).hlo


def test_shrinking_keeps_only_what_the_failure_needs():
    def has_transpose(case):
        return " transpose(" in case.hlo.partition("ENTRY")[2]

    cases = (generate_case(seed, 400) for seed in range(100))
    shrunk_case = shrink_case(
        next(case for case in cases if has_transpose(case) and case.hlo.count("=") > 40), has_transpose
    )
    assert [
        line.split(" = ")[1].split()[1].partition("(")[0] for line in shrunk_case.hlo.splitlines() if " = " in line
    ] == [
        "parameter",
        "transpose",
        "tuple",
    ]


@pytest.mark.parametrize(("actual", "expected"), [(0.0, -0.0), (np.nan, np.inf), (1e-45, 0.0), (1 + 2**-23, 1.0)])
def test_the_comparison_is_bitwise(actual, expected):
    with pytest.raises(AssertionError):
        assert_identical(np.float32([actual]), np.float32([expected]), "result")
