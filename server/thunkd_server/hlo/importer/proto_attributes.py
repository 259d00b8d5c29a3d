"""The attributes of each opcode, from the fields of a serialized instruction."""

from collections.abc import Callable, Sequence
from typing import Any

from thunkd_proto import hlo_pb2
from thunkd_server.hlo.attributes import (
    ConvolutionDimensionNumbers,
    DotDimensionNumbers,
    GatherScatterDimensionNumbers,
    OpSharding,
    PaddingDimension,
    SliceDimension,
    WindowDimension,
)
from thunkd_server.hlo.importer import numerics, replica_groups
from thunkd_server.hlo.importer.module_builder import DIMENSION_SIZE_OPCODES
from thunkd_server.hlo.importer.unsupported_ops import create_attribute_error, create_custom_call_attribute_error
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import get_single_entry, require

Message = hlo_pb2.Instruction
Attrs = dict[str, Any]


def _get_enum_name(enum: Any, enum_value: int) -> str:
    """Returns the name of `enum_value`, or its digits if it has none, which the verifier then rejects."""
    value = enum.DESCRIPTOR.values_by_number.get(enum_value)
    return value.name if value else str(enum_value)


def _import_dataclass(record_type: type, message: Any) -> Any:
    """Creates `record_type`, a dataclass of attributes.py, from the fields of `message` with the same names."""
    values = (getattr(message, name) for name in record_type.__dataclass_fields__)  # type: ignore[attr-defined]
    return record_type(*(value if isinstance(value, int) else tuple(value) for value in values))


def _import_dimension(message: Message) -> Attrs:
    return {"dimension": get_single_entry("dimensions", message.dimensions)}


def _import_window(message: Message) -> Attrs:
    return {"window": tuple(_import_dataclass(WindowDimension, dim) for dim in message.window.dimensions)}


def _import_precision(message: Message) -> Attrs:
    algorithm = _get_enum_name(hlo_pb2.Precision.Algorithm, message.precision.algorithm).lower()
    levels = [_get_enum_name(hlo_pb2.Precision.Level, level).lower() for level in message.precision.operands]
    by_operands, by_algorithm = numerics.get_operand_precision(levels), numerics.get_algorithm_precision(algorithm)
    return {"precision": by_operands if by_algorithm == "default" else by_algorithm}


def read_result_accuracy(message: hlo_pb2.ResultAccuracy) -> numerics.ResultAccuracy:
    if message.mode not in hlo_pb2.ResultAccuracy.Mode.values():
        raise create_attribute_error(f"result_accuracy with mode={message.mode}")
    tolerance = message.tolerance
    return numerics.ResultAccuracy(message.mode == message.HIGHEST, tolerance.atol, tolerance.rtol, tolerance.ulps)


def _import_compare(message: Message) -> Attrs:
    comparison_type, order = message.comparison_type or "FLOAT", message.comparison_order or "PARTIAL"
    if comparison_type not in numerics.COMPARISON_TYPES:
        raise create_attribute_error(f"comparison_type={comparison_type}")
    if order not in numerics.COMPARISON_ORDERS:
        raise create_attribute_error(f"comparison_order={order}")
    total_order = numerics.COMPARISON_ORDERS[order] or numerics.COMPARISON_TYPES[comparison_type]
    return {"direction": message.comparison_direction, "total_order": total_order}


def _import_scatter(message: Message) -> Attrs:
    return {
        "indexing": _import_dataclass(GatherScatterDimensionNumbers, message.scatter_indexing),
        "unique_indices": message.unique_indices,
        "indices_are_sorted": message.indices_are_sorted,
    }


def _import_scan(message: Message) -> Attrs:
    return _import_dimension(message) | {
        "num_carries": message.num_carries,
        "reverse": message.is_reverse,
        "is_associative": message.is_associative == Message.YES,
    }


def _import_ragged_dot(message: Message) -> Attrs:
    dims = message.ragged_dot_dims
    return _import_precision(message) | {
        "dims": _import_dataclass(DotDimensionNumbers, dims.dot_dims),
        "ragged_dim": get_single_entry("lhs_ragged_dims", dims.lhs_ragged),
        "group_dim": get_single_entry("rhs_group_dims", dims.rhs_group) if dims.rhs_group else None,
    }


