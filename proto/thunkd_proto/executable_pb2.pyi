from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Summary(_message.Message):
    __slots__ = ("target", "arguments", "results", "stats", "spread", "kernel_families")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FAMILIES_FIELD_NUMBER: _ClassVar[int]
    target: Target
    arguments: _containers.RepeatedCompositeFieldContainer[Port]
    results: _containers.RepeatedCompositeFieldContainer[Port]
    stats: Stats
    spread: Spread
    kernel_families: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., arguments: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ..., kernel_families: _Optional[_Iterable[str]] = ...) -> None: ...

class Spread(_message.Message):
    __slots__ = ("devices", "arguments", "results")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    devices: int
    arguments: _containers.RepeatedCompositeFieldContainer[Sharding]
    results: _containers.RepeatedCompositeFieldContainer[Sharding]
    def __init__(self, devices: _Optional[int] = ..., arguments: _Optional[_Iterable[_Union[Sharding, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Sharding, _Mapping]]] = ...) -> None: ...

class Sharding(_message.Message):
    __slots__ = ("tiles", "parts")
    TILES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    tiles: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tiles: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[int]] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("launches", "temp_bytes", "thunks")
    class ThunksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    TEMP_BYTES_FIELD_NUMBER: _ClassVar[int]
    THUNKS_FIELD_NUMBER: _ClassVar[int]
    launches: int
    temp_bytes: int
    thunks: _containers.ScalarMap[str, int]
    def __init__(self, launches: _Optional[int] = ..., temp_bytes: _Optional[int] = ..., thunks: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Executable(_message.Message):
    __slots__ = ("target", "arguments", "results", "allocations", "thunks", "code", "thunk_table", "external_code", "spread", "kernel_families")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    ALLOCATIONS_FIELD_NUMBER: _ClassVar[int]
    THUNKS_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    THUNK_TABLE_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_CODE_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FAMILIES_FIELD_NUMBER: _ClassVar[int]
    target: Target
    arguments: _containers.RepeatedCompositeFieldContainer[Port]
    results: _containers.RepeatedCompositeFieldContainer[Port]
    allocations: _containers.RepeatedCompositeFieldContainer[Allocation]
    thunks: int
    code: _containers.RepeatedCompositeFieldContainer[Code]
    thunk_table: _containers.RepeatedCompositeFieldContainer[Thunk]
    external_code: _containers.RepeatedScalarFieldContainer[str]
    spread: Spread
    kernel_families: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, target: _Optional[_Union[Target, _Mapping]] = ..., arguments: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., allocations: _Optional[_Iterable[_Union[Allocation, _Mapping]]] = ..., thunks: _Optional[int] = ..., code: _Optional[_Iterable[_Union[Code, _Mapping]]] = ..., thunk_table: _Optional[_Iterable[_Union[Thunk, _Mapping]]] = ..., external_code: _Optional[_Iterable[str]] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ..., kernel_families: _Optional[_Iterable[str]] = ...) -> None: ...

class Section(_message.Message):
    __slots__ = ("offset", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("name", "triple", "cpu", "features")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TRIPLE_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    name: str
    triple: str
    cpu: str
    features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., triple: _Optional[str] = ..., cpu: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ...) -> None: ...

class ArrayType(_message.Message):
    __slots__ = ("dtype", "dims")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[int] = ..., dims: _Optional[_Iterable[int]] = ...) -> None: ...

class Port(_message.Message):
    __slots__ = ("type", "allocation", "donated")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    DONATED_FIELD_NUMBER: _ClassVar[int]
    type: ArrayType
    allocation: int
    donated: bool
    def __init__(self, type: _Optional[_Union[ArrayType, _Mapping]] = ..., allocation: _Optional[int] = ..., donated: bool = ...) -> None: ...

class Allocation(_message.Message):
    __slots__ = ("kind", "size", "data")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    kind: str
    size: int
    data: Section
    def __init__(self, kind: _Optional[str] = ..., size: _Optional[int] = ..., data: _Optional[_Union[Section, _Mapping]] = ...) -> None: ...

