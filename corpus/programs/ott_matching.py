"""Move a cloud of points towards another, by gradient descent on the Sinkhorn divergence."""

import jax
import jax.numpy as jnp
from ott.geometry import pointcloud
from ott.tools import sinkhorn_divergence

target = jnp.sin(jnp.arange(256.0).reshape(128, 2) ** 2)


def loss(points):
    divergence, _ = sinkhorn_divergence.sinkhorn_divergence(
        pointcloud.PointCloud, points, target, epsilon=0.1
    )
    return divergence + 0.01 * jnp.square(points).mean()


@jax.jit
def update(points):
    return points - 5 * jax.grad(loss)(points)


points = 2 * jnp.cos(jnp.arange(256.0).reshape(128, 2))
for _ in range(10):
    points = update(points)
print(points[0].tolist())
