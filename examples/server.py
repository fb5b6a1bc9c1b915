"""A small transformer server, which starts with no compile and no trace from a warmed cache.

    cachekit warm server.py:jobs
    cachekit export bundle.zip
    cachekit import --cache-dir /opt/cachekit bundle.zip
    CACHEKIT_DIR=/opt/cachekit CACHEKIT_READ_ONLY=1 python server.py

A prompt is padded to one of eight lengths, and each length has a program for prefill and one for
decode. `jobs` lists those calls by their shapes, so warming needs no weights.
"""

import jax
import jax.numpy as jnp
import numpy as np

import cachekit

VOCABULARY = 64
WIDTH = 32
LAYERS = 2
NEW_TOKENS = 4
LENGTHS = [8, 16, 24, 32, 48, 64, 96, 128]


def load_weights():
    random = np.random.default_rng(0)

    def make_matrix(*shape):
        return jax.device_put(random.normal(0, shape[-2] ** -0.5, shape).astype(np.float32))

    layers = [
        {"qkv": make_matrix(3, WIDTH, WIDTH), "mlp": make_matrix(WIDTH, WIDTH)}
        for _ in range(LAYERS)
    ]
    return {
        "embed": make_matrix(VOCABULARY, WIDTH),
        "out": make_matrix(WIDTH, VOCABULARY),
        "layers": layers,
    }


def forward(weights, tokens, kv_cache, start):
    """Return the most likely token after each of `tokens`, and the updated KV cache."""
    x = weights["embed"][tokens]
    positions = start + jnp.arange(len(tokens))
    x += jnp.sin(positions[:, None] * jnp.linspace(0.1, 1, WIDTH))
    is_visible = jnp.arange(kv_cache.shape[2]) <= positions[:, None]
    for i, layer in enumerate(weights["layers"]):
        qkv = jax.nn.standardize(x) @ layer["qkv"]
        kv_cache = jax.lax.dynamic_update_slice(kv_cache, qkv[None, 1:], (i, 0, start, 0))
        x += jax.nn.softmax(qkv[0] @ kv_cache[i, 0].T, where=is_visible) @ kv_cache[i, 1]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["mlp"])
    return (x @ weights["out"]).argmax(-1), kv_cache


@cachekit.jit
def prefill(weights, padded, length):
    kv_cache = jnp.zeros((LAYERS, 2, len(padded) + NEW_TOKENS, WIDTH))
    tokens, kv_cache = forward(weights, padded, kv_cache, 0)
    return tokens[length - 1], kv_cache


@cachekit.jit(donate_argnums=2)
def decode(weights, token, kv_cache, position):
    tokens, kv_cache = forward(weights, token[None], kv_cache, position)
    return tokens[0], kv_cache


def generate(weights, prompt):
    padded = np.zeros(next(n for n in LENGTHS if n >= len(prompt)), np.int32)
    padded[: len(prompt)] = prompt
    token, kv_cache = prefill(weights, padded, np.int32(len(prompt)))
    tokens = [int(token)]
    for position in range(len(prompt), len(prompt) + NEW_TOKENS):
        token, kv_cache = decode(weights, token, kv_cache, np.int32(position))
        tokens.append(int(token))
    return tokens


def jobs():
    weights = jax.eval_shape(load_weights)
    number = jax.ShapeDtypeStruct((), jnp.int32)
    calls = []
    for n in LENGTHS:
        padded = jax.ShapeDtypeStruct((n,), jnp.int32)
        kv_cache = jax.ShapeDtypeStruct((LAYERS, 2, n + NEW_TOKENS, WIDTH), jnp.float32)
        calls += [
            (prefill, (weights, padded, number)),
            (decode, (weights, number, kv_cache, number)),
        ]
    return calls


if __name__ == "__main__":
    weights = load_weights()
    with cachekit.record() as log:
        for length in LENGTHS:
            print(generate(weights, np.arange(length - 3) % VOCABULARY))
    print(f"{log.whole_compiles} compiles and {log.traces} traces")
