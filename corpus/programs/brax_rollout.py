"""Score a linear policy on Brax's hopper, under the wrappers that its training uses."""

import jax
import jax.numpy as jnp
from brax import envs

env = envs.create("hopper", backend="mjx", batch_size=8, ctrl_cost_weight=0.001)


@jax.jit
def evaluate(key):
    def step(state, _):
        state = env.step(state, jnp.tanh(state.obs[:, : env.action_size] + 0.5))
        return state, state.reward

    return jax.lax.scan(step, env.reset(key), length=10)[1].sum(0)


print(evaluate(jax.random.PRNGKey(0)).tolist())
