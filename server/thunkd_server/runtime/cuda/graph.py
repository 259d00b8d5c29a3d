"""One instantiated CUDA graph: building it from commands, and updating it for new buffer addresses."""

from collections import defaultdict
from collections.abc import Sequence

from cuda.bindings import driver

from thunkd_server.executable.thunks import BufferSlice
from thunkd_server.runtime.cuda.api import Handle, call_driver
from thunkd_server.runtime.cuda.commands import (
    BufferAllocations,
    Command,
    ControlFlowCommand,
    ForCommand,
    LaunchCommand,
    NodeCommand,
    WhileCommand,
)
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.dependencies import DependencyTracker
from thunkd_server.runtime.cuda.kernels import KernelCache

_ConditionalType = driver.CUgraphConditionalNodeType


class GraphExec:
    def __init__(
        self, gpu: CudaContext, kernels: KernelCache, commands: Sequence[Command], bases: BufferAllocations
    ) -> None:
        self._gpu = gpu
        self._kernels = kernels
        self._bases = list(bases)
        self._node_commands: list[tuple[NodeCommand, Handle]] = []
        self._nodes_by_allocation: defaultdict[int, set[int]] = defaultdict(set)  # indices into _node_commands
        self._graph = call_driver(driver.cuGraphCreate, 0)  # must outlive updates, which refer to its nodes
        try:
            self._add_commands(self._graph, commands)
            self._graph_exec = call_driver(driver.cuGraphInstantiate, self._graph, 0)
        except BaseException:
            driver.cuGraphDestroy(self._graph)
            raise

    def launch(self) -> None:
        call_driver(driver.cuGraphLaunch, self._graph_exec, self._gpu.stream)

    def update(self, bases: BufferAllocations) -> None:
        """Updates the nodes whose allocations changed address. After a failure the graph can only be destroyed."""
        moved = (
            node_indices
            for allocation, node_indices in self._nodes_by_allocation.items()
            if bases[allocation] != self._bases[allocation]
        )
        for index in set().union(*moved):
            node_command, node = self._node_commands[index]
            node_command.update_node(self._gpu, bases, self._graph_exec, node)
        self._bases = list(bases)

    def destroy(self) -> None:
        driver.cuGraphExecDestroy(self._graph_exec)
        driver.cuGraphDestroy(self._graph)

    def _add_commands(self, graph: Handle, commands: Sequence[Command]) -> None:
        tracker = DependencyTracker()
        nodes: list[Handle] = []
        for command in commands:
            if isinstance(command, NodeCommand):
                dependencies = [nodes[index] for index in tracker.add_step(command.reads, command.writes)]
                nodes.append(self._add_node(graph, command, dependencies))
                continue
            condition = call_driver(driver.cuGraphConditionalHandleCreate, graph, self._gpu.context, 0, 0)
            node_type, initial_launch, body_launches = self._create_condition_launches(command, int(condition))
            # A dummy slice for the condition orders the conditional node after the kernel that sets it.
            token = BufferSlice(-1, len(nodes), 1)
            dependencies = [
                nodes[index] for index in tracker.add_step(initial_launch.reads, (token, *initial_launch.writes))
            ]
            nodes.append(self._add_node(graph, initial_launch, dependencies))
            dependencies = [nodes[index] for index in tracker.add_step((token, *command.reads), command.writes)]
            node, bodies = self._add_conditional(graph, dependencies, node_type, condition, len(command.bodies))
            nodes.append(node)
            for body, body_commands in zip(bodies, command.bodies, strict=True):
                self._add_commands(body, body_commands + body_launches)

    def _add_node(self, graph: Handle, node_command: NodeCommand, dependencies: list[Handle]) -> Handle:
        node = node_command.add_node(self._gpu, self._bases, graph, dependencies)
        for buffer_slice in node_command.get_bound_slices():
            self._nodes_by_allocation[buffer_slice.allocation].add(len(self._node_commands))
        self._node_commands.append((node_command, node))
        return node

    def _add_conditional(
        self, graph: Handle, dependencies: list[Handle], node_type: Handle, condition: Handle, body_count: int
    ) -> tuple[Handle, list[Handle]]:
        parameters = driver.CUgraphNodeParams()
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.handle = condition
        parameters.conditional.type = node_type
        parameters.conditional.size = body_count
        parameters.conditional.ctx = self._gpu.context
        node = call_driver(driver.cuGraphAddNode, graph, dependencies, None, len(dependencies), parameters)
        return node, list(parameters.conditional.phGraph_out)

    def _create_condition_launches(
        self, control: ControlFlowCommand, condition: int
    ) -> tuple[Handle, LaunchCommand, list[Command]]:
        """Returns the node type, the launch that sets the condition before the node, and those that end each body."""
        state, flag = control.state, self._gpu.cancel_flag_address

        def create_launch(kernel: str, *arguments: int, writes: tuple[BufferSlice, ...] = ()) -> LaunchCommand:
            function = self._kernels.get_helper("conditions.ptx", kernel)
            return LaunchCommand(control.thunk, (state,), writes, function, [condition, state, *arguments])

        if isinstance(control, ForCommand):
            start, step = (
                create_launch("count_rounds", iteration_count, flag, writes=(state,))
                for iteration_count in (control.iteration_count, 0)
            )
            return _ConditionalType.CU_GRAPH_COND_TYPE_WHILE, start, [step]
        if isinstance(control, WhileCommand):
            predicate_launch = create_launch("test_predicate", flag)
            return _ConditionalType.CU_GRAPH_COND_TYPE_WHILE, predicate_launch, [predicate_launch]
        if state.size == 1:
            return _ConditionalType.CU_GRAPH_COND_TYPE_IF, create_launch("test_predicate", 0), []
        return _ConditionalType.CU_GRAPH_COND_TYPE_SWITCH, create_launch("choose_branch", len(control.bodies) - 1), []
