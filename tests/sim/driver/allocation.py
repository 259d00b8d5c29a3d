"""Device memory, pools and pinned host memory."""

import ctypes
import mmap
from collections import defaultdict

from tests.sim.driver.api import entry
from tests.sim.driver.queues import forbid_during_capture, lookup_stream, synchronize_device
from tests.sim.driver.structs import NodeType, PoolProperties
from tests.sim.driver.topology import Work
from tests.sim.errors import Result, require
from tests.sim.library import write_value
from tests.sim.memory import AddressSpace, HostRegion, Region, round_up
from tests.sim.simulator import simulator

_FIRST_ADDRESS = 0x2000_0000_0000
_GUARD_BYTES = 1 << 20  # Between allocations, so that an overrun faults.
_ALIGNMENT = 256
_RELEASE_THRESHOLD, _RESERVED_CURRENT, _RESERVED_HIGH, _USED_CURRENT, _USED_HIGH = range(4, 9)


class AllocationTable:
    """The host's view of allocations. A stream-ordered one is visible to the device only once its stream reaches it."""

    def __init__(self):
        self.next_address = _FIRST_ADDRESS
        self.regions = AddressSpace()
        self.pools = {}  # By region.

    def is_device_address(self, address):
        return _FIRST_ADDRESS <= address < self.next_address

    def add(self, region, pool):
        self.regions.add(region)
        self.pools[region] = pool

    def reserve_address(self, size):
        """Returns an unused address with exactly the guaranteed alignment. The host cannot dereference it."""
        address = self.next_address + _ALIGNMENT
        self.next_address += round_up(size, _GUARD_BYTES) + _GUARD_BYTES
        return address

    def take(self, address):
        region = self.regions.find(address)
        require(region and region.base == address, f"{address:#x} is not the start of a live allocation")
        self.regions.remove(region)
        return region, self.pools.pop(region)


allocation_table = AllocationTable()


def _get_free_bytes(device):
    return simulator.settings.memory_bytes - device.allocated_bytes - sum(pool.reserved for pool in device.pools)


def _require_free_memory(device, size):
    require(
        size <= _get_free_bytes(device), f"{size} bytes requested, {_get_free_bytes(device)} free", Result.OUT_OF_MEMORY
    )


def create_device_region(device, size):
    region = Region(allocation_table.reserve_address(size), size, device)
    simulator.memory.add(region)
    return region


@entry("cuMemGetInfo_v2", "PP")
def _get_memory_info():
    return max(_get_free_bytes(simulator.current), 0), simulator.settings.memory_bytes


@entry("cuMemAlloc_v2", "Pp")
def _allocate_memory(size):
    forbid_during_capture("cuMemAlloc")
    require(size, "the size is 0")
    device = simulator.current
    _require_free_memory(device, size)
    device.allocated_bytes += size
    region = create_device_region(device, size)
    allocation_table.add(region, None)
    return region.base


def _record_free(region, pool):
    if pool is None:
        region.device.allocated_bytes -= region.size
    else:
        pool.used -= region.size


@entry("cuMemFree_v2", "p")
def _free_memory(address):
    forbid_during_capture("cuMemFree")
    if address:
        region, pool = allocation_table.take(address)
        _record_free(region, pool)
        if pool is None:
            synchronize_device(region.device)
        simulator.memory.remove(region)


class Pool:
    def __init__(self, device, max_size=0):
        self.device = device
        self.max_size = max_size
        self.release_threshold = 0
        self.used = self.reserved = self.peak_used = self.peak_reserved = 0
        self.freed = defaultdict(list)  # By size: the address, and the task that frees it.
        device.pools.append(self)

    def trim(self, min_bytes_to_keep):
        """Releases reserved memory above `min_bytes_to_keep`, except that of frees which have not run yet."""
        if self.reserved > max(min_bytes_to_keep, self.used):
            for size, blocks in list(self.freed.items()):
                blocks[:] = [(address, task) for address, task in blocks if not task.done]
                if not blocks:
                    del self.freed[size]
            pending_free_bytes = sum(size * len(blocks) for size, blocks in self.freed.items())
            self.reserved = min(self.reserved, max(min_bytes_to_keep, self.used + pending_free_bytes))

    def allocate(self, size, stream):
        require(not self.max_size or self.used + size <= self.max_size, "the pool is full", Result.OUT_OF_MEMORY)
        _require_free_memory(self.device, self.used + size - self.reserved)
        self.used += size
        self.reserved = max(self.reserved, self.used)
        self.peak_used, self.peak_reserved = max(self.peak_used, self.used), max(self.peak_reserved, self.reserved)
        blocks = self.freed.get(size, [])
        for index in reversed(range(len(blocks))):
            address, task = blocks[index]
            if task.done or task.stream is stream:
                del blocks[index]
                return address
        return allocation_table.reserve_address(size)


class AllocationWork(Work):
    """The alloc or free node of a stream-ordered allocation."""

    def __init__(self, region, starts):
        self.region = region
        self.type, self.name = (NodeType.MEM_ALLOC, "alloc") if starts else (NodeType.MEM_FREE, "free")

    def run(self, execution):
        (simulator.memory.add if self.type == NodeType.MEM_ALLOC else simulator.memory.remove)(self.region)


@entry("cuDeviceGetDefaultMemPool", "Pi")
@entry("cuDeviceGetMemPool", "Pi")
def _get_default_pool(ordinal):
    device = simulator.device(ordinal)
    if not hasattr(device, "default_pool"):
        device.default_pool = Pool(device)
    return simulator.handle(device.default_pool)


