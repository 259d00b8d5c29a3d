"""Generates text with GPT-2 through thunkd and through jax.jit, and compares the tokens and the speed.

The weights and the KV cache stay on the device, and so does each token until the text is complete.
Set THUNKD_ADDRESS to use a running server. Needs the `examples` extra.
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import thunkd.jax

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def predict_next_token(config, weights, cache, position, tokens):
    """Adds `tokens` to the cache at `position`. Returns the cache, the next position and the likeliest next token."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions = position + jnp.arange(len(tokens))
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    new_cache = []
    for layer_index, (keys, values) in enumerate(cache):
        layer = f"h.{layer_index}"
        qkv = linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).reshape(len(tokens), 3, config["n_head"], -1)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, qkv[:, 1], position, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(values, qkv[:, 2], position, axis=0)
        new_cache.append((keys, values))
        causal_mask = jnp.arange(len(keys)) <= positions[:, None]
        attended = jax.nn.dot_product_attention(qkv[:, 0], keys, values, mask=causal_mask)
        x += linear(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        x += linear(f"{layer}.mlp.c_proj", jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))))
    logits = weights["wte.weight"] @ norm("ln_f", x[-1])
    return new_cache, position + len(tokens), jnp.argmax(logits, keepdims=True)


def generate_tokens(jit, device_put, config, weights, prompt, token_count):
    """Returns `token_count` generated tokens, and the tokens per second after compilation."""
    step = jit(functools.partial(predict_next_token, config), donate_argnums=1)
    shape = (len(prompt) + token_count, config["n_head"], config["n_embd"] // config["n_head"])
    create_empty_cache = jit(lambda: [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["n_layer"])])
    weights = device_put(weights)

    def run(token_count):
        cache, position, tokens, generated = create_empty_cache(), 0, jnp.array(prompt), []
        for _ in range(token_count):
            cache, position, tokens = step(weights, cache, position, tokens)
            generated.append(tokens)
        return [token.item() for token in generated]

    run(2)  # compiles for the prompt and for a single token
    start = time.perf_counter()
    return run(token_count), token_count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first thing a compiler does is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a directory")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    options = parser.parse_args()

    is_directory = Path(options.model).is_dir()
    model_directory = Path(options.model if is_directory else snapshot_download(options.model, allow_patterns=FILES))
    config = json.loads((model_directory / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json")).compile()
    prompt = tokenizer.encode(options.prompt).ids
    if not (prompt and 0 < options.tokens <= config["n_positions"] - len(prompt)):
        parser.error(f"needs a prompt and at least one token, and at most {config['n_positions']} tokens in all")
    weights = {
        name.removeprefix("transformer."): w for name, w in load_file(model_directory / "model.safetensors").items()
    }

    jax.config.update("jax_default_matmul_precision", "highest")  # TF32 on a GPU could change the argmax
    thunkd_tokens, thunkd_speed = generate_tokens(
        thunkd.jax.jit, thunkd.jax.device_put, config, weights, prompt, options.tokens
    )
    print(options.prompt + tokenizer.decode(thunkd_tokens), end="\n\n")
    print(f"thunkd on {thunkd.jax.default_client().devices()[0].name}: {thunkd_speed:.1f} tokens a second")
    jax_tokens, jax_speed = generate_tokens(jax.jit, jax.device_put, config, weights, prompt, options.tokens)
    print(f"jax.jit on {jax.default_backend()}: {jax_speed:.1f} tokens a second")
    if thunkd_tokens != jax_tokens:
        sys.exit(f"jax.jit wrote something else: {tokenizer.decode(jax_tokens)}")
    print(f"All {len(thunkd_tokens)} tokens are equal.")


if __name__ == "__main__":
    main()
