"""NCCL, among the processes or threads of one machine. Ranks communicate over abstract Unix sockets.

Mismatched calls, which would hang or corrupt memory in the real NCCL, raise a fault that describes the mismatch.
"""

import ctypes
import functools
import queue
import secrets
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np

from tests.sim import errors
from tests.sim.driver.api import require_context
from tests.sim.driver.calls import DeviceArray, submit_library_call
from tests.sim.driver.queues import forbid_during_capture, lookup_stream
from tests.sim.driver.structs import NodeType
from tests.sim.driver.topology import Work
from tests.sim.errors import ApiError, Fault
from tests.sim.library import Library, intern_c_string, write_value
from tests.sim.memory import view_host_bytes
from tests.sim.simulator import simulator


class Status(IntEnum):
    SUCCESS = 0
    CUDA_ERROR = 1
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    IN_PROGRESS = 7


library = Library(
    "libnccl.so.2",
    Status.INTERNAL_ERROR,
    translate=lambda code: code if isinstance(code, Status) else Status.CUDA_ERROR,
)
require = functools.partial(errors.require, code=Status.INVALID_ARGUMENT)
require_valid_usage = functools.partial(errors.require, code=Status.INVALID_USAGE)

_DTYPES = [np.dtype(name) for name in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16)]
_REDUCTIONS = (np.add, np.multiply, np.fmax, np.fmin)  # its maximum and minimum drop NaN
_ID_BYTES = 128
_ID_PREFIX = b"simulated-nccl-"
_BLOCKING_OFFSET = 16  # in ncclConfig_t
_POLL_SECONDS = 0.005


class AbortedError(Exception):
    pass


class Communicator:
    def __init__(self, name, size, rank, is_blocking):
        self.size, self.rank, self.is_blocking = size, rank, is_blocking
        self.device = simulator.current
        self.status = Status.IN_PROGRESS
        self.needs_poll = not is_blocking  # the last call returned IN_PROGRESS, and has not been polled
        self.is_aborted = False
        self.launch_deadline = 0.0  # until then, NCCL's own thread is still putting the last group on its stream
        self.launch_capture = None  # that stream and its capture
        self.call_counts = Counter()  # collectives, and the messages to and from each peer
        self._receive_queues = [queue.SimpleQueue() for _ in range(size)]
        self._send_connections = []
        self._listener = Listener(f"\0{name}-{rank}", "AF_UNIX", backlog=size)
        self.connect_thread = threading.Thread(target=self._connect, args=(name,), daemon=True)
        self.connect_thread.start()

    def _connect(self, name):
        while len(self._send_connections) < self.size:
            if self.is_aborted:
                return
            try:
                self._send_connections.append(Client(f"\0{name}-{len(self._send_connections)}", "AF_UNIX"))
                self._send_connections[-1].send((self.rank, self.size, self.device.ordinal))
            except OSError:
                time.sleep(_POLL_SECONDS)
        handshakes = []
        with self._listener, suppress(EOFError, OSError):
            for _ in range(self.size):
                connection = self._listener.accept()
                handshakes.append(connection.recv())
                threading.Thread(
                    target=self._receive_messages, args=(connection, handshakes[-1][0]), daemon=True
                ).start()
        has_distinct_gpus = len({ordinal for _, _, ordinal in handshakes}) == self.size
        sizes_match = all(size == self.size for _, size, _ in handshakes)
        self.status = Status.SUCCESS if has_distinct_gpus and sizes_match else Status.INVALID_USAGE

    def _receive_messages(self, connection, peer):
        with connection, suppress(EOFError, OSError, IndexError):
            while True:
                self._receive_queues[peer].put(connection.recv())

    def send(self, peer, description, values):
        with suppress(OSError, TypeError):  # a rank that has exited appears only as one that never responds
            self._send_connections[peer].send((description, values))

    def receive(self, peer, description):
        while not self.is_aborted:
            with suppress(queue.Empty):
                peer_description, values = self._receive_queues[peer].get(timeout=_POLL_SECONDS)
                if peer_description != description:
                    raise Fault(
                        f"ranks disagree: rank {self.rank} has {description}, and rank {peer} has {peer_description}"
                    )
                return values
        raise AbortedError

    def join_launch(self):
        """NCCL's thread uses the stream until the caller has seen it finish, or has stopped it."""
        if self.launch_capture and self.launch_capture[0].capture is not self.launch_capture[1]:
            self.device.fail(Fault("a capture ended while its communicator was ncclInProgress"))
        self.launch_deadline, self.launch_capture = 0.0, None

    def close(self):
        self.join_launch()
        self.is_aborted = True
        simulator.release(self)
        for connection in self._send_connections:
            connection.close()


