"""A cancel takes effect however much is queued behind the run."""

import threading

import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import wait_until

ARGUMENT = np.ones(1 << 22, np.float32)  # 16 MiB


@pytest.mark.parametrize("upload_count", [1, 16])
def test_a_cancel_overtakes_queued_uploads(client, upload_count):
    loop, identity = client.compile(modules.LOOP), client.compile(modules.make_identity(f"f32[{ARGUMENT.size}]"))
    (endless,), results = loop.launch(1, -1, timeout=60), []

    def launch_with_uploads():
        for _ in range(upload_count):
            results[:] = identity.launch(ARGUMENT)

    uploader = threading.Thread(target=launch_with_uploads)
    uploader.start()
    uploader.join(1)  # for the stream to fill
    wait_until(lambda: not uploader.is_alive() or endless._session.is_backlogged)
    endless.cancel()
    with pytest.raises(thunkd.CancelledError) as failure:
        endless.wait()
    assert not isinstance(failure.value, thunkd.DeadlineExceededError)
    uploader.join()
    assert results[0].numpy().all()
