"""Times a run by thunk, with events on the stream."""

from collections.abc import Sequence
from contextlib import ExitStack

from cuda.bindings import driver

from thunkd_server.executable.thunks import Thunk
from thunkd_server.runtime.cuda.api import Handle, call_driver
from thunkd_server.runtime.cuda.command_executor import DeviceResources, ExecutionPlanner, ExecutionStep
from thunkd_server.runtime.cuda.commands import BufferAllocations, Command, NodeCommand
from thunkd_server.runtime.cuda.instruments import enqueue_delay
from thunkd_server.runtime.device import ThunkProfile

_MAX_PENDING_COMMANDS = 64
_DELAY_NANOSECONDS = 3_000_000  # about as long as the host takes to enqueue that many


class ThunkProfiler(ExecutionPlanner):
    """A thunk's `calls` are the launches that it made."""

    def __init__(self, resources: DeviceResources) -> None:
        super().__init__(resources)
        self._profiles: dict[int, ThunkProfile] = {}
        self._events: list[tuple[Handle, Handle]] = []
        self._pending: list[Thunk] = []
        self._cleanup = ExitStack()

    def measure_commands(self, commands: Sequence[Command], bases: BufferAllocations) -> list[ThunkProfile]:
        with self._cleanup:
            self.plan_on_stream(commands)(bases)
            self._collect_timings()
        return list(self._profiles.values())

    def create_enqueue_step(self, command: NodeCommand) -> ExecutionStep:
        return lambda bases: self._run_timed(command, bases)

    def _run_timed(self, command: NodeCommand, bases: BufferAllocations) -> None:
        gpu = self.resources.gpu
        if len(self._pending) == _MAX_PENDING_COMMANDS:
            self._collect_timings()
        if not self._pending:
            enqueue_delay(self.resources, _DELAY_NANOSECONDS)
        if len(self._pending) == len(self._events):
            self._events.append((self._create_event(), self._create_event()))
        start, end = self._events[len(self._pending)]
        call_driver(driver.cuEventRecord, start, gpu.stream)
        command.enqueue(gpu, bases)
        call_driver(driver.cuEventRecord, end, gpu.stream)
        self._pending.append(command.thunk)

    def _create_event(self) -> Handle:
        event = call_driver(driver.cuEventCreate, 0)
        self._cleanup.callback(driver.cuEventDestroy, event)
        return event

    def _collect_timings(self) -> None:
        self.resources.gpu.synchronize_stream()
        for thunk, (start, end) in zip(self._pending, self._events, strict=False):
            profile = self._profiles.setdefault(id(thunk), ThunkProfile(thunk))
            profile.calls += 1
            profile.seconds += call_driver(driver.cuEventElapsedTime, start, end) / 1000
        self._pending.clear()
