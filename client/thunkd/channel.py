"""The gRPC channel to a server, with its credentials."""

import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from thunkd import errors
from thunkd_proto import wire

PemPath = str | os.PathLike[str]

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
)
_ERROR_BY_STATUS = {
    grpc.StatusCode.UNAUTHENTICATED: errors.UnauthenticatedError,
    grpc.StatusCode.PERMISSION_DENIED: errors.UnauthenticatedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitError,
    grpc.StatusCode.UNIMPLEMENTED: errors.UnsupportedError,
}


def is_local(address: str) -> bool:
    """Whether only this machine can be at the other end of `address`."""
    host = address.rpartition(":")[0].strip("[]")
    if address.startswith("unix:") or host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str | None = field(default=None, repr=False)
    ca: PemPath | None = None
    certificate: PemPath | None = None
    key: PemPath | None = None
    tls: bool | None = None

    def __post_init__(self) -> None:
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise errors.InvalidArgumentError("the token must be one line of printable ASCII characters")

    def open_channel(self) -> grpc.Channel:
        options = _CHANNEL_OPTIONS
        if is_local(self.address):
            options += (("grpc.enable_http_proxy", 0),)  # type: ignore[assignment]
        if not self._uses_tls():
            return grpc.insecure_channel(self.address, options)
        if bool(self.certificate) != bool(self.key):
            raise errors.InvalidArgumentError("a client certificate and its key must be given together")
        try:
            pems = [Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.certificate)]
        except OSError as error:
            raise errors.InvalidArgumentError(f"cannot read a TLS file: {error}") from error
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(*pems), options)

    def _uses_tls(self) -> bool:
        if self.tls is not None:
            return self.tls
        return bool(self.ca or self.certificate or (self.token and not is_local(self.address)))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def convert_rpc_error(self, rpc_error: Any) -> errors.Error:
        """The thunkd error for a failed gRPC call."""
        kind = dict(rpc_error.trailing_metadata() or ()).get(wire.ERROR_METADATA)
        if kind:
            return errors.create_error(kind, rpc_error.details())
        if rpc_error.code() in _ERROR_BY_STATUS:
            return _ERROR_BY_STATUS[rpc_error.code()](f"{self.address}: {rpc_error.details()}")
        return errors.UnavailableError(f"no thunkd server answers at {self.address}: {rpc_error.details()}")
