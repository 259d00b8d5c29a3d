"""Cache configuration."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from thunkd.errors import InvalidArgumentError

CacheTierName = Literal["memory", "disk", "remote"]
CacheEvent = Literal["damaged", "error", "evicted"]
CacheEventCallback = Callable[[CacheTierName, CacheEvent], None]
"""Called for each corrupt entry, error and eviction in a tier, for the metrics."""

MIN_SECRET_BYTES = 32


def parse_size(text: str) -> int:
    """Bytes, from a number with or without a unit: 4096, 500MB, 1.5GiB, 20Gi."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    if match is None:
        raise InvalidArgumentError(f"{text!r} is not a size; write it as 4096, 500MB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def get_default_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thunkd"


@dataclass(frozen=True)
class CacheSettings:
    directory: Path | None = None  # None: no disk tier
    memory_bytes: int = 1 << 30
    disk_bytes: int = 20 << 30
    remote_url: str | None = None  # s3://bucket/prefix, gs://..., az://...
    remote_secret: bytes = field(default=b"", repr=False)  # authenticates remote entries; the fleet shares it
    remote_timeout: float = 3.0  # the maximum time that a request waits for the store, in seconds

    def __post_init__(self) -> None:
        if self.memory_bytes < 0 or self.disk_bytes < 0:
            raise InvalidArgumentError("a cache's size cannot be negative")
        if self.remote_timeout <= 0:
            raise InvalidArgumentError("the remote cache's timeout must be above zero")
        if self.remote_url and len(self.remote_secret) < MIN_SECRET_BYTES:
            raise InvalidArgumentError(
                f"the remote cache holds native code, so it needs a secret of at least {MIN_SECRET_BYTES} bytes to "
                "authenticate its entries; make one with `openssl rand -hex 32`"
            )
