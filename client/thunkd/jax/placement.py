"""Which server a function runs on, and how local arrays get there."""

import atexit
import functools
import os
import threading
import weakref
from typing import Any

import jax

from thunkd.client import Buffer, Client, connect, embedded
from thunkd.jax.array import Array, get_leaf_type, to_host
from thunkd.locking import call_with_lock
from thunkd.sharding import REPLICATED, Sharding

_default_lock = threading.RLock()


def default_client() -> Client:
    """The process's client of THUNKD_ADDRESS, or else of an embedded server that caches in THUNKD_CACHE_DIR, if set."""
    return call_with_lock(_default_lock, _open_default_client)


@functools.cache
def _open_default_client() -> Client:
    getenv = os.environ.get
    if getenv("THUNKD_ADDRESS"):
        client = connect()
    else:
        client = embedded(getenv("THUNKD_CACHE_DIR") or None, host_devices=int(getenv("THUNKD_HOST_DEVICES") or 1))
    atexit.register(client.close)
    return client


def device_put(
    tree: Any, *, client: Client | None = None, device: str | None = None, sharding: Sharding = REPLICATED
) -> Any:
    """Copies a pytree of arrays to the server, where it stays for any number of calls."""
    destination = client or default_client()

    def put_leaf(leaf: Any) -> Array:
        aval = jax.typeof(leaf)
        return Array(destination.put(to_host(leaf, aval.dtype), device=device, sharding=sharding), get_leaf_type(aval))

    return jax.tree.map(put_leaf, tree)


class DeviceArrayCache:
    """Caches server copies of local jax.Arrays that are passed repeatedly. They are immutable, so a copy cannot go
    stale.

    An array seen once may be an input batch, so it is only sent with its call. A copy lives as long as its array.
    """

    def __init__(self, client: Client, device: str, sharding: Sharding) -> None:
        self._client = client
        self._device = device
        self._sharding = sharding
        self._buffers: dict[int, tuple[weakref.ref[Any], Buffer | None]] = {}

    def get_argument(self, array: Any) -> Any:
        array_id, buffers = id(array), self._buffers
        if array_id not in buffers or array.is_deleted():
            buffers[array_id] = weakref.ref(array, lambda _: buffers.pop(array_id, None)), None
            return to_host(array, array.dtype)
        reference, buffer = buffers[array_id]
        if buffer is None or buffer._session.error:
            buffer = self._client.put(to_host(array, array.dtype), device=self._device, sharding=self._sharding)
            buffers[array_id] = reference, buffer
        return buffer


_device_array_caches: weakref.WeakKeyDictionary[Client, dict[tuple[str, Sharding], DeviceArrayCache]] = (
    weakref.WeakKeyDictionary()
)


def get_device_array_cache(client: Client, device: str, sharding: Sharding) -> DeviceArrayCache:
    """Shared by all functions, so that weights used by several are on the device once."""
    new_cache = DeviceArrayCache(weakref.proxy(client), device, sharding)
    return _device_array_caches.setdefault(client, {}).setdefault((device, sharding), new_cache)
