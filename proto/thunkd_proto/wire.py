"""Zero-copy framing of a session message's `chunk` field, which protobuf would copy three times.

A serialized message is the concatenation of its fields, and `chunk` is field 1 of both SessionRequest and
SessionResponse.
"""

import functools

from google.protobuf.message import Message

MAX_MESSAGE_BYTES = 4 << 20
CHUNK_BYTES = 2 << 20
ERROR_METADATA = "thunkd-error"
SERVICE_NAME = "thunkd.v1.Thunkd"

_CHUNK_TAG = 0x0A
_COMMAND_TAG = 0x1A
_MAX_COPIED_BYTES = 1 << 12


def raise_malloc_trim_threshold() -> None:
    """Stops glibc from returning each freed chunk to the OS, which makes the next chunk page-fault.

    glibc's dynamic trim threshold is twice the size of the largest freed block, so this allocates and frees a large
    one.
    """
    bytes(4 * CHUNK_BYTES)


@functools.lru_cache
def encode_chunk_prefix(size: int) -> bytes:
    """Returns the protobuf tag and varint length that precede a `chunk` field of `size` bytes."""
    prefix = bytearray([_CHUNK_TAG])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


@functools.lru_cache(1024)
def encode_command_prefix(size: int) -> bytes:
    """What goes before a serialized Command of `size` bytes to make it an element of `SessionRequest.commands`."""
    return bytes([_COMMAND_TAG]) + encode_chunk_prefix.__wrapped__(size)[1:]


def serialize_with_chunk(chunk: bytes | memoryview, message: Message) -> bytes:
    return b"".join((encode_chunk_prefix(len(chunk)), chunk, message.SerializeToString()))


def parse_with_chunk[MessageT: Message](
    data: bytes | memoryview, message_type: type[MessageT]
) -> tuple[memoryview, MessageT]:
    """Returns the chunk (a view of `data` if it is large) and the message, whose `chunk` field may be unset.

    Raises DecodeError if `data` is malformed.
    """
    if len(data) > _MAX_COPIED_BYTES and data[0] == _CHUNK_TAG:
        view, size = memoryview(data), 0
        for byte_index, byte in enumerate(view[1:6]):
            size |= (byte & 0x7F) << (7 * byte_index)
            if byte < 0x80:
                start = byte_index + 2
                if start + size <= len(view):
                    return view[start : start + size], message_type.FromString(view[start + size :])  # type: ignore[arg-type]
                break
    # Protobuf lets an encoder put the fields in any order.
    message = message_type.FromString(data)  # type: ignore[arg-type]
    return memoryview(message.chunk), message  # type: ignore[attr-defined]
