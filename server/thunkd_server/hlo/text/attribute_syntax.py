"""The text syntax of each attribute type, as a pair of parse and format functions."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from thunkd.errors import InvalidModuleError
from thunkd_proto import hlo_pb2
from thunkd_server.hlo.attributes import (
    ConvolutionDimensionNumbers,
    Dims,
    OpSharding,
    PaddingDimension,
    SliceDimension,
    WindowDimension,
)
from thunkd_server.hlo.importer import numerics, replica_groups
from thunkd_server.hlo.shape_inference.checks import get_single_entry, require
from thunkd_server.hlo.text.lexer import INTEGER, Lexer, compile_token, quote_string


@dataclass(frozen=True, slots=True)
class AttributeSyntax:
    parse: Callable[[Lexer], Any]
    format: Callable[[Any], str]


def format_braced(items: Iterable[object], separator: str = ",") -> str:
    return "{" + separator.join(map(str, items)) + "}"


def _parse_choice(lexer: Lexer, choices: dict[str, Any]) -> Any:
    for keyword, value in choices.items():
        if lexer.accept(keyword):
            return value
    raise lexer.create_syntax_error(" or ".join(choices))


def make_enum_syntax(choices: dict[str, Any]) -> AttributeSyntax:
    """Returns the syntax of an enum. `choices` maps keywords to values; a value's first keyword is printed."""
    keywords = {value: keyword for keyword, value in reversed(choices.items())}
    return AttributeSyntax(lambda lexer: _parse_choice(lexer, choices), lambda value: keywords.get(value, str(value)))


def make_list_syntax(item: AttributeSyntax) -> AttributeSyntax:
    return AttributeSyntax(
        lambda lexer: lexer.parse_list(lambda: item.parse(lexer)),
        lambda values: format_braced(map(item.format, values)),
    )


_FLOAT = compile_token(r"(-?(?:inf|nan|\d++\.?\d*+(?:[eE][+-]?\d++)?))")


def _parse_float(lexer: Lexer) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(lexer.expect_pattern(_FLOAT, "a number")[1]))


INT = AttributeSyntax(Lexer.parse_int, str)
INTS = AttributeSyntax(Lexer.parse_ints, format_braced)
INT_LISTS = make_list_syntax(INTS)
SINGLETON_INT_LIST = AttributeSyntax(
    lambda lexer: get_single_entry("the list", lexer.parse_ints()), lambda value: format_braced([value])
)
FLOAT = AttributeSyntax(_parse_float, repr)
BOOL = make_enum_syntax({"true": True, "false": False})
IDENTIFIER = AttributeSyntax(Lexer.parse_name, str)
STRING = AttributeSyntax(Lexer.parse_string, quote_string)
CHANNEL = AttributeSyntax(lambda lexer: lexer.parse_int() > 0, lambda _: "1")
API_VERSION = make_enum_syntax({name: number or 1 for name, number in reversed(hlo_pb2.Instruction.ApiVersion.items())})
ALGORITHM = AttributeSyntax(lambda lexer: numerics.get_algorithm_precision(lexer.parse_name()), str)
PRECISION = AttributeSyntax(
    lambda lexer: numerics.get_operand_precision([level.lower() for level in lexer.parse_list(lexer.parse_name)]),
    lambda precision: format_braced([precision, precision]),
)
BYTES = AttributeSyntax(
    lambda lexer: lexer.parse_bracketed().encode() if lexer.peek() == "{" else lexer.parse_bytes(), quote_string
)


def parse_result_accuracy(lexer: Lexer) -> numerics.ResultAccuracy:
    """Parses `{mode=highest}` or `{tolerance={atol=0,rtol=0,ulps=2}}`."""

    def parse_tolerance() -> tuple[str, Any]:
        name = _parse_choice(lexer, {name: name for name in ("atol", "rtol", "ulps")})
        lexer.expect("=")
        return name, float(lexer.expect_pattern(_FLOAT, "a number")[1])

    lexer.expect("{")
    has_mode = _parse_choice(lexer, {"mode": True, "tolerance": False})
    lexer.expect("=")
    if has_mode:
        accuracy = numerics.ResultAccuracy(_parse_choice(lexer, {"highest": True, "default": False}))
    else:
        accuracy = numerics.ResultAccuracy(**dict(lexer.parse_list(parse_tolerance)))
    lexer.expect("}")
    return accuracy


def reject_print_only(lexer: Lexer) -> NoReturn:
    raise InvalidModuleError("this attribute is printed only as a description, and cannot be read back")


def _parse_slice(lexer: Lexer) -> SliceDimension:
    lexer.expect("[")
    start = lexer.parse_int()
    lexer.expect(":")
    limit = lexer.parse_int()
    stride = lexer.parse_int() if lexer.accept(":") else 1
    lexer.expect("]")
    return SliceDimension(start, limit, stride)


SLICES = make_list_syntax(
    AttributeSyntax(_parse_slice, lambda dim: f"[{dim.start}:{dim.limit}{f':{dim.stride}' if dim.stride != 1 else ''}]")
)

