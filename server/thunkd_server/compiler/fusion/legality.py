"""Whether one kernel can compute a set of instructions, and with which emitter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.fusion.configs import GemmTilingConfig
from thunkd_server.compiler.fusion.fusion_analysis import get_fusion_kind
from thunkd_server.compiler.fusion.fusion_kind import REDUCTION_KINDS, FusionKind
from thunkd_server.compiler.fusion.indexing_analysis import (
    compute_preserved_tile_counts,
    find_identity_indexed,
    get_element_count,
)
from thunkd_server.compiler.fusion.reduction_splitter import get_reduced_length, get_reduction_kind
from thunkd_server.hlo.ir import Instruction

_MAX_REDUCTIONS = 8
_MIN_ROW_COLUMN_CHUNKS = 64  # one block per chunk, so fewer would underutilize the device
_ROW_COLUMN_WIDTHS = range(128, 4097)
_MAX_COLUMN_ACCUMULATORS = 3  # each is held in registers


@dataclass(frozen=True)
class FusionRejection:
    reason: str


def choose_fusion_kind(
    order: Sequence[Instruction],
    outputs: Collection[Instruction],
    non_duplicable: Collection[Instruction],
    on_gpu: bool,
) -> FusionKind | FusionRejection:
    """Returns the fusion kind that can compute `order`, a post order, or the reason that none can.

    The instructions in `non_duplicable` are too expensive to compute more than once.
    """
    heroes = {inst: kind for inst in order if (kind := get_fusion_kind(inst))}
    kinds = set(heroes.values()) or {FusionKind.LOOP}
    if on_gpu and kinds == REDUCTION_KINDS:
        kinds = {FusionKind.ROW_COLUMN_REDUCTION}
    if len(kinds) > 1:
        return FusionRejection(f"one kernel cannot be both {' and '.join(sorted(kinds))}")
    (kind,) = kinds
    if len(heroes) > (1 if kind == FusionKind.GEMM else _MAX_REDUCTIONS):
        return FusionRejection(f"the kernel would hold {len(heroes)} GEMMs or reductions")
    config = next(iter(heroes)).attrs["config"] if kind == FusionKind.GEMM else None
    if isinstance(config, GemmTilingConfig) and not config.fuses_epilogue:
        return FusionRejection("the GEMM was measured to be faster without an epilogue")
    identity_indexed = find_identity_indexed(order, outputs, filter(get_reduction_kind, heroes))
    reindexed = [inst for inst in (*non_duplicable, *heroes) if inst not in identity_indexed]
    if kind == FusionKind.ROW_REDUCTION:
        return _check_row_fusion(order, outputs, list(heroes), reindexed) or kind
    if kind == FusionKind.ROW_COLUMN_REDUCTION:
        return _check_row_column_fusion(order, outputs, list(heroes), reindexed) or kind
    if reindexed:
        return FusionRejection("its consumer does not read it elementwise")
    if kind == FusionKind.COLUMN_REDUCTION:
        return _check_column_fusion(order, outputs, list(heroes)) or kind
    if kind not in (FusionKind.LOOP, FusionKind.GEMM):
        return FusionRejection(f"{kind} kernels support no epilogue or sibling fusion")
    if len({get_element_count(inst) for inst in (*outputs, *heroes)}) > 1:
        return FusionRejection("their results differ in size")
    return kind


def _check_row_fusion(
    order: Sequence[Instruction],
    outputs: Collection[Instruction],
    reduces: list[Instruction],
    reindexed: list[Instruction],
) -> FusionRejection | None:
    row_count = get_element_count(reduces[0])
    if any(get_element_count(reduce) != row_count for reduce in reduces):
        return FusionRejection("their reductions have different rows")
    max_width = 4 * max(map(get_reduced_length, reduces)) + 64
    if any(
        get_element_count(output) % row_count or get_element_count(output) // row_count > max_width
        for output in outputs
    ):
        return FusionRejection("a result does not divide into the reduction's rows")
    tile_counts = compute_preserved_tile_counts(order, outputs) if reindexed else {}
    if any(get_element_count(inst) != row_count or tile_counts[inst] % row_count for inst in reindexed):
        return FusionRejection("a row would need values of another row")
    return None


def _check_row_column_fusion(
    order: Sequence[Instruction],
    outputs: Collection[Instruction],
    reduces: list[Instruction],
    reindexed: list[Instruction],
) -> FusionRejection | None:
    rows, columns = (
        [reduce for reduce in reduces if get_reduction_kind(reduce) == form]
        for form in (FusionKind.ROW_REDUCTION, FusionKind.COLUMN_REDUCTION)
    )
    chunk_count, length, width = dims = columns[0].operands[0].shape.dims
    if any(reduce.operands[0].shape.dims != dims for reduce in columns) or any(
        reduce.operands[0].shape.dims != (chunk_count * length, width) for reduce in rows
    ):
        return FusionRejection("their reductions are not over the rows and columns of one shape")
    if (
        chunk_count < _MIN_ROW_COLUMN_CHUNKS
        or width not in _ROW_COLUMN_WIDTHS
        or len(columns) > _MAX_COLUMN_ACCUMULATORS
    ):
        return FusionRejection("sums over both rows and columns would not fit one kernel well")
    if any(operand in columns for inst in order for operand in inst.operands):
        return FusionRejection("a column's sum is complete only after the last row")
    row_outputs = [output for output in outputs if output not in columns]
    if any(
        get_element_count(output) not in (chunk_count * length, chunk_count * length * width) for output in row_outputs
    ):
        return FusionRejection("a result does not divide into the reduction's rows")
    column_inputs = [reduce.operands[0] for reduce in columns]
    return _check_row_fusion(
        [inst for inst in order if inst not in columns], row_outputs + column_inputs, rows, reindexed
    )


def _check_column_fusion(
    order: Sequence[Instruction], outputs: Collection[Instruction], reduces: list[Instruction]
) -> FusionRejection | None:
    input_shape = reduces[0].operands[0].shape
    if any(reduce.operands[0].shape.dims != input_shape.dims for reduce in reduces):
        return FusionRejection("their reductions have different columns")
    epilogue = set(reduces)
    for inst in order:
        if not epilogue.isdisjoint(inst.operands):
            if inst in reduces:
                return FusionRejection("one column reduction needs the result of the other")
            epilogue.add(inst)
    if any(get_element_count(output) not in (input_shape.size, get_element_count(reduces[0])) for output in outputs):
        return FusionRejection("a result has the size of neither the reduction's operand nor its result")
    return None
