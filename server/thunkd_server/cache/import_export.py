"""Moving executables between a disk cache and a bundle."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from thunkd.errors import CorruptExecutableError, UnsupportedError
from thunkd_server.cache.bundle import Bundle, BundleWriter
from thunkd_server.cache.disk import DiskEntry, DiskTier
from thunkd_server.cache.keys import (
    ALIAS_SUFFIX,
    TuningSource,
    compute_alias_key,
    compute_cache_key,
    get_compiler_version,
    parse_cache_key,
)
from thunkd_server.cache.tiered_cache import parse_alias, serialize_alias
from thunkd_server.executable.serialization import deserialize_executable
from thunkd_server.executable.target import Target

SortKey = Callable[[DiskEntry], float]


def _get_last_use(file: DiskEntry) -> float:
    return file.last_used


@dataclass(frozen=True)
class DiskExecutable:
    """An executable in a disk cache."""

    file: DiskEntry
    data: memoryview | None = None  # `data` and `target` are None if the entry is corrupt
    target: Target | None = None

    @property
    def state(self) -> str:
        if self.data is None:
            return "damaged"
        return "current" if parse_cache_key(self.file.key).is_current else "stale"


def iter_cached_executables(disk: DiskTier, sort_key: SortKey = _get_last_use) -> Iterator[DiskExecutable]:
    for file, data in _read_entries(disk, False, sort_key):
        try:
            target = None if data is None else deserialize_executable(data).target
        except CorruptExecutableError:
            target = None
        yield DiskExecutable(file, data, target) if target else DiskExecutable(file)


def find_corrupt_aliases(disk: DiskTier) -> list[DiskEntry]:
    return [file for file, data in _read_entries(disk, aliases=True) if data is None]


def export_to_bundle(writer: BundleWriter, disk: DiskTier, targets: list[Target]) -> None:
    """Adds what this compiler built, for `targets` or else for all."""
    digests = defaultdict(list)
    for file, data in _read_entries(disk, aliases=True):
        if data is not None:
            digest, fingerprint = parse_alias(data)
            # Aliases that are scoped to a client's identity are private, so they are not exported.
            if compute_alias_key(digest) == file.key and digest.isalnum():
                digests[fingerprint].append(digest)
    exported = set()
    for cached in iter_cached_executables(
        disk, lambda file: -parse_cache_key(file.key).tuning_rank
    ):  # the best tuned first
        fingerprint, is_current, deterministic, _ = parse_cache_key(cached.file.key)
        identity = fingerprint, cached.target, deterministic
        is_selected = is_current and identity not in exported and (not targets or cached.target in targets)
        if cached.data is not None and is_selected:
            exported.add(identity)
            writer.add_executable(cached.data, fingerprint, deterministic, digests=digests[fingerprint])


def import_from_bundle(bundle: Bundle, disk: DiskTier) -> int:
    """Returns the number of entries stored."""
    if bundle.built_by != get_compiler_version():
        raise UnsupportedError(
            f"{bundle.path} was built by another version of the compiler, and a cache holds only this version's work; "
            "`thunkd serve --bundle` takes a bundle from any version"
        )
    stored_count = 0
    for entry in bundle.entries:
        stored_count += disk.put(
            compute_cache_key(entry.fingerprint, entry.target, entry.options, TuningSource.IMPORTED),
            entry.read_serialized(),
        )
        for digest in entry.digests:
            disk.put(compute_alias_key(digest), serialize_alias(digest, entry.fingerprint))
    return stored_count


def _read_entries(
    disk: DiskTier, aliases: bool, sort_key: SortKey = _get_last_use
) -> Iterator[tuple[DiskEntry, memoryview | None]]:
    for file in sorted(
        (file for file in disk.list_entries() if file.key.endswith(ALIAS_SUFFIX) == aliases), key=sort_key
    ):
        try:
            yield file, disk.read_verified(file.key)
        except FileNotFoundError:  # a server has just evicted it
            continue
