"""The pass that rewrites linear algebra operations, FFTs and custom calls as library calls."""

from collections.abc import Callable, Mapping

from thunkd.errors import InvalidModuleError, LimitError, UnsupportedError
from thunkd_server.compiler.passes.custom_call_rewriter import linalg_ops, registered_calls, solver_targets
from thunkd_server.compiler.passes.op_builder import HloOp
from thunkd_server.compiler.passes.rewriter import replace_instructions
from thunkd_server.executable.custom_calls import CustomCallRegistration, decode_registrations
from thunkd_server.executable.target import CompileOptions, Target
from thunkd_server.hlo.ir import Instruction, Module

_EXPANDERS_BY_OPCODE: dict[str, Callable[[Instruction, bool], HloOp]] = {
    "cholesky": linalg_ops.expand_cholesky,
    "triangular-solve": linalg_ops.expand_triangular_solve,
    "fft": linalg_ops.expand_fft,
}


def rewrite_library_calls(module: Module, target: Target, options: CompileOptions) -> bool:
    registrations, changed = decode_registrations(options.custom_calls), False
    for computation in module.get_computations():
        candidates = [
            i for i in computation.get_instructions() if i.opcode in _EXPANDERS_BY_OPCODE or i.opcode == "custom-call"
        ]
        replacements = {
            old: new.instruction
            for old in candidates
            if (new := _expand_instruction(old, target, registrations)) is not None
        }
        changed |= replace_instructions(computation, replacements)
    return changed


def _expand_instruction(
    instruction: Instruction, target: Target, registrations: Mapping[str, CustomCallRegistration]
) -> HloOp | None:
    name = instruction.attrs.get("target", instruction.opcode)
    try:
        if instruction.opcode in _EXPANDERS_BY_OPCODE:
            return _EXPANDERS_BY_OPCODE[instruction.opcode](instruction, target.is_gpu)
        if name in registrations:
            return registered_calls.expand_registered_call(instruction, registrations[name], target.is_gpu)
        if name in solver_targets.SOLVER_TARGETS:
            return solver_targets.expand_solver_call(instruction, target.is_gpu)
    except (InvalidModuleError, LimitError, UnsupportedError) as error:
        raise type(error)(f"{instruction.format_description()}: {name}: {error}") from None
    return None
