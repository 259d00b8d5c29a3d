"""Rebuilds the scores that a dot consumes in one canonical layout, whatever transposes and reshapes produced them.

Scores are [batch, row, column] and softmax statistics are [batch, row]. A score dot (QK^T) multiplies [batch, row, k]
by [batch, column, k]; a consumer dot (PV) multiplies scores by [batch, column, width].
"""

import math
from collections.abc import Mapping, Sequence

from thunkd_server.compiler.fusion.attention.matcher import AttentionMatch
from thunkd_server.compiler.fusion.gemm.gemm_shape import DotOperand, get_accumulator_type, get_dot_operands
from thunkd_server.compiler.fusion.gemm.strided_view import (
    StridedView,
    Subdimensions,
    merge_subdims,
    split_subdims_by_dimension,
)
from thunkd_server.compiler.fusion.strided_layout import StridedDimension
from thunkd_server.compiler.passes.hlo_query import get_splat_value
from thunkd_server.compiler.passes.op_builder import HloOp, clone_op, get_operands
from thunkd_server.hlo.attributes import Dims, DotDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

SCORE_DOT_DIMS = DotDimensionNumbers((2,), (2,), (0,), (0,))
CONSUMER_DOT_DIMS = DotDimensionNumbers((2,), (1,), (0,), (0,))

IndexMap = tuple[Subdimensions, ...]
"""For each canonical dimension, the strided subdimensions of a value that it spans."""


class PatternMismatchError(Exception):
    """The scores cannot be converted to the canonical layout."""


def _get_index_map(value: Instruction, *groups: Dims) -> IndexMap:
    return tuple(StridedView.from_array(value).get_subdims(axes) for axes in groups)


def _remap_subdims(
    subdims: Subdimensions, value: Instruction, source: Instruction, axes: Mapping[int, int]
) -> Subdimensions | None:
    """Translates `subdims` from `value` to `source`. `axes` maps dimensions of `value` to dimensions of `source`."""
    splits, sizes = split_subdims_by_dimension(subdims, value.shape.dims), source.shape.dims
    if splits is None or any(axis not in axes for axis, _ in splits):
        return None
    return merge_subdims(
        StridedDimension(split.count, split.stride * math.prod(sizes[axes[axis] + 1 :])) for axis, split in splits
    )


def _remap_index_map(
    index_map: IndexMap, value: Instruction, source: Instruction, axes: Mapping[int, int]
) -> IndexMap | None:
    remapped = [_remap_subdims(subdims, value, source, axes) for subdims in index_map]
    return None if None in remapped else tuple(subdims for subdims in remapped if subdims is not None)


def _get_sizes(index_map: IndexMap) -> Dims:
    return tuple(math.prod(subdim.count for subdim in subdims) for subdims in index_map)


