"""Strided access to an array, and its composition with a slice of a larger array."""

import math
from dataclasses import dataclass

from thunkd_server.hlo.ir import Instruction


@dataclass(frozen=True)
class StridedDimension:
    """`count` positions that are `stride` elements apart.

    If `index` is set, that scalar, clamped, selects one of them.
    """

    count: int
    stride: int
    index: Instruction | None = None


@dataclass(frozen=True)
class StridedAccess:
    """The elements of a row-major array at `offset` plus one position along each axis."""

    array: Instruction
    offset: int
    axes: tuple[StridedDimension, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes if axis.index is None)

    @property
    def dynamic_dims(self) -> tuple[StridedDimension, ...]:
        return tuple(axis for axis in self.axes if axis.index is not None)

    @property
    def span(self) -> int:
        """The distance in elements from the first element to one past the last, for any dynamic index values."""
        return 1 + sum((axis.count - 1) * axis.stride for axis in self.axes if axis.index is None)


def skip_reshapes(array: Instruction) -> Instruction:
    while array.opcode == "reshape":
        array = array.operands[0]
    return array


def compose_access_with_slice(access: StridedAccess, slice_op: Instruction) -> StridedAccess | None:
    """Rebases `access` from the slice that `slice_op` reads or writes onto the full array.

    `slice_op` is a slice, dynamic-slice or dynamic-update-slice. Returns None if strides cannot describe the result.
    """
    base = slice_op.operands[0]
    dims = base.shape.dims
    strides = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
    dynamic_dims = []
    if slice_op.opcode == "slice":
        sizes = slice_op.shape.dims
        start = sum(dim.start * stride for dim, stride in zip(slice_op.attrs["slices"], strides, strict=True))
        strides = [dim.stride * stride for dim, stride in zip(slice_op.attrs["slices"], strides, strict=True)]
    else:
        sizes = (slice_op if slice_op.opcode == "dynamic-slice" else slice_op.operands[1]).shape.dims
        start = 0
        indices = slice_op.operands[len(slice_op.operands) - len(dims) :]
        for index, dim, size, stride in zip(indices, dims, sizes, strides, strict=True):
            if index.opcode == "constant":
                start += min(max(int(index.attrs["literal"]), 0), dim - size) * stride
            elif size < dim:
                dynamic_dims.append(StridedDimension(dim - size + 1, stride, index))

    remapped = _remap_access(access, _collapse_dims(sizes, strides))
    if remapped is None:
        return None
    offset, axes = remapped
    return StridedAccess(skip_reshapes(base), start + offset, (*axes, *dynamic_dims))


def _collapse_dims(sizes: tuple[int, ...], strides: list[int]) -> list[StridedDimension]:
    """Returns the slice's dimensions, minor to major, merging adjacent ones that are contiguous in the full array."""
    dims: list[StridedDimension] = []
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if dims and stride == dims[-1].count * dims[-1].stride:
            dims[-1] = StridedDimension(dims[-1].count * size, dims[-1].stride)
        elif size > 1:
            dims.append(StridedDimension(size, stride))
    return dims


def _remap_access(access: StridedAccess, dims: list[StridedDimension]) -> tuple[int, list[StridedDimension]] | None:
    """Maps the offset and strides of `access` to the full array.

    An index into the slice is a mixed-radix number over `dims`. Returns None if a digit can carry, since the access is
    then not affine.
    """

    def delinearize_index(index: int) -> list[int]:
        coordinates = []
        for dim in dims:
            index, coordinate = divmod(index, dim.count)
            coordinates.append(coordinate)
        return coordinates

    def to_base_index(index: int) -> int:
        return sum(coordinate * dim.stride for coordinate, dim in zip(delinearize_index(index), dims, strict=True))

    max_coordinates = delinearize_index(access.offset)
    for axis in access.axes:
        max_coordinates = [
            maximum + coordinate * (axis.count - 1)
            for maximum, coordinate in zip(max_coordinates, delinearize_index(axis.stride), strict=True)
        ]
    if any(maximum >= dim.count for maximum, dim in zip(max_coordinates, dims, strict=True)):
        return None
    axes = [
        StridedDimension(axis.count, to_base_index(axis.stride), axis.index) if axis.count > 1 else axis
        for axis in access.axes
    ]
    return to_base_index(access.offset), axes
