"""The checks that shape rules share."""

from collections.abc import Callable, Iterable, Sequence

from thunkd.errors import InvalidModuleError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo.attributes import Dims, WindowDimension
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape import Shape

ShapeRule = Callable[[Instruction], Shape]

UNDECLARED = Shape(DType.TOKEN)
"""The shape of an instruction that the builder is still inferring. Compare it by identity."""


def require(condition: object, message: str, *values: object) -> None:
    """Raises InvalidModuleError unless `condition` holds. `message` is formatted lazily, since this is a hot path."""
    if not condition:
        raise InvalidModuleError(message.format(*values))


def get_single_entry(description: str, values: Sequence[int]) -> int:
    require(len(values) == 1, "{} must have one entry, got {}", description, len(values))
    return values[0]


def get_declared_shape(instruction: Instruction) -> Shape:
    require(instruction.shape is not UNDECLARED, "the shape of a {} must be given", instruction.opcode)
    return instruction.shape


def get_declared_array_shape(instruction: Instruction) -> Shape:
    shape = get_declared_shape(instruction)
    require(shape.dtype.bits, "the result must be an array, not {}", shape)
    return shape


def get_operand_shapes(instruction: Instruction, min_count: int = 0) -> list[Shape]:
    count = len(instruction.operands)
    require(count >= min_count, "expected at least {} operands, got {}", min_count, count)
    return [operand.shape for operand in instruction.operands]


def check_dimensions(description: str, dimensions: Sequence[int], rank: int) -> None:
    valid = all(0 <= dimension < rank for dimension in dimensions) and len(set(dimensions)) == len(dimensions)
    require(valid, "{} must be distinct and below the rank {}, got {}", description, rank, list(dimensions))


def check_length_equals_rank(description: str, values: Sequence[object], shape: Shape) -> None:
    require(len(values) == shape.rank, "expected {} for each dimension of {}, got {}", description, shape, len(values))


def check_extents(*extents: int) -> None:
    """Padding and dilation can be huge while every array stays small; index arithmetic must not overflow on them."""
    require(max(map(abs, extents)) < 2**48, "padding, strides and dilated sizes must be below 2^48")


def check_same_dims(shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        require(shape.dims == shapes[0].dims, "operands must have equal dimensions, got {} and {}", shapes[0], shape)


def check_shape(description: str, shape: Shape, expected: Shape) -> None:
    require(shape is expected or shape == expected, "{} must be {}, got {}", description, expected, shape)


def check_parameters(computation: Computation, shapes: Sequence[Shape]) -> None:
    actual = [parameter.shape for parameter in computation.parameters]
    if actual != list(shapes):
        raise InvalidModuleError(
            f"computation {computation.name!r} must take {Shape.make_tuple(shapes)}, "
            f"but takes {Shape.make_tuple(actual)}"
        )


def check_signature(computation: Computation, parameters: Sequence[Shape], result: Shape) -> None:
    check_parameters(computation, parameters)
    returned = computation.root.shape
    require(returned == result, "computation {!r} must return {}, but returns {}", computation.name, result, returned)


def check_combiner(computation: Computation, arrays: Sequence[Shape]) -> None:
    """Checks that `computation` takes two sets of scalars of the element types of `arrays`, and returns one set."""
    scalars = [Shape(array.dtype) for array in arrays]
    check_signature(computation, scalars * 2, make_maybe_tuple(scalars))


def make_maybe_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.make_tuple(shapes)


def remove_dims(dims: Iterable[int], removed: Iterable[int]) -> Dims:
    indices = set(removed)
    return tuple(size for index, size in enumerate(dims) if index not in indices)


def replace_dim(dims: Dims, index: int, size: int) -> Dims:
    return (*dims[:index], size, *dims[index + 1 :])


def get_dilated_size(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size else 0


def get_window_output_dims(dims: Dims, window: Sequence[WindowDimension]) -> Dims:
    """Returns the number of positions of `window` along each of `dims`."""
    require(len(window) == len(dims), "the window must have {} dimensions, got {}", len(dims), len(window))
    counts = []
    for size, dim in zip(dims, window, strict=True):
        positive = min(dim.size, dim.stride, dim.base_dilation, dim.window_dilation) > 0
        require(positive, "a window's sizes, strides and dilations must be positive, got {}", dim)
        base, span = get_dilated_size(size, dim.base_dilation), get_dilated_size(dim.size, dim.window_dilation)
        check_extents(base, span, dim.low, dim.high, dim.stride, dim.base_dilation, dim.window_dilation)
        counts.append(max(0, (dim.low + base + dim.high - span) // dim.stride + 1))
    return tuple(counts)
