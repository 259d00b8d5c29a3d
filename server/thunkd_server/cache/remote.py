"""The remote tier: an object store that servers share.

A slow or unavailable store causes a bounded wait, never a failure.
"""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any

import obstore.store

from thunkd.errors import InvalidArgumentError
from thunkd_server.cache import entry_header
from thunkd_server.cache.entry_header import BytesLike
from thunkd_server.cache.settings import CacheEventCallback, CacheSettings

log = logging.getLogger(__name__)


BACKOFF_SECONDS = 15.0
"""How long lookups skip the store after a failure (a circuit breaker)."""

_MAX_TRANSFERS = 64
# obstore's timeout of 30 s covers a request's whole body, so a large entry is split across requests. Raising it through
# `client_options` would discard the HTTP options in the environment.
_RANGE_BYTES = 4 << 20
_MAX_CONCURRENT_PARTS = 2  # of one upload; they share the bandwidth, and each must finish within the timeout


class RemoteTier:
    def __init__(self, url: str, settings: CacheSettings, on_event: CacheEventCallback) -> None:
        self._store = _open_store(url, settings.remote_timeout)
        self._secret = settings.remote_secret
        self._timeout = settings.remote_timeout
        self._max_entry_bytes = max(settings.memory_bytes, settings.disk_bytes)
        self._on_event = on_event
        self._backoff_deadline = 0.0
        self._transfers: set[concurrent.futures.Future[Any]] = set()
        # Transfers are coroutines because, unlike threads, those can be abandoned when the server stops.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote-cache", daemon=True)
        self._thread.start()

    def get(self, key: str, on_download: Callable[[BytesLike], object]) -> BytesLike | None:
        """`on_download` receives the entry even after the timeout, so that a large entry is a local hit next time."""
        if time.monotonic() < self._backoff_deadline:
            return None
        download = self._start_transfer(self._download_entry(key, on_download))
        try:
            return download.result(self._timeout) if download else None
        except TimeoutError:
            self._start_backoff(f"no answer in {self._timeout:g} s")
            return None

    def put(self, key: str, data: BytesLike) -> None:
        """Uploads in the background."""
        self._start_transfer(self._upload_entry(key, data))

    def close(self) -> None:
        """Waits up to the timeout for transfers in flight, then cancels them."""
        _, unfinished = concurrent.futures.wait(self._transfers.copy(), self._timeout)
        for transfer in unfinished:
            transfer.cancel()
        asyncio.run_coroutine_threadsafe(self._loop.shutdown_default_executor(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start_transfer[T](self, transfer: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T | None] | None:
        if len(self._transfers) >= _MAX_TRANSFERS or self._loop.is_closed():
            transfer.close()
            self._on_event("remote", "error")
            return None
        future = asyncio.run_coroutine_threadsafe(self._suppress_errors(transfer), self._loop)
        self._transfers.add(future)
        future.add_done_callback(self._transfers.discard)
        return future

    async def _suppress_errors[T](self, transfer: Coroutine[Any, Any, T]) -> T | None:
        try:
            return await transfer
        except Exception as error:  # obstore raises its own errors and built-in ones alike
            self._start_backoff(_summarize_error(error))
            return None

    async def _download_entry(self, key: str, on_download: Callable[[BytesLike], object]) -> BytesLike | None:
        try:
            response = await self._store.get_async(key)
        except FileNotFoundError:
            return None
        except obstore.exceptions.PermissionDeniedError as error:
            if not _is_policy_denial(error):
                raise
            return None  # S3's response for a missing key, to a caller without s3:ListBucket
        size = response.meta["size"]
        if size > self._max_entry_bytes:
            return None
        if size <= _RANGE_BYTES:
            stored = memoryview(await response.bytes_async())
        else:
            del response  # closes it
            stored = await self._download_ranges(key, size)
        data = await asyncio.to_thread(entry_header.verify_and_strip_header, key, stored, self._secret)
        if data is None:
            log.warning("ignored the remote cache entry %s: it is damaged, or was written with another secret", key)
            self._on_event("remote", "damaged")
        else:
            await asyncio.to_thread(on_download, data)
        return data

    async def _download_ranges(self, key: str, size: int) -> memoryview:
        stored = bytearray()
        for start in range(0, size, _RANGE_BYTES):
            stored += memoryview(
                await self._store.get_range_async(key, start=start, end=min(start + _RANGE_BYTES, size))
            )
        return memoryview(stored).toreadonly()

    async def _upload_entry(self, key: str, data: BytesLike) -> None:
        header = await asyncio.to_thread(entry_header.create_header, key, data, self._secret)
        try:
            await self._store.put_async(key, header + data, max_concurrency=_MAX_CONCURRENT_PARTS)
        except obstore.exceptions.PermissionDeniedError as error:
            if not _is_policy_denial(error):
                raise
            # Read-only credentials still serve downloads, so the tier does not pause.
            log.warning("cannot write to the remote cache: %s", _summarize_error(error))
            self._on_event("remote", "error")

    def _start_backoff(self, reason: str) -> None:
        log.warning("going on without the remote cache for %g s: %s", BACKOFF_SECONDS, reason)
        self._on_event("remote", "error")
        self._backoff_deadline = time.monotonic() + BACKOFF_SECONDS


def _open_store(url: str, timeout: float) -> obstore.store.ObjectStore:
    """Credentials, endpoints and HTTP options come from each cloud's usual environment variables."""
    retries: Any = None if url.startswith("file:") else {"max_retries": 2, "retry_timeout": timedelta(seconds=timeout)}
    try:
        return obstore.store.from_url(url, retry_config=retries)
    except (ValueError, obstore.exceptions.BaseError) as error:
        raise InvalidArgumentError(f"cannot use {url!r} as the remote cache: {_summarize_error(error)}") from None


def _is_policy_denial(error: Exception) -> bool:
    """Invalid credentials get status 403 too, with another code, such as SignatureDoesNotMatch."""
    return "<Code>AccessDenied</Code>" in str(error)


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0]
