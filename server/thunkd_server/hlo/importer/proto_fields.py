"""The fields of XLA's HloInstructionProto that hlo.proto does not declare. Each is ignored or rejected by name."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from thunkd.errors import UnsupportedError
from thunkd_proto import hlo_pb2
from thunkd_server.hlo.importer.unsupported_ops import create_attribute_error

IGNORED_FIELDS = {
    # Hints for XLA's scheduler and code generators.
    11: "fusion_kind",
    61: "parameter_replication",
    73: "is_cross_program_prefetch",
    76: "custom_call_schedule",
    79: "async_execution_thread",
    80: "cross_program_prefetch_index",
    89: "is_composite",
    97: "conv_kind",
    # Debugging information.
    82: "statistics_viz",
    88: "original_value",
}

UNSUPPORTED_FIELDS = {
    22: "outfeed_config",
    27: "infeed_config",
    29: "outfeed_shape",
    47: "is_host_transfer",
    66: "delta",
    75: "padding_type",
    86: "dot_sparsity",
    98: "sparsity_config",
    100: "has_dynamic_root",
    101: "block_scaling_config",
    103: "shuffle_mode",
}

# Older releases wrote these: names that ids replaced, a domain's shardings, and scheduling hints.
_RETIRED_FIELDS = frozenset({4, 5, 6, 10, 12, 39, 41, 42, 44, 46, 53, 54, 55, 64, 78, 83, 84})

_OPCODES_WITH_MESSAGES = frozenset(
    """dot ragged-dot convolution gather scatter reduce-window select-and-scatter pad slice cholesky
    triangular-solve""".split()  # noqa: SIM905
)


def check_undeclared_fields(message: hlo_pb2.Instruction) -> None:
    """Rejects fields that may change the result. A field from a newer XLA is reported by its field number."""
    for field in _list_unknown_fields(message):
        number = field.field_number
        if number in IGNORED_FIELDS or number in _RETIRED_FIELDS:
            continue
        if number not in UNSUPPORTED_FIELDS:
            raise _create_unknown_field_error("HloInstructionProto", number)
        if field.data:  # XLA writes some empty messages
            raise create_attribute_error(UNSUPPORTED_FIELDS[number])
    if message.opcode in _OPCODES_WITH_MESSAGES:
        _check_attribute_messages(message)


def _list_unknown_fields(message: Message) -> list[Any]:
    fields = UnknownFieldSet(message)
    return [fields[index] for index in range(len(fields))]


def _check_attribute_messages(message: Message) -> None:
    for descriptor, value in message.ListFields():
        if descriptor.message_type is None or descriptor.name in ("sharding", "frontend_attributes"):
            continue
        for child in [value] if isinstance(value, Message) else value:
            for field in _list_unknown_fields(child):
                raise _create_unknown_field_error(descriptor.name, field.field_number)
            _check_attribute_messages(child)


def _create_unknown_field_error(message_name: str, number: int) -> UnsupportedError:
    return UnsupportedError(f"field {number} of {message_name} is unknown to this release, and may change the result")
