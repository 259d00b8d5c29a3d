"""Affine index expressions: sums of bounded integers, with division and remainder by constants.

Expressions are stored in canonical form and simplified by their ranges. That shows which accesses are contiguous and
aligned, removes the divisions that reshapes introduce, and selects 32-bit arithmetic wherever the range allows.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.codegen.builder import IRBuilder, Value

_MAX_KEY_LENGTH = 256  # each reshape of a transposed array would multiply its length


@dataclass(frozen=True, slots=True)
class AffineTerm:
    """A symbol, or the quotient or remainder of a non-negative expression. Never negative."""

    key: str  # canonical text; equal keys mean equal values
    high: int
    vector_width: int
    value: Value | None = None
    is_ramp: bool = False  # lane i holds the scalar `value` (or zero) plus i
    dividend: "AffineExpr | None" = None
    divisor: int = 0
    is_remainder: bool = False

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AffineTerm) and self.key == other.key


class AffineExpr:
    """constant + the sum of coefficient * term, between `low` and `high` inclusive."""

    __slots__ = ("constant", "high", "key", "low", "terms", "vector_width")

    def __init__(self, constant: int = 0, terms: dict[AffineTerm, int] | None = None) -> None:
        self.constant = self.low = self.high = constant
        self.terms = terms or {}
        self.vector_width = 1
        term_keys = []
        for term, coefficient in self.terms.items():
            if coefficient > 0:
                self.high += coefficient * term.high
            else:
                self.low += coefficient * term.high
            self.vector_width = max(self.vector_width, term.vector_width)
            term_keys.append(f"{coefficient}*{term.key}")
        term_keys.sort()
        self.key = f"{constant}+{'+'.join(term_keys)}"

    def __repr__(self) -> str:
        return self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AffineExpr) and self.key == other.key

    def __add__(self, other: "AffineExpr | int") -> "AffineExpr":
        if isinstance(other, int):
            return AffineExpr(self.constant + other, self.terms) if other else self
        return sum_weighted(((self, 1), (other, 1)))

    def __sub__(self, other: "AffineExpr | int") -> "AffineExpr":
        return self + other * -1

    def __mul__(self, factor: int) -> "AffineExpr":
        return self if factor == 1 else sum_weighted(((self, factor),))

    def __floordiv__(self, divisor: int) -> "AffineExpr":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "AffineExpr":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["AffineExpr", "AffineExpr"]:
        if divisor == 1:
            return self, ZERO
        exact_quotient, residual = self._split_by_factor(divisor)
        carry = residual.low // divisor
        exact_quotient, residual = exact_quotient + carry, residual - carry * divisor
        if residual.high < divisor:
            return exact_quotient, residual
        quotient, remainder = _build_divmod(residual, divisor)
        return exact_quotient + quotient, remainder

    def _split_by_factor(self, factor: int) -> tuple["AffineExpr", "AffineExpr"]:
        """(a, b) with self = a * factor + b, where a has the terms that `factor` divides."""
        multiples = {
            term: coefficient // factor for term, coefficient in self.terms.items() if coefficient % factor == 0
        }
        others = {term: coefficient for term, coefficient in self.terms.items() if coefficient % factor}
        return AffineExpr(self.constant // factor, multiples), AffineExpr(self.constant % factor, others)

    @property
    def alignment(self) -> int:
        """A known divisor of the value; 0 if the value is zero."""
        return math.gcd(self.constant, *self.terms.values())

    def match_ramp(self) -> "tuple[AffineExpr, int] | None":
        """(start, stride) if lane i holds start + i * stride."""
        varying = [term for term in self.terms if term.vector_width > 1]
        if not varying:
            return self, 0
        if len(varying) > 1 or not varying[0].is_ramp:
            return None
        ramp, terms = varying[0], dict(self.terms)
        stride = terms.pop(ramp)
        start = AffineExpr(self.constant, terms)
        return (start + make_symbol(ramp.value, ramp.high + 1) * stride if ramp.value else start), stride

    def match_lane_offsets(self) -> "tuple[AffineExpr, list[int]] | None":
        """(start, offsets) if lane i holds start + offsets[i], as in a strided or interleaved access."""
        if ramp := self.match_ramp():
            return ramp[0], [lane * ramp[1] for lane in range(self.vector_width)]
        offsets = _get_lane_values(
            AffineExpr(0, {term: coefficient for term, coefficient in self.terms.items() if term.vector_width > 1})
        )
        scalar_terms = {term: coefficient for term, coefficient in self.terms.items() if term.vector_width == 1}
        return None if offsets is None else (AffineExpr(self.constant, scalar_terms), offsets)

    def emit(self, builder: IRBuilder, element_type: str = "") -> Value:
        """Emits the value as `element_type`: by default i32 if its range allows, otherwise i64."""
        element_type = element_type or get_index_type(self.low, self.high)
        values = [
            (_emit_term(builder, affine_term).resize(element_type), weight)
            for affine_term, weight in self.terms.items()
        ]
        # Outer and scalar terms first, so that their partial sum is hoisted out of the inner loops.
        values.sort(key=lambda summand: (summand[0].vector_width, summand[0].scope.depth))
        total = None
        for value, coefficient in values:
            summand = value if coefficient == 1 else value * coefficient
            total = total + summand if total else summand
        if total is None:
            return builder.constant(element_type, self.constant)
        return total + self.constant if self.constant else total


ZERO = AffineExpr()
Index = tuple[AffineExpr, ...]


def get_index_type(low: int, high: int) -> str:
    return "i32" if low >= -(2**31) and high < 2**31 else "i64"


def _from_term(term: AffineTerm) -> AffineExpr:
    return AffineExpr(0, {term: 1}) if term.high else ZERO


def make_symbol(value: Value, extent: int) -> AffineExpr:
    """Wraps `value`, which must be in range(`extent`) wherever the result is used."""
    return _from_term(AffineTerm(f"{value.text}<{extent}", extent - 1, value.vector_width, value))


def make_ramp(vector_width: int) -> AffineExpr:
    """Returns the vector 0, 1, ..., `vector_width` - 1."""
    return _from_term(AffineTerm(f"lane<{vector_width}", vector_width - 1, vector_width, is_ramp=True))


def make_masked_ramp(start: Value, vector_width: int, extent: int) -> AffineExpr:
    """Returns the vector `start`, `start` + 1, ..., for use under a mask that keeps the lanes below `extent`."""
    return _from_term(
        AffineTerm(f"{start.text}+lane{vector_width}<{extent}", extent - 1, vector_width, start, is_ramp=True)
    )


def sum_weighted(weighted_expressions: Iterable[tuple[AffineExpr, int]]) -> AffineExpr:
    constant = 0
    terms: dict[AffineTerm, int] = {}
    for expression, weight in weighted_expressions:
        constant += expression.constant * weight
        for term, coefficient in expression.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * weight
    return AffineExpr(constant, {term: coefficient for term, coefficient in terms.items() if coefficient})


def _build_divmod(dividend: AffineExpr, divisor: int) -> tuple[AffineExpr, AffineExpr]:
    """Quotient and remainder of a non-negative expression that has no term which `divisor` divides."""
    factors = {math.gcd(coefficient, divisor) for coefficient in dividend.terms.values()} - {1}
    for factor in sorted(factors, reverse=True):
        high_part, low_part = dividend._split_by_factor(factor)
        if low_part.low >= 0 and low_part.high < factor:  # low_part never carries
            quotient, remainder = divmod(high_part, divisor // factor)
            return quotient, remainder * factor + low_part
    key, vector_width = dividend.key, dividend.vector_width
    if len(key) > _MAX_KEY_LENGTH:
        key = hashlib.sha256(key.encode()).hexdigest()
    quotient = _from_term(
        AffineTerm(f"({key})/{divisor}", dividend.high // divisor, vector_width, None, False, dividend, divisor)
    )
    remainder = _from_term(
        AffineTerm(f"({key})%{divisor}", divisor - 1, vector_width, None, False, dividend, divisor, True)
    )
    if dividend.constant == 0 and list(dividend.terms.values()) == [1]:
        (inner,) = dividend.terms
        if inner.dividend and not inner.is_remainder:
            return inner.dividend // (inner.divisor * divisor), remainder
        if inner.dividend and inner.divisor % divisor == 0:
            inner_quotient, inner_remainder = divmod(inner.dividend, divisor)
            return inner_quotient % (inner.divisor // divisor), inner_remainder
    return quotient, remainder


def _recombine_divmod(expression: AffineExpr) -> AffineExpr | None:
    """Undoes one split of x into x // c and x % c, if there is one."""
    for term, weight in expression.terms.items():
        if term.dividend is None or not term.is_remainder:
            continue
        quotient, step = term.dividend // term.divisor, weight * term.divisor
        if quotient.terms and all(
            expression.terms.get(quotient_term) == coefficient * step
            for quotient_term, coefficient in quotient.terms.items()
        ):
            return sum_weighted(
                ((expression, 1), (_from_term(term), -weight), (quotient, -step), (term.dividend, weight))
            )
        for other, other_weight in expression.terms.items():
            if other_weight == step and other.is_remainder and other.dividend == quotient:
                joined = term.dividend % (term.divisor * other.divisor)
                return sum_weighted(
                    ((expression, 1), (_from_term(term), -weight), (_from_term(other), -step), (joined, weight))
                )
    return None


