"""Reductions, windows, scans and sorts."""

import math

import ml_dtypes

from tests.fuzz import data
from tests.fuzz.scope import is_inexact, require_applicable
from tests.fuzz.steps.elementwise import combine_values
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import build_op, full, iota, pack_tuple, trace_scalar_computation, where
from thunkd_server.hlo.attributes import WindowDimension


def _list_commutative_opcodes(dtype):
    if dtype is DType.PRED:
        return ["and", "or", "xor"]
    extras = ["multiply", "and", "or", "xor"] if dtype.is_integer else []
    return ["add"] if dtype.is_complex else ["add", "add", "add", "maximum", "minimum", *extras]


COMMUTATIVE_OPCODES = {dtype: _list_commutative_opcodes(dtype) for dtype in data.ALL_TYPES}


def _make_identity(opcode, dtype):
    if opcode in ("maximum", "minimum"):
        limits = (ml_dtypes.iinfo if dtype.is_integer else ml_dtypes.finfo)(dtype.numpy)
        if dtype.is_float and dtype is not DType.F8E4M3FN:
            return full(-math.inf if opcode == "maximum" else math.inf, dtype)
        return full(limits.min if opcode == "maximum" else limits.max, dtype)
    return full({"multiply": 1, "and": -1}.get(opcode, 0), dtype)


def build_reducer(opcodes, dtypes):
    def function(*values):
        results = [build_op(opcode, *values[index :: len(opcodes)]) for index, opcode in enumerate(opcodes)]
        return pack_tuple(results) if len(results) > 1 else results[0]

    return trace_scalar_computation(function, dtypes * 2)


