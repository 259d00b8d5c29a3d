"""The memory and CPU limits of this process, including those of its cgroup."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")

USABLE_MEMORY_FRACTION = 0.8


def get_usable_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([total, *_read_cgroup_limit("memory.max")]) * USABLE_MEMORY_FRACTION)


def get_usable_thread_count() -> int:
    """Threads beyond a container's quota would only get it throttled."""
    threads = len(os.sched_getaffinity(0))
    if limit := _read_cgroup_limit("cpu.max"):
        quota, period = limit
        threads = min(threads, math.ceil(quota / period))
    return threads


def _read_cgroup_limit(file_name: str) -> list[int]:
    """The numbers in a cgroup file, or none if it sets no limit."""
    path = CGROUP / file_name
    fields = path.read_text().split() if path.exists() else []
    return [] if "max" in fields else [int(field) for field in fields]
