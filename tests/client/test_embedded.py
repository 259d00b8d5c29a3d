import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import thunkd
from tests.service import modules
from tests.service.servers import get_child_pids, is_running, wait_until

X = np.arange(4, dtype=np.float32)


def test_it_is_private_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    with thunkd.embedded(device="host:0") as client:
        assert client.compile(modules.make_affine(2))(X, X)[0].tolist() == (3 * X).tolist()
        directory = Path(client.address.removeprefix("unix:")).parent
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert not directory.exists()
    assert not list(tmp_path.iterdir())


def test_a_cache_directory_outlives_it(tmp_path):
    for tier in ("miss", "disk"):
        with thunkd.embedded(cache_dir=tmp_path / "cache", device="host:0") as client:
            executable = client.compile(modules.make_affine(2))
            assert executable.stats.cache == tier
            assert executable(X, X)[0].tolist() == (3 * X).tolist()
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_the_server_exits_when_its_parent_is_killed():
    initial_shm_files = set(os.listdir("/dev/shm"))
    script = "import thunkd; c = thunkd.embedded(device='host:0'); b = c.put(1); print(c.address, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        socket = Path(program.stdout.readline().decode().strip().removeprefix("unix:"))
        (frontend_pid,) = get_child_pids(program.pid)
        processes = [frontend_pid, *get_child_pids(frontend_pid)]
        assert len(processes) == 3
        program.kill()
    wait_until(lambda: not any(map(is_running, processes)))
    assert not socket.parent.exists()
    assert set(os.listdir("/dev/shm")) <= initial_shm_files


def test_a_wrong_setting_is_a_typed_error():
    with pytest.raises(thunkd.InvalidArgumentError, match="no setting 'run_timeot'"):
        thunkd.embedded(run_timeot=3)


def test_a_failed_start_a_close_and_an_exit_print_nothing():
    script = """
import thunkd
try:
    thunkd.embedded(device="cuda:99")
except thunkd.NotFoundError:
    print("failed")
with thunkd.embedded(device="host:0") as client:
    client.put(1)
buffer = thunkd.embedded(device="host:0").put(1)
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (completed.stdout, completed.stderr) == ("failed\n", "")
