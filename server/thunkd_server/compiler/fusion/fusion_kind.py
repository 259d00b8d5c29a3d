"""The kinds of fusion, each of which has one emitter, and the properties on which fusion's legality depends."""

from enum import StrEnum


class FusionKind(StrEnum):
    """The values appear in thunk labels and in `inspect --after`."""

    LOOP = "loop"
    IN_PLACE_UPDATE = "update"
    ROW_REDUCTION = "row"
    COLUMN_REDUCTION = "column"
    ROW_COLUMN_REDUCTION = "row-and-column"
    GEMM = "matrix"
    ATTENTION = "attention"
    WHILE_LOOP = "while"
    SCATTER = "scatter"
    SORT = "sort"
    TOP_K = "topk"
    PREFIX_SCAN = "prefix-scan"
    HORIZONTAL = "group"


REDUCTION_KINDS = frozenset({FusionKind.ROW_REDUCTION, FusionKind.COLUMN_REDUCTION})
"""The kinds that a single reduce can require."""

MULTI_OUTPUT_KINDS = REDUCTION_KINDS | {FusionKind.LOOP, FusionKind.ROW_COLUMN_REDUCTION, FusionKind.GEMM}
"""These can be merged with a consumer or a sibling."""

SINGLE_LAUNCH_KINDS = REDUCTION_KINDS | {FusionKind.LOOP, FusionKind.IN_PLACE_UPDATE}
"""These are always one launch, so horizontal fusion can combine them."""

ROOT_ONLY_KINDS = frozenset({FusionKind.SCATTER, FusionKind.SORT, FusionKind.TOP_K, FusionKind.PREFIX_SCAN})
"""Each is named after the opcode at its root. Only that instruction's operands fuse into it."""

IN_PLACE_KINDS = frozenset({FusionKind.IN_PLACE_UPDATE, FusionKind.SCATTER})
"""These write their result into an operand's buffer."""
