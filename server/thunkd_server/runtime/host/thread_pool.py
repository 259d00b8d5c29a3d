"""The thread pool. Its threads run the code of pool.ll and never enter Python."""

import ctypes
import functools
import os
import platform
import re
import string
import time
from ctypes import c_int32, c_uint8, c_void_p
from importlib import resources
from typing import Any

import numpy as np

from thunkd.errors import InternalError
from thunkd_server.executable import host_abi
from thunkd_server.runtime.host import libc, object_loader

_FALSE_SHARING_BYTES = 128
"""Fields that different threads write are kept this many bytes apart."""

_ARCHITECTURES: dict[str, dict[str, object]] = {
    "x86_64": {"SYS_futex": 202, "PAUSE": "pause"},
    "aarch64": {"SYS_futex": 98, "PAUSE": "isb"},
}
_CONSTANTS = {
    "FUTEX_WAIT": 128,
    "FUTEX_WAKE": 129,
    "FE_DFL_ENV": "inttoptr (i64 -1 to ptr)",
    "CLOCK_MONOTONIC": time.CLOCK_MONOTONIC,
    "BLOCK_BYTES": host_abi.BLOCK_BYTES,
    # A spin takes some tens of nanoseconds.
    "SPINS_IN_RUN": 8000,
    "SPINS_BETWEEN_RUNS": 500,
    "SPINS_BEFORE_YIELD": 2000,
}


class _WorkerState(ctypes.Structure):
    _fields_ = (
        ("step", c_void_p),
        ("left", c_int32),  # the count of unclaimed blocks, which are the last before `end`
        ("end", c_int32),
        ("local", c_void_p),
        ("pool", c_void_p),
        ("index", c_int32),
        ("gap", c_uint8 * _FALSE_SHARING_BYTES),
    )


class _ThreadPoolState(ctypes.Structure):
    _fields_ = (
        ("lanes", c_void_p),
        ("times", c_void_p),
        ("threads", c_int32),
        ("stop", c_int32),  # the cancel flag
        ("running", c_int32),
        ("sleeping", c_int32),  # a futex
        ("closing", c_int32),
        ("gap", c_uint8 * _FALSE_SHARING_BYTES),
        ("pending", c_int32),  # blocks not yet reported done
        ("last_gap", c_uint8 * _FALSE_SHARING_BYTES),
        ("step_number", c_int32),  # of the step that started last
    )


def _get_llvm_type(field_type: Any) -> str:
    return {c_void_p: "ptr", c_int32: "i32"}.get(field_type, f"[{ctypes.sizeof(field_type)} x i8]")


def _build_native_source() -> str:
    substitutions = {**_CONSTANTS, **_ARCHITECTURES[platform.machine()]}
    sections = [host_abi.TYPES]
    for name, fields in (("Lane", _WorkerState._fields_), ("Pool", _ThreadPoolState._fields_)):
        sections.append(f"%{name} = type {{ {', '.join(_get_llvm_type(field[1]) for field in fields)} }}")
        substitutions.update({f"{name}_{field[0]}": f"i32 {index}" for index, field in enumerate(fields)})
    sections += [
        resources.files(__package__).joinpath(file_name).read_text()
        for file_name in ("pool.ll", "support.ll", "lapack.ll")
    ]
    return string.Template("\n".join(sections)).substitute(substitutions)


@functools.cache
def _load_native_code() -> tuple[object_loader.LinkedCode, list[str]]:
    source = _build_native_source()
    exports = re.findall(r"^define (?!internal)\S+ @(\w+)", source, re.MULTILINE)
    return object_loader.link_objects([object_loader.compile_llvm_ir(source)], {}, exports), exports


def get_native_symbols() -> dict[str, int]:
    """Returns the address of each function that the runtime exports to executables."""
    code, exports = _load_native_code()
    return {name: code[name] for name in exports}


class ThreadPool:
    def __init__(self, threads: int) -> None:
        symbols = get_native_symbols()
        self._launch = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)(symbols["thunkd_launch"])
        self._wake = ctypes.CFUNCTYPE(None, c_void_p)(symbols["thunkd_wake"])
        self._workers = (_WorkerState * threads)()
        self._pool = _ThreadPoolState(lanes=ctypes.addressof(self._workers), threads=threads)
        self._address = ctypes.addressof(self._pool)
        self.cancel_flag = self._address + _ThreadPoolState.stop.offset
        # Cancellation and errors set separate bytes of the flag, so that clearing one leaves the other set.
        self._stop_flags = (c_uint8 * 2).from_address(self.cancel_flag)
        self._local_bytes = 0
        self._local_memory = np.empty(0, np.uint8)
        self._threads: list[c_void_p] = []
        for index in range(1, threads):
            self._start_thread(index, symbols["thunkd_serve"])

    def _start_thread(self, index: int, function: int) -> None:
        worker, thread = self._workers[index], c_void_p()
        worker.pool, worker.index = self._address, index
        if error := libc.pthread_create(ctypes.addressof(thread), None, function, ctypes.addressof(worker)):
            self.close()
            raise InternalError(f"cannot start a thread: {os.strerror(error)}")
        self._threads.append(thread)

    def reserve_local_memory(self, size: int) -> None:
        """Gives each thread at least this much private memory. Not to be called during a run."""
        if size <= self._local_bytes:
            return
        self._local_bytes = size + -size % _FALSE_SHARING_BYTES
        self._local_memory = np.empty(self._local_bytes * len(self._workers) + _FALSE_SHARING_BYTES, np.uint8)
        start = self._local_memory.ctypes.data
        for index, worker in enumerate(self._workers):
            worker.local = start + -start % _FALSE_SHARING_BYTES + index * self._local_bytes

    def run(self, entry: int, bases: int, times: np.ndarray | None = None) -> bool:
        """Calls an executable's `entry` without the GIL. Returns False if it was cancelled or aborted."""
        self._pool.times = None if times is None else times.ctypes.data
        stopped = self._launch(self._address, entry, bases)
        self._stop_flags[1] = 0
        return not stopped

    def set_cancelled(self, cancelled: bool) -> None:
        self._stop_flags[0] = cancelled

    def is_cancelled(self) -> bool:
        return bool(self._stop_flags[0])

    def get_step_index(self) -> int:
        return self._pool.step_number

    def abort_run(self) -> None:
        self._stop_flags[1] = 1

    def close(self) -> None:
        self._pool.closing = 1
        self._wake(self._address)
        while self._threads:
            libc.pthread_join(self._threads.pop(), None)
