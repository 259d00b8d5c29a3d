"""Formats thunks as text."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from thunkd_server.executable.thunks import (
    ArrayType,
    BufferSlice,
    ConditionalThunk,
    SequenceThunk,
    ShapedSlice,
    Thunk,
    WhileThunk,
)

_MAX_LIST_ITEMS = 16


def print_thunks(thunk: Thunk) -> str:
    return "".join(f"{line}\n" for line in _format_tree(thunk, 0))


def describe_thunk(thunk: Thunk) -> str:
    """One line, without the thunk's children. `%2[256:512]` is a range of bytes in allocation 2."""
    return " ".join(filter(None, [thunk.kind, f"({thunk.label})" if thunk.label else "", *_format_fields(thunk)]))


def _format_tree(thunk: Thunk, depth: int) -> Iterator[str]:
    if isinstance(thunk, SequenceThunk):
        for child in thunk.thunks:
            yield from _format_tree(child, depth)
        return
    yield "  " * depth + describe_thunk(thunk)
    for index, child in enumerate(thunk.get_children()):
        if isinstance(thunk, ConditionalThunk):
            yield "  " * (depth + 1) + f"branch {index}:"
            yield from _format_tree(child, depth + 2)
        elif isinstance(thunk, WhileThunk) and thunk.predicate:
            yield "  " * (depth + 1) + ("condition:", "body:")[index]
            yield from _format_tree(child, depth + 2)
        else:
            yield from _format_tree(child, depth + 1)


def _format_fields(record: Any) -> Iterator[str]:
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        first = value[0] if isinstance(value, tuple) and value else value
        if field.name != "label" and value is not None and not isinstance(first, Thunk) and value != field.default:
            yield f"{field.name}={_format_value(value)}"


def _format_value(value: Any) -> str:
    match value:
        case BufferSlice():
            return f"%{value.allocation}[{value.offset}:{value.offset + value.size}]"
        case ArrayType():
            return f"{value.dtype}[{','.join(map(str, value.dims))}]"
        case ShapedSlice():
            return f"{_format_value(value.type)}@{_format_value(value.buffer)}"
        case tuple():
            return (
                f"({', '.join(map(_format_value, value[:_MAX_LIST_ITEMS]))}{', ...' * (len(value) > _MAX_LIST_ITEMS)})"
            )
    return f"{{{' '.join(_format_fields(value))}}}" if dataclasses.is_dataclass(value) else str(value)
