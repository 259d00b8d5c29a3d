"""cuDNN's backend API: one convolution operation in a graph, on tensors whose channels are last."""

import ctypes
import functools
import itertools
import math
from dataclasses import dataclass
from enum import IntEnum

import ml_dtypes
import numpy as np

from tests.sim import errors
from tests.sim.driver.api import require_context
from tests.sim.driver.calls import DeviceArray, poison_memory, submit_library_call
from tests.sim.driver.queues import forbid_during_capture
from tests.sim.errors import Fault
from tests.sim.library import Library, intern_c_string, read_array, write_value
from tests.sim.ptx.rounding import round_to_tf32
from tests.sim.simulator import simulator


class Status(IntEnum):
    SUCCESS = 0
    BAD_PARAM = 2000
    BAD_PARAM_MISALIGNED_POINTER = 2003
    BAD_PARAM_NOT_FINALIZED = 2004
    BAD_PARAM_ATTRIBUTE_TYPE = 2010
    NOT_SUPPORTED = 3000
    INTERNAL_ERROR = 4000
    EXECUTION_FAILED = 5000


library = Library(
    "libcudnn.so.9", Status.INTERNAL_ERROR, lambda code: code if isinstance(code, Status) else Status.EXECUTION_FAILED
)
require = functools.partial(errors.require, code=Status.BAD_PARAM)
require_supported = functools.partial(errors.require, code=Status.NOT_SUPPORTED)

_HANDLE, _DATA_TYPE, _INT64, _FLOAT, _DOUBLE, _POINTER, _MODE, _HEURISTIC_MODE = 0, 1, 3, 4, 5, 6, 7, 8
_NUMERICAL_NOTE, _DESCRIPTOR, _BEHAVIOR_NOTE = 11, 15, 19
_C_TYPES = {_INT64: ctypes.c_int64, _FLOAT: ctypes.c_float, _DOUBLE: ctypes.c_double}
_C_TYPES |= dict.fromkeys((_HANDLE, _POINTER, _DESCRIPTOR), ctypes.c_size_t)
_DTYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 2: np.dtype("f2"), 9: np.dtype(ml_dtypes.bfloat16)}
_CONVOLUTION, _ENGINE, _CONFIG, _HEURISTIC, _PLAN, _GRAPH, _VARIANT_PACK, _TENSOR = 1, 2, 3, 4, 5, 15, 16, 17
_FORWARD, _BACKWARD_FILTER, _BACKWARD_DATA = 10, 11, 12
_FALLBACK_MODE = 2


def _list_operation_attributes(first_id, tensor_names):
    names = [("alpha", None), ("beta", None), *((name, _DESCRIPTOR) for name in ("convolution", *tensor_names))]
    return dict(enumerate(names, first_id))


# For each descriptor type, by attribute id: the name and the value type of each attribute. All are required.
_ATTRIBUTES = {
    _CONVOLUTION: {
        100: ("compute_type", _DATA_TYPE),
        101: ("mode", _MODE),
        **{102 + index: (name, _INT64) for index, name in enumerate(["dilations", "strides", "high", "low", "rank"])},
    },
    _HEURISTIC: {200: ("mode", _HEURISTIC_MODE), 201: ("graph", _DESCRIPTOR)},
    _PLAN: {400: ("cudnn", _HANDLE), 401: ("config", _DESCRIPTOR)},
    _FORWARD: _list_operation_attributes(700, "wxy"),
    _BACKWARD_DATA: _list_operation_attributes(706, "wxy"),
    _BACKWARD_FILTER: _list_operation_attributes(712, "wxy"),
    _GRAPH: {800: ("cudnn", _HANDLE), 801: ("operations", _DESCRIPTOR)},
    _TENSOR: {
        900: ("alignment", _INT64),
        901: ("data_type", _DATA_TYPE),
        902: ("dims", _INT64),
        903: ("strides", _INT64),
        906: ("id", _INT64),
    },
    _VARIANT_PACK: {1000: ("ids", _INT64), 1001: ("pointers", _POINTER), 1003: ("workspace", _POINTER)},
    _ENGINE: {},
    _CONFIG: {},
}
_ARRAY_ATTRIBUTES = ("dilations", "strides", "high", "low", "operations", "dims", "ids", "pointers")


