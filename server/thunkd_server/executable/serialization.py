"""Executables as bytes: a frame with the summary, then a frame with all the rest.

A frame is a header, a protobuf manifest, and raw sections for constants and machine code, which therefore load without
a copy and may exceed protobuf's 2 GiB.

The manifest mirrors the dataclasses by name, so a new thunk or field needs only its lines in executable.proto.
"""

import dataclasses
import functools
import struct
import types
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message

from thunkd.errors import CorruptExecutableError, InvalidArgumentError
from thunkd.sharding import ProgramSharding
from thunkd_proto import executable_pb2
from thunkd_proto.dtypes import DType
from thunkd_server.executable.executable import EntryBuffer, Executable, KernelBinary
from thunkd_server.executable.stats import ExecutableStats, compute_stats
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import Thunk
from thunkd_server.executable.validation import validate_executable

FORMAT_VERSION = 2
"""Version 2 adds fields whose defaults match version 1's behavior, so one reader accepts both."""

_SUMMARY_MAGIC = b"THUNKDEX"
_BODY_MAGIC = b"THUNKDBO"
_CODE_MAGIC = b"THUNKDCO"
_HEADER = struct.Struct("<8sIIQQ")  # magic, version, CRC-32 of the rest of the frame, then _SIZE_FIELDS
_SIZE_FIELDS = struct.Struct("<QQ")  # of the manifest, and of the whole frame
_SECTION_ALIGNMENT = 64
_THUNK_CLASSES = {thunk_class.kind: thunk_class for thunk_class in Thunk.__subclasses__()}

Bytes = bytes | bytearray | memoryview


@dataclasses.dataclass(frozen=True)
class ExecutableSummary:
    target: Target
    arguments: tuple[EntryBuffer, ...]
    results: tuple[EntryBuffer, ...]
    stats: ExecutableStats
    spread: ProgramSharding | None
    kernel_families: tuple[str, ...]


def serialize_executable(executable: Executable, *, with_code: bool = True) -> bytes:
    """Serializes deterministically. Unless `with_code` is set, kernel binaries are stored by name only."""
    writer = _FrameWriter()
    signature = executable.target, executable.arguments, executable.results
    summary = ExecutableSummary(*signature, compute_stats(executable), executable.spread, executable.kernel_families)
    summary_frame = writer.build_frame(_SUMMARY_MAGIC, executable_pb2.Summary(**writer.encode_record(summary)))
    fields = writer.encode_record(executable if with_code else dataclasses.replace(executable, code=()))
    external_code = [] if with_code else [code.name for code in executable.code]
    manifest = executable_pb2.Executable(**fields, thunk_table=writer.thunk_table, external_code=external_code)
    return b"".join(summary_frame + writer.build_frame(_BODY_MAGIC, manifest))


def read_summary(data: Bytes) -> ExecutableSummary:
    """Reads and checks only the first frame, so its cost does not grow with the thunks, code or constants."""
    manifest = executable_pb2.Summary()
    reader, _ = _unpack_frame(_SUMMARY_MAGIC, data, manifest)
    with _convert_decode_errors():
        return reader.decode_record(ExecutableSummary, manifest)


def deserialize_executable(data: Bytes, code: Mapping[str, KernelBinary] | None = None) -> Executable:
    """The result's constants are views of `data`. `code` supplies the binaries that `with_code=False` omitted."""
    _, body = _unpack_frame(_SUMMARY_MAGIC, data, executable_pb2.Summary())
    manifest = executable_pb2.Executable()
    reader, trailing_bytes = _unpack_frame(_BODY_MAGIC, body, manifest)
    if trailing_bytes:
        raise CorruptExecutableError(f"{len(trailing_bytes)} trailing bytes follow the executable")
    with _convert_decode_errors():
        for entry in manifest.thunk_table:
            reader.add_thunk(entry)
        executable = reader.decode_record(Executable, manifest)
    try:
        external_code = tuple((code or {})[name] for name in manifest.external_code)
    except KeyError as error:
        raise CorruptExecutableError(f"the executable was stored without its code, and {error} is missing") from error
    executable = dataclasses.replace(executable, code=executable.code + external_code)
    validate_executable(executable)
    return executable


def serialize_code(code: KernelBinary) -> bytes:
    writer = _FrameWriter()
    return b"".join(writer.build_frame(_CODE_MAGIC, executable_pb2.Code(**writer.encode_record(code))))


def deserialize_code(data: Bytes) -> KernelBinary:
    manifest = executable_pb2.Code()
    reader, _ = _unpack_frame(_CODE_MAGIC, data, manifest)
    return reader.decode_record(KernelBinary, manifest)


def _get_padding(size: int) -> int:
    return -size % _SECTION_ALIGNMENT


def _unpack_frame(magic: bytes, data: Bytes, manifest: Message) -> tuple["_FrameReader", memoryview]:
    """Validates the first frame of `data` and parses `manifest`. Returns the frame's reader and the remaining bytes."""
    view = memoryview(data).cast("B")
    if len(view) < _HEADER.size or view[: len(magic)] != magic:
        raise CorruptExecutableError("this is not a thunkd executable, or it is truncated")
    _, version, checksum, manifest_size, frame_size = _HEADER.unpack_from(view)
    if not 1 <= version <= FORMAT_VERSION:
        raise CorruptExecutableError(
            f"the executable has format version {version}; this release reads versions 1 to {FORMAT_VERSION}"
        )
    if frame_size > len(view) or zlib.crc32(view[_HEADER.size - _SIZE_FIELDS.size : frame_size]) != checksum:
        raise CorruptExecutableError("the executable is truncated or corrupt: its checksum does not match")
    manifest_end = _HEADER.size + manifest_size
    with _convert_decode_errors():
        manifest.ParseFromString(bytes(view[_HEADER.size : manifest_end]))
    return _FrameReader(view[manifest_end + _get_padding(manifest_end) : frame_size]), view[frame_size:]


