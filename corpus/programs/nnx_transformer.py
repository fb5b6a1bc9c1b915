"""Train a small transformer for a few steps."""

import jax.numpy as jnp
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs):
        self.before = nnx.LayerNorm(32, rngs=rngs)
        self.between = nnx.LayerNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)
        self.up = nnx.Linear(32, 64, rngs=rngs)
        self.down = nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.before(x))
        return x + self.down(nnx.gelu(self.up(self.between(x))))


@nnx.jit
def train(model, optimizer, x):
    def loss(model):
        return jnp.square(model(x) - jnp.roll(x, 1, axis=1)).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


rngs = nnx.Rngs(0)
model = nnx.Sequential(*(Block(rngs) for _ in range(8)))
optimizer = nnx.Optimizer(model, optax.sgd(0.003), wrt=nnx.Param)
x = jnp.sin(jnp.arange(2048.0)).reshape(4, 16, 32)
print([train(model, optimizer, x).item() for _ in range(5)])