def make_exactly_summable(scope, x, count):
    """`x`, or a value like it, of which any `count` elements have an exact sum."""
    return scope.to_small_integers(x, data.get_max_exact_integer(x.dtype) // count) if is_inexact(x.dtype) else x


def _build_reduction(scope, opcode, x, count, **attrs):
    """A reduce or reduce-window that combines up to `count` elements, of one array or of several."""
    arrays = [
        x,
        *(scope.sample_with_shape(data.random_type(scope.random), x.dims) for _ in scope.sample_subset([1, 2], 0.07)),
    ]
    opcodes = [scope.random.choice(COMMUTATIVE_OPCODES[x.dtype]) for x in arrays]
    for index, array in enumerate(arrays):
        if opcodes[index] == "add":
            if array.dtype.is_float and data.get_max_exact_integer(array.dtype) <= count:
                array = scope.convert(array, DType.F32)
            arrays[index] = make_exactly_summable(scope, array, count + 1)
    initial = [_make_identity(reducer_opcode, x.dtype) for reducer_opcode, x in zip(opcodes, arrays, strict=True)]
    has_identity = len(arrays) > 1 or x.dtype.is_complex or scope.with_probability(0.85)
    if not has_identity:
        initial = [make_exactly_summable(scope, scope.sample_with_shape(arrays[0].dtype, ()), count + 1)]
    results = build_op(
        opcode, *arrays, *initial, called=[build_reducer(opcodes, [x.dtype for x in arrays])], **attrs
    ).unpack_tuple()
    if has_identity and opcodes[0] == "add":
        scope.record_bound(results[0], count * scope.get_bound(arrays[0]))
    return results


def _reduce_over(scope, x, axes):
    return _build_reduction(scope, "reduce", x, math.prod(x.dims[axis] for axis in axes), dimensions=tuple(axes))


def _sample_axes(scope, x):
    return scope.random.choice(
        [scope.sample_subset(range(x.rank)) or [0], [x.rank - 1], [scope.random.randrange(x.rank)]]
    )


def generate_reduce(scope):
    x = scope.sample_array()
    return _reduce_over(scope, x, _sample_axes(scope, x))


def sum_narrow_floats(scope):
    """A sum far beyond the integers that its type holds. It is exact in f32, so it must be the f64 sum rounded once."""
    x = scope.sample_array(300_000)
    dtype, axis = scope.random.choice([DType.BF16, DType.F16, DType.F8E5M2]), x.dims.index(max(x.dims))
    terms = (scope.convert(x, DType.S32) & 3).astype(dtype)
    if scope.with_probability(0.5):
        opcode, attrs = "reduce", {"dimensions": (axis,)}
    else:
        window = [WindowDimension(1)] * x.rank
        window[axis] = WindowDimension(x.dims[axis], 1, scope.random.choice([0, x.dims[axis] - 1]))
        opcode, attrs = "reduce-window", {"window": tuple(window)}
    return [build_op(opcode, terms, full(0, dtype), called=[build_reducer(["add"], [dtype])], **attrs)]


def generate_sibling_reduces(scope):
    x = scope.sample_array()
    axes, other = _sample_axes(scope, x), combine_values(scope, x, scope.sample_like(x))
    return [*scope.sample_subset([other]), *_reduce_over(scope, x, axes), *_reduce_over(scope, other, axes)]


def generate_row_column_reduces(scope):
    """Reduces over both rows and columns, as the gradient of a normalization does."""
    x = scope.sample_value(lambda x: x.rank == 2)
    (totals, *_) = _reduce_over(scope, x, [1])
    y = combine_values(scope, x, scope.convert(scope.propagate_bound(totals.broadcast(x.dims, [0]), totals), x.dtype))
    return [*_reduce_over(scope, scope.random.choice([x, y]), [0]), *_reduce_over(scope, x, [0]), y]


def generate_normalization(scope):
    """Reduces, then broadcasts the result and combines it with the operand, as softmax does."""
    x = scope.sample_array()
    axes = [x.rank - 1] if scope.has_independent_rows or scope.with_probability(0.5) else _sample_axes(scope, x)
    totals = []
    for _ in range(scope.random.choice([1, 1, 2])):
        totals.append(_reduce_over(scope, x, axes)[0])
        broadcast_total = totals[-1].broadcast(x.dims, [axis for axis in range(x.rank) if axis not in axes])
        x = combine_values(scope, x, scope.convert(scope.propagate_bound(broadcast_total, totals[-1]), x.dtype))
    return [*totals, x]


def generate_argmax(scope):
    x = scope.sample_value(lambda x: x.rank and (x.dtype.is_float or x.dtype.is_integer))
    axis = x.rank - 1 if scope.has_independent_rows else scope.random.randrange(x.rank)
    x = scope.canonicalize_nans(x, 1)

    def select_larger(value, index, other, other_index):
        is_larger = (value > other) | (value.eq(other) & (index < other_index))
        return pack_tuple([where(is_larger, value, other), where(is_larger, index, other_index)])

    operands = (x, iota(DType.S32, x.dims, axis), _make_identity("maximum", x.dtype), full(2**31 - 1, DType.S32))
    called = [trace_scalar_computation(select_larger, [x.dtype, DType.S32] * 2)]
    return build_op("reduce", *operands, called=called, dimensions=(axis,)).unpack_tuple()[
        scope.with_probability(0.5) :
    ]


def random_window(scope, extent, dilates=True):
    choice = scope.random.choice
    size = choice([1, 2, 2, 3, 3, 5])
    dilations = (choice([1, 1, 1, 2, 3]) if dilates else 1 for _ in range(2))
    window = WindowDimension(
        size, choice([1, 1, 2, 3]), *(choice([0, 0, 1, 2, -dilates]) for _ in range(2)), *dilations
    )
    padded = (extent - 1) * window.base_dilation + window.low + window.high
    return window if padded >= (size - 1) * window.window_dilation else WindowDimension(1)


def _sample_window(scope, x, dilates=True):
    window_axes = scope.random.sample(range(x.rank), min(x.rank, scope.random.randint(1, 2)))
    return tuple(
        random_window(scope, extent, dilates) if axis in window_axes else WindowDimension(1)
        for axis, extent in enumerate(x.dims)
    )


def generate_reduce_window(scope):
    x = scope.sample_array(300_000)
    window = _sample_window(scope, x)
    return _build_reduction(scope, "reduce-window", x, math.prod(span.size for span in window), window=window)


def generate_cumulative_reduction(scope):
    x = scope.sample_array(300_000)
    axis = scope.random.randrange(x.rank)
    length, window = x.dims[axis], [WindowDimension(1)] * x.rank
    window[axis] = WindowDimension(length, 1, *scope.shuffle_items([length - 1, 0]))
    return _build_reduction(scope, "reduce-window", x, length, window=tuple(window))


def generate_select_and_scatter(scope):
    x = scope.sample_value(lambda x: x.rank and x.shape.size <= 12_000 and (x.dtype.is_float or x.dtype.is_integer))
    x, window = scope.canonicalize_nans(x, 0), _sample_window(scope, x, dilates=False)
    add, zero = build_reducer(["add"], [x.dtype]), full(0, x.dtype)
    source = scope.sample_like(build_op("reduce-window", x, zero, called=[add], window=window))
    source = make_exactly_summable(scope, source, math.prod(span.size for span in window))
    select = trace_scalar_computation(lambda a, b: a >= b, [x.dtype] * 2)
    return [build_op("select-and-scatter", x, source, zero, called=[select, add], window=window)]


def generate_sort(scope):
    x = scope.sample_value(lambda x: x.rank and x.shape.size <= 50_000 and not x.dtype.is_complex)
    direction, total_order = scope.random.choice(["LT", "GT"]), x.dtype.is_float and scope.with_probability(0.6)
    axis = scope.random.choice([x.rank - 1, scope.random.randrange(x.rank), x.dims.index(max(x.dims))])
    arrays = [scope.canonicalize_nans(x, math.nan if total_order else 2)]
    arrays += scope.sample_subset(
        [iota(DType.S32, x.dims, axis), scope.sample_with_shape(data.random_type(scope.random), x.dims)]
    )
    has_second_key = len(arrays) > 1 and arrays[1].dtype.is_integer and scope.with_probability(0.4)

    def precedes(a, b, *others):
        first = build_op("compare", a, b, direction=direction, total_order=total_order)
        if not has_second_key:
            return first
        return first | (build_op("compare", a, b, direction="EQ", total_order=total_order) & (others[0] > others[1]))

    called = [trace_scalar_computation(precedes, [array.dtype for array in arrays for _ in range(2)])]
    results = build_op("sort", *arrays, called=called, dimension=axis, is_stable=True).unpack_tuple()
    if scope.with_probability(0.2):
        results = [result.slice_dim(axis, 0, min(5, x.dims[axis])) for result in results]
    return results[scope.random.randrange(len(results)) :]


def generate_top_k(scope):
    x = scope.sample_value(lambda x: x.rank and x.shape.size <= 300_000 and not x.dtype.is_complex)
    require_applicable(x.dims[-1] > 1)
    k = data.random_extent(scope.random, 1, x.dims[-1])
    return scope.shuffle_items(
        build_op("topk", scope.canonicalize_nans(x), k=k, largest=scope.with_probability(0.7)).unpack_tuple()
    )


STEPS = {
    generate_reduce: 7,
    sum_narrow_floats: 2,
    generate_sibling_reduces: 3,
    generate_row_column_reduces: 2,
    generate_normalization: 5,
    generate_argmax: 1.5,
    generate_reduce_window: 2.5,
    generate_cumulative_reduction: 2,
    generate_select_and_scatter: 0.6,
    generate_sort: 2,
    generate_top_k: 1,
}
