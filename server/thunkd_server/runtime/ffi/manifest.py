"""The TOML manifests that register FFI handlers and PTX kernels. Reading them loads no code."""

import math
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thunkd.errors import InvalidArgumentError
from thunkd_server.executable.custom_calls import CustomCallRegistration, KernelSignature, encode_registrations

_GRID_DIM_PATTERN = re.compile(r"(\w+)(?: */ *([1-9][0-9]*))?", re.ASCII)
_MAX_THREADS_PER_BLOCK = 1024


@dataclass(frozen=True)
class FfiHandlerEntry:
    library: Path
    host: str  # the symbol for each platform; empty if it has none
    gpu: str
    fills_results: bool


@dataclass(frozen=True)
class PtxKernelEntry:
    ptx: Path
    entry: str
    signature: KernelSignature
    grid: tuple[str, ...]  # each a number or a size's name, perhaps divided by a number
    block: tuple[int, ...]
    shared_bytes: int
    fills_results: bool

    def compute_grid(self, sizes: Mapping[str, int]) -> list[int]:
        """Evaluates `grid` for the symbolic `sizes`. Divisions round up."""
        extents = filter(None, map(_GRID_DIM_PATTERN.fullmatch, self.grid))
        return [
            -(-(int(extent[1]) if extent[1].isdigit() else sizes[extent[1]]) // int(extent[2] or 1))
            for extent in extents
        ]


@dataclass
class CustomCallManifest:
    handlers: dict[str, FfiHandlerEntry] = field(default_factory=dict)
    kernels: dict[str, PtxKernelEntry] = field(default_factory=dict)

    def to_registrations_json(self) -> str:
        """For CompileOptions.custom_calls."""
        registrations = {
            name: CustomCallRegistration(bool(handler.host), bool(handler.gpu))
            for name, handler in self.handlers.items()
        }
        for name, kernel in self.kernels.items():
            registrations[name] = CustomCallRegistration(
                on_host=name in registrations, on_gpu=True, kernel=kernel.signature
            )
        return encode_registrations(registrations)


def read_manifests(paths: Iterable[Path]) -> CustomCallManifest:
    manifest = CustomCallManifest()
    for path in paths:
        try:
            _add_entries(manifest, _TomlTable(tomllib.loads(path.read_text("utf-8-sig")), ""), path.absolute().parent)
        except (OSError, ValueError, RecursionError, InvalidArgumentError) as error:
            raise InvalidArgumentError(f"{path}: {error}") from error
    return manifest


def _add_entries(manifest: CustomCallManifest, root_table: "_TomlTable", base_directory: Path) -> None:
    def add_section(section: str, entries: dict[str, Any], parse_entry: Callable[["_TomlTable", Path], object]) -> None:
        tables = _TomlTable(root_table.pop_value(section, dict, {}), f"{section}.")
        for name in list(tables.values):
            tables.require(name not in entries, name, "is listed twice")
            table = _TomlTable(tables.pop_value(name, dict), f"{section}.{name}.")
            entries[name] = parse_entry(table, base_directory)
            table.reject_unknown_keys()

    add_section("handlers", manifest.handlers, _parse_handler)
    add_section("kernels", manifest.kernels, _parse_kernel)
    root_table.reject_unknown_keys()
    for name, handler in manifest.handlers.items():
        root_table.require(not handler.gpu or name not in manifest.kernels, name, "is both a GPU handler and a kernel")


def _parse_handler(table: "_TomlTable", base_directory: Path) -> FfiHandlerEntry:
    host, gpu = table.pop_value("host", str, ""), table.pop_value("gpu", str, "")
    table.require(host or gpu, "host", "or gpu must name the handler's symbol")
    return FfiHandlerEntry(
        base_directory / table.pop_value("library", str), host, gpu, table.pop_value("fills_results", bool, False)
    )


def _parse_kernel(table: "_TomlTable", base_directory: Path) -> PtxKernelEntry:
    signature = KernelSignature(table.pop_list("operands", str), table.pop_list("results", str))
    size_names = signature.get_size_names()
    grid, block = tuple(map(str, table.pop_list("grid", int, str))), table.pop_list("block", int)
    extents = [_GRID_DIM_PATTERN.fullmatch(extent) for extent in grid]
    is_grid_valid = all(
        match_result and (match_result[1] in size_names or (match_result[1].isdigit() and int(match_result[1])))
        for match_result in extents
    )
    table.require(1 <= len(grid) <= 3 and is_grid_valid, "grid", 'must list 1 to 3 extents such as 8, "n" or "n / 256"')
    is_block_valid = 1 <= len(block) <= 3 and min(block) > 0 and math.prod(block) <= _MAX_THREADS_PER_BLOCK
    table.require(is_block_valid, "block", f"must list 1 to 3 extents, for 1 to {_MAX_THREADS_PER_BLOCK} threads")
    shared_bytes = table.pop_value("shared_bytes", int, 0)
    table.require(0 <= shared_bytes < 2**31, "shared_bytes", "is out of range")
    ptx, entry = base_directory / table.pop_value("ptx", str), table.pop_value("entry", str)
    return PtxKernelEntry(
        ptx, entry, signature, grid, block, shared_bytes, table.pop_value("fills_results", bool, False)
    )


class _TomlTable:
    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        self.values = values
        self._prefix = prefix

    def require(self, condition: object, key: str, message: str) -> None:
        if not condition:
            raise InvalidArgumentError(f"{self._prefix}{key} {message}")

    def pop_value(self, key: str, value_type: type, default: Any = None) -> Any:
        value = self.values.pop(key, default)
        self.require(value is not None, key, "is missing")
        self.require(type(value) is value_type, key, f"must be of type {value_type.__name__}")
        return value

    def pop_list(self, key: str, *value_types: type) -> tuple[Any, ...]:
        items = self.pop_value(key, list)
        names = " or ".join(value_type.__name__ for value_type in value_types)
        self.require(all(type(item) in value_types for item in items), key, f"must list values of type {names}")
        return tuple(items)

    def reject_unknown_keys(self) -> None:
        for key in self.values:
            self.require(False, key, "is not a known key")