@dataclass(frozen=True)
class Engine:
    name: str
    numerical_notes: tuple = ()
    behavior_notes: tuple = ()
    workspace_bytes: int = 4096
    builds_plan: bool = True

    @property
    def is_inexact(self):
        return bool(set(self.numerical_notes) - {0})


# The heuristic lists first the engines that a correct caller must skip.
_ENGINES = [
    Engine("down-converting", (0, 1)),
    Engine("nondeterministic", (4,)),
    Engine("winograd", (5, 6)),
    Engine("runtime-compiled", (), (0,)),
    Engine("unbuildable", builds_plan=False),
    Engine("large-workspace", workspace_bytes=1 << 27),
    Engine("tensor-core", (0,)),
    Engine("second-tensor-core", (0,)),
    Engine("plain"),
]
_FALLBACK_ENGINES = [Engine("fallback", workspace_bytes=0)]


class CudnnHandle:
    stream = 0


class CudnnDescriptor:
    def __init__(self, descriptor_type):
        self.type, self.is_finalized = descriptor_type, False


def _lookup_descriptor(handle, *descriptor_types, is_finalized=True):
    descriptor = simulator.lookup(handle, CudnnDescriptor, Status.BAD_PARAM)
    require(not descriptor_types or descriptor.type in descriptor_types, "the descriptor has another type")
    message = f"the descriptor must {'' if is_finalized else 'not '}be finalized"
    require(descriptor.is_finalized == is_finalized, message, code=Status.BAD_PARAM_NOT_FINALIZED)
    return descriptor


def _lookup_handle(handle):
    return simulator.lookup(handle, CudnnHandle, Status.BAD_PARAM)


library.entry("cudnnGetVersion", "", returns=ctypes.c_size_t)(lambda: 91900)
library.entry("cudnnDestroy", "p")(lambda handle: simulator.release(_lookup_handle(handle)))
library.entry("cudnnSetStream", "pp")(lambda handle, stream: setattr(_lookup_handle(handle), "stream", stream))


@library.entry("cudnnGetErrorString", "i", returns=ctypes.c_size_t)
def _get_error_string(status):
    return intern_c_string(f"CUDNN_STATUS_{Status(status).name} ({simulator.reasons.get(status, '')})")


@library.entry("cudnnCreate", "P", check=require_context)
def _create_handle():
    forbid_during_capture("making a cuDNN handle")
    return simulator.handle(CudnnHandle())


@library.entry("cudnnBackendCreateDescriptor", "iP")
def _create_descriptor(descriptor_type):
    require_supported(descriptor_type in _ATTRIBUTES, f"the simulator has no descriptor type {descriptor_type}")
    return simulator.handle(CudnnDescriptor(descriptor_type))


@library.entry("cudnnBackendDestroyDescriptor", "p")
def _destroy_descriptor(handle):
    simulator.release(simulator.lookup(handle, CudnnDescriptor, Status.BAD_PARAM))


@library.entry("cudnnBackendSetAttribute", "piilp")
def _set_attribute(handle, attribute_id, value_type, count, address):
    descriptor = _lookup_descriptor(handle, is_finalized=False)
    require(
        attribute_id in _ATTRIBUTES[descriptor.type],
        f"descriptor type {descriptor.type} has no attribute {attribute_id}",
    )
    name, expected_type = _ATTRIBUTES[descriptor.type][attribute_id]
    allowed_types = (_FLOAT, _DOUBLE) if expected_type is None else (expected_type,)
    require(value_type in allowed_types, f"{name} has another type", code=Status.BAD_PARAM_ATTRIBUTE_TYPE)
    require(count == 1 or (count > 1 and name in _ARRAY_ATTRIBUTES), f"{name} cannot have {count} values")
    values = read_array(address, count, _C_TYPES.get(value_type, ctypes.c_int))
    values = list(map(_lookup_descriptor, values)) if value_type == _DESCRIPTOR else values
    setattr(descriptor, name, values if name in _ARRAY_ATTRIBUTES else values[0])
    if name == "alpha":
        descriptor.scalar_type = value_type


def _check_tensor(tensor):
    require_supported(tensor.data_type in _DTYPES and len(tensor.dims) in (4, 5), "the tensor's type or rank")
    first, channels, *spatial = tensor.dims
    require(min(tensor.dims) > 0, "a dimension is not positive")
    require_supported(math.prod(tensor.dims) < 2**31, "the tensor is too large")
    tensor.shape = (first, *spatial, channels)
    dense_strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
    require_supported(
        tensor.strides == [dense_strides[0], 1, *dense_strides[1:-1]],
        "the simulator has only dense tensors with channels last",
    )