@contextmanager
def _convert_decode_errors() -> Iterator[None]:
    try:
        yield
    except (DecodeError, LookupError, ValueError, InvalidArgumentError) as error:
        raise CorruptExecutableError(f"the executable's manifest is malformed: {error}") from error


class _FrameWriter:
    """Converts dataclasses to the keyword arguments of their messages."""

    def __init__(self) -> None:
        self.thunk_table: list[Any] = []
        self._sections: list[Bytes] = []
        self._sections_size = 0

    def encode_record(self, record: Any) -> dict[str, Any]:
        record_class: Any = type(record)
        return {name: self._encode_value(getattr(record, name)) for name in _get_field_names(record_class)}

    def _encode_value(self, value: Any) -> Any:
        if value is None or isinstance(value, int | str | dict | np.integer):
            return value
        if isinstance(value, tuple):
            return [self._encode_value(item) for item in value]
        if isinstance(value, DType):
            return value.value
        if isinstance(value, bytes | memoryview):
            return self._add_section(memoryview(value))
        if isinstance(value, Thunk):
            self.thunk_table.append({value.kind: self.encode_record(value)})
            return len(self.thunk_table) - 1
        return self.encode_record(value)

    def _add_section(self, data: memoryview) -> dict[str, int] | None:
        if not data.nbytes:
            return None
        section = {"offset": self._sections_size, "size": data.nbytes}
        self._sections += [data, bytes(_get_padding(data.nbytes))]
        self._sections_size += data.nbytes + _get_padding(data.nbytes)
        return section

    def build_frame(self, magic: bytes, manifest: Message) -> list[Bytes]:
        """Returns the frame as a list of chunks, so that the caller copies them only once."""
        encoded = manifest.SerializeToString(deterministic=True)
        chunks = [encoded, bytes(_get_padding(_HEADER.size + len(encoded))), *self._sections]
        sizes = (len(encoded), _HEADER.size + len(encoded) + len(chunks[1]) + self._sections_size)
        checksum = zlib.crc32(_SIZE_FIELDS.pack(*sizes))
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
        return [_HEADER.pack(magic, FORMAT_VERSION, checksum, *sizes), *chunks]


class _FrameReader:
    """Converts messages to dataclasses, guided by the dataclasses' annotations."""

    def __init__(self, sections: memoryview) -> None:
        self._sections = sections
        self._thunks: list[Thunk | None] = []

    def decode_record(self, record_class: Any, message: Any) -> Any:
        fields = {}
        for name, optional, decode in _get_field_decoders(record_class):
            fields[name] = None if optional and not message.HasField(name) else decode(self, getattr(message, name))
        return record_class(**fields)

    def add_thunk(self, entry: executable_pb2.Thunk) -> None:
        kind = entry.WhichOneof("kind") or "a thunk of an unknown kind"
        self._thunks.append(self.decode_record(_THUNK_CLASSES[kind], getattr(entry, kind)))

    def take_thunk(self, expected: type[Thunk], index: int) -> Thunk:
        thunk, self._thunks[index] = self._thunks[index], None
        if not isinstance(thunk, expected):
            raise ValueError(f"thunk {index} has two parents, or is not a {expected.__name__}")
        return thunk

    def get_section(self, section: executable_pb2.Section) -> memoryview:
        if section.offset + section.size > len(self._sections):
            raise CorruptExecutableError("a section's offset and size exceed the executable's frame")
        return self._sections[section.offset : section.offset + section.size]


_Decoder = Callable[[_FrameReader, Any], Any]


@functools.cache
def _get_field_names(record_class: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(record_class))


@functools.cache
def _get_field_decoders(record_class: Any) -> list[tuple[str, bool, _Decoder]]:
    """For each field: its name, whether it may be None, and its decoder."""
    hints = typing.get_type_hints(record_class)
    decoders = []
    for name in _get_field_names(record_class):
        type_arguments = typing.get_args(hints[name])
        optional = types.NoneType in type_arguments
        decoders.append((name, optional, _create_decoder(type_arguments[0] if optional else hints[name])))
    return decoders


def _create_decoder(hint: Any) -> _Decoder:
    if typing.get_origin(hint) is tuple:
        decode_item = _create_decoder(typing.get_args(hint)[0])
        return lambda reader, items: tuple(decode_item(reader, item) for item in items)
    if typing.get_origin(hint) is dict:
        return lambda reader, entries: dict(sorted(entries.items()))
    if hint is DType:
        return lambda reader, enum_value: DType(enum_value)
    if hint is bytes:
        return lambda reader, section: bytes(reader.get_section(section))
    if hint == bytes | memoryview:
        return _FrameReader.get_section
    if isinstance(hint, type) and issubclass(hint, Thunk):
        return lambda reader, index: reader.take_thunk(hint, index)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return lambda reader, message: reader.decode_record(hint, message)
    return lambda reader, scalar: scalar
