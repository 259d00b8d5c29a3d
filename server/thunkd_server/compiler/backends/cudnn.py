"""cuDNN as a backend: it makes a convolution a call of the forward, backward-data or backward-filter operation."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from thunkd_proto.dtypes import DType
from thunkd_server.compiler.backends.gemm_sites import GemmSite, estimate_copy
from thunkd_server.compiler.backends.interface import Backend
from thunkd_server.compiler.fusion.configs import Config, CudnnConfig
from thunkd_server.compiler.fusion.gemm.gemm_shape import can_use_tf32
from thunkd_server.compiler.passes.op_builder import HloOp, build_op, get_operands
from thunkd_server.compiler.performance.gemm import describe_library_workload
from thunkd_server.compiler.performance.hlo_costs import count_gemm_operations
from thunkd_server.compiler.performance.model import Estimate, Workload, add_estimates, estimate_time
from thunkd_server.executable.convolution_call import CONVOLUTION_CALL_TARGET, ConvolutionCall, ConvolutionKind
from thunkd_server.executable.families import KernelFamily
from thunkd_server.executable.loop_unrolling import POINTER_ALIGNMENT
from thunkd_server.hlo.attributes import ConvolutionDimensionNumbers, PaddingDimension, WindowDimension
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape

_TYPES = (DType.BF16, DType.F16, DType.F32, DType.F64)
_ENGINE_COUNT = 6
_MIN_WORKSPACE_BYTES, _MAX_WORKSPACE_BYTES = 4 << 20, 64 << 20
_EFFICIENCY = 0.75  # relative to cuBLASLt on a GEMM of the same size
_DEPTHWISE_EFFICIENCY = 0.3
_MIN_PADDED_CHANNELS = 4  # cuDNN has tensor-core kernels for the first layer of a network


@dataclass(frozen=True)
class _CudnnProblem:
    """A convolution in cuDNN's terms. Arrays have their channels last; see ConvolutionCall."""

    call: ConvolutionCall
    operands: tuple[HloOp, HloOp]
    result_axes: tuple[int, ...]  # for each dimension of cuDNN's result, its position in the instruction's
    group_count: int


@dataclass(frozen=True)
class _CudnnWindow:
    stride: int
    dilation: int
    low: int
    high: int


def _fit_window(
    input_size: int, filter_size: int, output_size: int, stride: int, dilation: int, low: int
) -> _CudnnWindow:
    """Takes the high padding equal to the low one if that gives `output_size`, and otherwise the least that does."""
    min_high = (output_size - 1) * stride + (filter_size - 1) * dilation + 1 - input_size - low
    high = low if min_high <= low < min_high + stride else max(min_high, min(min_high + stride - 1, 0))
    return _CudnnWindow(stride, dilation, low, high)


def _create_call(kind: ConvolutionKind, windows: Sequence[_CudnnWindow]) -> ConvolutionCall | None:
    if any(min(window.low, window.high) < 0 for window in windows):
        return None
    strides, dilations, lows, highs = zip(*map(dataclasses.astuple, windows), strict=True)
    return ConvolutionCall(kind, strides, dilations, lows, highs)


def _orient_filter(array: HloOp, windows: Sequence[WindowDimension], reverse: bool = False) -> HloOp:
    return array.reverse(1 + index for index, window in enumerate(windows) if window.reverse != reverse)


