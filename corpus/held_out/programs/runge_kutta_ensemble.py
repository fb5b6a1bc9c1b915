"""Integrate an ensemble of driven double pendulums with the classical Runge-Kutta method."""

import jax
import jax.numpy as jnp
import numpy as np

STEP_COUNT = 16
STEP_SIZE = 0.02
GRAVITY = 9.81


def compute_derivative(t, state):
    upper, lower, upper_rate, lower_rate = state
    sine, cosine = jnp.sin(upper - lower), jnp.cos(upper - lower)
    upper_force = -(lower_rate**2) * sine - 2 * GRAVITY * jnp.sin(upper) + 0.5 * jnp.cos(3.0 * t)
    lower_force = upper_rate**2 * sine - GRAVITY * jnp.sin(lower)
    determinant = 2 - cosine**2
    upper_acceleration = (upper_force - cosine * lower_force) / determinant
    lower_acceleration = (2 * lower_force - cosine * upper_force) / determinant
    return jnp.stack([upper_rate, lower_rate, upper_acceleration, lower_acceleration])


def take_step(t, state):
    k1 = compute_derivative(t, state)
    k2 = compute_derivative(t + STEP_SIZE / 2, state + STEP_SIZE / 2 * k1)
    k3 = compute_derivative(t + STEP_SIZE / 2, state + STEP_SIZE / 2 * k2)
    k4 = compute_derivative(t + STEP_SIZE, state + STEP_SIZE * k3)
    return state + STEP_SIZE / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def integrate(state):
    trajectory = []
    for index in range(STEP_COUNT):
        state = take_step(index * STEP_SIZE, state)
        trajectory.append(state)
    return jnp.stack(trajectory)


@jax.jit
def measure_spread(states):
    trajectories = jax.vmap(integrate)(states)
    return jnp.square(trajectories - trajectories.mean(axis=0)).mean(axis=(0, 1))


states = np.random.default_rng(0).normal(scale=0.5, size=(512, 4)).astype(np.float32)
print(measure_spread(states).tolist())
