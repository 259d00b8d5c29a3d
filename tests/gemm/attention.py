"""Attention as different libraries write it. Queries, keys and values are [batch, time, head, head dimension]."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.gemm.programs import trace_with_shapes


def _compute_scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.promote_types(q.dtype, jnp.float32)) * q.shape[-1] ** -0.5


def _apply_weights(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _make_causal_mask(q, k):
    return jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)


def attend_unmasked(q, k, v):
    return _apply_weights(jax.nn.softmax(_compute_scores(q, k)), v)


def attend_causal(q, k, v):
    return _apply_weights(jax.nn.softmax(jnp.where(_make_causal_mask(q, k), _compute_scores(q, k), -1e30)), v)


def attend_additive_mask(q, k, v):
    return _apply_weights(jax.nn.softmax(_compute_scores(q, k) + jnp.where(_make_causal_mask(q, k), 0.0, -jnp.inf)), v)


def attend_sliding_window(q, k, v):
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    return _apply_weights(
        jax.nn.softmax(jnp.where((distance >= 0) & (distance < 40), _compute_scores(q, k), -jnp.inf)), v
    )


def attend_with_bias(q, k, v):
    bias = np.random.default_rng(0).standard_normal((q.shape[2], q.shape[1], k.shape[1]), np.float32)
    return _apply_weights(jax.nn.softmax(5 * jnp.tanh(_compute_scores(q, k) / 5) + bias), v)


def attend_with_dropout(q, k, v):
    weights = jax.nn.softmax(_compute_scores(q, k))
    keep_mask = np.random.default_rng(0).random(weights.shape) < 0.8
    return _apply_weights(jnp.where(keep_mask, weights / 0.8, 0), v)


def attend_merged_heads(q, k, v):
    """Batched matrix products, with the softmax in the operands' own type."""
    batch, _, heads, depth = q.shape
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(batch * heads, x.shape[1], -1) for x in (q, k, v))
    scores = (q @ k.mT / depth**0.5).reshape(batch, heads, q.shape[1], -1)
    return jax.nn.softmax(scores).reshape(batch * heads, q.shape[1], -1) @ v


def attend_normalize_last(q, k, v):
    """Also adds each row's logsumexp, and differentiates through the maximum."""
    scores = _compute_scores(q, k)
    row_max = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - row_max)
    row_sum = weights.sum(-1, keepdims=True)
    return (
        _apply_weights(weights, v) / row_sum.transpose(0, 2, 1, 3) + (row_max + jnp.log(row_sum)).transpose(0, 2, 1, 3)
    ).astype(q.dtype)


def attend_padded_rows(q, k, v):
    """The first rows are fully masked, and their weights are zero rather than NaN."""
    return _apply_weights(
        jax.nn.softmax(_compute_scores(q, k), where=jnp.tri(q.shape[1], k.shape[1], -5, dtype=bool)), v
    )


def attend_log_softmax(q, k, v):
    return _apply_weights(jnp.exp(jax.nn.log_softmax(_compute_scores(q, k))), v)


def attend_grouped_queries(q, k, v):
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)


def trace_forward(attend, dtype, queries=150, keys=150, depth=32, width=None, heads=2):
    shapes = (1, queries, heads, depth), (1, keys, heads, depth), (1, keys, heads, width or depth)
    return trace_with_shapes(attend, dtype, *shapes)


def trace_gradient(attend, dtype, length=150, depth=32, heads=2):
    def run_forward_and_backward(q, k, v):
        result, backward = jax.vjp(attend, q, k, v)
        return result, backward(jnp.cos(result))

    return trace_forward(run_forward_and_backward, dtype, length, length, depth, heads=heads)
