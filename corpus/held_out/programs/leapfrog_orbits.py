"""Adjust the initial velocities of gravitating bodies by differentiating leapfrog steps."""

import jax
import jax.numpy as jnp
import numpy as np

STEP_COUNT = 40
STEP_SIZE = 0.02

generator = np.random.default_rng(0)
masses = generator.uniform(0.01, 0.05, size=48).astype(np.float32)
initial_positions = generator.normal(size=(48, 3)).astype(np.float32)
targets = initial_positions[:, [1, 0, 2]] * np.float32([-1, 1, 1])


def compute_acceleration(positions):
    offsets = positions[None] - positions[:, None]
    inverse_cubes = (jnp.sum(offsets**2, axis=-1) + 0.05) ** -1.5
    return jnp.einsum("ij,j,ijk->ik", inverse_cubes, masses, offsets)


def compute_loss(velocities):
    positions = jnp.asarray(initial_positions)
    acceleration = compute_acceleration(positions)
    for _ in range(STEP_COUNT):
        velocities += 0.5 * STEP_SIZE * acceleration
        positions += STEP_SIZE * velocities
        acceleration = compute_acceleration(positions)
        velocities += 0.5 * STEP_SIZE * acceleration
    return jnp.square(positions - targets).sum()


@jax.jit
def update(velocities):
    loss, gradient = jax.value_and_grad(compute_loss)(velocities)
    return velocities - 0.1 * gradient, loss


velocities = jnp.zeros((48, 3))
history = []
for _ in range(5):
    velocities, loss = update(velocities)
    history.append(loss.item())
print(history)
