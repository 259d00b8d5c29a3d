import errno
import os
import random
import resource
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cache.samples import make_digest, make_key
from thunkd_server.cache import keys
from thunkd_server.cache.disk import DiskTier
from thunkd_server.cache.settings import CacheSettings
from thunkd_server.cache.tiered_cache import TieredCache

BLOCK_BYTES = 4096


def open_disk_cache(directory, events=None, **settings):
    recorded_events = [] if events is None else events
    return TieredCache(
        CacheSettings(directory, memory_bytes=0, **settings), lambda *event: recorded_events.append(event)
    )


def get_entry_path(directory, name):
    return directory / "v1" / make_key(name)


def test_hits_report_their_tier_and_are_promoted(tmp_path):
    first = TieredCache(CacheSettings(tmp_path))
    assert first.get(make_key(1)) is None
    first.put(make_key(1), b"one")
    restarted = TieredCache(CacheSettings(tmp_path))
    hits = [first.get(make_key(1)), restarted.get(make_key(1)), restarted.get(make_key(1))]
    assert [(hit.tier, bytes(hit.data)) for hit in hits] == [("memory", b"one"), ("disk", b"one"), ("memory", b"one")]


def test_aliases_survive_a_restart_but_not_an_upgrade(tmp_path, monkeypatch):
    TieredCache(CacheSettings(tmp_path)).put_alias("../any text", make_digest(1))
    assert TieredCache(CacheSettings(tmp_path)).get_alias("../any text") == make_digest(1)
    monkeypatch.setattr(keys, "get_compiler_version", lambda: "next")
    assert TieredCache(CacheSettings(tmp_path)).get_alias("../any text") is None


def test_memory_evicts_the_least_recently_used():
    cache = TieredCache(CacheSettings(memory_bytes=35_000))
    for name in "abc":
        cache.put(make_key(name), bytes(10_000))
    cache.get(make_key("a"))
    cache.put(make_key("d"), bytes(10_000))
    cache.put(make_key("huge"), bytes(40_000))
    assert [name for name in ["a", "b", "c", "d", "huge"] if cache.get(make_key(name))] == ["a", "c", "d"]
    assert cache.memory_bytes <= 35_000


def test_disk_evicts_the_least_recently_used_counting_memory_hits(tmp_path):
    cache = TieredCache(CacheSettings(tmp_path, disk_bytes=10 * BLOCK_BYTES))
    for name in range(10):
        cache.put(make_key(name), b"data")
    assert cache.get(make_key(0)).tier == "memory"
    cache.put(make_key(10), b"data")
    cache.put(make_key("huge"), bytes(11 * BLOCK_BYTES))
    assert [name for name in [*range(11), "huge"] if get_entry_path(tmp_path, name).exists()] == [0, *range(3, 11)]


@pytest.mark.parametrize("tally", [b"", b"nonsense"])
def test_limit_holds_after_the_running_total_is_lost(tmp_path, tally):
    cache = open_disk_cache(tmp_path, disk_bytes=4 * BLOCK_BYTES)
    for name in range(8):
        cache.put(make_key(name), b"data")
        (tmp_path / "v1" / "total").write_bytes(tally)
    assert 1 <= len(DiskTier(tmp_path, 0).list_entries()) <= 4


def test_every_truncation_and_altered_byte_is_a_miss(tmp_path):
    events = []
    cache = open_disk_cache(tmp_path, events)
    cache.put(make_key(1), b"machine code")
    original = get_entry_path(tmp_path, 1).read_bytes()
    truncated = [original[:length] for length in range(len(original))]
    altered = [
        original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :] for offset in range(len(original))
    ]
    for corrupt in [*truncated, *altered, original + b"\0"]:
        get_entry_path(tmp_path, 1).write_bytes(corrupt)
        assert cache.get(make_key(1)) is None
        assert not get_entry_path(tmp_path, 1).exists()
    assert set(events) == {("disk", "damaged")}
    cache.put(make_key(1), b"machine code")
    assert cache.get(make_key(1)).data == b"machine code"


def test_an_entry_under_another_key_is_a_miss(tmp_path):
    cache = open_disk_cache(tmp_path)
    cache.put(make_key(1), b"one")
    get_entry_path(tmp_path, 1).rename(get_entry_path(tmp_path, 2))
    assert cache.get(make_key(2)) is None


