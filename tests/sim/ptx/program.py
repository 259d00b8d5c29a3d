"""Decodes a kernel, once, into basic blocks of closures. Device functions are inlined."""

import itertools
import time

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.memory import MAX_ACCESS_BYTES, round_up
from tests.sim.ptx import access, atomic, convert, floating, integer, matrix, warp  # noqa: F401 (they register opcodes)
from tests.sim.ptx.blocks import EXIT, Jump, build_blocks
from tests.sim.ptx.instruction import Instruction, get_builder, make_unknown_instruction_fault, opcode, split_operand
from tests.sim.ptx.names import SymbolTable
from tests.sim.ptx.spaces import load_values, resolve_access
from tests.sim.ptx.types import PRED, S32, S64, U32, make_bit_mask

SHARED_GUARD_BYTES = 128  # Unmapped before each shared variable, so that an overrun faults.
_MAX_CALL_DEPTH = 32


class Program:
    def __init__(self, module, function):
        self.module = module
        self.name = function.name
        self.types = {}
        self.constants = {}
        self.launch_time_addresses = {}  # Known only at a launch.
        self.shared_ranges = []
        self.static_shared_bytes = 0
        self.dynamic_shared_alignment = 16
        self.local_bytes = 0
        self.may_spin = False  # Whether it has atomic or volatile reads of global memory.
        self.cell_bytes = {"global": MAX_ACCESS_BYTES, "shared": MAX_ACCESS_BYTES}
        self.fence_scopes = set()
        self._module_addresses = {}
        self._scope_ids = itertools.count()
        self._code = []
        self._labels = {}
        offsets = function.parameter_offsets
        bound_parameters = {parameter.name: ("param", offsets[i]) for i, parameter in enumerate(function.parameters)}
        self._emit_function(function, bound_parameters, EXIT, 0)
        self.local_stride = round_up(self.local_bytes, MAX_ACCESS_BYTES)
        self.blocks = build_blocks(self._code, self._labels)

    def create_suffix(self):
        scope_id = next(self._scope_ids)
        return f"'{scope_id}" if scope_id else ""

    def record_store(self, space, width):
        for name in self.cell_bytes:
            if space in (name, None):
                self.cell_bytes[name] = min(self.cell_bytes[name], width)

    def get_next_shared_address(self, align):
        """Returns the next free shared memory address that is aligned to `align`, and not to twice that."""
        end = self.shared_ranges[-1][1] if self.shared_ranges else 0
        return round_up(end + SHARED_GUARD_BYTES, 2 * align) + align

    def place(self, variable):
        if variable.space != "shared":
            address = round_up(self.local_bytes, variable.align)
            self.local_bytes = address + variable.size
            return "local", address
        if variable.size == 0:
            self.dynamic_shared_alignment = max(self.dynamic_shared_alignment, variable.align)
            return "shared", None
        address = self.get_next_shared_address(variable.align)
        self.shared_ranges.append((address, address + variable.size))
        self.static_shared_bytes = round_up(self.static_shared_bytes, variable.align) + variable.size
        return "shared", address

    def resolve_module_variable(self, name):
        if name not in self._module_addresses:
            variable = self.module.variables.get(name)
            if variable is None:
                raise Fault(f"unknown name {name}", Result.ILLEGAL_INSTRUCTION)
            self._module_addresses[name] = self.place(variable) if variable.space == "shared" else ("global", name)
        return self._module_addresses[name]

    def _emit_function(self, function, bound_parameters, return_label, depth):
        if depth > _MAX_CALL_DEPTH:
            raise make_unknown_instruction_fault(f"recursive call of {function.name}")
        scopes = {}

        def get_symbol_table(scope):
            if scope not in scopes:
                scopes[scope] = SymbolTable(
                    self, scope, scope.parent and get_symbol_table(scope.parent), bound_parameters
                )
            return scopes[scope]

        inline_id = object()
        for index, statement in enumerate(function.statements):
            self._labels[inline_id, index] = len(self._code)
            try:
                self._emit_statement(statement, get_symbol_table(statement.scope), inline_id, return_label, depth)
            except Fault as fault:
                raise Fault(f"{fault}, in `{statement}` of {function.name}", fault.code) from None
        self._labels[inline_id, len(function.statements)] = len(self._code)

    def _emit_statement(self, statement, names, inline_id, return_label, depth):
        guard = statement.guard and names.value(statement.guard.lstrip("!"), PRED)
        negated = bool(guard) and statement.guard[0] == "!"
        name, operands = statement.opcode, statement.operands
        if name in ("bra", "bra.uni"):
            self._code.append(
                Jump([(inline_id, _lookup_label(statement.scope, "labels", operands[0]))], guard, negated)
            )
        elif name in ("ret", "ret.uni", "exit"):
            self._code.append(Jump([EXIT if name == "exit" else return_label], guard, negated))
        elif name in ("brx.idx", "brx.idx.uni", "call", "call.uni"):
            next_label = object()
            if guard:
                self._code.append(Jump([next_label], guard, not negated))
            if name.startswith("call"):
                self._emit_call(statement, names, next_label, depth)
            else:
                labels = _lookup_label(statement.scope, "target_lists", operands[1])
                targets = [(inline_id, _lookup_label(statement.scope, "labels", label)) for label in labels]
                self._code.append(Jump(targets, selector=names.value(operands[0], U32)))
            self._labels[next_label] = len(self._code)
        else:
            instruction = get_builder(name)(names, operands)
            if guard:
                instruction = _add_guard(instruction, guard, negated, self.types)
            instruction.source = statement
            self._code.append(instruction)

    def _emit_call(self, statement, names, return_label, depth):
        operands = list(statement.operands)
        results = split_operand(operands.pop(0)) if operands[0][0] == "(" else []
        name, arguments = operands[0], split_operand(operands[1]) if len(operands) > 1 else []
        locations = [names.variable(text) for text in results + arguments]
        callee = self.module.functions.get(name)
        if callee is not None:
            formals = [variable.name for variable in callee.results + callee.parameters]
            self._emit_function(callee, dict(zip(formals, locations, strict=True)), return_label, depth + 1)
        elif name == "cudaGraphSetConditional":
            self._code.append(
                Instruction(_make_set_conditional(*(address for _, address in locations)), source=statement)
            )
        else:
            raise make_unknown_instruction_fault(f"call of undefined function {name}")


