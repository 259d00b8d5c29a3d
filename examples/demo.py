"""`make demo`: serves a transformer, then restarts the server to show that its executable comes from the cache."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import thunkd
import thunkd.jax

VOCABULARY_SIZE, SEQUENCE_LENGTH, WIDTH, HEAD_COUNT, LAYER_COUNT = 512, 32, 128, 4, 2


def create_random_weights(rng):
    def create_matrix(rows, columns):
        return rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = [{name: create_matrix(*size) for name, size in sizes.items()} for _ in range(LAYER_COUNT)]
    return {
        "tokens": create_matrix(VOCABULARY_SIZE, WIDTH),
        "positions": create_matrix(SEQUENCE_LENGTH, WIDTH),
        "layers": layers,
    }


def predict_next_token(weights, tokens):
    x = weights["tokens"][tokens] + weights["positions"]
    for layer in weights["layers"]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(SEQUENCE_LENGTH, 3, HEAD_COUNT, -1)
        attended = jax.nn.dot_product_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], is_causal=True)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.softmax(weights["tokens"] @ jax.nn.standardize(x[-1]))


@contextlib.contextmanager
def run_server(cache_directory):
    """Runs `thunkd serve` on a free port, which it reports in its log."""
    options = ["serve", "--listen", "127.0.0.1:0", "--cache-dir", str(cache_directory)]
    print("\n$ thunkd", *options)
    command = [sys.executable, "-m", "thunkd_server.cli.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield read_server_address(server.stderr)
        finally:
            server.terminate()
            server.communicate()


def read_server_address(log):
    lines = []
    for line in log:
        if line.startswith("{") and (event := json.loads(line))["message"] == "ready":
            return event["address"]
        lines.append(line)
    sys.exit("The server did not start:\n" + "".join(lines))


def compile_and_run(address, module, arguments):
    with thunkd.connect(address) as client:
        device = client.devices()[0]
        print(f"Connected to {address}, which runs on {device.name} ({device.description}).")
        start = time.perf_counter()
        executable = client.compile(module)
        milliseconds, stats = (time.perf_counter() - start) * 1000, executable.stats
        print(f"Executable ready in {milliseconds:.0f} ms. Cache: {stats.cache}.")
        print(f"A run takes {stats.launches} launches and {stats.temp_bytes:,} bytes of scratch.")
        (probabilities,) = executable(*arguments)
    top_tokens = np.argsort(-probabilities)[:3]
    print("Likeliest next tokens:", ", ".join(f"{token} ({probabilities[token]:.2%})" for token in top_tokens))
    return probabilities, stats.cache


def main():
    jax.config.update("jax_platforms", "cpu")  # leave any GPU to the server
    rng = np.random.default_rng(0)
    inputs = create_random_weights(rng), rng.integers(VOCABULARY_SIZE, size=SEQUENCE_LENGTH, dtype=np.int32)
    with tempfile.TemporaryDirectory() as directory:
        module, cache_directory = Path(directory, "transformer.pb"), Path(directory, "cache")
        thunkd.jax.jit(predict_next_token).save(module, *inputs)
        print(
            f"Saved a {LAYER_COUNT}-layer transformer as {module.stat().st_size:,} bytes of HLO."
            " Its weights are random."
        )
        with run_server(cache_directory) as address:
            compiled, _ = compile_and_run(address, module, jax.tree.leaves(inputs))
        with run_server(cache_directory) as address:
            cached, tier = compile_and_run(address, module, jax.tree.leaves(inputs))

    error = float(jnp.abs(compiled / jax.jit(predict_next_token)(*inputs) - 1).max())
    if not (tier == "disk" and np.array_equal(cached, compiled) and error < 1e-3):
        sys.exit(f"Expected the same result from the disk cache, within 1e-03 of JAX's; the error is {error:.0e}.")
    print(f"\nThe restarted server compiled nothing and gave the same result, within {error:.0e} of JAX's own.")


if __name__ == "__main__":
    main()
