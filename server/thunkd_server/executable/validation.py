"""Validates an executable, so that no thunk of a loaded one accesses memory outside its allocations."""

import math

from thunkd.errors import CorruptExecutableError
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.thunks import (
    ArrayType,
    ConditionalThunk,
    CopyThunk,
    CustomCallThunk,
    DynamicSlice,
    DynamicSliceThunk,
    GemmThunk,
    KernelThunk,
    MatrixLayout,
    MemsetThunk,
    Thunk,
    WhileThunk,
)


def validate_executable(executable: Executable) -> None:
    """Raises CorruptExecutableError for the first inconsistency."""
    _check_signature(executable)
    _ThunkChecker(executable).check_thunk(executable.thunks, frozenset(), ())


def _require(condition: object, message: str) -> None:
    if not condition:
        raise CorruptExecutableError(f"the executable is inconsistent: {message}")


def _get_byte_size(array_type: ArrayType) -> int:
    return math.prod(array_type.dims) * array_type.dtype.itemsize


def _check_signature(executable: Executable) -> None:
    allocations = executable.allocations
    for allocation in allocations:
        _require(allocation.kind in ("argument", "output", "constant", "scratch", "window"), "unknown allocation kind")
        expected = allocation.size if allocation.kind == "constant" else 0
        _require(memoryview(allocation.data).nbytes == expected, "an allocation's data has the wrong size")
    for entry_buffer in executable.arguments + executable.results:
        _require(entry_buffer.allocation < len(allocations), "an argument or result has no allocation")
        _require(
            allocations[entry_buffer.allocation].size == _get_byte_size(entry_buffer.type),
            "an array does not fill its allocation",
        )
    if program_sharding := executable.spread:
        counts = len(program_sharding.arguments), len(program_sharding.results)
        _require(counts == (len(executable.arguments), len(executable.results)), "an array has no sharding")
        for sharding in program_sharding.arguments + program_sharding.results:
            _require(
                len(sharding.parts) in (0, program_sharding.devices), "a sharding is for another number of devices"
            )
    arguments = [index for index, allocation in enumerate(allocations) if allocation.kind == "argument"]
    _require(
        sorted(entry_buffer.allocation for entry_buffer in executable.arguments) == arguments,
        "arguments and allocations differ",
    )
    donated = {entry_buffer.allocation for entry_buffer in executable.arguments if entry_buffer.donated}
    results = {entry_buffer.allocation for entry_buffer in executable.results}
    _require(len(results) == len(executable.results), "two results share an allocation")
    _require(all(allocations[index].kind == "output" for index in results - donated), "a result is not an output")


