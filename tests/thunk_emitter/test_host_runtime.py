"""The host runtime and its generated entry function, on executables with hand-written kernels."""

import ctypes
import dataclasses
import threading
import time

import ml_dtypes
import numpy as np
import pytest

from tests.support.run import download_array, upload_array
from thunkd.errors import CancelledError, CorruptExecutableError, ExecutionError, OutOfMemoryError, UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.thunk_emitter.host_entry_emitter import emit_host_entry
from thunkd_server.executable.executable import HOST_ENTRY, Allocation, EntryBuffer, Executable, KernelBinary
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import (
    ArrayType,
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    CustomCallThunk,
    DynamicOffset,
    DynamicSlice,
    DynamicSliceThunk,
    KernelThunk,
    MemsetThunk,
    SequenceThunk,
    ShapedSlice,
    WhileThunk,
)
from thunkd_server.runtime.host import custom_calls, object_loader, resources
from thunkd_server.runtime.host.cpu import get_host_target
from thunkd_server.runtime.host.device import HostDevice

# Increments the word at index %block, passing the value through the thread's local memory.
INCREMENT_KERNEL_IR = """
define void @increment(ptr %arguments, i32 %block, ptr %local) {
  %words = load ptr, ptr %arguments
  %at = getelementptr i32, ptr %words, i32 %block
  %old = load i32, ptr %at
  store volatile i32 %old, ptr %local
  %kept = load volatile i32, ptr %local
  %new = add i32 %kept, 1
  store i32 %new, ptr %at
  ret void
}"""


@pytest.fixture
def host():
    device = HostDevice(capacity=64 << 20, threads=3)
    yield device
    device.close()


def make_sequence(*thunks):
    return SequenceThunk(thunks)


def make_counted_loop(trip_count, *thunks):
    return WhileThunk(make_sequence(), None, make_sequence(*thunks), trip_count)


def slice_words(first, count=1, allocation=0):
    return BufferSlice(allocation, 4 * first, 4 * count)


def make_increment(first, count=1):
    return KernelThunk("increment", (), (slice_words(first, count),), count, 1, shared_bytes=4)


def build_executable(word_count, *thunks, extra=(), kernel=INCREMENT_KERNEL_IR):
    """The executable's one argument is `word_count` u32 words, which it updates in place."""
    entry_buffer = EntryBuffer(ArrayType(DType.U32, (word_count,)), 0, donated=True)
    allocations = (Allocation("argument", 4 * word_count), *extra)
    program = emit_host_entry(make_sequence(*thunks), len(allocations))
    code = (
        KernelBinary("kernel", object_loader.compile_llvm_ir(kernel)),
        KernelBinary(HOST_ENTRY, object_loader.compile_llvm_ir(program)),
    )
    return Executable(get_host_target(), (entry_buffer,), (entry_buffer,), allocations, make_sequence(*thunks), code)


def run_thunks(host, values, *thunks, **options):
    compiled = build_executable(len(values), *thunks, **options)
    program = host.load(compiled)
    (result,) = program.launch([upload_array(host, np.asarray(values).astype(np.uint32))])
    program.unload()
    host.synchronize()
    return download_array(host, result, compiled.results[0].type)


@pytest.mark.parametrize("blocks", [1, 2, 3, 7, 1000])
def test_every_block_runs_once_in_each_launch(host, blocks):
    assert run_thunks(host, [0] * (blocks + 1), make_counted_loop(3000, make_increment(0, blocks))).tolist() == [
        3000
    ] * blocks + [0]


def test_sleeping_threads_use_no_processor_and_wake_again(host):
    run_thunks(host, [0] * 64, make_increment(0, 64))
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05
    assert run_thunks(host, [0] * 64, make_increment(0, 64)).tolist() == [1] * 64


def test_copies_and_memsets_cover_their_slices_exactly(host):
    count = 70_001
    memsets = MemsetThunk(slice_words(1, count), 0x01020304), MemsetThunk(BufferSlice(0, 4, 3), 0xABABABAB)
    result = run_thunks(
        host, [7] * (2 * count + 2), *memsets, CopyThunk(slice_words(1, count), slice_words(count + 1, count))
    )
    assert result.tolist() == [7, *([0x01ABABAB] + [0x01020304] * (count - 1)) * 2, 7]


