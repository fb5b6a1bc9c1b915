"""A caller's key depends on the interface of each subfunction, and not on its body."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, by_name
from jax import lax
from whole import COMPILED, LOADED, LOWERED_AND_LOADED, as_job, counted, run

import cachekit
from cachekit import cached_subfunction
from cachekit._primitive import fallback_checks
from cachekit._reasons import FallbackKind, Reason

X = np.arange(1, 5, dtype=np.float32)


def wrap_in_scan(body):
    return lambda x: lax.scan(lambda c, _: (body(c) + 1, None), x, length=2)[0]


def wrap_in_shard_map(body):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    spec = jax.P("i")
    return jax.shard_map(
        lambda x: lax.psum(body(x), "i"), mesh=mesh, in_specs=spec, out_specs=jax.P()
    )


@pytest.mark.parametrize("trace", ["always", "cached"])
@pytest.mark.parametrize("caller", [wrap_in_scan, wrap_in_shard_map, jax.vmap])
def test_editing_callee_compiles_only_callee(caller, trace):
    for body, expected in (jnp.sin, COMPILED), (jnp.cos, LOADED), (jnp.tanh, LOADED):
        result = run(caller(cached_subfunction(body, name="f", trace=trace)), X)
        assert (result.counts, result.log.compiles) == (expected, 1)
        assert_same(result.value, jax.jit(caller(body))(X))


def test_editing_tiled_callee_compiles_only_callee():
    for body, expected in (jnp.sin, COMPILED), (jnp.cos, LOADED):
        result = run(jax.vmap(cached_subfunction(body, name="f", tile=2)), X)
        assert (result.counts, result.log.compiles) == (expected, 1)
        assert_same(result.value, body(X))


def test_module_keyed_caller_is_loaded_after_callee_edit():
    for body, expected in (jnp.sin, COMPILED), (jnp.cos, LOWERED_AND_LOADED):
        inner = cached_subfunction(body, name="f")
        result = run(lambda x, f=inner: jax.pure_callback(np.negative, x, f(x)), X)
        assert result.counts == expected
        assert_same(result.value, -body(X))


def test_different_callee_interface_is_a_miss():
    bodies = [lambda x, y: (x + y, x * y), lambda x, y: (x + y, y), lambda x, y: (x + 1, x * 2)]
    for body in bodies:
        result = run(cached_subfunction(body, name="f"), X, X + 1)
        assert result.counts == COMPILED
        assert_same(result.value, jax.jit(body)(X, X + 1))


def test_permuted_callees_give_correct_results():
    sin, cos = (cached_subfunction(body, name="f") for body in (jnp.sin, jnp.cos))
    for first, second, third in (sin, cos, sin), (cos, sin, cos), (sin, cos, cos), (sin, sin, sin):
        result = run(lambda x, f=first, g=second, h=third: (f(x), g(x + 1), h(x + 2)), X)
        assert_same(result.value, (first(X), second(X + 1), third(X + 2)))


def test_concurrently_compiled_callers_keep_their_callees():
    bodies = [jnp.sin, jnp.cos, jnp.tanh, jnp.exp]
    results = {}
    with cachekit.enable(), counted() as result:
        lowered = [
            as_job(wrap_in_scan(cached_subfunction(body, name="f"))).lower(X) for body in bodies
        ]
        threads = [
            threading.Thread(target=lambda i=i: results.update({i: lowered[i].compile()}))
            for i in reversed(range(4))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert result.compiled == 1
    for i, body in enumerate(bodies):
        assert_same(results[i](X), wrap_in_scan(body)(X))


def test_caller_compiles_after_enable_is_undone():
    with cachekit.enable():
        lowered = as_job(wrap_in_scan(cached_subfunction(jnp.sin))).lower(X)
    assert_same(lowered.compile()(X), wrap_in_scan(jnp.sin)(X))


@pytest.mark.parametrize("is_inlined_in_stub", [False, True])
@pytest.mark.filterwarnings("ignore::cachekit.CachekitWarning")
def test_inlined_callee_is_part_of_key(monkeypatch, is_inlined_in_stub):
    for body in jnp.sin, jnp.cos:
        reasons = [Reason(FallbackKind.COLLECTIVE, "for a test.")] * 9
        fallback_reasons = iter(reasons if is_inlined_in_stub else [None, *reasons])
        monkeypatch.setattr(
            fallback_checks,
            "find_lowering_fallback_reason",
            lambda *_, remaining=fallback_reasons: next(remaining),
        )
        result = run(wrap_in_scan(cached_subfunction(body, name="f")), X)
        assert result.counts == COMPILED
        assert_same(result.value, wrap_in_scan(body)(X))


def make_body_with_expensive_operand(operand_index):
    def body(a, b, c):
        expensive = (a, b, c)[operand_index]
        for _ in range(60):
            expensive = jnp.sin(expensive)
        return (expensive + a * 2 - b * 3 + c).sum()

    return body


@pytest.mark.parametrize("tile", [0, 2])
def test_invariant_operands_of_callee_do_not_affect_caller(tile):
    calling_conventions = set()
    for operand_index, expected in (0, COMPILED), (1, LOADED), (2, LOADED):
        body = make_body_with_expensive_operand(operand_index)
        inner = cached_subfunction(body, name="f", tile=tile)
        result = run(jax.vmap(inner) if tile else inner, X, X * X, -X)
        assert result.counts == expected
        assert_same(result.value, (jax.vmap(body) if tile else body)(X, X * X, -X))
        [key] = (event.key for event in result.log.events if event.kind == "compile")
        calling_conventions.add(cachekit.Cache().show(key)["parts"]["form"])
    assert tile or len(calling_conventions) == 3


def test_named_user_function_keeps_nested_library_boundary():
    def run_with_reward(formula):
        with cachekit.split("optax:huber_loss"):
            step = by_name(lambda x: formula(optax.huber_loss(x)))
            result = run(step, X)
        assert_same(result.value, formula(optax.huber_loss(X)))
        return result.counts, sorted(
            event.name for event in result.log.events if event.kind == "compile"
        )

    assert run_with_reward(jnp.square) == (COMPILED, ["fun", "huber_loss"])
    assert run_with_reward(jnp.sqrt) == (LOADED, ["fun"])