def _lookup_label(scope, table, name):
    while scope is not None:
        if name in getattr(scope, table):
            return getattr(scope, table)[name]
        scope = scope.parent
    raise Fault(f"unknown label {name}", Result.ILLEGAL_INSTRUCTION)


def _add_guard(instruction, guard, negated, types):
    def run(frame):
        condition = frame.get(guard, PRED)
        guard_taint = frame.taint.get(guard)
        if instruction.spread is None:
            frame.require_written(guard, "whether an instruction runs")
        condition = ~condition if negated else condition
        count = np.count_nonzero(condition)
        if count == len(condition):
            instruction.execute(frame)
        elif count:
            frame.execute_where(condition, instruction)
        if guard_taint is not None:
            for key in instruction.writes:
                frame.set_taint(key, frame.get_taint(key, types[key]) | make_bit_mask(guard_taint, types[key]))

    # Threads whose guard is false keep the previous values, so the results count as reads too.
    return Instruction(run, (guard, *instruction.reads, *instruction.writes), instruction.writes)


def _make_set_conditional(handle_address, value_address):
    def read_argument(frame, address, dtype):
        values, unwritten = load_values(
            frame, resolve_access(frame, "local", np.array([address]), dtype.itemsize), dtype, 1
        )
        if unwritten is not None:
            raise Fault("unwritten memory reaches cudaGraphSetConditional")
        return values.tolist()

    def run(frame):
        assignments = set(
            zip(read_argument(frame, handle_address, S64), read_argument(frame, value_address, S32), strict=True)
        )
        if len(assignments) != len(dict(assignments)):
            raise Fault("race: threads give one conditional handle different values")
        for handle, value in assignments:
            frame.batch.launch.set_conditional(handle, value % 2**32)

    return run


@opcode("nanosleep", r"\.u32")
def _decode_nanosleep(_):
    return lambda names, texts: Instruction(lambda frame: time.sleep(0))


@opcode("trap brkpt")
def _decode_trap(mnemonic):
    def run(frame):
        raise Fault(f"{frame.describe(0)} executed {mnemonic}")

    return lambda names, texts: Instruction(run)


def get_program(module, name):
    if name not in module.programs:
        module.programs[name] = Program(module, module.functions[name])
    return module.programs[name]
