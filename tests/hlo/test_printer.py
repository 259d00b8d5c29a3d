"""The HLO printer, and the fingerprint, which a print and parse round trip must preserve."""

import numpy as np
import pytest

from tests.hlo.modules import EVERY_OPCODE, parse_entry, serialize_with_xla
from thunkd_proto.dtypes import DType
from thunkd_server.hlo import builder
from thunkd_server.hlo.fingerprint import compute_fingerprint, get_computation_key
from thunkd_server.hlo.ir import Computation, Module, OpMetadata
from thunkd_server.hlo.loader import load_module
from thunkd_server.hlo.printer import print_module


def test_both_readers_read_what_is_printed():
    module = load_module(EVERY_OPCODE.encode())
    text = print_module(module)
    assert print_module(load_module(text.encode())) == text
    assert compute_fingerprint(load_module(text.encode())) == compute_fingerprint(module)
    assert compute_fingerprint(load_module(serialize_with_xla(text))) == compute_fingerprint(module)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.bits], ids=str)
def test_constants_round_trip_bitwise(dtype):
    data = np.random.default_rng(0).integers(0, min(256, 2**dtype.bits), 3000 * dtype.itemsize, np.uint8)
    data[: 16 * dtype.itemsize] |= data.max()  # NaNs, with a sign and a payload
    literal = data.view(dtype.numpy).reshape(3, 10, 100)
    text = print_module(Module(Computation((), builder.constant(literal))))
    assert load_module(text.encode()).entry.root.attrs["literal"].tobytes() == literal.tobytes()


def test_names_and_metadata_are_escaped():
    first, second = builder.constant(1, DType.S32), builder.constant(2, DType.S32)
    first.name = second.name = "1 }\n= é"
    first.metadata = OpMetadata('a"}, b\\\n', "é.py", 3)
    module = Module(Computation((), builder.create_instruction("add", first, second), "ENTRY {"), "a, b")
    reparsed = load_module(print_module(module).encode())
    assert compute_fingerprint(reparsed) == compute_fingerprint(module)
    assert reparsed.entry.root.operands[0].metadata == first.metadata


def test_large_constants_can_be_left_out():
    assert "constant({...})" in print_module(parse_entry("x = s32[3] constant({1,2,3})"), max_constant_size=2)


def test_the_fingerprint_ignores_names_order_metadata_and_dead_code():
    plain = parse_entry("a = f32[2] parameter(0)\nb = f32[2] abs(a)\nc = f32[2] negate(a)\nd = f32[2] add(b, c)")
    annotated = parse_entry("""
        x = f32[2]{0} parameter(0), metadata={op_name="x" source_file="f.py" source_line=1}
        z = f32[2] negate(x)
        y = f32[2] abs(x)
        ROOT w = f32[2] add(y, z)
        unused = f32[2] sine(w)""")
    assert compute_fingerprint(plain) == compute_fingerprint(annotated)
    assert get_computation_key(plain.entry) == get_computation_key(annotated.entry)
    # Bundles are looked up by fingerprint, so it may not change from release to release.
    assert compute_fingerprint(plain) == "df6bb4739f30afd6b47c673f9b69f4eec7baf2f8314d805e316fc709057c98cf"


def test_the_fingerprints_of_attributes_and_shardings_are_those_of_format_1():
    sharded = """HloModule m, num_partitions=2
ENTRY main {
  x = f32[4] parameter(0), sharding={devices=[2]0,1}
  ROOT y = (f32[4]) tuple(x), sharding={{replicated}}
}"""
    assert [compute_fingerprint(load_module(text.encode())) for text in (EVERY_OPCODE, sharded)] == [
        "5a4880c1c032d9732fff4d83d2e9523bfbd294053edb8dd80fdf21c6b2297130",
        "80451e5705aca177302e77cc1a24de7e82d282dd2924a170afc769b4ca1d1a6f",
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("subtract(e30, e1)", "subtract(e1, e30)"),
        ("zero = f32[] constant(0)", "zero = f32[] constant(-0)"),
        ("ROOT total = f32[] add", "ROOT total = f32[] multiply"),
        (", type=TOTALORDER", ""),
        (", operand_precision={highest,highest}", ""),
        (" rhs_reversal=1", ""),
        ("value = f32[4,4]", "value = f32[4,4]{0,1}"),
        ("{increment, same}", "{same, increment}"),
        ("lower = true", "lower = false"),
        (", buffer_donor={ (1, {}) }", ""),
        ("T(1,0)", ""),
    ],
)
def test_the_fingerprint_covers_the_semantics(before, after):
    changed = load_module(EVERY_OPCODE.replace(before, after).encode())
    assert compute_fingerprint(changed) != compute_fingerprint(load_module(EVERY_OPCODE.encode()))
