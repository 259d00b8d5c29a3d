"""Building and reading graphs."""

import ctypes
import dataclasses

from tests.sim.driver import structs
from tests.sim.driver.api import entry, require_driver
from tests.sim.driver.contexts import get_context_device
from tests.sim.driver.modules import Kernel, parse_kernel_params
from tests.sim.driver.streams import HostCall
from tests.sim.driver.structs import ConditionalType, NodeType
from tests.sim.driver.topology import ChildGraph, Conditional, ConditionalHandle, Graph, Node, Work
from tests.sim.driver.transfers import parse_memcpy_params, parse_memset_params
from tests.sim.errors import ApiError, Result, require
from tests.sim.library import read_array, write_value
from tests.sim.simulator import simulator

_ASSIGN_DEFAULT = 1
_UNCLONABLE_NODE_TYPES = (NodeType.CONDITIONAL, NodeType.MEM_ALLOC, NodeType.MEM_FREE)


def lookup_graph(handle):
    return simulator.lookup(handle, Graph, Result.INVALID_VALUE)


def lookup_node(handle):
    return simulator.lookup(handle, Node, Result.INVALID_VALUE)


def read_nodes(address, count):
    require(address or not count, "the list of nodes is null")
    return [lookup_node(handle) for handle in read_array(address, count)]


@entry("cuGraphCreate", "Pu")
def _create_graph(flags):
    require(flags == 0, "flags must be 0")
    return simulator.handle(Graph())


@entry("cuGraphDestroy", "p")
def _destroy_graph(handle):
    graph = lookup_graph(handle)
    require(not graph.is_owned, "the graph belongs to a node")
    graph.destroy()


def _clone_checked(handle, is_owned):
    graph = lookup_graph(handle)
    reason = "a graph with a conditional, alloc or free node cannot be cloned or be a child"
    require(not graph.has_node_type(*_UNCLONABLE_NODE_TYPES), reason, Result.NOT_SUPPORTED)
    return graph.clone(is_owned)


@entry("cuGraphClone", "Pp")
def _clone_graph(handle):
    return simulator.handle(_clone_checked(handle, is_owned=False))


def make_child_graph(handle):
    return ChildGraph(_clone_checked(handle, is_owned=True))


def add_context_check(from_params):
    """Adapts `from_params` to the entry points that take a context after the memcpy or memset parameters."""

    def build(address, context):
        require(get_context_device(context) is simulator.current, "the node is for another context")
        return from_params(address)

    return build


def _parse_host_params(address):
    return HostCall(*read_array(address, 2))


def parse_node_params(address):
    """Returns the Work for a CUgraphNodeParams of any type except conditional."""
    kind, params = ctypes.c_int.from_address(address).value, address + structs.NODE_PARAMS_OFFSET
    builders = {
        NodeType.KERNEL: parse_kernel_params,
        NodeType.MEMCPY: lambda params_address: parse_memcpy_params(params_address + structs.COPY_PARAMS_OFFSET),
        NodeType.MEMSET: parse_memset_params,
        NodeType.HOST: _parse_host_params,
        NodeType.GRAPH: lambda params_address: make_child_graph(*read_array(params_address, 1)),
        NodeType.EMPTY: lambda params_address: Work(),
    }
    require(kind in builders, f"the simulator cannot make or set a node of type {kind} here", Result.NOT_SUPPORTED)
    return builders[kind](params)


def _export_add_node(symbol, extra_signature, build):
    @entry(symbol, "Pppp" + extra_signature)
    def add(graph, dependencies, count, *arguments):
        return simulator.handle(lookup_graph(graph).add(build(*arguments), read_nodes(dependencies, count)))


_export_add_node("cuGraphAddKernelNode_v2", "p", parse_kernel_params)
_export_add_node("cuGraphAddMemcpyNode", "pp", add_context_check(parse_memcpy_params))
_export_add_node("cuGraphAddMemsetNode", "pp", add_context_check(parse_memset_params))
_export_add_node("cuGraphAddHostNode", "p", _parse_host_params)
_export_add_node("cuGraphAddChildGraphNode", "p", make_child_graph)
_export_add_node("cuGraphAddEmptyNode", "", Work)


@entry("cuGraphConditionalHandleCreate", "Pppuu", since=12030)
def _create_conditional_handle(graph_handle, context, default, flags):
    graph = lookup_graph(graph_handle)
    require(get_context_device(context) is simulator.current, "the handle is for another context")
    require(flags in (0, _ASSIGN_DEFAULT), "unknown flags")
    graph.handles.append(ConditionalHandle(graph, default if flags else None))
    return simulator.handle(graph.handles[-1])