def linearize_index(index: Sequence[AffineExpr], dims: Sequence[int]) -> AffineExpr:
    """Returns the row-major linear index of `index` in an array of `dims`."""
    if len(index) == 1:
        return index[0]
    weighted_coordinates, stride = [], 1
    for coordinate, extent in zip(reversed(index), reversed(dims), strict=True):
        weighted_coordinates.append((coordinate, stride))
        stride *= extent
    linear_index = sum_weighted(weighted_coordinates)
    while simplified := _recombine_divmod(linear_index):
        linear_index = simplified
    return linear_index


def delinearize_index(linear_index: AffineExpr, dims: Sequence[int]) -> Index:
    """Returns the multidimensional index of `linear_index`, which must be in range wherever the result is used."""
    index = [ZERO] * len(dims)
    non_unit_axes = [axis for axis, extent in enumerate(dims) if extent != 1]
    for axis in reversed(non_unit_axes[1:]):
        linear_index, index[axis] = divmod(linear_index, dims[axis])
    if non_unit_axes:
        index[non_unit_axes[0]] = linear_index
    return tuple(index)


def is_below(builder: IRBuilder, expression: AffineExpr, bound: int) -> Value | bool:
    """Returns `expression` < `bound`: a constant if the range decides it, a scalar if it is uniform across lanes."""
    if expression.high < bound or expression.low >= bound:
        return expression.high < bound
    if expression.vector_width > 1:
        coarse = (expression - bound) // expression.vector_width
        if coarse.vector_width == 1:
            return is_below(builder, coarse, 0)
    return expression.emit(builder) < bound


