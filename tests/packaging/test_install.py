"""thunkd installed into an empty environment, and used away from the checkout."""

import json
import zipfile

import pytest

from tests.packaging.environments import VirtualEnvironment
from tests.packaging.readme import ROOT, check_first_example, check_jax_example, get_command_output, get_readme_examples

VERSIONS = ["3.14", "3.15"]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_wheel(version, wheel, directory):
    environment, (first, second) = VirtualEnvironment(version, directory), get_readme_examples()
    environment.install(wheel)
    check_first_example(environment.run("python", "-c", first))

    (directory / "exp.hlo").write_text(
        "HloModule m\nENTRY e {\n x = f32[8] parameter(0)\n ROOT y = f32[8] exponential(x)\n}"
    )
    compiled = json.loads(environment.run("thunkd", "compile", "exp.hlo", "--target", "sm_90", "--json"))
    assert (compiled["target"], compiled["launches"]) == ("sm_90", 1)

    environment.install(f"{wheel}[jax]")
    check_jax_example(environment.run("python", "-c", second))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_git_url(version, directory):
    environment = VirtualEnvironment(version, directory)
    environment.install(f"git+{ROOT.as_uri()}")
    check_first_example(environment.run("python", "-c", get_readme_examples()[0]))


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    tracked = get_command_output("git", "ls-files", "proto/thunkd_proto", "client", "server", cwd=ROOT).split()
    expected = {path.partition("/")[2] for path in tracked if (ROOT / path).exists()} | {"thunkd/py.typed"}
    with zipfile.ZipFile(wheel) as archive:
        assert expected - set(archive.namelist()) == set()
