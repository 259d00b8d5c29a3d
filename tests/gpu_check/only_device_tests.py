"""A pytest plugin that keeps the tests which run on a GPU and need nothing that only the simulator offers."""

import math
import os
import sys

import pytest

from thunkd_server.runtime.cuda.api import STICKY_ERRORS


def can_run_on_real_gpu(item):
    fixtures = set(getattr(item, "fixturenames", ()))
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    uses_gpu = not fixtures.isdisjoint({"gpu", "gpu_server"}) or parameters.get("device") == "sim"
    return uses_gpu and "simulator" not in fixtures


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="keep at most this many of the tests, evenly spread")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    selected = list(filter(can_run_on_real_gpu, items))
    if selected and config.option.sample:
        selected = selected[:: math.ceil(len(selected) / config.option.sample)]
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    items[:] = selected


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """A fault would fail every later test of its process. xdist replaces a worker that exits."""
    driver = sys.modules.get("cuda.bindings.driver")
    if driver and "PYTEST_XDIST_WORKER" in os.environ and driver.cuCtxSynchronize()[0] in STICKY_ERRORS:
        os._exit(1)
