"""`thunkd prebuild --ray` on a real cluster of two nodes.

Ray forks, so this file is named to run before the tests that start JAX's threads.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.deploy.daemons import LOOPBACK, THUNKD_COMMAND, assert_listens_on_loopback_only, run_program, wait_until
from tests.service import modules
from tests.service.servers import get_child_pids


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray keeps its sockets there
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_TMPDIR", home)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Despite its name, this makes Ray take loopback as the node's address on Linux too.
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        # Even with usage reports off, the dashboard's process queries cloud instance metadata services.
        monkeypatch.setattr(Node, "start_api_server", lambda *arguments, **options: None)
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, node_ip_address=LOOPBACK, no_monitor=True)
            yield cluster
        finally:
            cluster.shutdown()


def get_descendant_pids(pid):
    return [descendant for child in get_child_pids(pid) for descendant in (child, *get_descendant_pids(child))]


def is_building(node):
    """Ray names a worker's process after its task."""
    raylet = node.all_processes["raylet"][0].process.pid
    return any(b"_run_on_node" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in get_child_pids(raylet))


def test_a_build_tolerates_a_node_failure_and_gives_the_same_bytes(cluster, tmp_path):
    failing_node = cluster.add_node(num_cpus=1, node_ip_address=LOOPBACK)
    (tmp_path / "models").mkdir()
    for index in range(16):
        (tmp_path / "models" / f"{index}.hlo").write_text(modules.make_chain(40 + index))
    (tmp_path / "models" / "broken.hlo").write_text("HloModule broken")
    command = [*THUNKD_COMMAND, "prebuild", "models", "--target=sm_90", "--keep-going", "--json"]

    ray_command = [*command, f"--ray={cluster.address}", "--output=ray.bundle", "--cache-dir=ray"]
    with subprocess.Popen(ray_command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as build:
        try:
            wait_until(lambda: is_building(failing_node) or build.poll() is not None, "a job on the second node")
            assert_listens_on_loopback_only(get_descendant_pids(os.getpid()))
            assert build.poll() is None
            cluster.remove_node(failing_node, allow_graceful=False)
            report = json.loads(build.communicate(timeout=200)[0])
        finally:
            build.kill()

    failures = [module["file"] for module in report["modules"] if module["status"] == "failed"]
    assert (report["compiled"], failures, build.returncode) == (16, ["models/broken.hlo"], 1)
    run_program(*command, "--output=local.bundle", "--cache-dir=local", cwd=tmp_path, check=False)
    assert (tmp_path / "ray.bundle").read_bytes() == (tmp_path / "local.bundle").read_bytes()
