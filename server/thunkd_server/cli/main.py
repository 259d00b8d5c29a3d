"""The `thunkd` command. Only the module of the requested command is imported, so it starts quickly."""

import importlib
import importlib.metadata
import json
import sys
from typing import Annotated, NoReturn

import typer

from thunkd import errors
from thunkd.coroutines import convert_memory_error
from thunkd_server.cli.output import EXIT_FAILURE, EXIT_USAGE, print_to_stderr

# Each command, and the function (or group of commands) that it names in a module of this package.
COMMANDS = {
    "serve": "serve:serve",
    "run": "run:run",
    "compile": "compile:compile_file",
    "inspect": "inspect:inspect",
    "tune": "tune:tune",
    "doctor": "doctor:doctor",
    "prebuild": "prebuild:prebuild",
    "cache": "cache:app",
}

_USAGE_ERRORS = (
    errors.InvalidArgumentError,
    errors.InvalidModuleError,
    errors.UnsupportedError,
    errors.NotFoundError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"thunkd {importlib.metadata.version('thunkd')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Compile XLA HLO to GPU thunks, cache the executables and run them.

    Exit codes: 0 for success, 1 if the work failed, 2 for a mistake in the command or its input, 130 if interrupted.
    """


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
    )
    app.callback()(_root)
    command_names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
    for name in command_names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(importlib.import_module(f"thunkd_server.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        build_app(arguments)(arguments, prog_name="thunkd")
    except (errors.Error, OSError) as error:
        _exit_with_error(error, as_json="--json" in arguments)
    except MemoryError as error:
        _exit_with_error(convert_memory_error(error), as_json="--json" in arguments)
    except ModuleNotFoundError as error:
        if sys.platform == "linux":
            raise
        reason = f"this command needs Linux ({error}); on this system thunkd is the Python client alone"
        _exit_with_error(errors.UnsupportedError(reason), as_json="--json" in arguments)


def _exit_with_error(error: Exception, as_json: bool) -> NoReturn:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    if as_json:
        error_class = errors.get_public_class(error) if isinstance(error, errors.Error) else type(error)
        print(json.dumps({"error": {"type": error_class.__name__, "message": message}}))
    print_to_stderr(f"error: {message}")
    sys.exit(EXIT_USAGE if isinstance(error, _USAGE_ERRORS) else EXIT_FAILURE)


if __name__ == "__main__":
    main()
