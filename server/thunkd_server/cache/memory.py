"""The in-process LRU memory tier."""

import threading
from collections import OrderedDict

from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.settings import CacheEventCallback

# Counted for each entry, so that very small ones cannot grow the table without bound.
_ENTRY_OVERHEAD_BYTES = 512


class MemoryTier:
    def __init__(self, max_bytes: int, on_event: CacheEventCallback) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._on_event = on_event
        self._entries: OrderedDict[str, BytesLike] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> BytesLike | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, data: BytesLike) -> None:
        if _get_entry_bytes(data) > self._max_bytes:
            return
        with self._lock:
            self._remove_entry(key)
            self._entries[key] = data
            self.used_bytes += _get_entry_bytes(data)
            while self.used_bytes > self._max_bytes:
                self._remove_entry(next(iter(self._entries)))
                self._on_event("memory", "evicted")

    def discard(self, key: str) -> None:
        with self._lock:
            self._remove_entry(key)

    def _remove_entry(self, key: str) -> None:
        if key in self._entries:
            self.used_bytes -= _get_entry_bytes(self._entries.pop(key))


def _get_entry_bytes(data: BytesLike) -> int:
    return len(data) + _ENTRY_OVERHEAD_BYTES
