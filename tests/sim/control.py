"""Simulator settings, fault injection and counters, for this process or, through a directory, for others."""

import json
import os
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path

SETTINGS_VARIABLE = "THUNKD_SIM"
_BOOTSTRAP = Path(__file__).resolve().parent / "bootstrap"


@dataclass
class Settings:
    devices: int = 1
    driver_version: int = 13000
    compute_capability: int = 90
    sm_count: int = 132
    memory_bytes: int = 80 << 30
    seed: int = 0  # Seeds the order of graph nodes and of atomic operations.
    count_sectors: bool = False  # It slows every access.
    pointer_arrays: bool = True  # Whether cuBLASLt finds an algorithm for them.
    mps_enabled: bool = False  # Whether the process is a client of the Multi-Process Service.
    missing_libraries: tuple = ()  # Names of the files in libraries/.
    directory: str | None = None  # The control directory of a Remote.

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))


def make_environment(**settings):
    """Returns the environment variables that enable simulated GPUs in a process and its descendants."""
    paths = [str(_BOOTSTRAP), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        SETTINGS_VARIABLE: json.dumps(asdict(Settings(**settings))),
        "PYTHONPATH": os.pathsep.join(paths),
        "JAX_PLATFORMS": "cpu",
    }


@dataclass
class Counters:
    # Executed work. Execution is lazy: work runs only when something synchronizes with it.
    kernels: int = 0
    library_calls: int = 0
    copies: int = 0  # Within the device.
    memsets: int = 0
    transfers: int = 0  # To or from the host.
    kernel_names: Counter = field(default_factory=Counter)
    sectors: int = 0  # Distinct 32-byte sectors of each kernel execution: the bytes moved, with a perfect cache.
    sector_requests: int = 0  # Distinct sectors of each instruction of each warp: coalescing.
    # Requests from the host.
    graph_launches: int = 0
    direct_launches: int = 0  # Kernels, library calls, copies and memsets put on a stream.
    host_waits: int = 0
    instantiations: int = 0
    node_updates: int = 0
    calls: Counter = field(default_factory=Counter)  # By entry point.

    @property
    def launches(self):
        """What an executable's `stats.launches` predicts."""
        return self.kernels + self.library_calls + self.copies + self.memsets

    def add(self, values):
        for counter_field in fields(self):
            current, increment = getattr(self, counter_field.name), values[counter_field.name]
            setattr(
                self, counter_field.name, current + (Counter(increment) if isinstance(current, Counter) else increment)
            )


@dataclass
class Injection:
    kind: str  # "error" matches an entry point's name; the others, that of a kernel or a library call.
    pattern: str
    value: float  # The error code, or the seconds to hang or to add.
    after: int  # The number of matches to skip first, in each process.
    device: int | None
    is_lasting: bool = False  # It takes effect at every match.

    def is_due(self, kinds, name, device):
        if self.kind not in kinds or not fnmatchcase(name, self.pattern) or self.device not in (None, device):
            return False
        self.after -= 1
        return self.after < 0


class Injector:
    """Fault injection. Each injection triggers `times` times, in whichever process matches it first."""

    def inject(self, injection):
        raise NotImplementedError

    def fail_call(self, pattern, code, *, after=0, times=1, device=None):
        """Makes driver or library calls whose name matches the glob return `code`; 2 is out of memory."""
        for _ in range(times):
            self.inject(Injection("error", pattern, int(code), after, device))

    def fault_kernel(self, pattern="*", code=700, *, after=0, device=None):
        """Makes the next execution of a matching kernel or library call end in a sticky fault."""
        self.inject(Injection("fault", pattern, int(code), after, device))

    def hang_kernel(self, pattern="*", seconds=1e6, *, after=0, device=None):
        """Makes the next execution of a matching kernel or library call stall, ignoring any cancel flag."""
        self.inject(Injection("hang", pattern, seconds, after, device))

    def add_time(self, pattern, seconds):
        """Adds `seconds` to the event time of every matching execution. Only the first matching pattern applies."""
        self.inject(Injection("time", pattern, seconds, 0, None, is_lasting=True))

    def corrupt_result(self, pattern):
        """Makes every matching execution change the first bytes of its last array."""
        self.inject(Injection("corrupt", pattern, 0, 0, None, is_lasting=True))

    def overrun_result(self, pattern):
        """Makes every matching execution also write the bytes before its last array."""
        self.inject(Injection("corrupt", pattern, -8, 0, None, is_lasting=True))


class Remote(Injector):
    """Controls the simulated GPUs of other processes, which are started with the variables of `self.environment()`."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._injections = self.directory / "injections"
        self._injections.mkdir(parents=True, exist_ok=True)
        self._counters_path = self.directory / "counters.jsonl"
        self._counters_path.touch()
        self._parsed_injections = {}

    def environment(self, **settings):
        return {**os.environ, **make_environment(directory=str(self.directory), **settings)}

    def inject(self, injection):
        temporary_path = self.directory / f"{time.time_ns()}-{os.getpid()}.json"
        temporary_path.write_text(json.dumps(asdict(injection)))
        temporary_path.rename(self._injections / temporary_path.name)

    def clear_injections(self):
        for path in self._injections.iterdir():
            path.unlink()

    def count_pending_injections(self):
        return len(os.listdir(self._injections))

    def counters(self):
        """Returns the sum over all processes, as of each one's last synchronization."""
        total = Counters()
        for line in self._counters_path.read_text().splitlines():
            total.add(json.loads(line))
        return total

    def reset_counters(self):
        self._counters_path.write_text("")

    def report(self, counters):
        with self._counters_path.open("a") as counters_file:
            counters_file.write(json.dumps(vars(counters)) + "\n")

    def claim(self, kinds, name, device):
        """Returns the first injection that is due, or None. Removes it unless `is_lasting`."""
        for file_name in sorted(os.listdir(self._injections)):
            path = self._injections / file_name
            try:
                if file_name not in self._parsed_injections:
                    self._parsed_injections[file_name] = Injection(**json.loads(path.read_text()))
                if self._parsed_injections[file_name].is_due(kinds, name, device):
                    if self._parsed_injections[file_name].is_lasting:
                        return self._parsed_injections[file_name]
                    path.unlink()
                    return self._parsed_injections.pop(file_name)
            except FileNotFoundError:
                continue  # Another process claimed it.
        return None


def log_message(message):
    print(f"simulated GPU: {message}", file=sys.stderr, flush=True)
