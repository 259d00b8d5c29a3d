"""Asynchronous collectives: their dedicated stream, their total order, and their graph nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cuda.bindings import driver

from thunkd_server.executable.thunks import BufferSlice, has_overlap
from thunkd_server.runtime.cuda.api import Handle, call_driver
from thunkd_server.runtime.cuda.command_executor import ExecutionPlanner, ExecutionStep, chain_steps
from thunkd_server.runtime.cuda.commands import BufferAllocations, Command, CustomCallCommand, NodeCommand
from thunkd_server.runtime.cuda.context import CudaContext

CAPTURE_GENERATION = BufferSlice(-1, 0, 0)
"""The last entry of a multi-device run's `bases` is a counter, incremented when all devices must recapture."""

_COLLECTIVE_ORDER_TOKEN = BufferSlice(-2, 0, 1)  # all collectives write it, so all devices order them alike


class _CollectiveStream:
    """The stream for collectives."""

    def __init__(self, gpu: CudaContext) -> None:
        self._compute_stream = gpu.stream
        self.stream = gpu.create_stream()
        self._event = call_driver(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        gpu.cleanup.callback(driver.cuEventDestroy, self._event)

    def fork(self) -> None:
        self._add_dependency(self._compute_stream, self.stream)

    def join(self) -> None:
        self._add_dependency(self.stream, self._compute_stream)

    def _add_dependency(self, signaling_stream: Handle, waiting_stream: Handle) -> None:
        call_driver(driver.cuEventRecord, self._event, signaling_stream)
        call_driver(driver.cuStreamWaitEvent, waiting_stream, self._event, 0)


@dataclass(eq=False)
class CollectiveCommand(CustomCallCommand):
    """In a graph it depends only on its data and on the previous collective, so kernels overlap with it."""

    node_types = CustomCallCommand.node_types | {
        getattr(driver.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{name}") for name in ("HOST", "EVENT_RECORD", "WAIT_EVENT")
    }

    def __post_init__(self) -> None:
        self.writes = (*self.writes, _COLLECTIVE_ORDER_TOKEN)

    def supports_conditional_body(self, gpu: CudaContext) -> bool:
        """NCCL records event and host nodes too, and the body of a conditional node may hold neither."""
        return False

    def get_bound_slices(self) -> Sequence[BufferSlice]:
        return [*super().get_bound_slices(), CAPTURE_GENERATION]

    def start_async(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        collective_stream = gpu.get_resource(_CollectiveStream)
        collective_stream.fork()
        self._enqueue_on(collective_stream.stream, bases)

    def enqueue(self, gpu: CudaContext, bases: BufferAllocations) -> None:
        try:
            self.start_async(gpu, bases)
        finally:
            gpu.get_resource(_CollectiveStream).join()


class AsyncCollectivePlanner(ExecutionPlanner):
    """Overlaps outside graphs too: the compute stream waits for a collective only on a data hazard."""

    def plan_on_stream(self, commands: Sequence[Command]) -> ExecutionStep:
        gpu = self.resources.gpu
        collective_stream = gpu.get_resource(_CollectiveStream)
        steps: list[ExecutionStep] = []
        in_flight: list[CollectiveCommand] = []
        for command in commands:
            if isinstance(command, CollectiveCommand):
                in_flight.append(command)
                steps.append(partial(command.start_async, gpu))
                continue
            if any(
                not isinstance(command, NodeCommand) or _has_data_hazard(command, collective)
                for collective in in_flight
            ):
                in_flight.clear()
                steps.append(lambda bases: collective_stream.join())
            steps.append(super().plan_on_stream([command]))
        all_steps = chain_steps(steps)

        def run_steps(bases: BufferAllocations) -> None:
            try:
                all_steps(bases)
            finally:
                collective_stream.join()

        return run_steps


def _has_data_hazard(first: NodeCommand, second: NodeCommand) -> bool:
    return has_overlap(first.writes, (*second.reads, *second.writes)) or has_overlap(first.reads, second.writes)
