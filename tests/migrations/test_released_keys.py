"""Programs keep the digests and forms that they were released with, so stored entries still hit.

released-keys.json has them for each JAX, as commit 7de09e1 gives them, except for "gradient that
saves", for which a minimum cut saves fewer residuals, and for the forms that borrow buffers. Run
as a script, this file prints them. The machine is left out of the keys, since a caller's digest
holds its callee's key.
"""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cachekit
from cachekit._compiler.cpu import CPU_COMPILER

X = np.ones(8, np.float32)
LARGE = np.ones((600, 600), np.float32)
TABLE = np.arange(8, dtype=np.float32)


def smooth(x):
    for i in range(20):
        x = jnp.sin(x * TABLE) + x / jnp.exp(x * x + i)
    return x


def scanned(x):
    return jax.lax.scan(lambda c, y: (jnp.tanh(c + y), c), x[0], x)[1]


def calling_python(x):
    return jax.pure_callback(np.sin, x, x)


def printing(x):
    jax.debug.print("{}", x, ordered=True)
    return x + 1


@jax.custom_jvp
def leaky(x):
    return jnp.where(x > 0, x, x / 4)


leaky.defjvps(lambda t, _, x: t * jnp.where(x > 0, x > 2, x < 3))


def checked(x):
    """Its rule shares a helper with it, and it has a constant among its residuals."""
    return eqx.error_if(jnp.where(x > 1, x > 4, x < 5) * leaky(x) * TABLE, x[0] < 0, "negative")


def gradient(f):
    return jax.value_and_grad(lambda x: f(x).sum())


PROGRAMS = {
    "held": lambda wrap: (wrap(lambda model, x: smooth(model).sum() * x), X, X[:3]),
    "borrowed": lambda wrap: (wrap(lambda x, w: jnp.tanh(x @ w)), LARGE[0], LARGE),
    "closed over": lambda wrap: (wrap(lambda x: x @ LARGE + TABLE[2]), LARGE[0]),
    "scanned": lambda wrap: (lambda xs: jax.lax.map(wrap(scanned), xs), LARGE[:3, :8]),
    "batched": lambda wrap: (jax.vmap(wrap(jnp.linalg.cholesky)), np.ones((2, 3, 3), np.float32)),
    "batched and held": lambda wrap: (
        jax.vmap(wrap(lambda model, x: smooth(model).sum() * x), (None, 0)),
        X,
        LARGE[:2, :3],
    ),
    "random": lambda wrap: (wrap(lambda key: jax.random.normal(key, (3,))), jax.random.key(0)),
    "jvp": lambda wrap: (lambda x: jax.jvp(wrap(smooth), (x,), (x,)), X),
    "gradient that recomputes": lambda wrap: (gradient(wrap(smooth)), X),
    "gradient that saves": lambda wrap: (gradient(wrap(lambda x: jax.nn.relu(x @ x))), LARGE),
    "gradient of a scan": lambda wrap: (gradient(wrap(scanned)), X),
    "nested": lambda wrap: (wrap(lambda x: wrap(jnp.sin)(x) * x), X),
    "gradient of nested": lambda wrap: (gradient(wrap(lambda x: wrap(smooth)(x) * x)), X),
    "callback": lambda wrap: (wrap(calling_python), X),
    "ordered callback": lambda wrap: (wrap(printing), X),
    "nested callbacks": lambda wrap: (
        wrap(lambda x: wrap(calling_python)(wrap(calling_python)(x)) + 1),
        X,
    ),
    "cached, with error_if": lambda wrap: (gradient(wrap(checked, trace="cached")), X),
    "callback boundary": lambda wrap: (
        cachekit.cached_subfunction(jnp.cos, boundary="callback"),
        X,
    ),
}


def get_stored_keys(name, directory):
    """Return the form and the digest of each executable that warming `PROGRAMS[name]` stores."""
    with (
        mock.patch.object(CPU_COMPILER, "get_key_components", lambda: {"platform": "cpu"}),
        mock.patch.dict(os.environ, CACHEKIT_DIR=str(directory)),
    ):
        jax.clear_caches()
        cachekit.warm(*PROGRAMS[name](cachekit.cached_subfunction))
    cache = cachekit.Cache(directory)
    parts = [cache.show(x.key)["parts"] for x in cache.ls() if x.kind in ("program", "whole")]
    return sorted(f"{x['form']}: {x['program']}" for x in parts)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_released_program_has_the_key_that_it_had(name, cache_dir):
    released = json.loads(Path(__file__).with_name("released-keys.json").read_text())
    if jax.__version__ not in released:
        pytest.skip("no release supported this JAX")
    assert get_stored_keys(name, cache_dir) == released[jax.__version__][name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        keys = {name: get_stored_keys(name, Path(scratch, name)) for name in PROGRAMS}
    print(json.dumps({jax.__version__: keys}, indent=1))
