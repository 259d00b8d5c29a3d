"""Shape rules of dots, convolutions, solvers and FFTs."""

from thunkd_proto.dtypes import DType
from thunkd_server.hlo.attributes import Dims, DotDimensionNumbers
from thunkd_server.hlo.ir import Instruction
from thunkd_server.hlo.shape import Shape
from thunkd_server.hlo.shape_inference.checks import (
    UNDECLARED,
    ShapeRule,
    check_dimensions,
    check_shape,
    get_declared_array_shape,
    get_operand_shapes,
    get_window_output_dims,
    remove_dims,
    require,
)


def _infer_result_type(instruction: Instruction) -> DType:
    """Returns the declared element type of a dot or convolution, which may be any; the default is operand 0's."""
    require(instruction.attrs["precision"] in ("default", "highest"), "precision must be default or highest")
    if instruction.shape is UNDECLARED:
        return instruction.operands[0].shape.dtype
    return get_declared_array_shape(instruction).dtype


def _infer_dot(instruction: Instruction) -> Shape:
    lhs, rhs = get_operand_shapes(instruction)[:2]
    dims = instruction.attrs["dims"]
    lhs_used, rhs_used = dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting
    check_dimensions("the batch and contracting dimensions of the left operand", lhs_used, lhs.rank)
    check_dimensions("the batch and contracting dimensions of the right operand", rhs_used, rhs.rank)
    for kind, left, right in (
        ("batch", dims.lhs_batch, dims.rhs_batch),
        ("contracting", dims.lhs_contracting, dims.rhs_contracting),
    ):
        matched = [lhs.dims[dim] for dim in left] == [rhs.dims[dim] for dim in right]
        require(matched, "{} dimensions {} of {} and {} of {} must have equal sizes", kind, left, lhs, right, rhs)
    batch = tuple(lhs.dims[dim] for dim in dims.lhs_batch)
    return Shape(
        _infer_result_type(instruction), batch + remove_dims(lhs.dims, lhs_used) + remove_dims(rhs.dims, rhs_used)
    )


def _infer_ragged_dot(instruction: Instruction) -> Shape:
    lhs, rhs, sizes = get_operand_shapes(instruction)
    dims, ragged_dim, group_dim = (
        instruction.attrs["dims"],
        instruction.attrs["ragged_dim"],
        instruction.attrs["group_dim"],
    )
    dot_shape = _infer_dot(instruction)
    check_dimensions("lhs_ragged_dims", [ragged_dim], lhs.rank)
    require(sizes.dtype.is_integer and sizes.dims, "the group sizes must be an array of integers, got {}", sizes)
    leading = tuple(lhs.dims[dim] for dim in get_group_size_dims(dims, ragged_dim, lhs.rank))
    require(sizes.dims[:-1] in ((), leading), "leading group size dims must be {} or []", list(leading))
    if ragged_dim in dims.lhs_batch + dims.lhs_contracting:
        require(group_dim is None, "rhs_group_dims must be empty for a ragged batch or contracting dimension")
        return dot_shape if ragged_dim in dims.lhs_batch else dot_shape.with_dims((sizes.dims[-1], *dot_shape.dims))
    free = remove_dims(tuple(range(rhs.rank)), dims.rhs_batch + dims.rhs_contracting)
    require(
        group_dim in free and rhs.dims[group_dim] == sizes.dims[-1], "rhs_group_dims must name a slice for each group"
    )
    return dot_shape.with_dims(remove_dims(dot_shape.dims, [dot_shape.rank - len(free) + free.index(group_dim)]))


def get_group_size_dims(dims: DotDimensionNumbers, ragged_dim: int, rank: int) -> Dims:
    """The dimensions of lhs for which a ragged dot's group sizes may differ."""
    free = remove_dims(tuple(range(rank)), dims.lhs_batch + dims.lhs_contracting)
    order = dims.lhs_batch + (dims.lhs_contracting if ragged_dim in dims.lhs_contracting else free)
    return order[: order.index(ragged_dim)]


