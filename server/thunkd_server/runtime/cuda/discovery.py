"""Enumerates the GPUs and selects the target for each."""

import ctypes
import importlib.util
import logging
import os
from contextlib import suppress
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError

from thunkd.errors import DeviceLostError, Error
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import DEVICE_DESCRIPTIONS, Target
from thunkd_server.runtime.cuda import cudnn
from thunkd_server.runtime.cuda.api import DriverError, Status, call_driver, get_device_attribute
from thunkd_server.runtime.device import DeviceSpec, SoftwareStack

_log = logging.getLogger(__name__)
_NO_GPU_STATUSES = (Status.CUDA_ERROR_NO_DEVICE, Status.CUDA_ERROR_STUB_LIBRARY)

MIN_DRIVER_VERSION = 13_000
"""An older driver cannot load the cubins that CUDA 13's assembler writes."""
MIN_DRIVER_RELEASE = 580


def find_gpus() -> list[DeviceSpec]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    try:
        call_driver(driver.cuInit, 0)
        gpus = [_describe_gpu(ordinal) for ordinal in range(call_driver(driver.cuDeviceGetCount))]
    except DynamicLibNotFoundError:
        return []
    except (Error, RuntimeError) as error:  # the bindings raise RuntimeError for a missing entry point
        if isinstance(error, DriverError) and error.status in _NO_GPU_STATUSES:
            return []
        raise DeviceLostError(
            f"the CUDA driver is installed but does not work ({error}); "
            "repair it, or set CUDA_VISIBLE_DEVICES to the empty string to use the host alone"
        ) from error
    if any(gpus):
        get_driver_version()
    return [gpu for gpu in gpus if gpu]


def get_driver_version() -> str:
    """Raises DeviceLostError if the driver is too old."""
    version = call_driver(driver.cuDriverGetVersion)
    text = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < MIN_DRIVER_VERSION:
        raise DeviceLostError(
            f"the NVIDIA driver supports {text}, which is too old: thunkd needs release {MIN_DRIVER_RELEASE} or later; "
            "upgrade it, or set CUDA_VISIBLE_DEVICES to the empty string to use the host alone"
        )
    return text


def find_software_stack() -> SoftwareStack:
    release_path = Path("/proc/driver/nvidia/version")  # unlike the CUDA version, it changes with every release
    release = release_path.read_text().partition("\n")[0] if release_path.exists() else ""
    versions = {}
    with suppress(RuntimeError, OSError):
        if importlib.util.find_spec("nvmath"):
            pathfinder.load_nvidia_dynamic_lib("cublasLt")
            versions[KernelFamily.CUBLASLT.value] = ctypes.CDLL("libcublasLt.so.13").cublasLtGetVersion()
    with suppress(RuntimeError, OSError):
        versions[KernelFamily.CUDNN.value] = cudnn.load_library().cudnnGetVersion()
    return SoftwareStack(f"{get_driver_version()} {release}".strip(), versions)


def _describe_gpu(ordinal: int) -> DeviceSpec | None:
    device = call_driver(driver.cuDeviceGet, ordinal)
    model = call_driver(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
    capability = 10 * get_device_attribute(device, "COMPUTE_CAPABILITY_MAJOR") + get_device_attribute(
        device, "COMPUTE_CAPABILITY_MINOR"
    )
    # Code for an older target runs on a newer GPU, if that has at least the target's shared memory per block.
    shared_bytes = get_device_attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    usable = [
        name
        for name, description in DEVICE_DESCRIPTIONS.items()
        if int(name.removeprefix("sm_")) <= capability and description.shared_bytes_per_block <= shared_bytes
    ]
    if not usable:
        _log.warning("cuda:%d (%s, sm_%d) is not used: thunkd needs sm_80 or later", ordinal, model, capability)
        return None
    return DeviceSpec(f"cuda:{ordinal}", model, Target(usable[-1]))
