"""Commands: the load-time form of thunks. Each can be enqueued on a stream or added to a CUDA graph.

They refer to memory by buffer slice. A run supplies `bases`, the base address of each allocation.
"""

import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cuda.bindings import driver

from thunkd.errors import ExecutionError
from thunkd_server.executable.thunks import BufferSlice, Thunk
from thunkd_server.runtime.cuda.api import Handle, call_driver
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler

BufferAllocations = Sequence[int]


def get_address(buffer_slice: BufferSlice, bases: BufferAllocations) -> int:
    return bases[buffer_slice.allocation] + buffer_slice.offset


@dataclass(eq=False)
class NodeCommand(ABC):
    """A command that is one node of a graph."""

    thunk: Thunk
    reads: tuple[BufferSlice, ...]
    writes: tuple[BufferSlice, ...]

    node_count = 1

    def supports_conditional_body(self, gpu: CudaContext) -> bool:
        """Whether the body of a conditional node may contain this command."""
        return True

    def is_capturable(self, gpu: CudaContext) -> bool:
        return True

    def get_bound_slices(self) -> Sequence[BufferSlice]:
        """Returns the slices whose addresses the node's parameters hold, excluding those reached by pointer array."""
        return self.reads + self.writes

    @abstractmethod
    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None: ...

    @abstractmethod
    def add_node(
        self, gpu: CudaContext, bases: BufferAllocations, graph: Handle, dependencies: list[Handle]
    ) -> Handle: ...

    @abstractmethod
    def update_node(self, gpu: CudaContext, bases: BufferAllocations, graph_exec: Handle, node: Handle) -> None: ...


@dataclass(eq=False)
class LaunchCommand(NodeCommand):
    """A kernel launch. Each argument is 64 bits: an integer, or the address of a slice."""

    function: Handle
    arguments: Sequence[BufferSlice | int]
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    cooperative: bool = False

    def __post_init__(self) -> None:
        count = len(self.arguments)
        self._slices = [
            (i, buffer_slice) for i, buffer_slice in enumerate(self.arguments) if isinstance(buffer_slice, BufferSlice)
        ]
        self._argument_values = (ctypes.c_uint64 * count)(
            *(0 if isinstance(argument, BufferSlice) else argument for argument in self.arguments)
        )
        first_address = ctypes.addressof(self._argument_values)
        self._pointers = (ctypes.c_uint64 * count)(*range(first_address, first_address + 8 * count, 8))

    def supports_conditional_body(self, gpu: CudaContext) -> bool:
        return not (self.cooperative and gpu.uses_mps)

    def get_bound_slices(self) -> Sequence[BufferSlice]:
        return [buffer_slice for _, buffer_slice in self._slices]

    def _bind_arguments(self, bases: BufferAllocations) -> int:
        """Returns the `kernelParams` pointer. The driver copies the values before its call returns."""
        for index, buffer_slice in self._slices:
            self._argument_values[index] = bases[buffer_slice.allocation] + buffer_slice.offset
        return ctypes.addressof(self._pointers)

    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        self.enqueue_on(gpu.stream, bases)

    def enqueue_on(self, stream: Handle, bases: BufferAllocations) -> None:
        launch_dims = (self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes)
        if self.cooperative:
            call_driver(
                driver.cuLaunchCooperativeKernel, self.function, *launch_dims, stream, self._bind_arguments(bases)
            )
        else:
            call_driver(driver.cuLaunchKernel, self.function, *launch_dims, stream, self._bind_arguments(bases), 0)

    def _create_node_params(self, bases: BufferAllocations) -> Handle:
        params = driver.CUDA_KERNEL_NODE_PARAMS()
        params.func = self.function
        params.gridDimX, params.gridDimY, params.gridDimZ = self.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = self.threads, 1, 1
        params.sharedMemBytes = self.shared_bytes
        params.kernelParams = self._bind_arguments(bases)
        return params

    def add_node(self, gpu: CudaContext, bases: BufferAllocations, graph: Handle, dependencies: list[Handle]) -> Handle:
        node = call_driver(
            driver.cuGraphAddKernelNode, graph, dependencies, len(dependencies), self._create_node_params(bases)
        )
        if self.cooperative:
            value = driver.CUkernelNodeAttrValue()
            value.cooperative = 1
            attribute = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            call_driver(driver.cuGraphKernelNodeSetAttribute, node, attribute, value)
        return node

    def update_node(self, gpu: CudaContext, bases: BufferAllocations, graph_exec: Handle, node: Handle) -> None:
        call_driver(driver.cuGraphExecKernelNodeSetParams, graph_exec, node, self._create_node_params(bases))


