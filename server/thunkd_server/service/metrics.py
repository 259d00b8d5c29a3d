"""Prometheus metrics. Label values come from fixed sets, never from a client, which bounds cardinality."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from thunkd.errors import Error
from thunkd_server.cache.compile_task import CANDIDATE_OUTCOMES
from thunkd_server.service.logs import create_log_fields

log = logging.getLogger(__name__)

_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_RPCS = (
    *("ListDevices", "OpenSession", "CloseSession", "Session", "Release", "Cancel"),
    *("Compile", "Put", "Fetch", "Execute", "Launch", "Wait"),
)

disable_created_metrics()
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _create_counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"thunkd_{name}", description, labels, registry=REGISTRY)


def _create_gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"thunkd_{name}", description, labels, registry=REGISTRY)


def _create_histogram(name: str, description: str, *labels: str) -> Histogram:
    return Histogram(f"thunkd_{name}", description, labels, registry=REGISTRY, buckets=_BUCKET_SECONDS)


_requests = _create_counter("requests", "Calls, and commands on a session stream.", "rpc")
_errors = _create_counter("request_errors", "Requests that were refused or that failed.", "rpc", "error")
_latency = _create_histogram("request_seconds", "Time from a request to its answer.", "rpc")
compile_stage_seconds = _create_histogram("compile_stage_seconds", "Time in each stage of a compile.", "stage")
autotune_candidates = _create_counter(
    "autotune_candidates", "Candidates that the autotuner timed or dropped.", "outcome"
)
disabled_families = _create_gauge(
    "disabled_kernel_families", "1 for a family that a device cannot use.", "device", "family"
)
cache_hits = _create_counter("cache_hits", "Compile requests that a cache or a bundle answered.", "tier")
cache_misses = _create_counter("cache_misses", "Compile requests that no cache answered.")
cache_events = _create_counter(
    "cache_events", "Entries evicted or found damaged, and errors of a tier.", "tier", "event"
)
cache_memory_bytes = _create_gauge("cache_memory_bytes", "The size of the memory cache.")
queue_depth = _create_gauge("queue_depth", "Compiles, or a device's commands, that wait or run.", "queue")
compiles_running = _create_gauge("compiles_running", "Compile processes at work.")
device_memory_bytes = _create_gauge("device_memory_bytes", "Memory in use.", "device")
device_capacity_bytes = _create_gauge("device_memory_capacity_bytes", "All of the device's memory.", "device")
device_busy_seconds = _create_counter("device_busy_seconds", "Time spent on clients' commands.", "device")
device_ready = _create_gauge("device_ready", "1 while the device's worker is up.", "device")
handles = _create_gauge("handles", "Live handles.", "kind")
sessions = _create_gauge("sessions", "Open sessions.")
worker_restarts = _create_counter("worker_restarts", "Device workers and compile processes that were lost.", "worker")

requests = {rpc: _requests.labels(rpc) for rpc in _RPCS}
_latencies = {rpc: _latency.labels(rpc) for rpc in _RPCS}
# A series that first appears at 1 shows no increase, so those that alerts watch start at 0.
for _tier in ("memory", "disk", "remote"):
    cache_hits.labels(_tier)
    for _event in ("damaged", "error", "evicted"):
        cache_events.labels(_tier, _event)
for _outcome in CANDIDATE_OUTCOMES:
    autotune_candidates.labels(_outcome)
for _rpc in _RPCS:
    for _error in ("InternalError", "LimitError", "DeviceLostError"):
        _errors.labels(_rpc, _error)


def record_response(rpc: str, start: float, request_id: str, client: str, error: Error | None = None) -> None:
    seconds = time.monotonic() - start
    _latencies[rpc].observe(seconds)
    level = logging.INFO if error else logging.DEBUG
    if error:
        _errors.labels(rpc, type(error).__name__).inc()
    if log.isEnabledFor(level):
        error_fields = {"error": type(error).__name__, "detail": str(error)} if error else {}
        log_fields = create_log_fields(
            request_id=request_id, rpc=rpc, client=client, seconds=round(seconds, 6), **error_fields
        )
        log.log(level, "request failed" if error else "request answered", extra=log_fields)
