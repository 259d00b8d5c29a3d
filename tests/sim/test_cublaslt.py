"""The fake cuBLASLt, through nvmath's bindings."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from nvmath.bindings import cublasLt as lt

from tests.sim.harness import Buffer, CudaError, capture_graph, cuda, simulator, upload_array

TYPE_CODES = {np.dtype(np.float32): 0, np.dtype(ml_dtypes.bfloat16): 14}
COMPUTE_F32, COMPUTE_TF32 = 68, 77


def set_attributes(setter, descriptor, enumeration, values):
    for name, value in values.items():
        value = np.array(value)
        setter(descriptor, enumeration[name], value.ctypes.data, value.nbytes)


class Matmul:
    """D = A B for NumPy arrays of [batch, row, column], stored with columns contiguous."""

    def __init__(self, a, b, compute=COMPUTE_F32, operation=(), layout=(), preference=()):
        (batch, m, _), n = a.shape, b.shape[2]
        self.a, self.b, self.d = (
            upload_array(a.swapaxes(1, 2)),
            upload_array(b.swapaxes(1, 2)),
            Buffer((batch, n, m), a.dtype),
        )
        self.workspace = Buffer(4096, np.uint8)
        self.handle, self.operation = lt.create(), lt.matmul_desc_create(compute, 0)
        set_attributes(lt.matmul_desc_set_attribute, self.operation, lt.MatmulDescAttribute, dict(operation))
        self.layouts = []
        for _, columns, rows in (self.a.shape, self.b.shape, self.d.shape, self.d.shape):
            self.layouts.append(lt.matrix_layout_create(TYPE_CODES[a.dtype], rows, columns, rows))
            values = {"BATCH_COUNT": np.int32(batch), "STRIDED_BATCH_OFFSET": np.int64(rows * columns), **dict(layout)}
            set_attributes(lt.matrix_layout_set_attribute, self.layouts[-1], lt.MatrixLayoutAttribute, values)
        preference_handle, values = (
            lt.matmul_preference_create(),
            {"MAX_WORKSPACE_BYTES": np.uint64(4096), **dict(preference)},
        )
        set_attributes(lt.matmul_preference_set_attribute, preference_handle, lt.MatmulPreferenceAttribute, values)
        self.found, count = np.zeros(1, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        problem = self.handle, self.operation, *self.layouts, preference_handle
        lt.matmul_algo_get_heuristic(*problem, 1, self.found.ctypes.data, count.ctypes.data)
        self.scalars = np.array([1, 0], np.float32)
        cuda.CtxSynchronize()

    def enqueue(self, stream=0, **addresses):
        pointers = {name: addresses.get(name, getattr(self, name).address) for name in ("a", "b", "d", "workspace")}
        alpha, (a, b, c, d) = self.scalars.ctypes.data, self.layouts
        matrices = pointers["a"], a, pointers["b"], b, alpha + 4, pointers["d"], c, pointers["d"], d
        lt.matmul(
            self.handle,
            self.operation,
            alpha,
            *matrices,
            self.found.ctypes.data,
            pointers["workspace"],
            4096,
            int(stream),
        )
        return self

    def result(self):
        return self.d.get().swapaxes(1, 2)


@pytest.fixture
def factors():
    random = np.random.default_rng(0)
    return [random.integers(-9, 9, shape).astype(np.float32) for shape in ((3, 8, 12), (3, 12, 4))]


def test_strided_batch_with_bias(factors):
    bias = np.arange(8, dtype=np.float32)
    operation = {"EPILOGUE": np.uint32(lt.Epilogue.BIAS), "BIAS_POINTER": np.uint64(upload_array(bias).address)}
    assert_array_equal(Matmul(*factors, operation=operation).enqueue().result(), np.matmul(*factors) + bias[:, None])
    assert simulator.counters.library_calls == 1


@pytest.mark.parametrize(("compute", "expected"), [(COMPUTE_F32, 1 + 2**-12), (COMPUTE_TF32, 1)])
def test_tf32_rounds_the_operands(compute, expected):
    a, b = np.full((1, 1, 1), 1 + 2**-12, np.float32), np.ones((1, 1, 1), np.float32)
    assert Matmul(a, b, compute).enqueue().result() == expected


def test_relu_loses_nan():
    a = np.full((1, 1, 1), np.nan, np.float32)
    assert Matmul(a, a, operation={"EPILOGUE": np.uint32(lt.Epilogue.RELU)}).enqueue().result() == 0


@pytest.mark.parametrize(("schemes", "expected"), [(lt.ReductionScheme.MASK, 0), (lt.ReductionScheme.COMPUTE_TYPE, 1)])
def test_split_k_may_round_partial_sums(schemes, expected):
    a, b = np.zeros((1, 1, 512), ml_dtypes.bfloat16), np.ones((1, 512, 1), ml_dtypes.bfloat16)
    a[0, 0, [0, 1, -1]] = 1024, 1, -1024
    assert Matmul(a, b, preference={"REDUCTION_SCHEME_MASK": np.uint32(schemes)}).enqueue().result() == expected


def test_pointer_arrays(factors):
    matmul = Matmul(*factors, layout={"BATCH_MODE": np.int32(lt.BatchMode.POINTER_ARRAY)})

    def upload_pointers(buffer, order, offset=0):
        return upload_array(np.array(order, np.uint64) * (buffer.nbytes // 3) + buffer.address + offset).address

    other_pointers = {"b": upload_pointers(matmul.b, [0, 1, 2]), "d": upload_pointers(matmul.d, [0, 1, 2])}
    assert_array_equal(
        matmul.enqueue(a=upload_pointers(matmul.a, [2, 1, 0]), **other_pointers).result(), factors[0][::-1] @ factors[1]
    )
    with pytest.raises(CudaError, match="misaligned"):
        matmul.enqueue(a=upload_pointers(matmul.a, [0, 0, 0], 4), **other_pointers).result()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"layout": {"LD": np.int64(1)}}, "leading dimension"),
        ({"layout": {"BATCH_COUNT": np.int64(3)}}, "has 4 bytes"),
        ({"operation": {"TRANSA": np.int32(1)}}, "do not match"),
        ({"compute": 70}, "combination of types"),
        ({"layout": {"BATCH_MODE": np.int32(1)}, "operation": {"EPILOGUE": np.uint32(4)}}, "pointer arrays"),
        ({"layout": {"ORDER": np.int32(1), "LD": np.int64(12)}, "operation": {"EPILOGUE": np.uint32(4)}}, "row-major"),
    ],
)
def test_invalid_problems_are_rejected(factors, settings, reason):
    with pytest.raises(lt.cuBLASLtError, match=reason):
        Matmul(*factors, **settings)


def test_alignment_is_assumed_unless_stated(factors):
    shifted = upload_array(np.concatenate(([np.float32(0)], factors[0].swapaxes(1, 2).ravel()))).address + 4
    matmul = Matmul(*factors)
    with pytest.raises(lt.cuBLASLtError, match="A aligned to 16"):
        matmul.enqueue(a=shifted)
    with pytest.raises(lt.cuBLASLtError, match="workspace must be aligned"):
        matmul.enqueue(workspace=matmul.workspace.address + 16)
    matmul = Matmul(*factors, preference={"MIN_ALIGNMENT_A_BYTES": np.uint32(4)})
    assert_array_equal(matmul.enqueue(a=shifted).result(), np.matmul(*factors))


@pytest.mark.parametrize("reason", ["unwritten", "out of bounds", "overlaps"])
def test_faults(factors, reason):
    matmul = Matmul(*factors)
    addresses = {
        "unwritten": {"a": Buffer(factors[0].shape, np.float32).address},
        "out of bounds": {"a": matmul.a.address + 16},
        "overlaps": {"d": matmul.a.address},
    }
    with pytest.raises(CudaError, match=reason):
        matmul.enqueue(**addresses[reason]).result()


def test_a_capture_records_host_scalars_by_value(factors, stream):
    matmul = Matmul(*factors)
    executable = cuda.GraphInstantiate(capture_graph(stream, lambda: matmul.enqueue(stream)), 0)
    matmul.scalars[0] = 5
    cuda.GraphLaunch(executable, 0)
    assert_array_equal(matmul.result(), np.matmul(*factors))
