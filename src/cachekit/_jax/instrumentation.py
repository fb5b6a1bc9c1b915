"""Exposes the private JAX state that `_tools` intercepts or reads. Any of it may be missing."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from cachekit._jax import patch_points
from cachekit._jax.private_api import find_private_symbol
from cachekit._jax.trace_context import trace_context_names

_LOWERS_WITHOUT_UNUSED_INPUTS = jax.__version_info__ >= (0, 12, 2)


def _find_optional_symbol(path: str) -> Any:
    return find_private_symbol(path.removeprefix("jax._src."), None)


def find_instrumentation_incompatibility(*points: patch_points.PatchPoint) -> str | None:
    if incompatibility := patch_points.find_patch_incompatibility(*points):
        return incompatibility
    return None if _trace_ctx else f"JAX {jax.__version__} has no trace_ctx"


@contextlib.contextmanager
def intercept_calls(
    patch_point: patch_points.PatchPoint, interceptor: patch_points.Interceptor
) -> Iterator[None]:
    remove_interceptor = patch_point.add_interceptor(interceptor, priority=1)
    try:
        yield
    finally:
        remove_interceptor()


@contextlib.contextmanager
def listen_for_durations(on_duration: Callable[..., None]) -> Iterator[None]:
    jax.monitoring.register_event_duration_secs_listener(on_duration)
    try:
        yield
    finally:
        # Other code may have cleared all listeners.
        with contextlib.suppress(AssertionError, ValueError):
            jax.monitoring.unregister_event_duration_listener(on_duration)


_trace_ctx = _find_optional_symbol("core.trace_ctx")


def get_current_trace_name() -> str:
    """Return the class name of the innermost trace, or "" during eager execution."""
    return type(_trace_ctx.trace).__name__.removeprefix("EvalTrace")


def is_staging() -> bool:
    """Return whether operations are being staged to a jaxpr, possibly through transformations."""
    trace = _trace_ctx.trace
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_call_dispatch() -> bool:
    """Return whether the jitted function is being called, as opposed to `.lower` or `.trace`.

    Call this only from an interceptor of `INFER_PARAMS`.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next(
        frame for frame in frames if not frame.f_globals["__name__"].startswith("cachekit.")
    )
    return caller.f_code.co_name == "cache_miss"


def get_static_arguments(jit_info: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    return jit_info.static_argnums, jit_info.static_argnames


def get_jit_effects(jit_params: Any) -> object:
    return jit_params.params["jaxpr"].effects


def format_jit_options(jit_info: object) -> str:
    names = ("donate_argnums", "in_shardings_leaves", "out_shardings_leaves", "keep_unused")
    return repr([getattr(jit_info, name, None) for name in (*names, "compiler_options_kvs")])


def find_eager_primitive_params(fun: Callable[..., object]) -> Mapping[str, Any] | None:
    """Return the primitive's parameters if JAX created `fun` to apply one primitive eagerly."""
    if not getattr(fun, "_apply_primitive", False):
        return None
    return inspect.getclosurevars(fun).nonlocals.get("params", {})


def find_pmap_function(closure_vars: Mapping[str, Any]) -> Any:
    """Return the function passed to `jax.pmap`, given the closure variables of its result."""
    if "infer_params" in closure_vars:
        closure_vars = inspect.getclosurevars(closure_vars["infer_params"]).nonlocals
    return (
        closure_vars["wrapped_fun"].f if "wrapped_fun" in closure_vars else closure_vars.get("fun")
    )


def _list_cache_keys(cached_function_path: str) -> list[Any]:
    return list(_find_optional_symbol(cached_function_path).cache_keys())


def iter_cached_traces(fun: object) -> Iterator[tuple[Any, ...]]:
    """Yield the settings and abstract arguments of each trace of `fun` in JAX's cache."""
    names = trace_context_names()
    for fun_ref, settings, args, _ in _list_cache_keys("interpreters.partial_eval.trace_to_jaxpr"):
        if fun_ref() is fun:
            yield dict(zip(names, settings, strict=True)), *args[0].unflatten()


def iter_cached_lowerings(
    jit_params: Any, input_names: Sequence[str]
) -> Iterator[dict[str, object]]:
    """Yield the sharding by input name for each lowering of a trace in JAX's cache.

    The sharding of an uncommitted input is `None`.
    """
    jaxpr = jit_params.params["jaxpr"]
    if len(input_names) != len(jaxpr.in_avals):
        return
    if _LOWERS_WITHOUT_UNUSED_INPUTS:
        dce_options = jit_params.params["keep_unused"], tuple(jit_params.params["donated_invars"])
        jaxpr, _, kept_indices = _find_optional_symbol("interpreters.pxla._dce_jaxpr")(
            jaxpr, *dce_options
        )
        input_names = [input_names[i] for i in sorted(kept_indices)]
    for jaxpr_ref, _, args, _ in _list_cache_keys("pjit._pjit_lower"):
        if jaxpr_ref() is jaxpr:
            shardings = (
                sharding if isinstance(sharding, jax.sharding.Sharding) else None
                for sharding in args[0]
            )
            yield dict(zip(input_names, shardings, strict=True))
