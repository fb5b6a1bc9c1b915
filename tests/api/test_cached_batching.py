"""In the default mode, the batching of a large function is looked up by its digest."""

import functools
import gc
import weakref
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax.interpreters import batching
from primitive.test_transformations import PROGRAMS, TRANSFORMATIONS, apply_smooth_ops

from cachekit import _jax, cached_subfunction
from cachekit._primitive import cached_batching, transforms

X = np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def batch_jaxpr_mock(monkeypatch):
    """Treat every function as large, and return a mock that counts the uncached batchings."""
    monkeypatch.setattr(cached_batching, "MIN_EQUATION_COUNT", 0)
    monkeypatch.setattr(_jax, "batch_jaxpr", Mock(wraps=_jax.batch_jaxpr))
    return _jax.batch_jaxpr


def assert_matches_inline(run_program):
    assert_same(run_program(cached_subfunction), run_program(lambda fun: fun), 1e-4)


def test_batching_is_skipped_until_function_or_axis_changes(batch_jaxpr_mock):
    counts = []
    for gain, axis in [(2, 0), (2, 0), (3, 0), (3, 1)]:
        assert_matches_inline(
            lambda wrap: jax.jit(jax.vmap(wrap(lambda x: x.cumsum() * gain), axis))(X)  # noqa: B023
        )
        counts.append(batch_jaxpr_mock.call_count)
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize("name", [name for name in TRANSFORMATIONS | PROGRAMS if "vmap" in name])
def test_transformation_after_cached_batching_matches_inline(name):
    for _ in range(2):
        assert_matches_inline(
            PROGRAMS.get(name) or (lambda wrap: TRANSFORMATIONS[name](wrap(apply_smooth_ops)))
        )


def test_custom_vmap_runs_current_rule():
    def make_program(gain):
        f = jax.custom_batching.custom_vmap(jnp.sin)
        f.def_vmap(lambda _, is_batched, x: (x * gain, is_batched[0]))
        return lambda wrap: jax.vmap(wrap(f))(X)

    # This function has the same digest, and no user code that a recording would detect.
    assert_matches_inline(
        lambda wrap: jax.vmap(wrap(jax.custom_batching.sequential_vmap(jnp.sin)))(X)
    )
    assert_matches_inline(make_program(2))
    assert_matches_inline(make_program(3))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f: jax.jvp(f, (X,), (X,)),
        lambda f: jax.grad(lambda x: f(x).sum())(X),
        lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum())(X),
    ],
)
def test_custom_derivative_runs_current_rule(differentiate):
    def make_program(rule):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(functools.partial(jax.jvp, rule))  # A recording would detect user code here.
        return lambda wrap: differentiate(jax.vmap(wrap(lambda x: f(x))))

    assert_matches_inline(make_program(jnp.cos))
    assert_matches_inline(make_program(jnp.exp))


def test_nested_vmap_keeps_current_derivative_rule():
    def make_program(rule):
        f = jax.custom_jvp(jnp.sin)
        f.defjvp(functools.partial(jax.jvp, rule))
        return lambda wrap: jax.jvp(jax.vmap(jax.vmap(wrap(lambda x: f(x)))), (X,), (X,))

    assert_matches_inline(make_program(jnp.cos))
    assert_matches_inline(make_program(jnp.exp))


def test_equal_calls_share_one_result(monkeypatch):
    monkeypatch.setattr(
        cached_batching, "batch_with_cache", Mock(wraps=cached_batching.batch_with_cache)
    )
    jax.vmap(cached_subfunction(lambda x: jnp.tanh(x)))(X)
    arguments = cached_batching.batch_with_cache.call_args.args
    first, second = (cached_batching.batch_with_cache(*arguments).jaxpr for _ in range(2))
    assert first is second


def test_checkpoint_is_not_looked_up_without_tangent(monkeypatch):
    monkeypatch.setattr(
        transforms, "CheckpointTransform", Mock(wraps=transforms.CheckpointTransform)
    )

    def run_program(wrap):
        f = jax.vmap(wrap(lambda x: jnp.tanh(x)))
        return jax.grad(jax.checkpoint(lambda w, x: (w * f(x)).sum()))(1.0, X)

    assert_matches_inline(run_program)
    transforms.CheckpointTransform.assert_not_called()


def test_jaxpr_is_freed_with_its_calls():
    def trace_and_batch():
        f = cached_subfunction(lambda x: x.cumsum())
        jax.vmap(f)(X)
        return weakref.ref(_jax.batch_jaxpr.call_args.args[0])

    jaxpr = trace_and_batch()
    _jax.batch_jaxpr.reset_mock()
    jax.clear_caches()
    gc.collect()
    gc.collect()
    assert jaxpr() is None


def test_replaced_jax_batching_rule_is_used(monkeypatch):
    def run_program(wrap):
        jax.clear_caches()
        return jax.vmap(wrap(lambda x: jax.lax.sin(x)))(X)

    assert_matches_inline(run_program)
    rule = lambda _, args, dims, **params: (jnp.cos(args[0]), dims[0])  # noqa: E731
    monkeypatch.setitem(batching.fancy_primitive_batchers, jax.lax.sin_p, rule)
    assert_matches_inline(run_program)
    jax.clear_caches()
