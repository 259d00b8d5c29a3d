import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.passes.helpers import (
    ADD,
    count_opcodes,
    get_only_instruction,
    list_opcodes,
    optimize_and_evaluate,
    optimize_and_verify,
    optimize_module,
    parse_entry,
)
from thunkd.errors import InvalidModuleError
from thunkd_server.hlo.evaluator import evaluate_module
from thunkd_server.hlo.loader import load_module

GREATER_EQUAL = "at_least { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = pred[] compare(a, b), direction=GE }"


@pytest.mark.parametrize(
    ("window", "source", "scatters"),
    [
        ("size=2x2 stride=2x2", "4,4", 0),
        ("size=3x3 stride=2x2 pad=1_1x0_1", "5,4", 0),
        ("size=2x1 stride=3x2 pad=2_0x-1_0", "4,4", 0),
        ("size=7x7 pad=1_1x0_0", "5,2", 1),
    ],
)
def test_select_and_scatter(window, source, scatters):
    module = optimize_and_verify(
        f"""x = f32[9,8] parameter(0) g = f32[{source}] parameter(1) init = f32[] parameter(2)
        ROOT r = f32[9,8] select-and-scatter(x, g, init), window={{{window}}}, select=at_least, scatter=add""",
        ADD + GREATER_EQUAL,
    )
    assert count_opcodes(module)["scatter"] == scatters


def test_a_map_that_branches_becomes_a_loop():
    module = optimize_and_verify(
        """x = f32[2,3] parameter(0) p = pred[2,3] parameter(1)
        ROOT r = f32[2,3] map(x, p), dimensions={0,1}, to_apply=f""",
        """yes { a = f32[] parameter(0) ROOT b = f32[] negate(a) } no { a = f32[] parameter(0) ROOT b = f32[] abs(a) }
        f { a = f32[] parameter(0) p = pred[] parameter(1)
          ROOT c = f32[] conditional(p, a, a), true_computation=yes, false_computation=no }""",
    )
    assert count_opcodes(module)["while"] == 1


def test_a_map_of_scalar_code_is_elementwise():
    module = optimize_and_verify(
        "x = f32[2,3] parameter(0) ROOT r = f32[2,3] map(x, x), dimensions={0,1}, to_apply=add", ADD
    )
    assert list_opcodes(module.entry) == ["add"]


def test_a_reducer_that_branches_selects_instead():
    module = optimize_and_verify(
        "x = f32[9] parameter(0) z = f32[] constant(-inf) ROOT r = f32[] reduce(x, z), dimensions={0}, to_apply=larger",
        """same { ROOT a = f32[] parameter(0) }
        larger { a = f32[] parameter(0) b = f32[] parameter(1) p = pred[] compare(a, b), direction=GT
          ROOT c = f32[] conditional(p, a, b), true_computation=same, false_computation=same }""",
    )
    assert list_opcodes(get_only_instruction(module.entry, "reduce").called[0]) == ["compare", "select"]


@pytest.mark.parametrize("reverse", ["false", "true"])
@pytest.mark.parametrize("start", ["c = f32[3] parameter(1)", "c = f32[3] constant({0, 0, 0})"])
@pytest.mark.parametrize(("associative", "becomes"), [("true", "prefix-scan"), ("false", "while")])
def test_scan(associative, becomes, start, reverse):
    module = optimize_and_verify(
        f"""x = f32[3,7] parameter(0) {start} ROOT r = (f32[3,7], f32[3]) scan(x, c), dimensions={{1}}, num_carries=1,
          is_reverse={reverse}, is_associative={associative}, to_apply=step""",
        """step { x = f32[3] parameter(0) c = f32[3] parameter(1) s = f32[3] add(x, c)
        ROOT t = (f32[3], f32[3]) tuple(s, s) }""",
    )
    assert count_opcodes(module)[becomes] == 1