class MemcpyCommand(NodeCommand):
    def __init__(self, thunk: Thunk, source: BufferSlice, destination: BufferSlice) -> None:
        super().__init__(thunk, (source,), (destination,))
        self._source = source
        self._destination = destination

    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        source, destination = get_address(self._source, bases), get_address(self._destination, bases)
        call_driver(driver.cuMemcpyDtoDAsync, destination, source, self._source.size, gpu.stream)

    def _create_node_params(self, bases: BufferAllocations) -> Handle:
        params = driver.CUDA_MEMCPY3D()
        params.srcMemoryType = params.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        params.srcDevice = get_address(self._source, bases)
        params.dstDevice = get_address(self._destination, bases)
        params.WidthInBytes, params.Height, params.Depth = self._source.size, 1, 1
        return params

    def add_node(self, gpu: CudaContext, bases: BufferAllocations, graph: Handle, dependencies: list[Handle]) -> Handle:
        return call_driver(
            driver.cuGraphAddMemcpyNode,
            graph,
            dependencies,
            len(dependencies),
            self._create_node_params(bases),
            gpu.context,
        )

    def update_node(self, gpu: CudaContext, bases: BufferAllocations, graph_exec: Handle, node: Handle) -> None:
        call_driver(
            driver.cuGraphExecMemcpyNodeSetParams, graph_exec, node, self._create_node_params(bases), gpu.context
        )


class MemsetCommand(NodeCommand):
    def __init__(self, thunk: Thunk, destination: BufferSlice, pattern: int = 0) -> None:
        super().__init__(thunk, (), (destination,))
        self._destination = destination
        self._element_size = 1 if (destination.offset | destination.size) % 4 else 4
        self._value = pattern % 256**self._element_size
        self._count = destination.size // self._element_size

    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        memset = driver.cuMemsetD32Async if self._element_size == 4 else driver.cuMemsetD8Async
        call_driver(memset, get_address(self._destination, bases), self._value, self._count, gpu.stream)

    def _create_node_params(self, bases: BufferAllocations) -> Handle:
        params = driver.CUDA_MEMSET_NODE_PARAMS()
        params.dst = get_address(self._destination, bases)
        params.value, params.elementSize, params.width, params.height = self._value, self._element_size, self._count, 1
        return params

    def add_node(self, gpu: CudaContext, bases: BufferAllocations, graph: Handle, dependencies: list[Handle]) -> Handle:
        return call_driver(
            driver.cuGraphAddMemsetNode,
            graph,
            dependencies,
            len(dependencies),
            self._create_node_params(bases),
            gpu.context,
        )

    def update_node(self, gpu: CudaContext, bases: BufferAllocations, graph_exec: Handle, node: Handle) -> None:
        call_driver(
            driver.cuGraphExecMemsetNodeSetParams, graph_exec, node, self._create_node_params(bases), gpu.context
        )


class CaptureError(ExecutionError):
    """Stream capture of a custom call failed; its handler's `capturable` is now False."""


