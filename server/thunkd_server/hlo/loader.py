"""Loads a module from any format that frontends emit."""

import re

from thunkd.errors import InvalidModuleError, UnsupportedError
from thunkd_server.hlo.foreign_formats import reject_foreign_format
from thunkd_server.hlo.importer.module_builder import ModuleBuilder
from thunkd_server.hlo.importer.proto import import_proto
from thunkd_server.hlo.ir import Module
from thunkd_server.hlo.limits import DEFAULT_LIMITS, ModuleLimits
from thunkd_server.hlo.text.parser import parse_text

__all__ = ["ModuleLimits", "load_module"]

_FORMAT_DETECTION_BYTES = 4096
_PROTOBUF_TAG = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_MLIR = re.compile(rb"ML\xefR|^(?:module [@{a]|func\.func |#loc)", re.MULTILINE)


def load_module(data: bytes, limits: ModuleLimits = DEFAULT_LIMITS, *, internal: bool = False) -> Module:
    """Parses and verifies an HloModuleProto, an HloProto or HLO text.

    `internal` allows compiler-internal opcodes and attributes, which are not verified. It is for tests and tools, never
    for a client's module.
    """
    reject_foreign_format(data)
    limits.check_limit("max_module_bytes", len(data), "the module's size")
    builder = ModuleBuilder(limits, internal)
    try:
        if _PROTOBUF_TAG.search(data, 0, _FORMAT_DETECTION_BYTES):
            return import_proto(data, builder)
        return parse_text(str(data, "utf-8-sig", "replace"), builder)
    except InvalidModuleError:
        if _MLIR.search(data, 0, 16 * _FORMAT_DETECTION_BYTES):
            raise UnsupportedError(
                "this is StableHLO, and the server reads HLO. The Python client converts it: "
                "install thunkd[jax] and pass the same file to client.compile"
            ) from None
        raise
