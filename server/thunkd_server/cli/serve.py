"""`thunkd serve`. Its options are made from the fields of Settings."""

import inspect
import tomllib
import typing
from pathlib import Path
from typing import Annotated, Any

import typer

from thunkd.errors import InvalidArgumentError
from thunkd_server.cache.settings import get_default_directory
from thunkd_server.cli.output import format_size
from thunkd_server.service.settings import SETTING_FIELDS, ByteSize, Settings


def serve(config: Path | None, **flags: Any) -> None:
    """Run the server.

    A flag wins over its environment variable, and that over the TOML file, whose keys are the flags' names.
    """
    overrides = {name: value for name, value in flags.items() if value not in (None, [])}
    settings = Settings.from_dict({"cache_dir": get_default_directory(), **_read_config(config), **overrides})

    from thunkd_server.service import bootstrap

    bootstrap.run_server(settings)


def _read_config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: {error}") from error
    return {key.replace("-", "_"): value for key, value in values.items()}


def _create_parameter(name: str, value_type: Any, **option: Any) -> inspect.Parameter:
    """None stands for an option that was not given."""
    declaration = typer.Option(f"--{name.replace('_', '-')}", envvar=f"THUNKD_{name.upper()}", **option)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value_type | None, declaration]
    )


def _create_setting_parameter(name: str) -> inspect.Parameter:
    value_type, info = SETTING_FIELDS[name]
    default, metavar = getattr(Settings, name), None
    if value_type is ByteSize:
        value_type, metavar, default = str, "SIZE", default and format_size(default)
    elif typing.get_origin(value_type) is tuple:
        value_type = list[typing.get_args(value_type)[0]]  # type: ignore[misc]
    default_text = str(default) if default else False
    return _create_parameter(
        name, value_type, help=info.help, metavar=metavar, show_default=default_text, rich_help_panel=info.group
    )


_PARAMETERS = [
    _create_parameter("config", Path, help="A TOML file of settings."),
    *map(_create_setting_parameter, SETTING_FIELDS),
]
serve.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
