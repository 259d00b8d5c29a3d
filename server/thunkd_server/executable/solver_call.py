"""The backend config of a linear algebra call, shared by the compiler and both runtimes."""

import dataclasses
import json
import math
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import CustomCallThunk

_TYPE_PREFIXES = {DType.F32: "s", DType.F64: "d", DType.C64: "c", DType.C128: "z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}

LAPACK_TYPES = tuple(_TYPE_PREFIXES)


def get_lapack_name(routine: str, dtype: DType) -> str:
    return _TYPE_PREFIXES[dtype] + (_COMPLEX_NAMES.get(routine, routine) if dtype.is_complex else routine)


@dataclass(frozen=True)
class SolverCall:
    """One LAPACK routine, applied to each of a batch of column-major matrices. The names are LAPACK's."""

    batch: int
    blocks: int  # the host splits the batch into this many tasks
    arguments: dict[str, int | str]  # sizes, and options as letters
    arrays: dict[str, int]  # each array's index among the operands, followed by the results
    work: dict[str, int]  # the bytes of LAPACK's work arrays; each block stores them consecutively in the workspace

    @classmethod
    def from_thunk(cls, thunk: CustomCallThunk) -> "SolverCall":
        return cls(**json.loads(thunk.settings))

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def block_bytes(self) -> int:
        return sum(self.work.values())

    def get_batch_stride(self, thunk: CustomCallThunk, name: str) -> int:
        """Returns the byte stride between consecutive batch elements of the array `name`."""
        array = (*thunk.operands, *thunk.results)[self.arrays[name]].type
        return math.prod(array.dims) * array.dtype.itemsize // self.batch
