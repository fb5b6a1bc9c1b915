"""A call that depends on the whole batch is compiled untiled, with one warning."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax import lax
from jax.experimental import io_callback

import cachekit
from cachekit import Cache, CachekitError, CachekitWarning, cached_subfunction

X = jnp.arange(1.0, 7)


@jax.custom_batching.custom_vmap
def subtract_batch_mean(x):
    return x


subtract_batch_mean.def_vmap(lambda batch_size, batched, x: (x - x.mean(), True))


def make_identity_with_vjp(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


def assert_untiled(program, f, reason):
    tiled = cached_subfunction(f, tile=4)
    with pytest.warns(CachekitWarning, match=f"whole batch.*{reason}") as warnings:
        for _ in range(2):
            assert_same(jax.jit(lambda: program(tiled))(), program(f))
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x / lax.psum(x, "rows"), "other rows"),
        (lambda x: x * lax.axis_index("rows"), "other rows"),
        (
            lambda x: lax.scan(lambda x, _: (subtract_batch_mean(x), None), x, length=1)[0],
            "custom_vmap",
        ),
        (cached_subfunction(subtract_batch_mean), "custom_vmap"),
        (lambda x: x - eqxi.unvmap_max(x.astype(int)), "unvmap_max"),
    ],
)
def test_dependent_rows_are_not_tiled(f, reason):
    assert_untiled(lambda f: jax.vmap(f, axis_name="rows")(X), lambda x: f(x), reason)


def test_rbg_keys_are_not_tiled():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 6)
    assert_untiled(lambda f: jax.vmap(f)(keys), jax.random.uniform, "rbg")


@pytest.mark.parametrize("callback_kind", ["pure", "io", "debug", "ordered", "backward"])
def test_callback_runs_once_per_row(callback_kind):
    calls = []

    def record_call(x):
        calls.append(float(x))
        return x

    def call_pure_callback(x):
        return jax.pure_callback(record_call, x, x, vmap_method="sequential")

    f = {
        "pure": call_pure_callback,
        "io": lambda x: io_callback(record_call, x, x),
        "debug": lambda x: (jax.debug.callback(record_call, x), x)[1],
        "ordered": lambda x: (jax.debug.callback(record_call, x, ordered=True), x)[1],
        "backward": make_identity_with_vjp(call_pure_callback),
    }[callback_kind]
    batched = jax.vmap(cached_subfunction(f, tile=4))
    with pytest.warns(CachekitWarning, match="whole batch"):
        result = jax.vjp(batched, X)[1](X) if callback_kind == "backward" else batched(X)
        jax.block_until_ready(result)
        jax.effects_barrier()
    assert sorted(calls) == X.tolist()


def test_effect_in_unused_backward_pass_runs_once_per_row():
    calls = []
    f = make_identity_with_vjp(lambda x: (jax.debug.callback(calls.append, x), x)[1])
    with pytest.warns(CachekitWarning, match="whole batch"):
        jax.jit(lambda: jax.vjp(jax.vmap(cached_subfunction(f, tile=4)), X)[1](X) and None)()
    jax.effects_barrier()
    assert len(calls) == len(X)


def test_effect_in_unused_jvp_runs_once_per_row():
    calls = []
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda tangent, _, x: (jax.debug.callback(calls.append, x), tangent)[1])
    with pytest.warns(CachekitWarning, match="derivative has side effects"):
        jax.jit(lambda: jax.jvp(jax.vmap(cached_subfunction(f, tile=4)), (X,), (X,)) and None)()
    jax.effects_barrier()
    assert len(calls) == len(X)


def test_summed_gradient_under_checkpoint_is_not_tiled():
    def program(f):
        gradient = jax.grad(lambda w: jax.vmap(f, (None, 0))(w, X).sum())
        return jax.grad(jax.checkpoint(lambda w: jnp.sin(gradient(w))))(0.3)

    assert_untiled(program, lambda w, x: jnp.sin(w * x), "again under jax.checkpoint")


def test_custom_vjp_of_shared_operand_is_not_tiled():
    clip_gradient = make_identity_with_vjp(lambda x: jnp.clip(x, -1, 1))

    def program(f, argnum=0):
        return jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum(), argnum)(2.0, X)

    def f(w, x):
        return clip_gradient(w) * clip_gradient(x)

    assert_untiled(program, f, "custom_vjp")
    assert_same(program(cached_subfunction(f, tile=4), 1), program(f, 1))


def test_custom_derivative_that_uses_the_axis_name_is_not_tiled():
    f = jax.custom_jvp(lambda x: x)
    f.defjvps(lambda tangent, _, x: tangent * lax.pmean(x, "rows"))
    assert_untiled(lambda f: jax.vjp(jax.vmap(f, axis_name="rows"), X)[1](X), f, "named axis")


def test_shared_result_with_per_row_derivative_is_not_tiled():
    constant_one = jax.custom_jvp(lambda x: jnp.ones(()))
    constant_one.defjvps(lambda tangent, *_: tangent)

    def try_jvp(tile):
        try:
            return jax.jvp(jax.vmap(cached_subfunction(constant_one, tile=tile)), (X,), (X,))[
                1
            ].tolist()
        except TypeError, ValueError, AssertionError:  # JAX rejects it inside any jit.
            return None

    with pytest.warns(CachekitWarning, match="differ by row"):
        assert try_jvp(4) == try_jvp(0)


def test_nested_vmap_above_broadcast_limit_is_not_tiled():
    f = jax.vmap(jax.vmap(cached_subfunction(jnp.dot, tile=4), (None, 0)), (0, None))
    with pytest.warns(CachekitWarning, match="broadcast to"):
        cachekit.warm(f, np.ones((2, 500, 500), np.float32), np.ones((200, 500), np.float32))


def test_invalid_tile_size_is_rejected(monkeypatch):
    for invalid_size in (-1, 1.5, "128", True):
        with pytest.raises((TypeError, ValueError), match="such as 128, or 0"):
            cached_subfunction(jnp.sin, tile=invalid_size)
    monkeypatch.setenv("CACHEKIT_TILE", "big")
    with pytest.raises(CachekitError, match=r"CACHEKIT_TILE must be .* not 'big'"):
        cached_subfunction(jnp.sin)(1.0)


@pytest.mark.parametrize(("tile", "compile_count"), [(None, 1), (0, 2), (np.int64(2), 1)])
def test_tile_size_defaults_to_environment_variable(monkeypatch, tile, compile_count):
    monkeypatch.setenv("CACHEKIT_TILE", " 4 ")
    with cachekit.record() as log:
        for batch_size in (3, 6):
            jax.vmap(cached_subfunction(jnp.sin, tile=tile))(X[:batch_size])
    assert log.compiles == compile_count


def test_miss_for_new_batch_size_suggests_tiles():
    for batch_size in (3, 6):
        jax.vmap(cached_subfunction(lambda x: x + 1))(X[:batch_size])
    text = str(Cache().explain()[0])
    assert "3 -> 6" in text and "tile=" in text and "Pad" not in text
