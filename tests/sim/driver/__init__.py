"""libcuda.so.1. Importing a module registers its entry points."""

from tests.sim.driver import allocation, capture, contexts, graph_exec, graphs, modules, streams, transfers
from tests.sim.driver.api import library

__all__ = ["allocation", "capture", "contexts", "graph_exec", "graphs", "library", "modules", "streams", "transfers"]
