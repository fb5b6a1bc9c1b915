"""Fit many decay curves by Levenberg-Marquardt, and differentiate a score of the fits."""

import jax
import jax.numpy as jnp
import optimistix

times = jnp.linspace(0, 3, 20)
curves = jnp.linspace(1, 2, 8)[:, None] * jnp.exp(-0.7 * times) + 0.01 * jnp.sin(9 * times)


def residuals(params, curve):
    return params[0] * jnp.exp(-params[1] * times) - curve


def fit(curve):
    solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
    return optimistix.least_squares(residuals, solver, jnp.ones(2), curve, throw=False).value


def score(curves):
    return jnp.square(jax.vmap(fit)(curves) - 1).mean()


differentiate = jax.jit(jax.value_and_grad(score))
value, gradient = differentiate(curves)
print([value.item(), *gradient[0].tolist()])
