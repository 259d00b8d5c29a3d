"""Finds which kernel families a device can use. It imports no compiler: the self-test is a process of its own."""

import contextlib
import functools
import hashlib
import json
import logging
import subprocess
import sys
from pathlib import Path

from thunkd_server.cache.atomic_write import replace_atomically
from thunkd_server.cache.compile_task import DeviceProfile
from thunkd_server.cache.keys import get_compiler_version
from thunkd_server.executable.families import LIBRARY_FAMILIES
from thunkd_server.executable.target import Target
from thunkd_server.runtime.device import DeviceSpec, SoftwareStack

log = logging.getLogger(__name__)

_SELF_TEST_TIMEOUT_SECONDS = 280

_problems_by_key: dict[str, dict[str, str]] = {}


def load_device_profile(spec: DeviceSpec, stack: SoftwareStack, cache_directory: Path | None) -> DeviceProfile:
    """Runs the self-test, unless this model, driver and build have had one."""
    identity = "; ".join([spec.description, *(f"{name} {version}" for name, version in stack.library_versions.items())])
    if not spec.target.is_gpu:
        return DeviceProfile(spec.name, identity)
    missing = [family.value for family in LIBRARY_FAMILIES if family not in stack.library_versions]
    key = hashlib.sha256(json.dumps([identity, stack.driver, _get_build_digest()]).encode()).hexdigest()[:32]
    path = cache_directory and cache_directory / f"self-test-{key}.json"
    problems = _read_problems(path) if path else _problems_by_key.get(key)
    if problems is None:
        problems = _run_self_test(spec.name, spec.target, missing)
        if problems is not None:
            _problems_by_key[key] = problems
            _write_problems(path, problems)
    reasons = dict.fromkeys(missing, "the library is not installed")
    for family, problem in (problems or {}).items():
        reasons[family] = f"they failed the self-test on {spec.name}: {problem}"
        log.error("%s kernels are disabled: %s; delete %s to test again", family, reasons[family], path)
    return DeviceProfile(spec.name, identity, reasons)


@functools.cache
def _get_build_digest() -> str:
    """The compiler's version, and the CUDA runtime's sources."""
    digest = hashlib.sha256(get_compiler_version().encode())
    for path in sorted((Path(__file__).parents[1] / "runtime" / "cuda").glob("*.p[yt]*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _read_problems(path: Path) -> dict[str, str] | None:
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (OSError, ValueError, AttributeError):
        return None


def _write_problems(path: Path | None, problems: dict[str, str]) -> None:
    if path:
        with contextlib.suppress(OSError), replace_atomically(path) as file:
            file.write(json.dumps(problems, indent=1).encode())


def _run_self_test(device_name: str, target: Target, skipped: list[str]) -> dict[str, str] | None:
    """The problem of each family that has one. None if the test could not be run, which says nothing about any."""
    command = [sys.executable, "-P", "-m", "thunkd_server.autotuning.self_test", device_name, target.name, *skipped]
    log.info("running the self-test on %s", device_name)
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        reason = f"it took more than {_SELF_TEST_TIMEOUT_SECONDS} s"
    else:
        if process.returncode == 0:
            return json.loads(process.stdout)
        reason = process.stderr.strip().rpartition("\n")[2]
    log.warning("the self-test could not be run on %s: %s", device_name, reason)
    return None
