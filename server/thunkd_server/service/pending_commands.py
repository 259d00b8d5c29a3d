"""The commands of a session that its worker has not finished.

A worker reads no command while it runs one, so only the frontend can see how later commands affect that run.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from thunkd_proto import service_pb2 as pb
from thunkd_server.service import session_channel

MIN_DROPPED_RUN_SECONDS = 1.0
"""A shorter run finishes, so a loop that launches, drops the results and waits at the end does all of its work."""


class ExecutableTraits(NamedTuple):
    result_count: int
    has_side_effect: bool


class PendingCommands:
    """`done_count` is always the number of commands that the worker has finished."""

    def __init__(self, channel: session_channel.SessionChannel) -> None:
        self._channel = channel
        self._batches: deque[tuple[int, Sequence[pb.Command]]] = deque()  # each with the count up to its end
        self.added_count = 0
        self.executables: dict[int, ExecutableTraits] = {}  # by handle
        self._lock = threading.Lock()
        self._oldest_index = -1
        self._oldest_since = 0.0

    def add(self, commands: Sequence[pb.Command]) -> None:
        with self._lock:
            self._discard_finished(self._channel.counters[session_channel.COMMANDS_DONE])
            self.added_count += len(commands)
            self._batches.append((self.added_count, commands))

    def add_executable(self, handle: int, info: pb.ExecutableInfo) -> None:
        with self._lock:
            self.executables[handle] = ExecutableTraits(len(info.results), info.has_side_effect)

    def is_stalled(self, done_count: int) -> bool:
        """Whether every call for MIN_DROPPED_RUN_SECONDS has found the same command unfinished."""
        with self._lock:
            self._discard_finished(done_count)
            oldest_index = done_count if self._batches else -1
        if oldest_index != self._oldest_index:
            self._oldest_index, self._oldest_since = oldest_index, time.monotonic()
        return oldest_index >= 0 and time.monotonic() - self._oldest_since >= MIN_DROPPED_RUN_SECONDS

    def list_unfinished(self, done_count: int) -> list[pb.Command]:
        with self._lock:
            batches = list(self._batches)
        return [
            command
            for end, commands in batches
            if end > done_count
            for command in commands[max(len(commands) - (end - done_count), 0) :]
        ]

    def _discard_finished(self, done_count: int) -> None:
        while self._batches and self._batches[0][0] <= done_count:
            commands = self._batches.popleft()[1]
            # Scan only if the worker has released an executable.
            if len(self.executables) > self._channel.counters[session_channel.EXECUTABLE_COUNT]:
                for command in commands:
                    for handle in command.release:
                        self.executables.pop(handle, None)


def _get_results(launch: pb.LaunchCommand, executables: Mapping[int, ExecutableTraits]) -> range:
    traits = executables.get(launch.executable)
    result_count = traits.result_count if traits and launch.first_result else 0
    return range(launch.first_result, launch.first_result + result_count)


def find_dropped_launches(commands: Sequence[pb.Command], executables: Mapping[int, ExecutableTraits]) -> list[int]:
    """The ids of the launches whose results are all released before any command that is needed reads them."""
    dead_handles: set[int] = set()
    dropped_ids = []
    for command in reversed(commands):
        if command.HasField("launch"):
            results = _get_results(command.launch, executables)
            is_dropped = bool(results) and not command.reply and dead_handles.issuperset(results)
            if is_dropped and not executables[command.launch.executable].has_side_effect:
                dropped_ids.append(command.id)
            else:
                dead_handles.difference_update(command.launch.arguments)
            dead_handles.difference_update(results)
        else:
            dead_handles.discard(command.fetch or command.wait)
        dead_handles.update(command.release)
    return dropped_ids[::-1]


def find_dependent_replies(
    commands: Sequence[pb.Command],
    executables: Mapping[int, ExecutableTraits],
    failed_id: int,
    failed_results: Iterable[int],
) -> list[int]:
    """The ids of the commands that request a reply and that fail because the launch `failed_id` does."""
    failed_handles, reply_ids = set(failed_results), []
    for command in commands:
        if command.id != failed_id:
            failed_handles.difference_update(command.release)
        inputs = command.launch.arguments if command.HasField("launch") else [command.fetch or command.wait]
        if command.id == failed_id or not failed_handles.isdisjoint(inputs):
            failed_handles.update(_get_results(command.launch, executables))
            if command.reply:
                reply_ids.append(command.id)
    return reply_ids
