"""What only the simulator can show: faults, other drivers, small memories, and counts of what ran."""

import numpy as np
import pytest

from tests import sim
from tests.runtime import copy_handler
from tests.runtime.builder import ExecutableBuilder, make_counted_loop, make_kernel
from tests.runtime.conftest import ExecutableHarness
from tests.runtime.test_command_buffers import make_nested_control_flow
from tests.runtime.test_dynamic_slices import make_gather_by_counter, make_sliced_gemm
from tests.support.run import get_device
from thunkd.errors import CancelledError, DeviceLostError, ExecutionError, OutOfMemoryError
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.thunks import CopyThunk, MemsetThunk
from thunkd_server.runtime.devices import open_device


def make_doubling_thunks(build):
    x, out = build.add_argument([4]), build.add_output(1)
    return CopyThunk(x, out), make_kernel("add", out, out, out)


@pytest.fixture
def open_with(simulator):
    """Opens a GPU with other settings."""
    get_device("sim")  # the bindings resolve driver symbols once, so initialize them with the default driver version
    original_settings, opened = simulator.settings, []

    def open_gpu(name="cuda:0", **settings):
        simulator.configure(sim.Settings(**settings))
        opened.append(open_device(name))
        return opened[-1]

    yield open_gpu
    for device in opened:
        device.close()
    simulator.configure(original_settings)


def test_two_gpus_in_one_process(open_with):
    build = ExecutableBuilder()
    executable = build.finish(*make_doubling_thunks(build))
    programs = [
        ExecutableHarness(open_with(name, devices=2), executable, build.arrays) for name in ("cuda:0", "cuda:1")
    ]
    assert [loaded.run([np.int32([n])])[0].item() for n, loaded in enumerate(programs * 2)] == [0, 2, 4, 6]


def test_freed_memory_is_reused_for_other_sizes(open_with):
    gpu = open_with("cuda:1", devices=2, memory_bytes=64 << 20)  # earlier tests keep a pool on cuda:0
    gpu.free(gpu.allocate(15 << 20))
    allocation = gpu.allocate(56 << 20)
    with pytest.raises(OutOfMemoryError, match=r"cannot allocate 16,777,216 bytes.*thunkd holds 58,720,256"):
        gpu.allocate(16 << 20)
    gpu.free(allocation)
    assert gpu.allocate(60 << 20).size == 60 << 20


@pytest.mark.parametrize("entry_point", ["cuGraphInstantiate*", "cuModuleLoadData"])
def test_out_of_memory_inside_the_driver_is_retried(simulator, build, load, entry_point):
    simulator.fail_call(entry_point, 2)
    simulator.reset_counters()
    assert load(*make_doubling_thunks(build)).run()[0] == 8
    assert simulator.counters.graph_launches == 1


@pytest.mark.parametrize("code", [700, 710, 719])
def test_a_fault_loses_the_device(simulator, gpu, build, load, graph, code):
    loaded = load(*make_doubling_thunks(build), graph=graph)
    simulator.fault_kernel("add", code)
    for action in (loaded.run, gpu.synchronize, lambda: gpu.allocate(777), loaded.program.unload):
        with pytest.raises(DeviceLostError, match="the GPU faulted"):
            action()
    gpu.close()


def test_an_out_of_bounds_store_loses_the_device(simulator, build, load):
    x = build.add_argument([1])
    with pytest.raises(DeviceLostError, match="ILLEGAL_ADDRESS"):
        load(make_kernel("wild_store", x, x, build.add_output(1))).run()


def test_a_rejected_launch_leaves_the_device_usable(simulator, build, load):
    loaded = load(*make_doubling_thunks(build), graph=False)
    simulator.fail_call("cuLaunchKernel", 701)
    with pytest.raises(ExecutionError, match="LAUNCH_OUT_OF_RESOURCES"):
        loaded.run()
    assert loaded.run()[0] == 8


def test_closing_leaks_nothing(simulator, open_with):
    def count_live_resources():
        return simulator.allocated_bytes, *map(simulator.live_objects, ("Graph", "Stream", "Event", "LoadedModule"))

    open_with()
    before = count_live_resources()
    gpu, build = open_with(), ExecutableBuilder()
    loaded = ExecutableHarness(
        gpu, build.finish(*make_nested_control_flow(build), make_sliced_gemm(build, 4)[0]), build.arrays
    )
    loaded.run()
    gpu.close()
    assert count_live_resources() == before


@pytest.mark.parametrize("trips", [3, 300])
def test_stats_predict_what_runs(simulator, build, load, monkeypatch, trips):
    copy_handler.register_handler(monkeypatch)
    x, out = build.add_argument([1]), build.add_output(1)
    counting = make_counted_loop(trips, make_kernel("add", out, x, out), CopyThunk(out, build.add_temp(4)))
    slices = (make_counted_loop(2, make_sliced_gemm(build, size)[0]) for size in (3, 4))
    loaded = load(MemsetThunk(out), counting, *slices, copy_handler.make_copy_call(x, out))
    simulator.reset_counters()
    loaded.run()
    assert simulator.counters.launches == compute_stats(loaded.executable).launches
    assert (simulator.counters.graph_launches, simulator.counters.direct_launches) == (1, 0)


def test_a_fully_unrolled_long_loop_can_be_cancelled(simulator, gpu, build, load, monkeypatch):
    copy_handler.register_handler(monkeypatch)
    loaded = load(*make_gather_by_counter(build, listed=True))
    simulator.reset_counters()
    loaded.run()
    assert (simulator.counters.launches, simulator.counters.graph_launches) == (
        compute_stats(loaded.executable).launches,
        1,
    )
    simulator.reset_counters()
    gpu.cancel()
    with pytest.raises(CancelledError):
        loaded.run()
    assert simulator.counters.kernel_names.keys() == {"count_rounds"}
