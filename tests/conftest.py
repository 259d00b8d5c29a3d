import os
import sys

import pytest

from tests import sim


@pytest.fixture(params=["host", "sim"])
def device(request):
    """A device's name for tests.support.run. With THUNKD_TEST_REAL_GPU=1, "sim" is the machine's own GPU."""
    if request.param == "host" and os.environ.get("THUNKD_TEST_REAL_GPU") == "1":
        pytest.skip("only the GPU is under test")
    return request.param


@pytest.fixture(autouse=True)
def _clear_simulated_fault():
    """Clears a simulated CUDA fault, which is sticky and would fail every later test."""
    yield
    if module := sys.modules.get("tests.sim.simulator"):
        module.simulator.recover()


@pytest.fixture
def simulator():
    """For tests that read the simulated GPU's counters or inject faults; they cannot run on hardware."""
    simulator = sim.install()
    yield simulator
    simulator.recover()
