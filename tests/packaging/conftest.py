import shutil
import sys

import pytest

from tests.packaging.readme import ROOT, get_command_output


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either is noticed."""
    output_directory = tmp_path_factory.mktemp("dist")
    get_command_output(
        sys.executable, "-m", "uv", "build", "--python", sys.executable, "--out-dir", output_directory, ROOT
    )
    (path,) = output_directory.glob("*.whl")
    return path


@pytest.fixture
def directory(tmp_path):
    """Removed at once, since an environment takes several hundred megabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)
