import shutil
import subprocess
from pathlib import Path

import jax
import pytest

from tests.service.servers import Server

TEST_DIRECTORY = Path(__file__).parent
EXAMPLES = TEST_DIRECTORY.parent.parent / "examples" / "custom_calls"

TEST_HANDLERS_MANIFEST = """
[handlers]
addresses = { library = "librotate.so", host = "AddressesOnHost", gpu = "AddressesOnGpu" }
rotate_unfit = { library = "librotate.so", gpu = "RotateUnfit" }
describe = { library = "librotate.so", host = "Describe", gpu = "Describe" }
copy_bytes = { library = "librotate.so", host = "CopyBytes" }
"""


@pytest.fixture(scope="session")
def operator_folder(tmp_path_factory):
    """The examples, built, with more.toml for the handlers of handlers.cc."""
    if not shutil.which("g++"):
        pytest.skip("there is no C++ compiler")
    directory = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("operator") / "files")
    build_command = [
        "g++",
        "-std=c++17",
        "-w",
        "-shared",
        "-fPIC",
        "-pthread",
        "-I",
        jax.ffi.include_dir(),
        TEST_DIRECTORY / "handlers.cc",
    ]
    subprocess.run([*build_command, "-o", directory / "librotate.so"], check=True)
    (directory / "more.toml").write_text(TEST_HANDLERS_MANIFEST)
    return directory


@pytest.fixture(scope="session")
def operator_server(operator_folder):
    """A simulated GPU and the host."""
    flags = [argument for path in operator_folder.glob("*.toml") for argument in ("--custom-calls", path)]
    with Server(operator_folder.parent, *flags, gpus=1) as server:
        yield server


@pytest.fixture(scope="session")
def operator_client(operator_server):
    with operator_server.connect() as client:
        yield client
