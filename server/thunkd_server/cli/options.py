"""The options that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from thunkd.errors import InvalidArgumentError

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Make scatter-add repeat bit for bit, and choose nothing by timing.")
]
NoAutotune = Annotated[bool, typer.Option("--no-autotune", help="Let the performance model choose every kernel.")]
DisabledFamilies = Annotated[
    list[str] | None,
    typer.Option("--disable-family", metavar="NAME", help="Use no kernel of this family, such as cudnn. Repeatable."),
]
RemoteCache = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="THUNKD_REMOTE_CACHE", help="The servers' shared cache, with their autotune database."
    ),
]
RemoteCacheSecret = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", envvar="THUNKD_REMOTE_CACHE_SECRET_FILE", help="The secret that authenticates its entries."
    ),
]
ModuleFile = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="HLO text, a serialized HloModuleProto, or StableHLO.", show_default=False),
]
CacheDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", envvar="THUNKD_CACHE_DIR", help="The disk cache.", show_default="~/.cache/thunkd"),
]
SigningKey = Annotated[
    Path | None, typer.Option("--sign", metavar="KEY", help="Sign the bundle with this Ed25519 private key (PEM).")
]
PublicKeys = Annotated[
    list[Path] | None,
    typer.Option("--key", metavar="KEY", help="Require a signature by this Ed25519 public key (PEM). Repeatable."),
]

TARGET_HELP = (
    "sm_80, sm_86, sm_89, sm_90, sm_100, sm_120; host for this machine's CPU; "
    "or x86-64, x86-64-v2, x86-64-v3, x86-64-v4 for any CPU of that level."
)
OneTarget = Annotated[
    str | None, typer.Option("--target", "-t", help=TARGET_HELP, show_default="that of the default device")
]


def check_outputs(outputs: Iterable[Path | None], inputs: Sequence[Path] = ()) -> None:
    """Rejects, before any work is done, an output path that is unwritable or would overwrite one of `inputs`."""
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgumentError(
                f"cannot write {path}: it is a directory, or its parent directory does not exist"
            )
        if path.exists() and any(path.samefile(other) for other in inputs):
            raise InvalidArgumentError(f"{path} is an input, and would be overwritten")
