"""Registered FFI handlers and PTX kernels, called by JAX programs through a real server."""

import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.service.servers import SERVE_COMMAND, Server, wait_until
from tests.support.tracing import make_integer_valued_array, trace_hlo
from thunkd.errors import ExecutionError, InvalidModuleError, UnsupportedError

HOST, GPU = "host:0", "cuda:0"
on_both_devices = pytest.mark.parametrize("where", [HOST, GPU])

TABLE = make_integer_valued_array(6, 8)
ROW_BYTES = TABLE[0].nbytes


def rotate(x, shift=3, target="rotate"):
    return jax.ffi.ffi_call(target, x)(x, shift=shift)


def center_rows(x):
    return jax.ffi.ffi_call("center_rows", x)(x)


def get_address_offset(view, base):
    """Returns the byte offset of `view` from `base`, from the addresses that a handler receives."""
    addresses = jax.ffi.ffi_call("addresses", jax.ShapeDtypeStruct((2,), np.uint32))(view, base)
    return addresses[0] - addresses[1]


@pytest.fixture
def run(operator_client):
    def run(function, *arrays, on):
        return operator_client.compile(trace_hlo(function, *arrays), device=on)(*arrays)

    return run


@pytest.fixture
def counted(operator_server, operator_client):
    """Gives the results of a warm run on the GPU, and what the simulator counted in it."""

    def counted(function, *arrays):
        executable = operator_client.compile(trace_hlo(function, *arrays), device=GPU)
        executable(*arrays)
        operator_server.simulator.reset_counters()
        results = executable(*arrays)
        wait_until(lambda: operator_server.simulator.counters().launches)
        return results, operator_server.simulator.counters()

    return counted


@on_both_devices
def test_the_example_handler(run, where):
    (result,) = run(lambda x: rotate(x * 2) + 1, TABLE[0], on=where)
    np.testing.assert_array_equal(result, np.roll(TABLE[0] * 2, 3) + 1)


def test_the_example_kernel(run):
    x = make_integer_valued_array(3, 150)
    wide, empty = run(lambda x: (center_rows(x), center_rows(x[:0])), x, on=GPU)
    np.testing.assert_allclose(wide, x - x.mean(axis=1, keepdims=True), atol=1e-6)
    assert empty.shape == (0, 150)


@on_both_devices
def test_a_slice_at_a_constant_offset_is_read_in_place(run, where):
    rotated, offset = run(lambda table: (rotate(table[2]), get_address_offset(table[2], table)), TABLE, on=where)
    np.testing.assert_array_equal(rotated, np.roll(TABLE[2], 3))
    assert offset == 2 * ROW_BYTES


@on_both_devices
def test_slices_that_follow_a_counter_are_read_and_written_in_place(operator_client, where):
    def program(table):
        def step(i, state):
            row = jax.lax.dynamic_index_in_dim(table, i * i % 5, keepdims=False)
            return state[0].at[i].set(get_address_offset(row, table)), jax.lax.dynamic_update_index_in_dim(
                state[1], rotate(row), i, 0
            )

        return jax.lax.fori_loop(0, 6, step, (jnp.zeros(6, np.uint32), jnp.zeros_like(table)))

    executable = operator_client.compile(trace_hlo(program, TABLE), device=where)
    rows = np.arange(6) ** 2 % 5
    launch_results = [executable.launch(TABLE) for _ in range(2)]  # the second run has other addresses
    for offsets, rotated in launch_results:
        np.testing.assert_array_equal(offsets.numpy(), rows * ROW_BYTES)
        np.testing.assert_array_equal(rotated.numpy(), np.roll(TABLE[rows], 3, axis=1))
    assert executable.stats.temp_bytes < 8 * 256
    assert executable.stats.thunks["dynamic_slice"] == 2


