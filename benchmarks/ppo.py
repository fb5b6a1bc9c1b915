"""A training script with no cachekit in it: Brax's PPO on a task of MuJoCo Playground.

`--weight`, `--rate` and `--formula` stand for a user's edits.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from brax.training.agents.ppo import train as ppo
from mujoco import mjx
from mujoco_playground import registry, wrapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--task", default="CartpoleBalance")
parser.add_argument("--weight", type=float, default=0.01, help="of the effort in the reward")
parser.add_argument("--formula", choices=["square", "abs"], default="square", help="of the effort")
parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
parser.add_argument("--steps", type=int, default=320, help="in an epoch")
parser.add_argument("--no-physics", "--toy", action="store_true", help="to measure a lower bound")
parser.add_argument("--interactive", action="store_true", help="time a step of each epoch")
options = parser.parse_args()
WEIGHT = options.weight
EFFORT = getattr(jnp, options.formula)


def compute_reward(task_reward: jax.Array, action: jax.Array) -> jax.Array:
    return task_reward - WEIGHT * EFFORT(action).sum()


class RewardWrapper(wrapper.Wrapper):
    def step(self, state: Any, action: jax.Array) -> Any:
        state = self.env.step(state, action)
        return state.replace(reward=compute_reward(state.reward, action))


def replicate(value: Any, devices: list[Any]) -> Any:
    """Brax 0.14 calls `jax.device_put_replicated`, which JAX has removed."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.tree.map(lambda x: jax.device_put(jnp.stack([x] * len(devices)), sharding), value)


def step_without_physics(model: Any, data: Any) -> Any:
    return data.replace(qpos=data.qpos + 0.01 * data.ctrl.sum())


def main() -> None:
    jax.device_put_replicated = replicate
    if options.no_physics:
        mjx.step = mjx.forward = step_without_physics
    environment = RewardWrapper(registry.load(options.task, config_overrides={"impl": "jax"}))
    epochs = 1000 if options.interactive else 1  # The launcher ends the script when it has enough.

    with timing.time_block() as results:

        def report_progress(steps: int, metrics: dict[str, Any]) -> None:
            results.append(metrics["eval/episode_reward"])
            if options.interactive and steps:
                timing.print_report(1 / float(metrics["training/sps"]), results[:2])
                timing.wait_for_request()

        _, (_, policy, _), _ = ppo.train(
            environment,
            num_timesteps=options.steps * epochs,
            learning_rate=options.rate,
            num_envs=16,
            num_eval_envs=8,
            num_evals=epochs + 1,
            episode_length=50,
            unroll_length=10,
            batch_size=16,
            num_minibatches=2,
            wrap_env_fn=wrapper.wrap_for_brax_training,
            progress_fn=report_progress,
        )
        # Biases start at zero, so their size shows which learning rate was used.
        results.append(
            sum(np.abs(np.asarray(x)).sum() for x in jax.tree.leaves(policy) if x.ndim == 1)
        )


if __name__ == "__main__":
    main()
