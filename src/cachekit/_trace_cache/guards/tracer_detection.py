"""Finds tracers inside objects that pytree flattening treats as leaves."""

import gc
import types
from typing import Any

import jax

from cachekit._trace_cache.guards.object_state import is_plain_data

_MAX_ITEMS = 1000


def contains_tracer(value: Any, depth: int = 5) -> bool:
    """Return whether `value`, such as a closure, reaches a tracer within `depth` references."""
    cls = type(value)
    if issubclass(cls, jax.core.Tracer):
        return True
    if depth == 0 or is_plain_data(value) or issubclass(cls, jax.Array | type | types.ModuleType):
        return False
    if cls is types.FunctionType:
        children = [value.__closure__, value.__defaults__]
    else:
        children = gc.get_referents(value)
    return any(contains_tracer(child, depth - 1) for child in children[:_MAX_ITEMS])