def test_a_loop_ends_on_its_predicate(host):
    loop = WhileThunk(
        make_sequence(make_increment(0)), BufferSlice(0, 0, 1), make_sequence(make_counted_loop(2, make_increment(1)))
    )
    assert run_thunks(host, [250, 0], loop).tolist() == [256, 10]


@pytest.mark.parametrize(
    ("size", "selector", "taken"), [(1, 1, 0), (1, 0, 1), (4, 0, 0), (4, 1, 1), (4, 2, 2), (4, 9, 2), (4, -1, 2)]
)
def test_a_conditional_takes_one_branch(host, size, selector, taken):
    branches = tuple(make_sequence(make_increment(index)) for index in range(2 if size == 1 else 3))
    result = run_thunks(host, [0, 0, 0, selector], ConditionalThunk(BufferSlice(0, 12, size), branches))
    assert result[:3].tolist() == [int(index == taken) for index in range(3)]


@pytest.mark.parametrize(("dtype", "counts"), [(DType.S8, [3, 1, 3]), (DType.U8, [1, 1, 5])])
def test_a_dynamic_slice_follows_its_offset_and_is_clamped(host, dtype, counts):
    dynamic_slice = DynamicSlice(
        1, slice_words(1, 3), (DynamicOffset(BufferSlice(0, 0, 1), dtype, 2, 4),), written=True
    )
    kernel_thunk = KernelThunk("increment", (), (slice_words(0, allocation=1),), 1, 1, shared_bytes=4)
    loop = make_counted_loop(7, DynamicSliceThunk((dynamic_slice,), make_sequence(kernel_thunk)), make_increment(0))
    assert run_thunks(host, [254, 0, 0, 0], loop, extra=[Allocation("window", 4)])[1:].tolist() == counts


@pytest.mark.parametrize("body", [(), (make_increment(0, 2),)])
def test_cancel_stops_a_long_loop(host, body):
    threading.Timer(0.05, host.cancel).start()
    with pytest.raises(CancelledError):
        run_thunks(host, [0, 0], make_counted_loop(10**15, *body))
    host.resume()
    assert run_thunks(host, [0], make_increment(0)).tolist() == [1]


def make_custom_call(call_target):
    operand, result = (ShapedSlice(slice_words(first, 2), ArrayType(DType.U32, (2,))) for first in (0, 2))
    return CustomCallThunk(call_target, (operand,), (result,), slice_words(0, 0), '{"factor": 3}')


def test_custom_calls_get_array_views_and_their_failure_ends_the_run(host, monkeypatch):
    def scale(operands, results, settings):
        if not operands[0].all():
            raise ValueError("a zero")
        np.multiply(operands[0], settings["factor"], out=results[0])

    monkeypatch.setitem(custom_calls.BUILTIN_CALLS, "scale", scale)
    with pytest.raises(ExecutionError, match="scale failed: a zero"):
        run_thunks(host, [0, 2, 0, 0], make_counted_loop(10**15, make_custom_call("scale")))
    assert run_thunks(host, [1, 2, 0, 0], make_increment(0), make_custom_call("scale")).tolist() == [2, 2, 6, 6]
    with pytest.raises(UnsupportedError, match="no routine 'other'"):
        run_thunks(host, [0] * 4, make_custom_call("other"))


def test_a_profile_counts_the_calls_of_each_thunk(host):
    program = host.load(build_executable(4, make_increment(0), make_counted_loop(5, make_increment(1, 3))))
    _, times = program.profile([upload_array(host, np.zeros(4, np.uint32))])
    assert [(entry.thunk, entry.calls) for entry in times] == [(make_increment(0), 1), (make_increment(1, 3), 5)]


def test_loading_rejects_incompatible_or_corrupt_executables(host):
    compiled = build_executable(1, make_increment(0))
    unsupported_target = dataclasses.replace(get_host_target(), features=("quantum",))
    for target, reason in ((Target("sm_90"), "sm_90"), (unsupported_target, "lacks: quantum")):
        with pytest.raises(UnsupportedError, match=reason):
            host.load(dataclasses.replace(compiled, target=target))
    with pytest.raises(CorruptExecutableError):
        host.load(dataclasses.replace(compiled, code=compiled.code[1:]))


