"""Calls of the handlers in shared libraries that were built against XLA's FFI."""

import ctypes
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from thunkd.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from thunkd_proto.dtypes import BY_NAME
from thunkd_server.executable.thunks import CustomCallThunk
from thunkd_server.runtime.ffi import abi
from thunkd_server.runtime.ffi.api import FFI_API, ExecutionContext


class LoadedHandler:
    def __init__(self, library: Path, symbol: str) -> None:
        try:
            self.function = abi.Handler((symbol, ctypes.CDLL(str(library))))
        except (OSError, AttributeError) as error:
            raise InvalidArgumentError(f"cannot load the handler {symbol}: {error}") from error
        metadata = abi.Metadata()
        query = abi.MetadataExtension(kind=abi.METADATA_EXTENSION, metadata=ctypes.addressof(metadata))
        frame = abi.CallFrame(extension=ctypes.addressof(query), api=FFI_API.address, stage=abi.EXECUTE_STAGE)
        if error_handle := self.function(ctypes.addressof(frame)):
            raise UnsupportedError(
                f"the handler {symbol} failed the metadata query: {FFI_API.pop_error_message(error_handle)}"
            )
        # A handler built against a newer header could call past the end of thunkd's XLA_FFI_Api table.
        version = metadata.version.major, metadata.version.minor
        oldest, newest = abi.MIN_SUPPORTED_VERSION, (abi.MAJOR_VERSION, abi.MINOR_VERSION)
        if not oldest <= version <= newest:
            raise UnsupportedError(
                f"the handler {symbol} was built against version {version[0]}.{version[1]} of XLA's FFI, "
                f"and thunkd supports {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
            )
        self.is_capturable = bool(metadata.traits & abi.COMMAND_BUFFER_COMPATIBLE)


class HandlerCall:
    """The call frame of one thunk. Only its addresses change from call to call."""

    def __init__(self, handler: LoadedHandler, thunk: CustomCallThunk, context: ExecutionContext) -> None:
        settings = json.loads(thunk.settings)
        if "attributes" not in settings:
            raise UnsupportedError(f"{thunk.routine} was compiled as a PTX kernel but is an FFI handler")
        self._handler, self._context = handler, context
        self._keepalive: list[Any] = []
        self._buffers = [
            abi.Buffer(dtype=array.type.dtype.value, rank=len(dims), dims=self._encode_array(c_int64, dims))
            for array, dims in zip((*thunk.operands, *thunk.results), settings["dims"], strict=True)
        ]
        self._frame = abi.CallFrame(
            api=FFI_API.address,
            stage=abi.EXECUTE_STAGE,
            operands=self._encode_buffers(self._buffers[: len(thunk.operands)]),
            results=self._encode_buffers(self._buffers[len(thunk.operands) :]),
            attributes=self._encode_dictionary(settings["attributes"]),
        )

    def __call__(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the operands, then of the results."""
        for buffer, address in zip(self._buffers, addresses, strict=True):
            buffer.data = address
        frame = self._frame
        frame.context, frame.future = FFI_API.create_handle(self._context), None
        error_handle = self._handler.function(ctypes.addressof(frame))
        if frame.future and not error_handle:
            error_handle = FFI_API.objects[frame.future].result()
            del FFI_API.objects[frame.future]
        del FFI_API.objects[frame.context]
        if error_handle:
            raise ExecutionError(FFI_API.pop_error_message(error_handle))

    def _keep_alive(self, value: Any) -> int:
        self._keepalive.append(value)
        return ctypes.addressof(value)

    def _encode_array(self, element_type: Any, values: Iterable[int]) -> int:
        values = list(values)
        return self._keep_alive((element_type * len(values))(*values))

    def _encode_bytes(self, data: bytes) -> int:
        """Aligned for any element type."""
        words = (c_int64 * (len(data) // 8 + 1))()
        ctypes.memmove(words, data, len(data))
        return self._keep_alive(words)

    def _encode_span(self, data: bytes) -> int:
        return self._keep_alive(abi.ByteSpan(self._encode_bytes(data), len(data)))

    def _encode_buffers(self, buffers: Sequence[Any]) -> Any:
        kinds = self._encode_array(c_int, [abi.BUFFER] * len(buffers))
        return abi.Buffers(
            size=len(buffers), kinds=kinds, buffers=self._encode_array(c_void_p, map(ctypes.addressof, buffers))
        )

    def _encode_dictionary(self, attributes: Mapping[str, Sequence[Any]]) -> Any:
        names = sorted(attributes)  # handlers rely on this order
        return abi.Attributes(
            size=len(names),
            kinds=self._encode_array(c_int, (abi.ATTRIBUTE_KINDS[attributes[name][0]] for name in names)),
            names=self._encode_array(c_void_p, (self._encode_span(name.encode()) for name in names)),
            values=self._encode_array(c_void_p, (self._encode_attribute(*attributes[name]) for name in names)),
        )

    def _encode_attribute(self, kind: str, value: Any, type_name: str = "") -> int:
        if kind == "dictionary":
            return self._keep_alive(self._encode_dictionary(value))
        data = bytes.fromhex(value)
        if kind == "string":
            return self._encode_span(data)
        dtype = BY_NAME[type_name]
        if kind == "scalar":
            return self._keep_alive(abi.Scalar(dtype.value, self._encode_bytes(data)))
        return self._keep_alive(abi.Array(dtype.value, len(data) // dtype.itemsize, self._encode_bytes(data)))


def create_host_call(
    handler: LoadedHandler, fills_results: bool, thunk: CustomCallThunk
) -> Callable[[Sequence[int]], None]:
    """Returns a function of the arrays' addresses.

    Unless `fills_results` is set, it zeroes the results that alias no operand, so that no stale data leaks.
    """
    call, operand_count = HandlerCall(handler, thunk, ExecutionContext()), len(thunk.operands)

    def clear_and_call(addresses: Sequence[int]) -> None:
        for result, address in zip(thunk.results, addresses[operand_count:], strict=True):
            if address not in addresses[:operand_count]:
                ctypes.memset(address, 0, result.buffer.size)
        call(addresses)

    return call if fills_results else clear_and_call
