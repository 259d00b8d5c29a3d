"""Compilation and execution, written once as coroutines. `client` blocks on them and `aio` awaits them."""

import contextlib
import copy
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from thunkd import stablehlo
from thunkd.arrays import ArrayType, create_argument_count_error, create_type_mismatch_error, get_byte_view, to_array
from thunkd.buffer import MAX_INLINE_BYTES, BaseBuffer, upload_array
from thunkd.connection import Connection
from thunkd.coroutines import ClientCoroutine, await_result, check_timeout
from thunkd.errors import (
    InvalidArgumentError,
    InvalidModuleError,
    NotFoundError,
    UnavailableError,
)
from thunkd.session import ClientSession, PendingResponse
from thunkd.sharding import REPLICATED, Sharding
from thunkd_proto import service_pb2 as pb
from thunkd_proto import wire

ModuleSource = Any
"""Bytes, text, a path, a `jax.export.Exported` or a `jax.stages.Lowered`."""

_FILE_NAME = re.compile(r"[^\n{}]{0,4096}[./\\][^\n{}]{0,255}")  # the text of any module has braces or several lines


@dataclass(frozen=True)
class Stats:
    launches: int
    temp_bytes: int
    thunks: Mapping[str, int]
    cache: str


class _ExecutableHandle:
    """An executable's handle in one session. The server frees it when this object is dropped."""

    def __init__(self, session: ClientSession) -> None:
        self.session = session
        self.handle = session.allocate_id()
        session.track_handle(self, self.handle)


def _read_module_bytes(module: ModuleSource) -> bytes:
    if isinstance(module, os.PathLike):
        try:
            module = Path(module).read_bytes()
        except OSError as error:
            raise InvalidArgumentError(f"cannot read the module: {error}") from error
    if isinstance(module, str):
        if _FILE_NAME.fullmatch(module):
            raise InvalidModuleError(
                f"the str {module!r} is read as HLO text, but looks like a file name; pass pathlib.Path({module!r})"
            )
        module = module.encode(errors="replace")
    return stablehlo.to_hlo(module)


