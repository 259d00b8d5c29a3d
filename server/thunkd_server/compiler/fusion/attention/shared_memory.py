"""The layout of tiles in a GPU's shared memory. Emitters allocate with it, and fusion budgets with it."""

from thunkd_proto.dtypes import DType

GPU_ROWS, GPU_COLUMNS = 128, 32
"""The rows per attention thread block, and the minimum columns per iteration."""

COLUMN_STAGES = 2
LINE_PADDING_BYTES = 16  # avoids bank conflicts
_MMA_K = 16  # the contracting size of one tensor core instruction


def pad_k(depth: int) -> int:
    return -(-depth // _MMA_K) * _MMA_K


def compute_tile_layout(
    dtype: DType, sizes: tuple[int, int], is_k_minor: bool, stages: int, padding_bytes: int = LINE_PADDING_BYTES
) -> tuple[int, int]:
    """Returns the pitch of a line and the size of the tile, both in elements. `sizes` is (outer, k)."""
    line_count, line_length = sizes if is_k_minor else sizes[::-1]
    pitch = line_length + padding_bytes // dtype.itemsize
    return pitch, stages * line_count * pitch


def compute_max_tile_bytes(dtype: DType, outer: int, depth: int, stages: int) -> int:
    """The emitter orients a tile by its operand's strides, so this is the larger of the two orientations."""
    layouts = (compute_tile_layout(dtype, (outer, pad_k(depth)), is_k_minor, stages) for is_k_minor in (True, False))
    return max(element_count for _, element_count in layouts) * dtype.itemsize
