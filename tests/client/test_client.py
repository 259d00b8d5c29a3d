import asyncio
import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import thunkd
import thunkd.aio
from tests.service import modules
from tests.service.servers import wait_until
from thunkd.session import ClientSession
from thunkd_proto import wire
from thunkd_proto.dtypes import BY_NUMPY

X = np.arange(4, dtype=np.float32)


def test_a_call_takes_arrays_and_buffers_and_gives_arrays(client):
    executable = client.compile(modules.make_affine(2))
    (result,) = executable(X, client.put(X + 1))
    assert result.tolist() == [1, 4, 7, 10]
    assert result.dtype == np.float32
    assert result.flags.writeable


def test_a_module_may_be_text_bytes_or_a_path(client, tmp_path):
    text, path = modules.make_affine(3), tmp_path / "module.hlo"
    path.write_text(text)
    for module in (text, text.encode(), bytearray(text.encode()), path):
        assert client.compile(module)(X, X)[0].tolist() == (4 * X).tolist()
    with pytest.raises(thunkd.InvalidArgumentError, match="absent"):
        client.compile(tmp_path / "absent.hlo")
    with pytest.raises(thunkd.InvalidArgumentError, match="not int"):
        client.compile(7)


def test_launches_pipeline_in_order(client):
    executable, one = client.compile(modules.make_affine(1)), client.put(np.ones(4, np.float32))
    total = one
    for _ in range(3000):
        (total,) = executable.launch(total, one)
    assert total.wait().numpy().tolist() == [3001] * 4


@pytest.mark.parametrize("dtype", BY_NUMPY, ids=str)
def test_every_dtype_round_trips(client, dtype):
    array = (np.arange(6) % 3).astype(np.float32).astype(dtype).reshape(2, 3)
    fetched = client.put(array).numpy()
    assert (fetched.dtype, fetched.shape, fetched.tobytes()) == (array.dtype, array.shape, array.tobytes())


def make_read_only(array):
    array.flags.writeable = False
    return array


class DlpackOnlyArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "value",
    [
        np.asfortranarray(MATRIX),
        np.repeat(MATRIX, 2, axis=1)[:, ::2],
        MATRIX[::-1].copy()[::-1],
        MATRIX.astype(">f4"),
        make_read_only(MATRIX.copy()),
        DlpackOnlyArray(MATRIX),
    ],
    ids=["fortran", "strided", "reversed", "big-endian", "read-only", "dlpack"],
)
def test_any_array_layout_is_accepted(client, value):
    assert client.put(value).numpy().tolist() == MATRIX.tolist()
    assert client.compile(modules.make_identity("f32[2,3]"))(value)[0].tolist() == MATRIX.tolist()


def test_python_scalars_take_the_type_of_their_parameter(client):
    executable = client.compile(modules.make_identity("bf16[]", "s8[]", "pred[]", "c64[]"))
    results = executable(1.5, -3, True, 2)
    assert [result.dtype for result in results] == [ml_dtypes.bfloat16, np.int8, np.bool_, np.complex64]
    assert [result.item() for result in results] == [1.5, -3, True, 2]
    assert (client.put(1.5).dtype, client.put(1).dtype) == (np.float32, np.int32)
    with pytest.raises(thunkd.InvalidArgumentError, match=r"argument 1 must be s8\[\], not f32\[\]"):
        executable(1.5, 0.5, True, 2)
    with pytest.raises(thunkd.InvalidArgumentError, match=r"argument 1 .*300"):
        executable(1.5, 300, True, 2)


@pytest.mark.parametrize("size", [0, 1, wire.CHUNK_BYTES // 4, wire.CHUNK_BYTES // 4 + 1, 3_000_001])
def test_arrays_of_any_size_go_in_chunks(client, size):
    array, small = np.arange(size, dtype=np.int32), np.arange(3, dtype=np.int8)
    assert np.array_equal(client.put(array).numpy(), array)
    executable = client.compile(modules.make_identity("s8[3]", f"s32[{size}]", "s8[3]"))
    for results in (executable(small, array, -small), [b.numpy() for b in executable.launch(small, array, -small)]):
        assert all(map(np.array_equal, results, (small, array, -small)))


def test_an_array_may_be_changed_once_the_call_returns(client):
    array = np.ones(2_000_000, np.float32)
    (buffer,) = client.compile(modules.make_identity("f32[2000000]")).launch(array)
    array[:] = 0
    assert buffer.numpy().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X,), "takes 2 arguments, not 1"),
        ((X, X[:3]), r"argument 1 must be f32\[4\], not f32\[3\]"),
        ((X.astype(np.float64), X), r"argument 0 must be f32\[4\], not f64\[4\]"),
        ((X, "text"), "argument 1 must be"),
        ((X, [[1], [2, 3]]), "argument 1 must be"),
    ],
)
def test_a_wrong_argument_is_named(client, arguments, message):
    executable = client.compile(modules.make_affine())
    for run in (executable, executable.launch):
        with pytest.raises(thunkd.InvalidArgumentError, match=message):
            run(*arguments)


def test_a_donated_buffer_is_consumed(client):
    executable, state, other = client.compile(modules.make_affine(2, donate=True)), client.put(X), client.put(X)
    assert executable.donated == (0,)
    (result,) = executable.launch(state, other)
    assert result.numpy().tolist() == (3 * X).tolist()
    assert other.numpy().tolist() == X.tolist()
    for action in (state.numpy, lambda: executable.launch(state, other)):
        with pytest.raises(thunkd.InvalidArgumentError, match="donated"):
            action()


