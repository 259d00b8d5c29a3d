"""The blocking client. Any thread may use it."""

import os
from typing import Any, Self

import numpy as np

from thunkd.buffer import BaseBuffer
from thunkd.channel import Endpoint, PemPath
from thunkd.connection import Connection, Device
from thunkd.coroutines import run_blocking
from thunkd.embedded_server import ServerProcess
from thunkd.executable import BaseExecutable, ModuleSource
from thunkd.sharding import REPLICATED, Sharding

DEFAULT_ADDRESS = "127.0.0.1:7070"


class Buffer(BaseBuffer):
    """An array on a device. The server frees it when this object is dropped."""

    __slots__ = ()

    def wait(self, timeout: float | None = None) -> Self:
        """Returns once the buffer is ready, or raises the failure of the work that was to make it."""
        run_blocking(self._wait_until_ready(), timeout)
        return self

    def numpy(self, timeout: float | None = None) -> np.ndarray:
        """Waits for the buffer and copies it here."""
        return run_blocking(self._fetch_array(), timeout)

    def parts(self, timeout: float | None = None) -> list[np.ndarray]:
        """Fetches each device's shard."""
        return run_blocking(self._fetch_shards(), timeout)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


class Executable(BaseExecutable[Buffer]):
    """A compiled module. Its arguments are Buffers, arrays or Python scalars; tuples are flattened."""

    _buffer_class = Buffer

    def __call__(self, *arguments: Any, timeout: float | None = None) -> list[np.ndarray]:
        """Runs it and returns the results. After `timeout` seconds, or on an interrupt, the run is stopped."""
        return run_blocking(self._execute_and_fetch(arguments, timeout), timeout)

    def launch(self, *arguments: Any, timeout: float | None = None) -> list[Buffer]:
        """Returns at once; the results stay on the device. The run is stopped `timeout` seconds after it starts."""
        return run_blocking(self._launch_async(arguments, timeout))

    def put(self, position: int, value: Any, *, timeout: float | None = None) -> Buffer:
        """Copies an array to this executable's devices, with the sharding of argument `position`."""
        return run_blocking(self._put_argument(position, value), timeout)


class BaseClient:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def address(self) -> str:
        return self._connection.endpoint.address

    def __repr__(self) -> str:
        return f"<thunkd.{type(self).__name__} of {'an embedded server' if self._connection.server else self.address}>"


class Client(BaseClient):
    """Made by `connect` or `embedded`."""

    def devices(self) -> list[Device]:
        """The server's devices, the default first."""
        return run_blocking(self._connection.list_devices())

    def compile(
        self,
        module: ModuleSource,
        *,
        target: str | None = None,
        device: str | None = None,
        deterministic: bool = False,
        autotune: bool = True,
        timeout: float | None = None,
    ) -> Executable:
        """Compiles HLO or StableHLO to run on `device`. A `target` such as "sm_90" builds for an absent one.

        With `autotune`, a server that has the target's GPU times the candidates for the module's main kernels.
        """
        executable = Executable(
            self._connection,
            module=module,
            target=target,
            device=device,
            deterministic=deterministic,
            autotune=autotune,
        )
        run_blocking(executable._compile_module(timeout), timeout)
        return executable

    def prebuilt(self, name: str, *, device: str | None = None, timeout: float | None = None) -> Executable:
        """The executable of that name in the server's bundles."""
        executable = Executable(self._connection, name=name, device=device)
        run_blocking(executable._compile_module(timeout), timeout)
        return executable

    def put(
        self, value: Any, *, device: str | None = None, sharding: Sharding = REPLICATED, timeout: float | None = None
    ) -> Buffer:
        """Copies an array to `device`. On several, such as "cuda:0,cuda:1", it is sharded by `sharding`."""
        return run_blocking(self._connection.put_array(value, device, sharding, Buffer), timeout)

    def close(self) -> None:
        """Stops this client's work and frees its buffers. An embedded server exits."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_connection(
    address: str | None = None,
    *,
    token: str | None = None,
    ca: PemPath | None = None,
    certificate: PemPath | None = None,
    key: PemPath | None = None,
    tls: bool | None = None,
    reconnect_seconds: float = 10.0,
) -> Connection:
    getenv = os.environ.get
    endpoint = Endpoint(
        address or getenv("THUNKD_ADDRESS") or DEFAULT_ADDRESS,
        (token or getenv("THUNKD_TOKEN") or "").strip(),  # one read from a file ends with a newline
        ca or getenv("THUNKD_CA"),
        certificate,
        key,
        tls,
    )
    return Connection(endpoint, reconnect_seconds)


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    ca: PemPath | None = None,
    certificate: PemPath | None = None,
    key: PemPath | None = None,
    tls: bool | None = None,
    reconnect_seconds: float = 10.0,
) -> Client:
    """A client of the server at "HOST:PORT". It connects when first used.

    `address`, `token` and `ca` default to THUNKD_ADDRESS, THUNKD_TOKEN and THUNKD_CA. `ca`, `certificate` and `key`
    are paths of PEM files. TLS is on if one is given, or if a token would leave this machine; `tls` overrides that.
    Once the server has responded, idempotent calls wait up to `reconnect_seconds` for it to come back.
    """
    connection = open_connection(
        address, token=token, ca=ca, certificate=certificate, key=key, tls=tls, reconnect_seconds=reconnect_seconds
    )
    return Client(connection)


def start_server(cache_dir: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Connection:
    server = ServerProcess({"cache_dir": cache_dir, **settings})
    return Connection(Endpoint(server.address), reconnect_seconds=0, server=server)


def embedded(cache_dir: str | os.PathLike[str] | None = None, **settings: Any) -> Client:
    """A client of a private server process, which ends with it. With no `cache_dir`, nothing is cached on disk.

    `settings` are those of `thunkd serve`, as in `run_timeout=600`.
    """
    return Client(start_server(cache_dir, settings))
