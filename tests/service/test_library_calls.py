"""A library call that cannot be interrupted gives its caller the timeout, and costs nobody a buffer."""

import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.raw_stream import RawStream
from tests.service.servers import Server, wait_until
from tests.support.run import compile_hlo
from tests.support.tracing import trace_hlo
from thunkd_proto.dtypes import DType
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET
from thunkd_server.executable.custom_calls import get_call_target_name
from thunkd_server.executable.thunks import ArrayType, BufferSlice, CustomCallThunk, ShapedSlice
from thunkd_server.runtime.host import background, custom_calls
from thunkd_server.runtime.host.device import HostDevice
from thunkd_server.service.worker.executable_cache import is_blocking_call

X = np.arange(4, dtype=np.float32)
CANCEL_GRACE = 0.5
MATRIX_ORDER = 64  # a smaller Cholesky factorization is expanded into kernels


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--cancel-grace", CANCEL_GRACE, "--custom-calls", Path(__file__).with_name("faulty_kernels.toml")]
    with Server(tmp_path_factory.mktemp("library"), *flags, gpus=1) as server:
        yield server


def test_a_solver_call_on_a_gpu_is_left_to_finish(server, client):
    matrix = 4 * np.eye(MATRIX_ORDER, dtype=np.float32)
    cholesky, held = client.compile(trace_hlo(jnp.linalg.cholesky, matrix), autotune=False), client.put(X)
    assert "library" in cholesky.stats.thunks
    cholesky(matrix)
    server.simulator.hang_kernel(seconds=3, device=0)
    (result,) = cholesky.launch(matrix, timeout=0.1)
    for is_during_call in (True, False):
        with pytest.raises(thunkd.DeadlineExceededError, match=r"its timeout of 0\.1 s"):
            result.wait()
        if is_during_call:
            assert server.get_metric("queue_depth", queue="cuda:0") == 2  # the launch and the wait
        assert held.numpy().tolist() == X.tolist()
    assert cholesky(matrix)[0].tolist() == (matrix / 2).tolist()
    assert server.get_metric("worker_restarts_total") == 0


@pytest.mark.parametrize("device_name", ["host:0", "cuda:0"])
def test_other_clients_are_served_while_an_abandoned_eig_continues(server, client, device_name):
    matrix = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)
    eig = client.compile(trace_hlo(jnp.linalg.eigvals, matrix), device=device_name, autotune=False)
    with server.connect() as other:
        held, affine = other.put(X, device=device_name), other.compile(modules.make_affine(2), device=device_name)
        with pytest.raises(thunkd.DeadlineExceededError, match=r"its timeout of 0\.3 s"):
            eig.launch(matrix, timeout=0.3)[0].wait()
        del eig
        time.sleep(2 * CANCEL_GRACE)
        assert affine(held, X)[0].tolist() == (3 * X).tolist()
    assert server.get_metric("worker_restarts_total") == 0


def test_an_abandoned_run_keeps_its_memory_and_code_until_it_ends(monkeypatch):
    may_return, has_started = threading.Event(), threading.Semaphore(0)

    def transform_slowly(operands, results, settings):
        has_started.release()
        may_return.wait(60)
        results[0][...] = 1
        raise ValueError("no later run may see this failure")

    def cancel_when_started():
        has_started.acquire()
        device.cancel()

    array = np.zeros(1 << 20, np.complex64)
    device = HostDevice(threads=2)
    executable = compile_hlo(trace_hlo(jnp.fft.fft, array))
    ordinary = device.load(executable)
    monkeypatch.setitem(custom_calls.BUILTIN_CALLS, "fft", transform_slowly)
    slow = device.load(executable)
    argument = device.allocate(array.nbytes)
    device.write(argument, 0, memoryview(array).cast("B"))

    def run_until_cancelled(program, canceller):
        canceller.start()
        (result,) = program.launch([argument])
        with pytest.raises(thunkd.CancelledError):
            device.synchronize()
        device.resume()
        device.free(result)

    initial_bytes = device.get_memory_stats().in_use
    for _ in range(background.MAX_BACKGROUND_CALLS):
        run_until_cancelled(slow, threading.Thread(target=cancel_when_started))
    run_until_cancelled(ordinary, threading.Timer(0.1, device.cancel))  # it waits for one of them to end
    slow.unload()
    assert device.get_memory_stats().in_use >= initial_bytes + background.MAX_BACKGROUND_CALLS * array.nbytes

    may_return.set()
    wait_until(lambda: device.get_memory_stats().in_use <= initial_bytes)
    (result,) = ordinary.launch([argument])
    device.synchronize()
    output = np.ones_like(array)
    device.read(result, 0, memoryview(output).cast("B"))
    assert not output.any()
    device.close()


def test_only_the_operators_calls_count_as_side_effects(server):
    kernel_call = """HloModule m
ENTRY main {
  x = u64[1] parameter(0)
  ROOT y = u64[1] custom-call(x), custom_call_target="spin", api_version=API_VERSION_TYPED_FFI
}"""
    transform = "HloModule m\nENTRY e { ROOT y = c64[8] fft(c64[8] parameter(0)), fft_type=FFT, fft_length={8} }"
    with server.open_channel() as channel, RawStream(channel) as stream:
        responses = [stream.compile_module(module, handle) for handle, module in enumerate([kernel_call, transform], 1)]
    assert [dict(response.compiled.thunks).get("library") for response in responses] == [1, 1]
    assert [response.compiled.has_side_effect for response in responses] == [True, False]


@pytest.mark.parametrize(
    ("routine", "operand_bytes", "expected"),
    [
        ("syevd", 64, True),
        ("fft", 64, True),
        (CONVOLUTION_CALL_TARGET, 1 << 20, False),
        (CONVOLUTION_CALL_TARGET, 1 << 28, True),
        ("all-reduce", 1 << 30, False),
        (get_call_target_name("spin"), 1 << 30, False),
    ],
)
def test_which_gpu_calls_may_outlast_the_cancel_grace(routine, operand_bytes, expected):
    operand = ShapedSlice(BufferSlice(0, 0, operand_bytes), ArrayType(DType.U8, (operand_bytes,)))
    assert is_blocking_call(CustomCallThunk(routine, (operand, operand), (), BufferSlice(0, 0, 0))) == expected