def _import_convolution(message: Message) -> Attrs:
    return {
        "dims": _import_dataclass(ConvolutionDimensionNumbers, message.convolution_dims),
        "feature_groups": message.feature_group_count or 1,
        "batch_groups": message.batch_group_count or 1,
        "config": None,
        **_import_window(message),
        **_import_precision(message),
    }


def _import_triangular_solve(message: Message) -> Attrs:
    options = message.triangular_solve
    return {
        "left_side": options.left_side,
        "lower": options.lower,
        "unit_diagonal": options.unit_diagonal,
        "transpose_a": _get_enum_name(options.Transpose, options.transpose_a),
    }


def _import_replica_groups(message: Message) -> replica_groups.ReplicaGroups:
    if message.HasField("mesh_groups"):
        mesh = message.mesh_groups.mesh
        device_ids = (
            replica_groups.expand_iota_devices(mesh.iota.dims, mesh.iota.permutation)
            if mesh.iota.dims
            else tuple(mesh.devices)
        )
        sub_axes = [
            (ref.axis, ref.part.pre_size, ref.part.size) if ref.HasField("part") else (ref.axis, 1, None)
            for ref in message.mesh_groups.axes
        ]
        return replica_groups.expand_mesh_groups([axis.size for axis in mesh.axes], device_ids, sub_axes)
    for iota in (message.iota_groups, message.device_list.iota_groups):
        if iota.iota_dims:
            device_ids = replica_groups.expand_iota_devices(iota.iota_dims, iota.iota_permutation)
            return replica_groups.split_into_groups(device_ids, iota.group_count, iota.group_size)
    return tuple(tuple(group.replica_ids) for group in message.replica_groups or message.device_list.replica_groups)


def _import_collective(message: Message) -> Attrs:
    return {
        "replica_groups": _import_replica_groups(message),
        "has_channel": max(message.channel_id, message.all_reduce_id) > 0,
    }


def _import_all_reduce(message: Message) -> Attrs:
    return _import_collective(message) | {"use_global_device_ids": message.use_global_device_ids}


def _import_collective_permute(message: Message) -> Attrs:
    if message.dynamic_slice_sizes:
        raise create_attribute_error("slice_sizes")
    pairs = tuple((pair.source, pair.target) for pair in message.source_target_pairs)
    return {"source_target_pairs": pairs, "has_channel": message.channel_id > 0}


def import_custom_call(message: Message, operand_shapes: Sequence[Shape], payloads: Sequence[bytes]) -> Attrs:
    is_set = {
        "literal": message.HasField("literal"),
        "window": bool(message.window.dimensions),
        "dim_labels": message.HasField("convolution_dims"),
        "feature_group_count": message.feature_group_count > 1,
        "batch_group_count": message.batch_group_count > 1,
        "operand_precision": any(message.precision.operands) or bool(message.precision.algorithm),
    }
    for name in filter(is_set.get, is_set):
        raise create_custom_call_attribute_error(message.custom_call_target, name)
    payload = message.backend_config_payload
    config = message.backend_config or payload.value
    if payload.HasField("id"):
        require(0 <= payload.id < len(payloads), "its backend_config is missing from the module")
        config = payloads[payload.id]
    return {
        "target": message.custom_call_target,
        "backend_config": config,
        "api_version": message.api_version or Message.API_VERSION_ORIGINAL,
        "output_aliasing": tuple(
            (tuple(alias.output_index), alias.operand, tuple(alias.operand_index)) for alias in message.output_aliasing
        ),
        "operand_layouts": tuple(shape.minor_to_major for shape in operand_shapes)
        if message.constrain_layout
        else None,
        "has_side_effect": message.has_side_effect,
    }


