"""Expands XLA's compact (iota and mesh) encodings of device lists and replica groups."""

import math
from collections.abc import Sequence

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_server.hlo.attributes import Dims, OpSharding
from thunkd_server.hlo.shape_inference.checks import require

MAX_DEVICES = 1024
_MAX_AXES = 32

ReplicaGroups = tuple[Dims, ...]
SubAxis = tuple[int, int, int | None]
"""A mesh axis index, the sub-axis's pre_size, and its size (None for the full axis)."""


def get_device_count(sizes: Sequence[int]) -> int:
    require(len(sizes) <= _MAX_AXES and min(sizes, default=1) > 0, "invalid device mesh {}", list(sizes[:_MAX_AXES]))
    if (count := math.prod(sizes)) > MAX_DEVICES:
        raise UnsupportedError(f"the module spans {count} devices; at most {MAX_DEVICES} are supported")
    return count


def expand_iota_devices(dims: Sequence[int], permutation: Sequence[int]) -> Dims:
    """Returns iota reshaped to `dims`, transposed by `permutation`, and flattened."""
    grid = np.arange(get_device_count(dims)).reshape(tuple(dims))
    if permutation:
        require(sorted(permutation) == list(range(len(dims))), "{} is not a permutation", list(permutation))
        grid = grid.transpose(tuple(permutation))
    return tuple(grid.ravel().tolist())


def split_into_groups(devices: Dims, count: int, size: int) -> ReplicaGroups:
    require(get_device_count((count, size)) == len(devices), "{} devices != {} groups of {}", len(devices), count, size)
    return tuple(devices[start : start + size] for start in range(0, len(devices), size))


def expand_mesh_groups(sizes: Sequence[int], devices: Dims, sub_axes: Sequence[SubAxis]) -> ReplicaGroups:
    """Returns the groups of devices whose mesh coordinates differ only along `sub_axes`."""
    count = get_device_count(sizes)
    require(len(devices) in (0, count), "the mesh has size {} but lists {} devices", count, len(devices))
    require(len(sub_axes) <= _MAX_AXES, "a replica group spans too many axes")
    indices = np.arange(count)
    first_in_group, rank_in_group, group_size = indices.copy(), np.zeros_like(indices), 1
    for axis, pre_size, size in sub_axes:
        require(0 <= axis < len(sizes), "the mesh has no axis {}", axis)
        size = sizes[axis] if size is None else size
        require(min(pre_size, size) > 0 and sizes[axis] % (pre_size * size) == 0, "a sub-axis must divide its axis")
        stride = math.prod(sizes[axis:]) // (pre_size * size)
        coordinate = indices // stride % size
        first_in_group -= coordinate * stride
        rank_in_group = rank_in_group * size + coordinate
        group_size = get_device_count((group_size, size))
    require(len(set(first_in_group.tolist())) * group_size == count, "the mesh's sub-axes overlap")
    order = np.lexsort((rank_in_group, first_in_group)).tolist()
    device_ids = tuple(devices[index] for index in order) if devices else tuple(order)
    return split_into_groups(device_ids, count // group_size, group_size)


def create_tiled_sharding(tiles: Dims, devices: Dims, subgroups: tuple[str, ...]) -> OpSharding:
    require(
        get_device_count(tiles) == len(devices), "a sharding must list a device for each of its {} tiles", list(tiles)
    )
    return OpSharding("tiled", tiles, devices, subgroups)