@dataclass
class Operation:
    name: str
    communicator: Communicator
    stream: int
    source: int
    destination: int
    count: int
    dtype: np.dtype
    reduction: int | None = None
    peer: int | None = None

    def __post_init__(self):
        """`description` includes the call's sequence number to distinguish captures: all ranks must launch the same
        one.
        """
        call_counts, kind = self.communicator.call_counts, "transfer" if self.peer is not None else self.name
        key = "collective" if self.peer is None else (self.name, self.peer)
        call_counts[key] += 1
        launch_mode = "captured" if lookup_stream(self.stream).capture else "direct"
        reduction = "" if self.reduction is None else f" by {_REDUCTIONS[self.reduction].__name__}"
        self.description = f"{launch_mode} call {call_counts[key]}, {kind} of {self.count} {self.dtype}{reduction}"
        self.peers = range(self.communicator.size) if self.peer is None else [self.peer]

    def _get_array(self, label, address, has_all_shards):
        shard_count = self.communicator.size if has_all_shards else 1
        return DeviceArray(f"the {label} of {self.name}", address, self.dtype, (shard_count, self.count))

    def _get_input(self):
        return self._get_array("input", self.source, self.name == "ncclReduceScatter")

    def _get_output(self):
        return self._get_array("output", self.destination, self.name == "ncclAllGather")

    def send_input(self):
        if self.name == "ncclRecv":
            return
        source = self._get_input()
        if self.peer is None and source.overlaps(self._get_output()):
            shard_offset = self.communicator.rank * self.count * self.dtype.itemsize
            in_place_offset = {"ncclAllReduce": 0, "ncclReduceScatter": shard_offset, "ncclAllGather": -shard_offset}[
                self.name
            ]
            if self.destination - self.source != in_place_offset:
                raise Fault("its buffers overlap, and not as an operation in place has them")
        rows = source.read()
        for peer in self.peers:
            self.communicator.send(peer, self.description, rows[peer if len(rows) > 1 else 0].tobytes())

    def take(self):
        if self.name == "ncclSend":
            return
        try:
            shards = [np.frombuffer(self.communicator.receive(p, self.description), self.dtype) for p in self.peers]
        except AbortedError:
            self._get_output().write(np.full(self.count * self.dtype.itemsize, 0xFF, np.uint8).view(self.dtype))
            return
        is_reduced = self.reduction is not None
        self._get_output().write(
            functools.reduce(_REDUCTIONS[self.reduction], shards) if is_reduced else np.stack(shards)
        )


class ProxyWakeUp(Work):
    """NCCL may record a host node, which keeps its calls out of the bodies of conditional nodes."""

    type = NodeType.HOST
    name = "nccl-proxy"

    def run(self, execution):
        pass


class _GroupState(threading.local):
    depth = 0

    def __init__(self):
        self.operations = []


_group = _GroupState()


def _launch_operations(operations):
    """Launches one kernel for all the `operations` of each communicator."""
    by_communicator = defaultdict(list)
    for operation in operations:
        by_communicator[operation.communicator].append(operation)
    for communicator, batch in by_communicator.items():
        self_transfers = Counter(operation.name for operation in batch if operation.peer == communicator.rank)
        require_valid_usage(
            self_transfers["ncclSend"] == self_transfers["ncclRecv"],
            "a transfer to oneself needs both its halves in one group",
        )
        streams = {operation.stream for operation in batch}
        require_valid_usage(len(streams) == 1, "the simulator takes one stream for a communicator in a group")
        if lookup_stream(batch[0].stream).capture:
            lookup_stream(batch[0].stream).submit(ProxyWakeUp())
        submit_library_call(batch[0].name, batch[0].stream, functools.partial(_run_operations, batch))
        communicator.needs_poll = not communicator.is_blocking
        if communicator.needs_poll:
            stream = lookup_stream(batch[0].stream)
            communicator.launch_capture = (stream, stream.capture) if stream.capture else None
            if injection := simulator.claim(("hang",), "ncclGroupEnd", communicator.device):
                communicator.launch_deadline = time.monotonic() + injection.value
    if any(communicator.needs_poll for communicator in by_communicator):
        raise ApiError(Status.IN_PROGRESS, "in progress")


def _run_operations(batch):
    for operation in batch:
        operation.send_input()
    for operation in batch:
        operation.take()


def _lookup_communicator(handle):
    return simulator.lookup(handle, Communicator, Status.INVALID_ARGUMENT)


