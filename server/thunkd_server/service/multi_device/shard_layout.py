"""Scatters and gathers sharded arrays as a byte stream.

A contiguous range of a row-major array maps to one contiguous range of each tile.
"""

import math
from collections.abc import Callable

import numpy as np

from thunkd.arrays import ArrayType
from thunkd.errors import InvalidArgumentError
from thunkd.sharding import Sharding


class ShardLayout:
    def __init__(self, global_type: ArrayType, sharding: Sharding, device_count: int) -> None:
        if len(sharding.parts) not in (0, device_count):
            raise InvalidArgumentError(f"the sharding is for {len(sharding.parts)} devices, not for {device_count}")
        self.global_type = global_type
        self.sharding = sharding
        self.shard_type = sharding.get_shard_type(global_type)
        self._device_tiles = [sharding.get_tile_index(device) for device in range(device_count)]
        self.tile_devices = [
            self._device_tiles.index(tile) for tile in range(math.prod(sharding.tiles))
        ]  # one per tile

    def split_bytes(self, start: int, data: memoryview) -> list[memoryview]:
        """Splits `data`, which begins at byte offset `start` of the global array, into each device's bytes."""
        tile_ids, values = self._get_tile_indices(start, len(data)), np.frombuffer(data, np.uint8)
        if isinstance(tile_ids, int):
            return [data if tile == tile_ids else data[:0] for tile in self._device_tiles]
        shards = [values[tile_ids == tile].data for tile in range(len(self.tile_devices))]
        return [shards[tile] for tile in self._device_tiles]

    def gather_bytes(self, start: int, destination: memoryview, read: Callable[[int, memoryview], None]) -> None:
        """Fills `destination` from byte offset `start` of the global array.

        `read` reads the next bytes of a device's shard.
        """
        tile_ids = self._get_tile_indices(start, len(destination))
        if isinstance(tile_ids, int):
            read(self.tile_devices[tile_ids], destination)
            return
        for tile, device in enumerate(self.tile_devices):
            mask = tile_ids == tile
            shard = np.empty(np.count_nonzero(mask), np.uint8)
            read(device, shard.data)
            np.frombuffer(destination, np.uint8)[mask] = shard

    def _get_tile_indices(self, start: int, size: int) -> np.ndarray | int:
        """Returns the tile index of each of the `size` bytes from `start`, or one int if all are in the same tile."""
        tiles = self.sharding.tiles
        if not tiles or not size:
            return 0
        last_axis = len(tiles) - 1
        run_bytes = (
            math.prod(self.shard_type.shape[last_axis:]) * self.shard_type.element_type.itemsize
        )  # contiguous within one tile
        runs = np.arange(start // run_bytes, (start + size - 1) // run_bytes + 1)
        tile_ids, quotient, stride = runs % tiles[last_axis], runs // tiles[last_axis], tiles[last_axis]
        for axis in reversed(range(last_axis)):
            quotient, index = np.divmod(quotient, self.global_type.shape[axis])
            tile_ids += index // self.shard_type.shape[axis] * stride
            stride *= tiles[axis]
        if len(runs) == 1:
            return int(tile_ids[0])
        bounds = np.append(runs * run_bytes, start + size)
        bounds[0] = start
        return np.repeat(tile_ids.astype(np.uint8), np.diff(bounds))
