"""One Session stream. Commands from any thread gather into batches for as long as gRPC is busy with the last one.

A KeyboardInterrupt can arrive between any two statements of a caller. So callers take no lock, and publish each
finished command with one `SimpleQueue.put`. The sender thread, which no signal interrupts, builds the batches.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from thunkd.channel import Endpoint
from thunkd.coroutines import ClientCoroutine, Future, await_result
from thunkd.errors import Error, UnavailableError, create_error
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire

_MAX_BATCH_BYTES = 1 << 16
_ESTIMATED_COMMAND_BYTES = 128  # more than most take, which keeps a batch to a few hundred
_SMALL_COMMAND_BYTES = 1 << 12
_MAX_UNSENT_ENTRIES = 4096
_MAX_UNSENT_LARGE_ENTRIES = 4
_MAX_RELEASES = 1 << 13  # in one command
_ID_STRIDE = 1 << 24  # the values between two ids are the handles of the first command's results
_RELEASE_DELAY_SECONDS = 0.02  # how long released handles wait to be batched with a command
# Go's proxies, traefik among them, pass on the end of a stream only when the client next sends something.
_KEEPALIVE_SECONDS = 1.0
_CANCEL_TIMEOUT_SECONDS = 10.0
_MAX_CANCELS = 1024  # in one request

type _Entry = bytes | tuple[bytes, bool, int] | weakref.ref[Any] | int | None
"""A small Command; (data, whether it is a whole request, its index among such entries); a handle's holder; an id to
cancel; or a wake-up."""


class PendingResponse(Future):
    """The response to a command. Its chunks fill `targets` in order."""

    __slots__ = ("_targets",)

    def __init__(self, targets: Sequence[memoryview] = ()) -> None:
        super().__init__()
        self._targets = deque(targets)

    def write_chunk(self, chunk: memoryview) -> None:
        while chunk:
            target = self._targets.popleft()
            size = min(len(target), len(chunk))
            target[:size] = chunk[:size]
            chunk = chunk[size:]
            if size < len(target):
                self._targets.appendleft(target[size:])


def _encode_releases(handles: list[int]) -> bytes:
    command = pb.Command()
    command.release.extend(handles)
    return command.SerializeToString()


class ClientSession:
    def __init__(self, channel: grpc.Channel, endpoint: Endpoint, device: str, owner: object) -> None:
        """The session ends when `owner` is dropped."""
        self.error: Error | None = None
        self.device: pb.Device | None = None  # once the server has responded
        self.allocate_id: Callable[[], int] = itertools.count(_ID_STRIDE, _ID_STRIDE).__next__
        self._endpoint = endpoint
        self._unsent: SimpleQueue[_Entry] = SimpleQueue()
        self._enqueue_entry = self._unsent.put
        # Indices of the last large entries. A lost update of the first only delays backpressure.
        self._enqueued_index = 0
        self._dequeued_index = 0
        self._pending_responses: dict[int, PendingResponse] = {}
        self._waiters: deque[Future] = deque()
        self._handles: dict[weakref.ref[Any], int] = {}
        self._releases: list[int] = []  # used only by the sender thread
        self._release_deadline = 0.0
        self._cancelled_ids: SimpleQueue[int | None] = SimpleQueue()  # None ends the thread that sends them
        self._cancel_method = channel.unary_unary(f"/{wire.SERVICE_NAME}/Cancel")
        self.owner = weakref.ref(owner, self._enqueue_entry)
        self._call: Any = channel.stream_stream(f"/{wire.SERVICE_NAME}/Session")(
            self._generate_requests(device), metadata=endpoint.metadata
        )
        threading.Thread(target=self._receive_responses, name="thunkd-session", daemon=True).start()

    def wait_until_open(self) -> ClientCoroutine[None]:
        return self._wait_until(lambda: self.device is not None)

    def track_handle(self, holder: object, handle: int) -> weakref.ref[Any]:
        """Releases `handle` when `holder` is dropped. Unlike `__del__`, a C callback cannot swallow an interrupt."""
        reference = weakref.ref(holder, self._enqueue_entry)
        self._handles[reference] = handle
        return reference

    def release_handle(self, reference: weakref.ref[Any]) -> None:
        """`reference` is a result of `track_handle`."""
        self._enqueue_entry(reference)

    def submit_command(self, command: pb.Command) -> None:
        if self.error:
            self._check_open()
        data = command.SerializeToString()
        if len(data) <= _SMALL_COMMAND_BYTES:
            self._enqueue_entry(data)
        else:
            self._enqueue_large_entry(data, is_request=False)

    def request_reply(
        self, command: pb.Command, pending_response: PendingResponse
    ) -> ClientCoroutine[pb.SessionResponse]:
        """Submits a command and waits for its response. Closing the generator cancels the command."""
        command.reply, command_id = True, command.id
        try:
            self._pending_responses[command_id] = pending_response
            self.submit_command(command)
            return (yield from await_result(pending_response))
        finally:
            if not pending_response.done:
                self.cancel_command(command_id)

    def send_chunk(self, chunk: memoryview, request: pb.SessionRequest) -> ClientCoroutine[None]:
        yield from self.wait_for_capacity()
        self._enqueue_large_entry(wire.serialize_with_chunk(chunk, request), is_request=True)

    def register_response(self, command_id: int, pending_response: PendingResponse) -> None:
        """Routes the response to the compile `command_id` to `pending_response`."""
        self._pending_responses[command_id] = pending_response
        self._check_open()

    @property
    def is_backlogged(self) -> bool:
        entry_count = self._unsent.qsize()
        return entry_count > _MAX_UNSENT_LARGE_ENTRIES and (
            entry_count > _MAX_UNSENT_ENTRIES or self._enqueued_index - self._dequeued_index > _MAX_UNSENT_LARGE_ENTRIES
        )

    def wait_for_capacity(self) -> ClientCoroutine[None]:
        """Backpressure: waits while `is_backlogged` is true."""
        return self._wait_until(lambda: not self.is_backlogged)

    def cancel_command(self, command_id: int) -> None:
        if not self.error:
            self._enqueue_entry(command_id)
            self._cancelled_ids.put(command_id)
        self._pending_responses.pop(command_id, None)

    def close(self, error: Error) -> None:
        """The receiver thread repeats this call, which completes one that was interrupted."""
        # Set first: a thread that registers a response or a waiter checks it afterwards.
        self.error = self.error or error
        self._call.cancel()
        with contextlib.suppress(Empty):
            while True:
                self._unsent.get_nowait()
        self._enqueue_entry(None)
        self._cancelled_ids.put(None)
        with contextlib.suppress(KeyError):
            while True:
                self._pending_responses.popitem()[1].complete(error=self.error)
        self._wake_waiters()

    def _check_open(self) -> None:
        if self.error:
            raise type(self.error)(*self.error.args)

    def _enqueue_large_entry(self, data: bytes, is_request: bool) -> None:
        self._enqueued_index = index = self._enqueued_index + 1
        self._enqueue_entry((data, is_request, index))

    def _wait_until(self, predicate: Callable[[], bool]) -> ClientCoroutine[None]:
        while not (self.error or predicate()):
            future = Future()
            self._waiters.append(future)
            if not (self.error or predicate()):  # it may have changed before the append
                yield future
        self._check_open()

    def _wake_waiters(self) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._waiters)):
                self._waiters.popleft().complete()

    def _generate_requests(self, device: str) -> Iterator[bytes]:
        yield pb.SessionRequest(open={"device": device}).SerializeToString()
        while not self.error:
            if self.owner() is None:
                self.close(UnavailableError("the client was dropped"))
                return
            try:
                entry = self._unsent.get(timeout=self._compute_idle_timeout())
            except Empty:
                yield self._serialize_releases()  # with none, the empty message that proxies need
                continue
            messages = self._collect_messages(entry)
            if self._waiters:
                self._wake_waiters()
            yield from messages

    def _compute_idle_timeout(self) -> float | None:
        if self._releases:
            return max(self._release_deadline - time.monotonic(), 0)
        return _KEEPALIVE_SECONDS if self._pending_responses or not self.device else None

    def _collect_messages(self, entry: _Entry) -> list[bytes]:
        """Batches `entry` with those queued after it. A serialized message ends the batch, and follows it."""
        # Concatenated fields are a valid message, and cheaper than copies into a repeated field.
        fields: list[bytes] = []
        batch_bytes, messages, releases, had_releases = 0, [], self._releases, bool(self._releases)
        dequeue, pop_handle, encode_prefix = self._unsent.get_nowait, self._handles.pop, wire.encode_command_prefix
        with contextlib.suppress(Empty):
            while True:
                if type(entry) is tuple:
                    entry, is_request, self._dequeued_index = entry
                    if is_request:
                        messages.append(entry)
                        break
                if type(entry) is bytes:
                    if releases:
                        entry += _encode_releases(releases)
                        releases.clear()
                    fields += encode_prefix(len(entry)), entry
                    batch_bytes += len(entry) + _ESTIMATED_COMMAND_BYTES
                elif type(entry) is weakref.ref:
                    if handle := pop_handle(entry, 0):
                        releases.append(handle)
                    if len(releases) >= _MAX_RELEASES:
                        fields.append(self._serialize_releases())
                        break
                elif type(entry) is int:
                    fields.append(pb.SessionRequest(cancel=[entry]).SerializeToString())
                    batch_bytes += _ESTIMATED_COMMAND_BYTES
                if batch_bytes >= _MAX_BATCH_BYTES:
                    break
                entry = dequeue()
        if fields or not had_releases:
            self._release_deadline = time.monotonic() + _RELEASE_DELAY_SECONDS
        return [b"".join(fields), *messages] if fields else messages

    def _serialize_releases(self) -> bytes:
        request = pb.SessionRequest()
        if self._releases:
            request.commands.add(id=self.allocate_id(), release=self._releases)
            self._releases.clear()
        return request.SerializeToString()

    def _send_cancels(self, cancel_key: str) -> None:
        """Repeats each cancel outside the stream, where it could wait behind uploads that wait for the run itself."""
        while (command_id := self._cancelled_ids.get()) is not None and not self.error:
            command_ids = [command_id]
            while len(command_ids) < _MAX_CANCELS and not self._cancelled_ids.empty():
                if (command_id := self._cancelled_ids.get()) is None:
                    return
                command_ids.append(command_id)
            request = pb.CancelRequest(cancel_key=cancel_key, commands=command_ids).SerializeToString()
            # A proxy may pick another server, and a closed channel raises ValueError. The stream still has its copy.
            with contextlib.suppress(grpc.RpcError, ValueError):
                self._cancel_method(request, timeout=_CANCEL_TIMEOUT_SECONDS, metadata=self._endpoint.metadata)

    def _receive_responses(self) -> None:
        error: Error = UnavailableError(f"{self._endpoint.address} ended the session")
        try:
            for data in self._call:
                self._dispatch_response(*wire.parse_with_chunk(data, pb.SessionResponse))
        except grpc.RpcError as rpc_error:
            error = self._endpoint.convert_rpc_error(rpc_error)
        finally:
            self.close(error)

    def _dispatch_response(self, chunk: memoryview, response: pb.SessionResponse) -> None:
        command_id = response.id
        if command_id == 0:
            if cancel_key := response.opened.cancel_key:
                threading.Thread(
                    target=self._send_cancels, args=(cancel_key,), name="thunkd-cancel", daemon=True
                ).start()
            self.device = response.opened.device
            self._wake_waiters()
        elif response.more:
            if pending_response := self._pending_responses.get(command_id):
                pending_response.write_chunk(chunk)
        else:
            pending_response = self._pending_responses.pop(command_id, None)
            if pending_response and response.HasField("error"):
                pending_response.complete(error=create_error(response.error.kind, response.error.message))
            elif pending_response:
                pending_response.write_chunk(chunk)
                pending_response.complete(response)
            elif response.HasField("compiled") and not self.error:
                # The compile finished despite its cancellation, and after the release of its handle.
                self._enqueue_entry(pb.Command(id=self.allocate_id(), release=[command_id]).SerializeToString())
