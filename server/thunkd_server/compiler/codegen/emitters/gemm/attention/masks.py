"""Proves that an attention mask is constant throughout a tile, and finds what the scores still depend on there."""

from collections.abc import Mapping
from dataclasses import dataclass

from thunkd_server.compiler.codegen.elemental import REINDEXING_OPCODES, ElementalIrEmitter
from thunkd_server.compiler.codegen.index import AffineExpr, AffineTerm, Index
from thunkd_server.compiler.passes.hlo_query import get_integer_limits, get_splat_value
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import ELEMENTWISE

# For each direction of a comparison, a and b such that it holds where a * (left - right) + b >= 0.
_COMPARISON_COEFFICIENTS = {"GE": (1, 0), "GT": (1, -1), "LE": (-1, 0), "LT": (-1, -1)}
_MONOTONIC_OPCODES = ("add", "subtract", "multiply", "negate", "convert", "exponential", "tanh", "select")


def _has_any_symbol(expression: AffineExpr, symbols: AffineExpr) -> bool:
    return any(_is_dependent_term(affine_term, symbols) for affine_term in expression.terms)


def _is_dependent_term(affine_term: AffineTerm, symbols: AffineExpr) -> bool:
    return affine_term in symbols.terms or (
        affine_term.dividend is not None and _has_any_symbol(affine_term.dividend, symbols)
    )


@dataclass(frozen=True)
class MaskedTileDependencies:
    """What a value depends on inside a masked tile."""

    depends_on_row: bool = False
    depends_on_column: bool = False
    score_dots: frozenset[Instruction] = frozenset()
    is_monotonic: bool = True  # in each of score_dots


