"""Builds one LLVM function as text, in structured scopes.

Pure operations get common subexpression elimination (CSE) and loop-invariant code motion as they are emitted, so LLVM
needs little more than its code generator afterwards.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}


def get_bit_width(element_type: str) -> int:
    return FLOAT_BITS.get(element_type) or int(element_type[1:])


def format_type(element_type: str, vector_width: int) -> str:
    return element_type if vector_width == 1 else f"<{vector_width} x {element_type}>"


@dataclass(eq=False, slots=True)
class Scope:
    depth: int
    hoist_limit: "Scope | None" = None  # the outermost scope to hoist into; None disables hoisting
    load_hoist_limit: "Scope | None" = None  # for loads, which leave only loops that run at least once
    label: str = ""  # of a loop
    lines: list[str] = field(default_factory=list)
    is_open: bool = True
    trip_count: int = 1  # an upper bound on iterations per execution of the parent scope, if known
    nested_operation_count: int = 0

    @property
    def operation_count(self) -> int:
        """An estimate of the operations in one execution of the scope, including nested loops."""
        return len(self.lines) + self.nested_operation_count


class Value:
    """A scalar or a vector. Operators take Values or Python numbers, splat scalars, and treat integers as signed."""

    __slots__ = ("builder", "element_type", "scope", "text", "vector_width")

    def __init__(self, builder: "IRBuilder", text: str, element_type: str, vector_width: int, scope: Scope) -> None:
        self.builder = builder
        self.text = text
        self.element_type = element_type
        self.vector_width = vector_width
        self.scope = scope

    @property
    def type(self) -> str:
        return format_type(self.element_type, self.vector_width)

    @property
    def is_float(self) -> bool:
        return self.element_type in FLOAT_BITS

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def _emit_arithmetic(self, integer_opcode: str, float_opcode: str, other: "Operand") -> "Value":
        return self.builder.emit_binary(float_opcode if self.is_float else integer_opcode, self, other)

    def _emit_comparison(self, predicate: str, other: "Operand") -> "Value":
        return self.builder.emit_compare(("o" if self.is_float else "s") + predicate, self, other)

    def __add__(self, other: "Operand") -> "Value":
        return self._emit_arithmetic("add", "fadd", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._emit_arithmetic("sub", "fsub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.constant(self.element_type, other) - self

    def __mul__(self, other: "Operand") -> "Value":
        return self._emit_arithmetic("mul", "fmul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.emit_binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.constant(self.element_type, other) / self

    def __neg__(self) -> "Value":
        return (
            self.builder.emit_pure(f"fneg {self}", self.element_type, self.vector_width, self)
            if self.is_float
            else 0 - self
        )

    def __and__(self, other: "Operand") -> "Value":
        return self.builder.emit_binary("and", self, other)

    def __or__(self, other: "Operand") -> "Value":
        return self.builder.emit_binary("or", self, other)

    def __xor__(self, other: "Operand") -> "Value":
        return self.builder.emit_binary("xor", self, other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: "Operand") -> "Value":
        return self.builder.emit_binary("shl", self, other)

    def __rshift__(self, other: "Operand") -> "Value":
        """A logical shift."""
        return self.builder.emit_binary("lshr", self, other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._emit_comparison("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self._emit_comparison("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._emit_comparison("gt", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._emit_comparison("ge", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Operand") -> "Value":
        return self.builder.emit_compare("oeq" if self.is_float else "eq", self, other)

    def not_equals(self, other: "Operand") -> "Value":
        return self.builder.emit_compare("une" if self.is_float else "ne", self, other)

    def select(self, if_true: "Operand", if_false: "Operand") -> "Value":
        builder = self.builder
        true_value, false_value = builder.unify_operands(if_true, if_false, vector_width=self.vector_width)
        return builder.emit_pure(
            f"select {self}, {true_value}, {false_value}",
            true_value.element_type,
            true_value.vector_width,
            self,
            true_value,
            false_value,
        )

    def cast(self, operation: str, element_type: str) -> "Value":
        if element_type == self.element_type:
            return self
        return self.builder.emit_pure(
            f"{operation} {self} to {format_type(element_type, self.vector_width)}",
            element_type,
            self.vector_width,
            self,
        )

    def resize(self, element_type: str, signed: bool = True) -> "Value":
        """Truncates or extends this integer to `element_type`."""
        narrows = get_bit_width(element_type) < get_bit_width(self.element_type)
        return self.cast("trunc" if narrows else "sext" if signed else "zext", element_type)

    def bitcast(self, element_type: str) -> "Value":
        """Reinterprets the bits as `element_type`; the vector width changes to keep the total bit width."""
        if element_type == self.element_type:
            return self
        vector_width = self.vector_width * get_bit_width(self.element_type) // get_bit_width(element_type)
        return self.builder.emit_pure(
            f"bitcast {self} to {format_type(element_type, vector_width)}", element_type, vector_width, self
        )

    def splat(self, vector_width: int) -> "Value":
        if self.vector_width == vector_width:
            return self
        assert self.vector_width == 1, "cannot splat a vector to another vector width"
        builder, vector = self.builder, format_type(self.element_type, vector_width)
        if self.text[0] != "%":
            return Value(builder, f"splat ({self})", self.element_type, vector_width, self.scope)
        first = builder.emit_pure(
            f"insertelement {vector} poison, {self}, i32 0", self.element_type, vector_width, self
        )
        return first.shuffle([0] * vector_width)

    def extract_lane(self, lane: int) -> "Value":
        if self.vector_width == 1:
            return self
        return self.builder.emit_pure(f"extractelement {self}, i32 {lane}", self.element_type, 1, self)

    def shuffle(self, lane_indices: Sequence[int], second: "Value | None" = None) -> "Value":
        """Selects `lane_indices` from the concatenation of this vector and `second`."""
        if len(lane_indices) == 1:
            return self.extract_lane(lane_indices[0])
        is_wide = max(self.vector_width, len(lane_indices)) > 32 and any(lane_indices)
        self.builder.has_wide_byte_shuffle |= is_wide and self.element_type in ("i1", "i8")
        shuffle_mask = self.builder.vector_constant("i32", lane_indices)
        text = f"shufflevector {self}, {second or self.type + ' poison'}, {shuffle_mask}"
        return self.builder.emit_pure(text, self.element_type, len(lane_indices), self, second or self)

    def any(self) -> "Value":
        if self.vector_width == 1:
            return self
        return self.builder.emit_pure(f"call i1 @llvm.vector.reduce.or({self})", "i1", 1, self)


Operand = Value | float


@dataclass(frozen=True, slots=True)
class Variable:
    """A mutable value that any scope may assign: an alloca that LLVM promotes to a register."""

    builder: "IRBuilder"
    alloca: str
    element_type: str
    vector_width: int

    def load(self) -> Value:
        text = f"load {format_type(self.element_type, self.vector_width)}, ptr {self.alloca}"
        return self.builder.emit_with_side_effect(text, self.element_type, self.vector_width)

    def store(self, value: Value) -> None:
        self.builder.emit_line(f"store {value.splat(self.vector_width)}, ptr {self.alloca}")


class IRBuilder:
    def __init__(self) -> None:
        self.root = self.scope = Scope(0)
        self.declarations: dict[str, str] = {}
        self.may_contract = True  # allows the backend to contract a multiply and an add into an FMA
        self.has_wide_byte_shuffle = False
        self.index_term_cache: dict[str, Value] = {}  # emitted AffineTerms, by key
        self._scope_stack = [self.root]  # the open scopes, by depth
        self._allocas: list[str] = []
        self._cse_cache: dict[str, Value] = {}
        self._name_count = 0

    def get_text(self) -> str:
        return "\n".join((*self._allocas, *self.root.lines))

    def _create_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def get_named_value(self, text: str, element_type: str, vector_width: int = 1) -> Value:
        """Returns the value of a function argument, global or literal."""
        return Value(self, text, element_type, vector_width, self.root)

    def constant(self, element_type: str, value: float) -> Value:
        if element_type in ("float", "double"):
            if element_type == "float":
                (value,) = struct.unpack("f", struct.pack("f", value))
            return self.get_named_value("0x" + struct.pack(">d", value).hex(), element_type)
        half = 1 << (get_bit_width(element_type) - 1)
        return self.get_named_value(str((int(value) + half) % (2 * half) - half), element_type)

    def vector_constant(self, element_type: str, values: Sequence[int]) -> Value:
        return self.get_named_value(
            f"<{', '.join(f'{element_type} {value}' for value in values)}>", element_type, len(values)
        )

    def emit_line(self, text: str) -> None:
        self.scope.lines.append(text)

    def emit_with_side_effect(self, text: str, element_type: str, vector_width: int = 1) -> Value:
        """Emits an instruction in the current scope, exempt from CSE and hoisting."""
        name = "%" + self._create_name()
        self.scope.lines.append(f"{name} = {text}")
        return Value(self, name, element_type, vector_width, self.scope)

    def emit_pure(
        self, text: str, element_type: str, vector_width: int, *operands: Value, is_load: bool = False
    ) -> Value:
        """Emits an instruction without side effects, with CSE, in the outermost scope that `operands` and the hoist
        limit allow.
        """
        value = self._cse_cache.get(text)
        if value is None or not value.scope.is_open:
            scope = (self.scope.load_hoist_limit if is_load else self.scope.hoist_limit) or self.scope
            for operand in operands:
                if operand.scope.depth > scope.depth:
                    scope = operand.scope
            name = "%" + self._create_name()
            scope.lines.append(f"{name} = {text}")
            value = self._cse_cache[text] = Value(self, name, element_type, vector_width, scope)
        return value

    def unify_operands(self, *operands: Operand, vector_width: int = 1) -> list[Value]:
        """Splats `operands` to one vector width. Python numbers take the element type of the Values."""
        element_type = ""
        for operand in operands:
            if isinstance(operand, Value):
                element_type, vector_width = operand.element_type, max(vector_width, operand.vector_width)
        return [
            (argument if isinstance(argument, Value) else self.constant(element_type, argument)).splat(vector_width)
            for argument in operands
        ]

    def emit_binary(self, operation: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify_operands(left, right)
        return self.emit_pure(f"{operation} {a}, {b.text}", a.element_type, a.vector_width, a, b)

    def emit_compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        a, b = self.unify_operands(left, right)
        return self.emit_pure(
            f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {b.text}", "i1", a.vector_width, a, b
        )

    def emit_intrinsic(self, name: str, *operands: Operand, result_type: str = "", flags: str = "") -> Value:
        """Calls a pure `llvm.` intrinsic whose operands share a type, which is also the default `result_type`."""
        values = self.unify_operands(*operands)
        element_type, vector_width = result_type or values[0].element_type, values[0].vector_width
        text = f"call {format_type(element_type, vector_width)} @llvm.{name}({', '.join(map(str, values))}{flags})"
        return self.emit_pure(text, element_type, vector_width, *values)

    def build_vector(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = self.get_named_value("poison", scalars[0].element_type, len(scalars))
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector}, {scalar}, i32 {lane}"
            vector = self.emit_pure(text, vector.element_type, vector.vector_width, vector, scalar)
        return vector

    def call_per_lane(self, function: str, *operands: Value) -> Value:
        """A pure scalar function or intrinsic, applied to each lane."""
        values = self.unify_operands(*operands)
        element_type = values[0].element_type
        if not function.startswith("llvm."):
            signature = ", ".join([element_type] * len(values))
            self.declarations[function] = f"declare {element_type} @{function}({signature}) nounwind memory(none)"
        results = []
        for lane in range(values[0].vector_width):
            scalars = [value.extract_lane(lane) for value in values]
            results.append(
                self.emit_pure(
                    f"call {element_type} @{function}({', '.join(map(str, scalars))})", element_type, 1, *scalars
                )
            )
        return self.build_vector(results)

    def declare_variable(self, element_type: str, vector_width: int) -> Variable:
        variable = Variable(self, "%" + self._create_name(), element_type, vector_width)
        self._allocas.append(f"{variable.alloca} = alloca {format_type(element_type, vector_width)}")
        return variable

    def create_variable(self, initial: Value, vector_width: int = 1) -> Variable:
        variable = self.declare_variable(initial.element_type, max(vector_width, initial.vector_width))
        variable.store(initial)
        return variable

    @contextmanager
    def _enter_scope(self, allows_hoisting: bool, runs_at_least_once: bool = False) -> Iterator[None]:
        outer = self.scope
        inner = self.scope = Scope(outer.depth + 1, (outer.hoist_limit or outer) if allows_hoisting else None)
        inner.load_hoist_limit = (outer.load_hoist_limit or outer) if runs_at_least_once else None
        self._scope_stack.append(inner)
        yield
        self._scope_stack.pop().is_open = False
        outer.lines.append("\n".join(inner.lines))
        outer.nested_operation_count += inner.trip_count * inner.operation_count
        self.scope = outer

    @contextmanager
    def emit_if(self, condition: Value | None) -> Iterator[None]:
        """Opens a scope that runs if the scalar `condition` is true. None means always true."""
        if condition is None:
            yield
            return
        label = self._create_name()
        with self._enter_scope(allows_hoisting=False):
            self.emit_line(f"br {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
            yield
            self.emit_line(f"br label %{label}.end\n{label}.end:")

    def emit_if_else(self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        label, branch_texts = self._create_name(), []
        for header, emit_branch in (
            (f"br {condition}, label %{label}.then, label %{label}.else\n{label}.then:", if_true),
            (f"{label}.else:", if_false),
        ):
            with self._enter_scope(allows_hoisting=False):
                self.emit_line(header)
                emit_branch()
                self.emit_line(f"br label %{label}.end" + f"\n{label}.end:" * (emit_branch is if_false))
            branch_texts.append(self.scope.lines.pop())  # deferred: `insert_before` may emit above the branch
        self.scope.lines += branch_texts

    @contextmanager
    def insert_before(self, outer: Scope) -> Iterator[None]:
        """Moves the insertion point to the enclosing scope `outer`, before the scopes that are open inside it."""
        scope_stack = self._scope_stack
        self._scope_stack, inner_scopes = scope_stack[: outer.depth + 1], scope_stack[outer.depth + 1 :]
        for scope in inner_scopes:
            scope.is_open = False
        self.scope = outer
        yield
        for scope in inner_scopes:
            scope.is_open = True
        self._scope_stack, self.scope = scope_stack, scope_stack[-1]

    @contextmanager
    def emit_loop(self, runs_at_least_once: bool = False) -> Iterator[str]:
        """Opens an infinite loop and yields the label that `emit_break_unless` takes."""
        label = self._create_name()
        with self._enter_scope(True, runs_at_least_once):
            self.scope.label = label
            self.emit_line(f"br label %{label}\n{label}:")
            yield label
            self.emit_line(f"br label %{label}\n{label}.end:")

    def emit_break_unless(self, condition: Value, loop: str) -> None:
        label = self._create_name()
        self.emit_line(f"br {condition}, label %{label}, label %{loop}.end\n{label}:")

    def return_if(self, condition: Value) -> None:
        label = self._create_name()
        self.emit_line(f"br {condition}, label %{label}.return, label %{label}\n{label}.return:\nret void\n{label}:")

    @contextmanager
    def emit_for(
        self, start: Value, stop: Operand, step: Operand = 1, runs_at_least_once: bool = False
    ) -> Iterator[Value]:
        """A loop over range(start, stop, step)."""
        counter = self.create_variable(start)
        with self.emit_loop(runs_at_least_once) as loop:
            current = counter.load()
            self.emit_break_unless(current < stop, loop)
            yield current
            counter.store(self.emit_binary("add nsw", current, step))


def interleave_vectors(vectors: Sequence[Value]) -> Value:
    """The first lane of each of these equally long vectors, then the second of each, and so on."""
    vector_width, concatenated = vectors[0].vector_width, list(vectors)
    if vector_width == 1:
        return vectors[0].builder.build_vector(vectors)
    while len(concatenated) > 2:
        concatenated = [
            pair[0].shuffle(range(2 * pair[0].vector_width), pair[-1]) for pair in itertools.batched(concatenated, 2)
        ]
    return concatenated[0].shuffle(
        [vector_index * vector_width + lane for lane in range(vector_width) for vector_index in range(len(vectors))],
        concatenated[-1],
    )


def and_conditions(first: Value | None, second: Value | None) -> Value | None:
    """Returns the conjunction of two conditions, where None means always true."""
    return first & second if first and second else first or second
