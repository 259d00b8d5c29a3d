"""Servers under default settings, shared by every test that leaves them working."""

import pytest

from tests.service.servers import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def client(server):
    with server.connect() as client:
        yield client
