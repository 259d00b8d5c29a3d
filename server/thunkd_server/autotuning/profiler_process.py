"""The process in which candidates run, so that one that faults or hangs costs no client a buffer.

Its arguments are a device's name, its parent's process id, and the descriptor of a connection. Each request is the name
of a method of CandidateRunner with its arguments.
"""

import dataclasses
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np

from thunkd.errors import DeviceLostError, Error, InternalError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.executable import ALIGNMENT, Allocation, EntryBuffer, Executable
from thunkd_server.executable.serialization import deserialize_executable
from thunkd_server.executable.thunks import ArrayType
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable
from thunkd_server.runtime.devices import open_device
from thunkd_server.runtime.transfers import run_on_arrays

_IDLE_TIMEOUT_SECONDS = 120  # a CUDA context holds several hundred megabytes of the device's memory
_PARENT_POLL_SECONDS = 0.5
_GUARD_BYTES = 16 << 10
_GUARD_PATTERN = np.full(_GUARD_BYTES, 0x7B, np.uint8)  # as a float of any width, it is huge but finite
_RANDOM_PERIOD = 65_537  # elements; a prime, so that no two rows of an array are likely to be equal
_SAMPLING_BUDGET_SECONDS = 0.01
_EARLY_EXIT_SLOWDOWN = 1.5


