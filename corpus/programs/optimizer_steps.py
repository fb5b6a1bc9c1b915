"""Fit a Linen regression network, with eight optimizer steps in each jitted call."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

STEPS_PER_CALL = 8


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (128, 64, 64, 32):
            x = nn.silu(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(1)(x)[:, 0]


def compute_loss(params, inputs, targets):
    errors = model.apply(params, inputs) - targets
    return jnp.square(errors).mean()


@jax.jit
def train(params, optimizer_state, inputs, targets):
    losses = []
    for index in range(STEPS_PER_CALL):
        loss, gradients = jax.value_and_grad(compute_loss)(params, inputs[index], targets[index])
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        params = optax.apply_updates(params, updates)
        losses.append(loss)
    return params, optimizer_state, jnp.stack(losses).mean()


inputs = np.random.default_rng(0).normal(size=(STEPS_PER_CALL, 64, 10)).astype(np.float32)
targets = np.sin(inputs[..., 0]) + inputs[..., 1] * inputs[..., 2]
model = Regressor()
params = model.init(jax.random.key(0), inputs[0])
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
optimizer_state = optimizer.init(params)
history = []
for _ in range(3):
    params, optimizer_state, loss = train(params, optimizer_state, inputs, targets)
    history.append(loss.item())
print(history)
