"""Executes commands: as CUDA graphs where possible, and otherwise individually on the stream."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from thunkd.errors import ExecutionError
from thunkd_server.runtime.cuda.api import DriverError
from thunkd_server.runtime.cuda.commands import (
    BufferAllocations,
    CaptureError,
    CaseCommand,
    Command,
    ControlFlowCommand,
    ForCommand,
    NodeCommand,
    get_address,
)
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.graph import GraphExec
from thunkd_server.runtime.cuda.graph_cache import GraphCache
from thunkd_server.runtime.cuda.kernels import KernelCache
from thunkd_server.runtime.cuda.memory import CudaMemoryPool
from thunkd_server.runtime.cuda.transfers import TransferManager

MAX_NODES_PER_GRAPH = 1 << 14
MAX_GRAPH_INSTANCES = 4
_MAX_UPDATES_BEFORE_INSTANTIATION = 3
_MAX_TRACKED_ADDRESS_SETS = 64
_ITERATIONS_PER_SYNC = 16  # bounds how far the host runs ahead in a loop, and so the cancellation latency

ExecutionStep = Callable[[BufferAllocations], None]

_log = logging.getLogger(__name__)


class DeviceResources:
    """The resources that one device's loaded executables share."""

    def __init__(self, gpu: CudaContext) -> None:
        self.gpu = gpu
        self.graphs = GraphCache(gpu)
        self.memory = CudaMemoryPool(gpu, self.graphs.evict_all)
        self.transfers = TransferManager(gpu)
        self.kernels = KernelCache(gpu)


class ExecutionPlanner:
    """Builds the execution steps of one loaded executable."""

    def __init__(self, resources: DeviceResources) -> None:
        self.resources = resources
        self.evicted_graph_count = 0  # evicted or discarded
        self._command_buffers: list[_CommandBuffer] = []

    def plan_on_stream(self, commands: Sequence[Command]) -> ExecutionStep:
        return chain_steps([self._plan_command(command, self.plan_on_stream) for command in commands])

    def plan_in_graphs(self, commands: Sequence[Command]) -> ExecutionStep:
        """Plans one graph, or if a command cannot be captured, graphs before it, after it and for its bodies."""
        steps: list[ExecutionStep] = []
        for fits, group in itertools.groupby(commands, self._fits_in_graph):
            if fits:
                steps += map(self._create_graph_step, _split_by_node_limit(list(group)))
            else:
                steps += (self._plan_command(command, self.plan_in_graphs) for command in group)
        return chain_steps(steps)

    def close(self) -> None:
        for command_buffer in self._command_buffers:
            command_buffer.discard_graphs()

    def create_enqueue_step(self, command: NodeCommand) -> ExecutionStep:
        gpu = self.resources.gpu
        return lambda bases: command.enqueue(gpu, bases)

    def _fits_in_graph(self, command: Command) -> bool:
        return command.node_count <= MAX_NODES_PER_GRAPH and command.is_capturable(self.resources.gpu)

    def _create_graph_step(self, commands: list[Command]) -> ExecutionStep:
        if len(commands) == 1 and isinstance(commands[0], NodeCommand):
            return self.create_enqueue_step(commands[0])  # a direct launch is faster, and needs no update
        self._command_buffers.append(_CommandBuffer(self, commands))
        return self._command_buffers[-1].run

    def _plan_command(self, command: Command, plan: Callable[[Sequence[Command]], ExecutionStep]) -> ExecutionStep:
        if isinstance(command, NodeCommand):
            return self.create_enqueue_step(command)
        bodies = [plan(body) for body in command.bodies]
        return lambda bases: self._run_control_flow(command, bodies, bases)

    def _run_control_flow(
        self, control: ControlFlowCommand, bodies: list[ExecutionStep], bases: BufferAllocations
    ) -> None:
        gpu = self.resources.gpu
        if isinstance(control, CaseCommand):
            value = self._read_state(control, bases)
            bodies[min(int(not value) if control.state.size == 1 else value, len(bodies) - 1)](bases)
        elif isinstance(control, ForCommand):
            for iteration in range(1, control.iteration_count + 1):
                if gpu.cancel_flag.value:
                    break
                bodies[0](bases)
                if iteration % _ITERATIONS_PER_SYNC == 0:
                    gpu.synchronize_stream()
        else:
            while self._read_state(control, bases) and not gpu.cancel_flag.value:
                bodies[0](bases)

    def _read_state(self, control: ControlFlowCommand, bases: BufferAllocations) -> int:
        """Reads `control.state` as unsigned, so that a negative index selects the last branch."""
        value = bytearray(control.state.size)
        self.resources.transfers.read(get_address(control.state, bases), value)
        return int.from_bytes(value, "little")


