"""Which modules a caller without credentials has sent. Knowing a digest does not prove that it has the module."""

import contextlib
import os
import socket
import threading
import urllib.parse
from dataclasses import dataclass, field

import grpc

_MAX_DIGESTS = 4096  # for one caller; an evicted digest costs one more upload
_MAX_CONNECTIONS = 1024
_PROXY_HEADERS = frozenset({"forwarded", "via", "x-forwarded-for", "x-forwarded-proto", "x-real-ip"})


class SentDigests:
    def __init__(self) -> None:
        self._digests: dict[str, None] = {}  # oldest first
        self._lock = threading.Lock()

    def __contains__(self, digest: str) -> bool:
        return digest in self._digests

    def add(self, digest: str) -> None:
        with self._lock:
            self._digests[digest] = None
            if len(self._digests) > _MAX_DIGESTS:
                del self._digests[next(iter(self._digests))]


@dataclass
class _PeerConnection:
    descriptor: int
    inode: int
    digests: SentDigests = field(default_factory=SentDigests)

    def is_open(self) -> bool:
        try:
            return os.fstat(self.descriptor).st_ino == self.inode
        except OSError:
            return False


class ConnectionDigests:
    """For calls that have no session. gRPC names a connection only by its peer's address, which a later connection
    can reuse, so an entry is valid only while the socket that it was made for is open."""

    def __init__(self) -> None:
        self._connections: dict[str, _PeerConnection] = {}  # by peer, oldest first
        self._lock = threading.Lock()

    def find_digests(self, context: grpc.ServicerContext, server_port: int) -> SentDigests:
        """Empty and not retained if the connection is not found, or if a proxy may share it among callers."""
        peer = context.peer()
        if any(key in _PROXY_HEADERS for key, _ in context.invocation_metadata()):
            return SentDigests()
        connection = self._connections.get(peer)
        if connection is None or not connection.is_open():
            connection = _find_connection(peer, server_port)
            if connection is None or not context.is_active():  # if inactive, the socket may be a later caller's
                return SentDigests()
            with self._lock:
                self._connections = {name: entry for name, entry in self._connections.items() if entry.is_open()}
                connection = self._connections.setdefault(peer, connection)
                if len(self._connections) > _MAX_CONNECTIONS:
                    del self._connections[next(iter(self._connections))]
        return connection.digests


def _find_connection(peer: str, server_port: int) -> _PeerConnection | None:
    """`peer` is as gRPC gives it: ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd")), reverse=True):
        with contextlib.suppress(OSError):
            inode = os.fstat(descriptor).st_ino
            candidate = socket.socket(fileno=descriptor)
            try:
                if candidate.family == socket.AF_UNIX or candidate.getsockname()[1] != server_port:
                    continue
                peer_host, peer_port = candidate.getpeername()[:2]
            finally:
                candidate.detach()
            if (peer_host.removeprefix("::ffff:"), str(peer_port)) == (host.strip("[]"), port):
                return _PeerConnection(descriptor, inode)
    return None
