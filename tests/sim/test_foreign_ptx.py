"""The PTX interpreter on PTX from nvcc and Triton, and on NVIDIA's libdevice."""

import re

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from cuda.pathfinder import find_bitcode_lib
from numpy.testing import assert_allclose, assert_array_equal

from tests.sim.harness import (
    FIXTURE_DIRECTORY,
    Buffer,
    CudaError,
    load_fixture_kernel,
    load_kernel,
    run_kernel,
    upload_array,
)


def load_nvcc_kernel(name):
    return load_fixture_kernel("kernels.ptx", name)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def upload_zeros(count):
    return upload_array(np.zeros(count, np.int32))


def test_vector_accesses_in_a_strided_loop(random):
    x, y = random.integers(-99, 99, (2, 4 * 1001)).astype(np.float32)
    result = upload_array(y)
    run_kernel(load_nvcc_kernel("saxpy"), 3, 100, np.float32(3), upload_array(x), result, 1001)
    assert_array_equal(result.get(), 3 * x + y)


def test_tiled_transpose_with_ragged_edges(random):
    matrix, result = random.integers(-999, 999, (37, 50), np.int16), Buffer((50, 37), np.int16)
    run_kernel(load_nvcc_kernel("transpose"), (4, 3), (16, 16), upload_array(matrix), result, 37, 50)
    assert_array_equal(result.get(), matrix.T)


def test_last_block_finishes_a_sum(random):
    values, total = random.integers(-99, 99, 20_001, np.int32), Buffer(1, np.int32)
    run_kernel(
        load_nvcc_kernel("sum"),
        79,
        256,
        upload_array(values),
        len(values),
        Buffer(79, np.int32),
        upload_zeros(1),
        total,
        shared=32,
    )
    assert total.get() == values.sum()


def run_chained_scan(values, by_ticket):
    result, totals = Buffer(32 * 21, np.int32), Buffer(21, np.int32)
    run_kernel(
        load_nvcc_kernel("chained_scan"),
        21,
        32,
        upload_array(values),
        result,
        totals,
        upload_zeros(21),
        upload_zeros(1),
        np.bool_(by_ticket),
    )
    return result.get()


def test_blocks_wait_for_blocks_that_have_begun(random):
    values = random.integers(-99, 99, 32 * 21, np.int32)
    assert_array_equal(run_chained_scan(values, by_ticket=True), values.cumsum())


def test_blocks_do_not_begin_in_order(random):
    with pytest.raises(CudaError, match="deadlock"):
        run_chained_scan(random.integers(-99, 99, 32 * 21, np.int32), by_ticket=False)


def run_ring(fenced, cooperative, arrived=0):
    state = upload_array(np.arange(5 * 48, dtype=np.int32))
    run_kernel(
        load_nvcc_kernel("ring"),
        5,
        48,
        state,
        upload_zeros(5 * 48),
        upload_array(np.int32(arrived)),
        10,
        np.bool_(fenced),
        cooperative=cooperative,
    )
    return state.get()


def test_grid_barrier():
    expected = np.arange(5 * 48)
    for _ in range(10):
        expected = expected + np.roll(expected, -1)
    assert_array_equal(run_ring(fenced=True, cooperative=True), expected)


def test_grid_barrier_without_fences_is_a_race():
    with pytest.raises(CudaError, match="race in global memory"):
        run_ring(fenced=False, cooperative=True)


def test_grid_barrier_that_releases_blocks_early_is_a_race():
    with pytest.raises(CudaError, match="race in global memory"):
        run_ring(fenced=True, cooperative=True, arrived=1)


def test_grid_barrier_needs_a_cooperative_launch():
    with pytest.raises(CudaError, match="deadlock"):
        run_ring(fenced=True, cooperative=False)


def test_spin_lock_within_a_warp():
    count = upload_zeros(1)
    run_kernel(load_nvcc_kernel("locked_count"), 3, 40, upload_zeros(1), count)
    assert count.get() == 120


def test_divergence_calls_and_generic_addresses():
    def count_collatz_steps(n):
        steps = 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    result, longest = Buffer(140, np.int32), upload_zeros(3)
    run_kernel(load_nvcc_kernel("diverge"), 2, 70, result, longest)
    steps = np.array([count_collatz_steps(n + 1) for n in range(140)])
    primes = np.array([2, 3, 5, 7, 11, 13, 17, 19])
    assert_array_equal(result.get(), primes[(np.arange(140) - steps) % 8] * steps)
    assert_array_equal(longest.get(), [steps[::2].max(), steps[1:70:2].max(), steps[71::2].max()])


