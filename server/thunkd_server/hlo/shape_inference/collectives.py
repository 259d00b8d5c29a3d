"""Shape rules of collectives."""

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import (
    ShapeRule,
    check_combiner,
    check_dimensions,
    check_shape,
    get_declared_shape,
    get_operand_shapes,
    make_maybe_tuple,
    replace_dim,
    require,
)


def _check_operands(instruction: Instruction) -> list[Shape]:
    groups = instruction.attrs["replica_groups"]
    ids = sorted(replica_id for group in groups for replica_id in group)
    require(all(groups), "a replica group is empty")
    if instruction.opcode == "collective-broadcast":  # a replica outside every group gets zeros
        require(len(set(ids)) == len(ids) and min(ids, default=0) >= 0, "replica ids must be distinct, >= 0")
    else:
        require(ids == list(range(len(ids))), "replica groups must name each of 0 to {} once", len(ids) - 1)
    shapes = get_operand_shapes(instruction, min_count=1)
    for combiner in instruction.called:
        for shape in shapes:
            check_combiner(combiner, [shape])
    return shapes


def _check_group_size(instruction: Instruction, size: int) -> None:
    """With a channel but no global ids a group also spans the partitions, so it may be a multiple of its replicas."""
    spans_partitions = instruction.attrs["has_channel"] and not instruction.attrs.get("use_global_device_ids", True)
    for group in instruction.attrs["replica_groups"]:
        matches = size % len(group) == 0 if spans_partitions else size == len(group)
        require(matches, "the shapes imply groups of {}, but a replica group has {}", size, len(group))


def _infer_same_shape(instruction: Instruction) -> Shape:
    return make_maybe_tuple(_check_operands(instruction))


def _infer_all_gather_or_reduce_scatter(instruction: Instruction) -> Shape:
    """The size of `dimension` is multiplied (all-gather) or divided (reduce-scatter) by the group size."""
    operands, dimension, result = (
        _check_operands(instruction),
        instruction.attrs["dimension"],
        get_declared_shape(instruction),
    )
    results = result.elements if len(operands) > 1 else (result,)
    require(len(results) == len(operands), "expected a result for each of the {} operands", len(operands))
    group_sizes = set()
    for operand, output in zip(operands, results, strict=True):
        check_dimensions("dimensions", [dimension], min(operand.rank, output.rank))
        check_shape("a result", output, operand.with_dims(replace_dim(operand.dims, dimension, output.dims[dimension])))
        shard, full = (operand, output) if instruction.opcode == "all-gather" else (output, operand)
        if shard.dims[dimension] or full.dims[dimension]:
            divides = 0 < shard.dims[dimension] <= full.dims[dimension]
            divides = divides and full.dims[dimension] % shard.dims[dimension] == 0
            require(divides, "{} is not divisible into shards of {}", full, shard)
            group_sizes.add(full.dims[dimension] // shard.dims[dimension])
    require(len(group_sizes) <= 1, "the operands imply different group sizes")
    for size in group_sizes:
        _check_group_size(instruction, size)
    return result


def _infer_all_to_all(instruction: Instruction) -> Shape:
    operands, dimension = _check_operands(instruction), instruction.attrs["dimension"]
    if dimension is None:
        _check_group_size(instruction, len(operands))
        for operand in operands:
            check_shape("each operand", operand, operands[0])
        return Shape.make_tuple(operands)
    require(len(operands) == 1, "an all-to-all along a dimension takes one operand")
    check_dimensions("dimensions", [dimension], operands[0].rank)
    for group in instruction.attrs["replica_groups"]:
        require(operands[0].dims[dimension] % len(group) == 0, "{} does not split into {}", operands[0], len(group))
    return operands[0]


def _infer_collective_permute(instruction: Instruction) -> Shape:
    pairs = instruction.attrs["source_target_pairs"]
    require(all(len(pair) == 2 and min(pair) >= 0 for pair in pairs), "expected pairs of a source and a target")
    require(len({target for _, target in pairs}) == len(pairs), "a target appears in two pairs")
    return make_maybe_tuple(get_operand_shapes(instruction, min_count=1))


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(("replica-id", "partition-id"), lambda instruction: Shape(DType.U32)),
    "all-reduce": _infer_same_shape,
    "collective-broadcast": _infer_same_shape,
    "all-gather": _infer_all_gather_or_reduce_scatter,
    "reduce-scatter": _infer_all_gather_or_reduce_scatter,
    "all-to-all": _infer_all_to_all,
    "collective-permute": _infer_collective_permute,
}
