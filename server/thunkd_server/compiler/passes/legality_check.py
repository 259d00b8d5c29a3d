"""Defines core HLO (the legal opcodes), and rejects instructions that cannot be legalized."""

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.hlo_query import (
    CONTROL_FLOW_OPCODES,
    SCALAR_CALLER_OPCODES,
    create_unsupported_error,
)
from thunkd_server.hlo.ir import Instruction, Module

CORE_ELEMENTWISE_OPCODES = frozenset(
    """abs add and atan2 bitcast-convert cbrt ceil compare complex convert cosine count-leading-zeros divide erf
    exponential exponential-minus-one floor fma imag is-finite log log-plus-one logistic maximum minimum multiply negate
    not or popcnt power real remainder round-nearest-afz round-nearest-even rsqrt select shift-left
    shift-right-arithmetic shift-right-logical sign sine sqrt subtract tan tanh xor""".split()  # noqa: SIM905
)
_OTHER_CORE_OPCODES = frozenset(
    """parameter constant iota tuple get-tuple-element broadcast reshape transpose slice reverse pad concatenate
    dynamic-slice dynamic-update-slice gather topk dot convolution library-call""".split()  # noqa: SIM905
)
CORE_OPCODES = (
    CORE_ELEMENTWISE_OPCODES
    | _OTHER_CORE_OPCODES
    | CONTROL_FLOW_OPCODES
    | (SCALAR_CALLER_OPCODES - {"select-and-scatter"})
)


def _has_ordered_side_effect(call: Instruction) -> bool:
    return call.attrs["has_side_effect"] and any(leaf.dtype is DType.TOKEN for _, leaf in call.shape.iter_leaves())


def reject_side_effects(module: Module) -> bool:
    """Must run first: dropping tokens would silently drop the side-effecting calls that they order."""
    for computation in module.get_computations():
        for instruction in computation.get_instructions():
            if instruction.opcode == "custom-call" and _has_ordered_side_effect(instruction):
                raise create_unsupported_error(
                    instruction, f"{instruction.attrs['target']!r} gives a token, which is not supported"
                )
    return False


def check_legality(module: Module) -> bool:
    for computation in module.get_computations():
        for instruction in computation.get_instructions():
            if instruction.opcode == "custom-call":
                reason = f"the custom call {instruction.attrs['target']!r} is not supported"
                raise create_unsupported_error(
                    instruction, f"{reason}: only a server's operator can add one, with --custom-calls"
                )
            if instruction.opcode not in CORE_OPCODES:
                raise create_unsupported_error(instruction, f"the operation {instruction.opcode} is not supported here")
    return False
