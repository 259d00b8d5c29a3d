"""Shared by the commands that compile: opens the cache, and builds the CompileRequest from their options."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from thunkd.errors import InvalidArgumentError
from thunkd_server.autotuning.device_profile import load_device_profile
from thunkd_server.cache.compilation_cache import CompilationCache, CompileRequest
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.cache.settings import CacheSettings, get_default_directory
from thunkd_server.cache.tiered_cache import TieredCache
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.runtime.devices import discover_devices, find_software_stack


@contextlib.contextmanager
def open_compilation_cache(
    directory: Path | None, remote_url: str | None = None, secret_path: Path | None = None, uses_disk: bool = True
) -> Iterator[CompilationCache]:
    settings = CacheSettings(
        (directory or get_default_directory()) if uses_disk else None,
        memory_bytes=0,
        remote_url=remote_url,
        remote_secret=secret_path.read_bytes().strip() if secret_path else b"",
    )
    with contextlib.closing(TieredCache(settings)) as cache:
        yield CompilationCache(cache)


def parse_families(names: Sequence[str] | None) -> tuple[str, ...]:
    if unknown := [name for name in names or () if name not in KernelFamily]:
        raise InvalidArgumentError(f"unknown kernel family {unknown[0]!r}; the families are {', '.join(KernelFamily)}")
    return tuple(sorted(set(names or ())))


def find_device_profile(
    cache: CompilationCache, target: Target, device_name: str | None = None
) -> DeviceProfile | None:
    """Returns the profile of `device_name`, or else of this machine's first device that runs `target`."""
    specs = (spec for spec in discover_devices() if spec.target == target and device_name in (None, spec.name))
    spec = next(specs, None)
    return load_device_profile(spec, find_software_stack(target), cache.cache.directory) if spec else None


def create_request(
    cache: CompilationCache, target: Target, options: CompileOptions, autotune: bool, device_name: str | None = None
) -> CompileRequest:
    """The same as a server on this machine would make, so that each finds what the other has compiled."""
    return CompileRequest(target, options, autotune, find_device_profile(cache, target, device_name))
