"""Gather and scatter, in every form."""

import math

import ml_dtypes
import numpy as np

from tests.fuzz import data
from tests.fuzz.scope import require_applicable
from tests.fuzz.steps.data_movement import sample_slice_sizes
from tests.fuzz.steps.reductions import COMMUTATIVE_OPCODES, build_reducer, make_exactly_summable
from thunkd_server.compiler.passes.op_builder import build_op, trace_scalar_computation
from thunkd_server.hlo.attributes import GatherScatterDimensionNumbers


class _RandomIndexing:
    """Random gather or scatter dimension numbers for `x`.

    `dims` is the shape of the gather's result or the scatter's updates.
    """

    def __init__(self, scope, x):
        self.scope, self.extents, random = scope, x.dims, scope.random
        batching = scope.sample_subset(range(x.rank - 1), 0.2)
        others = [axis for axis in range(x.rank) if axis not in batching]
        self.mapped = scope.shuffle_items(scope.sample_subset(others, 0.6) or others[:1])
        sizes = sample_slice_sizes(scope, x.dims)
        is_point = [axis in batching or (axis in self.mapped and scope.with_probability(0.5)) for axis in range(x.rank)]
        self.sizes = tuple(1 if point else size for point, size in zip(is_point, sizes, strict=True))
        collapsed = scope.sample_subset([axis for axis in others if self.sizes[axis] == 1], 0.75)
        window = [self.sizes[axis] for axis in others if axis not in collapsed]

        batch = [(axis, x.dims[axis]) for axis in batching]
        for _ in range(random.choice([0, 1, 1, 1, 2])):
            remaining_size = scope.size // (math.prod(window) * math.prod(extent for _, extent in batch))
            batch.insert(random.randint(0, len(batch)), (None, data.random_extent(random, 1, max(2, remaining_size))))
        self.batch = [extent for _, extent in batch]
        self.has_vector_dim = len(self.mapped) > 1 or scope.with_probability(0.7)
        vector_dim = random.randint(0, len(batch)) if self.has_vector_dim else len(batch)
        batch_indices = {axis: index + (index >= vector_dim) for index, (axis, _) in enumerate(batch)}

        rank = len(batch) + len(window)
        window_dims = (
            sorted(random.sample(range(rank), len(window))) if scope.with_probability(0.4) else range(len(batch), rank)
        )
        window_extents, batch_extents = iter(window), iter(self.batch)
        self.dims = tuple(next(window_extents if axis in window_dims else batch_extents) for axis in range(rank))
        require_applicable(rank <= 5)
        indices_batching_dims = tuple(batch_indices[axis] for axis in batching)
        self.indexing = GatherScatterDimensionNumbers(
            tuple(window_dims), collapsed, self.mapped, vector_dim, batching, indices_batching_dims
        )
        self.dtype = random.choice(data.INDEX_TYPES)

    def _to_index_array(self, vectors):
        vectors = vectors.astype(self.dtype.numpy).reshape(*self.batch, len(self.mapped))
        return np.moveaxis(vectors, -1, self.indexing.index_vector_dim) if self.has_vector_dim else vectors[..., 0]

    def sample_indices(self):
        generator, shape = self.scope.create_generator(), (math.prod(self.batch), len(self.mapped))
        vectors = generator.integers(-1, [self.extents[axis] - self.sizes[axis] + 2 for axis in self.mapped], shape)
        extreme_indices = generator.choice(data.make_edge_values(self.dtype), shape)
        literal = self._to_index_array(
            np.where(generator.random(shape) < 0.04, extreme_indices, vectors.astype(self.dtype.numpy))
        )
        if self.scope.with_probability(0.25):
            return self.scope.sample_with_shape(self.dtype, literal.shape)
        return self.scope.create_input(literal)

    def sample_disjoint_indices(self):
        """Returns start indices of non-overlapping windows, from a grid that extends just out of bounds."""
        grid = [self.extents[axis] // self.sizes[axis] + 1 for axis in self.mapped]
        require_applicable(math.prod(self.batch) <= math.prod(grid))
        cells = self.scope.create_generator().choice(math.prod(grid), math.prod(self.batch), replace=False)
        vectors = np.stack(np.unravel_index(cells, grid), -1) * [self.sizes[axis] for axis in self.mapped]
        require_applicable(vectors.max() <= ml_dtypes.iinfo(self.dtype.numpy).max)
        return self.scope.create_input(self._to_index_array(vectors))


def generate_gather(scope):
    x = scope.sample_array()
    windows = _RandomIndexing(scope, x)
    return [
        scope.propagate_bound(
            build_op("gather", x, windows.sample_indices(), indexing=windows.indexing, sizes=windows.sizes), x
        )
    ]


def generate_disjoint_scatter(scope):
    x = scope.sample_array(50_000)
    windows = _RandomIndexing(scope, x)
    function = scope.random.choice([lambda old, new: new, lambda old, new: new, lambda old, new: old + new])
    return [
        build_op(
            "scatter",
            *(x, windows.sample_disjoint_indices(), scope.sample_with_shape(x.dtype, windows.dims)),
            called=[trace_scalar_computation(function, [x.dtype] * 2)],
            indexing=windows.indexing,
            unique_indices=scope.with_probability(0.6),
        )
    ]


def generate_colliding_scatter(scope):
    first = scope.sample_array(50_000)
    windows = _RandomIndexing(scope, first)
    count = math.prod(windows.batch)
    require_applicable(count <= 3000)
    arrays, updates, opcodes = [], [], []
    for x in [
        first,
        *(scope.sample_with_shape(data.random_type(scope.random), first.dims) for _ in scope.sample_subset([1], 0.2)),
    ]:
        opcodes.append(scope.random.choice(COMMUTATIVE_OPCODES[x.dtype]))
        update = scope.sample_with_shape(x.dtype, windows.dims)
        if opcodes[-1] == "add":
            x, update = (make_exactly_summable(scope, value, count + 1) for value in (x, update))
        arrays.append(x)
        updates.append(update)
    called = [build_reducer(opcodes, [x.dtype for x in arrays])]
    return build_op(
        "scatter", *arrays, windows.sample_indices(), *updates, called=called, indexing=windows.indexing
    ).unpack_tuple()


STEPS = {generate_gather: 4, generate_disjoint_scatter: 2.5, generate_colliding_scatter: 3}
