"""From a jitted function and a signature to a module, and to how its parameters and results map to pytrees."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend

from thunkd.errors import UnsupportedError
from thunkd.jax import internals
from thunkd.jax.array import LeafType, get_leaf_type
from thunkd.jax.signature import CallSignature

# Every target runs what JAX writes for CUDA, so one module serves them all. Writing it needs no CUDA.
_PLATFORMS = ("cuda",)
_CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "debug_callback", "debug_print")

is_lowering = ContextVar("is_lowering", default=False)


@dataclass(frozen=True)
class LoweredFunction:
    module: bytes
    constants: list[Any]
    parameters: tuple[int, ...]  # positions in the constants followed by the leaves of the arguments
    result_tree: Any
    result_types: tuple[LeafType, ...]


def lower_function(jitted: Any, signature: CallSignature) -> LoweredFunction:
    args, kwargs = signature.get_abstract_arguments()
    token = is_lowering.set(True)
    try:
        traced = jitted.trace(*args, **kwargs)
        lowered = _lower_traced(traced)
    finally:
        is_lowering.reset(token)
    return LoweredFunction(
        lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(),
        jax.device_put(internals.get_hoisted_constants(lowered)),  # as jax.Arrays, they will stay on the server
        internals.get_kept_argument_indices(lowered),
        lowered.out_tree,
        tuple(map(get_leaf_type, traced.jaxpr.out_avals)),
    )


def _lower_traced(traced: Any) -> Any:
    if any(isinstance(constant, jax.Ref) for constant in traced.jaxpr.consts):
        raise UnsupportedError(f"{traced.fun_name} closes over a jax.Ref: pass its value in and return the new one")
    try:
        return traced.lower(lowering_platforms=_PLATFORMS)
    except ValueError as error:
        # JAX's own error for a callback mentions only backends.
        for equation in _walk_equations(traced.jaxpr.jaxpr):
            if equation.primitive.name in _CALLBACK_PRIMITIVES:
                location = jax.extend.source_info_util.summarize(equation.source_info)
                raise UnsupportedError(
                    f"{equation.primitive.name} at {location} calls back into Python, which a server cannot do: "
                    "pass the values as arguments and results"
                ) from error
        raise


def _walk_equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _walk_equations(inner)
