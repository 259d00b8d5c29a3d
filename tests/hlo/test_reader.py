"""Importing HLO in each format that users have, and the errors for invalid or unsupported files."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _hlo

from tests.hlo.modules import EVERY_OPCODE, lower_to_proto, parse_entry, parse_with_xla, serialize_with_xla
from thunkd.errors import InvalidModuleError, LimitError, UnsupportedError
from thunkd_proto import hlo_pb2
from thunkd_server.hlo import backend_config
from thunkd_server.hlo.attributes import OpSharding
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.fingerprint import compute_fingerprint
from thunkd_server.hlo.ir import InputOutputAlias
from thunkd_server.hlo.loader import ModuleLimits, load_module


def fingerprint_file(data):
    return compute_fingerprint(load_module(data.encode() if isinstance(data, str) else data))


def serialize_entry(body):
    return serialize_with_xla(f"HloModule test\nENTRY main {{\n{body}\n}}")


def test_text_and_proto_have_the_same_fingerprint():
    assert fingerprint_file(serialize_with_xla(EVERY_OPCODE)) == fingerprint_file(EVERY_OPCODE)


def test_an_hlo_proto_holds_a_module():
    dump = hlo_pb2.HloProto(hlo_module=hlo_pb2.Module.FromString(serialize_with_xla(EVERY_OPCODE)))
    buffer_assignment = b"\x1a\x02\x08\x01"
    assert fingerprint_file(dump.SerializeToString() + buffer_assignment) == fingerprint_file(EVERY_OPCODE)


@pytest.mark.parametrize(
    "style", [_hlo.HloPrintOptions, _hlo.HloPrintOptions.short_parsable, _hlo.HloPrintOptions.canonical]
)
@pytest.mark.parametrize("operand_shapes", [False, True])
def test_each_printing_style(style, operand_shapes):
    options = style()
    options.print_large_constants = options.print_backend_config = True
    options.print_operand_shape = operand_shapes
    assert fingerprint_file(parse_with_xla(EVERY_OPCODE).to_string(options)) == fingerprint_file(EVERY_OPCODE)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("), ", ") /* } */ ,\n\t// {\n"),
        lambda text: text.partition("\n")[2].replace("\n", " "),
    ],
    ids=["byte-order mark", "CRLF", "comments", "one line"],
)
def test_the_form_of_the_text_does_not_matter(rewrite):
    assert fingerprint_file(rewrite(EVERY_OPCODE)) == fingerprint_file(EVERY_OPCODE)


def test_handwritten_shorthand():
    module = load_module(b"main { x = f32[] parameter(0)  y = add(x, f32[] constant(2)) }")
    assert evaluate_module(module, [np.float32(3)]) == [5]


def test_a_dump_writes_tuple_elements_in_place():
    module = parse_entry("x = (f32[], (s32[], f32[])) parameter(0)\ny = f32[] subtract(x#0, %x#1#1)")
    assert evaluate_module(module, [np.float32(7), np.int32(0), np.float32(2)]) == [5]


def test_a_serialized_constant_without_its_value_is_rejected():
    message = hlo_pb2.Module.FromString(serialize_entry("c = f32[2] constant({1,2})"))
    message.computations[0].instructions[0].literal.ClearField("f32")
    with pytest.raises(InvalidModuleError, match="its value was left out"):
        load_module(message.SerializeToString())


def test_an_optimized_module_with_fusions_and_bitcasts():
    def model(x, w):
        return jax.nn.softmax(jnp.tanh(x.transpose(2, 0, 1).reshape(4, 6) @ w)).T

    arguments = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4), np.eye(6, 5, dtype=np.float32)
    text = jax.jit(model).lower(*arguments).compile().as_text()
    assert " fusion(" in text and " bitcast(" in text
    np.testing.assert_allclose(evaluate_module(load_module(text.encode()), arguments)[0], model(*arguments), rtol=1e-5)


def test_a_serialized_constant_is_in_the_order_of_its_layout():
    (value,) = evaluate_module(load_module(serialize_entry("c = s32[2,3]{0,1} constant({{1,2,3},{4,5,6}})")), [])
    assert value.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_donations_and_shardings_are_kept():
    module = load_module(serialize_with_xla(EVERY_OPCODE))
    assert module.donations == (InputOutputAlias(0, (), (0,)), InputOutputAlias(1))
    x, start_index = module.entry.parameters
    assert x.annotations.sharding == OpSharding("tiled", (2, 1, 2), (0, 2, 1, 3), ("replicated",))
    assert start_index.annotations.shardy == (("xla.sdy.sharding", '#sdy.sharding<@mesh, [{"i"}]>'),)
    multi_device = parse_entry("x = f32[] parameter(0)", ", replica_count=2, num_partitions=4")
    assert (multi_device.replica_count, multi_device.num_partitions) == (2, 4)


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{{0,3},{2,1}}", ((0, 3), (2, 1))),
        ("[2,3]<=[3,2]T(1,0)", ((0, 2, 4), (1, 3, 5))),
        ("mesh['a'=2,'b'=3] {'a'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=2] {'b','a'}", ((0, 2, 1, 3),)),
        ("mesh['a'=4] {'a':(1)2}", ((0, 2), (1, 3))),
        ("mesh['a'=2,'b'=2], device_ids=(3,0,2,1) {'b'}", ((3, 0), (2, 1))),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", ((0, 2), (1, 3))),
    ],
)
def test_replica_groups(spelling, groups):
    module = parse_entry(f"x = f32[4] parameter(0)\ny = f32[4] all-reduce(x), replica_groups={spelling}, to_apply=sum")
    assert module.entry.root.attrs["replica_groups"] == groups


def test_serialized_mesh_groups():
    message = hlo_pb2.Module.FromString(serialize_entry("x = f32[] parameter(0)\ny = f32[] collective-broadcast(x)"))
    groups = message.computations[0].instructions[1].mesh_groups
    groups.mesh.axes.add(size=2)
    groups.mesh.axes.add(size=3)
    groups.axes.add(axis=0)
    assert load_module(message.SerializeToString()).entry.root.attrs["replica_groups"] == ((0, 3), (1, 4), (2, 5))


@pytest.mark.parametrize(
    ("opcode", "start_shape", "attributes"),
    [
        ("all-reduce", "f32[4]", ", to_apply=sum"),
        ("all-gather", "(f32[4], f32[4])", ", dimensions={0}"),
        ("collective-permute", "(f32[4], f32[4], u32[], u32[])", ", source_target_pairs={{0,0}}"),
        ("reduce-scatter", "((f32[4]), f32[4])", ", dimensions={0}, to_apply=sum"),
        ("copy", "(f32[4], f32[4], u32[])", ""),
    ],
)
def test_a_start_and_its_done_are_the_plain_operation(opcode, start_shape, attributes):
    x = "x = f32[4] parameter(0)\n"
    split = parse_entry(f"{x}start = {start_shape} {opcode}-start(x){attributes}\ny = f32[4] {opcode}-done(start)")
    assert compute_fingerprint(split) == compute_fingerprint(parse_entry(f"{x}y = f32[4] {opcode}(x){attributes}"))


def test_older_forms():
    module = parse_entry("""
        x = s32[2,3] constant({{1,2,3},{4,5,6}})
        corner = s32[2] constant({1,1})
        at = s32[2] domain(corner), domain={kind="sharding", entry={replicated}, exit={replicated}}
        part = s32[1,2] dynamic-slice(x, at), dynamic_slice_sizes={1,2}
        size = s32[] get-dimension-size(x), dimensions={1}
        same = s32[1,2] set-dimension-size(part, s32[] constant(2)), dimensions={1}
        ROOT all = (s32[1,2], s32[]) tuple(same, size)""")
    assert [value.tolist() for value in evaluate_module(module, [])] == [[[5, 6]], 3]


@pytest.mark.parametrize(
    ("attributes", "precision"),
    [
        ("operand_precision={high,high}", "default"),
        ("operand_precision={default,highest}", "highest"),
        ("algorithm=dot_tf32_tf32_f32", "default"),
        ("algorithm=dot_tf32_tf32_f32_x3", "highest"),
        ("operand_precision={highest,highest}, algorithm=dot_bf16_bf16_f32", "highest"),
    ],
)
def test_precision(attributes, precision):
    body = f"x = f32[2] parameter(0)\ny = f32[2,2] dot(x, x), {attributes}"
    for module in (parse_entry(body), load_module(serialize_entry(body))):
        assert module.entry.root.attrs["precision"] == precision


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = f32[2] parameter(0)\n  y = f32[2] add(x, z)", "line 6, column 21: 'z' is not defined"),
        ("x = f32[2] parameter(0\n", "line 7, column 1: expected '\\)', found '}'"),
        ("x = f33[2] parameter(0)", "line 5, column 5: unknown element type f33"),
        ("x = f32[2] parameter(0), colour=red", "line 5, column 26: parameter has no attribute 'colour'"),
        ("x = f32[2] iota()", "line 5, column 1: instruction 'x' \\(iota\\): iota_dimension is missing"),
        ("x = f32[2,2] constant({1,2,3,4})", "line 5, column 23: .* do not match the shape f32\\[2,2\\]"),
        ("x = s4[1] constant({8})", "an element that is no s4"),
        ("x = f32[] call(), to_apply=main", "computation 'main' is not defined"),
        ("x = f32[] constant(1)\nx = f32[] constant(2)", "line 6, column 1: 'x' is already defined"),
        ("x = f32[99] constant({...})", "printed as {...}.*--xla_dump_large_constants"),
        ("x = (f32[99]) constant({...})", "printed as {...}"),
    ],
)
def test_a_parse_error_reports_its_location(body, message):
    with pytest.raises(InvalidModuleError, match=message):
        parse_entry(body)


@pytest.mark.parametrize(
    "data", [b"", b"hello", b"\x89PNG\r\n\x1a\n\0\0", serialize_with_xla(EVERY_OPCODE)[:-900]], ids=len
)
def test_other_files_are_rejected(data):
    with pytest.raises(InvalidModuleError):
        load_module(data)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = f32[<=4] parameter(0)", "dynamic shapes"),
        ("x = f32[?,2] parameter(0)", "dynamic shapes"),
        ("x = f8e4m3fnuz[4] parameter(0)", "f8e4m3fnuz is not supported"),
        ('t = token[] after-all()\nx = (f32[2], token[]) infeed(t), infeed_config="a"', "infeed.*host callbacks"),
        ("x = f32[2,2]{1,0:T(8,128)} parameter(0)\ny = f32[4] bitcast(x)", "tiled layouts"),
    ],
)
def test_unsupported_features_are_rejected_by_name(body, message):
    with pytest.raises(UnsupportedError, match=message):
        parse_entry(body)
    with pytest.raises(UnsupportedError, match=message):
        load_module(serialize_entry(body))


def test_an_unused_host_callback_is_rejected_with_its_source_line():
    def print_value(x):
        jax.debug.print("{}", x)
        return x

    lowered = jax.jit(print_value).lower(np.float32(1)).compiler_ir("hlo")
    line = print_value.__code__.co_firstlineno + 1
    for data in (lowered.as_serialized_hlo_module_proto(), lowered.as_hlo_module().to_string().encode()):
        with pytest.raises(UnsupportedError, match=rf"test_reader\.py:{line}: xla_ffi_python_cpu_callback: host call"):
            load_module(data)


def test_stablehlo_is_sent_to_the_client():
    exported = jax.export.export(jax.jit(jnp.sin))(np.float32(1))
    for data in (exported.mlir_module().encode(), exported.mlir_module_serialized):
        with pytest.raises(UnsupportedError, match=r"StableHLO.*thunkd\[jax\]"):
            load_module(data)


def test_a_client_cannot_use_what_is_internal():
    view = "x = f32[2] parameter(0)\ny = s8[8] view(x)"
    assert parse_entry(view, internal=True).entry.root.opcode == "view"
    with pytest.raises(UnsupportedError, match="unknown opcode"):
        parse_entry(view)
    with pytest.raises(InvalidModuleError, match="while has no attribute 'trip_count'"):
        load_module(EVERY_OPCODE.replace("body=increment", "body=increment, trip_count=9").encode())


@pytest.mark.parametrize(
    "limit",
    [
        {"max_module_bytes": 99},
        {"max_instructions": 9},
        {"max_nesting_depth": 2},
        {"max_rank": 2},
        {"max_array_bytes": 99},
    ],
    ids=str,
)
def test_each_exceeded_limit_is_named_in_the_error(limit):
    for data in (EVERY_OPCODE.encode(), serialize_with_xla(EVERY_OPCODE)):
        with pytest.raises(LimitError, match=next(iter(limit))):
            load_module(data, ModuleLimits(**limit))


def build_nested_calls(depth, call_count):
    levels = ["c0 { x = f32[] constant(0) }"]
    for level in range(depth):
        body = " ".join(f"x{index} = f32[] call(), to_apply=c{level}" for index in range(call_count))
        levels.append(f"c{level + 1} {{ {body} }}")
    return "\n".join(levels)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (build_nested_calls(40, 2), "max_instructions"),
        (build_nested_calls(2000, 1), "max_nesting_depth"),
        ("main { x = " + "(" * 5000, "max_nesting_depth"),
        ("main { x = " + "negate(" * 5000, "max_nesting_depth"),
        ("main " + "{ x = f32[] call(), to_apply=" * 5000, "max_nesting_depth"),
        ("main { x = f32[] parameter(0), sharding=" + "{" * 5000, "max_nesting_depth"),
        ("main { x = f32[0,4611686018427387904] parameter(0) }", "max_array_bytes"),
    ],
    ids=range(7),
)
def test_the_default_limits_reject_small_modules_that_expand_excessively(text, limit):
    with pytest.raises(LimitError, match=limit):
        load_module(text.encode())


def test_a_long_chain_needs_no_recursion():
    chain = "\n".join(f"x{step + 1} = s32[] add(x{step}, x0)" for step in range(5000))
    assert evaluate_module(parse_entry(f"x0 = s32[] parameter(0)\n{chain}"), [np.int32(2)]) == [10002]


def test_backend_config():
    config = (
        rb'{a = [1, -2], b = array<i64: 3, 4>, c = dense<[5]> : tensor<1xi64>, d = {e = "\22x"}, f = 2.5e-01 : f32}'
    )
    assert backend_config.parse_config(config) == {"a": [1, -2], "b": [3, 4], "c": [5], "d": {"e": '"x'}, "f": 0.25}
    assert backend_config.parse_config(b'{"k": 2}') == {"k": 2}
    call = load_module(lower_to_proto(lambda x: jnp.linalg.eigh(x)[0], np.eye(2, dtype=np.float32), platform="cuda"))
    (solver,) = [
        node
        for computation in call.get_computations()
        for node in computation.get_instructions()
        if node.opcode == "custom-call"
    ]
    assert backend_config.parse_config(solver.attrs["backend_config"]) == {"algorithm": 0, "lower": True}
    for malformed in (b"{a = ", b"{a}", b"[1]", b"\xff", b"{a = " + b"[" * 5000):
        with pytest.raises(InvalidModuleError, match="backend_config"):
            backend_config.parse_config(malformed)
