"""Checks that a module is well formed. Generated code relies on these checks to stay inside its buffers."""

from thunkd.errors import InvalidModuleError
from thunkd_server.hlo.ir import Computation, Instruction, Module
from thunkd_server.hlo.opcodes import OPCODES
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference import RULES
from thunkd_server.hlo.shape_inference.checks import require
from thunkd_server.hlo.shape_inference.control_flow import get_subshape


def verify_module(module: Module) -> None:
    """Raises InvalidModuleError, naming the instruction, at the first violation."""
    _verify_computation(module.entry, {})
    verify_donations(module)


def _verify_computation(computation: Computation, is_verified: dict[Computation, bool]) -> None:
    if computation in is_verified:
        require(is_verified[computation], "computation {!r} calls itself", computation.name)
        return
    is_verified[computation] = False
    defined: set[Instruction] = set()
    parameters = []
    for instruction in computation.get_instructions():
        for callee in instruction.called:
            _verify_computation(callee, is_verified)
        try:
            require(defined.issuperset(instruction.operands), "it depends on itself")
            check_declared_shape(instruction.shape)
            check_instruction(instruction)
        except InvalidModuleError as error:
            raise InvalidModuleError(f"{instruction.format_description()}: {error}") from None
        defined.add(instruction)
        if instruction.opcode == "parameter":
            parameters.append(instruction)
    require(tuple(parameters) == tuple(computation.parameters), "{!r} does not list its parameters", computation.name)
    check_parameter_numbers(computation)
    is_verified[computation] = True


def check_declared_shape(shape: Shape) -> None:
    """Checks dimensions and layout. Tuple elements are checked at the instructions that produce them."""
    if shape.dims:
        require(shape.dtype.bits, "a {} has no dimensions", shape.dtype)
        require(min(shape.dims) >= 0, "{} has a negative dimension", shape)
    if shape.layout is not None:
        require(sorted(shape.layout) == list(range(shape.rank)), "{} is no layout of {}", list(shape.layout), shape)


def check_opcode_constraints(instruction: Instruction) -> None:
    """Checks arity, callee count, attribute names and operand types against OPCODES; shape rules assume them."""
    info = OPCODES.get(instruction.opcode)
    if info is None:
        raise InvalidModuleError("unknown opcode")
    if info.arity not in (None, len(instruction.operands)):
        raise InvalidModuleError(f"expected {info.arity} operands, got {len(instruction.operands)}")
    if info.callee_count not in (None, len(instruction.called)):
        raise InvalidModuleError(f"expected {info.callee_count} called computations, got {len(instruction.called)}")
    if instruction.attrs.keys() != info.attrs.keys():
        raise InvalidModuleError(f"expected the attributes {sorted(info.attrs)}, got {sorted(instruction.attrs)}")
    for operand in instruction.operands:
        if operand.shape.dtype not in info.types:
            expected = ", ".join(sorted(map(str, info.types)))
            raise InvalidModuleError(f"an operand is {operand.shape}, but its type must be one of {expected}")


def check_instruction(instruction: Instruction) -> None:
    check_opcode_constraints(instruction)
    shape = RULES[instruction.opcode](instruction)
    if shape is not instruction.shape and shape != instruction.shape:
        raise InvalidModuleError(f"its shape must be {shape}, but is declared as {instruction.shape}")


def check_parameter_numbers(computation: Computation) -> None:
    numbers = [parameter.attrs["number"] for parameter in computation.parameters]
    in_order = numbers == list(range(len(numbers)))
    require(in_order, "the parameters of {!r} must be numbered 0 to {}, once each", computation.name, len(numbers) - 1)


def verify_donations(module: Module) -> None:
    parameters = module.entry.parameters
    for donation in module.donations:
        parameter_number = donation.parameter
        require(0 <= parameter_number < len(parameters), "parameter {} is donated but does not exist", parameter_number)
        donated = get_subshape(parameters[parameter_number].shape, donation.parameter_index)
        require(
            not donated.is_tuple, "only arrays can be donated, but parameter {} gives {}", parameter_number, donated
        )
        if donation.output_index is not None:
            aliased = get_subshape(module.entry.root.shape, donation.output_index)
            sizes_match = not aliased.is_tuple and aliased.nbytes == donated.nbytes
            require(
                sizes_match,
                "the output {} cannot alias {} of parameter {}: the sizes differ",
                aliased,
                donated,
                parameter_number,
            )
    sources = {(donation.parameter, donation.parameter_index) for donation in module.donations}
    require(len(sources) == len(module.donations), "a parameter is donated twice")
    outputs = [donation.output_index for donation in module.donations if donation.output_index is not None]
    require(len(set(outputs)) == len(outputs), "an output aliases two parameters")