def _infer_convolution(instruction: Instruction) -> Shape:
    image, kernel = get_operand_shapes(instruction)
    dims, window = instruction.attrs["dims"], instruction.attrs["window"]
    require(image.rank == kernel.rank, "{} and {} must have the same rank", image, kernel)
    output_order = (dims.output_batch, dims.output_feature, *dims.output_spatial)
    for order in (
        (dims.input_batch, dims.input_feature, *dims.input_spatial),
        (dims.kernel_input_feature, dims.kernel_output_feature, *dims.kernel_spatial),
        output_order,
    ):
        require(sorted(order) == list(range(image.rank)), "dim_labels must name each of {} dimensions once", image.rank)
    spatial = get_window_output_dims(tuple(image.dims[dim] for dim in dims.input_spatial), window)
    matched = [dim.size for dim in window] == [kernel.dims[dim] for dim in dims.kernel_spatial]
    require(matched, "the window must have the spatial sizes of the kernel {}", kernel)

    feature_groups, batch_groups = instruction.attrs["feature_groups"], instruction.attrs["batch_groups"]
    require(min(feature_groups, batch_groups) == 1, "group counts must be positive, and only one may exceed 1")
    batch, features = image.dims[dims.input_batch], image.dims[dims.input_feature]
    expected, outputs = kernel.dims[dims.kernel_input_feature] * feature_groups, kernel.dims[dims.kernel_output_feature]
    require(features == expected, "the kernel {} takes {} input features, got {}", kernel, expected, features)
    require(batch % batch_groups == 0, "batch_group_count must divide the batch size {}", batch)
    require(outputs % (feature_groups * batch_groups) == 0, "the group count must divide {} output features", outputs)
    sizes = dict(zip(output_order, (batch // batch_groups, outputs, *spatial), strict=True))
    return Shape(_infer_result_type(instruction), tuple(sizes[dim] for dim in range(image.rank)))


def _check_square(shape: Shape) -> None:
    require(shape.rank >= 2 and shape.dims[-1] == shape.dims[-2], "expected square matrices, got {}", shape)


def _infer_cholesky(instruction: Instruction) -> Shape:
    operand = instruction.operands[0].shape
    _check_square(operand)
    return operand.with_dims(operand.dims)


def _infer_triangular_solve(instruction: Instruction) -> Shape:
    a, b = get_operand_shapes(instruction)
    transpose = instruction.attrs["transpose_a"]
    require(transpose in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"), "unknown transpose_a {!r}", transpose)
    _check_square(a)
    require(b.rank == a.rank, "{} and {} must have the same rank", a, b)
    dims = (*a.dims[:-1], b.dims[-1]) if instruction.attrs["left_side"] else (*a.dims[:-2], b.dims[-2], a.dims[-1])
    check_shape("the right-hand side", b, a.with_dims(dims))
    return a.with_dims(dims)


def _infer_fft(instruction: Instruction) -> Shape:
    operand, kind, lengths = (
        instruction.operands[0].shape,
        instruction.attrs["fft_type"],
        instruction.attrs["fft_length"],
    )
    require(kind in ("FFT", "IFFT", "RFFT", "IRFFT"), "unknown fft_type {!r}", kind)
    require(1 <= len(lengths) <= min(3, operand.rank), "fft_length must have 1 to 3 entries, at most the rank")
    require(min(lengths) >= 0, "fft_length must not be negative")
    require(operand.dtype.is_complex == (kind != "RFFT"), "{} cannot take {}", kind, operand)
    batch = operand.dims[: -len(lengths)]
    full = batch + lengths
    half = (*full[:-1], full[-1] // 2 + 1 if full[-1] else 0)
    check_shape("the operand", operand, operand.with_dims(half if kind == "IRFFT" else full))
    if kind == "RFFT":
        return Shape(DType.C64 if operand.dtype is DType.F32 else DType.C128, half)
    return Shape(operand.dtype.component if kind == "IRFFT" else operand.dtype, full)


RULES: dict[str, ShapeRule] = {
    "dot": _infer_dot,
    "ragged-dot": _infer_ragged_dot,
    "convolution": _infer_convolution,
    "cholesky": _infer_cholesky,
    "triangular-solve": _infer_triangular_solve,
    "fft": _infer_fft,
}
