"""Binds the gRPC server to its address."""

import contextlib
import fcntl
import os
import socket
import time
import urllib.parse
from collections.abc import Iterator

import grpc

from thunkd.errors import InvalidArgumentError, UnavailableError

_LOCK_ATTEMPTS = 100
_LOCK_RETRY_SECONDS = 0.01


def bind_address(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Returns `address` with the port that was bound."""
    if address.startswith("unix:"):
        path = urllib.parse.unquote(urllib.parse.urlsplit(address).path)
        with _lock_directory(os.path.dirname(path) or "."):
            _check_socket_unused(path, address)
            _add_port(server, address, credentials)
        return address
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) <= 0xFFFF):
        raise InvalidArgumentError(f"--listen must be HOST:PORT or unix:PATH, not {address!r}")
    return f"{host}:{_add_port(server, address, credentials)}"


def _add_port(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    try:
        return server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise UnavailableError(f"cannot listen on {address}: is it this machine's, and is the port free?") from error


def _check_socket_unused(path: str, address: str) -> None:
    """gRPC unlinks any socket at `path`, which is correct only for one that a dead server left."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except BlockingIOError:
            pass  # its backlog is full
        except PermissionError as error:
            raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from error
        except OSError:
            return
    raise UnavailableError(f"cannot listen on {address}: another server is listening there")


@contextlib.contextmanager
def _lock_directory(directory: str) -> Iterator[None]:
    """Serializes servers that start together. Any user can lock a shared directory, so the wait is bounded."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, descriptor)
            for _ in range(_LOCK_ATTEMPTS):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_RETRY_SECONDS)
        yield
