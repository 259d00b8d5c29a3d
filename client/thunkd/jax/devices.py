"""Functions that run on several of the server's devices."""

from typing import Any

import jax

from thunkd.client import Buffer, Executable


def mesh(**axes: int) -> Any:
    """A mesh for `jax.shard_map` that needs no devices on this machine, as in `mesh(data=4, model=2)`."""
    kinds = (jax.sharding.AxisType.Auto,) * len(axes)
    return jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), axis_types=kinds)


def needs_resharding(buffer: Buffer, executable: Executable, position: int) -> bool:
    """Whether `buffer` must be resharded for argument `position`.

    Buffers never move implicitly between single devices.
    """
    if "," not in buffer.device + executable.device:
        return False
    return buffer.device != executable.device or buffer.sharding != executable.argument_shardings[position]
