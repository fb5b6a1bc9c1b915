"""Names, records and defers the events of `jax.monitoring`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import jax

from cachekit._jax import patch_points

TRACE_DURATION_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_DURATION_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILE_DURATION_EVENT = "/jax/core/compile/backend_compile_duration"
CACHE_RETRIEVAL_TIME_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"
COMPILE_TIME_SAVED_EVENT = "/jax/compilation_cache/compile_time_saved_sec"
CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"


def record_cache_hit(retrieval_seconds: float, seconds_saved: float) -> None:
    """Report a cachekit hit to listeners, with the events of a hit in JAX's persistent cache."""
    jax.monitoring.record_event(CACHE_HIT_EVENT)
    jax.monitoring.record_event_duration_secs(COMPILE_TIME_SAVED_EVENT, seconds_saved)
    jax.monitoring.record_event_duration_secs(CACHE_RETRIEVAL_TIME_EVENT, retrieval_seconds)


class _DeferredMonitoringEvents(threading.local):
    pending_calls: list[Callable[[], object]] | None = None


_deferred_events = _DeferredMonitoringEvents()


@contextlib.contextmanager
def defer_monitoring_events() -> Iterator[None]:
    """Deliver this thread's monitoring events to listeners only when the block exits.

    A listener cannot affect a trace, but one that ran during it would be recorded as a dependency.
    """
    _install_event_interceptors()
    outer_calls = _deferred_events.pending_calls
    pending_calls: list[Callable[[], object]] = []
    _deferred_events.pending_calls = pending_calls
    try:
        yield
    finally:
        _deferred_events.pending_calls = outer_calls
        for record_event in pending_calls:
            _record_or_defer_event(record_event)


def _record_or_defer_event(
    record_event: Callable[..., object], /, *args: object, **kwargs: object
) -> None:
    if _deferred_events.pending_calls is None:
        record_event(*args, **kwargs)
    else:
        _deferred_events.pending_calls.append(functools.partial(record_event, *args, **kwargs))


@functools.cache
def _install_event_interceptors() -> None:
    for patch_point in patch_points.RECORD_EVENT:
        if not patch_point.find_incompatibility():
            patch_point.add_interceptor(_record_or_defer_event)
