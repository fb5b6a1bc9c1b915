"""Any transform after the trace may lack a manifest. The lazy jaxpr is then materialized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import cachekit
from cachekit._trace_cache.manifests.transform_cache import CachedTransform

X = np.linspace(0.1, 1, 6, dtype=np.float32).reshape(2, 3)


def insert_one(x):
    """Emit a hijax primitive, which JAX 0.12.1 expands before it lowers a caller."""
    return jnp.insert(jnp.sin(x), 0, 1.0)


CALLERS = {
    "scan": lambda f: lambda x: jax.lax.map(f, x[None]),
    "gradient": lambda f: jax.grad(lambda x: f(x).sum()),
    "checkpoint": lambda f: jax.grad(
        lambda x: jax.checkpoint(lambda x: f(x) * f(jax.lax.stop_gradient(x)))(x).sum()
    ),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    "stored_kinds", [["vmap"], ["vmap", "prune"], ["vmap", "lower", "checkpoint"]]
)
def test_call_is_split_when_manifests_are_missing(stored_kinds, caller, monkeypatch):
    def store_selected_manifest(transform, *args, store_manifest=CachedTransform._store_manifest):
        if transform.kind.name in ("trace", *stored_kinds):
            store_manifest(transform, *args)

    monkeypatch.setattr(CachedTransform, "_store_manifest", store_selected_manifest)
    expected = CALLERS[caller](jax.vmap(insert_one))(X)
    for _ in range(2):
        subfunction = cachekit.cached_subfunction(insert_one, trace="cached")
        with cachekit.record() as log:
            assert_same(jax.jit(CALLERS[caller](jax.vmap(subfunction)))(X), expected)
        assert log.fallbacks == 0
