"""The buffers and executables of a multi-device session, by client handle.

All workers store an object under the same `worker_handle`, allocated here. The workers enforce the memory limits.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from thunkd.errors import Error, InvalidArgumentError, NotFoundError
from thunkd_server.service.error_conversion import to_error
from thunkd_server.service.multi_device.shard_layout import ShardLayout
from thunkd_server.service.multi_device.worker_session import WorkerSession
from thunkd_server.service.settings import Settings


@dataclass
class ShardedBuffer:
    worker_handle: int
    layout: ShardLayout
    written_bytes: int  # of the global array


@dataclass
class ShardedExecutable:
    worker_handle: int
    arguments: list[ShardLayout]
    results: list[ShardLayout]
    donated: Sequence[int]


class MultiDeviceHandleTable:
    def __init__(self, sessions: Sequence[WorkerSession], settings: Settings) -> None:
        self.buffers: dict[int, ShardedBuffer] = {}
        self.executables: dict[int, ShardedExecutable] = {}
        self._errors: dict[int, Error] = {}
        self._sessions = sessions
        self._settings = settings
        self._next_worker_handle = 1

    def allocate_worker_handles(self, count: int) -> range:
        self._next_worker_handle += count
        return range(self._next_worker_handle - count, self._next_worker_handle)

    def reserve_handles(self, handles: range) -> None:
        tables: tuple[Collection[int], ...] = (self.buffers, self.executables, self._errors)
        if handles.start == 0 or any(handle in table for table in tables for handle in handles):
            raise InvalidArgumentError(f"handles [{handles.start}, {handles.stop}) must be unused and nonzero")
        used_count = sum(map(len, tables))
        if used_count + len(handles) > self._settings.max_handles_per_client:
            raise self._settings.create_limit_error(
                "max_handles_per_client", f"cannot add {len(handles)} handles: {used_count} in use"
            )

    def get_buffer(self, handle: int) -> ShardedBuffer:
        if handle not in self.buffers:
            raise self._create_lookup_error(handle, "buffer")
        return self.buffers[handle]

    def get_executable(self, handle: int) -> ShardedExecutable:
        if handle not in self.executables:
            raise self._create_lookup_error(handle, "executable")
        return self.executables[handle]

    def free_worker_handles(self, worker_handles: Iterable[int]) -> None:
        for worker_handle in worker_handles:
            for session in self._sessions:
                session.handles_to_release.append(worker_handle)

    def release_handles(self, handles: Iterable[int]) -> None:
        for handle in handles:
            self._errors.pop(handle, None)
            if handle in self.buffers:
                self.free_worker_handles([self.buffers.pop(handle).worker_handle])
            elif handle in self.executables:
                self.free_worker_handles([self.executables.pop(handle).worker_handle])

    def set_error(self, handles: Sequence[int], error: Error) -> None:
        self.release_handles(handles)
        self._errors.update(dict.fromkeys(handles, to_error(error)))

    @contextlib.contextmanager
    def set_error_on_failure(self, handles: Sequence[int]) -> Iterator[None]:
        """Stores any error raised in the block under `handles`, and re-raises it."""
        try:
            yield
        except Error as error:
            self.set_error(handles, error)
            raise

    def _create_lookup_error(self, handle: int, kind: str) -> Error:
        return to_error(self._errors.get(handle) or NotFoundError(f"this session has no {kind} {handle}"))
