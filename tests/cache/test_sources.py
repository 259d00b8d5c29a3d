import pytest

from thunkd.errors import InvalidArgumentError, NotFoundError
from thunkd_server.tools.prebuild.sources import find_sources


def get_source_names(directory, *files):
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return {source.path.relative_to(directory).as_posix(): source.names for source in find_sources([directory])}


def test_a_module_is_named_by_its_relative_path(tmp_path):
    files = ["a.hlo", "gpt/step.v2.hlo.pb", "gpt/init.TXT", "README.md", ".git/b.txt", "gpt/._step.hlo"]
    assert get_source_names(tmp_path, *files) == {
        "a.hlo": ("a",),
        "gpt/init.TXT": ("gpt/init",),
        "gpt/step.v2.hlo.pb": ("gpt/step.v2",),
    }


def test_a_dump_directory_gives_each_modules_input_once(tmp_path):
    assert get_source_names(
        tmp_path,
        "module_0001.jit_step.before_optimizations.txt",
        "module_0001.jit_step.before_optimizations.hlo.pb",
        "module_0001.jit_step.cpu_after_optimizations.txt",
        "module_0001.jit_step.cpu_after_optimizations-buffer-assignment.txt",
        "module_0001.jit_step/topology.pb",
        "module_0003.jit_add.before_optimizations.txt",
        "module_0005.jit_add.before_optimizations.txt",
    ) == {
        "module_0001.jit_step.before_optimizations.hlo.pb": ("jit_step", "module_0001.jit_step"),
        "module_0003.jit_add.before_optimizations.txt": ("module_0003.jit_add",),
        "module_0005.jit_add.before_optimizations.txt": ("module_0005.jit_add",),
    }


def test_a_named_file_is_taken_whatever_its_suffix(tmp_path):
    (tmp_path / "model.bin").touch()
    assert [source.names for source in find_sources([tmp_path / "model.bin"] * 2)] == [("model.bin",)]


def test_nothing_to_build_is_an_error(tmp_path):
    with pytest.raises(InvalidArgumentError, match="holds no modules"):
        find_sources([tmp_path])
    with pytest.raises(NotFoundError, match="no such file or directory"):
        find_sources([tmp_path / "missing"])
