"""Decode greedily from a Llama-style model, with a key-value cache for each layer."""

import jax
import jax.numpy as jnp
import numpy as np

LAYER_COUNT = 16
WIDTH = 128
HEAD_COUNT = 4
HEAD_SIZE = WIDTH // HEAD_COUNT
VOCABULARY_SIZE = 256
MAX_LENGTH = 64


def load_params():
    generator = np.random.default_rng(0)

    def make_matrix(*shape):
        return (generator.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)

    def make_layer():
        return {
            "attention_scale": np.ones(WIDTH, np.float32),
            "qkv": make_matrix(WIDTH, 3, HEAD_COUNT, HEAD_SIZE),
            "output": make_matrix(WIDTH, WIDTH),
            "mlp_scale": np.ones(WIDTH, np.float32),
            "gate": make_matrix(WIDTH, 3 * WIDTH),
            "up": make_matrix(WIDTH, 3 * WIDTH),
            "down": make_matrix(3 * WIDTH, WIDTH),
        }

    return {
        "embedding": make_matrix(VOCABULARY_SIZE, WIDTH),
        "layers": [make_layer() for _ in range(LAYER_COUNT)],
        "final_scale": np.ones(WIDTH, np.float32),
        "head": make_matrix(WIDTH, VOCABULARY_SIZE),
    }


def normalize_rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * scale


def apply_rotary_embedding(x, positions):
    angles = positions[:, None, None] * 10000.0 ** (-jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    cosine, sine = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cosine - second * sine, first * sine + second * cosine], -1)


def apply_layer(layer, x, layer_cache, start):
    positions = start + jnp.arange(x.shape[1])
    y = normalize_rms(x, layer["attention_scale"])
    query, key, value = jnp.einsum("btd,dnhk->nbthk", y, layer["qkv"])
    query = apply_rotary_embedding(query, positions)
    key = apply_rotary_embedding(key, positions)
    keys = jax.lax.dynamic_update_slice_in_dim(layer_cache[0], key, start, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(layer_cache[1], value, start, axis=1)
    scores = jnp.einsum("bthk,bshk->bhts", query, keys) / HEAD_SIZE**0.5
    scores = jnp.where(jnp.arange(MAX_LENGTH) <= positions[:, None], scores, -jnp.inf)
    attended = jnp.einsum("bhts,bshk->bthk", jax.nn.softmax(scores), values)
    x = x + attended.reshape(x.shape) @ layer["output"]
    y = normalize_rms(x, layer["mlp_scale"])
    x = x + (jax.nn.silu(y @ layer["gate"]) * (y @ layer["up"])) @ layer["down"]
    return x, (keys, values)


def compute_logits(params, tokens, cache, start):
    x = params["embedding"][tokens]
    new_cache = []
    for layer, layer_cache in zip(params["layers"], cache, strict=True):
        x, layer_cache = apply_layer(layer, x, layer_cache, start)
        new_cache.append(layer_cache)
    return normalize_rms(x[:, -1], params["final_scale"]) @ params["head"], new_cache


@jax.jit
def generate(params, prompt):
    batch_size, prompt_length = prompt.shape
    empty = jnp.zeros((batch_size, MAX_LENGTH, HEAD_COUNT, HEAD_SIZE))
    prefill = compute_logits(params, prompt, [(empty, empty)] * LAYER_COUNT, 0)

    def decode_token(carry, position):
        logits, cache = carry
        log_probabilities = jax.nn.log_softmax(logits)
        token = log_probabilities.argmax(axis=-1)
        carry = compute_logits(params, token[:, None], cache, position)
        return carry, (token, log_probabilities.max(axis=-1))

    _, (tokens, scores) = jax.lax.scan(decode_token, prefill, prompt_length + jnp.arange(24))
    return tokens.T, scores.mean(axis=0)


params = jax.device_put(load_params())
prompt = np.random.default_rng(1).integers(VOCABULARY_SIZE, size=(4, 16), dtype=np.int32)
tokens, scores = generate(params, prompt)
print(scores.tolist())
