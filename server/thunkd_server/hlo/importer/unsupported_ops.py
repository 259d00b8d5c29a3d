"""Valid HLO that thunkd does not support, with the error message for each case."""

import re
from collections.abc import Iterable

from thunkd.errors import InvalidModuleError, UnsupportedError
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.opcodes import TYPED_FFI

DYNAMIC_SHAPES_MESSAGE = "dynamic shapes are not supported: lower the program for one fixed size"
HOST_CALLBACKS_MESSAGE = "host callbacks and transfers are not supported: pass the values as arguments and results"
SPARSE_LAYOUTS = "sparse layouts (dim_level_types) are not supported"

UNSUPPORTED_OPCODES = {
    "dynamic-reshape": DYNAMIC_SHAPES_MESSAGE,
    **dict.fromkeys(("infeed", "outfeed", "send", "send-done", "recv", "recv-done"), HOST_CALLBACKS_MESSAGE),
    "rng-get-and-update-state": "an executable keeps no state between runs: use rng-bit-generator",
    **dict.fromkeys(
        ("ragged-all-to-all", "collective-reduce", "scaled-dot", "dot-general", "shuffle"),
        "this operation is not supported",
    ),
}

_UNSUPPORTED_TARGETS = {
    re.compile(r"xla_\w*python_[cg]pu_callback|tf\.call_tf_function|GenericTfCallback\w*"): HOST_CALLBACKS_MESSAGE,
    re.compile(r"PadToStatic|SliceToDynamic|SetBound|shape_assertion|stablehlo\.dynamic_\w+"): DYNAMIC_SHAPES_MESSAGE,
}

# XLA's unsupported element types, by PrimitiveType number.
UNSUPPORTED_TYPES = {
    14: "opaque",
    23: "f8e4m3b11fnuz",
    24: "f8e5m2fnuz",
    25: "f8e4m3fnuz",
    26: "s2",
    27: "u2",
    28: "f8e4m3",
    29: "f8e3m4",
    30: "s1",
    31: "u1",
    32: "f4e2m1fn",
    33: "f8e8m0fnu",
    34: "buffer",
    35: "f6e3m2fn",
    36: "f6e2m3fn",
    37: "f8e5m3fnu",
}


def create_attribute_error(name: str) -> UnsupportedError:
    return UnsupportedError(f"the attribute {name} is not supported")


def create_custom_call_attribute_error(target: str, name: str) -> UnsupportedError:
    check_custom_call_target(target)
    return UnsupportedError(f"the custom call {target!r} with {name} is not supported")


def check_custom_call_target(target: str) -> None:
    for pattern, reason in _UNSUPPORTED_TARGETS.items():
        if pattern.fullmatch(target):
            raise UnsupportedError(f"{target}: {reason}")


def check_side_effects_reachable(computation: Computation, instructions: Iterable[Instruction]) -> None:
    """Rejects a side-effecting FFI call that is unreachable from the root: it would be dropped as dead code."""
    calls = [i for i in instructions if i.opcode == "custom-call" and i.attrs["has_side_effect"]]
    # JAX's dce_sink does nothing.
    handlers = [call for call in calls if call.attrs["api_version"] == TYPED_FFI and call.attrs["target"] != "dce_sink"]
    reachable = set(computation.get_instructions()) if handlers else set()
    for call in handlers:
        if call not in reachable:
            raise UnsupportedError(f"{call.attrs['target']}: a handler with side effects is not supported")


def check_control_predecessors(instruction: Instruction) -> None:
    """Control dependencies are dropped, which affects only the order of side effects."""
    attrs = instruction.attrs
    if instruction.opcode == "custom-call" and attrs["has_side_effect"] and attrs["api_version"] == TYPED_FFI:
        raise UnsupportedError(
            f"{attrs['target']}: control-predecessors on a handler with side effects is not supported"
        )


def create_element_type_error(name: str) -> Exception:
    if name in UNSUPPORTED_TYPES.values():
        return UnsupportedError(f"the element type {name} is not supported")
    return InvalidModuleError(f"unknown element type {name}")
