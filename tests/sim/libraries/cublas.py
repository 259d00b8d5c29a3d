"""cuBLAS: triangular solves, and the batched LU and QR."""

import ctypes

import numpy as np

from tests.sim.driver.calls import DeviceArray, poison_memory, submit_library_call
from tests.sim.errors import Fault
from tests.sim.libraries.cublaslt import Status
from tests.sim.library import intern_c_string, write_value
from tests.sim.matrices import MatrixLibrary, factor_lu, factor_qr, get_vector, read_pointers
from tests.sim.memory import view_host_bytes
from tests.sim.simulator import simulator

library = MatrixLibrary("libcublas.so.13", "cublas", Status)
library.export_handles("_v2")

_TRSM_PARAMETERS = "side uplo trans diag m n alpha a lda b ldb"


@library.entry("cublasGetStatusName", "i", returns=ctypes.c_size_t)
def _get_status_name(status):
    return intern_c_string(f"CUBLAS_STATUS_{Status(status).name}")


@library.entry("cublasGetStatusString", "i", returns=ctypes.c_size_t)
def _get_status_string(status):
    return intern_c_string(simulator.reasons.get(status, Status(status).name))


@library.entry("cublasSetWorkspace_v2", "ppp")
def _set_workspace(handle, address, size):
    library.require(address % 256 == 0, "the workspace must be aligned to 256 bytes")
    library.lookup(handle).workspace = address, size


def _submit_with_workspace(call, compute):
    address, size = call.handle.workspace
    library.require(size >= 16 << 10, "without a workspace cuBLAS allocates one, which a graph's body cannot hold")

    def run():
        poison_memory("the workspace", address, size)
        compute()

    submit_library_call(call.name, call.handle.stream, run)


def _make_triangular_solver(call):
    """Returns a function that solves the triangular system at `a_address` and `b_address`."""
    from scipy.linalg import get_blas_funcs

    order = call.n if call.side else call.m
    get_a, get_b = library.matrix(call, "a", order, order), library.matrix(call, "b", call.m, call.n)
    alpha = view_host_bytes(call.alpha, call.dtype.itemsize).view(call.dtype).item()

    def solve(a_address, b_address):
        a, b = get_a(address=a_address), get_b(address=b_address)
        if a.overlaps(b):
            raise Fault("race: A overlaps B")
        trsm = get_blas_funcs("trsm", (b.values,))
        b.write(trsm(alpha, np.array(a.read()), b.read(), call.side, not call.uplo, call.trans, call.diag))

    return solve


@library.typed("trsm_v2", _TRSM_PARAMETERS)
def _trsm(call):
    solve = _make_triangular_solver(call)
    _submit_with_workspace(call, lambda: solve(call.a, call.b))


@library.typed("trsmBatched", f"{_TRSM_PARAMETERS} batch")
def _trsm_batched(call):
    solve = _make_triangular_solver(call)
    _submit_with_workspace(call, lambda: list(map(solve, read_pointers(call, "a"), read_pointers(call, "b"))))


@library.typed("getrfBatched", "n a lda pivots info batch")
def _getrf_batched(call):
    get_a = library.matrix(call, "a", call.n, call.n)

    def compute():
        for index, address in enumerate(read_pointers(call, "a")):
            pivots, info = get_vector(call, "pivots", call.n, "i4", index), get_vector(call, "info", 1, "i4", index)
            factor_lu(get_a(address=address), pivots, info)

    _submit_with_workspace(call, compute)


@library.typed("geqrfBatched", "m n a lda tau info batch")
def _geqrf_batched(call):
    get_a = library.matrix(call, "a", call.m, call.n)
    library.require(call.info and not simulator.memory.find(call.info), "this function's info is on the host")
    write_value(call.info, 0, ctypes.c_int)

    def compute():
        for a, tau in zip(read_pointers(call, "a"), read_pointers(call, "tau"), strict=True):
            factor_qr(get_a(address=a), DeviceArray("tau", tau, call.dtype, (min(call.m, call.n),)))

    _submit_with_workspace(call, compute)
