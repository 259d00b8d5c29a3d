"""A dot or convolution as a GEMM: its two operand matrices, and its epilogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.codegen.builder import Value
from thunkd_server.compiler.codegen.elemental import Condition, ElementalIrEmitter
from thunkd_server.compiler.codegen.emitters.gemm.operands import (
    CollapsedDimension,
    GemmIndex,
    GemmOperand,
    make_gemm_operand,
    sort_by_axis,
)
from thunkd_server.compiler.codegen.emitters.loop import MaskedIndex, plan_elementwise_kernel
from thunkd_server.compiler.codegen.index import AffineExpr, Index, delinearize_index, linearize_index
from thunkd_server.compiler.codegen.kernel import FusionEmissionPlan, FusionEmitterContext, KernelBuilder, KernelSpec
from thunkd_server.compiler.codegen.type_conversion import convert
from thunkd_server.compiler.fusion.gemm.gemm_shape import GemmShape, get_accumulator_type, get_dot_operands
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.ir import Instruction


@dataclass(frozen=True)
class GemmProblem:
    instruction: Instruction
    lhs: GemmOperand
    rhs: GemmOperand
    to_linear_index: Callable[[AffineExpr, AffineExpr, AffineExpr], AffineExpr]
    """Maps (batch, row, column) to the result. Columns within `minor_extent` are usually contiguous there."""
    to_coordinates: Callable[[AffineExpr], Index]
    """The inverse of `to_linear_index`."""

    @property
    def shape(self) -> GemmShape:
        return GemmShape(self.lhs.batch_size, self.lhs.outer.extent, self.rhs.outer.extent, self.lhs.k.extent)

    @property
    def dtype(self) -> DType:
        return get_accumulator_type(self.instruction)

    def transpose(self) -> "GemmProblem":
        """With rows and columns exchanged."""

        def to_coordinates(linear_index: AffineExpr) -> Index:
            batch, row, column = self.to_coordinates(linear_index)
            return batch, column, row

        return GemmProblem(
            self.instruction,
            self.rhs,
            self.lhs,
            lambda batch, row, column: self.to_linear_index(batch, column, row),
            to_coordinates,
        )

    def get_contiguous_columns(self) -> int:
        """How many consecutive columns are consecutive in the result."""
        columns = self.rhs.outer
        last = self.to_linear_index(AffineExpr(), AffineExpr(), AffineExpr(columns.extent - 1))
        return columns.extent if last.constant == columns.extent - 1 else columns.minor_extent


def make_gemm_problem(instruction: Instruction) -> GemmProblem:
    if instruction.opcode == "convolution":
        return _ImplicitGemmConvolution(instruction).to_gemm_problem()
    lhs, rhs = map(make_gemm_operand, get_dot_operands(instruction))
    dims = (lhs.batch_size, lhs.outer.extent, rhs.outer.extent)
    return GemmProblem(
        instruction,
        lhs,
        rhs,
        lambda *index: linearize_index(index, dims),
        lambda linear_index: delinearize_index(linear_index, dims),
    )


def _sort_axes_by_key(keys: Dims, axes: Dims) -> list[int]:
    return [axis for _, axis in sorted(zip(keys, axes, strict=True))]


class _ImplicitGemmConvolution:
    """Implicit GEMM (im2col): the image is a matrix with a row for each output position and a column for each tap and
    channel.
    """

    def __init__(self, convolution: Instruction) -> None:
        self.convolution = convolution
        self.image, self.weights = convolution.operands
        self.dims = dims = convolution.attrs["dims"]
        self.group_count = convolution.attrs["feature_groups"] * convolution.attrs["batch_groups"]
        result = convolution.shape.dims
        self.features = CollapsedDimension((result[dims.output_feature] // self.group_count,))
        # Positions, taps and channels follow the image's axis order, so that matrix reads are contiguous.
        self.position_axes = _sort_axes_by_key(
            (dims.input_batch, *dims.input_spatial), (dims.output_batch, *dims.output_spatial)
        )
        self.positions = CollapsedDimension(tuple(result[axis] for axis in self.position_axes))
        self.tap_axes = _sort_axes_by_key(
            (dims.input_feature, *dims.input_spatial), (dims.kernel_input_feature, *dims.kernel_spatial)
        )
        self.taps = CollapsedDimension(tuple(self.weights.shape.dims[axis] for axis in self.tap_axes))

    def to_gemm_problem(self) -> GemmProblem:
        image = GemmOperand(self.image, self.group_count, self.positions, self.taps, self._map_image_index)
        weights = GemmOperand(self.weights, self.group_count, self.features, self.taps, self._map_weight_index)
        problem = GemmProblem(self.convolution, image, weights, self._to_linear_index, self._to_coordinates)
        after_features = self.convolution.shape.dims[self.dims.output_feature + 1 :]
        return problem if CollapsedDimension(after_features).extent == 1 else problem.transpose()

    def _to_coordinates(self, linear_index: AffineExpr) -> Index:
        index = delinearize_index(linear_index, self.convolution.shape.dims)
        group, feature = divmod(index[self.dims.output_feature], self.features.extent)
        return group, linearize_index([index[axis] for axis in self.position_axes], self.positions.dims), feature

    def _to_linear_index(self, group: AffineExpr, output_position: AffineExpr, feature: AffineExpr) -> AffineExpr:
        coordinates = (*self.positions.delinearize_index(output_position), group * self.features.extent + feature)
        index = sort_by_axis((*self.position_axes, self.dims.output_feature), coordinates)
        return linearize_index(index, self.convolution.shape.dims)

    def _map_image_index(
        self, elemental: ElementalIrEmitter, gemm_index: GemmIndex, conditions: list[Condition]
    ) -> Index:
        (group, output_position, k), dims, attrs = gemm_index, self.dims, self.convolution.attrs
        output_coordinates = dict(
            zip(self.position_axes, self.positions.delinearize_index(output_position), strict=True)
        )
        taps = dict(zip(self.tap_axes, self.taps.delinearize_index(k), strict=True))
        batch, channel = output_coordinates[dims.output_batch], taps[dims.kernel_input_feature]
        if attrs["batch_groups"] > 1:
            batch += group * self.convolution.shape.dims[dims.output_batch]
        else:
            channel += group * self.weights.shape.dims[dims.kernel_input_feature]
        spatial = [
            elemental.get_window_coordinate(
                window, output_coordinates[output], taps[kernel], self.image.shape.dims[axis], conditions
            )
            for window, axis, kernel, output in zip(
                attrs["window"], dims.input_spatial, dims.kernel_spatial, dims.output_spatial, strict=True
            )
        ]
        return sort_by_axis((dims.input_batch, dims.input_feature, *dims.input_spatial), (batch, channel, *spatial))

    def _map_weight_index(self, _: ElementalIrEmitter, gemm_index: GemmIndex, __: list[Condition]) -> Index:
        (group, feature, k), dims = gemm_index, self.dims
        windows = dict(zip(dims.kernel_spatial, self.convolution.attrs["window"], strict=True))
        taps = [
            tap * -1 + (windows[axis].size - 1) if axis in windows and windows[axis].reverse else tap
            for axis, tap in zip(self.tap_axes, self.taps.delinearize_index(k), strict=True)
        ]
        return sort_by_axis(
            (*self.tap_axes, dims.kernel_output_feature), (*taps, group * self.features.extent + feature)
        )


class Epilogue:
    """Applies the fused epilogue to the accumulators and stores the outputs.

    If `split_k` > 1, partial sums go to a workspace, and a second launch adds them in a fixed order.
    """

    def __init__(self, context: FusionEmitterContext, problem: GemmProblem, split_k: int) -> None:
        self.context, self.problem, self.split_k = context, problem, split_k
        self._size = problem.instruction.shape.size

    def create_plan(self, spec: KernelSpec, variant: str) -> FusionEmissionPlan:
        if self.split_k == 1:
            return FusionEmissionPlan([spec], variant=variant)
        workspace_bytes = self.split_k * self._size * self.problem.dtype.itemsize
        steps = [spec, plan_elementwise_kernel(self.context, self._size, self._reduce_splits)]
        return FusionEmissionPlan(steps, [workspace_bytes], variant=variant + "-split")

    def store_results(
        self, kernel: KernelBuilder, split_index: AffineExpr, results: Sequence[tuple[MaskedIndex, Value]]
    ) -> None:
        if self.split_k == 1:
            self._emit_outputs(kernel, results)
            return
        workspace = kernel.get_workspace(0, self.problem.dtype, self.split_k * self._size)
        for (linear_index, mask), value in results:
            workspace.store(split_index * self._size + linear_index, value, mask)

    def _reduce_splits(self, kernel: KernelBuilder, masked_indices: Sequence[MaskedIndex]) -> None:
        workspace = kernel.get_workspace(0, self.problem.dtype, self.split_k * self._size)
        totals = [kernel.builder.create_variable(workspace.load(*masked_index)) for masked_index in masked_indices]
        with kernel.emit_range_loop(self.split_k, AffineExpr(1)) as split_index:
            for total, (linear_index, mask) in zip(totals, masked_indices, strict=True):
                total.store(total.load() + workspace.load(split_index * self._size + linear_index, mask))
        self._emit_outputs(
            kernel, [(masked_index, total.load()) for masked_index, total in zip(masked_indices, totals, strict=True)]
        )

    def _emit_outputs(self, kernel: KernelBuilder, accumulators: Sequence[tuple[MaskedIndex, Value]]) -> None:
        """Computes every value before storing any, since an output may alias an operand."""
        instruction, output_values = self.problem.instruction, []
        for masked_index, value in accumulators:
            elemental = ElementalIrEmitter(kernel)
            elemental.bind_results(
                instruction, [convert(value, self.problem.dtype, instruction.shape.dtype, kernel.on_gpu)]
            )
            output_values.append(
                [elemental.emit_at(output, *masked_index) for output in self.context.computation.get_outputs()]
            )
        for ((linear_index, mask), _), values in zip(accumulators, output_values, strict=True):
            for index, value in enumerate(values):
                kernel.get_output(index).store(linear_index, value, mask)
