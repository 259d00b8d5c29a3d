"""Command output. Results go to stdout; progress and errors go to stderr.

Names and messages may come from an untrusted module, so they are never parsed as markup and control characters are
escaped.
"""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

EXIT_FAILURE = 1
EXIT_USAGE = 2

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def print_line(text: str) -> None:
    print(escape_control_characters(text.removesuffix("\n")))


def print_to_stderr(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    # In a pipe a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_rows(
    rows: Sequence[Mapping[str, object]], format_cell: Callable[[str, Any], object] = lambda _, value: value
) -> None:
    """Prints a table headed by the rows' keys. `format_cell` formats a value, given its key."""
    if rows:
        headings = [key.replace("_", " ") for key in rows[0]]
        print_table(headings, ([format_cell(key, value) for key, value in row.items()] for row in rows))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{3 if size < 999 else 4}g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def format_truncated_list(items: Sequence[str], max_items: int = 8) -> str:
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return (", ".join(items[:max_items]) or "none") + suffix


@contextlib.contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[str], None]]:
    """Yields a function to call after each step: it moves a bar on a terminal, and prints a line in a log."""
    if not sys.stderr.isatty():
        steps = iter(range(1, (total or 0) + 1))
        yield lambda step: print_to_stderr(f"[{next(steps)}/{total}] {step}") if total else None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    bar = (BarColumn(), MofNCompleteColumn()) if total else (SpinnerColumn(),)
    columns = (description, *bar, TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("", total=total)
        yield lambda step: display.update(task, advance=1, description=escape_control_characters(step))
