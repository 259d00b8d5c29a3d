"""Streams as queues of work. Execution is lazy, so a missing synchronization shows as a wrong value."""

import threading
import traceback
from collections import deque
from dataclasses import dataclass, field

from tests.sim.driver.api import raise_fault
from tests.sim.driver.topology import Graph
from tests.sim.errors import ApiError, Fault, Result, require
from tests.sim.simulator import simulator

_MAX_QUEUED_TASKS = 1024  # A real launch queue is bounded too.
_LEGACY_HANDLES = (0, 1)
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)


class Task:
    def __init__(self, stream, action, prerequisites, always=False):
        self.stream = stream
        self.action = action
        self.prerequisites = prerequisites
        self.always = always  # Bookkeeping that runs even after a fault.
        self.done = False
        self.helper = None

    def complete(self):
        """Runs this task and all that it depends on, and nothing else."""
        pending = [self]
        while pending:
            task = pending[-1]
            unfinished = [prerequisite for prerequisite in task.prerequisites if not prerequisite.done]
            if unfinished:
                pending.append(simulator.order.choice(unfinished))
            else:
                pending.pop()._run()

    def _run(self):
        device = self.stream.device
        with device.execution_lock:
            if self.done:
                return
            try:
                if self.action is not None and (device.fault is None or self.always):
                    self.action()
            except Fault as fault:
                device.fail(fault)
            except BaseException:
                device.fail(Fault(f"internal error\n{traceback.format_exc()}"))
            self.done, self.action, self.prerequisites = True, None, ()
            self.stream.tasks.popleft()

    def start(self):
        """Completes the task on a background thread, so that it progresses while the host polls."""
        if self.helper is None:
            self.helper = threading.Thread(target=self._complete_and_report, daemon=True)
            self.helper.start()

    def _complete_and_report(self):
        self.complete()
        simulator.report()

    def poll(self):
        """Returns whether the task is done. The first poll of an unfinished task starts it and returns False."""
        if self.helper is None and not self.done:
            self.start()
            return False
        if not self.done:
            self.helper.join(0.001)
        return self.done


@dataclass(eq=False)
class Capture:
    graph: Graph
    origin: "Stream"
    mode: int
    thread: int
    streams: list = field(default_factory=list)
    broken: bool = False

    def refuse(self, reason, code=Result.STREAM_CAPTURE_UNSUPPORTED):
        self.broken = True
        raise ApiError(code, reason)


class Stream:
    def __init__(self, device, blocking):
        self.device = device
        self.blocking = blocking  # Whether it synchronises with the legacy stream.
        self.tasks = deque()
        self.capture = None
        self.capture_dependencies = []  # While capturing: the nodes that the next one depends on.
        device.streams.append(self)

    def _get_implicitly_synchronized_streams(self):
        legacy = self.device.legacy_stream
        if self is not legacy:
            return [legacy] if self.blocking and legacy else []
        blocking_streams = [stream for stream in self.device.streams if stream.blocking]
        for stream in blocking_streams:
            if stream.capture:
                stream.capture.refuse("the legacy stream is used during a capture", Result.STREAM_CAPTURE_IMPLICIT)
        return blocking_streams

    def enqueue(self, action, after=(), always=False):
        tails = [tail for stream in (self, *self._get_implicitly_synchronized_streams()) if (tail := stream.tail)]
        task = Task(self, action, [*tails, *after], always)
        self.tasks.append(task)
        if len(self.tasks) > _MAX_QUEUED_TASKS and not any(queued.helper for queued in list(self.tasks)):
            self.tasks[_MAX_QUEUED_TASKS // 2].complete()
        return task

    @property
    def tail(self):
        try:
            return self.tasks[-1]
        except IndexError:
            return None

    def submit(self, work):
        """Queues the work, or records it if the stream is capturing."""
        if self.capture is None:
            simulator.counters.direct_launches += work.is_launch
            return self.enqueue(lambda: work.run(None))
        require(not self.capture.broken, "the capture has been invalidated", Result.STREAM_CAPTURE_INVALIDATED)
        self.capture_dependencies = [self.capture.graph.add(work, self.capture_dependencies)]
        return None

    def forbid_capture(self, operation):
        if self.capture:
            self.capture.refuse(f"{operation} is not allowed while the stream is capturing")

    def drain(self):
        if tail := self.tail:
            tail.complete()

    def synchronize(self):
        self.forbid_capture("waiting")
        wait_for_tasks(self.device, [self.enqueue(None)])


def wait_for_tasks(device, tasks):
    simulator.counters.host_waits += 1
    for task in tasks:
        task.complete()
    for pool in device.pools:
        pool.trim(pool.release_threshold)
    simulator.report()
    raise_fault(device)


def synchronize_device(device):
    for stream in device.streams:
        stream.forbid_capture("waiting for the device")
    tails = [tail for stream in device.streams if (tail := stream.tail)]
    simulator.order.shuffle(tails)
    wait_for_tasks(device, tails)


def forbid_during_capture(operation):
    """Rejects `operation` if this thread is capturing (unless in relaxed mode), or any thread is in global mode."""
    for capture in simulator.captures:
        is_current_thread = capture.thread == threading.get_ident()
        if capture.mode == GLOBAL_MODE or (is_current_thread and capture.mode == THREAD_LOCAL_MODE):
            capture.refuse(f"{operation} is not allowed during a capture")


def lookup_stream(handle):
    device = simulator.current
    if handle in _LEGACY_HANDLES:
        device.legacy_stream = device.legacy_stream or Stream(device, blocking=False)
        return device.legacy_stream
    stream = simulator.lookup(handle, Stream)
    require(stream.device is device, "the stream belongs to another context", Result.INVALID_HANDLE)
    return stream
