import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.servers import Server
from tests.support.run import REAL_GPU


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    path = tmp_path_factory.mktemp("collectives") / "cases.pickle"
    subprocess.run([sys.executable, "-P", Path(__file__).with_name("programs.py"), path], check=True)
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Four simulated GPUs and four host devices; or, in `make gpu-check`, up to four of the machine's own GPUs."""
    if REAL_GPU:
        from thunkd_server.runtime.devices import discover_devices

        flags, gpus = [f"--device={spec.name}" for spec in discover_devices()[:-1][:4]], 0
    else:
        flags, gpus = ["--host-devices", "4"], 4
    with Server(tmp_path_factory.mktemp("server"), *flags, gpus=gpus) as server:
        yield server


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def devices(client, device):
    """A function from `count` to the comma-separated names of the first `count` devices of the kind under test."""
    names = [spec.name for spec in client.devices() if (spec.target == "host") == (device == "host")]

    def join_device_names(count):
        if REAL_GPU and count > len(names):
            pytest.skip(f"this machine has {len(names)} GPUs")
        return ",".join(names[:count])

    return join_device_names
