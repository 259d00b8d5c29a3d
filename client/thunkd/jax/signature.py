"""The cache key of a compiled function: static values, tree structure and array types."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from thunkd.jax import internals
from thunkd.jax.array import Array, LeafType, get_leaf_type


class CallSignature(NamedTuple):
    static: tuple[tuple[int | str, type, Any], ...]  # position or name, type (as 1 == True) and value
    tree: Any  # of (args, kwargs), with None for each static one
    leaf_types: tuple[LeafType, ...]
    trace_context: Any

    def get_abstract_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        leaves = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in self.leaf_types]
        args, kwargs = self.tree.unflatten(leaves)
        for key, _, value in self.static:
            (args if isinstance(key, int) else kwargs)[key] = value
        return args, kwargs


class StaticArguments:
    def __init__(
        self, function: Callable[..., Any], argnums: int | Iterable[int] | None, argnames: str | Iterable[str] | None
    ) -> None:
        self._argnums = [argnums] if isinstance(argnums, int) else list(argnums or ())
        self._argnames = [argnames] if isinstance(argnames, str) else list(argnames or ())
        # As in JAX, whichever of the two is not given is worked out from the other.
        if argnums is None and self._argnames:
            self._argnums = [index for index, name in _list_positional_or_keyword(function) if name in self._argnames]
        elif argnames is None and self._argnums:
            self._argnames = [name for index, name in _list_positional_or_keyword(function) if index in self._argnums]

    def parse_call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[CallSignature, list[Any]]:
        """The signature of a call, and the leaves of its other arguments."""
        args, kwargs = list(arguments), dict(keywords)
        static: list[tuple[int | str, type, Any]] = []
        for index in self._argnums:
            if -len(args) <= index < len(args):
                static.append((index, type(arguments[index]), arguments[index]))
                args[index] = None
        for name in self._argnames:
            if name in kwargs:
                static.append((name, type(keywords[name]), keywords[name]))
                kwargs[name] = None
        leaves, tree = jax.tree_util.tree_flatten((args, kwargs))
        types = [leaf.leaf_type if type(leaf) is Array else get_leaf_type(jax.typeof(leaf)) for leaf in leaves]
        return CallSignature(tuple(static), tree, tuple(types), internals.get_trace_context()), leaves


def _list_positional_or_keyword(function: Callable[..., Any]) -> list[tuple[int, str]]:
    parameters = enumerate(inspect.signature(function).parameters.values())
    return [
        (index, parameter.name) for index, parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
