"""Thunks: the steps of a run, as frozen data.

A label names what a thunk computes by opcode alone. It holds no text from the module, since one cached executable
serves every client that sends the same computation.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from thunkd_proto.dtypes import DType


@dataclass(frozen=True)
class BufferSlice:
    """A range of bytes in one of the executable's allocations."""

    allocation: int
    offset: int
    size: int


def has_overlap(first_slices: Iterable[BufferSlice], second_slices: Sequence[BufferSlice]) -> bool:
    return any(
        a.allocation == b.allocation and a.offset < b.offset + b.size and b.offset < a.offset + a.size
        for a in first_slices
        for b in second_slices
    )


@dataclass(frozen=True)
class ArrayType:
    dtype: DType
    dims: tuple[int, ...]


@dataclass(frozen=True)
class ShapedSlice:
    """A dense row-major array in a slice."""

    buffer: BufferSlice
    type: ArrayType


@dataclass(frozen=True)
class Thunk:
    kind: ClassVar[str]
    label: str = field(default="", kw_only=True)

    def get_children(self) -> tuple["Thunk", ...]:
        return ()

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        """Returns the slices that this thunk reads, excluding those of its children."""
        return ()

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        """Returns the slices that this thunk writes and may also read, excluding those of its children."""
        return ()

    def walk(self) -> Iterator["Thunk"]:
        yield self
        for child in self.get_children():
            yield from child.walk()


@dataclass(frozen=True)
class KernelThunk(Thunk):
    """A one-dimensional launch. The kernel takes the address of each input, then of each output.

    On the host a block is one task of the thread pool, and `threads` is 1.
    """

    kind = "kernel"
    kernel: str
    inputs: tuple[BufferSlice, ...]
    outputs: tuple[BufferSlice, ...]
    blocks: int
    threads: int
    shared_bytes: int = 0  # dynamic shared memory
    cooperative: bool = False  # `blocks` is an upper bound: the runtime launches as many as fit the device at once
    cancellable: bool = False  # a last argument is the address of the 32-bit cancel flag

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        return self.inputs

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return self.outputs


@dataclass(frozen=True)
class CopyThunk(Thunk):
    kind = "copy"
    source: BufferSlice
    destination: BufferSlice

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        return (self.source,)

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return (self.destination,)


@dataclass(frozen=True)
class MemsetThunk(Thunk):
    """Fills with a 32-bit pattern. Offset and size are multiples of four unless its four bytes are equal."""

    kind = "memset"
    destination: BufferSlice
    pattern: int = 0

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return (self.destination,)


@dataclass(frozen=True)
class MatrixLayout:
    """A batch of matrices. Strides count elements; the row or the column stride is 1."""

    buffer: BufferSlice
    dtype: DType
    batch_stride: int
    row_stride: int
    column_stride: int


@dataclass(frozen=True)
class GemmThunk(Thunk):
    """result[b] = lhs[b] (m x k) @ rhs[b] (k x n), plus `addend` and plus `bias` (n) in each row, by cuBLASLt.

    With f8 operands, the sums are multiplied by the two f32 scalars in `scales`, if it is not empty.
    """

    kind = "product"
    lhs: MatrixLayout
    rhs: MatrixLayout
    result: MatrixLayout
    batch: int
    m: int
    n: int
    k: int
    workspace: BufferSlice
    tf32: bool = False
    addend: MatrixLayout | None = None
    bias: BufferSlice | None = None
    scales: tuple[BufferSlice, ...] = ()
    algorithm_rank: int = 0  # in the list that cuBLASLt's heuristic gives; past its end, the last one is used

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        optional = (self.addend.buffer if self.addend else None, self.bias)
        return (self.lhs.buffer, self.rhs.buffer, *filter(None, optional), *self.scales)

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return (self.result.buffer, self.workspace)


@dataclass(frozen=True)
class CustomCallThunk(Thunk):
    """Calls the target `routine`: a solver, an FFT, a convolution, a collective or a registered custom call."""

    kind = "library"
    routine: str
    operands: tuple[ShapedSlice, ...]
    results: tuple[ShapedSlice, ...]
    workspace: BufferSlice
    settings: str = "{}"  # the backend config, as JSON

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        return tuple(array.buffer for array in self.operands)

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return (*(array.buffer for array in self.results), self.workspace)


@dataclass(frozen=True)
class SequenceThunk(Thunk):
    kind = "sequence"
    thunks: tuple[Thunk, ...]

    def get_children(self) -> tuple[Thunk, ...]:
        return self.thunks


@dataclass(frozen=True)
class WhileThunk(Thunk):
    """Runs `body` while `condition` leaves a nonzero byte in `predicate`.

    With a `trip_count` it runs `body` that many times; `condition` is then empty and `predicate` is None.
    """

    kind = "while"
    condition: SequenceThunk
    predicate: BufferSlice | None
    body: SequenceThunk
    trip_count: int | None = None

    def get_children(self) -> tuple[Thunk, ...]:
        return (self.condition, self.body)

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        return (self.predicate,) if self.predicate else ()


@dataclass(frozen=True)
class ConditionalThunk(Thunk):
    """Runs one branch. A one-byte `selector` is a pred, true for branch 0; four bytes are an s32 index.

    An index out of range takes the last branch.
    """

    kind = "conditional"
    selector: BufferSlice
    branches: tuple[SequenceThunk, ...]

    def get_children(self) -> tuple[Thunk, ...]:
        return self.branches

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        return (self.selector,)


@dataclass(frozen=True)
class DynamicOffset:
    """One term of a dynamic slice's byte offset: clamp(the scalar in `index`, 0, limit) * byte_stride.

    If the scalar depends only on the induction variables of enclosing counted loops, `values` may list it too: one
    value per combination of their iterations, in row-major order. `loops` identifies them by depth, 0 being the
    executable's outermost loop. An unrolled loop then resolves the offset at load time.
    """

    index: BufferSlice
    dtype: DType
    limit: int
    byte_stride: int
    loops: tuple[int, ...] = ()
    values: tuple[int, ...] = ()


@dataclass(frozen=True)
class DynamicSlice:
    """Makes `allocation`, of kind "window", an alias of the range of `base` that starts at the sum of `offsets`."""

    allocation: int
    base: BufferSlice
    offsets: tuple[DynamicOffset, ...]
    written: bool


@dataclass(frozen=True)
class DynamicSliceThunk(Thunk):
    """Runs `body` in place on dynamic slices of larger buffers (XLA's dynamic-slice fusion)."""

    kind = "dynamic_slice"
    windows: tuple[DynamicSlice, ...]
    body: SequenceThunk

    def get_children(self) -> tuple[Thunk, ...]:
        return (self.body,)

    def get_read_slices(self) -> tuple[BufferSlice, ...]:
        indices = (offset.index for dynamic_slice in self.windows for offset in dynamic_slice.offsets)
        return (*indices, *(dynamic_slice.base for dynamic_slice in self.windows if not dynamic_slice.written))

    def get_write_slices(self) -> tuple[BufferSlice, ...]:
        return tuple(dynamic_slice.base for dynamic_slice in self.windows if dynamic_slice.written)


@dataclass(frozen=True)
class CommandBufferThunk(Thunk):
    """Runs `body` as one CUDA graph, or on a stream if the driver or a library does not support capturing it."""

    kind = "command_buffer"
    body: SequenceThunk

    def get_children(self) -> tuple[Thunk, ...]:
        return (self.body,)