def test_warp_functions(random):
    values, result = random.integers(-99, 99, (4, 32), np.int32), Buffer((4, 32, 9), np.int32)
    run_kernel(load_nvcc_kernel("warp_functions"), 2, 64, upload_array(values), result)
    lanes = np.arange(32)
    for warp, (v, actual) in enumerate(zip(values, result.get(), strict=True)):
        expected = [
            ((v & 1) << lanes).sum(),
            ((v & 3 == v[:, None] & 3) << lanes).sum(axis=1),
            v.sum(),
            v.min(),
            v[lanes ^ 5],
            v[lanes // 4 * 4 + 2],
            (v > 90).any() + 2 * (v > -98).all(),
            (values.reshape(2, 64)[warp // 2] > 0).sum(),
            np.where(lanes < 16, v[:16].max(), v[np.minimum(lanes + 1, 31)]),
        ]
        assert_array_equal(actual.T, np.array(np.broadcast_arrays(*expected)).astype(np.int32))


def to_signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def compute_integer_results(x, y):
    a, b, ux, uy = to_signed(x, 32), to_signed(y, 32), x % 2**64, y % 2**64
    ua, ub = a % 2**32, b % 2**32
    pair = (ub << 32 | ua).to_bytes(8, "little")
    return [
        x * y >> 64,
        ux * uy >> 64,
        a * b >> 32,
        abs(x) // abs(y | 1) * (1 if (x < 0) == (y < 0) else -1),
        abs(a) % abs(b | 1) * (-1 if a < 0 else 1),
        64 - ux.bit_length() + 100 * ua.bit_count(),
        int(f"{ua:032b}"[::-1], 2),
        int.from_bytes(bytes(pair[i] for i in (2, 4, 1, 7)), "little"),
        ((ub << 32 | ua) << (b & 31) >> 32) % 2**32,
        (x >> (b & 63)) ^ (ua >> (b & 31)),
        to_signed(a, 8) * (b % 2**16),
        (ux << 64 | uy) + ux >> 64,
        7 + sum(to_signed(pair[i], 8) * to_signed(pair[4 + i], 8) for i in range(4)),
        (ua & -ua).bit_length(),
        to_signed(a << 7, 32) >> 20,
        min(x, y) ^ max(ua, ub),
    ]


def test_integer_functions(random):
    xs, ys = random.integers(-(2**63), 2**63, (2, 256)) >> random.integers(0, 64, (2, 256))
    result = Buffer((256, 16), np.int64)
    run_kernel(load_nvcc_kernel("integers"), 2, 128, upload_array(xs), upload_array(ys), result)
    expected = [
        [to_signed(value, 64) for value in compute_integer_results(int(x), int(y))] for x, y in zip(xs, ys, strict=True)
    ]
    assert_array_equal(result.get(), expected)


def test_narrow_floats(random):
    x = (random.normal(size=(64, 2)) * 30).astype(np.float32)
    x[0] = 2.5, -0.5
    results = [Buffer(x.shape, dtype) for dtype in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int32)]
    run_kernel(load_nvcc_kernel("narrow_floats"), 1, 64, upload_array(x), *results)
    f16_values, bf16_values, f8_values, integers = (result.get() for result in results)
    h, g = x.astype(np.float16).astype(np.float64), x.astype(ml_dtypes.bfloat16)
    assert_array_equal(f16_values, (h * h[:, ::-1] + h).astype(np.float16))
    assert bf16_values.tobytes() == (g * -g).tobytes()
    assert f8_values.tobytes() == x.astype(ml_dtypes.float8_e4m3fn).tobytes()
    assert_array_equal(integers.T, [np.rint(x[:, 0]), np.floor(x[:, 1])])


def test_atomics_are_serialized(random):
    keys = random.integers(0, 5, 300, np.int32)
    sums, tickets, counts = upload_array(np.zeros(5, np.float32)), Buffer(300, np.int32), upload_zeros(5)
    run_kernel(load_nvcc_kernel("histogram"), 3, 100, upload_array(keys), sums, tickets, counts)
    assert_array_equal(counts.get(), np.bincount(keys))
    assert_array_equal(sums.get(), np.bincount(keys) / 2)
    for key in range(5):
        assert sorted(tickets.get()[keys == key]) == list(range(np.sum(keys == key)))


def test_asynchronous_copies_complete_only_at_their_wait():
    values, result = np.arange(512, dtype=np.int32).reshape(128, 4), Buffer((128, 4), np.int32)
    run_kernel(load_nvcc_kernel("staged_reverse"), 1, 64, upload_array(values), result, 0)
    assert_array_equal(result.get(), values[::-1])
    run_kernel(load_nvcc_kernel("staged_reverse"), 1, 64, upload_array(values), result, 1)
    with pytest.raises(CudaError, match="unwritten memory reaches the host"):
        result.get()


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16), ("fp32", np.float32)])
def test_tensor_core_matmul_from_triton(random, name, dtype):
    ptx = (FIXTURE_DIRECTORY / f"matmul_{name}.ptx").read_text()
    shared = int(re.match(r"// Dynamic shared memory: (\d+)", ptx)[1])
    (m, n, k), unused = (45, 48, 112), np.uint64(0)
    a, b = (random.normal(size=shape).astype(dtype) for shape in ((m, k), (k, n)))
    result = Buffer((m, n), np.float32)
    run_kernel(
        load_kernel(ptx, "matmul"),
        (2, 2),
        64,
        upload_array(a),
        upload_array(b),
        result,
        m,
        n,
        k,
        unused,
        unused,
        shared=shared,
    )
    if name == "fp32":
        a, b = ((x.view(np.int32) & ~0x1FFF).view(np.float32) for x in (a, b))
    assert_allclose(result.get(), a.astype(np.float64) @ b.astype(np.float64), atol=1e-5)


