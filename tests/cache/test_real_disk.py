"""A real server on a real file system that fills up and then turns read-only."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.service import modules
from tests.service.servers import Server


@pytest.fixture
def disk(tmp_path):
    """A small tmpfs, mounted in a namespace of its own. Yields the path to it, and a way to run a command there."""
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as shell:

        def try_command(line):
            with contextlib.suppress(BrokenPipeError):
                print(f"{line}; echo $?", file=shell.stdin, flush=True)
            return shell.stdout.readline() == "0\n"

        if not try_command("mkdir disk && mount -t tmpfs -o size=256k tmpfs disk"):
            with contextlib.suppress(BrokenPipeError):
                shell.stdin.close()
            pytest.skip("this machine does not let a user mount a file system")
        yield Path(f"/proc/{shell.pid}/cwd/disk"), try_command


def test_results_stay_correct_on_a_full_or_read_only_disk(disk, tmp_path):
    mount_point, try_command = disk
    ones = np.ones(4, np.float32)

    def get_cache_tier(scale):
        executable = client.compile(modules.make_affine(scale))
        assert executable(ones, ones)[0].tolist() == [scale + 1] * 4
        return executable.stats.cache

    with Server(tmp_path, "--cache-dir", mount_point, "--cache-memory", 0) as server, server.connect() as client:
        assert [get_cache_tier(2), get_cache_tier(2)] == ["miss", "disk"]
        with pytest.raises(OSError, match="No space left"):
            (mount_point / "ballast").write_bytes(bytes(1 << 20))
        assert [get_cache_tier(3), get_cache_tier(3), get_cache_tier(2)] == ["miss", "miss", "disk"]
        (mount_point / "ballast").unlink()
        assert [get_cache_tier(3), get_cache_tier(3)] == ["miss", "disk"]
        assert try_command("mount -o remount,bind,ro disk")
        assert [get_cache_tier(4), get_cache_tier(4), get_cache_tier(3)] == ["miss", "miss", "disk"]
        assert server.get_metric("cache_events_total", tier="disk", event="error") >= 4
