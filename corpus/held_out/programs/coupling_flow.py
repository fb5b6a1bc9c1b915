"""Fit an Equinox normalizing flow of affine coupling layers by maximum likelihood."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

DIMENSION = 8


class Coupling(eqx.Module):
    conditioner: eqx.nn.MLP
    parity: int = eqx.field(static=True)

    def __init__(self, parity, key):
        self.conditioner = eqx.nn.MLP(DIMENSION, 2 * DIMENSION, 64, 2, jax.nn.gelu, key=key)
        self.parity = parity

    def __call__(self, x):
        mask = jnp.arange(DIMENSION) % 2 == self.parity
        shift, log_scale = jnp.split(self.conditioner(x * mask), 2)
        log_scale = jnp.where(mask, 0.0, jnp.tanh(log_scale))
        return jnp.where(mask, x, x * jnp.exp(log_scale) + shift), log_scale.sum()


def compute_log_density(flow, x):
    log_determinant = 0.0
    for layer in flow:
        x, increment = layer(x)
        log_determinant += increment
    return jax.scipy.stats.norm.logpdf(x).sum() + log_determinant


@eqx.filter_value_and_grad
def compute_loss(flow, samples):
    log_densities = jax.vmap(lambda x: compute_log_density(flow, x))(samples)
    return -log_densities.mean()


@eqx.filter_jit
def train_step(flow, optimizer_state, samples):
    loss, gradients = compute_loss(flow, samples)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return eqx.apply_updates(flow, updates), optimizer_state, loss


samples = np.random.default_rng(0).normal(size=(256, DIMENSION)).astype(np.float32)
samples[:, 1::2] += samples[:, ::2] ** 2
keys = jax.random.split(jax.random.key(0), 16)
flow = [Coupling(index % 2, key) for index, key in enumerate(keys)]
optimizer = optax.adam(1e-3)
optimizer_state = optimizer.init(eqx.filter(flow, eqx.is_array))
history = []
for _ in range(5):
    flow, optimizer_state, loss = train_step(flow, optimizer_state, samples)
    history.append(loss.item())
print(history)
