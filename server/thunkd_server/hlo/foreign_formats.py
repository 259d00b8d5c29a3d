"""Recognizes files that users pass in place of a module, so that the error names the format."""

import codecs
import re

from thunkd.errors import InvalidModuleError

_ZIP_SIGNATURE = b"PK\x03\x04"
_BUNDLE_MARKER = re.compile(rb"thunkd bundle \d+\n")
_PT2_MARKER = re.compile(rb"archive_format|serialized_exported_program")
# ModelProto starts with the varint ir_version; field 1 of HloModuleProto and of HloProto is length-delimited.
_ONNX_HEADER = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_UTF16_WITHOUT_BOM = re.compile(rb"\0?(?:[\t\n\r -~]\0){8}")
_HEAD_BYTES = 4096


def reject_foreign_format(data: bytes) -> None:
    """Raises InvalidModuleError if `data` has another format's signature. Valid HLO matches none of them."""
    if description := _describe_format(data):
        raise InvalidModuleError(f"this is {description}")


def _describe_format(data: bytes) -> str | None:
    head = bytes(data[:_HEAD_BYTES])
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "UTF-32 text; save the module as UTF-8"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or _UTF16_WITHOUT_BOM.match(head):
        return "UTF-16 text; save the module as UTF-8"
    if head.startswith(_ZIP_SIGNATURE):
        if _BUNDLE_MARKER.search(head):
            return "a thunkd bundle, which holds executables and no HLO module; serve it with `thunkd serve --bundle`"
        if _PT2_MARKER.search(data):
            return "a PyTorch export (.pt2), not an HLO module; convert the model to StableHLO first"
        return "a zip archive (such as .npz or .pt), not an HLO module"
    if _ONNX_HEADER.match(head):
        return "an ONNX model, not an HLO module; convert the model to StableHLO first"
    if head.startswith(b"\x93NUMPY"):
        return "a NumPy array (.npy), not an HLO module"
    if head.startswith(b"\x1f\x8b"):
        return "a gzip file, not an HLO module; decompress it first"
    return None
