"""Steps that generate data movement operations."""

import math

from tests.fuzz import data
from tests.fuzz.scope import require_applicable
from tests.fuzz.steps.elementwise import combine_values
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import build_op, concatenate, pack_tuple, stack
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers, PaddingDimension, SliceDimension
from thunkd_server.hlo.shape import Shape


def sample_slice_sizes(scope, dims):
    return tuple(scope.random.choice([extent, extent, 1, scope.random.randint(1, extent)]) for extent in dims)


def _replace_extent(dims, axis, extent):
    return (*dims[:axis], extent, *dims[axis + 1 :])


def generate_input(scope):
    dims = scope.sample_value().dims if scope.with_probability(0.5) else data.random_dims(scope.random, scope.size)
    return [scope.create_value(data.random_type(scope.random), dims)]


def generate_reshape(scope):
    x = scope.sample_value()
    dims, rest = [], x.shape.size
    for _ in range(scope.random.randint(0, 3)):
        dims.append(scope.random.choice([n for n in (*range(1, 34), *x.dims, 64, 128) if rest % n == 0]))
        rest //= dims[-1]
    return [scope.propagate_bound(x.reshape(scope.shuffle_items([*dims, rest])), x)]


def generate_transpose(scope):
    x = scope.sample_value(lambda x: x.rank > 1)
    order = scope.shuffle_items(range(x.rank))
    return [scope.propagate_bound(x.transpose(order[::-1] if list(order) == sorted(order) else order), x)]


def generate_reverse(scope):
    x = scope.sample_array()
    return [scope.propagate_bound(x.reverse(scope.sample_subset(range(x.rank), 0.6)), x)]


