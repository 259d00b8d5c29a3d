"""What an attention kernel computes, read from the canonical layout that `fusion.attention` gave it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.operands import GemmOperand, make_gemm_operand
from thunkd_server.compiler.codegen.index import AffineExpr, Index, delinearize_index, linearize_index
from thunkd_server.compiler.codegen.kernel import FusionEmitterContext
from thunkd_server.compiler.codegen.memory import Mask
from thunkd_server.compiler.codegen.type_conversion import convert
from thunkd_server.compiler.fusion.attention.canonicalizer import SCORE_DOT_DIMS
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_accumulator_type, get_dot_operands
from thunkd_server.hlo.ir import Instruction, get_post_order


@dataclass(frozen=True)
class KeyPass:
    """One pass over the keys (columns) of each row."""

    reduces: Sequence[Instruction]
    consumers: Sequence[Instruction]

    @property
    def terms(self) -> list[Instruction]:
        return [sink.operands[0] for sink in (*self.reduces, *self.consumers)]


@dataclass(frozen=True)
class AttentionOutput:
    output_index: int
    value: Instruction  # in the canonical layout
    layout_ops: Sequence[Instruction]  # the transposes and reshapes that follow

    def store(self, elemental: ElementalIrEmitter, index: Index, mask: Mask) -> None:
        with elemental.use_mask(mask):
            value, dims = elemental.emit_element(self.value, index), self.value.shape.dims
        for step in self.layout_ops:
            if step.opcode == "transpose":
                index = tuple(index[axis] for axis in step.attrs["dimensions"])
            else:
                index = delinearize_index(linearize_index(index, dims), step.shape.dims)
            dims = step.shape.dims
        elemental.kernel.get_output(self.output_index).store(linearize_index(index, dims), value, mask)


class AttentionSpec:
    def __init__(self, context: FusionEmitterContext) -> None:
        dots = [instruction for instruction in context.instructions if instruction.opcode == "dot"]
        self.score_dots = [dot for dot in dots if dot.attrs["dims"] == SCORE_DOT_DIMS]
        self.consumers = [dot for dot in dots if dot.attrs["dims"] != SCORE_DOT_DIMS]
        self.dims = self.batch_size, self.row_count, self.column_count = self.score_dots[0].shape.dims
        levels: list[list[Instruction]] = []
        depth: dict[Instruction, int] = {}
        for instruction in context.instructions:
            depth[instruction] = max((depth[operand] for operand in instruction.operands), default=0)
            if instruction.opcode == "reduce":
                levels += [[] for _ in range(depth[instruction] + 1 - len(levels))]
                levels[depth[instruction]].append(instruction)
                depth[instruction] += 1
        if any(depth[consumer] == len(levels) for consumer in self.consumers):
            levels.append([])
        self.passes = [KeyPass(level, self.consumers if level is levels[-1] else ()) for level in levels]
        self.reduces = [reduce for level in levels for reduce in level]
        self._outputs = [_make_output(index, value) for index, value in enumerate(context.computation.get_outputs())]

    def get_linear_index(self, batch: AffineExpr, row: AffineExpr, column: AffineExpr) -> AffineExpr:
        return linearize_index((batch, row, column), self.dims)

    def get_outputs(self, consumer: Instruction | None) -> list[AttentionOutput]:
        """Returns the outputs that depend on `consumer`; for None, those with one value for each row."""
        if consumer is None:
            return [output for output in self._outputs if output.value.shape.rank == 2]
        return [output for output in self._outputs if consumer in get_post_order([output.value])]


def _make_output(index: int, value: Instruction) -> AttentionOutput:
    layout_ops: list[Instruction] = []
    while value.opcode in ("reshape", "transpose"):
        layout_ops.insert(0, value)
        value = value.operands[0]
    return AttentionOutput(index, value, layout_ops)


def get_gemm_operands(dot: Instruction) -> tuple[GemmOperand, GemmOperand]:
    lhs, rhs = get_dot_operands(dot)
    return make_gemm_operand(lhs), make_gemm_operand(rhs)


def bind_dot_result(elemental: ElementalIrEmitter, dot: Instruction, accumulator: Value) -> None:
    elemental.bind_results(dot, [convert(accumulator, get_accumulator_type(dot), dot.shape.dtype, elemental.on_gpu)])


def get_pass_instructions(terms: Iterable[Instruction]) -> list[Instruction]:
    """Returns, in post order, the instructions that `terms` are computed from, up to the score dots and finished
    reductions.
    """
    order: dict[Instruction, None] = {}

    def visit(value: Instruction) -> None:
        if value not in order:
            for operand in () if value.opcode in ("dot", "reduce") else value.operands:
                visit(operand)
            order[value] = None

    for term in terms:
        visit(term)
    return list(order)
