"""Linear algebra by cuSOLVER, cuBLAS and cuSPARSE. Import this only when it is needed: nvmath is optional."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from nvmath.bindings import cublas, cusolver, cusolverDn, cusparse

from thunkd.errors import ExecutionError
from thunkd_server.executable.executable import ALIGNMENT
from thunkd_server.executable.solver_call import SolverCall, get_lapack_name
from thunkd_server.executable.thunks import BufferSlice, CustomCallThunk
from thunkd_server.runtime.cuda import dynamic_slices
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import (
    CustomCallHandler,
    LibraryWorkspace,
    convert_library_errors,
    destroy_ignoring_errors,
)
from thunkd_server.runtime.cuda.kernels import KernelCache

_ERRORS = (cublas.cuBLASError, cusolver.cuSOLVERError, cusparse.cuSPARSEError)
_LIBRARY_NAMES = {cublas: "cuBLAS", cusolverDn: "cuSOLVER", cusparse: "cuSPARSE"}

# LAPACK's letters as the enumerations that these libraries take. gesvd's `job` stays a letter.
_ENUMERATIONS = {"uplo": "LU", "side": "LR", "trans": "NTC", "diag": "NU", "jobz": "NV"}

_MAX_BATCHED_JACOBI_DIMENSION = 32
_MAX_CAPTURED_CALLS = 16


@dataclass(frozen=True)
class _SolverSignature:
    """The signature of one library function. A parameter `a[]` is a device pointer array with one entry per matrix."""

    library: ModuleType
    parameters: str
    query_parameters: str = ""  # the parameters of the function that gives the size of the workspace
    suffix: str = ""


def _create_cusolver_signature(query: str) -> _SolverSignature:
    return _SolverSignature(cusolverDn, f"{query} work lwork info", query)


_UNBATCHED_SIGNATURES = {
    "potrf": _create_cusolver_signature("uplo n a n"),
    "getrf": _SolverSignature(cusolverDn, "m n a m work ipiv info", "m n a m"),
    "geqrf": _SolverSignature(cusolverDn, "m n a m tau work lwork info", "m n a m"),
    "orgqr": _create_cusolver_signature("m n k a m tau"),
    "ormqr": _create_cusolver_signature("side trans m n k a lda tau c m"),
    "syevd": _create_cusolver_signature("jobz uplo n a n w"),
    "sytrd": _create_cusolver_signature("uplo n a n d e tau"),
    "gesvd": _SolverSignature(cusolverDn, "job job m n a m s u ldu vt ldvt work lwork null info", "m n"),
    "gesvdj": _SolverSignature(
        cusolverDn, "jobz econ m n a m s u m v n work lwork info params", "jobz econ m n a m s u m v n params"
    ),
    "trsm": _SolverSignature(cublas, "side uplo trans diag m n one a lda b m"),
    "gtsv": _SolverSignature(cusparse, "n nrhs dl d du b n work", "n nrhs dl d du b n", "2"),
}
_BATCHED_SIGNATURES = {
    "potrf": _SolverSignature(cusolverDn, "uplo n a[] n info batch", suffix="_batched"),
    "getrf": _SolverSignature(cublas, "n a[] n ipiv info batch", suffix="_batched"),
    "geqrf": _SolverSignature(cublas, "m n a[] m tau[] host_info batch", suffix="_batched"),
    "trsm": _SolverSignature(cublas, "side uplo trans diag m n one a[] lda b[] m batch", suffix="_batched"),
    "syevd": _SolverSignature(
        cusolverDn, "jobz uplo n a n w work lwork info params batch", "jobz uplo n a n w params batch", "_batched"
    ),
    "gesvdj": _SolverSignature(
        cusolverDn,
        "jobz m n a m s u m v n work lwork info params batch",
        "jobz m n a m s u m v n params batch",
        "_batched",
    ),
}

# The others are iterative, and synchronize with the device to test for convergence.
_DIRECT_SOLVERS = ("potrf", "getrf", "geqrf", "orgqr", "ormqr", "trsm", "gtsv")


def _should_batch(routine: str, call: SolverCall) -> bool:
    """The batched functions give each matrix a small part of the device, so they suit many small ones."""
    dimensions = {int(call.arguments[name]) for name in ("m", "n") if name in call.arguments}
    if call.batch == 1 or routine not in _BATCHED_SIGNATURES or (routine == "getrf" and len(dimensions) > 1):
        return False
    if routine in ("syevd", "gesvdj"):
        return max(dimensions) <= _MAX_BATCHED_JACOBI_DIMENSION
    return max(dimensions) <= 128 * call.batch


class _LibraryHandles(dict[ModuleType, int]):
    """One GPU's handle of each library, made when it is first needed."""

    def __init__(self, gpu: CudaContext) -> None:
        self._gpu = gpu

    def __missing__(self, library: ModuleType) -> int:
        self[library] = library.create()
        self._gpu.cleanup.callback(destroy_ignoring_errors, _ERRORS, library.destroy, self[library])
        return self[library]


