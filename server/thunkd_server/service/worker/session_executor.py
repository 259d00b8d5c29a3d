"""Executes one session's commands in order, as a coroutine that yields so that other sessions can be scheduled."""

import json
import os
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

from thunkd.arrays import ArrayType, create_argument_count_error, create_type_mismatch_error
from thunkd.errors import (
    CancelledError,
    DeviceLostError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.runtime.device import Device, DeviceMemory
from thunkd_server.service import session_channel
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.processes import read_and_close
from thunkd_server.service.session_channel import ControlMessage, PollEvent, SessionChannel
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.clique_cache import CliqueCache
from thunkd_server.service.worker.executable_cache import ExecutableCache, ExecutableEntry
from thunkd_server.service.worker.execution_queue import ExecutionQueue
from thunkd_server.service.worker.handle_table import HandleTable, TypedBuffer, check_donations

SessionCoroutine = Generator[PollEvent | None, None, None]
"""Yields None at a preemption point, or else the poll event that it blocks on."""

_MAX_CANCELLED_IDS = 4096


class SessionState:
    """The session state that the worker's device thread and control thread share."""

    def __init__(self, channel: SessionChannel, client: str, session_id: int = 0) -> None:
        self.channel = channel
        self.session_id = session_id
        self.client = client
        self.max_in_flight = 1
        self.is_closed = False
        self._cancelled_ids: set[int] = set()
        self._lock = threading.Lock()

    def cancel_commands(self, command_ids: Sequence[int]) -> None:
        with self._lock:
            self._cancelled_ids.update(command_ids)
            if len(self._cancelled_ids) > _MAX_CANCELLED_IDS:
                self._cancelled_ids = set(sorted(self._cancelled_ids)[-_MAX_CANCELLED_IDS // 2 :])

    def is_cancelled(self, command_id: int) -> bool:
        return self.is_closed or command_id in self._cancelled_ids

    def get_done_count(self) -> int:
        return self.channel.counters[session_channel.COMMANDS_DONE]


class SessionExecutor:
    def __init__(
        self,
        state: SessionState,
        table: HandleTable,
        device: Device,
        executable_cache: ExecutableCache,
        queue: ExecutionQueue,
        cliques: CliqueCache,
        settings: Settings,
    ) -> None:
        self._state = state
        self._channel = state.channel
        self._handles = table
        self._device = device
        self._executable_cache = executable_cache
        self._queue = queue
        self._cliques = cliques
        self._clique_id = 0  # nonzero if a MultiDeviceCoordinator drives this session
        self._settings = settings

    def serve_commands(self) -> SessionCoroutine:
        """Raises EOFError when the session ends, and DeviceLostError."""
        receiver, counters, table = self._channel.receiver, self._channel.counters, self._handles
        while True:
            frame = receiver.receive_frame()
            if frame is None:
                yield receiver.readable
                continue
            if isinstance(frame, ControlMessage):
                self._handle_control_message(frame)
                counters[session_channel.EXECUTABLE_COUNT] = len(table.executables)
                yield None
                continue
            chunk, request = wire.parse_with_chunk(frame, pb.SessionRequest)
            for command in request.commands:
                yield from self._execute_command(command, chunk)
                counters[session_channel.BUFFER_COUNT] = len(table.buffers)
                counters[session_channel.EXECUTABLE_COUNT] = len(table.executables)
                counters[session_channel.COMMANDS_DONE] += 1
                yield None
            receiver.release_frame()

    def _handle_control_message(self, message: ControlMessage) -> None:
        fields = json.loads(message.payload)
        if "clique" in fields and message.descriptor is not None:
            self._clique_id = self._cliques.update_cliques(fields, message.descriptor)
        else:
            self._add_executable(fields, message)

    def _add_executable(self, fields: dict[str, Any], message: ControlMessage) -> None:
        handle, key = fields["handle"], fields.get("key", "")
        entry, descriptor = self._executable_cache.find_entry(key), message.descriptor
        if entry and descriptor is not None:
            os.close(descriptor)
        data = b"" if entry or descriptor is None else read_and_close(descriptor)
        try:
            self._handles.reserve_handles(range(handle, handle + 1))
        except Error:
            return
        try:
            if "rejection" in fields:
                raise UnsupportedError(fields["rejection"])
            entry = entry or ExecutableEntry(key, data)
            self._handles.add_executable(handle, entry)
            self._executable_cache.load_executable(entry)
        except DeviceLostError:
            raise
        except Exception as exception:
            if not isinstance(exception, OutOfMemoryError):  # memory may be available by launch time
                self._handles.set_error([handle], to_error(exception))

    def _execute_command(self, command: pb.Command, chunk: memoryview) -> SessionCoroutine:
        table, kind = self._handles, command.WhichOneof("kind")
        try:
            if command.release:
                table.release_handles(command.release)
            if kind == "launch":
                launch = command.launch
                if not launch.first_result:
                    yield from self._launch_and_fetch(command, launch)
                    return
                if self._clique_id:
                    with self._cliques.join_clique(self._clique_id):
                        self._launch_to_handles(command, launch)
                else:
                    self._launch_to_handles(command, launch)
            elif kind == "put":
                self._put_buffer(command.put)
            elif kind == "write":
                table.append_data(command.write, chunk)
            elif kind == "wait":
                self._queue.synchronize()
                table.get_buffer(command.wait)
            elif kind == "fetch":
                self._queue.synchronize()
                buffer = table.get_buffer(command.fetch)
                yield from self._send_arrays(command, [buffer], pb.SessionResponse(type=buffer[1].to_proto()))
                return
            response = {}
        except (DeviceLostError, EOFError):
            raise
        except Exception as exception:
            response = {"error": to_error_fields(to_error(exception))}
        if command.reply:
            yield from self._send_response(pb.SessionResponse(id=command.id, **response))  # type: ignore[arg-type]

    def _put_buffer(self, put: pb.PutCommand) -> None:
        handles = range(put.buffer, put.buffer + 1)
        self._handles.reserve_handles(handles)
        try:
            self._handles.begin_buffer(put.buffer, ArrayType.from_proto(put.array.type))
            self._handles.append_data(put.buffer, memoryview(put.array.data))
        except Error as error:
            self._propagate_error(error, handles)

    def _launch_to_handles(self, command: pb.Command, launch: pb.LaunchCommand) -> None:
        """Launches a run whose results stay on the device."""
        table, first_handle = self._handles, launch.first_result
        try:
            entry = table.get_executable(launch.executable)
        except Error as error:
            raise table.record_rejection(first_handle, error) from None
        handles = range(first_handle, first_handle + len(entry.results))
        table.reserve_handles(handles)
        try:
            results = self._start_run(command, launch, entry, lambda error: table.set_error(handles, error), handles)
        except Exception as exception:
            self._propagate_error(exception, handles)
        table.buffers.update(zip(handles, results, strict=True))
        if command.reply or launch.timeout or entry.has_loop or self._queue.is_full:
            self._queue.synchronize()
        if command.reply and handles:
            table.get_buffer(first_handle)

    def _launch_and_fetch(self, command: pb.Command, launch: pb.LaunchCommand) -> SessionCoroutine:
        """Launches a run and sends its results in the response."""
        failures: list[Error] = []
        results = self._start_run(command, launch, self._handles.get_executable(launch.executable), failures.append)
        try:
            self._queue.synchronize()
            if failures:
                raise failures.pop()
            yield from self._send_arrays(command, results, pb.SessionResponse())
        finally:
            for result in results:
                self._handles.free_buffer(result)

    def _propagate_error(self, exception: Exception, handles: range) -> NoReturn:
        """Stores the error under the command's output `handles`, and raises it."""
        if isinstance(exception, DeviceLostError):
            raise exception
        error = to_error(exception)
        self._handles.set_error(handles, error)
        raise to_error(error) from None

    def _start_run(
        self,
        command: pb.Command,
        launch: pb.LaunchCommand,
        entry: ExecutableEntry,
        on_failure: Callable[[Error], None],
        result_handles: range = range(0),
    ) -> list[TypedBuffer]:
        table, queue, handles = self._handles, self._queue, list(launch.arguments)
        if self._state.is_cancelled(command.id):
            raise CancelledError("the run was cancelled")
        timeout = min(launch.timeout, self._settings.max_run_timeout) if launch.timeout > 0 else 0
        queue.prepare_launch(is_exclusive=bool(timeout) or command.reply or entry.has_loop)
        inline_buffers: dict[int, TypedBuffer] = {}
        try:
            arguments = self._resolve_arguments(launch, entry, handles, inline_buffers)
            table.check_memory_quota(entry.run_bytes)
            loaded = entry.loaded or self._executable_cache.load_executable(entry)

            def launch_run() -> list[DeviceMemory]:
                timeout_seconds = timeout or self._settings.run_timeout
                return queue.launch_executable(
                    self._state,
                    command.id,
                    timeout_seconds,
                    loaded,
                    arguments,
                    on_failure,
                    result_handles,
                    entry.has_blocking_call,
                )

            try:
                results = self._executable_cache.retry_with_eviction(launch_run, entry)
            except Error as error:
                if not isinstance(error, OutOfMemoryError | DeviceLostError):  # donated buffers may be clobbered
                    table.set_error([handles[position] for position in entry.donated], to_error(error))
                raise
            table.record_run(entry, handles)
            for position in entry.donated:
                inline_buffers.pop(position, None)
            return list(zip(results, entry.results, strict=True))
        finally:
            for buffer in inline_buffers.values():
                table.free_buffer(buffer)

    def _resolve_arguments(
        self,
        launch: pb.LaunchCommand,
        entry: ExecutableEntry,
        handles: list[int],
        inline_buffers: dict[int, TypedBuffer],
    ) -> list[DeviceMemory]:
        """Validates every argument. Inline arrays are uploaded to the device and recorded in `inline_buffers`."""
        if len(handles) != len(entry.arguments):
            raise create_argument_count_error(len(entry.arguments), len(handles))
        if handles.count(0) != len(launch.arrays):
            raise InvalidArgumentError(f"len(launch.arrays) is {len(launch.arrays)}, expected {handles.count(0)}")
        arrays, buffers = iter(launch.arrays), self._handles.buffers
        arguments: list[DeviceMemory] = []
        for handle, expected in zip(handles, entry.arguments, strict=True):
            if handle:
                memory, actual = buffers.get(handle) or self._handles.get_buffer(handle)
                if actual != expected:
                    raise create_type_mismatch_error(len(arguments), expected, actual)
            else:
                memory = self._upload_inline_argument(next(arrays), len(arguments), entry, inline_buffers)
            arguments.append(memory)
        if entry.donated:
            check_donations(handles, entry.donated)
        return arguments

    def _upload_inline_argument(
        self, array: pb.Array, position: int, entry: ExecutableEntry, inline_buffers: dict[int, TypedBuffer]
    ) -> DeviceMemory:
        expected, data = entry.arguments[position], array.data
        if array.type != entry.argument_protos[position] and (actual := ArrayType.from_proto(array.type)) != expected:
            raise create_type_mismatch_error(position, expected, actual)
        if len(data) != expected.nbytes:
            raise InvalidArgumentError(f"argument {position} is {expected} of {expected.nbytes} bytes, not {len(data)}")
        memory = self._handles.allocate_memory(len(data), entry)
        inline_buffers[position] = memory, expected
        if data:
            self._device.write(memory, 0, memoryview(data))
        return memory

    def _send_arrays(
        self, command: pb.Command, buffers: Sequence[TypedBuffer], response: pb.SessionResponse
    ) -> SessionCoroutine:
        """Reads from the device straight into the frames."""
        if not command.reply:
            return
        unread = [(memory, array_type.nbytes) for memory, array_type in reversed(buffers)]
        remaining_bytes, offset = sum([size for _, size in unread]), 0

        def fill_chunk(chunk: memoryview) -> None:
            nonlocal offset
            while chunk:
                memory, size = unread[-1]
                count = min(size - offset, len(chunk))
                if count:
                    self._device.read(memory, offset, chunk[:count])
                chunk, offset = chunk[count:], offset + count
                if offset == size:
                    unread.pop()
                    offset = 0

        response.id = command.id
        while remaining_bytes > wire.CHUNK_BYTES:
            response.more = True
            yield from self._send_response(response, wire.CHUNK_BYTES, fill_chunk)
            remaining_bytes -= wire.CHUNK_BYTES
            response = pb.SessionResponse(id=command.id)
            yield None
            if self._state.is_cancelled(command.id):
                raise CancelledError("the transfer was cancelled")
        yield from self._send_response(response, remaining_bytes, fill_chunk)

    def _send_response(
        self, response: pb.SessionResponse, chunk_size: int = 0, fill_chunk: Callable[[memoryview], None] | None = None
    ) -> SessionCoroutine:
        sender, suffix = self._channel.sender, response.SerializeToString()
        prefix = wire.encode_chunk_prefix(chunk_size) if chunk_size else b""
        end = len(prefix) + chunk_size
        while (frame := sender.reserve_frame(end + len(suffix))) is None:
            yield sender.slot_freed
        frame[: len(prefix)], frame[end:] = prefix, suffix
        if fill_chunk:
            fill_chunk(frame[len(prefix) : end])
        while not sender.commit_frame():
            yield sender.writable
