"""What one seed tests, and the report of a failure."""

import contextlib
import faulthandler
import random
import traceback

from tests.fuzz.compare import OLDER_CPUS, OLDEST_GPU, check_case, get_machine_target
from tests.fuzz.generator import generate_case
from tests.fuzz.shrink import shrink_case
from tests.fuzz.thresholds import override_thresholds
from tests.support.run import get_device
from thunkd_server.executable.target import CompileOptions

_HANG_TIMEOUT_SECONDS = 600
MAX_SIZES = {"host": 4_500_000, "sim": 300_000}
_MACHINES = {"host": ["host"] * 6 + list(OLDER_CPUS), "sim": ["sim"] * 6 + [OLDEST_GPU] * 2}


class Trial:
    def __init__(self, seed, device):
        self.seed, self.device, self.case = seed, device, generate_case(seed, MAX_SIZES[device])
        machine = _MACHINES[device][seed % 8]
        self.machine = machine if get_machine_target(machine) else device
        self.options = CompileOptions(deterministic=seed % 5 == 0)
        self.overrides_thresholds = seed % 3 == 1

    def __str__(self):
        return f"seed {self.seed} on {self.machine}" + " with overridden thresholds" * self.overrides_thresholds

    def apply_overrides(self):
        return (
            override_thresholds(random.Random(-self.seed - 1))
            if self.overrides_thresholds
            else contextlib.nullcontext()
        )

    def run_and_get_error(self, case=None):
        """Returns the exception that checking `case` raises, or None. Recovers the device for the next case."""
        try:
            with self.apply_overrides():
                check_case(case or self.case, self.machine, self.options)
        except Exception as error:
            if self.device == "sim" and not isinstance(error, AssertionError):
                from tests import sim

                sim.install().recover()
                get_device.cache_clear()
            return error
        return None

    def format_failure_report(self):
        """Shrinks a failing case, keeping its exception type, and returns its HLO, arguments and traceback."""
        error_type = type(self.run_and_get_error())
        shrunk_case = shrink_case(self.case, lambda candidate: type(self.run_and_get_error(candidate)) is error_type)
        error = "".join(traceback.format_exception(self.run_and_get_error(shrunk_case), limit=-4))
        inputs = "".join(f"argument {n} begins {array.ravel()[:8]}\n" for n, array in enumerate(shrunk_case.arrays))
        return f"{self} fails:\n{shrunk_case.hlo}\n{inputs}{error}"


def run_seed(seed, device, should_shrink):
    """Returns the machine and a failure report or None. Call it in a subprocess: it exits if the module hangs."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HANG_TIMEOUT_SECONDS, exit=True)
    trial = Trial(seed, device)
    if (error := trial.run_and_get_error()) is None:
        return trial.machine, None
    return trial.machine, trial.format_failure_report() if should_shrink else f"{trial} fails: {error!r:.200}"
