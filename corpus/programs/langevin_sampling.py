"""Sample conformations of a bead-spring polymer with overdamped Langevin dynamics."""

import jax
import jax.numpy as jnp
import numpy as np

BEAD_COUNT = 24
STEP_COUNT = 20
STEP_SIZE = 1e-3
TEMPERATURE = 0.5


def compute_energy(positions):
    bonds = positions[1:] - positions[:-1]
    lengths = jnp.linalg.norm(bonds, axis=-1)
    directions = bonds / lengths[:, None]
    stretching = 20.0 * jnp.sum((lengths - 1.0) ** 2)
    bending = 2.0 * jnp.sum(1.0 - jnp.sum(directions[1:] * directions[:-1], axis=-1))
    squared_distances = jnp.sum((positions[:, None] - positions[None]) ** 2, axis=-1)
    repulsion = jnp.sum(jnp.triu(jnp.exp(-2.0 * squared_distances), k=2))
    return stretching + bending + repulsion


def run_chain(positions, key):
    for _ in range(STEP_COUNT):
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, positions.shape)
        force = -jax.grad(compute_energy)(positions)
        positions = positions + STEP_SIZE * force + jnp.sqrt(2 * TEMPERATURE * STEP_SIZE) * noise
    return positions


@jax.jit
def sample(positions, key):
    positions = jax.vmap(run_chain)(positions, jax.random.split(key, len(positions)))
    offsets = positions - positions.mean(axis=1, keepdims=True)
    return positions, jnp.square(offsets).mean()


steps = np.random.default_rng(0).normal(scale=0.6, size=(32, BEAD_COUNT, 3))
positions = jnp.asarray(steps.cumsum(axis=1), dtype=jnp.float32)
sizes = []
for seed in range(3):
    key = jax.random.key(seed)
    positions, size = sample(positions, key)
    sizes.append(size.item())
print(sizes)
