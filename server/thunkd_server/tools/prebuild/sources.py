"""Finds modules in files, directories and XLA dump directories, and names them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from thunkd.errors import InvalidArgumentError, NotFoundError

_MODULE_SUFFIX = re.compile(r"(\.hlo)?\.(hlo|pb|txt|mlir|mlirbc)$", re.IGNORECASE)
_DUMPED_FILE = re.compile(r"module_\d+\.")
_DUMPED_INPUT = re.compile(r"(?P<full>module_\d+\.(?P<short>.+?))\.before_optimizations\.(?P<form>hlo\.pb|txt)")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    names: tuple[str, ...]  # by which clients may request it


def find_sources(paths: Iterable[Path]) -> list[SourceFile]:
    sources: list[SourceFile] = []
    for path in paths:
        if path.is_dir():
            sources += _find_in_directory(path)
        elif path.exists():
            sources += _find_in_xla_dump([path], path.parent) or [_create_source_file(path, path.parent)]
        else:
            raise NotFoundError(f"{path}: no such file or directory")
    return list(dict.fromkeys(sources))


def _find_in_directory(directory: Path) -> list[SourceFile]:
    files = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    sources = _find_in_xla_dump(files, directory)
    dump_directories = {source.path.parent for source in sources}
    for path in files:
        is_dump_artifact = any(
            ancestor.parent in dump_directories and _DUMPED_FILE.match(ancestor.name)
            for ancestor in (path, *path.parents)
        )
        if _MODULE_SUFFIX.search(path.name) and not is_dump_artifact:
            sources.append(_create_source_file(path, directory))
    if not sources:
        raise InvalidArgumentError(
            f"{directory} holds no modules: no file in it ends in .hlo, .pb, .txt, .mlir or .mlirbc"
        )
    return sources


def _find_in_xla_dump(files: list[Path], root: Path) -> list[SourceFile]:
    """XLA dumps many files for a module. Its input is the one "before optimizations"."""
    inputs: dict[str, tuple[Path, str]] = {}
    for path in files:
        if match := _DUMPED_INPUT.fullmatch(path.name):
            prefix = path.parent.relative_to(root)
            full_name, short_name = ((prefix / match[part]).as_posix() for part in ("full", "short"))
            if match["form"] == "hlo.pb" or full_name not in inputs:  # the text form leaves large constants out
                inputs[full_name] = (path, short_name)
    name_counts = Counter(short_name for _, short_name in inputs.values())
    return [
        SourceFile(path, (short_name, full_name) if name_counts[short_name] == 1 else (full_name,))
        for full_name, (path, short_name) in inputs.items()
    ]


def _create_source_file(path: Path, root: Path) -> SourceFile:
    return SourceFile(path, (_MODULE_SUFFIX.sub("", path.relative_to(root).as_posix()),))
