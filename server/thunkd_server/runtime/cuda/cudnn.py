"""cuDNN's backend API, through ctypes: NVIDIA publishes no thin Python binding of it."""

import ctypes
import functools
from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

from cuda import pathfinder

from thunkd.errors import ExecutionError


class DescriptorType(IntEnum):
    CONVOLUTION = 1
    ENGINE = 2
    ENGINE_CONFIG = 3
    ENGINE_HEURISTIC = 4
    EXECUTION_PLAN = 5
    CONVOLUTION_FORWARD = 10
    CONVOLUTION_BACKWARD_FILTER = 11
    CONVOLUTION_BACKWARD_DATA = 12
    OPERATION_GRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class ValueType(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    POINTER = 6
    CONVOLUTION_MODE = 7
    HEURISTIC_MODE = 8
    NUMERICAL_NOTE = 11
    DESCRIPTOR = 15
    BEHAVIOR_NOTE = 19


_C_TYPES: dict[ValueType, Any] = {
    **dict.fromkeys(ValueType, ctypes.c_int),
    **dict.fromkeys((ValueType.HANDLE, ValueType.POINTER, ValueType.DESCRIPTOR), ctypes.c_void_p),
    ValueType.INT64: ctypes.c_int64,
    ValueType.FLOAT: ctypes.c_float,
    ValueType.DOUBLE: ctypes.c_double,
}

Attribute = tuple[int, ValueType]
"""A cudnnBackendAttributeName_t, and the type of its values."""


class CudnnError(ExecutionError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.is_unsupported = status // 1000 == 3  # CUDNN_STATUS_NOT_SUPPORTED and its subcodes


@functools.cache
def load_library() -> ctypes.CDLL:
    """Raises RuntimeError if cuDNN is not installed."""
    pathfinder.load_nvidia_dynamic_lib("cudnn")
    library = ctypes.CDLL("libcudnn.so.9")  # the soname now names the loaded library
    pointer, enum, count = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    library.cudnnGetVersion.restype = ctypes.c_size_t
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    library.cudnnSetStream.argtypes = (pointer, pointer)
    library.cudnnBackendSetAttribute.argtypes = (pointer, enum, enum, count, pointer)
    library.cudnnBackendGetAttribute.argtypes = (pointer, enum, enum, count, pointer, pointer)
    library.cudnnBackendExecute.argtypes = (pointer, pointer, pointer)
    for function in (library.cudnnDestroy, library.cudnnBackendFinalize, library.cudnnBackendDestroyDescriptor):
        function.argtypes = (pointer,)
    return library


def call_cudnn(function_name: str, *arguments: Any) -> None:
    library = load_library()
    if status := getattr(library, function_name)(*arguments):
        raise CudnnError(f"{function_name} failed with {library.cudnnGetErrorString(status).decode()}", status)


def create_handle(cleanup: ExitStack) -> int:
    handle = ctypes.c_void_p()
    call_cudnn("cudnnCreate", ctypes.byref(handle))
    cleanup.callback(load_library().cudnnDestroy, handle)
    return handle.value or 0


def create_descriptor(
    cleanup: ExitStack, descriptor_type: DescriptorType, attributes: dict[Attribute, Any] | None = None
) -> int:
    """With `attributes`, each a value or a sequence of values, it is finalized. Without, it can receive a result."""
    descriptor = ctypes.c_void_p()
    call_cudnn("cudnnBackendCreateDescriptor", descriptor_type, ctypes.byref(descriptor))
    cleanup.callback(load_library().cudnnBackendDestroyDescriptor, descriptor)
    if attributes is not None:
        for (name, value_type), value in attributes.items():
            values = value if isinstance(value, Sequence) else [value]
            array = (_C_TYPES[value_type] * len(values))(*values)
            call_cudnn("cudnnBackendSetAttribute", descriptor, name, value_type, len(values), array)
        call_cudnn("cudnnBackendFinalize", descriptor)
    return descriptor.value or 0


def get_attribute(descriptor: int, attribute: Attribute, initial_values: Sequence[int]) -> list[int]:
    """Returns up to len(initial_values) values. For descriptors, those are the empty ones to fill."""
    name, value_type = attribute
    array, count = (_C_TYPES[value_type] * len(initial_values))(*initial_values), ctypes.c_int64()
    call_cudnn("cudnnBackendGetAttribute", descriptor, name, value_type, len(array), ctypes.byref(count), array)
    return array[: count.value]
