"""The lexer for HLO text. Every token pattern skips leading whitespace and comments."""

import functools
import re
from collections.abc import Callable

from thunkd.errors import InvalidModuleError, UnsupportedError
from thunkd_proto.dtypes import BY_NAME, DType
from thunkd_server.hlo.attributes import Dims
from thunkd_server.hlo.importer.module_builder import ModuleBuilder
from thunkd_server.hlo.importer.unsupported_ops import DYNAMIC_SHAPES_MESSAGE, SPARSE_LAYOUTS, create_element_type_error
from thunkd_server.hlo.shape import Shape

COMMENT = r"//[^\r\n]*+|/\*.*?(?:\*/|\Z)"
WHITESPACE = rf"(?:\s++|{COMMENT})*+"
NAME = r"%?+([A-Za-z_][\w.\-]*+)"
INTEGER = r"-?\d{1,19}+(?!\d)"
QUOTED = r'"(?:[^"\\]++|\\.)*+"'


def compile_token(pattern: str) -> re.Pattern[str]:
    return re.compile(f"{WHITESPACE}(?:{pattern})", re.DOTALL | re.ASCII)


_WHITESPACE = compile_token("")
_NAME = compile_token(NAME)
_INTEGER = compile_token(f"({INTEGER})")
_STRING = compile_token(f"({QUOTED})")
_ARRAY_SHAPE = compile_token(r"(([a-z][a-z0-9]*+)\[([^\]]*+)\](?:\{([\d,\s]*+)(:[^}]*+)?\})?)")
_BUFFER_SHAPE = compile_token(r"b\(")
_SPARSE_LEVELS = re.compile(r"D\([D,+~]*+[CSH]")
_INTEGER_LIST = re.compile(rf"\s*+(?:{INTEGER}\s*+(?:,\s*+{INTEGER}\s*+)*+)?", re.ASCII)
_BRACKET = re.compile(rf'{QUOTED}|{COMMENT}|[][{{}}()"]', re.DOTALL)
_BARE_VALUE = compile_token(r'[^\s,"{}()\[\]]++')
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_CONTROL_CHARACTERS = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


@functools.cache
def _compile_symbol(symbol: str) -> re.Pattern[str]:
    return compile_token(re.escape(symbol) + (r"(?![\w.\-])" if symbol[-1].isalpha() else ""))


def _decode_escape(escape: re.Match[bytes]) -> bytes:
    octal, hexadecimal, other = escape.groups()
    if other:
        return bytes([_CONTROL_CHARACTERS.get(other[0], other[0])])
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def unquote_string(quoted: str) -> bytes:
    return _ESCAPE.sub(_decode_escape, quoted[1:-1].encode())


def quote_string(value: str | bytes) -> str:
    data = value.encode() if isinstance(value, str) else value
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


