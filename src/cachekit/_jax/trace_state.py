"""Reads the active trace, the trace of a tracer, and the attributes of a jitted function."""

import jax
from jax.stages import Wrapped

from cachekit._jax.private_api import find_private_symbol
from cachekit._jax.trace_context import JIT_ATTRIBUTE_NAMES

_trace_ctx = find_private_symbol("core.trace_ctx")
fun_name = find_private_symbol("util.fun_name")


def get_current_trace() -> object:
    return _trace_ctx.trace


def find_tracer_trace(value: object) -> object:
    """Return the trace that `value` belongs to, or `None` if it is not a tracer."""
    is_tracer = issubclass(type(value), jax.core.Tracer)
    return getattr(value, "_trace", None) if is_tracer else None


def find_jit_static_arguments(value: object) -> tuple[list[int], list[str]] | None:
    """Return the `static_argnums` and `static_argnames` of `value`, or `None` if not jitted."""
    if type(value).__name__ != "PjitFunction":
        return None
    state: dict[str, list] = value.__getstate__()  # type: ignore[assignment]
    return state["static_argnums"], state["static_argnames"]


def copy_function_attributes(source: Wrapped, jitted: Wrapped) -> Wrapped:
    """Replace the attributes that `jitted` copied from its function with those of `source`."""
    jit_attributes = {
        name: value for name, value in vars(jitted).items() if name in JIT_ATTRIBUTE_NAMES
    }
    vars(jitted).clear()
    vars(jitted).update(vars(source) | jit_attributes)
    return jitted
