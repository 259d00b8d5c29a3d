"""The key and the syntax under which each attribute appears in text."""

from dataclasses import dataclass
from typing import Any

from thunkd_server.hlo.attributes import DotDimensionNumbers, GatherScatterDimensionNumbers
from thunkd_server.hlo.importer.module_builder import DIMENSION_SIZE_OPCODES
from thunkd_server.hlo.importer.numerics import COMPARISON_ORDERS, COMPARISON_TYPES
from thunkd_server.hlo.opcodes import OPCODES, REQUIRED
from thunkd_server.hlo.text import attribute_syntax
from thunkd_server.hlo.text.attribute_syntax import (
    BOOL,
    IDENTIFIER,
    INT,
    INT_LISTS,
    INTS,
    SINGLETON_INT_LIST,
    STRING,
    AttributeSyntax,
)
from thunkd_server.hlo.text.lexer import quote_string


@dataclass(frozen=True, slots=True)
class AttributeField:
    attr: str
    key: str
    syntax: AttributeSyntax
    subfield: str = ""  # set if the attribute is a dataclass whose fields have separate keys


def _make_subfields(attr: str, **keys: str) -> list[AttributeField]:
    return [AttributeField(attr, key, INT if name == "index_vector_dim" else INTS, name) for name, key in keys.items()]


def _make_fields(syntax: AttributeSyntax, attrs: str) -> list[AttributeField]:
    return [AttributeField(attr, attr, syntax) for attr in attrs.split()]


# The default keys of each attribute. If it has several, all are parsed and the first is printed.
_COMMON_FIELDS = [
    *_make_fields(INT, "index k exponent_bits mantissa_bits feature_index num_carries trip_count counter"),
    *_make_fields(INT, "batch m n lhs_offset rhs_offset workspace_bytes"),
    *_make_fields(INTS, "dimensions fft_length lhs_strides rhs_strides result_strides"),
    *_make_fields(INT_LISTS, "source_target_pairs in_place may_share"),
    *_make_fields(BOOL, "is_stable largest unique_indices indices_are_sorted is_associative use_global_device_ids"),
    *_make_fields(BOOL, "lower left_side unit_diagonal has_addend has_bias has_scales tf32"),
    *_make_fields(IDENTIFIER, "direction fft_type transpose_a algorithm distribution"),
    *_make_fields(STRING, "routine settings emitter"),
    AttributeField("dimension", "dimensions", SINGLETON_INT_LIST),
    AttributeField("total_order", "type", attribute_syntax.make_enum_syntax(COMPARISON_TYPES)),
    AttributeField("total_order", "order", attribute_syntax.make_enum_syntax(COMPARISON_ORDERS)),
    AttributeField("slices", "slice", attribute_syntax.SLICES),
    AttributeField("padding", "padding", attribute_syntax.PADDING),
    AttributeField("sizes", "dynamic_slice_sizes", INTS),
    AttributeField("window", "window", attribute_syntax.WINDOW),
    AttributeField("reverse", "is_reverse", BOOL),
    AttributeField("epsilon", "epsilon", attribute_syntax.FLOAT),
    *_make_subfields(
        "dims",
        lhs_batch="lhs_batch_dims",
        lhs_contracting="lhs_contracting_dims",
        rhs_batch="rhs_batch_dims",
        rhs_contracting="rhs_contracting_dims",
    ),
    AttributeField("ragged_dim", "lhs_ragged_dims", SINGLETON_INT_LIST),
    AttributeField("group_dim", "rhs_group_dims", SINGLETON_INT_LIST),
    AttributeField("precision", "operand_precision", attribute_syntax.PRECISION),
    AttributeField("precision", "algorithm", attribute_syntax.ALGORITHM),
    AttributeField("feature_groups", "feature_group_count", INT),
    AttributeField("batch_groups", "batch_group_count", INT),
    AttributeField("target", "custom_call_target", STRING),
    AttributeField("backend_config", "backend_config", attribute_syntax.BYTES),
    AttributeField("api_version", "api_version", attribute_syntax.API_VERSION),
    AttributeField("output_aliasing", "output_to_operand_aliasing", attribute_syntax.ALIASES),
    AttributeField("has_side_effect", "custom_call_has_side_effect", BOOL),
    # Written as full shapes, so the printer passes this syntax the operand shapes with those layouts.
    AttributeField(
        "operand_layouts",
        "operand_layout_constraints",
        attribute_syntax.make_list_syntax(AttributeSyntax(lambda scanner: scanner.parse_shape().minor_to_major, str)),
    ),
    *_make_fields(
        AttributeSyntax(attribute_syntax.reject_print_only, lambda value: quote_string(repr(value))), "windows config"
    ),
    AttributeField("replica_groups", "replica_groups", attribute_syntax.REPLICA_GROUPS),
    AttributeField("has_channel", "channel_id", attribute_syntax.CHANNEL),
]

