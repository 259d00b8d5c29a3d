import dataclasses
import sys

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError

from tests.runtime import copy_handler
from tests.runtime.builder import get_subslice, make_counted_loop, make_dense_matrix, make_kernel
from tests.support.run import upload_array
from thunkd.errors import (
    DeviceLostError,
    ExecutionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)
from thunkd_proto.dtypes import DType
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import CopyThunk, GemmThunk, MemsetThunk
from thunkd_server.runtime.cuda import discovery, transfers
from thunkd_server.runtime.devices import discover_devices, open_device


def test_gpus_come_before_the_host(gpu):
    devices = discover_devices()
    assert (devices[0].name, devices[0].target, devices[-1].name) == ("cuda:0", gpu.target, "host:0")


def test_without_a_driver_there_is_the_host(monkeypatch):
    def raise_not_found(flags):
        raise DynamicLibNotFoundError("libcuda.so.1")

    monkeypatch.setattr(driver, "cuInit", raise_not_found)
    assert [device.name for device in discover_devices()] == ["host:0"]


def test_a_broken_driver_is_reported_and_can_be_disabled(refuse, monkeypatch):
    refuse("cuInit", "SYSTEM_DRIVER_MISMATCH")
    with pytest.raises(DeviceLostError, match=r"SYSTEM_DRIVER_MISMATCH.*CUDA_VISIBLE_DEVICES"):
        discover_devices()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [device.name for device in discover_devices()] == ["host:0"]


@pytest.mark.parametrize(
    ("capability", "shared_kib", "target"),
    [(75, 64, "host"), (80, 163, "sm_80"), (87, 163, "sm_86"), (110, 227, "sm_100"), (121, 99, "sm_120")],
)
def test_the_target_of_each_generation(gpu, monkeypatch, capability, shared_kib, target):
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": capability // 10,
        "COMPUTE_CAPABILITY_MINOR": capability % 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_kib << 10,
    }
    monkeypatch.setattr(discovery, "get_device_attribute", lambda device, name: attributes[name])
    assert discover_devices()[0].target.name == target


@pytest.mark.parametrize("name", ["cuda:99", "cuda", "tpu:0"])
def test_unknown_devices(gpu, name):
    with pytest.raises(NotFoundError, match=name):
        open_device(name)


def test_another_target_is_rejected(gpu, build):
    other = Target("sm_86" if gpu.target.name == "sm_80" else "sm_80")
    with pytest.raises(UnsupportedError, match=f"built for {other.name}"):
        gpu.load(dataclasses.replace(build.finish(), target=other))


def test_transfers_of_every_size(gpu, monkeypatch):
    monkeypatch.setattr(transfers, "BUFFER_BYTES", 1024)
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 256, size, np.uint8) for size in (0, 1, 700, 700, 1024, 1025, 5000, 3)]
    for memory, array in zip([upload_array(gpu, array) for array in arrays], arrays, strict=True):
        offset = array.size // 3
        fetched = np.empty(array.size - offset, np.uint8)
        gpu.read(memory, offset, fetched.data)
        np.testing.assert_array_equal(fetched, array[offset:])


def test_small_writes_do_not_wait(gpu, calls):
    for _ in range(50):
        upload_array(gpu, np.arange(100))
    assert calls.named("Synchronize") == 0


def test_transfers_stay_within_the_array(gpu):
    with pytest.raises(InvalidArgumentError, match="8 bytes at offset 4 do not fit an array of 8"):
        gpu.write(gpu.allocate(8), 4, memoryview(bytes(8)))


def test_out_of_memory_reports_sizes_and_leaks_nothing(gpu, build, load):
    capacity = gpu.get_memory_stats().capacity
    x = build.add_argument([1, 2], donated=True)
    build.add_output(1000), build.add_temp(capacity + 1)
    loaded = load(MemsetThunk(x))
    arguments = loaded.arguments()
    with pytest.raises(OutOfMemoryError, match=f"cannot allocate {capacity + 1:,} bytes.* of its {capacity:,} bytes"):
        loaded.program.launch(arguments)
    assert gpu.get_memory_stats().in_use == 8


def test_idle_memory_and_graphs_are_released_before_out_of_memory(gpu, build, load, calls, refuse):
    x, out = build.add_argument([1, 2]), build.add_output(2)
    loaded = load(CopyThunk(x, out), make_kernel("add", x, out, out))
    loaded.run()
    gpu.free(gpu.allocate(12345))
    refuse("cuMemAllocFromPoolAsync", "OUT_OF_MEMORY", lambda *_: not calls["cuMemPoolTrimTo"])
    assert gpu.allocate(999).size == 999
    assert (calls["cuMemFreeAsync"], calls["cuGraphExecDestroy"]) == (1, 1)
    assert loaded.run()[0].tolist() == [2, 4]


