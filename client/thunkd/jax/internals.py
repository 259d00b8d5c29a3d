"""All that thunkd uses of JAX's private API, so that a new JAX release has one file to break."""

from collections.abc import Callable
from typing import Any

from jax._src import config, core, dtypes, tree_util
from jax._src.interpreters import mlir, pxla
from jax._src.lax import lax
from jaxlib.mlir import ir

get_trace_context: Callable[[], Any] = config.trace_context
"""The settings that change what a function traces to, such as 64-bit mode and the default matmul precision."""

is_outside_traces: Callable[[], bool] = core.trace_state_clean


def get_kept_argument_indices(lowered: Any) -> tuple[int, ...]:
    """Which leaves of the arguments are the module's parameters. JAX drops the unused ones."""
    return tuple(sorted(lowered._lowering.compile_args["kept_var_idx"]))


def get_hoisted_constants(lowered: Any) -> list[Any]:
    """The closed-over arrays that JAX makes parameters, ahead of the arguments."""
    return list(lowered._lowering.const_args)


def serialize_with_constants(lowered: Any) -> bytes:
    """The module with its hoisted constants put back, so that its parameters are the function's own."""
    module, constants = lowered.compiler_ir(), get_hoisted_constants(lowered)
    if not constants:
        return mlir.module_to_bytecode(module)
    with module.context, ir.Location.unknown():
        module = ir.Module.parse(mlir.module_to_bytecode(module))  # a copy
        main = ir.SymbolTable(module.operation)["main"]
        block = main.entry_block
        with ir.InsertionPoint.at_block_begin(block):
            for constant in constants:
                block.arguments[0].replace_all_uses_with(mlir.ir_constant(constant))
                block.erase_argument(0)
        main.function_type = ir.TypeAttr.get(ir.FunctionType.get(block.arguments.types, main.type.results))
        main.arg_attrs = list(main.arg_attrs)[len(constants) :]
        return mlir.module_to_bytecode(module)


def to_weak_type(array: Any) -> Any:
    return lax._convert_element_type(array, array.dtype, weak_type=True)


def register_array_class(array_class: type, to_local: Callable[[Any], Any]) -> None:
    """Lets every JAX function take instances of a class that has `aval`."""

    def shard_arguments(arrays: Any, shardings: Any, layouts: Any, copy_semantics: Any) -> Any:
        return pxla.shard_args(shardings, layouts, copy_semantics, [to_local(array) for array in arrays])

    core.pytype_aval_mappings[array_class] = lambda array: array.aval
    dtypes.register_canonicalize_value_handler(array_class, to_local)
    pxla.shard_arg_handlers[array_class] = shard_arguments
    # This registry is not the one that users' pytrees are in. `jax.device_get` finds a key's data through it.
    tree_util.dispatch_registry.register_node(
        array_class, lambda array: ([to_local(array)], None), lambda _, children: children[0]
    )
