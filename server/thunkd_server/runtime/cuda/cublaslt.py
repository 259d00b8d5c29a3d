"""GEMMs through cuBLASLt. Import this module lazily: nvmath is optional."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from thunkd.errors import ExecutionError, OutOfMemoryError, UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import GemmThunk, MatrixLayout
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler, create_missing_library_error

_DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.S8: 3, DType.S32: 10, DType.BF16: 14}  # cudaDataType
_DATA_TYPES |= {DType.F8E4M3FN: 28, DType.F8E5M2: 29}
_SCALE_TYPES = {DType.F64: DType.F64, DType.S8: DType.S32}  # by operand type; F32 for the others
_COMPUTE_TYPES = {DType.F32: 68, DType.F64: 70, DType.S32: 72}  # cublasComputeType_t, by scale type
_COMPUTE_TF32 = 77
_ALLOC_FAILED = 3  # cublasStatus_t
_MAX_HEURISTIC_RESULTS = 8


@dataclass(frozen=True)
class OperandAlignment:
    """The load-time properties of a GEMM's operand addresses."""

    alignments: tuple[
        int, ...
    ]  # in bytes: of lhs, rhs, addend (or the result again), result, then the bias or the scales
    pointer_arrays: bool  # each matrix's address is that of a device pointer array, one entry per batch


@dataclass(frozen=True)
class _MatrixView:
    """A matrix's dimensions and strides as they are passed to cuBLASLt."""

    matrix: MatrixLayout
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    @classmethod
    def from_matrix(cls, matrix: MatrixLayout, rows: int, columns: int) -> "_MatrixView":
        return cls(matrix, rows, columns, matrix.row_stride, matrix.column_stride)

    def transpose(self) -> "_MatrixView":
        return _MatrixView(self.matrix, self.columns, self.rows, self.column_stride, self.row_stride)

    @property
    def leading_dimension(self) -> int:
        return self.column_stride if self.columns > 1 else self.rows

    @property
    def is_column_major(self) -> bool:
        return (self.row_stride == 1 or self.rows == 1) and self.leading_dimension >= self.rows


def _create_handle(gpu: CudaContext) -> int:
    try:
        handle = lt.create()
    except RuntimeError as error:  # the library, or a function in it, was not found
        raise create_missing_library_error("cuBLASLt", error) from error
    gpu.cleanup.callback(_destroy_handle, handle)
    return handle


def _destroy_handle(handle: int) -> None:
    with suppress(lt.cuBLASLtError):  # after a fault
        lt.destroy(handle)


def _set_attribute(setter: Callable[..., None], target: int, attribute: int, value: np.generic) -> None:
    scalar = np.array(value)
    setter(target, attribute, scalar.ctypes.data, scalar.nbytes)


