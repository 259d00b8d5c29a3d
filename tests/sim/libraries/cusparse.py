"""cuSPARSE: the tridiagonal solver."""

import ctypes
from enum import IntEnum

from tests.sim.driver.calls import poison_memory, submit_library_call
from tests.sim.errors import Fault
from tests.sim.library import intern_c_string
from tests.sim.matrices import MatrixLibrary, get_lapack_function, get_vector
from tests.sim.simulator import simulator


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 2
    INVALID_VALUE = 3
    EXECUTION_FAILED = 6
    INTERNAL_ERROR = 7


library = MatrixLibrary("libcusparse.so.12", "cusparse", Status)
library.export_handles()


@library.entry("cusparseGetErrorName", "i", returns=ctypes.c_size_t)
def _get_error_name(status):
    return intern_c_string(f"CUSPARSE_STATUS_{Status(status).name}")


@library.entry("cusparseGetErrorString", "i", returns=ctypes.c_size_t)
def _get_error_string(status):
    return intern_c_string(simulator.reasons.get(status, Status(status).name))


@library.typed("gtsv2_bufferSizeExt", "m n dl d du b ldb *bytes")
def _get_buffer_size(call):
    library.require(call.m >= 3, "a system needs at least three rows")
    return (4 + call.n) * call.m * call.dtype.itemsize


@library.typed("gtsv2", "m n dl d du b ldb work")
def _gtsv2(call):
    library.require(call.work and call.work % 128 == 0, "the buffer must be aligned to 128 bytes")
    size, get_b = _get_buffer_size(call), library.matrix(call, "b", call.m, call.n)

    def compute():
        poison_memory("the buffer", call.work, size)
        lower, diagonal, upper = (get_vector(call, name, call.m, call.dtype).read() for name in ("dl", "d", "du"))
        if lower[0] or upper[-1]:
            raise Fault("the first of dl and the last of du must be zero")
        b = get_b()
        *_, x, info = get_lapack_function("gtsv", diagonal)(lower[1:], diagonal, upper[:-1], b.read())
        b.write(float("nan") if info else x)

    submit_library_call(call.name, call.handle.stream, compute)
