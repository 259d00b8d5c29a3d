"""The functions that `jit` returns."""

import functools
import os
import threading
import types
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, overload

import jax

from thunkd.client import Buffer, Client, Executable
from thunkd.errors import InvalidArgumentError
from thunkd.jax import internals
from thunkd.jax.array import Array, to_host
from thunkd.jax.devices import needs_resharding
from thunkd.jax.lowering import LoweredFunction, is_lowering, lower_function
from thunkd.jax.placement import default_client, get_device_array_cache
from thunkd.jax.signature import CallSignature, StaticArguments
from thunkd.locking import call_with_lock

_MAX_COMPILED_SIGNATURES = 256  # per function; an evicted one is reloaded from the server's cache


class CompiledFunction:
    """A function compiled for one signature."""

    def __init__(self, lowering: LoweredFunction, executable: Executable, client: Client) -> None:
        self.executable = executable
        self._lowering = lowering
        self._array_caches = {
            index: get_device_array_cache(client, executable.device, sharding)
            for index, sharding in zip(lowering.parameters, executable.argument_shardings, strict=True)
        }
        self._donated = frozenset(lowering.parameters[position] for position in executable.donated)

    def launch_executable(self, leaves: list[Any], timeout: float | None) -> Any:
        lowering = self._lowering
        values = lowering.constants + leaves
        arguments = [
            values[index].buffer if type(values[index]) is Array else self._convert_argument(values[index], index)
            for index in lowering.parameters
        ]
        if self.executable.device_count > 1:
            self._reshard_arguments(arguments)
        try:
            buffers = self.executable.launch(*arguments, timeout=timeout)
        except InvalidArgumentError:  # checking first would slow every call on one device
            if not self._reshard_arguments(arguments):
                raise
            buffers = self.executable.launch(*arguments, timeout=timeout)
        return lowering.result_tree.unflatten(map(Array, buffers, lowering.result_types))

    def _reshard_arguments(self, arguments: list[Any]) -> bool:
        """Replaces each buffer that needs resharding with a host copy. Returns whether there were any."""
        host_arrays = {
            position: argument.numpy()
            for position, argument in enumerate(arguments)
            if isinstance(argument, Buffer) and needs_resharding(argument, self.executable, position)
        }
        for position, array in host_arrays.items():
            arguments[position] = array
        return bool(host_arrays)

    def _convert_argument(self, value: Any, index: int) -> Any:
        if isinstance(value, jax.Array) and index not in self._donated:
            return self._array_caches[index].get_argument(value)
        return to_host(value, jax.typeof(value).dtype)


class Function:
    """Called as the same function under `jax.jit` is. Its results are `thunkd.jax.Array`s."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        client: Client | None = None,
        device: str | None = None,
        deterministic: bool = False,
        autotune: bool = True,
        timeout: float | None = None,
        static_argnums: int | Iterable[int] | None = None,
        static_argnames: str | Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(device, str | None):
            raise InvalidArgumentError(f"device is the name of one of the server's, such as 'cuda:1', not {device!r}")
        functools.update_wrapper(self, function, updated=())
        self._jitted = jax.jit(function, static_argnums=static_argnums, static_argnames=static_argnames, **options)
        self._static_arguments = StaticArguments(function, static_argnums, static_argnames)
        self._client = client
        self._device = device
        self._deterministic = deterministic
        self._autotune = autotune
        self._timeout = timeout
        self._compiled: dict[CallSignature, CompiledFunction] = {}
        self._compile_lock = threading.RLock()
        self.eval_shape, self.trace, self.lower = self._jitted.eval_shape, self._jitted.trace, self._jitted.lower

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_outside_traces() and not jax.config.jax_disable_jit:
            signature, leaves = self._parse_arguments(args, kwargs)
            return self._get_or_compile(signature).launch_executable(leaves, self._timeout)
        if not is_lowering.get() and not jax.config.jax_disable_jit:
            warnings.warn(
                f"{self!r} is called under a JAX transformation, so it runs here and not on the server: "
                "apply thunkd.jax.jit last, as in thunkd.jax.jit(jax.grad(f))",
                stacklevel=2,
            )
        return self._jitted(*args, **kwargs)

    def executable(self, /, *args: Any, **kwargs: Any) -> Executable:
        """Compiles for these arguments, which may be `jax.ShapeDtypeStruct`s, and runs nothing."""
        return self._get_or_compile(self._parse_arguments(args, kwargs)[0]).executable

    def save(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes the module for these arguments, for `thunkd prebuild` and the other commands. It needs no server."""
        Path(path).write_bytes(lower_function(self._jitted, self._parse_arguments(args, kwargs)[0]).module)

    def clear_cache(self) -> None:
        call_with_lock(self._compile_lock, self._compiled.clear)
        self._jitted.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<thunkd.jax.jit of {getattr(self, '__qualname__', self._jitted)}>"

    def _parse_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallSignature, list[Any]]:
        try:
            return self._static_arguments.parse_call(args, kwargs)
        except (OverflowError, TypeError):
            self._jitted.trace(*args, **kwargs)  # raises the same, and names the argument
            raise

    def _get_or_compile(self, signature: CallSignature) -> CompiledFunction:
        try:
            compiled = self._compiled.get(signature)
        except TypeError as error:
            raise ValueError(f"Non-hashable static arguments are not supported: {error}") from error
        return compiled or call_with_lock(self._compile_lock, lambda: self._compile_if_missing(signature))

    def _compile_if_missing(self, signature: CallSignature) -> CompiledFunction:
        if signature not in self._compiled:
            self._compiled[signature] = self._compile_signature(signature)
        if len(self._compiled) > _MAX_COMPILED_SIGNATURES:
            del self._compiled[next(iter(self._compiled))]
        return self._compiled[signature]

    def _compile_signature(self, signature: CallSignature) -> CompiledFunction:
        lowering = lower_function(self._jitted, signature)
        client = self._client or default_client()
        executable = client.compile(
            lowering.module, device=self._device, deterministic=self._deterministic, autotune=self._autotune
        )
        return CompiledFunction(lowering, executable, client)


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with the work done by a thunkd server. Without `function`, a decorator.

    It takes the options of `jax.jit`, and these: `client` (by default `default_client()`), `device` (a name such as
    "cuda:1"), `deterministic` and `autotune` (as in `Client.compile`), and `timeout` (the seconds that a run may take).
    """
    if function is None:
        return functools.partial(Function, **options)
    return Function(function, **options)
