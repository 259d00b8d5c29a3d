"""Kernel families: the units that a device's self-test checks, and that `disabled_families` can exclude."""

from enum import StrEnum


class KernelFamily(StrEnum):
    LOOP = "loop"
    UPDATE = "update"
    TRANSPOSE = "transpose"
    ROW = "row"
    COLUMN = "column"
    ROW_AND_COLUMN = "row-and-column"
    GROUP = "group"
    SCATTER = "scatter"
    SORT = "sort"
    TOP_K = "topk"
    PREFIX_SCAN = "prefix-scan"
    WHILE = "while"
    COOPERATIVE = "cooperative"
    MATRIX_FMA = "matrix-fma"
    MATRIX_BF16 = "matrix-bf16"
    MATRIX_F16 = "matrix-f16"
    MATRIX_TF32 = "matrix-tf32"
    MATRIX_S8 = "matrix-s8"
    MATRIX_U8 = "matrix-u8"
    ATTENTION = "attention"
    CUBLASLT = "cublaslt"
    CUDNN = "cudnn"


LIBRARY_FAMILIES = (KernelFamily.CUBLASLT, KernelFamily.CUDNN)
