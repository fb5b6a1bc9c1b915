"""A sweep over the learning rate of a small network. The script itself has no cachekit in it.

Each trial builds its optimizer anew, so its learning rate is a constant of the jitted function,
and plain JAX compiles that function for every trial. With this line, all trials share one compile:

    cachekit run sweep.py

Run the line again with other learning rates after the script's name, and nothing compiles at all.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax


def run_trial(learning_rate):
    """Fit a sine wave, and return the final loss."""
    optimizer = optax.adam(learning_rate)

    @jax.jit
    def train(key):
        x = jnp.linspace(-3, 3, 64)[:, None]
        network = eqx.nn.MLP(1, 1, width_size=32, depth=3, activation=jnp.tanh, key=key)
        weights, static = eqx.partition(network, eqx.is_array)

        def loss(weights):
            return jnp.square(jax.vmap(eqx.combine(weights, static))(x) - jnp.sin(x)).mean()

        def step(carry, _):
            weights, state = carry
            value, gradient = jax.value_and_grad(loss)(weights)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(weights, updates), state), value

        return jax.lax.scan(step, (weights, optimizer.init(weights)), length=100)[1][-1]

    return float(train(jax.random.key(0)))


if __name__ == "__main__":
    for learning_rate in [float(x) for x in sys.argv[1:]] or [1e-4, 3e-4, 1e-3, 3e-3]:
        print(f"learning rate {learning_rate:g}: loss {run_trial(learning_rate):.4f}")
