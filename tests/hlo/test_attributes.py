"""Valid modules give the right values, or are refused as unsupported, both as text and as protos."""

import itertools

import numpy as np
import pytest
from jaxlib import _hlo

from tests.support.run import parse_hlo, run_module
from thunkd.errors import LimitError, UnsupportedError
from thunkd_proto.dtypes import BY_NAME

COMPARISONS = {"LT": np.less, "LE": np.less_equal, "EQ": np.equal, "NE": np.not_equal, "GT": np.greater}


@pytest.fixture(params=["text", "proto"])
def encode_module(request):
    def encode(body):
        text = f"HloModule m\nENTRY e {{\n{body}\n}}"
        module = _hlo.hlo_module_from_text(text)
        return text if request.param == "text" else module.as_serialized_hlo_module_proto()

    return encode


def can_xla_parse_weak_order():
    body = "a = f32[] parameter(0) ROOT c = pred[] compare(a, a), direction=LT, order=WEAK"
    try:
        _hlo.hlo_module_from_text(f"HloModule m\nENTRY e {{ {body} }}")
    except RuntimeError:
        return False
    return True


@pytest.mark.skipif(not can_xla_parse_weak_order(), reason="this jaxlib predates order=WEAK")
@pytest.mark.parametrize("name", ["f32", "bf16", "f64"])
def test_weak_order_has_one_zero_and_one_nan(name, encode_module, device):
    values = np.array([-np.inf, -1, -0.0, 0.0, np.inf, np.nan, -np.nan]).astype(BY_NAME[name].numpy)
    ranks = np.array([0, 1, 2, 2, 3, 4, 4])
    left, right = np.array(list(itertools.product(range(7), repeat=2))).T
    lines = [f"{each} = pred[49] compare(a, b), direction={each}, order=WEAK" for each in COMPARISONS]
    body = (
        f"a = {name}[49] parameter(0) b = {name}[49] parameter(1) {' '.join(lines)} ROOT t = tuple(LT, LE, EQ, NE, GT)"
    )
    actual = run_module(encode_module(body), [values[left], values[right]], device)
    np.testing.assert_array_equal(actual, [compare(ranks[left], ranks[right]) for compare in COMPARISONS.values()])


@pytest.mark.parametrize("accuracy", ["{mode=highest}", "{tolerance={atol=0,rtol=0,ulps=1}}"])
def test_result_accuracy_is_met(accuracy, encode_module, device):
    x = np.linspace(-3, 3, 4001, dtype=np.float32)
    body = f"x = f32[4001] parameter(0) ROOT y = f32[4001] tanh(x), result_accuracy={accuracy}"
    expected = np.tanh(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(run_module(encode_module(body), [x], device)[0], expected)


def test_f64_algorithm_accumulates_in_f64(encode_module, device):
    body = """x = f32[2] parameter(0) y = f32[2] parameter(1)
      ROOT z = f32[] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}, algorithm=dot_f64_f64_f64"""
    x, y = np.float32([4097, 4099]), np.float32([4097, -4095])
    assert run_module(encode_module(body), [x, y], device)[0] == 4097 * 4097 - 4099 * 4095


def test_asynchronous_pair_and_inferred_tuple(encode_module):
    body = """x = f32[2] parameter(0) start = (f32[2], f32[2], u32[]) copy-start(x) y = f32[2] copy-done(start)
      z = negate(y) ROOT pair = tuple(y, z)"""
    assert np.array(run_module(encode_module(body), [np.float32([1, 2])])).tolist() == [[1, 2], [-1, -2]]


UNSUPPORTED_BODIES = {
    "result_accuracy": "x = f64[2] parameter(0) y = f64[2] sine(x), result_accuracy={tolerance={atol=0,rtol=0,ulps=1}}",
    "window": 'x = f32[6] parameter(0) y = f32[4] custom-call(x), window={size=3}, custom_call_target="f"',
    "literal": 'y = f32[] custom-call(), custom_call_target="f", literal=f32[] 1',
    "control-predecessors": """x = f32[2] parameter(0) n = f32[2] negate(x)
        y = f32[2] custom-call(x), custom_call_target="f", custom_call_has_side_effect=true,
          api_version=API_VERSION_TYPED_FFI, control-predecessors={n}""",
    "has_dynamic_root": """x = f32[2] parameter(0) source = s32[1] parameter(1)
        y = f32[2] collective-broadcast(x, source), replica_groups={{0,1}}, has_dynamic_root=true""",
    "buffer": """x = f32[2] parameter(0)
        y = b(f32[2]) custom-call(x), custom_call_target="Pin", output_to_operand_aliasing={{}: (0, {})}""",
    "asynchronous start": """x = f32[2] parameter(0) start = (f32[2], f32[2], u32[]) copy-start(x)
        wrapped = ((f32[2], f32[2], u32[])) tuple(start)""",
    "slice_sizes": """x = f32[4] parameter(0) i = s32[] parameter(1) at = (s32[]) tuple(i)
        y = f32[4] collective-permute(x, x, at, at), source_target_pairs={{0,1}}, slice_sizes={{2}}""",
}


@pytest.mark.parametrize("name", UNSUPPORTED_BODIES)
def test_valid_modules_are_refused_by_name(name, encode_module):
    module = encode_module(UNSUPPORTED_BODIES[name])
    with pytest.raises(UnsupportedError, match=name):
        parse_hlo(module)


def test_an_unknown_header_key_is_refused():
    with pytest.raises(UnsupportedError, match="new_semantics"):
        parse_hlo("HloModule m, new_semantics=true\nENTRY e { x = f32[] parameter(0) }")


def test_inferred_tuples_cannot_grow_exponentially():
    doubling = " ".join(f"t{level + 1} = tuple(t{level}, t{level})" for level in range(40))
    with pytest.raises((UnsupportedError, LimitError), match="tuple"):
        parse_hlo(f"ENTRY e {{ t0 = f32[] parameter(0) {doubling} }}")
