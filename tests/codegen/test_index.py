"""Simplified index expressions have the values, bounds and alignment of the original arithmetic."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from thunkd_server.compiler.codegen.builder import IRBuilder
from thunkd_server.compiler.codegen.index import (
    AffineExpr,
    delinearize_index,
    get_index_type,
    linearize_index,
    make_ramp,
    make_symbol,
)

EXTENTS = {"%a": 7, "%b": 12, "%c": 4}


def make_variable(name, extent):
    return make_symbol(IRBuilder().get_named_value(name, "i32"), extent)


def evaluate_expression(expression, point):
    total = expression.constant
    for term, coefficient in expression.terms.items():
        if term.dividend is None:
            total += coefficient * point[term.value.text]
            continue
        dividend = evaluate_expression(term.dividend, point)
        assert dividend >= 0, "the emitted division is unsigned"
        total += coefficient * divmod(dividend, term.divisor)[term.is_remainder]
    return total


def build_expression(tree, build_leaf):
    match tree:
        case ("+", left, right):
            return build_expression(left, build_leaf) + build_expression(right, build_leaf)
        case ("*", operand, constant):
            return build_expression(operand, build_leaf) * constant
        case ("//", operand, constant):
            return build_expression(operand, build_leaf) // constant
        case ("%", operand, constant):
            return build_expression(operand, build_leaf) % constant
    return build_leaf(tree)


trees = st.recursive(
    st.sampled_from(list(EXTENTS)) | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.just("+"), inner, inner)
        | st.tuples(st.just("*"), inner, st.sampled_from([-4, -1, 2, 3, 4, 12, 24]))
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([1, 2, 3, 4, 6, 8, 12, 48]))
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(trees, st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=3))
def test_simplifying_keeps_the_value(tree, inner_dims):
    expression = build_expression(
        tree, lambda leaf: make_variable(leaf, EXTENTS[leaf]) if leaf in EXTENTS else AffineExpr(leaf)
    )
    dims = (1000, *inner_dims)
    rejoined = linearize_index(delinearize_index(expression, dims), dims)
    for values in itertools.product(*map(range, EXTENTS.values())):
        point = dict(zip(EXTENTS, values, strict=True))
        expected = build_expression(tree, lambda leaf, point=point: point.get(leaf, leaf))
        assert evaluate_expression(expression, point) == evaluate_expression(rejoined, point) == expected
        assert expression.low <= expected <= expression.high
        assert math.gcd(expected, expression.alignment) == expression.alignment


def test_a_reshape_and_its_inverse_cost_nothing():
    linear_index = make_variable("%i", 6 * 35 * 11)
    assert linearize_index(delinearize_index(linear_index, (6, 35, 11)), (6, 35, 11)) == linear_index


def test_a_vector_inside_a_row_stays_contiguous_and_aligned():
    row, column = delinearize_index(make_variable("%i", 1000) * 4 + make_ramp(4), (50, 80))
    start, stride = column.match_ramp()
    assert (row.vector_width, stride, start.alignment) == (1, 1, 4)


def test_width_follows_the_range():
    assert [get_index_type(0, 2**31 - 1), get_index_type(0, 2**31)] == ["i32", "i64"]
