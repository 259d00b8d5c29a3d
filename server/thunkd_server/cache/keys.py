"""Cache keys of executables and aliases."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import thunkd
import thunkd_proto
import thunkd_server
from thunkd_server.executable.target import CompileOptions, Target

ALIAS_SUFFIX = ".alias"

# Everything else in the server counts as the compiler, so a package that is added or renamed cannot be forgotten.
_NON_COMPILER_PACKAGES = ("cache", "cli", "runtime", "service", "tools")
_TOOLCHAIN_DISTRIBUTIONS = ("llvmlite", "nvidia-nvjitlink", "nvidia-nvvm")


def compute_module_digest(data: bytes | memoryview) -> str:
    """Hashes a module's bytes, which needs no parsing. Its fingerprint, by contrast, hashes its semantics."""
    return hashlib.sha256(data).hexdigest()


class TuningSource(IntEnum):
    """What chose an executable's configs, from the least informed to the most."""

    MODEL = 0
    IMPORTED = 1  # from a bundle, which does not record the source
    DATABASE = 2
    DEVICE = 3


class CacheKeyFields(NamedTuple):
    """The fields that can be parsed from a key, so that a cache can be listed, pruned and exported."""

    fingerprint: str
    is_current: bool  # built by this compiler version
    deterministic: bool
    tuning_rank: int  # a TuningSource, if it is current


def compute_cache_key(
    fingerprint: str,
    target: Target,
    options: CompileOptions,
    tuning_source: TuningSource = TuningSource.MODEL,
    tuning_identity: str = "",
) -> str:
    """`tuning_identity` names the device that measured, or is a digest of the database's results."""
    variant = _hash_with_version(dataclasses.asdict(target), dataclasses.asdict(options), tuning_identity)
    return f"{fingerprint}-{get_compiler_version()[:8]}{options.deterministic:d}{tuning_source:d}{variant[:22]}"


def parse_cache_key(key: str) -> CacheKeyFields:
    fingerprint, _, suffix = key.partition("-")
    return CacheKeyFields(fingerprint, suffix[:8] == get_compiler_version()[:8], suffix[8] == "1", int(suffix[9], 16))


def compute_alias_key(name: str) -> str:
    """Versioned like an executable's key, since a later parser may interpret the same bytes differently."""
    return _hash_with_version(name) + ALIAS_SUFFIX


def _hash_with_version(*values: object) -> str:
    return hashlib.sha256(json.dumps([get_compiler_version(), *values], sort_keys=True).encode()).hexdigest()


@functools.cache
def get_compiler_version() -> str:
    """A digest of the compiler's sources and of its toolchain's versions. It imports none of them."""
    package_directory = Path(thunkd_server.__file__).parent
    sources = [Path(thunkd_proto.__file__).with_name("dtypes.py"), Path(thunkd.__file__).with_name("sharding.py")]
    sources += sorted(
        path
        for path in package_directory.rglob("*.py")
        if path.relative_to(package_directory).parts[0] not in _NON_COMPILER_PACKAGES
    )
    digest = hashlib.sha256()
    for source in sources:
        digest.update(hashlib.sha256(source.read_bytes()).digest())
    for distribution in _TOOLCHAIN_DISTRIBUTIONS:
        for installed in importlib.metadata.distributions(name=distribution):
            digest.update(f"{distribution}=={installed.version}".encode())
    return digest.hexdigest()
