"""Memory that the device can address, with a record of which bits have been written."""

import bisect
import ctypes
import threading
from functools import cached_property

import numpy as np

from tests.sim.errors import Fault, Result

POISON_PATTERN = 0xFFF5  # Repeated, it is a NaN in every float format.
MAX_ACCESS_BYTES = 32
_MAX_POISONED_BYTES = 16 << 20  # Larger regions stay untouched zero pages, so that they cost nothing.


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def view_host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Region:
    """One allocation. `data` and `written` start at `origin`: `base` rounded down to MAX_ACCESS_BYTES."""

    on_host = False

    def __init__(self, base, size, device=None):
        self.base = base
        self.size = size
        self.end = base + size
        self.origin = base - base % MAX_ACCESS_BYTES
        self.extent = round_up(self.end - self.origin, MAX_ACCESS_BYTES)
        self.device = device
        self.all_written = False
        self.stamps = {}  # The race detector's tables.
        self._row_views = {}

    @cached_property
    def data(self):
        if self.extent > _MAX_POISONED_BYTES:
            return np.zeros(self.extent, np.uint8)
        return np.full(self.extent // 2, POISON_PATTERN, np.uint16).view(np.uint8)

    @cached_property
    def written(self):
        """A bit mask over `data`: a set bit is initialized."""
        return np.zeros(self.extent, np.uint8)

    def rows(self, dtype, count):
        """`data` and `written` as arrays with one row for each aligned access of `count` elements."""
        views = self._row_views.get((dtype, count))
        if views is None:
            shape = (-1, count) if count > 1 else (-1,)
            views = self.data.view(dtype).reshape(shape), self.written.view(dtype).reshape(shape)
            self._row_views[dtype, count] = views
        return views

    def span(self, address, size):
        return slice(address - self.origin, address - self.origin + size)

    def read(self, address, size, consumer):
        """The bytes at `address`, which must all have been written."""
        span = self.span(address, size)
        if not self.all_written and size and self.written[span].min() != 0xFF:
            first_offset = address - self.base + int(np.argmax(self.written[span] != 0xFF))
            raise Fault(
                f"unwritten memory reaches {consumer}: byte {first_offset} of an allocation of {self.size} bytes"
            )
        return self.data[span]

    def write(self, address, data):
        span = self.span(address, len(data))
        self.data[span] = data
        if len(data) == self.size:
            self.all_written = True
            self.__dict__.pop("written", None)
            self._row_views.clear()
        elif not self.all_written:
            self.written[span] = 0xFF

    def enable_bit_tracking(self):
        """Clears `all_written` and materializes `written`. Call before clearing bits of `written`."""
        if self.all_written:
            self.written[:] = 0xFF
            self.all_written = False

    def forget(self, address, size):
        """Poisons the range and marks it unwritten, to model a library's use of its workspace."""
        self.enable_bit_tracking()
        span = self.span(address, size)
        self.written[span] = 0
        self.data[span][:_MAX_POISONED_BYTES] = 0xFF

    def copy_from(self, address, source, source_address, size):
        """Copies within the device: unwritten bytes stay unwritten."""
        if source.all_written or self.on_host:
            self.write(address, source.read(source_address, size, "the host"))
            return
        self.enable_bit_tracking()
        self.data[self.span(address, size)] = source.data[source.span(source_address, size)]
        self.written[self.span(address, size)] = source.written[source.span(source_address, size)]


class HostRegion(Region):
    """Pinned memory. `data` aliases the host's bytes, so a flag set by another thread is visible immediately."""

    on_host = True

    def __init__(self, base, size, owner=None):
        super().__init__(base, size)
        self.data = view_host_bytes(self.origin, self.extent)
        self.all_written = True
        self.owner = owner  # Keeps the pages alive; None for registered memory.


class AddressSpace:
    """Regions by address."""

    def __init__(self):
        self._bases = []
        self._regions = {}
        self._lock = threading.Lock()

    def __iter__(self):
        return iter(list(self._regions.values()))

    def add(self, region):
        with self._lock:
            if region.base not in self._regions:
                bisect.insort(self._bases, region.base)
            self._regions[region.base] = region

    def remove(self, region):
        with self._lock:
            if self._regions.get(region.base) is region:
                del self._regions[region.base]
                del self._bases[bisect.bisect_left(self._bases, region.base)]

    def find(self, address):
        """The region that holds `address`, or None."""
        with self._lock:
            index = bisect.bisect_right(self._bases, address)
            region = self._regions[self._bases[index - 1]] if index else None
        return region if region is not None and address < region.end else None

    def holding(self, address, size, user):
        """The region that holds all `size` bytes."""
        region = self.find(address)
        if region is None:
            raise Fault(f"{user} is out of bounds: {address:#x} is in no live allocation", Result.ILLEGAL_ADDRESS)
        if address + size > region.end:
            description = f"{size} bytes at offset {address - region.base} of an allocation of {region.size}"
            raise Fault(f"{user} is out of bounds: {description}", Result.ILLEGAL_ADDRESS)
        return region
