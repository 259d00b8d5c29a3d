"""Checks each kernel family on a device against the evaluator. As a program, it takes a device's name and a target."""

import json
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from thunkd.errors import Error, OutOfMemoryError, UnavailableError
from thunkd_server.autotuning.profiler_client import ProfilerClient
from thunkd_server.compiler.backends.selector import PreferringSelector
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.families import LIBRARY_FAMILIES, KernelFamily
from thunkd_server.executable.serialization import serialize_executable
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo import comparison
from thunkd_server.hlo.ir import Module
from thunkd_server.hlo.loader import load_module

PROBES = Path(__file__).with_name("probes")
"""For each family, a small module of its name."""

_RUN_TIMEOUT_SECONDS = 30
_OPTIONAL_FAMILIES = (*LIBRARY_FAMILIES, KernelFamily.GROUP, KernelFamily.TRANSPOSE)


def read_probe(family: KernelFamily) -> Module:
    return load_module((PROBES / f"{family}.hlo").read_bytes())


def compile_probe(family: KernelFamily, target: Target) -> Executable:
    """Leaves out the optional families that a probe of another one could pick up, so that a failure has one cause."""
    options = CompileOptions(
        disabled_families=tuple(
            sorted(other_family.value for other_family in _OPTIONAL_FAMILIES if other_family is not family)
        )
    )
    return compile_module(
        read_probe(family), target, options, selector=PreferringSelector(lambda candidate: candidate.family is family)
    )


def _generate_inputs(executable: Executable) -> list[np.ndarray]:
    generator, arrays = np.random.default_rng(0), []
    for entry_buffer in executable.arguments:
        dims, dtype = entry_buffer.type.dims, entry_buffer.type.dtype
        values = generator.standard_normal(dims) if dtype.is_float else generator.integers(0, 8, dims)
        arrays.append(np.asarray(values).astype(dtype.numpy))
    return arrays


def check_families(
    device_name: str, target: Target, skipped: Collection[str] = ()
) -> Iterator[tuple[KernelFamily, str | None]]:
    """Yields each family with its problem, or None. Raises if no second process can use the device."""
    families = [family for family in KernelFamily if family not in skipped]
    profiler = ProfilerClient(device_name)
    with ThreadPoolExecutor(4) as pool:
        compiles = [pool.submit(compile_probe, family, target) for family in families]
        try:
            for family, compiled in zip(families, compiles, strict=True):
                profiler.reset()
                try:
                    executable = compiled.result()
                    arrays = _generate_inputs(executable)
                    results = profiler.call(
                        "execute", serialize_executable(executable), arrays, timeout=_RUN_TIMEOUT_SECONDS
                    )
                    problems = comparison.compare_with_evaluator(
                        read_probe(family), arrays, results, target.is_gpu
                    ).mismatches
                except OutOfMemoryError:
                    raise
                except Error as error:
                    problems = [f"{type(error).__name__}: {error}"]
                yield family, next(iter(problems), None)
        finally:
            profiler.stop_process()


def main() -> None:
    device_name, target_name, *skipped = sys.argv[1:]
    try:
        problems = {family: text for family, text in check_families(device_name, Target(target_name), skipped) if text}
    except (OutOfMemoryError, UnavailableError) as error:
        sys.exit(str(error))
    print(json.dumps(problems))


if __name__ == "__main__":
    main()