@functools.lru_cache(64)
def _generate_pattern(dtype: DType, scale: float, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    if dtype.is_float or dtype.is_complex:
        return (generator.uniform(-1, 1, _RANDOM_PERIOD) * scale).astype(dtype.component.numpy)
    return generator.integers(0, 2 if dtype is DType.PRED else 8, _RANDOM_PERIOD).astype(dtype.numpy)


def _get_input_scale(array_type: ArrayType, is_recurrent: bool) -> float:
    """Matrices that shrink what they multiply keep a loop from amplifying differences of rounding."""
    is_scaled = is_recurrent and len(array_type.dims) > 1 and array_type.dtype.bits > 8
    return 1 / math.sqrt(max(array_type.dims[-2:])) if is_scaled else 1


class _GuardedBuffers:
    """Buffers in one allocation, with guard bytes before and after each."""

    def __init__(self, runner: "CandidateRunner", sizes: Sequence[int]) -> None:
        self._device, self._instruments = runner.device, runner.instruments
        offsets, total_bytes = [], _GUARD_BYTES
        for size in sizes:
            offsets.append(total_bytes)
            total_bytes += size + -size % ALIGNMENT + _GUARD_BYTES
        self._block = self._instruments.allocate(total_bytes)
        self._instruments.fill(self._block, _GUARD_PATTERN)
        self.buffers = [
            DeviceMemory(self._block.address + offset, size) for offset, size in zip(offsets, sizes, strict=True)
        ]
        starts = [0, *(offset + size for offset, size in zip(offsets, sizes, strict=True))]
        self._guards = list(zip(starts, [*offsets, total_bytes], strict=True))

    def has_intact_guards(self) -> bool:
        for start, stop in self._guards:
            contents = np.empty(stop - start, np.uint8)
            self._device.read(self._block, start, contents.data)
            if (contents != _GUARD_PATTERN[0]).any():
                return False
        return True

    def free(self) -> None:
        self._instruments.free(self._block)


def _externalize_buffers(executable: Executable) -> tuple[Executable, list[int]]:
    """Makes the results and the scratch memory arguments, after the real ones. Also returns their sizes."""
    allocations = list(executable.allocations)
    indices = [entry_buffer.allocation for entry_buffer in executable.results]
    indices += [index for index, allocation in enumerate(allocations) if allocation.kind == "scratch"]
    for index in indices:
        allocations[index] = Allocation("argument", allocations[index].size)
    entry_buffers = tuple(EntryBuffer(ArrayType(DType.U8, (allocations[index].size,)), index) for index in indices)
    changes = {"arguments": executable.arguments + entry_buffers, "results": (), "allocations": tuple(allocations)}
    return dataclasses.replace(executable, **changes), [allocations[index].size for index in indices]  # type: ignore[arg-type]


class CandidateRunner:
    """The first candidate that it checks after a `reset` is the baseline."""

    def __init__(self, device: Device) -> None:
        self.device, self.instruments = device, device.create_instruments()
        self._inputs: _GuardedBuffers | None = None
        self._outputs: _GuardedBuffers | None = None
        self._baseline: _GuardedBuffers | None = None
        self._magnitudes: list[float] = []
        self._loaded: LoadedExecutable | None = None

    @property
    def is_idle(self) -> bool:
        return self._inputs is None

    def reset(self) -> None:
        self._unload_candidate()
        for buffers in filter(None, (self._inputs, self._baseline)):
            buffers.free()
        self._inputs = self._baseline = None

    def execute(self, data: bytes, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        executable = deserialize_executable(data)
        loaded = self.device.load(executable)
        try:
            return run_on_arrays(self.device, loaded, executable, arrays)
        finally:
            loaded.unload()

    def load_candidate(self, data: bytes, is_recurrent: bool) -> None:
        self._unload_candidate()
        executable = deserialize_executable(data)
        if self._inputs is None:
            self._inputs = _GuardedBuffers(
                self, [executable.allocations[entry_buffer.allocation].size for entry_buffer in executable.arguments]
            )
            for index, (entry_buffer, memory) in enumerate(
                zip(executable.arguments, self._inputs.buffers, strict=True)
            ):
                if memory.size:
                    scale = _get_input_scale(entry_buffer.type, is_recurrent)
                    self.instruments.fill(memory, _generate_pattern(entry_buffer.type.dtype, scale, index % 8))
        self._result_types = [entry_buffer.type.dtype for entry_buffer in executable.results]
        external, sizes = _externalize_buffers(executable)
        self._outputs = _GuardedBuffers(self, sizes)
        self._arguments = self._inputs.buffers + self._outputs.buffers
        self._loaded = self.device.load(external)

    def check_candidate(self, tolerance: float, max_outlier_fraction: float) -> str | None:
        """Runs it once. Returns "overrun" or "mismatch", or None if it passes."""
        assert self._inputs and self._outputs
        self._launch()
        self.device.synchronize()
        if not (self._inputs.has_intact_guards() and self._outputs.has_intact_guards()):
            return "overrun"
        types = [dtype.component if dtype.component.is_float else DType.U8 for dtype in self._result_types]
        results = list(zip(self._outputs.buffers, types, strict=False))
        if self._baseline is None:
            self._baseline = self._outputs
            comparisons = (self.instruments.compare(memory, memory, dtype, 0) for memory, dtype in results)
            self._magnitudes = [comparison.max_magnitude for comparison in comparisons]
            return None
        for (actual, dtype), expected, magnitude in zip(
            results, self._baseline.buffers, self._magnitudes, strict=False
        ):
            comparison = self.instruments.compare(actual, expected, dtype, tolerance * magnitude * dtype.is_float)
            if comparison.mismatch_count > max_outlier_fraction * actual.size / dtype.itemsize:
                return "mismatch"
        return None

    def time_candidate(self, sample_count: int, best_seconds: float) -> float:
        """The shortest sample, since other processes' work on the device only ever adds time."""
        samples = [self.instruments.time_launch(self._launch)]
        while len(samples) < sample_count:
            samples.append(self.instruments.time_launch(self._launch))
            if (
                sum(samples) > _SAMPLING_BUDGET_SECONDS * sample_count / 5
                or min(samples) > _EARLY_EXIT_SLOWDOWN * best_seconds
            ):
                break
        return min(samples)

    def _launch(self) -> None:
        assert self._loaded
        self._loaded.launch(self._arguments)

    def _unload_candidate(self) -> None:
        loaded, outputs, self._loaded, self._outputs = self._loaded, self._outputs, None, None
        if loaded:
            loaded.unload()
        if outputs and outputs is not self._baseline:
            outputs.free()


def _exit_with_parent(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _serve_requests(connection: Connection, device_name: str) -> None:
    runner = CandidateRunner(open_device(device_name))
    while connection.poll(_IDLE_TIMEOUT_SECONDS if runner.is_idle else None):
        method_name, arguments = connection.recv()
        try:
            connection.send(getattr(runner, method_name)(*arguments))
        except DeviceLostError:
            raise
        except Error as error:
            connection.send(error)


def main() -> None:
    device_name, parent_id, descriptor = sys.argv[1:]
    threading.Thread(target=_exit_with_parent, args=(int(parent_id),), daemon=True).start()
    connection = Connection(int(descriptor))
    try:
        _serve_requests(connection, device_name)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        connection.send(error if isinstance(error, Error) else InternalError(repr(error)))
    finally:
        os._exit(0)  # an orderly exit would wait for the device


if __name__ == "__main__":
    main()
