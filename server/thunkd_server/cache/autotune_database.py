"""The autotune database: for each target a JSON file beside the disk cache, shared through the remote cache.

Results are keyed by device identity (the GPU's model and the libraries' versions), then by site key. Every config gives
correct results, so a file that is absent, corrupt or from another version of the compiler only means untuned kernels.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import logging
import math
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from thunkd_server.cache.atomic_write import replace_atomically
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.keys import get_compiler_version
from thunkd_server.cache.tiered_cache import TieredCache
from thunkd_server.executable.autotune_result import AutotuneResult
from thunkd_server.executable.target import Target

log = logging.getLogger(__name__)

MAX_RESULTS = 8192
"""Per target. The oldest measurements are evicted."""

AutotuneTable = dict[tuple[str, str], AutotuneResult]
"""By device identity and site key, the oldest first."""


def _parse_table(data: BytesLike) -> AutotuneTable:
    try:
        document = json.loads(bytes(data))
        if document["compiler_version"] != get_compiler_version():
            return {}
        table = {
            (identity, key): AutotuneResult(**fields)
            for identity, results in document["devices"].items()
            for key, fields in results.items()
        }
        times = [
            time for result in table.values() for time in (result.seconds, result.baseline_seconds, result.measured_at)
        ]
        if not all(map(math.isfinite, times)):
            raise ValueError("a time is not finite")
        return table
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        log.warning("ignoring a corrupt autotune database: %r", error)
        return {}


def _serialize_table(table: AutotuneTable) -> bytes:
    devices: dict[str, dict[str, object]] = {}
    for (identity, key), result in table.items():
        devices.setdefault(identity, {})[key] = dataclasses.asdict(result)
    return json.dumps({"compiler_version": get_compiler_version(), "devices": devices}).encode()


def _merge_tables(*tables: AutotuneTable) -> AutotuneTable:
    entries = sorted((entry for table in tables for entry in table.items()), key=lambda entry: entry[1].measured_at)
    newest = dict(entries)
    return dict(sorted(newest.items(), key=lambda entry: entry[1].measured_at)[-MAX_RESULTS:])


def _get_remote_key(target: Target) -> str:
    return f"autotune-{target.name}-{hashlib.sha256(get_compiler_version().encode()).hexdigest()[:32]}"


class AutotuneDatabase:
    """Thread-safe. Any number of processes may share its directory."""

    def __init__(self, cache: TieredCache) -> None:
        self._cache = cache
        self._lock = threading.RLock()
        self._tables: dict[Target, AutotuneTable] = {}
        self._file_versions: dict[Target, tuple[int, int]] = {}

    def get_path(self, target: Target) -> Path | None:
        return self._cache.directory and self._cache.directory / f"autotune-{target.cpu or target.name}.json"

    def get_results(self, target: Target, identity_substring: str = "") -> dict[str, AutotuneResult]:
        """Returns, by site key, the newest result from a device whose identity contains `identity_substring`."""
        return {
            key: result
            for (identity, key), result in self._read_table(target).items()
            if identity_substring in identity
        }

    def add_results(self, target: Target, identity: str, results: Mapping[str, AutotuneResult]) -> None:
        self.download_results(target)
        table = self._merge_into_file(target, {(identity, key): result for key, result in results.items()})
        if target.is_gpu:
            self._cache.put_remote(_get_remote_key(target), _serialize_table(table))

    def download_results(self, target: Target) -> None:
        """Two servers that upload at once can hide each other's results, until either uploads again."""
        data = self._cache.get_remote(_get_remote_key(target)) if target.is_gpu else None
        if data is not None:
            self._merge_into_file(target, _parse_table(data))

    def _read_table(self, target: Target) -> AutotuneTable:
        with self._lock:
            if path := self.get_path(target):
                try:
                    file_stat = path.stat()
                    if self._file_versions.get(target) != (file_version := (file_stat.st_ino, file_stat.st_mtime_ns)):
                        self._tables[target] = _merge_tables(_parse_table(path.read_bytes()))
                        self._file_versions[target] = file_version
                except OSError:
                    pass  # fall back to the in-memory table
            return self._tables.get(target, {})

    def _merge_into_file(self, target: Target, additions: AutotuneTable) -> AutotuneTable:
        path = self.get_path(target)
        with self._lock, _lock_directory(path):
            previous = self._read_table(target)
            table = self._tables[target] = _merge_tables(previous, additions)
            try:
                if path and table != previous:
                    with replace_atomically(path) as file:
                        file.write(_serialize_table(table))
            except OSError as error:
                log.warning("could not write the autotune database: %s", error)
        return table


@contextlib.contextmanager
def _lock_directory(path: Path | None) -> Iterator[None]:
    """Keeps other processes from replacing `path`. Where that is impossible, so is writing it."""
    with contextlib.ExitStack() as cleanup:
        if path:
            with contextlib.suppress(OSError):
                descriptor = os.open(path.parent, os.O_RDONLY)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
