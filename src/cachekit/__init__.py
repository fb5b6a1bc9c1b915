"""Compile a JAX function once, store it, and call it from any outer `jax.jit`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cachekit import _migrations, _shutdown
from cachekit._api.management.cache import Cache, configure
from cachekit._errors import CachekitError, CachekitWarning
from cachekit._events import Event, Log, record

if TYPE_CHECKING:
    from cachekit._api.enable import enable
    from cachekit._api.jit import jit
    from cachekit._api.split import split
    from cachekit._api.subfunction import cached_subfunction
    from cachekit._tools.bench.comparison import compare
    from cachekit._tools.suggest import suggest
    from cachekit._tools.warm.precompilation import warm, warm_many
    from cachekit._tools.watch import no_recompiles, watch

__all__ = [
    "Cache",
    "CachekitError",
    "CachekitWarning",
    "Event",
    "Log",
    "cached_subfunction",
    "compare",
    "configure",
    "enable",
    "jit",
    "no_recompiles",
    "record",
    "split",
    "suggest",
    "warm",
    "warm_many",
    "watch",
]

# Most of these import JAX or NumPy, so they load on first use.
_LAZY_EXPORTS = {
    "cached_subfunction": "cachekit._api.subfunction",
    "compare": "cachekit._tools.bench.comparison",
    "enable": "cachekit._api.enable",
    "jit": "cachekit._api.jit",
    "no_recompiles": "cachekit._tools.watch",
    "split": "cachekit._api.split",
    "suggest": "cachekit._tools.suggest",
    "warm": "cachekit._tools.warm.precompilation",
    "warm_many": "cachekit._tools.warm.precompilation",
    "watch": "cachekit._tools.watch",
}

_migrations.install_legacy_modules()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'cachekit' has no attribute {name!r}")
    if name != "split" or "jax" in sys.modules:
        # Import JAX first, because its import hooks import cachekit modules.
        importlib.import_module("jax")
        # `_jax.deferred_imports` must run before Equinox is imported.
        importlib.import_module("cachekit._jax")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
