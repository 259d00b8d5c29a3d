"""Loops, branches and calls."""

import numpy as np

from tests.fuzz import data
from tests.fuzz.scope import NestedScope, require_applicable
from tests.fuzz.steps import data_movement, dots, elementwise, indexing, reductions
from thunkd_proto.dtypes import DType
from thunkd_server.compiler.passes.op_builder import build_op, full, pack_tuple, trace_computation, where
from thunkd_server.hlo.shape import Shape

_MAX_DEPTH = 2


def _sample_result_like(scope, x):
    """Returns a value shaped like `x`: usually the latest such value, so that earlier steps are not dead code."""
    latest = [value for value in scope.values if value.dims == x.dims][-1:]
    return scope.convert(latest[0], x.dtype) if latest and scope.with_probability(0.6) else scope.sample_like(x)


def _build_next_state(body, state):
    results = []
    for x in state:
        kind = body.random.random()
        if kind < 0.15:  # a swap, or two elements that become one value
            results.append(body.random.choice([value for value in (*state, *results) if value.shape == x.shape]))
        else:
            result = _sample_result_like(body, x)
            results.append(elementwise.combine_values(body, x, result) if kind < 0.6 else result)
    return results


def _build_while(body, results, condition):
    """`results` replace the leading elements of the loop state; the rest pass through."""
    start = pack_tuple(body.outer_values)
    called = [
        trace_computation(lambda state: condition(*state.unpack_tuple()), [start.shape]),
        body.close(pack_tuple([*results, *body.inner_values[len(results) :]])),
    ]
    return build_op("while", start, called=called).unpack_tuple()[: len(results)]


def _sample_counter(scope, trip_count):
    """Returns an induction variable's start, step and condition for `trip_count` iterations."""
    dtype = scope.random.choice(data.INDEX_TYPES)
    first, step = scope.random.choice([(0, 1), (0, 1), (0, 1), (2, 3), (trip_count + 1, -1)])
    start = scope.add_argument(np.asarray(first, dtype.numpy)) if scope.with_probability(0.2) else full(first, dtype)
    end = first + step * trip_count
    forward = [lambda i: i < end, lambda i: i < end, lambda i: i + 1 <= end, lambda i: i + 2 < end + 2]
    conditions = [lambda i: i.ne(end), *(forward if step > 0 else [lambda i: i > end, lambda i: i >= end + 1])]
    return start, step, scope.random.choice(conditions)


def _write_to_stack(body, counter, stack, x, axis):
    """Writes a value shaped like `x` into one slice of `stack` along `axis`."""
    index = counter if body.with_probability(0.7) else body.create_offset(counter.dtype, stack.dims[axis])
    return stack.put(axis, index, _sample_result_like(body, x))


def _build_counted_loop(scope, body, arrays):
    trip_count = scope.random.choice(
        [0, 1, 2, 3, 4, 6, 7, 8, 9] if scope.size <= 12_000 and not scope.depth else [2, 3]
    )
    if scope.size <= 400 and not scope.depth and scope.with_probability(0.08):
        trip_count = 41  # still within the range of an s8 counter that steps by three
    start, step, in_range = _sample_counter(scope, trip_count)
    counter, *state = map(body.add_tuple_element, [start, *arrays])
    stacks = []
    for x in scope.sample_subset(arrays[:2], 0.4 * (arrays[0].shape.size <= 12_000)):
        axis = scope.random.choice([0, 0, 0, scope.random.randint(0, x.rank)])
        dims = (*x.dims[:axis], scope.random.choice([trip_count, trip_count, 3]) or 1, *x.dims[axis:])
        stacks.append((body.add_tuple_element(scope.sample_with_shape(x.dtype, dims)), x, axis))
    body.values += [counter, *(stack for stack, _, _ in scope.sample_subset(stacks, 0.15))]
    for x in scope.sample_subset(arrays, 0.3 * (arrays[0].shape.size <= 12_000)):
        inputs = body.capture_value(scope.sample_with_shape(x.dtype, (max(trip_count, 1), *x.dims)))
        body.values.append(body.propagate_bound(inputs.take(0, counter), inputs))
    body.values += [*(body.capture_value(scope.sample_value()) for _ in scope.sample_subset([1], 0.4)), *state]
    body.run_steps(scope.random.randint(1, 4))
    results = [
        counter + step,
        *_build_next_state(body, state),
        *(_write_to_stack(body, counter, *entry) for entry in stacks),
    ]
    is_data_dependent = scope.with_probability(0.2)

    def condition(counter, x, *_):
        return in_range(counter) & x.ne(1).reduce("or", 0, range(x.rank)) if is_data_dependent else in_range(counter)

    return _build_while(body, results, condition)[scope.with_probability(0.8) :]


def generate_coupled_loop(scope):
    require_applicable(scope.depth < _MAX_DEPTH)
    arrays = [scope.sample_value(lambda x: x.shape.size <= 50_000) for _ in range(scope.random.randint(1, 3))]
    return _build_counted_loop(scope, NestedScope(scope), arrays)


