"""Reads and restores the settings that affect tracing, and reads a jitted function's state."""

import contextlib
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from cachekit._jax.deferred_imports import DEFERRED_SETTINGS
from cachekit._jax.private_api import MISSING_FOR_MANIFESTS, find_private_symbol

convert_element_type = find_private_symbol("lax.lax._convert_element_type")
_trace_context = find_private_symbol("config.trace_context")
trace_context_names = find_private_symbol("config.trace_context_names")
_canonicalize_value = find_private_symbol("dtypes.canonicalize_value")
_trace_state_clean = find_private_symbol("core.trace_state_clean")
_trace_ctx = find_private_symbol("core.trace_ctx", MISSING_FOR_MANIFESTS)
_config_ext = find_private_symbol("config.config_ext")

# Each of JAX's caches is keyed by the values of a list of settings. `jax.make_user_context` adds a
# setting to that list, and so invalidates every program that the process has compiled. The token
# of `isolate_trace_caches` is therefore attached to a setting that is already in the list. JAX
# only tests whether `jax_xla_profile_version` is positive, and has no context manager for it that
# would discard the token.
_jax_xla_profile_version = find_private_symbol("config.jax_xla_profile_version")

JIT_ATTRIBUTE_NAMES = {"_fun", "_jit_info"}


class _IntWithToken(int):
    """An `int` whose equality and hash also depend on `token`."""

    token: Hashable

    def __eq__(self, other: object) -> bool:
        return type(other) is _IntWithToken and (int(self), self.token) == (int(other), other.token)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self), self.token))


@contextlib.contextmanager
def isolate_trace_caches(token: Hashable) -> Iterator[None]:
    """Make JAX reuse only the traces and lowerings that were cached under the same `token`.

    The token outside any such block is `None`.
    """
    if _jax_xla_profile_version is None:  # Every subfunction is inlined, and nothing is stored.
        yield
        return
    value = int(_jax_xla_profile_version.value)
    if token is not None:
        value = _IntWithToken(value)
        value.token = token
    previous = _jax_xla_profile_version.swap_local(value)
    try:
        yield
    finally:
        _jax_xla_profile_version.set_local(previous)


def _strip_token(value: object) -> object:
    return int(value) if type(value) is _IntWithToken else value


def get_trace_settings() -> dict[str, Any]:
    """Return the settings in JAX's trace context, which can change a compiled program."""
    return dict(_list_trace_settings())


def _list_trace_settings() -> list[tuple[str, object]]:
    """Return the trace context sorted by name, whether or not Pallas has been imported."""
    pairs = list(zip(trace_context_names(), map(_strip_token, _trace_context()), strict=True))
    pairs += (item for item in DEFERRED_SETTINGS.items() if item[0] not in trace_context_names())
    return sorted(pairs, key=lambda pair: pair[0])


def get_non_trace_settings() -> dict[str, object]:
    """Return JAX's other settings, except those for diagnostics and device selection."""
    values = jax.config.values
    return {name: values[name] for name in _list_non_trace_setting_names(len(values))}


@functools.lru_cache(maxsize=1)
def _list_non_trace_setting_names(_setting_count: int) -> list[str]:
    excluded_pattern = (
        "cache|_log_|logging|dump|traceback|guard|debug|leak|warn|report|color|verbose|platform|"
        "backend|visible_devices|timeout|mtls|distributed|cross_host|share_binary|mock|num_cpu"
    )
    names = jax.config.values.keys() - set(trace_context_names())
    return sorted(name for name in names if not re.search(excluded_pattern, name))


def list_trace_context_values() -> list[object]:
    """Return the values whose change makes JAX retrace, in a process-independent form."""
    return [
        _describe_axis_env(_trace_ctx.axis_env) if name == "axis_env_state" else value
        for name, value in _list_trace_settings()
    ]