def test_memory_is_aligned_reused_and_bounded(host):
    first = host.allocate(40 << 20)
    with pytest.raises(OutOfMemoryError, match="41,943,040"):
        host.allocate(40 << 20)
    host.free(first)
    blocks = [host.allocate(size) for size in (0, 1, 1000, 3 << 20)]
    assert all(block.address % 256 == 0 for block in blocks)
    for block in blocks:
        host.free(block)
    assert host.get_memory_stats().in_use == 0
    assert host.allocate(3 << 20) == blocks[-1]


@pytest.mark.parametrize(("cpu", "memory", "limited"), [("50000 100000", "1000", True), ("max 100000", "max", False)])
def test_a_container_limits_threads_and_memory(tmp_path, monkeypatch, cpu, memory, limited):
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    unlimited = resources.get_usable_thread_count(), resources.get_usable_memory()
    (tmp_path / "cpu.max").write_text(f"{cpu}\n")
    (tmp_path / "memory.max").write_text(f"{memory}\n")
    assert (resources.get_usable_thread_count(), resources.get_usable_memory()) == ((1, 800) if limited else unlimited)


def test_an_out_of_memory_launch_leaves_memory_use_unchanged(host):
    program = host.load(build_executable(1, extra=[Allocation("scratch", 1 << 20), Allocation("output", 1 << 30)]))
    argument = host.allocate(4)
    before = host.get_memory_stats()
    with pytest.raises(OutOfMemoryError):
        program.launch([argument])
    assert host.get_memory_stats() == before


def run_conversion(host, values, source, opcode, target, result_type):
    """The kernel targets the baseline CPU, so LLVM calls the runtime's software conversion functions."""
    kernel = f"""
    define void @convert(ptr %arguments, i32 %block, ptr %local) {{
      %cells = load ptr, ptr %arguments
      %at = getelementptr i64, ptr %cells, i32 %block
      %old = load {source}, ptr %at
      %new = {opcode} {source} %old to {target}
      store {target} %new, ptr %at
      ret void
    }}"""
    cells = np.zeros((len(values), 8 // values.itemsize), values.dtype)
    cells[:, 0] = values
    thunk = KernelThunk("convert", (), (slice_words(0, 2 * len(values)),), len(values), 1)
    result = run_thunks(host, cells.view(np.uint32).ravel(), thunk, kernel=kernel)
    return result.view(result_type).reshape(len(values), -1)[:, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "narrow"), [("half", np.float16), ("bfloat", ml_dtypes.bfloat16)])
def test_narrow_floats_convert_without_hardware_support(host, name, narrow):
    all_values = np.arange(1 << 16, dtype=np.uint16).view(narrow)
    wide = all_values.astype(np.float32)
    np.testing.assert_array_equal(run_conversion(host, all_values, name, "fpext", "float", np.float32), wide)

    ties = (wide[:-1] / 2 + wide[1:] / 2).astype(np.float32)
    singles = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65520, 3e38])])
    rounded = run_conversion(host, singles, "float", "fptrunc", name, narrow)
    np.testing.assert_array_equal(rounded.astype(np.float32), singles.astype(narrow).astype(np.float32))

    just_above_ties = ties[0x100:0x7B00].astype(np.float64) * (1 + 2.0**-40)
    rounded = run_conversion(host, just_above_ties, "double", "fptrunc", name, narrow)
    np.testing.assert_array_equal(rounded.astype(np.float32), wide[0x101:0x7B01])


@pytest.mark.skipif(not get_host_target().triple.startswith("x86_64"), reason="sets x86 control bits")
def test_subnormals_survive_a_thread_that_flushes_them(host):
    tiny = np.float64([1e-40])
    expected = tiny.astype(np.float32).view(np.uint32)
    libm = ctypes.CDLL("libm.so.6")
    saved = (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040)
    libm.fesetenv(flushing)
    try:
        result = run_conversion(host, tiny, "double", "fptrunc", "float", np.uint32)
    finally:
        libm.fesetenv(saved)
    assert result == expected
