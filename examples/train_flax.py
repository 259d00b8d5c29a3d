"""Trains a Flax network with Optax through thunkd and through jax.jit, and compares the losses.

The weights, the optimizer's state and the random key stay on the device: a step sends only its batch.
Set THUNKD_ADDRESS to use a running server. Needs the `examples` extra.
"""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax

import thunkd.jax

STEP_COUNT, BATCH_SIZE, IMAGE_SIZE = 100, 32, 12


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.gelu(nn.Conv(8, (3, 3))(images))
        x = nn.avg_pool(x, (2, 2), strides=(2, 2)).reshape(len(x), -1)
        x = nn.gelu(nn.LayerNorm()(nn.Dense(32)(x)))
        return nn.Dense(4)(nn.Dropout(0.1, deterministic=False)(x))


model = Classifier()
optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, STEP_COUNT))


def generate_batches():
    """Noisy images of stripes. The label is their direction."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE))
    directions = np.stack([rows, columns, rows + columns, rows - columns])
    for _ in range(STEP_COUNT):
        labels = rng.integers(4, size=BATCH_SIZE)
        stripes = np.sin(directions[labels] + rng.uniform(0, 2 * np.pi, (BATCH_SIZE, 1, 1)))
        yield (stripes + rng.normal(size=stripes.shape))[..., None], labels


def create_initial_state(key):
    init_key, key = jax.random.split(key)
    weights = model.init(init_key, np.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 1)))
    return weights, optimizer.init(weights), key


def train_step(state, images, labels):
    weights, optimizer_state, key = state
    key, dropout_key = jax.random.split(key)

    def compute_loss(weights):
        logits = model.apply(weights, images, rngs={"dropout": dropout_key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(compute_loss)(weights)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, weights)
    return (optax.apply_updates(weights, updates), optimizer_state, key), loss


def train_model(jit):
    state, step, losses = jit(create_initial_state)(jax.random.key(0)), jit(train_step, donate_argnums=0), []
    for images, labels in generate_batches():
        state, loss = step(state, images, labels)
        losses.append(loss)
    return np.array(losses)


def main():
    thunkd_losses, jax_losses = train_model(thunkd.jax.jit), train_model(jax.jit)
    print("step    thunkd   jax.jit")
    for step in [*range(0, STEP_COUNT, 10), STEP_COUNT - 1]:
        print(f"{step:4} {thunkd_losses[step]:9.5f} {jax_losses[step]:9.5f}")
    if not np.allclose(thunkd_losses, jax_losses, rtol=1e-2):  # on a GPU, jax.jit computes matmuls in TF32
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
