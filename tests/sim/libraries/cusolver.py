"""cuSOLVER's dense routines. Outputs that its manual leaves undefined are NaN, or unwritten memory."""

from enum import IntEnum

import numpy as np

from tests.sim.driver.calls import poison_memory, submit_library_call
from tests.sim.driver.queues import lookup_stream
from tests.sim.matrices import MatrixLibrary, factor_lu, factor_qr, get_lapack_function, get_vector, read_pointers
from tests.sim.simulator import simulator


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 2
    INVALID_VALUE = 3
    EXECUTION_FAILED = 6
    INTERNAL_ERROR = 7


library = MatrixLibrary("libcusolver.so.12", "cusolverDn", Status)
library.export_handles()
require = library.require

_MAX_BATCHED_SVD_DIMENSION = 32


class SyevjInfo:
    pass


class GesvdjInfo:
    pass


def _export_info_type(kind):
    library.entry(f"cusolverDnCreate{kind.__name__}", "P")(lambda: simulator.handle(kind()))
    library.entry(f"cusolverDnDestroy{kind.__name__}", "p")(
        lambda handle: simulator.release(simulator.lookup(handle, kind, Status.INVALID_VALUE))
    )


_export_info_type(SyevjInfo)
_export_info_type(GesvdjInfo)


def get_workspace_size(call):
    """Returns an arbitrary workspace size, in elements, that grows with the problem. Tests patch it."""
    return 64 + 2 * call.n * getattr(call, "m", call.n) * getattr(call, "batch", 1)


def _export_routine(names, parameters, query, iterates=False):
    """Exports a routine and its bufferSize.

    The decorated function checks the arguments, and returns a function that processes one matrix.
    """

    def export(prepare):
        query_names = " ".join(f"{name}_bufferSize" for name in names.split())
        library.typed(query_names, query if "*" in query else f"{query} *lwork")(lambda call: get_workspace_size(call))

        @library.typed(names, parameters)
        def run(call):
            required, solve = get_workspace_size(call), prepare(call)
            require(getattr(call, "lwork", required) >= required, f"lwork must be at least {required}")
            require(call.work and call.work % call.dtype.itemsize == 0, "the workspace is null or misaligned")
            if iterates:
                lookup_stream(call.handle.stream).forbid_capture("a routine that waits for its own result")

            def compute():
                poison_memory("the workspace", call.work, required * call.dtype.itemsize)
                for index in range(getattr(call, "batch", 1)):
                    solve(index, get_vector(call, "info", 1, "i4", index))
                poison_memory("the workspace", call.work, required * call.dtype.itemsize)

            submit_library_call(call.name, call.handle.stream, compute)

        return prepare

    return export


def _factor_cholesky(call, a, info, poisons_triangle):
    lower = not call.uplo
    factor, status = get_lapack_function("potrf", a.values)(a.read(), lower=lower, clean=False)
    if poisons_triangle:
        (factor if lower else factor.T)[np.triu_indices(call.n, 1)] = np.nan
    a.write(factor)
    info.write(status)


@_export_routine("potrf", "uplo n a lda work lwork info", "uplo n a lda")
def _potrf(call):
    get_a = library.matrix(call, "a", call.n, call.n)
    return lambda _, info: _factor_cholesky(call, get_a(), info, poisons_triangle=False)


@library.typed("potrfBatched", "uplo n a lda info batch")
def _potrf_batched(call):
    get_a = library.matrix(call, "a", call.n, call.n)

    def compute():
        for index, address in enumerate(read_pointers(call, "a")):
            _factor_cholesky(
                call, get_a(address=address), get_vector(call, "info", 1, "i4", index), poisons_triangle=True
            )

    submit_library_call(call.name, call.handle.stream, compute)


@_export_routine("getrf", "m n a lda work pivots info", "m n a lda")
def _getrf(call):
    get_a = library.matrix(call, "a", call.m, call.n)
    return lambda _, info: factor_lu(get_a(), get_vector(call, "pivots", min(call.m, call.n), "i4"), info)


@_export_routine("geqrf", "m n a lda tau work lwork info", "m n a lda")
def _geqrf(call):
    get_a = library.matrix(call, "a", call.m, call.n)

    def solve(_, info):
        factor_qr(get_a(), get_vector(call, "tau", min(call.m, call.n), call.dtype))
        info.write(0)

    return solve


@_export_routine("orgqr ungqr", "m n k a lda tau work lwork info", "m n k a lda tau")
def _orgqr(call):
    require(call.m >= call.n >= call.k, "m >= n >= k does not hold")
    get_a = library.matrix(call, "a", call.m, call.n)

    def solve(_, info):
        a = get_a()
        a.write(get_lapack_function("orgqr", a.values)(a.read(), get_vector(call, "tau", call.k, call.dtype).read())[0])
        info.write(0)

    return solve


