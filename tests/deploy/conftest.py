import json
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import obstore.store
import pytest

from tests.deploy.daemons import LOOPBACK, fetch_url, find_free_port, run_daemon, run_program

BUCKET = "thunkd"


@dataclass
class S3Server:
    process: Popen
    environment: dict  # explicit credentials and a loopback endpoint, so that no client looks for others

    def keys(self, prefix):
        config = {name.lower(): value for name, value in self.environment.items() if name != "AWS_ALLOW_HTTP"}
        store = obstore.store.S3Store(BUCKET, prefix=prefix, config=config, client_options={"allow_http": True})
        return [entry["path"] for entry in store.list().collect()]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """SeaweedFS's S3 server, with an empty bucket."""
    directory = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{component}.port{kind}": find_free_port()
        for component in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    flags = [
        *(f"-{name}={port}" for name, port in ports.items()),
        f"-ip={LOOPBACK}",
        f"-ip.bind={LOOPBACK}",
        "-dir=.",
        "-master.telemetry=false",
        "-master.peers=none",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=32",
        "-volume.minFreeSpace=0",
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
    ]
    master = f"-master={LOOPBACK}:{ports['master.port']}.{ports['master.port.grpc']}"
    endpoint = f"http://{LOOPBACK}:{ports['s3.port']}"
    with run_daemon(
        directory, "weed", "server", *flags, ready=lambda: fetch_url(f"{endpoint}/healthz") is not None
    ) as process:
        run_program("weed", "shell", master, input=f"s3.bucket.create -name {BUCKET}\n", env={"HOME": str(directory)})
        environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        yield S3Server(process, environment)
    for port in ports.values():
        for socket_path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket_path.unlink()
