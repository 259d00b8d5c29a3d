"""Executable graphs: instantiation, updates and launches."""

import dataclasses
import graphlib

from tests.sim.driver.api import entry, require_driver, simulate_driver_crash
from tests.sim.driver.graphs import (
    add_context_check,
    lookup_graph,
    lookup_node,
    make_child_graph,
    parse_node_params,
    require_kernel,
)
from tests.sim.driver.modules import Kernel, parse_kernel_params
from tests.sim.driver.queues import lookup_stream
from tests.sim.driver.structs import NodeType, UpdateResult
from tests.sim.driver.transfers import PAGEABLE, parse_memcpy_params, parse_memset_params
from tests.sim.errors import ApiError, Fault, Result, require
from tests.sim.simulator import simulator

_FORBIDDEN_IN_BODIES = (NodeType.HOST, NodeType.MEM_ALLOC, NodeType.MEM_FREE)
_TOPOLOGY_CHANGED, _NODE_TYPE_CHANGED, _PARAMETERS_CHANGED = 2, 3, 5


class GraphUpdateError(ApiError):
    """A graph cannot update an executable graph. `result` is the CUgraphExecUpdateResult."""

    def __init__(self, reason, result):
        super().__init__(Result.INVALID_VALUE, reason)
        self.result = result


class FrozenTopology:
    """The edges of one graph, frozen at instantiation."""

    def __init__(self, graph):
        self.nodes = list(graph.nodes)
        self.dependencies = _get_dependency_indices(graph)
        self.dependents = [[] for _ in self.nodes]
        for index, dependency_indices in enumerate(self.dependencies):
            for dependency_index in dependency_indices:
                self.dependents[dependency_index].append(index)
        try:
            graphlib.TopologicalSorter(dict(enumerate(self.dependencies))).prepare()
        except graphlib.CycleError:
            raise ApiError(Result.INVALID_VALUE, "the graph has a cycle") from None

    def iterate_in_random_order(self):
        """Yields the nodes in a seeded random topological order."""
        pending_counts = list(map(len, self.dependencies))
        ready = [index for index, count in enumerate(pending_counts) if not count]
        while ready:
            index = ready.pop(simulator.order.randrange(len(ready)))
            yield self.nodes[index]
            for dependent in self.dependents[index]:
                pending_counts[dependent] -= 1
                if not pending_counts[dependent]:
                    ready.append(dependent)


def _get_dependency_indices(graph):
    indices = {node: index for index, node in enumerate(graph.nodes)}
    return [[indices[dependency] for dependency in node.dependencies] for node in graph.nodes]


def _check_body(body):
    if not body.nodes:
        require_driver(12080, "an empty body")
    for node in body.walk():
        work = node.work
        require(work.type not in _FORBIDDEN_IN_BODIES, f"the body of a conditional cannot hold a {work.name} node")
        require(PAGEABLE not in getattr(work, "kinds", ()), "a copy in a body needs device or pinned memory")
        if isinstance(work, Kernel) and work.cooperative:
            require_driver(12060, "a cooperative kernel in a body")
            reason = "under MPS the body of a conditional cannot hold a cooperative kernel"
            require(not simulator.settings.mps_enabled, reason, Result.NOT_SUPPORTED)


class ExecutableGraph:
    def __init__(self, graph):
        self.graph = graph
        self.device = simulator.current
        self.works = {node: node.work for node in graph.walk()}
        self.plans = {graph: FrozenTopology(graph)}
        self.last_launch = None
        for work in self.works.values():
            if work.type == NodeType.GRAPH and not work.graphs[0].nodes:
                raise simulate_driver_crash("instantiating an empty child graph")
            for subgraph in work.graphs:
                self.plans[subgraph] = FrozenTopology(subgraph)
                if work.type == NodeType.CONDITIONAL:
                    _check_body(subgraph)
        self.conditions = {handle.handle: handle for subgraph in self.plans for handle in subgraph.handles}
        require(all(handle.is_used for handle in self.conditions.values()), "a conditional handle has no node")

    def get_work(self, node):
        require(node in self.works, "the node is not part of this executable graph")
        return self.works[node]

    def get_node_updates(self, node, new):
        """Returns the Work to replace, by node, to update `node` to `new`."""
        old = self.get_work(node)
        if old.type != new.type:
            raise GraphUpdateError(f"a {old.name} node cannot become a {new.name} node", _NODE_TYPE_CHANGED)
        if getattr(old, "kinds", None) != getattr(new, "kinds", None):
            raise GraphUpdateError("an update cannot change the kind of memory", _PARAMETERS_CHANGED)
        if getattr(old, "cooperative", False) != getattr(new, "cooperative", False):
            raise GraphUpdateError("an update cannot change whether a kernel is cooperative", _PARAMETERS_CHANGED)
        if not old.graphs:
            return {node: new}
        if (old.name, len(old.graphs)) != (new.name, len(new.graphs)):
            raise GraphUpdateError("the parameters of a conditional node are fixed", _PARAMETERS_CHANGED)
        changes = {}
        for old_graph, new_graph in zip(old.graphs, new.graphs, strict=True):
            changes |= self.get_graph_updates(old_graph, new_graph)
        return changes

    def get_graph_updates(self, old_graph, new_graph):
        topology = self.plans[old_graph]
        if topology.dependencies != _get_dependency_indices(new_graph) or len(old_graph.handles) != len(
            new_graph.handles
        ):
            raise GraphUpdateError("the topology differs", _TOPOLOGY_CHANGED)
        changes = {}
        for node, new_node in zip(topology.nodes, new_graph.nodes, strict=True):
            changes |= self.get_node_updates(node, new_node.work)
        return changes


