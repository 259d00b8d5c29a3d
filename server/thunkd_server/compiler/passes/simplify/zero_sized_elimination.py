"""Eliminates zero-sized arrays, so that no later rule or kernel has to handle one."""

from thunkd_server.compiler.passes.op_builder import (
    HloOp,
    concatenate,
    empty,
    full,
    get_operands,
    pack_results,
    pack_tuple,
)
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.opcodes import OPCODES

RULES = RuleSet()


def _is_empty(instruction: Instruction) -> bool:
    return 0 in instruction.shape.dims


@RULES.register(*(OPCODES.keys() - {"constant", "parameter"}))
def fold_empty_result(instruction: Instruction) -> Instruction | None:
    return empty(instruction.shape).instruction if 0 in instruction.shape.dims else None


@RULES.register("reduce", "reduce-window", "sort", "topk", "scatter")
def fold_empty_tuple_result(instruction: Instruction) -> Instruction | None:
    shapes = instruction.shape.elements
    return pack_tuple(map(empty, shapes)).instruction if shapes and 0 in shapes[0].dims else None


@RULES.register("concatenate")
def drop_empty_concatenate_operands(instruction: Instruction) -> Instruction | None:
    nonempty = [HloOp(operand) for operand in instruction.operands if not _is_empty(operand)]
    return (
        concatenate(nonempty, instruction.attrs["dimension"]).instruction
        if len(nonempty) < len(instruction.operands)
        else None
    )


@RULES.register("pad", "reduce", "reduce-window")
def fold_empty_operand_to_init(instruction: Instruction) -> Instruction | None:
    if not _is_empty(instruction.operands[0]):
        return None
    inits = get_operands(instruction)[len(instruction.operands) // 2 :]
    dims = (instruction.shape.elements or (instruction.shape,))[0].dims
    return pack_results(instruction.shape, [init.broadcast(dims) for init in inits]).instruction


@RULES.register("dot", "convolution")
def fold_empty_contraction(instruction: Instruction) -> Instruction | None:
    if any(map(_is_empty, instruction.operands)):
        return full(0, instruction.shape.dtype, instruction.shape.dims).instruction
    return None


@RULES.register("gather")
def fold_empty_gather(instruction: Instruction) -> Instruction | None:
    return (
        full(0, instruction.shape.dtype, instruction.shape.dims).instruction
        if 0 in instruction.attrs["sizes"]
        else None
    )


@RULES.register("fft")
def fold_empty_fft(instruction: Instruction) -> Instruction | None:
    return (
        full(0, instruction.shape.dtype, instruction.shape.dims).instruction
        if _is_empty(instruction.operands[0])
        else None
    )


@RULES.register("dynamic-update-slice")
def fold_empty_update(instruction: Instruction) -> Instruction | None:
    return instruction.operands[0] if _is_empty(instruction.operands[1]) else None


@RULES.register("scatter")
def fold_empty_scatter(instruction: Instruction) -> Instruction | None:
    if not _is_empty(instruction.operands[-1]):
        return None
    return pack_results(instruction.shape, get_operands(instruction)[: len(instruction.operands) // 2]).instruction


@RULES.register("select-and-scatter")
def fold_empty_select_and_scatter(instruction: Instruction) -> Instruction | None:
    _, source, init = instruction.operands
    return HloOp(init).broadcast(instruction.shape.dims).instruction if _is_empty(source) else None
