import json
from dataclasses import dataclass

import pytest

from thunkd_server.cli.main import main


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def thunkd(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in `tmp_path`, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.delenv("THUNKD_CACHE_DIR", raising=False)

    def thunkd(*arguments, code=0):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.code == code, result
        return result

    return thunkd


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
