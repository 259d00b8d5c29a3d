"""Each deployment's command line starts a working server, once its paths and addresses are made local.

No container engine or systemd runs here, so the image is not built and the unit is only verified.
"""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import thunkd
from tests.cache.samples import write_key_pair
from tests.deploy.charts import FULL_VALUES, render_chart
from tests.deploy.credentials import write_certificate
from tests.deploy.daemons import DEPLOY_DIRECTORY, THUNKD_COMMAND, run_program
from tests.service import modules
from tests.service.servers import Server
from thunkd_server.service.settings import SETTING_FIELDS

TOKEN = "t" * 32
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()


@pytest.fixture
def files(tmp_path):
    """Every secret that a deployment may reference, by file name."""
    directory = tmp_path / "files"
    directory.mkdir()
    write_certificate(directory)
    _, private_key, public_key = write_key_pair(directory)
    private_key.rename(directory / "private.pem")
    public_key.rename(directory / "public.pem")
    (directory / "tokens").write_text(f"team {TOKEN}\n")
    (directory / "secret").write_text("s" * 32)
    return directory


def assert_serves(directory, arguments, files, environment=None, paths=("/readyz",)):
    assert arguments[0] == "serve"
    # Server passes its own loopback addresses, which override a TOML file's.
    flags = [argument for argument in arguments[1:] if "listen=" not in argument]
    with Server(directory, *flags, environment=environment) as server:
        assert [server.get(path)[0] for path in paths] == [200] * len(paths)
        with server.connect(ca=files / "tls.crt", token=TOKEN) as client:
            ones = np.ones(4, np.float32)
            assert client.compile(modules.make_affine())(ones, ones)[0].tolist() == [3] * 4
        with server.connect(ca=files / "tls.crt") as client, pytest.raises(thunkd.UnauthenticatedError):
            client.devices()


def test_the_charts_job_builds_a_bundle_that_its_server_runs(tmp_path, files, s3):
    rendered = {item["kind"]: item for item in render_chart(*FULL_VALUES)}
    job, server = (rendered[kind]["spec"]["template"]["spec"]["containers"][0] for kind in ("Job", "Deployment"))

    def get_local_arguments(container):
        """Returns `container`'s arguments with mount paths mapped to local directories. Other paths would fail."""
        mounts = {mount["mountPath"]: tmp_path / mount["name"] for mount in container["volumeMounts"]}
        for path, directory in mounts.items():
            if path.startswith("/etc/"):
                shutil.copytree(files, directory)
        pattern = rf"(?:^|(?<==))({'|'.join(mounts)})"
        return [re.sub(pattern, lambda match: str(mounts[match[0]]), argument) for argument in container["args"]]

    (tmp_path / "models" / "modules").mkdir(parents=True)
    (tmp_path / "models" / "modules" / "affine.hlo").write_text(modules.make_affine())
    run_program(*THUNKD_COMMAND, *get_local_arguments(job))
    probes = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert_serves(tmp_path, get_local_arguments(server), files, s3.environment, probes)


def test_compose(tmp_path, files):
    compose = DEPLOY_DIRECTORY / "compose"
    config = json.loads(
        run_program(
            "docker-compose", "-f", "compose.yaml", "-f", "gpu.yaml", "config", "--format=json", cwd=compose
        ).stdout
    )
    for service in config["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])
        assert all(Path(volume["source"]).is_file() for volume in service["volumes"] if volume["type"] == "bind")
    service = config["services"]["thunkd"]
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
    assert_serves(tmp_path, [argument.replace("/run/secrets", str(files)) for argument in service["command"]], files)


def test_the_dockerfile_copies_all_of_the_package_and_sets_real_settings(pytestconfig):
    copied = {
        name for line in re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()
    }
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    required = {"pyproject.toml", project["project"]["readme"], *project["project"].get("license-files", ())}
    assert copied == required | {package.partition("/")[0] for package in packages}
    assert copied == set(
        re.findall(r"^!(.*)", (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    )
    assert {name.lower() for name in re.findall(r"THUNKD_(\w+)=", DOCKERFILE)} <= SETTING_FIELDS.keys()


def test_the_systemd_unit(tmp_path, files):
    unit = (DEPLOY_DIRECTORY / "systemd" / "thunkd.service").read_text()
    command = re.search(r"^ExecStart=\S+ (.*)", unit.replace("\\\n", ""), re.MULTILINE)[1]
    command = (
        command.replace("%d", str(files))
        .replace("%C", str(tmp_path))
        .replace("/etc/thunkd", str(DEPLOY_DIRECTORY / "systemd"))
    )
    assert_serves(tmp_path, shlex.split(command), files)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_the_unit_passes_systemd_analyze(tmp_path):
    unit = (DEPLOY_DIRECTORY / "systemd" / "thunkd.service").read_text()
    (tmp_path / "thunkd.service").write_text(unit.replace("/opt/thunkd/bin/thunkd", sys.executable))
    assert "thunkd.service" not in run_program("systemd-analyze", "verify", tmp_path / "thunkd.service").stderr
