"""Evaluate few-shot adaptation: each task takes twelve Adam steps from shared weights."""

import jax
import jax.numpy as jnp
import numpy as np

SIZES = [1, 40, 40, 40, 1]


def predict(params, x):
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    weights, bias = params[-1]
    return x @ weights + bias


def compute_loss(params, x, y):
    return jnp.mean((predict(params, x) - y) ** 2)


def apply_adam(params, first, second, gradients, step):
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, second, gradients)
    rate = 0.01 * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
    params = jax.tree.map(lambda p, m, v: p - rate * m / jnp.sqrt(v + 1e-8), params, first, second)
    return params, first, second


def score_task(params, x, y):
    first = second = jax.tree.map(jnp.zeros_like, params)
    for step in range(1, 13):
        gradients = jax.grad(compute_loss)(params, x[:10], y[:10])
        params, first, second = apply_adam(params, first, second, gradients, step)
    return jnp.square(predict(params, x[10:]) - y[10:]).mean()


@jax.jit
def evaluate(params, x, y):
    return jax.vmap(score_task, (None, 0, 0))(params, x, y).mean()


generator = np.random.default_rng(0)
params = [
    (
        generator.normal(scale=SIZES[i] ** -0.5, size=SIZES[i : i + 2]).astype(np.float32),
        np.zeros(SIZES[i + 1], np.float32),
    )
    for i in range(len(SIZES) - 1)
]
x = generator.uniform(-5, 5, size=(16, 30, 1)).astype(np.float32)
amplitudes, phases = generator.uniform(0.1, 3, size=(2, 16, 1, 1)).astype(np.float32)
y = amplitudes * np.sin(x + phases)
print([evaluate(params, x, y).item()])
