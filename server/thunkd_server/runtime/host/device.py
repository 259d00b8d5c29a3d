"""The CPU as a device. Calls are synchronous; `synchronize` raises the errors of earlier runs."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_size_t

import numpy as np

from thunkd.errors import CancelledError, Error
from thunkd_server.executable import host_abi
from thunkd_server.executable.executable import HOST_ENTRY, Executable
from thunkd_server.executable.thunks import KernelThunk
from thunkd_server.runtime.clique import Clique, require_clique
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable, MemoryStats, ThunkProfile
from thunkd_server.runtime.host import collectives, object_loader
from thunkd_server.runtime.host.cpu import check_host_compatibility, get_host_target
from thunkd_server.runtime.host.custom_calls import CallTable
from thunkd_server.runtime.host.detachable import DetachableRuns, RunRequest, fail_detachable_run, is_long_library_call
from thunkd_server.runtime.host.instruments import HostInstruments
from thunkd_server.runtime.host.memory import HostMemoryPool, view_memory
from thunkd_server.runtime.host.resources import get_usable_memory, get_usable_thread_count
from thunkd_server.runtime.host.thread_pool import ThreadPool, get_native_symbols


class HostDevice(Device):
    max_loaded_programs = 4096  # each takes up to three mappings, and vm.max_map_count is 65,530 by default

    def __init__(
        self, capacity: int | None = None, threads: int | None = None, name: str = "host:0", device_count: int = 1
    ) -> None:
        """`capacity` and `threads` default to the machine's, divided by `device_count`."""
        threads = threads or max(get_usable_thread_count() // device_count, 1)
        self.name = name
        self.clique: Clique | None = None
        self.target = get_host_target()
        self.description = f"{self.target.cpu}, {threads} threads"
        self.memory = HostMemoryPool(capacity or get_usable_memory() // device_count)
        self.thread_pool = ThreadPool(threads)
        self.detachable_runs = DetachableRuns(threads)
        self._pending_error: Error | None = None

    def allocate(self, size: int) -> DeviceMemory:
        return self.memory.allocate(size)

    def free(self, memory: DeviceMemory) -> None:
        self.memory.free(memory)

    def write(self, memory: DeviceMemory, offset: int, data: memoryview) -> None:
        view_memory(memory.address, memory.size)[offset : offset + len(data)] = data

    def read(self, memory: DeviceMemory, offset: int, output: memoryview) -> None:
        output[:] = view_memory(memory.address, memory.size)[offset : offset + len(output)]

    def load(self, executable: Executable) -> LoadedExecutable:
        check_host_compatibility(executable.target)
        return HostLoadedExecutable(self, executable)

    def set_clique(self, clique: Clique | None) -> None:
        self.clique = clique

    def record_error(self, error: Error) -> None:
        """Keeps the first failure for `synchronize`."""
        self._pending_error = self._pending_error or error

    def synchronize(self) -> None:
        error, self._pending_error = self._pending_error, None
        if error:
            raise error

    def cancel(self) -> None:
        self.thread_pool.set_cancelled(True)
        self.detachable_runs.set_cancelled(True)
        if clique := self.clique:
            clique.abort()

    def resume(self) -> None:
        self.thread_pool.set_cancelled(False)
        self.detachable_runs.set_cancelled(False)

    def create_instruments(self) -> HostInstruments:
        return HostInstruments(self)

    def get_memory_stats(self) -> MemoryStats:
        self.detachable_runs.reap_finished()
        return MemoryStats(self.memory.in_use, self.memory.capacity)

    def close(self) -> None:
        self.detachable_runs.close()
        self.thread_pool.close()
        self.memory.close()


class HostLoadedExecutable(LoadedExecutable):
    def __init__(self, device: HostDevice, executable: Executable) -> None:
        self._device = device
        self._steps = host_abi.list_step_thunks(executable.thunks)
        self._sharding = sharding = executable.spread
        collective_calls = (
            collectives.bind_collectives(lambda: require_clique(device.clique, sharding.devices)) if sharding else {}
        )
        self._call_table = CallTable(self._steps, self._abort_run, collective_calls)
        local_sizes = [thunk.shared_bytes for thunk in self._steps if isinstance(thunk, KernelThunk)]
        self._local_bytes = max(local_sizes, default=0)
        device.thread_pool.reserve_local_memory(self._local_bytes)
        self._long_step_indices = {index for index, thunk in enumerate(self._steps) if is_long_library_call(thunk)}
        self._reference_count = 1  # of the code: the owner's, and one for each abandoned run

        allocations = list(enumerate(executable.allocations))
        self._arguments = [entry_buffer.allocation for entry_buffer in executable.arguments]
        self._results = [entry_buffer.allocation for entry_buffer in executable.results]
        self._per_run_allocations = [
            (index, allocation.size) for index, allocation in allocations if allocation.kind in ("output", "scratch")
        ]
        consumed = {index for index, _ in self._per_run_allocations} | {
            entry_buffer.allocation for entry_buffer in executable.arguments if entry_buffer.donated
        }
        self._freed_indices = consumed - set(self._results)
        self._bases = (c_size_t * (host_abi.get_zero_base_index(len(allocations)) + 1))()
        self._cancel_flag_index = host_abi.get_cancel_flag_index(len(allocations))
        self._bases[self._cancel_flag_index] = device.thread_pool.cancel_flag
        self._bases[host_abi.get_call_table_index(len(allocations))] = self._call_table.address

        self._code = object_loader.link_objects(
            (code.binary for code in executable.code), get_native_symbols(), [HOST_ENTRY]
        )
        self._entry = self._code[HOST_ENTRY]

        constants = [(index, allocation.size) for index, allocation in allocations if allocation.kind == "constant"]
        self._constants = self._allocate_all(constants)
        for index, memory in self._constants.items():
            device.write(memory, 0, memoryview(executable.allocations[index].data))
            self._bases[index] = memory.address

    def launch(self, arguments: Sequence[DeviceMemory]) -> list[DeviceMemory]:
        return self._run(arguments)

    def profile(self, arguments: Sequence[DeviceMemory]) -> tuple[list[DeviceMemory], list[ThunkProfile]]:
        times = np.zeros((len(self._steps), 2), np.int64)
        results = self._run(arguments, times)
        self._device.synchronize()
        rows = zip(self._steps, times.tolist(), strict=True)
        return results, [ThunkProfile(thunk, calls, nanoseconds / 1e9) for thunk, (calls, nanoseconds) in rows if calls]

    def unload(self) -> None:
        self._reference_count -= 1
        if self._reference_count:
            return
        self._code.close()
        while self._constants:
            self._device.free(self._constants.popitem()[1])

    def _run(self, arguments: Sequence[DeviceMemory], times: np.ndarray | None = None) -> list[DeviceMemory]:
        if self._sharding:
            require_clique(self._device.clique, self._sharding.devices)
        memories = self._allocate_all(self._per_run_allocations)
        memories.update(zip(self._arguments, arguments, strict=True))
        for index, memory in memories.items():
            self._bases[index] = memory.address
        if self._long_step_indices:
            self._run_detachably(memories, times)
        elif not self._device.thread_pool.run(self._entry, ctypes.addressof(self._bases), times):
            self._device.record_error(CancelledError("the run was cancelled"))
        for index in self._freed_indices:
            self._device.memory.free(memories[index])
        return [memories[index] for index in self._results]

    def _run_detachably(self, memories: dict[int, DeviceMemory], times: np.ndarray | None) -> None:
        def pin_resources() -> Callable[[], None]:
            addresses = [memory.address for memory in memories.values()]
            self._device.memory.pin(addresses)
            self._reference_count += 1

            def release_resources() -> None:
                self._device.memory.unpin(addresses)
                self.unload()

            return release_resources

        request = RunRequest(
            self._entry, self._bases[:], self._cancel_flag_index, self._local_bytes, times, self._long_step_indices
        )
        if error := self._device.detachable_runs.execute(request, pin_resources):
            self._device.record_error(error)

    def _allocate_all(self, sizes: list[tuple[int, int]]) -> dict[int, DeviceMemory]:
        """Allocates each (allocation index, size) of `sizes`. On failure, frees what it has allocated."""
        memories: dict[int, DeviceMemory] = {}
        try:
            for index, size in sizes:
                memories[index] = self._device.memory.allocate(size)
        except Error:
            for memory in memories.values():
                self._device.free(memory)
            raise
        return memories

    def _abort_run(self, error: Error) -> None:
        if not fail_detachable_run(error):
            self._device.record_error(error)
            self._device.thread_pool.abort_run()
