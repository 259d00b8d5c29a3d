"""The driver's rules for contexts, memory, streams, modules and launches."""

import ctypes
import mmap
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import sim
from tests.sim.harness import (
    PTX_HEADER,
    Buffer,
    CudaError,
    assert_cuda_error,
    build_kernel,
    cuda,
    driver,
    launch_kernel,
    load_kernel,
    run_kernel,
    simulator,
    upload_array,
)
from tests.sim.memory import view_host_bytes

INCREMENT = "ld.global.b32 %r1, [%pa]; add.s32 %r1, %r1, 1; st.global.b32 [%pb], %r1;"
MAX_DYNAMIC_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def allocate_pinned(count):
    return view_host_bytes(int(cuda.MemHostAlloc(4 * count, driver.CU_MEMHOSTALLOC_DEVICEMAP)), 4 * count).view(
        np.int32
    )


def test_a_thread_needs_a_current_context():
    codes = []
    thread = threading.Thread(target=lambda: codes.append(driver.cuMemAlloc(16)[0]))
    thread.start()
    thread.join()
    assert codes == [201]


def test_allocation_limits():
    with assert_cuda_error(1):
        cuda.MemAlloc(0)
    with assert_cuda_error(2):
        cuda.MemAlloc(81 << 30)
    address = cuda.MemAlloc(40 << 30)  # OUT_OF_MEMORY is not sticky, and the simulator allocates lazily.
    cuda.MemFree(address)
    with assert_cuda_error(1):
        cuda.MemFree(address)


def test_new_memory_is_uninitialized():
    with pytest.raises(CudaError, match="unwritten memory reaches the host"):
        Buffer(4, np.int32).get()


def test_a_copy_must_fit_its_allocation():
    values = np.zeros(5, np.int32)
    with assert_cuda_error(1):
        cuda.MemcpyHtoD(Buffer(4, np.int32).address, values.ctypes.data, 20)


def test_results_are_visible_only_after_synchronization(stream):
    host, buffer = allocate_pinned(4), Buffer(4, np.int32)
    host[:] = 0
    cuda.MemsetD32Async(buffer.address, 7, 4, stream)
    cuda.MemcpyDtoHAsync(host.ctypes.data, buffer.address, 16, stream)
    assert not host.any()
    assert driver.cuStreamQuery(stream)[0] == 600
    cuda.StreamSynchronize(stream)
    assert_array_equal(host, 7)


def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once(stream):
    for host, expected in ((allocate_pinned(4), 2), (np.zeros(4, np.int32), 1)):
        buffer = Buffer(4, np.int32)
        host[:] = 1
        cuda.MemcpyHtoDAsync(buffer.address, host.ctypes.data, 16, stream)
        host[:] = 2
        cuda.StreamSynchronize(stream)
        assert_array_equal(buffer.get(), expected)


@pytest.mark.parametrize("waits", [True, False])
def test_streams_are_ordered_only_by_events(stream, waits):
    a, b, other, event = (
        upload_array(np.zeros(4, np.int32)),
        Buffer(4, np.int32),
        cuda.StreamCreate(1),
        cuda.EventCreate(0),
    )
    cuda.CtxSynchronize()
    cuda.MemsetD32Async(a.address, 7, 4, other)
    cuda.EventRecord(event, other)
    if waits:
        cuda.StreamWaitEvent(stream, event, 0)
    launch_kernel(build_kernel(INCREMENT), 1, 4, a, b, stream=stream)
    cuda.StreamSynchronize(stream)
    assert_array_equal(b.get(), 8 if waits else 1)


def test_access_after_a_stream_ordered_free_faults(stream):
    address = np.uint64(int(cuda.MemAllocAsync(16, stream)))
    fill = build_kernel("st.global.b32 [%pa], 0;", "a")
    launch_kernel(fill, 1, 4, address, stream=stream)
    cuda.MemFreeAsync(int(address), stream)
    cuda.StreamSynchronize(stream)
    with assert_cuda_error(700):
        run_kernel(fill, 1, 4, address, stream=stream)


def test_synchronization_trims_a_pool_to_its_release_threshold(stream):
    attribute = driver.CUmemPool_attribute
    pool = cuda.DeviceGetDefaultMemPool(0)
    reserved = []
    for threshold in (2**63, 0):
        cuda.MemPoolSetAttribute(pool, attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, driver.cuuint64_t(threshold))
        cuda.MemFreeAsync(cuda.MemAllocAsync(1 << 20, stream), stream)
        cuda.StreamSynchronize(stream)
        reserved.append(int(cuda.MemPoolGetAttribute(pool, attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)))
    assert reserved[0] - reserved[1] == 1 << 20


def test_registering_host_memory():
    pages = mmap.mmap(-1, 8192)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    with assert_cuda_error(1):
        cuda.MemHostRegister(address, 0, 0)
    cuda.MemHostRegister(address, 8192, 0)
    with assert_cuda_error(712):
        cuda.MemHostRegister(address + 4096, 16, 0)
    run_kernel(
        build_kernel("st.global.b32 [%pa], %t;", "a"), 1, 3, np.uint64(int(cuda.MemHostGetDevicePointer(address, 0)))
    )
    assert_array_equal(np.frombuffer(pages, np.int32, 3), [0, 1, 2])
    cuda.MemHostUnregister(address)
    with assert_cuda_error(713):
        cuda.MemHostUnregister(address)