def test_donated_arguments_are_returned_or_freed(gpu, build, load):
    state, donated_argument = build.add_argument([1, 2], returned=True), build.add_argument([10, 20], donated=True)
    build.add_temp(4096)
    loaded = load(make_kernel("add", state, donated_argument, state))
    arguments = loaded.arguments()
    results = loaded.program.launch(arguments)
    assert results == arguments[:1]
    assert loaded.fetch(results)[0].tolist() == [11, 22]
    assert gpu.get_memory_stats().in_use == 8


def test_unloading_releases_everything_but_shared_kernels(gpu, build, load, calls):
    out, ones = build.add_output(2), build.add_constant([1, 1])
    first, second = (load(MemsetThunk(out), make_kernel("add", out, ones, out)) for _ in range(2))
    gpu.free(*first.program.launch([]))
    first.program.unload()
    assert (calls["cuModuleGetFunction"], calls["cuModuleUnload"], calls["cuGraphExecDestroy"]) == (1, 0, 1)
    results = second.program.launch([])
    assert second.fetch(results)[0].tolist() == [1, 1]
    gpu.free(*results)
    second.program.unload()
    assert (calls["cuModuleUnload"], gpu.get_memory_stats().in_use) == (1, 0)


def test_an_incompatible_cubin_falls_back_to_ptx(build, load, refuse):
    refuse("cuModuleLoadData", "NO_BINARY_FOR_GPU", lambda image: image.startswith(b"\x7fELF"))
    x, out = build.add_argument([3, 4]), build.add_output(2)
    assert load(make_kernel("multiply", x, x, out)).run()[0].tolist() == [9, 16]


def test_large_shared_memory(build, load, graph):
    x, middle, out = build.add_argument([3, 4]), build.add_temp(8), build.add_output(2)
    thunks = [make_kernel("through_shared", x, x, middle, shared_bytes=64 << 10), CopyThunk(middle, out)]
    assert load(*thunks, graph=graph).run()[0].tolist() == [3, 4]
    with pytest.raises(UnsupportedError, match="shared memory"):
        load(make_kernel("through_shared", x, x, out, shared_bytes=1 << 20))


def test_a_cooperative_grid_is_sized_to_the_device(build, load, graph):
    x, count, out = build.add_argument(np.zeros(512)), build.add_temp(4), build.add_output()
    loaded = load(
        make_kernel("count_blocks", x, x, count, blocks=10**6, cooperative=True), CopyThunk(count, out), graph=graph
    )
    assert 1 <= loaded.run()[0] == loaded.run()[0] < 1000


def test_a_partially_written_result_exposes_no_stale_memory(gpu, build, load, monkeypatch):
    copy_handler.register_handler(monkeypatch)
    loaded = load(copy_handler.make_copy_call(build.add_argument([7]), build.add_output(4)))
    secret = upload_array(gpu, np.full(4, 12345, np.int32))
    gpu.free(secret)
    results = loaded.program.launch(loaded.arguments())
    assert results == [secret]
    assert loaded.fetch(results)[0].tolist() == [7, 0, 0, 0]


def test_a_failed_custom_call_leaves_the_device_usable(gpu, build, load, monkeypatch, graph):
    copy_handler.register_handler(monkeypatch, "fails")
    x, out = build.add_argument([7]), build.add_output(1)
    loaded = load(MemsetThunk(out), copy_handler.make_copy_call(x, out), graph=graph)
    with pytest.raises(ExecutionError, match="the routine failed"):
        loaded.run()
    assert gpu.get_memory_stats().in_use == 4
    assert load(CopyThunk(x, out)).run()[0] == 7


def test_an_unknown_call_target_is_rejected_at_load(build, load):
    with pytest.raises(UnsupportedError, match="no routine 'copy'"):
        load(copy_handler.make_copy_call(build.add_argument([7]), build.add_output(1)))


def test_a_missing_library_names_the_extra(build, load, monkeypatch):
    monkeypatch.setitem(sys.modules, "thunkd_server.runtime.cuda.cublaslt", None)
    matrix = make_dense_matrix(build.add_output(2, 2), DType.F32, 2, 2)
    with pytest.raises(UnsupportedError, match=r"thunkd\[cuda\]"):
        load(GemmThunk(matrix, matrix, matrix, 1, 2, 2, 2, build.add_temp(0)))


def test_a_profile_times_each_thunk(build, load):
    out, ones = build.add_output(2), build.add_constant([1, 1])
    loaded = load(
        MemsetThunk(out),
        make_counted_loop(300, make_kernel("add", out, ones, out)),
        MemsetThunk(get_subslice(out, 4, 4)),
    )
    results, times = loaded.program.profile([])
    assert loaded.fetch(results)[0].tolist() == [300, 0]
    assert [(time.thunk.kind, time.calls) for time in times] == [("memset", 1), ("kernel", 300), ("memset", 1)]
    assert all(time.seconds >= 0 for time in times)
