"""Each failure arrives as the documented class, with a message that names its cause."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

import thunkd
import thunkd.aio
from tests.service import modules
from tests.service.servers import Server
from thunkd.errors import create_error
from thunkd_server.runtime.cuda.api import DriverError
from thunkd_server.runtime.cuda.commands import CaptureError
from thunkd_server.runtime.cuda.cudnn import CudnnError
from thunkd_server.service.error_conversion import to_error, to_error_fields

X = np.arange(4, dtype=np.float32)
HUGE_SIZE = 2**37  # f32 elements in 512 GiB


@pytest.mark.parametrize("error_class", [DriverError, CaptureError, CudnnError])
def test_a_server_side_subclass_arrives_as_its_public_base(error_class):
    error = error_class.__new__(error_class, "the cause")
    for sent in (error, to_error(error)):
        received = create_error(**to_error_fields(sent))
        assert (type(received), str(received)) == (thunkd.ExecutionError, "the cause")


def test_a_driver_error_and_a_token_with_a_newline(tmp_path, monkeypatch):
    token = "0123456789abcdef" * 2
    (tmp_path / "tokens").write_text(f"user {token}\n")
    with Server(tmp_path, "--tokens-file", tmp_path / "tokens", gpus=1) as server:
        with server.connect(token=f"{token}\n") as client:
            executable = client.compile(modules.make_affine(2), autotune=False)
            server.simulator.fail_call("cu*Launch*", 701)
            with pytest.raises(thunkd.ExecutionError, match="LAUNCH_OUT_OF_RESOURCES"):
                executable(X, X)
            assert executable(X, X)[0].tolist() == (3 * X).tolist()
        monkeypatch.setenv("THUNKD_TOKEN", f"{token}\r\n")
        with server.connect() as client:
            assert client.devices()[0].name == "cuda:0"


@pytest.mark.parametrize("token", ["first\nsecond", "\ufefftoken"])
def test_a_token_that_cannot_be_sent_is_rejected(server, token):
    with pytest.raises(thunkd.InvalidArgumentError, match="one line of printable ASCII"):
        server.connect(token=token)


def test_an_array_larger_than_memory_is_an_out_of_memory_error(server, client):
    executable = client.compile(modules.make_fill(HUGE_SIZE))
    for operation in (
        lambda: executable(1.0),
        lambda: executable.launch(1.0)[0].numpy(),
        lambda: client.put(np.broadcast_to(np.float32(1), HUGE_SIZE)),
    ):
        with pytest.raises(thunkd.OutOfMemoryError):
            operation()

    async def call_with_asyncio():
        async with thunkd.aio.connect(server.address) as aio_client:
            await (await aio_client.compile(modules.make_fill(HUGE_SIZE)))(1.0)

    with pytest.raises(thunkd.OutOfMemoryError):
        asyncio.run(call_with_asyncio())


@pytest.mark.parametrize("name", ["model.hlo", "saved models/step.pb", r"C:\models\step"])
def test_a_file_name_passed_as_text_is_named(client, name):
    with pytest.raises(thunkd.InvalidModuleError, match=r"looks like a file name; pass pathlib\.Path"):
        client.compile(name)


def test_utf16_text_is_named(client):
    with pytest.raises(thunkd.InvalidModuleError, match="UTF-16 text; save the module as UTF-8"):
        client.compile(modules.make_affine().encode("utf-16"))


FORK_SCRIPT = """
import os, signal, sys, thunkd
client = thunkd.embedded(device="host:0")
executable, buffer = client.compile(sys.argv[1]), client.put(2.0)
if os.fork() == 0:
    signal.alarm(60)
    operations = [client.devices, buffer.numpy, lambda: client.put(1), lambda: client.compile(sys.argv[1])]
    for operation in [*operations, lambda: executable(1.0), lambda: executable.launch(buffer)]:
        try:
            operation()
        except thunkd.Error as error:
            print("os.fork()" in str(error))
    buffer.release()
    client.close()
    sys.exit()
print(os.wait()[1], executable(buffer)[0])
"""


def test_an_inherited_client_raises_in_a_forked_child_and_works_in_the_parent():
    command = [sys.executable, "-c", FORK_SCRIPT, modules.make_identity("f32[]")]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert completed.stdout.split() == ["True"] * 6 + ["0", "2.0"], completed.stderr
