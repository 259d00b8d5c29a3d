"""Comparators and reducers that build small arrays."""

import numpy as np
import pytest

from tests.support.run import compile_hlo, run_module
from thunkd.errors import UnsupportedError

ADD = "add { p = s32[] parameter(0) q = s32[] parameter(1) ROOT r = s32[] add(p, q) }"
TABLE = np.int32([7, 2, 9, 4])

# Each computes `key` from the scalar `x`; `v` is x + [0, 1, 2, 3].
KEYS = {
    "slice": (
        "squares = s32[4] multiply(v, v) last = s32[1] slice(squares), slice={[3:4]} key = s32[] reshape(last)",
        lambda x: (x + 3) ** 2,
    ),
    "reduce": (
        "squares = s32[4] multiply(v, v) key = s32[] reduce(squares, x), dimensions={0}, to_apply=add",
        lambda x: x + sum((x + offset) ** 2 for offset in range(4)),
    ),
    "dot": (
        "key = s32[] dot(v, s32[4] abs(v)), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        lambda x: sum((x + offset) * abs(x + offset) for offset in range(4)),
    ),
    "lookup": (
        "entry = s32[1] dynamic-slice(table, x), dynamic_slice_sizes={1} key = s32[] reshape(entry)",
        lambda x: TABLE[np.clip(x, 0, 3)],
    ),
    "update": (
        """zeros = s32[2] constant({0, 0}) updated = s32[4] dynamic-update-slice(table, zeros, x)
           key = s32[] reduce(updated, s32[] constant(0)), dimensions={0}, to_apply=add""",
        lambda x: np.int32([13, 11, 9])[np.clip(x, 0, 2)],
    ),
    "movement": (
        """padded = s32[6] pad(v, x), padding=1_1 matrix = s32[2,3] reshape(padded)
           turned = s32[3,2] transpose(matrix), dimensions={1,0} flat = s32[6] reshape(turned)
           weights = s32[6] constant({1, -2, 3, -4, 5, -6})
           key = s32[] dot(flat, weights), lhs_contracting_dims={0}, rhs_contracting_dims={0}""",
        lambda x: x - 2 * (x + 2) + 3 * x - 4 * (x + 3) + 5 * (x + 1) - 6 * x,
    ),
}


def build_sort(key_body):
    return f"""{ADD}
    compute_key {{ x = s32[] parameter(0) table = s32[4] constant({{7, 2, 9, 4}})
      repeated = s32[4] broadcast(x), dimensions={{}} offsets = s32[4] iota(), iota_dimension=0
      v = s32[4] add(repeated, offsets) {key_body} }}
    less {{ a = s32[] parameter(0) b = s32[] parameter(1)
      left = s32[] call(a), to_apply=compute_key right = s32[] call(b), to_apply=compute_key
      ROOT c = pred[] compare(left, right), direction=LT }}
    ENTRY e {{ x = s32[40] parameter(0) ROOT y = s32[40] sort(x), dimensions={{0}}, is_stable=true, to_apply=less }}"""


@pytest.mark.parametrize("name", KEYS)
def test_comparator_that_builds_arrays(name, device):
    key_body, compute_key = KEYS[name]
    x = np.random.default_rng(0).integers(-8, 8, 40).astype(np.int32)
    expected = x[np.argsort(compute_key(x), kind="stable")]
    np.testing.assert_array_equal(run_module(build_sort(key_body), [x], device)[0], expected)


def test_reducer_that_builds_arrays(device):
    hlo = f"""{ADD}
    add_pair {{ a = s32[] parameter(0) b = s32[] parameter(1)
      pair = s32[2] concatenate(s32[1] reshape(a), s32[1] reshape(b)), dimensions={{0}}
      ROOT c = s32[] reduce(pair, s32[] constant(0)), dimensions={{0}}, to_apply=add }}
    ENTRY e {{ x = s32[300] parameter(0)
      ROOT y = s32[] reduce(x, s32[] constant(0)), dimensions={{0}}, to_apply=add_pair }}"""
    assert run_module(hlo, [np.arange(300, dtype=np.int32)], device)[0] == 299 * 150


def test_large_arrays_are_refused_by_name():
    key_body = """many = s32[9000] broadcast(x), dimensions={} steps = s32[9000] iota(), iota_dimension=0
      key = s32[] reduce(s32[9000] xor(many, steps), x), dimensions={0}, to_apply=add"""
    with pytest.raises(UnsupportedError, match="'less' exceed 4096 elements"):
        compile_hlo(build_sort(key_body))
