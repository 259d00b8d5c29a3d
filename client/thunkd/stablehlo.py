"""Converts StableHLO to the HLO that the server reads. Only this needs the `jax` extra."""

import codecs
import re
from typing import Any

from thunkd.errors import InvalidArgumentError, InvalidModuleError, UnsupportedError

_BYTECODE_MAGIC = b"ML\xefR"
# After any comments, MLIR text starts with a module, a function, or the alias of an attribute or type.
_MLIR_TEXT = re.compile(rb'(?:\xef\xbb\xbf|\s|//[^\n]*+)*+(?:module\b|"?builtin\.module|"?func\.func|[#!][\w.]+ ?=)')


def to_hlo(module: Any) -> bytes:
    """HLO passes through unchanged."""
    if hasattr(module, "mlir_module_serialized"):
        return _convert_to_hlo(module.mlir_module_serialized)
    if hasattr(module, "compiler_ir"):
        from thunkd.jax.internals import serialize_with_constants

        return _convert_to_hlo(serialize_with_constants(module))
    if not isinstance(module, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"a module is bytes, text, a Path, a jax.export.Exported or a lowered function, not {type(module).__name__}"
        )
    data = bytes(module)
    if data.startswith(_BYTECODE_MAGIC) or _MLIR_TEXT.match(data):
        return _convert_to_hlo(data.removeprefix(codecs.BOM_UTF8))
    if _is_export(data):
        return _convert_to_hlo(data, is_export=True)
    return data


def _is_export(data: bytes) -> bool:
    """A serialized Exported is a flatbuffer, which starts with a small offset, with bytecode inside."""
    return data[2:4] == b"\0\0" and _BYTECODE_MAGIC in data


def _convert_to_hlo(data: bytes, is_export: bool = False) -> bytes:
    try:
        from jax import export
        from jaxlib import _jax

        if is_export:
            data = export.deserialize(bytearray(data)).mlir_module_serialized
        computation = _jax.mlir.mlir_module_to_xla_computation(data, use_tuple_args=False, return_tuple=False)
    except ImportError as error:
        raise UnsupportedError(f"StableHLO is converted by jaxlib: pip install 'thunkd[jax]' ({error})") from error
    except Exception as error:
        raise InvalidModuleError(f"cannot convert the StableHLO module: {error}") from error
    return computation.as_serialized_hlo_module_proto()