def import_sharding(message: hlo_pb2.Sharding) -> OpSharding:
    kind = _get_sharding_kind(message.kind)
    if message.named_sharding:
        return OpSharding("unknown")
    if kind == "tuple":
        return OpSharding(kind, elements=tuple(import_sharding(element) for element in message.elements))
    if kind == "maximal":
        return OpSharding(kind, devices=(get_single_entry("a maximal sharding's devices", message.devices),))
    if kind != "tiled":
        return OpSharding(kind)
    device_ids = tuple(message.devices) or replica_groups.expand_iota_devices(
        message.iota_dims, message.iota_permutation
    )
    subgroups = (
        ("replicated",) if message.replicate_on_last_tile_dim else tuple(map(_get_sharding_kind, message.subgroups))
    )
    return replica_groups.create_tiled_sharding(tuple(message.tiles), device_ids, subgroups)


def _get_sharding_kind(enum_value: int) -> str:
    require(enum_value in hlo_pb2.Sharding.Kind.values(), "unknown kind of sharding {}", enum_value)
    return hlo_pb2.Sharding.Kind.Name(enum_value).lower()


IMPORTERS: dict[str, Callable[[Message], Attrs]] = {
    "parameter": lambda message: {"number": message.parameter_number},
    "get-tuple-element": lambda message: {"index": message.tuple_index},
    **dict.fromkeys(("iota", "concatenate", *DIMENSION_SIZE_OPCODES), _import_dimension),
    **dict.fromkeys(
        ("broadcast", "transpose", "reverse", "reduce"), lambda message: {"dimensions": tuple(message.dimensions[:])}
    ),
    "compare": _import_compare,
    "reduce-precision": lambda message: {
        "exponent_bits": message.exponent_bits,
        "mantissa_bits": message.mantissa_bits,
    },
    "slice": lambda message: {
        "slices": tuple(_import_dataclass(SliceDimension, dim) for dim in message.slice_dimensions)
    },
    "pad": lambda message: {
        "padding": tuple(_import_dataclass(PaddingDimension, dim) for dim in message.padding.dimensions)
    },
    "dynamic-slice": lambda message: {"sizes": tuple(message.dynamic_slice_sizes)},
    "gather": lambda message: {
        "indexing": _import_dataclass(GatherScatterDimensionNumbers, message.gather_indexing),
        "sizes": tuple(message.gather_slice_sizes),
    },
    "scatter": _import_scatter,
    **dict.fromkeys(("reduce-window", "select-and-scatter"), _import_window),
    "scan": _import_scan,
    "sort": lambda message: _import_dimension(message) | {"is_stable": message.is_stable},
    "topk": lambda message: {"k": message.k, "largest": message.largest},
    **dict.fromkeys(
        ("batch-norm-training", "batch-norm-inference", "batch-norm-grad"),
        lambda message: {"epsilon": message.epsilon, "feature_index": message.feature_index},
    ),
    "dot": lambda message: (
        {"dims": _import_dataclass(DotDimensionNumbers, message.dot_dims), "config": None} | _import_precision(message)
    ),
    "ragged-dot": _import_ragged_dot,
    "convolution": _import_convolution,
    "cholesky": lambda message: {"lower": message.cholesky.lower},
    "triangular-solve": _import_triangular_solve,
    "fft": lambda message: {
        "fft_type": _get_enum_name(Message.FftType, message.fft_type),
        "fft_length": tuple(message.fft_length),
    },
    "rng": lambda message: {"distribution": _get_enum_name(Message.Distribution, message.distribution).lower()},
    "rng-bit-generator": lambda message: {
        "algorithm": _get_enum_name(Message.RngAlgorithm, message.rng_algorithm).lower()
    },
    "while": lambda message: dict(OPCODES["while"].attrs),
    "all-reduce": _import_all_reduce,
    **dict.fromkeys(
        ("all-gather", "reduce-scatter"), lambda message: _import_all_reduce(message) | _import_dimension(message)
    ),
    "all-to-all": lambda message: (
        _import_collective(message) | (_import_dimension(message) if message.dimensions else {"dimension": None})
    ),
    "collective-broadcast": _import_collective,
    "collective-permute": _import_collective_permute,
}
