"""Targets by the names that a user gives them."""

from thunkd.errors import InvalidArgumentError, NotFoundError
from thunkd_server.executable.target import DEVICE_DESCRIPTIONS, Target
from thunkd_server.runtime.devices import DeviceSpec, discover_devices

_X86_TRIPLE = "x86_64-unknown-linux-gnu"

# What each level of the x86-64 psABI adds to the one before, by LLVM's names.
_X86_LEVEL_FEATURES = {
    "x86-64": ("cmov", "cx8", "fxsr", "mmx", "sse", "sse2"),
    "x86-64-v2": ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"),
    "x86-64-v3": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"),
    "x86-64-v4": ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}


def parse_target(name: str) -> Target:
    if name in DEVICE_DESCRIPTIONS:
        return Target(name)
    if name == "host":
        from thunkd_server.runtime.host.cpu import get_host_target

        return get_host_target()
    features: list[str] = []
    for level, level_features in _X86_LEVEL_FEATURES.items():
        features += level_features
        if level == name:
            return Target("host", _X86_TRIPLE, level, tuple(sorted(features)))
    raise InvalidArgumentError(
        f"unknown target {name!r}; the targets are {', '.join([*DEVICE_DESCRIPTIONS, 'host', *_X86_LEVEL_FEATURES])}"
    )


def format_target(target: Target) -> str:
    return target.name if target.is_gpu else f"host ({target.cpu})"


def resolve_target(name: str | None) -> Target:
    """Parses `name`; with none, returns the target of this machine's default device."""
    return parse_target(name) if name else find_device(None).target


def find_device(name: str | None) -> DeviceSpec:
    """With no name, this machine's first GPU, or else the host."""
    specs = discover_devices()
    if matches := [spec for spec in specs if name in (None, spec.name)]:
        return matches[0]
    raise NotFoundError(f"there is no device {name!r}; this machine has {', '.join(spec.name for spec in specs)}")
