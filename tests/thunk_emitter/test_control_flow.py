"""Loops, conditionals and aliased buffers, against the evaluator.

Each case also runs after a serialization round trip and at new addresses.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.run import assert_matches_evaluator, compile_hlo, get_thunks
from tests.support.tracing import make_integer_valued_array, trace_hlo
from thunkd_server.compiler.compile import CompilationObserver, compile_modules
from thunkd_server.executable.stats import compute_stats
from thunkd_server.executable.target import Target
from thunkd_server.hlo.loader import load_module

X, Y = make_integer_valued_array(5, 7), make_integer_valued_array(7, 5).T.copy()


def check_function(function, *arrays, device, donate=()):
    return assert_matches_evaluator(
        trace_hlo(function, *arrays, donate=donate), arrays, device, tolerance=0, reload=True
    )


@pytest.mark.parametrize("taken", [True, False])
def test_if_and_if_else(device, taken):
    def program(taken, x, y):
        updated = lax.cond(taken, lambda x: x.at[1].set(x.sum(0)), lambda x: x, x + 1)
        return updated, lax.cond(taken, lambda x, y: (y, x.T @ y), lambda x, y: (x, y.T @ y), x, y)

    check_function(program, np.bool_(taken), X, Y, device=device)


SWITCH_HLO = """
HloModule case
first { x = f32[5,7] parameter(0) ROOT y = f32[5,7] reverse(x), dimensions={0} }
second { ROOT x = f32[5,7] parameter(0) }
last { x = f32[5,7] parameter(0) ROOT y = f32[5,7] reverse(x), dimensions={1} }
ENTRY main {
  index = s32[] parameter(0)
  x = f32[5,7] parameter(1)
  ROOT chosen = f32[5,7] conditional(index, x, x, x), branch_computations={first, second, last}
}"""


@pytest.mark.parametrize("index", [0, 1, 2, 3, -1])
def test_an_index_out_of_range_takes_the_last_branch(device, index):
    assert_matches_evaluator(SWITCH_HLO, [np.int32(index), X], device, reload=True)


LOOP_BODIES = {
    "swap": lambda i, x, y: (y, x),
    "shift": lambda i, x, y: (y, x + y),
    "same_value_twice": lambda i, x, y: (jnp.roll(x, 1), jnp.roll(x, 1)),
    "stencil": lambda i, x, y: (jnp.roll(x, 1, 0) - jnp.roll(x, 1, 1), y),
    "old_value_is_read_after_an_update": lambda i, x, y: (x.at[i].set(y.sum(0)), x - x.at[i].set(y.sum(0))[::-1]),
    "branch_inside": lambda i, x, y: lax.cond(i % 2 == 0, lambda: (x.at[i].add(y[0]), y), lambda: (y, x)),
    "loop_inside": lambda i, x, y: (lax.fori_loop(0, i, lambda j, x: jnp.roll(x, 1) + y[j], x), y),
}


@pytest.mark.parametrize("trips", [4, 5, None], ids=["even", "odd", "from_data"])
@pytest.mark.parametrize("body", LOOP_BODIES)
def test_loop_state(device, body, trips):
    def program(x, y, count):
        return x, lax.fori_loop(0, trips or count, lambda i, state: LOOP_BODIES[body](i, *state), (x, y))

    check_function(program, X, Y, np.int32(3), device=device)


def test_a_loop_may_never_run(device):
    def program(x, limit):
        return lax.while_loop(lambda x: jnp.abs(x).sum() < limit, lambda x: 2 * x[::-1], x)

    for limit in (0, 500):
        check_function(program, X, np.float32(limit), device=device)


def test_a_counted_stencil_needs_no_copy_in_its_body(device):
    def program(x):
        return lax.fori_loop(0, 7, lambda _, x: jnp.roll(x, 1, 0) - jnp.roll(x, 1, 1), x)

    for loop in get_thunks(check_function(program, X, device=device), "while"):
        assert not any(thunk.kind == "copy" for thunk in loop.walk())


def test_results_that_repeat_or_are_arguments_constants_or_empty(device):
    def program(x, empty):
        y = x + 1
        return y, y, y.ravel(), x, x, Y, empty, jnp.zeros(0)

    check_function(program, X, np.zeros((0, 3), np.float32), device=device)


def test_donated_arguments_are_updated_in_place(device):
    def program(x, y):
        return x.at[2].set(1.0), 2 * y + 1

    executable = check_function(program, make_integer_valued_array(90, 100), Y, device=device, donate=(0, 1))
    assert [entry_buffer.allocation for entry_buffer in executable.results] == [
        entry_buffer.allocation for entry_buffer in executable.arguments
    ]
    assert not get_thunks(executable, "copy")


@pytest.mark.parametrize("program", [lambda x, y: (y, x), lambda x, y: (x[::-1], y + x), lambda x, y: (x, x)])
def test_donated_arguments_that_cannot_simply_be_overwritten(device, program):
    check_function(program, X, Y, device=device, donate=(0, 1))


@pytest.mark.parametrize(
    ("value", "count", "is_memset"),
    [
        (np.float32(1.5), 9, True),
        (np.float16(1.5), 10, True),
        (np.float16(1.5), 9, False),
        (np.int8(-3), 9, True),
        (np.complex64(2 + 2j), 9, True),
        (np.complex64(2), 9, False),
    ],
)
def test_a_fill_with_a_repeating_word_is_a_memset(device, value, count, is_memset):
    executable = check_function(lambda: jnp.full(count, value), device=device)
    assert bool(get_thunks(executable, "memset")) == is_memset


def test_a_gpu_executable_is_one_command_buffer():
    assert [thunk.kind for thunk in compile_hlo(SWITCH_HLO, "sim").thunks.thunks] == ["command_buffer"]


def test_a_group_shares_kernels_and_reports_its_stages():
    class Stages(CompilationObserver):
        seen = ()

        def after_stage(self, name, seconds):
            self.seen += (name,)

    observer, kernel_cache = Stages(), {}
    modules = [load_module(SWITCH_HLO.encode()) for _ in range(2)]
    first, second = compile_modules(modules, Target("sm_90"), observer=observer, kernel_cache=kernel_cache)
    assert compute_stats(first) == compute_stats(second)
    assert set(kernel_cache) == {code.name for code in first.code} == {code.name for code in second.code}
    assert observer.seen == ("passes", "fusion", *("buffers", "lowering", "codegen") * 2)
