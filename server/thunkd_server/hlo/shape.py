"""The type of an HLO value: an array, a token or a tuple."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from thunkd_proto.dtypes import DType

ShapeIndex = tuple[int, ...]
"""The path to an element of nested tuples."""

TOKEN_VALUE = np.zeros((), DType.TOKEN.numpy)
"""The representation of a token in literals and in the evaluator: a zero-byte array."""


@dataclass(frozen=True, slots=True)
class Shape:
    dtype: DType
    dims: tuple[int, ...] = ()
    elements: tuple["Shape", ...] = ()
    # Minor to major, as the module declared it; None is row-major. Only `bitcast` and custom calls depend on it:
    # the compiler stores every array row-major.
    layout: tuple[int, ...] | None = field(default=None, compare=False)

    @staticmethod
    def make_tuple(elements: Iterable["Shape"]) -> "Shape":
        return Shape(DType.TUPLE, (), tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.dtype is DType.TUPLE

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        if self.is_tuple:
            return sum(element.nbytes for element in self.elements)
        return self.size * self.dtype.itemsize

    def with_dims(self, dims: Iterable[int]) -> "Shape":
        return Shape(self.dtype, tuple(dims))

    def with_dtype(self, dtype: DType) -> "Shape":
        return Shape(dtype, self.dims)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return tuple(reversed(range(self.rank))) if self.layout is None else self.layout

    def to_physical(self, array: np.ndarray) -> np.ndarray:
        """Flattens `array`, which has this shape, into the physical element order of `layout`."""
        return array.transpose(self.minor_to_major[::-1]).ravel()

    def from_physical(self, elements: np.ndarray) -> np.ndarray:
        if self.layout is None:
            return elements.reshape(self.dims)
        order = self.layout[::-1]
        return elements.reshape([self.dims[dim] for dim in order]).transpose(np.argsort(order).tolist()).copy()

    def iter_leaves(self, prefix: ShapeIndex = ()) -> Iterator[tuple[ShapeIndex, "Shape"]]:
        """Yields the ShapeIndex and shape of each array or token, in flattened order."""
        if self.is_tuple:
            for index, element in enumerate(self.elements):
                yield from element.iter_leaves((*prefix, index))
        else:
            yield prefix, self

    def __str__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"
