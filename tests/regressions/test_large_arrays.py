"""Arrays of more than 2^31 elements need 64-bit indices. Smaller ones must use 32-bit index arithmetic."""

import contextlib
import re

import numpy as np
import pytest

from tests.support.run import compile_hlo, get_device, parse_hlo, upload_array
from thunkd_server.compiler.compile import compile_module
from thunkd_server.executable.target import Target

ROWS, COLUMNS = 32_771, 65_537
SIZE = ROWS * COLUMNS
NONZERO_INPUTS = {0: 1, 2**31 - 1: 2, 2**31: 4, 2**31 + 77: 8, SIZE - 1: 16}
"""Values by row-major linear index. All other elements are zero."""

NONZERO_INDICES = np.array([divmod(index, COLUMNS) for index in NONZERO_INPUTS], np.int32)
LAST_ROW = np.int32(ROWS - 1)

# Each has the array x, and may have a second argument.
OPERATIONS = {
    "loop": "ROOT r = u8[{rows},{columns}] add(x, x)",
    "reverse": "ROOT r = u8[{rows},{columns}] reverse(x), dimensions={{0,1}}",
    "transpose": "ROOT r = u8[{columns},{rows}] transpose(x), dimensions={{1,0}}",
    "reduce_rows": "z = u8[] constant(0) ROOT r = u8[{rows}] reduce(x, z), dimensions={{1}}, to_apply=sum",
    "reduce_columns": "z = u8[] constant(0) ROOT r = u8[{columns}] reduce(x, z), dimensions={{0}}, to_apply=sum",
    "reduce_all": "z = u8[] constant(0) ROOT r = u8[] reduce(x, z), dimensions={{0,1}}, to_apply=sum",
    "gather": """at = s32[5,2] parameter(1) ROOT r = u8[5] gather(x, at), offset_dims={{}},
        collapsed_slice_dims={{0,1}}, start_index_map={{0,1}}, index_vector_dim=1, slice_sizes={{1,1}}""",
    "dynamic_slice": """at = s32[] parameter(1) z = s32[] constant(0)
        ROOT r = u8[1,{columns}] dynamic-slice(x, at, z), dynamic_slice_sizes={{1,{columns}}}""",
    "update": """at = s32[] parameter(1) z = s32[] constant(0) v = u8[1,2] constant({{{{7, 9}}}})
        ROOT r = u8[{rows},{columns}] dynamic-update-slice(x, v, at, z)""",
    "scatter": """at = s32[5,2] parameter(1) v = u8[5] constant({{100, 101, 102, 103, 104}})
        ROOT r = u8[{rows},{columns}] scatter(x, at, v), update_window_dims={{}}, inserted_window_dims={{0,1}},
        scatter_dims_to_operand_dims={{0,1}}, index_vector_dim=1, to_apply=sum""",
}


def format_module(name, rows=ROWS, columns=COLUMNS):
    return f"""HloModule m
        sum {{ a = u8[] parameter(0) b = u8[] parameter(1) ROOT c = u8[] add(a, b) }}
        ENTRY main {{ x = u8[{rows},{columns}] parameter(0) {OPERATIONS[name].format(rows=rows, columns=columns)} }}"""


def sum_by_output_index(get_output_index):
    """Sums NONZERO_INPUTS by the linear index that `get_output_index(row, column)` returns."""
    sums = {}
    for index, value in NONZERO_INPUTS.items():
        target = get_output_index(*divmod(index, COLUMNS))
        sums[target] = sums.get(target, 0) + value
    return sums


NONZERO_RESULTS = {
    "loop": ([], {index: 2 * value for index, value in NONZERO_INPUTS.items()}),
    "reverse": ([], {SIZE - 1 - index: value for index, value in NONZERO_INPUTS.items()}),
    "transpose": ([], sum_by_output_index(lambda row, column: column * ROWS + row)),
    "reduce_rows": ([], sum_by_output_index(lambda row, column: row)),
    "reduce_columns": ([], sum_by_output_index(lambda row, column: column)),
    "reduce_all": ([], {0: sum(NONZERO_INPUTS.values())}),
    "gather": ([NONZERO_INDICES], dict(enumerate(NONZERO_INPUTS.values()))),
    "dynamic_slice": ([LAST_ROW], {COLUMNS - 1: NONZERO_INPUTS[SIZE - 1]}),
    "update": ([LAST_ROW], NONZERO_INPUTS | {SIZE - COLUMNS: 7, SIZE - COLUMNS + 1: 9}),
    "scatter": ([NONZERO_INDICES], {index: value + 100 + n for n, (index, value) in enumerate(NONZERO_INPUTS.items())}),
}


@pytest.fixture(scope="module")
def marked():
    host = get_device("host")
    memory, zeros = host.allocate(SIZE), bytes(1 << 22)
    for start in range(0, SIZE, len(zeros)):
        host.write(memory, start, memoryview(zeros)[: SIZE - start])
    for index, value in NONZERO_INPUTS.items():
        host.write(memory, index, memoryview(bytes([value])))
    yield memory
    host.free(memory)


def read_nonzero_elements(host, memory):
    elements, buffer = {}, np.empty(1 << 20, np.uint8)
    for start in range(0, memory.size, buffer.size):
        chunk = buffer[: memory.size - start]
        host.read(memory, start, chunk.data)
        if chunk.max():
            elements |= {start + int(index): int(chunk[index]) for index in np.flatnonzero(chunk)[:10]}
    return elements


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_host_reaches_every_element(marked, name):
    host, (others, expected) = get_device("host"), NONZERO_RESULTS[name]
    program, arguments = host.load(compile_hlo(format_module(name))), [upload_array(host, array) for array in others]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(program.unload)
        (result,) = program.launch([marked, *arguments])
        for memory in (result, *arguments):
            cleanup.callback(host.free, memory)
        host.synchronize()
        assert read_nonzero_elements(host, result) == expected


def compile_to_ptx(hlo):
    return "".join(code.ptx for code in compile_module(parse_hlo(hlo), Target("sm_90")).code)


# Below 2^32 elements, LLVM may prove that part of an index fits an unsigned 32-bit register.
LARGE_ROW_COUNT = 70_001
STRIDE = rf"[^;]*\b({LARGE_ROW_COUNT}|{COLUMNS})\b"
# Widening an index, scaling it by a power of two and adding it to an address do not count.
WIDE_INDEX_ARITHMETIC = re.compile(
    rf"\b(mul\.lo|mul\.hi|mad\.lo|div|rem|shr|setp\.\w+)\.[su]64|\b(mul|mad)\.wide\.[su]32{STRIDE}"
)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_gpu_indexes_a_large_array_in_64_bits(name):
    ptx = compile_to_ptx(format_module(name, rows=LARGE_ROW_COUNT))
    assert WIDE_INDEX_ARITHMETIC.search(ptx)
    assert not re.search(rf"\b(mul|mad)\.lo\.[su]32{STRIDE}", ptx)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_gpu_indexes_a_smaller_array_in_32_bits(name):
    assert not WIDE_INDEX_ARITHMETIC.search(compile_to_ptx(format_module(name, rows=ROWS // 2)))