@on_both_devices
@pytest.mark.parametrize(("index", "row"), [(4, 4), (99, 5)])
def test_a_slice_at_an_offset_from_the_device_is_clamped(run, where, index, row):
    def program(table, index):
        rotated = rotate(jax.lax.dynamic_index_in_dim(table, index, keepdims=False))
        return jax.lax.dynamic_update_index_in_dim(-table, rotated, index, 0)

    expected = -TABLE
    expected[row] = np.roll(TABLE[row], 3)
    np.testing.assert_array_equal(run(program, TABLE, np.int32(index), on=where)[0], expected)


def test_a_loop_of_handlers_and_kernels_on_slices_is_one_graph(counted):
    def program(table, index):
        def step(carry, block):
            picked = jax.lax.dynamic_index_in_dim(table, index, keepdims=False)
            return rotate(carry + picked), center_rows(block)

        return jax.lax.scan(step, table[0], table.reshape(3, 2, 8))

    (carry, centered), counters = counted(program, TABLE, np.int32(1))
    expected = TABLE[0]
    for _ in range(3):
        expected = np.roll(expected + TABLE[1], 3)
    np.testing.assert_array_equal(carry, expected)
    np.testing.assert_array_equal(centered.reshape(6, 8), TABLE - TABLE.mean(axis=1, keepdims=True))
    assert (counters.graph_launches, counters.direct_launches) == (1, 0)


def test_a_handler_not_declared_command_buffer_compatible_runs_on_the_stream(counted):
    def program(x):
        return jax.lax.while_loop(lambda x: x[0] < 2, lambda x: rotate(x, 7, "rotate_unfit"), x)

    (result,), counters = counted(program, np.arange(8, dtype="f4"))
    np.testing.assert_array_equal(result, np.roll(np.arange(8), -2))
    assert counters.direct_launches >= 8
    assert not counters.calls["cuStreamBeginCapture"]


@on_both_devices
def test_each_kind_of_attribute_arrives_and_an_error_comes_back(run, where):
    def program(x):
        return jax.ffi.ffi_call("describe", x)(
            f=np.float32(1.5),
            small=np.int8(-3),
            flag=True,
            text='say "é"',
            list=np.array([[4, -5], [6, 7]], np.int32),
            same=np.full(2, 0.25),
            many=np.arange(200, dtype=np.uint8),
            inner={"big": np.uint64(2**62), "infinite": np.float32("-inf")},
        )

    with pytest.raises(ExecutionError) as failure:
        run(program, TABLE, on=where)
    assert f'describe failed: 1.5 -3 1 say "é" 4 -5 6 7 0.25 0.25 200 199 {2**62} -inf' in str(failure.value)


@on_both_devices
def test_a_handler_rejects_bad_arguments_and_the_server_stays_usable(run, where):
    with pytest.raises(ExecutionError, match="a shift within them"):
        run(lambda x: rotate(x + 1, 9), TABLE[0], on=where)
    with pytest.raises(ExecutionError, match="Wrong buffer rank"):
        run(rotate, TABLE, on=where)
    np.testing.assert_array_equal(run(rotate, TABLE[1], on=where)[0], np.roll(TABLE[1], 3))


def test_layouts_empty_arrays_and_unwritten_results(run):
    def program(table):
        results = [table.reshape(-1), table[:0], table.T, table]
        layouts = {"input_layouts": [(1, 0), None, None], "output_layouts": [None, None, (1, 0), None]}
        return jax.ffi.ffi_call("copy_bytes", results, **layouts)(table, table[:0], table)

    flat, empty, transposed, unwritten = run(program, TABLE, on=HOST)
    np.testing.assert_array_equal(flat, TABLE.T.ravel())
    np.testing.assert_array_equal(transposed, TABLE.T)
    assert empty.shape == (0, 8)
    assert not unwritten.any()


@on_both_devices
def test_an_aliased_result_starts_as_its_operand_which_survives(run, where):
    def program(x):
        return jax.ffi.ffi_call("addresses", x, input_output_aliases={0: 0})(x)[1:], x + 1

    x = np.arange(5, dtype=np.uint32)
    np.testing.assert_array_equal(np.concatenate(run(program, x, on=where)), [1, 2, 3, 4, 1, 2, 3, 4, 5])


