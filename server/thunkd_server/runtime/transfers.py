"""Running a loaded executable on NumPy arrays."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from thunkd.arrays import get_byte_view
from thunkd_server.executable.executable import Executable
from thunkd_server.runtime.device import Device, DeviceMemory, LoadedExecutable


@contextlib.contextmanager
def upload_arguments(
    device: Device, executable: Executable, arrays: Sequence[np.ndarray]
) -> Iterator[list[DeviceMemory]]:
    """Uploads `arrays` for one launch. Frees them afterwards, except the donated ones, which the launch consumes."""
    memories = [device.allocate(array.nbytes) for array in arrays]
    for memory, array in zip(memories, arrays, strict=True):
        device.write(memory, 0, get_byte_view(array))
    device.synchronize()
    yield memories
    for memory, entry_buffer in zip(memories, executable.arguments, strict=True):
        if not entry_buffer.donated:
            device.free(memory)


def run_on_arrays(
    device: Device, loaded: LoadedExecutable, executable: Executable, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    with upload_arguments(device, executable, arrays) as arguments:
        memories = loaded.launch(arguments)
        device.synchronize()
    results = [np.empty(entry_buffer.type.dims, entry_buffer.type.dtype.numpy) for entry_buffer in executable.results]
    for memory, result in zip(memories, results, strict=True):
        device.read(memory, 0, get_byte_view(result))
        device.free(memory)
    return results
