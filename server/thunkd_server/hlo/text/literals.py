"""Parses and formats the literals of constants."""

import math
import re
from typing import Any

import numpy as np

from thunkd.errors import InvalidModuleError
from thunkd_proto.dtypes import BY_NUMPY, DType
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.shape import TOKEN_VALUE, Shape
from thunkd_server.hlo.shape_inference.checks import require
from thunkd_server.hlo.text.lexer import COMMENT, Lexer, compile_token

_NUMBER = r"([\w.+\-]++(?:\(0x[0-9a-fA-F]{1,16}\))?)"
_SCALAR = compile_token(_NUMBER)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ELIDED_MESSAGE = (
    "this constant was printed as {...}, so its value is not in the file. Dump the module with "
    "--xla_dump_large_constants=true or --xla_dump_hlo_as_proto, or from JAX use "
    "lowered.compiler_ir('hlo').as_serialized_hlo_module_proto()"
)


def parse_literal(lexer: Lexer, shape: Shape) -> Any:
    """An array, or nested lists of arrays for a tuple."""
    require(lexer.peek(5) != "{...}", "{}", _ELIDED_MESSAGE)
    if shape.dtype is DType.TOKEN:
        return TOKEN_VALUE
    if shape.is_tuple:
        lexer.expect("(")
        elements: list[Any] = []
        for element in shape.elements:
            if elements:
                lexer.expect(",")
            elements.append(parse_literal(lexer, element))
        lexer.expect(")")
        return elements
    start = lexer.position
    is_bracketed = shape.dims or shape.dtype.is_complex
    text = lexer.parse_bracketed() if is_bracketed else lexer.expect_pattern(_SCALAR, "a number")[1]
    end, lexer.position = lexer.position, start  # so that an error is reported at the start of the value
    values = _parse_array(text, shape)
    lexer.position = end
    return values


def _parse_array(text: str, shape: Shape) -> np.ndarray:
    segments = re.split(_NUMBER, re.sub(COMMENT, " ", text, flags=re.DOTALL))
    tokens, skeleton = segments[1::2], "".join("x".join(segments[::2]).split())
    require("..." not in tokens, "{}", _ELIDED_MESSAGE)
    element_count = math.prod(shape.dims[: shape.dims.index(0)] if 0 in shape.dims else shape.dims)
    element = "(x,x)" if shape.dtype.is_complex else "x"
    matches = element_count <= len(text) and skeleton == _nest_in_braces([element] * shape.size, shape.dims, ",")
    require(matches, "the value's braces and elements do not match the shape {}", shape)
    try:
        return _parse_elements(tokens, shape.dtype.component).view(shape.dtype.numpy).reshape(shape.dims)
    except (ValueError, KeyError, OverflowError):
        raise InvalidModuleError(f"the value has an element that is no {shape.dtype}") from None


def _parse_elements(tokens: list[str], dtype: DType) -> np.ndarray:
    if dtype is DType.PRED:
        return np.array([_BOOLEANS[token] for token in tokens], np.bool_)
    if dtype.is_integer:
        integers, bounds = list(map(int, tokens)), dtype.limits
        if integers and not bounds.min <= min(integers) <= max(integers) <= bounds.max:
            raise OverflowError
        return np.array(integers, dtype.numpy)
    payloads = {index: token for index, token in enumerate(tokens) if token[-1] == ")"}
    for index in payloads:
        tokens[index] = tokens[index].partition("(")[0]
    with np.errstate(all="ignore"):
        values = np.array(list(map(float, tokens))).astype(dtype.numpy)
    bits, mask = values.view(f"u{dtype.itemsize}"), _get_mantissa_mask(dtype)
    for index, token in payloads.items():
        payload = int(token.partition("(")[2][:-1], 16)
        if not (np.isnan(values[index]) and 0 < payload <= mask):
            raise ValueError(token)
        bits[index] = int(bits[index]) & ~mask | payload
    return values


def _get_mantissa_mask(dtype: DType) -> int:
    return (1 << dtype.limits.nmant) - 1


def _nest_in_braces(items: list[str], dims: Dims, separator: str) -> str:
    if 0 in dims:
        dims = dims[: dims.index(0)]
        items = ["{}"] * math.prod(dims)
    for size in reversed(dims):
        items = ["{" + separator.join(items[start : start + size]) + "}" for start in range(0, len(items), size)]
    return items[0]


def format_literal(literal: np.ndarray) -> str:
    """Formats `literal` so that parsing it round-trips bit for bit."""
    if not literal.itemsize:
        return ""
    dtype, flat = BY_NUMPY[literal.dtype], literal.ravel()
    if dtype.is_complex:
        components = _format_floats(flat.view(dtype.component.numpy), dtype.component)
        tokens = [f"({real}, {imaginary})" for real, imaginary in zip(components[::2], components[1::2], strict=True)]
    elif dtype.is_float:
        tokens = _format_floats(flat, dtype)
    else:
        tokens = [str(value).lower() for value in flat.tolist()]
    return _nest_in_braces(tokens, literal.shape, ", ")


def _format_floats(values: np.ndarray, dtype: DType) -> list[str]:
    with np.errstate(all="ignore"):
        tokens = [str(value).removesuffix(".0") for value in values.astype(f"f{max(4, dtype.itemsize)}")]
        bits = values.view(f"u{dtype.itemsize}")
        # The shortest digits drop a NaN's sign and payload, and can round the wrong way on passing through f64.
        for index in np.flatnonzero(_parse_elements(tokens, dtype).view(bits.dtype) != bits):
            value, raw_bits = float(values[index]), int(bits[index])
            sign = "-" if raw_bits >> (dtype.bits - 1) else ""
            tokens[index] = (
                f"{sign}nan({raw_bits & _get_mantissa_mask(dtype):#x})" if math.isnan(value) else repr(value)
            )
    return tokens