def test_a_kernel_sees_a_flag_that_another_thread_sets():
    flag = allocate_pinned(2)
    flag[:] = 0

    def cancel():
        while flag[1] < 3000:  # Above _MAX_IDLE_POLLS, the limit for polling device memory.
            time.sleep(0.001)
        flag[0] = 1

    body = """mov.b32 %r2, 0; again: add.s32 %r2, %r2, 1; st.volatile.global.b32 [%a+4], %r2;
        ld.relaxed.sys.global.b32 %r1, [%a]; setp.eq.s32 %p1, %r1, 0; @%p1 bra again;"""
    threading.Thread(target=cancel, daemon=True).start()
    run_kernel(build_kernel(body, "a"), 1, 1, np.uint64(flag.ctypes.data))
    assert flag[1] >= 3000


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (b"\x7fELF", 209),
        (b"words", 200),
        (PTX_HEADER.replace("8.8", "9.1").encode(), 222),
        (PTX_HEADER.replace("sm_90", "sm_100").encode(), 209),
        (PTX_HEADER.encode() + b".entry k() {", 218),
    ],
)
def test_modules_that_do_not_load(image, code):
    with assert_cuda_error(code):
        cuda.ModuleLoadData(image + b"\0")


@pytest.mark.parametrize(
    "entry",
    [".entry k(.param .align 8 .b8 p[32768]) { ret; }", ".entry k() { .shared .b8 s[49153]; st.shared.b8 [s], 0; }"],
)
def test_limits_of_a_kernel(entry):
    with assert_cuda_error(218):
        load_kernel(PTX_HEADER + entry, "k")


@pytest.mark.parametrize(
    ("grid", "block"), [(0, 1), (1, 0), (1, 1025), (1, (32, 33)), (1, (1, 1, 65)), ((1, 65536), 1)]
)
def test_bad_launch_sizes(grid, block):
    with assert_cuda_error(1):
        launch_kernel(build_kernel("", ""), grid, block)


def test_more_shared_memory_needs_opting_in():
    function = build_kernel("st.shared.b32 [all+99996], 0;", "", ".extern .shared .align 4 .b8 all[];")
    with assert_cuda_error(1):
        launch_kernel(function, 1, 1, shared=100_000)
    with assert_cuda_error(1):
        cuda.FuncSetAttribute(function, MAX_DYNAMIC_SHARED, (227 << 10) + 1)
    cuda.FuncSetAttribute(function, MAX_DYNAMIC_SHARED, 100_000)
    run_kernel(function, 1, 1, shared=100_000)
    with assert_cuda_error(700):
        run_kernel(function, 1, 1, shared=99_996)


def test_a_cooperative_grid_must_be_resident():
    function = build_kernel("", "")
    max_blocks = 132 * cuda.OccupancyMaxActiveBlocksPerMultiprocessor(function, 256, 0)
    with assert_cuda_error(720):
        launch_kernel(function, max_blocks + 1, 256, cooperative=True)
    run_kernel(function, max_blocks, 256, cooperative=True)
    assert simulator.counters.kernels == 1


def test_injected_errors_and_faults():
    simulator.fail_call("cuMemAlloc*", 2, after=1)
    cuda.MemAlloc(16)
    with assert_cuda_error(2):
        cuda.MemAlloc(16)
    cuda.MemAlloc(16)
    simulator.fault_kernel("te*", 714)
    launch_kernel(build_kernel("", ""), 1, 1)
    for _ in range(2):
        with assert_cuda_error(714):
            cuda.CtxSynchronize()


def test_an_injected_hang_keeps_the_stream_busy(stream):
    simulator.hang_kernel(seconds=0.2)
    launch_kernel(build_kernel("", ""), 1, 1, stream=stream)
    start_time = time.monotonic()
    while driver.cuStreamQuery(stream)[0] == 600:
        pass
    assert time.monotonic() - start_time >= 0.2
    assert simulator.counters.kernels == 1


def test_a_kernel_cannot_reach_another_device():
    with simulator.configured(devices=2):
        cuda.CtxPushCurrent(cuda.DevicePrimaryCtxRetain(1))
        other_device_buffer = Buffer(4, np.int32)
        cuda.CtxPopCurrent()
        cuda.DevicePrimaryCtxRelease(1)
    with assert_cuda_error(700):
        run_kernel(build_kernel("st.global.b32 [%pa], 0;", "a"), 1, 4, other_device_buffer)


CHILD_SCRIPT = """
import os
from cuda.bindings import driver
assert driver.cuDeviceGetCount()[0] == 3
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
print(driver.cuDeviceGetCount()[1], int(driver.cuMemAlloc(16)[0]), flush=True)
driver.cuCtxSynchronize()
if os.fork() == 0:
    print(int(driver.cuMemAlloc(16)[0]), flush=True)
    os._exit(0)
os.wait()
try:
    driver.cuGraphConditionalHandleCreate(0, 0, 0, 0)
except RuntimeError:
    print("missing")
"""


def test_the_run_script_reaches_grandchildren(tmp_path):
    script = Path(sim.__file__).with_name("run")
    command = [
        script,
        "--devices",
        "3",
        "--driver-version",
        "12020",
        "sh",
        "-c",
        '"$0" -c "$1"',
        sys.executable,
        CHILD_SCRIPT,
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    assert output.split() == ["3", "0", "3", "missing"]


def test_a_process_that_never_touches_cuda_imports_nothing():
    code = "import sys; assert not {'numpy', 'tests', 'cuda'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | sim.make_environment(), check=True)


def test_another_process_is_controlled_through_a_directory(tmp_path):
    remote = sim.Remote(tmp_path)
    remote.fail_call("cuMemAlloc", 2)
    output = subprocess.run(
        [sys.executable, "-c", CHILD_SCRIPT], env=remote.environment(), capture_output=True, text=True
    )
    assert output.stdout.split()[:2] == ["1", "2"]
    assert remote.count_pending_injections() == 0
    assert (remote.counters().host_waits, remote.counters().calls["cuMemAlloc"]) == (1, 1)
