"""Dots, convolutions, solvers and FFTs, accumulated in 64 bits."""

import math

import numpy as np

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.attributes import Dims, DotDimensionNumbers
from thunkd_server.hlo.evaluation.values import EvaluationRule, convert, widen_array
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape_inference.checks import remove_dims
from thunkd_server.hlo.shape_inference.linear_algebra import get_group_size_dims

Array = np.ndarray


def _promote_operand(array: Array, result_type: DType) -> Array:
    """Converts a dot operand to the accumulator type for `result_type`."""
    if result_type.is_float or result_type.is_complex:
        return convert(array, DType.F64 if result_type.is_float else DType.C128)
    return widen_array(convert(array, result_type))


def _contract_operands(lhs: Array, rhs: Array, dims: DotDimensionNumbers) -> Array:
    def to_matrices(array: Array, *groups: Dims) -> Array:
        sizes = [math.prod(array.shape[dim] for dim in group) for group in groups]
        return array.transpose([dim for group in groups for dim in group]).reshape(sizes)

    lhs_free = remove_dims(tuple(range(lhs.ndim)), dims.lhs_batch + dims.lhs_contracting)
    rhs_free = remove_dims(tuple(range(rhs.ndim)), dims.rhs_batch + dims.rhs_contracting)
    left = to_matrices(lhs, dims.lhs_batch, lhs_free, dims.lhs_contracting)
    right = to_matrices(rhs, dims.rhs_batch, dims.rhs_contracting, rhs_free)
    result_dims = [lhs.shape[dim] for dim in dims.lhs_batch + lhs_free] + [rhs.shape[dim] for dim in rhs_free]
    return (left @ right).reshape(result_dims)


