"""macOS and Windows install only the client. These tests resolve their dependencies, then emulate them on Linux."""

import sys

import numpy as np
import pytest

from tests.packaging.environments import VirtualEnvironment
from tests.packaging.readme import check_first_example, get_command_output, get_readme_examples
from tests.service.fixtures import server  # noqa: F401

PLATFORMS = {"darwin": "aarch64-apple-darwin", "win32": "x86_64-pc-windows-msvc"}
ABSENT_MODULES = {"darwin": [], "win32": ["fcntl", "grp", "pwd", "resource", "termios"]}

# The libraries are Linux builds, so they are imported before sys.platform is patched.
PLATFORM_PATCH_SCRIPT = """
import sys, sysconfig, grpc, numpy.random, rich.console, rich.progress, subprocess, typer, uuid
sysconfig.get_config_vars()
sys.platform = {platform!r}
sys.modules.update(dict.fromkeys({absent!r}))
"""
CLI_SCRIPT = """
from thunkd_server.cli.main import main
try:
    sys.stderr = sys.stdout
    main(sys.argv[1:])
except SystemExit as exit:
    print("status", exit.code)
"""


def resolve_requirements(requirement, platform, version, directory):
    """Returns the pinned packages that installing `requirement` on `platform` needs, using only wheels."""
    (directory / "requirements.in").write_text(requirement)
    options = ["--python-platform", PLATFORMS[platform], "--python-version", version, "--only-binary", ":all:"]
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--no-header",
        "--no-annotate",
        "--python",
        sys.executable,
    ]
    return [
        line
        for line in get_command_output(*command, *options, "requirements.in", cwd=directory).splitlines()
        if "==" in line
    ]


@pytest.mark.parametrize("version", ["3.14", "3.15"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_install_resolves(platform, version, wheel, directory):
    names = {pin.partition("==")[0] for pin in resolve_requirements(f"{wheel}[jax]", platform, version, directory)}
    assert {"grpcio", "jaxlib"} <= names
    assert not [name for name in names if name.startswith(("cuda", "llvmlite", "nvidia"))]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_client_needs_no_server_package(platform, wheel, directory, server):  # noqa: F811
    environment = VirtualEnvironment("3.14", directory)
    environment.install("--no-deps", wheel, *resolve_requirements(str(wheel), platform, "3.14", directory))
    patch_script = PLATFORM_PATCH_SCRIPT.format(platform=platform, absent=ABSENT_MODULES[platform])

    def run_python(code, *arguments):
        return environment.run("python", "-c", patch_script + code, *arguments)

    example = get_readme_examples()[0].replace("thunkd.embedded()", f"thunkd.connect({server.address!r})")
    check_first_example(run_python(example + "\nopen('example.hlo', 'w').write(hlo)"))

    np.save(directory / "x.npy", np.ones(4, np.float32))
    remote_run = ["run", "example.hlo", "x.npy", "--address", server.address, "--check", "--output", "y.npz"]
    for arguments in (["--version"], ["--help"], remote_run):
        output = run_python(CLI_SCRIPT, *arguments)
        assert output.endswith("status 0\n"), output
    with np.load(directory / "y.npz") as results:
        np.testing.assert_allclose(*results.values(), np.tanh(np.ones(4)), rtol=1e-6)

    for arguments in (["serve", "--listen", "127.0.0.1:0"], ["run", "example.hlo"]):
        output = run_python(CLI_SCRIPT, *arguments)
        assert "needs Linux" in output and output.endswith("status 2\n"), output