@entry("cuMemPoolCreate", "Pp")
def _create_pool(address):
    properties = PoolProperties.from_address(address)
    require(properties.allocation_type == 1 and properties.location_type == 1, "a pool is PINNED, on a DEVICE")
    return simulator.handle(Pool(simulator.device(properties.location), properties.max_size))


def _lookup_pool(handle):
    return simulator.lookup(handle, Pool, Result.INVALID_VALUE)


@entry("cuMemPoolDestroy", "p")
def _destroy_pool(handle):
    pool = _lookup_pool(handle)
    require(pool is not getattr(pool.device, "default_pool", None), "the default pool cannot be destroyed")
    simulator.release(pool)
    pool.release_threshold, pool.reserved = 0, pool.used
    if not pool.used:  # Otherwise it stays, since it has live allocations.
        pool.device.pools.remove(pool)


@entry("cuMemPoolSetAttribute", "pip")
def _set_pool_attribute(handle, attribute, address):
    pool, value = _lookup_pool(handle), ctypes.c_uint64.from_address(address).value
    require(1 <= attribute <= _USED_HIGH and attribute not in (_RESERVED_CURRENT, _USED_CURRENT), "invalid attribute")
    if attribute == _RELEASE_THRESHOLD:
        pool.release_threshold = value
    elif attribute == _RESERVED_HIGH:
        pool.peak_reserved = pool.reserved
    elif attribute == _USED_HIGH:
        pool.peak_used = pool.used


@entry("cuMemPoolGetAttribute", "pip")
def _get_pool_attribute(handle, attribute, address):
    pool = _lookup_pool(handle)
    require(_RELEASE_THRESHOLD <= attribute <= _USED_HIGH, f"the simulator has no pool attribute {attribute}")
    values = pool.release_threshold, pool.reserved, pool.peak_reserved, pool.used, pool.peak_used
    write_value(address, values[attribute - _RELEASE_THRESHOLD])


@entry("cuMemPoolTrimTo", "pp")
def _trim_pool(handle, min_bytes_to_keep):
    _lookup_pool(handle).trim(min_bytes_to_keep)


@entry("cuMemAllocFromPoolAsync", "Pppp")
def _allocate_from_pool(size, pool_handle, stream_handle):
    pool, stream = _lookup_pool(pool_handle), lookup_stream(stream_handle)
    if size == 0:
        return 0
    region = Region(pool.allocate(size, stream), size, pool.device)
    allocation_table.add(region, pool)
    if stream.capture:
        stream.submit(AllocationWork(region, starts=True))
    else:
        stream.enqueue(lambda: simulator.memory.add(region), always=True)
    return region.base


@entry("cuMemAllocAsync", "Ppp")
def allocate_async(size, stream_handle):
    return _allocate_from_pool(size, _get_default_pool(simulator.current.ordinal), stream_handle)


@entry("cuMemFreeAsync", "pp")
def free_async(address, stream_handle):
    stream = lookup_stream(stream_handle)
    if not address:
        return
    region, pool = allocation_table.take(address)
    _record_free(region, pool)
    if stream.capture:
        nodes = stream.capture.graph.nodes
        if not any(isinstance(node.work, AllocationWork) and node.work.region is region for node in nodes):
            stream.capture.refuse("a capture can free only what a graph has allocated", Result.INVALID_VALUE)
        stream.submit(AllocationWork(region, starts=False))
        return
    task = stream.enqueue(lambda: simulator.memory.remove(region), always=True)
    if pool is not None:
        pool.freed[region.size].append((address, task))


def find_pinned_region(address):
    region = simulator.memory.find(address)
    return region if region is not None and region.on_host else None


@entry("cuMemHostAlloc", "Ppu")
@entry("cuMemAllocHost_v2", "Pp")
def _allocate_pinned(size, flags=0):
    forbid_during_capture("allocating pinned memory")
    require(flags < 8, "unknown flags")
    if size == 0:
        return 0
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages[: min(size, mmap.PAGESIZE)] = b"\xf5" * min(size, mmap.PAGESIZE)  # Pinned memory is not zeroed.
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    simulator.memory.add(HostRegion(address, size, owner=pages))
    return address


@entry("cuMemFreeHost", "p")
def _free_pinned(address):
    forbid_during_capture("freeing pinned memory")
    if address:
        region = find_pinned_region(address)
        require(region and region.base == address and region.owner is not None, "cuMemHostAlloc did not return this")
        synchronize_device(simulator.current)
        simulator.memory.remove(region)


@entry("cuMemHostRegister_v2", "ppu")
def _register_host_memory(address, size, flags):
    forbid_during_capture("registering memory")
    require(address and size and flags < 16, "the address and the size must not be 0")
    overlaps = any(region.base < address + size and address < region.end for region in simulator.memory)
    require(not overlaps, "the range is pinned already", Result.HOST_MEMORY_ALREADY_REGISTERED)
    simulator.memory.add(HostRegion(address, size))


@entry("cuMemHostUnregister", "p")
def _unregister_host_memory(address):
    region = find_pinned_region(address)
    is_registered = region and region.base == address and region.owner is None
    require(is_registered, "no registered range starts there", Result.HOST_MEMORY_NOT_REGISTERED)
    simulator.memory.remove(region)  # A copy that is still queued will fault.


@entry("cuMemHostGetDevicePointer_v2", "Ppu")
def _get_device_pointer(address, flags):
    require(flags == 0 and find_pinned_region(address), "the address is not in pinned memory")
    return address