def _create_conditional(graph, params):
    condition = simulator.lookup(params.handle, ConditionalHandle, Result.INVALID_VALUE)
    require(get_context_device(params.context) is simulator.current, "the node is for another context")
    require(not condition.is_used, "the handle belongs to another conditional node")
    owner = graph
    while owner is not None and owner is not condition.graph:
        owner = owner.parent
    require(owner is not None, "the handle was made for another graph")
    require(params.type in list(ConditionalType), "unknown type of conditional")
    kind = ConditionalType(params.type)
    max_body_count = {ConditionalType.IF: 2, ConditionalType.WHILE: 1, ConditionalType.SWITCH: 2**32}[kind]
    require(1 <= params.size <= max_body_count, f"{kind.name} cannot have {params.size} bodies")
    if kind == ConditionalType.SWITCH or params.size > 1:
        require_driver(12080, "ELSE or SWITCH")
    condition.is_used = True
    work = Conditional(kind, condition, [Graph(parent=graph, is_owned=True) for _ in range(params.size)])
    work.body_handles = (ctypes.c_size_t * params.size)(*map(simulator.handle, work.graphs))
    params.bodies = ctypes.addressof(work.body_handles)
    return work


def _require_default_edges(edge_data, count):
    is_default = not edge_data or not any(read_array(edge_data, count))
    require(is_default, "the simulator supports only default edge data", Result.NOT_SUPPORTED)


@entry("cuGraphAddNode_v2", "Pppppp", since=12030)
def _add_node(graph_handle, dependencies, edge_data, count, address):
    graph, dependency_nodes = lookup_graph(graph_handle), read_nodes(dependencies, count)
    _require_default_edges(edge_data, count)
    if ctypes.c_int.from_address(address).value == NodeType.CONDITIONAL:
        work = _create_conditional(graph, structs.ConditionalParams.from_address(address + structs.NODE_PARAMS_OFFSET))
    else:
        work = parse_node_params(address)
    return simulator.handle(graph.add(work, dependency_nodes))


@entry("cuGraphAddDependencies_v2", "ppppp", since=12030)
def _add_edges(graph_handle, sources, targets, edge_data, count):
    graph = lookup_graph(graph_handle)
    _require_default_edges(edge_data, count)
    for dependency, node in zip(read_nodes(sources, count), read_nodes(targets, count), strict=True):
        require(dependency.graph is graph and node.graph is graph, "a node belongs to another graph")
        require(dependency is not node and dependency not in node.dependencies, "the edge exists, or is a loop")
        node.dependencies.append(dependency)


def require_kernel(work):
    require(isinstance(work, Kernel), "it is not the node of a kernel that the caller loaded")
    return work


@entry("cuGraphKernelNodeSetAttribute", "pip")
def _set_kernel_attribute(handle, attribute, address):
    node = lookup_node(handle)
    kernel = require_kernel(node.work)
    if attribute == structs.COOPERATIVE_ATTRIBUTE:
        node.work = dataclasses.replace(kernel, cooperative=bool(ctypes.c_int.from_address(address).value))
    elif attribute != structs.PRIORITY_ATTRIBUTE:
        raise ApiError(Result.NOT_SUPPORTED, f"the simulator has no kernel node attribute {attribute}")


@entry("cuGraphKernelNodeSetParams_v2", "pp")
def _set_kernel_params(handle, address):
    node = lookup_node(handle)
    node.work = parse_kernel_params(address, require_kernel(node.work).cooperative)


@entry("cuGraphNodeGetType", "pI")
def _get_node_type(handle):
    return lookup_node(handle).work.type


@entry("cuGraphChildGraphNodeGetGraph", "pP")
def _get_child_graph(handle):
    work = lookup_node(handle).work
    require(work.type == NodeType.GRAPH, "it is not a child graph node")
    return simulator.handle(work.graphs[0])


def _write_node_list(nodes, address, count_address):
    """Writes the node count to `count_address`, and unless `address` is null, as many node handles as fit there."""
    if address:
        (capacity,) = read_array(count_address, 1)
        nodes = nodes[:capacity]
        (ctypes.c_size_t * capacity).from_address(address)[:] = [
            *map(simulator.handle, nodes),
            *[0] * (capacity - len(nodes)),
        ]
    write_value(count_address, len(nodes))


@entry("cuGraphGetNodes", "ppp")
def _get_nodes(handle, address, count_address):
    _write_node_list(lookup_graph(handle).nodes, address, count_address)


@entry("cuGraphGetRootNodes", "ppp")
def _get_root_nodes(handle, address, count_address):
    _write_node_list([node for node in lookup_graph(handle).nodes if not node.dependencies], address, count_address)


@entry("cuGraphNodeGetDependencies_v2", "pppp", since=12030)
def _get_dependencies(handle, address, edge_data, count_address):
    _write_node_list(lookup_node(handle).dependencies, address, count_address)


@entry("cuGraphGetEdges_v2", "ppppp", since=12030)
def _get_edges(handle, sources, targets, edge_data, count_address):
    edges = lookup_graph(handle).edges
    _write_node_list([dependency for dependency, _ in edges], sources, count_address)
    _write_node_list([node for _, node in edges], targets, count_address)
