"""Prints a module as HLO text that both thunkd's parser and XLA's accept."""

import re
from collections.abc import Iterator
from dataclasses import replace

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Computation, Instruction, Module, OpMetadata, ShardingAnnotations
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.text import attribute_syntax, attribute_table
from thunkd_server.hlo.text.attribute_syntax import format_braced
from thunkd_server.hlo.text.lexer import quote_string
from thunkd_server.hlo.text.literals import format_literal

_CALL_KEYS = {
    "while": ("condition", "body"),
    "select-and-scatter": ("select", "scatter"),
    "fusion": ("kind=kLoop, calls",),
    "kernel": ("calls",),
}


def print_module(module: Module, max_constant_size: int | None = None) -> str:
    """Constants of more than `max_constant_size` elements are elided as {...}, which cannot be parsed."""
    printer = _HloPrinter(max_constant_size)
    computations = [printer.format_computation(callee, callee is module.entry) for callee in module.get_computations()]
    return "\n\n".join([", ".join(_format_header(module)), *computations]) + "\n"


def _sanitize_name(name: str) -> str:
    sanitized = re.sub(r"[^A-Za-z0-9_.\-]", "_", name)
    return sanitized if re.match("[A-Za-z_]", sanitized) else f"_{sanitized}"


def _format_header(module: Module) -> Iterator[str]:
    yield f"HloModule {_sanitize_name(module.name or 'module')}"
    aliases, donors = [], []
    for donation in module.donations:
        if donation.output_index is None:
            donors.append(f"({donation.parameter}, {format_braced(donation.parameter_index)})")
        else:
            aliases.append((donation.output_index, donation.parameter, donation.parameter_index))
    if aliases:
        yield f"input_output_alias={attribute_syntax.ALIASES.format(aliases)}"
    if donors:
        yield f"buffer_donor={format_braced(donors)}"
    if module.replica_count > 1:
        yield f"replica_count={module.replica_count}"
    if module.num_partitions > 1:
        yield f"num_partitions={module.num_partitions}"
    yield from _format_annotations(module.annotations)


def _format_annotations(annotations: ShardingAnnotations | None) -> Iterator[str]:
    if annotations and annotations.sharding:
        yield f"sharding={attribute_syntax.SHARDING.format(annotations.sharding)}"
    if annotations and annotations.shardy:
        yield f"frontend_attributes={attribute_syntax.FRONTEND_ATTRIBUTES.format(annotations.shardy)}"


def _format_metadata(metadata: OpMetadata) -> str:
    fields = [f"op_name={quote_string(metadata.op_name)}"] if metadata.op_name else []
    if metadata.file:
        fields += [f"source_file={quote_string(metadata.file)}", f"source_line={metadata.line}"]
    return f"metadata={format_braced(fields, ' ')}"


def _format_shape(shape: Shape) -> str:
    if shape.is_tuple:
        return f"({', '.join(map(_format_shape, shape.elements))})"
    return str(shape) if shape.layout is None else f"{shape}{format_braced(shape.layout)}"


def _format_attributes(instruction: Instruction) -> Iterator[str]:
    defaults, printed = OPCODES[instruction.opcode].attrs, set()
    for field in attribute_table.FIELDS[instruction.opcode].values():
        value = instruction.attrs[field.attr]
        if field.subfield:
            value = getattr(value, field.subfield)
            if value or "batch" not in field.subfield:
                yield f"{field.key}={field.syntax.format(value)}"
        elif value != defaults[field.attr] and field.attr not in printed:
            printed.add(field.attr)
            if field.attr == "operand_layouts":
                pairs = zip(instruction.operands, value, strict=True)
                value = [_format_shape(replace(operand.shape, layout=layout or None)) for operand, layout in pairs]
            if text := field.syntax.format(value):
                yield f"{field.key}={text}"


class _HloPrinter:
    def __init__(self, max_constant_size: int | None) -> None:
        self._max_constant_size = max_constant_size
        self._names: dict[Instruction | Computation, str] = {}
        self._used_names: set[str] = set()

    def _assign_name(self, node: Instruction | Computation, fallback: str) -> str:
        name = _sanitize_name(node.name) if node.name else f"{fallback}.{len(self._used_names)}"
        while name in self._used_names:
            name += f".{len(self._used_names)}"
        self._used_names.add(name)
        self._names[node] = f"%{name}"
        return self._names[node]

    def format_computation(self, computation: Computation, is_entry: bool) -> str:
        lines = [f"{'ENTRY ' if is_entry else ''}{self._assign_name(computation, 'computation')} {{"]
        for instruction in computation.get_instructions():
            lines.append(
                f"  {'ROOT ' if instruction is computation.root else ''}{self._format_instruction(instruction)}"
            )
        return "\n".join([*lines, "}"])

    def _format_instruction(self, instruction: Instruction) -> str:
        name = self._assign_name(instruction, instruction.opcode)
        fields = [
            f"{name} = {_format_shape(instruction.shape)} {instruction.opcode}({self._format_operands(instruction)})"
        ]
        fields += [
            *_format_attributes(instruction),
            *self._format_callees(instruction),
            *_format_annotations(instruction.annotations),
        ]
        if instruction.metadata:
            fields.append(_format_metadata(instruction.metadata))
        return ", ".join(fields)

    def _format_operands(self, instruction: Instruction) -> str:
        if instruction.opcode == "parameter":
            return str(instruction.attrs["number"])
        if instruction.opcode == "constant":
            is_large = self._max_constant_size is not None and instruction.shape.size > self._max_constant_size
            return "{...}" if is_large else format_literal(instruction.attrs["literal"])
        return ", ".join(self._names[operand] for operand in instruction.operands)

    def _format_callees(self, instruction: Instruction) -> list[str]:
        names = [self._names[callee] for callee in instruction.called]
        if names and OPCODES[instruction.opcode].callee_count is None:
            key = "branch_computations" if instruction.opcode == "conditional" else "called_computations"
            if key == "branch_computations" and instruction.operands[0].shape.dtype is DType.PRED:
                return [f"true_computation={names[0]}", f"false_computation={names[1]}"]
            return [f"{key}={format_braced(names, ', ')}"]
        keys = _CALL_KEYS.get(instruction.opcode, ("to_apply",))
        return [f"{key}={name}" for key, name in zip(keys, names, strict=False)]
