"""Loops as libraries write them become one kernel, and agree with the evaluator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from tests.codegen.variants import random_floats
from tests.support.run import assert_matches_evaluator, compile_hlo, get_thunks
from tests.support.tracing import trace_hlo


def integrate_lorenz(starts, time_count=2):
    def compute_derivative(s, _):
        return jnp.array([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])

    return jax.vmap(
        lambda start: odeint(compute_derivative, start, jnp.linspace(0, 0.1, time_count), rtol=1e-5, atol=1e-5)
    )(starts)


def find_newton_roots(a):
    def root(a):
        return lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-4 * a, lambda x: (x + a / x) / 2, a + 1)

    return jax.vmap(root)(jnp.abs(a) + 0.1)


def run_kalman_filters(observations):
    transition = jnp.array([[1.0, 0.1], [0.0, 1.0]])

    def step(state, observation):
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + 0.01 * jnp.eye(2)
        gain = covariance[:, 0] / (covariance[0, 0] + 1)
        return (mean + gain * (observation - mean[0]), covariance - jnp.outer(gain, covariance[0])), mean

    return jax.vmap(lambda series: lax.scan(step, (jnp.zeros(2), jnp.eye(2)), series)[1])(observations)


def run_hmm_forward(log_transitions, log_emissions):
    def step(alpha, emitted):
        return jax.nn.logsumexp(alpha[:, :, None] + log_transitions, 1) + emitted, None

    return lax.scan(step, log_emissions[0], log_emissions[1:])[0]


def run_binary_search(table, queries):
    return jnp.searchsorted(jnp.sort(table), queries, method="scan")


def branch_on_counter(x):
    return lax.fori_loop(0, 50, lambda i, x: lax.cond(i % 3 == 0, lambda: x / 2, lambda: x + 1), x)


def compute_mandelbrot(re, im):
    def escape(c):
        inside = lambda s: (jnp.abs(s[0]) < 2) & (s[1] < 20)  # noqa: E731
        return lax.while_loop(inside, lambda s: (s[0] * s[0] + c, s[1] + 1), (c, 0))[1]

    return jax.vmap(jax.vmap(escape))(re[:, None] + 1j * im)


LOOPS = [
    (integrate_lorenz, random_floats(40, 3)),
    (find_newton_roots, random_floats(70)),
    (run_kalman_filters, random_floats(33, 20)),
    (run_hmm_forward, random_floats(4, 4), random_floats(30, 50, 4)),
    (run_binary_search, random_floats(1000), random_floats(90)),
    (branch_on_counter, random_floats(100)),
    (compute_mandelbrot, random_floats(9), random_floats(13)),
]


@pytest.mark.parametrize("case", LOOPS, ids=lambda case: case[0].__name__)
def test_a_loop_with_independent_partitions_is_one_kernel(case, device):
    function, *arrays = case
    executable = assert_matches_evaluator(trace_hlo(function, *arrays), arrays, device, tolerance=1e-4)
    assert not get_thunks(executable, "while")
    assert sum(kernel.label.startswith("while") for kernel in get_thunks(executable, "kernel")) == 1
    assert not any(kernel.label == "while/cooperative" for kernel in get_thunks(executable, "kernel"))


def test_a_loop_kernel_runs_inside_a_cooperative_kernel():
    starts = random_floats(40, 3)
    executable = assert_matches_evaluator(
        trace_hlo(lambda x: integrate_lorenz(x, 30), starts), [starts], "sim", tolerance=1e-4
    )
    assert not get_thunks(executable, "while")


def test_horizontally_fused_kernels_are_costed_by_the_slices_they_read():
    def relax(u, v, forces):
        def step(state, force):
            return [
                jnp.roll(array, 1) + addend for array, addend in zip(state, (force, force[:2000]), strict=True)
            ], None

        return lax.scan(step, [u, v], forces)[0]

    shapes = [jax.ShapeDtypeStruct(dims, np.float32) for dims in ((3000,), (2000,), (100000, 3000))]
    kernels = get_thunks(compile_hlo(trace_hlo(relax, *shapes), "sim"), "kernel")
    assert "while/cooperative" in [kernel.label for kernel in kernels]
