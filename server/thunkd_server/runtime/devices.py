"""Finding and opening this machine's devices. Both call CUDA, so neither belongs in a process that later forks."""

import re

from thunkd.errors import NotFoundError
from thunkd_server.executable.target import Target
from thunkd_server.runtime.device import Device, DeviceSpec, SoftwareStack

__all__ = ["DeviceSpec", "discover_devices", "find_software_stack", "open_device"]

# The imports below are local so that a GPU's worker never loads LLVM, nor the host's worker CUDA.


def discover_devices() -> list[DeviceSpec]:
    """Returns the usable GPUs, then the host. Raises DeviceLostError if an installed driver does not work."""
    from thunkd_server.runtime.cuda.discovery import find_gpus
    from thunkd_server.runtime.host.cpu import get_host_target

    target = get_host_target()
    return [*find_gpus(), DeviceSpec("host:0", f"CPU ({target.cpu})", target)]


def find_software_stack(target: Target) -> SoftwareStack:
    if not target.is_gpu:
        return SoftwareStack()
    from thunkd_server.runtime.cuda import discovery

    return discovery.find_software_stack()


def open_device(name: str, host_devices: int = 1) -> Device:
    """The host's cores and memory are divided among `host_devices`."""
    if name in (f"host:{index}" for index in range(host_devices)):
        from thunkd_server.runtime.host.device import HostDevice

        return HostDevice(name=name, device_count=host_devices)
    if re.fullmatch(r"cuda:\d+", name):
        from thunkd_server.runtime.cuda.device import CudaDevice

        return CudaDevice(name)
    raise NotFoundError(f"there is no device {name!r}; devices are named host:0, cuda:0, cuda:1 and so on")
