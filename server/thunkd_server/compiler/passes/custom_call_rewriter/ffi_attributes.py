"""Encodes the attributes of an FFI custom call from an MLIR dictionary to JSON, preserving exact types and bytes.

Each is [kind, value] for a "string" or a "dictionary", or [kind, value, type] for a "scalar" or an "array". Bytes are
in hexadecimal.
"""

import math
import re
from typing import Any

import numpy as np

from thunkd.errors import InvalidModuleError, LimitError, UnsupportedError
from thunkd_proto.dtypes import BY_NAME, DType
from thunkd_server.hlo import backend_config
from thunkd_server.hlo.backend_config import TypedAttribute
from thunkd_server.hlo.shape_inference.checks import require

MAX_ARRAY_BYTES = 16 << 20
MAX_DEPTH = 32

_MLIR_TYPES = {
    "i1": DType.PRED,
    "f32": DType.F32,
    "f64": DType.F64,
    **{f"{sign}i{bits}": BY_NAME[f"{sign or 's'}{bits}"] for sign in ("", "s", "u") for bits in (8, 16, 32, 64)},
}
_TENSOR_TYPE_PATTERN = re.compile(r"((?:[0-9]{1,18}x)*)(\w+)")


def encode_attributes(config: bytes) -> dict[str, Any]:
    return _FfiAttributeEncoder().encode_dictionary(backend_config.parse_typed_config(config), depth=0)


class _FfiAttributeEncoder:
    def __init__(self) -> None:
        self._array_bytes = 0

    def encode_dictionary(self, entries: dict[str, Any], depth: int) -> dict[str, Any]:
        if depth > MAX_DEPTH:
            raise LimitError(f"its attributes nest more than {MAX_DEPTH} deep")
        return {name: self._encode_attribute(name, value, depth) for name, value in entries.items()}

    def _encode_attribute(self, name: str, attribute: Any, depth: int) -> list[Any]:
        if isinstance(attribute, dict):
            return ["dictionary", self.encode_dictionary(attribute, depth + 1)]
        if isinstance(attribute, TypedAttribute) and attribute.kind == "string":
            return ["string", attribute.value.hex()]
        type_match = (
            _TENSOR_TYPE_PATTERN.fullmatch(attribute.type_name) if isinstance(attribute, TypedAttribute) else None
        )
        if not type_match or type_match[2] not in _MLIR_TYPES:
            raise UnsupportedError(f"the attribute {name!r} is of a kind or type that XLA's FFI does not pass")
        dtype = _MLIR_TYPES[type_match[2]]
        try:
            if attribute.kind == "scalar":
                return ["scalar", _convert_scalars([attribute], dtype).tobytes().hex(), str(dtype)]
            count = (
                len(attribute.value)
                if attribute.kind == "array"
                else math.prod(map(int, type_match[1].split("x")[:-1]))
            )
            return ["array", self._parse_elements(attribute.value, dtype, count).tobytes().hex(), str(dtype)]
        except (ValueError, TypeError, OverflowError, AttributeError):
            raise InvalidModuleError(f"the attribute {name!r} does not hold values of its type") from None

    def _parse_elements(self, literals: list[Any], dtype: DType, count: int) -> np.ndarray:
        """MLIR writes a tensor as nested lists, as one value for all its elements, or as a string of its bytes."""
        self._array_bytes += count * dtype.itemsize
        if self._array_bytes > MAX_ARRAY_BYTES:
            raise LimitError(f"its array attributes hold more than {MAX_ARRAY_BYTES} bytes")
        while literals and isinstance(literals[0], list):
            literals = [item for row in literals for item in row]
        if literals and literals[0].kind == "string":
            values = np.frombuffer(bytes.fromhex(literals[0].value[2:].decode()), dtype.numpy)
        else:
            values = _convert_scalars(literals, dtype)
        require(len(values) in (1, count), "an array attribute has {} elements, not {}", len(values), count)
        return np.broadcast_to(values, count)


def _convert_scalars(scalars: list[TypedAttribute], dtype: DType) -> np.ndarray:
    def convert_scalar(value: int | float) -> Any:
        if dtype.is_float and isinstance(value, int):  # MLIR prints infinities and NaNs as their bits
            return np.array(value, f"u{dtype.itemsize}").view(dtype.numpy)
        return value

    return np.array([convert_scalar(scalar.value) for scalar in scalars], dtype.numpy)
