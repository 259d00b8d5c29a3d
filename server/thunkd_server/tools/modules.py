"""A module's file, its arguments, and the source locations of its instructions."""

from dataclasses import dataclass
from pathlib import Path

from thunkd.errors import InvalidModuleError, UnsupportedError
from thunkd.stablehlo import to_hlo
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Instruction, Module, OpMetadata
from thunkd_server.hlo.loader import load_module
from thunkd_server.hlo.shape import Shape

_STRUCTURAL_OPCODES = ("parameter", "constant", "tuple", "get-tuple-element")


@dataclass(frozen=True)
class ArgumentInfo:
    """One array of the flattened parameters."""

    position: int
    shape: Shape
    names: tuple[str, ...]  # its names in the source program and in the HLO; empty for a tuple element

    def __str__(self) -> str:
        return f"argument {self.position}" + (f" ({self.names[0]})" if self.names else "")


class ModuleFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.data = to_hlo(path.read_bytes())
        except InvalidModuleError as error:
            raise InvalidModuleError(f"{path}: {error}") from error

    def parse_module(self) -> Module:
        """Returns a new Module on each call, since compilation mutates it."""
        try:
            return load_module(self.data)
        except (InvalidModuleError, UnsupportedError) as error:
            raise type(error)(f"{self.path}: {error}") from error


def get_arguments(module: Module) -> list[ArgumentInfo]:
    arguments: list[ArgumentInfo] = []
    for parameter in module.entry.parameters:
        # JAX puts the argument's name in the metadata, and appends an id to the instruction's name: x.1
        names = (parameter.metadata and parameter.metadata.op_name, parameter.name.rpartition(".")[0], parameter.name)
        argument_names = () if parameter.shape.is_tuple else tuple(dict.fromkeys(name for name in names if name))
        for _, leaf in parameter.shape.iter_leaves():
            if leaf.dtype is not DType.TOKEN:
                arguments.append(ArgumentInfo(len(arguments), leaf, argument_names))
    return arguments


def get_nested_instructions(instruction: Instruction) -> list[Instruction]:
    """Returns the instructions inside a fusion, loop or conditional at any depth, or else `instruction` itself."""
    if instruction.opcode not in ("kernel", "while", "conditional"):
        return [instruction]
    instructions = (child for callee in instruction.called for child in callee.get_instructions())
    return [
        nested
        for child in instructions
        if child.opcode not in _STRUCTURAL_OPCODES
        for nested in get_nested_instructions(child)
    ]


def get_source_lines(instruction: Instruction) -> dict[tuple[str, int], list[str]]:
    """Returns the op names of the user's program that `instruction` computes, by file and line."""
    lines: dict[tuple[str, int], dict[str, None]] = {}
    for nested in get_nested_instructions(instruction):
        source = nested.metadata or OpMetadata()
        if name := source.op_name or nested.name:
            lines.setdefault((source.file, source.line), {})[name] = None
    return {location: list(names) for location, names in sorted(lines.items())}
