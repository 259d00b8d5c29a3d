"""Graphs as the host builds them."""

from dataclasses import dataclass, field

from tests.sim.driver.structs import ConditionalType, NodeType
from tests.sim.errors import require
from tests.sim.simulator import simulator


class Work:
    """The operation of a stream entry or graph node. Immutable, so later updates do not affect queued work."""

    type = NodeType.EMPTY
    name = "empty"
    is_launch = False
    graphs = ()  # Its child, or its bodies.

    def run(self, execution):
        """`execution` is the graph launch that this is part of, or None."""


@dataclass(eq=False)
class Node:
    graph: "Graph"
    work: Work
    dependencies: list

    @property
    def name(self):
        """A kernel's or library call's name, or the kind of node."""
        return self.work.name

    def depends_on(self, other):
        """Whether a path of edges leads from `other` to this node."""
        visited, pending = set(), [self]
        while pending:
            unvisited = set(pending.pop().dependencies) - visited
            visited |= unvisited
            pending += unvisited
        return other in visited

    def __repr__(self):
        return f"Node({self.name})"


@dataclass(eq=False)
class Graph:
    parent: "Graph | None" = None  # For the body of a conditional.
    is_owned: bool = False  # By a node, as its child or body.
    nodes: list = field(default_factory=list)
    handles: list = field(default_factory=list)

    def add(self, work, dependencies):
        require(all(node.graph is self for node in dependencies), "a dependency is a node of another graph")
        require(len(set(dependencies)) == len(dependencies), "a dependency is listed twice")
        self.nodes.append(Node(self, work, list(dependencies)))
        return self.nodes[-1]

    @property
    def edges(self):
        return [(dependency, node) for node in self.nodes for dependency in node.dependencies]

    def walk(self):
        """Every node, those of children and bodies too."""
        for node in self.nodes:
            yield node
            for graph in node.work.graphs:
                yield from graph.walk()

    def has_node_type(self, *types):
        return any(node.work.type in types for node in self.walk())

    def clone(self, is_owned):
        copy, copies = Graph(is_owned=is_owned), {}
        for node in self.nodes:
            work = ChildGraph(node.work.graphs[0].clone(True)) if node.work.type == NodeType.GRAPH else node.work
            copies[node] = copy.add(work, [])
        for node in self.nodes:
            copies[node].dependencies = [copies[dependency] for dependency in node.dependencies]
        return copy

    def destroy(self):
        for node in self.nodes:
            simulator.release(node)
            for graph in node.work.graphs:
                graph.destroy()
        for handle in self.handles:
            simulator.release(handle)
        simulator.release(self)


@dataclass(eq=False)
class ConditionalHandle:
    graph: Graph
    default: int | None
    is_used: bool = False


class ChildGraph(Work):
    type = NodeType.GRAPH
    name = "child"

    def __init__(self, graph):
        self.graphs = (graph,)

    def run(self, execution):
        execution.run_graph(self.graphs[0])


class Conditional(Work):
    type = NodeType.CONDITIONAL

    def __init__(self, kind, condition, bodies):
        self.kind = kind
        self.name = kind.name.lower()
        self.condition = condition
        self.graphs = bodies

    def run(self, execution):
        if self.kind == ConditionalType.WHILE:
            while execution.value(self.condition):
                execution.run_graph(self.graphs[0])
            return
        value = execution.value(self.condition)
        branch_index = value if self.kind == ConditionalType.SWITCH else int(value == 0)
        if branch_index < len(self.graphs):
            execution.run_graph(self.graphs[branch_index])