def _evaluate_dot(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    dtype = instruction.shape.dtype
    return convert(
        _contract_operands(_promote_operand(lhs, dtype), _promote_operand(rhs, dtype), instruction.attrs["dims"]), dtype
    )


def _evaluate_ragged_dot(instruction: Instruction, lhs: Array, rhs: Array, sizes: Array) -> Array:
    """For each group, a dot in which all of lhs outside the group is zero."""
    dims, ragged_dim, group_dim = (instruction.attrs[name] for name in ("dims", "ragged_dim", "group_dim"))
    if ragged_dim in dims.lhs_batch:
        return _evaluate_dot(instruction, lhs, rhs)
    dtype = instruction.shape.dtype
    lhs, rhs, sizes = _promote_operand(lhs, dtype), _promote_operand(rhs, dtype), widen_array(sizes).astype(np.int64)
    grid = np.indices(lhs.shape, sparse=True)
    leading = tuple(grid[dim] for dim in get_group_size_dims(dims, ragged_dim, lhs.ndim))[: sizes.ndim - 1]
    ends, result = sizes.cumsum(-1), np.zeros(instruction.shape.dims, lhs.dtype)
    for group in range(sizes.shape[-1]):
        end, size = ends[(*leading, group)], sizes[(*leading, group)]
        masked = np.where((end - size <= grid[ragged_dim]) & (grid[ragged_dim] < end), lhs, np.zeros((), lhs.dtype))
        if group_dim is None:
            result[group] = _contract_operands(masked, rhs, dims)
        else:
            result += _contract_operands(masked, rhs.take([group], group_dim), dims).reshape(result.shape)
    return convert(result, dtype)


def _evaluate_convolution(instruction: Instruction, image: Array, kernel: Array) -> Array:
    """Runs one matmul per kernel tap, over the output positions where it reads neither padding nor a dilation hole."""
    attrs, shape = instruction.attrs, instruction.shape
    dims, groups = attrs["dims"], attrs["feature_groups"] * attrs["batch_groups"]
    if not (image.size and kernel.size and shape.size):
        return np.zeros(shape.dims, shape.dtype.numpy)
    image = _promote_operand(image, shape.dtype).transpose(*dims.input_spatial, dims.input_batch, dims.input_feature)
    kernel = _promote_operand(kernel, shape.dtype)
    kernel = kernel.transpose(*dims.kernel_spatial, dims.kernel_input_feature, dims.kernel_output_feature)
    # Both become (spatial..., group, row, column).
    image = np.stack(np.split(image, groups, -2 if attrs["batch_groups"] > 1 else -1), -3)
    kernel = np.stack(np.split(kernel, groups, -1), -3)
    output_sizes = [shape.dims[dim] for dim in dims.output_spatial]
    result = np.zeros((*output_sizes, *image.shape[-3:-1], kernel.shape[-1]), image.dtype)
    for taps in np.ndindex(kernel.shape[:-3]):
        sources, targets = [], []
        for tap, dim, size, count in zip(taps, attrs["window"], image.shape, output_sizes, strict=False):
            offset = (dim.size - 1 - tap if dim.reverse else tap) * dim.window_dilation - dim.low
            source, remainder = np.divmod(np.arange(count) * dim.stride + offset, dim.base_dilation)
            targets.append(np.flatnonzero((remainder == 0) & (source >= 0) & (source < size)))
            sources.append(source[targets[-1]])
        result[np.ix_(*targets)] += image[np.ix_(*sources)] @ kernel[taps]
    result = np.moveaxis(result, -3, -2).reshape(*output_sizes, image.shape[-2], -1)
    order = np.argsort([*dims.output_spatial, dims.output_batch, dims.output_feature])
    return convert(result.transpose(order), shape.dtype)


def _evaluate_gemm(instruction: Instruction, lhs: Array, rhs: Array, *epilogue_operands: Array) -> Array:
    attrs, shape = instruction.attrs, instruction.shape
    if attrs["windows"]:
        raise UnsupportedError("the evaluator cannot run a GEMM with fused dynamic slices (attribute `windows`)")

    def get_indices(name: str, rows: str, columns: str) -> Array:
        grid = np.indices((attrs["batch"], attrs[rows], attrs[columns]), sparse=True)
        terms = (index * stride for index, stride in zip(grid, attrs[f"{name}_strides"], strict=True))
        return sum(terms, np.asarray(attrs.get(f"{name}_offset", 0)))

    left, right = lhs.ravel()[get_indices("lhs", "m", "k")], rhs.ravel()[get_indices("rhs", "k", "n")]
    accumulator, targets = (
        _promote_operand(left, shape.dtype) @ _promote_operand(right, shape.dtype),
        get_indices("result", "m", "n"),
    )
    if attrs["has_addend"]:
        accumulator += _promote_operand(epilogue_operands[0].ravel()[targets], shape.dtype)
    if attrs["has_bias"]:
        accumulator += _promote_operand(epilogue_operands[-1].ravel(), shape.dtype)
    result = np.zeros(shape.size, shape.dtype.numpy)
    result[targets] = convert(accumulator, shape.dtype)
    return result.reshape(shape.dims)


def _evaluate_cholesky(instruction: Instruction, a: Array) -> Array:
    """The other triangle is zero. A matrix that is not positive definite gives NaN throughout."""
    result = widen_array(a).copy()
    for index in np.ndindex(a.shape[:-2]):
        try:
            result[index] = np.linalg.cholesky(result[index], upper=not instruction.attrs["lower"])
        except np.linalg.LinAlgError:
            result[index] = np.nan
    return convert(result, instruction.shape.dtype)


def triangular_solve(a: Array, b: Array, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str) -> Array:
    """By substitution, so that a singular matrix gives infinities and not an exception."""
    a, x = widen_array(a).conj() if transpose_a == "ADJOINT" else widen_array(a), widen_array(b).copy()
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = a.mT, not lower
    rows = x if left_side else x.mT
    for row in range(a.shape[-1])[:: 1 if lower else -1]:
        solved = slice(row) if lower else slice(row + 1, None)
        rows[..., row, None, :] -= a[..., row, None, solved] @ rows[..., solved, :]
        if not unit_diagonal:
            rows[..., row, :] /= a[..., row, row, None]
    return x


def _evaluate_fft(instruction: Instruction, x: Array) -> Array:
    shape, lengths = instruction.shape, instruction.attrs["fft_length"]
    if not shape.size:
        return np.zeros(shape.dims, shape.dtype.numpy)
    transform = getattr(np.fft, f"{instruction.attrs['fft_type'].lower()}n")
    return convert(transform(widen_array(x), lengths, range(-len(lengths), 0)), shape.dtype)


RULES: dict[str, EvaluationRule] = {
    "dot": _evaluate_dot,
    "ragged-dot": _evaluate_ragged_dot,
    "convolution": _evaluate_convolution,
    "product": _evaluate_gemm,
    "cholesky": _evaluate_cholesky,
    "triangular-solve": lambda instruction, a, b: convert(
        triangular_solve(a, b, **instruction.attrs), instruction.shape.dtype
    ),
    "fft": _evaluate_fft,
}