def test_a_rejected_run_consumes_nothing(client):
    executable, state = client.compile(modules.make_affine(2, donate=True)), client.put(X)
    with pytest.raises(thunkd.InvalidArgumentError, match="only once"):
        executable(state, state)
    assert executable(state, X)[0].tolist() == (3 * X).tolist()


def test_a_donated_numpy_array_is_not_modified(client):
    array = X.copy()
    assert client.compile(modules.make_affine(2, donate=True))(array, array)[0].tolist() == (3 * X).tolist()
    assert array.tolist() == X.tolist()


def test_dropped_buffers_and_executables_are_freed(server, client):
    wait_until(lambda: server.get_metric("handles") == 0)
    gc.disable()  # reference counts must be enough, also after an error
    try:
        executable, buffers = client.compile(modules.make_affine()), [client.put(X) for _ in range(5)]
        wait_until(lambda: server.get_metric("handles") == 6)
        with pytest.raises(thunkd.InvalidArgumentError):
            executable(buffers[0], X[:1])
        buffers[1].release()
        with pytest.raises(thunkd.InvalidArgumentError, match="released"):
            buffers[1].numpy()
        del executable, buffers
        wait_until(lambda: server.get_metric("handles") == 0)
    finally:
        gc.enable()


def test_reprs_show_type_and_device(client):
    buffer = client.put(MATRIX)
    assert repr(buffer) == "<thunkd.Buffer f32[2,3] on host:0>"
    assert repr(client.compile(modules.make_affine())) == "<thunkd.Executable (f32[4], f32[4]) -> (f32[4]) for host>"
    assert np.asarray(buffer).tolist() == MATRIX.tolist()
    with pytest.raises(TypeError, match="copied"):
        copy.copy(buffer)


def test_a_known_module_is_not_uploaded_again(server, client, monkeypatch):
    module, chunk_sizes, send_chunk = modules.make_affine(modules.get_unique_scale()), [], ClientSession.send_chunk
    monkeypatch.setattr(
        ClientSession, "send_chunk", lambda *arguments: chunk_sizes.append(len(arguments[1])) or send_chunk(*arguments)
    )
    client.compile(module)
    assert client.compile(module).stats.cache == "memory"
    assert sum(chunk_sizes) == len(module)
    with server.connect() as other:  # a digest alone does not prove that it has the module
        assert other.compile(module).stats.cache == "memory"
    assert sum(chunk_sizes) == 2 * len(module)


def test_threads_share_a_client(client):
    def run_thread(thread_index):
        executable, array = client.compile(modules.make_affine(2)), X + thread_index
        large_array = np.full(400_000, thread_index, np.int32)
        assert np.array_equal(client.put(large_array).numpy(), large_array)
        for _ in range(30):
            assert executable(executable.launch(array, array)[0], array)[0].tolist() == (7 * array).tolist()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_thread, range(8)))


def test_the_asyncio_client(server):
    async def main():
        async with thunkd.aio.connect(server.address) as client:
            assert (await client.devices())[0].name == "host:0"
            executable, buffer = await client.compile(modules.make_affine(2)), await client.put(X)
            results = await asyncio.gather(*(executable(buffer, X * n) for n in range(20)))
            assert [result.tolist() for (result,) in results] == [(X * (n + 2)).tolist() for n in range(20)]
            (launched,) = await executable.launch(buffer, buffer)
            assert (await launched.numpy()).tolist() == (3 * X).tolist()

            loop = await client.compile(modules.LOOP)
            with pytest.raises(thunkd.DeadlineExceededError):
                await loop(1, -1, timeout=0.1)
            infinite_task = asyncio.create_task(loop(1, -1))
            await asyncio.sleep(0.1)
            infinite_task.cancel()
            assert (await loop(1, 5, timeout=60))[0] == modules.get_loop_result(1, 5)

    asyncio.run(main())


def test_the_address_comes_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("THUNKD_ADDRESS", server.address)
    with thunkd.connect() as client:
        assert client.devices()[0].name == "host:0"


def test_no_server_and_a_closed_client_are_typed_errors(server, tmp_path):
    with thunkd.connect(f"unix:{tmp_path}/absent") as client:
        for action in (client.devices, lambda: client.put(X)):
            with pytest.raises(thunkd.UnavailableError, match="no thunkd server answers"):
                action()
    with server.connect() as client:
        buffer = client.put(X)
    for action in (client.devices, lambda: client.put(X), buffer.numpy):
        with pytest.raises(thunkd.Error, match="closed"):
            action()


def test_importing_thunkd_imports_nothing_heavy():
    script = "import sys, thunkd; assert not {'numpy', 'grpc'} & sys.modules.keys(); thunkd.connect"
    script += "; assert not {'jax', 'thunkd_server'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_client_that_is_never_closed_lasts_as_long_as_its_buffers(server):
    wait_until(lambda: server.get_metric("sessions") == 0)
    buffer = server.connect().put(X)
    gc.collect()
    assert buffer.numpy().tolist() == X.tolist()
    del buffer
    wait_until(lambda: server.get_metric("sessions") == 0)
