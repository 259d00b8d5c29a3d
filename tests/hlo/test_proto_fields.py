"""Each field and enum value of XLA's schema is declared in hlo.proto, known to be harmless, or refused by name.

The schema is the one compiled into jaxlib, so a newer jaxlib fails here until its additions are classified.
"""

import functools
import mmap
from pathlib import Path

import jaxlib
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from jaxlib import _hlo

from tests.support.run import parse_hlo
from thunkd.errors import UnsupportedError
from thunkd_proto import hlo_pb2
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.importer.proto_fields import IGNORED_FIELDS, UNSUPPORTED_FIELDS
from thunkd_server.hlo.importer.unsupported_ops import UNSUPPORTED_TYPES

# hlo.proto declares these as bytes, and the reader decodes them itself.
ENCODED_MESSAGES = {"ShapeProto": hlo_pb2.Shape.DESCRIPTOR}

UNDECLARED_FIELDS = {
    "HloInstructionProto": " ".join([*IGNORED_FIELDS.values(), *UNSUPPORTED_FIELDS.values()]),
    # Names, debugging information and profiles; copies of what the instructions say; results of XLA's own passes.
    "HloModuleProto": """entry_computation_name id pjrt_id profile_info original_value_recovery_table debug_attributes
        device_type host_program_shape is_dynamic schedule cross_program_prefetches backend_config
        spmd_output_sharding spmd_parameters_shardings use_auto_spmd_partitioning""",
    "HloComputationProto": "program_shape is_fusion_computation execution_thread backend_config",
    "StackFrameIndexProto": "function_names",
    "FileLocation": "function_name_id end_line column end_column",
    "StackFrame": "parent_frame_id",
    "MeshAxis": "name",
    # The client names the devices.
    "DeviceAssignmentProto": "computation_devices",
    # Either kind of alias donates the parameter.
    "AliasEntryProto": "kind",
    # They guide the propagation of shardings, which is refused.
    "OpSharding": "tile_shape metadata is_shard_group shard_group_id shard_group_type",
    # Storage that leaves the order of the elements alone, and the details of sparse layouts, which are refused.
    "LayoutProto": """tail_padding_alignment_in_elements element_size_in_bits memory_space
        dynamic_shape_metadata_prefix_bytes dim_unique dim_ordered index_primitive_type pointer_primitive_type""",
    # The literal's shape is refused first.
    "LiteralProto": " ".join(["sparse_indices", "dynamic_sizes", *(f"{name}s" for name in UNSUPPORTED_TYPES.values())]),
}


@functools.cache
def load_xla_schema():
    pool = descriptor_pool.DescriptorPool()
    with (
        Path(jaxlib.__file__).with_name("libjax_common.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library,
    ):

        def add_file(name):
            start = library.find(b"\n" + bytes([len(name)]) + name.encode() + b"\x12")
            end_marker = b"b\x06proto3"
            schema = descriptor_pb2.FileDescriptorProto.FromString(
                library[start : library.find(end_marker, start) + len(end_marker)]
            )
            for dependency in schema.dependency:
                add_file(dependency)
            pool.Add(schema)

        add_file("xla/service/hlo.proto")
    return pool


def find_unclassified(xla_message, own_message, visited):
    if xla_message.full_name in visited:
        return
    visited.add(xla_message.full_name)
    for field in xla_message.fields:
        own_field = own_message.fields_by_number.get(field.number)
        if own_field is None:
            if field.name not in UNDECLARED_FIELDS.get(xla_message.name, "").split():
                yield field.full_name
        elif field.message_type and (child := own_field.message_type or ENCODED_MESSAGES.get(field.message_type.name)):
            yield from find_unclassified(field.message_type, child, visited)
        elif field.enum_type and own_field.enum_type:
            known = own_field.enum_type.values_by_number
            yield from (
                f"{field.full_name}={value.name}" for value in field.enum_type.values if value.number not in known
            )


def test_every_field_and_enum_value_is_classified():
    schema, visited = load_xla_schema(), set()
    module = schema.FindMessageTypeByName("xla.HloModuleProto")
    assert list(find_unclassified(module, hlo_pb2.Module.DESCRIPTOR, visited)) == []
    assert {"xla.LayoutProto", "xla.WindowDimension", "xla.ResultAccuracy"} <= visited
    element_types = set(schema.FindEnumTypeByName("xla.PrimitiveType").values_by_number)
    assert element_types - {dtype.value for dtype in DType} - UNSUPPORTED_TYPES.keys() == {0}


def test_field_numbers_are_those_of_xla():
    fields = load_xla_schema().FindMessageTypeByName("xla.HloInstructionProto").fields_by_number
    listed = IGNORED_FIELDS | UNSUPPORTED_FIELDS
    assert {number: fields[number].name for number in listed if number in fields}.items() <= listed.items()


def build_xla_module(root="f32[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"):
    """Returns the module and its root, as messages of XLA's own schema."""
    text = f"HloModule m\nENTRY e {{ x = f32[2,2] parameter(0) ROOT y = {root} }}"
    message_type = message_factory.GetMessageClass(load_xla_schema().FindMessageTypeByName("xla.HloModuleProto"))
    module = message_type.FromString(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    return module, module.computations[0].instructions[-1]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("sparsity_config", lambda root: setattr(root.sparsity_config.lhs, "block_size", 4)),
        ("block_scaling_config", lambda root: setattr(root.block_scaling_config.lhs, "scale_idx", 2)),
        ("has_dynamic_root", lambda root: setattr(root, "has_dynamic_root", True)),
        ("algorithm=99", lambda root: setattr(root.precision_config, "algorithm", 99)),
        ("operand_precision=3", lambda root: root.precision_config.operand_precision.append(3)),
        ("dim_level_types", lambda root: root.shape.layout.dim_level_types.extend([0, 1])),
        ("field 200 of HloInstructionProto", lambda root: root.MergeFromString(b"\xc0\x0c\x01")),
        ("field 200 of dot_dims", lambda root: root.dot_dimension_numbers.MergeFromString(b"\xc0\x0c\x01")),
    ],
)
def test_fields_that_change_the_result_are_refused_by_name(name, edit):
    module, root = build_xla_module()
    edit(root)
    with pytest.raises(UnsupportedError, match=name):
        parse_hlo(module.SerializeToString())


def test_an_unknown_order_is_refused():
    module, root = build_xla_module("pred[2,2] compare(x, x), direction=LT")
    root.comparison_order = "NEW"
    with pytest.raises(UnsupportedError, match="comparison_order=NEW"):
        parse_hlo(module.SerializeToString())


def test_device_assignment_gives_the_device_counts():
    module, _ = build_xla_module()
    module.device_assignment.replica_count, module.device_assignment.computation_count = 2, 3
    parsed = parse_hlo(module.SerializeToString())
    assert (parsed.replica_count, parsed.num_partitions) == (2, 3)


def test_all_reduce_id_is_a_channel():
    add = "{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"
    module, _ = build_xla_module(f"f32[2,2] all-reduce(x), to_apply={add}")
    module.computations[-1].instructions[-1].all_reduce_id = 1
    assert parse_hlo(module.SerializeToString()).entry.root.attrs["has_channel"]