_CAPTURABLE_NODE_TYPES = {
    getattr(driver.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{name}") for name in ("KERNEL", "MEMCPY", "MEMSET", "EMPTY")
}


@dataclass(eq=False)
class CustomCallCommand(NodeCommand):
    """A custom call. It is captured into a separate child graph, so a failed capture leaves the parent intact."""

    handler: CustomCallHandler
    operands: Sequence[BufferSlice]
    results: Sequence[BufferSlice]
    workspace: BufferSlice

    node_types = _CAPTURABLE_NODE_TYPES  # that its capture may hold

    def is_capturable(self, gpu: CudaContext) -> bool:
        return self.handler.capturable

    def get_bound_slices(self) -> Sequence[BufferSlice]:
        return [buffer_slice for buffer_slice in (*self.operands, *self.results, self.workspace) if buffer_slice.size]

    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        self._enqueue_on(gpu.stream, bases)

    def _enqueue_on(self, stream: Handle, bases: BufferAllocations) -> None:
        operands = [get_address(buffer_slice, bases) for buffer_slice in self.operands]
        results = [get_address(buffer_slice, bases) for buffer_slice in self.results]
        workspace = get_address(self.workspace, bases) if self.workspace.size else 0
        self.handler.enqueue(int(stream), operands, results, workspace)

    def add_node(self, gpu: CudaContext, bases: BufferAllocations, graph: Handle, dependencies: list[Handle]) -> Handle:
        with self._capture_graph(gpu.capture_stream, bases) as child:
            return call_driver(driver.cuGraphAddChildGraphNode, graph, dependencies, len(dependencies), child)

    def update_node(self, gpu: CudaContext, bases: BufferAllocations, graph_exec: Handle, node: Handle) -> None:
        with self._capture_graph(gpu.capture_stream, bases) as child:
            call_driver(driver.cuGraphExecChildGraphNodeSetParams, graph_exec, node, child)

    @contextmanager
    def _capture_graph(self, stream: Handle, bases: BufferAllocations) -> Iterator[Handle]:
        call_driver(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        graph = None
        try:
            try:
                self._enqueue_on(stream, bases)
            finally:
                graph = call_driver(driver.cuStreamEndCapture, stream)
            _prepare_child_graph(graph, self.node_types)
        except ExecutionError as error:
            # An error that is not specific to capture recurs when the handler runs on the stream.
            self.handler.capturable = False
            raise CaptureError(str(error)) from error
        else:
            yield graph
        finally:
            if graph is not None:
                driver.cuGraphDestroy(graph)


def _prepare_child_graph(child: Handle, node_types: set[Handle]) -> None:
    _, node_count = call_driver(driver.cuGraphGetNodes, child, 0)
    if not node_count:
        call_driver(driver.cuGraphAddEmptyNode, child, [], 0)  # an empty child crashes instantiation
        return
    nodes, _ = call_driver(driver.cuGraphGetNodes, child, node_count)
    if not node_types.issuperset(call_driver(driver.cuGraphNodeGetType, node) for node in nodes):
        raise ExecutionError("the captured graph contains an unsupported node: allocation, event or host call")


@dataclass(eq=False)
class ControlFlowCommand:
    """A command with nested commands: a conditional node in a graph, or host-driven control flow on a stream."""

    state: BufferSlice  # a predicate, a selector or a counter
    bodies: list[list["Command"]]
    thunk: Thunk

    def supports_conditional_body(self, gpu: CudaContext) -> bool:
        return True

    @functools.cached_property
    def reads(self) -> tuple[BufferSlice, ...]:
        return (self.state, *{buffer_slice for command in self._iter_commands() for buffer_slice in command.reads})

    @functools.cached_property
    def writes(self) -> tuple[BufferSlice, ...]:
        return tuple({buffer_slice for command in self._iter_commands() for buffer_slice in command.writes})

    @functools.cached_property
    def node_count(self) -> int:
        return 3 + sum(command.node_count for command in self._iter_commands())

    def is_capturable(self, gpu: CudaContext) -> bool:
        return all(
            command.supports_conditional_body(gpu) and command.is_capturable(gpu) for command in self._iter_commands()
        )

    def _iter_commands(self) -> Iterator["Command"]:
        return (command for body in self.bodies for command in body)


class CaseCommand(ControlFlowCommand):
    """Runs the body that `state` selects, with the semantics of ConditionalThunk."""


class WhileCommand(ControlFlowCommand):
    """Runs its one body as long as the byte in `state` is set."""


@dataclass(eq=False)
class ForCommand(ControlFlowCommand):
    """Runs its one body `iteration_count` times, at least once. In a graph, `state` holds the counter."""

    iteration_count: int

    @functools.cached_property
    def writes(self) -> tuple[BufferSlice, ...]:
        return (self.state, *super().writes)


Command = NodeCommand | ControlFlowCommand
