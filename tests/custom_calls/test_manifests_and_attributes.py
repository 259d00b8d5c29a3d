"""Parsing of custom call manifests and of FFI attributes, without a server."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.run import assert_executable_matches, compile_hlo, get_device, run_executable
from thunkd.errors import InvalidArgumentError, InvalidModuleError, LimitError, UnsupportedError
from thunkd_server.cache.keys import compute_cache_key
from thunkd_server.compiler.passes.custom_call_rewriter.ffi_attributes import encode_attributes
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.runtime.ffi.manifest import read_manifests
from thunkd_server.runtime.ffi.registration import register_custom_calls

EXAMPLES = Path(__file__).parents[2] / "examples" / "custom_calls"
KERNEL_MANIFEST = (
    (EXAMPLES / "center_rows.toml").read_text().replace('"center_rows.ptx"', f'"{EXAMPLES}/center_rows.ptx"')
)
HANDLER_MANIFEST = (EXAMPLES / "rotate.toml").read_text()

CENTER_SLICE_MODULE = """HloModule m
ENTRY e {
  a = f32[9,20] parameter(0)
  rows = f32[5,20] slice(a), slice={[2:7], [0:20]}
  ROOT r = f32[5,20] custom-call(rows), custom_call_target="center_rows"
}"""


@pytest.fixture
def manifest_of(tmp_path):
    def read(text):
        (tmp_path / "calls.toml").write_text(text)
        return read_manifests([tmp_path / "calls.toml"])

    return read


@pytest.fixture
def installed(manifest_of, monkeypatch):
    """Installs a manifest on the GPU for one test, and gives the options that compile for it."""
    target = get_device("sim").target
    from thunkd_server.runtime.cuda import custom_calls

    monkeypatch.setattr(custom_calls, "CUSTOM_CALL_REGISTRY", dict(custom_calls.CUSTOM_CALL_REGISTRY))

    def installed(text):
        register_custom_calls(manifest_of(text), target)
        return CompileOptions(custom_calls=manifest_of(text).to_registrations_json())

    return installed


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[handlers", "calls.toml: Expected"),
        ("handlers = 3", "handlers must be of type dict"),
        ("[handler.a]", "handler is not a known key"),
        ('[handlers.a]\nlibrary = "a.so"', "handlers.a.host or gpu must"),
        ('[handlers.a]\nhost = "A"', "handlers.a.library is missing"),
        (HANDLER_MANIFEST + "shared = 3", "handlers.rotate.shared is not a known key"),
        (HANDLER_MANIFEST.replace("rotate]", "center_rows]") + KERNEL_MANIFEST, "both a GPU handler and a kernel"),
        (KERNEL_MANIFEST.replace("f32[rows,columns]", "float[rows]"), "no array type"),
        (KERNEL_MANIFEST.replace('["rows"]', '["depth"]'), "grid must list"),
        (KERNEL_MANIFEST.replace('["rows"]', '["rows / 0"]'), "grid must list"),
        (KERNEL_MANIFEST.replace("[64]", "[64, 32]"), "block must list"),
        (KERNEL_MANIFEST.replace("[64]", '["64"]'), "block must list values of type int"),
        (KERNEL_MANIFEST.replace("256", "-1"), "shared_bytes is out of range"),
    ],
)
def test_a_manifest_error_names_its_key(manifest_of, text, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        manifest_of(text)


def test_a_target_cannot_be_listed_twice():
    with pytest.raises(InvalidArgumentError, match="rotate is listed twice"):
        read_manifests([EXAMPLES / "rotate.toml"] * 2)


def test_a_grid_rounds_up(manifest_of):
    kernel = manifest_of(KERNEL_MANIFEST.replace('["rows"]', '["columns / 256", "rows", 2]')).kernels["center_rows"]
    assert kernel.compute_grid({"rows": 7, "columns": 513}) == [3, 7, 2]


def test_the_cache_key_depends_on_signatures_and_not_on_library_paths(manifest_of):
    def get_key(text):
        return compute_cache_key(
            "f" * 64, Target("sm_90"), CompileOptions(custom_calls=manifest_of(text).to_registrations_json())
        )

    only_on_host = HANDLER_MANIFEST.replace('gpu = "RotateOnGpu"', "")
    assert (
        len(
            {
                get_key(""),
                get_key(HANDLER_MANIFEST),
                get_key(only_on_host),
                get_key(KERNEL_MANIFEST),
                get_key(KERNEL_MANIFEST.replace("f32", "f64")),
            }
        )
        == 5
    )
    assert get_key(HANDLER_MANIFEST + KERNEL_MANIFEST) == get_key(
        KERNEL_MANIFEST.replace("[64]", "[32]") + HANDLER_MANIFEST.replace("librotate", "other")
    )
    assert get_key("") == compute_cache_key("f" * 64, Target("sm_90"), CompileOptions())


def test_a_kernel_runs_on_a_slice_after_a_save_and_load(installed):
    a = np.random.default_rng(0).standard_normal((9, 20), np.float32)
    executable = compile_hlo(CENTER_SLICE_MODULE, "sim", installed(KERNEL_MANIFEST))
    assert [thunk.kind for thunk in executable.thunks.walk() if not thunk.get_children()] == ["library"]
    assert_executable_matches(executable, [a], [a[2:7] - a[2:7].mean(axis=1, keepdims=True)], "sim", reload=True)


def test_results_are_zeroed_unless_fills_results_is_set(installed):
    options = installed(KERNEL_MANIFEST.replace("fills_results = true", "").replace('["rows"]', "[1]"))
    a = np.arange(180, dtype=np.float32).reshape(9, 20)
    ((result,),) = run_executable(compile_hlo(CENTER_SLICE_MODULE, "sim", options), [a], "sim")
    assert result[0].all()
    assert not result[1:].any()


def test_an_executable_for_another_signature_is_rejected_at_load(installed):
    executable = compile_hlo(CENTER_SLICE_MODULE, "sim", installed(KERNEL_MANIFEST))
    installed(KERNEL_MANIFEST.replace("f32", "f64"))
    with pytest.raises(InvalidModuleError, match="the kernel takes"):
        get_device("sim").load(executable)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (KERNEL_MANIFEST.replace("columns", "20"), "must take 3 64-bit parameters"),
        (KERNEL_MANIFEST.replace('entry = "center_rows"', 'entry = "center"'), "has no entry center"),
        (KERNEL_MANIFEST.replace(".ptx", ".missing"), "cannot read"),
    ],
)
def test_a_kernel_that_does_not_match_its_manifest_is_rejected(installed, text, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        installed(text)


def test_attributes_keep_their_types_and_bytes():
    config = (
        rb'{a = array<i16: 1, -2>, b = array<f32>, c = "\FF\00", d = 3, e = dense<[0x7FC00000, 1.0]> : tensor<2xf32>}'
    )
    assert encode_attributes(config) == {
        "a": ["array", "0100feff", "s16"],
        "b": ["array", "", "f32"],
        "c": ["string", "ff00"],
        "d": ["scalar", "0300000000000000", "s64"],
        "e": ["array", "0000c07f0000803f", "f32"],
    }


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ("{a = [1, 2]}", UnsupportedError),
        ("{a = 1.0 : f16}", UnsupportedError),
        ("{a = 300 : i8}", InvalidModuleError),
        ("{a = dense<[1, 2]> : tensor<3xi32>}", InvalidModuleError),
        ("{a = dense<[[1], 2]> : tensor<2xi32>}", InvalidModuleError),
        ('{a = dense<"0x123"> : tensor<2xi32>}', InvalidModuleError),
        ("{a = array<i32: {}>}", InvalidModuleError),
        ('{"a": 1}', InvalidModuleError),
        ("{a = dense<1> : tensor<99999999999xi64>}", LimitError),
        ("{a = " * 40 + "1" + "}" * 40, LimitError),
    ],
)
def test_attributes_that_cannot_be_passed_are_rejected(config, error):
    with pytest.raises(error):
        encode_attributes(config.encode())
