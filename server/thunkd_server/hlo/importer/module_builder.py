"""Builds a module for the proto importer and the text parser: enforces limits, verifies and canonicalizes.

An instruction can refer only to instructions and computations defined before it, so there can be no cycle.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo import builder
from thunkd_server.hlo.attributes import Dims, OpSharding, SliceDimension
from thunkd_server.hlo.importer import numerics
from thunkd_server.hlo.importer.unsupported_ops import (
    DYNAMIC_SHAPES_MESSAGE,
    UNSUPPORTED_OPCODES,
    check_custom_call_target,
    check_side_effects_reachable,
)
from thunkd_server.hlo.ir import Computation, Instruction, Module, ShardingAnnotations
from thunkd_server.hlo.limits import ModuleLimits
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference import infer_shape
from thunkd_server.hlo.shape_inference.checks import UNDECLARED, check_dimensions, check_shape, require
from thunkd_server.hlo.shape_inference.control_flow import get_subshape
from thunkd_server.hlo.verifier import (
    check_declared_shape,
    check_instruction,
    check_opcode_constraints,
    check_parameter_numbers,
    verify_donations,
)

# With static shapes these are a constant and an identity, so they need no entry in the opcode table.
DIMENSION_SIZE_OPCODES = ("get-dimension-size", "set-dimension-size")

_MAX_INFERRED_TUPLE_SIZE = 4096  # each `tuple(t, t)` doubles the size of a shape that the text leaves implicit
_ASYNC_START_USE_MESSAGE = "the value of an asynchronous start is supported only as the operand of its update or done"


def get_sync_opcode(opcode: str) -> str:
    """Returns the synchronous opcode (with the same attributes) of an async start; other opcodes are unchanged."""
    return "call" if opcode == "async-start" else opcode.removesuffix("-start")


def create_annotations(
    sharding: OpSharding | None, frontend_attributes: Mapping[str, str]
) -> ShardingAnnotations | None:
    # A sharding rule only guides the propagation of shardings, and JAX puts one on every custom call.
    shardy = sorted(
        (name, value)
        for name, value in frontend_attributes.items()
        if name.startswith("xla.sdy.") and name != "xla.sdy.sharding_rule"
    )
    return ShardingAnnotations(sharding, tuple(shardy)) if sharding or shardy else None


class ModuleBuilder:
    def __init__(self, limits: ModuleLimits, internal: bool) -> None:
        self.limits = limits
        self.internal = internal
        self._allowed_opcodes = {name for name, opcode in OPCODES.items() if internal or not opcode.is_internal}
        self._instruction_count = 0
        self._inlined_sizes: dict[Computation, int] = {}
        self._call_depths: dict[Computation, int] = {}
        self._has_tiled_layouts = False
        self._async_starts: set[Instruction] = set()  # each is a placeholder whose operand is the result

    def create_array_shape(self, dtype: DType, dims: Dims, layout: Dims | None, tiled: bool = False) -> Shape:
        self.limits.check_limit("max_rank", len(dims), "an array's rank")
        self._has_tiled_layouts |= tiled
        shape = Shape(dtype, dims, (), None if layout == tuple(reversed(range(len(dims)))) else layout)
        check_declared_shape(shape)
        # The other dimensions of an empty array count too, since they enter index arithmetic.
        self.limits.check_limit(
            "max_array_bytes", math.prod(filter(None, dims)) * dtype.itemsize, f"the size of {shape}"
        )
        return shape

    def check_depth(self, depth: int, description: str) -> None:
        self.limits.check_limit("max_nesting_depth", depth, f"the nesting depth of {description}")

    def check_instruction_count(self, count: int) -> None:
        self.limits.check_limit("max_instructions", count, "the number of instructions")

    def add_instruction(self, instruction: Instruction) -> Instruction:
        """Verifies `instruction` and returns its canonical form, which may be a different instruction."""
        self._instruction_count += 1
        if self._instruction_count > self.limits.max_instructions:
            self.check_instruction_count(self._instruction_count)
        if instruction.opcode not in self._allowed_opcodes:
            return self._add_noncanonical(instruction)
        if self._async_starts and not self._async_starts.isdisjoint(instruction.operands):
            raise UnsupportedError(_ASYNC_START_USE_MESSAGE)
        if instruction.attrs.get("precision") == numerics.F64_PRECISION:
            instruction.attrs = {**instruction.attrs, "precision": "highest"}
            return numerics.compute_in_f64(self.add_instruction(instruction))
        if instruction.opcode in _CANONICALIZERS:
            _CANONICALIZERS[instruction.opcode](instruction)
        elif instruction.opcode == "bitcast" and self._has_tiled_layouts:
            raise UnsupportedError("a bitcast among tiled layouts is not supported: send the unoptimized module")
        if instruction.shape is UNDECLARED:
            check_opcode_constraints(instruction)
            shape = infer_shape(instruction)
            instruction.shape = self._check_inferred_shape(shape)
        check_instruction(instruction)
        return numerics.apply_order(instruction) if instruction.opcode == "compare" else instruction

    def _check_inferred_shape(self, shape: Shape) -> Shape:
        if not shape.is_tuple:
            return self.create_array_shape(shape.dtype, shape.dims, None)
        pending, size = [(shape, 1)], 0
        while pending:
            subshape, depth = pending.pop()
            if (size := size + 1) > _MAX_INFERRED_TUPLE_SIZE:
                raise UnsupportedError(f"write out the shape of a tuple of over {_MAX_INFERRED_TUPLE_SIZE} elements")
            if subshape.is_tuple:
                self.check_depth(depth, "tuples")
                pending += ((element, depth + 1) for element in subshape.elements)
            else:
                self.create_array_shape(subshape.dtype, subshape.dims, None)
        return shape

    def _add_noncanonical(self, instruction: Instruction) -> Instruction:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode in UNSUPPORTED_OPCODES:
            raise UnsupportedError(UNSUPPORTED_OPCODES[opcode])
        if opcode == "get-dimension-size":
            check_shape("its shape", instruction.shape, Shape(DType.S32))
            return builder.constant(_get_dimension_size(instruction, arity=1), DType.S32)
        if opcode == "set-dimension-size":  # TensorFlow sets some dimensions to the size that they already have
            size, new_size = _get_dimension_size(instruction, arity=2), operands[1]
            if new_size.opcode != "constant" or new_size.attrs["literal"].tolist() != size:
                raise UnsupportedError(DYNAMIC_SHAPES_MESSAGE)
            check_shape("its shape", instruction.shape, operands[0].shape)
            return operands[0]
        # An async start becomes the synchronous operation; its update and done forward the result.
        if opcode.endswith(("-done", "-update")):
            return self._continue_async(instruction)
        if get_sync_opcode(opcode) not in self._allowed_opcodes:
            raise UnsupportedError("unknown opcode")
        instruction.opcode = get_sync_opcode(opcode)
        if opcode == "all-reduce-start":  # its shape is its result's
            return self.add_instruction(instruction)
        if instruction.shape is not UNDECLARED and instruction.shape.is_tuple:
            instruction.shape = get_subshape(instruction.shape, (0 if opcode == "copy-start" else 1,))
        result = self.add_instruction(instruction)
        start = Instruction("copy", result.shape, (result,))
        self._async_starts.add(start)
        return start

    def _continue_async(self, instruction: Instruction) -> Instruction:
        require(instruction.operands, "expected an operand")
        start, *late_operands = instruction.operands
        if late_operands:
            raise UnsupportedError("operands that are bound after an asynchronous start are not supported")
        if start not in self._async_starts and instruction.opcode != "all-reduce-done":
            require(start.shape.is_tuple, "its operand must be an asynchronous start")
            raise UnsupportedError(_ASYNC_START_USE_MESSAGE)
        if instruction.opcode.endswith("-update"):
            return start
        if instruction.shape is not UNDECLARED:
            check_shape("its shape", instruction.shape, start.shape)
        return start.operands[0] if start in self._async_starts else start

    def create_computation(self, name: str, instructions: Sequence[Instruction], root: Instruction) -> Computation:
        if root in self._async_starts:
            raise UnsupportedError(_ASYNC_START_USE_MESSAGE)
        parameters = [instruction for instruction in dict.fromkeys(instructions) if instruction.opcode == "parameter"]
        parameters.sort(key=lambda parameter: parameter.attrs["number"])
        computation = Computation(tuple(parameters), root, name)
        check_parameter_numbers(computation)
        check_side_effects_reachable(computation, instructions)
        # The compiler clones a computation for each call site, so a small module can expand exponentially.
        callees = [callee for instruction in instructions for callee in instruction.called]
        size = len(instructions) + sum(self._inlined_sizes[callee] for callee in callees)
        self.limits.check_limit("max_instructions", size, "the number of instructions with every call inlined")
        self._inlined_sizes[computation] = size
        self._call_depths[computation] = 1 + max((self._call_depths[callee] for callee in callees), default=0)
        self.check_depth(self._call_depths[computation], "calls")
        return computation

    def finish_module(self, module: Module) -> Module:
        verify_donations(module)
        return module


def set_literal(instruction: Instruction, literal: Any) -> None:
    """Make `instruction` the constant `literal`: an array, or nested lists of them for a tuple."""
    if not instruction.shape.is_tuple:
        instruction.attrs = {"literal": literal}
        return
    instruction.opcode, instruction.attrs = "tuple", {}
    instruction.operands = tuple(Instruction("constant", shape) for shape in instruction.shape.elements)
    for operand, element in zip(instruction.operands, literal, strict=True):
        set_literal(operand, element)


def _get_dimension_size(instruction: Instruction, arity: int) -> int:
    require(len(instruction.operands) == arity, "expected {} operands, got {}", arity, len(instruction.operands))
    dims, dimension = instruction.operands[0].shape.dims, instruction.attrs["dimension"]
    check_dimensions("dimensions", [dimension], len(dims))
    require(dims[dimension] < 2**31, "the size {} does not fit in s32", dims[dimension])
    return dims[dimension]


def _broadcast_scalars(instruction: Instruction) -> None:
    """A select's condition and a clamp's bounds may be scalars."""
    check_opcode_constraints(instruction)
    first, middle, last = instruction.operands
    if middle.shape.dims:
        first, last = (
            operand
            if operand.shape.dims
            else builder.create_instruction(
                "broadcast", operand, shape=operand.shape.with_dims(middle.shape.dims), dimensions=()
            )
            for operand in (first, last)
        )
        instruction.operands = (first, middle, last)


def _split_start_indices(instruction: Instruction) -> None:
    """Splits a legacy start-index vector of dynamic-slice or dynamic-update-slice into scalars."""
    array_count = 1 if instruction.opcode == "dynamic-slice" else 2
    operands = instruction.operands
    if len(operands) == array_count + 1 and operands[-1].shape.dims == (operands[0].shape.rank,):
        vector = operands[-1]
        starts = [
            builder.create_instruction("slice", vector, slices=(SliceDimension(dim, dim + 1),))
            for dim in range(vector.shape.size)
        ]
        scalars = [builder.create_instruction("reshape", start, shape=Shape(vector.shape.dtype)) for start in starts]
        instruction.operands = (*operands[:array_count], *scalars)


_CANONICALIZERS = {
    "select": _broadcast_scalars,
    "clamp": _broadcast_scalars,
    "dynamic-slice": _split_start_indices,
    "dynamic-update-slice": _split_start_indices,
    "custom-call": lambda instruction: check_custom_call_target(instruction.attrs["target"]),
}
