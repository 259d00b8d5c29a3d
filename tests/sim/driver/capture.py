"""Recording a stream's work as a graph."""

import ctypes
import itertools
import threading

from tests.sim.driver.api import entry, simulate_driver_crash
from tests.sim.driver.graphs import lookup_graph, read_nodes
from tests.sim.driver.queues import RELAXED_MODE, Capture, lookup_stream
from tests.sim.driver.topology import Graph
from tests.sim.errors import ApiError, Result, require
from tests.sim.simulator import simulator

_capture_ids = itertools.count(1)


def _start_capture(stream, graph, dependencies, mode):
    require(0 <= mode <= RELAXED_MODE, "unknown capture mode")
    is_legacy = stream is stream.device.legacy_stream
    require(not is_legacy, "the legacy stream cannot be captured", Result.STREAM_CAPTURE_UNSUPPORTED)
    require(stream.capture is None, "the stream is capturing already", Result.ILLEGAL_STATE)
    stream.capture, stream.capture_dependencies = (
        Capture(graph, stream, mode, threading.get_ident(), [stream]),
        dependencies,
    )
    stream.capture.identity = next(_capture_ids)
    simulator.captures.append(stream.capture)


@entry("cuStreamBeginCapture_v2", "pi")
def _begin_capture(handle, mode):
    _start_capture(lookup_stream(handle), Graph(), [], mode)


@entry("cuStreamBeginCaptureToGraph", "pppppi", since=12030)
def _begin_capture_to_graph(handle, graph, dependencies, edge_data, count, mode):
    _start_capture(lookup_stream(handle), lookup_graph(graph), read_nodes(dependencies, count), mode)


@entry("cuStreamEndCapture", "pP")
def _end_capture(handle):
    stream = lookup_stream(handle)
    capture = stream.capture
    require(capture is not None, "the stream is not capturing", Result.ILLEGAL_STATE)
    require(capture.origin is stream, "the capture began on another stream", Result.STREAM_CAPTURE_UNMATCHED)
    is_allowed_thread = capture.mode == RELAXED_MODE or capture.thread == threading.get_ident()
    require(is_allowed_thread, "the capture began on another thread", Result.STREAM_CAPTURE_WRONG_THREAD)
    simulator.captures.remove(capture)
    for captured_stream in capture.streams:
        captured_stream.capture = None
    if capture.broken:
        if capture.graph.parent is not None:
            raise simulate_driver_crash("a failed capture into the body of a conditional")
        raise ApiError(Result.STREAM_CAPTURE_INVALIDATED, "an earlier call invalidated the capture")
    for node in (node for captured_stream in capture.streams for node in captured_stream.capture_dependencies):
        is_joined = any(leaf_node is node or leaf_node.depends_on(node) for leaf_node in stream.capture_dependencies)
        require(is_joined, "a forked stream was not joined", Result.STREAM_CAPTURE_UNJOINED)
    return simulator.handle(capture.graph)


@entry("cuStreamIsCapturing", "pI")
def _get_capture_status(handle):
    capture = lookup_stream(handle).capture
    return 0 if capture is None else 2 if capture.broken else 1


@entry("cuStreamGetCaptureInfo_v3", "pIPPPPP", since=12030)
def _get_capture_info(handle):
    stream = lookup_stream(handle)
    capture, count = stream.capture, len(stream.capture_dependencies)
    if capture is None or capture.broken:
        return _get_capture_status(handle), 0, 0, 0, 0, 0
    stream.arrays = (
        (ctypes.c_size_t * count)(*map(simulator.handle, stream.capture_dependencies)),
        (ctypes.c_size_t * count)(),
    )
    return 1, capture.identity, simulator.handle(capture.graph), *map(ctypes.addressof, stream.arrays), count


@entry("cuStreamUpdateCaptureDependencies_v2", "ppppu", since=12030)
def _update_dependencies(handle, dependencies, edge_data, count, replaces):
    stream = lookup_stream(handle)
    require(stream.capture is not None, "the stream is not capturing", Result.ILLEGAL_STATE)
    stream.capture_dependencies = list(
        dict.fromkeys(([] if replaces else stream.capture_dependencies) + read_nodes(dependencies, count))
    )
