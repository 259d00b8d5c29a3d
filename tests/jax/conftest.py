import functools

import pytest

import thunkd.jax
from tests.service.fixtures import client, server  # noqa: F401


@pytest.fixture
def jit(client):  # noqa: F811
    return functools.partial(thunkd.jax.jit, client=client)
