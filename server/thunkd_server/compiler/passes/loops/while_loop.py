"""An editable form of a while loop, with one variable for each element of its state tuple."""

from collections.abc import Iterable, Mapping, Sequence

from thunkd_server.compiler.passes.op_builder import get_tuple_element, make_tuple
from thunkd_server.compiler.passes.rewriter import copy_instructions, substitute_operands
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation, Instruction, get_post_order
from thunkd_server.hlo.shape import Shape


def create_variable(shape: Shape) -> Instruction:
    """Returns a placeholder for one array of a loop's state or of a branch's argument."""
    return parameter(0, shape)


def unpack_computation(computation: Computation, variables: Sequence[Instruction]) -> Instruction:
    """Clones `computation` with `variables` replacing the elements of its flat tuple parameter. Returns the root."""
    instructions = computation.get_instructions()
    copies = {argument: argument for argument in computation.parameters}
    for instruction in instructions:
        if instruction.operands == computation.parameters:
            copies[instruction] = variables[instruction.attrs["index"]]
    copy_instructions(instructions, copies)
    return copies[computation.root]


def clone_with_values(roots: Sequence[Instruction], values: Mapping[Instruction, Instruction]) -> list[Instruction]:
    """Clones `roots` with each variable replaced by its entry in `values`."""
    copies = dict(values)
    copy_instructions(get_post_order(roots), copies)
    return [copies[root] for root in roots]


def pack_computation(root: Instruction, variables: Sequence[Instruction], name: str) -> Computation:
    """The inverse of `unpack_computation`."""
    argument = parameter(0, Shape.make_tuple(variable.shape for variable in variables))
    elements = {variable: get_tuple_element(argument, index) for index, variable in enumerate(variables)}
    return Computation((argument,), clone_with_values([root], elements)[0], name)


class WhileLoop:
    """`initial_values` are defined outside the loop. `next_values` and `condition` are functions of the variables."""

    def __init__(self, instruction: Instruction) -> None:
        self._original = instruction
        condition, body = instruction.called
        variables = [create_variable(shape) for shape in instruction.shape.elements]
        self.initial_values = dict(zip(variables, instruction.operands[0].operands, strict=True))
        self.next_values = dict(zip(variables, unpack_computation(body, variables).operands, strict=True))
        self.condition = unpack_computation(condition, variables)

    def get_instructions(self) -> list[Instruction]:
        return get_post_order([self.condition, *self.next_values.values()])

    def is_invariant(self, variable: Instruction) -> bool:
        return self.next_values[variable] is variable

    def add_invariant(self, value: Instruction) -> Instruction:
        """Adds and returns a loop-invariant variable that holds the outer `value`."""
        variable = create_variable(value.shape)
        self.initial_values[variable], self.next_values[variable] = value, variable
        return variable

    def substitute_values(self, values: Mapping[Instruction, Instruction]) -> None:
        substitute_operands(self.get_instructions(), values)
        self.condition = values.get(self.condition, self.condition)
        self.next_values = {variable: values.get(value, value) for variable, value in self.next_values.items()}

    def find_dependencies(self, roots: Iterable[Instruction]) -> list[Instruction]:
        """Returns the variables that `roots` depend on, in this iteration or through earlier ones."""
        worklist, visited = list(roots), set()
        while worklist:
            instruction = worklist.pop()
            if instruction not in visited:
                visited.add(instruction)
                worklist += [self.next_values[instruction]] if instruction in self.next_values else instruction.operands
        return [variable for variable in self.next_values if variable in visited]

    def remove_dead_variables(self, results: Iterable[Instruction]) -> None:
        live_variables = self.find_dependencies([self.condition, *results])
        self.initial_values = {variable: self.initial_values[variable] for variable in live_variables}
        self.next_values = {variable: self.next_values[variable] for variable in live_variables}

    def build_instruction(self, trip_count: int | None, induction_variable: Instruction | None) -> Instruction:
        variables, (condition, body) = list(self.next_values), self._original.called
        called = (
            pack_computation(self.condition, variables, condition.name),
            pack_computation(make_tuple(self.next_values.values()), variables, body.name),
        )
        initial_state = make_tuple(self.initial_values[variable] for variable in variables)
        counter_index = variables.index(induction_variable) if induction_variable in self.next_values else None
        loop = create_instruction(
            "while",
            initial_state,
            called=called,
            shape=initial_state.shape,
            trip_count=trip_count,
            counter=counter_index,
        )
        loop.name, loop.metadata = self._original.name, self._original.metadata
        return loop
