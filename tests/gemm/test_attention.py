import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gemm import attention
from tests.gemm.programs import trace_with_shapes
from tests.support.run import assert_matches_evaluator, get_thunks, make_random_arguments, parse_hlo

FORMULATIONS = [
    attention.attend_unmasked,
    attention.attend_causal,
    attention.attend_additive_mask,
    attention.attend_sliding_window,
    attention.attend_with_bias,
    attention.attend_with_dropout,
    attention.attend_merged_heads,
    attention.attend_normalize_last,
    attention.attend_log_softmax,
]


@pytest.fixture
def dtype(device):
    """At these sizes f32 would not go to the tensor cores."""
    return "float32" if device == "host" else "bfloat16"


def count_attention_kernels(executable):
    return sum(thunk.label.startswith("attention") for thunk in get_thunks(executable, "kernel"))


def list_unfused_dots(executable):
    return [thunk.label for thunk in executable.thunks.walk() if thunk.label.startswith(("matrix", "dot"))]


@pytest.mark.parametrize("attend", [*FORMULATIONS, attention.attend_padded_rows, attention.attend_grouped_queries])
def test_every_formulation_is_one_kernel(device, dtype, attend):
    executable = assert_matches_evaluator(attention.trace_forward(attend, dtype), device=device)
    assert (count_attention_kernels(executable), list_unfused_dots(executable)) == (1, [])


@pytest.mark.parametrize("attend", FORMULATIONS)
def test_gradients_store_no_scores(device, dtype, attend):
    executable = assert_matches_evaluator(attention.trace_gradient(attend, dtype, length=70, depth=16), device=device)
    assert list_unfused_dots(executable) == []


def test_gradient_of_grouped_queries(device, dtype):
    """Two of its dots are in f32, and so must be large enough for TF32."""
    executable = assert_matches_evaluator(
        attention.trace_gradient(attention.attend_grouped_queries, dtype, 260, depth=64, heads=4), device=device
    )
    assert list_unfused_dots(executable) == []


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 17, "keys": 67, "depth": 5, "width": 3},
        {"queries": 129, "keys": 256, "depth": 80, "width": 24},
        {"queries": 256, "keys": 256, "depth": 128, "heads": 1},
        {"queries": 200, "keys": 16, "depth": 16},
    ],
)
def test_ragged_sizes(device, dtype, sizes):
    assert (
        count_attention_kernels(
            assert_matches_evaluator(attention.trace_forward(attention.attend_causal, dtype, **sizes), device=device)
        )
        == 1
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types_on_the_host(dtype):
    assert (
        count_attention_kernels(
            assert_matches_evaluator(attention.trace_gradient(attention.attend_causal, dtype, length=70))
        )
        == 3
    )


@pytest.mark.parametrize("attend", [attention.attend_causal, attention.attend_additive_mask])
@pytest.mark.parametrize(
    ("operand", "time", "value"),
    [(2, 290, np.inf), (1, 290, np.nan), (1, 0, -1e36), (0, 3, np.inf)],
    ids=["infinite late value", "late NaN key", "score below the mask's", "infinite query"],
)
def test_masked_tiles_are_computed_when_they_affect_the_result(device, dtype, attend, operand, time, value):
    hlo = attention.trace_forward(attend, dtype, 300, 300, depth=16, heads=1)
    arrays = make_random_arguments(parse_hlo(hlo))
    arrays[0] = abs(arrays[0])
    arrays[operand][0, time, 0, 0] = value
    assert_matches_evaluator(hlo, arrays, device=device)


def test_masked_tiles_are_skipped(simulator):
    """A sliding window leaves each block few unmasked tiles.

    For masked tiles it reads only the values, to check them.
    """
    requests = []
    for attend in (attention.attend_unmasked, attention.attend_sliding_window):
        with simulator.configured(count_sectors=True):
            simulator.reset_counters()
            assert_matches_evaluator(
                attention.trace_forward(attend, "bfloat16", 640, 640, depth=64, heads=1), device="sim"
            )
            requests.append(simulator.counters.sector_requests)
    assert requests[1] < 0.8 * requests[0]


def test_scores_that_are_a_result_are_stored(device, dtype):
    def attend(q, k, v):
        weights = jax.nn.softmax(q @ k.T)
        return weights, weights @ v

    assert (
        count_attention_kernels(
            assert_matches_evaluator(trace_with_shapes(attend, dtype, *[(40, 16)] * 3), device=device)
        )
        == 0
    )


def test_values_that_depend_on_the_softmax(device, dtype):
    def attend(q, k, v):
        scores = q @ k.T / 4
        return jax.nn.softmax(scores) @ jnp.cumsum(v * scores.max(-1)[:, None], 0)

    assert_matches_evaluator(trace_with_shapes(attend, dtype, *[(40, 16)] * 3), device=device)
