"""Sums of narrow floats equal the f64 sum rounded once. The terms are small integers, so f32 adds them exactly."""

import numpy as np
import pytest

from tests.support.run import compile_hlo, parse_hlo, run_module
from thunkd_proto.dtypes import BY_NAME
from thunkd_server.hlo.evaluator import evaluate_module

ADDITIONS = {
    "plain": "ROOT c = T[] add(a, b)",
    "upcast": "ROOT c = T[] convert(f32[] add(f32[] convert(a), f32[] convert(b)))",
    "called": "ROOT c = T[] call(a, b), to_apply={ p = T[] parameter(0) q = T[] parameter(1) ROOT r = T[] add(p, q) }",
}
HELPERS = """
at_least { a = T[] parameter(0) b = T[] parameter(1) ROOT c = pred[] compare(a, b), direction=GE }
add_and_count { a = T[] parameter(0) m = s32[] parameter(1) b = T[] parameter(2) n = s32[] parameter(3)
  ROOT c = (T[], s32[]) tuple(T[] add(a, b), s32[] add(m, n)) }
step { x = T[] parameter(0) carry = T[] parameter(1) c = T[] add(carry, x) ROOT t = (T[], T[]) tuple(c, c) }
"""
SCATTER = "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"

# Each case is the dimensions of x, the entry's instructions, and the f64 reference.
CASES = {
    "whole": ((20000,), "ROOT y = T[] reduce(x, zero), dimensions={0}, to_apply=add", np.sum),
    "rows": ((3, 5000), "ROOT y = T[3] reduce(x, zero), dimensions={1}, to_apply=add", lambda x: x.sum(1)),
    "columns": ((5000, 5), "ROOT y = T[5] reduce(x, zero), dimensions={0}, to_apply=add", lambda x: x.sum(0)),
    "two_axes": ((70, 3, 70), "ROOT y = T[3] reduce(x, zero), dimensions={0,2}, to_apply=add", lambda x: x.sum((0, 2))),
    "variadic": (
        (9000,),
        """pair = (T[], s32[]) reduce(x, s32[9000] convert(x), zero, s32[] constant(0)), dimensions={0},
             to_apply=add_and_count
           ROOT y = T[] get-tuple-element(pair), index=0""",
        np.sum,
    ),
    "window": (
        (6000,),
        "ROOT y = T[2] reduce-window(x, zero), window={size=3000 stride=3000}, to_apply=add",
        lambda x: x.reshape(2, 3000).sum(1),
    ),
    "cumulative": (
        (5000,),
        "ROOT y = T[5000] reduce-window(x, zero), window={size=5000 pad=4999_0}, to_apply=add",
        np.cumsum,
    ),
    "scan": (
        (3000,),
        """pair = (T[3000], T[]) scan(x, zero), dimensions={0}, num_carries=1, is_associative=true, to_apply=step
           ROOT y = T[3000] get-tuple-element(pair), index=0""",
        np.cumsum,
    ),
    "scatter": (
        (3000, 2),
        f"""indices = s32[3000] broadcast(s32[] constant(0)), dimensions={{}}
            start = T[1,2] broadcast(zero), dimensions={{}}
            ROOT y = T[1,2] scatter(start, indices, x), {SCATTER}, to_apply=add""",
        lambda x: x.sum(0, keepdims=True),
    ),
    "select_and_scatter": (
        (2000,),
        """peak = T[1] broadcast(zero), dimensions={}
           ROOT y = T[1] select-and-scatter(peak, x, zero), window={size=2000 pad=1999_1999}, select=at_least,
             scatter=add""",
        lambda x: x.sum(keepdims=True),
    ),
}


def build_module(name, body, addition="plain"):
    combiner = f"add {{ a = T[] parameter(0) b = T[] parameter(1) {ADDITIONS[addition]} }}"
    return f"{combiner} {HELPERS} ENTRY e {{ zero = T[] constant(0)\n{body} }}".replace("T[", f"{name}[")


