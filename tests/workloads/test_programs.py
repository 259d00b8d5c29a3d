"""The 22 benchmark programs: correct on both targets, and compiled as intended for an H100."""

import copy
import functools

import jax
import numpy as np
import pytest

from benchmarks import programs
from tests.codegen import variants as emitter_variants
from tests.gemm import variants as product_variants
from tests.support.run import compile_hlo, get_device, get_thunks, parse_hlo, run_executable, upload_array
from tests.support.tracing import trace_hlo
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target

LOOP_PROGRAMS = [name for name, (group, _) in programs.PROGRAMS.items() if group == "loop"]


def build_with_arrays(name, select_size):
    function, inputs = programs.PROGRAMS[name][1](select_size)
    rng = np.random.default_rng(0)
    arrays = jax.tree.map(lambda spec: spec.draw(rng), inputs)
    return function, arrays


def select_tiny_size(small, *_):
    return small


@functools.cache
def compile_for_h100(name):
    function, inputs = programs.build(name, "gpu")
    return compile_module(
        parse_hlo(trace_hlo(function, *jax.tree.map(lambda spec: spec.abstract(), inputs))), Target("sm_90")
    )


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_results_match_jax(name, device):
    function, arrays = build_with_arrays(name, select_tiny_size)
    (results,) = run_executable(compile_hlo(trace_hlo(function, *arrays), device), jax.tree.leaves(arrays), device)
    for actual, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        tolerance = 0 if expected.dtype.kind in "biu" else 5e-2 if expected.dtype.itemsize < 4 else 1e-4
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_h100_kernels_are_cubins_without_spills(name):
    for code in compile_for_h100(name).code:
        assert code.binary.startswith(b"\x7fELF") and code.registers > 0
        assert code.spilled_bytes == 0


def test_every_variant_selected_for_an_h100_is_run_on_the_simulator():
    kernels = (kernel for name in programs.PROGRAMS for kernel in get_thunks(compile_for_h100(name), "kernel"))
    assert {kernel.label.split(":")[0] for kernel in kernels} <= {*emitter_variants.CASES, *product_variants.CASES}


def run_with_counters(simulator, function, arrays):
    """The executable, and the simulator's counters for a run after the first."""
    executable, gpu = compile_hlo(trace_hlo(function, *arrays), "sim"), get_device("sim")
    program, arguments = gpu.load(executable), [upload_array(gpu, array) for array in jax.tree.leaves(arrays)]
    for _ in range(2):
        simulator.reset_counters()
        results = program.launch(arguments)
        waits = simulator.counters.host_waits
        gpu.synchronize()
        for memory in results:
            gpu.free(memory)
    counters = copy.deepcopy(simulator.counters)
    for memory in arguments:
        gpu.free(memory)
    program.unload()
    assert waits == 0
    return executable, counters


@pytest.mark.parametrize(("name", "size"), [("softmax", (24, 8191)), ("bias_gelu", (300, 1024)), ("symmetrise", 456)])
def test_memory_bound_programs_are_one_coalesced_kernel(name, size, simulator):
    assert compute_stats(compile_for_h100(name)).launches == 1
    function, arrays = build_with_arrays(name, lambda small, *others: others[-1] if isinstance(small, type) else size)
    with simulator.configured(count_sectors=True):
        executable, counters = run_with_counters(simulator, function, arrays)
    min_sectors = sum(
        -(-executable.allocations[entry_buffer.allocation].size // 32)
        for entry_buffer in executable.arguments + executable.results
    )
    assert counters.kernels == 1
    assert counters.sectors <= 1.1 * min_sectors


@pytest.mark.parametrize("name", LOOP_PROGRAMS)
def test_a_loop_program_is_one_launch_with_no_wait(name, simulator):
    executable, counters = run_with_counters(simulator, *build_with_arrays(name, select_tiny_size))
    assert counters.graph_launches + counters.direct_launches == 1
    assert counters.launches == compute_stats(executable).launches


@pytest.mark.parametrize("name", ["pendulum_rk4", "advantage_scan", "langevin_chain", "lstm_scan", "heat_stencil"])
def test_launches_do_not_grow_with_the_trip_count(name, simulator):
    counts = [
        run_with_counters(
            simulator, *build_with_arrays(name, lambda small, *_, trip_count=trip_count: (trip_count, *small[1:]))
        )[1].launches
        for trip_count in (40, 90)
    ]
    assert counts[0] == counts[1]
