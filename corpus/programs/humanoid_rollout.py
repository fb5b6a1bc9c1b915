"""Score a policy on 64 MJX humanoids, over ten steps."""

import importlib.resources

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

xml_path = importlib.resources.files(mjx) / "test_data" / "humanoid" / "humanoid.xml"
mujoco_model = mujoco.MjModel.from_xml_path(str(xml_path))
model = mjx.put_model(mujoco_model)
initial_data = mjx.make_data(mujoco_model)


def run_episode(policy, velocity):
    def advance(data, _):
        observation = jnp.concatenate([data.qpos, data.qvel])
        action = jnp.tanh(jnp.tanh(observation @ policy[0]) @ policy[1])
        data = mjx.step(model, data.replace(ctrl=action))
        return data, data.qpos[2] - 0.1 * jnp.square(action).sum()

    _, rewards = jax.lax.scan(advance, initial_data.replace(qvel=velocity), length=10)
    return rewards.sum()


@jax.jit
def evaluate(policy, velocities):
    return jax.vmap(run_episode, (None, 0))(policy, velocities).mean()


generator = np.random.default_rng(0)
policy = [
    generator.normal(scale=0.1, size=shape).astype(np.float32)
    for shape in [(model.nq + model.nv, 32), (32, model.nu)]
]
velocities = generator.normal(scale=0.01, size=(64, model.nv)).astype(np.float32)
print([evaluate(policy, velocities).item()])
