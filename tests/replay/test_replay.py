import pytest

from tests.replay.compare import list_differences
from tests.replay.record import TARGETS, record_module

MODULE = "HloModule m\nENTRY main {{\n  x = f32[64] parameter(0)\n  ROOT y = f32[64] {}(x)\n}}"


@pytest.mark.parametrize(("target_name", "code_marker"), [("sm_90", ".entry kernel_"), ("host", "define ")])
def test_a_recording_holds_thunks_and_code_and_follows_the_module(target_name, code_marker):
    first, again, other = (
        record_module(MODULE.format(opcode).encode(), TARGETS[target_name]) for opcode in ("abs", "abs", "negate")
    )
    assert "kernel 'loop: abs'" in first and code_marker in first
    assert first == again != other


def test_changed_and_missing_recordings_are_listed(tmp_path):
    for path, text in {"a/same": "1", "b/same": "1", "a/changed": "1", "b/changed": "2", "b/added": "1"}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    assert list_differences(tmp_path / "a", tmp_path / "b") == ["added", "changed"]
