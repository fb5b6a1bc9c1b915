"""Intercepts the JAX functions that a call goes through after it misses the C++ fast path.

A call on the fast path reaches none of them, so a steady-state loop has no overhead. The
interceptors are installed only while an observer is registered.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cachekit._jax import instrumentation, monitoring, patch_points
from cachekit._tools.watch import signatures
from cachekit._tools.watch.signatures import CallSignature, WatchedFunction


@dataclass
class SlowPathCall:
    """A call of a jitted function that missed the fast path. It references no array."""

    function: WatchedFunction
    signature: CallSignature | None
    previous_signatures: list[CallSignature] = field(default_factory=list)
    """The calls that JAX had already traced, if this is the function's first observed call."""
    seconds: float = 0.0
    has_compiled: bool = False
    is_dispatch: bool = False
    """False for `lower`, `trace` and `eval_shape`, which have no fast path."""
    fast_path_miss_reason: str | None = None
    """Why the next call will miss the fast path too."""


@dataclass(frozen=True, eq=False)
class SlowPathObserver:
    on_call: Callable[[SlowPathCall], None]
    is_notified_before_execution: bool = False
    """Whether to report a compilation before the call executes and donates its arguments."""


class _WatchThreadState(threading.local):
    current_call: SlowPathCall | None = None
    last_call: SlowPathCall | None = None
    depth = 0


_lock = threading.Lock()
_thread_state = _WatchThreadState()
_observers: list[SlowPathObserver] = []
_interceptor_stack = contextlib.ExitStack()
_seen_functions: weakref.WeakSet[object] = weakref.WeakSet()


@contextlib.contextmanager
def register_observer(observer: SlowPathObserver) -> Iterator[None]:
    with _lock:
        if not _observers:
            _install_interceptors()
        _seen_functions.clear()
        _observers.append(observer)
    try:
        yield
    finally:
        with _lock:
            _observers.remove(observer)
            if not _observers:
                _interceptor_stack.close()


def can_intercept_calls() -> bool:
    return not instrumentation.find_instrumentation_incompatibility(
        patch_points.INFER_PARAMS, patch_points.RUN_PYTHON_PJIT
    )


def list_limitations() -> list[str]:
    incompatibility = instrumentation.find_instrumentation_incompatibility(
        patch_points.INFER_PARAMS, patch_points.RUN_PYTHON_PJIT
    )
    if not incompatibility:
        return []
    return [f"{incompatibility}, so this cannot see retraces, and the cause of any recompile."]


def _install_interceptors() -> None:
    if can_intercept_calls():
        _interceptor_stack.enter_context(
            instrumentation.intercept_calls(patch_points.INFER_PARAMS, _intercept_infer_params)
        )
        _interceptor_stack.enter_context(
            instrumentation.intercept_calls(patch_points.RUN_PYTHON_PJIT, _intercept_execution)
        )
    _interceptor_stack.enter_context(instrumentation.listen_for_durations(_on_duration))


def _notify_observers(
    call: SlowPathCall, *, before_execution: bool = True, after_execution: bool = True
) -> None:
    for observer in list(_observers):
        if before_execution if observer.is_notified_before_execution else after_execution:
            observer.on_call(call)


def _intercept_infer_params(
    call_next: Callable[..., Sequence[object]],
    fun: Callable[..., object],
    options: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """Observe the step in which JAX looks up or creates the trace for a call."""
    if _thread_state.depth or instrumentation.is_staging():  # The call is part of an outer trace.
        return call_next(fun, options, args, kwargs)
    is_first_call = False
    with contextlib.suppress(TypeError):
        is_first_call = fun not in _seen_functions
        _seen_functions.add(fun)
    call = SlowPathCall(
        *signatures.describe_call(fun, options, args, kwargs, include_cached_traces=is_first_call)
    )
    call.is_dispatch = instrumentation.is_call_dispatch()
    start_time = time.perf_counter()
    _thread_state.depth = 1
    try:
        result = call_next(fun, options, args, kwargs)
    finally:
        _thread_state.depth = 0
    call.seconds = time.perf_counter() - start_time
    if call.previous_signatures and call.signature:
        call.previous_signatures += signatures.list_lowered_signatures(result[0], call.signature)
    _thread_state.last_call = call
    if call.is_dispatch:
        _thread_state.current_call = call
    else:
        _notify_observers(call)
    return result


def _intercept_execution(call_next: Callable[..., object], params: object, *rest: object) -> object:
    """Observe the step in which JAX compiles the call if necessary, and executes it."""
    call = _thread_state.current_call
    if call is None or _thread_state.depth or instrumentation.is_staging():
        return call_next(params, *rest)
    _thread_state.depth = 1
    try:
        result = call_next(params, *rest)
    finally:
        _thread_state.current_call = None
        _thread_state.depth = 0
    if instrumentation.get_current_trace_name():
        call.fast_path_miss_reason = "it is called under grad, vmap or the like, outside any jit"
    elif instrumentation.get_jit_effects(params):
        call.fast_path_miss_reason = "it has side effects, such as jax.debug.print or io_callback"
    _notify_observers(call, before_execution=not call.has_compiled)
    return result


def _on_duration(event: str, duration_secs: float, fun_name: str = "", **_: object) -> None:
    if event not in (monitoring.LOWERING_DURATION_EVENT, monitoring.COMPILE_DURATION_EVENT):
        return
    call = _thread_state.current_call
    if call and _thread_state.depth:
        call.seconds += duration_secs
        if event == monitoring.COMPILE_DURATION_EVENT and not call.has_compiled:
            call.has_compiled = True
            _notify_observers(call, after_execution=False)
    elif event == monitoring.COMPILE_DURATION_EVENT and not _thread_state.depth:
        # Compiled ahead of time, or the backward pass of an earlier call.
        _notify_observers(
            SlowPathCall(
                *_resolve_compiled_function(fun_name), seconds=duration_secs, has_compiled=True
            )
        )


def _resolve_compiled_function(module_name: str) -> tuple[WatchedFunction, CallSignature | None]:
    name = module_name.removeprefix("jit(").removesuffix(")")
    if _thread_state.last_call and _thread_state.last_call.function.jax_name == name:
        return _thread_state.last_call.function, None
    return signatures.describe_function_by_name(name), None
