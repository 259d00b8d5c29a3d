"""The checks of `thunkd doctor`: which dependencies are installed, and whether each device computes correct results."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thunkd.errors import Error
from thunkd_server.executable.families import LIBRARY_FAMILIES
from thunkd_server.runtime.devices import DeviceSpec, discover_devices, find_software_stack

_REINSTALL_HINT = "install thunkd again, which brings it: pip install ."
_CUDA_EXTRA_HINT = 'pip install ".[cuda]"'
_DRIVER_HINT = "install NVIDIA's driver, release 580 or later; in a container, pass --gpus all"


@dataclass(frozen=True)
class CheckResult:
    subject: str
    status: Literal["ok", "absent", "failed"]  # "absent" is for an optional dependency
    detail: str
    remedy: str = ""


def run_checks(cache_directory: Path, runs_self_test: bool) -> Iterator[CheckResult]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield CheckResult("thunkd", "ok", f"{importlib.metadata.version('thunkd')} on {system}")
    compiler_checks = [
        _check_dependency("LLVM", _get_llvm_version, _REINSTALL_HINT, is_required=True),
        _check_dependency("libdevice", _find_libdevice, _REINSTALL_HINT, is_required=True),
        _check_dependency("nvJitLink", _get_nvjitlink_version, _REINSTALL_HINT, is_required=True),
    ]
    yield from compiler_checks
    yield _check_dependency("CUDA driver", _get_driver_version, _DRIVER_HINT, is_required=False)
    try:
        devices = discover_devices()
    except (Error, ImportError) as error:
        devices = []
        yield CheckResult("devices", "failed", str(error))
    for device in devices:
        yield CheckResult(device.name, "ok", f"{device.description}, target {device.target.name}")
    has_gpu = any(device.target.is_gpu for device in devices)
    yield _check_dependency(
        "nvmath-python", lambda: importlib.metadata.version("nvmath-python"), _CUDA_EXTRA_HINT, False
    )
    yield _check_dependency(
        "cuBLASLt", lambda: _find_cuda_library("cublasLt"), f"for faster dots on a GPU: {_CUDA_EXTRA_HINT}", False
    )
    yield _check_dependency(
        "cuDNN", lambda: _find_cuda_library("cudnn"), f"for faster convolutions on a GPU: {_CUDA_EXTRA_HINT}", False
    )
    yield _check_dependency(
        "cuFFT", lambda: _find_cuda_library("cufft"), f"for FFTs on a GPU: {_CUDA_EXTRA_HINT}", False
    )
    yield _check_dependency(
        "cuSOLVER", lambda: _find_cuda_library("cusolver"), f"for linear algebra on a GPU: {_CUDA_EXTRA_HINT}", False
    )
    yield _check_dependency(
        "JAX", lambda: importlib.metadata.version("jax"), 'for thunkd.jax: pip install ".[jax]"', False
    )
    yield _check_dependency(
        "Ray", lambda: importlib.metadata.version("ray"), 'for prebuild --ray: pip install ".[ray]"', False
    )
    yield _check_dependency(
        "cache",
        lambda: _check_cache_directory(cache_directory),
        "pass a directory that you own as --cache-dir",
        is_required=True,
    )
    if runs_self_test and all(result.status == "ok" for result in compiler_checks):
        for device in devices:
            if device.target.is_gpu == has_gpu:
                yield from _run_self_test(device)


def _check_dependency(subject: str, describe: Callable[[], str], remedy: str, is_required: bool) -> CheckResult:
    try:
        return CheckResult(subject, "ok", describe())
    except (ImportError, RuntimeError) as error:  # NVIDIA's loaders raise RuntimeError, with a long message
        if not is_required:
            return CheckResult(subject, "absent", "not found", remedy)
        return CheckResult(subject, "failed", str(error).partition("\n")[0][:200], remedy)
    except (Error, OSError) as error:
        return CheckResult(subject, "failed", str(error), remedy)


def _get_llvm_version() -> str:
    import llvmlite.binding

    return f"{'.'.join(map(str, llvmlite.binding.llvm_version_info))}, from llvmlite {llvmlite.__version__}"


def _find_libdevice() -> str:
    from cuda import pathfinder

    return str(pathfinder.find_bitcode_lib("device"))


def _get_nvjitlink_version() -> str:
    from cuda.bindings import nvjitlink

    return ".".join(map(str, nvjitlink.version()))


def _get_driver_version() -> str:
    from thunkd_server.runtime.cuda.discovery import get_driver_version

    return get_driver_version()


def _find_cuda_library(name: str) -> str:
    from cuda import pathfinder

    return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)


def _check_cache_directory(directory: Path) -> str:
    from thunkd_server.cache.disk import DiskTier

    DiskTier(directory, max_bytes=0).check_writable()
    return str(directory)


def _run_self_test(device: DeviceSpec) -> Iterator[CheckResult]:
    from thunkd_server.autotuning.self_test import PROBES, check_families

    library_versions = find_software_stack(device.target).library_versions
    skipped_families = [family for family in LIBRARY_FAMILIES if family not in library_versions]
    try:
        for family, problem in check_families(device.name, device.target, skipped_families):
            subject, remedy = (
                f"{device.name} {family}",
                f"thunkd run --check --device {device.name} {PROBES / family}.hlo",
            )
            yield (
                CheckResult(subject, "failed", problem, remedy)
                if problem
                else CheckResult(subject, "ok", "agrees with the evaluator")
            )
    except Error as error:
        yield CheckResult(device.name, "failed", str(error))