@pytest.mark.parametrize(
    "call",
    [
        "(f32[4,3,2], f32[3], f32[3]) batch-norm-training(x, a, b)",
        "f32[4,3,2] batch-norm-inference(x, a, b, a, v)",
        "(f32[4,3,2], f32[3], f32[3]) batch-norm-grad(x, a, b, v, g)",
    ],
)
def test_batch_norm(call):
    optimize_and_verify(
        f"""x = f32[4,3,2] parameter(0) a = f32[3] parameter(1) b = f32[3] parameter(2) g = f32[4,3,2] parameter(3)
        v = f32[3] abs(b) ROOT r = {call}, epsilon=0.125, feature_index=1""".replace("f32", "f64"),
        rtol=1e-12,
    )


@pytest.mark.parametrize("bits", ["u32[]", "u32[3,5]", "u32[3,4]", "u64[7]", "u8[5,1]", "u16[0]"])
@pytest.mark.parametrize(("algorithm", "words"), [("rng_three_fry", 2), ("rng_philox", 2), ("rng_default", 3)])
def test_random_bits_equal_the_evaluators(algorithm, words, bits):
    optimize_and_verify(
        f"s = u64[{words}] parameter(0) ROOT r = (u64[{words}], {bits}) rng-bit-generator(s), algorithm={algorithm}",
        arrays=[np.uint64([0x123456789ABCDEF, 2**64 - 2, 5][:words])],
    )


@pytest.mark.parametrize(
    ("dtype", "distribution", "mean", "deviation"),
    [
        ("f32", "uniform", 0.5, 1.443),
        ("bf16", "uniform", 0.5, 1.443),
        ("s8", "uniform", 0, 1.414),
        ("f64", "normal", -2, 3),
    ],
)
def test_rng_has_its_distribution(dtype, distribution, mean, deviation):
    (samples,) = optimize_and_evaluate(f"""a = {dtype}[] constant(-2) b = {dtype}[] constant(3)
        ROOT r = {dtype}[20000] rng(a, b), distribution=rng_{distribution}""")
    samples = samples.astype(np.float64)
    np.testing.assert_allclose([samples.mean(), samples.std()], [mean, deviation], atol=0.06)
    assert distribution == "normal" or -2 <= samples.min() <= samples.max() < 3


def test_rng_differs_between_instructions_and_between_iterations():
    state = "(s32[], f32[6])"
    read = f"s = {state} parameter(0) i = s32[] get-tuple-element(s), index=0"
    (_, samples) = optimize_and_evaluate(
        f"""i = s32[] constant(0) x = f32[6] parameter(0) s = {state} tuple(i, x)
        ROOT w = {state} while(s), condition=test, body=body""",
        f"""test {{ {read} n = s32[] constant(6) ROOT c = pred[] compare(i, n), direction=LT }}
        body {{ {read} x = f32[6] get-tuple-element(s), index=1 a = f32[] constant(0) b = f32[] constant(1)
          p = f32[1] rng(a, b), distribution=rng_uniform q = f32[1] rng(a, b), distribution=rng_uniform
          both = f32[2] concatenate(p, q), dimensions={{0}} y = f32[6] dynamic-update-slice(x, both, i)
          two = s32[] constant(2) j = s32[] add(i, two) ROOT r = {state} tuple(j, y) }}""",
        [np.zeros(6, np.float32)],
    )
    assert len(set(samples)) == 6


@pytest.mark.parametrize(
    ("result", "operands", "target"),
    [
        ("f32[3,8]", "x", "Sharding"),
        ("f32[3,8]", "", "AllocateBuffer"),
        ("(f32[3,2], s32[3,2])", "x", "TopK"),
        ("(u32[5], u32[5])", "k, k, u, k", "cu_threefry2x32_ffi"),
    ],
)
def test_custom_calls(result, operands, target):
    optimize_and_verify(f"""x = f32[3,8] parameter(0) k = u32[5] parameter(1) u = u32[5] parameter(2)
        ROOT r = {result} custom-call({operands}), custom_call_target="{target}" """)