def _match_problem(convolution: Instruction) -> _CudnnProblem | None:
    (image, kernel), attrs, shape = get_operands(convolution), convolution.attrs, convolution.shape
    dims: ConvolutionDimensionNumbers = attrs["dims"]
    windows: Sequence[WindowDimension] = attrs["window"]
    is_too_large = max(shape.size, image.shape.size, kernel.shape.size) >= 2**31
    if shape.dtype not in _TYPES or image.dtype is not shape.dtype or not 1 <= len(windows) <= 3 or is_too_large:
        return None
    image_sizes = [image.dims[axis] for axis in dims.input_spatial]
    result_sizes = [shape.dims[axis] for axis in dims.output_spatial]
    geometry = list(zip(windows, image_sizes, result_sizes, strict=True))
    is_image_dilated = any(window.base_dilation > 1 for window in windows)
    has_large_window = math.prod(window.size for window in windows) > math.prod(result_sizes)

    if not is_image_dilated and attrs["feature_groups"] == 1 and (has_large_window or attrs["batch_groups"] > 1):
        # The batch is summed over, and the "kernel" is the gradient of the layer's output.
        fitted = [_fit_window(size, count, w.size, w.window_dilation, w.stride, w.low) for w, size, count in geometry]
        x = image.transpose((dims.input_feature, *dims.input_spatial, dims.input_batch))
        dy = kernel.transpose((dims.kernel_input_feature, *dims.kernel_spatial, dims.kernel_output_feature))
        call, axes = (
            _create_call("backward-filter", fitted),
            (dims.output_feature, *dims.output_spatial, dims.output_batch),
        )
        return _CudnnProblem(call, (x, _orient_filter(dy, windows)), axes, attrs["batch_groups"]) if call else None

    if attrs["batch_groups"] > 1:
        return None
    group_count, axes = attrs["feature_groups"], (dims.output_batch, *dims.output_spatial, dims.output_feature)
    x = image.transpose((dims.input_batch, *dims.input_spatial, dims.input_feature))
    w = kernel.transpose((dims.kernel_output_feature, *dims.kernel_spatial, dims.kernel_input_feature))
    if not is_image_dilated:
        fitted = [_fit_window(size, w.size, count, w.stride, w.window_dilation, w.low) for w, size, count in geometry]
        call = _create_call("forward", fitted)
        return _CudnnProblem(call, (x, _orient_filter(w, windows)), axes, group_count) if call else None

    if any(window.stride > 1 for window in windows):
        return None
    fitted = [
        _fit_window(count, w.size, size, w.base_dilation, w.window_dilation, (w.size - 1) * w.window_dilation - w.low)
        for w, size, count in geometry
    ]
    # Within each group, the features and the channels are swapped.
    grouped = _orient_filter(w, windows, reverse=True).reshape((group_count, w.dims[0] // group_count, *w.dims[1:]))
    swapped = grouped.transpose((0, w.rank, *range(2, w.rank), 1))
    call = _create_call("backward-data", fitted)
    return (
        _CudnnProblem(call, (x, swapped.reshape((x.dims[-1], *swapped.dims[2:]))), axes, group_count) if call else None
    )


def _pad_channel_count(count: int, dtype: DType) -> int:
    """Tensor-core kernels need rows of channels that are multiples of 16 bytes."""
    return (
        _MIN_PADDED_CHANNELS
        if count <= _MIN_PADDED_CHANNELS
        else count + -count % (POINTER_ALIGNMENT // dtype.itemsize)
    )


def _pad_to(array: HloOp, dims: Sequence[int]) -> HloOp:
    if array.dims == tuple(dims):
        return array
    return array.pad(0, (PaddingDimension(0, new - old) for old, new in zip(array.dims, dims, strict=True)))


def _list_padded_dims(problem: _CudnnProblem, shape: Shape) -> list[tuple[int, ...]]:
    """Returns the padded dimensions of the two operands and the result."""
    all_dims = [
        *(operand.dims for operand in problem.operands),
        tuple(shape.dims[axis] for axis in problem.result_axes),
    ]
    if problem.group_count > 1 or shape.dtype is DType.F64:
        return all_dims
    filter_index = 2 if problem.call.kind == "backward-filter" else 1
    return [
        (
            _pad_channel_count(first, shape.dtype) if index == filter_index else first,
            *spatial,
            _pad_channel_count(last, shape.dtype),
        )
        for index, (first, *spatial, last) in enumerate(all_dims)
    ]


class CudnnBackend(Backend[GemmSite]):
    def list_configs(self, site: GemmSite) -> Sequence[Config]:
        is_supported = site.hero.opcode == "convolution" and _match_problem(site.hero)
        return [CudnnConfig(rank) for rank in range(_ENGINE_COUNT)] if is_supported else []

    def get_family(self, site: GemmSite, config: Config) -> KernelFamily:
        return KernelFamily.CUDNN

    def estimate_time(self, site: GemmSite, config: Config) -> Estimate:
        gpu, hero, problem = self.target.gpu, site.hero, _match_problem(site.hero)
        assert problem
        gemm = site.describe_gemm(False, False)
        workload = describe_library_workload(gemm, True)
        workload = dataclasses.replace(workload, efficiency=workload.efficiency * _EFFICIENCY)
        if problem.group_count > 1 and min(gemm.extents.m, gemm.extents.n) == 1:
            operations = count_gemm_operations(gemm.extents.multiply_adds, gemm.accumulator_type, None)
            workload = Workload(
                gemm.memory_bytes, operations, _DEPTHWISE_EFFICIENCY, launch_count=workload.launch_count
            )
        steps = [estimate_time(workload, gpu)]
        *operand_dims, result_dims = _list_padded_dims(problem, hero.shape)
        for original, operand, dims in zip(hero.operands, problem.operands, operand_dims, strict=True):
            is_moved = operand.instruction is not original or operand.dims != dims
            steps += site.estimate_operand_kernel(original, gpu) or [estimate_copy(original, gpu)] * is_moved
        is_result_moved = result_dims != hero.shape.dims or list(problem.result_axes) != sorted(problem.result_axes)
        steps += site.estimate_epilogue_kernel(gpu) or [estimate_copy(hero, gpu)] * is_result_moved
        return add_estimates(steps)

    def get_workspace_bytes(self, site: GemmSite, config: Config) -> int:
        """Engines that split the sum keep partial results there; others, a reordered filter."""
        problem = _match_problem(site.hero)
        assert problem
        (x, dy), largest_bytes = problem.operands, max(value.shape.nbytes for value in (site.hero, *site.hero.operands))
        if problem.call.kind == "backward-filter" and x.dtype is DType.F32 and x.dims[-1] <= _MIN_PADDED_CHANNELS:
            return 2 * x.shape.nbytes + dy.shape.nbytes + _MIN_WORKSPACE_BYTES  # its fast engines transpose both
        return min(max(largest_bytes, _MIN_WORKSPACE_BYTES), _MAX_WORKSPACE_BYTES)

    def lower(self, site: GemmSite, config: Config) -> Instruction:
        shape, problem = site.hero.shape, _match_problem(site.hero)
        assert problem and isinstance(config, CudnnConfig)
        call = dataclasses.replace(problem.call, allows_tf32=can_use_tf32(site.hero), engine_rank=config.engine_rank)
        *operand_dims, result_dims = _list_padded_dims(problem, shape)
        operands = list(map(_pad_to, problem.operands, operand_dims))
        call_dims = result_dims
        if len(call.strides) == 1:  # cuDNN needs two spatial dimensions
            call = dataclasses.replace(
                call,
                strides=(1, *call.strides),
                dilations=(1, *call.dilations),
                low_padding=(0, *call.low_padding),
                high_padding=(0, *call.high_padding),
            )
            operands = [operand.reshape((operand.dims[0], 1, *operand.dims[1:])) for operand in operands]
            call_dims = (result_dims[0], 1, *result_dims[1:])
        (result,) = build_op(
            "library-call",
            *operands,
            shape=Shape.make_tuple([shape.with_dims(call_dims)]),
            routine=CONVOLUTION_CALL_TARGET,
            settings=call.to_json(),
            config=config,
            workspace_bytes=self.get_workspace_bytes(site, config),
        ).unpack_tuple()
        sizes = tuple(shape.dims[axis] for axis in problem.result_axes)
        result = result.reshape(result_dims)
        result = result if sizes == result_dims else result.slice_with_sizes([0] * shape.rank, sizes)
        return result.transpose(map(problem.result_axes.index, range(shape.rank))).instruction
