"""Driver services for the fake libraries: submitting work to a stream, and checked views of device memory."""

import numpy as np

from tests.sim.driver.api import require_context
from tests.sim.driver.queues import lookup_stream
from tests.sim.driver.structs import NodeType
from tests.sim.driver.topology import Work
from tests.sim.errors import Fault, Result
from tests.sim.simulator import simulator


class LibraryCall(Work):
    """A library call. In a graph it is a single kernel node."""

    type = NodeType.KERNEL
    is_launch = True

    def __init__(self, name, compute, result_address):
        self.name = name
        self.result_address = result_address
        self.compute = compute
        self.device = simulator.current

    def run(self, execution):
        simulator.begin_execution(self.name, self.device)
        simulator.counters.library_calls += 1
        try:
            with np.errstate(all="ignore"):
                self.compute()
        except Fault as fault:
            raise Fault(f"{self.name}: {fault}", fault.code) from None
        simulator.end_execution(self.name, self.device, self.result_address)


def submit_library_call(name, stream_handle, compute, result_address=0):
    """Runs `compute()` in stream order, or whenever the graph that captures it runs."""
    require_context()
    lookup_stream(stream_handle).submit(LibraryCall(name, compute, result_address))


class DeviceArray:
    """A bounds-checked view of device memory. Create it when the work runs, not when it is submitted."""

    def __init__(self, label, address, dtype, shape, strides=None, alignment=None):
        """`strides` are in elements; the default is row-major."""
        dtype = np.dtype(dtype)
        if strides is None:
            strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        if address % (alignment or dtype.itemsize):
            raise Fault(f"{label} at {address:#x} is misaligned", Result.MISALIGNED_ADDRESS)
        byte_spans = [(extent - 1) * stride * dtype.itemsize for extent, stride in zip(shape, strides, strict=True)]
        self.start = address + sum(byte_span for byte_span in byte_spans if byte_span < 0)
        self.end = address + sum(byte_span for byte_span in byte_spans if byte_span > 0) + dtype.itemsize
        self.label = label
        self.region = simulator.memory.holding(self.start, self.end - self.start, label)
        self._layout = tuple(shape), address - self.region.origin, [stride * dtype.itemsize for stride in strides]
        self.values = np.ndarray(self._layout[0], dtype, self.region.data, *self._layout[1:])

    def _get_written_mask(self):
        shape, offset, strides = self._layout
        return np.ndarray((*shape, self.values.itemsize), np.uint8, self.region.written, offset, (*strides, 1))

    def read(self):
        if not self.region.all_written and self._get_written_mask().min() != 0xFF:
            raise Fault(f"unwritten memory reaches {self.label}")
        return self.values

    def write(self, values):
        self.values[...] = values
        if not self.region.all_written:
            self._get_written_mask()[...] = 0xFF

    def overlaps(self, other):
        return self.start < other.end and other.start < self.end and np.shares_memory(self.values, other.values)


def poison_memory(label, address, size):
    """Poisons a workspace, or an input that the call overwrites, and marks it unwritten."""
    if size:
        simulator.memory.holding(address, size, label).forget(address, size)
