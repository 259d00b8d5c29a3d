"""The compiler's view of registered custom calls (FFI handlers and PTX kernels).

An executable stores only their names.
"""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thunkd.errors import InvalidArgumentError, InvalidModuleError
from thunkd_proto.dtypes import ELEMENT_TYPES
from thunkd_server.executable.thunks import ArrayType

_DIMENSION_PATTERN = r"(?:[0-9]+|[A-Za-z_]\w*)"
_ARRAY_TYPE_PATTERN = re.compile(
    rf"({'|'.join(map(str, ELEMENT_TYPES))})\[({_DIMENSION_PATTERN}(?:,{_DIMENSION_PATTERN})*)?\]", re.ASCII
)


def get_call_target_name(target: str) -> str:
    return f"custom call {target}"


@dataclass(frozen=True)
class KernelSignature:
    """A PTX kernel's array types, such as f32[rows,128]. A symbolic size has the same value wherever it appears."""

    operands: Sequence[str]
    results: Sequence[str]

    def __str__(self) -> str:
        return f"({', '.join(self.operands)}) -> ({', '.join(self.results)})"

    def get_size_names(self) -> list[str]:
        """Returns the symbolic sizes in order of first appearance."""
        return list(dict.fromkeys(dim for _, dims in self._parse_patterns() for dim in dims if not dim.isdigit()))

    def bind_sizes(self, operands: Sequence[ArrayType], results: Sequence[ArrayType]) -> dict[str, int]:
        """Returns each symbolic size's value, in the order of `get_size_names`.

        Raises InvalidModuleError if `operands` and `results` do not match the signature.
        """
        sizes: dict[str, int] = {}

        def matches_pattern(pattern: tuple[str, list[str]], array: ArrayType) -> bool:
            dtype, dims = pattern
            pairs = zip(dims, array.dims, strict=False)
            expected = [int(dim) if dim.isdigit() else sizes.setdefault(dim, size) for dim, size in pairs]
            return dtype == str(array.dtype) and len(dims) == len(array.dims) and expected == list(array.dims)

        counts_match = (len(operands), len(results)) == (len(self.operands), len(self.results))
        if not counts_match or not all(map(matches_pattern, self._parse_patterns(), [*operands, *results])):
            actual = KernelSignature(
                [_format_array_type(array) for array in operands], [_format_array_type(array) for array in results]
            )
            raise InvalidModuleError(f"the kernel takes {self}, not {actual}")
        return sizes

    def _parse_patterns(self) -> list[tuple[str, list[str]]]:
        patterns = []
        for text in (*self.operands, *self.results):
            if not (match_result := _ARRAY_TYPE_PATTERN.fullmatch(text.replace(" ", ""))):
                raise InvalidArgumentError(f"{text!r} is no array type such as f32[rows,128]")
            patterns.append((match_result[1], match_result[2].split(",") if match_result[2] else []))
        return patterns


def _format_array_type(array: ArrayType) -> str:
    return f"{array.dtype}[{','.join(map(str, array.dims))}]"


@dataclass(frozen=True)
class CustomCallRegistration:
    """The platforms on which one custom call target is registered."""

    on_host: bool  # a handler
    on_gpu: bool  # a handler, or the kernel
    kernel: KernelSignature | None = None


def encode_registrations(registrations: Mapping[str, CustomCallRegistration]) -> str:
    """Returns the JSON for `CompileOptions.custom_calls`."""
    return json.dumps(
        {name: dataclasses.asdict(registration) for name, registration in registrations.items()}, sort_keys=True
    )


def decode_registrations(text: str) -> dict[str, CustomCallRegistration]:
    return {
        name: CustomCallRegistration(
            registration["on_host"],
            registration["on_gpu"],
            registration["kernel"] and KernelSignature(**registration["kernel"]),
        )
        for name, registration in json.loads(text).items()
    }