def _create_rowwise_body(scope):
    """Returns a loop body scope whose rows are independent, and its initial state."""
    require_applicable(scope.depth < _MAX_DEPTH)
    body = NestedScope(scope, scope.random.choice([_ELEMENTWISE_STEPS, _ROWWISE_STEPS]))
    body.has_independent_rows = True
    x = scope.sample_array(50_000)
    if scope.with_probability(0.6) and not scope.depth:
        width = data.random_extent(scope.random, 2, min(scope.random.choice([8, 600]), scope.size))
        rows = data.random_extent(scope.random, 1, max(1, min(scope.size, 50_000) // width))
        x = scope.sample_with_shape(x.dtype, (rows, *scope.sample_subset([2], 0.2), width))
    others = [x.dims[: scope.random.choice([x.rank, x.rank, x.rank - 1, 0])] for _ in scope.sample_subset([1, 2])]
    dtypes = [x.dtype, data.random_type(scope.random)]
    return body, [x, *(scope.sample_with_shape(scope.random.choice(dtypes), dims) for dims in others)]


def generate_independent_loop(scope):
    return _build_counted_loop(scope, *_create_rowwise_body(scope))


def generate_batched_loop(scope):
    """A while loop under vmap: each row has its own trip count, and keeps its state once that is reached."""
    body, arrays = _create_rowwise_body(scope)
    batch = arrays[0].dims[: scope.random.choice([1, 1, arrays[0].rank])]
    arrays = [x for x in arrays if x.dims[: len(batch)] == batch]
    remaining, *state = map(body.add_tuple_element, [scope.sample_with_shape(DType.S32, batch) & 7, *arrays])
    body.values += [remaining, *state]
    body.run_steps(scope.random.randint(1, 3))
    active = remaining > 0
    pairs = zip(
        [remaining - scope.random.randint(1, 2), *_build_next_state(body, state)], [remaining, *state], strict=True
    )
    results = [where(active.broadcast(old.dims, range(len(batch))), new, old) for new, old in pairs]
    return _build_while(body, results, lambda remaining, *_: (remaining > 0).reduce("or", 0, range(len(batch))))


def _build_branch(scope, inputs, examples):
    inner = NestedScope(scope)
    inner.values += map(inner.capture_value, inputs)
    inner.run_steps(scope.random.randint(0, 2))
    computation = inner.close(pack_tuple([_sample_result_like(inner, x) for x in examples]))
    return pack_tuple(inner.outer_values), computation


def generate_conditional(scope):
    require_applicable(scope.depth < _MAX_DEPTH)
    examples = [scope.sample_value() for _ in range(scope.random.randint(1, 2))]
    count = scope.random.choice([1, 2, 2, 2, 3])
    selector = scope.create_offset(DType.S32, count)
    if count == 2 and scope.with_probability(0.7):
        selector = (selector & 1).eq(0).astype(scope.random.choice([DType.PRED, DType.S32]))
    operands, branches = zip(
        *(_build_branch(scope, [scope.sample_value(), *examples], examples) for _ in range(count)), strict=True
    )
    return build_op("conditional", selector, *operands, called=branches).unpack_tuple()


def generate_repeated_call(scope):
    """One computation with two callers."""
    require_applicable(scope.depth < _MAX_DEPTH)
    x = scope.sample_value()
    inner = NestedScope(scope)
    inner.values.append(inner.add_tuple_element(x))
    inner.run_steps(2)
    called = [inner.close(_sample_result_like(inner, x))]
    once = build_op("call", pack_tuple(inner.outer_values), called=called)
    return [once, build_op("call", pack_tuple([once, *inner.outer_values[1:]]), called=called)]


def generate_scan(scope):
    x = scope.sample_value(lambda x: x.rank and min(x.dims) <= 20 and x.dtype.is_integer)
    axis = x.dims.index(min(x.dims))
    slice_shape = Shape(x.dtype, x.dims[:axis] + x.dims[axis + 1 :])
    called = [
        trace_computation(lambda item, carry: pack_tuple([carry ^ item, carry * 3 + item]), [slice_shape, slice_shape])
    ]
    attrs = {"dimension": axis, "num_carries": 1, "reverse": scope.with_probability(0.5)}
    return build_op(
        "scan", x, scope.sample_with_shape(x.dtype, slice_shape.dims), called=called, **attrs
    ).unpack_tuple()


STEPS = {
    generate_coupled_loop: 4,
    generate_independent_loop: 4,
    generate_batched_loop: 1.5,
    generate_conditional: 1.5,
    generate_repeated_call: 0.4,
    generate_scan: 0.4,
}

_ELEMENTWISE_STEPS = {
    **elementwise.STEPS,
    reductions.generate_normalization: 9,
    reductions.generate_argmax: 1,
    generate_conditional: 1,
}
# Some of these create cross-row dependencies, which the compiler must detect.
_ROWWISE_STEPS = {
    **_ELEMENTWISE_STEPS,
    **{step: weight / 3 for step, weight in (data_movement.STEPS | dots.STEPS).items()},
    data_movement.roll_rows: 6,
    data_movement.shuffle_rows: 20,
    indexing.generate_gather: 2,
    reductions.generate_reduce: 2,
    reductions.generate_reduce_window: 2,
    generate_independent_loop: 3,
}
