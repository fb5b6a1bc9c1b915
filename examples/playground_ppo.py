r"""Brax's PPO on a task of MuJoCo Playground. The script itself has no cachekit in it.

Run this command, edit the reward, and run it again. The physics compiles only the first time, and
if you have changed only a number, nothing else compiles either.

    cachekit run --split mujoco.mjx:step --split mujoco.mjx:forward --trace cached \
      --constants dynamic playground_ppo.py
"""

import functools

import jax
import jax.numpy as jnp
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo
from mujoco_playground import registry, wrapper


def device_put_replicated(value, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * len(devices)), sharding), value)


# Brax 0.14 calls this function, which JAX has removed.
jax.device_put_replicated = device_put_replicated


class Rewarded(wrapper.Wrapper):
    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=state.reward - 0.01 * jnp.square(action).sum())  # Edit this.


environment = Rewarded(registry.load("CartpoleBalance", config_overrides={"impl": "jax"}))
_, _, metrics = ppo.train(
    environment,
    num_timesteps=320,
    num_envs=16,
    num_eval_envs=16,  # As many as in training, so that both share the compiled physics.
    episode_length=50,
    batch_size=16,
    num_minibatches=2,
    network_factory=functools.partial(
        networks.make_ppo_networks, policy_hidden_layer_sizes=[16], value_hidden_layer_sizes=[16]
    ),
    wrap_env_fn=wrapper.wrap_for_brax_training,
)
print(metrics["eval/episode_reward"])
