import dataclasses
import struct

import numpy as np
import pytest

from tests.runtime.builder import (
    ExecutableBuilder,
    get_subslice,
    make_counted_loop,
    make_dense_matrix,
    make_kernel,
    make_sequence,
)
from tests.runtime.copy_handler import make_copy_call
from thunkd.errors import CorruptExecutableError
from thunkd_proto import executable_pb2
from thunkd_proto.dtypes import DType
from thunkd_server.executable import thunks
from thunkd_server.executable.printer import print_thunks
from thunkd_server.executable.serialization import (
    deserialize_code,
    deserialize_executable,
    read_summary,
    serialize_code,
    serialize_executable,
)
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import (
    BufferSlice,
    ConditionalThunk,
    CopyThunk,
    DynamicOffset,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    MemsetThunk,
    WhileThunk,
)


@pytest.fixture(scope="module")
def executable():
    """It has a thunk of every kind."""
    build = ExecutableBuilder()
    x, out, scratch = build.add_argument(np.arange(16)), build.add_output(16), build.add_temp(256)
    table, slice_buffer = build.add_constant(np.arange(64)), build.add_dynamic_slice(64)
    matrix = make_dense_matrix(slice_buffer, DType.F32, 4, 4)
    gemm = GemmThunk(matrix, matrix, make_dense_matrix(out, DType.F32, 4, 4), 1, 4, 4, 4, scratch, True, matrix)
    offset = DynamicOffset(get_subslice(x, 0, 4), DType.S32, 3, 64, loops=(0,), values=(-1, 2))
    return build.finish(
        MemsetThunk(out, 0xDEADBEEF),
        make_counted_loop(
            2, DynamicSliceThunk((DynamicSlice(slice_buffer.allocation, table, (offset,), False),), make_sequence(gemm))
        ),
        make_counted_loop(0, CopyThunk(x, out)),
        WhileThunk(
            make_sequence(make_kernel("less", x, x, scratch)),
            get_subslice(scratch, 0, 1),
            make_sequence(make_copy_call(x, out)),
        ),
        ConditionalThunk(
            get_subslice(x, 0, 4), (make_sequence(), make_sequence(make_kernel("add", x, x, out), CopyThunk(x, out)))
        ),
    )


def test_every_kind_of_thunk_round_trips(executable):
    assert set(compute_stats(executable).thunks) == {kind.kind for kind in thunks.Thunk.__subclasses__()}
    data = serialize_executable(executable)
    assert deserialize_executable(data) == executable
    assert serialize_executable(deserialize_executable(data)) == data


@pytest.mark.parametrize("kind", thunks.Thunk.__subclasses__())
def test_messages_have_the_fields_of_their_thunks(kind):
    message = executable_pb2.Thunk.DESCRIPTOR.fields_by_name[kind.kind].message_type
    assert set(message.fields_by_name) == {field.name for field in dataclasses.fields(kind)}


def test_constants_are_not_copied(executable):
    data = serialize_executable(executable)
    (constant,) = (
        allocation for allocation in deserialize_executable(data).allocations if allocation.kind == "constant"
    )
    assert constant.data.obj is data


def test_the_summary_needs_only_the_start(executable):
    summary = read_summary(serialize_executable(executable)[:512])
    assert (summary.target, summary.stats) == (executable.target, compute_stats(executable))
    assert (summary.arguments, summary.results) == (executable.arguments, executable.results)


def test_kernel_binaries_can_be_stored_separately(executable):
    stored = {code.name: deserialize_code(serialize_code(code)) for code in executable.code}
    data = serialize_executable(executable, with_code=False)
    assert b".entry" not in data
    assert deserialize_executable(data, stored) == executable
    with pytest.raises(CorruptExecutableError, match="'add' is missing"):
        deserialize_executable(data)


def test_any_corruption_is_detected(executable):
    data = serialize_executable(executable)
    for offset in [*range(600), *range(600, len(data), 97)]:
        flipped = data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :]
        for corrupt in (flipped, data[:offset], data + b"\0"):
            with pytest.raises(CorruptExecutableError):
                deserialize_executable(corrupt)


def test_another_version_is_named(executable):
    data = serialize_executable(executable)
    with pytest.raises(CorruptExecutableError, match="format version 3; this release reads versions 1 to 2"):
        deserialize_executable(data[:8] + struct.pack("<I", 3) + data[12:])


def test_deep_nesting_and_huge_trip_counts():
    build = ExecutableBuilder()
    thunk = MemsetThunk(build.add_output(1))
    for _ in range(64):
        thunk = make_counted_loop(1000, thunk)
    assert compute_stats(deserialize_executable(serialize_executable(build.finish(thunk)))).thunks["while"] == 64


X, OUT, DYNAMIC_SLICE = BufferSlice(0, 0, 64), BufferSlice(1, 0, 64), BufferSlice(2, 0, 16)


@pytest.mark.parametrize(
    ("thunk", "fault"),
    [
        (CopyThunk(X, BufferSlice(1, 4, 64)), "outside its allocation"),
        (CopyThunk(X, BufferSlice(9, 0, 64)), "no allocation"),
        (CopyThunk(OUT, X), "an input is written"),
        (CopyThunk(X, BufferSlice(1, 0, 8)), "differ in size"),
        (MemsetThunk(BufferSlice(1, 1, 4), 1), "splits its pattern"),
        (MemsetThunk(DYNAMIC_SLICE), "out of scope"),
        (WhileThunk(make_sequence(), None, make_sequence()), "no single way to end"),
        (ConditionalThunk(BufferSlice(0, 0, 2), (make_sequence(),)), "conditional is malformed"),
        (
            DynamicSliceThunk(
                (DynamicSlice(2, X, (DynamicOffset(get_subslice(X, 0, 4), DType.S32, 4, 16),), False),), make_sequence()
            ),
            "leave",
        ),
        (
            GemmThunk(*(make_dense_matrix(buffer, DType.F32, 4, 4) for buffer in (X, X, OUT)), 2, 4, 4, 4, OUT),
            "matrix is larger",
        ),
    ],
)
def test_inconsistent_executables_are_rejected(thunk, fault):
    build = ExecutableBuilder()
    build.add_argument(np.arange(16)), build.add_output(16), build.add_dynamic_slice(16)
    with pytest.raises(CorruptExecutableError, match=fault):
        deserialize_executable(serialize_executable(build.finish(thunk)))


def test_a_kernel_needs_its_code(executable):
    with pytest.raises(CorruptExecutableError, match="a kernel has no code"):
        deserialize_executable(serialize_executable(dataclasses.replace(executable, code=())))


def test_stats(executable):
    on_host = dataclasses.replace(executable, target=Target("host"))
    assert compute_stats(on_host).launches == 1 + 2 + 0 + 2 + 2
    assert (
        compute_stats(executable).launches == compute_stats(on_host).launches + 2
    )  # the loop's and the conditional's predicates
    assert compute_stats(executable).temp_bytes == 256


def test_printing(executable):
    text = print_thunks(executable.thunks)
    assert "\n  while predicate=%2[0:1]\n    condition:\n      kernel (less) kernel=less inputs=(%0[0:64]" in text
    assert "\n    branch 1:\n      kernel (add)" in text
    assert "\n      copy source=%0[0:64] destination=%1[0:64]\n" in text
