"""How an array is sharded across devices."""

import math
from dataclasses import dataclass

from thunkd.arrays import ArrayType
from thunkd.errors import InvalidArgumentError
from thunkd_proto import service_pb2 as pb


@dataclass(frozen=True)
class Sharding:
    """The array is split into a grid of equal tiles, numbered in row-major order, and each device holds one.

    `Sharding()` replicates the array on every device.
    """

    tiles: tuple[int, ...] = ()  # how many along each dimension; later dimensions are not cut
    parts: tuple[int, ...] = ()  # the tile of each device

    def __post_init__(self) -> None:
        """Canonicalizes the fields, so that equivalent shardings compare equal."""
        tiles, parts = list(self.tiles), tuple(self.parts)
        while tiles and tiles[-1] == 1:
            tiles.pop()
        count = math.prod(tiles)
        if tiles and (min(tiles) < 1 or count > len(parts) or set(parts) != set(range(count))):
            raise InvalidArgumentError(f"the parts {list(parts)} must name every tile of {tiles}, and no other")
        object.__setattr__(self, "tiles", tuple(tiles))
        object.__setattr__(self, "parts", parts if tiles else ())

    @staticmethod
    def split(devices: int, axis: int = 0) -> "Sharding":
        """Equal shards along one axis, in the order of the devices."""
        if axis < 0:
            raise InvalidArgumentError(f"the axis of a split counts from 0, and cannot be {axis}")
        return Sharding((*[1] * axis, devices), tuple(range(devices)))

    def get_tile_index(self, device: int) -> int:
        return self.parts[device] if self.parts else 0

    def get_shard_type(self, global_type: ArrayType) -> ArrayType:
        if len(self.tiles) > len(global_type.shape) or any(
            size % n for size, n in zip(global_type.shape, self.tiles, strict=False)
        ):
            raise InvalidArgumentError(f"{global_type} cannot be cut into {list(self.tiles)} equal tiles")
        return global_type._replace(
            shape=tuple(size // count for size, count in self._zip_with_tile_counts(global_type.shape))
        )

    def get_global_type(self, shard_type: ArrayType) -> ArrayType:
        return shard_type._replace(
            shape=tuple(size * count for size, count in self._zip_with_tile_counts(shard_type.shape))
        )

    def _zip_with_tile_counts(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return list(zip(shape, (*self.tiles, *[1] * len(shape)), strict=False))

    def __str__(self) -> str:
        return (
            f"cut into {list(self.tiles)} tiles, held as {list(self.parts)}" if self.tiles else "copied to each device"
        )

    @staticmethod
    def from_proto(message: pb.Sharding) -> "Sharding":
        return Sharding(tuple(message.tiles), tuple(message.parts))

    def to_proto(self) -> pb.Sharding:
        return pb.Sharding(tiles=self.tiles, parts=self.parts)


REPLICATED = Sharding()


@dataclass(frozen=True)
class ProgramSharding:
    """An executable's device count, and the sharding of each argument and result."""

    devices: int
    arguments: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
