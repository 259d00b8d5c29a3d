"""Entry points of the driver, and the checks that all of them make."""

import ctypes

from tests.sim.errors import Fault, Result, require
from tests.sim.library import Library, intern_c_string
from tests.sim.simulator import simulator

library = Library("libcuda.so.1", Result.UNKNOWN)


def require_driver(version, feature):
    message = f"{feature} needs driver {version // 1000}.{version % 1000 // 10}"
    require(simulator.settings.driver_version >= version, message, Result.NOT_SUPPORTED)


def require_initialized():
    require(simulator.initialized, "cuInit has not been called", Result.NOT_INITIALIZED)
    require(not simulator.forked, "a process forked after cuInit cannot use CUDA", Result.NOT_INITIALIZED)


def require_context():
    require_initialized()
    device = simulator.current
    require(device is not None, "this thread has no current context", Result.INVALID_CONTEXT)
    require(device.retain_count, "the current context has been released", Result.CONTEXT_IS_DESTROYED)
    raise_fault(device)


def raise_fault(device):
    if device.fault is not None:
        raise Fault(str(device.fault), device.fault.code)


def simulate_driver_crash(cause):
    """Records and returns a sticky fault, for a call that is known to crash the real driver."""
    fault = Fault(f"{cause} can crash the driver")
    simulator.current.fail(fault)
    return fault


def entry(symbol, signature, since=0, needs=require_context):
    """`since` is the first driver version with this signature."""

    def check():
        if since:
            require_driver(since, "this entry point")
        if needs is not None:
            needs()

    return library.entry(symbol, signature, name=symbol.partition("_v")[0], version=since, check=check)


@entry("cuGetProcAddress_v2", "pPipI", needs=None)
def _get_entry_point(name_address, version, flags):
    name = ctypes.string_at(name_address).decode()
    candidates = [candidate for candidate in library.entries if candidate.name == name and candidate.version <= version]
    if not candidates:
        return 0, 1
    newest = max(candidates, key=lambda candidate: candidate.version)
    return (newest.address, 0) if newest.version <= simulator.settings.driver_version else (0, 2)


@entry("cuGetErrorName", "iP", needs=None)
def _get_error_name(code):
    require(code in list(Result), f"unknown error {code}")
    return intern_c_string(f"CUDA_ERROR_{Result(code).name}" if code else "CUDA_SUCCESS")


@entry("cuGetErrorString", "iP", needs=None)
def _get_error_string(code):
    """Unlike the real driver, appends the reason why `code` was last returned."""
    require(code in list(Result), f"unknown error {code}")
    description = Result(code).name.lower().replace("_", " ")
    return intern_c_string(f"{description} ({simulator.reasons[code]})" if code in simulator.reasons else description)
