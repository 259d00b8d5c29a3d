"""Calls of the CUDA driver, with its status codes turned into thunkd's errors."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from thunkd.errors import DeviceLostError, ExecutionError, OutOfMemoryError

Handle = Any
"""One of the driver's opaque objects: a stream, a function, a graph, a node."""

Status = driver.CUresult

# After any of these the context is unusable until the process exits.
STICKY_ERRORS = frozenset({214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911, 999})


class DriverError(ExecutionError):
    """A driver call failed with a non-sticky error. The device is still usable."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def call_driver(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Calls `function`, checks its status, and returns its outputs: an empty tuple, one value, or a tuple."""
    result = function(*arguments)
    if result[0]:
        _raise_driver_error(function.__name__, result[0])
    return result[1] if len(result) == 2 else result[1:]


def _raise_driver_error(function_name: str, status: Any) -> None:
    message = f"{function_name} failed with {status.name}"
    if status in STICKY_ERRORS:
        raise DeviceLostError(f"the GPU faulted: {message}")
    if status == Status.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(message)
    raise DriverError(message, status)


def get_device_attribute(device: Handle, name: str) -> int:
    return call_driver(
        driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
    )
