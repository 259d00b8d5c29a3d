"""Faults that need no injection, so that `make gpu-check` provokes the same ones on hardware."""

from pathlib import Path

import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import Server, wait_until
from tests.support.run import REAL_GPU

X = np.arange(4, dtype=np.float32)


@pytest.fixture(scope="module")
def gpu_server(tmp_path_factory):
    flags = ["--device", "cuda:0", "--custom-calls", Path(__file__).with_name("faulty_kernels.toml")]
    flags += ["--cancel-grace", "2" if REAL_GPU else "10"]  # simulating the work between two polls takes a second
    with Server(tmp_path_factory.mktemp("gpu"), *flags, gpus=0 if REAL_GPU else 1) as server:
        yield server


@pytest.fixture
def client(gpu_server):
    wait_until(gpu_server.is_ready)
    with gpu_server.connect() as client:
        yield client


def compile_custom_call(client, target):
    return client.compile(f"""HloModule faulty
ENTRY main {{
  x = u64[1] parameter(0)
  ROOT y = u64[1] custom-call(x), custom_call_target="{target}", api_version=API_VERSION_TYPED_FFI
}}""")


def test_an_illegal_address_restarts_the_worker(gpu_server, client):
    affine, buffer, worker = client.compile(modules.make_affine(2)), client.put(X), gpu_server.get_worker_pid("cuda:0")
    with pytest.raises(thunkd.DeviceLostError, match="ILLEGAL_ADDRESS"):
        compile_custom_call(client, "store_to_null")(np.ones(1, np.uint64))
    assert affine(X, X)[0].tolist() == (3 * X).tolist()
    assert gpu_server.get_worker_pid("cuda:0") != worker
    with pytest.raises(thunkd.DeviceLostError, match="lost"):
        buffer.numpy()


def test_a_kernel_that_ignores_the_cancel_flag_restarts_the_worker(gpu_server, client):
    spin = compile_custom_call(client, "spin")
    assert spin(np.array([2], np.uint64))[0].tolist() == [19]
    with pytest.raises(thunkd.DeviceLostError, match="cancel_grace"):
        spin.launch(np.array([2**32], np.uint64), timeout=0.2)[0].wait()  # about a minute on hardware
    assert spin(np.array([1], np.uint64))[0].tolist() == [4]


@pytest.mark.parametrize(
    ("module", "arguments"), [(modules.LOOP, (1, -1)), (modules.COUNTED_LOOP, (1,))], ids=["endless", "counted"]
)
def test_a_timeout_stops_a_loop_and_keeps_the_buffers(gpu_server, client, module, arguments):
    buffer, worker = client.put(X), gpu_server.get_worker_pid("cuda:0")
    with pytest.raises(thunkd.DeadlineExceededError):
        client.compile(module)(*arguments, timeout=0.3)
    assert client.compile(modules.LOOP)(1, 5)[0] == modules.get_loop_result(1, 5)
    assert (buffer.numpy().tolist(), gpu_server.get_worker_pid("cuda:0")) == (X.tolist(), worker)


def test_out_of_memory_keeps_the_buffers(client):
    buffer = client.put(X)
    with pytest.raises((thunkd.OutOfMemoryError, thunkd.LimitError), match="bytes"):
        client.compile(modules.make_fill(1 << 37)).launch(1)[0].wait()
    assert buffer.numpy().tolist() == X.tolist()
