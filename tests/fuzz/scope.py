"""The values that a computation under construction can use.

Results are compared bitwise, so nothing may depend on summation order or on FMA contraction. Floats enter sums and
products only as integer values with a known bound, or (unless complex) as infinities and NaN.
"""

import math

import numpy as np

from tests.fuzz import data
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import HloOp, build_elementwise, build_op, constant, full, iota, where
from thunkd_server.hlo.attributes import PaddingDimension, SliceDimension
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation
from thunkd_server.hlo.shape import Shape


class StepNotApplicableError(Exception):
    """A step's precondition does not hold for the values in scope."""


def require_applicable(condition):
    if not condition:
        raise StepNotApplicableError


def is_inexact(dtype):
    return dtype.is_float or dtype.is_complex


class GeneratorScope:
    def __init__(self, random, size, bounds, steps):
        self.random, self.size, self.bounds, self.steps = random, size, bounds, steps
        self.values = []
        self.result_only_values = []  # valid as module results, but not as operands
        self.depth = 0
        self.has_independent_rows = False

    def with_probability(self, probability):
        return self.random.random() < probability

    def sample_subset(self, items, probability=0.5):
        return tuple(item for item in items if self.with_probability(probability))

    def shuffle_items(self, items):
        items = list(items)
        return tuple(self.random.sample(items, len(items)))

    def run_steps(self, count):
        """Applies `count` random steps, each of which adds values."""
        for step in self.random.choices(list(self.steps), list(self.steps.values()), k=4 * count):
            try:
                results = step(self)
            except StepNotApplicableError:
                continue
            self.values += [result for result in results if 0 < result.shape.size <= 4 * self.size]
            if not (count := count - 1):
                return

    def get_bound(self, x):
        return self.bounds.get(x.instruction, math.inf)

    def record_bound(self, x, bound):
        if is_inexact(x.dtype) and bound <= data.get_max_exact_integer(x.dtype):
            self.bounds[x.instruction] = bound
        return x

    def propagate_bound(self, result, *sources):
        """Gives `result`, which holds only elements of `sources`, the largest of their bounds."""
        return self.record_bound(result, max(map(self.get_bound, sources)))

    def to_small_integers(self, x, bound=data.MAX_SMALL_VALUE):
        """Returns `x` if it is an integer or known to be within `bound`; otherwise small integer values derived from
        it.
        """
        if not is_inexact(x.dtype) or self.get_bound(x) <= bound:
            return x
        require_applicable(bound >= 1)
        bound = min(int(bound), data.MAX_SMALL_VALUE)
        if x.dtype.is_complex:
            components = (self.to_finite_integers(build_op(opcode, x), bound) for opcode in ("real", "imag"))
            return self.record_bound(build_op("complex", *components), bound)
        if self.with_probability(0.3):
            return self.record_bound(build_op("floor", build_elementwise("clamp", -bound, x, bound)), bound)
        return self.to_finite_integers(x, bound)

    def to_finite_integers(self, x, bound=2):
        """Like `to_small_integers` for a float, but without infinities or NaN."""
        return self.record_bound(((x.astype(DType.S32) & (3 if bound > 1 else 1)) - 1).astype(x.dtype), bound)

    def canonicalize_nans(self, x, nan=math.nan):
        """Replaces every NaN in `x` with `nan`, because arithmetic may give a NaN any sign and payload."""
        return self.propagate_bound(where(x.ne(x), nan, x), x) if x.dtype.is_float else x

    def convert(self, x, dtype):
        if x.dtype.is_complex and not dtype.is_complex:
            x = self.propagate_bound(build_op(self.random.choice(["real", "imag"]), x), x)
        if dtype.is_complex and not x.dtype.is_complex:
            return x.astype(dtype)
        return self.record_bound(x.astype(dtype), 1 if x.dtype is DType.PRED else self.get_bound(x))

    def sample_value(self, predicate=lambda x: True):
        """Returns a value in scope that satisfies `predicate`, biased toward recent ones."""
        candidates = [x for x in self.values if predicate(x)]
        require_applicable(candidates)
        if self.with_probability(0.3):
            return self.random.choice(candidates)
        return candidates[-1 - min(int(self.random.expovariate(1.2)), len(candidates) - 1)]

    def sample_array(self, max_size=math.inf):
        return self.sample_value(lambda x: x.rank and x.shape.size <= max_size)

    def sample_like(self, x):
        return self.sample_with_shape(x.dtype, x.dims)

    def sample_with_shape(self, dtype, dims):
        """Returns a value with `dtype` and `dims`, usually derived from one in scope."""
        dims = tuple(dims)
        if self.with_probability(0.75):
            for source in self.random.sample(self.values, min(len(self.values), 5)):
                if (adapted := self._adapt_shape(source, dims)) is not None:
                    return self.convert(self.propagate_bound(adapted, source), dtype)
        return self.create_value(dtype, dims)

    def _adapt_shape(self, x, dims):
        if x.dims == dims:
            return x
        if x.dims == dims[: x.rank]:
            return x.broadcast(dims, range(x.rank))
        if self.has_independent_rows and self.with_probability(0.8):
            return None
        if x.dims == dims[len(dims) - x.rank :]:
            return x.broadcast(dims, range(len(dims) - x.rank, len(dims)))
        if x.dims == dims[::-1]:
            return x.transpose(range(x.rank)[::-1])
        if x.shape.size == math.prod(dims):
            return x.reshape(dims)
        if x.rank == len(dims) and all(actual >= required for actual, required in zip(x.dims, dims, strict=True)):
            if self.with_probability(0.3):
                return build_op("dynamic-slice", x, *self.create_start_indices(x.dims), sizes=dims)
            return x.slice_with_sizes(
                [self.random.randint(0, actual - required) for actual, required in zip(x.dims, dims, strict=True)], dims
            )
        if x.rank == len(dims) and self.with_probability(0.3):
            return x.pad(
                1, [PaddingDimension(required - actual, 0) for actual, required in zip(x.dims, dims, strict=True)]
            )
        if x.shape.size > math.prod(dims) and self.with_probability(0.3):
            return x.reshape([x.shape.size]).slice([SliceDimension(1, 1 + math.prod(dims))]).reshape(dims)
        return None

    def create_generator(self):
        return np.random.default_rng(self.random.getrandbits(32))

    def create_value(self, dtype, dims):
        """Returns a value that depends on none in scope."""
        kind = self.random.random()
        if kind < 0.06 and dims and dtype is not DType.PRED and not dtype.is_complex:
            return self.record_bound(iota(dtype, dims, self.random.randrange(len(dims))), max(dims))
        is_splat = 0.06 <= kind < 0.22
        literal_dims = () if is_splat else dims
        is_small = self.with_probability(0.65)
        if is_small:
            literal = data.make_small_integer_array(
                self.create_generator(), dtype, literal_dims, with_specials=self.with_probability(0.12)
            )
        else:
            literal = data.make_full_range_array(self.create_generator(), dtype, literal_dims)
        value = constant(literal).broadcast(dims) if is_splat else self.create_input(literal)
        return self.record_bound(value, data.MAX_SMALL_VALUE if is_small else math.inf)

    def create_input(self, literal):
        """Returns a value equal to `literal`: usually an argument, which the compiler cannot constant-fold."""
        return constant(literal) if literal.size <= 24 and self.with_probability(0.15) else self.add_argument(literal)

    def add_argument(self, literal):
        raise NotImplementedError

    def create_offset(self, dtype, extent):
        """Returns a scalar index in or near range(`extent`), or occasionally far out of bounds."""
        counters = [x for x in self.values if not x.dims and x.dtype.is_integer]
        if counters and self.with_probability(0.6):
            counter = self.random.choice(counters).astype(dtype)
            return counter * self.random.choice([1, 1, 2, -1]) + self.random.randint(0, min(extent, 3))
        if self.with_probability(0.12):
            return self.add_argument(np.asarray(self.random.choice(data.make_edge_values(dtype))))
        literal = np.asarray(self.random.randint(-1, extent)).astype(dtype.numpy)
        return constant(literal) if self.with_probability(0.3) else self.add_argument(literal)

    def create_start_indices(self, dims):
        dtype = self.random.choice(data.INDEX_TYPES)
        return [full(0, dtype) if self.with_probability(0.3) else self.create_offset(dtype, extent) for extent in dims]


