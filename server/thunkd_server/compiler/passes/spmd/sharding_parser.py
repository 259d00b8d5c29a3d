"""Parses the shardings that JAX emits: Shardy's, which name mesh axes, and XLA's OpSharding, which lists devices."""

import math
import re

import numpy as np

from thunkd.errors import InvalidArgumentError, InvalidModuleError, LimitError
from thunkd.sharding import REPLICATED, Sharding
from thunkd_server.compiler.passes.hlo_query import create_unsupported_error
from thunkd_server.executable.collectives import MAX_DEVICES
from thunkd_server.hlo import attributes
from thunkd_server.hlo.ir import Instruction, Module, ShardingAnnotations

Mesh = dict[str, int]
"""The size of each axis. Devices are numbered over them in row-major order."""

_NAME_PATTERN = r'"[^"]*+"'
_AXIS_PATTERN = re.compile(rf"({_NAME_PATTERN})=(\d{{1,9}})")
_AXES_PATTERN = rf'\[((?:{_NAME_PATTERN}|[^]"])*+)\]'
_NAMED_MESH_PATTERN = re.compile(rf"\b(\w++) = #sdy\.mesh<{_AXES_PATTERN}([^>]*+)>")
_SHARDING_PATTERN = re.compile(rf"<(?:@(\w++)|mesh<{_AXES_PATTERN}>), {_AXES_PATTERN}(, unreduced)?")
_DIMENSION_PATTERN = re.compile(rf'\{{((?:{_NAME_PATTERN}|[^}}{{"])*+)\}}')


def check_device_count(count: int) -> int:
    if count > MAX_DEVICES:
        raise LimitError(f"the module is for {count} devices; the limit is {MAX_DEVICES}")
    return count


def get_shardy_attribute(annotations: ShardingAnnotations | None, name: str) -> str:
    return dict(annotations.shardy).get(f"xla.sdy.{name}", "") if annotations else ""


def _parse_mesh(axes: str) -> Mesh:
    mesh = {name: int(size) for name, size in _AXIS_PATTERN.findall(axes)}
    if 0 in mesh.values():
        raise InvalidModuleError("an axis of a mesh is empty")
    count = 1
    for size in mesh.values():
        count = check_device_count(count * size)
    return {name: size for name, size in mesh.items() if size > 1}


class ShardingParser:
    """Parses the shardings of one module. `device_counts` collects the device count of each parsed sharding."""

    def __init__(self, module: Module) -> None:
        self.device_counts: set[int] = set()
        mesh_matches = _NAMED_MESH_PATTERN.findall(get_shardy_attribute(module.annotations, "meshes"))
        self._meshes = {name: (axes, bool(device_order)) for name, axes, device_order in mesh_matches}

    def is_sharded(self, instruction: Instruction) -> bool:
        """Whether `instruction` is annotated with a tiled sharding."""
        annotations = instruction.annotations
        if annotations is None:
            return False
        if annotations.sharding and _is_tiled(annotations.sharding):
            return True
        return any(
            name in self._resolve_mesh(instruction, match)
            for match in _SHARDING_PATTERN.finditer(get_shardy_attribute(annotations, "sharding"))
            for name in re.findall(_NAME_PATTERN, match[3])
        )

    def parse_shard_map_shardings(self, call: Instruction, attribute: str) -> list[Sharding]:
        """Returns the sharding of each array of `call`, a custom call at a shard_map boundary."""
        manual_axes = set(re.findall(_NAME_PATTERN, get_shardy_attribute(call.annotations, "manual_axes")))
        shardings = []
        for match in _SHARDING_PATTERN.finditer(get_shardy_attribute(call.annotations, attribute)):
            mesh = self._resolve_mesh(call, match)
            if automatic_axes := [name for name in mesh if name not in manual_axes]:
                reason = f"the shard_map leaves the axis {automatic_axes[0]} to automatic partitioning"
                raise create_unsupported_error(call, f"{reason}, which is not supported")
            if mesh and (match[4] or ":" in re.sub(_NAME_PATTERN, "", match[3])):
                raise create_unsupported_error(call, "a sharding with unreduced axes or parts of axes is not supported")
            self.device_counts.add(math.prod(mesh.values()))
            dimensions = [re.findall(_NAME_PATTERN, axes) for axes in _DIMENSION_PATTERN.findall(match[3])]
            shardings.append(_build_mesh_sharding(call, mesh, dimensions))
        return shardings

    def parse_op_sharding(self, instruction: Instruction) -> Sharding:
        """Converts the XLA OpSharding annotation of `instruction`."""
        sharding = instruction.annotations and instruction.annotations.sharding
        if not sharding or sharding.kind == "replicated":
            return REPLICATED
        if sharding.kind != "tiled" or set(sharding.subgroups) - {"replicated"}:
            raise create_unsupported_error(
                instruction, "its sharding needs automatic partitioning, which is not supported"
            )
        self.device_counts.add(check_device_count(len(sharding.devices)))
        tiles = _get_data_tiles(sharding)
        replication_factor = len(sharding.devices) // math.prod(tiles)
        return _create_sharding(instruction, tiles, np.argsort(sharding.devices) // replication_factor)

    def _resolve_mesh(self, instruction: Instruction, sharding: re.Match[str]) -> Mesh:
        axes, has_device_order = self._meshes.get(sharding[1], ("", False)) if sharding[1] else (sharding[2], False)
        mesh = _parse_mesh(axes)
        if mesh and has_device_order:
            raise create_unsupported_error(instruction, "a mesh with its own order of devices is not supported")
        return mesh


def _get_data_tiles(sharding: attributes.OpSharding) -> tuple[int, ...]:
    return sharding.tiles[: len(sharding.tiles) - len(sharding.subgroups)]


def _is_tiled(sharding: attributes.OpSharding) -> bool:
    return math.prod(_get_data_tiles(sharding)) > 1 or any(map(_is_tiled, sharding.elements))


def _build_mesh_sharding(call: Instruction, mesh: Mesh, dimensions: list[list[str]]) -> Sharding:
    if not mesh:
        return REPLICATED
    coordinates = dict(zip(mesh, np.indices(tuple(mesh.values())).reshape(len(mesh), -1), strict=True))
    shard_indices = np.zeros(math.prod(mesh.values()), np.int64)
    tiles = []
    for names in dimensions:
        axes = [name for name in names if name in mesh]
        tiles.append(math.prod(mesh[name] for name in axes))
        for name in axes:
            shard_indices = shard_indices * mesh[name] + coordinates[name]
    return _create_sharding(call, tuple(tiles), shard_indices)


def _create_sharding(instruction: Instruction, tiles: tuple[int, ...], shard_indices: np.ndarray) -> Sharding:
    try:
        return Sharding(tiles, tuple(shard_indices.tolist()))
    except InvalidArgumentError as error:
        raise InvalidModuleError(f"{instruction.format_description()}: {error}") from error
