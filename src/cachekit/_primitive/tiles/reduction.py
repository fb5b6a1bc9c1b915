"""Sums over rows and over tiles."""

import jax
import jax.numpy as jnp


def sum_along_axis(array: jax.Array, axis: int) -> jax.Array:
    """Sum `array` along `axis`, and preserve its dtype.

    XLA rounds each partial sum of 8-bit floats, so that 128 ones would add up to 64.
    """
    if jnp.issubdtype(array.dtype, jnp.floating) and jnp.finfo(array.dtype).bits < 16:
        return array.astype(jnp.float32).sum(axis).astype(array.dtype)
    return array.sum(axis, dtype=array.dtype)
