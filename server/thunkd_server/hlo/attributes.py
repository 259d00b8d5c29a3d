"""The structured values that instruction attributes take."""

from dataclasses import dataclass

Dims = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SliceDimension:
    start: int
    limit: int
    stride: int = 1


@dataclass(frozen=True, slots=True)
class PaddingDimension:
    low: int
    high: int
    interior: int = 0


@dataclass(frozen=True, slots=True)
class WindowDimension:
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reverse: bool = False


@dataclass(frozen=True, slots=True)
class DotDimensionNumbers:
    lhs_contracting: Dims
    rhs_contracting: Dims
    lhs_batch: Dims = ()
    rhs_batch: Dims = ()


@dataclass(frozen=True, slots=True)
class ConvolutionDimensionNumbers:
    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims


@dataclass(frozen=True, slots=True)
class GatherScatterDimensionNumbers:
    """The dimension numbers of a gather or a scatter, which mirror each other.

    `window_dims` (offset_dims, update_window_dims) are dimensions of the gather's result or the scatter's updates.
    `collapsed_dims` (collapsed_slice_dims, inserted_window_dims) and `index_map` (start_index_map,
    scatter_dims_to_operand_dims) name dimensions of the operand.
    """

    window_dims: Dims
    collapsed_dims: Dims
    index_map: Dims
    index_vector_dim: int
    operand_batching_dims: Dims = ()
    indices_batching_dims: Dims = ()


@dataclass(frozen=True, slots=True)
class OpSharding:
    """XLA's OpSharding.

    `kind` is replicated, maximal, manual, unknown, unreduced, tiled or tuple. For a tiled array, `tiles` has the
    dimensions of the tile assignment and `devices` its entries in row-major order. Each entry of `subgroups` is the
    kind of one extra, trailing dimension of the tile assignment (XLA's last_tile_dims).
    """

    kind: str
    tiles: Dims = ()
    devices: tuple[int, ...] = ()
    subgroups: tuple[str, ...] = ()
    elements: tuple["OpSharding", ...] = ()
