"""Expands operations that only order, copy or repeat others: add-dependency, domain, copy, map and scan."""

from thunkd_server.compiler.passes.hlo_query import (
    get_combiner_opcode,
    get_splat_literal,
    is_elementwise,
    is_idempotent,
    is_scalar_computation,
)
from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    build_op,
    clone_op,
    constant,
    fori_loop,
    full,
    get_index_type,
    get_operands,
    iota,
    map_scalar_computation,
    pack_results,
    pack_tuple,
    where,
)
from thunkd_server.compiler.passes.rewriter import RuleSet, inline_computation
from thunkd_server.hlo.builder import parameter
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import remove_dims

RULES = RuleSet()


@RULES.register("copy", "domain", "add-dependency")
def forward_operand(instruction: Instruction) -> Instruction | None:
    return instruction.operands[0]


def _inline_call(computation: Computation, arguments: list[HloOp]) -> list[HloOp]:
    return HloOp(inline_computation(computation, [argument.instruction for argument in arguments])).unpack_tuple()


@RULES.register("map")
def expand_map(instruction: Instruction) -> Instruction | None:
    (function,), shape = instruction.called, instruction.shape
    if is_scalar_computation(function):
        return map_scalar_computation(function, get_operands(instruction)).instruction

    def build_body(index: HloOp, result: HloOp, *inputs: HloOp) -> list[HloOp]:
        (value,) = _inline_call(function, [array.take(0, index) for array in inputs])
        return [result.put(0, index, value), *inputs]

    inputs = [operand.reshape([shape.size]) for operand in get_operands(instruction)]
    return (
        fori_loop(shape.size, build_body, [full(0, shape.dtype, [shape.size]), *inputs])[0]
        .reshape(shape.dims)
        .instruction
    )


def _split_scan_operands(scan: Instruction) -> tuple[list[HloOp], list[HloOp]]:
    operands, input_count = get_operands(scan), len(scan.operands) - scan.attrs["num_carries"]
    return operands[:input_count], operands[input_count:]


def _extract_scalar_combiner(body: Computation, carry_count: int) -> Computation | None:
    """Converts a scan's `body` to a scalar combiner that takes the carries first.

    Returns None unless `body` is elementwise and its outputs equal its carries.
    """
    outputs, shapes = body.get_outputs(), [argument.shape for argument in body.parameters]
    if (
        outputs[:carry_count] != outputs[carry_count:]
        or shapes[:carry_count] != shapes[carry_count:]
        or len({s.dims for s in shapes}) > 1
    ):
        return None
    parameters = [parameter(index, Shape(shape.dtype)) for index, shape in enumerate(shapes)]
    scalars = dict(zip(body.parameters, map(HloOp, parameters[carry_count:] + parameters[:carry_count]), strict=True))
    for instruction in body.get_instructions():
        if instruction in scalars or instruction is body.root:
            continue
        if (literal := get_splat_literal(instruction)) is not None:
            scalars[instruction] = full(literal, instruction.shape.dtype)
        elif is_elementwise(instruction):
            scalars[instruction] = clone_op(instruction, [scalars[operand] for operand in instruction.operands], ())
        else:
            return None
    results = [scalars[output] for output in outputs[:carry_count]]
    return Computation(
        tuple(parameters), (results[0] if carry_count == 1 else pack_tuple(results)).instruction, body.name
    )


@RULES.register("scan")
def expand_associative_scan(instruction: Instruction) -> Instruction | None:
    (inputs, carries), dim = _split_scan_operands(instruction), instruction.attrs["dimension"]
    dims, reverse = inputs[0].dims, instruction.attrs["reverse"]
    if not instruction.attrs["is_associative"] or len(inputs) != len(carries) or 0 in dims:
        return None
    combiner = _extract_scalar_combiner(instruction.called[0], len(carries))
    if combiner is None:
        return None
    first_index, last_index = (dims[dim] - 1, 0) if reverse else (0, dims[dim] - 1)
    broadcast_carries = [carry.broadcast(dims, remove_dims(tuple(range(len(dims))), [dim])) for carry in carries]
    scan_inputs = map_scalar_computation(combiner, [*broadcast_carries, *inputs]).unpack_tuple()
    initial_literal = get_splat_literal(carries[0].instruction)
    if (
        initial_literal is None
        or not get_combiner_opcode(combiner)
        or not is_idempotent(combiner, [constant(initial_literal).instruction])
    ):
        is_first = iota(get_index_type(dims[dim]), dims, dim).eq(first_index)
        scan_inputs = [
            where(is_first, with_carry, without_carry)
            for with_carry, without_carry in zip(scan_inputs, inputs, strict=True)
        ]
    outputs = build_op("prefix-scan", *scan_inputs, called=[combiner], dimension=dim, reverse=reverse).unpack_tuple()
    return pack_tuple([*outputs, *(output.take(dim, last_index) for output in outputs)]).instruction


@RULES.register("scan")
def expand_sequential_scan(instruction: Instruction) -> Instruction | None:
    (inputs, carries), dim = _split_scan_operands(instruction), instruction.attrs["dimension"]
    shapes, length = instruction.shape.elements or (instruction.shape,), inputs[0].dims[dim]
    outputs = [full(0, shape.dtype, shape.dims) for shape in shapes[: len(shapes) - len(carries)]]
    if length == 0:
        return pack_results(instruction.shape, outputs + carries).instruction

    def build_body(index: HloOp, *state: HloOp) -> list[HloOp]:
        output_arrays, carried, scanned = state[: len(outputs)], state[len(outputs) : len(shapes)], state[len(shapes) :]
        scan_index = (length - 1) - index if instruction.attrs["reverse"] else index
        results = _inline_call(instruction.called[0], [*(array.take(dim, scan_index) for array in scanned), *carried])
        updated_outputs = [
            output_array.put(dim, scan_index, result)
            for output_array, result in zip(output_arrays, results, strict=False)
        ]
        return [*updated_outputs, *results[len(outputs) :], *scanned]

    return pack_results(
        instruction.shape, fori_loop(length, build_body, outputs + carries + inputs)[: len(shapes)]
    ).instruction
