"""The Device implementation for an NVIDIA GPU."""

import weakref
from contextlib import suppress

from thunkd.errors import DeviceLostError, InvalidArgumentError, NotFoundError, UnsupportedError
from thunkd_server.executable.executable import Executable
from thunkd_server.runtime.clique import Clique
from thunkd_server.runtime.cuda.cancellation import CancellationTracker
from thunkd_server.runtime.cuda.command_executor import DeviceResources
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.discovery import find_gpus
from thunkd_server.runtime.cuda.instruments import CudaInstruments
from thunkd_server.runtime.cuda.loaded_executable import CudaLoadedExecutable
from thunkd_server.runtime.cuda.multi_device_executable import MultiDeviceLoadedExecutable
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable, MemoryStats


class CudaDevice(Device):
    def __init__(self, name: str) -> None:
        gpus = {spec.name: spec for spec in find_gpus()}
        if name not in gpus:
            raise NotFoundError(f"there is no device {name}; the GPUs are: {', '.join(gpus) or 'none'}")
        self.name, self.description, self.target = name, gpus[name].description, gpus[name].target
        self._gpu = CudaContext(int(name.removeprefix("cuda:")))
        self._resources = DeviceResources(self._gpu)
        self._cancellation = CancellationTracker(self._gpu)
        self._executables: weakref.WeakSet[CudaLoadedExecutable] = weakref.WeakSet()

    def allocate(self, size: int) -> DeviceMemory:
        self._gpu.make_current()
        return self._resources.memory.allocate(size)

    def free(self, memory: DeviceMemory) -> None:
        self._cancellation.record_free(memory)
        self._resources.memory.free(memory)

    def write(self, memory: DeviceMemory, offset: int, data: memoryview) -> None:
        _check_range(memory, offset, data)
        self._gpu.make_current()
        if data.nbytes:
            self._resources.transfers.write(memory.address + offset, data)

    def read(self, memory: DeviceMemory, offset: int, output: memoryview) -> None:
        _check_range(memory, offset, output)
        self._gpu.make_current()
        if not output.nbytes or self._cancellation.may_be_incomplete(memory):
            self._wait_until_idle()
        self._cancellation.require_complete(memory)
        if output.nbytes:
            self._resources.transfers.read(memory.address + offset, output)
            self._cancellation.record_idle()

    def load(self, executable: Executable) -> LoadedExecutable:
        if executable.target != self.target:
            raise UnsupportedError(
                f"the executable was built for {executable.target.name}, and {self.name} runs {self.target.name}"
            )
        self._gpu.make_current()
        executable_class = MultiDeviceLoadedExecutable if executable.spread else CudaLoadedExecutable
        loaded = self._resources.memory.retry_on_oom(
            lambda: executable_class(self._resources, self._cancellation, executable)
        )
        self._executables.add(loaded)
        return loaded

    def set_clique(self, clique: Clique | None) -> None:
        self._gpu.clique = clique

    def synchronize(self) -> None:
        self._gpu.make_current()
        self._wait_until_idle()
        self._cancellation.raise_if_interrupted()

    def cancel(self) -> None:
        self._cancellation.set_flag(True)
        if clique := self._gpu.clique:
            clique.abort()

    def resume(self) -> None:
        self._cancellation.set_flag(False)

    def create_instruments(self) -> CudaInstruments:
        self._gpu.make_current()
        return CudaInstruments(self._resources)

    def get_memory_stats(self) -> MemoryStats:
        return self._resources.memory.get_stats()

    def close(self) -> None:
        if self._cancellation.closed:
            return
        self._cancellation.close()
        with suppress(DeviceLostError):
            self._gpu.make_current()
            self._gpu.synchronize_stream()
        for loaded in self._executables:
            loaded.cleanup.close()
        self._resources.graphs.evict_all()
        self._gpu.cleanup.close()

    def _wait_until_idle(self) -> None:
        self._gpu.synchronize_stream()
        self._cancellation.record_idle()


def _check_range(memory: DeviceMemory, offset: int, data: memoryview) -> None:
    if offset < 0 or offset + data.nbytes > memory.size:
        raise InvalidArgumentError(f"{data.nbytes} bytes at offset {offset} do not fit an array of {memory.size} bytes")
