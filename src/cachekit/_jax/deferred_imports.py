"""Imports `jax.extend` without invalidating JAX's in-memory caches.

That package imports Pallas, which adds two settings to the key of each of JAX's caches, so every
`jit` would recompile. Neither cachekit nor Equinox uses Pallas. In a process that may already have
compiled a program, Pallas is therefore imported on first access.
"""

import importlib
import sys
from types import ModuleType

from cachekit._jax.private_api import IS_TESTED_JAX_VERSION, find_private_symbol

_PALLAS_MODULE_NAME = "jax.extend.pallas"


def _import_without_pallas() -> None:
    sys.modules[_PALLAS_MODULE_NAME] = ModuleType(_PALLAS_MODULE_NAME)
    try:
        package = importlib.import_module("jax.extend")
    finally:
        del sys.modules[_PALLAS_MODULE_NAME]
    del vars(package)["pallas"]
    vars(package)["__getattr__"] = _import_pallas_lazily


def _import_pallas_lazily(name: str) -> ModuleType:
    if name != "pallas":
        raise AttributeError(f"module 'jax.extend' has no attribute {name!r}")
    return importlib.import_module(_PALLAS_MODULE_NAME)


WAS_JAX_EXTEND_IMPORTED = "jax.extend" in sys.modules
"""Whether other code imported `jax.extend` before cachekit did."""

DEFERRED_SETTINGS: dict[str, object] = {}
"""The settings that the import would have added, with their defaults. Cache keys include them."""

if (
    IS_TESTED_JAX_VERSION
    and not sys.modules.keys() & {"jax.extend", "jax._src.pallas.core"}
    and find_private_symbol("xla_bridge.backends_are_initialized")()
):
    _import_without_pallas()
    DEFERRED_SETTINGS.update(pallas_grid_context=None, pallas_dynamic_shapes_export=False)