class AttentionCanonicalizer:
    """Builds the fused computation of one attention kernel."""

    def __init__(self, match: AttentionMatch, assigned_reduces: set[Instruction]) -> None:
        """`assigned_reduces` is shared between kernels: each reduction belongs to the first kernel that adds it."""
        self.match, self._assigned_reduces = match, assigned_reduces
        self.external_values: dict[Instruction, None] = {}
        self.score_dots: dict[tuple[Instruction, IndexMap], Instruction] = {}
        self.consumers: list[Instruction] = []
        self.statistics: dict[Instruction, HloOp] = {}
        """The softmax statistics that this kernel computes, each restored to its original layout."""
        self._canonical_cache: dict[tuple[Instruction, IndexMap], HloOp] = {}
        self._input_cache: dict[tuple[Instruction, IndexMap], HloOp] = {}
        self._reciprocals: set[Instruction] = set()
        self._column_count = 0

    def add_consumer(self, dot: Instruction, operand_index: int) -> HloOp:
        """Adds `dot`, whose operand `operand_index` is the scores. Returns its result as [batch, row, width]."""
        operands = get_dot_operands(dot)
        scores, other = operands[operand_index], operands[1 - operand_index]
        self._column_count = scores.get_size(scores.contracting)
        weights = self._canonicalize_value(
            scores.value, _get_index_map(scores.value, scores.batch, scores.free, scores.contracting)
        )
        values = self._canonicalize_input(
            other.value, _get_index_map(other.value, other.batch, other.contracting, other.free)
        )
        weights, scale = self._factor_out_reciprocal(weights)
        result = clone_op(dot, [weights, values], (*weights.dims[:2], values.dims[2]), dims=CONSUMER_DOT_DIMS)
        self.consumers.append(result.instruction)
        if scale is None:
            return result
        result.instruction.shape = result.shape.with_dtype(get_accumulator_type(dot))
        return (result * scale.astype(result.dtype).broadcast(result.dims, (0, 1))).astype(dot.shape.dtype)

    def try_add_reduction(self, reduce: Instruction) -> None:
        """Adds `reduce`, which the consumer does not depend on, if this kernel already computes its input by row."""
        source = reduce_input = reduce.operands[0]
        while source.opcode == "convert":
            source = source.operands[0]
        kept_dims = remove_dims(tuple(range(reduce_input.shape.rank)), reduce.attrs["dimensions"])
        for index_map in [index_map for value, index_map in self._canonical_cache if value is source]:
            if rows := _remap_index_map(
                index_map[:2], reduce_input, reduce, {axis: index for index, axis in enumerate(kept_dims)}
            ):
                self._canonicalize_value(reduce, rows)

    def _factor_out_reciprocal(self, weights: HloOp) -> tuple[HloOp, HloOp | None]:
        """Factors the softmax normalization out of `weights`, so that it can be applied after the dot."""
        node, operands = weights.instruction, get_operands(weights.instruction)
        match node.opcode:
            case "convert" if operands[0].dtype.is_float and weights.dtype.bits >= 16:
                linear_operands: Sequence[int] = (0,)
            case "multiply":
                for unnormalized, broadcast in (operands, operands[::-1]):
                    if (
                        broadcast.instruction.opcode == "broadcast"
                        and broadcast.instruction.operands[0] in self._reciprocals
                    ):
                        return unnormalized, HloOp(broadcast.instruction.operands[0])
                linear_operands = (0,) if get_splat_value(node.operands[1]) is not None else ()
            case "divide" if get_splat_value(node.operands[1]) is not None:
                linear_operands = (0,)
            case _:
                linear_operands = ()
        for index in linear_operands:
            operands[index], scale = self._factor_out_reciprocal(operands[index])
            if scale is not None:
                return clone_op(node, operands, weights.dims), scale
        return weights, None

    def _canonicalize_value(self, value: Instruction, index_map: IndexMap) -> HloOp:
        value = self.match.normalised.get(value, value)
        if (value, index_map) not in self._canonical_cache:
            self._canonical_cache[value, index_map] = self._build_value(value, index_map)
        return self._canonical_cache[value, index_map]

    def _build_value(self, value: Instruction, index_map: IndexMap) -> HloOp:
        is_statistic = len(index_map) == 2
        is_matched = value in (self.match.statistics if is_statistic else self.match.scores)
        if value.opcode == "reshape":
            return self._canonicalize_value(value.operands[0], index_map)
        if value.opcode == "transpose":
            remapped = _remap_index_map(index_map, value, value.operands[0], dict(enumerate(value.attrs["dimensions"])))
            if remapped is not None:
                return self._canonicalize_value(value.operands[0], remapped)
        elif value.opcode == "broadcast":
            axes = {axis: source for source, axis in enumerate(value.attrs["dimensions"])}
            rows = _remap_index_map(index_map[:2], value, value.operands[0], axes)
            if get_splat_value(value) is not None:
                return self._canonicalize_input(value.operands[0], ()).broadcast(_get_sizes(index_map))
            if not is_statistic and rows is not None and math.prod(_get_sizes(rows)) == value.operands[0].shape.size:
                return self._canonicalize_value(value.operands[0], rows).broadcast(_get_sizes(index_map), (0, 1))
        elif is_matched and value.opcode == "dot":
            return self._build_score_dot(value, index_map)
        elif is_matched:
            result = (
                self._build_reduce(value, index_map)
                if value.opcode == "reduce"
                else self._build_elementwise(value, index_map)
            )
            if result is not None:
                if is_statistic:
                    self.statistics.setdefault(value, _restore_layout(result, index_map, value.shape.dims))
                return result
        if value in self.match.scores:
            raise PatternMismatchError
        return self._canonicalize_input(value, index_map)

    def _build_elementwise(self, value: Instruction, index_map: IndexMap) -> HloOp:
        result = clone_op(
            value, [self._canonicalize_value(operand, index_map) for operand in value.operands], _get_sizes(index_map)
        )
        if value in self.match.reciprocals.values() and _find_softmax_sum(value) in self.statistics:
            self._reciprocals.add(result.instruction)
        return result

    def _build_reduce(self, reduce: Instruction, index_map: IndexMap) -> HloOp | None:
        (reduce_input, initial), reduced = reduce.operands, tuple(sorted(reduce.attrs["dimensions"]))
        rows = _remap_index_map(
            index_map,
            reduce,
            reduce_input,
            dict(enumerate(remove_dims(tuple(range(reduce_input.shape.rank)), reduced))),
        )
        if (
            reduce in self._assigned_reduces
            or rows is None
            or reduce_input.shape.size != reduce.shape.size * self._column_count
        ):
            return None
        self._assigned_reduces.add(reduce)
        operands = [
            self._canonicalize_value(reduce_input, (*rows, *_get_index_map(reduce_input, reduced))),
            self._canonicalize_input(initial, ()),
        ]
        return clone_op(reduce, operands, _get_sizes(index_map), dimensions=(2,))

    def _build_score_dot(self, dot: Instruction, index_map: IndexMap) -> HloOp:
        lhs, rhs = get_dot_operands(dot)

        def get_operand_map(operand: DotOperand, subdims: Subdimensions) -> IndexMap | None:
            start = len(lhs.batch) + (len(lhs.free) if operand is rhs else 0)
            axes = dict(enumerate(operand.batch)) | dict(enumerate(operand.free, start))
            remapped = _remap_index_map((index_map[0], subdims), dot, operand.value, axes)
            contracting = _get_index_map(operand.value, operand.contracting)
            is_complete = (
                remapped is not None and math.prod(_get_sizes(remapped + contracting)) == operand.value.shape.size
            )
            return (*remapped, *contracting) if remapped is not None and is_complete else None

        for row_operand, column_operand in ((lhs, rhs), (rhs, lhs)):
            if (rows := get_operand_map(row_operand, index_map[1])) and (
                columns := get_operand_map(column_operand, index_map[2])
            ):
                operands = [
                    self._canonicalize_input(row_operand.value, rows),
                    self._canonicalize_input(column_operand.value, columns),
                ]
                return HloOp(
                    self.score_dots.setdefault(
                        (dot, index_map),
                        clone_op(dot, operands, _get_sizes(index_map), dims=SCORE_DOT_DIMS).instruction,
                    )
                )
        raise PatternMismatchError

    def _canonicalize_input(self, value: Instruction, index_map: IndexMap) -> HloOp:
        """Reshapes and transposes `value`, which is outside the match, into the canonical layout."""
        if (value, index_map) not in self._input_cache:
            self.external_values[value] = None
            subdims, physical_order = _get_subdim_orders(index_map)
            split = HloOp(value).reshape(subdim.count for subdim in physical_order)
            self._input_cache[value, index_map] = split.transpose(map(physical_order.index, subdims)).reshape(
                _get_sizes(index_map)
            )
        return self._input_cache[value, index_map]


def _find_softmax_sum(reciprocal: Instruction) -> Instruction:
    value = reciprocal.operands[1]
    while value.opcode != "reduce":
        value = value.operands[0]
    return value


def _get_subdim_orders(index_map: IndexMap) -> tuple[list[StridedDimension], list[StridedDimension]]:
    """Returns the subdimensions of `index_map` in canonical order and in physical order."""
    subdims = [subdim for coordinate in index_map for subdim in coordinate]
    return subdims, sorted(subdims, key=lambda subdim: -subdim.stride)


def _restore_layout(canonical: HloOp, index_map: IndexMap, dims: Dims) -> HloOp:
    subdims, physical_order = _get_subdim_orders(index_map)
    return (
        canonical.reshape(subdim.count for subdim in subdims)
        .transpose(map(subdims.index, physical_order))
        .reshape(dims)
    )
