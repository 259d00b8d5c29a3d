"""Loading host executables takes few memory mappings, and unloading them leaves nothing."""

import ctypes
import gc
from pathlib import Path

import pytest

from tests.service import modules
from tests.support.run import compile_hlo
from thunkd.errors import CorruptExecutableError
from thunkd_server.executable.serialization import serialize_executable
from thunkd_server.runtime.host import object_loader
from thunkd_server.runtime.host.device import HostDevice
from thunkd_server.service.worker.executable_cache import ExecutableCache, ExecutableEntry

OBJECT_COUNT = 40


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("allocated_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def count_mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def measure_heap_bytes():
    gc.collect()
    return ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))().allocated_bytes


@pytest.fixture(scope="module")
def objects():
    """f{n} adds its own constant, through a relocated pointer, to the result of f{n + 1}, and counts its calls."""
    template = """
        @value = private constant i32 {index}, align 64
        @pointer = private constant ptr @value
        @calls = private global i32 0
        declare i32 @f{next}(i32)
        define i32 @f{index}(i32 %x) {{
          %address = load volatile ptr, ptr @pointer
          %value = load i32, ptr %address
          %calls = atomicrmw add ptr @calls, i32 1 monotonic
          %rest = call i32 @f{next}(i32 %x)
          %partial = add i32 %value, %rest
          %sum = add i32 %partial, %calls
          ret i32 %sum
        }}"""
    last = f"""
        declare i32 @abs(i32)
        define i32 @f{OBJECT_COUNT}(i32 %x) {{
          %y = call i32 @abs(i32 %x) nobuiltin
          ret i32 %y
        }}"""
    sources = [template.format(index=index, next=index + 1) for index in range(OBJECT_COUNT)]
    return [object_loader.compile_llvm_ir(source) for source in (*sources, last)]


def test_merged_objects_keep_their_data_and_call_each_other(objects):
    code = object_loader.link_objects(objects, {}, ["f0"])
    function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)(code["f0"])
    expected = 1000 + sum(range(OBJECT_COUNT))
    assert [function(-1000), function(-1000)] == [expected, expected + OBJECT_COUNT]


def test_malformed_objects_are_refused(objects):
    for images in ([], [b"not an object"], [objects[-1][:100]], [objects[-1], objects[-1]], objects[:1]):
        with pytest.raises(CorruptExecutableError):
            object_loader.link_objects(images, {}, ["f0"])


def test_mappings_do_not_grow_with_the_number_of_kernels(objects):
    initial_count = count_mappings()
    libraries = [object_loader.link_objects(objects, {}, ["f0"]) for _ in range(50)]
    assert count_mappings() - initial_count <= 5 * len(libraries)


def test_unloading_frees_the_linker_state(objects):
    samples = []
    for _ in range(2):
        for _ in range(320):
            object_loader.link_objects(objects[-2:], {}, [f"f{OBJECT_COUNT}"]).close()
        samples.append(measure_heap_bytes())
    assert samples[1] - samples[0] < 320 * 1000


def test_held_executables_beyond_the_limit_are_unloaded_until_needed():
    device = HostDevice(threads=1)
    device.max_loaded_programs = 3
    programs, data = (
        ExecutableCache(device, device.synchronize),
        serialize_executable(compile_hlo(modules.make_affine(2))),
    )
    executables = [ExecutableEntry(str(index), data) for index in range(5)]
    for known in (*executables, executables[0]):
        programs.add_reference(known)
        programs.warm_up(known)
    assert [known.loaded is not None for known in executables] == [True, False, False, True, True]
    device.close()
