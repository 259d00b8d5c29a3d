"""Trains a small network with data parallelism, and compares it with the same training on one device.

Each device gets one shard of every batch, and the gradients are averaged with `pmean`. With no server and too few
GPUs, divide the CPU: THUNKD_HOST_DEVICES=4 python examples/train_data_parallel.py
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import thunkd.jax

WIDTHS = (16, 32, 32, 1)
BATCH_SIZE = 64
LEARNING_RATE = 0.05


def compute_loss(layers, inputs, targets):
    for weights, bias in layers[:-1]:
        inputs = jnp.tanh(inputs @ weights + bias)
    weights, bias = layers[-1]
    return jnp.mean((inputs @ weights + bias - targets) ** 2)


def train_step(layers, inputs, targets, average=lambda values: values):
    loss, gradients = average(jax.value_and_grad(compute_loss)(layers, inputs, targets))
    return jax.tree.map(lambda value, gradient: value - LEARNING_RATE * gradient, layers, gradients), loss


def make_data_parallel_step(device_count):
    replicated, sharded = PartitionSpec(), PartitionSpec("data")
    return jax.shard_map(
        lambda *arguments: train_step(*arguments, average=lambda values: jax.lax.pmean(values, "data")),
        mesh=thunkd.jax.mesh(data=device_count),
        in_specs=(replicated, sharded, sharded),
        out_specs=replicated,
        check_vma=False,  # with it, JAX would sum the gradients of replicated arguments implicitly
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32), np.zeros(columns, np.float32))
        for rows, columns in itertools.pairwise(WIDTHS)
    ]
    single_step, parallel_step = (
        thunkd.jax.jit(train_step),
        thunkd.jax.jit(make_data_parallel_step(options.devices), donate_argnums=0),
    )
    single_layers = parallel_layers = layers
    for step_index in range(options.steps):
        inputs = rng.normal(size=(BATCH_SIZE, WIDTHS[0])).astype(np.float32)
        targets = np.sin(inputs[:, :1]) + inputs[:, 1:2] / 2
        single_layers, single_loss = single_step(single_layers, inputs, targets)
        parallel_layers, parallel_loss = parallel_step(parallel_layers, inputs, targets)
        if step_index % 5 == 0:
            print(f"step {step_index:3}: loss {float(parallel_loss):.6f} together, {float(single_loss):.6f} alone")

    executable = parallel_step.executable(layers, inputs, targets)
    print(f"all-reduces in a step on {executable.device}: {executable.stats.thunks.get('all-reduce', 0)}")


if __name__ == "__main__":
    main()
