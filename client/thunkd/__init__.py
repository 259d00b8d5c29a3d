"""The client of thunkd, a service that compiles XLA HLO and runs it. Start with `connect` or `embedded`."""

import importlib
from typing import TYPE_CHECKING, Any

from thunkd.errors import (
    CancelledError,
    CorruptExecutableError,
    DeadlineExceededError,
    DeviceLostError,
    Error,
    ExecutionError,
    InternalError,
    InvalidArgumentError,
    InvalidModuleError,
    LimitError,
    NotFoundError,
    OutOfMemoryError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from thunkd.arrays import ArrayType
    from thunkd.client import Buffer, Client, Executable, connect, embedded
    from thunkd.connection import Device
    from thunkd.executable import Stats
    from thunkd.sharding import Sharding

__all__ = [
    "ArrayType",
    "Buffer",
    "CancelledError",
    "Client",
    "CorruptExecutableError",
    "DeadlineExceededError",
    "Device",
    "DeviceLostError",
    "Error",
    "Executable",
    "ExecutionError",
    "InternalError",
    "InvalidArgumentError",
    "InvalidModuleError",
    "LimitError",
    "NotFoundError",
    "OutOfMemoryError",
    "Sharding",
    "Stats",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "connect",
    "embedded",
]

_LAZY_IMPORTS = {
    "ArrayType": "thunkd.arrays",
    "Device": "thunkd.connection",
    "Sharding": "thunkd.sharding",
    "Stats": "thunkd.executable",
}


def __getattr__(name: str) -> Any:
    """NumPy and gRPC are imported on first use, which keeps `import thunkd` quick."""
    if name not in __all__:
        raise AttributeError(f"module 'thunkd' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY_IMPORTS.get(name, "thunkd.client")), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
