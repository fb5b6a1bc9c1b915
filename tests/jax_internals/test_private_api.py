"""A missing JAX symbol disables a feature. On a supported JAX version, none may be missing."""

import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp

from cachekit import _jax
from cachekit._jax import thunk_extraction


def test_no_private_symbol_is_missing():
    module_infos = pkgutil.iter_modules(_jax.__path__, "cachekit._jax.")
    modules = [importlib.import_module(module.name) for module in module_infos]
    missing_lists = {
        name: symbols
        for module in modules
        for name, symbols in vars(module).items()
        if name.startswith("MISSING")
    }
    assert len(missing_lists) >= 2 and not any(missing_lists.values()), missing_lists


def test_jax_executor_uses_same_link_custom_call():
    is_public = jax.__version_info__ >= (0, 12, 2)
    executor = importlib.import_module("jax.executor" if is_public else "jax.experimental.thunky")

    def zero_array(x):
        executor.jit(executor.memzero)(ref := jax.new_ref(x))
        return ref[...]

    text = jax.jit(zero_array).trace(jnp.ones(4)).lower(lowering_platforms=("cuda",)).as_text()
    attributes = re.search(
        rf"@{thunk_extraction.LINK_TARGET}\(.*backend_config = \{{(module.*?i64)\}}", text
    )
    assert re.findall(r"(\w+) = ", attributes[1]) == [
        "module",
        "num_aliased_outputs",
        "num_scratch",
    ]
