"""A run's arguments: read from .npy, .npz and safetensors files, or generated randomly."""

import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from thunkd.arrays import ArrayType, to_array
from thunkd.errors import InvalidArgumentError
from thunkd_proto.dtypes import BY_NAME, BY_NUMPY, DType
from thunkd_server.hlo.shape import Shape
from thunkd_server.tools.casting import WIDER_TYPES, cast_array
from thunkd_server.tools.modules import ArgumentInfo

_SAFETENSORS_TYPES = {
    **{name.upper().replace("S", "I"): dtype for name, dtype in BY_NAME.items()},
    "BOOL": DType.PRED,
    "F8_E4M3": DType.F8E4M3FN,
    "F8_E5M2": DType.F8E5M2,
}
# A .npy header cannot name these types: NumPy writes three of them as V1, and f8e5m2 as <f1, which it cannot read.
_NPY_STORAGE_TYPES = {dtype: wider for dtype, wider in WIDER_TYPES.items() if dtype.itemsize == 1}
_ONE_BYTE_TYPE_ADVICE = "save s4 as int8, u4 as uint8 and an 8-bit float as float32, or use safetensors for the floats"
_NUMPY_LOAD_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    SyntaxError,
    MemoryError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_RANDOM_INTEGER_BOUND = 8  # small enough to index most arrays, and for 4-bit types
_MAX_LISTED_ARGUMENTS = 8


def load_inputs(
    arguments: Sequence[ArgumentInfo], files: Sequence[Path], *, randomize_missing: bool, cast: bool, seed: int
) -> list[np.ndarray]:
    """Named arrays are matched to arguments by name or position; the others are assigned to the remaining arguments in
    order.
    """
    by_name: dict[str, ArgumentInfo] = {}
    for argument in arguments:
        for name in argument.names:
            by_name.setdefault(name, argument)
    by_name |= {str(argument.position): argument for argument in arguments}

    assigned: dict[ArgumentInfo, np.ndarray] = {}
    unnamed: list[tuple[str, np.ndarray]] = []
    for path in files:
        arrays = read_arrays(path)
        if not _is_matched_by_name(path, list(arrays), by_name, arguments):
            unnamed += [(f"{path} {name}".strip(), array) for name, array in arrays.items()]
            continue
        for name, array in arrays.items():
            if by_name[name] in assigned:
                raise InvalidArgumentError(f"{path}: {by_name[name]} is given twice")
            assigned[by_name[name]] = _convert_to_argument(array, by_name[name], f"{path} {name}", cast)

    missing = [argument for argument in arguments if argument not in assigned]
    if len(unnamed) > len(missing):
        raise InvalidArgumentError(
            f"the module takes {len(arguments)} arrays, and {len(assigned) + len(unnamed)} are given"
        )
    for argument, (origin, array) in zip(missing, unnamed, strict=False):
        assigned[argument] = _convert_to_argument(array, argument, origin, cast)
    if (missing := missing[len(unnamed) :]) and not randomize_missing:
        raise InvalidArgumentError(
            f"no input for {_format_arguments(missing)}; --random draws the arguments that are left"
        )
    rng = np.random.default_rng(seed)
    return [
        assigned[argument] if argument in assigned else generate_random_array(argument.shape, rng)
        for argument in arguments
    ]


def generate_random_array(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    values: np.ndarray
    if shape.dtype.is_complex:
        values = rng.standard_normal(shape.dims) + 1j * rng.standard_normal(shape.dims)
    elif shape.dtype.is_float:
        values = rng.standard_normal(shape.dims, np.float64 if shape.dtype is DType.F64 else np.float32)
    else:
        values = rng.integers(0, 2 if shape.dtype is DType.PRED else _RANDOM_INTEGER_BOUND, shape.dims, np.int8)
    return np.asarray(values).astype(shape.dtype.numpy, copy=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The one array of a .npy file has the empty name."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix not in (".npy", ".npz"):
        raise InvalidArgumentError(f"{path}: an input is a .npy, .npz or .safetensors file")
    with path.open("rb") as file:
        try:
            if suffix == ".npy":
                return {"": np.lib.format.read_array(file, allow_pickle=False)}
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
        except _NUMPY_LOAD_ERRORS as error:
            if "'<f1'" in str(error):
                message = f"{path} holds f8e5m2 as NumPy writes it, which NumPy cannot read; {_ONE_BYTE_TYPE_ADVICE}"
                raise InvalidArgumentError(message) from error
            raise InvalidArgumentError(f"{path} is not a {suffix} file of numbers: {error}") from error


def convert_for_npy(array: np.ndarray) -> np.ndarray:
    """The same values, in a type that a .npy file can hold and that `load_inputs` accepts for the original one."""
    storage_type = _NPY_STORAGE_TYPES.get(BY_NUMPY[array.dtype])
    return array.astype(storage_type.numpy) if storage_type else array


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InvalidArgumentError(f"{path} is not a safetensors file: {error}") from error
    arrays = {}
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise InvalidArgumentError(f"{path}: {name!r} has the type {tensor['dtype']}, which thunkd does not run")
        arrays[name] = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]].numpy).reshape(tensor["shape"])
    return arrays


def _is_matched_by_name(
    path: Path, names: list[str], by_name: dict[str, ArgumentInfo], arguments: Sequence[ArgumentInfo]
) -> bool:
    unknown = [name for name in names if name not in by_name]
    has_order = path.suffix.lower() != ".safetensors" or len(names) == 1
    if unknown and not (has_order and unknown == names):
        raise InvalidArgumentError(
            f"{path}: {unknown[0]!r} is neither the name nor the position of an argument; "
            f"the module takes {_format_arguments(arguments)}"
        )
    return not unknown


def _convert_to_argument(array: np.ndarray, argument: ArgumentInfo, origin: str, cast: bool) -> np.ndarray:
    expected = argument.shape.dtype
    if array.dtype == np.dtype("V1"):
        raise InvalidArgumentError(
            f"{origin} has the dtype V1, which NumPy writes for s4, u4 and f8e4m3fn alike; {_ONE_BYTE_TYPE_ADVICE}"
        )
    if array.dtype == np.dtype("V2"):  # bfloat16 is the only 2-byte type that NumPy saves without a name
        array = array.view(DType.BF16.numpy)
    try:
        array = to_array(array)
        actual = ArrayType.from_array(array)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{origin}: {error}") from error
    if array.shape == argument.shape.dims:
        if actual.element_type is expected:
            return array
        if cast or actual.element_type is _NPY_STORAGE_TYPES.get(expected):
            try:
                return cast_array(array, expected, allow_rounding=cast)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{origin} is {actual}, and for {argument} {error}") from error
    hint = "; --cast converts it" if array.shape == argument.shape.dims else ""
    raise InvalidArgumentError(f"{origin} is {actual}, and {argument} must be {argument.shape}{hint}")


def _format_arguments(arguments: Sequence[ArgumentInfo]) -> str:
    suffix = f" and {len(arguments) - _MAX_LISTED_ARGUMENTS} more" if len(arguments) > _MAX_LISTED_ARGUMENTS else ""
    return (", ".join(map(str, arguments[:_MAX_LISTED_ARGUMENTS])) or "no arguments") + suffix
