"""cuBLASLt: cublasLtMatmul with its descriptors and heuristic."""

import copy
import ctypes
import functools
from enum import IntEnum

import ml_dtypes
import numpy as np

from tests.sim import errors
from tests.sim.driver.api import require_context
from tests.sim.driver.calls import DeviceArray, poison_memory, submit_library_call
from tests.sim.driver.queues import forbid_during_capture
from tests.sim.errors import Fault, Result
from tests.sim.library import Library, intern_c_string, write_value
from tests.sim.memory import view_host_bytes
from tests.sim.ptx.rounding import round_to_tf32
from tests.sim.simulator import simulator


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15


library = Library(
    "libcublasLt.so.13",
    Status.INTERNAL_ERROR,
    translate=lambda code: code if isinstance(code, Status) else Status.EXECUTION_FAILED,
)
require = functools.partial(errors.require, code=Status.INVALID_VALUE)
require_supported = functools.partial(errors.require, code=Status.NOT_SUPPORTED)

F32, F64, F16, I8, C64, C128, I32, BF16 = 0, 1, 2, 3, 4, 5, 10, 14
_DTYPES = {F32: "f4", F64: "f8", F16: "f2", I8: "i1", C64: "c8", C128: "c16", I32: "i4", BF16: ml_dtypes.bfloat16}
E4M3, E5M2 = 28, 29
_DTYPES |= {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
_DTYPES = {code: np.dtype(dtype) for code, dtype in _DTYPES.items()}
_TF32 = 77
_FLOAT_TYPES = {(F32, F16, F16), (F32, F16, F32), (F32, BF16, BF16), (F32, BF16, F32), (F32, I8, F32)}
_FLOAT_TYPES |= {(F32, operand, result) for operand in (E4M3, E5M2) for result in (F16, BF16, F32)}
_SINGLE_TYPES = {(F32, F32, F32), (C64, C64, C64)}
# For each compute type: the scale type, that of A and B, and that of C and D.
_TYPE_COMBINATIONS = {
    **dict.fromkeys((64, 65), frozenset({(F16, F16, F16)})),
    **dict.fromkeys((68, 69), _FLOAT_TYPES | _SINGLE_TYPES),
    **dict.fromkeys((70, 71), frozenset({(F64, F64, F64), (C128, C128, C128)})),
    **dict.fromkeys((72, 73), frozenset({(I32, I8, I32)})),
    _TF32: _SINGLE_TYPES,
}
_DEFAULT_EPILOGUE, _RELU, _BIAS, _GELU = 1, 2, 4, 32
_EPILOGUES = (_DEFAULT_EPILOGUE, _RELU, _BIAS, _RELU | _BIAS, _GELU, _GELU | _BIAS)
_COLUMN_MAJOR, _ROW_MAJOR = 0, 1
_ROUNDS_PARTIAL_SUMS = 1 | 4  # The reduction schemes INPLACE and OUTPUT_TYPE.
_MIN_SPLIT_K = 256
_MAX_ALIGNMENT_BYTES = 16
_USED_WORKSPACE_BYTES = 4096
_ALGORITHM_MAGIC = 0x51A1
_ALGORITHM_DTYPE = np.dtype(
    [("mark", "u8"), ("alignments", "u8", 4), ("workspace", "u8"), ("splits", "u8"), ("rank", "u8")]
)
_ALGORITHM_COUNT = 8
_HEURISTIC_DTYPE = np.dtype(
    [("algorithm", _ALGORITHM_DTYPE), ("workspace", "u8"), ("state", "i4"), ("waves", "f4"), ("_", "i4", 4)]
)


class Descriptor:
    ATTRIBUTES: dict  # Maps an attribute id to its name, type and default.

    def __init__(self, **values):
        vars(self).update({name: default for name, _, default in self.ATTRIBUTES.values()}, **values)


class Handle:
    pass


class MatmulDescriptor(Descriptor):
    ATTRIBUTES = {  # noqa: RUF012
        0: ("compute", "i4", None),
        1: ("scale", "i4", None),
        2: ("scalars_on_device", "i4", 0),
        3: ("transpose_a", "i4", 0),
        4: ("transpose_b", "i4", 0),
        7: ("epilogue", "u4", _DEFAULT_EPILOGUE),
        8: ("bias", "u8", 0),
        10: ("bias_stride", "i8", 0),
        15: ("sm_count", "i4", 0),
        17: ("a_scale", "u8", 0),
        18: ("b_scale", "u8", 0),
        26: ("bias_type", "i4", -1),
    }


class MatrixLayout(Descriptor):
    ATTRIBUTES = {  # noqa: RUF012
        0: ("type", "u4", None),
        1: ("order", "i4", _COLUMN_MAJOR),
        2: ("rows", "u8", None),
        3: ("columns", "u8", None),
        4: ("leading", "i8", None),
        5: ("batch", "i4", 1),
        6: ("batch_stride", "i8", 0),
        8: ("is_pointer_array", "i4", 0),
    }

    def arrays(self, label, address, alignment):
        """One array of [batch, row, column], or one for each pointer."""
        dtype, shape = _DTYPES[self.type], (self.rows, self.columns)
        strides = (1, self.leading) if self.order == _COLUMN_MAJOR else (self.leading, 1)
        if not self.is_pointer_array:
            return [DeviceArray(label, address, dtype, (self.batch, *shape), (self.batch_stride, *strides), alignment)]
        pointers = DeviceArray(f"the pointers to {label}", address, "u8", (self.batch,)).read().tolist()
        return [DeviceArray(label, pointer, dtype, (1, *shape), (0, *strides), alignment) for pointer in pointers]


class Preference(Descriptor):
    ATTRIBUTES = {  # noqa: RUF012
        0: ("search_mode", "u4", 0),
        1: ("workspace", "u8", 0),
        3: ("reduction_schemes", "u4", 7),
        **{5 + position: (f"alignment_{name}", "u4", 256) for position, name in enumerate("abcd")},
        9: ("max_waves", "f4", 0.0),
    }


def _lookup_object(handle, kind):
    return simulator.lookup(handle, kind, Status.NOT_INITIALIZED if kind is Handle else Status.INVALID_VALUE)


def _export_descriptor(prefix, kind):
    def lookup_attribute(attribute_id, size):
        require_supported(attribute_id in kind.ATTRIBUTES, f"the simulator has no attribute {attribute_id} of {prefix}")
        name, dtype, _ = kind.ATTRIBUTES[attribute_id]
        require(size == np.dtype(dtype).itemsize, f"attribute {name} has {np.dtype(dtype).itemsize} bytes, not {size}")
        return name, dtype

    @library.entry(f"{prefix}SetAttribute", "pipp")
    def set_attribute(handle, attribute_id, address, size):
        name, dtype = lookup_attribute(attribute_id, size)
        require(name != "is_pointer_array" or simulator.settings.driver_version >= 12090, "batch modes need CUDA 12.9")
        setattr(_lookup_object(handle, kind), name, view_host_bytes(address, size).view(dtype).item())

    @library.entry(f"{prefix}GetAttribute", "pippP")
    def get_attribute(handle, attribute_id, address, size):
        name, dtype = lookup_attribute(attribute_id, size)
        view_host_bytes(address, size).view(dtype)[0] = getattr(_lookup_object(handle, kind), name)
        return size

    library.entry(f"{prefix}Destroy", "p")(lambda handle: simulator.release(_lookup_object(handle, kind)))


_export_descriptor("cublasLtMatmulDesc", MatmulDescriptor)
_export_descriptor("cublasLtMatrixLayout", MatrixLayout)
_export_descriptor("cublasLtMatmulPreference", Preference)
library.entry("cublasLtDestroy", "p")(lambda handle: simulator.release(_lookup_object(handle, Handle)))
library.entry("cublasLtMatmulPreferenceCreate", "P")(lambda: simulator.handle(Preference()))
library.entry("cublasLtGetVersion", "", returns=ctypes.c_size_t)(lambda: 130000)


@library.entry("cublasLtGetStatusName", "i", returns=ctypes.c_size_t)
def _get_status_name(status):
    return intern_c_string(f"CUBLAS_STATUS_{Status(status).name}")


@library.entry("cublasLtGetStatusString", "i", returns=ctypes.c_size_t)
def _get_status_string(status):
    return intern_c_string(simulator.reasons.get(status, Status(status).name))


@library.entry("cublasLtCreate", "P", check=require_context)
def _create_handle():
    forbid_during_capture("making a cuBLASLt handle")
    return simulator.handle(Handle())


@library.entry("cublasLtMatmulDescCreate", "Pii")
def _create_matmul_descriptor(compute, scale):
    require_supported(
        compute in _TYPE_COMBINATIONS and scale in _DTYPES, f"compute type {compute} with scale type {scale}"
    )
    return simulator.handle(MatmulDescriptor(compute=compute, scale=scale))


@library.entry("cublasLtMatrixLayoutCreate", "Pippl")
def _create_layout(type_code, rows, columns, leading):
    require_supported(type_code in _DTYPES, f"the simulator has no data type {type_code}")
    return simulator.handle(MatrixLayout(type=type_code, rows=rows, columns=columns, leading=leading))


def _get_dimensions(layout, transposes):
    return (layout.columns, layout.rows) if transposes else (layout.rows, layout.columns)


def _check_problem(operation, layouts):
    a, b, c, d = layouts
    for name, layout in zip("ABCD", layouts, strict=True):
        require_supported(layout.order in (_COLUMN_MAJOR, _ROW_MAJOR), f"the order of {name}")
        require(layout.rows and layout.columns and layout.batch > 0, f"{name} is empty")
        min_leading = layout.rows if layout.order == _COLUMN_MAJOR else layout.columns
        require(
            layout.leading >= min_leading, f"the leading dimension of {name} is {layout.leading}, below {min_leading}"
        )
        require_supported(max(layout.rows, layout.columns, layout.leading) < 2**31, f"{name} is too large")
        require(layout.batch == d.batch, f"{name} and D differ in batch count")
        require_supported(
            layout.is_pointer_array == d.is_pointer_array, "pointer arrays must be on all four matrices or none"
        )
    require({operation.transpose_a, operation.transpose_b} <= {0, 1, 2}, "unknown transposition")
    (m, k), (b_k, n) = _get_dimensions(a, operation.transpose_a), _get_dimensions(b, operation.transpose_b)
    require(k == b_k and (c.rows, c.columns) == (d.rows, d.columns) == (m, n), "the dimensions do not match")
    has_valid_types = (operation.scale, a.type, d.type) in _TYPE_COMBINATIONS.get(operation.compute, ())
    is_f8 = {a.type, b.type} in ({E4M3}, {E4M3, E5M2})
    require_supported(
        has_valid_types and (is_f8 or a.type == b.type != E5M2) and c.type == d.type, "this combination of types"
    )
    require(is_f8 or not (operation.a_scale or operation.b_scale), "only f8 operands take scales")
    if is_f8:
        require_supported(simulator.settings.compute_capability >= 89, "f8 needs sm_89")
        require_supported(operation.transpose_a and not operation.transpose_b, "f8 needs A transposed, and B not")
        sizes = (
            extent * _DTYPES[layout.type].itemsize for layout in layouts for extent in (layout.rows, layout.leading)
        )
        require_supported(all(size % 16 == 0 for size in sizes), "f8 needs columns that are multiples of 16 bytes")
    require_supported(c.order == d.order, "C and D differ in order")
    require_supported(operation.scalars_on_device in (0, 1), "the simulator has no vector alpha")
    require_supported(operation.epilogue in _EPILOGUES, f"the simulator has no epilogue {operation.epilogue}")
    if operation.epilogue != _DEFAULT_EPILOGUE:
        require_supported(d.order == _COLUMN_MAJOR, "an epilogue with a row-major D")
        require_supported(
            d.type not in (I32, C64, C128) and a.type != I8, "an epilogue with integers or complex numbers"
        )
        require_supported(not d.is_pointer_array, "an epilogue with pointer arrays")
        require_supported(operation.bias_type in (-1, d.type), "the bias must have the type of D")
    if a.type == I8:
        require_supported(
            operation.transpose_a and not operation.transpose_b, "8-bit integers need A transposed, and B not"
        )
        require_supported(a.leading % 4 == b.leading % 4 == 0, "8-bit integers need leading dimensions divisible by 4")
    require_supported(not d.is_pointer_array or simulator.settings.pointer_arrays, "no algorithm takes pointer arrays")


def _snapshot_problem(handle, operation_handle, layout_handles):
    """Returns validated copies of the descriptors, which may be changed or destroyed before the work runs."""
    _lookup_object(handle, Handle)
    operation = copy.copy(_lookup_object(operation_handle, MatmulDescriptor))
    layouts = [copy.copy(_lookup_object(layout, MatrixLayout)) for layout in layout_handles]
    _check_problem(operation, layouts)
    return operation, layouts


def _get_assumed_alignment(layout, min_alignment):
    """Returns the alignment that an algorithm assumes: the largest that `min_alignment` and `layout` allow."""
    size = _DTYPES[layout.type].itemsize
    require_supported(min_alignment >= (4 if layout.type == I8 else size), "the promised alignment is too small")
    bits = _MAX_ALIGNMENT_BYTES | min_alignment | layout.leading * size | layout.batch_stride * size
    return bits & -bits


@library.entry("cublasLtMatmulAlgoGetHeuristic", "pppppppipI", check=require_context)
def _get_heuristic(handle, operation_handle, *rest):
    *layout_handles, preference_handle, requested_count, address = rest
    require(requested_count > 0 and address, "requested count is not positive, or the result array is null")
    operation, layouts = _snapshot_problem(handle, operation_handle, layout_handles)
    preference = _lookup_object(preference_handle, Preference)
    min_alignments = [getattr(preference, f"alignment_{name}") for name in "abcd"]
    workspace = min(preference.workspace, _USED_WORKSPACE_BYTES)
    k = _get_dimensions(layouts[0], operation.transpose_a)[1]
    is_split_k = preference.reduction_schemes & _ROUNDS_PARTIAL_SUMS and k >= _MIN_SPLIT_K
    alignments, count = (
        list(map(_get_assumed_alignment, layouts, min_alignments)),
        min(requested_count, _ALGORITHM_COUNT),
    )
    results = view_host_bytes(address, count * _HEURISTIC_DTYPE.itemsize).view(_HEURISTIC_DTYPE)
    for rank in range(count):
        results[rank] = (
            (_ALGORITHM_MAGIC, alignments, workspace, bool(is_split_k), rank),
            workspace,
            Status.SUCCESS,
            1.0,
            0,
        )
    return count


def _read_algorithm(address):
    algorithm = view_host_bytes(address, _ALGORITHM_DTYPE.itemsize).view(_ALGORITHM_DTYPE).copy()[0]
    require(algorithm["mark"] == _ALGORITHM_MAGIC, "the algorithm did not come from the heuristic")
    return algorithm


@library.entry("cublasLtMatmulAlgoCapGetAttribute", "pippP")
def _get_capability(address, attribute, buffer, size):
    out_of_place_result_support = 4
    _read_algorithm(address)
    require_supported(attribute == out_of_place_result_support, f"the simulator has no capability {attribute}")
    require(size == 4, "the capability has 4 bytes")
    write_value(buffer, 1, ctypes.c_int)
    return size


def _read_operand(arrays, transposition, operation, compute_dtype):
    values = np.concatenate([array.read() for array in arrays]).astype(compute_dtype)
    if operation.compute == _TF32:
        values = round_to_tf32(np.ascontiguousarray(values).view(np.float32), "rna").view(compute_dtype)
    if transposition:
        values = values.swapaxes(1, 2)
    return values.conj() if transposition == 2 else values


def _apply_epilogue(accumulator, operation, result):
    if operation.epilogue & _BIAS:
        shape, strides = (result.batch, result.rows, 1), (operation.bias_stride, 1, 0)
        accumulator = accumulator + DeviceArray("the bias", operation.bias, _DTYPES[result.type], shape, strides).read()
    if operation.epilogue & _RELU:
        return np.where(accumulator > 0, accumulator, 0)  # As on hardware, NaN becomes 0.
    if operation.epilogue & _GELU:
        return 0.5 * accumulator * (1 + np.tanh(np.sqrt(2 / np.pi) * (accumulator + 0.044715 * accumulator**3)))
    return accumulator


def _compute_matmul(operation, layouts, addresses, scalars, alignments, is_split_k):
    compute_dtype = np.promote_types(_DTYPES[operation.scale], "f4") if operation.scale != I32 else np.dtype("i4")
    alpha, beta = (scalar().astype(compute_dtype)[0] for scalar in scalars)

    def get_arrays(index):
        return layouts[index].arrays("ABCD"[index], addresses[index], alignments[index])

    a_arrays, b_arrays, results = get_arrays(0), get_arrays(1), get_arrays(3)
    if any(result.overlaps(operand) for result in results for operand in a_arrays + b_arrays):
        raise Fault("race: D overlaps A or B", Result.LAUNCH_FAILED)
    a, b = (
        _read_operand(a_arrays, operation.transpose_a, operation, compute_dtype),
        _read_operand(b_arrays, operation.transpose_b, operation, compute_dtype),
    )
    if is_split_k:
        half, output_dtype = a.shape[2] // 2, _DTYPES[layouts[3].type]
        accumulator = (a[..., :half] @ b[:, :half]).astype(output_dtype).astype(compute_dtype) + a[..., half:] @ b[
            :, half:
        ]
    else:
        accumulator = a @ b
    for address in filter(None, (operation.a_scale, operation.b_scale)):
        alpha *= DeviceArray("a scale", address, "f4", (1,)).read()[0]
    if alpha != 1:
        accumulator = alpha * accumulator
    if beta != 0:
        addends = get_arrays(2)
        for addend, result in zip(addends, results, strict=True):
            if addend.overlaps(result) and (addend.start, addend.end) != (result.start, result.end):
                raise Fault("race: C and D overlap, and are not the same matrix")
        addend = np.concatenate([array.read() for array in addends]).astype(compute_dtype)
        accumulator = accumulator + (addend if beta == 1 else beta * addend)
    for result, values in zip(
        results, np.split(_apply_epilogue(accumulator, operation, layouts[3]), len(results)), strict=True
    ):
        result.write(values)


def _make_scalar_getter(operation, address):
    """Returns a getter for alpha or beta. A host scalar is read immediately, so a capture records its value."""
    require(address, "alpha or beta is null")
    dtype = _DTYPES[operation.scale]
    if operation.scalars_on_device:
        return lambda: DeviceArray("alpha or beta", address, dtype, (1,)).read()
    value = view_host_bytes(address, dtype.itemsize).view(dtype).copy()
    return lambda: value


@library.entry("cublasLtMatmul", "p" * 16, check=require_context)
def _matmul(handle, operation_handle, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
    algorithm_address, workspace, workspace_bytes, stream = rest
    operation, layouts = _snapshot_problem(handle, operation_handle, (a_layout, b_layout, c_layout, d_layout))
    scalars = _make_scalar_getter(operation, alpha), _make_scalar_getter(operation, beta)
    require(a and b and d, "a matrix is null")
    require(operation.bias or not operation.epilogue & _BIAS, "the bias is null")
    require(workspace % 256 == 0 and (workspace or not workspace_bytes), "the workspace must be aligned to 256 bytes")
    alignments, used_bytes, is_split_k = [None] * 4, min(workspace_bytes, _USED_WORKSPACE_BYTES), False
    name = "cublasLtMatmul"
    if algorithm_address:
        algorithm = _read_algorithm(algorithm_address)
        alignments, used_bytes, is_split_k = (
            algorithm["alignments"].tolist(),
            int(algorithm["workspace"]),
            algorithm["splits"],
        )
        name += f"/{algorithm['rank']}" if algorithm["rank"] else ""
        require(workspace_bytes >= used_bytes, f"the algorithm needs {used_bytes} bytes of workspace")
        if not layouts[3].is_pointer_array:
            for letter, address, alignment in zip("ABCD", (a, b, c, d), alignments, strict=True):
                require_supported(
                    address % alignment == 0, f"the algorithm needs {letter} aligned to {alignment} bytes"
                )

    def compute():
        if workspace_bytes:
            simulator.memory.holding(workspace, workspace_bytes, "the workspace")
        # Poisoned before and after, to corrupt any operand or result that aliases the workspace.
        poison_memory("the workspace", workspace, used_bytes)
        _compute_matmul(operation, layouts, (a, b, c, d), scalars, alignments, is_split_k)
        poison_memory("the workspace", workspace, used_bytes)

    submit_library_call(name, stream, compute, d)
