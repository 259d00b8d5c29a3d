"""Dots and convolutions."""

import dataclasses
import math

from tests.fuzz import data
from tests.fuzz.scope import is_inexact, require_applicable
from tests.fuzz.steps.reductions import random_window
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import build_op, iota, where
from thunkd_server.hlo.attributes import ConvolutionDimensionNumbers, DotDimensionNumbers
from thunkd_server.hlo.shape import Shape

_MAX_MACS_PER_ELEMENT = 64  # relative to scope.size


def _build_contraction(scope, opcode, lhs, rhs, term_count, **attrs):
    shape = build_op(opcode, lhs, rhs, **attrs).shape
    require_applicable(shape.size * term_count <= _MAX_MACS_PER_ELEMENT * scope.size)
    if not is_inexact(lhs.dtype):
        widens = lhs.dtype.is_signed and lhs.dtype.bits < 32 and scope.with_probability(0.5)
        return [build_op(opcode, lhs, rhs, shape=shape.with_dtype(DType.S32) if widens else shape, **attrs)]
    lhs, rhs = scope.to_small_integers(lhs), scope.to_small_integers(rhs)
    bound = 2 * term_count * data.MAX_SMALL_VALUE**2
    if lhs.dtype.bits < 32 and scope.with_probability(0.5):
        shape = shape.with_dtype(DType.F32)
    require_applicable(bound <= data.get_max_exact_integer(DType.F32))
    product = build_op(opcode, lhs, rhs, shape=shape, **attrs)
    if bound > data.get_max_exact_integer(shape.dtype) or scope.with_probability(0.5):
        return [scope.record_bound(product + 0, bound)]  # a sum of products may give either zero
    addend = scope.to_small_integers(scope.sample_like(product)) + 0
    return [scope.record_bound(product + addend, bound + data.MAX_SMALL_VALUE)]


def generate_dot(scope):
    lhs = scope.sample_value(lambda x: x.rank and x.shape.size <= 300_000 and x.dtype is not DType.PRED)
    axes = scope.shuffle_items(range(lhs.rank))
    contracting = axes[: scope.random.choice([1, 1, 1, 1, 2, 0])]
    batch = scope.sample_subset(axes[len(contracting) :], 0.3)
    term_count = math.prod(lhs.dims[axis] for axis in contracting)
    rhs_dims = [(axis, lhs.dims[axis]) for axis in (*batch, *contracting)]
    max_extent = min(
        200, 2 * scope.size * term_count // lhs.shape.size, 4 * scope.size // math.prod(n for _, n in rhs_dims)
    )
    rhs_dims += [(None, data.random_extent(scope.random, 1, max(1, max_extent)))] * scope.with_probability(0.85)
    rhs_dims = scope.shuffle_items(rhs_dims)
    rhs_axes = {axis: index for index, (axis, _) in enumerate(rhs_dims)}
    dims = DotDimensionNumbers(
        contracting, tuple(map(rhs_axes.get, contracting)), batch, tuple(map(rhs_axes.get, batch))
    )
    rhs = scope.sample_with_shape(lhs.dtype, [extent for _, extent in rhs_dims])
    return _build_contraction(
        scope, "dot", lhs, rhs, term_count, dims=dims, precision=scope.random.choice(["default", "highest"])
    )


def _sample_matrix(scope, dtype, dims):
    """Returns a matrix, often a dynamic slice of a larger array that a library GEMM can read in place."""
    if scope.with_probability(0.25):
        return scope.to_small_integers(scope.sample_with_shape(dtype, dims))
    axis = scope.random.randrange(len(dims))
    padded_dims = (*dims[:axis], dims[axis] + scope.random.choice([1, 8, 16]), *dims[axis + 1 :])
    stack = scope.to_small_integers(scope.create_value(dtype, (3, *scope.random.choice([dims, padded_dims]))))
    starts = scope.create_start_indices(stack.dims)
    return scope.propagate_bound(build_op("dynamic-slice", stack, *starts, sizes=(1, *dims)).reshape(dims), stack)