class BaseExecutable[BufferT: BaseBuffer]:
    """A compiled module. It keeps its source, so that it outlives a restart of the server or of the device."""

    _buffer_class: ClassVar[type[Any]]

    target: str
    arguments: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    donated: tuple[int, ...]
    stats: Stats
    device: str  # the names of several are joined by commas
    device_count: int
    argument_shardings: tuple[Sharding, ...]
    result_shardings: tuple[Sharding, ...]

    def __init__(
        self,
        connection: Connection,
        *,
        module: ModuleSource = None,
        name: str | None = None,
        target: str | None = None,
        device: str | None = None,
        deterministic: bool = False,
        autotune: bool = True,
    ) -> None:
        self._loaded: _ExecutableHandle | None = None
        self._connection = connection
        self._device = device or ""
        self._source = pb.Source(target=target or "", deterministic=deterministic, disable_autotuning=not autotune)
        if name is None:
            self._module = _read_module_bytes(module)
            self._source.digest = hashlib.sha256(self._module).hexdigest()
        else:
            self._module = b""
            self._source.name = name

    def __reduce__(self) -> Any:
        raise TypeError("an Executable cannot be copied or pickled; compile its module again")

    def __repr__(self) -> str:
        def format_types(types: tuple[ArrayType, ...]) -> str:
            suffix = f", and {len(types) - 6} more" if len(types) > 6 else ""
            return ", ".join(map(repr, types[:6])) + suffix

        return (
            f"<thunkd.Executable ({format_types(self.arguments)}) -> ({format_types(self.results)}) for {self.target}>"
        )

    def _compile_module(self, timeout: float | None) -> ClientCoroutine[None]:
        if self._source.target == "host" and not self._device:
            self._device = "host:0"
        yield from self._connection.retry_while_unavailable(lambda: self._resolve_handle(timeout))
        if self.device_count > 1 and "," not in self._device and (yield from self._choose_devices()):
            stats, self._loaded = self.stats, None
            yield from self._connection.retry_while_unavailable(lambda: self._resolve_handle(timeout))
            self.stats = stats  # keep the cache tier of the first compile
        elif "," in self._device and self.device.count(",") + 1 != self.device_count:
            raise InvalidArgumentError(f"the module is for {self.device_count} of the devices, not for {self.device}")

    def _choose_devices(self) -> ClientCoroutine[bool]:
        """Selects `device_count` devices: the requested one, then the first others with the same target."""
        devices = yield from self._connection.list_devices()
        names = [device.name for device in devices if device.target == self.target]
        if len(names) >= self.device_count:
            self._device = ",".join(sorted(names, key=lambda name: name != self.device)[: self.device_count])
            return True
        if self._source.target not in ("", "host"):
            return False  # it was built for another server
        hint = f"; start it with --host-devices {self.device_count}" if self.target == "host" else ""
        raise NotFoundError(
            f"the module is for {self.device_count} devices, and the server has only {', '.join(names)}{hint}"
        )

    def _put_argument(self, position: int, value: Any) -> ClientCoroutine[BufferT]:
        array = self._convert_argument(position, value)
        return self._connection.put_array(array, self._device, self.argument_shardings[position], self._buffer_class)

    def _resolve_handle(self, timeout: float | None = None) -> ClientCoroutine[_ExecutableHandle]:
        """The caller must hold the result until its launch is queued, since another thread may replace `_loaded`."""
        loaded = self._loaded
        if loaded and not loaded.session.error:
            return loaded
        session = yield from self._connection.get_session(self._device)
        info = None
        with contextlib.suppress(*[NotFoundError] if self._source.digest else []):
            loaded = _ExecutableHandle(session)
            info = yield from self._request_compile(loaded, self._source, b"", timeout)
        if info is None:
            source = copy.copy(self._source)
            source.ClearField("kind")
            loaded = _ExecutableHandle(session)
            info = yield from self._request_compile(loaded, source, self._module, timeout)
        assert loaded
        self._set_info(info, session)
        self._loaded = loaded
        return loaded

    def _request_compile(
        self, loaded: _ExecutableHandle, source: pb.Source, module: bytes, timeout: float | None
    ) -> ClientCoroutine[pb.ExecutableInfo]:
        session, command_id, response = loaded.session, loaded.handle, PendingResponse()
        command = pb.CompileCommand(
            id=command_id, executable=command_id, source=source, module_size=len(self._module), timeout=timeout or 0
        )
        request = pb.SessionRequest(compile=command)
        try:
            session.register_response(command_id, response)
            for start in range(0, max(len(module), 1), wire.CHUNK_BYTES):
                if not response.done:
                    yield from session.send_chunk(memoryview(module)[start : start + wire.CHUNK_BYTES], request)
                    request.compile.continues = True
            return (yield from await_result(response)).compiled
        finally:
            if not response.done:
                session.cancel_command(command_id)

    def _set_info(self, info: pb.ExecutableInfo, session: ClientSession) -> None:
        assert session.device
        self.device, self.device_count = session.device.name, info.device_count
        self.target = info.target
        self.arguments = tuple(map(ArrayType.from_proto, info.arguments))
        self.results = tuple(map(ArrayType.from_proto, info.results))
        self.donated = tuple(info.donated)
        self.argument_shardings = tuple(map(Sharding.from_proto, info.argument_shardings)) or (REPLICATED,) * len(
            info.arguments
        )
        self.result_shardings = tuple(map(Sharding.from_proto, info.result_shardings)) or (REPLICATED,) * len(
            info.results
        )
        self.stats = Stats(info.launches, info.temp_bytes, dict(sorted(info.thunks.items())), info.cache)
        self._argument_protos = list(info.arguments)
        self._has_custom_call = info.has_side_effect

    def _execute_and_fetch(self, values: Sequence[Any], timeout: float | None) -> ClientCoroutine[list[np.ndarray]]:
        def attempt() -> ClientCoroutine[list[np.ndarray]]:
            loaded = yield from self._resolve_handle()
            results = [np.empty(result.shape, result.dtype) for result in self.results]
            response = PendingResponse([get_byte_view(result) for result in results])
            yield from self._enqueue_launch(loaded, values, timeout, response)
            return results

        if self._has_custom_call:
            return self._call_at_most_once(attempt, values)
        return self._retry_if_idempotent(attempt, values)

    def _call_at_most_once[T](
        self, attempt: Callable[[], ClientCoroutine[T]], values: Sequence[Any]
    ) -> ClientCoroutine[T]:
        """A custom call may have a side effect. Only the reconnection before the run is retried."""
        yield from self._retry_if_idempotent(self._resolve_handle, values)
        try:
            return (yield from attempt())
        except UnavailableError as error:
            raise UnavailableError(
                f"{error}; the run may have started, and is not repeated because the module has a custom call"
            ) from None

    def _launch_async(self, values: Sequence[Any], timeout: float | None) -> ClientCoroutine[list[BufferT]]:
        check_timeout(timeout)

        def attempt() -> ClientCoroutine[list[BufferT]]:
            """Raises only before the launch is queued, so a retry never runs the executable twice."""
            loaded = yield from self._resolve_handle()
            buffers = yield from self._enqueue_launch(loaded, values, timeout, None)
            if self.device_count > 1:
                for buffer, sharding in zip(buffers, self.result_shardings, strict=True):
                    buffer._sharding = sharding
            return buffers

        return self._retry_if_idempotent(attempt, values)

    def _retry_if_idempotent[T](
        self, attempt: Callable[[], ClientCoroutine[T]], values: Sequence[Any]
    ) -> ClientCoroutine[T]:
        """A run depends only on its arguments, so it can be retried unless `values` has a buffer on the server."""
        for value in values:
            if isinstance(value, BaseBuffer):
                value._check_valid()
                return attempt()
        return self._connection.retry_while_unavailable(attempt)

    def _enqueue_launch(
        self, loaded: _ExecutableHandle, values: Sequence[Any], timeout: float | None, response: PendingResponse | None
    ) -> ClientCoroutine[list[BufferT]]:
        """Queues a launch. Waits for `response` if there is one, and otherwise returns the results as buffers."""
        session = loaded.session
        if len(values) != len(self.arguments):
            raise create_argument_count_error(len(self.arguments), len(values))
        handles = [
            value._handle
            if isinstance(value, BaseBuffer)
            and value._session is session
            and value.type == expected
            and not value._donated
            else 0
            for value, expected in zip(values, self.arguments, strict=True)
        ]
        inline_arrays: list[tuple[int, bytes]] = []
        uploaded: list[BaseBuffer] = []  # held until this returns
        if 0 in handles:
            yield from self._prepare_arguments(session, values, handles, inline_arrays, uploaded)
        if session.is_backlogged:
            yield from session.wait_for_capacity()
        command = pb.Command()
        command.id = command_id = session.allocate_id()
        launch = command.launch
        launch.executable = loaded.handle
        launch.arguments.extend(handles)
        for position, data in inline_arrays:
            launch.arrays.add(type=self._argument_protos[position], data=data)
        if timeout:
            launch.timeout = timeout
        # The flags and the buffers come before the submission, so that an interrupt leaves no handle without a holder.
        for position in self.donated:
            if isinstance(values[position], BaseBuffer):
                values[position]._donated = True
        if response:
            yield from session.request_reply(command, response)
            return []
        launch.first_result = command_id + 1
        buffer_class = self._buffer_class
        buffers = [
            buffer_class(session, handle, result, command_id)
            for handle, result in enumerate(self.results, command_id + 1)
        ]
        session.submit_command(command)
        return buffers

    def _prepare_arguments(
        self,
        session: ClientSession,
        values: Sequence[Any],
        handles: list[int],
        inline_arrays: list[tuple[int, bytes]],
        uploaded: list[BaseBuffer],
    ) -> ClientCoroutine[None]:
        """Inlines or uploads the arguments that have no handle yet. All are validated before any is sent."""
        arrays: list[tuple[int, np.ndarray]] = []
        for position, value in enumerate(values):
            if handles[position]:
                continue
            if isinstance(value, BaseBuffer):
                yield from self._check_buffer(session, position, value)
                handles[position] = value._handle
            else:
                arrays.append((position, self._convert_argument(position, value)))
        inline_budget = MAX_INLINE_BYTES
        for position, array in arrays:
            if array.nbytes <= inline_budget:
                inline_budget -= array.nbytes
                inline_arrays.append((position, array.tobytes()))
            else:
                sharding = self.argument_shardings[position]
                uploaded.append(
                    (yield from upload_array(session, array, BaseBuffer, awaits_allocation=False, sharding=sharding))
                )
                handles[position] = uploaded[-1]._handle

    def _convert_argument(self, position: int, value: Any) -> np.ndarray:
        expected = self.arguments[position]
        if type(value) is np.ndarray and value.dtype is expected.dtype and value.shape == expected.shape:
            return value
        try:
            array = to_array(value, expected.element_type)
            actual = ArrayType.from_array(array)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"argument {position} must be {expected}: {error}") from error
        if actual != expected:
            raise create_type_mismatch_error(position, expected, actual)
        return array

    def _check_buffer(self, session: ClientSession, position: int, buffer: BaseBuffer) -> ClientCoroutine[None]:
        buffer._check_valid()
        if buffer._session is not session:
            assert session.device
            owner = "another client" if buffer.device == session.device.name else buffer.device
            raise InvalidArgumentError(
                f"argument {position} is a buffer of {owner}, not of this client's {session.device.name}"
            )
        if buffer.type != self.arguments[position]:
            raise create_type_mismatch_error(position, self.arguments[position], buffer.type)
        # It was donated, but a launch that the server rejected has consumed nothing.
        yield from buffer._wait_until_ready()
        buffer._donated = False
