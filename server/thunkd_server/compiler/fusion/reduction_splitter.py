"""Canonicalizes each large reduce to a row or column reduction, split into a tree of stages if one would underutilize
the device.

A row reduction maps [rows, length] to [rows]; a column reduction maps [outer, length, columns] to [outer, columns].
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.fusion_kind import FusionKind
from thunkd_server.compiler.passes.op_builder import HloOp, pack_results
from thunkd_server.compiler.passes.rewriter import RuleSet, apply_rules
from thunkd_server.executable.target import Target
from thunkd_server.hlo.attributes import PaddingDimension
from thunkd_server.hlo.builder import constant, create_instruction
from thunkd_server.hlo.ir import Computation, Instruction

MAX_UNROLLED_REDUCTION_SIZE = 8
"""A reduce of up to this many elements is unrolled into its consumers."""


def split_reduce_operands(reduce: Instruction) -> tuple[Sequence[Instruction], Sequence[Instruction]]:
    """The arrays of a reduce or reduce-window, and their initial values."""
    count = len(reduce.operands) // 2
    return reduce.operands[:count], reduce.operands[count:]


def get_reduced_length(reduce: Instruction) -> int:
    return math.prod(reduce.operands[0].shape.dims[axis] for axis in reduce.attrs["dimensions"])


def get_reduction_kind(instruction: Instruction) -> FusionKind | None:
    if (
        instruction.opcode != "reduce"
        or instruction.attrs["dimensions"] != (1,)
        or get_reduced_length(instruction) <= MAX_UNROLLED_REDUCTION_SIZE
    ):
        return None
    rank = instruction.operands[0].shape.rank
    return FusionKind.ROW_REDUCTION if rank == 2 else FusionKind.COLUMN_REDUCTION if rank == 3 else None


def get_reducer_identity(reducer: Computation) -> np.ndarray | None:
    """Returns the identity element of `reducer`, or None unless it is a single known operation."""
    root, dtype = reducer.root, reducer.root.shape.dtype
    if len(reducer.parameters) != 2 or set(root.operands) != set(reducer.parameters):
        return None
    identities: dict[str, float]
    if dtype.is_float:
        extreme = float(dtype.limits.max) if dtype is DType.F8E4M3FN else math.inf
        identities = {"add": -0.0, "multiply": 1, "maximum": -extreme, "minimum": extreme}
    else:
        limits = dtype.limits if dtype.is_integer else None
        low, high = (int(limits.min), int(limits.max)) if limits else (0, 1)
        ones = -1 if dtype.is_signed else high
        identities = {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": ones, "maximum": low, "minimum": high}
    return np.array(identities[root.opcode], dtype.numpy) if root.opcode in identities else None


def get_identity_values(reduce: Instruction) -> Sequence[Instruction]:
    """Returns the initial values for partial reductions: those of `reduce`, unless its reducer's identity is known to
    differ.
    """
    initial, identity = split_reduce_operands(reduce)[1], get_reducer_identity(reduce.called[0])
    if identity is None or (initial[0].opcode == "constant" and initial[0].attrs["literal"] == identity):
        return initial
    return [constant(identity)]


def canonicalize_reductions(computation: Computation, target: Target | None) -> bool:
    """If `target` is None, no reduction is split for parallelism."""
    canonical_reduces: set[Instruction] = set()

    def canonicalize_reduce(reduce: Instruction) -> Instruction | None:
        if reduce in canonical_reduces or get_reduced_length(reduce) <= MAX_UNROLLED_REDUCTION_SIZE:
            return None
        return _TreeReductionBuilder(reduce, target, canonical_reduces).build_stages()

    return apply_rules(computation, RuleSet({"reduce": [canonicalize_reduce]}))


class _TreeReductionBuilder:
    def __init__(self, reduce: Instruction, target: Target | None, canonical_reduces: set[Instruction]) -> None:
        self.reduce, self.target, self.canonical_reduces = reduce, target, canonical_reduces
        self.arrays = [HloOp(array) for array in split_reduce_operands(reduce)[0]]
        self.identities = get_identity_values(reduce)

    def build_stages(self) -> Instruction:
        axes = [(axis in self.reduce.attrs["dimensions"], extent) for axis, extent in enumerate(self.arrays[0].dims)]
        grouped = itertools.groupby((axis for axis in axes if axis[1] > 1), key=lambda axis: axis[0])
        dim_groups = [(reduced, math.prod(extent for _, extent in group)) for reduced, group in grouped]
        pending = [index for index, (reduced, _) in enumerate(dim_groups) if reduced]
        while pending:
            index = pending.pop()
            outer = math.prod(extent for _, extent in dim_groups[:index])
            columns = math.prod(extent for reduced, extent in dim_groups[index:] if not reduced)
            initial = self.identities if pending else split_reduce_operands(self.reduce)[1]
            self._reduce_dim_group(outer, dim_groups[index][1], columns, initial)
        shapes = [leaf for _, leaf in self.reduce.shape.iter_leaves()]
        results = [array.reshape(shape.dims) for array, shape in zip(self.arrays, shapes, strict=True)]
        return pack_results(self.reduce.shape, results).instruction

    def _reduce_dim_group(self, outer: int, length: int, columns: int, initial: Sequence[Instruction]) -> None:
        if self.target and 1 < columns < 16 and length >= 4096:  # interleaving fills the vectors
            length = self._pad_to_multiple(outer, length, columns, multiple=32)
            self._reduce_dim_group(outer, length // 32, 32 * columns, self.identities)
            length = 32
        while self.target and (target_count := _choose_chunk_count(outer, length, columns, self.target)) > 1:
            candidates = range(max(2, target_count // 2), 2 * target_count)
            divisors = (count for count in candidates if length % count == 0)
            chunk_count = min(
                divisors, key=lambda count: (length // count % 16 > 0, abs(count - target_count)), default=0
            )
            if not chunk_count:
                # Less than one chunk of padding: a CPU is slow to mask off a load beyond its mapped pages.
                chunk_size = 16 * -(-length // (16 * target_count))
                length = self._pad_to_multiple(outer, length, columns, multiple=chunk_size)
                chunk_count = length // chunk_size
            self._add_stage(outer * chunk_count, length // chunk_count, columns, self.identities)
            length = chunk_count
        self._add_stage(outer, length, columns, initial)

    def _pad_to_multiple(self, outer: int, length: int, columns: int, multiple: int) -> int:
        if pad_size := -length % multiple:
            padding = (PaddingDimension(0, 0), PaddingDimension(0, pad_size * columns))
            flat = [array.reshape((outer, length * columns)) for array in self.arrays]
            self.arrays = [array.pad(HloOp(value), padding) for array, value in zip(flat, self.identities, strict=True)]
        return length + pad_size

    def _add_stage(self, outer: int, length: int, columns: int, initial: Sequence[Instruction]) -> None:
        dims = (outer, length, columns) if columns > 1 else (outer, length)
        arrays = [array.reshape(dims).instruction for array in self.arrays]
        stage = create_instruction("reduce", *arrays, *initial, called=self.reduce.called, dimensions=(1,))
        stage.name, stage.metadata = self.reduce.name, self.reduce.metadata
        self.canonical_reduces.add(stage)
        self.arrays = HloOp(stage).unpack_tuple()


def _choose_chunk_count(outer: int, length: int, columns: int, target: Target) -> int:
    if not target.is_gpu:
        if columns == 1:
            return length // 32768 if outer < 4 and length >= 131072 else 1
        rows = 32 if columns >= 128 else 128  # few enough rows per task for the prefetcher to track
        return length // rows if length >= 4 * rows else 1
    target_blocks = 4 * target.gpu.sm_count
    if columns == 1:
        return min(length // 4096, 2 * target_blocks // outer) if outer < 128 and length > 16384 else 1
    blocks = outer * -(-columns // 128)
    if length >= 1024 and (outer * length * columns >= 2**22 or length > 4096):
        # With 128 chunks, a kernel that uses one block per chunk also saturates the device.
        return min(length // 64, max(target_blocks // blocks, 128 * (outer == 1 and columns <= 4096)))
    return 1
