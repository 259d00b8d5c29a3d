from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ElementType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ELEMENT_TYPE_UNSPECIFIED: _ClassVar[ElementType]
    PRED: _ClassVar[ElementType]
    S8: _ClassVar[ElementType]
    S16: _ClassVar[ElementType]
    S32: _ClassVar[ElementType]
    S64: _ClassVar[ElementType]
    U8: _ClassVar[ElementType]
    U16: _ClassVar[ElementType]
    U32: _ClassVar[ElementType]
    U64: _ClassVar[ElementType]
    F16: _ClassVar[ElementType]
    F32: _ClassVar[ElementType]
    F64: _ClassVar[ElementType]
    C64: _ClassVar[ElementType]
    BF16: _ClassVar[ElementType]
    C128: _ClassVar[ElementType]
    F8E5M2: _ClassVar[ElementType]
    F8E4M3FN: _ClassVar[ElementType]
    S4: _ClassVar[ElementType]
    U4: _ClassVar[ElementType]
ELEMENT_TYPE_UNSPECIFIED: ElementType
PRED: ElementType
S8: ElementType
S16: ElementType
S32: ElementType
S64: ElementType
U8: ElementType
U16: ElementType
U32: ElementType
U64: ElementType
F16: ElementType
F32: ElementType
F64: ElementType
C64: ElementType
BF16: ElementType
C128: ElementType
F8E5M2: ElementType
F8E4M3FN: ElementType
S4: ElementType
U4: ElementType

