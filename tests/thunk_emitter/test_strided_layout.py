import itertools
import random

import numpy as np

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.fusion.strided_layout import StridedAccess, StridedDimension, compose_access_with_slice
from thunkd_server.hlo.attributes import SliceDimension
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.shape import Shape


def list_linear_indices(access):
    steps = itertools.product(*(range(0, axis.count * axis.stride, axis.stride) for axis in access.axes))
    return [access.offset + sum(step) for step in steps]


def test_an_access_composed_with_a_slice_reads_the_same_elements():
    rng = random.Random(0)
    composed_count = 0
    for _ in range(2000):
        dims = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 3)))
        starts = [rng.choice((0, rng.randrange(dim))) for dim in dims]
        slices = tuple(
            SliceDimension(start, rng.choice((dim, rng.randint(start + 1, dim))), rng.choice((1, 1, 2)))
            for start, dim in zip(starts, dims, strict=True)
        )
        slice_op = create_instruction("slice", parameter(0, Shape(DType.F32, dims)), slices=slices)
        access = StridedAccess(
            slice_op, rng.randrange(3), tuple(StridedDimension(rng.randint(1, 3), rng.randint(1, 6)) for _ in range(2))
        )
        if max(list_linear_indices(access)) < slice_op.shape.size and (
            composed := compose_access_with_slice(access, slice_op)
        ):
            composed_count += 1
            operand = np.arange(np.prod(dims)).reshape(dims)
            sliced = operand[tuple(slice(dim.start, dim.limit, dim.stride) for dim in slices)]
            assert list_linear_indices(composed) == sliced.ravel()[list_linear_indices(access)].tolist()
    assert composed_count > 200
