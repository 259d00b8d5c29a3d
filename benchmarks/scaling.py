"""How compile time and memory grow: each kind of module at a tenth of its size and at full size.

Each compile for sm_90 runs in a fresh process. Linear growth gives a ratio near 10, or less where kernels repeat.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ScalingCase = tuple[Callable[[int], bytes], int]


def make_deep_gpt(layer_count: int) -> bytes:
    import compare
    import programs

    def pick(tiny: object, cpu: object, gpu: object) -> object:
        return (layer_count, *gpu[1:]) if isinstance(gpu, tuple) else gpu

    return compare.to_hlo(*programs.gpt_train(pick))


def make_elementwise_chain(length: int) -> bytes:
    rng = np.random.default_rng(0)  # random opcodes prevent kernel deduplication
    lines = ["y = f32[65536] parameter(1)", "v0 = f32[65536] parameter(0)"]
    for step, opcode in enumerate(rng.choice(["add", "multiply", "subtract", "maximum"], length)):
        lines.append(f"v{step + 1} = f32[65536] {opcode}(v{step}, y)")
    return ("ENTRY e {\n" + "\n".join(lines) + "\n}").encode()


def make_wide_concatenate(count: int) -> bytes:
    sizes = np.random.default_rng(0).integers(1, 200, count)
    lines = [f"p{index} = f32[{size}] parameter({index})" for index, size in enumerate(sizes)]
    names = ", ".join(f"p{index}" for index in range(count))
    return (
        "ENTRY e {\n" + "\n".join(lines) + f"\nc = f32[{sizes.sum()}] concatenate({names}), dimensions={{0}}\n}}"
    ).encode()


def make_large_constants(mebibytes: int) -> bytes:
    import jax

    from thunkd import stablehlo

    rng = np.random.default_rng(0)
    tables = [rng.random(mebibytes << 15, np.float32) for _ in range(8)]
    return stablehlo.to_hlo(jax.jit(lambda x: [x * table for table in tables]).lower(tables[0]))


MODULES: dict[str, ScalingCase] = {
    "gpt_train, layers": (make_deep_gpt, 120),
    "elementwise chain, operations": (make_elementwise_chain, 10_000),
    "concatenate, operands": (make_wide_concatenate, 2000),
    "constants, MiB": (make_large_constants, 1024),
}


def write_module(make_module: Callable[[int], bytes], size: int, path: Path) -> None:
    path.write_bytes(make_module(size))


def measure_compile(path: Path) -> tuple[float, float]:
    """Compiles the module at `path`. Returns the seconds taken and the growth of peak RSS in MiB."""
    from thunkd_server.compiler.compile import compile_module
    from thunkd_server.executable.target import Target
    from thunkd_server.hlo.loader import load_module

    compile_module(load_module(make_elementwise_chain(2)), Target("sm_90"))
    start, initial_rss_kib = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    compile_module(load_module(path.read_bytes()), Target("sm_90"))
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss_kib) / 1024


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        path = Path(directory) / "module"
        for name, (make_module, size) in MODULES.items():
            measurements = []
            for module_size in (size // 10, size):
                pool.submit(write_module, make_module, module_size, path).result()
                measurements.append(pool.submit(measure_compile, path).result())
            (small_s, small_mib), (large_s, large_mib) = measurements
            print(
                f"{name:32} {size // 10} -> {size}: {small_s:.2f} -> {large_s:.2f} s (x{large_s / small_s:.1f}), "
                f"{small_mib:.0f} -> {large_mib:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
