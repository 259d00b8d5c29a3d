"""Describes a chain of transposes and reshapes as a strided view of its source array."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.fusion.strided_layout import StridedDimension
from thunkd_server.hlo.ir import Instruction

Subdimensions = tuple[StridedDimension, ...]
"""A logical dimension factored into (count, stride) subdimensions of an array, major to minor."""

_MAX_CHAIN_LENGTH = 8


@dataclass(frozen=True)
class StridedView:
    array: Instruction
    dims: tuple[Subdimensions, ...]

    @staticmethod
    def from_array(array: Instruction) -> "StridedView":
        sizes = array.shape.dims
        return StridedView(
            array,
            tuple(
                merge_subdims([StridedDimension(size, math.prod(sizes[dim + 1 :]))]) for dim, size in enumerate(sizes)
            ),
        )

    def get_subdims(self, axes: Iterable[int]) -> Subdimensions:
        """Returns the subdimensions of the row-major linear index over `axes`."""
        return merge_subdims(subdim for axis in axes for subdim in self.dims[axis])

    def apply_layout_op(self, layout_op: Instruction) -> "StridedView | None":
        """Returns the view after `layout_op`, a transpose or reshape, or None if strides cannot describe it."""
        if layout_op.opcode == "transpose":
            return StridedView(self.array, tuple(self.dims[axis] for axis in layout_op.attrs["dimensions"]))
        dims = regroup_subdims(self.get_subdims(range(len(self.dims))), layout_op.shape.dims)
        return None if dims is None else StridedView(self.array, dims)


def merge_subdims(subdims: Iterable[StridedDimension]) -> Subdimensions:
    """Merges contiguous `subdims` and drops those of size 1."""
    result: list[StridedDimension] = []
    for subdim in subdims:
        if result and result[-1].stride == subdim.count * subdim.stride:
            result[-1] = StridedDimension(result[-1].count * subdim.count, subdim.stride)
        elif subdim.count > 1:
            result.append(subdim)
    return tuple(result)


def regroup_subdims(subdims: Subdimensions, sizes: Iterable[int]) -> tuple[Subdimensions, ...] | None:
    """Splits `subdims` into dimensions of `sizes`. Returns None if the sizes do not divide evenly."""
    remaining, dims = list(reversed(subdims)), []
    for size in sizes:
        group = []
        while size > 1:
            subdim = remaining.pop()
            count = min(size, subdim.count)
            if size % count or subdim.count % count:
                return None
            if count < subdim.count:
                remaining.append(StridedDimension(subdim.count // count, subdim.stride))
            group.append(StridedDimension(count, subdim.stride * subdim.count // count))
            size //= count
        dims.append(tuple(group))
    return tuple(dims)


def split_subdims_by_dimension(
    subdims: Subdimensions, sizes: Sequence[int]
) -> list[tuple[int, StridedDimension]] | None:
    """Splits `subdims` at the dimension boundaries of an array of `sizes`.

    Returns each split's dimension index, and its count and stride within that dimension.
    """
    splits = []
    for subdim in reversed(subdims):
        count, stride, dim_stride = subdim.count, subdim.stride, 1
        for axis in reversed(range(len(sizes))):
            if count > 1 and stride < dim_stride * sizes[axis]:
                split_count = min(count, dim_stride * sizes[axis] // stride)
                if stride % dim_stride or count % split_count or sizes[axis] % (stride // dim_stride * split_count):
                    return None
                splits.append((axis, StridedDimension(split_count, stride // dim_stride)))
                count, stride = count // split_count, stride * split_count
            dim_stride *= sizes[axis]
    return splits[::-1]


def iter_strided_views(value: Instruction) -> Iterator[StridedView]:
    """Yields every strided view of `value`, from the view of its furthest source to the identity view."""
    chain = [value]
    while chain[0].opcode in ("transpose", "reshape") and len(chain) < _MAX_CHAIN_LENGTH:
        chain.insert(0, chain[0].operands[0])
    for start, array in enumerate(chain):
        view: StridedView | None = StridedView.from_array(array)
        for layout_op in chain[start + 1 :]:
            view = view and view.apply_layout_op(layout_op)
        if view:
            yield view
