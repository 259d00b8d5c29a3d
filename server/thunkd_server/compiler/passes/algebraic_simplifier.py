"""Expansion, algebraic simplification, constant folding and common subexpression elimination, in one traversal."""

from collections.abc import Hashable, Mapping

from thunkd_server.compiler.passes import tuple_flattener
from thunkd_server.compiler.passes.expanders import (
    batch_norm_expander,
    collective_expander,
    complex_expander,
    control_flow,
    custom_call_expander,
    dot_expander,
    elementwise_expander,
    narrow_sums,
    rng_bit_generator,
    select_and_scatter_expander,
)
from thunkd_server.compiler.passes.hlo_query import (
    CONTROL_FLOW_OPCODES,
    SCALAR_CALLER_OPCODES,
    create_unsupported_error,
    is_scalar_computation,
)
from thunkd_server.compiler.passes.rewriter import Rewriter, RuleSet, apply_rules, clone_computation
from thunkd_server.compiler.passes.scalarization import scalarize
from thunkd_server.compiler.passes.simplify import (
    conditional_simplifier,
    constant_folding,
    data_movement,
    dot_simplifier,
    elementwise_simplifier,
    indexing_simplifier,
    reduction_simplifier,
    zero_sized_elimination,
)
from thunkd_server.compiler.passes.simplify.single_user_rewrites import find_single_user_rewrites
from thunkd_server.compiler.passes.simplify.value_range import ValueRange, find_range_rewrites
from thunkd_server.hlo.fingerprint import get_computation_key
from thunkd_server.hlo.ir import Computation, Instruction, Module

# Order matters: each set may assume that no rule of an earlier set matched.
_EARLY_RULES = tuple_flattener.RULES + zero_sized_elimination.RULES + dot_expander.RULES + complex_expander.RULES
_EXPANSION_RULES = sum(
    (
        rule_module.RULES
        for rule_module in (
            elementwise_expander,
            control_flow,
            select_and_scatter_expander,
            batch_norm_expander,
            rng_bit_generator,
            collective_expander,
            custom_call_expander,
        )
    ),
    RuleSet(),
)
_SIMPLIFICATION_RULES = sum(
    (
        rule_module.RULES
        for rule_module in (
            elementwise_simplifier,
            data_movement,
            indexing_simplifier,
            reduction_simplifier,
            dot_simplifier,
            conditional_simplifier,
        )
    ),
    RuleSet(),
)

# A tuple must keep a single user; control flow owns its computations; the others can differ with equal operands.
_NO_CSE_OPCODES = frozenset({"parameter", "tuple", "while", "conditional", "rng"})
_MAX_CSE_LITERAL_BYTES = 1 << 16

_BARRIER_RULES = tuple_flattener.RULES + RuleSet({"opt-barrier": [control_flow.forward_operand]})


def _get_cse_key(instruction: Instruction) -> Hashable | None:
    """Returns a key that is equal for instructions that compute the same value from the same operands."""
    opcode, shape, attrs = instruction.opcode, instruction.shape, instruction.attrs
    if opcode in _NO_CSE_OPCODES or (opcode == "custom-call" and attrs["has_side_effect"]):
        return None
    if opcode == "constant":
        literal = attrs["literal"]
        return shape.dtype, shape.dims, literal.tobytes() if literal.nbytes <= _MAX_CSE_LITERAL_BYTES else id(literal)
    attribute_key = frozenset(attrs.items()) if attrs else None
    return opcode, instruction.operands, shape.dtype, shape.dims, shape.elements, attribute_key, instruction.called


class AlgebraicSimplifier:
    """Simplifies the computations of one module, and deduplicates equal reducers, comparators and combiners."""

    def __init__(self, max_folded_bytes: int) -> None:
        deduplication_rules = RuleSet({opcode: [self._deduplicate_callees] for opcode in SCALAR_CALLER_OPCODES})
        expansions = _EARLY_RULES + deduplication_rules + narrow_sums.BEFORE_EXPANSION + _EXPANSION_RULES
        self.rules = (
            expansions
            + constant_folding.build_folding_rules(max_folded_bytes)
            + _SIMPLIFICATION_RULES
            + narrow_sums.AFTER_SIMPLIFICATION
        )
        self._scalar_rules = conditional_simplifier.SCALAR_RULES + self.rules + _BARRIER_RULES
        self._computations_by_key: dict[Hashable, Computation] = {}
        self._canonical_callees: dict[Computation, Computation] = {}

    def run(
        self,
        computation: Computation,
        rules: RuleSet | None = None,
        ranges: Mapping[Instruction, ValueRange] | None = None,
    ) -> bool:
        """Simplifies `computation`, but not its while bodies or branches. `ranges` bounds its parameters."""
        changed = apply_rules(computation, rules or self.rules, _get_cse_key)
        instructions = computation.get_instructions()
        if replacements := find_range_rewrites(instructions, ranges or {}) | find_single_user_rewrites(instructions):
            changed |= Rewriter(self.rules, _get_cse_key).run(computation, replacements)
        return changed

    def _deduplicate_callees(self, instruction: Instruction) -> Instruction | None:
        called = tuple(self._get_canonical_callee(callee, instruction) for callee in instruction.called)
        if called == instruction.called:
            return None
        replacement = instruction.with_operands(instruction.operands)
        replacement.called = called
        return replacement

    def _get_canonical_callee(self, callee: Computation, caller: Instruction) -> Computation:
        if callee not in self._canonical_callees:
            key = get_computation_key(callee)
            if key not in self._computations_by_key:
                simplified = clone_computation(callee)
                apply_rules(simplified, self._scalar_rules, _get_cse_key)
                if not is_scalar_computation(simplified):
                    simplified = scalarize(simplified, caller)
                    apply_rules(simplified, self._scalar_rules, _get_cse_key)
                if not is_scalar_computation(simplified):
                    raise create_unsupported_error(
                        caller, f"{callee.name!r} may hold only elementwise operations on scalars"
                    )
                self._computations_by_key[key] = self._computations_by_key.setdefault(
                    get_computation_key(simplified), simplified
                )
                self._canonical_callees[self._computations_by_key[key]] = self._computations_by_key[key]
            self._canonical_callees[callee] = self._computations_by_key[key]
        return self._canonical_callees[callee]


def simplify_module(module: Module, max_folded_bytes: int) -> bool:
    simplifier, worklist, changed = AlgebraicSimplifier(max_folded_bytes), [module.entry], False
    while worklist:  # callers first, since expansions create loops
        computation = worklist.pop()
        changed |= simplifier.run(computation)
        for instruction in computation.get_instructions():
            if instruction.opcode in CONTROL_FLOW_OPCODES:
                worklist += instruction.called
    return changed


def remove_barriers(module: Module) -> bool:
    """Must run late: until then, opt-barrier prevents CSE from merging rematerialized values with the originals."""
    changed = False
    for computation in module.get_computations():
        if any(instruction.opcode == "opt-barrier" for instruction in computation.get_instructions()):
            changed |= apply_rules(computation, _BARRIER_RULES)
    return changed
