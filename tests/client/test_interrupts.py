"""A KeyboardInterrupt at any point of a call leaves the client usable, and leaks no handle."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import wait_until
from thunkd.locking import call_with_lock

X = np.arange(4, dtype=np.float32)
LARGE = np.zeros(100_000, np.float32)  # travels in a chunk
CLIENT_DIRECTORY = str(Path(thunkd.__file__).parent)
MAX_INTERRUPT_POINTS = 5000


def call_with_interrupt(function, point_index):
    """Raises KeyboardInterrupt where CPython checks for signals: at a function's entry, and after a C call.

    Returns whether the client's code reached that many such points.
    """
    counter = itertools.count()

    def profile(frame, event, argument):
        is_checkpoint = event in ("call", "c_return") and frame.f_code.co_filename.startswith(CLIENT_DIRECTORY)
        if is_checkpoint and next(counter) == point_index:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(counter) <= point_index, "the interrupt was swallowed"
    return False


OPERATIONS = {
    "call": lambda client, executable: executable(X, X),
    "launch": lambda client, executable: executable.launch(executable.launch(X, X)[0], X)[0].numpy(),
    "put": lambda client, executable: client.put(LARGE).release(),
    "compile": lambda client, executable: client.compile(modules.make_affine(2)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_at_any_point_leaves_the_client_usable(server, client, name):
    executable = client.compile(modules.make_affine(2))
    with ThreadPoolExecutor(1) as other_thread:
        for point_index in range(MAX_INTERRUPT_POINTS):
            if not call_with_interrupt(lambda: OPERATIONS[name](client, executable), point_index):
                break
            (result,) = other_thread.submit(executable, X, X, timeout=30).result(60)
            assert result.tolist() == (3 * X).tolist()
    assert 20 < point_index < MAX_INTERRUPT_POINTS - 1
    wait_until(lambda: server.get_metric("handles") == 1, 30)


def test_an_interrupt_after_the_acquire_releases_the_lock():
    lock = threading.RLock()
    with ThreadPoolExecutor(1) as other_thread:
        for point_index in range(3):
            assert call_with_interrupt(lambda: call_with_lock(lock, lambda: None), point_index)
            assert other_thread.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()
