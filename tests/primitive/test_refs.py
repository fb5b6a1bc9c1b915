"""A Ref that is local to a function does not force that function to be inlined."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same

import cachekit
from cachekit import cached_subfunction


def update_in_place(x):
    ref = jax.new_ref(x)
    ref[...] += jnp.sin(ref[...]) * x[2]
    return ref[...] * 2


@jax.custom_vjp
def update_with_custom_vjp(x):
    return update_in_place(x)


update_with_custom_vjp.defvjp(
    lambda x: (update_in_place(x), x), lambda x, g: (7 * update_in_place(g) * x,)
)


@pytest.mark.parametrize("function", [update_in_place, update_with_custom_vjp])
def test_function_with_local_ref_is_split_and_matches_inline(function):
    def apply_transformations(f, x):
        return f(x), jax.vmap(f)(jnp.outer(x, x)), jax.grad(lambda x: f(x).sum())(x)

    x = jnp.arange(1.0, 4.0)
    with cachekit.record() as log:
        actual = jax.jit(apply_transformations, static_argnums=0)(cached_subfunction(function), x)
    assert_same(actual, apply_transformations(function, x))
    assert log.compiles >= 3 and log.fallbacks == 0


@pytest.mark.skipif("jax_scan3" not in jax.config.values, reason="this JAX has no jax_scan3 option")
def test_scan_that_carries_refs_is_split(project):
    code = """
        f = lambda xs: jax.lax.scan(lambda total, x: (total + x, total), 0.0, xs)
        result = cached_subfunction(f)(np.arange(4.0))
    """
    run = project.run(code, JAX_SCAN3=1)
    assert (run.result, run.compiles, run.fallbacks) == ([6, [0, 0, 1, 3]], 1, 0)