class SolverHandler(CustomCallHandler):
    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self._thunk, self._call = thunk, SolverCall.from_thunk(thunk)
        batched = _should_batch(thunk.routine, self._call)
        self._signature = (_BATCHED_SIGNATURES if batched else _UNBATCHED_SIGNATURES)[thunk.routine]
        self._call_count = 1 if batched else self._call.batch
        self.capturable = thunk.routine in _DIRECT_SOLVERS and self._call_count <= _MAX_CAPTURED_CALLS
        # An iteration that fails may leave its results unwritten, and cuBLAS gives QR's info on the host.
        self.fills_results = thunk.routine in _DIRECT_SOLVERS and "host_info" not in self._signature.parameters

        dtype = thunk.operands[0].type.dtype
        name = get_lapack_name(thunk.routine, dtype)
        self._name = (name.replace("evd", "evj") if batched else name) + self._signature.suffix
        self._host_scalars = {"one": np.array(1, dtype.numpy), "host_info": np.array(0, np.int32)}
        self._values = self._get_constant_arguments()
        self._pointer_array_names = [
            parameter[:-2] for parameter in self._signature.parameters.split() if parameter.endswith("[]")
        ]
        self._pointer_array_bytes = 8 * self._call.batch + -8 * self._call.batch % ALIGNMENT
        self._kernels = gpu.get_resource(KernelCache)
        if self._pointer_array_names:
            self._kernels.get_helper("windows.ptx", "fill_tables")  # a module cannot be loaded during a capture
        with convert_library_errors(_LIBRARY_NAMES[self._signature.library], self._name, _ERRORS):
            self._handle = gpu.get_resource(_LibraryHandles)[self._signature.library]
            if "params" in self._signature.parameters:
                self._values["params"] = gpu.get_resource(
                    _create_gesvdj_params if thunk.routine == "gesvdj" else _create_syevj_params
                )
            required_bytes = self._query_workspace_bytes(dtype.itemsize)
        self._workspace = LibraryWorkspace(
            thunk, len(self._pointer_array_names) * self._pointer_array_bytes + required_bytes
        )

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        library, addresses = self._signature.library, (*operands, *results)
        base_addresses = {name: addresses[index] for name, index in self._call.arrays.items()}
        strides = {name: self._call.get_batch_stride(self._thunk, name) for name in base_addresses}
        start = self._workspace.address or workspace
        pointer_arrays = {
            f"{name}[]": start + index * self._pointer_array_bytes
            for index, name in enumerate(self._pointer_array_names)
        }
        work = start + len(pointer_arrays) * self._pointer_array_bytes
        if pointer_arrays:
            dynamic_addresses = [
                dynamic_slices.DynamicAddress(BufferSlice(0, base_addresses[name], 0), batch_stride=strides[name])
                for name in self._pointer_array_names
            ]
            entries = [BufferSlice(0, pointer_array, 8 * self._call.batch) for pointer_array in pointer_arrays.values()]
            dynamic_slices.create_pointer_array_launch(
                self._kernels, self._thunk, entries, dynamic_addresses
            ).enqueue_on(stream, bases=[0])
        try:
            library.set_stream(self._handle, stream)
            if library is cublas:  # setting the stream discards the workspace
                cublas.set_workspace(self._handle, work, start + self._workspace.size - work)
            for batch_index in range(self._call_count):
                arrays = {
                    name: base_address + batch_index * strides[name] for name, base_address in base_addresses.items()
                }
                self._call_library(self._name, self._signature.parameters, {**arrays, **pointer_arrays, "work": work})
        except _ERRORS as error:
            raise ExecutionError(f"{_LIBRARY_NAMES[library]} failed in {self._name}: {error}") from error

    def close(self) -> None:
        self._workspace.close()

    def _get_constant_arguments(self) -> dict[str, int]:
        values = {"null": 0, "batch": self._call.batch}
        values |= {name: scalar.ctypes.data for name, scalar in self._host_scalars.items()}
        for name, value in self._call.arguments.items():
            if isinstance(value, str):
                value = _ENUMERATIONS[name].index(value) if name in _ENUMERATIONS else ord(value)
            values[name] = value
        return values

    def _query_workspace_bytes(self, itemsize: int) -> int:
        """The bytes of workspace that the function needs."""
        if not self._signature.query_parameters:
            return ALIGNMENT
        null_pointers = dict.fromkeys(self._call.arrays, 0)
        if self._signature.library is cusparse:
            return self._call_library(f"{self._name}_buffer_size_ext", self._signature.query_parameters, null_pointers)
        self._values["lwork"] = self._call_library(
            f"{self._name}_buffer_size", self._signature.query_parameters, null_pointers
        )
        return self._values["lwork"] * itemsize

    def _call_library(self, function: str, parameters: str, addresses: dict[str, int]) -> Any:
        values = {**self._values, **addresses}
        return getattr(self._signature.library, function)(self._handle, *(values[name] for name in parameters.split()))


def _create_gesvdj_params(gpu: CudaContext) -> int:
    params = cusolverDn.create_gesvdj_info()
    gpu.cleanup.callback(destroy_ignoring_errors, _ERRORS, cusolverDn.destroy_gesvdj_info, params)
    return params


def _create_syevj_params(gpu: CudaContext) -> int:
    params = cusolverDn.create_syevj_info()
    gpu.cleanup.callback(destroy_ignoring_errors, _ERRORS, cusolverDn.destroy_syevj_info, params)
    return params