class MaskAnalysis:
    def __init__(self, elemental: ElementalIrEmitter, batch: AffineExpr, row: AffineExpr, column: AffineExpr) -> None:
        """`row` and `column` are symbols that range over all score indices."""
        self._elemental, self._index, self._row, self._column = elemental, (batch, row, column), row, column
        self.mask_conditions: list[AffineExpr] = []
        """A score is masked if any of them is >= 0. They come from the first mask that `get_dependencies` found."""
        self._cache: dict[tuple[Instruction, Index], MaskedTileDependencies] = {}

    def get_dependencies(self, value: Instruction, index: Index | None = None) -> MaskedTileDependencies:
        key = (value, self._index if index is None else index)
        if key not in self._cache:
            self._cache[key] = self._compute_dependencies(*key)
        return self._cache[key]

    def _compute_dependencies(self, value: Instruction, index: Index) -> MaskedTileDependencies:
        if value.opcode in REINDEXING_OPCODES:
            return self.get_dependencies(value.operands[0], self._elemental.get_operand_index(value, index))
        if value.opcode == "dot":
            return MaskedTileDependencies(score_dots=frozenset([value]))
        if value.opcode not in ELEMENTWISE:
            coordinates = index[value.attrs["dimension"] :][:1] if value.opcode == "iota" else index
            depends_on_row, depends_on_column = (
                any(_has_any_symbol(coordinate, symbol) for coordinate in coordinates)
                for symbol in (self._row, self._column)
            )
            return MaskedTileDependencies(depends_on_row, depends_on_column)
        if value.opcode == "select" and (branch := self._find_masked_branch(value, index)):
            return self.get_dependencies(branch, index)
        operand_dependencies = [self.get_dependencies(operand, index) for operand in value.operands]
        score_dots = frozenset().union(*(dependencies.score_dots for dependencies in operand_dependencies))
        is_monotonic_op = value.opcode in _MONOTONIC_OPCODES or (
            value.opcode == "divide" and not operand_dependencies[1].score_dots
        )
        is_monotonic = (
            is_monotonic_op
            and value.shape.dtype.is_float
            and sum(len(dependencies.score_dots) for dependencies in operand_dependencies) == len(score_dots)
        )
        return MaskedTileDependencies(
            any(dependencies.depends_on_row for dependencies in operand_dependencies),
            any(dependencies.depends_on_column for dependencies in operand_dependencies),
            score_dots,
            not score_dots
            or (is_monotonic and all(dependencies.is_monotonic for dependencies in operand_dependencies)),
        )

    def _find_masked_branch(self, select: Instruction, index: Index) -> Instruction | None:
        """Returns the constant branch of `select` (the lower of two constants) if a masked tile always takes it."""
        predicate, *branches = select.operands
        constants = [
            (constant, candidate) for candidate in branches if (constant := get_splat_value(candidate)) is not None
        ]
        if not constants or not select.shape.dtype.is_float:
            return None
        branch = min(constants, key=lambda pair: pair[0])[1]
        conditions = self._derive_conditions(predicate, index, expected=branch is branches[0])
        self.mask_conditions = self.mask_conditions or conditions
        return branch if conditions and set(self.mask_conditions) <= set(conditions) else None

    def _derive_conditions(self, predicate: Instruction, index: Index, expected: bool) -> list[AffineExpr]:
        """Returns expressions such that `predicate` equals `expected` if any of them is >= 0."""
        operands = predicate.operands
        if predicate.opcode in REINDEXING_OPCODES:
            return self._derive_conditions(operands[0], self._elemental.get_operand_index(predicate, index), expected)
        if predicate.opcode == "not":
            return self._derive_conditions(operands[0], index, not expected)
        if predicate.opcode == ("or" if expected else "and"):
            return [
                condition for operand in operands for condition in self._derive_conditions(operand, index, expected)
            ]
        if predicate.opcode == "select":
            outcomes = (
                outcome
                for outcome, branch in zip((True, False), operands[1:], strict=True)
                if get_splat_value(branch) is expected
            )
            return [
                condition for outcome in outcomes for condition in self._derive_conditions(operands[0], index, outcome)
            ]
        if predicate.opcode != "compare" or predicate.attrs["direction"] not in _COMPARISON_COEFFICIENTS:
            return []
        left, right = (self._match_affine(operand, index) for operand in operands)
        if left is None or right is None:
            return []
        sign, offset = _COMPARISON_COEFFICIENTS[predicate.attrs["direction"]]
        slack = (left - right) * sign + offset
        condition = slack if expected else slack * -1 - 1
        return [condition] if condition.high >= 0 else []

    def _match_affine(self, value: Instruction, index: Index) -> AffineExpr | None:
        """Returns the integer `value` as an affine expression of `index`, or None if it is not one or may overflow."""
        if not value.shape.dtype.is_integer:
            return None
        if value.opcode in REINDEXING_OPCODES:
            return self._match_affine(value.operands[0], self._elemental.get_operand_index(value, index))
        operands = [self._match_affine(operand, index) for operand in value.operands]
        match value.opcode, operands:
            case "iota", _:
                result = index[value.attrs["dimension"]]
            case "constant", _:
                result = AffineExpr(get_splat_value(value))
            case "convert", [AffineExpr() as converted]:
                result = converted
            case "add" | "subtract", [AffineExpr() as left, AffineExpr() as right]:
                result = left + right if value.opcode == "add" else left - right
            case _:
                return None
        low, high = get_integer_limits(value.shape.dtype)
        return result if low <= result.low and result.high <= high else None


def get_lower_bound(
    expression: AffineExpr, substitutions: Mapping[AffineTerm, AffineExpr], free_symbols: AffineExpr
) -> AffineExpr:
    """Returns a lower bound of `expression`, after `substitutions`, over the ranges of `free_symbols`."""
    return _minimize_expression(_substitute_symbols(expression, substitutions), free_symbols)


def _substitute_symbols(expression: AffineExpr, substitutions: Mapping[AffineTerm, AffineExpr]) -> AffineExpr:
    total = AffineExpr(expression.constant)
    for affine_term, coefficient in expression.terms.items():
        if affine_term.dividend is None:
            total += substitutions.get(affine_term, AffineExpr(0, {affine_term: 1})) * coefficient
        else:
            total += (
                divmod(_substitute_symbols(affine_term.dividend, substitutions), affine_term.divisor)[
                    affine_term.is_remainder
                ]
                * coefficient
            )
    return total


def _minimize_expression(expression: AffineExpr, free_symbols: AffineExpr) -> AffineExpr:
    total = AffineExpr(expression.constant)
    for affine_term, coefficient in expression.terms.items():
        term, sign = AffineExpr(0, {affine_term: coefficient}), 1 if coefficient > 0 else -1
        if not _is_dependent_term(affine_term, free_symbols):
            total += term
        elif affine_term.dividend is None or affine_term.is_remainder:
            total += term.low
        else:
            total += (
                _minimize_expression(affine_term.dividend * sign, free_symbols)
                * sign
                // affine_term.divisor
                * coefficient
            )
    return total
