"""Imports a serialized HloModuleProto or HloProto."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from thunkd.errors import Error, InvalidModuleError, UnsupportedError
from thunkd_proto import hlo_pb2
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.importer import numerics, proto_attributes, replica_groups
from thunkd_server.hlo.importer.module_builder import ModuleBuilder, create_annotations, get_sync_opcode, set_literal
from thunkd_server.hlo.importer.proto_fields import check_undeclared_fields
from thunkd_server.hlo.importer.unsupported_ops import (
    DYNAMIC_SHAPES_MESSAGE,
    SPARSE_LAYOUTS,
    UNSUPPORTED_OPCODES,
    UNSUPPORTED_TYPES,
    check_control_predecessors,
    create_element_type_error,
)
from thunkd_server.hlo.ir import Computation, InputOutputAlias, Instruction, Module, OpMetadata
from thunkd_server.hlo.shape import TOKEN_VALUE, Shape
from thunkd_server.hlo.shape_inference.checks import UNDECLARED, check_shape, require

_DTYPES = {dtype.value: dtype for dtype in DType}
# Newer releases put the computation's id in the upper half of some instruction ids.
_LOCAL_ID_MASK = 0xFFFF_FFFF
_MISSING_LITERAL_MESSAGE = "its value was left out when the module was written: send it as it was before optimization"


def import_proto(data: bytes, builder: ModuleBuilder) -> Module:
    try:
        return _ProtoImporter(_decode_module(data), builder).import_module()
    except DecodeError:
        raise InvalidModuleError("this is not HLO text, nor a complete HloModuleProto or HloProto") from None


def _decode_module(data: bytes) -> hlo_pb2.Module:
    # Field 1 is the module in an HloProto. In an HloModuleProto it is the name, which does not decode as a module.
    with contextlib.suppress(DecodeError):
        if (message := hlo_pb2.HloProto.FromString(data).hlo_module).computations:
            return message
    return hlo_pb2.Module.FromString(data)


class _ProtoImporter:
    def __init__(self, message: hlo_pb2.Module, builder: ModuleBuilder) -> None:
        self._message = message
        self._builder = builder
        self._computations: dict[int, Computation] = {}
        self._shape_cache: dict[bytes, tuple[Shape, int]] = {}  # shape and tuple nesting depth
        self._metadata_cache: dict[bytes, OpMetadata | None] = {}
        self._payloads = list(message.payloads)
        self._file_names = list(message.stack_frames.file_names)

    def import_module(self) -> Module:
        message = self._message
        require(message.computations, "the module has no computations: expected an HloModuleProto or an HloProto")
        self._builder.check_instruction_count(sum(len(proto.instructions) for proto in message.computations))
        for computation in message.computations:
            require(computation.id not in self._computations, "two computations have the id {}", computation.id)
            self._computations[computation.id] = self._import_computation(computation)
        require(message.entry_computation_id in self._computations, "the module has no entry computation")
        aliases = [
            InputOutputAlias(alias.parameter, tuple(alias.parameter_index), tuple(alias.output_index))
            for alias in message.input_output_alias.entries
        ]
        donors = [
            InputOutputAlias(donor.parameter, tuple(donor.parameter_index)) for donor in message.buffer_donor.entries
        ]
        module = Module(self._computations[message.entry_computation_id], message.name, (*aliases, *donors))
        module.annotations = create_annotations(None, message.frontend_attributes.entries)
        module.replica_count = replica_groups.get_device_count([message.device_assignment.replica_count or 1])
        module.num_partitions = replica_groups.get_device_count([message.device_assignment.partition_count or 1])
        return self._builder.finish_module(module)

    def _import_computation(self, message: hlo_pb2.Computation) -> Computation:
        defined: dict[int, Instruction] = {}
        for proto in message.instructions:
            metadata = proto.metadata
            op_metadata = (
                self._metadata_cache[metadata] if metadata in self._metadata_cache else self._import_metadata(metadata)
            )
            instruction = Instruction(proto.opcode, UNDECLARED, name=proto.name, metadata=op_metadata)
            local_id = proto.id & _LOCAL_ID_MASK
            try:
                require(local_id not in defined, "duplicate instruction id")
                self._populate_instruction(instruction, proto, defined)
                defined[local_id] = self._builder.add_instruction(instruction)
                if proto.HasField("result_accuracy"):
                    accuracy = proto_attributes.read_result_accuracy(proto.result_accuracy)
                    defined[local_id] = numerics.apply_accuracy(defined[local_id], accuracy)
            except Error as error:
                raise type(error)(f"{instruction.format_description()}: {error}") from None
        require((message.root_id & _LOCAL_ID_MASK) in defined, "computation {!r} has no root", message.name)
        return self._builder.create_computation(
            message.name, list(defined.values()), defined[message.root_id & _LOCAL_ID_MASK]
        )

    def _populate_instruction(
        self, instruction: Instruction, message: hlo_pb2.Instruction, defined: dict[int, Instruction]
    ) -> None:
        instruction.shape = self._import_shape(message.shape)
        try:
            instruction.operands = tuple([defined[entry & _LOCAL_ID_MASK] for entry in message.operand_ids[:]])
            if called := message.called_computation_ids:
                instruction.called = tuple(self._computations[entry] for entry in called)
        except KeyError as missing:
            raise InvalidModuleError(f"id {missing} is not defined before its use") from None
        opcode = get_sync_opcode(instruction.opcode)
        if opcode not in UNSUPPORTED_OPCODES:  # ModuleBuilder rejects those with a more specific error
            check_undeclared_fields(message)
        if opcode == "constant":
            set_literal(instruction, self._import_literal(message.literal, instruction.shape))
        elif opcode == "custom-call":
            shapes = [self._import_shape(entry) for entry in message.operand_shapes_with_layout]
            instruction.attrs = proto_attributes.import_custom_call(message, shapes, self._payloads)
            if message.control_predecessor_ids:
                check_control_predecessors(instruction)
        elif opcode in proto_attributes.IMPORTERS:
            instruction.attrs = proto_attributes.IMPORTERS[opcode](message)
            if opcode == "while":
                instruction.called = instruction.called[::-1]  # XLA lists the body first
        sharding = proto_attributes.import_sharding(message.sharding) if message.HasField("sharding") else None
        if sharding or message.frontend_attributes.entries:
            instruction.annotations = create_annotations(sharding, message.frontend_attributes.entries)

    def _import_shape(self, data: bytes, depth: int = 0) -> Shape:
        if data not in self._shape_cache:
            self._shape_cache[data] = self._decode_shape(hlo_pb2.Shape.FromString(data), depth)
        return self._shape_cache[data][0]

    def _decode_shape(self, message: hlo_pb2.Shape, depth: int) -> tuple[Shape, int]:
        dtype = _DTYPES.get(message.element_type)
        if dtype is None:
            raise create_element_type_error(UNSUPPORTED_TYPES.get(message.element_type, str(message.element_type)))
        if dtype is DType.TUPLE:
            self._builder.check_depth(depth + 1, "tuples")
            encoded = message.tuple_shapes[:]
            shape = Shape.make_tuple(self._import_shape(element, depth + 1) for element in encoded)
            height = 1 + max((self._shape_cache[element][1] for element in encoded), default=0)
            self._builder.check_depth(height, "tuples")
            return shape, height
        if any(message.is_dynamic_dimension):
            raise UnsupportedError(DYNAMIC_SHAPES_MESSAGE)
        layout = message.layout
        if any(layout.dim_level_types):
            raise UnsupportedError(SPARSE_LAYOUTS)
        order, is_tiled = (
            tuple(layout.minor_to_major) or None,
            layout.tiles or layout.physical_shape or layout.split_configs,
        )
        return self._builder.create_array_shape(dtype, tuple(message.dimensions), order, bool(is_tiled)), 0

    def _import_literal(self, message: hlo_pb2.Literal, shape: Shape) -> Any:
        require(message.shape, _MISSING_LITERAL_MESSAGE)
        literal_shape = self._import_shape(message.shape)
        check_shape("its value", literal_shape, shape)
        if shape.is_tuple:
            require(len(message.tuple_literals) == len(shape.elements), "its value must be {}", shape)
            return [self._import_literal(*pair) for pair in zip(message.tuple_literals, shape.elements, strict=True)]
        if shape.dtype is DType.TOKEN:
            return TOKEN_VALUE
        return literal_shape.from_physical(_decode_elements(getattr(message, str(shape.dtype)), shape))

    def _import_metadata(self, data: bytes) -> OpMetadata | None:
        metadata, table = hlo_pb2.Metadata.FromString(data), self._message.stack_frames
        file, line = metadata.source_file, metadata.source_line
        if 0 < metadata.stack_frame_id <= len(table.frames):
            location_id = table.frames[metadata.stack_frame_id - 1].location_id
            if 0 < location_id <= len(table.locations):
                location = table.locations[location_id - 1]
                if 0 < location.file_name_id <= len(table.file_names):
                    file, line = self._file_names[location.file_name_id - 1], location.line
        self._metadata_cache[data] = OpMetadata(metadata.op_name, file, line) if metadata.op_name or file else None
        return self._metadata_cache[data]


def _decode_elements(field: bytes | Sequence[int], shape: Shape) -> np.ndarray:
    dtype = shape.dtype
    require(field or not shape.size, _MISSING_LITERAL_MESSAGE)
    if not isinstance(field, bytes):
        require(len(field) == shape.size, "{} needs {} elements, but its value has {}", shape, shape.size, len(field))
        return np.array(field, dtype.numpy)
    require(len(field) == shape.nbytes, "{} needs {} bytes, but its value has {}", shape, shape.nbytes, len(field))
    if dtype is DType.PRED:
        return np.frombuffer(field, np.uint8) != 0
    if dtype.bits == 4:
        return (np.frombuffer(field, np.uint8) & 0xF).view(dtype.numpy)
    return np.frombuffer(field, dtype.numpy)
