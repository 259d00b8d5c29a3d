import json

import pytest

from tests.service.servers import Server


@pytest.fixture(scope="package")
def tuning_server(tmp_path_factory):
    """Times every candidate, however small the module."""
    flags = "--device", "cuda:0", "--autotune-threshold", "0", "--cancel-grace", "5", "--autotune-budget", "100"
    with Server(tmp_path_factory.mktemp("tuning"), *flags, gpus=1) as server:
        yield server


@pytest.fixture
def server(tuning_server):
    yield tuning_server
    tuning_server.simulator.clear_injections()


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def read_newest_result(server):
    def read_result(label_prefix):
        (results,) = json.loads((server.cache / "autotune-sm_90.json").read_text())["devices"].values()
        matching = (result for result in results.values() if result["label"].startswith(label_prefix))
        return max(matching, key=lambda result: result["measured_at"])

    return read_result
