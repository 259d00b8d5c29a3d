"""Compares thunkd.jax.jit with jax.jit, using a real server."""

import collections
import dataclasses
import gc
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunkd
import thunkd.jax
from tests.service.servers import Server, wait_until

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: jax.Array
    power: int = dataclasses.field(metadata={"static": True})


def assert_matches_jax(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(actual_leaf, thunkd.jax.Array)
        assert jax.typeof(actual_leaf) == jax.typeof(expected_leaf)
        if jnp.issubdtype(expected_leaf.dtype, jax.dtypes.prng_key):
            actual_leaf, expected_leaf = jax.random.key_data(actual_leaf), jax.random.key_data(expected_leaf)
        np.testing.assert_allclose(
            np.asarray(actual_leaf, np.complex128), np.asarray(expected_leaf, np.complex128), rtol=2e-6
        )


CALLS = {
    "pytrees": (lambda t: {"b": Pair(t["x"][0] * 2, None), "a": [t["x"][1]]}, [{"x": (X, X + 1), "y": None}], {}),
    "custom node": (lambda layer: Layer(layer.weights**layer.power, 1), [Layer(X, 2)], {}),
    "keywords": (lambda x, *, z, a: x * z - a, [X], {"z": X, "a": X[0]}),
    "keywords named as ours": (lambda self, path: self - path, [], {"self": X, "path": X[0]}),
    "python scalars": (lambda a, b, c, d: (a + 1, b * 2, ~c, d * d), [1, 2.5, True, 1j], {}),
    "weak types": (lambda x, scale: x * scale, [X.astype(jnp.bfloat16), 0.5], {}),
    "64-bit inputs narrow": (lambda x, n: (x * 2, n + 1), [X.astype(np.float64), np.int64(3)], {}),
    "strided": (lambda x: x + 1, [X.T[::-1]], {}),
    "unused": (lambda a, b, c: b + 1, [X, X * 2, X * 3], {}),
    "passed through": (lambda x: (x, x, 7), [X], {}),
    "closed over": (lambda x: x @ jnp.asarray(X).T + X[:, 0], [X], {}),
    "no arguments": (lambda: jnp.arange(3), [], {}),
    "no results": (lambda x: None, [X], {}),
    "empty": (lambda x: (x + 1, x.sum()), [X[:0]], {}),
    "raw key": (lambda key: jax.random.uniform(key, (4,)), [np.array([0, 7], np.uint32)], {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_jax_gives(jit, name):
    function, args, kwargs = CALLS[name]
    assert_matches_jax(jit(function)(*args, **kwargs), jax.jit(function)(*args, **kwargs))


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_keys_go_in_and_come_out(jit, implementation):
    def advance(key):
        return jax.random.split(key)[1]

    key, jitted = jax.random.key(7, impl=implementation), jit(advance)
    assert_matches_jax(jitted(jitted(key)), advance(advance(key)))
    assert jax.random.key_impl(jitted(key)) == implementation
    assert jax.random.bits(jitted(key)) == jax.random.bits(advance(key))
    assert jax.device_get({"key": jitted(key)})["key"] == advance(key)
    assert pickle.loads(pickle.dumps(jitted(key))) == advance(key)
    with pytest.raises(TypeError, match="key_data"):
        np.asarray(jitted(key))


def test_gradients_of_integers(jit):
    gradient = jit(jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True))(X, np.ones(3, np.int32))
    assert np.asarray(gradient[1]).dtype == jax.dtypes.float0
    assert jit(lambda x, zero: (x, zero))(X, np.asarray(gradient[1]))[1].shape == (3,)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "how"}, {"static_argnums": [1, 2]}])
def test_static_arguments_by_position_or_name(jit, options):
    function = jit(lambda x, how, unused=None: getattr(x, how)(), **options)
    assert (function(X, "sum"), function(X, how="max"), function(x=X, how="min")) == (15, 5, 0)


def test_static_arguments_that_are_equal_but_of_other_types(jit):
    function = jit(lambda x, n: jnp.asarray(n), static_argnums=-1)
    assert [function(X, n).dtype for n in (1, True, 1.0)] == [np.int32, np.bool_, np.float32]


def test_one_compile_for_each_signature(jit, server):
    traces = []

    @jit
    def double(x):
        traces.append(x.shape)
        return x * 2

    with ThreadPoolExecutor(4) as threads:
        assert all(np.array_equal(result, X * 2) for result in threads.map(double, [X] * 8))
    compile_count = server.get_metric("requests_total", rpc="Compile")
    for equivalent_input in (X + 1, X.astype(np.float64), jnp.asarray(X), double(X)):
        double(equivalent_input).block_until_ready()
    assert (traces, server.get_metric("requests_total", rpc="Compile")) == ([(2, 3)], compile_count)
    double(X[0])
    double.clear_cache()
    double(X)
    assert traces == [(2, 3), (3,), (2, 3)]


def test_settings_are_part_of_the_signature(jit):
    third = jit(lambda x: x / 3)
    assert third(1.0).dtype == np.float32
    with jax.enable_x64(True):
        result = third(1.0)
    assert float(result) == 1 / 3


def test_large_constants_are_not_uploaded_on_every_call(jit, server):
    table = np.arange(1 << 17, dtype=np.float32)
    local, remote = jnp.asarray(2 * table), jit(lambda x: 3 * x)(table)
    look_up = jit(lambda unused, index: jnp.take(table, index) + local[index] + jnp.take(remote, index))
    assert [look_up(X, index) for index in (1, 2)] == [6, 12]
    before = server.get_metric("requests_total", rpc="Put")
    assert look_up(X, 3) == 18
    assert server.get_metric("requests_total", rpc="Put") == before


