"""An LRU cache of one device's instantiated graphs, bounded by their total node count."""

from collections import OrderedDict
from collections.abc import Callable

from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.graph import GraphExec

MAX_LIVE_NODES = 1 << 16
"""The driver does not say what graphs cost in memory; a node takes some kilobytes."""


class GraphCache:
    def __init__(self, gpu: CudaContext) -> None:
        self.live_node_count = 0
        self._gpu = gpu
        self._graphs: OrderedDict[GraphExec, tuple[int, Callable[[GraphExec], None]]] = (
            OrderedDict()
        )  # least recent first

    def has_capacity(self, node_count: int) -> bool:
        return self.live_node_count + node_count <= MAX_LIVE_NODES

    def ensure_capacity(self, node_count: int) -> None:
        if not self.has_capacity(node_count):
            self._gpu.synchronize_stream()
        while self._graphs and not self.has_capacity(node_count):
            self.evict(next(iter(self._graphs)))

    def add(self, graph: GraphExec, node_count: int, on_eviction: Callable[[GraphExec], None]) -> None:
        self._graphs[graph] = (node_count, on_eviction)
        self.live_node_count += node_count

    def mark_used(self, graph: GraphExec) -> None:
        self._graphs.move_to_end(graph)

    def evict(self, graph: GraphExec) -> None:
        """The graph must not be running."""
        node_count, on_eviction = self._graphs.pop(graph)
        self.live_node_count -= node_count
        on_eviction(graph)
        graph.destroy()

    def evict_all(self) -> None:
        for graph in list(self._graphs):
            self.evict(graph)
