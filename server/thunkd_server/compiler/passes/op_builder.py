"""A NumPy-style HLO builder (compare XlaBuilder), used to expand complex operations into simple ones.

Python numbers take the dtype of the other operand, and scalars broadcast to its dimensions.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from thunkd_proto.dtypes import BY_NAME, BY_NUMPY, DType
from thunkd_server.hlo.attributes import PaddingDimension, SliceDimension
from thunkd_server.hlo.builder import create_instruction, parameter
from thunkd_server.hlo.ir import Computation, Instruction
from thunkd_server.hlo.shape import Shape

type OpOrScalar = HloOp | int | float | complex


def _make_operator(opcode: str, **attrs: Any) -> Callable[["HloOp", OpOrScalar], "HloOp"]:
    return lambda self, other: build_elementwise(opcode, self, other, **attrs)


def _make_reflected_operator(opcode: str) -> Callable[["HloOp", OpOrScalar], "HloOp"]:
    return lambda self, other: build_elementwise(opcode, other, self)


class HloOp:
    """An instruction with NumPy's operators (compare XlaOp). As in HLO, integer `/` and `%` round towards zero."""

    __slots__ = ("instruction",)
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the operators here

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction

    @property
    def shape(self) -> Shape:
        return self.instruction.shape

    @property
    def dtype(self) -> DType:
        return self.instruction.shape.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.instruction.shape.dims

    @property
    def rank(self) -> int:
        return len(self.instruction.shape.dims)

    __add__, __radd__ = _make_operator("add"), _make_reflected_operator("add")
    __sub__, __rsub__ = _make_operator("subtract"), _make_reflected_operator("subtract")
    __mul__, __rmul__ = _make_operator("multiply"), _make_reflected_operator("multiply")
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_reflected_operator("divide")
    __lshift__ = _make_operator("shift-left")
    __mod__ = _make_operator("remainder")
    __and__ = _make_operator("and")
    __or__ = _make_operator("or")
    __xor__ = _make_operator("xor")
    __lt__ = _make_operator("compare", direction="LT")
    __le__ = _make_operator("compare", direction="LE")
    __gt__ = _make_operator("compare", direction="GT")
    __ge__ = _make_operator("compare", direction="GE")
    eq = _make_operator("compare", direction="EQ")
    ne = _make_operator("compare", direction="NE")

    def __rshift__(self, other: OpOrScalar) -> "HloOp":
        return build_elementwise(
            "shift-right-arithmetic" if self.dtype.is_signed else "shift-right-logical", self, other
        )

    def __neg__(self) -> "HloOp":
        return build_op("negate", self)

    def __invert__(self) -> "HloOp":
        return build_op("not", self)

    def __abs__(self) -> "HloOp":
        return build_op("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("an HloOp has no truth value at compile time")

    def astype(self, dtype: DType) -> "HloOp":
        return self if dtype is self.dtype else build_op("convert", self, shape=self.shape.with_dtype(dtype))

    def bitcast(self, dtype: DType) -> "HloOp":
        """The same bits as another type of the same width."""
        return self if dtype is self.dtype else build_op("bitcast-convert", self, shape=self.shape.with_dtype(dtype))

    def reshape(self, dims: Iterable[int]) -> "HloOp":
        shape = self.shape.with_dims(dims)
        return self if shape.dims == self.dims else build_op("reshape", self, shape=shape)

    def squeeze(self) -> "HloOp":
        return self.reshape(size for size in self.dims if size != 1) if 1 in self.dims else self

    def transpose(self, permutation: Iterable[int]) -> "HloOp":
        permutation = tuple(permutation)
        return self if permutation == tuple(range(self.rank)) else build_op("transpose", self, dimensions=permutation)

    def move_dim(self, source: int, destination: int) -> "HloOp":
        permutation = [dim for dim in range(self.rank) if dim != source]
        permutation.insert(destination, source)
        return self.transpose(permutation)

    def broadcast(self, dims: Iterable[int], dimensions: Iterable[int] = ()) -> "HloOp":
        """Broadcasts to `dims`. `dimensions` maps each dimension of this array to a result dimension."""
        shape, dimensions = self.shape.with_dims(dims), tuple(dimensions)
        if dimensions == tuple(range(shape.rank)):
            return self
        return build_op("broadcast", self, shape=shape, dimensions=dimensions)

    def slice(self, slices: Iterable[SliceDimension]) -> "HloOp":
        return build_op("slice", self, slices=tuple(slices))

    def slice_with_sizes(self, starts: Iterable[int], sizes: Iterable[int]) -> "HloOp":
        return self.slice(SliceDimension(start, start + size) for start, size in zip(starts, sizes, strict=True))

    def slice_dim(self, dim: int, start: int, limit: int, stride: int = 1) -> "HloOp":
        slices = [SliceDimension(0, size) for size in self.dims]
        slices[dim] = SliceDimension(start, limit, stride)
        return self.slice(slices)

    def take(self, dim: int, index: "HloOp | int") -> "HloOp":
        """Returns the slice at `index` along `dim`, with `dim` removed."""
        if isinstance(index, int):
            sliced = self.slice_dim(dim, index, index + 1)
        else:
            sizes = (*self.dims[:dim], 1, *self.dims[dim + 1 :])
            sliced = build_op("dynamic-slice", self, *self._make_start_indices(dim, index), sizes=sizes)
        return sliced.reshape(self.dims[:dim] + self.dims[dim + 1 :])

    def put(self, dim: int, index: "HloOp", value: "HloOp") -> "HloOp":
        """Returns this array with the slice `take(dim, index)` replaced by `value`."""
        update = value.reshape((*self.dims[:dim], 1, *self.dims[dim + 1 :]))
        return build_op("dynamic-update-slice", self, update, *self._make_start_indices(dim, index))

    def _make_start_indices(self, dim: int, index: "HloOp") -> list["HloOp"]:
        return [index if other_dim == dim else full(0, index.dtype) for other_dim in range(self.rank)]

    def pad(self, value: OpOrScalar, padding: Iterable[PaddingDimension]) -> "HloOp":
        return build_op("pad", self, _promote_to_op(value, self.dtype, ()), padding=tuple(padding))

    def reverse(self, dimensions: Iterable[int]) -> "HloOp":
        dimensions = tuple(dimensions)
        return build_op("reverse", self, dimensions=dimensions) if dimensions else self

    def reduce(self, opcode: str, init: OpOrScalar, dimensions: Iterable[int]) -> "HloOp":
        combiner = build_binary_computation(opcode, self.dtype)
        return build_op(
            "reduce", self, _promote_to_op(init, self.dtype, ()), called=(combiner,), dimensions=tuple(dimensions)
        )

    def sum(self, dimensions: Iterable[int]) -> "HloOp":
        return self.reduce("add", 0, dimensions)

    def unpack_tuple(self) -> list["HloOp"]:
        """Returns the elements of a tuple, or `[self]` for an array."""
        if not self.shape.is_tuple:
            return [self]
        return [HloOp(get_tuple_element(self.instruction, index)) for index in range(len(self.shape.elements))]


def build_op(opcode: str, *operands: HloOp, **attrs: Any) -> HloOp:
    """Builds an instruction with any `opcode` from HloOp `operands`."""
    return HloOp(create_instruction(opcode, *[operand.instruction for operand in operands], **attrs))


def get_operands(instruction: Instruction) -> list[HloOp]:
    return [HloOp(operand) for operand in instruction.operands]


def get_tuple_element(value: Instruction, index: int) -> Instruction:
    return Instruction("get-tuple-element", value.shape.elements[index], (value,), {"index": index})


def make_tuple(elements: Iterable[Instruction]) -> Instruction:
    elements = tuple(elements)
    return Instruction("tuple", Shape.make_tuple(element.shape for element in elements), elements)


def pack_tuple(arrays: Iterable[HloOp]) -> HloOp:
    return HloOp(make_tuple(array.instruction for array in arrays))


def pack_results(shape: Shape, arrays: Sequence[HloOp]) -> HloOp:
    """Returns a tuple of `arrays` if `shape` is a tuple, otherwise `arrays[0]`: the inverse of `HloOp.unpack_tuple`."""
    return pack_tuple(arrays) if shape.is_tuple else arrays[0]


def constant(literal: np.ndarray) -> HloOp:
    return HloOp(Instruction("constant", Shape(BY_NUMPY[literal.dtype], literal.shape), (), {"literal": literal}))


def full(value: Any, dtype: DType, dims: Iterable[int] = ()) -> HloOp:
    """An array that holds `value` everywhere. An integer wraps to the type's width."""
    if dtype.is_integer and isinstance(value, int):
        value = np.uint64(value % 2**64)
    with np.errstate(over="ignore"):
        return constant(np.asarray(value).astype(dtype.numpy)).broadcast(dims)


def empty(shape: Shape) -> HloOp:
    """Returns the constant of a zero-sized `shape`."""
    return constant(np.zeros(shape.dims, shape.dtype.numpy))


def iota(dtype: DType, dims: Iterable[int], dimension: int) -> HloOp:
    return build_op("iota", shape=Shape(dtype, tuple(dims)), dimension=dimension)


def _promote_to_op(value: OpOrScalar, dtype: DType, dims: tuple[int, ...]) -> HloOp:
    if not isinstance(value, HloOp):
        return full(value, dtype, dims)
    return value if value.dims == dims else value.broadcast(dims)


def _get_common_dims(*values: OpOrScalar) -> tuple[int, ...]:
    return max((value.dims for value in values if isinstance(value, HloOp)), key=len)


def build_elementwise(opcode: str, *values: OpOrScalar, **attrs: Any) -> HloOp:
    dtype = next(value.dtype for value in values if isinstance(value, HloOp))
    dims = _get_common_dims(*values)
    return build_op(opcode, *[_promote_to_op(value, dtype, dims) for value in values], **attrs)


def where(condition: HloOp, on_true: OpOrScalar, on_false: OpOrScalar) -> HloOp:
    dtype = next(value.dtype for value in (on_true, on_false) if isinstance(value, HloOp))
    dims = _get_common_dims(condition, on_true, on_false)
    return build_op("select", *[_promote_to_op(value, dtype, dims) for value in (condition, on_true, on_false)])


def maximum(a: OpOrScalar, b: OpOrScalar) -> HloOp:
    return build_elementwise("maximum", a, b)


def minimum(a: OpOrScalar, b: OpOrScalar) -> HloOp:
    return build_elementwise("minimum", a, b)


def copysign(magnitude: OpOrScalar, sign: HloOp) -> HloOp:
    bits = get_unsigned_type(sign.dtype.bits)
    sign_bit = 1 << (bits.bits - 1)
    unsigned = _promote_to_op(magnitude, sign.dtype, sign.dims).bitcast(bits) & (sign_bit - 1)
    return (unsigned | (sign.bitcast(bits) & sign_bit)).bitcast(sign.dtype)


def reinterpret_bits(array: HloOp, shape: Shape) -> HloOp:
    """The same bits, in row-major order, as an array of another type and other dimensions."""
    dtype = shape.dtype
    if array.dtype.bits < dtype.bits:
        grouped = array.reshape((*shape.dims, dtype.bits // array.dtype.bits))
        return build_op("bitcast-convert", grouped, shape=Shape(dtype, shape.dims))
    if array.dtype.bits > dtype.bits:
        array = build_op("bitcast-convert", array, shape=Shape(dtype, (*array.dims, array.dtype.bits // dtype.bits)))
    return array.bitcast(dtype).reshape(shape.dims)


def concatenate(arrays: Sequence[HloOp], dimension: int) -> HloOp:
    return arrays[0] if len(arrays) == 1 else build_op("concatenate", *arrays, dimension=dimension)


def stack(arrays: Sequence[HloOp], dimension: int) -> HloOp:
    dims = arrays[0].dims
    return concatenate([array.reshape((*dims[:dimension], 1, *dims[dimension:])) for array in arrays], dimension)


def trace_computation(function: Callable[..., HloOp], shapes: Iterable[Shape], name: str = "") -> Computation:
    """The computation that applies `function` to parameters of these shapes."""
    parameters = tuple(parameter(index, shape) for index, shape in enumerate(shapes))
    return Computation(parameters, function(*map(HloOp, parameters)).instruction, name)


def trace_scalar_computation(function: Callable[..., HloOp], dtypes: Iterable[DType], name: str = "") -> Computation:
    return trace_computation(function, map(Shape, dtypes), name)


def build_binary_computation(opcode: str, dtype: DType) -> Computation:
    return trace_scalar_computation(lambda a, b: build_op(opcode, a, b), (dtype, dtype), opcode)


def map_scalar_computation(computation: Computation, arrays: Sequence[HloOp]) -> HloOp:
    """Applies `computation`, which has only scalar elementwise operations, to `arrays` of equal dimensions."""
    dims = arrays[0].dims
    values = dict(zip(computation.parameters, arrays, strict=True))
    for instruction in computation.get_instructions():
        if instruction in values:
            continue
        operands = [values[operand] for operand in instruction.operands]
        if instruction.opcode == "tuple":
            values[instruction] = pack_tuple(operands)
        elif instruction.opcode == "constant":
            values[instruction] = constant(instruction.attrs["literal"]).broadcast(dims)
        else:
            values[instruction] = clone_op(instruction, operands, dims)
    return values[computation.root]


def clone_op(instruction: Instruction, operands: Iterable[HloOp], dims: Iterable[int], /, **attrs: Any) -> HloOp:
    """Clones `instruction` with new `operands`, result `dims` and overridden `attrs`, keeping its dtype."""
    instructions = tuple(operand.instruction for operand in operands)
    merged_attrs = {**instruction.attrs, **attrs} if attrs else instruction.attrs
    return HloOp(
        Instruction(
            instruction.opcode, instruction.shape.with_dims(dims), instructions, merged_attrs, instruction.called
        )
    )


def while_loop(
    condition: Callable[..., HloOp], body: Callable[..., Sequence[HloOp]], state: Sequence[HloOp]
) -> list[HloOp]:
    """Returns the final state. `condition` and `body` take the arrays of `state`, and must capture no other array."""
    initial_state = pack_tuple(state)
    called = (
        trace_computation(
            lambda state_tuple: condition(*state_tuple.unpack_tuple()), [initial_state.shape], "condition"
        ),
        trace_computation(
            lambda state_tuple: pack_tuple(body(*state_tuple.unpack_tuple())), [initial_state.shape], "body"
        ),
    )
    return build_op("while", initial_state, called=called).unpack_tuple()


def fori_loop(trip_count: int, body: Callable[..., Sequence[HloOp]], state: Sequence[HloOp]) -> list[HloOp]:
    """Like `while_loop`, with `body(index, *state)` run for each index in range(`trip_count`)."""
    initial_index = full(0, get_index_type(trip_count))
    return while_loop(
        lambda i, *_: i < trip_count, lambda i, *carries: [i + 1, *body(i, *carries)], [initial_index, *state]
    )[1:]


def get_index_type(size: int) -> DType:
    return DType.S32 if size < 2**31 else DType.S64


def get_unsigned_type(bits: int) -> DType:
    return BY_NAME[f"u{bits}"]
