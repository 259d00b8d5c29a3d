import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import suites
from tests.support.run import parse_hlo
from tests.support.tracing import trace_hlo
from thunkd_server.cache.compile_task import CompileTask
from thunkd_server.compiler.performance.model import InstructionClass, Workload, count_resident_blocks, estimate_time
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.tools.compilation_trace import CompilationTrace
from thunkd_server.tools.roofline import compute_roofline

H100 = Target("sm_90").gpu


def compute_roofline_rows(hlo):
    return compute_roofline(CompilationTrace(parse_hlo(hlo), CompileTask(Target("sm_90"), CompileOptions())))


@pytest.mark.parametrize(
    ("workload", "limiter"),
    [
        (Workload(1e9), "memory"),
        (Workload(1e9, blocks=16), "occupancy"),
        (Workload(1e6, l2_bytes=1e9), "L2 cache"),
        (Workload(1e6, {InstructionClass.TENSOR: 1e12}), "tensor core"),
        (Workload(1e6, {InstructionClass.ALU: 1e10, InstructionClass.SPECIAL: 1e10}), "special function"),
        (Workload(1e3, dependent_loads=1000), "latency"),
        (Workload(1e3, barrier_count=100), "barriers"),
        (Workload(1e3), "launch"),
    ],
)
def test_the_limiter_is_the_largest_term(workload, limiter):
    estimate = estimate_time(workload, H100)
    assert estimate.limiter == limiter
    assert estimate.seconds > estimate.floor_seconds > 0


def test_one_block_past_a_full_wave_costs_a_whole_wave():
    def estimate_blocks(count):
        return estimate_time(Workload(0, {InstructionClass.ALU: 1e9 * count}, blocks=count), H100).seconds

    assert estimate_blocks(H100.sm_count + 1) == pytest.approx(2 * estimate_blocks(H100.sm_count), rel=0.01)


@pytest.mark.parametrize(("changes", "expected"), [({}, 8), ({"registers": 128}, 2), ({"shared_bytes": 70_000}, 3)])
def test_occupancy_follows_the_scarcest_resource(changes, expected):
    assert count_resident_blocks(dataclasses.replace(Workload(), **changes), H100) == expected


def test_lower_bounds_follow_from_bytes_and_operations():
    matrix = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    (addition,), (gemm,) = (
        compute_roofline_rows(trace_hlo(function, matrix, matrix)) for function in (jnp.add, jnp.matmul)
    )
    assert (addition.limiter, addition.floor_seconds) == ("memory", 6 * 8192**2 / H100.bytes_per_second)
    assert (gemm.limiter, gemm.floor_seconds) == ("tensor core", 8192**3 / H100.tensor_macs_per_second)


def test_a_gather_is_charged_for_the_rows_that_it_reads():
    table, ids = jax.ShapeDtypeStruct((2**20, 256), np.float32), jax.ShapeDtypeStruct((1024,), np.int32)
    (row,) = compute_roofline_rows(trace_hlo(lambda table, ids: table[ids], table, ids))
    assert row.floor_seconds == pytest.approx(2 * 1024 * 256 * 4 / H100.bytes_per_second, rel=0.01)


@pytest.mark.parametrize("name", ["lstm_scan", "advantage_scan", "nucleus_filter", "conv_3x3", "solve_large"])
def test_every_kind_of_thunk_has_an_estimate_above_its_lower_bound(name):
    rows = compute_roofline_rows(suites.lower_to_hlo(suites.trace_program(*suites.build_program(name, "gpu"))))
    assert rows
    assert all(row.estimated_seconds > row.floor_seconds >= 0 and row.measured_seconds is None for row in rows)
