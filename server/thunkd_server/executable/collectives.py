"""Executables that run on several devices at once. Every device runs the same thunks, on its shard of each array.

A collective is a CustomCallThunk. Devices are numbered from 0, and its settings are:

- all-reduce and reduce-scatter: `groups`, lists of devices, and `reduction`: add, multiply, maximum or minimum. Only an
  all-reduce may have several operands.
- all-gather and all-to-all: `groups`.
- collective-permute: `pairs` of a source and a target. A device that is no target gets zeros.

Where an array holds a chunk for each device of a replica group, the chunks are contiguous, in the group's order.
"""

from thunkd_server.executable.thunks import CustomCallThunk, Thunk

MAX_DEVICES = 64

COLLECTIVE_CALL_TARGETS = frozenset({"all-reduce", "reduce-scatter", "all-gather", "all-to-all", "collective-permute"})

DEVICE_ID_CALL_TARGET = "device-number"
"""The call target whose only result is this device's rank, as a u32."""


def get_collective_name(thunk: Thunk) -> str | None:
    return thunk.routine if isinstance(thunk, CustomCallThunk) and thunk.routine in COLLECTIVE_CALL_TARGETS else None
