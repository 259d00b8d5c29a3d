"""What JAX cannot be made to emit, or XLA's CPU backend does not compute exactly."""

import jax
import numpy as np
import pytest

from tests.hlo.modules import COMPUTATIONS, EVERY_OPCODE, parse_entry
from thunkd.errors import InvalidArgumentError, UnsupportedError
from thunkd_proto.dtypes import DType
from thunkd_server.hlo import builder
from thunkd_server.hlo.attributes import WindowDimension
from thunkd_server.hlo.evaluator import evaluate_instruction, evaluate_module
from thunkd_server.hlo.loader import load_module


def evaluate_entry(body, *arguments, computations=""):
    text = f"{COMPUTATIONS}{computations}\nENTRY main {{ {body} }}"
    return [result.tolist() for result in evaluate_module(load_module(text.encode(), internal=True), arguments)]


def evaluate_op(opcode, dtype, *values, result_type=None):
    operands = [builder.constant(value, dtype) for value in values]
    instruction = builder.create_instruction(
        opcode, *operands, shape=result_type and operands[0].shape.with_dtype(result_type)
    )
    return evaluate_instruction(instruction, [operand.attrs["literal"] for operand in operands]).tolist()


def test_every_opcode_gives_its_declared_shape():
    module = load_module(EVERY_OPCODE.encode())
    results = evaluate_module(module, [np.eye(4, dtype=np.float32), np.int32(1)])
    declared = [(leaf.dtype.numpy, leaf.dims) for _, leaf in module.entry.root.shape.iter_leaves()]
    assert [(result.dtype, result.shape) for result in results] == declared


def test_arguments_are_flattened_and_checked():
    body = "x = (f32[], token[], (s32[1])) parameter(0)"
    assert evaluate_entry(body, np.float32(1), np.int32([2])) == [1, [2]]
    with pytest.raises(InvalidArgumentError, match=r"must be \(f32\[\], s32\[1\]\)"):
        evaluate_entry(body, np.float32(1), np.int64([2]))


def test_rounding_happens_once():
    assert evaluate_op("fma", DType.F32, 1 + 2**-12, 1 + 2**-12, 2**-80) == 1 + 2**-11 + 2**-23
    assert evaluate_op("fma", DType.F64, [1 + 2**-30, 1e308], [1 - 2**-30, 2], [-1, -1e308]) == [-(2**-60), 1e308]
    assert evaluate_op("convert", DType.F64, 1 + 2**-8 + 2**-40, result_type=DType.BF16) == 1 + 2**-7
    assert evaluate_op("multiply", DType.F32, 2**-140, 0.5) == 2**-141


def test_integer_edge_cases():
    assert evaluate_op("mulhi", DType.S64, [-(2**63), -1], [6, 1]) == [-3, -1]
    assert evaluate_op("mulhi", DType.U8, 255, 255) == 254
    assert evaluate_op("power", DType.S32, [2, 1, -1, -1, 3, 0], [-1, -5, -3, -2, 21, 0]) == [
        0,
        1,
        -1,
        1,
        3**21 % 2**32,
        1,
    ]
    assert evaluate_op("divide", DType.S4, [-8, 7, -7], [-1, 0, 2]) == [-8, -1, -3]
    assert evaluate_op("shift-right-logical", DType.S4, [-1, -1], [1, 4]) == [7, 0]
    assert evaluate_op("count-leading-zeros", DType.U4, [0, 1, 8]) == [4, 3, 0]


def test_stochastic_convert():
    body = "y = s8[3] stochastic-convert(f16[3] constant({1.25, -1.25, 900}), u16[3] constant({16384, 16383, 0}))"
    assert evaluate_entry(body) == [[1, -2, 127]]


def test_a_bitcast_follows_the_layouts_and_a_view_does_not():
    x = "x = s16[2,3]{0,1} constant({{1,2,3},{4,5,6}})"
    assert evaluate_entry(f"{x} y = s16[3,2] bitcast(x)") == [[[1, 4], [2, 5], [3, 6]]]
    assert evaluate_entry(f"{x} y = s32[3] view(x)") == [[0x20001, 0x40003, 0x60005]]