def test_a_write_to_a_full_disk_leaves_the_old_entry_and_no_temporary_file(tmp_path):
    open_disk_cache(tmp_path).put(make_key(1), b"old")
    events = []
    cache = TieredCache(CacheSettings(tmp_path), lambda *event: events.append(event))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        cache.put(make_key(1), bytes(9 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert events == [("disk", "error")]
    assert cache.get(make_key(1)).tier == "memory"
    assert open_disk_cache(tmp_path).get(make_key(1)).data == b"old"
    assert sorted(os.listdir(tmp_path / "v1")) == sorted([make_key(1), "total"])


def test_a_read_only_disk_still_gives_hits(tmp_path, monkeypatch):
    open_disk_cache(tmp_path).put(make_key(1), b"one")

    def raise_read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:  # permissions would not stop root
        for name in ("open", "utime", "unlink", "chmod", "mkdir"):
            patch.setattr(os, name, raise_read_only)
        cache = TieredCache(CacheSettings(tmp_path))
        cache.put(make_key(2), b"two")
        assert [cache.get(make_key(name)).tier for name in (1, 2)] == ["disk", "memory"]


def test_an_unusable_directory_leaves_the_memory_tier(tmp_path):
    (tmp_path / "file").touch()
    cache = TieredCache(CacheSettings(tmp_path / "file" / "cache"))
    cache.put(make_key(1), b"one")
    assert cache.get(make_key(1)).tier == "memory"


def test_the_directory_may_be_deleted_under_a_server(tmp_path):
    cache = open_disk_cache(tmp_path)
    (tmp_path / "v1").rmdir()
    assert cache.get(make_key(1)) is None
    cache.put(make_key(1), b"one")
    assert cache.get(make_key(1)).tier == "disk"


def test_the_directory_is_private(tmp_path):
    directory = tmp_path / "new"
    open_disk_cache(directory).put(make_key(1), b"one")
    (directory / "v1").chmod(0o777)
    open_disk_cache(directory)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / "v1", get_entry_path(directory, 1))]
    assert modes == [0o700, 0o700, 0o600]


def test_another_users_entries_are_not_trusted(tmp_path, monkeypatch):
    running = open_disk_cache(tmp_path)
    running.put(make_key(1), b"one")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert open_disk_cache(tmp_path).get(make_key(1)) is None
    assert running.get(make_key(1)) is None


def test_eviction_removes_stale_partial_files(tmp_path):
    disk = DiskTier(tmp_path, BLOCK_BYTES)
    old, fresh = tmp_path / "v1" / ".old.partial", tmp_path / "v1" / ".fresh.partial"
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    disk.prune_entries(BLOCK_BYTES)
    assert (old.exists(), fresh.exists()) == (False, True)


def stress_cache(cache, seed):
    """Reads and writes random keys, and asserts that each hit has the complete data."""
    rng = random.Random(seed)
    hits = 0
    for _ in range(300):
        name = rng.randrange(40)
        expected = bytes([name]) * (500 * name + 1)
        if hit := cache.get(make_key(name)):
            assert hit.data == expected
            hits += 1
        else:
            cache.put(make_key(name), expected)
    assert hits


def test_threads_share_a_cache(tmp_path):
    cache = TieredCache(CacheSettings(tmp_path, memory_bytes=100_000, disk_bytes=50 * BLOCK_BYTES))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: stress_cache(cache, seed), range(4)))
    assert cache.memory_bytes <= 100_000


def test_processes_share_a_directory_and_its_limit(tmp_path, pytestconfig):
    script = f"""
import pathlib, sys
from tests.cache.test_tiered_cache import open_disk_cache, stress_cache
events = []
stress_cache(open_disk_cache(pathlib.Path(sys.argv[1]), events, disk_bytes={50 * BLOCK_BYTES}), sys.argv[2])
assert set(events) == {{("disk", "evicted")}}, events
"""
    command = [sys.executable, "-c", script, tmp_path]
    writers = [subprocess.Popen([*command, seed], cwd=pytestconfig.rootpath) for seed in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert 0 < sum(entry.size for entry in DiskTier(tmp_path, 0).list_entries()) <= 50 * BLOCK_BYTES