@pytest.mark.parametrize("operands", ["", "x", "x, x", "x, x, x, x"])
@pytest.mark.parametrize(
    "target", ["Sharding", "TopK", "ApproxTopK", "cu_lu_pivots_to_permutation", "cu_threefry2x32_ffi"]
)
def test_a_custom_call_of_the_wrong_shape_is_rejected(target, operands):
    entry = f'x = s32[3,8] parameter(0) ROOT r = (f32[9], s8[]) custom-call({operands}), custom_call_target="{target}"'
    with pytest.raises(InvalidModuleError, match=target):
        optimize_module(parse_entry(entry))


def make_ragged_dot(contracting, group_dims):
    dimension_numbers = jax.lax.RaggedDotDimensionNumbers((contracting, ((), ())), [0], group_dims)
    return lambda x, w: jax.lax.ragged_dot_general(x, w, jnp.array([2, 0, 3]), dimension_numbers)


def make_bit_generator(algorithm):
    return lambda: jax.lax.rng_bit_generator(jnp.uint32([1, 2, 2**32 - 2, 2**32 - 1]), (3, 5), algorithm=algorithm)


def make_distinct_array(*shape):
    return np.random.default_rng(1).permutation(np.prod(shape)).reshape(shape).astype(np.float32)


JAX_PROGRAMS = {
    "threefry": (make_bit_generator(jax.lax.RandomAlgorithm.RNG_THREE_FRY),),
    "philox": (make_bit_generator(jax.lax.RandomAlgorithm.RNG_PHILOX),),
    "approx_max_k": (lambda x: jax.lax.approx_max_k(x, 3, reduction_dimension=0), make_distinct_array(9, 2)),
    "approx_min_k": (lambda x: jax.lax.approx_min_k(x, 3), make_distinct_array(2, 9)),
    "pivots": (lambda p: jax.lax.linalg.lu_pivots_to_permutation(p, 6), np.int32([[3, 3, 5, 3], [0, 4, 2, 4]])),
    "ragged rows": (make_ragged_dot(((1,), (1,)), [0]), make_distinct_array(6, 4), make_distinct_array(3, 4, 2)),
    "ragged sum": (make_ragged_dot(((0,), (0,)), []), make_distinct_array(6, 4), make_distinct_array(6, 2)),
    "cumlogsumexp": (lambda x: jax.lax.cumlogsumexp(x, reverse=True), make_distinct_array(7)),
    "nested loops": (
        lambda x: jax.lax.scan(lambda c, r: (jax.lax.fori_loop(0, 3, lambda j, v: v * r[j] + x.sum(), c), c), 1.0, x),
        make_distinct_array(4, 3),
    ),
}


@pytest.mark.parametrize("name", JAX_PROGRAMS)
def test_against_jax(name):
    function, *arrays = JAX_PROGRAMS[name]
    lowered = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))
    module = optimize_module(load_module(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()))
    for actual, expected in zip(
        evaluate_module(module, arrays), jax.tree.leaves(jax.jit(function)(*arrays)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if actual.dtype.kind == "f" else 0)


def test_approximate_top_k_is_exact():
    optimize_and_verify(
        """x = f32[9,2] parameter(0) i = s32[9,2] iota(), iota_dimension=0 a = f32[] constant(-inf)
        b = s32[] constant(-1)
        ROOT r = (f32[3,2], s32[3,2]) custom-call(x, i, a, b), custom_call_target="ApproxTopK",
          called_computations={greater}, backend_config="{reduction_dim = 0 : i64, top_k = 3 : i64}" """,
        """greater { a = f32[] parameter(0) b = f32[] parameter(1) i = s32[] parameter(2) j = s32[] parameter(3)
        ROOT c = pred[] compare(a, b), direction=GT }""",
    )
