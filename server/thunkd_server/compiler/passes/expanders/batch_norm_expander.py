"""The three batch normalisation operations. Statistics are kept in at least single precision."""

from collections.abc import Sequence

from thunkd_server.compiler.passes.expanders.elementwise_expander import upcast_to_f32
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, get_operands, pack_results
from thunkd_server.compiler.passes.rewriter import RuleSet
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims

RULES = RuleSet()


class _BatchNormBuilder:
    """Reduces and broadcasts between the operand's shape and the shape of its per-feature statistics."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction = instruction
        self._shape = instruction.operands[0].shape
        self._feature_dim = instruction.attrs["feature_index"]
        self.operands = [upcast_to_f32(operand) for operand in get_operands(instruction)]
        self.elements_per_feature = self._shape.size // max(self._shape.dims[self._feature_dim], 1)

    def sum_per_feature(self, data: HloOp) -> HloOp:
        return data.sum(remove_dims(tuple(range(data.rank)), [self._feature_dim]))

    def broadcast_statistic(self, statistic: HloOp) -> HloOp:
        return statistic.broadcast(self._shape.dims, [self._feature_dim])

    def compute_inverse_stddev(self, variance: HloOp) -> HloOp:
        return build_op("rsqrt", variance + self._instruction.attrs["epsilon"])

    def normalize_input(self, x: HloOp, scale: HloOp, offset: HloOp, mean: HloOp, variance: HloOp) -> HloOp:
        return (x - self.broadcast_statistic(mean)) * self.broadcast_statistic(
            scale * self.compute_inverse_stddev(variance)
        ) + self.broadcast_statistic(offset)

    def build_result(self, arrays: Sequence[HloOp]) -> Instruction:
        return pack_results(self._instruction.shape, [array.astype(self._shape.dtype) for array in arrays]).instruction


@RULES.register("batch-norm-inference")
def expand_batch_norm_inference(instruction: Instruction) -> Instruction | None:
    builder = _BatchNormBuilder(instruction)
    return builder.build_result([builder.normalize_input(*builder.operands)])


@RULES.register("batch-norm-training")
def expand_batch_norm_training(instruction: Instruction) -> Instruction | None:
    builder = _BatchNormBuilder(instruction)
    x, scale, offset = builder.operands
    mean = builder.sum_per_feature(x) / builder.elements_per_feature
    centered = x - builder.broadcast_statistic(mean)
    variance = builder.sum_per_feature(centered * centered) / builder.elements_per_feature
    return builder.build_result([builder.normalize_input(x, scale, offset, mean, variance), mean, variance])


@RULES.register("batch-norm-grad")
def expand_batch_norm_grad(instruction: Instruction) -> Instruction | None:
    builder = _BatchNormBuilder(instruction)
    x, scale, mean, variance, cotangent = builder.operands
    inverse_stddev = builder.compute_inverse_stddev(variance)
    normalized = (x - builder.broadcast_statistic(mean)) * builder.broadcast_statistic(inverse_stddev)
    scale_gradient, offset_gradient = (
        builder.sum_per_feature(cotangent * normalized),
        builder.sum_per_feature(cotangent),
    )
    mean_term = builder.broadcast_statistic(offset_gradient / builder.elements_per_feature)
    variance_term = normalized * builder.broadcast_statistic(scale_gradient / builder.elements_per_feature)
    x_gradient = (cotangent - mean_term - variance_term) * builder.broadcast_statistic(scale * inverse_stddev)
    return builder.build_result([x_gradient, scale_gradient, offset_gradient])
