"""Running an executable on a device of this process, or on a server."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

import thunkd
from thunkd.errors import DeadlineExceededError
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.stats import compute_stats
from thunkd_server.runtime.device import DeviceMemory, LoadedExecutable, ThunkProfile
from thunkd_server.runtime.devices import open_device
from thunkd_server.runtime.transfers import run_on_arrays, upload_arguments

Arrays = Sequence[np.ndarray]


class ExecutableRunner(Protocol):
    description: str
    on_gpu: bool
    launch_count: int

    def run_executable(self, arrays: Arrays) -> list[np.ndarray]: ...

    def time_runs(self, arrays: Arrays, run_count: int) -> list[float]:
        """The seconds of each run, from its launch to its end, with the arguments already on the device."""

    def close(self) -> None: ...


class LocalRunner:
    """Drives the device from a dedicated thread, so that the caller can cancel a run on a timeout or an interrupt."""

    def __init__(self, device: str, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._device_thread = ThreadPoolExecutor(1, "device")
        self._device = self._device_thread.submit(open_device, device).result()
        self.target = self._device.target
        self.description = f"{device}, {self._device.description}"
        self.on_gpu = self.target.is_gpu
        self.launch_count = 0

    def load_executable(self, executable: Executable) -> None:
        """Replaces the previously loaded executable."""
        if self.launch_count:
            self._device_thread.submit(self._loaded.unload).result()
        self._executable = executable
        self._loaded: LoadedExecutable = self._device_thread.submit(self._device.load, executable).result()
        self.launch_count = compute_stats(executable).launches

    def run_executable(self, arrays: Arrays) -> list[np.ndarray]:
        return self._call_with_timeout(lambda: run_on_arrays(self._device, self._loaded, self._executable, arrays))

    def time_runs(self, arrays: Arrays, run_count: int) -> list[float]:
        def time_run() -> float:
            with upload_arguments(self._device, self._executable, arrays) as arguments:
                start = time.perf_counter()
                results = self._loaded.launch(arguments)
                self._device.synchronize()
                seconds = time.perf_counter() - start
            self._free_buffers(results)
            return seconds

        return [self._call_with_timeout(time_run) for _ in range(run_count)]

    def profile_thunks(self, arrays: Arrays) -> list[ThunkProfile]:
        """Profiles two runs and returns the second, since the first loads code."""

        def profile_run() -> list[ThunkProfile]:
            with upload_arguments(self._device, self._executable, arrays) as arguments:
                results, times = self._loaded.profile(arguments)
            self._free_buffers(results)
            return times

        self._call_with_timeout(profile_run)
        return self._call_with_timeout(profile_run)

    def close(self) -> None:
        with contextlib.suppress(thunkd.Error):  # after a fault, which has been reported already
            self._device_thread.submit(self._device.close).result()
        self._device_thread.shutdown()

    def _free_buffers(self, buffers: list[DeviceMemory]) -> None:
        for memory in buffers:
            self._device.free(memory)

    def _call_with_timeout[T](self, function: Callable[[], T]) -> T:
        future = self._device_thread.submit(function)
        try:
            return future.result(self._timeout)
        except TimeoutError:
            raise DeadlineExceededError(f"the run was stopped after {self._timeout:g} s") from None
        finally:
            if not future.done():
                self._device.cancel()


class RemoteRunner:
    def __init__(
        self,
        address: str,
        module: bytes,
        device: str | None,
        deterministic: bool,
        autotune: bool,
        timeout: float | None,
    ) -> None:
        self._timeout = timeout
        self._client = thunkd.connect(address)
        self._executable = self._client.compile(module, device=device, deterministic=deterministic, autotune=autotune)
        self.description = f"{address}, {self._executable.target}"
        self.on_gpu = self._executable.target != "host"
        self.launch_count = self._executable.stats.launches

    def run_executable(self, arrays: Arrays) -> list[np.ndarray]:
        return self._executable(*arrays, timeout=self._timeout)

    def time_runs(self, arrays: Arrays, run_count: int) -> list[float]:
        buffers = [self._executable.put(position, array) for position, array in enumerate(arrays)]
        times = []
        for _ in range(run_count):
            start = time.perf_counter()
            for result in self._executable.launch(*buffers, timeout=self._timeout)[:1]:
                result.wait()
            times.append(time.perf_counter() - start)
            for position in self._executable.donated:
                buffers[position] = self._executable.put(position, arrays[position])
        return times

    def close(self) -> None:
        self._client.close()
