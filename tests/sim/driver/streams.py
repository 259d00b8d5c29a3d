"""Streams, events and host functions."""

import ctypes
import time

from tests.sim.driver.api import entry, raise_fault
from tests.sim.driver.queues import Stream, lookup_stream, wait_for_tasks
from tests.sim.driver.structs import NodeType
from tests.sim.driver.topology import Work
from tests.sim.errors import Result, require
from tests.sim.simulator import simulator

_NON_BLOCKING = 1
_DISABLE_TIMING = 2


@entry("cuStreamCreate", "Pu")
@entry("cuStreamCreateWithPriority", "Pui")
def _create_stream(flags, priority=0):
    require(flags in (0, _NON_BLOCKING), "unknown stream flags")
    return simulator.handle(Stream(simulator.current, blocking=not flags))


@entry("cuStreamDestroy_v2", "p")
def _destroy_stream(handle):
    stream = simulator.lookup(handle, Stream)
    stream.forbid_capture("destroying it")
    stream.drain()
    stream.device.streams.remove(stream)
    simulator.release(stream)


@entry("cuStreamSynchronize", "p")
def _synchronize_stream(handle):
    lookup_stream(handle).synchronize()


def _require_done(device, task):
    require(task is None or task.poll(), "the work has not finished", Result.NOT_READY)
    raise_fault(device)


@entry("cuStreamQuery", "p")
def _query_stream(handle):
    stream = lookup_stream(handle)
    stream.forbid_capture("a query")
    _require_done(stream.device, stream.tail)


class Event:
    def __init__(self, device, is_timed):
        self.device = device
        self.is_timed = is_timed
        self.task = None
        self.reading = None  # A list that receives the timestamp when `task` runs.
        self.captured = None  # The capture in which it was last recorded, and the nodes that it represents.

    def forbid_captured(self):
        if self.captured:
            self.captured[0].refuse("the event was last recorded in a capture", Result.CAPTURED_EVENT)


@entry("cuEventCreate", "Pu")
def _create_event(flags):
    require(flags < 8, "unknown event flags")
    return simulator.handle(Event(simulator.current, is_timed=not flags & _DISABLE_TIMING))


@entry("cuEventDestroy_v2", "p")
def _destroy_event(handle):
    simulator.release(simulator.lookup(handle, Event))


@entry("cuEventRecord", "pp")
def _record_event(handle, stream_handle):
    event, stream = simulator.lookup(handle, Event), lookup_stream(stream_handle)
    require(event.device is stream.device, "the event belongs to another context", Result.INVALID_HANDLE)
    event.captured = stream.capture and (stream.capture, list(stream.capture_dependencies))
    if not stream.capture:
        timestamps = event.reading = []
        event.task = stream.enqueue(
            lambda: timestamps.append(time.perf_counter() + simulator.added_seconds), always=True
        )


@entry("cuEventSynchronize", "p")
def _synchronize_event(handle):
    event = simulator.lookup(handle, Event)
    event.forbid_captured()
    wait_for_tasks(event.device, [event.task] if event.task else [])


@entry("cuEventQuery", "p")
def _query_event(handle):
    event = simulator.lookup(handle, Event)
    event.forbid_captured()
    _require_done(event.device, event.task)


@entry("cuEventElapsedTime", "Fpp")
@entry("cuEventElapsedTime_v2", "Fpp", since=12080)
def _get_elapsed_time(*handles):
    start, end = events = [simulator.lookup(handle, Event) for handle in handles]
    for event in events:
        event.forbid_captured()
        require(event.is_timed and event.task, "an event is not timed or not recorded", Result.INVALID_HANDLE)
        require(event.task.done, "an event has not completed", Result.NOT_READY)
    return 1000 * (end.reading[0] - start.reading[0])


@entry("cuStreamWaitEvent", "ppu")
def _wait_event(stream_handle, handle, flags):
    require(flags == 0, "the simulator has no external event nodes", Result.NOT_SUPPORTED)
    stream, event = lookup_stream(stream_handle), simulator.lookup(handle, Event)
    if event.captured:
        capture, nodes = event.captured
        require(capture in simulator.captures, "the event was recorded in a capture that has ended")
        if stream.capture is None:
            stream.capture, stream.capture_dependencies = capture, []
            capture.streams.append(stream)
        elif stream.capture is not capture:
            stream.capture.refuse("the event belongs to another capture", Result.STREAM_CAPTURE_MERGE)
        stream.capture_dependencies = list(dict.fromkeys(stream.capture_dependencies + nodes))
    elif event.task and stream.capture:
        stream.capture.refuse("a capture cannot wait for work outside it", Result.STREAM_CAPTURE_ISOLATION)
    elif event.task:
        stream.enqueue(None, after=[event.task])


class HostCall(Work):
    type = NodeType.HOST
    name = "host"

    def __init__(self, function, argument):
        require(function, "the host function is null")
        self.function = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(function)
        self.argument = argument

    def run(self, execution):
        self.function(self.argument)


@entry("cuLaunchHostFunc", "ppp")
def _launch_host_function(handle, function, argument):
    if task := lookup_stream(handle).submit(HostCall(function, argument)):
        task.start()
