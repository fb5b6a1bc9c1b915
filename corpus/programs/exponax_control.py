"""Fit the first state of a turbulent flow, by gradient descent through a spectral solver."""

import exponax
import jax
import jax.numpy as jnp

stepper = exponax.stepper.NavierStokesVorticity(2, 6.0, 48, 0.05, order=4)
x, y = exponax.make_grid(2, 6.0, 48)
target = jnp.sin(x * jnp.pi / 3)[None]


def loss(first):
    return jnp.square(exponax.rollout(stepper, 20)(first)[-1] - target).mean()


@jax.jit
def update(first):
    return first - 100 * jax.grad(loss)(first)


first = (jnp.cos(x * jnp.pi / 3) * jnp.sin(y * jnp.pi * 2 / 3))[None]
for _ in range(5):
    first = update(first)
print(first[0, 5, :4].tolist())
