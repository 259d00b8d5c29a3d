"""Lowers a multi-device module to its per-device SPMD program.

The body of a shard_map is already per-device code. Outside it, an array is either replicated, and may have any user, or
sharded, and may only be a module result or an operand of a shard_map with the same sharding.
"""

import numpy as np

from thunkd.arrays import ArrayType
from thunkd.errors import InvalidArgumentError, InvalidModuleError, UnsupportedError
from thunkd.sharding import REPLICATED, ProgramSharding, Sharding
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes import tuple_flattener
from thunkd_server.compiler.passes.expanders.collective_expander import COLLECTIVE_OPCODES
from thunkd_server.compiler.passes.hlo_query import create_unsupported_error
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, make_tuple
from thunkd_server.compiler.passes.rewriter import Rewriter, RuleSet, apply_rules, substitute_operands
from thunkd_server.compiler.passes.spmd.collective_lowering import lower_collective, select_by_device_id
from thunkd_server.compiler.passes.spmd.device_assignment import DeviceAssignment
from thunkd_server.compiler.passes.spmd.sharding_parser import ShardingParser
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation, Instruction, Module, build_user_map
from thunkd_server.hlo.shape import Shape

_FULL_TO_SHARD, _SHARD_TO_FULL = "SPMDFullToShardShape", "SPMDShardToFullShape"
_SHARDY_BOUNDARIES = {
    "xla.sdy.GlobalToLocalShape": (_FULL_TO_SHARD, "in_shardings"),
    "xla.sdy.LocalToGlobalShape": (_SHARD_TO_FULL, "out_shardings"),
}
_BOUNDARY_TARGETS = {_FULL_TO_SHARD, _SHARD_TO_FULL, *_SHARDY_BOUNDARIES}
_CONSTRAINT_TARGETS = ("Sharding", "xla.sdy.FuncResultSharding")


def lower_manual_sharding(module: Module) -> bool:
    """Sets the program sharding of `module`, unless it is single-device. Calls must be inlined, and tuples flat."""
    instructions = [
        instruction for computation in module.get_computations() for instruction in computation.get_instructions()
    ]
    collectives = [instruction for instruction in instructions if instruction.opcode in COLLECTIVE_OPCODES]
    parser = ShardingParser(module)
    boundaries = {
        call: _get_boundary_shardings(call, parser)
        for call in instructions
        if _get_call_target(call) in _BOUNDARY_TARGETS
    }
    if len(parser.device_counts) > 1:
        raise UnsupportedError(f"the module has meshes of different sizes: {sorted(parser.device_counts)}")
    mesh_size = max(parser.device_counts, default=1)
    if mesh_size == 1:
        for instruction in filter(parser.is_sharded, instructions):
            raise _create_partitioning_error(instruction, "it is sharded")
        if not collectives:
            return False
    device_assignment = DeviceAssignment.from_module(module, collectives, mesh_size)
    if device_assignment.device_count == 1:
        return False
    if not boundaries:
        module.program_sharding = _stack_replicas(module.entry, device_assignment.device_count)
    elif device_assignment.replica_count > 1 or mesh_size not in (1, device_assignment.device_count):
        raise UnsupportedError("a module with a shard_map must have one replica, and a partition for each device")
    else:
        module.program_sharding = _ShardMapLowering(parser, boundaries).lower_module(
            module, device_assignment.device_count
        )
    rules = RuleSet(
        {opcode: [lambda collective: lower_collective(collective, device_assignment)] for opcode in COLLECTIVE_OPCODES}
    )
    for computation in module.get_computations():
        apply_rules(computation, rules)
    return True


def _get_call_target(instruction: Instruction) -> str | None:
    return instruction.attrs["target"] if instruction.opcode == "custom-call" else None


def _create_partitioning_error(instruction: Instruction, reason: str) -> UnsupportedError:
    advice = "do this inside jax.shard_map or jax.pmap"
    return create_unsupported_error(
        instruction, f"{reason}, which needs automatic partitioning; that is not supported, so {advice}"
    )


def _get_boundary_shardings(call: Instruction, parser: ShardingParser) -> list[Sharding]:
    target = call.attrs["target"]
    if target in _SHARDY_BOUNDARIES:
        return parser.parse_shard_map_shardings(call, _SHARDY_BOUNDARIES[target][1])
    return [
        parser.parse_op_sharding(global_value)
        for global_value in (call.operands if target == _FULL_TO_SHARD else [call])
    ]


def _stack_replicas(entry: Computation, device_count: int) -> ProgramSharding:
    """Adds a leading replica dimension, of global size `device_count`, to each parameter and result of `entry`."""
    shards = [parameter(index, old.shape.with_dims((1, *old.shape.dims))) for index, old in enumerate(entry.parameters)]
    values = {
        old: HloOp(new).reshape(old.shape.dims).instruction for old, new in zip(entry.parameters, shards, strict=True)
    }
    substitute_operands(entry.get_instructions(), values)
    entry.parameters = tuple(shards)
    entry.root = make_tuple(
        HloOp(result).reshape((1, *result.shape.dims)).instruction for result in entry.root.operands
    )
    stacked = Sharding.split(device_count)
    return ProgramSharding(device_count, (stacked,) * len(shards), (stacked,) * len(entry.root.operands))


def _get_shard_shape(global_shape: Shape, sharding: Sharding, call: Instruction) -> Shape:
    try:
        return global_shape.with_dims(sharding.get_shard_type(ArrayType(global_shape.dtype, global_shape.dims)).shape)
    except InvalidArgumentError as error:
        raise InvalidModuleError(f"{call.format_description()}: {error}") from error


