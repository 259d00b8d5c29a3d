"""One session's buffers and executables on a device, by handle. Enforces the per-client limits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thunkd.arrays import ArrayType
from thunkd.errors import Error, InvalidArgumentError, NotFoundError, OutOfMemoryError
from thunkd_server.runtime.device import Device, DeviceMemory
from thunkd_server.service.error_conversion import to_error
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.executable_cache import ExecutableCache, ExecutableEntry

TypedBuffer = tuple[DeviceMemory, ArrayType]

_DEFAULT_MEMORY_FRACTION = 0.9


@dataclass
class ClientUsage:
    """A client's resource usage on one device, over all its sessions."""

    memory_bytes: int = 0
    executable_bytes: int = 0
    handle_count: int = 0
    device_seconds: float = 0.0
    session_count: int = 0


class HandleTable:
    def __init__(
        self, device: Device, capacity: int, executable_cache: ExecutableCache, usage: ClientUsage, settings: Settings
    ) -> None:
        self._device = device
        self._capacity_bytes = capacity
        self._executable_cache = executable_cache
        self._usage = usage
        self._settings = settings
        self._memory_limit = settings.max_memory_per_client or int(capacity * _DEFAULT_MEMORY_FRACTION)
        self._quota_bytes = min(self._memory_limit, capacity)
        # A handle is in one of these four. A partial buffer is unusable, so it never exposes stale memory.
        self.buffers: dict[int, TypedBuffer] = {}
        self.executables: dict[int, ExecutableEntry] = {}
        self._partial_buffers: dict[int, tuple[TypedBuffer, int]] = {}
        self._errors: dict[int, Error] = {}
        self._handles: set[int] = set()
        self._rejection: tuple[int, Error] | None = None

    def reserve_handles(self, handles: range) -> None:
        """The caller must then bind each of `handles` to a buffer, an executable or an error."""
        if handles.start == 0 or not self._handles.isdisjoint(handles):
            raise InvalidArgumentError(f"handles [{handles.start}, {handles.stop}) must be unused and nonzero")
        if self._usage.handle_count + len(handles) > self._settings.max_handles_per_client:
            description = f"cannot add {len(handles)} handles: {self._usage.handle_count} in use"
            raise self.record_rejection(
                handles.start, self._settings.create_limit_error("max_handles_per_client", description)
            )
        self._handles.update(handles)
        self._usage.handle_count += len(handles)

    def record_rejection(self, first_handle: int, error: Error) -> Error:
        """Makes lookups of unknown handles >= `first_handle` raise `error`, for a command that failed before it
        reserved its handles.
        """
        self._rejection = min(first_handle, self._rejection[0] if self._rejection else first_handle), to_error(error)
        return error

    def check_memory_quota(self, size: int) -> None:
        used_bytes = self._usage.memory_bytes
        if used_bytes + size <= self._quota_bytes:
            return
        description = f"{size} bytes are needed on {self._device.name}, where this client holds {used_bytes}"
        if used_bytes + size > self._capacity_bytes:
            raise OutOfMemoryError(f"{description}; the device has {self._capacity_bytes} in all")
        raise self._settings.create_limit_error("max_memory_per_client", description, self._memory_limit)

    def allocate_memory(self, size: int, pinned_entry: ExecutableEntry | None = None) -> DeviceMemory:
        self.check_memory_quota(size)
        memory = self._executable_cache.retry_with_eviction(lambda: self._device.allocate(size), pinned_entry)
        self._usage.memory_bytes += size
        return memory

    def free_buffer(self, buffer: TypedBuffer) -> None:
        memory = buffer[0]
        self._usage.memory_bytes -= memory.size
        self._device.free(memory)

    def begin_buffer(self, handle: int, array_type: ArrayType) -> None:
        self._partial_buffers[handle] = (self.allocate_memory(array_type.nbytes), array_type), 0

    def append_data(self, handle: int, data: memoryview) -> None:
        if handle not in self._partial_buffers:
            raise (
                InvalidArgumentError(f"buffer {handle} is full")
                if handle in self.buffers
                else self._create_lookup_error(handle)
            )
        buffer, offset = self._partial_buffers[handle]
        memory, array_type = buffer
        end = offset + len(data)
        if end > array_type.nbytes:
            error = InvalidArgumentError(f"write overflows {array_type}: expected {array_type.nbytes} bytes, got {end}")
            self.set_error([handle], to_error(error))
            raise error
        if data:
            self._device.write(memory, offset, data)
        if end == array_type.nbytes:
            del self._partial_buffers[handle]
            self.buffers[handle] = buffer
        else:
            self._partial_buffers[handle] = buffer, end

    def get_buffer(self, handle: int) -> TypedBuffer:
        if handle not in self.buffers:
            raise self._create_lookup_error(handle)
        return self.buffers[handle]

    def get_executable(self, handle: int) -> ExecutableEntry:
        if handle not in self.executables:
            raise self._create_lookup_error(handle, "executable")
        return self.executables[handle]

    def add_executable(self, handle: int, entry: ExecutableEntry) -> None:
        used_bytes = self._usage.executable_bytes
        if used_bytes + entry.size > self._settings.max_executable_bytes_per_client:
            description = f"this client's executables take {used_bytes} bytes, and this one {entry.size}"
            raise self._settings.create_limit_error("max_executable_bytes_per_client", description)
        self._usage.executable_bytes += entry.size
        self._executable_cache.add_reference(entry)
        self.executables[handle] = entry

    def record_run(self, entry: ExecutableEntry, handles: Sequence[int]) -> None:
        """Updates the usage for a launched run, which has allocated its results and consumed its donated buffers."""
        self._usage.memory_bytes += entry.result_bytes - entry.donated_bytes
        for position in entry.donated:
            if handle := handles[position]:
                del self.buffers[handle]
                self._errors[handle] = DONATED_BUFFER_ERROR

    def set_error(self, handles: Iterable[int], error: Error) -> None:
        for handle in self._handles.intersection(handles):
            self._clear_handle(handle)
            self._errors[handle] = error

    def release_handles(self, handles: Iterable[int]) -> None:
        released = self._handles.intersection(handles)
        self._handles -= released
        self._usage.handle_count -= len(released)
        for handle in released:
            self._clear_handle(handle)

    def release_all(self) -> None:
        self.release_handles(self._handles)

    def _clear_handle(self, handle: int) -> None:
        if buffer := self.buffers.pop(handle, None):
            self.free_buffer(buffer)
        elif entry := self.executables.pop(handle, None):
            self._usage.executable_bytes -= entry.size
            self._executable_cache.release_reference(entry)
        elif handle in self._partial_buffers:
            self.free_buffer(self._partial_buffers.pop(handle)[0])
        else:
            self._errors.pop(handle, None)

    def _create_lookup_error(self, handle: int, kind: str = "buffer") -> Error:
        if handle in self._partial_buffers:
            (_, array_type), written_bytes = self._partial_buffers[handle]
            return InvalidArgumentError(f"{array_type} takes {array_type.nbytes} bytes, and only {written_bytes} came")
        if handle in self._errors:
            return to_error(self._errors[handle])
        if self._rejection and handle >= self._rejection[0]:
            return to_error(self._rejection[1])
        return NotFoundError(f"this session has no {kind} {handle}")


DONATED_BUFFER_ERROR = InvalidArgumentError("the buffer was donated to an earlier run, which consumed it")


def check_donations(handles: Sequence[int], donated: Sequence[int]) -> None:
    use_counts = Counter(handles)
    for position in donated:
        if handles[position] and use_counts[handles[position]] > 1:
            raise InvalidArgumentError(f"argument {position} is donated, so its buffer can be passed only once")
