"""The device interface that the service uses. `runtime.cuda` and `runtime.host` each implement it.

One thread makes all calls except `cancel`. Operations are stream-ordered: they take effect in call order, and may
complete after the call returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from thunkd.errors import UnsupportedError
from thunkd_server.executable.executable import Executable
from thunkd_server.executable.target import Target
from thunkd_server.executable.thunks import Thunk
from thunkd_server.runtime.clique import Clique

if TYPE_CHECKING:
    from thunkd_server.runtime.instruments import Instruments


class DeviceMemory(NamedTuple):
    address: int
    size: int


@dataclass(frozen=True)
class MemoryStats:
    in_use: int
    capacity: int


@dataclass(frozen=True)
class DeviceSpec:
    name: str
    description: str
    target: Target


@dataclass(frozen=True)
class SoftwareStack:
    """What a device's results and timings depend on, beside its model and thunkd's build."""

    driver: str = ""
    library_versions: dict[str, int] = field(default_factory=dict)  # of those that are installed, by kernel family


@dataclass
class ThunkProfile:
    """One thunk's call count and time in a profiled run, excluding its children."""

    thunk: Thunk
    calls: int = 0
    seconds: float = 0.0


class LoadedExecutable(ABC):
    """An executable that is loaded on a device."""

    @abstractmethod
    def launch(self, arguments: Sequence[DeviceMemory]) -> list[DeviceMemory]:
        """Starts a run and returns its results, which the caller owns.

        The caller has checked the arguments against the signature, and passes no donated Memory twice. A launch that
        returns has consumed the donated arguments: each is returned as a result or freed.
        """

    def profile(self, arguments: Sequence[DeviceMemory]) -> tuple[list[DeviceMemory], list[ThunkProfile]]:
        """As `launch`, but runs one thunk at a time, waits, and also returns their times in the order of first use."""
        raise UnsupportedError("this device cannot time a run by thunk")

    @abstractmethod
    def unload(self) -> None:
        """Releases the executable's code, constants and graphs."""


class Device(ABC):
    name: str  # "cuda:0", "host:0"
    description: str
    target: Target
    max_loaded_programs: int | None = None  # the caller unloads programs to stay within it

    @abstractmethod
    def allocate(self, size: int) -> DeviceMemory:
        """Returns uninitialized memory; `size` may be 0. Raises OutOfMemoryError."""

    @abstractmethod
    def free(self, memory: DeviceMemory) -> None:
        """Frees `memory` once the work enqueued so far has completed."""

    @abstractmethod
    def write(self, memory: DeviceMemory, offset: int, data: memoryview) -> None:
        """Copies to the device. `data` may be reused once this returns."""

    @abstractmethod
    def read(self, memory: DeviceMemory, offset: int, output: memoryview) -> None:
        """Waits for earlier work, then copies from `memory` at `offset` into `output`."""

    @abstractmethod
    def load(self, executable: Executable) -> LoadedExecutable:
        """Raises UnsupportedError if `executable` was built for another target."""

    @abstractmethod
    def set_clique(self, clique: Clique | None) -> None:
        """Sets the clique for runs of multi-device executables. `cancel` then aborts it too."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all work.

        Raises DeviceLostError after a fault, and CancelledError if `cancel` interrupted a run.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Makes running loops stop, until `resume`. Any thread may call it; it does not block."""

    @abstractmethod
    def resume(self) -> None:
        """Clears `cancel`."""

    @abstractmethod
    def create_instruments(self) -> "Instruments": ...

    @abstractmethod
    def get_memory_stats(self) -> MemoryStats:
        """First frees the memory of abandoned library calls that have ended."""

    @abstractmethod
    def close(self) -> None: ...
