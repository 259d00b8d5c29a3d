import sys

from tests.packaging.readme import (
    ROOT,
    check_first_example,
    check_jax_example,
    extract_python_blocks,
    get_command_output,
    get_readme_examples,
)


def test_the_first_section_runs(tmp_path):
    for block, check in zip(get_readme_examples(), [check_first_example, check_jax_example], strict=True):
        check(get_command_output(sys.executable, "-c", block, cwd=tmp_path))


def test_the_manual_runs_on_the_server_that_the_environment_names(server, tmp_path):
    launches = server.get_metric("requests_total", rpc="Launch")
    code = "\n".join(extract_python_blocks((ROOT / "docs/jax.md").read_text()))
    output = get_command_output(sys.executable, "-c", code, cwd=tmp_path, THUNKD_ADDRESS=server.address)
    assert output.startswith("[1. 2. 3.]\nStats(")
    assert (tmp_path / "step.pb").stat().st_size > 0
    assert server.get_metric("requests_total", rpc="Launch") == launches + 100
