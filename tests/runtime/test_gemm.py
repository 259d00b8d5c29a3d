import numpy as np
import pytest

from tests.runtime.builder import get_subslice, make_dense_matrix
from tests.support.run import assert_close
from thunkd.errors import UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.executable.thunks import GemmThunk, MatrixLayout, MemsetThunk


def make_integer_valued_array(*dims):
    """Returns integers small enough that their GEMMs are exact in every dtype."""
    return np.random.default_rng(sum(dims)).integers(-3, 4, dims)


def make_operand(build, values, dtype, column_major=False):
    _, rows, columns = values.shape
    if not column_major:
        return make_dense_matrix(build.add_argument(values, dtype.numpy), dtype, rows, columns)
    return MatrixLayout(build.add_argument(values.swapaxes(1, 2), dtype.numpy), dtype, rows * columns, 1, rows)


@pytest.mark.parametrize(
    ("dtype", "result_dtype"),
    [(dtype, dtype) for dtype in (DType.F16, DType.BF16, DType.F32, DType.F64)]
    + [(DType.F16, DType.F32), (DType.BF16, DType.F32)],
)
def test_types_with_bias_and_addend(build, load, graph, dtype, result_dtype):
    batch, m, n, k = 2, 8, 16, 24
    lhs, rhs, addend = (
        make_integer_valued_array(batch, m, k),
        make_integer_valued_array(batch, k, n),
        make_integer_valued_array(batch, m, n),
    )
    bias, out = make_integer_valued_array(n), build.add_output(batch, m, n, dtype=result_dtype)
    gemm = GemmThunk(
        *(make_operand(build, lhs, dtype), make_operand(build, rhs, dtype), make_dense_matrix(out, result_dtype, m, n)),
        *(batch, m, n, k, build.add_temp(1 << 16)),
        addend=make_operand(build, addend, result_dtype),
        bias=build.add_argument(bias, result_dtype.numpy),
    )
    loaded = load(MemsetThunk(out), gemm, graph=graph)
    for _ in range(2):
        assert_close(loaded.run(), [(lhs @ rhs + addend + bias).astype(result_dtype.numpy)], 0)


@pytest.mark.parametrize("column_major", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 1), (0, 0, 1)])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 7), (1, 5, 7), (3, 1, 7), (3, 5, 1)])
def test_layouts(build, load, column_major, m, n, k):
    lhs, rhs = make_integer_valued_array(2, m, k), make_integer_valued_array(2, k, n)
    expected = (lhs @ rhs).swapaxes(1, 2) if column_major[2] else lhs @ rhs
    out = build.add_output(*expected.shape, dtype=DType.F32)
    result = MatrixLayout(out, DType.F32, m * n, *((1, m) if column_major[2] else (n, 1)))
    operands = (
        make_operand(build, lhs, DType.F32, column_major[0]),
        make_operand(build, rhs, DType.F32, column_major[1]),
    )
    loaded = load(GemmThunk(*operands, result, 2, m, n, k, build.add_temp(0)))
    assert_close(loaded.run(), [expected.astype(np.float32)], 0)


def test_misaligned_strided_and_broadcast_operands(build, load):
    full_lhs, rhs = make_integer_valued_array(2, 6, 9), make_integer_valued_array(5, 4)
    buffer, out = build.add_argument(full_lhs, np.float16), build.add_output(2, 3, 4, dtype=DType.F16)
    lhs = MatrixLayout(get_subslice(buffer, 2 * 11, buffer.size - 2 * 11), DType.F16, 54, 9, 1)
    shared = MatrixLayout(build.add_argument(rhs, np.float16), DType.F16, 0, 4, 1)
    loaded = load(GemmThunk(lhs, shared, make_dense_matrix(out, DType.F16, 3, 4), 2, 3, 4, 5, build.add_temp(0)))
    assert_close(loaded.run(), [(full_lhs[:, 1:4, 2:7] @ rhs).astype(np.float16)], 0)


@pytest.mark.parametrize("tf32", [False, True])
def test_only_tf32_may_drop_low_bits(build, load, tf32):
    values = np.full((1, 64, 64), 1 + 2**-20)
    out = build.add_output(64, 64, dtype=DType.F32)
    operands = make_operand(build, values, DType.F32), make_operand(build, np.eye(64)[None], DType.F32)
    (result,) = load(
        GemmThunk(*operands, make_dense_matrix(out, DType.F32, 64, 64), 1, 64, 64, 64, build.add_temp(0), tf32)
    ).run()
    assert set(result.flat) <= ({1, 1 + 2**-20} if tf32 else {1 + 2**-20})


def test_an_integer_gemm_is_rejected_at_load(build, load):
    matrix = make_dense_matrix(build.add_output(2, 2), DType.S32, 2, 2)
    with pytest.raises(UnsupportedError, match="s32 product of 1 x 2 x 2 by 2 x 2"):
        load(GemmThunk(matrix, matrix, matrix, 1, 2, 2, 2, build.add_temp(0)))
