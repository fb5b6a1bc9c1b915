"""The cotangent of a shared result counts once, and is never scaled."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import cachekit
from cachekit import _jax, cached_subfunction
from cachekit._primitive.call import bind_call, call_p
from cachekit._primitive.tiles.axes import AxisRole
from cachekit._primitive.tiles.tiled_jaxpr import TiledJaxpr


def compute_product_and_penalty(w, x):
    return w * x, w * w


def compute_shared_cotangent(f, w, x, row_cotangent, shared_cotangent):
    def apply_vjp(w, x):
        _, pullback = jax.vjp(lambda w: jax.vmap(f, (None, 0), (0, None))(w, x), w)
        return pullback((jnp.full_like(x, row_cotangent), jnp.full_like(w, shared_cotangent)))[0]

    return np.asarray(jax.jit(apply_vjp)(w, x), np.float64).tolist()


@pytest.mark.parametrize(
    ("dtype", "row_count", "cotangent"),
    [
        (jnp.float16, 8192, 2.0**-13),
        (jnp.float16, 70_001, 1),  # The row count overflows the dtype.
        (jnp.bfloat16, 777, 1),  # The row count's reciprocal is inexact.
        (jnp.bfloat16, 8192, 2.0**-120),
        (jnp.float32, 8192, 2.0**-120),
        (jnp.float8_e4m3fn, 2000, 0.25),
        (jnp.float8_e5m2, 2000, 2.0**-10),
    ],
)
def test_shared_cotangent_is_exact(dtype, row_count, cotangent):
    w = jnp.ones(1, dtype)
    x = jnp.ones((row_count, 1), dtype)
    assert compute_shared_cotangent(
        cached_subfunction(compute_product_and_penalty, tile=128), w, x, 0, cotangent
    ) == [2 * cotangent]


def test_infinite_derivative_is_not_multiplied_by_zero(boundary):
    f = cached_subfunction(lambda w, x: (w * x, jnp.sqrt(w)), tile=4, boundary=boundary)
    assert compute_shared_cotangent(f, jnp.array([0.0, 4]), jnp.ones((9, 2)), 1, 1) == [
        np.inf,
        9.25,
    ]


@pytest.mark.parametrize("tile", [1, 128])
def test_rows_of_8_bit_floats_are_summed_in_a_wider_type(tile):
    w = jnp.ones(1, jnp.float8_e4m3fn)
    x = jnp.ones((256, 1), jnp.float8_e4m3fn)
    assert compute_shared_cotangent(
        cached_subfunction(compute_product_and_penalty, tile=tile), w, x, 1, 0
    ) == [256]


def test_gradient_of_results_shared_along_different_axes_matches_inline():
    def f(w, a, b):
        return w * w, jnp.sin(w * a), jnp.sin(w * b), a * b * w

    def make_gradient(f):
        inner = jax.vmap(f, (None, None, 0), (None, None, 0, 0))
        outer = jax.vmap(inner, (None, 0, None), (None, 0, None, 0))
        return jax.jit(jax.grad(lambda *xs: sum(x.sum() for x in outer(*xs)), (0, 1, 2)))

    tiled_gradient = make_gradient(cached_subfunction(f, tile=4))
    for row_count in (3, 1):
        args = 0.5, jnp.arange(1.0, row_count + 1), jnp.arange(5.0)
        with cachekit.record() as log:
            assert_same(tiled_gradient(*args), make_gradient(f)(*args))
    assert log.compiles == 0


def test_a_shared_result_of_equal_rows_counts_once():
    """A library's custom rule can batch a value that is the same in every row."""
    x = jnp.ones((6, 2))
    caller = jax.make_jaxpr(jax.vmap(cached_subfunction(jnp.square, tile=4)))(x)
    (call,) = (eqn for eqn in _jax.iter_equations(caller) if eqn.primitive is call_p)
    tiled = call.params["call_jaxpr"]
    shared = TiledJaxpr(
        tiled.row, dataclasses.replace(tiled.vmap_spec, result_roles=((AxisRole.SHARED,),))
    )
    tiled_gradient = jax.grad(lambda x: bind_call(shared, call.params["info"], [x])[0].sum())
    assert_same(tiled_gradient(x), jax.grad(lambda x: jnp.square(x[0]).sum())(x))
