"""Resolves the names in operands to keys of the register file. Literals and addresses get keys too."""

import re

import numpy as np

from tests.sim.errors import Fault, Result
from tests.sim.ptx.integer import CARRY
from tests.sim.ptx.types import PRED, S32, parse_literal

_SPECIAL_REGISTER = re.compile(
    r"%(?:n?tid|n?ctaid)\.[xyz]|%(?:laneid|warpid|nwarpid|smid|nsmid|gridid|lanemask_(?:eq|lt|le|gt|ge)|"
    r"clock|clock64|globaltimer|dynamic_smem_size)"
)


class SymbolTable:
    """The names of one scope, in one inlined copy of a function."""

    def __init__(self, program, scope, parent, bound):
        self.program = program
        self.types = program.types
        self.scope = scope
        self.parent = parent
        self.bound = bound  # The function's parameters, as (space, address).
        self.suffix = program.create_suffix()
        self._keys = {}
        self._addresses = {}

    def _find_declared_register(self, text):
        key = self._keys.get(text)
        if key is None:
            registers = self.scope.registers
            dtype = registers.get(text.rstrip("0123456789"))
            dtype = registers.get(text) if dtype is None else dtype
            if dtype is not None:
                key = text + self.suffix
                self.types[key] = dtype
            elif self.parent is not None:
                key = self.parent._find_declared_register(text)
            self._keys[text] = key
        return key

    def register(self, text):
        key = self._keys.get(text) or self._find_declared_register(text)
        if key is not None:
            return key
        if text not in ("_", CARRY):
            raise Fault(f"unknown register {text}", Result.ILLEGAL_INSTRUCTION)
        self.types[text] = PRED if text == CARRY else S32
        return text

    def value(self, text, dtype):
        key = self._keys.get(text)
        if key is not None:
            return key
        if text[0] in "-0123456789":
            key = f"{text}:{dtype.char}"
            if key not in self.program.constants:
                self.program.constants[key] = parse_literal(text, dtype)
            return key
        if key := self._find_declared_register(text):
            return key
        if text == "WARP_SZ":
            return self.value("32", dtype)
        if text[0] == "%":
            return text if _SPECIAL_REGISTER.fullmatch(text) else self.register(text)
        name, _, offset = text.partition("+")
        space, address = self.variable(name)
        key = f"&{space}:{address}+{offset}:{dtype.char}"
        if address is None or space == "global":
            self.program.launch_time_addresses[key] = (address, int(offset or "0", 0), dtype)
        else:
            self.program.constants[key] = np.array([address + int(offset or "0", 0)], dtype)
        return key

    def variable(self, name):
        """Returns its state space and address.

        The address is `name` for a global variable, and None for dynamic shared memory.
        """
        if name in self.scope.variables:
            if name not in self._addresses:
                self._addresses[name] = self.program.place(self.scope.variables[name])
            return self._addresses[name]
        if self.parent is not None:
            return self.parent.variable(name)
        return self.bound[name] if name in self.bound else self.program.resolve_module_variable(name)

    def is_call_parameter(self, text):
        return self._find_declared_register(text) is None and self.variable(text)[0] == "local"
