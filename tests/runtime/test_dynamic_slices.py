from importlib import resources

import numpy as np
import pytest
from nvmath.bindings import cublasLt

from tests.runtime import copy_handler
from tests.runtime.builder import (
    assemble_ptx,
    get_subslice,
    make_counted_loop,
    make_dense_matrix,
    make_kernel,
    make_sequence,
)
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import (
    CopyThunk,
    DynamicOffset,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    MatrixLayout,
    MemsetThunk,
)


def get_loaded_helper_kernels(calls):
    names = {arguments[1].decode() for name, arguments, _ in calls.log if name == "cuModuleGetFunction"}
    return names & {"fill_tables", "copy_window"}


@pytest.mark.parametrize("file", ["conditions.ptx", "windows.ptx"])
def test_the_assembler_takes_the_helper_kernels(file):
    ptx = resources.files("thunkd_server.runtime.cuda").joinpath(file).read_text()
    for target in ("sm_80", "sm_120"):
        assert assemble_ptx(ptx, target).startswith(b"\x7fELF")


def make_sliced_gemm(build, size, bias=False):
    """Returns a thunk for stack[j] = weights[i] @ weights[j], where (i, j) is the first argument, and a function that
    computes the expected result.
    """
    weights = np.random.default_rng(0).integers(-3, 4, (4, 2, size, size)).astype(np.float32)
    indices, source = build.add_argument([0, 0]), build.add_argument(weights, np.float32)
    stack = build.add_argument(np.ones_like(weights), np.float32, returned=True)
    stride = weights[0].nbytes
    buffers = [build.add_dynamic_slice(stride) for _ in range(3)]
    i, j = ((DynamicOffset(get_subslice(indices, start, 4), DType.S32, 3, stride),) for start in (0, 4))
    slice_fields = zip(buffers, (source, source, stack), (i, j, j), (False, False, True), strict=True)
    dynamic_slices = tuple(DynamicSlice(buffer.allocation, *fields) for buffer, *fields in slice_fields)
    matrices = (make_dense_matrix(buffer, DType.F32, size, size) for buffer in buffers)
    constant = build.add_constant(np.ones(size), np.float32) if bias else None
    gemm = GemmThunk(*matrices, 2, size, size, size, build.add_temp(1024), bias=constant)

    def compute_expected(i, j):
        expected = np.ones_like(weights)
        expected[np.clip(j, 0, 3)] = weights[np.clip(i, 0, 3)] @ weights[np.clip(j, 0, 3)] + bias
        return expected

    return DynamicSliceThunk(dynamic_slices, make_sequence(gemm)), compute_expected


def check_sliced_gemm(loaded, compute_expected, calls):
    for indices in [(1, 2), (-5, 99), (2**31 - 1, -(2**31))]:
        arguments = loaded.arguments([np.int32(indices), *loaded.arrays[1:]])
        calls.clear()
        results = loaded.program.launch(arguments)
        assert calls.named("Synchronize", "DtoH") == 0
        np.testing.assert_array_equal(loaded.fetch(results)[0], compute_expected(*indices))


@pytest.mark.parametrize(
    ("size", "bias", "helpers"),
    [
        (4, False, {"fill_tables"}),
        (3, False, {"fill_tables", "copy_window"}),  # misaligned
        (4, True, {"fill_tables", "copy_window"}),  # pointer arrays allow no epilogue
    ],
)
def test_a_gemm_on_dynamic_slices(build, load, calls, graph, size, bias, helpers):
    thunk, compute_expected = make_sliced_gemm(build, size, bias)
    loaded = load(thunk, graph=graph)
    assert get_loaded_helper_kernels(calls) == helpers
    check_sliced_gemm(loaded, compute_expected, calls)


def test_a_library_without_pointer_arrays_gets_copies(build, load, calls, monkeypatch):
    set_attribute = cublasLt.matrix_layout_set_attribute

    def set_attribute_without_batch_mode(layout, attribute, *value):
        if attribute == cublasLt.MatrixLayoutAttribute.BATCH_MODE:
            raise cublasLt.cuBLASLtError(7)
        set_attribute(layout, attribute, *value)

    monkeypatch.setattr(cublasLt, "matrix_layout_set_attribute", set_attribute_without_batch_mode)
    thunk, compute_expected = make_sliced_gemm(build, 4)
    loaded = load(thunk)
    assert "copy_window" in get_loaded_helper_kernels(calls)
    check_sliced_gemm(loaded, compute_expected, calls)