def _check_convolution(convolution):
    lists = convolution.dilations, convolution.strides, convolution.low, convolution.high
    require(
        {len(values) for values in lists} == {convolution.rank}, "a list does not have one value for each dimension"
    )
    require(min(convolution.low + convolution.high) >= 0, "a padding is negative")
    require(min(convolution.dilations + convolution.strides) > 0, "a stride or a dilation is not positive")
    require_supported(convolution.mode == 1, "the simulator has only cross-correlation")


def _check_operation(operation):
    x, w, y, convolution = operation.x, operation.w, operation.y, operation.convolution
    is_double = x.data_type == 1
    require_supported(
        x.data_type == w.data_type == y.data_type and convolution.compute_type == is_double, "these types"
    )
    require(operation.scalar_type == (_DOUBLE if is_double else _FLOAT), "alpha does not have the compute type")
    require_supported((operation.alpha, operation.beta) == (1, 0), "the simulator has no scaling")
    require(len({x.id, w.id, y.id}) == 3, "two tensors have one id")
    require(len(x.dims) == len(w.dims) == len(y.dims) == convolution.rank + 2, "the ranks differ")
    operation.group_count = x.dims[1] // w.dims[1]
    require(x.dims[1] % w.dims[1] == 0 == w.dims[0] % operation.group_count, "the channels do not form groups")
    sizes = zip(x.dims[2:], w.dims[2:], convolution.low, convolution.high, strict=True)
    expected = [
        (size + low + high - (taps - 1) * dilation - 1) // stride + 1
        for (size, taps, low, high), dilation, stride in zip(
            sizes, convolution.dilations, convolution.strides, strict=True
        )
    ]
    require(y.dims == [x.dims[0], w.dims[0], *expected], f"y is {y.dims}, and its spatial sizes should be {expected}")


def _check_graph(graph):
    _lookup_handle(graph.cudnn)
    require_supported(len(graph.operations) == 1, "the simulator has only graphs of one operation")


def _check_plan(plan):
    forbid_during_capture("building a plan")
    _lookup_handle(plan.cudnn)
    require_supported(plan.config.engine.builds_plan, "the engine does not support this problem")


_CHECKS = {
    _TENSOR: _check_tensor,
    _CONVOLUTION: _check_convolution,
    **dict.fromkeys((_FORWARD, _BACKWARD_DATA, _BACKWARD_FILTER), _check_operation),
    _GRAPH: _check_graph,
    _PLAN: _check_plan,
    _VARIANT_PACK: lambda pack: require(
        len(pack.ids) == len(pack.pointers), "the ids and the pointers differ in count"
    ),
    _HEURISTIC: lambda heuristic: require(heuristic.graph.type == _GRAPH, "the graph has another type"),
}


@library.entry("cudnnBackendFinalize", "p")
def _finalize_descriptor(handle):
    descriptor = _lookup_descriptor(handle, *_CHECKS, is_finalized=False)
    for name, _ in _ATTRIBUTES[descriptor.type].values():
        require(hasattr(descriptor, name), f"{name} is not set")
    _CHECKS[descriptor.type](descriptor)
    descriptor.is_finalized = True


def _fill_descriptors(address, count, descriptor_type, contents):
    for handle, fields in zip(read_array(address, count), contents, strict=False):
        vars(_lookup_descriptor(handle, descriptor_type, is_finalized=False)).update(fields, is_finalized=True)
    return min(count, len(contents))


@library.entry("cudnnBackendGetAttribute", "piilLp")
def _get_attribute(handle, attribute_id, value_type, count, address):
    descriptor = _lookup_descriptor(handle)
    request = descriptor.type, attribute_id, value_type
    if request == (_HEURISTIC, 202, _DESCRIPTOR):
        engines = _FALLBACK_ENGINES if descriptor.mode == _FALLBACK_MODE else _ENGINES
        return _fill_descriptors(
            address, count, _CONFIG, [{"engine": engine, "graph": descriptor.graph} for engine in engines]
        )
    if request == (_CONFIG, 300, _DESCRIPTOR):
        return _fill_descriptors(address, count, _ENGINE, [{"engine": descriptor.engine}])
    if request == (_PLAN, 402, _INT64):
        write_value(address, descriptor.config.engine.workspace_bytes, ctypes.c_int64)
        return 1
    note_requests = (_ENGINE, 1303, _NUMERICAL_NOTE), (_ENGINE, 1305, _BEHAVIOR_NOTE)
    require_supported(
        request in note_requests,
        f"the simulator cannot give attribute {attribute_id} of descriptor type {descriptor.type}",
    )
    notes = (descriptor.engine.numerical_notes if attribute_id == 1303 else descriptor.engine.behavior_notes)[:count]
    (ctypes.c_int * len(notes)).from_address(address)[:] = notes
    return len(notes)