_OPCODE_SPECIFIC_FIELDS = {
    "iota": [AttributeField("dimension", "iota_dimension", INT)],
    "convolution": [AttributeField("dims", "dim_labels", attribute_syntax.DIM_LABELS)],
    "gather": [
        *_make_subfields(
            "indexing",
            window_dims="offset_dims",
            collapsed_dims="collapsed_slice_dims",
            index_map="start_index_map",
            operand_batching_dims="operand_batching_dims",
            indices_batching_dims="start_indices_batching_dims",
            index_vector_dim="index_vector_dim",
        ),
        AttributeField("sizes", "slice_sizes", INTS),
    ],
    "scatter": _make_subfields(
        "indexing",
        window_dims="update_window_dims",
        collapsed_dims="inserted_window_dims",
        index_map="scatter_dims_to_operand_dims",
        operand_batching_dims="input_batching_dims",
        indices_batching_dims="scatter_indices_batching_dims",
        index_vector_dim="index_vector_dim",
    ),
}


def _get_fields(opcode: str) -> dict[str, AttributeField]:
    fields: list[AttributeField] = []
    for attr in OPCODES[opcode].attrs:
        specific = [field for field in _OPCODE_SPECIFIC_FIELDS.get(opcode, ()) if field.attr == attr]
        fields += specific or [field for field in _COMMON_FIELDS if field.attr == attr]
    return {field.key: field for field in fields}


FIELDS = {opcode: _get_fields(opcode) for opcode in OPCODES} | dict.fromkeys(
    DIMENSION_SIZE_OPCODES, _get_fields("concatenate")
)
"""For each opcode, its fields by key. A parameter's number and a constant's literal replace the operand list."""

RECORDS: dict[str, tuple[str, type]] = {
    "dot": ("dims", DotDimensionNumbers),
    "ragged-dot": ("dims", DotDimensionNumbers),
    "gather": ("indexing", GatherScatterDimensionNumbers),
    "scatter": ("indexing", GatherScatterDimensionNumbers),
}

# The value of an attribute that the text omits. XLA prints no key for these when they are empty.
DEFAULTS: dict[str, dict[str, Any]] = {name: dict(opcode.attrs) for name, opcode in OPCODES.items()} | {
    "broadcast": {"dimensions": ()},
    "pad": {"padding": ()},
    **{opcode: {"dimension": REQUIRED} for opcode in DIMENSION_SIZE_OPCODES},
}

# The keys that name called computations, each with its index in `Instruction.called`.
CALL_KEYS = {
    **dict.fromkeys(("to_apply", "calls", "condition", "select", "true_computation"), 0),
    **dict.fromkeys(("body", "scatter", "false_computation"), 1),
}
CALL_LIST_KEYS = ("branch_computations", "called_computations")

# Keys that XLA accepts and that change the result. An opcode's declared fields take precedence.
UNSUPPORTED_KEYS = frozenset({"block_scaling_config", "mode", "slice_sizes", "sparsity", "sparsity_config"})
UNSUPPORTED_CUSTOM_CALL_KEYS = frozenset(
    {"batch_group_count", "dim_labels", "feature_group_count", "literal", "operand_precision", "padding_type", "window"}
)

# Keys after a module's name or a computation's body that change no result: arrays always cross the API row-major.
IGNORED_HEADER_KEYS = frozenset(
    [
        "alias_passthrough_params",
        "allow_spmd_sharding_propagation_to_output",
        "allow_spmd_sharding_propagation_to_parameters",
        "backend_config",
        "debug_attributes",
        "entry_computation_layout",
        "execution_thread",
        "is_scheduled",
        "origin_recovery_table",
    ]
)

# Keys that carry hints for XLA, or repeat what the shapes say. An opcode's declared fields take precedence.
IGNORED_KEYS = frozenset(
    [
        "async_execution_thread",
        "backend_config",
        "constrain_layout",
        "conv_kind",
        "cross_program_prefetch_index",
        "dimensions",
        "domain",
        "indices_are_sorted",
        "inferred_dimension",
        "is_composite",
        "is_stable",
        "kind",
        "origin",
        "output_to_operand_aliasing",
        "parameter_replication",
        "schedule",
        "statistics",
    ]
)
