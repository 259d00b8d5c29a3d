"""The header of a stored entry. Its HMAC also covers the key, so an entry is invalid under any other key."""

import hmac

BytesLike = bytes | memoryview

_MAGIC = b"thunkd cache entry, version 1".ljust(32, b"\0")
HEADER_BYTES = 64


def create_header(key: str, data: BytesLike, secret: bytes = b"") -> bytes:
    """With a `secret` the HMAC authenticates the writer; without one it is only an integrity check."""
    tag = hmac.new(secret, key.encode() + b"\0", "sha256")
    tag.update(data)
    return _MAGIC + tag.digest()


def verify_and_strip_header(key: str, stored: BytesLike, secret: bytes = b"") -> memoryview | None:
    """Returns a zero-copy view of the payload, or None if the entry is truncated, altered or forged."""
    view = memoryview(stored)
    data = view[HEADER_BYTES:]
    return data if hmac.compare_digest(view[:HEADER_BYTES], create_header(key, data, secret)) else None
