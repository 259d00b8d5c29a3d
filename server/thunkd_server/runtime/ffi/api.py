"""The XLA_FFI_Api function table, which handlers call back into."""

import ctypes
import itertools
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_server.executable.executable import ALIGNMENT
from thunkd_server.runtime.ffi import abi

_UNIMPLEMENTED = 12


@dataclass
class ExecutionContext:
    """A handler's execution context. This base class implements the host's."""

    ordinal: int = 0
    stream: int = 0
    _scratch: dict[int, np.ndarray] = field(default_factory=dict)

    def allocate(self, size: int) -> int:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._scratch[address] = block
        return address

    def free(self, address: int) -> None:
        del self._scratch[address]


class FfiApi:
    """C code refers to contexts, errors and futures by integer handle. Methods are bound by name from abi.FUNCTIONS."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self._handle_counter = itertools.count(1)
        functions = {name: self._create_callback(name, arguments) for name, arguments in abi.FUNCTIONS.items()}
        self._table = abi.Api(version=abi.Version(major=abi.MAJOR_VERSION, minor=abi.MINOR_VERSION), **functions)
        self.address = ctypes.addressof(self._table)

    def create_handle(self, value: Any) -> int:
        handle = next(self._handle_counter)
        self.objects[handle] = value
        return handle

    def pop_error_message(self, error: int) -> str:
        return self.objects.pop(error)[0].value.decode(errors="replace")

    def _create_callback(self, name: str, arguments: Any) -> Any:
        def function(address: int) -> int | None:
            try:
                if arguments is None:
                    raise UnsupportedError(f"thunkd does not have the FFI function {name}")
                return getattr(self, f"_{name}")(arguments.from_address(address))
            except Exception as error:  # an exception cannot pass through native code
                return self.create_handle((ctypes.create_string_buffer(str(error).encode()), _UNIMPLEMENTED))

        return abi.Handler(function)

    def _error_create(self, call: Any) -> int:
        return self.create_handle((ctypes.create_string_buffer(call.message or b""), call.code))

    def _error_get_message(self, call: Any) -> None:
        message, code = self.objects[call.error]
        call.message = ctypes.addressof(message)
        if call.struct_size > type(call).code.offset:
            call.code = code

    def _error_destroy(self, call: Any) -> None:
        self.objects.pop(call.error, None)

    def _stream_get(self, call: Any) -> None:
        call.stream = self.objects[call.context].stream
        if not call.stream:
            raise UnsupportedError("the host has no stream")

    def _device_ordinal_get(self, call: Any) -> None:
        call.ordinal = self.objects[call.context].ordinal

    def _device_memory_allocate(self, call: Any) -> None:
        if call.alignment > ALIGNMENT:
            raise UnsupportedError(f"scratch memory is aligned to {ALIGNMENT} bytes at most")
        call.data = self.objects[call.context].allocate(max(call.size, 1))

    def _device_memory_free(self, call: Any) -> None:
        self.objects[call.context].free(call.data)

    def _future_create(self, call: Any) -> None:
        call.future = self.create_handle(Future())

    def _future_set_available(self, call: Any) -> None:
        self.objects[call.future].set_result(None)

    def _future_set_error(self, call: Any) -> None:
        self.objects[call.future].set_result(call.error)


FFI_API = FfiApi()
