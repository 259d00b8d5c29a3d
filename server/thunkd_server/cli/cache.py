"""`thunkd cache`."""

import contextlib
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thunkd.errors import CorruptExecutableError, InvalidArgumentError, NotFoundError
from thunkd_server.cli import options, output

if TYPE_CHECKING:
    from thunkd_server.cache.bundle import Bundle
    from thunkd_server.cache.disk import DiskTier

app = typer.Typer(
    help="List, verify, prune, export and import the disk cache. It is safe while servers run.", no_args_is_help=True
)

OptionalBundle = Annotated[
    Path | None, typer.Argument(metavar="BUNDLE", help="Look at this bundle instead of the cache.")
]

_SECONDS_PER_DAY = 86_400
_UNLIMITED_BYTES = 1 << 62


@app.command("list")
def list_entries(
    bundle: OptionalBundle = None, cache_dir: options.CacheDir = None, as_json: options.Json = False
) -> None:
    """List the executables in the cache or in a bundle. A stale one was built by another version of the compiler."""
    rows = _list_bundle_rows(bundle) if bundle else _list_cache_rows(_open_disk_tier(cache_dir))
    if as_json:
        output.print_json(rows)
        return
    output.print_rows(rows, _format_cell)
    total = bundle.stat().st_size if bundle else sum(row["size"] for row in rows)
    output.print_line(f"{output.format_count(len(rows), 'executable')}, {output.format_size(total)}")