def chain_steps(steps: Sequence[ExecutionStep]) -> ExecutionStep:
    def run_steps(bases: BufferAllocations) -> None:
        for step in steps:
            step(bases)

    return steps[0] if len(steps) == 1 else run_steps


def _split_by_node_limit(commands: list[Command]) -> Iterator[list[Command]]:
    start = node_count = 0
    for index, command in enumerate(commands):
        if node_count + command.node_count > MAX_NODES_PER_GRAPH:
            yield commands[start:index]
            start, node_count = index, 0
        node_count += command.node_count
    yield commands[start:]


class _CommandBuffer:
    """Commands that run as one CUDA graph.

    New addresses update the least recently used instance. A recurring set of addresses, as when a caller holds one
    result while it requests the next, gets a dedicated instance.
    """

    def __init__(self, planner: ExecutionPlanner, commands: list[Command]) -> None:
        self._planner = planner
        self._resources = planner.resources
        self._commands = commands
        self._node_count = sum(command.node_count for command in commands)
        self._instances: dict[tuple[int, ...], GraphExec] = {}  # by their addresses, least recently used first
        self._miss_counts: Counter[tuple[int, ...]] = Counter()
        self._fallback: ExecutionStep | None = None

    def run(self, bases: BufferAllocations) -> None:
        addresses = tuple(bases)
        graph = self._instances.pop(addresses, None)
        if graph is None and self._fallback is None:
            graph = self._acquire_instance(addresses)
        if graph is not None:
            self._instances[addresses] = graph
            self._resources.graphs.mark_used(graph)
            graph.launch()
        elif self._fallback:
            self._fallback(bases)

    def discard_graphs(self) -> None:
        for graph in list(self._instances.values()):
            self._resources.graphs.evict(graph)

    def _acquire_instance(self, addresses: tuple[int, ...]) -> GraphExec | None:
        """Returns None, and sets `_fallback`, if the commands cannot be built into one graph."""
        if len(self._miss_counts) > _MAX_TRACKED_ADDRESS_SETS:
            self._miss_counts.clear()
        self._miss_counts[addresses] += 1
        try:
            if (
                self._instances
                and not self._should_instantiate(addresses)
                and (graph := self._update_lru_instance(addresses))
            ):
                return graph
            return self._resources.memory.retry_on_oom(lambda: self._instantiate_graph(addresses))
        except CaptureError as error:
            _log.info("a library call runs outside graphs, since it cannot be captured: %s", error)
            self._fallback = self._planner.plan_in_graphs(self._commands)
        except (DriverError, RuntimeError) as error:  # the bindings raise RuntimeError for a missing entry point
            _log.warning("a program runs on a stream, since the driver rejected its graph: %s", error)
            self._fallback = self._planner.plan_on_stream(self._commands)
        return None

    def _should_instantiate(self, addresses: tuple[int, ...]) -> bool:
        is_recurring = self._miss_counts[addresses] > _MAX_UPDATES_BEFORE_INSTANTIATION
        return (
            is_recurring
            and len(self._instances) < MAX_GRAPH_INSTANCES
            and self._resources.graphs.has_capacity(self._node_count)
        )

    def _update_lru_instance(self, addresses: tuple[int, ...]) -> GraphExec | None:
        old_addresses, graph = next(iter(self._instances.items()))
        updated = False
        try:
            graph.update(addresses)
            updated = True
        except ExecutionError:
            return None  # as when a library captures different kernels for the new addresses
        finally:
            if not updated:
                self._resources.gpu.synchronize_stream()
                self._resources.graphs.evict(graph)
        return self._instances.pop(old_addresses)

    def _instantiate_graph(self, addresses: tuple[int, ...]) -> GraphExec:
        resources = self._resources
        resources.graphs.ensure_capacity(self._node_count)
        graph = GraphExec(resources.gpu, resources.kernels, self._commands, addresses)
        resources.graphs.add(graph, self._node_count, self._remove_instance)
        return graph

    def _remove_instance(self, evicted: GraphExec) -> None:
        self._planner.evicted_graph_count += 1
        self._instances = {addresses: graph for addresses, graph in self._instances.items() if graph is not evicted}
