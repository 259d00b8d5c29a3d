"""A bundle of format 1, built once and kept. Every release must open it, find its modules and run them."""

import contextlib
import platform

import ml_dtypes
import numpy as np
import pytest

from tests.cache.make_format1 import BUNDLE_PATH, FORMAT1_DIRECTORY, PUBLIC_KEY_PATH
from tests.cache.samples import DEFAULT_OPTIONS
from tests.support.run import get_device, parse_hlo, run_executable
from thunkd_server.cache.bundle_set import BundleSet
from thunkd_server.cache.keys import compute_module_digest
from thunkd_server.executable.serialization import deserialize_executable
from thunkd_server.hlo.fingerprint import compute_fingerprint


@pytest.fixture
def run(device):
    target = get_device(device).target
    if target.name != "sm_90" and (target.is_gpu or platform.machine() != "x86_64"):
        pytest.skip("the bundle is for sm_90 and x86-64")

    def run(name, *arrays):
        module = (FORMAT1_DIRECTORY / f"{name}.hlo").read_bytes()
        entry = bundle_set.find_entry(target, DEFAULT_OPTIONS, name=name)
        assert bundle_set.find_entry(target, DEFAULT_OPTIONS, digest=compute_module_digest(module)) is entry
        assert (
            bundle_set.find_entry(target, DEFAULT_OPTIONS, fingerprint=compute_fingerprint(parse_hlo(module))) is entry
        )
        return run_executable(deserialize_executable(entry.read_serialized()), arrays, device)[0]

    with contextlib.closing(BundleSet([BUNDLE_PATH], [PUBLIC_KEY_PATH], [target])) as bundle_set:
        yield run


def test_gemms_constants_and_donation(run):
    x, w = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32) / 8
    rows, total, narrow, zeros = run("layer", x, w, np.full(4, 10))
    np.testing.assert_allclose(rows, np.tanh(x.astype(np.float64) @ w).sum(axis=1), atol=1e-4)
    assert total.tolist() == [11, 12, 13, 14]
    assert (narrow.dtype, narrow.tolist()) == (ml_dtypes.bfloat16, [1, 2, 3, 4])
    assert zeros.tolist() == [0] * 300


def test_loops_and_branches(run):
    x = np.random.default_rng(0).standard_normal(40, np.float32)
    np.testing.assert_array_equal(run("control", x, 4)[0], 16 * np.sort(x)[::-1])
    np.testing.assert_array_equal(run("control", x, 0)[0], x)
