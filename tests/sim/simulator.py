"""The state that the driver and the libraries of one process share."""

import contextlib
import dataclasses
import itertools
import os
import random
import threading
import time

import numpy as np

from tests.sim.control import Counters, Injector, Remote, Settings, log_message
from tests.sim.errors import ApiError, Fault, Result
from tests.sim.memory import AddressSpace


class Device:
    """A GPU, and its primary context."""

    def __init__(self, ordinal):
        self.ordinal = ordinal
        self.retain_count = 0
        self.fault = None
        self.allocated_bytes = 0
        self.streams = []
        self.pools = []
        self.legacy_stream = None
        self.execution_lock = threading.RLock()

    @property
    def sm_count(self):
        return simulator.settings.sm_count

    def fail(self, fault):
        log_message(fault)
        self.fault = self.fault or fault
        simulator.reasons[fault.code] = str(fault)


class _ThreadState(threading.local):
    def __init__(self):
        self.contexts = []


class Simulator(Injector):
    def __init__(self):
        self.memory = AddressSpace()
        self.thread = _ThreadState()
        self.initialized = False
        self.forked = False
        self.captures = []
        self.executable_graphs = []
        self.last_launched_graph = None
        self.reasons = {}  # Why each error code was last returned.
        self.added_seconds = 0.0  # Added to event timestamps.
        self.counters = Counters()
        self._devices = {}
        self._objects = {}
        self._handles = itertools.count(0x7000_0000, 16)
        self._injections = []
        self.configure(Settings.from_environment())
        os.register_at_fork(after_in_child=lambda: setattr(self, "forked", self.initialized))

    def configure(self, settings):
        self.settings = settings
        self.remote = settings.directory and Remote(settings.directory)
        self.order = random.Random(settings.seed)
        self.random = np.random.default_rng(settings.seed)

    @contextlib.contextmanager
    def configured(self, **changes):
        """Overrides settings within a `with` block, such as `driver_version=12020` or `count_sectors=True`."""
        previous_settings = self.settings
        self.configure(dataclasses.replace(previous_settings, **changes))
        try:
            yield self
        finally:
            self.configure(previous_settings)

    def reset_counters(self):
        self.counters = Counters()

    def report(self):
        if self.remote:
            counters, self.counters = self.counters, Counters()
            self.remote.report(counters)

    def recover(self):
        """Clears sticky faults, which on a real GPU requires a new process. Also drops queued work and injections."""
        self._injections.clear()
        for device in self._devices.values():
            if device.fault is not None:
                for stream in device.streams:
                    stream.drain()
                device.fault = None

    @property
    def live_nodes(self):
        """The nodes of all executable graphs, those of bodies and children included."""
        return sum(len(executable.works) for executable in self.executable_graphs)

    @property
    def allocated_bytes(self):
        """Device memory that has been allocated and not freed."""
        devices = self._devices.values()
        return sum(device.allocated_bytes + sum(pool.used for pool in device.pools) for device in devices)

    def live_objects(self, kind_name):
        """How many handles of a kind exist: "Graph", "Stream", "Event", "LoadedModule" and so on."""
        return sum(type(value).__name__ == kind_name for value in list(self._objects.values()))

    def inject(self, injection):
        self._injections.append(injection)

    def claim(self, kinds, name, device):
        if not self._injections and not self.remote:
            return None
        ordinal = device and device.ordinal
        for injection in self._injections:
            if injection.is_due(kinds, name, ordinal):
                if not injection.is_lasting:
                    self._injections.remove(injection)
                return injection
        return self.remote and self.remote.claim(kinds, name, ordinal)

    def begin_execution(self, name, device):
        """Applies any injected fault, hang or added time to the kernel or library call `name`."""
        injection = self.claim(("fault", "hang"), name, device)
        if injection and injection.kind == "fault":
            raise Fault(f"injected fault in {name}", int(injection.value))
        if injection:
            time.sleep(injection.value)
        if injection := self.claim(("time",), name, device):
            self.added_seconds += injection.value

    def end_execution(self, name, device, result_address):
        """Applies any injected corruption to the result of the kernel or library call `name`."""
        if result_address and (injection := self.claim(("corrupt",), name, device)):
            address = result_address + int(injection.value)
            region = self.memory.holding(address, 8, "the corrupted bytes")
            region.data[address - region.origin :][:8] = 0x5A

    def device(self, ordinal):
        if not 0 <= ordinal < self.settings.devices:
            raise ApiError(Result.INVALID_DEVICE, f"there is no device {ordinal}")
        if ordinal not in self._devices:
            self._devices[ordinal] = Device(ordinal)
        return self._devices[ordinal]

    @property
    def current(self):
        """The device of this thread's context, or None."""
        contexts = self.thread.contexts
        return contexts[-1] if contexts else None

    def handle(self, value):
        if getattr(value, "handle", None) not in self._objects:
            value.handle = next(self._handles)
            self._objects[value.handle] = value
        return value.handle

    def lookup(self, handle, kind, code=Result.INVALID_HANDLE):
        value = self._objects.get(handle)
        if not isinstance(value, kind):
            raise ApiError(code, f"{handle:#x} is not a live {kind.__name__}")
        return value

    def is_live(self, value):
        return getattr(value, "handle", None) in self._objects

    def release(self, value):
        self._objects.pop(getattr(value, "handle", None), None)


simulator = Simulator()