class GraphExecution:
    """One graph launch. Updates made after it was enqueued do not affect it."""

    def __init__(self, executable):
        self.plans = executable.plans
        self.works = dict(executable.works)
        self.conditions = dict(executable.conditions)
        self.values = {condition: condition.default for condition in self.conditions.values()}

    def run_graph(self, graph):
        for node in self.plans[graph].iterate_in_random_order():
            self.works[node].run(self)

    def value(self, condition):
        if self.values[condition] is None:
            raise Fault("a conditional node reads a handle that has no default, and that no kernel has set")
        return self.values[condition]

    def set_value(self, handle, value):
        if handle not in self.conditions:
            raise Fault(f"{handle:#x} is not a conditional handle of the running graph", Result.ILLEGAL_ADDRESS)
        self.values[self.conditions[handle]] = value


def _lookup_executable(handle):
    return simulator.lookup(handle, ExecutableGraph, Result.INVALID_VALUE)


@entry("cuGraphInstantiateWithFlags", "Ppp")
def _instantiate_graph(handle, flags):
    graph = lookup_graph(handle)
    require(graph.parent is None, "the body of a conditional cannot be instantiated")
    if any(executable.graph is graph for executable in simulator.executable_graphs):
        reason = "a graph with a conditional, alloc or free node cannot have two live instances"
        require(not graph.has_node_type(NodeType.CONDITIONAL, NodeType.MEM_ALLOC), reason, Result.NOT_SUPPORTED)
    executable = ExecutableGraph(graph)
    simulator.executable_graphs.append(executable)
    simulator.counters.instantiations += 1
    return simulator.handle(executable)


@entry("cuGraphExecDestroy", "p")
def _destroy_executable(handle):
    executable = _lookup_executable(handle)
    simulator.executable_graphs.remove(executable)
    simulator.release(executable)


@entry("cuGraphUpload", "pp")
def _upload_graph(handle, stream_handle):
    _lookup_executable(handle)
    lookup_stream(stream_handle).forbid_capture("cuGraphUpload")


@entry("cuGraphLaunch", "pp")
def _launch_graph(handle, stream_handle):
    executable, stream = _lookup_executable(handle), lookup_stream(stream_handle)
    stream.forbid_capture("cuGraphLaunch")
    require(executable.device is stream.device, "the graph belongs to another context")
    execution, graph = GraphExecution(executable), executable.graph
    previous_launches = [executable.last_launch] if executable.last_launch else []
    executable.last_launch = stream.enqueue(lambda: execution.run_graph(graph), after=previous_launches)
    simulator.counters.graph_launches += 1
    simulator.last_launched_graph = graph


def _export_setter(symbol, extra_signature, build, since=0):
    @entry(symbol, "pp" + extra_signature, since)
    def update(handle, node_handle, *arguments):
        executable, node = _lookup_executable(handle), lookup_node(node_handle)
        work = build(*arguments)
        if isinstance(work, Kernel) and require_kernel(executable.get_work(node)).cooperative:
            work = dataclasses.replace(work, cooperative=True)
        executable.works |= executable.get_node_updates(node, work)
        simulator.counters.node_updates += 1


_export_setter("cuGraphExecKernelNodeSetParams_v2", "p", parse_kernel_params)
_export_setter("cuGraphExecMemcpyNodeSetParams", "pp", add_context_check(parse_memcpy_params))
_export_setter("cuGraphExecMemsetNodeSetParams", "pp", add_context_check(parse_memset_params))
_export_setter("cuGraphExecChildGraphNodeSetParams", "p", make_child_graph)
_export_setter("cuGraphExecNodeSetParams", "p", parse_node_params, since=12020)


def _list_conditional_handles(graph):
    subgraphs = [body for node in graph.walk() for body in node.work.graphs]
    return [handle for owner in (graph, *subgraphs) for handle in owner.handles]


@entry("cuGraphExecUpdate_v2", "ppp")
def _update_executable(handle, graph_handle, result_address):
    executable, graph, result = (
        _lookup_executable(handle),
        lookup_graph(graph_handle),
        UpdateResult.from_address(result_address),
    )
    result.result = result.node = result.from_node = 0
    try:
        changes = executable.get_graph_updates(executable.graph, graph)
    except GraphUpdateError as error:
        result.result = error.result
        raise ApiError(Result.GRAPH_EXEC_UPDATE_FAILURE, str(error)) from None
    executable.works |= changes
    # Conditional handles are matched in creation order.
    for old_handle, new_handle in zip(
        _list_conditional_handles(executable.graph), _list_conditional_handles(graph), strict=True
    ):
        executable.conditions[new_handle.handle] = old_handle
    simulator.counters.node_updates += len(changes)