def test_scans():
    step = """step { row = s32[2] parameter(0)  carry = s32[2] parameter(1)
                     next = s32[2] subtract(row, carry)  both = (s32[2], s32[2]) tuple(carry, next) }"""
    body = """x = s32[2,3] constant({{1,2,4},{8,16,32}})  start = s32[2] constant({0,1})
              y = (s32[2,3], s32[2]) scan(x, start), dimensions={1}, num_carries=1, is_reverse=true, to_apply=step"""
    assert evaluate_entry(body, computations=step) == [[[-2, 4, 0], [-15, 31, 1]], [3, 23]]
    prefix = "y = f32[1,5] prefix-scan(f32[1,5] constant({{1,2,4,8,16}})), dimensions={1}, to_apply=sum"
    assert evaluate_entry(prefix) == [[[1, 3, 7, 15, 31]]]
    assert evaluate_entry(f"{prefix}, is_reverse=true") == [[[31, 30, 28, 24, 16]]]


def test_a_gemm_follows_its_strides():
    body = """a = f32[5] constant({9,1,2,3,4})  bias = f32[2] constant({100,200})
              addend = f32[2,2] constant({{1,0},{0,0}})
              y = f32[2,2] product(a, a, addend, bias), batch=1, m=2, n=2, k=2, lhs_offset=1, rhs_offset=1,
                  lhs_strides={0,2,1}, rhs_strides={0,1,2}, result_strides={0,2,1}, has_addend=true, has_bias=true"""
    assert evaluate_entry(body) == [[[106, 211], [111, 225]]]


def test_ragged_dots():
    values = "x = s32[4,1] constant({{1},{2},{3},{4}})  sizes = s32[2] constant({1,2})"
    rows = """w = s32[2,1,1] constant({{{10}},{{100}}})  y = s32[4,1] ragged-dot(x, w, sizes),
              lhs_contracting_dims={1}, rhs_contracting_dims={1}, lhs_ragged_dims={0}, rhs_group_dims={0}"""
    sums = """y = s32[2,1,1] ragged-dot(x, x, sizes),
              lhs_contracting_dims={0}, rhs_contracting_dims={0}, lhs_ragged_dims={0}"""
    assert evaluate_entry(f"{values} {rows}") == [[[10], [200], [300], [0]]]
    assert evaluate_entry(f"{values} {sums}") == [[[[1]], [[13]]]]


def test_batch_norm_and_its_gradient():
    x, gradient = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    scale, offset = np.float32([1, 2, 3]), np.float32([4, 5, 6])
    expected, backward = jax.vjp(lambda x, s, o: (x - x.mean(0)) / (x.var(0) + 0.5) ** 0.5 * s + o, x, scale, offset)

    def batch_norm(kind, shape, *arguments):
        parameters = [f"f32{list(argument.shape)} parameter({n})" for n, argument in enumerate(arguments)]
        return evaluate_entry(
            f"y = {shape} batch-norm-{kind}({', '.join(parameters)}), epsilon=0.5, feature_index=1", *arguments
        )

    triple, statistics = "(f32[5,3], f32[3], f32[3])", (x.mean(0), x.var(0))
    actual = batch_norm("training", triple, x, scale, offset)
    actual += batch_norm("inference", "f32[5,3]", x, scale, offset, *statistics)
    actual += batch_norm("grad", triple, x, scale, *statistics, gradient)
    for actual_array, expected_array in zip(
        actual, [expected, *statistics, expected, *backward(gradient)], strict=True
    ):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)


def test_cholesky_reads_one_triangle():
    upper, failed = evaluate_entry("y = f32[2,2,2] cholesky(f32[2,2,2] constant({{{4,2},{99,10}},{{-1,0},{0,1}}}))")[0]
    assert upper == [[2, 1], [0, 3]]
    assert np.isnan(failed).all()


