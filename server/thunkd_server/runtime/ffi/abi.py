"""The structures of XLA's FFI C API (xla/ffi/api/c_api.h), for ctypes."""

import ctypes
from ctypes import c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

MAJOR_VERSION, MINOR_VERSION = 0, 6  # of the header whose table FUNCTIONS lists
MIN_SUPPORTED_VERSION = 0, 1  # as in XLA
BUFFER = 1
METADATA_EXTENSION = 1
EXECUTE_STAGE = 3
COMMAND_BUFFER_COMPATIBLE = 1
ATTRIBUTE_KINDS = {"array": 1, "dictionary": 2, "scalar": 3, "string": 4}


def _define_struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _define_sized_struct(*, last_sized_field: str = "", **fields: Any) -> Any:
    """Defines a struct whose leading `struct_size` is the end offset of its last field, without trailing padding."""
    struct = _define_struct(struct_size=c_size_t, **fields)
    last_field = getattr(struct, last_sized_field or list(fields)[-1])

    def initialize(self: Any, **values: Any) -> None:
        ctypes.Structure.__init__(self, struct_size=last_field.offset + last_field.size, **values)

    struct.__init__ = initialize
    return struct


def _define_extensible_struct(**fields: Any) -> Any:
    return _define_sized_struct(extension=c_void_p, **fields)


ByteSpan = _define_struct(data=c_void_p, size=c_size_t)
Scalar = _define_struct(dtype=c_int, data=c_void_p)
Array = _define_struct(dtype=c_int, size=c_size_t, data=c_void_p)

Version = _define_extensible_struct(major=c_int, minor=c_int)
Buffer = _define_extensible_struct(dtype=c_int, data=c_void_p, rank=c_int64, dims=c_void_p)
Buffers = _define_extensible_struct(size=c_int64, kinds=c_void_p, buffers=c_void_p)
Attributes = _define_extensible_struct(size=c_int64, kinds=c_void_p, names=c_void_p, values=c_void_p)
CallFrame = _define_extensible_struct(
    api=c_void_p,
    context=c_void_p,
    stage=c_int,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
    future=c_void_p,
    last_sized_field="attributes",
)
Metadata = _define_sized_struct(version=Version, traits=c_uint32, state_type=c_int64)
MetadataExtension = _define_sized_struct(kind=c_int, next=c_void_p, metadata=c_void_p)

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)
"""Takes a call frame, and returns an error or null. Each function of the API has this type too."""

# The API's functions in order, each with its arguments; None for those that thunkd lacks.
FUNCTIONS = {
    "error_create": _define_extensible_struct(message=c_char_p, code=c_int),
    "error_get_message": _define_extensible_struct(
        error=c_void_p, message=c_void_p, code=c_int
    ),  # only later headers have `code`
    "error_destroy": _define_extensible_struct(error=c_void_p),
    "handler_register": None,
    "stream_get": _define_extensible_struct(context=c_void_p, stream=c_void_p),
    "type_register": None,
    "execution_context_get": None,
    "state_set": None,
    "state_get": None,
    "device_memory_allocate": _define_extensible_struct(
        context=c_void_p, size=c_size_t, alignment=c_size_t, data=c_void_p
    ),
    "device_memory_free": _define_extensible_struct(context=c_void_p, size=c_size_t, data=c_void_p),
    "thread_pool_schedule": None,
    "thread_pool_num_threads": None,
    "future_create": _define_extensible_struct(future=c_void_p),
    "future_set_available": _define_extensible_struct(future=c_void_p),
    "future_set_error": _define_extensible_struct(future=c_void_p, error=c_void_p),
    "run_id_get": None,
    "device_ordinal_get": _define_extensible_struct(context=c_void_p, ordinal=c_int32),
    "invoke_context_find_extension": None,
    "custom_options_get": None,
    "logical_device_info_get": None,
}
Api = _define_extensible_struct(version=Version, internal=c_void_p, **dict.fromkeys(FUNCTIONS, Handler))
