"""What the autotuner needs of a device beyond running executables: filling, comparing and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.runtime.device import DeviceMemory


class BufferComparison(NamedTuple):
    mismatch_count: int
    max_magnitude: float  # of the finite expected values


class Instruments(ABC):
    @abstractmethod
    def allocate(self, size: int) -> DeviceMemory:
        """Returns unpooled memory, which `free` releases for other processes. Raises OutOfMemoryError."""

    @abstractmethod
    def free(self, memory: DeviceMemory) -> None: ...

    @abstractmethod
    def fill(self, memory: DeviceMemory, pattern: np.ndarray) -> None:
        """Repeats the bytes of `pattern` over all of `memory`."""

    @abstractmethod
    def compare(self, actual: DeviceMemory, expected: DeviceMemory, dtype: DType, max_error: float) -> BufferComparison:
        """`dtype` is a real floating-point type, or U8. A NaN equals a NaN."""

    @abstractmethod
    def time_launch(self, launch: Callable[[], object]) -> float:
        """The seconds that the work of `launch` takes on the device."""