def test_the_solvers_that_tensorflow_calls():
    a = np.float32([[2, 9], [1, 3]])
    factors, q, values = evaluate_entry(
        """a = f32[2,2] parameter(0)
        qr = (f32[2,2], f32[2]) custom-call(a), custom_call_target="Qr"
        q = f32[2,2] custom-call(qr#0, qr#1), custom_call_target="ProductOfElementaryHouseholderReflectors"
        eigh = (f32[2,2], f32[2]) custom-call(a), custom_call_target="Eigh", backend_config="1,1,15,1e-05"
        all = (f32[2,2], f32[2,2], f32[2]) tuple(qr#0, q, eigh#1)""",
        a,
    )
    np.testing.assert_allclose(q @ np.triu(factors), a, rtol=1e-5)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(a, "L"), rtol=1e-5)


def test_top_k_custom_calls():
    x = "x = f32[4] constant({3,9,1,9})  at = s32[4] iota(), iota_dimension=0"
    assert evaluate_entry(f'{x} y = (f32[2], s32[2]) custom-call(x), custom_call_target="TopK"') == [[9, 9], [1, 3]]
    first = """first { a = f32[] parameter(0)  b = f32[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
                       order = pred[] compare(a, b), direction=LT }"""
    approximate = """y = (f32[2], s32[2]) custom-call(x, at, f32[] constant(inf), s32[] constant(-1)),
        custom_call_target="ApproxTopK", called_computations={first}, backend_config={reduction_dim = 0 : i64}"""
    assert evaluate_entry(f"{x} {approximate}", computations=first) == [[1, 3], [2, 0]]


def test_a_computation_that_is_not_elementwise_runs_element_by_element():
    doubled = """doubled { a = f32[] parameter(0)  twice = f32[2] broadcast(a)
                           b = f32[] reduce(twice, f32[] constant(0)), dimensions={0}, to_apply=sum }"""
    assert evaluate_entry("y = f32[2] map(f32[2] constant({1,5})), to_apply=doubled", computations=doubled) == [[2, 10]]


def test_windows_against_their_definition():
    rng = np.random.default_rng(0)
    reducers = parse_entry("x = f32[] call(f32[] constant(0), f32[] constant(0)), to_apply=sum").entry.root.called
    for _ in range(300):
        size, stride, base, spacing = rng.integers(1, 7, 4).tolist()
        dim = WindowDimension(size, stride, *rng.integers(-3, 9, 2).tolist(), base, spacing)
        x, init = 2 ** np.arange(rng.integers(12), dtype=np.float32), np.float32(0.5)
        instruction = builder.create_instruction(
            "reduce-window", *map(builder.constant, (x, init)), called=reducers, window=(dim,)
        )
        padded_values = {dim.low + input_index * base: value for input_index, value in enumerate(x)}
        expected = [
            init + sum(padded_values.get(output_index * stride + tap * spacing, 0) for tap in range(size))
            for output_index in range(instruction.shape.size)
        ]
        assert evaluate_instruction(instruction, [x, np.asarray(init)]).tolist() == expected, dim


def test_large_windows_and_sorts():
    x = np.random.default_rng(0).integers(-9, 9, 100_000).astype(np.float32)
    head = "x = f32[100000] parameter(0)  y = f32[100000]"
    window = "reduce-window(x, f32[] constant(0)), window={size=100000 pad=99999_0}, to_apply=sum"
    assert evaluate_entry(f"{head} {window}", x) == [x.cumsum().tolist()]
    assert evaluate_entry(f"{head} sort(x), dimensions={{0}}, to_apply=less", x) == [sorted(x.tolist())]


def test_collectives_need_one_device():
    assert evaluate_entry("y = f32[1] collective-permute(f32[1] constant({3})), source_target_pairs={}") == [[0]]
    module = parse_entry("y = f32[] all-reduce(f32[] constant(3)), replica_groups={{0,1}}, to_apply=sum")
    with pytest.raises(UnsupportedError, match="one device"):
        evaluate_module(module, [])