def _describe_axis_env(axis_env: Any) -> list[list[object]]:
    mesh_axis_names = axis_env.spmd_axis_names, axis_env.explicit_mesh_axis_names
    return [
        list(axis_env.axis_sizes.items()),
        *(sorted(map(repr, names)) for names in mesh_axis_names),
    ]


@functools.cache
def _list_config_states() -> list[Any]:
    modules = (sys.modules.get(f"jax._src.{name}") for name in ("config", "mesh", "layout"))
    candidates = [value for module in modules if module for value in vars(module).values()]
    candidates += [*getattr(jax.config, "_value_holders", {}).values()]
    candidates += [find_private_symbol("core.axis_env_state")]
    settings = {
        id(value): value for value in candidates if isinstance(value, _config_ext.Config)
    }.values()
    return list(settings)


def capture_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a context manager factory that restores the current settings, on any thread."""
    values = [_strip_token(setting.value) for setting in _list_config_states()]
    axis_env = _trace_ctx.axis_env

    @contextlib.contextmanager
    def restore_settings() -> Iterator[None]:
        changed = [
            (setting, value)
            for setting, value in zip(_list_config_states(), values, strict=True)
            if setting.value is not value
        ]
        previous_axis_env = _trace_ctx.axis_env
        previous = [(setting, setting.swap_local(value)) for setting, value in changed]
        _trace_ctx.set_axis_env(axis_env)
        try:
            yield
        finally:
            _trace_ctx.set_axis_env(previous_axis_env)
            for setting, value in previous:
                setting.set_local(value)

    return restore_settings


def is_eager() -> bool:
    """Return whether operations execute eagerly, with no enclosing trace or transformation."""
    # `_dispatch/compile_only.py` simulates an eager call with a trace that has this attribute.
    is_compile_only = hasattr(_trace_ctx.trace, "is_compile_only_trace")
    return (_trace_state_clean() or is_compile_only) and not jax.config.eager_constant_folding


def list_axis_names() -> list[object]:
    return list(_trace_ctx.axis_env.axis_sizes)


def has_only_string_axis_names() -> bool:
    """Return whether each axis name in scope is a string, and so is valid in another process."""
    return all(type(name) is str for name in list_axis_names())


def list_jit_options(jitted: Any) -> list[str]:
    """Return the `repr` of each option of `jitted`, excluding its source location."""
    # Use the pickle state, since attributes do not survive pickling.
    cache_miss = inspect.unwrap(jitted.__getstate__()["cache_miss"])
    closure_values = (cell.cell_contents for cell in cache_miss.__closure__)
    jit_info = next(value for value in closure_values if type(value).__name__ == "PjitInfo")
    return [
        repr(value) for name, value in jit_info._asdict().items() if not name.startswith("fun_")
    ]


def unwrap_jit(value: Any) -> object:
    """Return the function that `jax.jit` wrapped, or `value` itself if it is not jitted."""
    return value.__getstate__()["fun"] if type(value).__name__ == "PjitFunction" else value


def needs_dtype_conversion(value: object) -> bool:
    """Return whether `value` is a NumPy array of numbers that JAX copies to a narrower dtype."""
    return (
        type(value) is np.ndarray
        and value.dtype.kind in "iufc"
        and value.dtype != jax.dtypes.canonicalize_dtype(value.dtype)
    )


def has_stale_conversion(array: np.ndarray) -> bool:
    """Return whether JAX's cached 32-bit copy of `array` differs from its current contents.

    JAX reuses that copy while any trace references it, even after `array` is mutated.
    """
    if not needs_dtype_conversion(array):
        return False
    if _is_cached_conversion_stale(array):
        gc.collect()  # The trace that holds the copy may be garbage.
        return _is_cached_conversion_stale(array)
    return False


def _is_cached_conversion_stale(array: np.ndarray) -> bool:
    with np.errstate(all="ignore"):  # JAX may never convert `array`, so ignore overflow.
        cached_copy = np.asarray(_canonicalize_value(array))
        return cached_copy.tobytes() != array.astype(cached_copy.dtype).tobytes()
