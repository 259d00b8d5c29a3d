"""A result does whatever a jax.Array of the same value does."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunkd
import thunkd.jax

X = np.arange(6, dtype=np.float32).reshape(2, 3)

OPERATIONS = {
    "repr": repr,
    "str": str,
    "numpy": lambda a: (np.asarray(a), np.asarray(a, np.int8), np.sin(a), np.mean(a), np.stack([a, a])),
    "numpy on the left": lambda a: X + a,
    "jnp": lambda a: (jnp.tanh(a), jnp.asarray(a), jnp.array([a, a]), jnp.concatenate([a, X]), jnp.zeros_like(a)),
    "lax": lambda a: jax.lax.add(a, a),
    "jax on the left": lambda a: jnp.ones(3) - a,
    "operators": lambda a: (a + a, 1 - a, -a, a @ a.T, a > 2, a == a, a**2, abs(a)),
    "indexing": lambda a: (a[1], a[:, ::2], a.at[0].set(9), list(a)),
    "methods": lambda a: (a.sum(axis=0), a.reshape(-1), a.astype(int), a.tolist(), a.tobytes()),
    "jit": lambda a: (jax.jit(jnp.cos)(a), jax.jit(lambda: a * 2)(), jax.jit(lambda: a)()),
    "jit, called again": lambda a: [jnp.cos(a) for _ in range(3)],
    "transformations": lambda a: (jax.vmap(jnp.sum)(a), jax.grad(lambda a: (a * a).sum())(a)),
    "transfers": lambda a: (jax.device_get(a), jax.device_put(a), np.from_dlpack(a)),
    "shards": lambda a: (a.is_fully_addressable, a.addressable_shards[0].data),
    "copies": lambda a: (pickle.loads(pickle.dumps(a)), copy.deepcopy(a), copy.copy(a)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_match_jax_array(client, name):
    actual = OPERATIONS[name](thunkd.jax.device_put(X, client=client))
    expected = OPERATIONS[name](jnp.asarray(X))
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(actual_leaf, jax.Array) == isinstance(expected_leaf, jax.Array)
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)


def test_scalars(client):
    half, two = thunkd.jax.device_put((0.5, 2), client=client)
    assert (float(half), int(two), bool(half), half.item(), "abc"[two], f"{half:.2f}") == (
        0.5,
        2,
        True,
        0.5,
        "c",
        "0.50",
    )
    assert repr(half) == repr(jnp.asarray(0.5))
    assert (half * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(TypeError):
        len(half)


def test_only_reading_fetches_and_only_once(client, server):
    before = server.get_metric("requests_total", rpc="Fetch")
    array = jax.block_until_ready(thunkd.jax.device_put(X, client=client))
    assert (array.shape, array.dtype, array.ndim, array.size, array.nbytes, len(array)) == (
        (2, 3),
        X.dtype,
        2,
        6,
        24,
        2,
    )
    assert isinstance(array, jax.Array) and jax.eval_shape(jnp.sum, array).shape == ()
    assert server.get_metric("requests_total", rpc="Fetch") == before
    assert np.array_equal(array, array * 1)
    assert server.get_metric("requests_total", rpc="Fetch") == before + 1


def test_the_fetched_copy_cannot_be_changed(client):
    array = thunkd.jax.device_put(X, client=client)
    np.array(array)[0] = 9
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(array)[0] = 9
    assert np.array_equal(array, X)


def test_delete(client):
    array = thunkd.jax.device_put(X, client=client)
    assert array.sum() == 15
    array.delete()
    assert array.is_deleted()
    with pytest.raises(thunkd.InvalidArgumentError, match="released"):
        array.sum()
