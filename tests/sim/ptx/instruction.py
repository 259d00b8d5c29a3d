"""The table of opcodes, and decoded instructions.

An opcode is known only if it matches a pattern here in full, so that no modifier is ever ignored by accident.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.ptx.types import SIGNED, UNSIGNED, get_mask_dtype, make_bit_mask, reinterpret

_PATTERNS = defaultdict(list)


def opcode(mnemonics, modifiers=""):
    """Registers a function of the mnemonic and the pattern's groups.

    It returns a PureOperation, or a function from (symbol table, operand texts) to an Instruction.
    """

    def register(build):
        for mnemonic in mnemonics.split():
            _PATTERNS[mnemonic].append((modifiers, build))
        return build

    return register


@cache
def get_builder(text):
    mnemonic = text.partition(".")[0]
    for modifiers, build in _PATTERNS[mnemonic]:
        if match := re.fullmatch(modifiers, text[len(mnemonic) :]):
            return build(mnemonic, *match.groups())
    raise make_unknown_instruction_fault(text)


def make_unknown_instruction_fault(text):
    return Fault(f"unknown instruction {text}", Result.ILLEGAL_INSTRUCTION)


@dataclass(slots=True, eq=False)
class Instruction:
    run: Callable  # Takes a Frame.
    reads: tuple = ()
    writes: tuple = ()
    # Set if `run` does not update taint: returns the taint of each result, from the Frame before `run`.
    spread: Callable | None = None
    # Set if threads synchronize here: returns a mask of the Frame's threads that may proceed.
    ready: Callable | None = None
    source: object = None

    def execute(self, frame):
        taint = frame.taint
        if taint and self.spread is not None:
            if taint.keys().isdisjoint(self.reads):
                for key in self.writes:
                    taint.pop(key, None)
            else:
                for key, bits in zip(self.writes, self.spread(frame), strict=True):
                    frame.set_taint(key, bits)
        self.run(frame)


def any_tainted(taints):
    return reduce(np.logical_or, [bits != 0 for bits in taints])


def taint_all_bits(formula, values, taints):
    tainted = any_tainted(taints)
    return [make_bit_mask(tainted, dtype) for dtype in formula.results]


def make_bit_move_rule(*data_indices):
    """Returns the taint rule for an instruction that only rearranges the bits of the operands at `data_indices`, as
    controlled by the other operands.
    """

    def rule(formula, values, taints):
        operands = [taints[i].view(value.dtype) if i in data_indices else value for i, value in enumerate(values)]
        moved = formula.compute(*operands)
        moved = moved if isinstance(moved, tuple) else (moved,)
        controls = [bits for i, bits in enumerate(taints) if i not in data_indices]
        is_control_tainted = any_tainted(controls) if controls else np.zeros(1, bool)
        pairs = zip(moved, formula.results, strict=True)
        return [bits.view(get_mask_dtype(dtype)) | make_bit_mask(is_control_tainted, dtype) for bits, dtype in pairs]

    return rule


@dataclass(frozen=True)
class PureOperation:
    """An instruction that computes registers from registers, independently in each thread."""

    compute: Callable
    results: tuple
    operands: tuple
    taint_rule: Callable = taint_all_bits

    def __call__(self, names, texts):
        if len(texts) != len(self.results) + len(self.operands):
            raise Fault("wrong number of operands", Result.ILLEGAL_INSTRUCTION)
        result_count = len(self.results)
        writes = tuple(map(names.register, texts[:result_count]))
        reads = tuple(map(names.value, texts[result_count:], self.operands))
        compute = self.compute
        widened_dtype = None
        if result_count == 1 and names.types[writes[0]].itemsize != self.results[0].itemsize:
            widened_dtype = SIGNED[names.types[writes[0]].itemsize]
            compute = _widen_result(compute, widened_dtype)

        def propagate_taint(frame):
            values = list(map(frame.get, reads, self.operands))
            taints = self.taint_rule(self, values, list(map(frame.get_taint, reads, self.operands)))
            return taints if widened_dtype is None else [taints[0].view(self.results[0]).astype(widened_dtype)]

        bind = _BINDERS.get((result_count, len(reads)), _bind_any)
        return Instruction(bind(compute, writes, reads, self.operands), reads, writes, propagate_taint)


def _widen_result(compute, dtype):
    return lambda *operands: compute(*operands).astype(dtype)


# The three common arities are specialized, since they dominate simulation time.
def _bind_unary(compute, writes, reads, types):
    (result,), (key,), (dtype,) = writes, reads, types

    def run(frame):
        registers = frame.registers
        a = registers[key]
        registers[result] = compute(a if a.dtype is dtype else reinterpret(a, dtype))

    return run


def _bind_binary(compute, writes, reads, types):
    (result,), (key_a, key_b), (type_a, type_b) = writes, reads, types

    def run(frame):
        registers = frame.registers
        a, b = registers[key_a], registers[key_b]
        registers[result] = compute(
            a if a.dtype is type_a else reinterpret(a, type_a),
            b if b.dtype is type_b else reinterpret(b, type_b),
        )

    return run


def _bind_ternary(compute, writes, reads, types):
    (result,), (key_a, key_b, key_c), (type_a, type_b, type_c) = writes, reads, types

    def run(frame):
        registers = frame.registers
        a, b, c = registers[key_a], registers[key_b], registers[key_c]
        registers[result] = compute(
            a if a.dtype is type_a else reinterpret(a, type_a),
            b if b.dtype is type_b else reinterpret(b, type_b),
            c if c.dtype is type_c else reinterpret(c, type_c),
        )

    return run


def _bind_any(compute, writes, reads, types):
    def run(frame):
        results = compute(*map(frame.get, reads, types))
        frame.registers.update(zip(writes, results if len(writes) > 1 else (results,), strict=True))

    return run


_BINDERS = {(1, 1): _bind_unary, (1, 2): _bind_binary, (1, 3): _bind_ternary}


def make_uniform(compute, dtype, arity, taint_rule=taint_all_bits):
    """Returns a PureOperation whose result and `arity` operands all have type `dtype`."""
    return PureOperation(compute, (dtype,), (dtype,) * arity, taint_rule)


def split_halves(value):
    """Packed pairs as an array with a column for each half."""
    return np.ascontiguousarray(value).view(UNSIGNED[value.itemsize // 2]).reshape(-1, 2)


def make_packed(formula):
    """Returns the x2 form of a PureOperation on one type: each half of a register is computed and tainted
    independently.
    """
    (half_dtype,) = formula.results
    packed_dtype = SIGNED[2 * half_dtype.itemsize]

    def compute(*operands):
        columns = (pairs.ravel().view(half_dtype) for pairs in np.broadcast_arrays(*map(split_halves, operands)))
        return formula.compute(*columns).view(packed_dtype)

    def taint_rule(formula, values, taints):
        return [make_bit_mask(any_tainted(map(split_halves, taints)), half_dtype).ravel().view(packed_dtype)]

    return make_uniform(compute, packed_dtype, len(formula.operands), taint_rule)


def split_operand(text):
    """Splits `{a, b}`, `(a, b)` or `a|b` into its elements; any other operand is a single element."""
    return text.strip("{}()").replace(",", " ").replace("|", " ").split()