def _issue_operation(name, handle, stream, source, destination, count, dtype, reduction=None, peer=None):
    require_context()
    communicator = _lookup_communicator(handle)
    require_valid_usage(
        communicator.status == Status.SUCCESS and not communicator.needs_poll, "the communicator is not ready"
    )
    require_valid_usage(not communicator.is_aborted, "the communicator has been revoked")
    require_valid_usage(communicator.device is simulator.current, "the communicator is of another device")
    require(0 <= dtype < len(_DTYPES), "unknown data type")
    require(reduction is None or 0 <= reduction < len(_REDUCTIONS), "unknown reduction")
    require(peer is None or 0 <= peer < communicator.size, "there is no such peer")
    if not count:
        return
    operation = Operation(name, communicator, stream, source, destination, count, _DTYPES[dtype], reduction, peer)
    if _group.depth:
        _group.operations.append(operation)
    else:
        _launch_operations([operation])


@library.entry("ncclAllReduce", "pppiipp")
def _all_reduce(source, destination, count, dtype, reduction, handle, stream):
    _issue_operation("ncclAllReduce", handle, stream, source, destination, count, dtype, reduction)


@library.entry("ncclReduceScatter", "pppiipp")
def _reduce_scatter(source, destination, count, dtype, reduction, handle, stream):
    _issue_operation("ncclReduceScatter", handle, stream, source, destination, count, dtype, reduction)


@library.entry("ncclAllGather", "pppipp")
def _all_gather(source, destination, count, dtype, handle, stream):
    _issue_operation("ncclAllGather", handle, stream, source, destination, count, dtype)


@library.entry("ncclSend", "ppiipp")
def _send(source, count, dtype, peer, handle, stream):
    _issue_operation("ncclSend", handle, stream, source, 0, count, dtype, peer=peer)


@library.entry("ncclRecv", "ppiipp")
def _receive(destination, count, dtype, peer, handle, stream):
    _issue_operation("ncclRecv", handle, stream, 0, destination, count, dtype, peer=peer)


@library.entry("ncclGroupStart", "")
def _start_group():
    _group.depth += 1


@library.entry("ncclGroupEnd", "")
def _end_group():
    require_valid_usage(_group.depth, "no group has been started")
    _group.depth -= 1
    if not _group.depth:
        operations, _group.operations = _group.operations, []
        _launch_operations(operations)


@library.entry("ncclGetVersion", "I")
def _get_version():
    return 22809


@library.entry("ncclGetErrorString", "i", returns=ctypes.c_size_t)
def _get_error_string(code):
    return intern_c_string(simulator.reasons.get(code, "no reason is known"))


@library.entry("ncclGetLastError", "p", returns=ctypes.c_size_t)
def _get_last_error(handle):
    return intern_c_string("")


@library.entry("ncclGetUniqueId", "p")
def _get_unique_id(address):
    name = _ID_PREFIX + secrets.token_hex(8).encode()
    view_host_bytes(address, _ID_BYTES)[:] = np.frombuffer(name.ljust(_ID_BYTES, b"\0"), np.uint8)


@library.entry("ncclCommInitRankConfig", "pibip")
def _initialize_rank(output, size, unique_id, rank, config):
    require_context()
    forbid_during_capture("making a communicator")
    name = bytes(unique_id).rstrip(b"\0")
    require(name.startswith(_ID_PREFIX), "the id did not come from ncclGetUniqueId")
    require(0 <= rank < size, "the rank is out of range")
    is_blocking = not config or ctypes.c_int.from_address(config + _BLOCKING_OFFSET).value != 0
    try:
        communicator = Communicator(name.decode(), size, rank, is_blocking)
    except OSError:
        raise ApiError(Status.INVALID_USAGE, f"rank {rank} has been taken") from None
    write_value(output, simulator.handle(communicator))
    if not is_blocking:
        raise ApiError(Status.IN_PROGRESS, "in progress")
    communicator.connect_thread.join()
    require_valid_usage(
        communicator.status == Status.SUCCESS, "two ranks have one GPU, or they disagree on how many they are"
    )


@library.entry("ncclCommGetAsyncError", "pI")
def _get_async_error(handle):
    communicator = _lookup_communicator(handle)
    if time.monotonic() < communicator.launch_deadline:
        return Status.IN_PROGRESS
    communicator.join_launch()
    status = communicator.status
    communicator.needs_poll &= status == Status.IN_PROGRESS
    return status


@library.entry("ncclCommRevoke", "pi")
def _revoke(handle, flags):
    communicator = _lookup_communicator(handle)
    require(flags == 0, "unknown flags")
    require(not communicator.is_aborted, "the communicator has been revoked")
    communicator.is_aborted = True
    communicator.join_launch()
    if not communicator.is_blocking:
        raise ApiError(Status.IN_PROGRESS, "in progress")


@library.entry("ncclCommAbort", "p")
def _abort_communicator(handle):
    if simulator.current is None:
        simulator.device(0).retain_count += 1  # the CUDA runtime initializes the primary context of its default device
    _lookup_communicator(handle).close()
