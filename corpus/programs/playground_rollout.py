"""Score a linear policy on Playground's cart-pole, over a batch of environments."""

import jax
import jax.numpy as jnp
from mujoco_playground import registry

env = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})


def episode(weights, key):
    def step(state, _):
        action = jnp.tanh(state.obs @ weights)
        state = env.step(state, action)
        return state, state.reward - 0.1 * jnp.square(action).sum()

    return jax.lax.scan(step, env.reset(key), length=20)[1].sum()


weights = jnp.full((env.observation_size, env.action_size), 0.1)
keys = jax.random.split(jax.random.key(0), 8)
play = jax.jit(jax.vmap(episode, (None, 0)))
print(play(weights, keys).tolist())