def test_donation(jit):
    step = jit(lambda unused, state, x: state + x, donate_argnames="state")
    local = jnp.asarray(X)
    for _ in range(3):
        first = step(0, local, X)
    assert step.executable(0, X, X).donated == (0,)
    assert np.array_equal(first, 2 * X)
    second = step(0, first, X)
    assert np.array_equal(second, 3 * X)
    assert first.is_deleted() and not second.is_deleted()
    assert repr(first) == "Array(float32[2,3], deleted)"
    for action in (np.asarray, jnp.sin, lambda array: step(0, array, X)):
        with pytest.raises(thunkd.InvalidArgumentError, match="donated"):
            action(first)


def test_a_loop_transfers_only_its_batch(jit, client, server):
    step = jit(lambda state, frozen, batch: state + frozen * batch.sum(), donate_argnums=0)
    state, frozen = thunkd.jax.device_put(np.zeros(1 << 17, np.float32), client=client), jnp.ones(1 << 17)

    def count_transfers():
        state.block_until_ready()
        return [server.get_metric("requests_total", rpc=rpc) for rpc in ("Put", "Fetch")]

    for _ in range(2):
        state = step(state, frozen, X)
    before = count_transfers()
    for _ in range(10):
        state = step(state, frozen, X)
    assert count_transfers() == before
    assert np.all(np.asarray(state) == 12 * 15)


def test_the_device_copy_is_freed_with_its_local_array(jit, server):
    total, local = jit(jnp.sum), jnp.ones(1 << 20)
    assert [float(total(local)) for _ in range(3)] == [1 << 20] * 3
    wait_until(lambda: server.get_metric("device_memory_bytes") >= 1 << 22)
    del local
    gc.collect()
    wait_until(lambda: server.get_metric("device_memory_bytes") < 1 << 22)


def test_decorators_and_methods(client):
    class Scaler:
        @thunkd.jax.jit(client=client, static_argnums=0)
        def scale(self, x):
            """Doubles."""
            return x * 2

    assert np.array_equal(Scaler().scale(X), X * 2)
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Doubles.")
    assert Scaler.scale.eval_shape(None, X).shape == (2, 3)


@pytest.mark.filterwarnings("error")
def test_nested_functions_are_one_module(jit):
    inner = jit(lambda x: (x * x).sum())
    remote = jit(lambda: X)()
    assert np.array_equal(jit(lambda x: jax.grad(inner)(x) + remote)(X), 3 * X)


def test_under_another_transformation_it_runs_locally_and_warns(jit):
    with pytest.warns(UserWarning, match="runs here"):
        assert jax.grad(jit(lambda x: x * x))(3.0) == 6
    with jax.disable_jit():
        assert jit(lambda x: 1 if x > 0 else -1)(2.0) == 1


def test_invalid_calls_raise_jax_errors(jit):
    with pytest.raises(TypeError, match="at path how"):
        jit(lambda x, how: x)(X, "sum")
    with pytest.raises(ValueError, match="Non-hashable static"):
        jit(lambda x, axes: x, static_argnums=1)(X, [0])
    with pytest.raises(thunkd.InvalidArgumentError, match="name of one of the server's"):
        jit(abs, device=jax.devices()[0])
    with pytest.raises(OverflowError):
        jit(lambda n: n)(1 << 40)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jit(lambda x: 1 if x else 0)(1.0)


def test_callbacks_and_refs_are_rejected(jit):
    def print_in_loop(x):
        return jax.lax.fori_loop(0, 2, lambda i, x: jax.debug.print("{}", i) or x, x)

    with pytest.raises(thunkd.UnsupportedError, match=r"debug_\w+ at .*test_jit.py:\d+"):
        jit(print_in_loop)(X)
    reference = jax.new_ref(jnp.zeros(3))
    with pytest.raises(thunkd.UnsupportedError, match="Ref"):
        jit(lambda ref: ref[...])(reference)
    with pytest.raises(thunkd.UnsupportedError, match="Ref"):
        jit(lambda: reference[...])()


def test_a_timeout_stops_a_run(jit):
    infinite_loop = jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jnp.sin, x), timeout=0.05)
    with pytest.raises(thunkd.DeadlineExceededError):
        float(infinite_loop(1.0))


def test_a_saved_module_is_served_from_a_bundle(tmp_path):
    def function(x, unused, *, power):
        return x**power

    thunkd.jax.jit(function, static_argnames="power").save(
        tmp_path / "cube.pb", jax.ShapeDtypeStruct(X.shape, X.dtype), 0, power=3
    )
    command = [sys.executable, "-m", "thunkd_server.cli.main", "prebuild", "cube.pb"]
    subprocess.run([*command, "--target", "host", "--output", "bundle"], cwd=tmp_path, check=True)
    with Server(tmp_path, "--bundle", tmp_path / "bundle", "--no-compile") as server, server.connect() as client:
        assert np.array_equal(thunkd.jax.jit(function, client=client, static_argnames="power")(X, 0, power=3), X**3)
        assert np.array_equal(client.prebuilt("cube")(X)[0], X**3)


def test_local_arrays_are_sent_again_after_a_restart(tmp_path):
    local = jnp.asarray(X)
    with Server(tmp_path) as first, first.connect() as client:
        double = thunkd.jax.jit(lambda x: 2 * x, client=client)
        lost = [double(local).block_until_ready() for _ in range(3)][-1]
        first.send_signal(signal.SIGKILL)
        wait_until(lambda: "lost" in repr(lost.buffer))
        with Server(tmp_path, listen=first.address):
            assert np.array_equal(double(local), 2 * X)
            with pytest.raises(thunkd.DeviceLostError):
                double(lost)
