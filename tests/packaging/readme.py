"""The README's examples, and running a program as a user would."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def extract_python_blocks(markdown):
    return re.findall(r"^```python\n(.*?)^```", markdown, flags=re.MULTILINE | re.DOTALL)


def get_readme_examples():
    """Returns the Python blocks of the README's first section."""
    return extract_python_blocks(re.split(r"^## ", (ROOT / "README.md").read_text(), flags=re.MULTILINE)[1])


def get_command_output(*command, cwd=None, **environment):
    """Runs `command`, asserts that it succeeds and returns its stdout. THUNKD_* and PYTHONPATH are not inherited."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("THUNKD_", "PYTHONPATH"))}
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def parse_floats(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d*", text)]


def check_first_example(output):
    np.testing.assert_allclose(parse_floats(output), np.arange(4) * np.tanh(np.arange(4)), rtol=1e-5)


def check_jax_example(output):
    np.testing.assert_allclose(parse_floats(output), [8 * np.tanh(8)], rtol=1e-5)
