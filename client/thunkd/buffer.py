"""Device buffers, and the coroutines that upload and fetch them."""

from typing import Any

import numpy as np

from thunkd.arrays import ArrayType, get_byte_view
from thunkd.coroutines import ClientCoroutine
from thunkd.errors import (
    DeviceLostError,
    InvalidArgumentError,
)
from thunkd.session import ClientSession, PendingResponse
from thunkd.sharding import REPLICATED, Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire

MAX_INLINE_BYTES = 1 << 18  # of arrays in one command; the rest are uploaded first, in chunks
_EMPTY_BYTES = memoryview(b"")


class BaseBuffer:
    """An array on a device. The server frees it when this object is dropped."""

    __slots__ = (
        "__weakref__",
        "_connection",
        "_donated",
        "_handle",
        "_producer_id",
        "_reference",
        "_session",
        "_sharding",
        "type",
    )
    _sharding: Sharding

    def __init__(self, session: ClientSession, handle: int, array_type: ArrayType, producer_id: int) -> None:
        self._session = session
        self._connection = session.owner()  # which must outlive the buffer
        self._handle = handle
        self._producer_id = producer_id
        self._donated = False
        self.type = array_type
        self._reference = session.track_handle(self, handle)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    @property
    def device(self) -> str:
        assert self._session.device
        return self._session.device.name

    @property
    def sharding(self) -> Sharding:
        return getattr(self, "_sharding", REPLICATED)  # set only on several devices

    def cancel(self) -> None:
        """Cancels the launch that produces this buffer, unless it has finished."""
        self._session.cancel_command(self._producer_id)

    def release(self) -> None:
        """Frees the buffer now."""
        if self._handle:
            self._handle = 0
            self._session.release_handle(self._reference)

    def __reduce__(self) -> Any:
        raise TypeError("a Buffer cannot be copied or pickled; use .numpy()")

    def __repr__(self) -> str:
        states = {", released": not self._handle, ", donated": self._donated, ", lost": self._session.error}
        state = next((name for name, is_set in states.items() if is_set), "")
        return f"<thunkd.Buffer {self.type} on {self.device}{state}>"

    def _check_valid(self) -> None:
        if not self._handle:
            raise InvalidArgumentError(f"this {self.type} buffer has been released")
        if self._session.error:
            raise DeviceLostError(f"this {self.type} buffer on {self.device} was lost: {self._session.error}")

    def _wait_until_ready(self) -> ClientCoroutine[None]:
        self._check_valid()
        return self._send_request("wait", PendingResponse())

    def _fetch_array(self) -> ClientCoroutine[np.ndarray]:
        self._check_valid()
        array = np.empty(self.shape, self.dtype)
        yield from self._send_request("fetch", PendingResponse([get_byte_view(array)]))
        return array

    def _fetch_shards(self) -> ClientCoroutine[list[np.ndarray]]:
        self._check_valid()
        device_count = self.device.count(",") + 1
        shards = [np.empty(self.sharding.get_shard_type(self.type).shape, self.dtype) for _ in range(device_count)]
        for index, shard in enumerate(shards):
            yield from self._send_request("fetch", PendingResponse([get_byte_view(shard)]), index)
        return shards

    def _send_request(
        self, kind: str, response: PendingResponse, shard_index: int | None = None
    ) -> ClientCoroutine[None]:
        command = pb.Command(id=self._session.allocate_id(), part=shard_index)
        setattr(command, kind, self._handle)
        yield from self._session.request_reply(command, response)


def upload_array[BufferT: BaseBuffer](
    session: ClientSession, array: np.ndarray, buffer_class: type[BufferT], awaits_allocation: bool, sharding: Sharding
) -> ClientCoroutine[BufferT]:
    array_type, data = ArrayType.from_array(array), get_byte_view(array)
    inline_data = data if len(data) <= MAX_INLINE_BYTES else _EMPTY_BYTES
    yield from session.wait_for_capacity()
    command_id = session.allocate_id()
    buffer = buffer_class(session, command_id + 1, array_type, command_id)
    buffer._sharding = sharding
    command = pb.Command(id=command_id)
    command.put.buffer = command_id + 1
    command.put.array.type.CopyFrom(array_type.to_proto())
    command.put.array.data = bytes(inline_data)
    if sharding.tiles:
        command.put.sharding.CopyFrom(sharding.to_proto())
    # Wait for the allocation, so that a large array is rejected before its data is sent.
    if awaits_allocation and len(data) > wire.CHUNK_BYTES:
        yield from session.request_reply(command, PendingResponse())
    else:
        session.submit_command(command)
    write = pb.SessionRequest(commands=[pb.Command(write=command_id + 1)])
    for start in range(len(inline_data), len(data), wire.CHUNK_BYTES):
        yield from session.send_chunk(data[start : start + wire.CHUNK_BYTES], write)
    return buffer
