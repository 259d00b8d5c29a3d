"""A custom call may have a side effect, so the client never repeats a run that holds one."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.custom_calls.test_through_a_server import HOST, rotate
from tests.support.tracing import trace_hlo
from thunkd.errors import UnavailableError
from thunkd.session import ClientSession

X = np.arange(8, dtype=np.float32)


@pytest.fixture
def responses_to_drop(monkeypatch):
    """For each item in the list, a session ends when a run's response arrives, as if the connection had failed."""
    pending, dispatch = [], ClientSession._dispatch_response

    def drop_or_dispatch(session, chunk, response):
        if pending and len(chunk):
            session.close(pending.pop())
        else:
            dispatch(session, chunk, response)

    monkeypatch.setattr(ClientSession, "_dispatch_response", drop_or_dispatch)
    return pending


def test_a_run_with_a_custom_call_is_not_repeated(operator_server, responses_to_drop):
    with operator_server.connect() as client:
        executable = client.compile(trace_hlo(rotate, X), device=HOST)
        run_count = operator_server.get_metric("requests_total", rpc="Execute")
        responses_to_drop.append(UnavailableError("the connection failed"))
        with pytest.raises(UnavailableError, match="not repeated because the module has a custom call"):
            executable(X)
        assert operator_server.get_metric("requests_total", rpc="Execute") == run_count + 1
        np.testing.assert_array_equal(executable(X)[0], np.roll(X, 3))


def test_a_run_with_another_library_call_is_repeated(operator_server, responses_to_drop):
    with operator_server.connect() as client:
        executable = client.compile(trace_hlo(jnp.fft.rfft, X), device=HOST)
        assert "library" in executable.stats.thunks
        responses_to_drop.append(UnavailableError("the connection failed"))
        np.testing.assert_allclose(executable(X)[0], np.fft.rfft(X), atol=1e-5)
        assert not responses_to_drop