_DIMENSION_LIST = compile_token(rf"({INTEGER}(?:[x_]{INTEGER})*+)")


def _parse_dimension_list(lexer: Lexer, widths: tuple[int, ...]) -> list[Dims]:
    """Parses a list such as 1_2x0_0: `x` separates dimensions, and `_` the integers within a dimension."""
    rows = [
        tuple(map(int, row.split("_")))
        for row in lexer.expect_pattern(_DIMENSION_LIST, "numbers joined by x")[1].split("x")
    ]
    require(all(len(row) in widths for row in rows), "expected {} numbers for each dimension", widths[0])
    return rows


PADDING = AttributeSyntax(
    lambda lexer: tuple(PaddingDimension(*row) for row in _parse_dimension_list(lexer, (3, 2))),
    lambda padding: "x".join(f"{dim.low}_{dim.high}_{dim.interior}" for dim in padding),
)

_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reverse",),
}


def _parse_window(lexer: Lexer) -> tuple[WindowDimension, ...]:
    lexer.expect("{")
    dims: list[dict[str, Any]] = []
    while not lexer.accept("}"):
        names = _parse_choice(lexer, _WINDOW_FIELDS)
        lexer.expect("=")
        rows = _parse_dimension_list(lexer, (len(names),))
        dims = dims or [{"size": 1} for _ in rows]
        require(len(rows) == len(dims), "each window field must have {} dimensions", len(dims))
        for dim, row in zip(dims, rows, strict=True):
            dim.update(zip(names, row, strict=True))
    return tuple(WindowDimension(**(dim | {"reverse": bool(dim.get("reverse"))})) for dim in dims)


def _format_window(window: tuple[WindowDimension, ...]) -> str:
    def format_dim(dim: WindowDimension, names: tuple[str, ...]) -> str:
        return "_".join(str(int(getattr(dim, name))) for name in names)

    fields = []
    for key, names in _WINDOW_FIELDS.items():
        rows = [format_dim(dim, names) for dim in window]
        if key == "size" or set(rows) != {format_dim(WindowDimension(1), names)}:
            fields.append(f"{key}={'x'.join(rows)}")
    return format_braced(fields, " ")


WINDOW = AttributeSyntax(_parse_window, _format_window)

_LABELS = compile_token(r"([bf\d]++)_([io\d]++)->([bf\d]++)")


def _parse_dim_labels(lexer: Lexer) -> ConvolutionDimensionNumbers:
    dim_numbers: list[Any] = []
    label_groups = lexer.expect_pattern(_LABELS, "labels such as b01f_01io->b01f").groups()
    for labels, letters in zip(label_groups, ("bf", "io", "bf"), strict=True):
        digits = "0123456789"[: max(0, len(labels) - 2)]
        require(sorted(labels) == sorted(letters + digits), "{} must label each dimension once", labels)
        dim_numbers += [*map(labels.index, letters), tuple(map(labels.index, digits))]
    return ConvolutionDimensionNumbers(*dim_numbers)


def _format_dim_labels(dims: ConvolutionDimensionNumbers) -> str:
    def format_labels(letters: str, *dim_numbers: int) -> str:
        return "".join(label for _, label in sorted(zip(dim_numbers, letters + "0123456789", strict=False)))

    image = format_labels("bf", dims.input_batch, dims.input_feature, *dims.input_spatial)
    kernel = format_labels("io", dims.kernel_input_feature, dims.kernel_output_feature, *dims.kernel_spatial)
    return f"{image}_{kernel}->{format_labels('bf', dims.output_batch, dims.output_feature, *dims.output_spatial)}"


DIM_LABELS = AttributeSyntax(_parse_dim_labels, _format_dim_labels)


def parse_alias(lexer: Lexer) -> tuple[Dims, int, Dims]:
    """`{output index}: (number, {index})`, as both modules and custom calls write it."""
    output_index = lexer.parse_ints()
    lexer.expect(":")
    return (output_index, *parse_buffer(lexer))


def parse_buffer(lexer: Lexer) -> tuple[int, Dims]:
    lexer.expect("(")
    number = lexer.parse_int()
    lexer.expect(",")
    index = lexer.parse_ints()
    if lexer.accept(","):
        _parse_choice(lexer, dict.fromkeys(("may-alias", "must-alias")))
    lexer.expect(")")
    return number, index


ALIASES = make_list_syntax(
    AttributeSyntax(parse_alias, lambda alias: f"{format_braced(alias[0])}: ({alias[1]}, {format_braced(alias[2])})")
)


def _parse_iota(lexer: Lexer) -> Dims:
    dims = lexer.parse_ints("[]")
    return replica_groups.expand_iota_devices(dims, lexer.parse_ints("()") if lexer.accept("T") else ())


_AXIS = compile_token(r"'([^']*+)'|([\w.]++)")


