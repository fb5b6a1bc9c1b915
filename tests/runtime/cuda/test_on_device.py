"""Tests that need a real GPU. `make gpu` runs these, and also the differential tests."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same

import cachekit

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")


def test_boundary_passes_self_test():
    info = cachekit.Cache().info(self_test=True)
    assert info["boundary"] == "native", info["reason"]


def test_data_stays_on_the_device():
    step = cachekit.cached_subfunction(lambda x: jnp.tanh(x @ x))
    x = jnp.eye(64) / 2
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 10, lambda _, x: step(x), x))
    with cachekit.record() as log, jax.transfer_guard_device_to_host("disallow"):
        result = loop(x)
    assert (log.compiles, log.fallbacks, result.device) == (1, 0, x.device)
    assert_same(result, jax.lax.fori_loop(0, 10, lambda _, x: jnp.tanh(x @ x), x), 1e-3)


def test_restart_hits_the_cache(project):
    code = "result = jax.value_and_grad(cached_subfunction(lambda x: x * x))(3.0)"
    project.run(code, seconds=400)
    restarted = project.run(code)
    assert (restarted.result, restarted.compiles, restarted.fallbacks) == ([9, 6], 0, 0)


def test_whole_program_takes_new_constants(project):
    code = """
        step = cached_subfunction(lambda x: x * x)
        with cachekit.enable(constants="dynamic"):
            value = jax.jit(lambda x: step(x) * {weight})(np.float32(3))
        result = value, log.whole_compiles
    """
    assert project.run(code.format(weight=1.5)).result == [13.5, 1]
    restarted = project.run(code.format(weight=2.5))
    assert (restarted.result, restarted.compiles, restarted.fallbacks) == ([22.5, 0], 0, 0)


def test_cachekit_jit_restarts_without_tracing(project):
    code = "result = cachekit.jit(lambda x: x @ x)(np.full((1, 1), 3, np.float32))"
    project.run(code)
    restarted = project.run(code)
    assert (restarted.result, restarted.traces) == ([[9]], 0)


def test_top_k_is_inlined_and_matches_jax():
    x = jax.random.normal(jax.random.key(0), (8, 4096))
    with pytest.warns(cachekit.CachekitWarning, match="XLA's own library"):
        actual = cachekit.cached_subfunction(lambda x: jax.lax.top_k(x, 4))(x)
    assert_same(actual, jax.lax.top_k(x, 4))
