"""Each example as a user runs it. `make test-examples` installs what they need."""

import re
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.packaging.readme import ROOT, get_command_output, parse_floats
from tests.service.fixtures import server  # noqa: F401

EXAMPLES = ROOT / "examples"
DEVICES = {"host": [], "sim": [ROOT / "tests/sim/run"]}


@pytest.mark.parametrize("device", DEVICES)
def test_demo(device, tmp_path):
    output = get_command_output(*DEVICES[device], sys.executable, EXAMPLES / "demo.py", cwd=tmp_path)
    assert re.findall(r"Cache: (\w+)", output) == ["miss", "disk"]
    assert device == "host" or "cuda:0" in output


def test_gpt2(server):  # noqa: F811
    output = get_command_output(sys.executable, EXAMPLES / "gpt2.py", "--tokens", 16, THUNKD_ADDRESS=server.address)
    assert "All 16 tokens are equal" in output
    assert output.count("tokens a second") == 2
    assert server.get_metric("requests_total", rpc="Fetch") == 2 + 16  # the tokens, and neither weights nor cache


def test_gpt2_from_a_directory():
    model_directory = snapshot_download(
        "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors", "token*"]
    )
    arguments = ["Monday, Tuesday, Wednesday,", "--model", model_directory, "--tokens", 3]
    output = get_command_output(sys.executable, EXAMPLES / "gpt2.py", *arguments, HF_HUB_OFFLINE="1")
    assert output.startswith("Monday, Tuesday, Wednesday, Thursday, Friday")


def test_flax_training():
    losses = np.reshape(parse_floats(get_command_output(sys.executable, EXAMPLES / "train_flax.py")), (-1, 2))
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-3)
    assert losses[-1, 0] < losses[0, 0] / 4


@pytest.mark.parametrize("device", DEVICES)
def test_data_parallel_training(device):
    command = [*DEVICES[device], *["--devices", 4] * (device == "sim"), sys.executable]
    output = get_command_output(
        *command, EXAMPLES / "train_data_parallel.py", THUNKD_HOST_DEVICES="4" if device == "host" else ""
    )
    parallel_losses, single_losses = np.float64(re.findall(r"loss (\S+) together, (\S+) alone", output)).T
    np.testing.assert_allclose(parallel_losses, single_losses, rtol=1e-4)
    assert output.endswith("cuda:3: 1\n" if device == "sim" else ":3: 1\n")


def test_grpcurl(server, tmp_path):  # noqa: F811
    output = get_command_output(EXAMPLES / "grpcurl.sh", server.address, cwd=tmp_path)
    assert output.splitlines() == ["device: host:0", "cache: miss", "[[1 2 3] [4 5 6]] x [1 10 100] = [321 654]"]
