"""A compiled module: all that a device needs to run it."""

from dataclasses import dataclass
from typing import Literal

from thunkd.sharding import ProgramSharding
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import ArrayType, SequenceThunk

ALIGNMENT = 256
"""Every allocation, and every value in the scratch allocation, starts at a multiple of this."""

HOST_ENTRY = "thunkd_run"
"""The function in a host executable's code that runs all of its thunks."""


@dataclass(frozen=True)
class Allocation:
    """Memory that thunks refer to by its index in `Executable.allocations`.

    An "argument" belongs to the caller, and is written only if it is donated. An "output" is allocated for each run. A
    "window" is a dynamic slice of another allocation: a DynamicSliceThunk computes its address.
    """

    kind: Literal["argument", "output", "constant", "scratch", "window"]
    size: int
    data: bytes | memoryview = b""  # of a constant


@dataclass(frozen=True)
class EntryBuffer:
    """One array of the flattened arguments or results, and the index of the allocation that it occupies entirely."""

    type: ArrayType
    allocation: int
    donated: bool = False  # the run consumes this argument; a result may name its allocation


@dataclass(frozen=True)
class KernelBinary:
    """One kernel. Its name is derived from its content, so equal names mean equal code in any executable."""

    name: str
    binary: bytes  # a cubin, or an object file for the host
    ptx: str = ""
    registers: int = 0
    spilled_bytes: int = 0


@dataclass(frozen=True)
class Executable:
    target: Target
    arguments: tuple[EntryBuffer, ...]
    results: tuple[EntryBuffer, ...]  # no two share an allocation
    allocations: tuple[Allocation, ...]
    thunks: SequenceThunk
    code: tuple[KernelBinary, ...]
    spread: ProgramSharding | None = (
        None  # if it runs on several devices; arguments and results then have per-shard types
    )
    kernel_families: tuple[str, ...] = ()  # the KernelFamily values that it uses; format 1 does not record them
