"""Collect pendulum transitions in a large replay buffer, and fit a critic to samples of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

CAPACITY = 1_000_000
ENVIRONMENT_COUNT = 32
ACTION_REPEAT = 4


def observe(state):
    return jnp.stack([jnp.cos(state[:, 0]), jnp.sin(state[:, 0]), state[:, 1]], axis=1)


def step_environment(state, action):
    angle, velocity = state.T
    reward = jnp.cos(angle) - 0.01 * velocity**2
    velocity = jnp.clip(velocity + 0.05 * (15 * jnp.sin(angle) + 3 * action), -8, 8)
    return jnp.stack([angle + 0.05 * velocity, velocity], axis=1), reward


def add_transitions(buffer, size, transitions):
    indices = (size + jnp.arange(ENVIRONMENT_COUNT)) % CAPACITY
    buffer = jax.tree.map(lambda array, rows: array.at[indices].set(rows), buffer, transitions)
    return buffer, size + ENVIRONMENT_COUNT


def compute_value(params, observations):
    x = observations
    for weights in params[:-1]:
        x = jnp.tanh(x @ weights)
    return (x @ params[-1])[:, 0]


def compute_loss(params, batch):
    targets = batch["reward"] + 0.9 * jax.lax.stop_gradient(compute_value(params, batch["next"]))
    return jnp.square(compute_value(params, batch["observation"]) - targets).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train_step(carry):
    params, optimizer_state, buffer, size, state, key = carry
    key, action_key, sample_key = jax.random.split(key, 3)
    action = jax.random.uniform(action_key, (ENVIRONMENT_COUNT,), minval=-2, maxval=2)
    for _ in range(ACTION_REPEAT):
        observation = observe(state)
        state, reward = step_environment(state, action)
        transitions = {"observation": observation, "reward": reward, "next": observe(state)}
        buffer, size = add_transitions(buffer, size, transitions)
    for batch_key in jax.random.split(sample_key, 4):
        indices = jax.random.randint(batch_key, (128,), 0, jnp.minimum(size, CAPACITY))
        batch = {name: array[indices] for name, array in buffer.items()}
        loss, gradients = jax.value_and_grad(compute_loss)(params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        params = optax.apply_updates(params, updates)
    return (params, optimizer_state, buffer, size, state, key), loss


generator = np.random.default_rng(0)
params = [
    jnp.asarray(generator.normal(scale=shape[0] ** -0.5, size=shape).astype(np.float32))
    for shape in [(3, 64), (64, 64), (64, 64), (64, 1)]
]
optimizer = optax.adam(3e-4)
buffer = {
    "observation": jnp.zeros((CAPACITY, 3)),
    "reward": jnp.zeros(CAPACITY),
    "next": jnp.zeros((CAPACITY, 3)),
}
state = jnp.asarray(generator.normal(size=(ENVIRONMENT_COUNT, 2)).astype(np.float32))
carry = params, optimizer.init(params), buffer, jnp.int32(0), state, jax.random.key(0)
history = []
for _ in range(5):
    carry, loss = train_step(carry)
    history.append(loss.item())
print(history)
