"""Splits PTX text into variables, functions and statements. A function's body is parsed on first use."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from tests.sim.errors import ApiError, Result
from tests.sim.memory import round_up
from tests.sim.ptx.types import DTYPES, parse_literal

_IGNORED_TEXT = re.compile(r"//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.pragma\s[^;]*;", re.DOTALL)
_HEADER = re.compile(r"\s*\.version\s+(\d+)\.(\d+)\s+\.target\s+sm_(\d+)([af]?)[^\n]*\s+\.address_size\s+64")
_LINKAGE = r"\s*(?:\.(?:visible|weak|extern|common)\s+)*"
_FUNCTION = re.compile(_LINKAGE + r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_MODULE_VARIABLE = re.compile(_LINKAGE + r"(\.(?:global|const|shared)\s[^;]*);")
_SECTION = re.compile(r"\s*\.section\s[^{]*\{[^}]*\}")
_VARIABLE = re.compile(
    r"\s*\.(?P<space>\w+)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s*(?:\.(?:global|shared|const|local)\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?P<dims>(?:\[\d*\])*)\s*(?:=(?P<values>.*))?",
    re.DOTALL,
)
_BRACE = re.compile(r"[{}]")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")
_DIRECTIVE = re.compile(r"\.(\w+)\s+(\d[\d,\s]*)")


def make_invalid_ptx_error(reason):
    return ApiError(Result.INVALID_PTX, reason)


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    size: int  # 0 for dynamic shared memory.
    align: int
    initial: bytes


def parse_variable(text):
    match = _VARIABLE.fullmatch(text)
    if match is None or match["type"] not in DTYPES:
        raise make_invalid_ptx_error(f"unknown declaration: {text.strip()[:80]}")
    dtype = DTYPES[match["type"]]
    count = math.prod(int(dim or 0) for dim in re.findall(r"\[(\d*)\]", match["dims"]))
    values = [parse_literal(value, dtype) for value in re.findall(r"[^{},\s]+", match["values"] or "")]
    initial = np.concatenate(values).tobytes() if values else b""
    size = max(count * dtype.itemsize, len(initial))
    return Variable(match["name"], match["space"], size, int(match["align"] or dtype.itemsize), initial)


@dataclass(eq=False)
class Scope:
    """What one pair of braces declares."""

    parent: "Scope | None"
    registers: dict = field(default_factory=dict)  # Name, or the prefix of a numbered family, to type.
    variables: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)  # Name to statement index.
    target_lists: dict = field(default_factory=dict)

    def declare_registers(self, text):
        type_name, names = text.split(None, 1)
        for name in names.split(","):
            self.registers[name.partition("<")[0].strip()] = DTYPES[type_name[1:]]


@dataclass(slots=True)
class Statement:
    guard: str | None
    opcode: str
    operands: list
    scope: Scope

    def __str__(self):
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{self.opcode} {', '.join(self.operands)}"


class Function:
    def __init__(self, name, is_entry, results, parameters, directives, body):
        self.name = name
        self.is_entry = is_entry
        self.results = [parse_variable(text) for text in (results or "").split(",") if text.strip()]
        self.parameters = [parse_variable(text) for text in (parameters or "").split(",") if text.strip()]
        self.directives = {key: tuple(map(int, numbers.split(","))) for key, numbers in _DIRECTIVE.findall(directives)}
        self.body = body

    @cached_property
    def parameter_offsets(self):
        """The byte offset of each parameter in the kernel's argument buffer, followed by the total size."""
        offsets, end = [], 0
        for parameter in self.parameters:
            offsets.append(round_up(end, parameter.align))
            end = offsets[-1] + parameter.size
        return [*offsets, end]

    @cached_property
    def statements(self):
        statements = []
        scope = Scope(None)
        last_label = None
        for brace, label, guard, opcode, rest in _STATEMENT.findall(self.body):
            if brace:
                scope = Scope(scope) if brace == "{" else scope.parent
            elif label:
                scope.labels[label] = len(statements)
                last_label = label
            elif opcode[0] != ".":
                statements.append(Statement(guard or None, opcode, _OPERAND.findall(rest), scope))
            elif opcode.startswith(".reg"):
                scope.declare_registers(f"{opcode[4:]} {rest}")
            elif opcode == ".branchtargets":
                scope.target_lists[last_label] = _OPERAND.findall(rest)
            else:
                variable = parse_variable(f"{opcode} {rest}")
                scope.variables[variable.name] = variable
        return statements


@dataclass(eq=False)
class Module:
    version: tuple
    target: int
    target_suffix: str
    variables: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)
    programs: dict = field(default_factory=dict)  # Decoded kernels.


def _find_closing_brace(text, start):
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise make_invalid_ptx_error("a function has no closing brace")


@lru_cache(maxsize=64)
def parse_module(text):
    text = _IGNORED_TEXT.sub("", text).rstrip()
    header = _HEADER.match(text)
    if header is None:
        raise make_invalid_ptx_error("PTX must start with .version, .target and .address_size 64")
    module = Module((int(header[1]), int(header[2])), int(header[3]), header[4])
    offset = header.end()
    while offset < len(text):
        if match := _FUNCTION.match(text, offset):
            kind, results, name, parameters, directives, opening = match.groups()
            offset = match.end()
            if opening == "{":
                end = _find_closing_brace(text, offset)
                body = text[offset:end]
                module.functions[name] = Function(name, kind == "entry", results, parameters, directives, body)
                offset = end + 1
        elif match := _MODULE_VARIABLE.match(text, offset):
            variable = parse_variable(match[1])
            module.variables[variable.name] = variable
            offset = match.end()
        elif match := _SECTION.match(text, offset):
            offset = match.end()
        else:
            raise make_invalid_ptx_error(f"cannot parse: {text[offset : offset + 80].strip()}")
    return module