class ArrayType(_message.Message):
    __slots__ = ("element_type", "dims")
    ELEMENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    element_type: ElementType
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, element_type: _Optional[_Union[ElementType, str]] = ..., dims: _Optional[_Iterable[int]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("type", "data")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    type: ArrayType
    data: bytes
    def __init__(self, type: _Optional[_Union[ArrayType, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Sharding(_message.Message):
    __slots__ = ("tiles", "parts")
    TILES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    tiles: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tiles: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[int]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: str
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "description", "target")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    target: str
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("module", "digest", "name", "target", "deterministic", "disable_autotuning")
    MODULE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    DISABLE_AUTOTUNING_FIELD_NUMBER: _ClassVar[int]
    module: bytes
    digest: str
    name: str
    target: str
    deterministic: bool
    disable_autotuning: bool
    def __init__(self, module: _Optional[bytes] = ..., digest: _Optional[str] = ..., name: _Optional[str] = ..., target: _Optional[str] = ..., deterministic: bool = ..., disable_autotuning: bool = ...) -> None: ...

class ExecutableInfo(_message.Message):
    __slots__ = ("target", "arguments", "results", "donated", "launches", "temp_bytes", "thunks", "cache", "device_count", "argument_shardings", "result_shardings", "has_side_effect")
    class ThunksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    DONATED_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    TEMP_BYTES_FIELD_NUMBER: _ClassVar[int]
    THUNKS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COUNT_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_SHARDINGS_FIELD_NUMBER: _ClassVar[int]
    RESULT_SHARDINGS_FIELD_NUMBER: _ClassVar[int]
    HAS_SIDE_EFFECT_FIELD_NUMBER: _ClassVar[int]
    target: str
    arguments: _containers.RepeatedCompositeFieldContainer[ArrayType]
    results: _containers.RepeatedCompositeFieldContainer[ArrayType]
    donated: _containers.RepeatedScalarFieldContainer[int]
    launches: int
    temp_bytes: int
    thunks: _containers.ScalarMap[str, int]
    cache: str
    device_count: int
    argument_shardings: _containers.RepeatedCompositeFieldContainer[Sharding]
    result_shardings: _containers.RepeatedCompositeFieldContainer[Sharding]
    has_side_effect: bool
    def __init__(self, target: _Optional[str] = ..., arguments: _Optional[_Iterable[_Union[ArrayType, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[ArrayType, _Mapping]]] = ..., donated: _Optional[_Iterable[int]] = ..., launches: _Optional[int] = ..., temp_bytes: _Optional[int] = ..., thunks: _Optional[_Mapping[str, int]] = ..., cache: _Optional[str] = ..., device_count: _Optional[int] = ..., argument_shardings: _Optional[_Iterable[_Union[Sharding, _Mapping]]] = ..., result_shardings: _Optional[_Iterable[_Union[Sharding, _Mapping]]] = ..., has_side_effect: bool = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDevicesResponse(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...

class OpenSessionRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class OpenSessionResponse(_message.Message):
    __slots__ = ("session", "device", "idle_seconds", "cancel_key")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_KEY_FIELD_NUMBER: _ClassVar[int]
    session: str
    device: Device
    idle_seconds: float
    cancel_key: str
    def __init__(self, session: _Optional[str] = ..., device: _Optional[_Union[Device, _Mapping]] = ..., idle_seconds: _Optional[float] = ..., cancel_key: _Optional[str] = ...) -> None: ...

class CloseSessionRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: str
    def __init__(self, session: _Optional[str] = ...) -> None: ...

class CloseSessionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CompileRequest(_message.Message):
    __slots__ = ("session", "source")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    session: str
    source: Source
    def __init__(self, session: _Optional[str] = ..., source: _Optional[_Union[Source, _Mapping]] = ...) -> None: ...

class CompileResponse(_message.Message):
    __slots__ = ("executable", "info")
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    executable: int
    info: ExecutableInfo
    def __init__(self, executable: _Optional[int] = ..., info: _Optional[_Union[ExecutableInfo, _Mapping]] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("session", "array", "sharding")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    session: str
    array: Array
    sharding: Sharding
    def __init__(self, session: _Optional[str] = ..., array: _Optional[_Union[Array, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    def __init__(self, buffer: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("session", "buffer", "part")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    session: str
    buffer: int
    part: int
    def __init__(self, session: _Optional[str] = ..., buffer: _Optional[int] = ..., part: _Optional[int] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("array",)
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    array: Array
    def __init__(self, array: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("buffer", "array")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    array: Array
    def __init__(self, buffer: _Optional[int] = ..., array: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ("session", "executable", "source", "arguments", "keep_results")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    KEEP_RESULTS_FIELD_NUMBER: _ClassVar[int]
    session: str
    executable: int
    source: Source
    arguments: _containers.RepeatedCompositeFieldContainer[Value]
    keep_results: bool
    def __init__(self, session: _Optional[str] = ..., executable: _Optional[int] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., arguments: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., keep_results: bool = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, results: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("session", "handles")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    session: str
    handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, session: _Optional[str] = ..., handles: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("cancel_key", "commands")
    CANCEL_KEY_FIELD_NUMBER: _ClassVar[int]
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    cancel_key: str
    commands: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cancel_key: _Optional[str] = ..., commands: _Optional[_Iterable[int]] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SessionRequest(_message.Message):
    __slots__ = ("chunk", "open", "commands", "compile", "cancel")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    open: OpenSessionRequest
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    compile: CompileCommand
    cancel: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, chunk: _Optional[bytes] = ..., open: _Optional[_Union[OpenSessionRequest, _Mapping]] = ..., commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., compile: _Optional[_Union[CompileCommand, _Mapping]] = ..., cancel: _Optional[_Iterable[int]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "reply", "release", "put", "write", "launch", "fetch", "wait", "part")
    ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    id: int
    reply: bool
    release: _containers.RepeatedScalarFieldContainer[int]
    put: PutCommand
    write: int
    launch: LaunchCommand
    fetch: int
    wait: int
    part: int
    def __init__(self, id: _Optional[int] = ..., reply: bool = ..., release: _Optional[_Iterable[int]] = ..., put: _Optional[_Union[PutCommand, _Mapping]] = ..., write: _Optional[int] = ..., launch: _Optional[_Union[LaunchCommand, _Mapping]] = ..., fetch: _Optional[int] = ..., wait: _Optional[int] = ..., part: _Optional[int] = ...) -> None: ...

class PutCommand(_message.Message):
    __slots__ = ("buffer", "array", "sharding")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    array: Array
    sharding: Sharding
    def __init__(self, buffer: _Optional[int] = ..., array: _Optional[_Union[Array, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ...) -> None: ...

class LaunchCommand(_message.Message):
    __slots__ = ("executable", "arguments", "arrays", "first_result", "timeout")
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    FIRST_RESULT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    executable: int
    arguments: _containers.RepeatedScalarFieldContainer[int]
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    first_result: int
    timeout: float
    def __init__(self, executable: _Optional[int] = ..., arguments: _Optional[_Iterable[int]] = ..., arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., first_result: _Optional[int] = ..., timeout: _Optional[float] = ...) -> None: ...

class CompileCommand(_message.Message):
    __slots__ = ("id", "executable", "source", "module_size", "timeout", "continues")
    ID_FIELD_NUMBER: _ClassVar[int]
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MODULE_SIZE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    id: int
    executable: int
    source: Source
    module_size: int
    timeout: float
    continues: bool
    def __init__(self, id: _Optional[int] = ..., executable: _Optional[int] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., module_size: _Optional[int] = ..., timeout: _Optional[float] = ..., continues: bool = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("chunk", "id", "more", "error", "opened", "compiled", "type")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    COMPILED_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    id: int
    more: bool
    error: Error
    opened: OpenSessionResponse
    compiled: ExecutableInfo
    type: ArrayType
    def __init__(self, chunk: _Optional[bytes] = ..., id: _Optional[int] = ..., more: bool = ..., error: _Optional[_Union[Error, _Mapping]] = ..., opened: _Optional[_Union[OpenSessionResponse, _Mapping]] = ..., compiled: _Optional[_Union[ExecutableInfo, _Mapping]] = ..., type: _Optional[_Union[ArrayType, _Mapping]] = ...) -> None: ...