@pytest.mark.parametrize("column", [0, 1, 2])
def test_a_strided_dynamic_slice_changes_only_its_own_elements(build, load, graph, column):
    x, indices = np.arange(4).reshape(2, 2), build.add_argument([1, column])
    destination, slice_buffer = (
        build.add_argument(np.full((4, 4), -1), np.float32, returned=True),
        build.add_dynamic_slice(4 * 6),
    )
    offsets = (
        DynamicOffset(get_subslice(indices, 0, 4), DType.S32, 2, 16),
        DynamicOffset(get_subslice(indices, 4, 4), DType.S32, 2, 4),
    )
    operand = make_dense_matrix(build.add_argument(x, np.float32), DType.F32, 2, 2)
    gemm = GemmThunk(operand, operand, MatrixLayout(slice_buffer, DType.F32, 0, 4, 1), 1, 2, 2, 2, build.add_temp(0))
    loaded = load(
        DynamicSliceThunk((DynamicSlice(slice_buffer.allocation, destination, offsets, True),), make_sequence(gemm)),
        graph=graph,
    )
    expected = np.full((4, 4), -1)
    expected[1:3, column : column + 2] = x @ x
    np.testing.assert_array_equal(loaded.run()[0], expected)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer])
def test_offsets_of_every_type_are_clamped(build, load, monkeypatch, dtype):
    copy_handler.register_handler(monkeypatch)
    index, source = build.add_argument(0, dtype.numpy), build.add_constant(np.arange(15), np.uint8)
    slice_buffer, out = build.add_dynamic_slice(3), build.add_output(3, dtype=DType.U8)
    dynamic_slices = (DynamicSlice(slice_buffer.allocation, source, (DynamicOffset(index, dtype, 4, 3),), False),)
    loaded = load(DynamicSliceThunk(dynamic_slices, make_sequence(copy_handler.make_copy_call(slice_buffer, out))))
    extremes = [-(1 << dtype.bits - 1), -1, (1 << dtype.bits - 1) - 1] if dtype.is_signed else [(1 << dtype.bits) - 1]
    for value in [2, *extremes]:
        start = 3 * min(max(value, 0), 4)
        assert loaded.run([np.array(value, dtype.numpy)])[0].tolist() == [start, start + 1, start + 2]


ITERATIONS = np.arange(2 * 100)


def make_gather_by_counter(build, listed):
    """Returns thunks for out[n] = x[clamp(n * n - 3)] by a custom call, where n counts the iterations of two nested
    loops. With `listed`, the offsets are precomputed.
    """
    x, out = build.add_argument(np.arange(1000) * 7), build.add_output(ITERATIONS.size)
    counter, index, source, destination = (
        build.add_temp(4),
        build.add_temp(4),
        build.add_dynamic_slice(4),
        build.add_dynamic_slice(4),
    )

    def make_offsets(scalar, limit, values):
        return (DynamicOffset(scalar, DType.S32, limit, 4, *(((0, 1), tuple(values.tolist())) if listed else ())),)

    dynamic_slices = (
        DynamicSlice(source.allocation, x, make_offsets(index, 999, ITERATIONS * ITERATIONS - 3), False),
        DynamicSlice(destination.allocation, out, make_offsets(counter, ITERATIONS.size - 1, ITERATIONS), True),
    )
    body = [
        make_kernel("multiply", counter, counter, index),
        make_kernel("add", index, build.add_constant([-3]), index),
        DynamicSliceThunk(dynamic_slices, make_sequence(copy_handler.make_copy_call(source, destination))),
        make_kernel("add", counter, build.add_constant([1]), counter),
    ]
    return MemsetThunk(counter), make_counted_loop(2, make_counted_loop(ITERATIONS.size // 2, *body))


@pytest.mark.parametrize("listed", [True, False])
def test_a_custom_call_gets_slices_in_place_if_offsets_are_precomputed(build, load, calls, monkeypatch, graph, listed):
    addresses = copy_handler.register_handler(monkeypatch)
    loaded = load(*make_gather_by_counter(build, listed), graph=graph)
    arguments = loaded.arguments()
    results = loaded.program.launch(arguments)
    positions = np.clip(ITERATIONS * ITERATIONS - 3, 0, 999)
    np.testing.assert_array_equal(loaded.fetch(results)[0], positions * 7)
    in_place = list(zip(arguments[0].address + 4 * positions, results[0].address + 4 * ITERATIONS, strict=True))
    assert (addresses == in_place) == listed == (not get_loaded_helper_kernels(calls))


def test_nested_dynamic_slices(build, load, graph):
    indices, source = build.add_argument([2, 1]), build.add_constant(np.arange(12))
    row, element, out = build.add_dynamic_slice(16), build.add_dynamic_slice(4), build.add_output()
    outer = DynamicSlice(row.allocation, source, (DynamicOffset(get_subslice(indices, 0, 4), DType.S32, 2, 16),), False)
    inner = DynamicSlice(element.allocation, row, (DynamicOffset(get_subslice(indices, 4, 4), DType.S32, 3, 4),), False)
    thunk = DynamicSliceThunk(
        (outer,), make_sequence(DynamicSliceThunk((inner,), make_sequence(CopyThunk(element, out))))
    )
    assert load(thunk, graph=graph).run()[0] == 9
