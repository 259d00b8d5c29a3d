"""The remote tier on a real S3 server."""

import contextlib
import random
import signal

import pytest

from tests.cache.samples import make_key
from tests.deploy.daemons import wait_until
from thunkd_server.cache import remote
from thunkd_server.cache.settings import CacheSettings
from thunkd_server.cache.tiered_cache import TieredCache


@pytest.fixture
def events():
    return []


@pytest.fixture
def open_cache(s3, monkeypatch, request, events):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)

    def open_cache(secret=b"s" * 32, timeout=60.0):
        url = f"s3://thunkd/{request.node.name}"
        settings = CacheSettings(remote_url=url, remote_secret=secret, remote_timeout=timeout)
        return contextlib.closing(TieredCache(settings, lambda *event: events.append(event)))

    return open_cache


def test_small_and_multipart_entries_are_shared(open_cache, events):
    entries = {make_key(size): random.Random(size).randbytes(size) for size in (100, 12 << 20)}
    with open_cache() as writer:
        for name, data in entries.items():
            writer.put(name, data)
    with open_cache() as reader:
        hits = {name: reader.get(name) for name in entries}
        assert reader.get(make_key("absent")) is None
    assert {hit.tier for hit in hits.values()} == {"remote"}
    assert all(hit.data == entries[name] for name, hit in hits.items())
    assert not events


def test_write_access_to_the_bucket_is_not_enough_to_inject_code(open_cache, events):
    with open_cache(secret=b"x" * 32) as untrusted_writer:
        untrusted_writer.put(make_key(1), b"code")
    with open_cache() as reader:
        assert reader.get(make_key(1)) is None
    assert events == [("remote", "damaged")]


def test_wrong_credentials_cause_a_miss(open_cache, events, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with open_cache() as cache:
        assert cache.get(make_key(1)) is None
    assert events == [("remote", "error")]


def test_a_suspended_store_causes_a_miss_and_is_used_again_after_it_resumes(open_cache, events, s3, monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0)
    with open_cache() as writer:
        writer.put(make_key(1), b"one")
        writer.put(make_key(2), b"two")
    with open_cache(timeout=1) as cache:
        s3.process.send_signal(signal.SIGSTOP)
        try:
            assert cache.get(make_key(1)) is None
        finally:
            s3.process.send_signal(signal.SIGCONT)
        assert ("remote", "error") in events
        assert wait_until(lambda: cache.get(make_key(2)), "the store to answer").data == b"two"
