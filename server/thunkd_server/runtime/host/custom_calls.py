"""Custom calls on the host. All except LAPACK's call back into Python, which nothing else in a run does."""

import ctypes
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_int32, c_size_t, c_void_p
from typing import Any

import numpy as np

from thunkd.errors import CancelledError, Error, ExecutionError, UnsupportedError
from thunkd_server.executable.host_abi import CALL_ENTRY_BYTES
from thunkd_server.executable.thunks import CustomCallThunk, ShapedSlice, Thunk
from thunkd_server.runtime.host import fft, lapack
from thunkd_server.runtime.host.memory import view_memory

ArrayFunction = Callable[[Sequence[np.ndarray], Sequence[np.ndarray], Mapping[str, Any]], None]
"""Takes views of the operands and the results, and the thunk's settings. It fills the results."""


def _write_random_seed(
    operands: Sequence[np.ndarray], results: Sequence[np.ndarray], settings: Mapping[str, Any]
) -> None:
    results[0][()] = secrets.randbits(64)


BUILTIN_CALLS: dict[str, ArrayFunction] = {"fft": fft.compute_fft, "random-seed": _write_random_seed}

AddressFunction = Callable[[Sequence[int]], None]
"""Takes the addresses of the operands, then of the results."""

FFI_HANDLERS: dict[str, Callable[[CustomCallThunk], AddressFunction]] = {}
"""The registered FFI handlers by call target, each specialized for a thunk at load time."""

_StepFunction = ctypes.CFUNCTYPE(None, POINTER(c_size_t), c_int32, c_void_p)


class CallTable:
    """An executable's custom calls, in the layout that lapack.ll reads. `on_error` must stop the run.

    `extra_calls` are call targets for this executable only.
    """

    def __init__(
        self, steps: Sequence[Thunk], on_error: Callable[[Error], None], extra_calls: Mapping[str, ArrayFunction]
    ) -> None:
        self._entries = np.zeros((len(steps), 2), np.uint64)
        self.address = self._entries.ctypes.data
        self._on_error = on_error
        self._callback = _StepFunction(self._call_python)
        self._native_calls: list[lapack.LapackCall] = []
        self._python_calls: dict[int, tuple[CustomCallThunk, AddressFunction]] = {}
        for index, thunk in enumerate(steps):
            if not isinstance(thunk, CustomCallThunk):
                continue
            if thunk.routine in lapack.LAPACK_PARAMETERS:
                self._native_calls.append(lapack.LapackCall(thunk))
                self._entries[index] = self._native_calls[-1].function_address, self._native_calls[-1].plan_address
            else:
                create_call = FFI_HANDLERS.get(thunk.routine)
                call = create_call(thunk) if create_call else HostCustomCall(thunk, BUILTIN_CALLS | dict(extra_calls))
                self._python_calls[self.address + index * CALL_ENTRY_BYTES] = thunk, call
                self._entries[index, 0] = ctypes.cast(self._callback, c_void_p).value or 0

    def _call_python(self, arguments: Sequence[int], _block: int, _local: int) -> None:
        thunk, call = self._python_calls[arguments[0]]
        try:
            call(arguments[1 : 1 + len(thunk.operands) + len(thunk.results)])
        except CancelledError as error:
            self._on_error(error)
        except Exception as error:  # an exception cannot pass through native code
            self._on_error(ExecutionError(f"{thunk.routine} failed: {error}"))


class HostCustomCall:
    """A CustomCallThunk bound to a Python function of NumPy arrays."""

    def __init__(self, thunk: CustomCallThunk, functions: Mapping[str, ArrayFunction] = BUILTIN_CALLS) -> None:
        if thunk.routine not in functions:
            raise UnsupportedError(f"this server has no routine {thunk.routine!r} for the host")
        self.thunk = thunk
        self._function = functions[thunk.routine]
        self._settings = json.loads(thunk.settings)

    def __call__(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the operands, then of the results."""
        arrays = (*self.thunk.operands, *self.thunk.results)
        views = [_view_array(address, array) for address, array in zip(addresses, arrays, strict=True)]
        operand_count = len(self.thunk.operands)
        self._function(views[:operand_count], views[operand_count:], self._settings)


def _view_array(address: int, array: ShapedSlice) -> np.ndarray:
    return np.ndarray(array.type.dims, array.type.dtype.numpy, view_memory(address, array.buffer.size))
