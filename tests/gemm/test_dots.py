import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.gemm.programs import einsum, trace_with_shapes
from tests.support.run import assert_matches_evaluator, parse_hlo


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn"])
@pytest.mark.parametrize("sizes", [{"m": 80, "n": 144, "k": 112}, {"m": 67, "n": 35, "k": 141}], ids=["even", "odd"])
def test_every_layout(device, subscripts, dtype, sizes):
    assert_matches_evaluator(einsum(subscripts, dtype, **sizes), device=device)


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        ("float64", None),
        ("float16", None),
        ("float16", "float32"),
        ("float8_e4m3fn", "float32"),
        ("int8", None),
        ("int8", "int32"),
        ("uint16", None),
        ("int64", None),
        ("bool", None),
        ("complex64", None),
    ],
)
def test_every_type(device, dtype, result):
    assert_matches_evaluator(einsum("mk,kn->mn", dtype, result, m=37, n=40, k=24), device=device)


@pytest.mark.parametrize(
    ("subscripts", "sizes"),
    [
        ("bmk,bkn->bmn", {"b": 5, "m": 20, "n": 24, "k": 12}),
        ("mbk,nbk->bmn", {"b": 3, "m": 40, "n": 36, "k": 16}),
        ("akml,lnkc->amnc", {"a": 3, "m": 7, "n": 5, "c": 6, "k": 4, "l": 9}),
        ("bmk,bkn->bmn", {"b": 700, "m": 3, "n": 3, "k": 3}),
        ("km,kn->mn", {"m": 5, "n": 3, "k": 40000}),
        ("mk,kn->mn", {"m": 600, "n": 2, "k": 10}),
        ("mk,kn->mn", {"m": 2, "n": 600, "k": 10}),
    ],
)
def test_unusual_shapes(device, subscripts, sizes):
    assert_matches_evaluator(einsum(subscripts, **sizes), device=device)


def test_several_blocks_in_every_direction_on_the_host():
    assert_matches_evaluator(einsum("mk,nk->mn", m=331, n=300, k=700))


@pytest.mark.parametrize("subscripts", ["k,kn->n", "mk,k->m", "bk,kbn->bn", "mbk,kb->bm", "k,k->"])
def test_a_matrix_times_a_vector_is_a_reduction(device, subscripts):
    executable = assert_matches_evaluator(einsum(subscripts, "bfloat16", b=3, m=50, n=70, k=90), device=device)
    assert not any("dot" in thunk.label for thunk in executable.thunks.walk())


def test_operands_and_epilogue_share_the_kernel(device):
    def layer(x, h, w, bias, residual):
        hidden = jnp.concatenate([x[1:, ::2], -h], -1) @ w.T + bias
        return hidden, jax.nn.relu(hidden) + residual

    executable = assert_matches_evaluator(
        trace_with_shapes(layer, "float32", (51, 48), (50, 16), (72, 40), (72,), (50, 72)), device=device
    )
    assert sum(thunk.kind == "kernel" for thunk in executable.thunks.walk()) == 1


def test_gathered_rows(device):
    def embed(table, keys, w):
        return table[(keys * 9).astype(jnp.int32)] @ w

    assert_matches_evaluator(trace_with_shapes(embed, "float32", (30, 32), (45,), (32, 24)), device=device)


def test_stacked_weights_in_a_loop(device):
    def layers(x, stacked):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w / 8),) * 2, x, stacked)

    assert_matches_evaluator(trace_with_shapes(layers, "float32", (20, 48), (3, 48, 48)), device=device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "complex64"])
@pytest.mark.parametrize("subscripts", ["km,akn->man", "klbm,nlbk->bmn"])
def test_a_sum_of_a_few_terms_needs_no_tiles(device, subscripts, dtype):
    executable = assert_matches_evaluator(einsum(subscripts, dtype, a=5, b=3, m=3, n=301, k=2, l=2), device=device)
    assert not any("dot" in thunk.label for thunk in executable.thunks.walk())


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "km,nk->mn"])
@pytest.mark.parametrize("depth", [1302, 77])
def test_bytes_of_the_full_range_on_the_host(subscripts, dtype, depth):
    hlo = einsum(subscripts, dtype, "int32", m=29, n=83, k=depth)
    shapes = [parameter.shape for parameter in parse_hlo(hlo).entry.parameters]
    assert_matches_evaluator(
        hlo, [np.random.default_rng(0).integers(0, 256, shape.dims).astype(dtype) for shape in shapes]
    )