def generate_broadcast(scope):
    x = scope.sample_value(lambda x: x.rank < 4 and x.shape.size <= scope.size)
    axis, extent = scope.random.randint(0, x.rank), data.random_extent(scope.random, 1, 2 * scope.size // x.shape.size)
    dims = (*x.dims[:axis], extent, *x.dims[axis:])
    return [scope.propagate_bound(x.broadcast(dims, [other for other in range(len(dims)) if other != axis]), x)]


def generate_slice(scope):
    x = scope.sample_array()
    slice_dims = []
    for extent, size in zip(x.dims, sample_slice_sizes(scope, x.dims), strict=True):
        start = scope.random.choice([0, extent - size, scope.random.randint(0, extent - size)])
        slice_dims.append(SliceDimension(start, start + size, scope.random.choice([1, 1, 1, 1, 2, 3])))
    return [scope.propagate_bound(x.slice(slice_dims), x)]


def generate_pad(scope):
    x = scope.sample_array()
    padding = []
    for extent in x.dims:
        low, high = (scope.random.choice([0, 0, 1, 2, -1, -2, 4, 16, -extent, extent]) for _ in range(2))
        dim_padding = PaddingDimension(low, high, scope.random.choice([0, 0, 0, 1, 2]))
        is_nonempty = low + high + extent + (extent - 1) * dim_padding.interior > 0
        padding.append(dim_padding if is_nonempty and scope.with_probability(0.7) else PaddingDimension(0, 0))
    padding_value = scope.sample_with_shape(x.dtype, ())
    return [scope.propagate_bound(x.pad(padding_value, padding), x, padding_value)]


def generate_concatenate(scope):
    x = scope.sample_array()
    axis = scope.random.randrange(x.rank)
    count = (
        scope.random.choice([10, 35])
        if x.shape.size < 400 and scope.with_probability(0.08)
        else scope.random.randint(1, 3)
    )
    extents = [sample_slice_sizes(scope, x.dims)[axis] for _ in range(count)]
    operands = scope.shuffle_items(
        [x, *(scope.sample_with_shape(x.dtype, _replace_extent(x.dims, axis, extent)) for extent in extents)]
    )
    return [scope.propagate_bound(concatenate(operands, axis), *operands)]


def roll_rows(scope, axis=-1):
    """Combines each element with another along `axis`, as a stencil does."""
    x = scope.sample_value(lambda x: x.rank and x.dims[axis] > 1)
    axis %= x.rank
    shift = scope.random.choice([1, x.dims[axis] - 1, x.dims[axis] // 2])
    rolled = scope.propagate_bound(
        concatenate([x.slice_dim(axis, shift, x.dims[axis]), x.slice_dim(axis, 0, shift)], axis), x
    )
    return [combine_values(scope, x, rolled)]


def roll_columns(scope):
    return roll_rows(scope, axis=0)


def shuffle_rows(scope):
    """Moves elements within the last dimension, sometimes while it is transposed, and keeps the shape."""
    x = scope.sample_array()
    order = scope.shuffle_items(range(x.rank)) if scope.with_probability(0.4) else tuple(range(x.rank))
    axis, length, y = order.index(x.rank - 1), x.dims[-1], x.transpose(order)
    first, second = (scope.create_offset(DType.S32, length) for _ in range(2))
    shift = [PaddingDimension(-1, 1) if other == axis else PaddingDimension(0, 0) for other in range(x.rank)]
    pair = stack([y, y.reverse([axis])], 0)
    batch = tuple(range(x.rank - 1))
    indexing = GatherScatterDimensionNumbers((), (x.rank - 1,), (x.rank - 1,), x.rank, batch, batch)
    gathered = build_op(
        "gather", x, scope.sample_with_shape(DType.S32, x.dims) + 1, indexing=indexing, sizes=(1,) * x.rank
    )
    candidates = [y.reverse([axis]), y.pad(1, shift), y.put(axis, first, y.take(axis, second)), pair.take(0, first)]
    candidates = [candidate.transpose(order.index(other) for other in range(x.rank)) for candidate in candidates]
    return [combine_values(scope, x, scope.propagate_bound(scope.random.choice([*candidates, gathered]), x))]


def generate_dynamic_slice(scope):
    x = scope.sample_array()
    return [
        scope.propagate_bound(
            build_op("dynamic-slice", x, *scope.create_start_indices(x.dims), sizes=sample_slice_sizes(scope, x.dims)),
            x,
        )
    ]


def generate_dynamic_update_slice(scope):
    """The update is often a slice of the operand itself, at the same start indices or at others."""
    x = scope.sample_array()
    sizes, starts = sample_slice_sizes(scope, x.dims), scope.create_start_indices(x.dims)
    update = scope.sample_with_shape(x.dtype, sizes)
    if scope.with_probability(0.55):
        source = scope.random.choice([starts, starts, scope.create_start_indices(x.dims)])
        old = scope.propagate_bound(build_op("dynamic-slice", x, *source, sizes=sizes), x)
        old = scope.propagate_bound(old.reverse(scope.sample_subset(range(x.rank), 0.15)), x)
        update = combine_values(scope, old, update) if scope.with_probability(0.7) else old
    return [scope.propagate_bound(build_op("dynamic-update-slice", x, update, *starts), x, update)]


def generate_zero_sized_operand(scope):
    x = scope.sample_value(lambda x: x.rank and not x.dtype.is_complex)
    axis = scope.random.randrange(x.rank)
    empty = x.slice_dim(axis, 0, 0)
    padding = [PaddingDimension(2 * (other == axis), 0) for other in range(x.rank)]
    results = [
        concatenate([empty, x, empty], axis),
        empty.pad(1, padding),
        empty.reduce("maximum", 1, [axis]),
        build_op("dynamic-update-slice", x, empty, *scope.create_start_indices(x.dims)),
    ]
    scope.result_only_values += scope.sample_subset([empty])
    return [scope.random.choice(results)]


def generate_optimization_barrier(scope):
    first, second = scope.sample_value(), scope.sample_value()
    inner, last = build_op("opt-barrier", pack_tuple([pack_tuple([first]), second])).unpack_tuple()
    return [scope.propagate_bound(inner.unpack_tuple()[0], first), scope.propagate_bound(last, second)]


def generate_rng_bit_generator(scope):
    dims, dtype = scope.sample_value().dims, scope.random.choice([DType.U8, DType.U16, DType.U32, DType.U32, DType.U64])
    require_applicable(math.prod(dims) <= 3000)
    state, algorithm = scope.sample_with_shape(DType.U64, (2,)), scope.random.choice(["rng_three_fry", "rng_philox"])
    shape = Shape.make_tuple([state.shape, Shape(dtype, dims)])
    return build_op("rng-bit-generator", state, shape=shape, algorithm=algorithm).unpack_tuple()


STEPS = {
    generate_input: 1.5,
    generate_reshape: 4,
    generate_transpose: 6,
    generate_reverse: 2,
    generate_broadcast: 3,
    generate_slice: 4,
    generate_pad: 4,
    generate_concatenate: 4,
    roll_rows: 1,
    shuffle_rows: 1,
    roll_columns: 1,
    generate_dynamic_slice: 3,
    generate_dynamic_update_slice: 7,
    generate_zero_sized_operand: 0.4,
    generate_optimization_barrier: 0.4,
    generate_rng_bit_generator: 0.15,
}
