"""Play Craftax Classic at random, with a bonus for health."""

import jax
from craftax.craftax_env import make_craftax_env_from_name

env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
params = env.default_params


def episode(key):
    def step(state, key):
        action = env.action_space(params).sample(key)
        _, state, reward, _, _ = env.step(key, state, action, params)
        return state, reward + 0.01 * state.player_health

    return jax.lax.scan(step, env.reset(key, params)[1], jax.random.split(key, 20))[1].sum()


play = jax.jit(jax.vmap(episode))
keys = jax.random.split(jax.random.key(0), 4)
print(play(keys).tolist())
