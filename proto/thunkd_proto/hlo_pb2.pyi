from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HloProto(_message.Message):
    __slots__ = ("hlo_module",)
    HLO_MODULE_FIELD_NUMBER: _ClassVar[int]
    hlo_module: Module
    def __init__(self, hlo_module: _Optional[_Union[Module, _Mapping]] = ...) -> None: ...

class Module(_message.Message):
    __slots__ = ("name", "computations", "entry_computation_id", "input_output_alias", "device_assignment", "stack_frames", "buffer_donor", "frontend_attributes", "payloads")
    class Alias(_message.Message):
        __slots__ = ("output_index", "parameter", "parameter_index")
        OUTPUT_INDEX_FIELD_NUMBER: _ClassVar[int]
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        PARAMETER_INDEX_FIELD_NUMBER: _ClassVar[int]
        output_index: _containers.RepeatedScalarFieldContainer[int]
        parameter: int
        parameter_index: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, output_index: _Optional[_Iterable[int]] = ..., parameter: _Optional[int] = ..., parameter_index: _Optional[_Iterable[int]] = ...) -> None: ...
    class Aliases(_message.Message):
        __slots__ = ("entries",)
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[Module.Alias]
        def __init__(self, entries: _Optional[_Iterable[_Union[Module.Alias, _Mapping]]] = ...) -> None: ...
    class Donor(_message.Message):
        __slots__ = ("parameter", "parameter_index")
        PARAMETER_FIELD_NUMBER: _ClassVar[int]
        PARAMETER_INDEX_FIELD_NUMBER: _ClassVar[int]
        parameter: int
        parameter_index: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, parameter: _Optional[int] = ..., parameter_index: _Optional[_Iterable[int]] = ...) -> None: ...
    class Donors(_message.Message):
        __slots__ = ("entries",)
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[Module.Donor]
        def __init__(self, entries: _Optional[_Iterable[_Union[Module.Donor, _Mapping]]] = ...) -> None: ...
    class DeviceAssignment(_message.Message):
        __slots__ = ("replica_count", "partition_count")
        REPLICA_COUNT_FIELD_NUMBER: _ClassVar[int]
        PARTITION_COUNT_FIELD_NUMBER: _ClassVar[int]
        replica_count: int
        partition_count: int
        def __init__(self, replica_count: _Optional[int] = ..., partition_count: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_COMPUTATION_ID_FIELD_NUMBER: _ClassVar[int]
    INPUT_OUTPUT_ALIAS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    STACK_FRAMES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_DONOR_FIELD_NUMBER: _ClassVar[int]
    FRONTEND_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    name: str
    computations: _containers.RepeatedCompositeFieldContainer[Computation]
    entry_computation_id: int
    input_output_alias: Module.Aliases
    device_assignment: Module.DeviceAssignment
    stack_frames: StackFrames
    buffer_donor: Module.Donors
    frontend_attributes: FrontendAttributes
    payloads: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, name: _Optional[str] = ..., computations: _Optional[_Iterable[_Union[Computation, _Mapping]]] = ..., entry_computation_id: _Optional[int] = ..., input_output_alias: _Optional[_Union[Module.Aliases, _Mapping]] = ..., device_assignment: _Optional[_Union[Module.DeviceAssignment, _Mapping]] = ..., stack_frames: _Optional[_Union[StackFrames, _Mapping]] = ..., buffer_donor: _Optional[_Union[Module.Donors, _Mapping]] = ..., frontend_attributes: _Optional[_Union[FrontendAttributes, _Mapping]] = ..., payloads: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StackFrames(_message.Message):
    __slots__ = ("file_names", "locations", "frames")
    class Location(_message.Message):
        __slots__ = ("file_name_id", "line")
        FILE_NAME_ID_FIELD_NUMBER: _ClassVar[int]
        LINE_FIELD_NUMBER: _ClassVar[int]
        file_name_id: int
        line: int
        def __init__(self, file_name_id: _Optional[int] = ..., line: _Optional[int] = ...) -> None: ...
    class Frame(_message.Message):
        __slots__ = ("location_id",)
        LOCATION_ID_FIELD_NUMBER: _ClassVar[int]
        location_id: int
        def __init__(self, location_id: _Optional[int] = ...) -> None: ...
    FILE_NAMES_FIELD_NUMBER: _ClassVar[int]
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    file_names: _containers.RepeatedScalarFieldContainer[str]
    locations: _containers.RepeatedCompositeFieldContainer[StackFrames.Location]
    frames: _containers.RepeatedCompositeFieldContainer[StackFrames.Frame]
    def __init__(self, file_names: _Optional[_Iterable[str]] = ..., locations: _Optional[_Iterable[_Union[StackFrames.Location, _Mapping]]] = ..., frames: _Optional[_Iterable[_Union[StackFrames.Frame, _Mapping]]] = ...) -> None: ...

class Computation(_message.Message):
    __slots__ = ("name", "instructions", "id", "root_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ROOT_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    instructions: _containers.RepeatedCompositeFieldContainer[Instruction]
    id: int
    root_id: int
    def __init__(self, name: _Optional[str] = ..., instructions: _Optional[_Iterable[_Union[Instruction, _Mapping]]] = ..., id: _Optional[int] = ..., root_id: _Optional[int] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("name", "opcode", "shape", "metadata", "id", "operand_ids", "control_predecessor_ids", "called_computation_ids", "sharding", "frontend_attributes", "literal", "parameter_number", "tuple_index", "dimensions", "comparison_direction", "comparison_type", "comparison_order", "exponent_bits", "mantissa_bits", "result_accuracy", "slice_dimensions", "dynamic_slice_sizes", "padding", "gather_indexing", "gather_slice_sizes", "scatter_indexing", "indices_are_sorted", "unique_indices", "window", "is_stable", "k", "largest", "is_reverse", "num_carries", "is_associative", "epsilon", "feature_index", "dot_dims", "ragged_dot_dims", "convolution_dims", "feature_group_count", "batch_group_count", "precision", "triangular_solve", "cholesky", "fft_type", "fft_length", "distribution", "rng_algorithm", "custom_call_target", "backend_config", "backend_config_payload", "api_version", "constrain_layout", "operand_shapes_with_layout", "has_side_effect", "output_aliasing", "channel_id", "all_reduce_id", "use_global_device_ids", "source_target_pairs", "replica_groups", "device_list", "iota_groups", "mesh_groups")
    class FftType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FFT: _ClassVar[Instruction.FftType]
        IFFT: _ClassVar[Instruction.FftType]
        RFFT: _ClassVar[Instruction.FftType]
        IRFFT: _ClassVar[Instruction.FftType]
    FFT: Instruction.FftType
    IFFT: Instruction.FftType
    RFFT: Instruction.FftType
    IRFFT: Instruction.FftType
    class Distribution(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RNG_INVALID: _ClassVar[Instruction.Distribution]
        RNG_UNIFORM: _ClassVar[Instruction.Distribution]
        RNG_NORMAL: _ClassVar[Instruction.Distribution]
    RNG_INVALID: Instruction.Distribution
    RNG_UNIFORM: Instruction.Distribution
    RNG_NORMAL: Instruction.Distribution
    class RngAlgorithm(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RNG_DEFAULT: _ClassVar[Instruction.RngAlgorithm]
        RNG_THREE_FRY: _ClassVar[Instruction.RngAlgorithm]
        RNG_PHILOX: _ClassVar[Instruction.RngAlgorithm]
    RNG_DEFAULT: Instruction.RngAlgorithm
    RNG_THREE_FRY: Instruction.RngAlgorithm
    RNG_PHILOX: Instruction.RngAlgorithm
    class TriState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[Instruction.TriState]
        YES: _ClassVar[Instruction.TriState]
        NO: _ClassVar[Instruction.TriState]
    UNSPECIFIED: Instruction.TriState
    YES: Instruction.TriState
    NO: Instruction.TriState
    class ApiVersion(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        API_VERSION_UNSPECIFIED: _ClassVar[Instruction.ApiVersion]
        API_VERSION_ORIGINAL: _ClassVar[Instruction.ApiVersion]
        API_VERSION_STATUS_RETURNING: _ClassVar[Instruction.ApiVersion]
        API_VERSION_STATUS_RETURNING_UNIFIED: _ClassVar[Instruction.ApiVersion]
        API_VERSION_TYPED_FFI: _ClassVar[Instruction.ApiVersion]
    API_VERSION_UNSPECIFIED: Instruction.ApiVersion
    API_VERSION_ORIGINAL: Instruction.ApiVersion
    API_VERSION_STATUS_RETURNING: Instruction.ApiVersion
    API_VERSION_STATUS_RETURNING_UNIFIED: Instruction.ApiVersion
    API_VERSION_TYPED_FFI: Instruction.ApiVersion
    class SliceDim(_message.Message):
        __slots__ = ("start", "limit", "stride")
        START_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        STRIDE_FIELD_NUMBER: _ClassVar[int]
        start: int
        limit: int
        stride: int
        def __init__(self, start: _Optional[int] = ..., limit: _Optional[int] = ..., stride: _Optional[int] = ...) -> None: ...
    class SourceTarget(_message.Message):
        __slots__ = ("source", "target")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        source: int
        target: int
        def __init__(self, source: _Optional[int] = ..., target: _Optional[int] = ...) -> None: ...
    class OutputAlias(_message.Message):
        __slots__ = ("output_index", "operand", "operand_index")
        OUTPUT_INDEX_FIELD_NUMBER: _ClassVar[int]
        OPERAND_FIELD_NUMBER: _ClassVar[int]
        OPERAND_INDEX_FIELD_NUMBER: _ClassVar[int]
        output_index: _containers.RepeatedScalarFieldContainer[int]
        operand: int
        operand_index: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, output_index: _Optional[_Iterable[int]] = ..., operand: _Optional[int] = ..., operand_index: _Optional[_Iterable[int]] = ...) -> None: ...
    class Payload(_message.Message):
        __slots__ = ("value", "id")
        VALUE_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        value: bytes
        id: int
        def __init__(self, value: _Optional[bytes] = ..., id: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPCODE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OPERAND_IDS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_PREDECESSOR_IDS_FIELD_NUMBER: _ClassVar[int]
    CALLED_COMPUTATION_IDS_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    FRONTEND_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    TUPLE_INDEX_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_DIRECTION_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_TYPE_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_ORDER_FIELD_NUMBER: _ClassVar[int]
    EXPONENT_BITS_FIELD_NUMBER: _ClassVar[int]
    MANTISSA_BITS_FIELD_NUMBER: _ClassVar[int]
    RESULT_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    SLICE_DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SLICE_SIZES_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    GATHER_INDEXING_FIELD_NUMBER: _ClassVar[int]
    GATHER_SLICE_SIZES_FIELD_NUMBER: _ClassVar[int]
    SCATTER_INDEXING_FIELD_NUMBER: _ClassVar[int]
    INDICES_ARE_SORTED_FIELD_NUMBER: _ClassVar[int]
    UNIQUE_INDICES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    IS_STABLE_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    IS_REVERSE_FIELD_NUMBER: _ClassVar[int]
    NUM_CARRIES_FIELD_NUMBER: _ClassVar[int]
    IS_ASSOCIATIVE_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    FEATURE_INDEX_FIELD_NUMBER: _ClassVar[int]
    DOT_DIMS_FIELD_NUMBER: _ClassVar[int]
    RAGGED_DOT_DIMS_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_DIMS_FIELD_NUMBER: _ClassVar[int]
    FEATURE_GROUP_COUNT_FIELD_NUMBER: _ClassVar[int]
    BATCH_GROUP_COUNT_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    TRIANGULAR_SOLVE_FIELD_NUMBER: _ClassVar[int]
    CHOLESKY_FIELD_NUMBER: _ClassVar[int]
    FFT_TYPE_FIELD_NUMBER: _ClassVar[int]
    FFT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    RNG_ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_CALL_TARGET_FIELD_NUMBER: _ClassVar[int]
    BACKEND_CONFIG_FIELD_NUMBER: _ClassVar[int]
    BACKEND_CONFIG_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    API_VERSION_FIELD_NUMBER: _ClassVar[int]
    CONSTRAIN_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    OPERAND_SHAPES_WITH_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    HAS_SIDE_EFFECT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ALIASING_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_ID_FIELD_NUMBER: _ClassVar[int]
    ALL_REDUCE_ID_FIELD_NUMBER: _ClassVar[int]
    USE_GLOBAL_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_TARGET_PAIRS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_GROUPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_LIST_FIELD_NUMBER: _ClassVar[int]
    IOTA_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MESH_GROUPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    opcode: str
    shape: bytes
    metadata: bytes
    id: int
    operand_ids: _containers.RepeatedScalarFieldContainer[int]
    control_predecessor_ids: _containers.RepeatedScalarFieldContainer[int]
    called_computation_ids: _containers.RepeatedScalarFieldContainer[int]
    sharding: Sharding
    frontend_attributes: FrontendAttributes
    literal: Literal
    parameter_number: int
    tuple_index: int
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    comparison_direction: str
    comparison_type: str
    comparison_order: str
    exponent_bits: int
    mantissa_bits: int
    result_accuracy: ResultAccuracy
    slice_dimensions: _containers.RepeatedCompositeFieldContainer[Instruction.SliceDim]
    dynamic_slice_sizes: _containers.RepeatedScalarFieldContainer[int]
    padding: Padding
    gather_indexing: WindowIndexing
    gather_slice_sizes: _containers.RepeatedScalarFieldContainer[int]
    scatter_indexing: WindowIndexing
    indices_are_sorted: bool
    unique_indices: bool
    window: Window
    is_stable: bool
    k: int
    largest: bool
    is_reverse: bool
    num_carries: int
    is_associative: Instruction.TriState
    epsilon: float
    feature_index: int
    dot_dims: DotDims
    ragged_dot_dims: RaggedDotDims
    convolution_dims: ConvDims
    feature_group_count: int
    batch_group_count: int
    precision: Precision
    triangular_solve: TriangularSolve
    cholesky: Cholesky
    fft_type: Instruction.FftType
    fft_length: _containers.RepeatedScalarFieldContainer[int]
    distribution: Instruction.Distribution
    rng_algorithm: Instruction.RngAlgorithm
    custom_call_target: str
    backend_config: bytes
    backend_config_payload: Instruction.Payload
    api_version: Instruction.ApiVersion
    constrain_layout: bool
    operand_shapes_with_layout: _containers.RepeatedScalarFieldContainer[bytes]
    has_side_effect: bool
    output_aliasing: _containers.RepeatedCompositeFieldContainer[Instruction.OutputAlias]
    channel_id: int
    all_reduce_id: int
    use_global_device_ids: bool
    source_target_pairs: _containers.RepeatedCompositeFieldContainer[Instruction.SourceTarget]
    replica_groups: _containers.RepeatedCompositeFieldContainer[ReplicaGroup]
    device_list: DeviceList
    iota_groups: IotaGroups
    mesh_groups: MeshGroups
    def __init__(self, name: _Optional[str] = ..., opcode: _Optional[str] = ..., shape: _Optional[bytes] = ..., metadata: _Optional[bytes] = ..., id: _Optional[int] = ..., operand_ids: _Optional[_Iterable[int]] = ..., control_predecessor_ids: _Optional[_Iterable[int]] = ..., called_computation_ids: _Optional[_Iterable[int]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., frontend_attributes: _Optional[_Union[FrontendAttributes, _Mapping]] = ..., literal: _Optional[_Union[Literal, _Mapping]] = ..., parameter_number: _Optional[int] = ..., tuple_index: _Optional[int] = ..., dimensions: _Optional[_Iterable[int]] = ..., comparison_direction: _Optional[str] = ..., comparison_type: _Optional[str] = ..., comparison_order: _Optional[str] = ..., exponent_bits: _Optional[int] = ..., mantissa_bits: _Optional[int] = ..., result_accuracy: _Optional[_Union[ResultAccuracy, _Mapping]] = ..., slice_dimensions: _Optional[_Iterable[_Union[Instruction.SliceDim, _Mapping]]] = ..., dynamic_slice_sizes: _Optional[_Iterable[int]] = ..., padding: _Optional[_Union[Padding, _Mapping]] = ..., gather_indexing: _Optional[_Union[WindowIndexing, _Mapping]] = ..., gather_slice_sizes: _Optional[_Iterable[int]] = ..., scatter_indexing: _Optional[_Union[WindowIndexing, _Mapping]] = ..., indices_are_sorted: bool = ..., unique_indices: bool = ..., window: _Optional[_Union[Window, _Mapping]] = ..., is_stable: bool = ..., k: _Optional[int] = ..., largest: bool = ..., is_reverse: bool = ..., num_carries: _Optional[int] = ..., is_associative: _Optional[_Union[Instruction.TriState, str]] = ..., epsilon: _Optional[float] = ..., feature_index: _Optional[int] = ..., dot_dims: _Optional[_Union[DotDims, _Mapping]] = ..., ragged_dot_dims: _Optional[_Union[RaggedDotDims, _Mapping]] = ..., convolution_dims: _Optional[_Union[ConvDims, _Mapping]] = ..., feature_group_count: _Optional[int] = ..., batch_group_count: _Optional[int] = ..., precision: _Optional[_Union[Precision, _Mapping]] = ..., triangular_solve: _Optional[_Union[TriangularSolve, _Mapping]] = ..., cholesky: _Optional[_Union[Cholesky, _Mapping]] = ..., fft_type: _Optional[_Union[Instruction.FftType, str]] = ..., fft_length: _Optional[_Iterable[int]] = ..., distribution: _Optional[_Union[Instruction.Distribution, str]] = ..., rng_algorithm: _Optional[_Union[Instruction.RngAlgorithm, str]] = ..., custom_call_target: _Optional[str] = ..., backend_config: _Optional[bytes] = ..., backend_config_payload: _Optional[_Union[Instruction.Payload, _Mapping]] = ..., api_version: _Optional[_Union[Instruction.ApiVersion, str]] = ..., constrain_layout: bool = ..., operand_shapes_with_layout: _Optional[_Iterable[bytes]] = ..., has_side_effect: bool = ..., output_aliasing: _Optional[_Iterable[_Union[Instruction.OutputAlias, _Mapping]]] = ..., channel_id: _Optional[int] = ..., all_reduce_id: _Optional[int] = ..., use_global_device_ids: bool = ..., source_target_pairs: _Optional[_Iterable[_Union[Instruction.SourceTarget, _Mapping]]] = ..., replica_groups: _Optional[_Iterable[_Union[ReplicaGroup, _Mapping]]] = ..., device_list: _Optional[_Union[DeviceList, _Mapping]] = ..., iota_groups: _Optional[_Union[IotaGroups, _Mapping]] = ..., mesh_groups: _Optional[_Union[MeshGroups, _Mapping]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("element_type", "dimensions", "tuple_shapes", "layout", "is_dynamic_dimension")
    class Layout(_message.Message):
        __slots__ = ("minor_to_major", "tiles", "dim_level_types", "physical_shape", "split_configs")
        MINOR_TO_MAJOR_FIELD_NUMBER: _ClassVar[int]
        TILES_FIELD_NUMBER: _ClassVar[int]
        DIM_LEVEL_TYPES_FIELD_NUMBER: _ClassVar[int]
        PHYSICAL_SHAPE_FIELD_NUMBER: _ClassVar[int]
        SPLIT_CONFIGS_FIELD_NUMBER: _ClassVar[int]
        minor_to_major: _containers.RepeatedScalarFieldContainer[int]
        tiles: _containers.RepeatedScalarFieldContainer[bytes]
        dim_level_types: _containers.RepeatedScalarFieldContainer[int]
        physical_shape: bytes
        split_configs: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, minor_to_major: _Optional[_Iterable[int]] = ..., tiles: _Optional[_Iterable[bytes]] = ..., dim_level_types: _Optional[_Iterable[int]] = ..., physical_shape: _Optional[bytes] = ..., split_configs: _Optional[_Iterable[bytes]] = ...) -> None: ...
    ELEMENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    TUPLE_SHAPES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    IS_DYNAMIC_DIMENSION_FIELD_NUMBER: _ClassVar[int]
    element_type: int
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    tuple_shapes: _containers.RepeatedScalarFieldContainer[bytes]
    layout: Shape.Layout
    is_dynamic_dimension: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, element_type: _Optional[int] = ..., dimensions: _Optional[_Iterable[int]] = ..., tuple_shapes: _Optional[_Iterable[bytes]] = ..., layout: _Optional[_Union[Shape.Layout, _Mapping]] = ..., is_dynamic_dimension: _Optional[_Iterable[bool]] = ...) -> None: ...

class Literal(_message.Message):
    __slots__ = ("shape", "tuple_literals", "pred", "s4", "s8", "s16", "s32", "s64", "u4", "u8", "u16", "u32", "u64", "f8e4m3fn", "f8e5m2", "bf16", "f16", "f32", "f64", "c64", "c128")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TUPLE_LITERALS_FIELD_NUMBER: _ClassVar[int]
    PRED_FIELD_NUMBER: _ClassVar[int]
    S4_FIELD_NUMBER: _ClassVar[int]
    S8_FIELD_NUMBER: _ClassVar[int]
    S16_FIELD_NUMBER: _ClassVar[int]
    S32_FIELD_NUMBER: _ClassVar[int]
    S64_FIELD_NUMBER: _ClassVar[int]
    U4_FIELD_NUMBER: _ClassVar[int]
    U8_FIELD_NUMBER: _ClassVar[int]
    U16_FIELD_NUMBER: _ClassVar[int]
    U32_FIELD_NUMBER: _ClassVar[int]
    U64_FIELD_NUMBER: _ClassVar[int]
    F8E4M3FN_FIELD_NUMBER: _ClassVar[int]
    F8E5M2_FIELD_NUMBER: _ClassVar[int]
    BF16_FIELD_NUMBER: _ClassVar[int]
    F16_FIELD_NUMBER: _ClassVar[int]
    F32_FIELD_NUMBER: _ClassVar[int]
    F64_FIELD_NUMBER: _ClassVar[int]
    C64_FIELD_NUMBER: _ClassVar[int]
    C128_FIELD_NUMBER: _ClassVar[int]
    shape: bytes
    tuple_literals: _containers.RepeatedCompositeFieldContainer[Literal]
    pred: bytes
    s4: bytes
    s8: bytes
    s16: bytes
    s32: _containers.RepeatedScalarFieldContainer[int]
    s64: _containers.RepeatedScalarFieldContainer[int]
    u4: bytes
    u8: bytes
    u16: bytes
    u32: _containers.RepeatedScalarFieldContainer[int]
    u64: _containers.RepeatedScalarFieldContainer[int]
    f8e4m3fn: bytes
    f8e5m2: bytes
    bf16: bytes
    f16: bytes
    f32: bytes
    f64: bytes
    c64: bytes
    c128: bytes
    def __init__(self, shape: _Optional[bytes] = ..., tuple_literals: _Optional[_Iterable[_Union[Literal, _Mapping]]] = ..., pred: _Optional[bytes] = ..., s4: _Optional[bytes] = ..., s8: _Optional[bytes] = ..., s16: _Optional[bytes] = ..., s32: _Optional[_Iterable[int]] = ..., s64: _Optional[_Iterable[int]] = ..., u4: _Optional[bytes] = ..., u8: _Optional[bytes] = ..., u16: _Optional[bytes] = ..., u32: _Optional[_Iterable[int]] = ..., u64: _Optional[_Iterable[int]] = ..., f8e4m3fn: _Optional[bytes] = ..., f8e5m2: _Optional[bytes] = ..., bf16: _Optional[bytes] = ..., f16: _Optional[bytes] = ..., f32: _Optional[bytes] = ..., f64: _Optional[bytes] = ..., c64: _Optional[bytes] = ..., c128: _Optional[bytes] = ...) -> None: ...

class Metadata(_message.Message):
    __slots__ = ("op_name", "source_file", "source_line", "stack_frame_id")
    OP_NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FILE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LINE_FIELD_NUMBER: _ClassVar[int]
    STACK_FRAME_ID_FIELD_NUMBER: _ClassVar[int]
    op_name: str
    source_file: str
    source_line: int
    stack_frame_id: int
    def __init__(self, op_name: _Optional[str] = ..., source_file: _Optional[str] = ..., source_line: _Optional[int] = ..., stack_frame_id: _Optional[int] = ...) -> None: ...

class FrontendAttributes(_message.Message):
    __slots__ = ("entries",)
    class EntriesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.ScalarMap[str, str]
    def __init__(self, entries: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Padding(_message.Message):
    __slots__ = ("dimensions",)
    class Dim(_message.Message):
        __slots__ = ("low", "high", "interior")
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        INTERIOR_FIELD_NUMBER: _ClassVar[int]
        low: int
        high: int
        interior: int
        def __init__(self, low: _Optional[int] = ..., high: _Optional[int] = ..., interior: _Optional[int] = ...) -> None: ...
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedCompositeFieldContainer[Padding.Dim]
    def __init__(self, dimensions: _Optional[_Iterable[_Union[Padding.Dim, _Mapping]]] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("dimensions",)
    class Dim(_message.Message):
        __slots__ = ("size", "stride", "low", "high", "window_dilation", "base_dilation", "reverse")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        STRIDE_FIELD_NUMBER: _ClassVar[int]
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        WINDOW_DILATION_FIELD_NUMBER: _ClassVar[int]
        BASE_DILATION_FIELD_NUMBER: _ClassVar[int]
        REVERSE_FIELD_NUMBER: _ClassVar[int]
        size: int
        stride: int
        low: int
        high: int
        window_dilation: int
        base_dilation: int
        reverse: bool
        def __init__(self, size: _Optional[int] = ..., stride: _Optional[int] = ..., low: _Optional[int] = ..., high: _Optional[int] = ..., window_dilation: _Optional[int] = ..., base_dilation: _Optional[int] = ..., reverse: bool = ...) -> None: ...
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    dimensions: _containers.RepeatedCompositeFieldContainer[Window.Dim]
    def __init__(self, dimensions: _Optional[_Iterable[_Union[Window.Dim, _Mapping]]] = ...) -> None: ...

class WindowIndexing(_message.Message):
    __slots__ = ("window_dims", "collapsed_dims", "index_map", "index_vector_dim", "operand_batching_dims", "indices_batching_dims")
    WINDOW_DIMS_FIELD_NUMBER: _ClassVar[int]
    COLLAPSED_DIMS_FIELD_NUMBER: _ClassVar[int]
    INDEX_MAP_FIELD_NUMBER: _ClassVar[int]
    INDEX_VECTOR_DIM_FIELD_NUMBER: _ClassVar[int]
    OPERAND_BATCHING_DIMS_FIELD_NUMBER: _ClassVar[int]
    INDICES_BATCHING_DIMS_FIELD_NUMBER: _ClassVar[int]
    window_dims: _containers.RepeatedScalarFieldContainer[int]
    collapsed_dims: _containers.RepeatedScalarFieldContainer[int]
    index_map: _containers.RepeatedScalarFieldContainer[int]
    index_vector_dim: int
    operand_batching_dims: _containers.RepeatedScalarFieldContainer[int]
    indices_batching_dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, window_dims: _Optional[_Iterable[int]] = ..., collapsed_dims: _Optional[_Iterable[int]] = ..., index_map: _Optional[_Iterable[int]] = ..., index_vector_dim: _Optional[int] = ..., operand_batching_dims: _Optional[_Iterable[int]] = ..., indices_batching_dims: _Optional[_Iterable[int]] = ...) -> None: ...

class DotDims(_message.Message):
    __slots__ = ("lhs_contracting", "rhs_contracting", "lhs_batch", "rhs_batch")
    LHS_CONTRACTING_FIELD_NUMBER: _ClassVar[int]
    RHS_CONTRACTING_FIELD_NUMBER: _ClassVar[int]
    LHS_BATCH_FIELD_NUMBER: _ClassVar[int]
    RHS_BATCH_FIELD_NUMBER: _ClassVar[int]
    lhs_contracting: _containers.RepeatedScalarFieldContainer[int]
    rhs_contracting: _containers.RepeatedScalarFieldContainer[int]
    lhs_batch: _containers.RepeatedScalarFieldContainer[int]
    rhs_batch: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lhs_contracting: _Optional[_Iterable[int]] = ..., rhs_contracting: _Optional[_Iterable[int]] = ..., lhs_batch: _Optional[_Iterable[int]] = ..., rhs_batch: _Optional[_Iterable[int]] = ...) -> None: ...

class RaggedDotDims(_message.Message):
    __slots__ = ("dot_dims", "lhs_ragged", "rhs_group")
    DOT_DIMS_FIELD_NUMBER: _ClassVar[int]
    LHS_RAGGED_FIELD_NUMBER: _ClassVar[int]
    RHS_GROUP_FIELD_NUMBER: _ClassVar[int]
    dot_dims: DotDims
    lhs_ragged: _containers.RepeatedScalarFieldContainer[int]
    rhs_group: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dot_dims: _Optional[_Union[DotDims, _Mapping]] = ..., lhs_ragged: _Optional[_Iterable[int]] = ..., rhs_group: _Optional[_Iterable[int]] = ...) -> None: ...

class ConvDims(_message.Message):
    __slots__ = ("input_batch", "input_feature", "input_spatial", "kernel_input_feature", "kernel_output_feature", "kernel_spatial", "output_batch", "output_feature", "output_spatial")
    INPUT_BATCH_FIELD_NUMBER: _ClassVar[int]
    INPUT_FEATURE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SPATIAL_FIELD_NUMBER: _ClassVar[int]
    KERNEL_INPUT_FEATURE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_OUTPUT_FEATURE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_SPATIAL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BATCH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FEATURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SPATIAL_FIELD_NUMBER: _ClassVar[int]
    input_batch: int
    input_feature: int
    input_spatial: _containers.RepeatedScalarFieldContainer[int]
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: _containers.RepeatedScalarFieldContainer[int]
    output_batch: int
    output_feature: int
    output_spatial: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, input_batch: _Optional[int] = ..., input_feature: _Optional[int] = ..., input_spatial: _Optional[_Iterable[int]] = ..., kernel_input_feature: _Optional[int] = ..., kernel_output_feature: _Optional[int] = ..., kernel_spatial: _Optional[_Iterable[int]] = ..., output_batch: _Optional[int] = ..., output_feature: _Optional[int] = ..., output_spatial: _Optional[_Iterable[int]] = ...) -> None: ...

class Precision(_message.Message):
    __slots__ = ("operands", "algorithm")
    class Level(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DEFAULT: _ClassVar[Precision.Level]
        HIGH: _ClassVar[Precision.Level]
        HIGHEST: _ClassVar[Precision.Level]
    DEFAULT: Precision.Level
    HIGH: Precision.Level
    HIGHEST: Precision.Level
    class Algorithm(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSET: _ClassVar[Precision.Algorithm]
        DOT_ANY_F8_ANY_F8_F32: _ClassVar[Precision.Algorithm]
        DOT_ANY_F8_ANY_F8_F32_FAST_ACCUM: _ClassVar[Precision.Algorithm]
        DOT_F16_F16_F16: _ClassVar[Precision.Algorithm]
        DOT_F16_F16_F32: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_BF16: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_F32: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_F32_X3: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_F32_X6: _ClassVar[Precision.Algorithm]
        DOT_TF32_TF32_F32: _ClassVar[Precision.Algorithm]
        DOT_TF32_TF32_F32_X3: _ClassVar[Precision.Algorithm]
        DOT_F32_F32_F32: _ClassVar[Precision.Algorithm]
        DOT_F64_F64_F64: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_F32_X9: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_FP8X3: _ClassVar[Precision.Algorithm]
        DOT_BF16_BF16_FP8X4: _ClassVar[Precision.Algorithm]
    UNSET: Precision.Algorithm
    DOT_ANY_F8_ANY_F8_F32: Precision.Algorithm
    DOT_ANY_F8_ANY_F8_F32_FAST_ACCUM: Precision.Algorithm
    DOT_F16_F16_F16: Precision.Algorithm
    DOT_F16_F16_F32: Precision.Algorithm
    DOT_BF16_BF16_BF16: Precision.Algorithm
    DOT_BF16_BF16_F32: Precision.Algorithm
    DOT_BF16_BF16_F32_X3: Precision.Algorithm
    DOT_BF16_BF16_F32_X6: Precision.Algorithm
    DOT_TF32_TF32_F32: Precision.Algorithm
    DOT_TF32_TF32_F32_X3: Precision.Algorithm
    DOT_F32_F32_F32: Precision.Algorithm
    DOT_F64_F64_F64: Precision.Algorithm
    DOT_BF16_BF16_F32_X9: Precision.Algorithm
    DOT_BF16_BF16_FP8X3: Precision.Algorithm
    DOT_BF16_BF16_FP8X4: Precision.Algorithm
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    operands: _containers.RepeatedScalarFieldContainer[Precision.Level]
    algorithm: Precision.Algorithm
    def __init__(self, operands: _Optional[_Iterable[_Union[Precision.Level, str]]] = ..., algorithm: _Optional[_Union[Precision.Algorithm, str]] = ...) -> None: ...

class ResultAccuracy(_message.Message):
    __slots__ = ("mode", "tolerance")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DEFAULT: _ClassVar[ResultAccuracy.Mode]
        HIGHEST: _ClassVar[ResultAccuracy.Mode]
    DEFAULT: ResultAccuracy.Mode
    HIGHEST: ResultAccuracy.Mode
    class Tolerance(_message.Message):
        __slots__ = ("atol", "rtol", "ulps")
        ATOL_FIELD_NUMBER: _ClassVar[int]
        RTOL_FIELD_NUMBER: _ClassVar[int]
        ULPS_FIELD_NUMBER: _ClassVar[int]
        atol: float
        rtol: float
        ulps: int
        def __init__(self, atol: _Optional[float] = ..., rtol: _Optional[float] = ..., ulps: _Optional[int] = ...) -> None: ...
    MODE_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    mode: ResultAccuracy.Mode
    tolerance: ResultAccuracy.Tolerance
    def __init__(self, mode: _Optional[_Union[ResultAccuracy.Mode, str]] = ..., tolerance: _Optional[_Union[ResultAccuracy.Tolerance, _Mapping]] = ...) -> None: ...

class TriangularSolve(_message.Message):
    __slots__ = ("left_side", "lower", "unit_diagonal", "transpose_a")
    class Transpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TRANSPOSE_INVALID: _ClassVar[TriangularSolve.Transpose]
        NO_TRANSPOSE: _ClassVar[TriangularSolve.Transpose]
        TRANSPOSE: _ClassVar[TriangularSolve.Transpose]
        ADJOINT: _ClassVar[TriangularSolve.Transpose]
    TRANSPOSE_INVALID: TriangularSolve.Transpose
    NO_TRANSPOSE: TriangularSolve.Transpose
    TRANSPOSE: TriangularSolve.Transpose
    ADJOINT: TriangularSolve.Transpose
    LEFT_SIDE_FIELD_NUMBER: _ClassVar[int]
    LOWER_FIELD_NUMBER: _ClassVar[int]
    UNIT_DIAGONAL_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_A_FIELD_NUMBER: _ClassVar[int]
    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose_a: TriangularSolve.Transpose
    def __init__(self, left_side: bool = ..., lower: bool = ..., unit_diagonal: bool = ..., transpose_a: _Optional[_Union[TriangularSolve.Transpose, str]] = ...) -> None: ...

class Cholesky(_message.Message):
    __slots__ = ("lower",)
    LOWER_FIELD_NUMBER: _ClassVar[int]
    lower: bool
    def __init__(self, lower: bool = ...) -> None: ...

class Sharding(_message.Message):
    __slots__ = ("kind", "tiles", "devices", "elements", "replicate_on_last_tile_dim", "subgroups", "iota_dims", "iota_permutation", "named_sharding")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REPLICATED: _ClassVar[Sharding.Kind]
        MAXIMAL: _ClassVar[Sharding.Kind]
        TUPLE: _ClassVar[Sharding.Kind]
        TILED: _ClassVar[Sharding.Kind]
        MANUAL: _ClassVar[Sharding.Kind]
        UNKNOWN: _ClassVar[Sharding.Kind]
        UNREDUCED: _ClassVar[Sharding.Kind]
    REPLICATED: Sharding.Kind
    MAXIMAL: Sharding.Kind
    TUPLE: Sharding.Kind
    TILED: Sharding.Kind
    MANUAL: Sharding.Kind
    UNKNOWN: Sharding.Kind
    UNREDUCED: Sharding.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    REPLICATE_ON_LAST_TILE_DIM_FIELD_NUMBER: _ClassVar[int]
    SUBGROUPS_FIELD_NUMBER: _ClassVar[int]
    IOTA_DIMS_FIELD_NUMBER: _ClassVar[int]
    IOTA_PERMUTATION_FIELD_NUMBER: _ClassVar[int]
    NAMED_SHARDING_FIELD_NUMBER: _ClassVar[int]
    kind: Sharding.Kind
    tiles: _containers.RepeatedScalarFieldContainer[int]
    devices: _containers.RepeatedScalarFieldContainer[int]
    elements: _containers.RepeatedCompositeFieldContainer[Sharding]
    replicate_on_last_tile_dim: bool
    subgroups: _containers.RepeatedScalarFieldContainer[Sharding.Kind]
    iota_dims: _containers.RepeatedScalarFieldContainer[int]
    iota_permutation: _containers.RepeatedScalarFieldContainer[int]
    named_sharding: bytes
    def __init__(self, kind: _Optional[_Union[Sharding.Kind, str]] = ..., tiles: _Optional[_Iterable[int]] = ..., devices: _Optional[_Iterable[int]] = ..., elements: _Optional[_Iterable[_Union[Sharding, _Mapping]]] = ..., replicate_on_last_tile_dim: bool = ..., subgroups: _Optional[_Iterable[_Union[Sharding.Kind, str]]] = ..., iota_dims: _Optional[_Iterable[int]] = ..., iota_permutation: _Optional[_Iterable[int]] = ..., named_sharding: _Optional[bytes] = ...) -> None: ...

class ReplicaGroup(_message.Message):
    __slots__ = ("replica_ids",)
    REPLICA_IDS_FIELD_NUMBER: _ClassVar[int]
    replica_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, replica_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DeviceList(_message.Message):
    __slots__ = ("replica_groups", "iota_groups")
    REPLICA_GROUPS_FIELD_NUMBER: _ClassVar[int]
    IOTA_GROUPS_FIELD_NUMBER: _ClassVar[int]
    replica_groups: _containers.RepeatedCompositeFieldContainer[ReplicaGroup]
    iota_groups: IotaGroups
    def __init__(self, replica_groups: _Optional[_Iterable[_Union[ReplicaGroup, _Mapping]]] = ..., iota_groups: _Optional[_Union[IotaGroups, _Mapping]] = ...) -> None: ...

class IotaGroups(_message.Message):
    __slots__ = ("group_count", "group_size", "iota_dims", "iota_permutation")
    GROUP_COUNT_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    IOTA_DIMS_FIELD_NUMBER: _ClassVar[int]
    IOTA_PERMUTATION_FIELD_NUMBER: _ClassVar[int]
    group_count: int
    group_size: int
    iota_dims: _containers.RepeatedScalarFieldContainer[int]
    iota_permutation: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group_count: _Optional[int] = ..., group_size: _Optional[int] = ..., iota_dims: _Optional[_Iterable[int]] = ..., iota_permutation: _Optional[_Iterable[int]] = ...) -> None: ...

class MeshGroups(_message.Message):
    __slots__ = ("mesh", "axes")
    class Mesh(_message.Message):
        __slots__ = ("axes", "devices", "iota")
        class Axis(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        class Iota(_message.Message):
            __slots__ = ("dims", "permutation")
            DIMS_FIELD_NUMBER: _ClassVar[int]
            PERMUTATION_FIELD_NUMBER: _ClassVar[int]
            dims: _containers.RepeatedScalarFieldContainer[int]
            permutation: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, dims: _Optional[_Iterable[int]] = ..., permutation: _Optional[_Iterable[int]] = ...) -> None: ...
        AXES_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        IOTA_FIELD_NUMBER: _ClassVar[int]
        axes: _containers.RepeatedCompositeFieldContainer[MeshGroups.Mesh.Axis]
        devices: _containers.RepeatedScalarFieldContainer[int]
        iota: MeshGroups.Mesh.Iota
        def __init__(self, axes: _Optional[_Iterable[_Union[MeshGroups.Mesh.Axis, _Mapping]]] = ..., devices: _Optional[_Iterable[int]] = ..., iota: _Optional[_Union[MeshGroups.Mesh.Iota, _Mapping]] = ...) -> None: ...
    class AxisPart(_message.Message):
        __slots__ = ("axis", "part")
        class Part(_message.Message):
            __slots__ = ("pre_size", "size")
            PRE_SIZE_FIELD_NUMBER: _ClassVar[int]
            SIZE_FIELD_NUMBER: _ClassVar[int]
            pre_size: int
            size: int
            def __init__(self, pre_size: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
        AXIS_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        axis: int
        part: MeshGroups.AxisPart.Part
        def __init__(self, axis: _Optional[int] = ..., part: _Optional[_Union[MeshGroups.AxisPart.Part, _Mapping]] = ...) -> None: ...
    MESH_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    mesh: MeshGroups.Mesh
    axes: _containers.RepeatedCompositeFieldContainer[MeshGroups.AxisPart]
    def __init__(self, mesh: _Optional[_Union[MeshGroups.Mesh, _Mapping]] = ..., axes: _Optional[_Iterable[_Union[MeshGroups.AxisPart, _Mapping]]] = ...) -> None: ...