@app.command()
def verify(
    bundle: OptionalBundle = None,
    keys: options.PublicKeys = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Check every entry of the cache or of a bundle against its digest. Exits with 1 if one is damaged."""
    if keys and not bundle:
        raise InvalidArgumentError("--key checks the signature of a bundle; name one")
    with output.show_progress("Verifying"):
        checked_count, corrupt = (
            _verify_bundle(bundle, keys) if bundle else _verify_disk_tier(_open_disk_tier(cache_dir))
        )
    if as_json:
        output.print_json({"checked": checked_count, "damaged": corrupt, "signature_checked": bool(keys)})
    else:
        for problem in corrupt:
            output.print_line(f"damaged: {problem}")
        signature = "; the signature is good" if keys else ""
        output.print_line(
            f"{output.format_count(checked_count, 'executable')} checked, {len(corrupt)} damaged{signature}"
        )
    if corrupt:
        raise typer.Exit(output.EXIT_FAILURE)


@app.command()
def prune(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used down to this, such as 10GiB.")
    ] = None,
    unused_days: Annotated[float | None, typer.Option(min=0, help="Remove what was not used for this long.")] = None,
    stale: Annotated[bool, typer.Option("--stale", help="Remove what other versions of the compiler built.")] = False,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Remove damaged entries, and whatever else the options name."""
    from thunkd_server.cache.import_export import find_corrupt_aliases, iter_cached_executables
    from thunkd_server.cache.keys import ALIAS_SUFFIX
    from thunkd_server.cache.settings import parse_size

    limit = _UNLIMITED_BYTES if max_size is None else parse_size(max_size)
    disk = _open_disk_tier(cache_dir)
    states_to_remove = {"damaged", "stale"} if stale else {"damaged"}
    with output.show_progress("Pruning"):
        removed = [cached.file for cached in iter_cached_executables(disk) if cached.state in states_to_remove]
        removed += find_corrupt_aliases(disk)
        for file in removed:
            disk.discard(file.key)
        removed += disk.prune_entries(limit, 0 if unused_days is None else time.time() - unused_days * _SECONDS_PER_DAY)
    count = sum(not file.key.endswith(ALIAS_SUFFIX) for file in removed)
    freed_bytes = sum(file.size for file in removed)
    if as_json:
        output.print_json({"removed": count, "freed_bytes": freed_bytes})
    else:
        output.print_line(
            f"removed {output.format_count(count, 'executable')}, freeing {output.format_size(freed_bytes)}"
        )


@app.command()
def export(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle to write.")],
    target: Annotated[list[str] | None, typer.Option("--target", "-t", help="Only this target. Repeatable.")] = None,
    sign: options.SigningKey = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Write the cache's current executables to a bundle. Clients find them by module: a cache keeps no names."""
    from thunkd_server.cache.bundle import create_bundle
    from thunkd_server.cache.import_export import export_to_bundle
    from thunkd_server.cache.signing import read_private_key
    from thunkd_server.cli.targets import parse_target

    options.check_outputs([bundle], inputs=[sign] if sign else [])
    key = read_private_key(sign) if sign else None
    with create_bundle(bundle) as writer, output.show_progress("Exporting"):
        export_to_bundle(writer, _open_disk_tier(cache_dir), [parse_target(name) for name in target or ()])
        if not writer.entries:
            raise NotFoundError("the cache holds nothing to export; see `thunkd cache list`")
        writer.write_bundle(key)
    if as_json:
        output.print_json({"bundle": str(bundle), "exported": len(writer.entries)})
    else:
        output.print_line(f"wrote {output.format_count(len(writer.entries), 'executable')} to {bundle}")


@app.command("import")
def import_bundle(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle to read.")],
    keys: options.PublicKeys = None,
    cache_dir: options.CacheDir = None,
    as_json: options.Json = False,
) -> None:
    """Copy a bundle's executables into the cache. They are native code: import only what you trust."""
    from thunkd_server.cache.import_export import import_from_bundle

    with _open_bundle(bundle, keys) as open_bundle, output.show_progress("Importing"):
        stored_count = import_from_bundle(open_bundle, _open_disk_tier(cache_dir, create=True))
    if as_json:
        output.print_json({"imported": stored_count, "failed": len(open_bundle.entries) - stored_count})
    else:
        output.print_line(f"imported {stored_count} of {output.format_count(len(open_bundle.entries), 'executable')}")
    if stored_count < len(open_bundle.entries):
        raise typer.Exit(output.EXIT_FAILURE)


def _open_disk_tier(directory: Path | None, create: bool = False) -> "DiskTier":
    from thunkd_server.cache.disk import DiskTier
    from thunkd_server.cache.settings import get_default_directory

    if directory and not create and not directory.is_dir():
        raise NotFoundError(f"{directory}: no such directory")
    # No size limit: the servers that use the directory enforce it.
    return DiskTier(directory or get_default_directory(), _UNLIMITED_BYTES)


def _open_bundle(path: Path, keys: list[Path] | None = None) -> "contextlib.closing[Bundle]":
    from thunkd_server.cache.bundle import Bundle
    from thunkd_server.cache.signing import read_public_key

    return contextlib.closing(Bundle(path, [read_public_key(key) for key in keys or ()]))


def _list_cache_rows(disk: "DiskTier") -> list[dict[str, Any]]:
    from thunkd_server.cache.import_export import iter_cached_executables
    from thunkd_server.cache.keys import parse_cache_key
    from thunkd_server.cli.targets import format_target

    return [
        {
            "fingerprint": parse_cache_key(cached.file.key).fingerprint,
            "target": cached.target and format_target(cached.target),
            "deterministic": parse_cache_key(cached.file.key).deterministic,
            "size": cached.file.size,
            "last_used": datetime.fromtimestamp(cached.file.last_used, UTC).isoformat(timespec="seconds"),
            "state": cached.state,
        }
        for cached in iter_cached_executables(disk)
    ]


def _list_bundle_rows(path: Path) -> list[dict[str, Any]]:
    from thunkd_server.cli.targets import format_target

    with _open_bundle(path) as bundle:
        return [
            {
                "names": entry.names,
                "fingerprint": entry.fingerprint,
                "target": format_target(entry.target),
                "deterministic": entry.deterministic,
                "kernels": len(entry.kernels),
                "size": sum(map(bundle.get_blob_size, entry.blobs)),
            }
            for entry in sorted(bundle.entries, key=lambda entry: entry.names)
        ]


def _format_cell(column: str, value: Any) -> str:
    match column:
        case _ if value is None:
            return "-"
        case "names":
            return ", ".join(value) or "-"
        case "fingerprint":
            return value[:12]
        case "deterministic":
            return "yes" if value else "no"
        case "size":
            return output.format_size(value)
    return str(value)


def _verify_disk_tier(disk: "DiskTier") -> tuple[int, list[str]]:
    from thunkd_server.cache.import_export import find_corrupt_aliases, iter_cached_executables

    states = {cached.file.key: cached.state for cached in iter_cached_executables(disk)}
    corrupt = [key for key, state in states.items() if state == "damaged"]
    return len(states), corrupt + [file.key for file in find_corrupt_aliases(disk)]


def _verify_bundle(path: Path, keys: list[Path] | None) -> tuple[int, list[str]]:
    corrupt = []
    with _open_bundle(path, keys) as bundle:
        for entry in bundle.entries:
            try:
                entry.load_executable()
            except CorruptExecutableError as error:
                corrupt.append(f"{', '.join(entry.names) or entry.fingerprint} for {entry.target.name}: {error}")
    return len(bundle.entries), corrupt