def _parse_mesh_groups(lexer: Lexer) -> replica_groups.ReplicaGroups:
    def parse_axis_name() -> str:
        match = lexer.expect_pattern(_AXIS, "the name of an axis")
        return match[1] or match[2]

    def parse_axis() -> tuple[str, int]:
        name = parse_axis_name()
        lexer.expect("=")
        return name, lexer.parse_int()

    def parse_sub_axis() -> replica_groups.SubAxis:
        name = parse_axis_name()
        require(name in axis_indices, "the mesh has no axis {!r}", name)
        if not lexer.accept(":"):
            return axis_indices[name], 1, None
        return axis_indices[name], get_single_entry("a sub-axis pre_size", lexer.parse_ints("()")), lexer.parse_int()

    axes = lexer.parse_list(parse_axis, "[]")
    axis_indices = {name: index for index, (name, _) in enumerate(axes)}
    device_ids: Dims = ()
    if lexer.accept(","):
        for symbol in ("device_ids", "=", "("):
            lexer.expect(symbol)
        device_ids = _parse_iota(lexer) if lexer.peek() == "[" else lexer.parse_comma_separated(lexer.parse_int)
        lexer.expect(")")
    return replica_groups.expand_mesh_groups([size for _, size in axes], device_ids, lexer.parse_list(parse_sub_axis))


def _parse_replica_groups(lexer: Lexer) -> replica_groups.ReplicaGroups:
    if lexer.accept("mesh"):
        return _parse_mesh_groups(lexer)
    if lexer.peek() != "[":
        return lexer.parse_list(lexer.parse_ints)
    sizes = lexer.parse_ints("[]")
    require(len(sizes) == 2, "expected [group_count,group_size]")
    lexer.expect("<=")
    return replica_groups.split_into_groups(_parse_iota(lexer), *sizes)


REPLICA_GROUPS = AttributeSyntax(_parse_replica_groups, INT_LISTS.format)

_UNTILED_SHARDINGS = {kind: kind for kind in ("replicated", "manual", "unknown", "unreduced")}
_NAMED_SHARDING = compile_token(r"(?=\{\s*+(?:maximal_)?mesh)")


def _parse_sharding(lexer: Lexer, depth: int = 1) -> OpSharding:
    if lexer.accept_pattern(_NAMED_SHARDING):
        lexer.parse_bracketed()
        return OpSharding("unknown")
    start = lexer.position
    lexer.expect("{")
    if lexer.peek() in ("{", "}"):
        lexer.position = start
        lexer.builder.check_depth(depth, "shardings")
        return OpSharding("tuple", elements=lexer.parse_list(lambda: _parse_sharding(lexer, depth + 1)))
    if lexer.accept("devices"):
        sharding = _parse_tiled_sharding(lexer)
    elif lexer.accept("maximal"):
        lexer.expect("device")
        lexer.expect("=")
        sharding = OpSharding("maximal", devices=(lexer.parse_int(),))
    else:
        sharding = OpSharding(_parse_choice(lexer, _UNTILED_SHARDINGS))
    while not lexer.accept("}"):  # metadata and shard groups, which only guide the propagation of shardings
        lexer.skip_value()
    return sharding


def _parse_tiled_sharding(lexer: Lexer) -> OpSharding:
    lexer.expect("=")
    tiles = lexer.parse_ints("[]")
    device_ids = _parse_iota(lexer) if lexer.accept("<=") else lexer.parse_comma_separated(lexer.parse_int)
    subgroups: tuple[str, ...] = ()
    if lexer.accept("last_tile_dim_replicate"):
        subgroups = ("replicated",)
    elif lexer.accept("last_tile_dims"):
        lexer.expect("=")
        subgroups = lexer.parse_list(lexer.parse_name)
    return replica_groups.create_tiled_sharding(tiles, device_ids, subgroups)


def _format_sharding(sharding: OpSharding) -> str:
    device_ids = ",".join(map(str, sharding.devices))
    if sharding.kind == "tuple":
        return format_braced(map(_format_sharding, sharding.elements), ", ")
    if sharding.kind == "maximal":
        return format_braced([f"maximal device={device_ids}"])
    if sharding.kind == "tiled":
        subgroups = f" last_tile_dims={format_braced(sharding.subgroups)}" if sharding.subgroups else ""
        return format_braced([f"devices=[{','.join(map(str, sharding.tiles))}]{device_ids}{subgroups}"])
    return format_braced([sharding.kind])


SHARDING = AttributeSyntax(_parse_sharding, _format_sharding)


def _parse_frontend_attribute(lexer: Lexer) -> tuple[str, str]:
    name = lexer.parse_string() if lexer.peek() == '"' else lexer.parse_name()
    lexer.expect("=")
    return name, BYTES.parse(lexer).decode(errors="replace")


def _format_frontend_attribute(attribute: tuple[str, str]) -> str:
    name, value = attribute
    return f"{name if re.fullmatch('[A-Za-z0-9_.]+', name) else quote_string(name)}={quote_string(value)}"


FRONTEND_ATTRIBUTES = make_list_syntax(AttributeSyntax(_parse_frontend_attribute, _format_frontend_attribute))
