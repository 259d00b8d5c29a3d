"""Shared by the fake cuSOLVER, cuBLAS and cuSPARSE: handles, per-type entry points and column-major arrays."""

import functools
from types import SimpleNamespace

import numpy as np

from tests.sim import errors
from tests.sim.driver.api import require_context
from tests.sim.driver.calls import DeviceArray
from tests.sim.driver.queues import forbid_during_capture
from tests.sim.library import Library
from tests.sim.simulator import simulator

DTYPES = {"S": np.dtype("f4"), "D": np.dtype("f8"), "C": np.dtype("c8"), "Z": np.dtype("c16")}
_INTEGER_PARAMETERS = "m n k nrhs batch lwork uplo side trans diag jobz econ jobu jobvt lda ldb ldc ldu ldv"
_SIGNATURE_LETTERS = {**dict.fromkeys(_INTEGER_PARAMETERS.split(), "i"), "*lwork": "I", "*bytes": "P"}


class Handle:
    stream = 0
    workspace = 0, 0  # Its address and size.


class MatrixLibrary(Library):
    def __init__(self, soname, prefix, status):
        failed = status.EXECUTION_FAILED
        super().__init__(soname, status.INTERNAL_ERROR, lambda code: code if isinstance(code, status) else failed)
        self.prefix = prefix
        self.status = status
        self.require = functools.partial(errors.require, code=status.INVALID_VALUE)

    def lookup(self, handle):
        return simulator.lookup(handle, Handle, self.status.NOT_INITIALIZED)

    def export_handles(self, suffix=""):
        @self.entry(f"{self.prefix}Create{suffix}", "P", check=require_context)
        def create():
            forbid_during_capture("making a handle")
            return simulator.handle(Handle())

        @self.entry(f"{self.prefix}SetStream{suffix}", "pp")
        def set_stream(handle, stream):
            self.lookup(handle).stream, self.lookup(handle).workspace = stream, Handle.workspace

        self.entry(f"{self.prefix}Destroy{suffix}", "p")(lambda handle: simulator.release(self.lookup(handle)))

    def typed(self, names, parameters):
        """Exports a function for each of S, D, C and Z. `names` is one name, or the real and the complex one.

        The function receives one object with the parameters by name, and `name`, `dtype`, `real` and `handle`. Its
        return value is written to the parameter that is prefixed with `*`.
        """
        signature = "p" + "".join(_SIGNATURE_LETTERS.get(name, "p") for name in parameters.split())
        parameters = [name for name in parameters.split() if not name.startswith("*")]

        def export(function):
            def call(name, dtype, handle, *values):
                arguments = dict(zip(parameters, values, strict=True))
                self._check_arguments(arguments)
                real = np.finfo(dtype).dtype
                return function(
                    SimpleNamespace(name=name, dtype=dtype, real=real, handle=self.lookup(handle), **arguments)
                )

            for letter, dtype in DTYPES.items():
                name = f"{self.prefix}{letter}{names.split()[-(dtype.kind == 'c')]}"
                self.entry(name, signature, check=require_context)(functools.partial(call, name, dtype))
            return function

        return export

    def _check_arguments(self, arguments):
        for name, value_count in {"uplo": 2, "side": 2, "diag": 2, "jobz": 2, "econ": 2, "trans": 3}.items():
            self.require(0 <= arguments.get(name, 0) < value_count, f"{name} is out of range")
        self.require(
            all(arguments.get(name, 1) > 0 for name in ("m", "n", "k", "nrhs", "batch")), "a size is not positive"
        )

    def matrix(self, call, name, row_count, column_count):
        """Returns a getter for the matrix parameter `name`, to call when the work runs. A batch is contiguous."""
        leading_dimension = getattr(call, f"ld{name}")
        self.require(
            leading_dimension >= row_count, f"the leading dimension of {name} is {leading_dimension}, below {row_count}"
        )

        def get_matrix(index=0, address=None):
            address = address or getattr(call, name) + index * leading_dimension * column_count * call.dtype.itemsize
            return DeviceArray(name, address, call.dtype, (row_count, column_count), (1, leading_dimension))

        return get_matrix


def get_vector(call, name, length, dtype, index=0):
    return DeviceArray(name, getattr(call, name) + index * length * np.dtype(dtype).itemsize, dtype, (length,))


def read_pointers(call, name):
    return get_vector(call, name, call.batch, "u8").read().tolist()


def get_lapack_function(name, array):
    from scipy.linalg import get_lapack_funcs  # Only the processes that use it pay for the import.

    return get_lapack_funcs(name, (array,))


def factor_lu(a, pivots, info):
    factors, swaps, status = get_lapack_function("getrf", a.values)(a.read())
    a.write(factors)
    pivots.write(swaps + 1)
    info.write(status)


def factor_qr(a, tau):
    factors, scales, *_ = get_lapack_function("geqrf", a.values)(a.read())
    a.write(factors)
    tau.write(scales)
