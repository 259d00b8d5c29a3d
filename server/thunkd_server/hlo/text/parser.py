"""Parses HLO text, in any of the styles that XLA prints."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from thunkd.errors import Error, InvalidModuleError
from thunkd_server.hlo.importer import numerics, replica_groups
from thunkd_server.hlo.importer.module_builder import ModuleBuilder, create_annotations, get_sync_opcode, set_literal
from thunkd_server.hlo.importer.unsupported_ops import (
    check_control_predecessors,
    create_attribute_error,
    create_custom_call_attribute_error,
)
from thunkd_server.hlo.ir import Computation, InputOutputAlias, Instruction, Module, OpMetadata
from thunkd_server.hlo.opcodes import REQUIRED
from thunkd_server.hlo.shape_inference.checks import UNDECLARED, check_shape, require
from thunkd_server.hlo.shape_inference.control_flow import get_subshape
from thunkd_server.hlo.text import attribute_syntax, attribute_table
from thunkd_server.hlo.text.lexer import INTEGER, NAME, QUOTED, WHITESPACE, Lexer, compile_token, unquote_string
from thunkd_server.hlo.text.literals import parse_literal

SymbolTable = dict[str, Instruction]

_DEFINITION = compile_token(rf"(ROOT\s++)?{NAME}{WHITESPACE}=")
_DEFINITION_LINE = re.compile(rf"^ *+(?:ROOT )?{NAME} = ", re.MULTILINE)
_OPCODE = compile_token(rf"([a-z][a-z0-9\-]*+){WHITESPACE}\(")
_PLAIN_OPERANDS = re.compile(r"(%?[\w.#\-]++(?:, %?[\w.#\-]++)*+)\)")
_TUPLE_INDEX = re.compile(f"#({INTEGER})")
_KEY = compile_token(rf",{WHITESPACE}([\w\-]++){WHITESPACE}=")
_MODULE_NAME = compile_token(r"%?+([^\s,]++)")
_TABLE = compile_token(r"(FileNames|FunctionNames|FileLocations|StackFrames)\b")
_ROW = compile_token(f"({INTEGER})")
_FLAT_RECORD = compile_token(rf'(\{{(?:[^{{}}"]++|{QUOTED})*+\}})')
_RECORD_FIELD = re.compile(rf"(?<!\w)(\w++)=({QUOTED}|{INTEGER})|{QUOTED}", re.DOTALL | re.ASCII)
_REST_OF_LINE = re.compile(r"(?:(?!, metadata=)[^\n])*+")
_INTERNAL_KEYS = ("trip_count", "counter", "config")


def parse_text(text: str, builder: ModuleBuilder) -> Module:
    max_count = builder.limits.max_instructions
    if text.count("\n") > max_count:  # reject an oversized module before parsing it
        builder.check_instruction_count(
            sum(1 for _ in itertools.islice(_DEFINITION_LINE.finditer(text), max_count + 1))
        )
    parser = _HloParser(text, builder)
    try:
        module = parser.parse_module()
    except Error as error:
        raise type(error)(f"{parser.format_location(parser.position)}: {error}") from None
    return builder.finish_module(module)


def _parse_record_fields(text: str) -> dict[str, Any]:
    """The strings and integers of `{name="text" line=3}`."""
    return {
        name: unquote_string(value).decode(errors="replace") if value[0] == '"' else int(value)
        for name, value in _RECORD_FIELD.findall(text)
        if name
    }


class _HloParser(Lexer):
    def __init__(self, text: str, builder: ModuleBuilder) -> None:
        super().__init__(text, builder)
        self._computations: dict[str, Computation] = {}
        self._file_names: dict[Any, str] = {}
        self._tables: dict[str, dict[Any, dict[str, Any]]] = {"FileLocations": {}, "StackFrames": {}}
        self._metadata_cache: dict[str, OpMetadata] = {}
        self._depth = 0

    def parse_module(self) -> Module:
        header = self._parse_header() if self.accept("HloModule") else {}
        while table := self.accept_pattern(_TABLE):
            self._parse_table(table[1])
        entry = last = None
        while self.peek() or last is None:
            is_entry = self.accept("ENTRY")
            require(not (is_entry and entry), "a module has only one ENTRY")
            last = self._parse_computation()
            entry = last if is_entry else entry
        return Module(entry or last, **header)

    def _parse_header(self) -> dict[str, Any]:
        header: dict[str, Any] = {"name": self.expect_pattern(_MODULE_NAME, "the module's name")[1], "donations": ()}
        while match := self.accept_pattern(_KEY):
            key = match[1]
            if key == "input_output_alias":
                aliases = attribute_syntax.ALIASES.parse(self)
                header["donations"] += tuple(
                    InputOutputAlias(number, index, output) for output, number, index in aliases
                )
            elif key == "buffer_donor":
                header["donations"] += self.parse_list(lambda: InputOutputAlias(*attribute_syntax.parse_buffer(self)))
            elif key in ("replica_count", "num_partitions"):
                header[key] = replica_groups.get_device_count([self.parse_int()])
            elif key == "frontend_attributes":
                header["annotations"] = create_annotations(None, dict(attribute_syntax.FRONTEND_ATTRIBUTES.parse(self)))
            else:
                self._skip_header_value(key)
        return header

    def _skip_header_value(self, key: str) -> None:
        if key not in attribute_table.IGNORED_HEADER_KEYS:
            raise create_attribute_error(key)
        self.skip_value()

    def _parse_table(self, title: str) -> None:
        while row := self.accept_pattern(_ROW):
            if title == "FileNames":
                self._file_names[int(row[1])] = self.parse_string()
            elif title in self._tables:
                self._tables[title][int(row[1])] = _parse_record_fields(self.parse_bracketed())
            else:
                self.skip_value()

    def _parse_computation(self) -> Computation:
        start = self.position
        name = self.parse_name()
        if name in self._computations:
            self.position = start
            raise InvalidModuleError(f"two computations are named {name!r}")
        if self.peek() == "(":  # the signature, which the instructions repeat
            self.parse_bracketed()
            self.expect("->")
            self.parse_shape()
        self._computations[name] = self._parse_body(name)
        while match := self.accept_pattern(_KEY):
            self._skip_header_value(match[1])
        return self._computations[name]

    def _parse_body(self, name: str) -> Computation:
        self.expect("{")
        scope: SymbolTable = {}
        instructions: list[Instruction] = []
        root = None
        while match := _DEFINITION.match(self.text, self.position):
            is_root, instruction_name = match.groups()
            require(instruction_name not in scope, "{!r} is already defined", instruction_name)
            require(not (is_root and root), "a computation has only one ROOT")
            scope[instruction_name] = self._parse_instruction(instruction_name, match.end(), scope, instructions)
            root = instructions[-1] if is_root else root
        if not (instructions and self.accept("}")):
            raise self.create_syntax_error("an instruction or '}'" if instructions else "an instruction")
        return self.builder.create_computation(name, instructions, root or instructions[-1])

    def _parse_instruction(
        self, name: str, name_end: int, scope: SymbolTable, instructions: list[Instruction]
    ) -> Instruction:
        start, self.position = self.position, name_end
        shape = self.try_parse_shape() or UNDECLARED
        instruction = Instruction(self.expect_pattern(_OPCODE, "an opcode and '('")[1], shape, name=name)
        if instruction.opcode == "constant":
            require(shape is not UNDECLARED, "a constant's shape must be written out")
            set_literal(instruction, parse_literal(self, shape))
            self.expect(")")
        elif instruction.opcode == "parameter":
            instruction.attrs = {"number": self.parse_int()}
            self.expect(")")
        else:
            instruction.operands = self._parse_operands(scope, instructions)
        # An inline operand has no name and no attributes: the next comma belongs to the enclosing instruction.
        fields = self._parse_attributes(instruction) if name else {}
        try:
            _complete_attributes(instruction, fields)
            if "control-predecessors" in fields:
                check_control_predecessors(instruction)
            instructions.append(self.builder.add_instruction(instruction))
            if "result_accuracy" in fields:
                instructions[-1] = numerics.apply_accuracy(instructions[-1], fields["result_accuracy"])
        except Error as error:
            self.position = start
            raise type(error)(f"{instruction.format_description()}: {error}") from None
        return instructions[-1]

    def _parse_operands(self, scope: SymbolTable, instructions: list[Instruction]) -> tuple[Instruction, ...]:
        if match := _PLAIN_OPERANDS.match(self.text, self.position):
            names = match[1].replace("%", "").split(", ")
            if all(map(scope.__contains__, names)):
                self.position = match.end()
                return tuple(map(scope.__getitem__, names))
        if self.accept(")"):
            return ()
        operands = self.parse_comma_separated(lambda: self._parse_operand(scope, instructions))
        self.expect(")")
        return operands

    def _parse_operand(self, scope: SymbolTable, instructions: list[Instruction]) -> Instruction:
        start = self.position
        shape = self.try_parse_shape()
        if _OPCODE.match(self.text, self.position):
            self.position = start
            with self._track_nesting():
                return self._parse_instruction("", start, scope, instructions)
        name = self.parse_name()
        if name not in scope:
            self.position = start
            raise InvalidModuleError(f"{name!r} is not defined before this use")
        while element := self.accept_pattern(_TUPLE_INDEX):  # dumps write a get-tuple-element as name#index
            tuple_value, name = scope[name], name + element[0]
            if name not in scope:
                index = int(element[1])
                gte = Instruction(
                    "get-tuple-element", get_subshape(tuple_value.shape, (index,)), (tuple_value,), {"index": index}
                )
                scope[name] = self.builder.add_instruction(gte)
                instructions.append(gte)
        # Tuples are not checked: ModuleBuilder replaces an async start's tuple shape with its result shape.
        if shape is not None and not shape.is_tuple:
            check_shape(f"the shape written for {name!r}", shape, scope[name].shape)
        return scope[name]

    @contextlib.contextmanager
    def _track_nesting(self) -> Iterator[None]:
        self._depth += 1
        self.builder.check_depth(self._depth, "instructions written within others")
        yield
        self._depth -= 1

    def _parse_attributes(self, instruction: Instruction) -> dict[str, Any]:
        """Read the `, key=value` pairs, and return those that affect the instruction."""
        opcode_fields = attribute_table.FIELDS.get(get_sync_opcode(instruction.opcode))
        fields: dict[str, Any] = {}
        called: list[tuple[int, Computation]] = []
        sharding, frontend_attributes = None, ()
        while match := self.accept_pattern(_KEY):
            key = match[1]
            if key == "metadata":
                instruction.metadata = self._parse_metadata()
            elif opcode_fields and key in opcode_fields and (self.builder.internal or key not in _INTERNAL_KEYS):
                fields[key] = opcode_fields[key].syntax.parse(self)
            elif key in attribute_table.CALL_KEYS:
                called.append((attribute_table.CALL_KEYS[key], self._parse_callee()))
            elif key in attribute_table.CALL_LIST_KEYS:
                called += enumerate(self.parse_list(self._parse_callee))
            elif key == "sharding":
                sharding = attribute_syntax.SHARDING.parse(self)
            elif key == "frontend_attributes":
                frontend_attributes = attribute_syntax.FRONTEND_ATTRIBUTES.parse(self)
            elif key == "result_accuracy":
                fields[key] = attribute_syntax.parse_result_accuracy(self)
            elif key == "control-predecessors":
                fields[key] = self.parse_bracketed()
            elif key == "has_dynamic_root":
                if attribute_syntax.BOOL.parse(self):
                    raise create_attribute_error(key)
            elif key in attribute_table.IGNORED_KEYS:
                self.skip_value()
            elif opcode_fields is None:  # unsupported opcode; ModuleBuilder raises the error
                self.accept_pattern(_REST_OF_LINE)
            else:
                self.position = match.start(1)
                raise _create_unknown_key_error(instruction.opcode, key, fields)
        if called:
            instruction.called = tuple(callee for _, callee in sorted(called, key=lambda entry: entry[0]))
        if sharding or frontend_attributes:
            instruction.annotations = create_annotations(sharding, dict(frontend_attributes))
        return fields

    def _parse_callee(self) -> Computation:
        if self.peek() == "{":  # XLA's canonical print style inlines the callee
            with self._track_nesting():
                return self._parse_body("")
        start = self.position
        if (name := self.parse_name()) not in self._computations:
            self.position = start
            raise InvalidModuleError(f"computation {name!r} is not defined before this use")
        return self._computations[name]

    def _parse_metadata(self) -> OpMetadata:
        text = match[1] if (match := self.accept_pattern(_FLAT_RECORD)) else self.parse_bracketed()
        if text not in self._metadata_cache:
            fields = _parse_record_fields(text)
            frame = self._tables["StackFrames"].get(fields.get("stack_frame_id"), {})
            location = self._tables["FileLocations"].get(frame.get("file_location_id"), {})
            file = self._file_names.get(location.get("file_name_id"), fields.get("source_file", ""))
            line = location.get("line", fields.get("source_line"))
            self._metadata_cache[text] = OpMetadata(
                str(fields.get("op_name", "")), str(file), line if type(line) is int else 0
            )
        return self._metadata_cache[text]


def _create_unknown_key_error(opcode: str, key: str, fields: dict[str, Any]) -> Error:
    if "custom_call_target" in fields:
        return create_custom_call_attribute_error(fields["custom_call_target"], key)
    if key in attribute_table.UNSUPPORTED_KEYS or (
        opcode == "custom-call" and key in attribute_table.UNSUPPORTED_CUSTOM_CALL_KEYS
    ):
        return create_attribute_error(key)
    return InvalidModuleError(f"{opcode} has no attribute {key!r}")


def _complete_attributes(instruction: Instruction, fields: dict[str, Any]) -> None:
    opcode = get_sync_opcode(instruction.opcode)
    if instruction.attrs or not attribute_table.DEFAULTS.get(opcode):
        return
    defaults = attribute_table.DEFAULTS[opcode]
    attrs, subfields = dict(defaults), {}
    for key, field in attribute_table.FIELDS[opcode].items():
        if field.subfield:
            require(key in fields or field.syntax is attribute_syntax.INTS, "{} is missing", key)
            subfields[field.subfield] = fields.get(key, ())
        elif key in fields and fields[key] != defaults[field.attr]:  # an alias key's default does not override
            attrs[field.attr] = fields[key]
        else:
            require(attrs[field.attr] is not REQUIRED, "{} is missing", key)
    if subfields:
        attr, record_type = attribute_table.RECORDS[opcode]
        attrs[attr] = record_type(**subfields)
    require(opcode not in ("constant", "parameter"), "it cannot be asynchronous")
    instruction.attrs = attrs
