"""Simulate a periodic incompressible flow, with iterative solvers in `while_loop`s."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

GRID_SIZE = 32
END_TIME = 200.0
VISCOSITY = 0.02


def compute_laplacian(field):
    return sum(jnp.roll(field, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * field


def solve_conjugate_gradient(operator, right_side):
    def is_unconverged(state):
        *_, norm, iteration = state
        return (norm > 1e-9) & (iteration < 200)

    def iterate(state):
        solution, residual, direction, norm, iteration = state
        product = operator(direction)
        step = norm / jnp.vdot(direction, product)
        residual = residual - step * product
        new_norm = jnp.vdot(residual, residual)
        new_direction = residual + new_norm / norm * direction
        return solution + step * direction, residual, new_direction, new_norm, iteration + 1

    state = jnp.zeros_like(right_side), right_side, right_side, jnp.vdot(right_side, right_side), 0
    return jax.lax.while_loop(is_unconverged, iterate, state)[0]


def advect(field, u, v, dt):
    rows, columns = jnp.indices(field.shape)
    return map_coordinates(field, [rows - dt * u, columns - dt * v], order=1, mode="wrap")


def diffuse(field, dt):
    return solve_conjugate_gradient(lambda x: x - dt * VISCOSITY * compute_laplacian(x), field)


def project(u, v):
    divergence = jnp.roll(u, -1, 0) - u + jnp.roll(v, -1, 1) - v
    pressure = solve_conjugate_gradient(compute_laplacian, divergence - divergence.mean())
    return u - pressure + jnp.roll(pressure, 1, 0), v - pressure + jnp.roll(pressure, 1, 1)


def advance(state):
    t, fields = state
    u, v, *_ = fields
    dt = jnp.minimum(0.5 / jnp.maximum(jnp.hypot(u, v).max(), 1.0), END_TIME - t)
    u, v, dye, heat = (diffuse(advect(field, u, v, dt), dt) for field in fields)
    return t + dt, (*project(u, v + 0.01 * dt * heat), dye, heat)


@jax.jit
def simulate(fields):
    _, fields = jax.lax.while_loop(lambda state: state[0] < END_TIME, advance, (0.0, fields))
    return jnp.stack([jnp.square(field).sum() for field in fields])


x, y = np.indices((GRID_SIZE, GRID_SIZE), dtype=np.float32) * (2 * np.pi / GRID_SIZE)
fields = np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y), np.sin(x), np.cos(x + y)
print(simulate(fields).tolist())
