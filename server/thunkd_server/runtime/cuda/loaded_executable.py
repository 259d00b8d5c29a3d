"""An executable that is loaded on a GPU."""

from collections.abc import Sequence
from contextlib import ExitStack

from thunkd.errors import ExecutionError
from thunkd_server.executable.executable import ALIGNMENT, Executable
from thunkd_server.executable.thunks import CommandBufferThunk
from thunkd_server.runtime.cuda.cancellation import CancellationTracker
from thunkd_server.runtime.cuda.command_emitter import CommandEmitter
from thunkd_server.runtime.cuda.command_executor import DeviceResources, ExecutionPlanner, ExecutionStep, chain_steps
from thunkd_server.runtime.cuda.commands import Command
from thunkd_server.runtime.cuda.profiler import ThunkProfiler
from thunkd_server.runtime.device import DeviceMemory, LoadedExecutable, ThunkProfile


class CudaLoadedExecutable(LoadedExecutable):
    def __init__(self, resources: DeviceResources, cancellation: CancellationTracker, executable: Executable) -> None:
        self._resources = resources
        self._cancellation = cancellation
        self._arguments = [entry_buffer.allocation for entry_buffer in executable.arguments]
        self._results = [entry_buffer.allocation for entry_buffer in executable.results]
        self._unaliased_donations = {
            entry_buffer.allocation for entry_buffer in executable.arguments if entry_buffer.donated
        }.difference(self._results)
        with ExitStack() as cleanup:
            self._plan_execution(executable, cleanup)
            self._bases = self._upload_constants(executable, cleanup)
            self.cleanup = cleanup.pop_all()

    def launch(self, arguments: Sequence[DeviceMemory]) -> list[DeviceMemory]:
        return self._run(self._step, arguments)

    def profile(self, arguments: Sequence[DeviceMemory]) -> tuple[list[DeviceMemory], list[ThunkProfile]]:
        profiles: list[ThunkProfile] = []
        profiler = ThunkProfiler(self._resources)
        return self._run(
            lambda bases: profiles.extend(profiler.measure_commands(self._commands, bases)), arguments
        ), profiles

    def unload(self) -> None:
        gpu = self._resources.gpu
        with self.cleanup:
            gpu.make_current()
            gpu.synchronize_stream()
        self._resources.memory.release_cached()

    def _plan_execution(self, executable: Executable, cleanup: ExitStack) -> None:
        emitter = CommandEmitter(self._resources.gpu, self._resources.kernels, executable, cleanup)
        self._plan_steps(emitter, executable, cleanup)
        allocations = list(enumerate(executable.allocations))
        self._per_run_allocations = [
            (index, allocation.size) for index, allocation in allocations if allocation.kind in ("output", "scratch")
        ]
        self._per_run_allocations.append((len(allocations), emitter.private_bytes))
        results = set(self._results)
        self._temp_indices = [index for index, _ in self._per_run_allocations if index not in results]

    def _plan_steps(self, emitter: CommandEmitter, executable: Executable, cleanup: ExitStack) -> None:
        planner = ExecutionPlanner(self._resources)
        self._commands: list[Command] = []
        steps = []
        for thunk in executable.thunks.thunks:
            commands = emitter.emit_commands(thunk)
            self._commands += commands
            as_graph = any(isinstance(inner, CommandBufferThunk) for inner in thunk.walk())
            steps.append(planner.plan_in_graphs(commands) if as_graph else planner.plan_on_stream(commands))
        cleanup.callback(planner.close)
        self._step = chain_steps(steps)
        self._is_interruptible = emitter.polls_cancel_flag

    def _upload_constants(self, executable: Executable, cleanup: ExitStack) -> list[int]:
        """Returns the addresses that never change, by allocation."""
        offsets, size = {}, 0
        for index, allocation in enumerate(executable.allocations):
            if allocation.kind == "constant":
                offsets[index] = size
                size += allocation.size + -allocation.size % ALIGNMENT
        block = self._resources.memory.allocate(size)
        cleanup.callback(self._resources.memory.free, block)
        bases = [0] * (len(executable.allocations) + 1)
        for index, offset in offsets.items():
            bases[index] = block.address + offset
            self._resources.transfers.write(bases[index], executable.allocations[index].data)
        return bases

    def _run(self, step: ExecutionStep, arguments: Sequence[DeviceMemory]) -> list[DeviceMemory]:
        pool = self._resources.memory
        self._resources.gpu.make_current()
        memory = dict(zip(self._arguments, arguments, strict=True))
        self._cancellation.begin_launch(self._is_interruptible)
        try:
            for index, size in self._per_run_allocations:
                memory[index] = pool.allocate(size)
            bases = self._bases.copy()
            for index, block in memory.items():
                bases[index] = block.address
            step(bases)
        except BaseException as error:
            for index, _ in self._per_run_allocations:
                if index in memory:
                    pool.free(memory[index])
            if isinstance(error, ExecutionError):
                self._resources.gpu.synchronize_stream()  # a library reports a device's fault as a failure of its own
            raise
        results = [memory[index] for index in self._results]
        self._cancellation.record_launch(arguments, results, self._is_interruptible)
        for index in self._temp_indices:
            pool.free(memory[index])
        for index in self._unaliased_donations:
            self._cancellation.record_free(memory[index])
            pool.free(memory[index])
        return results