def assert_rounds_once(hlo, arrays, exact, device):
    for (actual,) in (run_module(hlo, arrays, device), evaluate_module(parse_hlo(hlo), arrays)):
        np.testing.assert_array_equal(actual.astype(np.float64), exact.astype(actual.dtype).astype(np.float64))


def check_case(case, name, device, addition="plain"):
    dims, body, compute_reference = CASES[case]
    x = np.random.default_rng(0).integers(0, 4, dims).astype(np.float64)
    hlo = build_module(name, f"x = T{list(dims)} parameter(0)\n{body}", addition)
    assert_rounds_once(hlo, [x.astype(BY_NAME[name].numpy)], compute_reference(x), device)


@pytest.mark.parametrize("name", ["bf16", "f16", "f8e5m2"])
@pytest.mark.parametrize("case", CASES)
def test_long_sums_round_once(case, name, device):
    check_case(case, name, device)


@pytest.mark.parametrize("addition", ["upcast", "called"])
def test_other_forms_of_addition_round_once(addition, device):
    check_case("window", "bf16", device, addition)


def test_folded_sum_rounds_once(device):
    x = np.tile([1.0, 3.0, 3.0], 333)
    literal = ", ".join(map(str, x))
    body = f"x = T[999] constant({{{literal}}}) ROOT y = T[] reduce(x, zero), dimensions={{0}}, to_apply=add"
    assert_rounds_once(build_module("bf16", body), [], x.sum(), device)


def test_sum_in_a_loop_rounds_once(device):
    hlo = """
    add { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }
    condition { s = (s32[], bf16[4,400], bf16[4]) parameter(0) i = s32[] get-tuple-element(s), index=0
      ROOT c = pred[] compare(i, s32[] constant(9)), direction=LT }
    body { s = (s32[], bf16[4,400], bf16[4]) parameter(0) i = s32[] get-tuple-element(s), index=0
      x = bf16[4,400] get-tuple-element(s), index=1
      total = bf16[4] reduce(x, bf16[] constant(0)), dimensions={1}, to_apply=add
      ROOT t = (s32[], bf16[4,400], bf16[4]) tuple(s32[] add(i, s32[] constant(1)), bf16[4,400] negate(x), total) }
    ENTRY e { x = bf16[4,400] parameter(0) zeros = bf16[4] broadcast(bf16[] constant(0)), dimensions={}
      start = (s32[], bf16[4,400], bf16[4]) tuple(s32[] constant(0), x, zeros)
      end = (s32[], bf16[4,400], bf16[4]) while(start), condition=condition, body=body
      ROOT y = bf16[4] get-tuple-element(end), index=2 }"""
    x = np.random.default_rng(0).integers(0, 200, (4, 400)).astype(np.float64)
    assert_rounds_once(hlo, [x.astype(BY_NAME["bf16"].numpy)], x.sum(1), device)


def test_sparse_scatter_rounds_once_and_widens_only_its_windows(device):
    body = f"""table = T[4000,16] parameter(0) indices = s32[200] parameter(1) x = T[200,16] parameter(2)
      ROOT y = T[4000,16] scatter(table, indices, x), {SCATTER}, to_apply=add"""
    rng, bfloat16 = np.random.default_rng(0), BY_NAME["bf16"].numpy
    table, x = (rng.integers(0, 200, dims).astype(np.float64) for dims in ((4000, 16), (200, 16)))
    indices = rng.choice(np.int32([-1, 0, 7, 3999, 4000]), 200)
    exact, is_inside = table.copy(), (indices >= 0) & (indices < 4000)
    np.add.at(exact, indices[is_inside], x[is_inside])
    hlo = build_module("bf16", body)
    assert_rounds_once(hlo, [table.astype(bfloat16), indices, x.astype(bfloat16)], exact, device)
    scratch_bytes = sum(each.size for each in compile_hlo(hlo, device).allocations if each.kind == "scratch")
    assert 0 < scratch_bytes < table.size * 2
