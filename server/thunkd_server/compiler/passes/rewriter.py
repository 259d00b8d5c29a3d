"""The pattern rewriter through which passes edit a computation: a post-order traversal that applies rules.

A rule receives an instruction whose operands are already rewritten, and returns a replacement of the same shape or
None. Replacements are rewritten too, so one traversal reaches a fixed point. Dead code elimination needs no pass, since
a computation consists only of the instructions reachable from its root.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from thunkd.errors import InternalError
from thunkd_server.hlo.ir import Computation, Instruction

Rule = Callable[[Instruction], Instruction | None]
CseKeyFunction = Callable[[Instruction], Hashable | None]

# A chain of nested replacements longer than this means that rules undo each other.
_MAX_NESTED_REPLACEMENTS = 100_000


class RuleSet:
    """Rules bucketed by opcode, and tried in the order in which they were added. Sets combine with `+`."""

    def __init__(self, by_opcode: Mapping[str, Sequence[Rule]] | None = None) -> None:
        self.by_opcode = {opcode: list(rules) for opcode, rules in (by_opcode or {}).items()}

    def register[RuleT: Rule](self, *opcodes: str) -> Callable[[RuleT], RuleT]:
        """A decorator that adds a rule for these opcodes."""

        def add_rule(rule: RuleT) -> RuleT:
            for opcode in opcodes:
                self.by_opcode.setdefault(opcode, []).append(rule)
            return rule

        return add_rule

    def __add__(self, other: "RuleSet") -> "RuleSet":
        combined = RuleSet(self.by_opcode)
        for opcode, rules in other.by_opcode.items():
            combined.by_opcode.setdefault(opcode, []).extend(rules)
        return combined


class Rewriter:
    """One rewrite of one computation. Unreplaced instructions keep their identity; their operands are updated in place.

    With `key`, instructions with equal keys are merged: common subexpression elimination (CSE) in the same traversal.
    """

    def __init__(self, rules: RuleSet, key: CseKeyFunction | None = None) -> None:
        self.changed = False
        self._rules = rules.by_opcode
        self._key = key
        self._cse_table: dict[Hashable, Instruction] = {}
        self._rewritten: dict[Instruction, Instruction] = {}

    def run(self, computation: Computation, replacements: Mapping[Instruction, Instruction] | None = None) -> bool:
        """Rewrites `computation`, applying `replacements` before any rule. Returns whether it changed."""
        rewritten = self._rewritten
        rewritten.update((parameter, parameter) for parameter in computation.parameters)
        initial_replacements = dict(replacements or {})
        self.changed |= bool(initial_replacements)
        pending_replacements: dict[Instruction, Instruction] = {}  # replacements still being rewritten
        stack = [computation.root]
        while stack:
            instruction = stack[-1]
            if instruction in rewritten:
                stack.pop()
                continue
            if instruction in pending_replacements:
                if pending_replacements[instruction] not in rewritten:
                    raise InternalError(f"the replacement of {instruction} depends on the replaced instruction")
                rewritten[instruction] = rewritten[pending_replacements.pop(instruction)]
                continue
            replacement = initial_replacements.get(instruction)
            if replacement is None:
                if self._push_operands(instruction, stack):
                    continue
                replacement = self._find_replacement(instruction)
            if replacement is None:
                rewritten[instruction] = instruction
                continue
            if len(pending_replacements) > _MAX_NESTED_REPLACEMENTS:
                raise InternalError(f"rewriting {instruction} did not converge: the rules form a cycle")
            self.changed = True
            pending_replacements[instruction] = replacement
            if replacement not in rewritten:
                _inherit_metadata(replacement, instruction)
                stack.append(replacement)
        computation.root = rewritten[computation.root]
        return self.changed

    def _push_operands(self, instruction: Instruction, stack: list[Instruction]) -> bool:
        """Pushes the operands that are not yet rewritten onto `stack`. Returns whether there were any."""
        depth = len(stack)
        for operand in reversed(instruction.operands):
            if operand not in self._rewritten:
                _inherit_metadata(operand, instruction)
                stack.append(operand)
        return len(stack) > depth

    def _find_replacement(self, instruction: Instruction) -> Instruction | None:
        instruction.operands = tuple(map(self._rewritten.__getitem__, instruction.operands))
        if self._key and (key := self._key(instruction)) is not None:
            canonical = self._cse_table.setdefault(key, instruction)
            if canonical is not instruction:
                return canonical
        for rule in self._rules.get(instruction.opcode, ()):
            replacement = rule(instruction)
            if replacement is not None:
                return replacement
        return None


def _inherit_metadata(created: Instruction, original: Instruction) -> None:
    if created.metadata is None and not created.name:
        created.metadata = original.metadata


def apply_rules(computation: Computation, rules: RuleSet, key: CseKeyFunction | None = None) -> bool:
    """Applies `rules` until none matches, and returns whether any did. Called computations are not visited."""
    return Rewriter(rules, key).run(computation)


def replace_instructions(computation: Computation, replacements: Mapping[Instruction, Instruction]) -> bool:
    """Replaces all uses of each key of `replacements` with its value. A value may use other keys, but not its own.

    To replace a parameter, first remove it from `computation.parameters`.
    """
    return bool(replacements) and Rewriter(RuleSet()).run(computation, replacements)


def copy_instructions(instructions: Iterable[Instruction], copies: dict[Instruction, Instruction]) -> None:
    """Clones each of `instructions` (a post order) that is missing from `copies`, remapping operands through it."""
    for instruction in instructions:
        if instruction not in copies:
            copies[instruction] = instruction.with_operands(map(copies.__getitem__, instruction.operands))


def substitute_operands(instructions: Iterable[Instruction], values: Mapping[Instruction, Instruction]) -> None:
    """Remaps the operands of `instructions` through `values`.

    Unlike `replace_instructions`, it does not traverse the new operands.
    """
    for instruction in instructions:
        instruction.operands = tuple(values.get(operand, operand) for operand in instruction.operands)


def inline_computation(computation: Computation, operands: Iterable[Instruction]) -> Instruction:
    """Clones `computation` with `operands` as its arguments, and returns the root. Called computations are shared."""
    copies = dict(zip(computation.parameters, operands, strict=True))
    copy_instructions(computation.get_instructions(), copies)
    return copies[computation.root]


def clone_computation(computation: Computation) -> Computation:
    """Returns a shallow clone of `computation`: called computations are shared."""
    parameters = tuple(parameter.with_operands(()) for parameter in computation.parameters)
    return Computation(parameters, inline_computation(computation, parameters), computation.name)
