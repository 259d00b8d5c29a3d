"""The element types, shared by the client, the compiler and the runtimes."""

import enum
import functools
import sys
from typing import Any

import numpy as np


class DType(enum.Enum):
    """An element type. Its value is XLA's PrimitiveType number; 4-bit integers take a byte each, as in NumPy."""

    PRED = 1, "pred", 1, "bool"
    S4 = 21, "signed", 4, "int4"
    S8 = 2, "signed", 8, "int8"
    S16 = 3, "signed", 16, "int16"
    S32 = 4, "signed", 32, "int32"
    S64 = 5, "signed", 64, "int64"
    U4 = 22, "unsigned", 4, "uint4"
    U8 = 6, "unsigned", 8, "uint8"
    U16 = 7, "unsigned", 16, "uint16"
    U32 = 8, "unsigned", 32, "uint32"
    U64 = 9, "unsigned", 64, "uint64"
    F8E4M3FN = 20, "float", 8, "float8_e4m3fn"
    F8E5M2 = 19, "float", 8, "float8_e5m2"
    BF16 = 16, "float", 16, "bfloat16"
    F16 = 10, "float", 16, "float16"
    F32 = 11, "float", 32, "float32"
    F64 = 12, "float", 64, "float64"
    C64 = 15, "complex", 64, "complex64"
    C128 = 18, "complex", 128, "complex128"
    TOKEN = 17, "token", 0, "V0"
    TUPLE = 13, "tuple", 0, "V0"

    def __new__(cls, primitive_type: int, *_: object) -> "DType":
        member = object.__new__(cls)
        member._value_ = primitive_type
        return member

    def __init__(self, primitive_type: int, kind: str = "", bits: int = 0, numpy_name: str = "") -> None:
        self.bits = bits
        self.itemsize = -(-bits // 8)
        self.numpy_name = numpy_name
        self.is_signed = kind == "signed"
        self.is_unsigned = kind == "unsigned"
        self.is_integer = self.is_signed or self.is_unsigned
        self.is_float = kind == "float"
        self.is_complex = kind == "complex"

    # Enum hashes its name in Python, which shows in compile-time profiles.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self._name_.lower()

    __repr__ = __str__

    @functools.cached_property
    def numpy(self) -> np.dtype:
        if self.bits and self.numpy_name not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  Registers its dtypes with NumPy. Lazy, since it can take a second.
        return np.dtype(self.numpy_name)

    @functools.cached_property
    def limits(self) -> Any:
        """The type's `iinfo` or `finfo`, from NumPy or ml_dtypes, whichever defines the type."""
        library = sys.modules[self.numpy.type.__module__]
        return (library.iinfo if self.is_integer else library.finfo)(self.numpy)

    @property
    def component(self) -> "DType":
        """The type of a complex type's real and imaginary components; any other type is returned unchanged."""
        return {DType.C64: DType.F32, DType.C128: DType.F64}.get(self, self)


class _NumpyDTypeMap(dict[np.dtype, DType]):
    def __missing__(self, key: np.dtype) -> DType:
        for dtype in ELEMENT_TYPES:
            if dtype.numpy_name == key.name and dtype.numpy == key:
                return self.setdefault(key, dtype)
        raise KeyError(key)


ELEMENT_TYPES = tuple(dtype for dtype in DType if dtype.bits)
BY_NAME = {str(dtype): dtype for dtype in DType}
BY_NUMPY = _NumpyDTypeMap()
