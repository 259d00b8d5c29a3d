"""The cache of serialized executables: memory, then disk, then the object store."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from thunkd_server.cache.disk import DiskTier
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.keys import compute_alias_key
from thunkd_server.cache.memory import MemoryTier
from thunkd_server.cache.settings import CacheEventCallback, CacheSettings, CacheTierName

if TYPE_CHECKING:
    from thunkd_server.cache.remote import RemoteTier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheHit:
    data: BytesLike
    tier: CacheTierName


class TieredCache:
    """Thread-safe. No error in a tier reaches the caller: the worst outcome is a miss."""

    def __init__(self, settings: CacheSettings, on_event: CacheEventCallback = lambda tier, event: None) -> None:
        self.directory = settings.directory
        self._memory = MemoryTier(settings.memory_bytes, on_event)
        self._disk: DiskTier | None = None
        self._remote: RemoteTier | None = None
        if settings.directory is not None:
            try:
                self._disk = DiskTier(settings.directory, settings.disk_bytes, on_event)
            except OSError as error:
                log.warning("going on without a disk cache: %s", error)
                on_event("disk", "error")
        if settings.remote_url:
            from thunkd_server.cache import remote

            self._remote = remote.RemoteTier(settings.remote_url, settings, on_event)

    def get(self, key: str) -> CacheHit | None:
        """May wait for the disk, and for the object store up to its timeout."""
        hit = self.get_local(key)
        if hit is not None or self._remote is None:
            return hit
        data = self._remote.get(key, on_download=lambda fetched: self._put_local(key, fetched))
        return None if data is None else CacheHit(data, "remote")

    def get_local(self, key: str) -> CacheHit | None:
        data = self._memory.get(key)
        if data is not None:
            if self._disk:
                self._disk.touch(key)  # otherwise the hottest entries would be evicted from disk first
            return CacheHit(data, "memory")
        if self._disk and (data := self._disk.get(key)) is not None:
            self._memory.put(key, data)
            return CacheHit(data, "disk")
        return None

    def put(self, key: str, data: BytesLike) -> None:
        """The entry is on disk when this returns; its upload continues in the background."""
        self._put_local(key, data)
        self.put_remote(key, data)

    def get_remote(self, key: str) -> BytesLike | None:
        """Bypasses the local tiers, for a mutable entry."""
        return self._remote.get(key, on_download=lambda fetched: None) if self._remote else None

    def put_remote(self, key: str, data: BytesLike) -> None:
        if self._remote:
            self._remote.put(key, data)

    def discard(self, key: str) -> None:
        """Removes an unusable entry from the local tiers."""
        self._memory.discard(key)
        if self._disk:
            self._disk.discard(key)

    def get_alias(self, name: str) -> str | None:
        """The fingerprint that was stored under `name`, the digest of a module's bytes."""
        hit = self.get_local(compute_alias_key(name))
        return None if hit is None else parse_alias(hit.data)[1]

    def put_alias(self, name: str, fingerprint: str) -> None:
        self._put_local(compute_alias_key(name), serialize_alias(name, fingerprint))

    @property
    def memory_bytes(self) -> int:
        return self._memory.used_bytes

    def close(self) -> None:
        """Waits a bounded time for uploads."""
        remote, self._remote = self._remote, None
        if remote:
            remote.close()

    def _put_local(self, key: str, data: BytesLike) -> None:
        self._memory.put(key, data)
        if self._disk:
            self._disk.put(key, data)


def serialize_alias(name: str, fingerprint: str) -> bytes:
    return f"{name} {fingerprint}".encode()


def parse_alias(data: BytesLike) -> tuple[str, str]:
    """The name and the fingerprint in an alias entry."""
    name, _, fingerprint = str(data, "utf-8").rpartition(" ")
    return name, fingerprint
