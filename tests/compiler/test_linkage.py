"""A program with callees is loaded from its stored linkage, without lowering any module."""

import shutil
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from skipping import cached

import cachekit
from cachekit import Cache, CachekitWarning, _jax, cached_subfunction
from cachekit._compiler import lookup
from cachekit._primitive import lowering
from cachekit._reasons import FallbackKind, Reason

X = np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def lower_spy(monkeypatch):
    monkeypatch.setattr(_jax, "lower_standalone_module", Mock(wraps=_jax.lower_standalone_module))
    return _jax.lower_standalone_module


def compute_sine(x):
    return jnp.sin(x)


def make_call_tree(wrap):
    leaf = wrap(compute_sine)
    middle = wrap(lambda x: jax.pure_callback(np.cos, x, leaf(x)))
    return wrap(lambda x: middle(x) * leaf(x))


def test_call_tree_loads_without_lowering(lower_spy):
    make_call_tree(cached)(X)
    assert lower_spy.call_count == 3
    lookup._memory_cache.clear()
    with cachekit.record() as log:
        assert_same(make_call_tree(cached)(X), make_call_tree(lambda f: f)(X))
    assert (lower_spy.call_count, log.traces, log.hits) == (3, 0, 3)


def test_corrupt_callee_is_recompiled(cache_dir):
    make_call_tree(cached)(X).block_until_ready()
    (leaf,) = (
        entry for entry in Cache().ls() if (entry.kind, entry.name) == ("program", "compute_sine")
    )
    (cache_dir / leaf.path).write_bytes(b"corrupt")
    lookup._memory_cache.clear()
    with pytest.warns(CachekitWarning, match="is refused"), cachekit.record() as log:
        assert_same(make_call_tree(cached)(X), make_call_tree(lambda f: f)(X))
    assert log.compiles == 1


def test_callee_with_separate_store_is_not_loaded_from_caller_store(tmp_path):
    def call_nested():
        inner = cached_subfunction(lambda x: x * 3, cache=tmp_path / "own")
        return cached(lambda x: inner(x) + 1)(X)

    cached_subfunction(lambda x: x * 3)(X)
    call_nested()
    shutil.rmtree(tmp_path / "own")
    with cachekit.record() as log:
        assert_same(call_nested(), jnp.asarray(X * 3 + 1))
    assert log.compiles == 1


def test_inlined_callee_warns_in_every_run(monkeypatch):
    reason = Reason(FallbackKind.COLLECTIVE, "it is a test.")
    find_reason = Mock(side_effect=[None, reason] * 2)  # The caller is checked first.
    monkeypatch.setattr(lowering.fallback_checks, "find_lowering_fallback_reason", find_reason)
    for _ in range(2):
        inner = cached(lambda x: x * 3)
        with pytest.warns(CachekitWarning, match="it is a test"):
            cached(lambda x: inner(x) + 1)(X)  # noqa: B023


@pytest.mark.slow
def test_callees_are_recompiled_after_background_load_fails(project):
    code = """
        import warnings
        from cachekit._compiler import CPU_COMPILER, loader, lookup
        def call_nested():
            wrap = cached_subfunction(trace="cached")
            leaf = wrap(lambda x: jnp.sin(x))
            middle = wrap(lambda x: jax.pure_callback(np.cos, x, leaf(x)))
            return float(wrap(lambda x: middle(x) * leaf(x))(jnp.float32(1)))
        def raise_load_error(*_):
            raise jax.errors.JaxRuntimeError("it does not load")
        result = [call_nested()]
        lookup._memory_cache.clear()
        loader._MIN_BACKGROUND_LOAD_BYTES = 0
        CPU_COMPILER.load = raise_load_error
        warnings.simplefilter("ignore")
        result.append(call_nested())
    """
    assert project.run(code).result == pytest.approx([np.cos(np.sin(1)) * np.sin(1)] * 2)
