"""A simulated GPU, stricter than hardware, under the real `cuda.bindings` and `nvmath.bindings`.

See docs/simulator.md.
"""

import functools
import importlib
import pkgutil

from tests.sim.control import Counters, Remote, Settings, make_environment

__all__ = ["Counters", "Remote", "Settings", "install", "make_environment"]


@functools.cache
def install():
    """Installs the simulated GPU in this process and returns the Simulator. Call before the first CUDA call."""
    from tests.sim import driver, libraries
    from tests.sim.simulator import simulator

    driver.library.load()
    for module in pkgutil.iter_modules(libraries.__path__):
        if module.name not in simulator.settings.missing_libraries:
            importlib.import_module(f"{libraries.__name__}.{module.name}").library.load()
    return simulator
