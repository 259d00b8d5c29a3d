"""Resolves the addresses of an access to offsets in a Region, and performs checked loads and stores."""

import bisect
from dataclasses import dataclass

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.memory import Region
from tests.sim.ptx.races import STRONG, RaceDetector

# The windows of the shared, local and param state spaces in the generic address space.
WINDOW_SHIFT = 32
WINDOWS = {"shared": 0x1000 << WINDOW_SHIFT, "local": 0x1001 << WINDOW_SHIFT, "param": 0x1002 << WINDOW_SHIFT}
_SPACE_OF_WINDOW = {base >> WINDOW_SHIFT: space for space, base in WINDOWS.items()}
_reduce_or = np.bitwise_or.reduce


class MultipleRegionsError(Exception):
    """The threads address more than one region. `first` is the mask of threads that share one of them."""

    def __init__(self, first):
        self.first = first


@dataclass(slots=True)
class ResolvedAccess:
    region: Region
    offsets: np.ndarray
    width: int
    start: int
    end: int
    detector: RaceDetector | None

    @property
    def rows(self):
        return self.offsets >> (self.width.bit_length() - 1)


def _make_bounds_fault(frame, outside, addresses, width, detail):
    index = int(np.argmax(outside))
    description = f"{width} bytes at {int(addresses[index]):#x} in {frame.describe(index)}"
    return Fault(f"out of bounds: {description}; {detail}", Result.ILLEGAL_ADDRESS)


def resolve_access(frame, space, addresses, width):
    """Checks alignment and bounds. `space` is None for generic addresses."""
    if len(addresses) == 1:
        start = end = bits = addresses.item()
    else:
        start, end = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
        bits = int(_reduce_or(addresses)) if width > 1 else 0
    end += width
    if bits & (width - 1):
        index = int(np.argmax(addresses & (width - 1) != 0))
        description = f"{width} bytes at {int(addresses[index]):#x} in {frame.describe(index)}"
        raise Fault(f"misaligned access: {description}", Result.MISALIGNED_ADDRESS)
    if space is None:
        if start >> WINDOW_SHIFT != end >> WINDOW_SHIFT and start >> WINDOW_SHIFT in _SPACE_OF_WINDOW:
            raise MultipleRegionsError(addresses >> WINDOW_SHIFT == start >> WINDOW_SHIFT)
        space = _SPACE_OF_WINDOW.get(start >> WINDOW_SHIFT, "global")
        if space != "global":
            window = WINDOWS[space]
            addresses, start, end = addresses - window, start - window, end - window
    return _RESOLVERS[space](frame, addresses, width, start, end)


def _resolve_global(frame, addresses, width, start, end):
    launch = frame.batch.launch
    region = launch.memory.find(start)
    if region is None or start + width > region.end:
        raise _make_bounds_fault(frame, addresses == start, addresses, width, "no live allocation holds them")
    if end > region.end:
        inside = addresses + width <= region.end
        if launch.memory.find(end - 1) in (None, region):
            detail = f"the allocation has {region.size} bytes from {region.base:#x}"
            raise _make_bounds_fault(frame, ~inside, addresses, width, detail)
        raise MultipleRegionsError(inside)
    if launch.sectors is not None and not region.on_host:
        launch.sectors.add(frame, addresses)
    origin = region.origin
    return ResolvedAccess(region, addresses - origin, width, start - origin, end - origin, launch.detector(region))


def _resolve_shared(frame, addresses, width, start, end):
    batch = frame.batch
    starts, ends = batch.launch.shared_starts, batch.launch.shared_ends
    if end > ends[bisect.bisect_right(starts, start) - 1] or start < 0:
        outside = (addresses < 0) | (addresses + width > np.take(ends, np.searchsorted(starts, addresses, "right") - 1))
        if outside.any():
            detail = f"shared memory has the ranges {list(zip(starts[1:], ends[1:], strict=True))}"
            raise _make_bounds_fault(frame, outside, addresses, width, detail)
    offsets = addresses if batch.block_count == 1 else addresses + frame.shared_bases
    return ResolvedAccess(batch.shared, offsets, width, start, end, batch.shared_detector)


def _resolve_local(frame, addresses, width, start, end):
    size = frame.batch.launch.program.local_bytes
    if start < 0 or end > size:
        outside = (addresses < 0) | (addresses + width > size)
        raise _make_bounds_fault(frame, outside, addresses, width, f"local memory has {size} bytes")
    return ResolvedAccess(frame.batch.local, addresses + frame.local_bases, width, start, end, None)


def _resolve_parameter(frame, addresses, width, start, end):
    region = frame.batch.launch.parameters
    if start < 0 or end > region.size:
        outside = (addresses < 0) | (addresses + width > region.size)
        raise _make_bounds_fault(frame, outside, addresses, width, f"the parameters have {region.size} bytes")
    return ResolvedAccess(region, addresses, width, start, end, None)


_RESOLVERS = {
    "global": _resolve_global,
    "shared": _resolve_shared,
    "local": _resolve_local,
    "param": _resolve_parameter,
}


def load_values(frame, access, dtype, count, flags=0):
    """The values, a row for each address, and the mask of their unwritten bits or None."""
    region, rows = access.region, access.rows
    if access.detector is not None:
        access.detector.read(frame, access, flags)
    if flags & STRONG:
        frame.batch.record_poll(frame, region)
    data, written = region.rows(dtype, count)
    values = data.take(rows, axis=0)
    if region.all_written:
        return values, None
    unwritten = ~written.take(rows, axis=0)
    return values, unwritten if np.count_nonzero(unwritten) else None


def store_values(frame, access, values, unwritten, flags=0):
    """Stores a row of `values` for each thread, or one row for all."""
    region, rows = access.region, frame.each(access.rows)
    if unwritten is not None:
        if region.on_host:
            raise Fault("unwritten memory reaches the host, through mapped memory")
        region.enable_bit_tracking()
    data, written = region.rows(values.dtype, values.shape[1] if values.ndim == 2 else 1)

    def get_changed_mask():
        return (data[rows] != values).reshape(frame.size, -1).any(axis=1)

    collided = access.detector is not None and access.detector.write(frame, access, flags, get_changed_mask)
    data[rows] = values
    if collided and get_changed_mask().any():
        thread = frame.describe(np.argmax(get_changed_mask()))
        raise Fault(f"race in {access.detector.space} memory: {thread} and another write different values to one cell")
    if not region.all_written:
        written[rows] = -1 if unwritten is None else ~unwritten
    frame.batch.idle_polls = 0
    if flags & STRONG:
        frame.batch.order.record_strong_write(frame)
