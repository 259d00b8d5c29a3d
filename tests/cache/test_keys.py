import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import thunkd_server
from tests.cache.samples import DEFAULT_OPTIONS, SM_90, make_digest
from thunkd.errors import InvalidArgumentError
from thunkd_server.cache import keys
from thunkd_server.cache.settings import parse_size
from thunkd_server.executable.target import CompileOptions, Target


def test_key_covers_module_target_options_and_compiler(monkeypatch):
    variants = [
        keys.compute_cache_key(make_digest(1), SM_90, DEFAULT_OPTIONS),
        keys.compute_cache_key(make_digest(2), SM_90, DEFAULT_OPTIONS),
        keys.compute_cache_key(make_digest(1), Target("sm_80"), DEFAULT_OPTIONS),
        keys.compute_cache_key(make_digest(1), Target("host", "x86_64", "znver4", ("avx",)), DEFAULT_OPTIONS),
        keys.compute_cache_key(make_digest(1), Target("host", "x86_64", "znver4", ("avx", "avx2")), DEFAULT_OPTIONS),
        keys.compute_cache_key(make_digest(1), SM_90, CompileOptions(deterministic=True)),
    ]
    assert keys.compute_cache_key(make_digest(1), Target("sm_90"), CompileOptions()) == variants[0]
    monkeypatch.setattr(keys, "get_compiler_version", lambda: make_digest("next"))
    variants.append(keys.compute_cache_key(make_digest(1), SM_90, DEFAULT_OPTIONS))
    assert len(set(variants)) == len(variants)


def test_compiler_version_follows_the_compilers_sources_alone(tmp_path, monkeypatch):
    copy = tmp_path / "thunkd_server"
    shutil.copytree(Path(thunkd_server.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(thunkd_server, "__file__", str(copy / "__init__.py"))
    version = keys.get_compiler_version.__wrapped__
    original = version()
    (copy / "service" / "__init__.py").write_text("# changed")
    assert version() == original
    (copy / "compiler" / "codegen" / "__init__.py").write_text("# changed")
    assert version() != original


def test_cache_and_bundles_import_no_compiler():
    script = """
import sys
import thunkd_server.cache.bundle_set, thunkd_server.cache.tiered_cache
thunkd_server.cache.keys.get_compiler_version()
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"llvmlite", "obstore", "thunkd_server.hlo", "thunkd_server.compiler"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("4096", 4096), ("500MB", 500_000_000), ("1.5 GiB", 3 << 29), ("20gi", 20 << 30)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "lots", "5 parsecs"])
def test_bad_sizes(text):
    with pytest.raises(InvalidArgumentError, match="is not a size"):
        parse_size(text)