NUMPY_FUNCTION_NAMES = "exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh cbrt sqrt floor ceil trunc rint"
UNARY = {
    **{name: getattr(np, name) for name in f"{NUMPY_FUNCTION_NAMES} asin acos atan asinh acosh atanh".split()},
    **{name: getattr(scipy.special, name) for name in ("erf", "erfc", "erfinv")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = {"pow": np.power, "atan2": np.arctan2, "fmod": np.fmod, "hypot": np.hypot, "nextafter": None}


def compile_libdevice_ptx(type_name, suffix):
    """One kernel that stores every function of (x, y) in a row."""
    calls = [(name, 1) for name in UNARY] + [(name, 2) for name in BINARY]
    declarations, body = "", ""
    for column, (name, arity) in enumerate(calls):
        declarations += f"declare {type_name} @__nv_{name}{suffix}({', '.join([type_name] * arity)})\n"
        arguments = ", ".join(f"{type_name} %{operand}" for operand in "xy"[:arity])
        body += f"""
            %v{column} = call {type_name} @__nv_{name}{suffix}({arguments})
            %p{column} = getelementptr [{len(calls)} x {type_name}], ptr %out, i32 %i, i32 {column}
            store {type_name} %v{column}, ptr %p{column}"""
    module = llvm.parse_assembly(f"""
        target triple = "nvptx64-nvidia-cuda"
        {declarations}
        define ptx_kernel void @all(ptr %in, ptr %out) {{
            %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
            %px = getelementptr [2 x {type_name}], ptr %in, i32 %i, i32 0
            %py = getelementptr [2 x {type_name}], ptr %in, i32 %i, i32 1
            %x = load {type_name}, ptr %px
            %y = load {type_name}, ptr %py
            {body}
            ret void
        }}""")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(module.triple).create_target_machine(cpu="sm_90", features="+ptx88")
    with open(find_bitcode_lib("device"), "rb") as bitcode:
        library = llvm.parse_bitcode(bitcode.read())
    library.triple = module.triple
    library.data_layout = module.data_layout = str(machine.target_data)
    module.link_in(library)
    for function in module.functions:
        if function.name != "all" and not function.is_declaration:
            function.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(("dtype", "type_name", "suffix"), [(np.float32, "float", "f"), (np.float64, "double", "")])
def test_libdevice_is_as_accurate_as_nvidia_says(random, dtype, type_name, suffix):
    limits = np.finfo(dtype)
    edge_values = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e22, 88.5]
    edge_values += [limits.max / 4, limits.tiny, limits.smallest_subnormal]
    inputs = (random.normal(size=(512, 2)) * 10.0 ** random.integers(-4, 5, (512, 2))).astype(dtype)
    inputs[: len(edge_values) ** 2] = [(x, y) for x in edge_values for y in edge_values]
    result = Buffer((512, len(UNARY) + len(BINARY)), dtype)
    run_kernel(load_kernel(compile_libdevice_ptx(type_name, suffix), "all"), 1, 512, upload_array(inputs), result)
    x, y = inputs.T.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = [function(x) for function in UNARY.values()]
        expected += [function(x, y) if function else np.nextafter(*inputs.T) for function in BINARY.values()]
        for name, actual, reference in zip([*UNARY, *BINARY], result.get().T, expected, strict=True):
            # SciPy's erfc loses accuracy in the tail, and flushes its subnormals.
            ulps, atol = (300, limits.tiny) if name == "erfc" else (4, 4 * limits.smallest_subnormal)
            assert_allclose(actual, reference.astype(dtype), rtol=ulps * limits.eps, atol=atol, err_msg=name)
