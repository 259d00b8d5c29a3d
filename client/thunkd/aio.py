"""The client for asyncio. Its methods are those of `thunkd.Client`, awaited; cancelling a task stops its work."""

import asyncio
import contextlib
import os
from typing import Any, Self

import numpy as np

from thunkd.buffer import BaseBuffer
from thunkd.client import BaseClient, open_connection, start_server
from thunkd.connection import Device
from thunkd.coroutines import ClientCoroutine, Deadline, Future, convert_memory_error
from thunkd.executable import BaseExecutable, ModuleSource
from thunkd.sharding import REPLICATED, Sharding


async def _wait_for_future(future: Future) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    future.on_done = notify
    if not future.done:
        await event.wait()


async def _run_coroutine[T](coroutine: ClientCoroutine[T], timeout: float | None = None) -> T:
    deadline = Deadline(timeout)
    try:
        async with asyncio.timeout(timeout):
            while True:
                await _wait_for_future(next(coroutine))
    except StopIteration as stop:
        return stop.value
    except TimeoutError:
        raise deadline.create_timeout_error() from None
    except MemoryError as error:
        raise convert_memory_error(error) from None
    finally:
        coroutine.close()


class Buffer(BaseBuffer):
    __slots__ = ()

    async def wait(self, timeout: float | None = None) -> Self:
        await _run_coroutine(self._wait_until_ready(), timeout)
        return self

    async def numpy(self, timeout: float | None = None) -> np.ndarray:
        return await _run_coroutine(self._fetch_array(), timeout)

    async def parts(self, timeout: float | None = None) -> list[np.ndarray]:
        return await _run_coroutine(self._fetch_shards(), timeout)


class Executable(BaseExecutable[Buffer]):
    _buffer_class = Buffer

    async def __call__(self, *arguments: Any, timeout: float | None = None) -> list[np.ndarray]:
        return await _run_coroutine(self._execute_and_fetch(arguments, timeout), timeout)

    async def launch(self, *arguments: Any, timeout: float | None = None) -> list[Buffer]:
        return await _run_coroutine(self._launch_async(arguments, timeout))

    async def put(self, position: int, value: Any, *, timeout: float | None = None) -> Buffer:
        return await _run_coroutine(self._put_argument(position, value), timeout)


class Client(BaseClient):
    async def devices(self) -> list[Device]:
        return await _run_coroutine(self._connection.list_devices())

    async def compile(
        self,
        module: ModuleSource,
        *,
        target: str | None = None,
        device: str | None = None,
        deterministic: bool = False,
        autotune: bool = True,
        timeout: float | None = None,
    ) -> Executable:
        # Reading, converting and hashing a module can take seconds.
        executable = await asyncio.to_thread(
            Executable,
            self._connection,
            module=module,
            target=target,
            device=device,
            deterministic=deterministic,
            autotune=autotune,
        )
        await _run_coroutine(executable._compile_module(timeout), timeout)
        return executable

    async def prebuilt(self, name: str, *, device: str | None = None, timeout: float | None = None) -> Executable:
        executable = Executable(self._connection, name=name, device=device)
        await _run_coroutine(executable._compile_module(timeout), timeout)
        return executable

    async def put(
        self, value: Any, *, device: str | None = None, sharding: Sharding = REPLICATED, timeout: float | None = None
    ) -> Buffer:
        return await _run_coroutine(self._connection.put_array(value, device, sharding, Buffer), timeout)

    async def close(self) -> None:
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def connect(address: str | None = None, **options: Any) -> Client:
    """As `thunkd.connect`."""
    return Client(open_connection(address, **options))


async def embedded(cache_dir: str | os.PathLike[str] | None = None, **settings: Any) -> Client:
    """As `thunkd.embedded`."""
    return Client(await asyncio.to_thread(start_server, cache_dir, settings))
