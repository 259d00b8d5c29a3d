"""Each kernel check fails on a kernel that violates it, and passes on the most similar valid kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.sim.harness import Buffer, CudaError, build_kernel, cuda, run_kernel, simulator, upload_array

SHARED_DECLARATIONS = ".shared .align 16 .b8 tile[256]; .shared .align 4 .b8 next[256];"
# %r8 is this thread's word of `tile`; %r9 is that of thread t ^ 1, in its warp; %r10 that of t ^ 32, in another.
ADDRESS_SETUP = """
    mov.u32 %r7, tile; mad.lo.u32 %r8, %t, 4, %r7;
    xor.b32 %r9, %t, 1; mad.lo.u32 %r9, %r9, 4, %r7; xor.b32 %r10, %t, 32; mad.lo.u32 %r10, %r10, 4, %r7;"""
STORE_SHARED, STORE_RESULT = "st.shared.b32 [%r8], %t;", "st.global.b32 [%pb], %r1;"
LOAD_SHARED = "ld.shared.b32 %r1, [%r8];"


def run_body(body, block_count=1):
    values = np.arange(64 * block_count, dtype=np.int32)
    a, b = upload_array(values), upload_array(values)
    run_kernel(build_kernel(ADDRESS_SETUP + body, declarations=SHARED_DECLARATIONS), block_count, 64, a, b)
    return b.get()


INVALID_KERNELS = {
    "unknown opcode": ("frobnicate.b32 %r1, %r2;", 218, "unknown instruction frobnicate.b32"),
    "unknown modifier": ("add.rn.fancy.f32 %r1, %r2, %r2;", 218, "unknown instruction"),
    "undeclared register": ("mov.b32 %nope, 1;", 218, "unknown register"),
    "read past the end": ("ld.global.b32 %r1, [%pa+4];", 700, "out of bounds.*thread 63"),
    "write before the start": ("st.global.b32 [%pb+-4], %t;", 700, "out of bounds.*thread 0"),
    "one shared array into the next": ("st.shared.b32 [next], 0; st.shared.b32 [%r8+4], %t;", 700, "out of bounds"),
    "local overrun": (".local .align 4 .b8 own[8]; st.local.b32 [own+8], %t;", 700, "local memory"),
    "misaligned word": ("ld.global.b32 %r1, [%a+2];", 716, "misaligned"),
    "misaligned vector": ("ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%a+8];", 716, "misaligned"),
    "nc after a write": ("st.global.b32 [%pa], %t; ld.global.nc.b32 %r1, [%pa];", 719, "ld.global.nc"),
    "write after nc": ("ld.global.nc.b32 %r1, [%pa]; st.global.b32 [%pa], %t;", 719, "ld.global.nc"),
    "write long after nc": ("ld.global.nc.b32 %r1, [%pa]; bar.sync 0; st.global.b32 [%pa], %t;", 719, "ld.global.nc"),
    "nc long after a write": ("st.global.b32 [%pa], %t; bar.sync 0; ld.global.nc.b32 %r1, [%pa];", 719, "ld.global.nc"),
    "race after a barrier": ("bar.sync 0; ld.global.b32 %r1, [%b+200]; st.global.b32 [%pb], 7;", 719, "race in global"),
    "unwritten result": (
        f"{LOAD_SHARED} add.s32 %r1, %r1, 1; {STORE_RESULT}",
        719,
        "unwritten memory reaches the host",
    ),
    "unwritten times zero": (f"{LOAD_SHARED} mul.f32 %r1, %r1, 0f00000000; {STORE_RESULT}", 719, "unwritten"),
    "unwritten branch": (
        f"{LOAD_SHARED} setp.eq.s32 %p1, %r1, 0; @%p1 bra end; {STORE_RESULT} end:",
        719,
        "decides a branch",
    ),
    "unwritten address": (f"{LOAD_SHARED} ld.shared.b32 %r2, [%r1];", 719, "decides an address"),
    "unwritten accumulator": (f"red.shared.add.s32 [%r8], 1; {LOAD_SHARED} {STORE_RESULT}", 719, "unwritten"),
    "shuffle from an exited lane": (
        f"and.b32 %r2, %t, 1; setp.eq.s32 %p1, %r2, 1; @%p1 exit; "
        f"shfl.sync.bfly.b32 %r1, %t, 1, 31, -1; {STORE_RESULT}",
        719,
        "unwritten",
    ),
    "lane outside its mask": ("shfl.sync.bfly.b32 %r1, %t, 1, 31, 0xffff;", 719, "member mask"),
    "no barrier after a write": (f"{STORE_SHARED} ld.shared.b32 %r1, [%r10];", 719, "race in shared memory"),
    "no barrier within a warp": (f"{STORE_SHARED} ld.shared.b32 %r1, [%r9];", 719, "race in shared memory"),
    "warp barrier across warps": (f"{STORE_SHARED} bar.warp.sync -1; ld.shared.b32 %r1, [%r10];", 719, "race"),
    "no barrier after a read": (
        f"{STORE_SHARED} bar.sync 0; ld.shared.b32 %r1, [%r10]; {STORE_SHARED}",
        719,
        "race.*writes.*read",
    ),
    "own read hides another's": (
        f"{STORE_SHARED} bar.sync 0; ld.shared.b32 %r1, [%r10]; {LOAD_SHARED} {STORE_SHARED}",
        719,
        "race",
    ),
    "two values for one place": ("st.global.b32 [%b], %t;", 719, "different values"),
    "a byte of another's word": (f"{STORE_SHARED} st.shared.b8 [%r10+1], 9;", 719, "race"),
    "misaligned vector atomic": ("red.global.add.v2.f32 [%b+4], {%r8, %r8};", 716, "misaligned"),
    "plain read of an atomic": ("red.global.add.s32 [%b], 1; ld.global.b32 %r1, [%b];", 719, "race in global"),
    "two barriers": (
        f"setp.lt.u32 %p1, %t, 7; @%p1 bra few; bar.sync 0; ret; few: bar.sync 0; {STORE_RESULT}",
        702,
        "deadlock",
    ),
    "half a warp in ldmatrix": (
        "setp.lt.u32 %p1, %t, 16; @%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [tile];",
        719,
        "all 32 lanes",
    ),
    "trap": ("trap;", 719, "executed trap"),
}


@pytest.mark.parametrize("name", INVALID_KERNELS)
def test_invalid_kernels_fail(name):
    body, code, reason = INVALID_KERNELS[name]
    with pytest.raises(CudaError, match=reason) as failure:
        run_body(body)
    assert failure.value.code == code


THREADS = np.arange(64)
VALID_KERNELS = {
    "block barrier": (
        f"{STORE_SHARED} bar.sync 0; ld.shared.b32 %r1, [%r10]; bar.sync 0; {STORE_SHARED} {STORE_RESULT}",
        THREADS ^ 32,
    ),
    "warp barrier": (f"{STORE_SHARED} bar.warp.sync -1; ld.shared.b32 %r1, [%r9]; {STORE_RESULT}", THREADS ^ 1),
    "one value for one place": ("st.global.b32 [%b], 0;", THREADS),
    "neighbouring bytes": ("cvt.u64.u32 %d1, %t; add.s64 %d1, %d1, %a; st.global.b8 [%d1], %t;", THREADS),
    "padding is copied": (f"{LOAD_SHARED} st.global.b32 [%pa], %r1;", THREADS),
    "padding is not selected": (
        f"{LOAD_SHARED} setp.lt.u32 %p1, %t, 99; selp.b32 %r1, %t, %r1, %p1; {STORE_RESULT}",
        THREADS,
    ),
    "padding is masked": (f"st.shared.b8 [%r8], %t; {LOAD_SHARED} and.b32 %r1, %r1, 255; {STORE_RESULT}", THREADS),
    "padding is the other half": (
        f"st.shared.b16 [%r8], %t; {LOAD_SHARED} max.f16x2 %r1, %r1, 0;"
        f"mov.b32 {{%h1, _}}, %r1; cvt.u32.u16 %r1, %h1; {STORE_RESULT}",
        THREADS,
    ),
    "exited threads miss a barrier": (
        f"{STORE_SHARED} setp.ge.u32 %p1, %t, 32; @%p1 exit; bar.sync 0; ld.shared.b32 %r1, [%r10]; {STORE_RESULT}",
        THREADS | 32,
    ),
}


@pytest.mark.parametrize("name", VALID_KERNELS)
def test_valid_kernels_pass(name):
    body, expected = VALID_KERNELS[name]
    assert_array_equal(run_body(body), expected)


@pytest.mark.parametrize("blocks", [2, 300], ids=["at once", "far apart"])
def test_a_block_barrier_does_not_order_blocks(blocks):
    with pytest.raises(CudaError, match="race in global memory"):
        run_body("st.global.b32 [%pb], 7; bar.sync 0; ld.global.b32 %r1, [%b];", blocks)


def test_a_fault_is_sticky():
    with pytest.raises(CudaError):
        run_body("ld.global.b32 %r1, [%pa+4];")
    with pytest.raises(CudaError) as failure:
        cuda.MemAlloc(16)
    assert failure.value.code == 700


@pytest.mark.parametrize(("stride", "requests"), [(4, 32), (32, 256)])
def test_sectors_show_coalescing_and_bytes_moved(stride, requests):
    body = f"mad.wide.u32 %d1, %i, {stride}, %a; ld.global.b32 %r1, [%d1]; ld.global.b32 %r2, [%d1];"
    with simulator.configured(count_sectors=True):
        run_kernel(build_kernel(body, "a"), 2, 64, Buffer(1024, np.int32))
    assert (simulator.counters.sector_requests, simulator.counters.sectors) == (requests, requests // 2)
