"""Play Go on a small board at random, and score the games."""

import jax
import jax.numpy as jnp
import pgx

env = pgx.make("go_9x9")


def game(key):
    def move(state, key):
        action = jax.random.categorical(key, jnp.log(state.legal_action_mask))
        state = env.step(state, action)
        return state, state.rewards[0] + jnp.square(state.observation.mean())

    return jax.lax.scan(move, env.init(key), jax.random.split(key, 40))[1].sum()


play = jax.jit(jax.vmap(game))
keys = jax.random.split(jax.random.key(0), 32)
print(play(keys)[:4].tolist())
