"""Devices and their primary contexts."""

import ctypes

from tests.sim.driver.api import entry, require_initialized
from tests.sim.driver.queues import synchronize_device
from tests.sim.errors import Result, require
from tests.sim.simulator import Device, simulator

RESERVED_SHARED_BYTES = 1024  # Per block.
DEFAULT_SHARED_BYTES = 48 << 10
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_THREADS_PER_SM = {80: 2048, 90: 2048, 100: 2048}


def get_max_shared_bytes():
    return _SHARED_KIB[simulator.settings.compute_capability] << 10


def get_max_threads_per_sm():
    return _THREADS_PER_SM.get(simulator.settings.compute_capability, 1536)


def _get_device_attributes(device):
    major, minor = divmod(simulator.settings.compute_capability, 10)
    return {
        1: 1024,  # MAX_THREADS_PER_BLOCK
        **{2: 1024, 3: 1024, 4: 64},  # MAX_BLOCK_DIM
        **{5: 2**31 - 1, 6: 65535, 7: 65535},  # MAX_GRID_DIM
        8: DEFAULT_SHARED_BYTES,
        9: 65536,  # TOTAL_CONSTANT_MEMORY
        10: 32,  # WARP_SIZE
        12: 65536,  # MAX_REGISTERS_PER_BLOCK
        13: 1_980_000,  # CLOCK_RATE
        16: device.sm_count,
        17: 0,  # KERNEL_EXEC_TIMEOUT
        18: 0,  # INTEGRATED
        19: 1,  # CAN_MAP_HOST_MEMORY
        20: 0,  # COMPUTE_MODE
        31: 1,  # CONCURRENT_KERNELS
        32: 1,  # ECC_ENABLED
        33: 16 + device.ordinal,  # PCI_BUS_ID
        34: 0,  # PCI_DEVICE_ID
        36: 2_619_000,  # MEMORY_CLOCK_RATE
        37: 5120,  # GLOBAL_MEMORY_BUS_WIDTH
        38: 50 << 20,  # L2_CACHE_SIZE
        39: get_max_threads_per_sm(),
        40: 3,  # ASYNC_ENGINE_COUNT
        41: 1,  # UNIFIED_ADDRESSING
        50: 0,  # PCI_DOMAIN_ID
        75: major,
        76: minor,
        81: get_max_shared_bytes() + RESERVED_SHARED_BYTES,  # MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        82: 65536,  # MAX_REGISTERS_PER_MULTIPROCESSOR
        91: 1,  # CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        95: 1,  # COOPERATIVE_LAUNCH
        97: get_max_shared_bytes(),  # MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        99: 1,  # HOST_REGISTER_SUPPORTED
        106: 32,  # MAX_BLOCKS_PER_MULTIPROCESSOR
        111: RESERVED_SHARED_BYTES,
        115: 1,  # MEMORY_POOLS_SUPPORTED
        **({133: simulator.settings.mps_enabled} if simulator.settings.driver_version >= 12030 else {}),  # MPS_ENABLED
    }


def _device_entry(symbol, signature, since=0):
    return entry(symbol, signature, since, needs=require_initialized)


@entry("cuInit", "u", needs=None)
def _initialize_driver(flags):
    require(flags == 0, "flags must be 0")
    require(simulator.settings.devices, "no devices are simulated", Result.NO_DEVICE)
    simulator.initialized = True
    require_initialized()


@entry("cuDriverGetVersion", "I", needs=None)
def _get_driver_version():
    return simulator.settings.driver_version


@_device_entry("cuDeviceGetCount", "I")
def _get_device_count():
    return simulator.settings.devices


@_device_entry("cuDeviceGet", "Ii")
def _get_device(ordinal):
    return simulator.device(ordinal).ordinal


@_device_entry("cuDeviceGetName", "pii")
def _get_device_name(address, size, ordinal):
    simulator.device(ordinal)
    name = b"Simulated NVIDIA H100"[: size - 1] + b"\0"
    ctypes.memmove(address, name, len(name))


@_device_entry("cuDeviceGetUuid_v2", "pi")
def _get_device_uuid(address, ordinal):
    ctypes.memmove(address, b"simulated-gpu-%02d" % simulator.device(ordinal).ordinal, 16)


@_device_entry("cuDeviceTotalMem_v2", "Pi")
def _get_total_memory(ordinal):
    simulator.device(ordinal)
    return simulator.settings.memory_bytes


@_device_entry("cuDeviceGetAttribute", "Iii")
def _get_device_attribute(attribute, ordinal):
    attributes = _get_device_attributes(simulator.device(ordinal))
    require(attribute in attributes, f"the simulator has no device attribute {attribute}")
    return attributes[attribute]


@_device_entry("cuDevicePrimaryCtxRetain", "Pi")
def _retain_primary_context(ordinal):
    device = simulator.device(ordinal)
    device.retain_count += 1
    return simulator.handle(device)


@_device_entry("cuDevicePrimaryCtxRelease_v2", "i")
def _release_primary_context(ordinal):
    device = simulator.device(ordinal)
    require(device.retain_count, "the primary context is not retained", Result.INVALID_CONTEXT)
    device.retain_count -= 1
    if not device.retain_count:
        for stream in list(device.streams):
            stream.drain()
        simulator.report()


@_device_entry("cuDevicePrimaryCtxSetFlags_v2", "iu")
def _set_context_flags(ordinal, flags):
    simulator.device(ordinal)
    require(flags < 0x100, "unknown context flags")


def get_context_device(handle):
    return simulator.lookup(handle, Device, Result.INVALID_CONTEXT)


@_device_entry("cuCtxSetCurrent", "p")
def _set_current_context(handle):
    simulator.thread.contexts[-1:] = [get_context_device(handle)] if handle else []


@_device_entry("cuCtxGetCurrent", "P")
def _get_current_context():
    return simulator.handle(simulator.current) if simulator.current else 0


@_device_entry("cuCtxPushCurrent_v2", "p")
def _push_context(handle):
    simulator.thread.contexts.append(get_context_device(handle))


@_device_entry("cuCtxPopCurrent_v2", "P")
def _pop_context():
    require(simulator.current, "this thread has no current context", Result.INVALID_CONTEXT)
    return simulator.handle(simulator.thread.contexts.pop())


@entry("cuCtxGetDevice", "I")
def _get_current_ordinal():
    return simulator.current.ordinal


@entry("cuCtxGetDevice_v2", "Ip", since=13000)
def _get_context_ordinal(handle):
    return (get_context_device(handle) if handle else simulator.current).ordinal


@entry("cuCtxSynchronize", "")
def _synchronize_current_context():
    synchronize_device(simulator.current)


@entry("cuCtxSynchronize_v2", "p", since=13000)
def _synchronize_context(handle):
    synchronize_device(get_context_device(handle) if handle else simulator.current)


@entry("cuCtxGetStreamPriorityRange", "II")
def _get_priority_range():
    return 0, -5
