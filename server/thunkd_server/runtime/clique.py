"""A clique: the devices of one multi-device run, whose processes rendezvous through shared memory."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from ctypes import c_int, c_uint, c_void_p
from typing import Any
from weakref import WeakSet

import numpy as np

from thunkd.errors import CancelledError, ExecutionError, InvalidArgumentError
from thunkd_server.runtime.shared_memory import create_memfd

STAGING_BYTES = 4 << 20
"""The size of each device's staging buffer."""

_HEADER_BYTES = 256  # of the shared memory, and of each staging buffer
_SEMAPHORE_BYTES = 64

_LIBC = ctypes.CDLL(None)
_sem_init = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint)(("sem_init", _LIBC))
_sem_post = ctypes.CFUNCTYPE(c_int, c_void_p)(("sem_post", _LIBC))
_sem_wait = ctypes.CFUNCTYPE(c_int, c_void_p)(("sem_wait", _LIBC))


def _get_staging_offset(device_count: int) -> int:
    return _HEADER_BYTES + device_count * device_count * _SEMAPHORE_BYTES


def create_clique_memory(device_count: int) -> int:
    """Creates the shared memory of a clique of `device_count` devices, and returns its descriptor."""
    descriptor = create_memfd(
        "thunkd-clique", _get_staging_offset(device_count) + device_count * (_HEADER_BYTES + STAGING_BYTES)
    )
    clique = Clique(descriptor, 0, device_count)
    for semaphore in itertools.chain(*clique.semaphores):
        _sem_init(semaphore, 1, 0)
    return descriptor


class Clique:
    """An aborted clique cannot be reused. Any thread may call `abort`; only the device's thread may call the rest."""

    def __init__(self, descriptor: int, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.cleanup = ExitStack()
        self.executables: WeakSet[Any] = WeakSet()  # each gets `release_clique` before `cleanup` runs
        self.abort_callbacks: list[Callable[[], None]] = []  # these must not block
        self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self._staging_buffers = self._memory[_get_staging_offset(size) :].reshape(size, -1)
        # Device i waits on [i, j] for device j.
        offsets = _HEADER_BYTES + _SEMAPHORE_BYTES * np.arange(size * size).reshape(size, size)
        self.semaphores: list[list[int]] = (self._memory.ctypes.data + offsets).tolist()
        self._resources: dict[Callable[..., Any], Any] = {}

    @property
    def is_aborted(self) -> bool:
        return bool(self._memory[0])

    def abort(self) -> None:
        self._memory[0] = 1
        for semaphore in itertools.chain(*self.semaphores):
            _sem_post(semaphore)
        for callback in self.abort_callbacks:
            callback()

    def close(self) -> None:
        """The device must be idle."""
        for executable in self.executables:
            executable.release_clique(self)
        self.cleanup.close()

    def raise_if_aborted(self) -> None:
        if self._memory[0]:
            raise CancelledError("the run was stopped on all of its devices")

    def get_resource[Resource](self, create: Callable[["Clique"], Resource]) -> Resource:
        """Returns the cached result of `create` for this clique and device. `create` may add to `cleanup`."""
        if create not in self._resources:
            self._resources[create] = create(self)
        return self._resources[create]

    def find_replica_group(self, groups: Iterable[Sequence[int]]) -> Sequence[int]:
        return next(group for group in groups if self.rank in group)

    def get_staging_buffer(self, rank: int) -> np.ndarray:
        """Only device `rank` writes this buffer. Its peers read it between `begin_exchange` and `end_exchange`."""
        return self._staging_buffers[rank, _HEADER_BYTES:]

    def begin_exchange(self, peers: Collection[int], rendezvous_key: bytes) -> None:
        """Waits for `peers`. Raises ExecutionError if a peer's `rendezvous_key` differs: its buffer may be stale."""
        header = rendezvous_key.ljust(_HEADER_BYTES)
        self._staging_buffers[self.rank, :_HEADER_BYTES] = np.frombuffer(header, np.uint8)
        self._wait_at_barrier(peers)
        for peer in peers:
            if self._staging_buffers[peer, :_HEADER_BYTES].tobytes() != header:
                raise ExecutionError(f"devices {self.rank} and {peer} have reached different collectives")

    def end_exchange(self, peers: Collection[int]) -> None:
        self._wait_at_barrier(peers)

    def all_gather_bytes(self, group: Sequence[int], rendezvous_key: bytes, message: bytes) -> list[bytes]:
        """Returns the `message` of each rank in `group`. All messages must have the same length."""
        self.get_staging_buffer(self.rank)[: len(message)] = np.frombuffer(message, np.uint8)
        self.begin_exchange(group, rendezvous_key)
        messages = [self.get_staging_buffer(rank)[: len(message)].tobytes() for rank in group]
        self.end_exchange(group)
        return messages

    def _wait_at_barrier(self, peers: Collection[int]) -> None:
        other_ranks = [peer for peer in peers if peer != self.rank]
        for peer in other_ranks:
            _sem_post(self.semaphores[peer][self.rank])
        for peer in other_ranks:
            self.raise_if_aborted()
            while _sem_wait(self.semaphores[self.rank][peer]):
                pass  # interrupted by a signal (EINTR)
        self.raise_if_aborted()


def require_clique(clique: Clique | None, device_count: int) -> Clique:
    """Returns `clique`. Raises InvalidArgumentError unless it has `device_count` devices."""
    if clique is None or clique.size != device_count:
        raise InvalidArgumentError(f"the executable runs on {device_count} devices at once, which requires a server")
    return clique
