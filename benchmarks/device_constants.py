"""Measures the constants of the performance model on cuda:0, under the names of DeviceDescription's fields.

python -m benchmarks.device_constants --output FIELDS.jsonl
"""

import argparse
import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import suites
from benchmarks.programs import SIZES, Input
from thunkd_server.compiler.backends.selector import PreferringSelector
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import CublasLtConfig, GemmTilingConfig, WhileConfig, WhileForm
from thunkd_server.hlo.loader import load_module
from thunkd_server.runtime.devices import open_device
from thunkd_server.runtime.transfers import upload_arguments

SAMPLE_COUNT = 7
CHAIN_LENGTH = 128


def time_function(device, instruments, function, inputs, is_preferred=lambda config: True):
    module = load_module(suites.lower_to_hlo(suites.trace_program(function, inputs)))
    executable = compile_module(
        module, device.target, selector=PreferringSelector(lambda candidate: is_preferred(candidate.config))
    )
    program, generator = device.load(executable), np.random.default_rng(0)

    def launch():
        for result in program.launch(arguments):
            device.free(result)

    with upload_arguments(device, executable, [spec.draw(generator) for spec in inputs]) as arguments:
        seconds = min(instruments.time_launch(launch) for _ in range(SAMPLE_COUNT))
    program.unload()
    return seconds


def apply_chain(x):
    y = x
    for _ in range(CHAIN_LENGTH):
        y = y * x + 0.5
    return y


def rotate(x):
    return jnp.roll(x, 64) + 1


def measure_constants(device, is_tiny):
    """Yields (field name, measured value) pairs."""
    instruments, multiprocessors = device.create_instruments(), device.target.gpu.sm_count
    element_count, matrix_size, trip_count = (4096, 128, 4) if is_tiny else (2**26, 4096, 100)

    def time_once(*arguments):
        return time_function(device, instruments, *arguments)

    def time_iteration(make_loop, inputs, config):
        """The difference of two trip counts cancels the launch overhead."""
        short_seconds, long_seconds = (
            time_once(make_loop(count), inputs, lambda other: other == config) for count in (trip_count, 2 * trip_count)
        )
        return (long_seconds - short_seconds) / trip_count

    def make_counted_loop(step):
        return lambda count: lambda x: lax.fori_loop(0, count, lambda _, state: step(state), x)

    def make_while_loop(count):
        return lambda x: lax.while_loop(lambda state: state[0] < count, rotate, x * 0)

    def make_pointer_chase(count):
        return lambda table: lax.fori_loop(0, count, lambda _, index: table[index], jnp.int32(0))

    yield "bytes_per_second", 8 * element_count / time_once(jnp.negative, [Input((element_count,))])
    for name, dtype in (("alu_operations_per_second", np.float32), ("f64_operations_per_second", np.float64)):
        with jax.enable_x64():
            seconds = time_once(apply_chain, [Input((element_count // 2,), dtype, 0.1)])
        yield name, CHAIN_LENGTH * element_count / 2 / seconds
    matrices = [
        Input((2 * matrix_size, matrix_size), jnp.bfloat16),
        Input((matrix_size, 2 * matrix_size), jnp.bfloat16),
    ]
    library_seconds = time_once(jnp.matmul, matrices, lambda config: isinstance(config, CublasLtConfig))
    yield "tensor_macs_per_second", 4 * matrix_size**3 / library_seconds
    emitter_seconds = time_once(jnp.matmul, matrices, lambda config: isinstance(config, GemmTilingConfig))
    yield "mma_sync_efficiency", library_seconds / emitter_seconds

    graph, single_kernel = WhileConfig(WhileForm.GRAPH), WhileConfig(WhileForm.SINGLE_KERNEL)
    one_wave = [Input((1024 if is_tiny else 1024 * multiprocessors,))]
    memory_latency = time_iteration(
        make_pointer_chase, [Input((element_count // 16,), np.int32, element_count // 16)], single_kernel
    )
    yield "memory_latency_seconds", memory_latency
    yield (
        "operation_latency_seconds",
        time_iteration(make_counted_loop(apply_chain), [Input((32,), scale=0.1)], single_kernel) / CHAIN_LENGTH,
    )
    node_seconds = time_iteration(make_counted_loop(rotate), one_wave, graph)
    yield "launch_seconds", node_seconds - memory_latency
    yield "while_iteration_seconds", time_iteration(make_while_loop, one_wave, graph) - 2 * node_seconds
    cooperative_seconds = time_iteration(make_counted_loop(rotate), one_wave, WhileConfig(WhileForm.COOPERATIVE, 1))
    yield "grid_barrier_seconds", cooperative_seconds - memory_latency
    l2_element_count = element_count // 32
    l2_seconds = time_iteration(make_counted_loop(rotate), [Input((l2_element_count,))], graph)
    yield "l2_bytes_per_second", 8 * l2_element_count / (l2_seconds - node_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--size", default="gpu", choices=SIZES)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    device = open_device("cuda:0")
    assumed = dataclasses.asdict(device.target.gpu)
    with options.output.open("a") as output:
        for name, value in measure_constants(device, options.size == "tiny"):
            print(json.dumps({name: value}), file=output, flush=True)
            print(f"{name}: {value:.3g} on {device.description}; the model assumes {assumed[name]:.3g}")


if __name__ == "__main__":
    main()
