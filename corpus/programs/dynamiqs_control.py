"""Tune the drive of a lossy cavity by gradient descent through its master equation."""

import dynamiqs as dq
import jax
import jax.numpy as jnp

dq.set_progress_meter(False)
a = dq.destroy(6)
vacuum = dq.fock(6, 0)
times = jnp.linspace(0, 1, 5)


def loss(drive):
    result = dq.mesolve(drive * (a + a.dag()), [0.5 * a], vacuum, times, exp_ops=[a.dag() @ a])
    return jnp.square(result.expects[0, -1].real - 0.8)


@jax.jit
def update(drive):
    return drive - 0.1 * jax.grad(loss)(drive)


drive = jnp.float32(0.5)
for _ in range(10):
    drive = update(drive)
print([drive.item()])