def generate_sliced_dot(scope):
    dtype = scope.random.choice([DType.F32, DType.F32, DType.BF16, DType.F16, DType.F64])
    side = math.isqrt(min(scope.size, 50_000))
    m, n, k = (data.random_extent(scope.random, max(2, side // 3), side) for _ in range(3))
    batch = scope.sample_subset([2], 0.2)
    lhs_axis, rhs_axis = (len(batch) + scope.random.randrange(2) for _ in range(2))
    lhs = _sample_matrix(scope, dtype, (*batch, *((m, k) if lhs_axis > len(batch) else (k, m))))
    rhs = _sample_matrix(scope, dtype, (*batch, *((n, k) if rhs_axis > len(batch) else (k, n))))
    dims = DotDimensionNumbers((lhs_axis,), (rhs_axis,), (0,) * len(batch), (0,) * len(batch))
    product = build_op("dot", lhs, rhs, dims=dims)
    if scope.with_probability(0.5):
        stack = scope.sample_with_shape(dtype, (3, *batch, m, n + scope.random.choice([0, 0, 8])))
        result = build_op(
            "dynamic-update-slice", stack, product.reshape((1, *product.dims)), *scope.create_start_indices(stack.dims)
        )
    else:
        bias = scope.to_small_integers(scope.create_value(dtype, (n,))).broadcast(product.dims, [product.rank - 1])
        result = product + scope.random.choice([bias, scope.to_small_integers(scope.create_value(dtype, product.dims))])
    return [result + 0]


def generate_attention(scope):
    """The scores differ by multiples of 128, so every exponential is exactly 0 or 1."""
    require_applicable(scope.size >= 3000)
    dtype, heads = scope.random.choice([DType.F32, DType.BF16, DType.BF16, DType.F16]), scope.random.choice([1, 2, 3])
    rows, columns = (data.random_extent(scope.random, 16, min(300, 2 * math.isqrt(scope.size))) for _ in range(2))
    key_dim, value_dim = (data.random_extent(scope.random, 2, 80) for _ in range(2))
    order = scope.random.choice([(0, 1, 2), (1, 0, 2), (0, 2, 1)])
    query, key, value = (
        scope.to_finite_integers(scope.sample_with_shape(dtype, [dims[axis] for axis in order])).transpose(order)
        for dims in ((heads, rows, key_dim), (heads, columns, key_dim), (heads, columns, value_dim))
    )
    dims = (heads, rows, columns)
    scores = (
        build_op("dot", query, key, shape=Shape(DType.F32, dims), dims=DotDimensionNumbers((2,), (2,), (0,), (0,)))
        * 128
    )
    if scope.with_probability(0.6):
        distance = iota(DType.S32, dims, 2) - iota(DType.S32, dims, 1)
        mask = scope.random.choice(
            [distance <= 0, distance <= 5, (abs(distance) < 20) | (iota(DType.S32, dims, 2) > columns - 3)]
        )
        scores = where(mask, scores, -math.inf)
    row_max = scores.reduce("maximum", -math.inf, [2])
    weights = build_op("exponential", scores - row_max.broadcast(dims, (0, 1)))
    shape = Shape(DType.F32, (heads, rows, value_dim))
    result = build_op(
        "dot", weights.astype(dtype), value, shape=shape, dims=DotDimensionNumbers((2,), (1,), (0,), (0,))
    )
    return [*scope.sample_subset([row_max + 0, weights.sum([2])]), result + 0]


def generate_convolution(scope):
    image = scope.sample_value(lambda x: x.rank > 2 and x.shape.size <= 50_000 and x.dtype is not DType.PRED)
    (batch, feature, *spatial), weights, output = (scope.shuffle_items(range(image.rank)) for _ in range(3))
    dims = ConvolutionDimensionNumbers(
        batch, feature, tuple(spatial), *weights[:2], weights[2:], *output[:2], output[2:]
    )
    grouped = scope.random.choice([feature, feature, batch])
    groups = scope.random.choice([n for n in (1, 1, 1, 2, 3, image.dims[grouped]) if image.dims[grouped] % n == 0])
    feature_groups, batch_groups = (groups, 1) if grouped == feature else (1, groups)
    window = tuple(
        dataclasses.replace(random_window(scope, image.dims[axis]), reverse=scope.with_probability(0.2))
        for axis in spatial
    )
    input_features, features = image.dims[feature] // feature_groups, groups * scope.random.choice([1, 2, 3, 8, 17])
    extents = dict(zip(weights, (input_features, features, *(span.size for span in window)), strict=True))
    require_applicable(math.prod(extents.values()) <= 4 * scope.size)
    kernel = scope.sample_with_shape(image.dtype, [extents[axis] for axis in range(image.rank)])
    # Whether padding times an infinite weight is NaN is unspecified.
    kernel = scope.to_finite_integers(kernel) if image.dtype.is_float else kernel
    attrs = {"dims": dims, "window": window, "feature_groups": feature_groups, "batch_groups": batch_groups}
    return _build_contraction(scope, "convolution", image, kernel, kernel.shape.size // features, **attrs)


STEPS = {generate_dot: 4, generate_convolution: 3, generate_sliced_dot: 2.5, generate_attention: 1.5}
