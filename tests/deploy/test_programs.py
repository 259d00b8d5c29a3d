"""The 22 benchmark programs, prebuilt, on a server that may not compile."""

import importlib
import json
import re

import jax
import numpy as np
import pytest

import thunkd
from tests.cache.samples import write_key_pair
from tests.deploy.daemons import DEPLOY_DIRECTORY, THUNKD_COMMAND, run_program
from tests.service import modules
from tests.service.servers import Server

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(DEPLOY_DIRECTORY.parent / "benchmarks")
    compare, programs = map(importlib.import_module, ("compare", "programs"))

COMPILER_IMPORT_PATTERN = re.compile(r"\| +(thunkd_server\.(?:compiler|lowering|codegen|buffers|fusion|passes))\b")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    (directory / "models").mkdir()
    for name in programs.PROGRAMS:
        (directory / "models" / f"{name}.pb").write_bytes(compare.to_hlo(*programs.build(name, "tiny")))
    (directory / "models" / "affine.hlo").write_text(modules.make_affine())
    write_key_pair(directory)
    flags = ["--target=sm_90", "--target=host", "--output=models.bundle", "--sign=key.pem", "--cache-dir=build"]
    report = json.loads(run_program(*THUNKD_COMMAND, "prebuild", "models", *flags, "--json", cwd=directory).stdout)
    assert report["compiled"] == 2 * (22 + 1)
    return directory


@pytest.fixture(scope="module")
def server(directory):
    flags = ["--bundle", directory / "models.bundle", "--bundle-key", directory / "key.pub", "--no-compile"]
    # Every process of the server then logs each module that it imports.
    with Server(directory, *flags, gpus=1, environment={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        yield server


def assert_never_imported_the_compiler(server):
    log = server.log_path.read_text()
    assert all(f"thunkd_server.runtime.{runtime}.device" in log for runtime in ("host", "cuda"))
    assert not COMPILER_IMPORT_PATTERN.findall(log)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_prebuilt_program_is_correct_on_both_targets(server, directory, name):
    function, inputs = programs.build(name, "tiny")
    rng = np.random.default_rng(0)
    arrays = jax.tree.map(lambda spec: spec.draw(rng), inputs)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = [np.asarray(result) for result in jax.tree.leaves(jax.jit(function)(*arrays))]
    with server.connect() as client:
        by_name = client.prebuilt(name, device="host:0")
        by_module = client.compile(directory / "models" / f"{name}.pb", device="cuda:0")
        for executable in (by_name, by_module):
            compare.verify_results(executable(*jax.tree.leaves(arrays)), expected, tf32=False)
    assert_never_imported_the_compiler(server)


def test_a_module_is_found_by_fingerprint_and_a_miss_suggests_prebuild(server):
    with server.connect() as client:
        renamed = client.compile(modules.make_affine(name="renamed"))
        assert renamed(np.ones(4, np.float32), np.ones(4, np.float32))[0].tolist() == [3] * 4
        with pytest.raises(thunkd.NotFoundError, match=r"--no-compile.*thunkd prebuild --target sm_90"):
            client.compile(modules.make_affine(scale=3))
    assert_never_imported_the_compiler(server)
