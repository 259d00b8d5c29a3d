"""Prints the devices and packages that the check runs with, and runs the self-test. Fails with no GPU."""

import sys
from importlib import metadata

from cuda.bindings import driver

from thunkd_server.autotuning.device_profile import load_device_profile
from thunkd_server.cache.settings import get_default_directory
from thunkd_server.runtime.devices import discover_devices, find_software_stack

PACKAGES = ["cuda-bindings", "nvmath-python", "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nvjitlink", "llvmlite"]
PACKAGES += ["jax", "grpcio", "protobuf", "numpy", "ml-dtypes"]


def main():
    print("Python", sys.version.split()[0])
    for package in PACKAGES:
        print(
            package,
            next((distribution.version for distribution in metadata.distributions(name=package)), "is not installed"),
        )
    devices = discover_devices()
    if len(devices) == 1:
        sys.exit("there is no GPU")
    print(f"driver API {driver.cuDriverGetVersion()[1]}")
    print("; ".join(f"{device.name}: {device.description}, {device.target.name}" for device in devices[:-1]))
    get_default_directory().mkdir(parents=True, exist_ok=True)
    profile = load_device_profile(devices[0], find_software_stack(devices[0].target), get_default_directory())
    print(f"{profile.identity}; disabled kernel families: {profile.disabled_families or 'none'}")


if __name__ == "__main__":
    main()