class Lexer:
    def __init__(self, text: str, builder: ModuleBuilder) -> None:
        self.text = text
        self.position = 0
        self.builder = builder
        self._shape_cache: dict[str, Shape] = {}

    def format_location(self, position: int) -> str:
        """Formats the line and column of the first token at or after `position`."""
        start = self._find_token_start(position)
        line = self.text.count("\n", 0, start) + 1
        return f"line {line}, column {start - self.text.rfind(chr(10), 0, start)}"

    def _find_token_start(self, position: int) -> int:
        whitespace = _WHITESPACE.match(self.text, position)
        return whitespace.end() if whitespace else position

    def peek(self, length: int = 1) -> str:
        start = self._find_token_start(self.position)
        return self.text[start : start + length]

    def create_syntax_error(self, description: str) -> InvalidModuleError:
        lines = self.peek(30).splitlines()
        return InvalidModuleError(f"expected {description}, found {repr(lines[0]) if lines else 'the end of the text'}")

    def accept_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if result := pattern.match(self.text, self.position):
            self.position = result.end()
        return result

    def expect_pattern(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        if match := self.accept_pattern(pattern):
            return match
        raise self.create_syntax_error(description)

    def accept(self, symbol: str) -> bool:
        return self.accept_pattern(_compile_symbol(symbol)) is not None

    def expect(self, symbol: str) -> None:
        if not self.accept_pattern(_compile_symbol(symbol)):
            raise self.create_syntax_error(repr(symbol))

    def parse_name(self) -> str:
        return self.expect_pattern(_NAME, "a name")[1]

    def parse_int(self) -> int:
        return int(self.expect_pattern(_INTEGER, "an integer")[1])

    def parse_bytes(self) -> bytes:
        return unquote_string(self.expect_pattern(_STRING, "a quoted string")[1])

    def parse_string(self) -> str:
        return self.parse_bytes().decode(errors="replace")

    def parse_comma_separated[T](self, parse_item: Callable[[], T]) -> tuple[T, ...]:
        items = [parse_item()]
        while self.accept(","):
            items.append(parse_item())
        return tuple(items)

    def parse_list[T](self, parse_item: Callable[[], T], brackets: str = "{}") -> tuple[T, ...]:
        self.expect(brackets[0])
        if self.accept(brackets[1]):
            return ()
        items = self.parse_comma_separated(parse_item)
        self.expect(brackets[1])
        return items

    def parse_ints(self, brackets: str = "{}") -> Dims:
        return self.parse_list(self.parse_int, brackets)

    def parse_bracketed(self) -> str:
        """The text from an opening bracket to the one that closes it."""
        if self.peek() not in ("{", "(", "["):
            raise self.create_syntax_error("an opening bracket")
        start, depth = self._find_token_start(self.position), 0
        for match in _BRACKET.finditer(self.text, start):
            token = match[0]
            if token == '"':
                break
            depth += (token in "{([") - (token in "})]")
            if depth == 0:
                self.position = match.end()
                return self.text[start : self.position]
        raise InvalidModuleError("this bracket is never closed")

    def skip_value(self) -> None:
        if not (self.accept_pattern(_STRING) or self.accept_pattern(_BARE_VALUE)):
            self.parse_bracketed()

    def parse_shape(self, depth: int = 0) -> Shape:
        if shape := self.try_parse_shape(depth):
            return shape
        raise self.create_syntax_error("a shape")

    def try_parse_shape(self, depth: int = 0) -> Shape | None:
        if match := _ARRAY_SHAPE.match(self.text, self.position):
            shape = self._shape_cache.get(match[1])
            if shape is None:
                shape = self._shape_cache[match[1]] = self._parse_array_shape(*match.groups()[1:])
            self.position = match.end()
            return shape
        if _BUFFER_SHAPE.match(self.text, self.position):
            raise create_element_type_error("buffer")
        if self.peek() != "(":
            return None
        self.builder.check_depth(depth + 1, "tuples")
        start = self._find_token_start(self.position)
        shape = Shape.make_tuple(self.parse_list(lambda: self.parse_shape(depth + 1), "()"))
        return self._shape_cache.setdefault(self.text[start : self.position], shape)

    def _parse_array_shape(self, type_name: str, dims: str, layout: str | None, layout_suffix: str | None) -> Shape:
        if BY_NAME.get(type_name, DType.TUPLE) is DType.TUPLE:
            raise create_element_type_error(type_name)
        if "<=" in dims or "?" in dims:
            raise UnsupportedError(DYNAMIC_SHAPES_MESSAGE)
        minor_to_major = self._parse_int_list(layout or "") or None
        if _SPARSE_LEVELS.search(layout_suffix or ""):
            raise UnsupportedError(SPARSE_LAYOUTS)
        is_tiled = any(marker in (layout_suffix or "") for marker in ("T(", "P(", "SC("))
        return self.builder.create_array_shape(BY_NAME[type_name], self._parse_int_list(dims), minor_to_major, is_tiled)

    def _parse_int_list(self, text: str) -> Dims:
        if not _INTEGER_LIST.fullmatch(text):
            raise self.create_syntax_error("a shape whose dimensions and layout are integers")
        return tuple(map(int, text.replace(",", " ").split()))
