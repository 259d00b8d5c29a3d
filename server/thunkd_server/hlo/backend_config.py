"""Parses the backend_config of a custom call."""

import json
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thunkd.errors import InvalidModuleError

_TOKEN = re.compile(r'\s*+("(?:[^"\\]|\\.)*+"|[\w.+\-$]++|\S)', re.DOTALL)
_KEYWORDS = {"true": True, "false": False, "null": None}


class TypedAttribute(NamedTuple):
    """An MLIR attribute with its type. Dictionaries and untyped lists are plain Python dicts and lists."""

    kind: str  # scalar, string (of bytes), array or dense (both of a list)
    value: Any
    type_name: str = ""  # such as f32, or 2x3xi64 for a dense one


def parse_config(config: bytes) -> dict[str, Any]:
    """Read an MLIR dictionary such as `{lower = true, k = 2 : i64}`, as JAX writes, or a JSON object."""
    is_json = re.match(rb'\s*\{\s*"[^"]*"\s*:', config)
    return _decode_config(config, json.loads if is_json else lambda text: _strip_types(_parse_mlir(text)))


def parse_solver_config(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Parses a linear algebra call's backend_config. XLA's Eigh uses a list: lower, sorted, iterations, tolerance."""
    config = attrs["backend_config"]
    return {"lower": not config.startswith(b"0")} if attrs["target"] == "Eigh" else parse_config(config)


def parse_typed_config(config: bytes) -> dict[str, Any]:
    """Read an MLIR dictionary, keeping the type of each value."""
    return _decode_config(config, _parse_mlir)


def _decode_config(config: bytes, parser: Callable[[str], Any]) -> dict[str, Any]:
    try:
        parsed = parser(config.decode()) if config.strip() else {}
    except (ValueError, IndexError, OverflowError, RecursionError, struct.error):
        parsed = None
    if not isinstance(parsed, dict):
        raise InvalidModuleError("backend_config must be an MLIR dictionary or a JSON object")
    return parsed


def _strip_types(attribute: Any) -> Any:
    match attribute:
        case TypedAttribute("string", value):
            return value.decode()
        case TypedAttribute(
            "scalar", int(bits), "f32" | "f64" as name
        ):  # MLIR prints infinities and NaNs as their bits
            return struct.unpack(*((">f", bits.to_bytes(4)) if name == "f32" else (">d", bits.to_bytes(8))))[0]
        case TypedAttribute("dense", [value]) | TypedAttribute(_, value):
            return _strip_types(value)
        case dict():
            return {key: _strip_types(value) for key, value in attribute.items()}
        case list():
            return [_strip_types(item) for item in attribute]
    return attribute


def _parse_mlir(text: str) -> Any:
    return _parse_value(_TOKEN.findall(text)[::-1])


def _parse_value(tokens: list[str]) -> Any:
    """Pops and parses one value from `tokens`, which is in reverse order."""
    token = tokens.pop()
    if token == "{":
        return _parse_dictionary(tokens)
    if token == "[":
        return _parse_items(tokens, "]")
    if token == "array":
        type_name = tokens[-2]
        del tokens[-3 if tokens[-3] == ":" else -2 :]  # <i64:
        return TypedAttribute("array", _parse_items(tokens, ">"), type_name)
    if token == "dense":
        tokens.pop()
        items = _parse_items(tokens, ">")
        type_name = tokens[-4]
        while tokens.pop() != ">":  # : tensor<2xi64>
            pass
        return TypedAttribute("dense", items, type_name)
    if token in _KEYWORDS:
        return TypedAttribute("scalar", _KEYWORDS[token], "" if token == "null" else "i1")
    if token.startswith('"'):
        return TypedAttribute("string", re.sub(rb'\\([0-9A-Fa-f]{2}|["\\])', _decode_escape, token[1:-1].encode()))
    number = float(token) if "." in token else int(token, 0)
    type_name = "f64" if isinstance(number, float) else "i64"
    if tokens[-1] == ":":
        type_name = tokens[-2]
        del tokens[-2:]
    if type_name in ("f32", "f64") and not token.startswith("0x"):
        number = float(number)
    return TypedAttribute("scalar", number, type_name)


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    return escape[1] if len(escape[1]) == 1 else bytes([int(escape[1], 16)])


def _parse_items(tokens: list[str], closing: str) -> list[Any]:
    items = []
    while tokens[-1] != closing:
        items.append(_parse_value(tokens))
        if tokens[-1] == ",":
            tokens.pop()
    tokens.pop()
    return items


def _parse_dictionary(tokens: list[str]) -> dict[str, Any]:
    entries = {}
    while (key := tokens.pop()) != "}":
        if key == ",":
            continue
        if tokens.pop() != "=":
            raise ValueError(key)
        entries[key.strip('"')] = _parse_value(tokens)
    return entries