class MatmulPlan(CustomCallHandler):
    """Its operands are lhs, rhs, the addend (or the result again) and then the bias or the scales, if any.

    cuBLASLt computes D = op(A) op(B) + C in column-major order. A row-major result is the transpose of such a D, so
    the operands are swapped: D = rhs' lhs'.
    """

    capturable = True
    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: GemmThunk, alignment: OperandAlignment) -> None:
        self._thunk = thunk
        self._alignment = alignment
        self._scale_type = _SCALE_TYPES.get(thunk.lhs.dtype, DType.F32)
        self._alpha = np.array(1, self._scale_type.numpy)
        self._beta = np.array(thunk.addend is not None, self._scale_type.numpy)
        with ExitStack() as self._cleanup:
            try:
                self._handle = gpu.get_resource(_create_handle)
                self._create_descriptors()
                self._algorithm = self._select_algorithm()
            except lt.cuBLASLtError as error:
                if error.status == _ALLOC_FAILED:
                    raise OutOfMemoryError(f"cuBLASLt ran out of memory for {self}") from error
                raise UnsupportedError(f"cuBLASLt rejected {self}: {error}") from error
            self._cleanup = self._cleanup.pop_all()

    def __str__(self) -> str:
        thunk = self._thunk
        return f"the {thunk.lhs.dtype} product of {thunk.batch} x {thunk.m} x {thunk.k} by {thunk.k} x {thunk.n}"

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        a, b = (operands[1], operands[0]) if self._swapped else operands[:2]
        a_layout, b_layout, c_layout, d_layout = self._layouts
        try:
            if self._thunk.bias:
                self._set_matmul_attribute("BIAS_POINTER", np.uint64(operands[3]))
            if self._thunk.scales:  # only their product matters, so they need not follow a swap
                self._set_scales(*operands[3:])
            lt.matmul(
                self._handle,
                self._matmul_desc,
                self._alpha.ctypes.data,
                *(a, a_layout, b, b_layout),
                self._beta.ctypes.data,
                *(operands[2], c_layout, results[0], d_layout),
                self._algorithm.ctypes.data,
                *(workspace, self._thunk.workspace.size, stream),
            )
        except lt.cuBLASLtError as error:
            raise ExecutionError(f"cuBLASLt failed on {self}: {error}") from error

    def close(self) -> None:
        self._cleanup.close()

    def _create_descriptors(self) -> None:
        thunk = self._thunk
        a, b = (
            _MatrixView.from_matrix(thunk.lhs, thunk.m, thunk.k),
            _MatrixView.from_matrix(thunk.rhs, thunk.k, thunk.n),
        )
        c, d = (
            _MatrixView.from_matrix(matrix, thunk.m, thunk.n) for matrix in (thunk.addend or thunk.result, thunk.result)
        )
        self._swapped = c.transpose().is_column_major and d.transpose().is_column_major
        if self._swapped:
            a, b, c, d = b.transpose(), a.transpose(), c.transpose(), d.transpose()
        elif thunk.bias:
            raise UnsupportedError(f"cuBLASLt adds a bias only to a row-major result, which {self} lacks")

        compute_type = (
            _COMPUTE_TF32 if thunk.tf32 and thunk.lhs.dtype == DType.F32 else _COMPUTE_TYPES[self._scale_type]
        )
        self._matmul_desc = lt.matmul_desc_create(compute_type, _DATA_TYPES[self._scale_type])
        self._cleanup.callback(lt.matmul_desc_destroy, self._matmul_desc)
        self._set_matmul_attribute("TRANSA", np.int32(not a.is_column_major))
        self._set_matmul_attribute("TRANSB", np.int32(not b.is_column_major))
        if thunk.bias:
            self._set_matmul_attribute("EPILOGUE", np.uint32(lt.Epilogue.BIAS))
            # The heuristic learns the bias's alignment from this address, and does not read through it.
            self._set_matmul_attribute("BIAS_POINTER", np.uint64(self._alignment.alignments[4]))
        if thunk.scales:
            self._set_scales(*self._alignment.alignments[4:])
        a, b = (view if view.is_column_major else view.transpose() for view in (a, b))
        self._layouts = [self._create_layout(view) for view in (a, b, c, d)]

    def _set_scales(self, first_address: int, second_address: int) -> None:
        self._set_matmul_attribute("A_SCALE_POINTER", np.uint64(first_address))
        self._set_matmul_attribute("B_SCALE_POINTER", np.uint64(second_address))

    def _set_matmul_attribute(self, attribute: str, value: np.generic) -> None:
        _set_attribute(lt.matmul_desc_set_attribute, self._matmul_desc, lt.MatmulDescAttribute[attribute], value)

    def _create_layout(self, view: _MatrixView) -> int:
        if not view.is_column_major or view.matrix.dtype not in _DATA_TYPES:
            raise UnsupportedError(f"cuBLASLt cannot take the strides or types of {self}")
        layout = lt.matrix_layout_create(
            _DATA_TYPES[view.matrix.dtype], view.rows, view.columns, view.leading_dimension
        )
        self._cleanup.callback(lt.matrix_layout_destroy, layout)
        attributes: dict[str, np.generic] = {"BATCH_COUNT": np.int32(self._thunk.batch)}
        if self._alignment.pointer_arrays:
            attributes["BATCH_MODE"] = np.int32(lt.BatchMode.POINTER_ARRAY)
        elif self._thunk.batch > 1:
            attributes["STRIDED_BATCH_OFFSET"] = np.int64(view.matrix.batch_stride)
        for attribute, value in attributes.items():
            _set_attribute(lt.matrix_layout_set_attribute, layout, lt.MatrixLayoutAttribute[attribute], value)
        return layout

    def _create_preference(self) -> int:
        lhs, rhs, c, d = self._alignment.alignments[:4]
        a, b = (rhs, lhs) if self._swapped else (lhs, rhs)
        attributes: dict[str, np.generic] = {
            "MAX_WORKSPACE_BYTES": np.uint64(self._thunk.workspace.size),
            # The other split-K schemes round partial sums to the result's type, or add them in any order.
            "REDUCTION_SCHEME_MASK": np.uint32(lt.ReductionScheme.COMPUTE_TYPE),
            "MIN_ALIGNMENT_A_BYTES": np.uint32(a),
            "MIN_ALIGNMENT_B_BYTES": np.uint32(b),
            "MIN_ALIGNMENT_C_BYTES": np.uint32(c),
            "MIN_ALIGNMENT_D_BYTES": np.uint32(d),
        }
        preference = lt.matmul_preference_create()
        self._cleanup.callback(lt.matmul_preference_destroy, preference)
        for attribute, value in attributes.items():
            _set_attribute(
                lt.matmul_preference_set_attribute, preference, lt.MatmulPreferenceAttribute[attribute], value
            )
        return preference

    def _select_algorithm(self) -> Any:
        """The heuristic result of the thunk's rank. Its address is also that of its algorithm, the first member."""
        candidates = np.zeros(_MAX_HEURISTIC_RESULTS, lt.matmul_heuristic_result_dtype)
        result_count = np.array(0, np.int32)
        problem = (self._handle, self._matmul_desc, *self._layouts, self._create_preference())
        lt.matmul_algo_get_heuristic(*problem, _MAX_HEURISTIC_RESULTS, candidates.ctypes.data, result_count.ctypes.data)
        usable = [
            candidate
            for candidate in (candidates[index : index + 1] for index in range(result_count))
            if candidate["state"][0] == 0 and (self._thunk.addend is None or _supports_out_of_place(candidate))
        ]
        if not usable:
            raise UnsupportedError(f"cuBLASLt has no algorithm for {self}")
        return usable[min(self._thunk.algorithm_rank, len(usable) - 1)]


def _supports_out_of_place(candidate: np.ndarray) -> bool:
    supported, size_written = np.array(0, np.int32), np.array(0, np.uintp)
    capability = lt.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
    lt.matmul_algo_cap_get_attribute(
        candidate.ctypes.data, capability, supported.ctypes.data, supported.nbytes, size_written.ctypes.data
    )
    return bool(supported)
