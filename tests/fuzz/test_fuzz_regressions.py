"""Minimized regression tests for bugs that the fuzzer found."""

import ml_dtypes
import numpy as np
import pytest

from tests.fuzz.compare import check_case
from tests.fuzz.generator import FuzzCase
from tests.support.run import run_module
from thunkd_proto.dtypes import BY_NAME

SUM = "sum { a = s32[] parameter(0) b = s32[] parameter(1) ROOT c = s32[] add(a, b) }"


def check_entry(device, entry, *arrays, header="", computations=SUM):
    check_case(FuzzCase(f"HloModule m{header}\n{computations}\nENTRY main {{ {entry} }}", list(arrays)), device)


def test_padding_adds_nothing_to_a_window(device):
    entry = """x = s32[5] parameter(0) first = s32[] parameter(1)
        ROOT r = s32[10] reduce-window(x, first), window={size=3 pad=2_1 lhs_dilate=2}, to_apply=sum"""
    check_entry(device, entry, np.arange(5, dtype=np.int32), np.int32(100))


def test_a_sum_does_not_overwrite_its_initial_value_while_threads_read_it(device):
    entry = """x = s32[160] parameter(0) first = s32[] parameter(1)
        ROOT r = s32[] reduce(x, first), dimensions={0}, to_apply=sum"""
    check_entry(device, entry, np.arange(160, dtype=np.int32), np.int32(7), header=", buffer_donor={(1, {})}")


@pytest.mark.parametrize("opcode", ["shift-left", "shift-right-logical", "shift-right-arithmetic"])
def test_a_shift_sees_the_high_bits_of_its_amount(device, opcode):
    entry = f"x = u64[2] parameter(0) by = u64[2] parameter(1) ROOT r = u64[2] {opcode}(x, by)"
    check_entry(device, entry, np.uint64([12, 12]), np.uint64([2**32 + 1, 2**63]))


@pytest.mark.parametrize(("dtype", "power"), [(np.int32, 24), (np.int64, 60)])
def test_an_integer_rounds_once_to_bf16(device, dtype, power):
    name, halfway, above = f"s{8 * np.dtype(dtype).itemsize}", 257 << power - 8, 258 << power - 8
    hlo = f"HloModule m ENTRY main {{ x = {name}[3] parameter(0) ROOT r = bf16[3] convert(x) }}"
    (actual,) = run_module(hlo, [np.array([halfway, halfway + 1, -halfway - 1], dtype)], device)
    np.testing.assert_array_equal(actual, np.array([2.0**power, above, -above], np.float32).astype(ml_dtypes.bfloat16))


def test_a_scatter_does_not_read_its_own_results_through_a_broadcast(device):
    entry = """x = s32[200] parameter(0) at = s32[3,1] parameter(1) again = s32[3,200] broadcast(x), dimensions={1}
        ROOT r = s32[200] scatter(x, at, again), update_window_dims={1}, inserted_window_dims={},
          scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum"""
    check_entry(
        device, entry, np.arange(200, dtype=np.int32), np.zeros((3, 1), np.int32), header=", buffer_donor={(0, {})}"
    )


def test_an_update_does_not_read_its_own_results_through_a_broadcast(device):
    entry = """x = s32[5,400] parameter(0) at = s32[] parameter(1) zero = s32[] constant(0)
        top = s32[1,400] slice(x), slice={[0:1],[0:400]} row = s32[400] reshape(top)
        flipped = s32[400] reverse(row), dimensions={0} update = s32[3,400] broadcast(flipped), dimensions={1}
        ROOT r = s32[5,400] dynamic-update-slice(x, update, at, zero)"""
    x = np.arange(2000, dtype=np.int32).reshape(5, 400)
    check_entry(device, entry, x, np.int32(0), header=", buffer_donor={(0, {})}")


@pytest.mark.parametrize(("wide", "narrow"), [("s32", "s8"), ("s32", "s16"), ("f32", "bf16"), ("s64", "s32")])
@pytest.mark.parametrize("width", [65, 129])
def test_storing_the_last_narrow_element_of_a_row_preserves_the_next(wide, narrow, width):
    entry = f"""x = {narrow}[8,200] parameter(0) rows = {wide}[4,{width}] parameter(1) at = s32[] parameter(2)
        squares = {wide}[4,{width}] multiply(rows, rows) more = {wide}[4,{width}] divide(squares, rows)
        update = {narrow}[4,{width}] convert(more) ROOT r = {narrow}[8,200] dynamic-update-slice(x, update, at, at)"""
    x, rows = np.full((8, 200), 7, BY_NAME[narrow].numpy), np.full((4, width), 3, BY_NAME[wide].numpy)
    check_entry("host", entry, x, rows, np.int32(1))


def test_a_running_sum_of_complex_numbers_compiles(device):
    sums = """sums { a = c64[] parameter(0) b = c64[] parameter(1) c = c64[] parameter(2) d = c64[] parameter(3)
        first = c64[] add(a, c) second = c64[] add(b, d) ROOT both = (c64[], c64[]) tuple(first, second) }"""
    entry = """x = c64[56] parameter(0) zero = c64[] constant((0, 0))
        both = (c64[56], c64[56]) reduce-window(x, x, zero, zero), window={size=56 pad=55_0}, to_apply=sums
        ROOT first = c64[56] get-tuple-element(both), index=0"""
    check_entry(device, entry, np.arange(56, dtype=np.complex64) * (1 + 2j), computations=sums)


def test_the_low_byte_of_a_float_is_its_bits_and_not_its_value(device):
    entry = """x = f32[3] parameter(0) y = f32[3] multiply(x, x) bits = s32[3] bitcast-convert(y)
        ROOT low = s8[3] convert(bits)"""
    check_entry(device, entry, np.float32([1, 3, 1.1]))
