"""The disk tier: one file per entry, in a private directory that any number of servers may share.

A file's modification time is the time of its last use. An I/O error causes a cache miss, never a failure.
"""

import contextlib
import fcntl
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from thunkd_server.cache import entry_header
from thunkd_server.cache.atomic_write import PARTIAL_SUFFIX, replace_atomically
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.settings import CacheEventCallback

log = logging.getLogger(__name__)

KEY_PATTERN = re.compile(r"\w+(-[0-9a-f]{32}|\.alias)")

_BLOCK_BYTES = 4096
_STALE_PARTIAL_FILE_SECONDS = 3600
# Evicting down to this fraction of the limit keeps directory scans rare.
_LOW_WATERMARK_FRACTION = 0.9


@dataclass(frozen=True)
class DiskEntry:
    key: str
    size: int  # in bytes, rounded up to file system blocks
    last_used: float


class DiskTier:
    def __init__(
        self, directory: Path, max_bytes: int, on_event: CacheEventCallback = lambda tier, event: None
    ) -> None:
        """Raises OSError if `directory` cannot be created, or belongs to another user."""
        self._directory = directory / "v1"
        self._max_bytes = max_bytes
        self._on_event = on_event
        self._create_directory()

    def get(self, key: str) -> memoryview | None:
        try:
            data = self.read_verified(key)
        except FileNotFoundError:
            return None
        except OSError as error:
            self._report_error("read", error)
            return None
        if data is None:
            log.warning("dropped the damaged cache entry %s", key)
            self._on_event("disk", "damaged")
            self.discard(key)
        else:
            self.touch(key)
        return data

    def read_verified(self, key: str) -> memoryview | None:
        """Reads an entry without updating its last use.

        Returns None if it is corrupt, or was written by another user.
        """
        with self._get_path(key).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            return entry_header.verify_and_strip_header(key, file.readall())

    def put(self, key: str, data: BytesLike) -> bool:
        """Returns whether the entry was stored."""
        size = _round_up_to_blocks(entry_header.HEADER_BYTES + len(data))
        if size > self._max_bytes:
            return False
        try:
            self._create_directory()
            # No fsync: a write torn by a power failure fails the HMAC check.
            with replace_atomically(self._get_path(key), mode=0o600) as file:
                file.write(entry_header.create_header(key, data))
                file.write(data)
            self.touch(key)
            self._add_to_total_size(size)
        except OSError as error:
            self._report_error("write", error)
            return False
        return True

    def check_writable(self) -> None:
        """Raises the OSError that `put` would suppress."""
        with tempfile.TemporaryFile(dir=self._directory, buffering=0) as file:
            file.write(bytes(_BLOCK_BYTES))

    def touch(self, key: str) -> None:
        now = time.time_ns()  # finer than the kernel's own timestamps
        with contextlib.suppress(OSError):
            os.utime(self._get_path(key), ns=(now, now))

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._get_path(key).unlink()

    def list_entries(self) -> list[DiskEntry]:
        """Returns the entries, least recently used first."""
        entries = [
            DiskEntry(name, _round_up_to_blocks(file_stat.st_size), file_stat.st_mtime)
            for name, file_stat in self._scan_directory()
            if KEY_PATTERN.fullmatch(name)
        ]
        return sorted(entries, key=lambda entry: entry.last_used)

    def prune_entries(self, max_bytes: int, unused_since: float = 0.0) -> list[DiskEntry]:
        """Removes entries last used before `unused_since`, then the least recently used down to `max_bytes`.

        Returns the removed entries.
        """
        with self._lock_total_file() as total_fd:
            return self._evict_entries(total_fd, max_bytes, unused_since)

    def _add_to_total_size(self, size: int) -> None:
        """Adds to the running total that the servers share, so that a write seldom needs a scan."""
        with self._lock_total_file() as total_fd:
            recorded = os.pread(total_fd, 20, 0)
            total = int(recorded) if recorded.isdigit() else sum(entry.size for entry in self.list_entries()) - size
            if total + size <= self._max_bytes:
                _write_total_size(total_fd, total + size)
            else:
                self._evict_entries(total_fd, max(size, int(self._max_bytes * _LOW_WATERMARK_FRACTION)))

    def _evict_entries(self, total_fd: int, max_bytes: int, unused_since: float = 0.0) -> list[DiskEntry]:
        for name, file_stat in self._scan_directory():
            if name.endswith(PARTIAL_SUFFIX) and file_stat.st_mtime < time.time() - _STALE_PARTIAL_FILE_SECONDS:
                (self._directory / name).unlink(missing_ok=True)
        entries = self.list_entries()
        total = sum(entry.size for entry in entries)
        removed = []
        for entry in entries:
            if total <= max_bytes and entry.last_used >= unused_since:
                break
            self._get_path(entry.key).unlink(missing_ok=True)
            self._on_event("disk", "evicted")
            total -= entry.size
            removed.append(entry)
        _write_total_size(total_fd, total)
        return removed

    @contextlib.contextmanager
    def _lock_total_file(self) -> Iterator[int]:
        """Yields the locked descriptor of the file that stores the total size."""
        descriptor = os.open(self._directory / "total", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _scan_directory(self) -> Iterator[tuple[str, os.stat_result]]:
        for name in os.listdir(self._directory):
            with contextlib.suppress(FileNotFoundError):  # another server has just removed it
                yield name, (self._directory / name).stat()

    def _create_directory(self) -> None:
        self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory.mkdir(mode=0o700, exist_ok=True)
        file_stat = self._directory.lstat()
        if file_stat.st_uid != os.geteuid():
            raise PermissionError(f"{self._directory} belongs to another user")
        if file_stat.st_mode & 0o077:
            self._directory.chmod(0o700)

    def _get_path(self, key: str) -> Path:
        if not KEY_PATTERN.fullmatch(key):
            raise ValueError(f"not a cache key: {key!r}")
        return self._directory / key

    def _report_error(self, action: str, error: OSError) -> None:
        log.warning("could not %s a cache entry: %s", action, error)
        self._on_event("disk", "error")


def _round_up_to_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _write_total_size(total_fd: int, total: int) -> None:
    os.pwrite(total_fd, b"%020d" % total, 0)
