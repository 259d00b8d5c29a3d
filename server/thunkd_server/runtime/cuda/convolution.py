"""Convolutions and their gradients by cuDNN."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.convolution_call import ConvolutionCall
from thunkd_server.executable.loop_unrolling import POINTER_ALIGNMENT
from thunkd_server.executable.thunks import ArrayType, CustomCallThunk
from thunkd_server.runtime.cuda import cudnn
from thunkd_server.runtime.cuda.context import CudaContext
from thunkd_server.runtime.cuda.cudnn import CudnnError, DescriptorType, ValueType, create_descriptor, get_attribute
from thunkd_server.runtime.cuda.custom_calls import CustomCallHandler, LibraryWorkspace, convert_library_errors

_DATA_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.BF16: 9}  # cudnnDataType_t
_CROSS_CORRELATION = 1
_HEURISTIC_MODES = (3, 2)  # CUDNN_HEUR_MODE_A, then the engines that it leaves out: CUDNN_HEUR_MODE_FALLBACK
_MAX_ENGINE_CONFIGS = 48
_MAX_NOTES = 16
_TENSOR_CORE_NOTE = 0
_INEXACT_NOTES = frozenset({1, 2, 3, 4, 5})  # narrower inputs, narrower sums, FFT, nondeterministic, Winograd
_RUNTIME_COMPILATION_NOTE = 0  # such a plan takes seconds to build, at every load
_TENSOR_IDS = (1, 2, 3)  # of the two operands and the result

# For each kind: its descriptor, the attribute of its alpha (beta and the convolution follow), and those of its arrays.
_OPERATIONS = {
    "forward": (DescriptorType.CONVOLUTION_FORWARD, 700, (704, 703, 705)),
    "backward-data": (DescriptorType.CONVOLUTION_BACKWARD_DATA, 706, (711, 709, 710)),
    "backward-filter": (DescriptorType.CONVOLUTION_BACKWARD_FILTER, 712, (716, 717, 715)),
}

_CONVOLUTION_COMPUTE_TYPE = (100, ValueType.DATA_TYPE)
_CONVOLUTION_MODE = (101, ValueType.CONVOLUTION_MODE)
_CONVOLUTION_DILATIONS = (102, ValueType.INT64)
_CONVOLUTION_STRIDES = (103, ValueType.INT64)
_CONVOLUTION_POST_PADDINGS = (104, ValueType.INT64)
_CONVOLUTION_PRE_PADDINGS = (105, ValueType.INT64)
_CONVOLUTION_SPATIAL_DIMS = (106, ValueType.INT64)
_HEURISTIC_MODE = (200, ValueType.HEURISTIC_MODE)
_HEURISTIC_GRAPH = (201, ValueType.DESCRIPTOR)
_HEURISTIC_RESULTS = (202, ValueType.DESCRIPTOR)
_CONFIG_ENGINE = (300, ValueType.DESCRIPTOR)
_PLAN_HANDLE = (400, ValueType.HANDLE)
_PLAN_CONFIG = (401, ValueType.DESCRIPTOR)
_PLAN_WORKSPACE_SIZE = (402, ValueType.INT64)
_GRAPH_HANDLE = (800, ValueType.HANDLE)
_GRAPH_OPERATIONS = (801, ValueType.DESCRIPTOR)
_TENSOR_ALIGNMENT = (900, ValueType.INT64)
_TENSOR_DATA_TYPE = (901, ValueType.DATA_TYPE)
_TENSOR_DIMENSIONS = (902, ValueType.INT64)
_TENSOR_STRIDES = (903, ValueType.INT64)
_TENSOR_ID = (906, ValueType.INT64)
_PACK_IDS = (1000, ValueType.INT64)
_PACK_POINTERS = (1001, ValueType.POINTER)
_PACK_WORKSPACE = (1003, ValueType.POINTER)
_ENGINE_NUMERICAL_NOTES = (1303, ValueType.NUMERICAL_NOTE)
_ENGINE_BEHAVIOR_NOTES = (1305, ValueType.BEHAVIOR_NOTE)


def _create_shared_handle(gpu: CudaContext) -> int:
    return cudnn.create_handle(gpu.cleanup)


def _create_tensor(cleanup: ExitStack, array_type: ArrayType, tensor_id: int) -> int:
    """cuDNN lists the channels second, wherever they are in memory."""
    dims = array_type.dims
    order = (0, len(dims) - 1, *range(1, len(dims) - 1))
    attributes = {
        _TENSOR_DATA_TYPE: _DATA_TYPES[array_type.dtype],
        _TENSOR_DIMENSIONS: [dims[axis] for axis in order],
        _TENSOR_STRIDES: [math.prod(dims[axis + 1 :]) for axis in order],
        _TENSOR_ID: tensor_id,
        _TENSOR_ALIGNMENT: POINTER_ALIGNMENT,
    }
    return create_descriptor(cleanup, DescriptorType.TENSOR, attributes)


class CudnnConvolutionHandler(CustomCallHandler):
    capturable = True
    fills_results = True

    def __init__(self, gpu: CudaContext, thunk: CustomCallThunk) -> None:
        self._thunk, self._call = thunk, ConvolutionCall.from_json(thunk.settings)
        self._dtype = thunk.results[0].type.dtype
        with ExitStack() as cleanup, convert_library_errors("cuDNN", str(self), (CudnnError,)):
            self._handle = gpu.get_resource(_create_shared_handle)
            self._plan, workspace_bytes = self._select_plan(cleanup, self._create_graph(cleanup))
            self._workspace = LibraryWorkspace(thunk, workspace_bytes)
            cleanup.callback(self._workspace.close)
            self._cleanup = cleanup.pop_all()

    def __str__(self) -> str:
        first, second = (list(array.type.dims) for array in self._thunk.operands)
        return f"the {self._dtype} {self._call.kind} convolution of {first} and {second}"

    def enqueue(self, stream: int, operands: Sequence[int], results: Sequence[int], workspace: int) -> None:
        attributes = {
            _PACK_IDS: _TENSOR_IDS,
            _PACK_POINTERS: [*operands, *results],
            _PACK_WORKSPACE: self._workspace.address or workspace,
        }
        with ExitStack() as cleanup:
            variant_pack = create_descriptor(cleanup, DescriptorType.VARIANT_PACK, attributes)
            cudnn.call_cudnn("cudnnSetStream", self._handle, stream)
            cudnn.call_cudnn("cudnnBackendExecute", self._handle, self._plan, variant_pack)

    def close(self) -> None:
        self._cleanup.close()

    def _create_graph(self, cleanup: ExitStack) -> int:
        call, is_double = self._call, self._dtype is DType.F64
        geometry = {
            _CONVOLUTION_COMPUTE_TYPE: _DATA_TYPES[DType.F64 if is_double else DType.F32],
            _CONVOLUTION_MODE: _CROSS_CORRELATION,
            _CONVOLUTION_SPATIAL_DIMS: len(call.strides),
            _CONVOLUTION_PRE_PADDINGS: call.low_padding,
            _CONVOLUTION_POST_PADDINGS: call.high_padding,
            _CONVOLUTION_DILATIONS: call.dilations,
            _CONVOLUTION_STRIDES: call.strides,
        }
        descriptor_type, alpha_name, tensor_names = _OPERATIONS[call.kind]
        scalar_type = ValueType.DOUBLE if is_double else ValueType.FLOAT
        attributes = {
            (alpha_name, scalar_type): 1.0,
            (alpha_name + 1, scalar_type): 0.0,
            (alpha_name + 2, ValueType.DESCRIPTOR): create_descriptor(cleanup, DescriptorType.CONVOLUTION, geometry),
        }
        arrays = (*self._thunk.operands, *self._thunk.results)
        for name, array, tensor_id in zip(tensor_names, arrays, _TENSOR_IDS, strict=True):
            attributes[name, ValueType.DESCRIPTOR] = _create_tensor(cleanup, array.type, tensor_id)
        operation = create_descriptor(cleanup, descriptor_type, attributes)
        graph_attributes = {_GRAPH_OPERATIONS: operation, _GRAPH_HANDLE: self._handle}
        return create_descriptor(cleanup, DescriptorType.OPERATION_GRAPH, graph_attributes)

    def _select_plan(self, cleanup: ExitStack, graph: int) -> tuple[int, int]:
        """Returns the first plan from `engine_rank` on whose workspace fits, or else the one with the smallest."""
        oversized = []
        for config in self._list_engine_configs(cleanup, graph):
            try:
                attributes = {_PLAN_HANDLE: self._handle, _PLAN_CONFIG: config}
                plan = create_descriptor(cleanup, DescriptorType.EXECUTION_PLAN, attributes)
            except CudnnError as error:
                if error.is_unsupported:
                    continue
                raise
            (workspace_bytes,) = get_attribute(plan, _PLAN_WORKSPACE_SIZE, [0])
            if workspace_bytes <= self._thunk.workspace.size:
                return plan, workspace_bytes
            oversized.append((plan, workspace_bytes))
        if not oversized:
            raise UnsupportedError(f"cuDNN has no engine for {self}")
        return min(oversized, key=lambda entry: entry[1])

    def _list_engine_configs(self, cleanup: ExitStack, graph: int) -> Iterator[int]:
        """Yields the eligible engine configs, starting at `engine_rank` and wrapping around."""
        skipped: list[int] = []
        for mode in _HEURISTIC_MODES:
            attributes = {_HEURISTIC_GRAPH: graph, _HEURISTIC_MODE: mode}
            heuristic = create_descriptor(cleanup, DescriptorType.ENGINE_HEURISTIC, attributes)
            empty = [create_descriptor(cleanup, DescriptorType.ENGINE_CONFIG) for _ in range(_MAX_ENGINE_CONFIGS)]
            for config in filter(self._is_eligible, get_attribute(heuristic, _HEURISTIC_RESULTS, empty)):
                if len(skipped) < self._call.engine_rank:
                    skipped.append(config)
                else:
                    yield config
        yield from skipped

    def _is_eligible(self, config: int) -> bool:
        with ExitStack() as cleanup:
            engine = create_descriptor(cleanup, DescriptorType.ENGINE)
            get_attribute(config, _CONFIG_ENGINE, [engine])
            notes = get_attribute(engine, _ENGINE_NUMERICAL_NOTES, [0] * _MAX_NOTES)
            behavior = get_attribute(engine, _ENGINE_BEHAVIOR_NOTES, [0] * _MAX_NOTES)
        if self._dtype is DType.F32 and not self._call.allows_tf32 and _TENSOR_CORE_NOTE in notes:
            return False
        return _INEXACT_NOTES.isdisjoint(notes) and _RUNTIME_COMPILATION_NOTE not in behavior