def _convolve(operation, arrays):
    """`arrays` holds the two operands, by the names x, w and y. Returns the third."""
    convolution, group_count = operation.convolution, operation.group_count
    x, w, y = (arrays.get(name, np.zeros(getattr(operation, name).shape)) for name in "xwy")
    x = np.pad(x, [(0, 0), *zip(convolution.low, convolution.high, strict=True), (0, 0)])
    x, y = (array.reshape(*array.shape[:-1], group_count, -1) for array in (x, y))
    w = w.reshape(group_count, -1, *w.shape[1:])
    for taps in itertools.product(*map(range, w.shape[2:-1])):
        geometry = zip(taps, convolution.dilations, convolution.strides, y.shape[1:-2], strict=True)
        window = x[:, *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, d, s, count in geometry)]
        weights = w[:, :, *taps]
        if operation.type == _FORWARD:
            y += np.einsum("...gc,gkc->...gk", window, weights, optimize=True)
        elif operation.type == _BACKWARD_DATA:
            window += np.einsum("...gk,gkc->...gc", y, weights, optimize=True)
        else:
            flat = (array.reshape(-1, *array.shape[-2:]) for array in (y, window))
            weights[...] = np.einsum("pgk,pgc->gkc", *flat, optimize=True)
    x = x[:, *(slice(low, low + size) for low, size in zip(convolution.low, operation.x.shape[1:-1], strict=True))]
    (name,) = set("xwy") - arrays.keys()
    return {"x": x, "w": w, "y": y}[name].reshape(getattr(operation, name).shape)


def _read_operand(array, engine):
    values = array.read()
    if engine.is_inexact:
        values = values.astype(ml_dtypes.float8_e5m2)
    elif engine.numerical_notes and values.dtype == np.float32:
        values = round_to_tf32(np.ascontiguousarray(values), "rna").view(np.float32)
    return values.astype(np.float64)


@library.entry("cudnnBackendExecute", "ppp", check=require_context)
def _execute_plan(handle, plan_handle, pack_handle):
    config, pack = _lookup_descriptor(plan_handle, _PLAN).config, _lookup_descriptor(pack_handle, _VARIANT_PACK)
    engine, (operation,) = config.engine, config.graph.operations
    tensors = {name: getattr(operation, name) for name in "xwy"}
    pointers = dict(zip(pack.ids, pack.pointers, strict=True))
    require(pointers.keys() == {tensor.id for tensor in tensors.values()}, "the ids are not those of the graph")
    for name, tensor in tensors.items():
        require(
            pointers[tensor.id] % tensor.alignment == 0,
            f"{name} is misaligned",
            code=Status.BAD_PARAM_MISALIGNED_POINTER,
        )
    require(pack.workspace or not engine.workspace_bytes, "the workspace is null")
    result_name = {_FORWARD: "y", _BACKWARD_DATA: "x", _BACKWARD_FILTER: "w"}[operation.type]

    def compute():
        if not simulator.is_live(plan):
            raise Fault("the plan was destroyed before its work ran")
        arrays = {name: DeviceArray(name, pointers[t.id], _DTYPES[t.data_type], t.shape) for name, t in tensors.items()}
        result = arrays.pop(result_name)
        if any(result.overlaps(operand) for operand in arrays.values()):
            raise Fault("race: the result overlaps an operand")
        poison_memory("the workspace", pack.workspace, engine.workspace_bytes)
        result.write(_convolve(operation, {name: _read_operand(array, engine) for name, array in arrays.items()}))
        poison_memory("the workspace", pack.workspace, engine.workspace_bytes)

    plan, stream = _lookup_descriptor(plan_handle), _lookup_handle(handle).stream
    submit_library_call(f"cudnnBackendExecute/{engine.name}", stream, compute, pointers[tensors[result_name].id])
