"""LAPACK and BLAS, as SciPy ships them. A call is planned at load, and lapack.ll runs it without entering Python."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_void_p, py_object

import numpy as np

from thunkd_server.executable.solver_call import SolverCall, get_lapack_name
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.host.thread_pool import get_native_symbols

LAPACK_PARAMETERS = {
    "potrf": "uplo n a n info",
    "getrf": "m n a m ipiv info",
    "geqrf": "m n a m tau work lwork info",
    "geqp3": "m n a m jpvt tau work lwork rwork info",
    "orgqr": "m n k a m tau work lwork info",
    "ormqr": "side trans m n k a lda tau c m work lwork info",
    "trsm": "side uplo trans diag m n one a lda b m",
    "gtsv": "n nrhs dl d du b n info",
    "syevd": "jobz uplo n a n w work lwork rwork lrwork iwork liwork info",
    "sytrd": "uplo n a n d e tau work lwork info",
    "gehrd": "n ilo ihi a n tau work lwork info",
    "gesdd": "job m n a m s u ldu vt ldvt work lwork rwork iwork info",
    "gesvd": "job job m n a m s u ldu vt ldvt work lwork rwork info",
    "geev": "jobvl jobvr n a n w wr wi vl n vr n work lwork rwork info",
    "gees": "jobvs sort null n a n sdim w wr wi vs n work lwork rwork null info",
}
_REAL_ONLY_PARAMETERS = {"geev": ("wr", "wi"), "gees": ("wr", "wi")}
_COMPLEX_ONLY_PARAMETERS = {"geev": ("w", "rwork"), "gees": ("w", "rwork")}

_MAX_PARAMETERS = 16
_get_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _get_function_address(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # here, since the import takes longer than most compiles

    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    return _get_capsule_pointer(capsule, _get_capsule_name(capsule))


class LapackCall:
    """`function_address` and `plan_address` form one entry of an executable's call table."""

    def __init__(self, thunk: CustomCallThunk) -> None:
        self._thunk, self._call = thunk, SolverCall.from_thunk(thunk)
        self._dtype = thunk.operands[0].type.dtype
        self._scalars: list[np.ndarray] = []
        omitted = _REAL_ONLY_PARAMETERS.get(thunk.routine, ())
        if not self._dtype.is_complex:
            omitted = _COMPLEX_ONLY_PARAMETERS.get(thunk.routine, ("rwork", "lrwork"))
        parameters = [
            self._encode_parameter(name) for name in LAPACK_PARAMETERS[thunk.routine].split() if name not in omitted
        ]
        header = _get_function_address(get_lapack_name(thunk.routine, self._dtype)), self._call.batch, self._call.blocks
        self._plan_words = (c_int64 * (len(header) + 4 * _MAX_PARAMETERS))(*header, *itertools.chain(*parameters))
        self.function_address = get_native_symbols()["thunkd_lapack"]
        self.plan_address = ctypes.addressof(self._plan_words)

    def run(self, addresses: Sequence[int]) -> None:
        """Runs the call outside any executable. `addresses` are those of the operands, results and workspace."""
        entry = (c_size_t * 2)(self.function_address, self.plan_address)
        arguments = (c_size_t * (1 + len(addresses)))(ctypes.addressof(entry), *addresses)
        for block in range(self._call.blocks):
            ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_void_p)(self.function_address)(arguments, block, None)

    def _encode_parameter(self, name: str) -> tuple[int, int, int, int]:
        call, thunk = self._call, self._thunk
        if name in call.arrays:
            return 1 + call.arrays[name], 0, call.get_batch_stride(thunk, name), 0
        if name in call.work:
            offset = sum(call.work[other] for other in itertools.takewhile(name.__ne__, call.work))
            return 1 + len(thunk.operands) + len(thunk.results), offset, 0, call.block_bytes
        if name == "null":
            return 0, 0, 0, 0
        if name == "one":
            self._scalars.append(np.array(1, self._dtype.numpy))
        else:
            value = call.arguments[name]
            self._scalars.append(np.array(value, "S2" if isinstance(value, str) else np.int32))
        return 0, self._scalars[-1].ctypes.data, 0, 0
