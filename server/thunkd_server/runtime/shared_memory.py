"""Memory that processes share by passing a descriptor."""

import ctypes
import mmap
import os

_CLOSE_ON_EXEC = 1

# The Pythons of conda-forge and uv are built without os.memfd_create.
_LIBC = ctypes.CDLL(None, use_errno=True)


def create_memfd(label: str, size: int = 0) -> int:
    """Returns the descriptor of an anonymous in-memory file, freed on last close. Untouched pages use no memory."""
    descriptor = _LIBC.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def discard_pages(view: memoryview) -> None:
    """Frees the pages of a page-aligned view of a shared mapping, in every process. They then read as zeros."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(len(view)), mmap.MADV_REMOVE)
