"""The remote tier on a directory and on fakes of a broken store. tests/deploy runs it on a real S3 server."""

import contextlib
import http.server
import json
import socket
import threading
import time

import pytest

from tests.cache.samples import make_key
from thunkd.errors import InvalidArgumentError
from thunkd_server.cache import entry_header, remote
from thunkd_server.cache.settings import CacheSettings
from thunkd_server.cache.tiered_cache import TieredCache

SECRET = b"s" * 32


@pytest.fixture
def events():
    return []


@pytest.fixture
def open_cache(tmp_path, events):
    opened = []

    def open_cache(url=f"file://{tmp_path}", secret=SECRET, timeout=30.0):
        settings = CacheSettings(remote_url=url, remote_secret=secret, remote_timeout=timeout)
        opened.append(TieredCache(settings, lambda *event: events.append(event)))
        return opened[-1]

    yield open_cache
    for cache in opened:
        cache.close()


@pytest.fixture
def store_socket(monkeypatch):
    """The S3 endpoint: a loopback port that nothing answers on."""
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{endpoint.getsockname()[1]}")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield endpoint


def upload_entry(cache, name, data):
    cache.put(make_key(name), data)
    cache.close()


def test_one_servers_entry_is_a_hit_for_another(open_cache, events):
    upload_entry(open_cache(), 1, b"one")
    other = open_cache()
    hits = [other.get(make_key(1)), other.get(make_key(1))]
    assert [(hit.tier, bytes(hit.data)) for hit in hits] == [("remote", b"one"), ("memory", b"one")]
    assert other.get(make_key(2)) is None
    assert not events


def test_entries_are_authenticated(open_cache, events, tmp_path):
    upload_entry(open_cache(secret=b"x" * 32), "forged", b"code")
    upload_entry(open_cache(), "altered", b"code")
    stored = (tmp_path / make_key("altered")).read_bytes()
    (tmp_path / make_key("moved")).write_bytes(stored)
    (tmp_path / make_key("altered")).write_bytes(stored[:-1] + b"!")
    reader = open_cache()
    assert [reader.get(make_key(name)) for name in ("forged", "altered", "moved")] == [None] * 3
    assert events == [("remote", "damaged")] * 3


def test_a_store_needs_a_secret_and_a_known_scheme(open_cache):
    with pytest.raises(InvalidArgumentError, match="needs a secret"):
        open_cache(secret=b"short")
    with pytest.raises(InvalidArgumentError, match="cannot use 'bucket' as the remote cache"):
        open_cache("bucket")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("accepts", [False, True], ids=["absent", "silent"])
def test_a_broken_store_causes_one_timeout(open_cache, events, store_socket, accepts):
    if accepts:
        store_socket.listen()
    cache = open_cache("s3://bucket/cache", timeout=0.2)
    assert [cache.get(make_key(name)) for name in range(1000)] == [None] * 1000
    assert 1 <= events.count(("remote", "error")) <= 2
    cache.put(make_key(1), b"one")
    assert cache.get(make_key(1)).tier == "memory"
    if accepts:
        with store_socket.accept()[0] as connection:
            assert connection.recv(100).startswith(b"GET /bucket/cache/")


def test_the_other_clouds_urls_are_understood(monkeypatch):
    """Sends no request, so it opens no connection."""
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "dGVzdA==")
    account = {"gcs_base_url": "http://127.0.0.1:1", "disable_oauth": True}
    account |= {"client_email": "", "private_key": "", "private_key_id": ""}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    stores = [remote._open_store(url, 1) for url in ("gs://bucket/cache", "az://container/cache")]
    assert [(type(store).__name__, store.prefix) for store in stores] == [
        ("GCSStore", "cache"),
        ("AzureStore", "cache"),
    ]


def test_a_late_entry_is_kept_and_the_store_is_tried_again(open_cache, monkeypatch):
    upload_entry(open_cache(), 1, b"one")
    unwrap = remote.entry_header.verify_and_strip_header
    monkeypatch.setattr(
        remote.entry_header, "verify_and_strip_header", lambda *entry: time.sleep(0.5) or unwrap(*entry)
    )
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0)
    cache = open_cache(timeout=0.01)
    assert cache.get(make_key("absent")) is None
    assert cache.get(make_key(1)) is None
    while not cache.get_local(make_key(1)):
        time.sleep(0.02)
    assert cache.get(make_key(1)).data == b"one"


class S3Handler(http.server.BaseHTTPRequestHandler):
    """A read-only bucket. A response ends after `max_body_bytes`, as if the client's timeout had expired there."""

    def do_GET(self):
        stored = self.server.objects.get(self.path.rpartition("/")[2])
        if stored is None:
            self.send_denial()
            return
        body, byte_range = stored, self.headers["Range"]
        self.send_response(206 if byte_range else 200)
        if byte_range:
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            body = stored[first : last + 1]
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(stored)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: self.server.max_body_bytes])

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_denial()

    def send_denial(self):
        body = f'<?xml version="1.0"?>\n<Error><Code>{self.server.error_code}</Code></Error>'.encode()
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def s3_server(store_socket, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.objects, server.max_body_bytes, server.error_code = {}, 5 << 20, "AccessDenied"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def store_entry(server, name, data):
    server.objects[make_key(name)] = entry_header.create_header(make_key(name), data, SECRET) + data


def test_an_entry_too_large_for_one_request_is_downloaded(open_cache, events, s3_server):
    data = bytes(range(251)) * 50_000
    store_entry(s3_server, "large", data)
    assert bytes(open_cache("s3://bucket/cache").get(make_key("large")).data) == data
    assert not events


@pytest.mark.parametrize(("error_code", "is_paused"), [("AccessDenied", False), ("SignatureDoesNotMatch", True)])
def test_status_403_is_a_miss_unless_the_credentials_are_invalid(open_cache, events, s3_server, error_code, is_paused):
    s3_server.error_code = error_code
    store_entry(s3_server, "present", b"code")
    cache = open_cache("s3://bucket/cache")
    assert cache.get(make_key("absent")) is None
    assert (cache.get(make_key("present")) is None) == is_paused
    assert events == [("remote", "error")] * is_paused


@pytest.mark.timeout(60)
def test_a_denied_upload_does_not_pause_downloads(open_cache, events, s3_server):
    store_entry(s3_server, "present", b"code")
    cache = open_cache("s3://bucket/cache")
    cache.put(make_key("new"), b"other code")
    while not events:
        time.sleep(0.01)
    assert (events, cache.get(make_key("present")).tier) == ([("remote", "error")], "remote")
