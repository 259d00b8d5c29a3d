"""Empty virtual environments, on any version of Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.packaging.readme import get_command_output


def find_python(version, directory):
    """Returns an interpreter of `version` from the PATH or pyenv, or installs conda-forge's in `directory`."""
    name = f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in filter(None, [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]):
        # A pyenv shim fails unless its version is selected, and Debian's Python may lack ensurepip.
        if subprocess.run([candidate, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return candidate
    if not shutil.which("micromamba"):
        pytest.fail(f"needs {name} on the PATH or in pyenv, or micromamba to install it")
    get_command_output(
        "micromamba", "create", "--yes", "--prefix", directory, "--channel", "conda-forge", f"python={version}"
    )
    return directory / "bin" / name


class VirtualEnvironment:
    def __init__(self, version, directory):
        self.directory = directory
        get_command_output(find_python(version, directory / "conda"), "-m", "venv", directory / "venv")

    def run(self, program, *arguments):
        return get_command_output(self.directory / "venv/bin" / program, *arguments, cwd=self.directory)

    def install(self, *requirements):
        self.run("pip", "install", "--no-compile", *requirements)
