"""Int8 GEMM on the host. A 32-bit word holds two elements along k, which one multiply-add instruction consumes."""

from dataclasses import dataclass, replace

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.operands import CollapsedDimension, GemmIndex, GemmOperand
from thunkd_server.compiler.codegen.emitters.gemm.problem import GemmProblem
from thunkd_server.compiler.codegen.memory import Mask
from thunkd_server.compiler.fusion.gemm.gemm_shape import get_tensor_core_type


@dataclass(frozen=True)
class _PairedInt8Operand(GemmOperand):
    unpaired: GemmOperand

    @staticmethod
    def from_operand(unpaired: GemmOperand) -> "_PairedInt8Operand":
        k = CollapsedDimension((unpaired.k.extent // unpaired.k.minor_extent, unpaired.k.minor_extent // 2))
        return _PairedInt8Operand(unpaired.value, unpaired.batch_size, unpaired.outer, k, unpaired.map_index, unpaired)

    def emit_read(self, elemental: ElementalIrEmitter, gemm_index: GemmIndex, mask: Mask, dtype: DType) -> Value:
        batch, outer, k = gemm_index
        low, high = (
            self.unpaired.emit_read(elemental, (batch, outer, k * 2 + half), mask, DType.S32) for half in (0, 1)
        )
        return low & 0xFFFF | high << 16


def pair_int8_operands(problem: GemmProblem) -> GemmProblem | None:
    """Returns `problem` with k halved, for `multiply_add_pairs`, or None if the operands cannot be paired."""
    is_int8 = get_tensor_core_type(problem.instruction) in (DType.S8, DType.U8)
    if not is_int8 or any(operand.k.minor_extent % 2 for operand in (problem.lhs, problem.rhs)):
        return None
    return replace(
        problem, lhs=_PairedInt8Operand.from_operand(problem.lhs), rhs=_PairedInt8Operand.from_operand(problem.rhs)
    )


def multiply_add_pairs(a: Value, b: Value, accumulator: Value) -> Value:
    left, right = (operand.splat(accumulator.vector_width).bitcast("i16").resize("i32") for operand in (a, b))
    products = left * right
    return accumulator + (
        products.shuffle(range(0, products.vector_width, 2)) + products.shuffle(range(1, products.vector_width, 2))
    )