@functools.lru_cache(64)
def _get_lane_values(expression: AffineExpr) -> list[int] | None:
    """Returns the value of each lane, or None unless it depends on the lane index alone."""
    values = [expression.constant] * expression.vector_width
    for term, coefficient in expression.terms.items():
        if term.is_ramp and term.value is None:
            term_values = list(range(term.vector_width))
        elif term.dividend and term.vector_width > 1 and (dividends := _get_lane_values(term.dividend)):
            term_values = [divmod(lane_value, term.divisor)[term.is_remainder] for lane_value in dividends]
        else:
            return None
        values = [value + coefficient * lane_value for value, lane_value in zip(values, term_values, strict=True)]
    return values


def _emit_term(builder: IRBuilder, term: AffineTerm) -> Value:
    if term.dividend:
        value = builder.index_term_cache.get(term.key)
        if value is None or not value.scope.is_open:
            value = builder.emit_binary(
                "urem" if term.is_remainder else "udiv", term.dividend.emit(builder), term.divisor
            )
            value = builder.index_term_cache[term.key] = value.resize(get_index_type(0, term.high))
        return value
    if term.is_ramp:
        lane_offsets = builder.vector_constant(
            term.value.element_type if term.value else "i32", range(term.vector_width)
        )
        return term.value + lane_offsets if term.value else lane_offsets
    assert term.value
    return term.value