class _ShardMapLowering:
    """Removes the custom calls at shard_map boundaries."""

    def __init__(self, parser: ShardingParser, boundaries: dict[Instruction, list[Sharding]]) -> None:
        self._parser = parser
        self._boundaries = boundaries
        self._required_shardings: dict[Instruction, Sharding] = {}  # keyed by full-to-shard call
        self._sharded_values: dict[Instruction, tuple[Sharding, Instruction]] = {}  # sharding and local shard

    def lower_module(self, module: Module, device_count: int) -> ProgramSharding:
        entry = module.entry
        for computation in module.get_computations():
            Rewriter(tuple_flattener.RULES + RuleSet({"custom-call": [self._split_boundary_call]})).run(computation)
        arguments = self._shard_parameters(entry)
        results = [self._get_shard(result) for result in entry.root.operands]
        entry.parameters = tuple(shard for _, shard in arguments)
        entry.root = make_tuple(shard for _, shard in results)
        for computation in module.get_computations():
            for instruction in computation.get_instructions():
                if instruction not in self._required_shardings and any(
                    operand in self._sharded_values for operand in instruction.operands
                ):
                    raise _create_partitioning_error(instruction, "it reads a sharded array outside any shard_map")
            apply_rules(computation, RuleSet({"custom-call": [self._lower_full_to_shard]}))
        return ProgramSharding(
            device_count, tuple(sharding for sharding, _ in arguments), tuple(sharding for sharding, _ in results)
        )

    def _get_shard(self, array: Instruction) -> tuple[Sharding, Instruction]:
        if array not in self._sharded_values:
            return REPLICATED, array
        sharding, shard = self._sharded_values[array]
        return sharding, shard.operands[0] if _get_call_target(shard) == _SHARD_TO_FULL else shard

    def _split_boundary_call(self, call: Instruction) -> Instruction | None:
        shapes = [shape for _, shape in call.shape.iter_leaves()]
        if call in self._boundaries:
            shardings = self._boundaries[call]
            if not len(shardings) == len(shapes) == len(call.operands):
                raise InvalidModuleError(
                    f"{call.format_description()}: expected a sharding and a result for each operand"
                )
            arrays = [
                self._create_boundary(call, *boundary_arguments)
                for boundary_arguments in zip(call.operands, shapes, shardings, strict=True)
            ]
        elif _get_call_target(call) in _CONSTRAINT_TARGETS and shapes == [operand.shape for operand in call.operands]:
            arrays = list(call.operands)
        else:
            return None
        return make_tuple(arrays) if call.shape.is_tuple else arrays[0]

    def _create_boundary(
        self, call: Instruction, operand: Instruction, shape: Shape, sharding: Sharding
    ) -> Instruction:
        target = _SHARDY_BOUNDARIES.get(call.attrs["target"], [call.attrs["target"]])[0]
        global_shape, shard_shape = (operand.shape, shape) if target == _FULL_TO_SHARD else (shape, operand.shape)
        if _get_shard_shape(global_shape, sharding, call) != shard_shape:
            raise InvalidModuleError(
                f"{call.format_description()}: {shard_shape} is not a part of {global_shape} {sharding}"
            )
        if target == _SHARD_TO_FULL and sharding == REPLICATED:
            return operand
        boundary = create_instruction("custom-call", operand, shape=shape, target=target)
        boundary.name, boundary.metadata = call.name, call.metadata
        if target == _FULL_TO_SHARD:
            self._required_shardings[boundary] = sharding
        else:
            self._sharded_values[boundary] = sharding, boundary
        return boundary

    def _shard_parameters(self, entry: Computation) -> list[tuple[Sharding, Instruction]]:
        """Shards a parameter if all its users are shard_map boundaries that require the same sharding."""
        users = build_user_map(entry.get_instructions())
        for global_value in entry.parameters:
            parameter_users = [user for user in users[global_value] if user is not entry.root]
            external_users = [
                parameter_user for parameter_user in parameter_users if parameter_user not in self._required_shardings
            ]
            if external_users and self._parser.is_sharded(global_value):
                raise _create_partitioning_error(external_users[0], "it reads a sharded argument outside any shard_map")
            required = {self._required_shardings.get(parameter_user, REPLICATED) for parameter_user in parameter_users}
            if len(required) == 1 and required != {REPLICATED}:
                shard = global_value.with_operands(())
                shard.shape, shard.annotations = parameter_users[0].shape, None
                self._sharded_values[global_value] = required.pop(), shard
        return [self._get_shard(global_value) for global_value in entry.parameters]

    def _lower_full_to_shard(self, boundary: Instruction) -> Instruction | None:
        if boundary not in self._required_shardings:
            return None
        required, (actual, shard) = self._required_shardings[boundary], self._get_shard(boundary.operands[0])
        if actual == required:
            return shard
        if actual != REPLICATED:
            raise _create_partitioning_error(
                boundary, f"an array that is {actual} must be {required} for this shard_map"
            )
        dims = boundary.shape.dims
        tile_indices = np.unravel_index(required.parts, (*required.tiles, *[1] * len(dims))[: len(dims)])
        starts = [
            select_by_device_id(tile_index * size, DType.S64)
            for tile_index, size in zip(tile_indices, dims, strict=True)
        ]
        return build_op("dynamic-slice", HloOp(shard), *starts, sizes=dims).instruction