def test_tuples_are_flattened(operator_client):
    hlo = """HloModule m
    ENTRY e {
      a = f32[6,8] parameter(0)
      row = f32[1,8] slice(a), slice={[2:3], [0:8]}
      inner = (f32[1,8]) tuple(row)
      pair = (f32[6,8], (f32[1,8])) tuple(a, inner)
      ROOT r = ((f32[48]), f32[8]) custom-call(pair), custom_call_target="copy_bytes", api_version=API_VERSION_TYPED_FFI
    }"""
    flattened, row = operator_client.compile(hlo, device=HOST)(TABLE)
    np.testing.assert_array_equal(flattened, TABLE.ravel())
    np.testing.assert_array_equal(row, TABLE[2])


@pytest.mark.parametrize(
    ("function", "where", "error", "reason"),
    [
        (lambda x: rotate(x, target="nothing"), GPU, UnsupportedError, "'nothing' is not supported.*--custom-calls"),
        (lambda x: jax.ffi.ffi_call("rotate", x, has_side_effect=True)(x), GPU, UnsupportedError, "side effects"),
        (center_rows, HOST, UnsupportedError, "center_rows: this server has it only for GPUs"),
        (lambda x: center_rows(x[0]), GPU, InvalidModuleError, r"takes \(f32\[rows,columns\]\).* not \(f32\[8\]\)"),
        (lambda x: jax.ffi.ffi_call("center_rows", x)(x[:2]), GPU, InvalidModuleError, "the kernel takes"),
        (
            lambda x: [jax.ffi.ffi_call("rotate", x, has_side_effect=True)(x), x][1],
            HOST,
            UnsupportedError,
            "side effects",
        ),
    ],
)
def test_invalid_calls_are_rejected_at_compile_time(operator_client, function, where, error, reason):
    with pytest.raises(error, match=reason):
        operator_client.compile(trace_hlo(function, TABLE), device=where)


def test_a_cached_executable_is_not_served_once_its_handler_is_gone(operator_server, run, tmp_path):
    run(rotate, TABLE[0], on=HOST)
    shutil.copytree(operator_server.cache, tmp_path / "cache")
    with (
        Server(tmp_path) as server,
        server.connect() as client,
        pytest.raises(UnsupportedError, match="--custom-calls"),
    ):
        client.compile(trace_hlo(rotate, TABLE[0]))


def test_a_bundle_is_built_for_a_handler_without_its_library(operator_folder, tmp_path):
    (tmp_path / "rotate.pb").write_bytes(trace_hlo(rotate, TABLE[0]))
    manifest, bundle = shutil.copy(operator_folder / "rotate.toml", tmp_path), tmp_path / "bundle"
    prebuild = [sys.executable, "-m", "thunkd_server.cli.main", "prebuild", tmp_path / "rotate.pb", "-t", "host"]
    subprocess.run([*prebuild, "-o", bundle, "--cache-dir", tmp_path / "built", "--custom-calls", manifest], check=True)
    environment = {"THUNKD_CUSTOM_CALLS": str(operator_folder / "rotate.toml")}
    with (
        Server(tmp_path, "--bundle", bundle, "--no-compile", environment=environment) as server,
        server.connect() as client,
    ):
        np.testing.assert_array_equal(client.prebuilt("rotate")(TABLE[0])[0], np.roll(TABLE[0], 3))


def test_a_server_does_not_start_without_a_handlers_library(operator_folder, tmp_path):
    manifest = shutil.copy(operator_folder / "rotate.toml", tmp_path)
    (tmp_path / "server.toml").write_text(f'custom-calls = ["{manifest}"]\ndevice = "host:0"\nlisten = "127.0.0.1:0"')
    command = [*SERVE_COMMAND, "--config", tmp_path / "server.toml", "--cache-dir", tmp_path / "cache"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode
    assert "cannot load the handler RotateOnHost" in process.stderr