class Code(_message.Message):
    __slots__ = ("name", "binary", "ptx", "registers", "spilled_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    PTX_FIELD_NUMBER: _ClassVar[int]
    REGISTERS_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    binary: Section
    ptx: str
    registers: int
    spilled_bytes: int
    def __init__(self, name: _Optional[str] = ..., binary: _Optional[_Union[Section, _Mapping]] = ..., ptx: _Optional[str] = ..., registers: _Optional[int] = ..., spilled_bytes: _Optional[int] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("allocation", "offset", "size")
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    allocation: int
    offset: int
    size: int
    def __init__(self, allocation: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("buffer", "type")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    buffer: Slice
    type: ArrayType
    def __init__(self, buffer: _Optional[_Union[Slice, _Mapping]] = ..., type: _Optional[_Union[ArrayType, _Mapping]] = ...) -> None: ...

class Thunk(_message.Message):
    __slots__ = ("kernel", "copy", "memset", "product", "library", "sequence", "conditional", "dynamic_slice", "command_buffer")
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    MEMSET_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WHILE_FIELD_NUMBER: _ClassVar[int]
    CONDITIONAL_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SLICE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_BUFFER_FIELD_NUMBER: _ClassVar[int]
    kernel: KernelThunk
    copy: CopyThunk
    memset: MemsetThunk
    product: ProductThunk
    library: LibraryThunk
    sequence: SequenceThunk
    conditional: ConditionalThunk
    dynamic_slice: DynamicSliceThunk
    command_buffer: CommandBufferThunk
    def __init__(self, kernel: _Optional[_Union[KernelThunk, _Mapping]] = ..., copy: _Optional[_Union[CopyThunk, _Mapping]] = ..., memset: _Optional[_Union[MemsetThunk, _Mapping]] = ..., product: _Optional[_Union[ProductThunk, _Mapping]] = ..., library: _Optional[_Union[LibraryThunk, _Mapping]] = ..., sequence: _Optional[_Union[SequenceThunk, _Mapping]] = ..., conditional: _Optional[_Union[ConditionalThunk, _Mapping]] = ..., dynamic_slice: _Optional[_Union[DynamicSliceThunk, _Mapping]] = ..., command_buffer: _Optional[_Union[CommandBufferThunk, _Mapping]] = ..., **kwargs) -> None: ...

class KernelThunk(_message.Message):
    __slots__ = ("label", "kernel", "inputs", "outputs", "blocks", "threads", "shared_bytes", "cooperative", "cancellable")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COOPERATIVE_FIELD_NUMBER: _ClassVar[int]
    CANCELLABLE_FIELD_NUMBER: _ClassVar[int]
    label: str
    kernel: str
    inputs: _containers.RepeatedCompositeFieldContainer[Slice]
    outputs: _containers.RepeatedCompositeFieldContainer[Slice]
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    cancellable: bool
    def __init__(self, label: _Optional[str] = ..., kernel: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ..., blocks: _Optional[int] = ..., threads: _Optional[int] = ..., shared_bytes: _Optional[int] = ..., cooperative: bool = ..., cancellable: bool = ...) -> None: ...

class CopyThunk(_message.Message):
    __slots__ = ("label", "source", "destination")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    label: str
    source: Slice
    destination: Slice
    def __init__(self, label: _Optional[str] = ..., source: _Optional[_Union[Slice, _Mapping]] = ..., destination: _Optional[_Union[Slice, _Mapping]] = ...) -> None: ...

class MemsetThunk(_message.Message):
    __slots__ = ("label", "destination", "pattern")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    label: str
    destination: Slice
    pattern: int
    def __init__(self, label: _Optional[str] = ..., destination: _Optional[_Union[Slice, _Mapping]] = ..., pattern: _Optional[int] = ...) -> None: ...

class Matrix(_message.Message):
    __slots__ = ("buffer", "dtype", "batch_stride", "row_stride", "column_stride")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BATCH_STRIDE_FIELD_NUMBER: _ClassVar[int]
    ROW_STRIDE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_STRIDE_FIELD_NUMBER: _ClassVar[int]
    buffer: Slice
    dtype: int
    batch_stride: int
    row_stride: int
    column_stride: int
    def __init__(self, buffer: _Optional[_Union[Slice, _Mapping]] = ..., dtype: _Optional[int] = ..., batch_stride: _Optional[int] = ..., row_stride: _Optional[int] = ..., column_stride: _Optional[int] = ...) -> None: ...

class ProductThunk(_message.Message):
    __slots__ = ("label", "lhs", "rhs", "result", "batch", "m", "n", "k", "workspace", "tf32", "addend", "bias", "scales", "algorithm_rank")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LHS_FIELD_NUMBER: _ClassVar[int]
    RHS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    M_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_FIELD_NUMBER: _ClassVar[int]
    TF32_FIELD_NUMBER: _ClassVar[int]
    ADDEND_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_RANK_FIELD_NUMBER: _ClassVar[int]
    label: str
    lhs: Matrix
    rhs: Matrix
    result: Matrix
    batch: int
    m: int
    n: int
    k: int
    workspace: Slice
    tf32: bool
    addend: Matrix
    bias: Slice
    scales: _containers.RepeatedCompositeFieldContainer[Slice]
    algorithm_rank: int
    def __init__(self, label: _Optional[str] = ..., lhs: _Optional[_Union[Matrix, _Mapping]] = ..., rhs: _Optional[_Union[Matrix, _Mapping]] = ..., result: _Optional[_Union[Matrix, _Mapping]] = ..., batch: _Optional[int] = ..., m: _Optional[int] = ..., n: _Optional[int] = ..., k: _Optional[int] = ..., workspace: _Optional[_Union[Slice, _Mapping]] = ..., tf32: bool = ..., addend: _Optional[_Union[Matrix, _Mapping]] = ..., bias: _Optional[_Union[Slice, _Mapping]] = ..., scales: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ..., algorithm_rank: _Optional[int] = ...) -> None: ...

class LibraryThunk(_message.Message):
    __slots__ = ("label", "routine", "operands", "results", "workspace", "settings")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ROUTINE_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    label: str
    routine: str
    operands: _containers.RepeatedCompositeFieldContainer[Array]
    results: _containers.RepeatedCompositeFieldContainer[Array]
    workspace: Slice
    settings: str
    def __init__(self, label: _Optional[str] = ..., routine: _Optional[str] = ..., operands: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., workspace: _Optional[_Union[Slice, _Mapping]] = ..., settings: _Optional[str] = ...) -> None: ...

class SequenceThunk(_message.Message):
    __slots__ = ("label", "thunks")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    THUNKS_FIELD_NUMBER: _ClassVar[int]
    label: str
    thunks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, label: _Optional[str] = ..., thunks: _Optional[_Iterable[int]] = ...) -> None: ...

class WhileThunk(_message.Message):
    __slots__ = ("label", "condition", "predicate", "body", "trip_count")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    PREDICATE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    TRIP_COUNT_FIELD_NUMBER: _ClassVar[int]
    label: str
    condition: int
    predicate: Slice
    body: int
    trip_count: int
    def __init__(self, label: _Optional[str] = ..., condition: _Optional[int] = ..., predicate: _Optional[_Union[Slice, _Mapping]] = ..., body: _Optional[int] = ..., trip_count: _Optional[int] = ...) -> None: ...

class ConditionalThunk(_message.Message):
    __slots__ = ("label", "selector", "branches")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    label: str
    selector: Slice
    branches: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, label: _Optional[str] = ..., selector: _Optional[_Union[Slice, _Mapping]] = ..., branches: _Optional[_Iterable[int]] = ...) -> None: ...

class Offset(_message.Message):
    __slots__ = ("index", "dtype", "limit", "byte_stride", "loops", "values")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    BYTE_STRIDE_FIELD_NUMBER: _ClassVar[int]
    LOOPS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    index: Slice
    dtype: int
    limit: int
    byte_stride: int
    loops: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, index: _Optional[_Union[Slice, _Mapping]] = ..., dtype: _Optional[int] = ..., limit: _Optional[int] = ..., byte_stride: _Optional[int] = ..., loops: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[int]] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("allocation", "base", "offsets", "written")
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    allocation: int
    base: Slice
    offsets: _containers.RepeatedCompositeFieldContainer[Offset]
    written: bool
    def __init__(self, allocation: _Optional[int] = ..., base: _Optional[_Union[Slice, _Mapping]] = ..., offsets: _Optional[_Iterable[_Union[Offset, _Mapping]]] = ..., written: bool = ...) -> None: ...

class DynamicSliceThunk(_message.Message):
    __slots__ = ("label", "windows", "body")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    label: str
    windows: _containers.RepeatedCompositeFieldContainer[Window]
    body: int
    def __init__(self, label: _Optional[str] = ..., windows: _Optional[_Iterable[_Union[Window, _Mapping]]] = ..., body: _Optional[int] = ...) -> None: ...

class CommandBufferThunk(_message.Message):
    __slots__ = ("label", "body")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    label: str
    body: int
    def __init__(self, label: _Optional[str] = ..., body: _Optional[int] = ...) -> None: ...
