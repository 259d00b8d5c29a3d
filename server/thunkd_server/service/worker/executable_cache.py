"""A worker's reference-counted executables. Sessions that compiled the same module share one entry."""

import contextlib
import math
from collections.abc import Callable

from thunkd.arrays import ArrayType
from thunkd.errors import CancelledError, OutOfMemoryError
from thunkd_proto import wire
from thunkd_server.executable.collectives import COLLECTIVE_CALL_TARGETS, DEVICE_ID_CALL_TARGET
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET
from thunkd_server.executable.custom_calls import get_call_target_name
from thunkd_server.executable.serialization import deserialize_executable
from thunkd_server.executable.thunks import CustomCallThunk, GemmThunk, KernelThunk, Thunk, WhileThunk
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable

# Executables that no session references stay cached within these limits.
_MAX_UNREFERENCED_COUNT = 64
_MAX_UNREFERENCED_BYTES = 1 << 30

# Of the two operands' sizes in bytes. Below these a call ends within seconds, so outlasting `cancel_grace` is a hang.
_LONG_CONVOLUTION_SIZE_PRODUCT = 1 << 48
_LONG_GEMM_SIZE_PRODUCT = 1 << 56


def is_blocking_call(thunk: Thunk) -> bool:
    """Whether `thunk` is a GPU library call that always terminates, but perhaps only after `cancel_grace`.

    A collective may wait for a lost device, and a registered custom call may hang, so neither is one.
    """
    is_convolution = isinstance(thunk, CustomCallThunk) and thunk.routine == CONVOLUTION_CALL_TARGET
    if is_convolution or isinstance(thunk, GemmThunk):
        size_product = math.prod(sorted(operand.size for operand in thunk.get_read_slices())[-2:])
        return size_product >= (_LONG_CONVOLUTION_SIZE_PRODUCT if is_convolution else _LONG_GEMM_SIZE_PRODUCT)
    return (
        isinstance(thunk, CustomCallThunk)
        and thunk.routine not in (*COLLECTIVE_CALL_TARGETS, DEVICE_ID_CALL_TARGET, "random-seed")
        and not thunk.routine.startswith(get_call_target_name(""))
    )


class ExecutableEntry:
    """An executable, with the metadata that each launch needs precomputed."""

    def __init__(self, key: str, data: bytes) -> None:
        self.key = key
        self.size = len(data)
        self.executable = executable = deserialize_executable(data)
        self.loaded: LoadedExecutable | None = None
        self.reference_count = 0
        self.arguments = [ArrayType(buffer.type.dtype, buffer.type.dims) for buffer in executable.arguments]
        self.argument_protos = [argument.to_proto() for argument in self.arguments]
        self.results = [ArrayType(buffer.type.dtype, buffer.type.dims) for buffer in executable.results]
        self.donated = [position for position, buffer in enumerate(executable.arguments) if buffer.donated]
        self.result_bytes = sum(result.nbytes for result in self.results)
        self.donated_bytes = sum(self.arguments[position].nbytes for position in self.donated)
        self.run_bytes = sum(
            allocation.size for allocation in executable.allocations if allocation.kind in ("output", "scratch")
        )
        self.has_loop = any(
            isinstance(thunk, WhileThunk) or (isinstance(thunk, KernelThunk) and thunk.cancellable)
            for thunk in executable.thunks.walk()
        )
        # The host abandons such a call; a GPU stays occupied until it ends.
        self.has_blocking_call = executable.target.is_gpu and any(map(is_blocking_call, executable.thunks.walk()))


class ExecutableCache:
    """`synchronize` waits for the device, which must be idle before an executable is unloaded."""

    def __init__(self, device: Device, synchronize: Callable[[], None]) -> None:
        self._device = device
        self._synchronize = synchronize
        self._entries: dict[str, ExecutableEntry] = {}
        self._unreferenced: dict[str, ExecutableEntry] = {}  # oldest first
        self._loaded: dict[ExecutableEntry, None] = {}  # in the order of loading

    def find_entry(self, key: str) -> ExecutableEntry | None:
        return self._entries.get(key)

    def add_reference(self, entry: ExecutableEntry) -> None:
        self._entries[entry.key] = entry
        self._unreferenced.pop(entry.key, None)
        entry.reference_count += 1

    def release_reference(self, entry: ExecutableEntry) -> None:
        entry.reference_count -= 1
        if entry.reference_count:
            return
        self._unreferenced[entry.key] = entry
        while (
            len(self._unreferenced) > _MAX_UNREFERENCED_COUNT
            or sum(other.size for other in self._unreferenced.values()) > _MAX_UNREFERENCED_BYTES
        ):
            oldest = self._unreferenced.pop(next(iter(self._unreferenced)))
            del self._entries[oldest.key]
            self._unload_executable(oldest)

    def load_executable(self, entry: ExecutableEntry) -> LoadedExecutable:
        """Loads `entry` on the device if it is not loaded, for instance after an eviction."""
        if entry.loaded is None:
            if len(self._loaded) == self._device.max_loaded_programs:
                self._unload_executable(next(iter(self._loaded)))
            entry.loaded = self.retry_with_eviction(lambda: self._device.load(entry.executable))
            self._loaded[entry] = None
        return entry.loaded

    def warm_up(self, entry: ExecutableEntry) -> None:
        """Loads `entry` and runs it on zeros, so that its CUDA graphs and memory pool are ready for the first call."""
        device, loaded = self._device, self.load_executable(entry)
        if any(isinstance(thunk, CustomCallThunk) for thunk in entry.executable.thunks.walk()):
            return  # a custom call may reject zeros, have a side effect, or wait for another device
        zeros = memoryview(bytes(wire.CHUNK_BYTES))
        buffers: list[DeviceMemory] = []
        if entry.has_loop:
            device.cancel()  # a loop might not terminate on zeros
        with contextlib.suppress(CancelledError, OutOfMemoryError):
            for argument in entry.arguments:
                buffers.append(device.allocate(argument.nbytes))
                for offset in range(0, argument.nbytes, len(zeros)):
                    device.write(buffers[-1], offset, zeros[: argument.nbytes - offset])
            results = loaded.launch(buffers)
            buffers = results + [memory for position, memory in enumerate(buffers) if position not in entry.donated]
            device.synchronize()
        device.resume()
        for memory in buffers:
            device.free(memory)

    def retry_with_eviction[T](self, action: Callable[[], T], pinned_entry: ExecutableEntry | None = None) -> T:
        """Calls `action`.

        On OutOfMemoryError, unloads the unreferenced executables and retries, then all but `pinned_entry`.
        """
        for evictable in (self._unreferenced, self._entries):
            try:
                return action()
            except OutOfMemoryError:
                self._synchronize()
                for entry in evictable.values():
                    if entry is not pinned_entry:
                        self._unload_executable(entry)
        return action()

    def _unload_executable(self, entry: ExecutableEntry) -> None:
        if entry.loaded:
            self._synchronize()
            loaded, entry.loaded = entry.loaded, None
            del self._loaded[entry]
            loaded.unload()
