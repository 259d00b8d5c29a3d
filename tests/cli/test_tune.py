import json

import numpy as np
import pytest

import thunkd as client_package
from tests.service.servers import Server
from tests.sim import Remote
from thunkd_server.autotuning.profiler_client import get_profiler
from thunkd_server.cache.bundle import Bundle

SCALE = "ENTRY e { x = f32[512,512] parameter(0)  ROOT y = f32[512,512] multiply(x, x) }"
GEMM = """ENTRY e {
  x = f32[24,32] parameter(0)
  ROOT y = f32[24,24] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}"""


@pytest.fixture
def remote_simulator(simulator, tmp_path, monkeypatch):
    """Controls the simulated GPU of the subprocesses that the command starts."""
    remote = Remote(tmp_path / "simulator")
    for name, value in remote.environment().items():
        monkeypatch.setenv(name, value)
    get_profiler("cuda:0").stop_process()
    yield remote
    get_profiler("cuda:0").stop_process()


def test_tuning_on_the_host_leaves_a_tuned_executable_in_the_cache(thunkd, write, tmp_path):
    write("scale.hlo", SCALE)
    np.save(tmp_path / "x.npy", np.ones((512, 512), np.float32))
    flags = "--device", "host:0", "--cache-dir", "cache", "--runs", 2, "--json"
    report = thunkd("tune", "scale.hlo", "x.npy", *flags).json
    (kernel,) = report["kernels"]
    assert 0 < kernel["seconds"] <= kernel["untuned_seconds"]
    assert min(report["module"].values()) > 0
    (results,) = json.loads((tmp_path / report["file"]).read_text())["devices"].values()
    assert [result["config"] for result in results.values()] == [kernel["config"]]
    with client_package.embedded(cache_dir=tmp_path / "cache", device="host:0") as client:
        executable = client.compile(SCALE)
        assert executable.stats.cache == "disk"
        assert (executable(np.full((512, 512), 3, np.float32))[0] == 9).all()


def test_what_a_gpu_measured_reaches_builds_reports_and_servers(thunkd, write, tmp_path, remote_simulator):
    def get_prebuilt_ranks(cache, *flags):
        thunkd("prebuild", "gemm.hlo", "-t", "sm_90", "-o", "gemm.bundle", "--cache-dir", cache, "-j", 1, *flags)
        (entry,) = Bundle(tmp_path / "gemm.bundle", []).entries
        return [thunk.algorithm_rank for thunk in entry.load_executable().thunks.walk() if thunk.kind == "product"]

    write("gemm.hlo", GEMM)
    (tmp_path / "store").mkdir()
    remote = "--remote-cache", (tmp_path / "store").as_uri(), "--remote-cache-secret-file", write("secret", "s" * 32)
    assert get_prebuilt_ranks("elsewhere", *remote) == []

    remote_simulator.add_time("cublasLtMatmul/1", 100)
    remote_simulator.add_time("*", 1000)
    assert "CublasLtConfig algorithm_rank=1" in thunkd("tune", "gemm.hlo", "--cache-dir", "cache", *remote).out
    assert get_prebuilt_ranks("elsewhere", *remote) == [1]
    assert get_prebuilt_ranks("elsewhere", "--no-autotune") == []
    assert get_prebuilt_ranks("elsewhere", "--gpu-model", "H100") == [1]
    assert get_prebuilt_ranks("elsewhere", "--deterministic") == []

    (row,) = thunkd("inspect", "gemm.hlo", "-t", "sm_90", "--roofline", "--cache-dir", "cache", "--json").json[
        "roofline"
    ]
    assert row["measured_seconds"] == pytest.approx(100, abs=5)

    write("scale.hlo", SCALE)
    assert thunkd("compile", "scale.hlo", "--cache-dir", "cache", "--json").json["cache"] == "miss"
    with Server(tmp_path, gpus=1) as server, server.connect() as client:
        gemm = client.compile(GEMM)
        assert (gemm.stats.cache, "product" in gemm.stats.thunks) == ("disk", True)
        assert client.compile(SCALE).stats.cache == "disk"
