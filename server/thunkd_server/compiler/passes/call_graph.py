"""Call-graph flattening and inlining."""

from thunkd_server.compiler.passes.rewriter import clone_computation, replace_instructions, substitute_operands
from thunkd_server.hlo.ir import Computation, Instruction, Module

# These call their computations in a sequential context. Other opcodes apply theirs to scalars (embedded context).
_SEQUENTIAL_CALL_OPCODES = frozenset({"call", "fusion", "while", "conditional", "map", "scan"})


def flatten_call_graph(module: Module) -> bool:
    """Gives each computation in a sequential call context exactly one call site, so that it has its own buffers."""
    used_callees = {
        callee
        for computation in module.get_computations()
        for instruction in computation.get_instructions()
        if instruction.opcode not in _SEQUENTIAL_CALL_OPCODES
        for callee in instruction.called
    }
    worklist = [module.entry, *used_callees]
    changed = False

    def make_callee_unique(callee: Computation) -> Computation:
        nonlocal changed
        if callee in used_callees:
            callee = clone_computation(callee)  # shallow: its callees are cloned when it is visited
            changed = True
        used_callees.add(callee)
        worklist.append(callee)
        return callee

    while worklist:
        for instruction in worklist.pop().get_instructions():
            if instruction.opcode in _SEQUENTIAL_CALL_OPCODES:
                instruction.called = tuple(map(make_callee_unique, instruction.called))
    return changed


def inline_calls(module: Module) -> bool:
    """Moves the body of each call and fusion into its caller. The call graph must be flat."""
    changed = False
    for computation in module.get_computations():
        calls = [call for call in computation.get_instructions() if call.opcode in ("call", "fusion")]
        changed |= replace_instructions(computation, {call: _inline_call(call) for call in calls})
    return changed


def _inline_call(call: Instruction) -> Instruction:
    (callee,) = call.called
    arguments = dict(zip(callee.parameters, call.operands, strict=True))
    substitute_operands(callee.get_instructions(), arguments)
    return arguments.get(callee.root, callee.root)