class _ThunkChecker:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._kernel_names = {code.name for code in executable.code}
        self._donated = {entry_buffer.allocation for entry_buffer in executable.arguments if entry_buffer.donated}

    def check_thunk(self, thunk: Thunk, slices_in_scope: frozenset[int], trip_counts: tuple[int | None, ...]) -> None:
        """`slices_in_scope` holds the enclosing dynamic slices' allocations; `trip_counts` is per enclosing loop."""
        self._check_slices(thunk, slices_in_scope)
        match thunk:
            case KernelThunk():
                _require(
                    thunk.kernel in self._kernel_names or not self._executable.target.is_gpu, "a kernel has no code"
                )
            case CopyThunk():
                _require(thunk.source.size == thunk.destination.size, "the two sides of a copy differ in size")
            case MemsetThunk():
                is_word_aligned = thunk.destination.offset % 4 == 0 and thunk.destination.size % 4 == 0
                _require(is_word_aligned or thunk.pattern % 0x01010101 == 0, "a memset splits its pattern")
            case GemmThunk():
                _check_gemm(thunk)
            case CustomCallThunk():
                for array in thunk.operands + thunk.results:
                    _require(_get_byte_size(array.type) <= array.buffer.size, "an array is larger than its slice")
            case WhileThunk():
                _require((thunk.predicate is None) != (thunk.trip_count is None), "a loop has no single way to end")
                _require(thunk.predicate is None or thunk.predicate.size, "a loop's predicate is empty")
                trip_counts = (*trip_counts, thunk.trip_count)
            case ConditionalThunk():
                _require(thunk.branches and thunk.selector.size in (1, 4), "a conditional is malformed")
            case DynamicSliceThunk():
                for dynamic_slice in thunk.windows:
                    self._check_dynamic_slice(dynamic_slice, trip_counts)
                slices_in_scope = slices_in_scope.union(dynamic_slice.allocation for dynamic_slice in thunk.windows)
        for child in thunk.get_children():
            self.check_thunk(child, slices_in_scope, trip_counts)

    def _check_slices(self, thunk: Thunk, slices_in_scope: frozenset[int]) -> None:
        allocations = self._executable.allocations
        written = thunk.get_write_slices()
        for buffer_slice in thunk.get_read_slices() + written:
            if buffer_slice.size:
                _require(buffer_slice.allocation < len(allocations), "a slice has no allocation")
                allocation = allocations[buffer_slice.allocation]
                _require(
                    buffer_slice.offset + buffer_slice.size <= allocation.size, "a slice lies outside its allocation"
                )
                _require(
                    allocation.kind != "window" or buffer_slice.allocation in slices_in_scope,
                    "a dynamic slice is out of scope",
                )
        for buffer_slice in written:
            if buffer_slice.size and buffer_slice.allocation not in self._donated:
                _require(
                    allocations[buffer_slice.allocation].kind not in ("argument", "constant"), "an input is written"
                )

    def _check_dynamic_slice(self, dynamic_slice: DynamicSlice, trip_counts: tuple[int | None, ...]) -> None:
        allocations = self._executable.allocations
        _require(dynamic_slice.allocation < len(allocations), "a dynamic slice has no allocation")
        _require(
            allocations[dynamic_slice.allocation].kind == "window", "a dynamic slice has the wrong allocation kind"
        )
        max_offset = sum(offset.limit * offset.byte_stride for offset in dynamic_slice.offsets)
        _require(
            max_offset + allocations[dynamic_slice.allocation].size <= dynamic_slice.base.size,
            "a slice can leave its base",
        )
        for offset in dynamic_slice.offsets:
            _require(offset.dtype.is_integer and offset.index.size == offset.dtype.itemsize, "offset is not an integer")
            if offset.values:
                _require(all(depth < len(trip_counts) for depth in offset.loops), "an offset's loop depth is invalid")
                iterations = math.prod(trip_counts[depth] or 0 for depth in offset.loops)
                _require(len(offset.values) == iterations, "an offset's values do not match its loops")


def _check_gemm(thunk: GemmThunk) -> None:
    def check_matrix(matrix: MatrixLayout | None, rows: int, columns: int) -> None:
        if matrix:
            last_index = (thunk.batch - 1) * matrix.batch_stride + (rows - 1) * matrix.row_stride
            last_index += (columns - 1) * matrix.column_stride
            _require(
                (last_index + 1) * matrix.dtype.itemsize <= matrix.buffer.size, "a matrix is larger than its slice"
            )

    _require(min(thunk.batch, thunk.m, thunk.n, thunk.k) > 0, "a GEMM has an empty dimension")
    check_matrix(thunk.lhs, thunk.m, thunk.k)
    check_matrix(thunk.rhs, thunk.k, thunk.n)
    check_matrix(thunk.result, thunk.m, thunk.n)
    check_matrix(thunk.addend, thunk.m, thunk.n)
    _require(thunk.bias is None or thunk.bias.size >= thunk.n * thunk.result.dtype.itemsize, "a bias is too short")
    _require([scale.size for scale in thunk.scales] in ([], [4, 4]), "the scales are not two f32 scalars")
