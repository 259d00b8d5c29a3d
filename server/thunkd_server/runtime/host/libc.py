"""The functions of the C library that the host runtime calls."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

_LIBC = ctypes.CDLL(None)

aligned_alloc = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("aligned_alloc", _LIBC))
free = ctypes.CFUNCTYPE(None, c_void_p)(("free", _LIBC))
madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", _LIBC))
pthread_create = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)(("pthread_create", _LIBC))
pthread_join = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(("pthread_join", _LIBC))
