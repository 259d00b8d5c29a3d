"""A GPU that is shared through the Multi-Process Service."""

import pytest

from tests.runtime.builder import ExecutableBuilder, make_counted_loop, make_kernel
from tests.runtime.conftest import ExecutableHarness
from tests.runtime.test_simulated import make_doubling_thunks, open_with  # noqa: F401
from thunkd.errors import DeviceLostError
from thunkd_server.executable.thunks import MemsetThunk
from thunkd_server.runtime.cuda import context as gpu_module

TRIP_COUNT = 300  # too many to unroll


def run_cooperative_loop(device):
    build = ExecutableBuilder()
    x, out = build.add_argument([2]), build.add_output(1)
    loop = make_counted_loop(
        TRIP_COUNT, make_kernel("add", x, x, build.add_temp(4), cooperative=True), make_kernel("add", out, x, out)
    )
    return ExecutableHarness(device, build.finish(MemsetThunk(out), loop), build.arrays).run()[0].item()


@pytest.mark.parametrize("mps_enabled", [False, True])
def test_the_host_steers_a_loop_with_a_cooperative_kernel_only_under_mps(simulator, open_with, caplog, mps_enabled):  # noqa: F811
    device = open_with(mps_enabled=mps_enabled)
    simulator.reset_counters()
    assert run_cooperative_loop(device) == 2 * TRIP_COUNT
    assert bool(simulator.counters.calls["cuGraphConditionalHandleCreate"]) != mps_enabled
    assert simulator.counters.graph_launches
    assert not caplog.records


def test_the_simulator_rejects_a_cooperative_kernel_in_a_body_under_mps(simulator, open_with, caplog, monkeypatch):  # noqa: F811
    monkeypatch.setattr(gpu_module, "_is_mps_enabled", lambda device: False)
    assert run_cooperative_loop(open_with(mps_enabled=True)) == 2 * TRIP_COUNT
    assert "the driver rejected its graph" in caplog.text
    assert any("under MPS" in reason for reason in simulator.reasons.values())


def test_a_terminated_mps_client_loses_the_device(simulator, gpu, build, load):
    loaded = load(*make_doubling_thunks(build))
    simulator.fail_call("cuGraphLaunch", 810)
    for action in (loaded.run, gpu.synchronize):
        with pytest.raises(DeviceLostError, match="MPS_CLIENT_TERMINATED"):
            action()
