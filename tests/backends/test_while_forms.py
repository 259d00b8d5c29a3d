"""Each form of a loop gives the same results, and the model chooses among them sensibly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.run import assert_matches_evaluator, get_thunks, parse_hlo
from tests.support.selectors import prefer_config
from tests.support.tracing import trace_hlo
from thunkd_server.compiler.compile import compile_module
from thunkd_server.compiler.fusion.configs import WhileConfig, WhileForm
from thunkd_server.executable.target import Target

CONFIGS = [
    WhileConfig(WhileForm.SINGLE_KERNEL),
    *(WhileConfig(WhileForm.COOPERATIVE, count) for count in (1, 2, 4)),
    WhileConfig(WhileForm.GRAPH),
]


def get_form(executable):
    if get_thunks(executable, "while"):
        return WhileForm.GRAPH
    return WhileForm.COOPERATIVE if "cooperative" in executable.kernel_families else WhileForm.SINGLE_KERNEL


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("device", ["sim"])
def test_each_form_matches_the_evaluator(config, device):
    hlo = trace_hlo(lambda x: lax.fori_loop(0, 20, lambda i, x: 3 * x + i, x), np.zeros(2000, np.int32))
    assert get_form(assert_matches_evaluator(hlo, device=device, selector=prefer_config(config))) is config.form


@pytest.mark.parametrize(
    ("step", "size", "form"),
    [
        (jnp.tanh, 2**14, WhileForm.SINGLE_KERNEL),
        (lambda x: jnp.roll(x, 1000) + 1, 2**14, WhileForm.COOPERATIVE),
        (lambda x: jnp.roll(x, 1000) + 1, 2**26, WhileForm.GRAPH),
    ],
)
def test_the_model_fuses_a_loop_only_where_launches_matter(step, size, form):
    hlo = trace_hlo(lambda x: lax.fori_loop(0, 500, lambda _, x: step(x), x), jax.ShapeDtypeStruct((size,), np.float32))
    assert get_form(compile_module(parse_hlo(hlo), Target("sm_90"))) is form
