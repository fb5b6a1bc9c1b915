"""A tiled call matches the inlined call of the whole batch, under every transformation."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from skipping import check_trace_is_skipped

import cachekit
from cachekit import cached_subfunction

W = jnp.linspace(-1, 1, 9).reshape(3, 3)


def make_rows(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=(*shape, 3)), jnp.float32)


def step(w, x):
    """Return a mapped result, a shared result and a forwarded operand."""
    y = lax.cond(x[0] > 0, jnp.sin, jnp.tanh, w @ x)
    return lax.fori_loop(0, 2, lambda _, y: jnp.cos(w @ y), y), (w * w).sum(0), x


def compute_loss(results):
    return sum(jnp.sin(x + 1).sum() for x in jax.tree.leaves(results))


def batch_rows(f):
    return jax.vmap(f, (None, 0), (0, None, 0))


def wrap_in_scan(f):
    return lambda w, x: lax.scan(lambda x, _: f(w, x)[:2], x, length=3)


def make_gradient(f):
    return jax.grad(lambda w, x: compute_loss(f(w, x)), (0, 1))


PROGRAMS = {
    "vmap": batch_rows,
    "another axis": lambda f: lambda w, x: jax.vmap(f, (None, 1), (1, None, 0))(w, x.T),
    "nothing mapped": lambda f: lambda w, x: jax.vmap(lambda _: f(w, x[0]))(x),
    "all mapped": lambda f: lambda w, x: jax.vmap(f)(w * x[:, None], x),
    "scan": lambda f: wrap_in_scan(batch_rows(f)),
    "jvp": lambda f: lambda w, x: jax.jvp(batch_rows(f), (w, x), (w * 2, x + 1)),
    "linearize": lambda f: lambda w, x: jax.linearize(batch_rows(f), w, x)[1](w * 2, x + 1),
    "grad of vmap": lambda f: make_gradient(batch_rows(f)),
    "vmap of grad": lambda f: jax.vmap(make_gradient(f), (None, 0)),
    "grad of scan": lambda f: make_gradient(wrap_in_scan(batch_rows(f))),
    "checkpoint": lambda f: make_gradient(wrap_in_scan(jax.checkpoint(batch_rows(f)))),
    "second derivative": lambda f: make_gradient(make_gradient(batch_rows(f))),
    "hessian": lambda f: jax.hessian(lambda w, x: compute_loss(batch_rows(f)(w, x))),
    "nested": lambda f: lambda w, x: jax.vmap(batch_rows(f), (None, 1))(w, x[:, None] * W[:2]),
    "ensemble": lambda f: (
        lambda w, x: jax.vmap(batch_rows(f), (0, None), (0, 0, None))(make_ensemble(w), x)
    ),
    "grad of ensemble": lambda f: make_gradient(PROGRAMS["ensemble"](f)),
    "ensemble of grads": lambda f: (
        lambda w, x: jax.vmap(make_gradient(batch_rows(f)), (0, None))(make_ensemble(w), x)
    ),
}


def make_ensemble(w):
    return jnp.stack([w, w / 2])


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_batch_size_matches_inline_without_recompiling(name):
    tiled, inline = (PROGRAMS[name](f) for f in (cached_subfunction(step, tile=4), step))
    for batch_size in (11, 3):
        with cachekit.record() as log:
            assert_same(
                jax.jit(tiled)(W, make_rows(batch_size)),
                jax.jit(inline)(W, make_rows(batch_size)),
                2e-4,
            )
        assert (log.compiles > 0) == (batch_size == 11), log


@pytest.mark.parametrize("name", ["vmap", "grad of scan", "grad of ensemble"])
def test_sequential_tiles_match_inline(name):
    tiled = PROGRAMS[name](cached_subfunction(step, tile=4, boundary="callback"))
    for batch_size in (6, 9):
        with cachekit.record() as log:
            assert_same(
                tiled(W, make_rows(batch_size)),
                PROGRAMS[name](step)(W, make_rows(batch_size)),
                2e-4,
            )
        assert (log.compiles > 0) == (batch_size == 6), log


@pytest.mark.parametrize("name", ["scan", "grad of scan", "checkpoint", "nested"])
def test_new_batch_size_needs_no_trace(name):
    for batch_size in (8, 13):
        with cachekit.record() as log:
            tiled = PROGRAMS[name](cached_subfunction(step, tile=4, trace="cached"))
            assert_same(
                jax.jit(tiled)(W, make_rows(batch_size)),
                PROGRAMS[name](step)(W, make_rows(batch_size)),
                2e-4,
            )
    assert (log.traces, log.compiles) == (0, 0), log


@pytest.mark.slow
def test_eager_calls_match_inline_for_each_batch_and_tile_size():
    for tile, batch_size in itertools.product((1, 4), (0, 1, 4, 5, 8)):
        tiled = batch_rows(cached_subfunction(step, tile=tile))
        assert_same(tiled(W, make_rows(batch_size)), batch_rows(step)(W, make_rows(batch_size)))


def test_unusual_dtypes_and_shapes_match_inline(boundary):
    def f(key, flag, empty, small):
        samples = jax.random.normal(key, (2,), jnp.bfloat16)
        return jax.random.split(key), samples, ~flag, empty + 1, jnp.ones(0), 2.0, small + 1j

    args = jax.random.split(jax.random.key(0), 6), make_rows(6) > 0, jnp.ones((6, 0)), make_rows(6)
    assert_same(
        jax.vmap(cached_subfunction(f, tile=4, boundary=boundary))(*args), jax.vmap(f)(*args)
    )
    nibbles = jnp.arange(6).astype(jnp.int4)
    assert_same(jax.vmap(cached_subfunction(jnp.negative, tile=4))(nibbles), -nibbles)


def test_identity_function_returns_its_operands():
    assert_same(jax.vmap(cached_subfunction(lambda x: x, tile=4))(make_rows(5)), make_rows(5))


def test_infinite_padding_rows_do_not_affect_gradient(boundary):
    def compute_gradient(f):
        xs = jnp.array([1, 2, 3, 4, 0.0])
        return jax.grad(lambda w: jax.vmap(f, (None, 0))(w, xs).sum())(0.0)

    def f(w, x):
        return jnp.sqrt(w + x)

    assert (
        compute_gradient(cached_subfunction(f, tile=4, boundary=boundary))
        == compute_gradient(f)
        == jnp.inf
    )


def test_error_check_ignores_padding_rows():
    f = jax.jit(jax.vmap(cached_subfunction(lambda x: eqx.error_if(x, x <= 0, "too low"), tile=4)))
    assert_same(f(jnp.arange(1.0, 10)), jnp.arange(1.0, 10))
    with pytest.raises(Exception, match="too low"):
        f(jnp.arange(8.0, -1, -1)).block_until_ready()


def test_borrowed_operands_match_inline():
    def f(w, x):
        return jnp.tanh(x @ w)

    w = make_rows(600, 200).reshape(600, 600) / 30
    x = make_rows(70, 8, 200).reshape(70, 8, 600)
    tiled, inline = (jax.jit(jax.vmap(g, (None, 0))) for g in (cached_subfunction(f, tile=16), f))
    for scale in (1, 2, 3):
        assert_same(tiled(w * scale, x / scale**2), inline(w * scale, x / scale**2), 1e-4)


def test_tiled_call_inside_cached_trace_matches_inline():
    def program(wrap):
        inner = cached_subfunction(step, tile=4)
        return wrap(lambda w, x: batch_rows(inner)(w, x * 2))(W, make_rows(6))

    check_trace_is_skipped(program)


def test_nested_tiled_subfunctions_match_inline():
    inner = cached_subfunction(step, tile=3)
    outer = cached_subfunction(lambda w, x: inner(w, x * 2), tile=4)
    expected = make_gradient(batch_rows(lambda w, x: step(w, x * 2)))(W, make_rows(9))
    assert_same(make_gradient(batch_rows(outer))(W, make_rows(9)), expected, 1e-4)


def test_verify_accepts_tiles_without_recompiling(monkeypatch):
    monkeypatch.setenv("CACHEKIT_VERIFY", "1")
    for batch_size in (5, 6):
        with cachekit.record() as log:
            batch_rows(cached_subfunction(step, tile=4))(W, make_rows(batch_size))[
                0
            ].block_until_ready()
    assert log.compiles == 0


@pytest.mark.slow
def test_diffrax_gradient_matches_inline_without_recompiling():
    import diffrax

    def solve(w, y):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(w @ y))
        controller = diffrax.PIDController(1e-5, 1e-5)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, y, w, stepsize_controller=controller, max_steps=64
        ).ys

    tiled, inline = (
        jax.jit(make_gradient(jax.vmap(f, (None, 0))))
        for f in (cached_subfunction(solve, tile=4), solve)
    )
    assert_same(tiled(W, make_rows(7)), inline(W, make_rows(7)), 1e-3)
    with cachekit.record() as log:
        tiled(W, make_rows(9))
    assert log.compiles == 0
