"""This machine's processor, as a target."""

import functools

import llvmlite.binding as llvm

from thunkd.errors import UnsupportedError
from thunkd_server.executable.target import Target


@functools.cache
def get_host_target() -> Target:
    features = sorted(name for name, enabled in llvm.get_host_cpu_features().items() if enabled)
    return Target("host", llvm.get_process_triple(), llvm.get_host_cpu_name(), tuple(features))


def check_host_compatibility(target: Target) -> None:
    """The CPU's name only guides tuning, so it need not match."""
    host = get_host_target()
    if target.is_gpu:
        raise UnsupportedError(f"the executable was built for {target.name}, and this device is the host")
    if target.triple != host.triple:
        raise UnsupportedError(f"the executable was built for {target.triple}, and this host is {host.triple}")
    if missing := sorted(set(target.features) - set(host.features)):
        raise UnsupportedError(f"the executable needs CPU features that this host lacks: {', '.join(missing)}")
