"""Modules, computations and instructions.

A computation consists of the instructions reachable from its root, so there is no instruction list or user list to
maintain. Instructions compare by identity. `attrs` is never mutated, so copies of an instruction may share it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from thunkd.sharding import ProgramSharding
from thunkd_server.hlo.attributes import OpSharding
from thunkd_server.hlo.shape import Shape, ShapeIndex


@dataclass(frozen=True, slots=True)
class OpMetadata:
    """The name and source location of the operation in the user's program that produced an instruction."""

    op_name: str = ""
    file: str = ""
    line: int = 0


@dataclass(frozen=True, slots=True)
class ShardingAnnotations:
    """The frontend's sharding annotations on an instruction or module. Ignored on a single device."""

    sharding: OpSharding | None = None
    shardy: tuple[tuple[str, str], ...] = ()  # the frontend attributes named xla.sdy.*, sorted


@dataclass(eq=False, slots=True, repr=False)
class Instruction:
    opcode: str
    shape: Shape
    operands: tuple["Instruction", ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    called: tuple["Computation", ...] = ()
    name: str = ""  # from the input module; empty if a pass created the instruction
    metadata: OpMetadata | None = None
    annotations: ShardingAnnotations | None = None

    def with_operands(self, operands: Iterable["Instruction"]) -> "Instruction":
        return Instruction(
            self.opcode,
            self.shape,
            tuple(operands),
            self.attrs,
            self.called,
            self.name,
            self.metadata,
            self.annotations,
        )

    def format_description(self) -> str:
        """Returns the name, opcode and source location (if known), for error messages."""
        location = f" from {self.metadata.file}:{self.metadata.line}" if self.metadata and self.metadata.file else ""
        return f"instruction {self.name or '_'!r} ({self.opcode}){location}"

    def __repr__(self) -> str:
        return f"<{self.name or '_'} = {self.shape} {self.opcode}>"


@dataclass(eq=False, slots=True, repr=False)
class Computation:
    parameters: tuple[Instruction, ...]
    root: Instruction
    name: str = ""

    def get_instructions(self) -> list[Instruction]:
        """Returns the parameters, then the instructions reachable from `root` in post order."""
        return get_post_order((*self.parameters, self.root))

    def get_outputs(self) -> tuple[Instruction, ...]:
        """The operands of a root tuple, or else the root."""
        return self.root.operands if self.root.opcode == "tuple" else (self.root,)


@dataclass(frozen=True, slots=True)
class InputOutputAlias:
    """A donated parameter buffer, and the output that aliases it (`output_index` is None for a buffer donor)."""

    parameter: int
    parameter_index: ShapeIndex = ()
    output_index: ShapeIndex | None = None


@dataclass(eq=False, slots=True)
class Module:
    entry: Computation
    name: str = ""
    donations: tuple[InputOutputAlias, ...] = ()
    replica_count: int = 1  # from the text header, or from the proto's device assignment
    num_partitions: int = 1
    annotations: ShardingAnnotations | None = None
    program_sharding: ProgramSharding | None = None  # set when a pass lowers it to a per-device SPMD program

    def get_computations(self) -> list[Computation]:
        """Returns the computations reachable from `entry`, callees before their callers."""
        visited: dict[Computation, None] = {}

        def visit_computation(computation: Computation) -> None:
            for instruction in computation.get_instructions():
                for callee in instruction.called:
                    if callee not in visited:
                        visit_computation(callee)
            visited[computation] = None

        visit_computation(self.entry)
        return list(visited)


def get_post_order(roots: Iterable[Instruction]) -> list[Instruction]:
    """Returns the instructions reachable from `roots`, operands first.

    Iterative, since dependency chains exceed Python's recursion limit.
    """
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(root.operands))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in seen:
                    seen.add(operand)
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def build_user_map(instructions: list[Instruction]) -> dict[Instruction, list[Instruction]]:
    """Maps each of `instructions`, a post order, to its distinct users."""
    users: dict[Instruction, list[Instruction]] = {instruction: [] for instruction in instructions}
    for instruction in instructions:
        for operand in dict.fromkeys(instruction.operands):
            users[operand].append(instruction)
    return users
