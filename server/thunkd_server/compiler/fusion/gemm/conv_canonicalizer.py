"""Rewrites convolutions into forms that lower to efficient implicit GEMMs."""

import math
from dataclasses import replace

from thunkd_server.compiler.fusion.gemm.gemm_shape import get_gemm_shape
from thunkd_server.compiler.passes.op_builder import HloOp, clone_op, full, get_operands, stack
from thunkd_server.executable.target import Target
from thunkd_server.hlo.attributes import ConvolutionDimensionNumbers, WindowDimension
from thunkd_server.hlo.ir import Instruction

_MIN_GPU_MACS, _MIN_HOST_MACS = 2**28, 2**20  # multiply-adds
_MAX_PHASES = 16
_MIN_CHANNELS = 8


def canonicalize_convolution(convolution: Instruction, target: Target) -> Instruction | None:
    """Each rewrite adds kernels, so it applies only if `convolution` has enough multiply-adds to amortize them."""
    if get_gemm_shape(convolution).multiply_adds < (_MIN_GPU_MACS if target.is_gpu else _MIN_HOST_MACS):
        return None
    return _convert_to_channels_last(convolution) or _decompose_polyphase(convolution)


def _convert_to_channels_last(convolution: Instruction) -> Instruction | None:
    """Transposes to channels-last (NHWC): vector loads along a spatial dimension are misaligned and cross padding."""
    (image, weights), dims = get_operands(convolution), convolution.attrs["dims"]
    taps = math.prod(window.size for window in convolution.attrs["window"])
    # In a weight gradient the window is larger than the output, and the input's channels act as the batch.
    is_weight_gradient = taps > math.prod(convolution.shape.dims[axis] for axis in dims.output_spatial)
    channels = dims.input_batch if is_weight_gradient else dims.input_feature
    is_suitable = taps > 1 and image.dims[channels] >= _MIN_CHANNELS * get_gemm_shape(convolution).batch
    if not is_suitable or image.rank - 1 not in dims.input_spatial:
        return None
    image, (batch, feature, *spatial) = _move_dim_last(
        image, channels, dims.input_batch, dims.input_feature, *dims.input_spatial
    )
    dims = replace(dims, input_batch=batch, input_feature=feature, input_spatial=tuple(spatial))
    if not is_weight_gradient:
        kernel_axes = (dims.kernel_input_feature, dims.kernel_output_feature, *dims.kernel_spatial)
        weights, (feature, output, *spatial) = _move_dim_last(weights, dims.kernel_input_feature, *kernel_axes)
        dims = replace(dims, kernel_input_feature=feature, kernel_output_feature=output, kernel_spatial=tuple(spatial))
    return clone_op(convolution, [image, weights], convolution.shape.dims, dims=dims).instruction


def _move_dim_last(array: HloOp, dim: int, *axes: int) -> tuple[HloOp, list[int]]:
    """Returns `array` with `dim` moved to the end, and the new index of each of `axes`."""
    last = array.rank - 1
    return array.move_dim(dim, last), [last if axis == dim else axis - (axis > dim) for axis in axes]


def _decompose_polyphase(convolution: Instruction) -> Instruction | None:
    """Polyphase decomposition of a base-dilated (transposed) convolution, where most taps read dilation holes.

    Which taps do depends only on the output index modulo the dilation (its phase), so each phase gets a dense
    convolution over its taps, and the results are interleaved.
    """
    windows = convolution.attrs["window"]
    dilated = [dim for dim, window in enumerate(windows) if window.base_dilation > 1]
    has_unit_strides = all(windows[dim].stride == windows[dim].window_dilation == 1 for dim in dilated)
    if not has_unit_strides or not 1 < math.prod(window.base_dilation for window in windows) <= _MAX_PHASES:
        return None
    sizes = convolution.shape.dims
    return _interleave_phases(convolution, dilated).slice_with_sizes([0] * len(sizes), sizes).instruction


def _interleave_phases(convolution: Instruction, dilated: list[int]) -> HloOp:
    if not dilated:
        return HloOp(convolution)
    spatial, *others = dilated
    axis, phase_count = (
        convolution.attrs["dims"].output_spatial[spatial],
        convolution.attrs["window"][spatial].base_dilation,
    )
    results = [_create_phase_convolution(convolution, spatial, phase) for phase in range(phase_count)]
    outputs = [None if result is None else _interleave_phases(result, others) for result in results]
    sizes = next(output.dims for output in outputs if output is not None)
    stacked = stack(
        [full(0, convolution.shape.dtype, sizes) if output is None else output for output in outputs], axis + 1
    )
    return stacked.reshape((*sizes[:axis], sizes[axis] * phase_count, *sizes[axis + 1 :]))


def _create_phase_convolution(convolution: Instruction, spatial: int, phase: int) -> Instruction | None:
    """Returns the dense convolution for the output indices in `phase`, or None if every tap reads a dilation hole."""
    image, weights = get_operands(convolution)
    dims: ConvolutionDimensionNumbers = convolution.attrs["dims"]
    windows = list(convolution.attrs["window"])
    window, sizes = windows[spatial], list(convolution.shape.dims)
    dilation = window.base_dilation
    first = (window.low - phase) % dilation
    tap_count = len(range(first, window.size, dilation))
    if not tap_count:
        return None
    output_size = sizes[dims.output_spatial[spatial]] = math.ceil(sizes[dims.output_spatial[spatial]] / dilation)
    low = (window.low - phase - first) // dilation
    high = output_size + tap_count - 1 - image.dims[dims.input_spatial[spatial]] - low
    windows[spatial] = WindowDimension(tap_count, low=low, high=high, reverse=window.reverse)
    start = (window.size - 1 - first) % dilation if window.reverse else first
    phase_weights = weights.slice_dim(dims.kernel_spatial[spatial], start, window.size, dilation)
    return clone_op(convolution, [image, phase_weights], sizes, window=tuple(windows)).instruction
