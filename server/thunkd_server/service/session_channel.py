"""A session's IPC channel between the frontend and a worker.

Each direction is a socket and a ring buffer of slots in shared memory. A small frame is sent inline through the socket.
A large one is written to a slot, the socket carries its size, and an acknowledgement byte frees the slot. Every call is
non-blocking and names the poll event to wait for, since a worker must never block on one client.
"""

import contextlib
import mmap
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from thunkd_proto import wire
from thunkd_server.runtime.shared_memory import create_memfd, discard_pages

PollEvent = tuple[int, int]
"""A descriptor, and the poll event to wait for on it."""

# Indices of the shared-memory counters that the worker writes and the frontend reads.
COMMANDS_DONE, BUFFER_COUNT, EXECUTABLE_COUNT = range(3)

_SLOT_COUNT = 4
_SLOT_BYTES = wire.MAX_MESSAGE_BYTES
_RING_BYTES = _SLOT_COUNT * _SLOT_BYTES
_MAX_INLINE_BYTES = 1 << 15
RING_IDLE_SECONDS = 0.5
"""After this long without a large frame, a ring's pages are returned to the system."""
_INLINE_FRAME, _SLOT_FRAME, _CONTROL_FRAME = range(3)
_SLOT_HEADER = struct.Struct("BI")
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(4)
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_NO_SIGNAL = _DONT_WAIT | int(socket.MSG_NOSIGNAL)


class ControlMessage(NamedTuple):
    """A frame that originates in the frontend. Clients cannot forge one."""

    payload: bytes
    descriptor: int | None


class FrameSender:
    def __init__(self, connection: socket.socket, ring: memoryview) -> None:
        self._socket = connection
        self._ring = ring
        self.last_slot_time: float | None = None  # None while the ring has no pages
        self._free_slots = _SLOT_COUNT
        self._next_slot = 0
        self._staged: bytes | bytearray = b""
        self._descriptors: Sequence[int] = ()
        self.slot_freed: PollEvent = connection.fileno(), select.POLLIN
        self.writable: PollEvent = connection.fileno(), select.POLLOUT

    def reserve_frame(self, size: int) -> memoryview | None:
        """Returns a buffer for the next frame, or None until `slot_freed`. Raises EOFError if the peer has closed."""
        self._descriptors = ()
        if size <= _MAX_INLINE_BYTES:
            self._staged = bytearray(1 + size)
            return memoryview(self._staged)[1:]
        if not self._free_slots:
            try:
                self._free_slots = len(self._socket.recv(1, _DONT_WAIT))
            except BlockingIOError:
                return None
            except ConnectionError as error:
                raise EOFError from error
            if not self._free_slots:
                raise EOFError
        start, self.last_slot_time = self._next_slot * _SLOT_BYTES, time.monotonic()
        self._staged = _SLOT_HEADER.pack(_SLOT_FRAME, size)
        return self._ring[start : start + size]

    def stage_control_message(self, message: ControlMessage) -> None:
        self._staged = bytes([_CONTROL_FRAME]) + message.payload
        self._descriptors = () if message.descriptor is None else [message.descriptor]

    def commit_frame(self) -> bool:
        """Sends what was last reserved or staged, or returns False until `writable`."""
        try:
            if self._descriptors:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", *self._descriptors)
                self._socket.sendmsg([self._staged], [rights], _NO_SIGNAL)
            else:
                self._socket.send(self._staged, _NO_SIGNAL)
        except BlockingIOError:
            return False
        except ConnectionError as error:
            raise EOFError from error
        if self._staged[0] == _SLOT_FRAME:
            self._free_slots -= 1
            self._next_slot = (self._next_slot + 1) % _SLOT_COUNT
        return True

    def trim_idle_ring(self) -> None:
        """Frees the ring's pages if it is idle and empty. No frame may be reserved or waiting for `slot_freed`."""
        if self.last_slot_time is None or time.monotonic() - self.last_slot_time < RING_IDLE_SECONDS:
            return
        with contextlib.suppress(OSError):
            while self._free_slots < _SLOT_COUNT and self._socket.recv(1, _DONT_WAIT):
                self._free_slots += 1
        if self._free_slots == _SLOT_COUNT:
            self.last_slot_time = None
            discard_pages(self._ring)

    def half_close(self) -> None:
        """The receiver gets the frames already sent, then EOF."""
        self._socket.shutdown(socket.SHUT_WR)


class FrameReceiver:
    def __init__(self, connection: socket.socket, ring: memoryview) -> None:
        self._socket = connection
        self._ring = ring
        self._slot_index = 0
        self._holds_slot = False
        self.readable: PollEvent = connection.fileno(), select.POLLIN

    def receive_frame(self) -> memoryview | ControlMessage | None:
        """Returns the next frame, valid until `release_frame`, or None until `readable`. Raises EOFError at EOF."""
        try:
            data, ancillary_data, _, _ = self._socket.recvmsg(1 + _MAX_INLINE_BYTES, _DESCRIPTOR_SPACE, _DONT_WAIT)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return self.receive_frame()  # raised once if the sender left acks unread; frames remain
        if not data:
            raise EOFError
        if data[0] == _INLINE_FRAME:
            return memoryview(data)[1:]
        if data[0] == _CONTROL_FRAME:
            return ControlMessage(data[1:], struct.unpack("i", ancillary_data[0][2])[0] if ancillary_data else None)
        self._holds_slot = True
        start = self._slot_index * _SLOT_BYTES
        return self._ring[start : start + _SLOT_HEADER.unpack(data)[1]]

    def release_frame(self) -> None:
        if self._holds_slot:
            self._holds_slot = False
            self._slot_index = (self._slot_index + 1) % _SLOT_COUNT
            with contextlib.suppress(ConnectionError):
                self._socket.send(b"\0", _NO_SIGNAL)


class SessionChannel:
    """One endpoint of a session's channel: two sockets and two shared-memory rings."""

    def __init__(self, descriptors: Sequence[int], is_frontend: bool) -> None:
        """Takes ownership of `descriptors`: the request socket, the response socket and the shared memory."""
        *sockets, memory_fd = descriptors
        self._sockets = [socket.socket(fileno=descriptor) for descriptor in sockets]
        try:
            mapping = memoryview(mmap.mmap(memory_fd, 0))
        finally:
            os.close(memory_fd)
        self._rings = mapping[:_RING_BYTES], mapping[_RING_BYTES : 2 * _RING_BYTES]
        requests, responses = zip(self._sockets, self._rings, strict=True)
        self.sender = FrameSender(*(requests if is_frontend else responses))
        self.receiver = FrameReceiver(*(responses if is_frontend else requests))
        self.counters: Any = mapping[2 * _RING_BYTES :].cast("Q")

    @staticmethod
    def create() -> tuple["SessionChannel", list[int]]:
        """Returns the frontend's endpoint, and the descriptors of the worker's."""
        pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2)]
        memory_fd = create_memfd("thunkd-session", 2 * _RING_BYTES + mmap.PAGESIZE)
        worker_descriptors = [*(pair[1].detach() for pair in pairs), os.dup(memory_fd)]
        return SessionChannel([*(pair[0].detach() for pair in pairs), memory_fd], is_frontend=True), worker_descriptors

    def shut_down(self) -> None:
        """Unblocks every thread that polls either endpoint."""
        for connection in self._sockets:
            connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """No thread may be sending or receiving. The memory is unmapped when its last view is released."""
        self.counters = [0] * 3
        for connection, ring in zip(self._sockets, self._rings, strict=True):
            connection.close()
            ring.release()