class EntryScope(GeneratorScope):
    def __init__(self, random, size, steps):
        super().__init__(random, size, {}, steps)
        self.arguments = {}

    def add_argument(self, literal):
        node = parameter(len(self.arguments), constant(literal).shape)
        self.arguments[node] = literal
        return HloOp(node)


class NestedScope(GeneratorScope):
    """A computation with one tuple parameter, which gains an element for each value captured from `outer`."""

    def __init__(self, outer, steps=None):
        super().__init__(outer.random, outer.size, outer.bounds, steps or outer.steps)
        self.outer, self.depth, self.has_independent_rows = outer, outer.depth + 1, outer.has_independent_rows
        self.parameter = parameter(0, Shape.make_tuple([]))
        self.outer_values, self.inner_values = [], []

    def add_tuple_element(self, x):
        node = create_instruction("get-tuple-element", self.parameter, shape=x.shape, index=len(self.outer_values))
        self.outer_values.append(x)
        self.inner_values.append(HloOp(node))
        return self.inner_values[-1]

    def capture_value(self, x):
        return self.propagate_bound(self.add_tuple_element(x), x)

    def add_argument(self, literal):
        return self.add_tuple_element(self.outer.add_argument(literal))

    def close(self, root):
        self.parameter.shape = Shape.make_tuple(x.shape for x in self.outer_values)
        return Computation((self.parameter,), root.instruction)