@_export_routine("ormqr unmqr", "side trans m n k a lda tau c ldc work lwork info", "side trans m n k a lda tau c ldc")
def _ormqr(call):
    order = call.n if call.side else call.m
    require(call.k <= order, "there are more reflectors than rows")
    require(call.trans in (0, 2 if call.dtype.kind == "c" else 1), "this transposition does not suit the type")
    get_a, get_c = library.matrix(call, "a", order, call.k), library.matrix(call, "c", call.m, call.n)

    def solve(_, info):
        c, tau = get_c(), get_vector(call, "tau", call.k, call.dtype).read()
        options = "LR"[call.side], "NTC"[call.trans]
        c.write(
            get_lapack_function("ormqr", tau)(*options, np.array(get_a().read()), tau, c.read(), max(call.m, call.n))[0]
        )
        info.write(0)

    return solve


@_export_routine("sytrd hetrd", "uplo n a lda d e tau work lwork info", "uplo n a lda d e tau")
def _sytrd(call):
    get_a = library.matrix(call, "a", call.n, call.n)

    def solve(_, info):
        a = get_a()
        reflectors, *vectors, status = get_lapack_function(call.name[-5:], a.values)(a.read(), lower=not call.uplo)
        a.write(reflectors)
        for name, values in zip(("d", "e", "tau"), vectors, strict=True):
            if len(values):
                get_vector(call, name, len(values), values.dtype).write(values)
        info.write(status)

    return solve


@_export_routine(
    "syevjBatched heevjBatched",
    "jobz uplo n a lda w work lwork info params batch",
    "jobz uplo n a lda w *lwork params batch",
    iterates=True,
)
@_export_routine("syevd heevd", "jobz uplo n a lda w work lwork info", "jobz uplo n a lda w", iterates=True)
def _eigh(call):
    if hasattr(call, "params"):
        simulator.lookup(call.params, SyevjInfo, Status.INVALID_VALUE)
    get_a = library.matrix(call, "a", call.n, call.n)

    def solve(index, info):
        a = get_a(index)
        name = "heevd" if call.dtype.kind == "c" else "syevd"
        values, vectors, status = get_lapack_function(name, a.values)(a.read(), lower=not call.uplo)
        info.write(status)
        if not status:
            get_vector(call, "w", call.n, call.real, index).write(values)
            a.write(vectors if call.jobz else np.nan)

    return solve


def _compute_svd(call, index, info):
    a = library.matrix(call, "a", call.m, call.n)(index)
    u, s, vh = np.linalg.svd(a.read())
    poison_memory("A", a.start, a.end - a.start)
    get_vector(call, "s", len(s), call.real, index).write(s)
    info.write(0)
    return u, vh


@_export_routine("gesvd", "jobu jobvt m n a lda s u ldu v ldv work lwork rwork info", "m n", iterates=True)
def _gesvd(call):
    jobs = chr(call.jobu & 0xFF), chr(call.jobvt & 0xFF)
    require(call.m >= call.n, "gesvd takes no matrix that is wider than tall")
    require(set(jobs) <= set("ASN"), "the simulator has only the jobs A, S and N")
    columns = call.m if jobs[0] == "A" else call.n
    get_u = jobs[0] != "N" and library.matrix(call, "u", call.m, columns)
    get_vt = jobs[1] != "N" and library.matrix(call, "v", call.n, call.n)

    def solve(index, info):
        u, vh = _compute_svd(call, index, info)
        if get_u:
            get_u().write(u[:, :columns])
        if get_vt:
            get_vt().write(vh)

    return solve


@_export_routine(
    "gesvdjBatched",
    "jobz m n a lda s u ldu v ldv work lwork info params batch",
    "jobz m n a lda s u ldu v ldv *lwork params batch",
    iterates=True,
)
@_export_routine(
    "gesvdj",
    "jobz econ m n a lda s u ldu v ldv work lwork info params",
    "jobz econ m n a lda s u ldu v ldv *lwork params",
    iterates=True,
)
def _gesvdj(call):
    simulator.lookup(call.params, GesvdjInfo, Status.INVALID_VALUE)
    require(
        not hasattr(call, "batch") or max(call.m, call.n) <= _MAX_BATCHED_SVD_DIMENSION, "the matrices are too large"
    )
    u_columns, v_columns = [min(call.m, call.n)] * 2 if getattr(call, "econ", 0) else (call.m, call.n)
    get_u, get_v = library.matrix(call, "u", call.m, u_columns), library.matrix(call, "v", call.n, v_columns)

    def solve(index, info):
        u, vh = _compute_svd(call, index, info)
        get_u(index).write(u[:, :u_columns] if call.jobz else np.nan)
        get_v(index).write(vh[:v_columns].conj().T if call.jobz else np.nan)

    return solve
