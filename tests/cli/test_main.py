import subprocess
import sys

import pytest

from tests.cli.modules import make_difference
from thunkd_server.cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(thunkd, command):
    assert command in thunkd("--help").out
    assert f"thunkd {command}" in thunkd(command, "--help").out


def test_version(thunkd):
    assert thunkd("--version").out.startswith("thunkd 0.")


def test_help_loads_neither_the_compiler_nor_grpc():
    command = [sys.executable, "-X", "importtime", "-m", "thunkd_server.cli.main", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imports
    assert not {"llvmlite", "grpc", "cuda", "cryptography", "scipy", "jax"} & set(imports)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("run absent.hlo", "absent.hlo: No such file"),
        ("run .", "Is a directory"),
        ("run bad.hlo", "bad.hlo: "),
        ("run good.hlo --device gpu", "there is no device 'gpu'"),
        ("run good.hlo --output absent/results.npz", "its parent directory does not exist"),
        ("run good.hlo --profile good.hlo", "is an input, and would be overwritten"),
        ("run good.hlo --profile t.json --address 127.0.0.1:1", "cannot go with --address"),
        ("compile good.hlo --target sm_61", "the targets are sm_80"),
        ("inspect good.hlo --after nothing", "there is no pass 'nothing'; the passes are input, "),
        ("inspect good.hlo --why x.1 nothing", "no instruction is named 'nothing'"),
        ("inspect good.hlo --ptx --target host", "host code has no PTX"),
        ("prebuild good.hlo --target sm_90 --output good.hlo", "would be overwritten"),
        ("prebuild good.hlo --target sm_90 --output b --sign good.hlo", "is not an unencrypted Ed25519 private key"),
        ("cache list --cache-dir absent", "no such directory"),
        ("cache prune --max-size lots", "is not a size"),
        ("cache export b", "holds nothing to export"),
    ],
)
def test_a_usage_error_prints_a_reason_and_exits_with_2(thunkd, write, arguments, reason):
    write("good.hlo", make_difference())
    write("bad.hlo", make_difference().replace("subtract", "subtrahend"))
    assert reason in thunkd(*arguments.split(), code=2).err
    assert reason in thunkd(*arguments.split(), "--json", code=2).json["error"]["message"]


def test_an_error_escapes_terminal_control_codes(thunkd):
    assert thunkd("run", "\x1b[2J[bold]", code=2).err.startswith("error: \\x1b[2J[bold]: No such file")
