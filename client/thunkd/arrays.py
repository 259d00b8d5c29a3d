"""Array types, and the conversion of users' values to dense row-major bytes."""

import math
from typing import Any, NamedTuple

import numpy as np

from thunkd.errors import InvalidArgumentError
from thunkd_proto import service_pb2 as pb
from thunkd_proto.dtypes import BY_NUMPY, ELEMENT_TYPES, DType

# As in JAX.
_SCALAR_DEFAULTS = {bool: DType.PRED, int: DType.S32, float: DType.F32, complex: DType.C64}
_DTYPE_BY_PROTO_VALUE = {dtype.value: dtype for dtype in ELEMENT_TYPES}
_MAX_RANK = 64


class ArrayType(NamedTuple):
    element_type: DType
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.element_type.numpy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_type.itemsize

    def __repr__(self) -> str:
        return f"{self.element_type}[{','.join(map(str, self.shape))}]"

    @staticmethod
    def from_array(array: np.ndarray) -> "ArrayType":
        try:
            return ArrayType(BY_NUMPY[array.dtype], array.shape)
        except KeyError:
            message = f"expected an array of numbers that HLO has a type for, not of {array.dtype}"
            raise InvalidArgumentError(message) from None

    @staticmethod
    def from_proto(message: pb.ArrayType) -> "ArrayType":
        element_type = _DTYPE_BY_PROTO_VALUE.get(message.element_type)
        if element_type is None:
            raise InvalidArgumentError(f"unknown element type {message.element_type}")
        shape = tuple(message.dims)
        if len(shape) > _MAX_RANK or (shape and min(shape) < 0):
            raise InvalidArgumentError(f"an array has at most {_MAX_RANK} dimensions, and none is negative")
        return ArrayType(element_type, shape)

    def to_proto(self) -> pb.ArrayType:
        return pb.ArrayType(element_type=self.element_type.value, dims=self.shape)


def to_array(value: Any, scalar_type: DType | None = None) -> np.ndarray:
    """`value` in native byte order. A Python scalar takes `scalar_type`, unless that would change its kind."""
    try:
        if type(value) in _SCALAR_DEFAULTS:
            is_representable = scalar_type is not None and _can_represent(scalar_type, type(value))
            dtype = scalar_type if scalar_type and is_representable else _SCALAR_DEFAULTS[type(value)]
            return np.array(value, dtype.numpy)
        # Where both exist, __array__ knows the types of ml_dtypes and DLPack does not.
        only_dlpack = not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot make an array of this {type(value).__name__}: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _can_represent(dtype: DType, python_type: type) -> bool:
    if python_type is complex:
        return dtype.is_complex
    if python_type is float:
        return dtype.is_float or dtype.is_complex
    return python_type is bool or dtype is not DType.PRED


def get_byte_view(array: np.ndarray) -> memoryview:
    """A view of the array's bytes, or of a row-major copy if it is strided."""
    return array.ravel().view(np.uint8).data


def create_type_mismatch_error(position: int, expected: ArrayType, actual: ArrayType) -> InvalidArgumentError:
    return InvalidArgumentError(f"argument {position} must be {expected}, not {actual}")


def create_argument_count_error(expected: int, actual: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"the executable takes {expected} argument{'s' * (expected != 1)}, not {actual}")
