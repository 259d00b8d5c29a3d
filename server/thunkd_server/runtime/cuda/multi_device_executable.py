"""One GPU's instance of a multi-device executable.

NCCL requires all ranks to launch graphs from the same capture. Each rank has its own buffer addresses, so before a run
they vote on a capture that is valid on all of them, or else on which slot to recapture.
"""

import functools
import operator
import struct
from collections.abc import Sequence
from contextlib import ExitStack

from thunkd.errors import UnsupportedError
from thunkd_server.executable.executable import Executable
from thunkd_server.runtime.clique import Clique, require_clique
from thunkd_server.runtime.cuda.async_collectives import AsyncCollectivePlanner
from thunkd_server.runtime.cuda.command_emitter import CommandEmitter
from thunkd_server.runtime.cuda.command_executor import MAX_GRAPH_INSTANCES, DeviceResources
from thunkd_server.runtime.cuda.commands import BufferAllocations, Command
from thunkd_server.runtime.cuda.loaded_executable import CudaLoadedExecutable
from thunkd_server.runtime.device import DeviceMemory, ThunkProfile

_VOTE = struct.Struct("BB?")
"""A bitmask of the slots that are valid on this device, the slot to replace, and whether it can capture NCCL."""


class _CapturedGraphs:
    """The graphs of one run, with the addresses that they hold."""

    def __init__(self, resources: DeviceResources, commands: Sequence[Command]) -> None:
        self._planner = AsyncCollectivePlanner(resources)
        self._step = self._planner.plan_in_graphs(commands)
        self._bases: list[int] = []
        self._generation = 0
        self._evicted_graph_count = 0

    def is_valid_for(self, bases: BufferAllocations) -> bool:
        return bases == self._bases and self._evicted_graph_count == self._planner.evicted_graph_count

    def rebind_addresses(self, bases: BufferAllocations) -> None:
        self._bases, self._evicted_graph_count = list(bases), self._planner.evicted_graph_count
        self._generation += 1

    def run(self) -> None:
        self._step([*self._bases, self._generation])

    def close(self) -> None:
        self._planner.close()


class MultiDeviceLoadedExecutable(CudaLoadedExecutable):
    def _plan_steps(self, emitter: CommandEmitter, executable: Executable, cleanup: ExitStack) -> None:
        assert executable.spread
        self._device_count = executable.spread.devices
        self._commands = emitter.emit_commands(executable.thunks)
        self._collectives = emitter.collectives
        self._captures_by_clique: dict[Clique, dict[int, _CapturedGraphs]] = {}
        self._victim_slot = 0
        self._is_capture_enabled = True
        self._step = self._run_in_clique
        self._is_interruptible = True  # cancellation aborts its collectives
        cleanup.callback(self._release_all_cliques)

    def profile(self, arguments: Sequence[DeviceMemory]) -> tuple[list[DeviceMemory], list[ThunkProfile]]:
        raise UnsupportedError("a run on several GPUs cannot be timed by thunk")

    def release_clique(self, clique: Clique) -> None:
        """Destroys the graphs that reference the communicators of `clique`."""
        for capture in self._captures_by_clique.pop(clique, {}).values():
            capture.close()

    def _release_all_cliques(self) -> None:
        for clique in list(self._captures_by_clique):
            self.release_clique(clique)

    def _run_in_clique(self, bases: BufferAllocations) -> None:
        clique = require_clique(self._resources.gpu.clique, self._device_count)
        try:
            for collective in self._collectives:
                collective.connect()
            self._negotiate_capture(clique, bases).run()
        except BaseException:
            clique.abort()  # or collectives that are already queued might deadlock
            raise

    def _negotiate_capture(self, clique: Clique, bases: BufferAllocations) -> _CapturedGraphs:
        cached = self._captures_by_clique.get(clique, {})
        valid_mask = sum(1 << slot for slot, capture in cached.items() if capture.is_valid_for(bases))
        local_vote = _VOTE.pack(
            valid_mask, self._victim_slot, all(collective.capturable for collective in self._collectives)
        )
        valid_masks, victim_slots, can_capture = zip(
            *map(_VOTE.unpack, clique.all_gather_bytes(range(clique.size), b"launch", local_vote)), strict=True
        )
        if self._is_capture_enabled and not all(can_capture):
            self._disable_capture()
        elif valid_mask := functools.reduce(operator.and_, valid_masks):
            return cached[valid_mask.bit_length() - 1]
        clique.executables.add(self)
        captures, slot = self._captures_by_clique.setdefault(clique, {}), victim_slots[0]
        self._victim_slot = (slot + 1) % MAX_GRAPH_INSTANCES
        if slot not in captures:
            captures[slot] = _CapturedGraphs(self._resources, self._commands)
        captures[slot].rebind_addresses(bases)
        return captures[slot]

    def _disable_capture(self) -> None:
        """A collective must be in a graph on every device, or on none."""
        self._is_capture_enabled = False
        for collective in self._collectives:
            collective.capturable = False
        self._release_all_cliques()
