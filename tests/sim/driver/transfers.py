"""Copies and memsets."""

import numpy as np

from tests.sim.driver.allocation import allocation_table, find_pinned_region
from tests.sim.driver.api import entry
from tests.sim.driver.queues import lookup_stream, wait_for_tasks
from tests.sim.driver.structs import Copy3D, MemsetParams, NodeType
from tests.sim.driver.topology import Work
from tests.sim.errors import Result, require
from tests.sim.memory import HostRegion, view_host_bytes
from tests.sim.simulator import simulator

DEVICE, PINNED, PAGEABLE = "device", "pinned", "pageable"
_HOST_TYPE, _DEVICE_TYPE, _UNIFIED_TYPE = 1, 2, 4


def _get_memory_kind(address, size, must_be_addressable=False):
    """Returns DEVICE, PINNED or PAGEABLE. Rejects a range that overruns its allocation."""
    require(address, "the address is null")
    if allocation_table.is_device_address(address):
        region, kind = allocation_table.regions.find(address), DEVICE
        require(region, f"{address:#x} is in no live allocation")
    else:
        region, kind = find_pinned_region(address), PINNED
    if region is None:
        require(not must_be_addressable, f"{address:#x} is not a device address")
        return PAGEABLE
    require(address + size <= region.end, f"{size} bytes at offset {address - region.base} of {region.size} overrun it")
    return kind


class Copy(Work):
    type = NodeType.MEMCPY
    name = "copy"

    def __init__(self, target, source, size, on_device=(False, False)):
        self.target, self.source, self.size = target, source, size
        self.kinds = _get_memory_kind(target, size, on_device[0]), _get_memory_kind(source, size, on_device[1])
        self.is_launch = self.kinds == (DEVICE, DEVICE)
        require(not self.is_launch or abs(target - source) >= size, "the source and the target overlap")

    def _get_region(self, address, kind):
        if kind == PAGEABLE:
            return HostRegion(address, self.size)
        return simulator.memory.holding(address, self.size, "a copy")

    def run(self, execution):
        target, source = map(self._get_region, (self.target, self.source), self.kinds)
        target.copy_from(self.target, source, self.source, self.size)
        if self.is_launch:
            simulator.counters.copies += 1
        else:
            simulator.counters.transfers += 1


def parse_memcpy_params(address):
    params = Copy3D.from_address(address)
    require(params.height == params.depth == 1, "the simulator has only one-dimensional copies", Result.NOT_SUPPORTED)
    require(params.width, "a copy node cannot be empty")

    def parse_endpoint(name):
        kind, host, device, x = (getattr(params, f"{name}_{field}") for field in ("type", "host", "device", "x"))
        require(kind in (_HOST_TYPE, _DEVICE_TYPE, _UNIFIED_TYPE), f"the {name} has no memory type")
        return (host if kind == _HOST_TYPE else device) + x, kind == _DEVICE_TYPE

    (target, target_on_device), (source, source_on_device) = parse_endpoint("target"), parse_endpoint("source")
    return Copy(target, source, params.width, (target_on_device, source_on_device))


def _submit_copy(target, source, size, stream_handle, on_device, is_async):
    stream = lookup_stream(stream_handle)
    if size == 0:
        return
    copy = Copy(target, source, size, on_device)
    if stream.capture:
        stream.submit(copy)
        return
    if copy.kinds[1] == PAGEABLE:
        # The call returns once the bytes are staged; they may reach the device later.
        copy.staged = view_host_bytes(source, size).copy()
        copy.source = copy.staged.ctypes.data
    task = stream.submit(copy)
    if copy.kinds[0] == PAGEABLE or (not is_async and PINNED in copy.kinds):
        wait_for_tasks(stream.device, [task])


def _export_copies(name, on_device, suffix):
    entry(f"cuMemcpy{name}{suffix}", "ppp")(lambda *arguments: _submit_copy(*arguments, 0, on_device, is_async=False))
    entry(f"cuMemcpy{name}Async{suffix}", "pppp")(lambda *arguments: _submit_copy(*arguments, on_device, is_async=True))


_export_copies("", (False, False), "")
_export_copies("HtoD", (True, False), "_v2")
_export_copies("DtoH", (False, True), "_v2")
_export_copies("DtoD", (True, True), "_v2")


class Memset(Work):
    type = NodeType.MEMSET
    name = "memset"
    is_launch = True

    def __init__(self, target, value, element_size, count):
        require(element_size in (1, 2, 4), "the element size must be 1, 2 or 4")
        require(target % element_size == 0, "the address is not aligned to the element size")
        self.target, self.size = target, element_size * count
        self.pattern = np.array([value % (1 << 8 * element_size)], f"u{element_size}")
        self.kinds = (_get_memory_kind(target, self.size, must_be_addressable=True),)

    def run(self, execution):
        region = simulator.memory.holding(self.target, self.size, "a memset")
        region.write(self.target, self.pattern.repeat(self.size // self.pattern.itemsize).view(np.uint8))
        simulator.counters.memsets += 1


def parse_memset_params(address):
    params = MemsetParams.from_address(address)
    require(params.width and params.height, "a memset node cannot be empty")
    require(params.height == 1, "the simulator has only one-dimensional memsets", Result.NOT_SUPPORTED)
    require(params.value >> 8 * params.element_size == 0, "the value is wider than an element")
    return Memset(params.target, params.value, params.element_size, params.width)


def _export_memsets(element_size):
    @entry(f"cuMemsetD{8 * element_size}_v2", "pup")
    @entry(f"cuMemsetD{8 * element_size}Async", "pupp")
    def memset(target, value, count, stream_handle=0):
        stream = lookup_stream(stream_handle)
        if count:
            stream.submit(Memset(target, value, element_size, count))


for _element_size in (1, 2, 4):
    _export_memsets(_element_size)
