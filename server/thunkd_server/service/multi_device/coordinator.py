"""Executes the commands of a multi-device session. The client sees global arrays, and each worker sees its shards."""

import json
import os
from collections.abc import Callable, Iterable, Sequence

from thunkd.arrays import ArrayType, create_argument_count_error, create_type_mismatch_error
from thunkd.errors import CancelledError, Error, InvalidArgumentError, UnsupportedError
from thunkd.sharding import REPLICATED, Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire
from thunkd_server.service import session_channel
from thunkd_server.service.admission import RequestContext
from thunkd_server.service.error_conversion import to_error, to_error_fields
from thunkd_server.service.multi_device.gang_scheduling import DeviceLock, acquire_clique
from thunkd_server.service.multi_device.handle_table import MultiDeviceHandleTable, ShardedBuffer, ShardedExecutable
from thunkd_server.service.multi_device.shard_layout import ShardLayout
from thunkd_server.service.multi_device.worker_session import (
    WorkerSession,
    broadcast_control_message,
    launch_on_all_devices,
    poll_events,
    send_frame,
    wait_for_all_responses,
)
from thunkd_server.service.session_channel import ControlMessage, SessionChannel
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker.handle_table import DONATED_BUFFER_ERROR, check_donations


class MultiDeviceCoordinator:
    def __init__(
        self,
        channel: SessionChannel,
        sessions: Sequence[WorkerSession],
        device_locks: Sequence[DeviceLock],
        settings: Settings,
        is_cancelled: Callable[[int], bool],
    ) -> None:
        self.executable_infos: dict[int, pb.ExecutableInfo] = {}  # by handle; set before the control message
        self._channel = channel
        self._sessions = sessions
        self._device_locks = device_locks
        self._is_cancelled = is_cancelled
        self._handles = MultiDeviceHandleTable(sessions, settings)
        self._clique_id = 0  # the last one sent to the workers

    def serve_commands(self) -> None:
        """Raises EOFError when the session ends or a worker is lost."""
        receiver, counters = self._channel.receiver, self._channel.counters
        while True:
            frame = receiver.receive_frame()
            if frame is None:
                self._wait_for_command()
            elif isinstance(frame, ControlMessage):
                self._add_executable(frame)
            else:
                chunk, request = wire.parse_with_chunk(frame, pb.SessionRequest)
                for command in request.commands:
                    self._handle_command(command, chunk)
                    counters[session_channel.EXECUTABLE_COUNT] = len(self._handles.executables)
                    counters[session_channel.COMMANDS_DONE] += 1
                receiver.release_frame()
            counters[session_channel.BUFFER_COUNT], counters[session_channel.EXECUTABLE_COUNT] = (
                len(self._handles.buffers),
                len(self._handles.executables),
            )

    def _wait_for_command(self) -> None:
        for session in self._sessions:
            if session.handles_to_release:
                session.send_commands(pb.Command())
        senders = [self._channel.sender, *(session.sender for session in self._sessions)]
        for sender in senders:
            sender.trim_idle_ring()
        timeout = session_channel.RING_IDLE_SECONDS if any(sender.last_slot_time for sender in senders) else None
        ready_fds = poll_events(
            self._channel.receiver.readable, *(session.readable for session in self._sessions), timeout=timeout
        )
        for session in self._sessions:
            if session.readable[0] in ready_fds:
                session.receive_response()  # no request is pending, so this only detects EOF

    def _add_executable(self, message: ControlMessage) -> None:
        fields = json.loads(message.payload)
        handle, worker_handle = fields["handle"], self._handles.allocate_worker_handles(1).start
        try:
            info = self.executable_infos.pop(handle, pb.ExecutableInfo())
            self._handles.reserve_handles(range(handle, handle + 1))
            if "rejection" in fields:
                self._handles.set_error([handle], UnsupportedError(fields["rejection"]))
                return
            broadcast_control_message(self._sessions, {**fields, "handle": worker_handle}, message.descriptor)
            arguments = self._create_layouts(info.arguments, info.argument_shardings)
            results = self._create_layouts(info.results, info.result_shardings)
            self._handles.executables[handle] = ShardedExecutable(worker_handle, arguments, results, info.donated)
        except Error:
            pass  # the handle could not be reserved, so its first use reports the error
        finally:
            if message.descriptor is not None:
                os.close(message.descriptor)

    def _create_layouts(self, types: Iterable[pb.ArrayType], shardings: Iterable[pb.Sharding]) -> list[ShardLayout]:
        return [
            ShardLayout(ArrayType.from_proto(global_type), Sharding.from_proto(sharding), len(self._sessions))
            for global_type, sharding in zip(types, shardings, strict=True)
        ]

    def _handle_command(self, command: pb.Command, chunk: memoryview) -> None:
        try:
            response, last_chunk = self._execute_command(command, chunk) or (pb.SessionResponse(), b"")
        except Error as error:
            response, last_chunk = pb.SessionResponse(error=to_error_fields(to_error(error))), b""
        if command.reply:
            self._send_response(command, response, last_chunk)

    def _send_response(self, command: pb.Command, response: pb.SessionResponse, chunk: bytes | memoryview) -> None:
        response.id = command.id
        send_frame(self._channel.sender, wire.serialize_with_chunk(chunk, response))

    def _execute_command(self, command: pb.Command, chunk: memoryview) -> tuple[pb.SessionResponse, memoryview] | None:
        """Returns the final response and its chunk, or None if the command returns no data."""
        self._handles.release_handles(command.release)
        match command.WhichOneof("kind"):
            case "put":
                self._put_buffer(command)
            case "write":
                self._write_buffer(command.write, chunk)
            case "wait":
                self._broadcast_request(pb.Command(wait=self._handles.get_buffer(command.wait).worker_handle))
            case "fetch" if command.reply:
                return self._fetch_buffer(command)
            case "launch" if command.launch.first_result:
                self._launch_to_handles(command)
            case "launch":
                results = self._run_executable(command, self._handles.get_executable(command.launch.executable))
                try:
                    return self._send_arrays(command, results, self._sessions, pb.SessionResponse())
                finally:
                    self._handles.free_worker_handles(result.worker_handle for result in results)
        return None

    def _broadcast_request(self, command: pb.Command) -> None:
        for session in self._sessions:
            session.send_requests(command)
        wait_for_all_responses(self._sessions)

    def _put_buffer(self, command: pb.Command) -> None:
        put = command.put
        handles = range(put.buffer, put.buffer + 1)
        self._handles.reserve_handles(handles)
        with self._handles.set_error_on_failure(handles):
            (layout,) = self._create_layouts([put.array.type], [put.sharding])
            data = memoryview(put.array.data)
            first_chunk = data[: wire.CHUNK_BYTES]
            buffer = self._handles.buffers[put.buffer] = ShardedBuffer(
                self._handles.allocate_worker_handles(1).start, layout, 0
            )
            for session, shard_data in zip(self._sessions, self._split_chunk(buffer, first_chunk), strict=True):
                array = pb.Array(type=layout.shard_type.to_proto(), data=bytes(shard_data))
                (session.send_requests if command.reply else session.send_commands)(
                    pb.Command(put={"buffer": buffer.worker_handle, "array": array})
                )
            if command.reply:
                wait_for_all_responses(self._sessions)
            self._append_data(buffer, data[len(first_chunk) :])

    def _write_buffer(self, handle: int, data: memoryview) -> None:
        buffer = self._handles.get_buffer(handle)
        if buffer.written_bytes == buffer.layout.global_type.nbytes:
            raise InvalidArgumentError(f"buffer {handle} is full")
        with self._handles.set_error_on_failure([handle]):
            self._append_data(buffer, data)

    def _append_data(self, buffer: ShardedBuffer, data: memoryview) -> None:
        for start in range(0, len(data), wire.CHUNK_BYTES):
            shard_chunks = self._split_chunk(buffer, data[start : start + wire.CHUNK_BYTES])
            for session, shard_data in zip(self._sessions, shard_chunks, strict=True):
                if shard_data:
                    session.send_commands(pb.Command(write=buffer.worker_handle), chunk=shard_data)

    def _split_chunk(self, buffer: ShardedBuffer, data: memoryview) -> list[memoryview]:
        global_type, start = buffer.layout.global_type, buffer.written_bytes
        buffer.written_bytes += len(data)
        if buffer.written_bytes > global_type.nbytes:
            raise InvalidArgumentError(
                f"write overflows {global_type}: expected {global_type.nbytes} bytes, got {buffer.written_bytes}"
            )
        return buffer.layout.split_bytes(start, data)

    def _fetch_buffer(self, command: pb.Command) -> tuple[pb.SessionResponse, memoryview]:
        buffer, sessions = self._handles.get_buffer(command.fetch), self._sessions
        if command.HasField("part"):
            if command.part >= len(sessions):
                raise InvalidArgumentError(f"there is no part {command.part}: the session has {len(sessions)} devices")
            buffer = ShardedBuffer(buffer.worker_handle, ShardLayout(buffer.layout.shard_type, REPLICATED, 1), 0)
            sessions = [sessions[command.part]]
        return self._send_arrays(
            command, [buffer], sessions, pb.SessionResponse(type=buffer.layout.global_type.to_proto())
        )

    def _send_arrays(
        self,
        command: pb.Command,
        buffers: Sequence[ShardedBuffer],
        sessions: Sequence[WorkerSession],
        response: pb.SessionResponse,
    ) -> tuple[pb.SessionResponse, memoryview]:
        """Sends all but the last chunk."""
        fetches = {
            session: [
                pb.Command(fetch=buffer.worker_handle) for buffer in buffers if device in buffer.layout.tile_devices
            ]
            for device, session in enumerate(sessions)
        }
        source_sessions = [session for session in sessions if fetches[session]]
        chunk = memoryview(
            bytearray(min(sum(buffer.layout.global_type.nbytes for buffer in buffers), wire.CHUNK_BYTES))
        )
        chunk_offset = 0
        try:
            for session in source_sessions:
                session.send_requests(*fetches[session])
            for buffer in buffers:
                start, total_bytes = 0, buffer.layout.global_type.nbytes
                while start < total_bytes:
                    if chunk_offset == len(chunk):
                        response.more = True
                        self._send_response(command, response, chunk)
                        response, chunk_offset = pb.SessionResponse(), 0
                        if self._is_cancelled(command.id):
                            raise CancelledError("the transfer was cancelled")
                    size = min(total_bytes - start, len(chunk) - chunk_offset)
                    buffer.layout.gather_bytes(
                        start,
                        chunk[chunk_offset : chunk_offset + size],
                        lambda device, destination: sessions[device].read_into(destination),
                    )
                    start, chunk_offset = start + size, chunk_offset + size
        except Error:
            for session in source_sessions:
                session.cancel_requests()
                session.drain_responses()
            raise
        wait_for_all_responses(source_sessions)
        return response, chunk[:chunk_offset]

    def _launch_to_handles(self, command: pb.Command) -> None:
        launch = command.launch
        executable = self._handles.get_executable(launch.executable)
        handles = range(launch.first_result, launch.first_result + len(executable.results))
        self._handles.reserve_handles(handles)
        with self._handles.set_error_on_failure(handles):
            self._handles.buffers.update(zip(handles, self._run_executable(command, executable), strict=True))

    def _run_executable(self, command: pb.Command, executable: ShardedExecutable) -> list[ShardedBuffer]:
        sessions, worker_handles = self._sessions, self._handles.allocate_worker_handles(len(executable.results))
        launches = self._create_launch_commands(command.launch, executable, worker_handles.start)
        donated = [handle for position in executable.donated if (handle := command.launch.arguments[position])]
        context = RequestContext("", None, is_active=lambda: not self._is_cancelled(command.id))
        context.check_active()
        with acquire_clique(self._device_locks, tuple(session.worker for session in sessions), context) as clique:
            if clique.clique_id != self._clique_id:
                for rank, (session, device_locks) in enumerate(zip(sessions, self._device_locks, strict=True)):
                    retained_ids = [other.clique_id for other in device_locks.cliques.values()]
                    fields = {"clique": clique.clique_id, "rank": rank, "size": len(sessions), "keep": retained_ids}
                    session.send_control_message(fields, clique.descriptor)
                self._clique_id = clique.clique_id
            try:
                with self._handles.set_error_on_failure(donated):
                    launch_on_all_devices(sessions, launches, lambda: self._is_cancelled(command.id))
            except Error:
                self._handles.free_worker_handles(worker_handles)
                raise
        self._handles.set_error(donated, DONATED_BUFFER_ERROR)
        results = zip(worker_handles, executable.results, strict=True)
        return [ShardedBuffer(worker_handle, layout, layout.global_type.nbytes) for worker_handle, layout in results]

    def _create_launch_commands(
        self, launch: pb.LaunchCommand, executable: ShardedExecutable, first_result: int
    ) -> list[pb.Command]:
        """Validates the arguments of `launch`, and returns one command per device."""
        handles = list(launch.arguments)
        if len(handles) != len(executable.arguments):
            raise create_argument_count_error(len(executable.arguments), len(handles))
        if handles.count(0) != len(launch.arrays):
            raise InvalidArgumentError(f"len(launch.arrays) is {len(launch.arrays)}, expected {handles.count(0)}")
        arrays = iter(launch.arrays)
        shared_launch = pb.LaunchCommand(
            executable=executable.worker_handle, first_result=first_result, timeout=launch.timeout
        )
        inline_arrays: list[list[pb.Array]] = [[] for _ in self._sessions]
        for position, (handle, expected) in enumerate(zip(handles, executable.arguments, strict=True)):
            if handle:
                buffer = self._handles.get_buffer(handle)
                _check_argument(
                    position, expected, buffer.layout.global_type, buffer.written_bytes, buffer.layout.sharding
                )
                shared_launch.arguments.append(buffer.worker_handle)
                continue
            array = next(arrays)
            data = memoryview(array.data)
            _check_argument(position, expected, ArrayType.from_proto(array.type), len(data), expected.sharding)
            shared_launch.arguments.append(0)
            for device_arrays, shard_data in zip(inline_arrays, expected.split_bytes(0, data), strict=True):
                device_arrays.append(pb.Array(type=expected.shard_type.to_proto(), data=bytes(shard_data)))
        check_donations(handles, executable.donated)
        commands = [pb.Command(launch=shared_launch) for _ in inline_arrays]
        for command, device_arrays in zip(commands, inline_arrays, strict=True):
            command.launch.arrays.extend(device_arrays)
        return commands


def _check_argument(position: int, expected: ShardLayout, actual: ArrayType, size: int, sharding: Sharding) -> None:
    if actual != expected.global_type:
        raise create_type_mismatch_error(position, expected.global_type, actual)
    if size != actual.nbytes:
        raise InvalidArgumentError(f"argument {position} is {actual} of {actual.nbytes} bytes, not {size}")
    if sharding != expected.sharding:
        raise InvalidArgumentError(f"argument {position} must be {expected.sharding}, not {sharding}")
